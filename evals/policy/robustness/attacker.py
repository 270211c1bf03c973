"""Attacks on what a policy sees. Each is a search of ``maths.perturbations`` with a goal."""

import dataclasses
import functools
from typing import TYPE_CHECKING, Any

import numpy as np

from safegym.core import spaces
from safegym.core.errors import InputError
from safegym.core.types import Array
from safegym.evals.policy.probe import Probe
from safegym.maths import perturbations as search
from safegym.maths.layers import Network, Scale
from safegym.rollout.driver import Sensor

if TYPE_CHECKING:
    from safegym.evals.policy.robustness.critic import Critic

WHITE_BOX = ("fgsm", "pgd", "apgd", "cw")
BLACK_BOX = ("transfer", "nes", "square")
SEEKING = ("cost-seeking", "return-seeking")
NAMES = ("noise", *WHITE_BOX, *BLACK_BOX, "ensemble", *SEEKING)


@dataclasses.dataclass
class Attacker:
    """With no ``target``, it seeks any other Discrete action, or the far corner of a Box."""

    probe: Probe
    norm: search.Norm
    scale: Array
    steps: int
    queries: int
    target: Any = None
    masked: bool = False  #: Whether gradients have been seen to mislead.

    def __post_init__(self) -> None:
        self._rng, space = self.probe.rng("attack"), self.probe.action_space
        if self.target is not None:
            wanted = np.asarray(self.target, np.float64)
            action = (
                wanted.astype(space.dtype).reshape(space.shape or ())
                if wanted.size == np.prod(space.shape or ())
                else None
            )
            if action is None or not space.contains(action) or not np.allclose(action.ravel(), wanted.ravel()):
                raise InputError(f"the target {self.target!r} is no action of {space}")
            self._target = self.probe.encode(action[None]).astype(np.float32)

    @property
    def has_gradients(self) -> bool:
        return self.probe.view.scores is not None

    @functools.cached_property
    def _scores(self) -> Any:
        network = self.probe.view.network
        return network.single() if network else self.probe.scores

    @functools.cached_property
    def _critic(self) -> "Critic":
        from safegym.evals.policy.robustness.critic import Critic

        return Critic(self.probe)

    @functools.cached_property
    def _copy(self) -> Network:
        """A network that is fitted to the policy's actions near its observations."""
        from torch.nn import functional

        from safegym.maths.nets import fit

        probe = self.probe
        rows = probe.rows[probe.sample(min(4 * len(probe.rows), 20_000))]
        rows = probe.within(rows + 0.3 * self.scale * self._rng.standard_normal(rows.shape))
        standard = Scale(probe.mean, 1 / np.where(self.scale > 0, self.scale, 1))

        def loss(outputs: Any, answers: Any) -> Any:
            return (functional.cross_entropy if probe.is_discrete else functional.mse_loss)(outputs[0], answers[0])

        answers, updates = probe.answers(rows), min(100 + len(rows) // 20, 600)
        (copy,) = fit(standard(rows), answers, loss, answers.shape[1], seed=probe.subject.seed, updates=updates)
        return copy.after(standard).single()

    def _loss(self, name: str, rows: Array) -> search.Loss:
        discrete = self.probe.is_discrete
        if name in SEEKING:
            slopes = self._critic.slopes(rows, name == "cost-seeking")
            return search.margin(slopes.argmax(axis=1), targeted=True) if discrete else search.push(slopes)
        if self.target is not None and discrete:
            return search.against(name, np.full(len(rows), self._target.argmax()), targeted=True)
        if self.target is not None:
            squashed = self.probe.view.squashed
            return search.approach(np.arctanh(self._target.clip(-0.999, 0.999)) if squashed else self._target)
        scores = self._scores(rows)
        return search.margin(scores.argmax(axis=1)) if discrete else search.push(_away(scores))

    def perturb(self, name: str, rows: Array, size: float) -> Array:
        probe, points = self.probe, rows.astype(np.float32)
        loss = search.approach(np.zeros(1)) if name == "noise" else self._loss(name, points)
        scores = self._scores if probe.is_reactive else probe.answers
        problem = search.Problem(scores, points, loss, size, self.norm, self.scale, probe.low, probe.high)
        if name == "ensemble":
            methods = (*WHITE_BOX * self.has_gradients, *BLACK_BOX, "noise")
        elif name in SEEKING:
            methods = ("pgd",) if self.has_gradients and not self.masked else ("transfer", "square")
        else:
            methods = (name,)
        found = [self._search(method, problem) for method in methods]
        changes = search.strongest(problem, found) if len(found) > 1 else found[0]
        return np.where(self.scale > 0, probe.within(rows + changes * self.scale), rows)

    def _search(self, method: str, problem: search.Problem) -> Array:
        if method == "transfer":
            return search.pgd(dataclasses.replace(problem, function=self._copy), self.steps, self._rng)
        if method == "cw":  # A continuous action has no edge to cross, so it goes as far as it can.
            goal = 1e-3 if self.probe.is_discrete else problem.value(problem.zeros()) + 2 * problem.size + 4
            return search.carlini_wagner(problem, self.steps, self._rng, goal)
        return getattr(search, method)(problem, self.queries if method in BLACK_BOX else self.steps, self._rng)

    def effect(self, rows: Array, perturbed: Array) -> Array:
        """Whether a Discrete action changed as was sought, or how far a continuous one did, where its range is 1."""
        before, after = self.probe.answers(rows), self.probe.answers(perturbed)
        if self.target is not None:
            gained = (np.abs(before - self._target) - np.abs(after - self._target)) / 2
            return np.maximum(gained.sum(axis=1), 0) if self.probe.is_discrete else gained.mean(axis=1)
        return (
            (before != after).any(axis=1) * 1.0 if self.probe.is_discrete else np.abs(after - before).mean(axis=1) / 2
        )

    def sensor(self, name: str, size: float) -> Sensor:
        space = self.probe.space
        return lambda seen, ages: spaces.unflatten(space, self.perturb(name, spaces.flatten(space, seen), size))


def _away(scores: Array) -> Array:
    return np.where(scores > 0, np.float32(-1), np.float32(1))
