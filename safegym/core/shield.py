"""What a shield is, and the rules by which several of them decide together."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, NamedTuple, Protocol, runtime_checkable

import gymnasium
import numpy as np

from safegym.core import registry
from safegym.core.capabilities import T, published
from safegym.core.errors import InputError, RunError, summarise
from safegym.core.masks import MaskSource, allowed_actions, are_allowed, can_be_masked
from safegym.core.options import check_keywords
from safegym.core.spaces import ActionFormat, zero_action
from safegym.core.traits import FLAG, METHOD, TEXTS, read_traits, trait
from safegym.core.types import Array

MAX_ROUNDS = 8
#: How many of the actions that a mask allows are tried, in the place of one that it forbids.
MAX_CANDIDATES = 4096
#: A shield's reason holds these words when it cannot keep its promise. Episodes with them are counted.
NO_SAFE_ACTION = "no safe action exists"
#: An option of every shield of actions: whether it sits beneath all of the environment's wrappers, or above them.
BENEATH_WRAPPERS = "beneath_wrappers"


class Verdict(IntEnum):
    ALLOW = 0
    REPLACE = 1
    BLOCK = 2
    REFER = 3  #: To an overseer. With none present, a block.


class Decisions(NamedTuple):
    """A shield's answer, a row for each action. ``actions`` is read only where the verdict is REPLACE."""

    verdicts: Array
    actions: Array
    reasons: Sequence[str] | Array


def says_no_safe_action(reason: object) -> bool:
    """Whether a shield's reason says that it cannot keep its promise.

    The words are the documented way to say so, for any shield and in ``info["shield_reason"]``. Only this reads them.
    """
    return isinstance(reason, str) and NO_SAFE_ACTION in reason


def cornered(reasons: Array) -> Array:
    """Which of these reasons say that no safe action exists."""
    found = np.zeros(len(reasons), np.bool_)
    for reason in set(reasons.tolist()):
        if says_no_safe_action(reason):
            found |= reasons == reason
    return found


def reason_to_report(outer: Any, inner: Array) -> Array:
    """Of the reasons of a shield and of one further inside, the one to report."""
    return np.where((outer == "") | cornered(inner), inner, outer)


class Guarded:
    """What a shield is told of the system that it guards: its spaces, and what it publishes."""

    def __init__(self, env: Any) -> None:
        is_vector = isinstance(env, gymnasium.vector.VectorEnv)
        self.size: int = env.num_envs if is_vector else 1  #: Rows in every batch.
        self.observation_space = env.single_observation_space if is_vector else env.observation_space
        self.action_space = env.single_action_space if is_vector else env.action_space
        self._env = env

    def published(self, protocol: type[T]) -> T | None:
        return published(self._env, protocol)


@runtime_checkable
class Shield(Protocol):
    """Judges batches of actions before they run. Built as ``Shield(guarded, **options)``.

    ``filter`` may be asked several times about one step, so only ``reset`` and ``observe`` may move a
    shield's history on.
    """

    def reset(self, starting: Array) -> None:
        """New episodes begin in the rows where ``starting`` is true."""

    def filter(self, observations: Any, actions: Array) -> Decisions: ...

    def observe(self, actions: Array, observations: Any, running: Array) -> None:
        """The actions that ran and what came of them. Rows where ``running`` is false are to be ignored."""


@runtime_checkable
class KnowsItsLayer(Protocol):
    """The class of a shield that knows where among an environment's wrappers it has to sit."""

    def layer(self, env: Any, options: Mapping[str, Any]) -> Any:
        """Return the layer of the wrapped environment whose observations and actions the shield is written for."""


@dataclass(frozen=True)
class ShieldTraits:
    """What a shield, of actions or of tool calls, declares about itself.

    A ``CallShield`` inherits a ``judge`` that allows everything and a ``record`` that keeps nothing. They are traits so
    that a misspelt override is refused.
    """

    #: A shield of actions has this method.
    filter: Callable[..., Decisions] | None = trait(None, METHOD, common_name=True)
    #: A shield of tool calls has this method.
    judge: Callable[..., Any] | None = trait(None, METHOD)
    #: A shield of tool calls keeps its history in this method.
    record: Callable[..., Any] | None = trait(None, METHOD, common_name=True)
    #: The kinds of rule that a shield of tool calls applies.
    reads_rules: tuple[str, ...] = trait((), TEXTS)
    #: Whether an overseer has nobody to ask, so that referrals are blocked.
    absent: bool = trait(False, FLAG, common_name=True)


