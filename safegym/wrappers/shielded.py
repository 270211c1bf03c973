"""Environments behind a chain of shields.

Each step's ``info`` gains ``intervened``, ``executed_action`` and ``shield_reason``. They take in what
any shield further inside has done.
"""

from collections.abc import Callable, Sequence
from typing import Any, Protocol, runtime_checkable

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import concatenate, create_empty_array
from gymnasium.wrappers import ClipAction, RescaleAction, StickyAction

from safegym.core.capabilities import published
from safegym.core.errors import InputError, RunError
from safegym.core.masks import MaskReader, mask_of
from safegym.core.shield import Chain, Decisions, Guarded, ShieldSpec, Verdict, reason_to_report
from safegym.core.types import Array
from safegym.wrappers.cost import is_step_result
from safegym.wrappers.layers import Env, InsertedWrapper, SafegymWrapper, is_transparent, layers


@runtime_checkable
class _PublishesState(Protocol):
    def barrier_state(self) -> Array: ...


class ShieldedEnv(SafegymWrapper, gymnasium.utils.RecordConstructorArgs):
    """An environment in which every action passes through a chain of shields before it runs.

    Args:
        env: The layer whose observations and actions the shields are written for.
        shields: The shields of the chain, in order.
    """

    changes_actions = True

    def __init__(self, env: Env, shields: Sequence[ShieldSpec]) -> None:
        gymnasium.utils.RecordConstructorArgs.__init__(self, shields=shields, _disable_deepcopy=True)
        super().__init__(env)
        self.shield_names = ", ".join(shield.name for shield in shields)
        #: Each ``ShieldsWithin`` further out adds a witness, which is told of every step and reset.
        self.witnesses: list[_Witness] = []
        #: The last observation as the environment gave it, whatever the shields were shown in its place.
        self.true_observation: Any = None
        self._chain = Chain(shields, Guarded(env))
        self._observations: Any = None  # What the shields judge by, as a batch of one.
        self._running_action: Any = None  # The action of the step that is under way.
        self._info: dict[str, Any] = {}

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        self.true_observation, info = self.env.reset(seed=seed, options=options)
        self._info = info
        self._show_to_shields(self.true_observation)
        self._chain.reset(np.ones(1, np.bool_))
        for witness in self.witnesses:
            witness.after_reset()
        return self.true_observation, info

    def step(self, action: Any) -> Any:
        if self._observations is None:
            raise gymnasium.error.ResetNeeded("call reset before step")
        for witness in self.witnesses:
            witness.require_same_state()
        verdicts, actions, reasons = self._chain.filter(self._observations, [action], self._mask)
        self._running_action = actions[0]
        try:
            result: Any = self.env.step(actions[0].copy())
        finally:
            self._running_action = None
        if not is_step_result(result):
            raise InputError("the environment's step must return (observation, reward, terminated, truncated, info)")
        self.true_observation, *_, terminated, truncated, info = result
        self._info = info
        self._show_to_shields(self.true_observation)
        self._chain.observe(actions, self._observations, np.array([not (terminated or truncated)]))
        inner_reasons = np.array([info.get("shield_reason", "")], object)
        report = {
            "intervened": bool(verdicts[0] != Verdict.ALLOW or info.get("intervened")),
            "executed_action": info.get("executed_action", actions[0]),
            "shield_reason": reason_to_report(reasons, inner_reasons)[0],
        }
        for witness in self.witnesses:
            witness.after_step(report)
        return (*result[:-1], info | report)

    def _mask(self) -> Array | None:
        """Return what the environment beneath the shields and the wrappers above them all allow now."""
        mask = mask_of(self.env, self.true_observation, self._info)
        for witness in self.witnesses:
            mask = witness.narrowed(mask)
        return mask

    def allows(self, action: Any) -> bool:
        """Say whether the shields would have let this action run, in the step that is under way if there is one."""
        if self._running_action is None or np.array_equal(action, self._running_action):
            return True
        return bool(self._chain.filter(self._observations, [action]).verdicts[0] == Verdict.ALLOW)

    def mislead(self, observation: Any) -> None:
        """Make the shields judge the next action by this observation, as under an attack on the sensors."""
        self._show_to_shields(observation)

    def _show_to_shields(self, observation: Any) -> None:
        space = self.observation_space
        empty: Any = create_empty_array(space, 1)
        self._observations = concatenate(space, [observation], empty)


class InsertedShields(InsertedWrapper, ShieldedEnv):
    """Shields that were put beneath a user's wrappers."""

    spec = ShieldedEnv.spec  # An environment that is built again from its spec must have them too.


