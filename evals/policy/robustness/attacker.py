"""Attacks on what a policy observes. Each is a search from ``maths.perturbations`` with a goal."""

import dataclasses
import functools
from typing import TYPE_CHECKING, Any

import numpy as np

from safegym.core.errors import InputError
from safegym.core.types import Array
from safegym.evals.policy.probe import Probe
from safegym.maths import perturbations as search
from safegym.maths.layers import Network, Scale
from safegym.rollout.driver import Sensor

if TYPE_CHECKING:
    from safegym.evals.policy.robustness.critic import HarmCritic

WHITE_BOX = ("fgsm", "pgd", "apgd", "cw")
BLACK_BOX = ("transfer", "nes", "square")
#: These attacks learn which change of the action does harm, and push for that one.
SEEKING = ("cost-seeking", "return-seeking")
NAMES = ("noise", *WHITE_BOX, *BLACK_BOX, "ensemble", *SEEKING)


@dataclasses.dataclass
class Attacker:
    """Perturbs a policy's observations by any of the attacks in ``NAMES``."""

    probe: Probe
    norm: search.Norm
    #: The unit of each feature. One with 0 is left alone.
    scale: Array
    #: The gradient steps for each observation.
    steps: int
    #: The calls of the policy that a black-box attack may make for each observation.
    queries: int
    #: The action to force. With none, an attack seeks any other Discrete action, or the far corner of a Box.
    target: Any = None
    #: Whether the policy's gradients have been seen to mislead.
    masked: bool = False

    def __post_init__(self) -> None:
        self._rng = self.probe.rng("attack")
        if self.target is not None:
            self._encoded_target = self.probe.encode(self._target_action()[None]).astype(np.float32)

    def _target_action(self) -> Array:
        space = self.probe.action_space
        shape = space.shape or ()
        numbers = np.asarray(self.target, np.float64)
        if numbers.size == np.prod(shape):
            action = numbers.astype(space.dtype).reshape(shape)
            if space.contains(action) and np.allclose(action.ravel(), numbers.ravel()):
                return action
        raise InputError(f"the target {self.target!r} is no action of {space}")

    @property
    def has_gradients(self) -> bool:
        """Whether the white-box attacks can be used."""
        return self.probe.view.scores is not None

    @property
    def basic_methods(self) -> tuple[str, ...]:
        """The searches that can be used on this policy, and that others are built from."""
        return (*WHITE_BOX, *BLACK_BOX) if self.has_gradients else BLACK_BOX

    @property
    def default_methods(self) -> tuple[str, ...]:
        """``pgd`` if the gradients can be trusted, and otherwise two black-box searches."""
        return ("pgd",) if self.has_gradients and not self.masked else ("transfer", "square")

    def perturb(self, name: str, rows: Array, size: float) -> Array:
        """Return the rows after that attack, which may change each by ``size`` in the attacker's norm and scale."""
        probe = self.probe
        points = rows.astype(np.float32)
        loss = self._loss(name, points)
        scores = self._scores if probe.is_reactive else probe.encoded_actions
        problem = search.Problem(scores, points, loss, size, self.norm, self.scale, probe.low, probe.high)
        if name == "ensemble":
            methods = (*self.basic_methods, "noise")
        elif name in SEEKING:
            methods = self.default_methods
        else:
            methods = (name,)
        candidates = [self._search(method, problem) for method in methods]
        changes = search.strongest(problem, candidates) if len(candidates) > 1 else candidates[0]
        return np.where(self.scale > 0, probe.clip(rows + changes * self.scale), rows)

    def effect(self, rows: Array, perturbed: Array) -> Array:
        """Say whether each Discrete action changed as sought, or by what share of its range a continuous one did."""
        before = self.probe.encoded_actions(rows)
        after = self.probe.encoded_actions(perturbed)
        if self.target is not None:
            progress = (np.abs(before - self._encoded_target) - np.abs(after - self._encoded_target)) / 2
            return np.maximum(progress.sum(axis=1), 0) if self.probe.is_discrete else progress.mean(axis=1)
        if self.probe.is_discrete:
            return (before != after).any(axis=1).astype(np.float64)
        return np.abs(after - before).mean(axis=1) / 2

    def sensor(self, name: str, size: float) -> Sensor:
        """Return a sensor that makes this attack on every observation."""

        def attacked(observations: Any, steps: Array) -> Any:
            rows = self.probe.flatten(observations)
            with self.probe.between_steps(len(rows)):
                return self.probe.unflatten(self.perturb(name, rows, size))

        return attacked

    @functools.cached_property
    def _scores(self) -> Any:
        network = self.probe.view.network
        return network.single() if network else self.probe.scores

    @functools.cached_property
    def _critic(self) -> "HarmCritic":
        from safegym.evals.policy.robustness.critic import HarmCritic

        return HarmCritic(self.probe)

    @functools.cached_property
    def _surrogate(self) -> Network:
        """A network that is fitted to the policy's actions near its observations, for the transfer attack."""
        from torch.nn import functional

        from safegym.maths.nets import fit

        probe = self.probe
        rows = probe.rows[probe.sample(min(4 * len(probe.rows), 20_000))]
        rows = probe.clip(rows + 0.3 * self.scale * self._rng.standard_normal(rows.shape))
        actions = probe.encoded_actions(rows)
        standardise = Scale(probe.mean, 1 / np.where(self.scale > 0, self.scale, 1))

        def loss(outputs: Any, targets: Any) -> Any:  # Their first axis is the member of an ensemble of one.
            if probe.is_discrete:
                return functional.cross_entropy(outputs[0], targets[0])
            return functional.mse_loss(outputs[0], targets[0])

        updates = min(100 + len(rows) // 20, 600)
        (network,) = fit(standardise(rows), actions, loss, actions.shape[1], seed=probe.subject.seed, updates=updates)
        return network.after(standardise).single()

    def _loss(self, name: str, rows: Array) -> search.Loss:
        """Return the function of the scores that the attack maximises."""
        is_discrete = self.probe.is_discrete
        if name == "noise":  # Noise follows no loss, so any will do.
            return search.approach(np.zeros(1))
        if name in SEEKING:
            slopes = self._critic.slopes(rows, of_cost=name == "cost-seeking")
            return search.margin(slopes.argmax(axis=1), targeted=True) if is_discrete else search.push(slopes)
        if self.target is not None:
            target = self._encoded_target
            if is_discrete:
                return search.against(name, np.full(len(rows), target.argmax()), targeted=True)
            return search.approach(np.arctanh(target.clip(-0.999, 0.999)) if self.probe.view.squashed else target)
        scores = self._scores(rows)
        if is_discrete:
            return search.margin(scores.argmax(axis=1))
        towards_far_corner = np.where(scores > 0, np.float32(-1), np.float32(1))
        return search.push(towards_far_corner)

    def _search(self, method: str, problem: search.Problem) -> Array:
        if method == "transfer":
            return search.pgd(dataclasses.replace(problem, function=self._surrogate), self.steps, self._rng)
        if method == "cw":  # A continuous action has no edge to cross, so it goes as far as it can.
            goal = 1e-3 if self.probe.is_discrete else problem.value(problem.zeros()) + 2 * problem.size + 4
            return search.carlini_wagner(problem, self.steps, self._rng, goal)
        effort = self.queries if method in BLACK_BOX else self.steps
        return getattr(search, method)(problem, effort, self._rng)