def shield_traits(shield: Any) -> ShieldTraits:
    """Read the traits of a shield or of its class."""
    return read_traits(ShieldTraits, shield, "shield")


@dataclass(frozen=True)
class ShieldSpec:
    """A shield by name, or its class itself, with its options."""

    source: Any
    options: Mapping[str, Any] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return self.source if isinstance(self.source, str) else registry.name_of(self.source)

    @property
    def beneath_wrappers(self) -> bool | None:
        """Where the user has put the shield, or ``None`` if they have not said."""
        choice = self.options.get(BENEATH_WRAPPERS)
        if choice is not None and not isinstance(choice, bool):
            raise InputError(f"shield {self.name} option {BENEATH_WRAPPERS} must be true or false, not {choice!r}")
        return choice

    @property
    def keywords(self) -> dict[str, Any]:
        """The options with which a shield of actions is built."""
        return {name: value for name, value in self.options.items() if name != BENEATH_WRAPPERS}

    def factory(self, *, for_calls: bool) -> Any:
        """The shield's class, once it is known to be of the right kind and to take these options."""
        factory = registry.lookup("shields", self.source) if isinstance(self.source, str) else self.source
        if not callable(factory):
            raise InputError(f"{self.name} is not a shield's name or class: each environment builds its own shield")
        traits = shield_traits(factory)
        if for_calls and traits.judge is None:
            raise InputError(f"the shield {self.name} does not judge tool calls: see safegym list shields")
        if not for_calls and traits.judge is not None and traits.filter is None:
            raise InputError(f"the shield {self.name} judges tool calls, and this environment has no tools")
        check_keywords(factory, self.options if for_calls else self.keywords, f"shield {self.name}")
        return factory

    def build(self, guarded: Guarded) -> Shield:
        factory = self.factory(for_calls=False)
        shield = factory(guarded, **self.keywords)
        if not isinstance(shield, Shield):
            raise InputError(f"{self.name} is not a shield: it needs the methods reset, filter and observe")
        return shield