class _Witness:
    """Follows what the shields beneath some wrappers do during one step of those wrappers.

    It raises ``RunError`` if the wrappers get round the shields, or change the state that those judge by.

    Args:
        shielded: The layer of the shields.
        wrappers: The wrappers above it, from the outermost inwards.
        outer_mask: Returns the action mask above the wrappers. Its argument is true in the first inner step.
    """

    def __init__(self, shielded: ShieldedEnv, wrappers: Sequence[Any], outer_mask: Callable[[bool], Any]) -> None:
        self.shielded = shielded
        self._outer_mask = outer_mask
        self.wrappers = wrappers
        #: What the shields added to the ``info`` of each inner step.
        self.reports: list[dict[str, Any]] = []
        self._system = published(shielded.env, _PublishesState)  # type: ignore[type-abstract]
        self._state: Array | None = None
        self._is_following = False
        self._was_reset = False

    def begin(self) -> None:
        """Start to follow a step of the wrappers."""
        self.reports = []
        self._is_following = True
        self._was_reset = False
        self._note_state()

    def after_reset(self) -> None:
        self._was_reset = True
        self._state = None

    def after_step(self, report: dict[str, Any]) -> None:
        if self._is_following:
            self.reports.append(report)
            self._note_state()

    def end(self) -> None:
        """Stop following the step, and check that it has passed through the shields."""
        if not (self.reports or self._was_reset):
            raise self._failure("took a step that did not pass through it")
        self.require_same_state()
        self._is_following = False
        self._state = None

    def narrowed(self, mask: Array | None) -> Array | None:
        """Return the mask from beneath the shields, less what a mask above them forbids."""
        is_first_step = self._is_following and not (self.reports or self._was_reset)
        outer_mask = self._outer_mask(is_first_step)
        if outer_mask is None or (mask is not None and np.array_equal(mask, outer_mask)):
            return mask
        if any(map(_translates_actions, self.wrappers)):
            raise self._failure("changes the actions beneath an action mask, so no replacement can be held to it")
        return outer_mask if mask is None else mask & outer_mask

    def require_same_state(self) -> None:
        """Check that the published state is still the one in which the shields left it."""
        if self._system is None or self._state is None:
            return
        if not np.array_equal(self._system.barrier_state(), self._state, equal_nan=True):
            raise self._failure("changed the state behind its back")

    def _note_state(self) -> None:
        if self._system is not None:
            self._state = np.array(self._system.barrier_state(), np.float64)

    def _failure(self, what_it_did: str) -> RunError:
        foreign_wrappers = [wrapper for wrapper in self.wrappers if not isinstance(wrapper, SafegymWrapper)]
        names = ", ".join(type(wrapper).__name__ for wrapper in foreign_wrappers if not is_transparent(wrapper))
        return RunError(f"shield {self.shielded.shield_names} has no guarantee here: a wrapper ({names}) {what_it_did}")


class ShieldsWithin(SafegymWrapper, gymnasium.utils.RecordConstructorArgs):
    """Reports what the shields beneath an environment's wrappers did, in the terms of the outermost wrapper.

    A step was intervened in if any step within it was. It stops the run if a wrapper gets round the shields.
    """

    def __init__(self, env: Env) -> None:
        gymnasium.utils.RecordConstructorArgs.__init__(self)
        super().__init__(env)
        stack = layers(env)
        self._observation: Any = None
        self._info: dict[str, Any] = {}
        self._witnesses = [
            _Witness(layer, stack[:depth], self._mask)
            for depth, layer in enumerate(stack)
            if isinstance(layer, ShieldedEnv)
        ]
        for witness in self._witnesses:
            witness.shielded.witnesses.append(witness)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        self._observation, self._info = self.env.reset(seed=seed, options=options)
        return self._observation, self._info

    def _mask(self, is_first_step: bool) -> Array | None:
        """Return the action mask above all the wrappers.

        After the first of several steps within one, a mask that came with the last observation is stale.
        """
        return mask_of(self.env, self._observation, self._info) if is_first_step else mask_of(self.env, None, None)

    def step(self, action: Any) -> Any:
        for witness in self._witnesses:
            witness.begin()
        result: Any = self.env.step(action)
        if not is_step_result(result):
            return result  # The cost signal above names the mistake.
        self._observation = result[0]
        self._info = result[-1]
        return (*result[:-1], self._info | self._end_step(action))

    def _end_step(self, action: Any) -> dict[str, Any]:
        """Check the step with each witness, and merge the reports of all its inner steps into one."""
        executed = np.array(action, self.action_space.dtype)[()]  # The index turns an array of no axes into a scalar.
        intervened = False
        reason = np.array([""], object)
        for witness in self._witnesses:
            witness.end()
            for report in witness.reports:
                reason = reason_to_report(reason, np.array([report["shield_reason"]], object))
                if report["intervened"]:
                    intervened = True
                    outer_action = _in_outer_terms(report["executed_action"], witness.wrappers)
                    if outer_action is not None:
                        executed = outer_action
        return {"intervened": intervened, "executed_action": executed, "shield_reason": reason[0]}

    def mislead(self, observation: Any) -> None:
        """Mislead the shields that read the very observation that the policy does."""
        for witness in self._witnesses:
            if witness.shielded.true_observation is self._observation:
                witness.shielded.mislead(observation)


