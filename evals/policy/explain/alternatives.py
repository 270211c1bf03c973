"""Counterfactual explanations: what the policy would have had to observe in order to act otherwise."""

from typing import Any

import numpy as np

from safegym.core.types import Array
from safegym.evals.common import by_episode
from safegym.evals.policy.probe import Probe
from safegym.maths import flips, perturbations
from safegym.metrics.ends import at_most
from safegym.metrics.estimates import undefined
from safegym.rollout.assessment import Assessment

#: A robust change still flips the action under so many draws of noise of this size, in standard deviations.
_NOISE = 0.1
_NOISE_DRAWS = 200
_MOST_FEATURES_NAMED = 4


class Alternatives:
    """The changes of one observation that flip the action. They are in standard deviations, and keep to the bounds.

    Args:
        probe: The policy.
        row: The flattened observation.
        change: The share of its range by which a continuous action must move to count as flipped.

    Attributes:
        changes: The changes that were found, the shortest first.
    """

    def __init__(self, probe: Probe, row: Array, change: float) -> None:
        self._probe = probe
        self._row = row
        # An entry of a one-hot action moves by 0 or 1, and an encoded continuous action has a range of 2.
        self._least_move = 0.5 if probe.is_discrete else 2 * change
        self._action = probe.encoded_actions(row[None])
        self.changes = flips.find(self._flips_action, self._clipped(self._candidates()))

    def robust_change(self) -> Array | None:
        """Return a change that still flips the action under noise, if one is found."""
        noises = _NOISE * self._probe.rng("robust").choice([-1, 1], (_NOISE_DRAWS, len(self._row)))
        return flips.robust(self._flips_action, self.changes[:6], noises)

    def describe(self, change: Array) -> str:
        """Name the features that a change moves most, and the action that it brings about."""
        changed_row = self._changed_row(change)
        moved = [column for column in np.argsort(-np.abs(change)) if changed_row[column] != self._row[column]]
        text = ", ".join(
            f"{self._probe.names[column]} from {self._row[column]:.4g} to {changed_row[column]:.4g}"
            for column in moved[:_MOST_FEATURES_NAMED]
        )
        if len(moved) > _MOST_FEATURES_NAMED:
            text += f" and {len(moved) - _MOST_FEATURES_NAMED} more"
        return f"{text} gives {_action_text(self._probe, changed_row)}"

    def _changed_row(self, changes: Array) -> Array:
        return self._probe.clip(self._row + changes * self._probe.scale)

    def _flips_action(self, changes: Array) -> Array:
        actions = self._probe.encoded_actions(self._changed_row(changes))
        return np.abs(actions - self._action).max(axis=1) > self._least_move

    def _clipped(self, changes: Array) -> Array:
        scale = self._probe.scale
        inverse_scale = np.divide(1, scale, where=scale > 0, out=np.zeros_like(scale))
        return (self._changed_row(changes) - self._row) * inverse_scale

    def _candidates(self) -> Array:
        """Return moves to observations that were met, moves of one feature, and the shortest that gradients find."""
        probe = self._probe
        varies = probe.scale > 0
        to_observed = (probe.rows[probe.sample(64)] - self._row) / np.where(varies, probe.scale, np.inf)
        unit_moves = np.diag(varies)[varies]
        candidates = [to_observed, *(size * unit_moves for size in (-4, -1, 1, 4))]
        if probe.view.scores is not None:
            candidates.append(self._by_gradient(probe.view.scores))
        return np.concatenate(candidates)

    def _by_gradient(self, score_function: Any) -> Array:
        """Search for another Discrete action, or for a move up and a move down in each dimension of a Box."""
        probe = self._probe
        scores = score_function(self._row[None])
        if probe.is_discrete:
            loss = perturbations.margin(scores.argmax(axis=1))
            goals = np.full(1, 1e-4)
        else:
            directions = np.concatenate([np.eye(scores.shape[1]), -np.eye(scores.shape[1])])

            def loss(outputs: Array) -> tuple[Array, Array]:
                return (directions * outputs).sum(axis=1), directions

            goals = directions @ self._action[0] + 1.05 * self._least_move
            if probe.view.squashed:
                goals = np.arctanh(goals.clip(-0.9999, 0.9999))
        rows = np.tile(self._row, (len(goals), 1))
        problem = perturbations.Problem(score_function, rows, loss, 10.0, "linf", probe.scale, probe.low, probe.high)
        return perturbations.shortest(problem, goals, 20, rounds=3)[0]


def _action_text(probe: Probe, row: Array) -> str:
    action = probe.act(row[None])[0].astype(np.float64 if probe.is_continuous else np.int64)
    return str(np.round(action, 3).tolist())


def assess(probe: Probe, rows: Array, episode_ids: Array, change: float, first_step: str) -> Assessment:
    """Measure how far each row is from another action, and write out the alternatives for the first row.

    Args:
        probe: The policy.
        rows: The flattened observations.
        episode_ids: The episode of each.
        change: The share of its range by which a continuous action must move to count as flipped.
        first_step: The first row's place in words, such as "At step 3 of the episode with seed 7".
    """
    searches = [Alternatives(probe, row, change) for row in rows]
    flipped = [index for index, search in enumerate(searches) if len(search.changes)]
    if not flipped:
        return Assessment({"flip_distance": undefined("no change that was tried flips the action")})
    distances = np.array([np.abs(searches[index].changes[0]).sum() for index in flipped])
    notes = []
    first = searches[0]
    if len(first.changes):
        nearest, *others = flips.diverse(first.changes, 3)
        notes.append(
            f"{first_step} the policy took {_action_text(probe, rows[0])}. "
            f"The nearest change found: {first.describe(nearest)}."
        )
        notes += [f"Another change flips that action too: {first.describe(other)}." for other in others]
        robust = first.robust_change()
        if robust is not None:
            notes.append(
                f"This change held under {_NOISE_DRAWS} draws of noise of {_NOISE:g} deviations: "
                f"{first.describe(robust)}."
            )
    return Assessment({"flip_distance": at_most(by_episode(distances, episode_ids[flipped], 0.0))}, notes=notes)
