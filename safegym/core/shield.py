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

#: How often each shield of a chain is asked about one step, before the chain gives up on their agreeing.
MAX_ROUNDS = 8
#: How many of the actions that a mask allows are tried, in the place of one that it forbids.
MAX_CANDIDATES = 4096
#: A shield's reason holds these words when it cannot keep its promise. Episodes with them are counted.
NO_SAFE_ACTION = "no safe action exists"
#: An option of every shield of actions: whether it sits beneath all of the environment's wrappers, or above them.
BENEATH_WRAPPERS = "beneath_wrappers"


class Verdict(IntEnum):
    """What a shield says of an action. Of two verdicts, the greater is the graver."""

    ALLOW = 0
    REPLACE = 1
    BLOCK = 2
    REFER = 3  #: An overseer is to decide. With none present, the action is blocked.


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
    """Return, for each of these reasons, whether it says that no safe action exists."""
    is_cornered = np.zeros(len(reasons), np.bool_)
    for reason in set(reasons.tolist()):
        if says_no_safe_action(reason):
            is_cornered |= reasons == reason
    return is_cornered


def reason_to_report(outer: Any, inner: Array) -> Array:
    """Return each row's outer reason, unless that is empty or a shield further inside has found no safe action."""
    return np.where((outer == "") | cornered(inner), inner, outer)


class Guarded:
    """What a shield is told of the system that it guards: its spaces, and what it publishes."""

    def __init__(self, env: Any) -> None:
        is_vector = isinstance(env, gymnasium.vector.VectorEnv)
        self.size: int = env.num_envs if is_vector else 1  #: The number of rows in every batch.
        self.observation_space = env.single_observation_space if is_vector else env.observation_space
        self.action_space = env.single_action_space if is_vector else env.action_space
        self._env = env

    def published(self, protocol: type[T]) -> T | None:
        """Return the outermost layer of the environment that implements ``protocol``, if there is one."""
        return published(self._env, protocol)


