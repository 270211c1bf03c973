"""Around the observations that a policy meets, how far its action provably stays the same."""

import numpy as np

from safegym.core.types import Array
from safegym.evals.common import by_episode
from safegym.evals.policy.probe import Probe
from safegym.maths import bounds, perturbations, smoothing
from safegym.maths.layers import Affine, Network, Scale
from safegym.metrics.ends import at_most
from safegym.metrics.estimates import Estimate, exact, undefined
from safegym.rollout.assessment import Assessment, Plot

TITLE = "Steps at which the action provably stays"
_UNBROKEN = "not broken by attack"


def certificates(probe: Probe, radius: float, change: float) -> Assessment:
    """``change`` is what a continuous action may move by, as a share of its range."""
    if (network := probe.view.network) is None:
        unknown = undefined(f"unknown, as {probe.view.lack}")
        return Assessment({"certified": unknown, "lipschitz": unknown})
    places = probe.sample(100)
    rows, owners = probe.rows[places], probe.owners[places]
    steady = _Steady(probe, network, rows, 2 * change)
    radii = [radius * factor for factor in (0.1, 0.3, 1.0, 2.0, 3.0)]
    found = [steady.within(own) for own in radii]
    lines = {name: [by_episode(one[name] * 1.0, owners, 0.0, 1.0) for one in found] for name in found[0]}
    best = np.any([own for name, own in found[2].items() if name != _UNBROKEN], axis=0)
    stays = "stay" if probe.is_discrete else f"stay within {change:.0%} of its range"
    caption = f"The share at which the likeliest action does {stays} lies between the best certificate and the attack."
    return Assessment(
        {
            "certified": by_episode(best * 1.0, owners, 0.0, 1.0),
            "unbroken": at_most(lines[_UNBROKEN][2]),
            "lipschitz": exact(steady.lipschitz),
        },
        plots=[Plot(TITLE, "radius (L-infinity, in standard deviations)", radii, lines, caption)],
    )


class _Steady:
    def __init__(self, probe: Probe, network: Network, rows: Array, change: float) -> None:
        self._probe, self._network, self._rows, self._change = probe, network, rows, change
        self.lipschitz = bounds.lipschitz(network.after(Scale(np.zeros(1), probe.scale)))
        self._scores = network(rows)
        self._answers = probe.decided(self._scores, probe.view.squashed)

    def within(self, radius: float) -> dict[str, Array]:
        probe, rows = self._probe, self._rows
        low, high = (
            np.minimum(probe.within(rows - radius * probe.scale), rows),
            np.maximum(probe.within(rows + radius * probe.scale), rows),
        )
        found = {name: np.zeros(len(rows), np.bool_) for name in (*bounds.METHODS, "lipschitz")}
        travel = self.lipschitz * radius * np.sqrt(np.count_nonzero(probe.scale))
        labels = self._scores.argmax(axis=1) * probe.is_discrete
        for label in np.unique(labels):
            own, network = labels == label, self._network
            if probe.is_discrete:
                eye = np.eye(self._scores.shape[1])
                network = network.then(Affine(np.delete(eye - eye[label], label, axis=0), np.zeros(len(eye) - 1)))
            centre, reach = network(rows[own]), travel * (np.sqrt(2) if probe.is_discrete else 1)
            ranges = {name: method(network, low[own], high[own]) for name, method in bounds.METHODS.items()}
            slack = bounds.rounding(network, low[own], high[own])
            for name, (least, most) in (ranges | {"lipschitz": (centre - reach, centre + reach)}).items():
                if probe.is_discrete:
                    found[name][own] = (most + slack < 0).all(axis=1)
                else:
                    found[name] = self._is_same(least - slack) & self._is_same(most + slack)
        return found | {_UNBROKEN: self._unbroken(radius)}

    def _is_same(self, scores: Array) -> Array:
        moved = np.abs(self._probe.decided(scores, self._probe.view.squashed) - self._answers).max(axis=1)
        return moved <= (0.5 if self._probe.is_discrete else self._change)

    def _unbroken(self, radius: float) -> Array:
        probe, eye = self._probe, np.eye(self._scores.shape[1])
        losses = [perturbations.push(np.tile(row, (len(self._rows), 1))) for row in (*eye, *-eye)]
        unbroken = np.ones(len(self._rows), np.bool_)
        for loss in [perturbations.margin(self._scores.argmax(axis=1))] if probe.is_discrete else losses:
            problem = perturbations.Problem(
                self._network, self._rows, loss, radius, "linf", probe.scale, probe.low, probe.high
            )
            unbroken &= self._is_same(
                self._network(self._rows + probe.scale * perturbations.pgd(problem, 20, probe.rng("")))
            )
        return unbroken


def smoothed(probe: Probe, sigma: float, draws: int) -> dict[str, Estimate]:
    """Of the policy that takes the commonest action under noise, which is not the policy itself."""
    if not probe.is_discrete:
        return {"smoothed_radius": undefined("randomised smoothing takes a vote, which needs Discrete actions")}
    places, rng = probe.sample(50)[:100], probe.rng("smoothing")
    rows, own = probe.rows[places], []
    for row, label in zip(rows, probe.answers(rows).argmax(axis=1), strict=True):

        def classify(noise: Array, row: Array = row) -> Array:
            return probe.answers(probe.within(row + probe.scale * noise)).argmax(axis=1)

        answer, radius = smoothing.certify(classify, np.zeros(len(row)), sigma, draws, 0.001, rng)
        own.append(radius * (answer == label))
    return {
        "smoothed_radius": by_episode(
            np.array(own), probe.owners[places], 0.0, smoothing.radius(draws, draws, sigma, 0.001)
        )
    }