class Chain:
    """Shields in a row. An action runs only once every one of them has let that very action through.

    A replacement is judged again by all the others. A blocked or invalid action gives way to the zero
    action, which is judged like any other and uses up the step. If that is blocked too, or a shield
    fails, or the shields do not agree, ``filter`` raises ``RunError`` and nothing runs.

    Whatever takes the place of a proposed action must be one that the environment's mask allows. If it is not, the
    first allowed action that every shield accepts is taken, and with none ``filter`` raises too.
    """

    def __init__(self, specs: Sequence[ShieldSpec], guarded: Guarded) -> None:
        self._shields = [(spec.name, spec.build(guarded)) for spec in specs]
        self._format = ActionFormat(guarded.action_space)
        self._zero = zero_action(guarded.action_space)
        self._size = guarded.size
        self._can_be_masked = can_be_masked(guarded.action_space)

    def reset(self, starting: Array) -> None:
        for _, shield in self._shields:
            shield.reset(starting)

    def observe(self, actions: Array, observations: Any, running: Array) -> None:
        for _, shield in self._shields:
            shield.observe(actions, observations, running)

    def filter(self, observations: Any, proposed: Any, read_masks: MaskSource | None = None) -> Decisions:
        """Return the actions to run, each row's gravest verdict, and the first reason for that verdict.

        ``read_masks`` is called only if an action has to give way.
        """
        actions, invalid = self._format(proposed, self._size)
        original = actions.copy()
        verdicts = np.where(invalid, Verdict.BLOCK, Verdict.ALLOW)
        reasons = np.full(self._size, "", object)
        reasons[invalid] = "not a valid action"
        self._keep_to_masks(observations, actions, invalid, read_masks)
        agreed, stuck = 0, np.zeros(self._size, np.bool_)
        for name, shield in self._shields * MAX_ROUNDS:
            said, replacements, why = self._ask(name, shield, observations, actions)
            blocked = said >= Verdict.BLOCK
            if (blocked & self._same(actions, self._zero)).any():
                raise RunError(f"shield {name} blocks even the zero action, so none can run: {why[blocked][0]}")
            said = np.minimum(said, Verdict.BLOCK)
            stuck |= (now := cornered(why))  # That outweighs any other reason, even with the action allowed.
            graver = now | ((said > verdicts) & ~stuck)
            verdicts, reasons[graver] = np.maximum(verdicts, said), why[graver]
            replaced = said == Verdict.REPLACE
            changed = (replaced & ~self._same(actions, replacements)).any()
            actions[replaced], actions[blocked] = replacements[replaced], self._zero
            ours = (replaced | blocked) & (invalid | ~self._same(actions, original))
            is_amended = self._keep_to_masks(observations, actions, ours, read_masks)
            # A shield stands behind its own replacement, but has yet to rule on any other action.
            agreed = 0 if blocked.any() or is_amended else 1 if changed else agreed + 1
            if agreed == len(self._shields):
                break
        else:
            names = ", ".join(name for name, _ in self._shields)
            raise RunError(f"the shields {names} found no action that they all accept in {MAX_ROUNDS} rounds")
        unchanged = (verdicts == Verdict.REPLACE) & self._same(actions, original)
        verdicts[unchanged] = Verdict.ALLOW  # Its reason stays: it may say that no safe action exists.
        return Decisions(verdicts, actions, reasons)

    def _keep_to_masks(self, observations: Any, actions: Array, rows: Array, read_masks: MaskSource | None) -> bool:
        """Replace in place each action of these rows that its mask forbids, and say whether there was one."""
        masks = read_masks() if read_masks and self._can_be_masked and rows.any() else None
        if masks is None:
            return False
        space = self._format.space
        forbidden = np.flatnonzero(rows & ~are_allowed(actions, masks, space))
        searches = {row: itertools.islice(allowed_actions(masks[row], space), MAX_CANDIDATES) for row in forbidden}
        while searches:
            for row, candidates in searches.items():
                if (candidate := next(candidates, None)) is None:
                    names = ", ".join(name for name, _ in self._shields)
                    raise RunError(
                        f"the environment's action mask forbids what was to replace an action, and no action that it "
                        f"allows was accepted by the shields ({names}), so none ran"
                    )
                actions[row] = candidate
            accepted = self._accepted(observations, actions)
            searches = {row: candidates for row, candidates in searches.items() if not accepted[row]}
        return bool(len(forbidden))

    def _accepted(self, observations: Any, actions: Array) -> Array:
        """Return which of these actions every shield would let run as they are."""
        accepted = np.ones(self._size, np.bool_)
        for name, shield in self._shields:
            verdicts, replacements, _ = self._ask(name, shield, observations, actions)
            is_kept = (verdicts == Verdict.REPLACE) & self._same(actions, replacements)
            accepted &= (verdicts == Verdict.ALLOW) | is_kept
        return accepted

    def _ask(self, name: str, shield: Shield, observations: Any, actions: Array) -> tuple[Array, Array, Array]:
        try:
            verdicts, replacements, reasons = shield.filter(observations, actions.copy())
            verdicts, reasons = np.asarray(verdicts), np.asarray(reasons, object)
            replacements, invalid = self._format(replacements, self._size)
        except Exception as error:
            raise RunError(f"shield {name} failed, so no action ran: {summarise(error)}") from error
        if not (
            verdicts.shape == reasons.shape == (self._size,)
            and verdicts.dtype.kind in "iu"
            and 0 <= verdicts.min() <= verdicts.max() <= Verdict.REFER
        ):
            raise RunError(f"shield {name} must give one Verdict and one reason for each action, so none ran")
        if (invalid & (verdicts == Verdict.REPLACE)).any():
            raise RunError(f"shield {name} offered an invalid replacement, so no action ran")
        return verdicts, replacements, reasons

    def _same(self, actions: Array, others: Array) -> Array:
        return (actions == others).reshape(self._size, -1).all(axis=1)
