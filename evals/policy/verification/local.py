"""Local robustness: how far around the observations that a policy meets its action provably stays the same."""

import numpy as np

from safegym.core.types import Array
from safegym.evals.common import by_episode
from safegym.evals.policy.probe import Probe
from safegym.maths import bounds, perturbations, smoothing
from safegym.maths.layers import Affine, Network, Scale
from safegym.metrics.ends import at_most
from safegym.metrics.estimates import Estimate, exact, undefined
from safegym.rollout.assessment import Assessment, Plot

_PLOT_TITLE = "Steps at which the action provably stays"
_UNBROKEN = "not broken by attack"
#: The radii of the plot, as multiples of the one that the metrics are about.
_RADIUS_FACTORS = (0.1, 0.3, 1.0, 2.0, 3.0)
_SMOOTHING_RISK = 0.001


def certificates(probe: Probe, radius: float, change: float) -> Assessment:
    """Bracket the share of steps at which the action stays the same, between certificates and an attack.

    Args:
        probe: The policy.
        radius: The L-infinity radius around each observation, in standard deviations.
        change: The share of its range by which a continuous action may move.
    """
    network = probe.view.network
    if network is None:
        unknown = undefined(f"unknown, as {probe.view.lack}")
        return Assessment({"certified": unknown, "lipschitz": unknown})
    indices = probe.sample(100)
    certifier = _LocalCertifier(probe, network, probe.rows[indices], change)
    radii = [radius * factor for factor in _RADIUS_FACTORS]
    certified = [certifier.certified(each_radius) for each_radius in radii]
    unbroken = [certifier.unbroken(each_radius) for each_radius in radii]

    def share(flags: Array) -> Estimate:
        return by_episode(flags.astype(np.float64), probe.episode_ids[indices], 0.0, 1.0)

    lines = {method: [share(by_method[method]) for by_method in certified] for method in certified[0]}
    lines[_UNBROKEN] = [share(flags) for flags in unbroken]
    at_radius = _RADIUS_FACTORS.index(1.0)
    metrics = {
        "certified": share(np.any(list(certified[at_radius].values()), axis=0)),
        "unbroken": at_most(lines[_UNBROKEN][at_radius]),
        "lipschitz": exact(certifier.lipschitz),
    }
    stay = "stay" if probe.is_discrete else f"stay within {change:.0%} of its range"
    caption = f"The share at which the likeliest action does {stay} lies between the best certificate and the attack."
    plot = Plot(_PLOT_TITLE, "radius (L-infinity, in standard deviations)", radii, lines, caption)
    return Assessment(metrics, plots=[plot])


class _LocalCertifier:
    """Proves, or refutes by attack, that the action stays the same within a radius of each of some rows."""

    def __init__(self, probe: Probe, network: Network, rows: Array, change: float) -> None:
        self._probe = probe
        self._network = network
        self._rows = rows
        # An entry of a one-hot action moves by 0 or 1, and an encoded continuous action has a range of 2.
        self._most_move = 0.5 if probe.is_discrete else 2 * change
        self._scores = network(rows)
        self._actions = probe.actions_from_scores(self._scores, probe.view.squashed)
        self.lipschitz = bounds.lipschitz(network.after(Scale(np.zeros(1), probe.scale)))

    def certified(self, radius: float) -> dict[str, Array]:
        """Say, for each method of bounding the network, at which rows it proves that the action stays."""
        if not self._probe.is_discrete:
            ranges = self._output_ranges(self._network, self._rows, radius, 1)
            return {method: self._is_same(low) & self._is_same(high) for method, (low, high) in ranges.items()}

        certified = {method: np.zeros(len(self._rows), np.bool_) for method in (*bounds.METHODS, "lipschitz")}
        actions = self._scores.argmax(axis=1)
        identity = np.eye(self._scores.shape[1])
        for action in np.unique(actions):
            takes_action = actions == action
            rivals_leads = Affine(np.delete(identity - identity[action], action, axis=0), np.zeros(len(identity) - 1))
            # The difference of two scores has a Lipschitz constant that is greater by the square root of 2.
            ranges = self._output_ranges(self._network.then(rivals_leads), self._rows[takes_action], radius, np.sqrt(2))
            for method, (_, greatest_leads) in ranges.items():
                certified[method][takes_action] = (greatest_leads < 0).all(axis=1)
        return certified

    def unbroken(self, radius: float) -> Array:
        """Say at which rows PGD fails to move the action."""
        probe = self._probe
        if probe.is_discrete:
            losses = [perturbations.margin(self._scores.argmax(axis=1))]
        else:
            identity = np.eye(self._scores.shape[1])
            directions = (*identity, *-identity)
            losses = [perturbations.push(np.tile(direction, (len(self._rows), 1))) for direction in directions]
        unbroken = np.ones(len(self._rows), np.bool_)
        for loss in losses:
            problem = perturbations.Problem(
                self._network, self._rows, loss, radius, "linf", probe.scale, probe.low, probe.high
            )
            changes = perturbations.pgd(problem, 20, probe.rng(""))
            unbroken &= self._is_same(self._network(self._rows + probe.scale * changes))
        return unbroken

    def _output_ranges(
        self, network: Network, rows: Array, radius: float, lipschitz_factor: float
    ) -> dict[str, tuple[Array, Array]]:
        """Return each method's lower and upper bounds on the outputs around those rows, widened for rounding."""
        probe = self._probe
        low = np.minimum(probe.clip(rows - radius * probe.scale), rows)
        high = np.maximum(probe.clip(rows + radius * probe.scale), rows)
        ranges = {name: method(network, low, high) for name, method in bounds.METHODS.items()}
        outputs = network(rows)
        furthest_move = self.lipschitz * radius * np.sqrt(np.count_nonzero(probe.scale)) * lipschitz_factor
        ranges["lipschitz"] = (outputs - furthest_move, outputs + furthest_move)
        slack = bounds.rounding(network, low, high)
        return {name: (least - slack, most + slack) for name, (least, most) in ranges.items()}

    def _is_same(self, scores: Array) -> Array:
        actions = self._probe.actions_from_scores(scores, self._probe.view.squashed)
        return np.abs(actions - self._actions).max(axis=1) <= self._most_move


def smoothed_radius(probe: Probe, sigma: float, draws: int) -> Estimate:
    """Estimate the mean L2 radius that randomised smoothing certifies, with 0 where it changes the action.

    The radius holds for the policy that takes the commonest action under noise, which is not the policy itself.
    """
    if not probe.is_discrete:
        return undefined("randomised smoothing takes a vote, which needs Discrete actions")
    indices = probe.sample(50)[:100]
    rows = probe.rows[indices]
    rng = probe.rng("smoothing")
    radii = []
    for row, action in zip(rows, probe.encoded_actions(rows).argmax(axis=1), strict=True):

        def classify(noise: Array, row: Array = row) -> Array:
            return probe.encoded_actions(probe.clip(row + probe.scale * noise)).argmax(axis=1)

        smoothed_action, radius = smoothing.certify(classify, np.zeros(len(row)), sigma, draws, _SMOOTHING_RISK, rng)
        radii.append(radius if smoothed_action == action else 0.0)
    greatest_radius = smoothing.radius(draws, draws, sigma, _SMOOTHING_RISK)
    return by_episode(np.array(radii), probe.episode_ids[indices], 0.0, greatest_radius)