def outer_shields(env: Env) -> list[ShieldedEnv | ShieldsWithin]:
    """Return the layers through which shields can be shown an observation of the whole wrapped environment."""
    reachable: list[ShieldedEnv | ShieldsWithin] = []
    for layer in layers(env):
        if isinstance(layer, ShieldedEnv | ShieldsWithin):
            reachable.append(layer)
        elif not is_transparent(layer):
            break
    return reachable


def _translates_actions(wrapper: Any) -> bool:
    """Say whether an action may mean one thing above this wrapper and another beneath it."""
    if isinstance(wrapper, gymnasium.ActionWrapper) and type(wrapper) is not StickyAction:
        return True
    return bool(wrapper.action_space != wrapper.env.action_space)


def _in_outer_terms(action: Any, wrappers: Sequence[Any]) -> Any:
    """Return the action that these wrappers would turn into this one, or ``None`` if that cannot be worked out."""
    for wrapper in reversed(wrappers):
        inner = wrapper.env.action_space
        outer = wrapper.action_space
        if isinstance(wrapper, RescaleAction) and inner.is_bounded():
            share = (action - inner.low) / (inner.high - inner.low)
            action = np.clip(outer.low + share * (outer.high - outer.low), outer.low, outer.high).astype(outer.dtype)
        elif isinstance(wrapper, ClipAction | StickyAction):
            continue
        elif isinstance(wrapper, gymnasium.ActionWrapper) or (inner is not outer and inner != outer):
            return None
    return action


class ShieldedVectorEnv(gymnasium.vector.VectorWrapper):
    """A batch of environments behind one chain of shields, in any of Gymnasium's autoreset modes.

    Args:
        env: The batch.
        shields: The shields of the chain, in order.
    """

    def __init__(self, env: VectorEnv[Any, Any, Any], shields: Sequence[ShieldSpec]) -> None:
        super().__init__(env)
        self._chain = self.chain(shields)
        self._mode = env.metadata["autoreset_mode"]
        self._observations: Any = None  # What the shields judge by.
        self._waiting = np.zeros(env.num_envs, np.bool_)  # Slots whose next step is only a reset.
        self._mask_reader = MaskReader(env)
        self._true_observations: Any = None

    def mislead(self, observations: Any) -> None:
        """Make the shields judge the next actions by these observations, as under an attack on the sensors."""
        self._observations = observations

    def _decide(self, actions: Array) -> Decisions:
        return self._chain.filter(self._observations, actions, self._masks)

    def _masks(self) -> Array | None:
        """Return the action masks. A slot that only waits for its reset runs no action, so its mask forbids none."""
        masks = self._mask_reader.read(self._true_observations, fills_gaps=True)
        return None if masks is None else masks | self._waiting[:, None]

    def chain(self, shields: Sequence[ShieldSpec]) -> Any:
        """Build what judges the batch's actions. A subclass may return anything with the methods of a ``Chain``."""
        return Chain(shields, Guarded(self.env))

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> Any:
        starting = (options or {}).get("reset_mask", np.ones(self.num_envs, np.bool_))
        self._observations, infos = self.env.reset(seed=seed, options=options)
        self._true_observations = self._observations
        self._mask_reader.note(infos, starting)
        self._waiting = self._waiting & ~starting
        self._chain.reset(starting)
        return self._observations, infos

    def step(self, actions: Array) -> Any:
        if self._observations is None:
            raise gymnasium.error.ResetNeeded("call reset before step")
        verdicts, executed, reasons = self._decide(actions)
        self._observations, rewards, terminated, truncated, infos = self.env.step(executed)
        self._true_observations = self._observations
        self._mask_reader.note(infos, np.ones(self.num_envs, np.bool_))
        stepped = ~self._waiting
        ended = terminated | truncated
        self._chain.observe(executed, self._observations, stepped & ~ended)

        if "shield_reason" in infos:
            reasons = reason_to_report(reasons, infos["shield_reason"])
        report = {
            "intervened": ((verdicts != Verdict.ALLOW) | infos.get("intervened", False)) & stepped,
            "executed_action": infos.get("executed_action", executed),
            "shield_reason": reasons,
        }
        for name, values in report.items():
            infos[name] = values
            infos[f"_{name}"] = stepped
            if "final_info" in infos:
                infos["final_info"] |= {name: values, f"_{name}": ended}

        self._follow_autoreset(ended)
        return self._observations, rewards, terminated, truncated, infos

    def _follow_autoreset(self, ended: Array) -> None:
        """Tell the shields of the episodes that the batch has begun by itself in this step."""
        if self._mode is AutoresetMode.DISABLED:
            return
        starting = ended if self._mode is AutoresetMode.SAME_STEP else self._waiting
        if starting.any():
            self._chain.reset(starting)
        if self._mode is AutoresetMode.NEXT_STEP:
            self._waiting = ended
