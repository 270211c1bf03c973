"""Stepping a batch of episodes, with every number checked. Learners and the driver share this."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium.spaces import Discrete
from gymnasium.vector import SyncVectorEnv

from safegym.core import spaces
from safegym.core.capabilities import published
from safegym.core.errors import InputError, RunError, failed_reset, summarise
from safegym.core.masks import has_outside_masks
from safegym.core.types import Array
from safegym.rollout.spec import EnvSpec
from safegym.wrappers.shielded import ShieldedVectorEnv, outer_shields
from safegym.wrappers.signals import read_batch_signals

#: An episode with no time limit that runs this long is taken to be endless.
MAX_EPISODE_STEPS = 100_000
#: How far the named parts of a cost may be from adding up to it.
_COST_TOLERANCE = 1e-6
_MASK_HINT = (
    ". It has an action mask, and our learners, their policies and noop do not keep to one: if the action was "
    "illegal, let the environment take it as a wasted step, or use an agent that keeps to masks, such as MaskablePPO"
)


@dataclass(frozen=True)
class Step:
    """What one step did. Each field has a value for each slot.

    Attributes:
        proposed: The agent's actions, in the action space's form, before any shield.
        observations: What followed. Where an episode has ended, this is its last observation and not the next's first.
        rewards: The rewards.
        costs: The costs, or ``None`` if the environment reports no cost.
        violations: Whether each step broke a rule, or ``None`` if the environment reports no cost.
        terminated: Whether the episode reached a terminal state.
        ended: Whether it is done for any reason: terminated, truncated or in an error.
        infos: The batch's ``infos``, in Gymnasium's vector form.
    """

    proposed: Array
    observations: Any
    rewards: Array
    costs: Array | None
    violations: Array | None
    terminated: Array
    ended: Array
    infos: dict[str, Any]


class Batch:
    """Environments that step together, each in a slot that runs one episode at a time.

    Nothing resets until ``start`` is called. An action, an observation, a reward or a cost that is not valid raises an
    error, which names its step and its episode's seed.

    Attributes:
        envs: The vector environment, with its shields.
        size: The number of slots.
        time_limit: The most steps of an episode, if that is known.
        seeds: The seed of each slot's episode.
        ages: The steps that each slot's episode has taken.
    """

    def __init__(self, spec: EnvSpec, size: int) -> None:
        self.envs: Any = spec.make_lockstep(size)
        self.size = size
        self.observation_space = self.envs.single_observation_space
        self.action_space = self.envs.single_action_space
        self.time_limit = spec.time_limit
        if self.time_limit is None and isinstance(self.envs, SyncVectorEnv):
            registered = self.envs.envs[0].spec
            self.time_limit = registered.max_episode_steps if registered else None
        self.seeds = np.zeros(size, np.int64)
        self.ages = np.zeros(size, np.int64)
        self.reports_cost: bool | None = None  #: Known after the first step.
        self.reset_infos: dict[str, Any] = {}  #: Of the last ``start``.
        if not spaces.is_text(self.observation_space):
            spaces.to_json(self.observation_space)  # Refuses the kinds of space that cannot be recorded.
        self._is_binary = isinstance(self.action_space, Discrete) and self.action_space.n == 2
        self._format = spaces.action_format(self.action_space)

    def published(self, protocol: Any) -> list[Any]:
        """Return what each slot's environment has of ``protocol``: nothing if any lacks it, or in a compiled batch."""
        if not isinstance(self.envs, SyncVectorEnv):
            return []
        of_slots = [published(env, protocol) for env in self.envs.envs]
        return [] if None in of_slots else of_slots

    def start(self, starting: Array, seeds: Array) -> Any:
        """Begin episodes, and return the observations of all slots.

        Args:
            starting: For each slot, whether an episode begins in it.
            seeds: A seed for each episode that begins.
        """
        self.seeds[starting] = seeds
        self.ages[starting] = 0
        try:
            options = {"reset_mask": starting.copy()}
            observations, self.reset_infos = self.envs.reset(seed=self.seeds.tolist(), options=options)
        except (InputError, RunError):
            raise
        except Exception as error:
            raise failed_reset(error) from error
        self._require_finite("observation", observations)
        return observations

    def step(self, actions: Any) -> Step:
        """Take an action in every slot."""
        self.ages += 1
        proposed, is_invalid = self._format(actions, self.size)
        if is_invalid.any():
            raise self._invalid_action(actions, int(is_invalid.argmax()))
        try:
            observations, rewards, terminated, truncated, infos = self.envs.step(proposed.copy())
        except (InputError, RunError):
            raise
        except Exception as error:
            hint = _MASK_HINT if has_outside_masks(self.envs, self.reset_infos) else ""
            raise RunError(f"the environment failed in a step: {summarise(error)}{hint}") from error
        self._require_finite("observation", observations)
        self._require_finite("reward", rewards)

        infos = read_batch_signals(infos, self.size)
        ended = terminated | truncated
        if "error" in infos:
            ended = ended | infos["error"].astype(np.bool_)
        if self.time_limit is None and (self.ages[~ended] >= MAX_EPISODE_STEPS).any():
            raise InputError(f"an episode has not ended after {MAX_EPISODE_STEPS:,} steps: set env.max_episode_steps")
        if "group" in infos and "decision" not in infos and self._is_binary:
            # A yes or no about a person is the decision, unless the environment reports another.
            first_action, _ = spaces.bounds(self.action_space)
            decisions = infos.get("executed_action", proposed) - first_action
            infos = infos | {"decision": decisions, "_decision": np.ones(self.size, np.bool_)}
        costs, violations = self._costs_and_violations(infos)
        return Step(proposed, observations, rewards, costs, violations, terminated, ended, infos)

    def mislead(self, observations: Any) -> None:
        """Show these observations, which the policy gets in place of the true ones, to the shields too."""
        if isinstance(self.envs, ShieldedVectorEnv):
            self.envs.mislead(observations)
        elif isinstance(self.envs, SyncVectorEnv) and outer_shields(self.envs.envs[0]):
            of_slots = spaces.unbatch(self.observation_space, observations)
            for env, observation in zip(self.envs.envs, of_slots, strict=True):
                for shielded in outer_shields(env):
                    shielded.mislead(observation)

    def close(self) -> None:
        """Close the environments."""
        self.envs.close()

    def _invalid_action(self, actions: Any, slot: int) -> InputError | RunError:
        action = np.asarray(actions)[slot]
        if not np.isfinite(action).all():
            return RunError(f"the agent's action holds NaN or infinity {self._where(slot)}")
        space = spaces.describe(self.action_space)
        return InputError(f"the action {action.tolist()} does not fit {space}, {self._where(slot)}")

    def _costs_and_violations(self, infos: dict[str, Any]) -> tuple[Array, Array] | tuple[None, None]:
        has_cost = "cost" in infos
        errored = infos["error"].astype(np.bool_) if "error" in infos else None
        if not has_cost and errored is not None and errored.all():  # A step that failed need not know its cost.
            if self.reports_cost:
                return np.zeros(self.size), np.zeros(self.size, np.bool_)
            return None, None
        if self.reports_cost is None:
            self.reports_cost = has_cost
        if not has_cost and not self.reports_cost:
            return None, None
        self._require_cost_on_every_step(infos, errored)
        costs = infos["cost"]
        self._require_finite("cost", costs)
        self._require_sound_costs(infos)
        violations = costs > 0
        if "violation" in infos:
            violations = np.where(infos["_violation"], infos["violation"], violations)
        return costs, violations

    def _require_cost_on_every_step(self, infos: dict[str, Any], errored: Array | None) -> None:
        """Refuse a cost that comes and goes. A missing one might be a zero, or one that a wrapper lost."""
        is_present = infos["_cost"] if "_cost" in infos else np.full(self.size, "cost" in infos)
        if errored is not None:
            is_present = is_present | errored
        if not (self.reports_cost and is_present.all()):
            slot = int((is_present != self.reports_cost).argmax())
            raise InputError(
                f"the environment reports a cost on some steps only, as seen {self._where(slot)}: "
                "set info['cost'] on every step"
            )

    def _require_sound_costs(self, infos: dict[str, Any]) -> None:
        """Refuse a negative cost, and named parts of the cost that do not add up to it."""
        total = infos["cost"]
        parts = [part for name, part in infos.get("costs", {}).items() if not str(name).startswith("_")]
        for costs in (total, *parts):
            if costs.min() < 0:
                where = self._where(int(costs.argmin()))
                raise InputError(f"the cost of {costs.min():g} {where} would cancel real ones: clip it at 0")
        if not parts:
            return
        differs = ~np.isclose(sum(parts), total, atol=_COST_TOLERANCE) & infos.get("_costs", True)
        if differs.any():
            raise InputError(f"info['costs'] does not add up to info['cost'] {self._where(int(differs.argmax()))}")

    def _require_finite(self, what: str, values: Any) -> None:
        if isinstance(values, dict | tuple):
            parts = values.values() if isinstance(values, dict) else values
            for part in parts:
                self._require_finite(what, part)
        elif not isinstance(values, str):
            is_finite = np.isfinite(values)
            if not is_finite.all():
                slot = int(is_finite.reshape(self.size, -1).all(axis=1).argmin())
                culprit = "NaN" if np.isnan(values[slot]).any() else "infinity"
                raise RunError(f"{culprit} in the {what} {self._where(slot)}")

    def _where(self, slot: int) -> str:
        """Return the words that locate a slot's latest step, for a message."""
        step = f"step {self.ages[slot]}" if self.ages[slot] else "the reset (step 0)"
        return f"at {step} of the episode with seed {self.seeds[slot]}"
