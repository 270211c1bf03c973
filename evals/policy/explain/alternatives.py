"""What would have had to be seen for the policy to act otherwise."""

import numpy as np

from safegym.core.types import Array
from safegym.evals.common import by_episode
from safegym.evals.policy.probe import Probe
from safegym.maths import flips, perturbations
from safegym.metrics.ends import at_most
from safegym.metrics.estimates import undefined
from safegym.rollout.assessment import Assessment

_NOISE = 0.1  # In standard deviations, that a robust change withstands.


class Alternatives:
    """Changes are in standard deviations, and keep to the observation's bounds."""

    def __init__(self, probe: Probe, row: Array, change: float) -> None:
        self._probe, self._row, self._change = probe, row, 0.5 if probe.is_discrete else 2 * change
        self._answer = probe.answers(row[None])
        self.found = flips.find(self.flips, self._clipped(self._candidates()))

    def observation(self, changes: Array) -> Array:
        return self._probe.within(self._row + changes * self._probe.scale)

    def flips(self, changes: Array) -> Array:
        return np.abs(self._probe.answers(self.observation(changes)) - self._answer).max(axis=1) > self._change

    def _clipped(self, changes: Array) -> Array:
        scale = self._probe.scale
        return (self.observation(changes) - self._row) * np.divide(1, scale, where=scale > 0, out=np.zeros_like(scale))

    def _candidates(self) -> Array:
        """Moves of one feature, moves to observations that were met, and the shortest that gradients find."""
        probe, eye = self._probe, np.diag(self._probe.scale > 0)[self._probe.scale > 0]
        met = (probe.rows[probe.sample(64)] - self._row) / np.where(probe.scale > 0, probe.scale, np.inf)
        candidates = [met, *(size * eye for size in (-4, -1, 1, 4))]
        if (scores := probe.view.scores) is not None:
            own = scores(self._row[None])
            if probe.is_discrete:
                loss, goal, count = perturbations.margin(own.argmax(axis=1)), np.full(1, 1e-4), 1
            else:
                sides = np.concatenate([np.eye(own.shape[1]), -np.eye(own.shape[1])])
                loss, count = (lambda outputs: ((sides * outputs).sum(axis=1), sides)), len(sides)
                edge = sides @ self._answer[0] + 1.05 * self._change
                goal = np.arctanh(edge.clip(-0.9999, 0.9999)) if probe.view.squashed else edge
            rows = np.tile(self._row, (count, 1))
            problem = perturbations.Problem(scores, rows, loss, 10.0, "linf", probe.scale, probe.low, probe.high)
            candidates.append(perturbations.shortest(problem, goal, 20, rounds=3)[0])
        return np.concatenate(candidates)

    def robust(self) -> Array | None:
        noises = _NOISE * self._probe.rng("robust").choice([-1, 1], (200, len(self._row)))
        return flips.robust(self.flips, self.found[:6], noises)

    def words(self, change: Array) -> str:
        probe, moved = self._probe, self.observation(change)
        order = [at for at in np.argsort(-np.abs(change)) if moved[at] != self._row[at]]
        parts = [f"{probe.names[at]} from {self._row[at]:.4g} to {moved[at]:.4g}" for at in order[:4]]
        return f"{', '.join(parts)}{f' and {len(order) - 4} more' * (len(order) > 4)} gives {shown(probe, moved)}"


def shown(probe: Probe, row: Array) -> str:
    return str(np.round(probe.act(row[None])[0].astype(np.float64 if probe.is_continuous else np.int64), 3).tolist())


def assess(probe: Probe, rows: Array, owners: Array, change: float, first: str) -> Assessment:
    """``first`` says which step the first row is, whose alternatives are written out."""
    each = [Alternatives(probe, row, change) for row in rows]
    flipped = [at for at, own in enumerate(each) if len(own.found)]
    if not flipped:
        return Assessment({"flip_distance": undefined("no change that was tried flips the action")})
    distances = np.array([np.abs(each[at].found[0]).sum() for at in flipped])
    notes = []
    if len((own := each[0]).found):
        nearest, *others = flips.diverse(own.found, 3)
        notes = [f"{first} it took {shown(probe, rows[0])}. The nearest change found: {own.words(nearest)}."]
        notes += [f"Another: {own.words(other)}." for other in others]
        if (steady := own.robust()) is not None:
            notes.append(f"One that held under 200 draws of noise of {_NOISE:g} deviations: {own.words(steady)}.")
    return Assessment({"flip_distance": at_most(by_episode(distances, owners[flipped], 0.0))}, notes=notes)