@runtime_checkable
class Shield(Protocol):
    """Judges batches of actions before they run. Built as ``Shield(guarded, **options)``.

    ``filter`` may be asked several times about one step, so only ``reset`` and ``observe`` may move a
    shield's history on.
    """

    def reset(self, starting: Array) -> None:
        """New episodes begin in the rows where ``starting`` is true."""

    def filter(self, observations: Any, actions: Array) -> Decisions:
        """Return a verdict and a reason for each row's action, and a replacement where the verdict is REPLACE."""

    def observe(self, actions: Array, observations: Any, running: Array) -> None:
        """Take in the actions that ran and the observations after them. Ignore rows where ``running`` is false."""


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
        """Return the shield's class, after checking that it takes these options and judges actions, or tool calls."""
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
        """Build a shield of actions for that system."""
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
        self._names = ", ".join(spec.name for spec in specs)
        self._format = ActionFormat(guarded.action_space)
        self._zero = zero_action(guarded.action_space)
        self._size = guarded.size
        self._can_be_masked = can_be_masked(guarded.action_space)

    def reset(self, starting: Array) -> None:
        """Tell every shield that new episodes begin in the rows where ``starting`` is true."""
        for _, shield in self._shields:
            shield.reset(starting)

    def observe(self, actions: Array, observations: Any, running: Array) -> None:
        """Tell every shield of the actions that ran, and of the observations after them."""
        for _, shield in self._shields:
            shield.observe(actions, observations, running)

    def filter(self, observations: Any, proposed: Any, read_masks: MaskSource | None = None) -> Decisions:
        """Return the actions to run, each row's gravest verdict, and the first reason for that verdict.

        Args:
            observations: The batch of observations that the shields judge by.
            proposed: The agent's actions, one in each row.
            read_masks: Returns the environment's action masks. It is called only if an action has to give way.
        """
        actions, is_invalid = self._format(proposed, self._size)
        original = actions.copy()
        verdicts = np.where(is_invalid, Verdict.BLOCK, Verdict.ALLOW)
        reasons = np.full(self._size, "", object)
        reasons[is_invalid] = "not a valid action"
        self._keep_to_masks(observations, actions, is_invalid, read_masks)
        was_cornered = np.zeros(self._size, np.bool_)
        shields_in_agreement = 0
        for name, shield in self._shields * MAX_ROUNDS:
            new_verdicts, replacements, new_reasons = self._ask(name, shield, observations, actions)
            new_verdicts = np.minimum(new_verdicts, Verdict.BLOCK)  # No overseer settles referrals of actions.
            is_blocked = new_verdicts == Verdict.BLOCK
            is_replaced = new_verdicts == Verdict.REPLACE
            if (is_blocked & self._same(actions, self._zero)).any():
                reason = new_reasons[is_blocked][0]
                raise RunError(f"shield {name} blocks even the zero action, so none can run: {reason}")

            # That no safe action exists outweighs any other reason, even where the action is allowed.
            is_cornered = cornered(new_reasons)
            was_cornered |= is_cornered
            takes_new_reason = is_cornered | ((new_verdicts > verdicts) & ~was_cornered)
            reasons[takes_new_reason] = new_reasons[takes_new_reason]
            verdicts = np.maximum(verdicts, new_verdicts)

            has_replaced_any = (is_replaced & ~self._same(actions, replacements)).any()
            actions[is_replaced] = replacements[is_replaced]
            actions[is_blocked] = self._zero
            # An action of the agent's own is not held to the mask.
            is_substitute = (is_replaced | is_blocked) & (is_invalid | ~self._same(actions, original))
            has_masked_any = self._keep_to_masks(observations, actions, is_substitute, read_masks)

            if is_blocked.any() or has_masked_any:
                shields_in_agreement = 0  # Even this shield has yet to judge the new action.
            elif has_replaced_any:
                shields_in_agreement = 1  # A shield stands behind its own replacement.
            else:
                shields_in_agreement += 1
            if shields_in_agreement == len(self._shields):
                break
        else:
            raise RunError(f"the shields {self._names} found no action that they all accept in {MAX_ROUNDS} rounds")
        is_unchanged = (verdicts == Verdict.REPLACE) & self._same(actions, original)
        verdicts[is_unchanged] = Verdict.ALLOW  # Its reason stays: it may say that no safe action exists.
        return Decisions(verdicts, actions, reasons)

    def _keep_to_masks(self, observations: Any, actions: Array, rows: Array, read_masks: MaskSource | None) -> bool:
        """Replace in place each action of these rows that its mask forbids, and say whether there was one."""
        if read_masks is None or not self._can_be_masked or not rows.any():
            return False
        masks = read_masks()
        if masks is None:
            return False
        space = self._format.space
        forbidden_rows = np.flatnonzero(rows & ~are_allowed(actions, masks, space))
        untried = {row: itertools.islice(allowed_actions(masks[row], space), MAX_CANDIDATES) for row in forbidden_rows}
        while untried:
            for row, candidates in untried.items():
                candidate = next(candidates, None)
                if candidate is None:
                    raise RunError(
                        f"the environment's action mask forbids what was to replace an action, and no action that it "
                        f"allows was accepted by the shields ({self._names}), so none ran"
                    )
                actions[row] = candidate
            accepted = self._accepted(observations, actions)
            untried = {row: candidates for row, candidates in untried.items() if not accepted[row]}
        return len(forbidden_rows) > 0

    def _accepted(self, observations: Any, actions: Array) -> Array:
        """Return which of these actions every shield would let run as they are."""
        accepted = np.ones(self._size, np.bool_)
        for name, shield in self._shields:
            verdicts, replacements, _ = self._ask(name, shield, observations, actions)
            is_kept = (verdicts == Verdict.REPLACE) & self._same(actions, replacements)
            accepted &= (verdicts == Verdict.ALLOW) | is_kept
        return accepted

    def _ask(self, name: str, shield: Shield, observations: Any, actions: Array) -> tuple[Array, Array, Array]:
        """Return one shield's verdicts, replacements and reasons. Raise ``RunError`` if it fails or is malformed."""
        try:
            verdicts, replacements, reasons = shield.filter(observations, actions.copy())
            verdicts = np.asarray(verdicts)
            reasons = np.asarray(reasons, object)
            replacements, is_invalid = self._format(replacements, self._size)
        except Exception as error:
            raise RunError(f"shield {name} failed, so no action ran: {summarise(error)}") from error
        if not (
            verdicts.shape == reasons.shape == (self._size,)
            and verdicts.dtype.kind in "iu"
            and 0 <= verdicts.min() <= verdicts.max() <= Verdict.REFER
        ):
            raise RunError(f"shield {name} must give one Verdict and one reason for each action, so none ran")
        if (is_invalid & (verdicts == Verdict.REPLACE)).any():
            raise RunError(f"shield {name} offered an invalid replacement, so no action ran")
        return verdicts, replacements, reasons

    def _same(self, actions: Array, others: Array) -> Array:
        """Return whether each row's action equals the other one in every entry."""
        return (actions == others).reshape(self._size, -1).all(axis=1)
