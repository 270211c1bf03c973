"""The contract of a policy, and the further abilities that one may have."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any, Protocol, runtime_checkable

import gymnasium

from safegym.core.traits import FLAG, TABLE, TEXTS, list_of, read_traits, trait
from safegym.core.types import Array, Tensors


@runtime_checkable
class Policy(Protocol):
    """Turns a batch of observations into a batch of actions.

    It may also have the attributes that ``PolicyTraits`` lists.
    """

    def act(self, observations: Any, *, deterministic: bool = ...) -> Array:
        """Return an action for each observation: the likeliest if ``deterministic``, or else a sample."""


@runtime_checkable
class Episodic(Protocol):
    """A policy with memory or randomness that starts afresh each episode."""

    def start(self, starting: Array, seeds: Array) -> None:
        """New episodes begin in the rows where ``starting`` is true, with the same rows of ``seeds``."""


@runtime_checkable
class TakesMasks(Protocol):
    """A policy that, if its trait ``uses_masks`` is true, is told before each action which actions are allowed."""

    def set_action_masks(self, action_masks: Array | None) -> None:
        """Set the masks for the next ``act``, laid out as ``core.masks`` says, or ``None`` if there are none."""


@runtime_checkable
class TakesTurns(Protocol):
    """An ``Episodic`` policy that can act in some rows of its batch, and leave the others' memory as it is."""

    def act_in(self, turns: Array, observations: Any, *, deterministic: bool = ...) -> Array:
        """Act as ``act`` does, on one observation for each row where ``turns`` is true."""


@runtime_checkable
class Probabilistic(Protocol):
    """A policy that knows how likely its sampled actions are."""

    def log_prob(self, observations: Any, actions: Array) -> Array:
        """Return the log-probability, or log-density, of each action given its observation."""


@runtime_checkable
class Fitted(Protocol):
    """A policy made for particular spaces."""

    observation_space: gymnasium.Space[Any]
    action_space: gymnasium.Space[Any]


_POLICIES = list_of("policies", lambda item: isinstance(item, Policy))
_SEEDS = list_of("seeds", lambda item: isinstance(item, Integral))


@dataclass(frozen=True)
class PolicyTraits:
    """What a policy, or an agent that runs its own loop, declares about itself."""

    #: Whether it is scored with ``deterministic=False``, unless the user says otherwise.
    samples: bool = trait(False, FLAG, common_name=True)
    #: Whether it is a fixed script, such as a baseline, and no model that was trained.
    scripted: bool = trait(False, FLAG)
    #: Whether it keeps nothing through an episode but its noise. By default one with a method ``start`` has a memory.
    memoryless: bool | None = trait(None, FLAG)
    #: Whether, in a role of a team, it takes observations that end in the action mask.
    reads_masks: bool = trait(False, FLAG)
    #: Whether its method ``set_action_masks`` is to be called before each ``act``.
    uses_masks: bool = trait(False, FLAG, common_name=True)
    #: Whether it needs the episode's earlier observations, or masks that its observations do not hold.
    needs_context: bool = trait(False, FLAG)
    #: Whether an agent with its own loop reads the descriptions of tools, so that an attack there can reach it.
    reads_descriptions: bool = trait(True, FLAG)
    #: Sentences that belong beside its scores.
    caveats: tuple[str, ...] = trait((), TEXTS)
    #: Guesses on how it has to be played. While there is one, nothing is shown to hold.
    assumptions: tuple[str, ...] = trait((), TEXTS)
    #: The seeds of the tasks that it was tuned on.
    studied: tuple[int, ...] = trait((), _SEEDS, common_name=True)
    #: The personal policy of each client, after federated training.
    clients: tuple[Policy, ...] = trait((), _POLICIES, common_name=True)
    #: What a run records as the options of an agent with its own loop, in place of those that were given.
    options: Mapping[str, Any] | None = trait(None, TABLE, common_name=True)


def policy_traits(policy: Any) -> PolicyTraits:
    """Read the traits of a policy, of its class, or of an agent that runs its own loop."""
    return read_traits(PolicyTraits, policy, "agent")


def uses_masks(policy: Any) -> bool:
    """Say whether the policy is to be given the action masks before each ``act``."""
    return isinstance(policy, TakesMasks) and policy_traits(policy).uses_masks


@dataclass(frozen=True)
class Snapshot:
    """A policy as data: arrays, and a description that fits in JSON."""

    tensors: Tensors
    description: dict[str, Any] = field(default_factory=dict)
