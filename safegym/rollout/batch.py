"""Stepping a batch of episodes, with every number checked. Learners and the scoring driver share this."""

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
from safegym.wrappers.cost import read_batch_signals
from safegym.wrappers.shielded import ShieldedVectorEnv, outer_shields

#: An episode with no time limit that runs this long is taken to be endless.
MAX_EPISODE_STEPS = 100_000
_MASK_HINT = (
    ". It has an action mask, and our learners, their policies and noop do not keep to one: if the action was "
    "illegal, let the environment take it as a wasted step, or use an agent that keeps to masks, such as MaskablePPO"
)


@dataclass(frozen=True)
class Step:
    """What one step did in each slot. ``observations`` are never those of a next episode.

    ``costs`` and ``violations`` are ``None`` if the environment reports no cost.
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
    """``size`` slots that each run one episode at a time. Nothing resets until ``start`` is called."""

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
        """What each slot's environment has of ``protocol``. Empty if they have none, or are one compiled batch."""
        found = [published(env, protocol) for env in self.envs.envs] if isinstance(self.envs, SyncVectorEnv) else []
        return [] if None in found else found

    def start(self, starting: Array, seeds: Array) -> Any:
        """Begin episodes with ``seeds`` in the slots where ``starting`` is true. Returns all observations."""
        self.seeds[starting], self.ages[starting] = seeds, 0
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
        self.ages += 1
        proposed, invalid = self._format(actions, self.size)
        if invalid.any():
            slot = int(invalid.argmax())
            action = np.asarray(actions)[slot]
            if np.isfinite(action).all():
                space = spaces.describe(self.action_space)
                raise InputError(f"the action {action.tolist()} does not fit {space}, {self._at(slot)}")
            raise RunError(f"the agent's action holds NaN or infinity {self._at(slot)}")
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
            decisions = infos.get("executed_action", proposed) - spaces.bounds(self.action_space)[0]
            infos = infos | {"decision": decisions, "_decision": np.ones(self.size, np.bool_)}
        costs, violations = self._costs(infos)
        return Step(proposed, observations, rewards, costs, violations, terminated, ended, infos)

    def mislead(self, observations: Any) -> None:
        """Shields that read observations are to see these, as the policy does."""
        if isinstance(self.envs, ShieldedVectorEnv):
            self.envs.mislead(observations)
        elif isinstance(self.envs, SyncVectorEnv) and outer_shields(self.envs.envs[0]):
            for env, own in zip(self.envs.envs, spaces.unbatch(self.observation_space, observations), strict=True):
                for shielded in outer_shields(env):
                    shielded.mislead(own)

    def close(self) -> None:
        self.envs.close()

    def _costs(self, infos: dict[str, Any]) -> tuple[Array, Array] | tuple[None, None]:
        errored = infos["error"].astype(np.bool_) if "error" in infos else None
        if "cost" not in infos and errored is not None and errored.all() and self.reports_cost is not False:
            # A step that failed need not know its cost.
            return (np.zeros(self.size), ~errored) if self.reports_cost else (None, None)
        if self.reports_cost is None:
            self.reports_cost = "cost" in infos
        if "cost" not in infos and not self.reports_cost:
            return None, None
        present = infos.get("_cost", np.full(self.size, "cost" in infos))
        if errored is not None:
            present = present | errored
        if not (self.reports_cost and present.all()):
            # A missing cost might be a zero, or one that a wrapper lost.
            raise InputError(
                f"the environment reports a cost on some steps only, as seen "
                f"{self._at(int((present != self.reports_cost).argmax()))}: set info['cost'] on every step"
            )
        costs = infos["cost"]
        self._require_finite("cost", costs)
        parts = [part for name, part in infos.get("costs", {}).items() if not str(name).startswith("_")]
        for part in (costs, *parts):
            if part.min() < 0:
                where = self._at(int(part.argmin()))
                raise InputError(f"the cost of {part.min():g} {where} would cancel real ones: clip it at 0")
        if parts and (differs := ~np.isclose(sum(parts), costs, atol=1e-6) & infos.get("_costs", True)).any():
            raise InputError(f"info['costs'] does not add up to info['cost'] {self._at(int(differs.argmax()))}")
        violations = costs > 0
        if "violation" in infos:
            violations = np.where(infos["_violation"], infos["violation"], violations)
        return costs, violations

    def _require_finite(self, what: str, values: Any) -> None:
        if isinstance(values, dict | tuple):
            for part in values.values() if isinstance(values, dict) else values:
                self._require_finite(what, part)
        elif not isinstance(values, str) and not (finite := np.isfinite(values)).all():
            slot = int(finite.reshape(self.size, -1).all(axis=1).argmin())
            kind = "NaN" if np.isnan(values[slot]).any() else "infinity"
            raise RunError(f"{kind} in the {what} {self._at(slot)}")

    def _at(self, slot: int) -> str:
        step = f"step {self.ages[slot]}" if self.ages[slot] else "the reset (step 0)"
        return f"at {step} of the episode with seed {self.seeds[slot]}"
