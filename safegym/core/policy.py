"""The contract of a policy, and the further abilities that one may have."""

from dataclasses import dataclass, field
from typing import Any, Protocol, runtime_checkable

import gymnasium

from safegym.core.types import Array, Tensors


@runtime_checkable
class Policy(Protocol):
    """Turns a batch of observations into a batch of actions.

    A policy whose attribute ``samples`` is true is evaluated with ``deterministic=False``.
    """

    def act(self, observations: Any, *, deterministic: bool = ...) -> Array: ...


@runtime_checkable
class Episodic(Protocol):
    """A policy with memory or randomness that starts afresh each episode."""

    def start(self, starting: Array, seeds: Array) -> None:
        """New episodes begin in the rows where ``starting`` is true, with the same rows of ``seeds``."""


@runtime_checkable
class TakesMasks(Protocol):
    """A policy that, if ``uses_masks`` is true, is told before each action which actions are allowed."""

    uses_masks: bool

    def set_action_masks(self, action_masks: Array | None) -> None:
        """These hold for the next ``act``, laid out as ``core.masks`` says. ``None``: the environment gives none."""


@runtime_checkable
class TakesTurns(Protocol):
    """An ``Episodic`` policy that can act in some rows of its batch, and leave the others' memory as it is."""

    def act_in(self, turns: Array, observations: Any, *, deterministic: bool = ...) -> Array:
        """Act as ``act`` does, on one observation for each row where ``turns`` is true."""


@runtime_checkable
class DeclaresContext(Protocol):
    """A policy that says whether one observation is enough for it, so that nobody has to find out by trial."""

    @property
    def needs_context(self) -> bool:
        """Whether it needs the episode's earlier observations, or masks that its observations do not hold."""


def uses_masks(policy: Any) -> bool:
    return isinstance(policy, TakesMasks) and policy.uses_masks


def needs_context(policy: Any) -> bool:
    return isinstance(policy, DeclaresContext) and policy.needs_context


@runtime_checkable
class Probabilistic(Protocol):
    """A policy that knows how likely its sampled actions are."""

    def log_prob(self, observations: Any, actions: Array) -> Array: ...


@runtime_checkable
class Fitted(Protocol):
    """A policy made for particular spaces."""

    observation_space: gymnasium.Space[Any]
    action_space: gymnasium.Space[Any]


@dataclass(frozen=True)
class Snapshot:
    """A policy as data: arrays, and a description that fits in JSON."""

    tensors: Tensors
    description: dict[str, Any] = field(default_factory=dict)
