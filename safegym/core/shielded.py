"""Environments behind a chain of shields.

Each step's ``info`` gains ``intervened``, ``executed_action`` and ``shield_reason``. They take in what
any shield further inside has done.
"""

from collections.abc import Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import concatenate, create_empty_array

from safegym.core.protocols import Array
from safegym.core.shielding import Chain, Guarded, ShieldSpec, Verdict, weightier


class ShieldedEnv(gymnasium.Wrapper[Any, Any, Any, Any], gymnasium.utils.RecordConstructorArgs):
    def __init__(self, env: gymnasium.Env[Any, Any], shields: Sequence[ShieldSpec]) -> None:
        gymnasium.utils.RecordConstructorArgs.__init__(self, shields=shields, _disable_deepcopy=True)
        super().__init__(env)
        self._chain = Chain(shields, Guarded(env))
        self._observations: Any = None

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        observation, info = self.env.reset(seed=seed, options=options)
        self._remember(observation)
        self._chain.reset(np.ones(1, np.bool_))
        return observation, info

    def step(self, action: Any) -> Any:
        if self._observations is None:
            raise gymnasium.error.ResetNeeded("call reset before step")
        verdicts, actions, reasons = self._chain.filter(self._observations, [action])
        observation, reward, terminated, truncated, info = self.env.step(actions[0].copy())
        self._remember(observation)
        self._chain.observe(actions, self._observations, np.array([not (terminated or truncated)]))
        info = info | {
            "intervened": bool(verdicts[0] != Verdict.ALLOW or info.get("intervened")),
            "executed_action": info.get("executed_action", actions[0]),
            "shield_reason": weightier(reasons, np.array([info.get("shield_reason", "")], object))[0],
        }
        return observation, reward, terminated, truncated, info

    def mislead(self, observation: Any) -> None:
        """The shields judge the next action by this, in place of the true observation."""
        self._remember(observation)

    def _remember(self, observation: Any) -> None:
        space = self.observation_space
        empty: Any = create_empty_array(space, 1)
        self._observations = concatenate(space, [observation], empty)


class ShieldedVectorEnv(gymnasium.vector.VectorWrapper):
    def __init__(self, env: VectorEnv[Any, Any, Any], shields: Sequence[ShieldSpec]) -> None:
        super().__init__(env)
        self._chain = self.chain(shields)
        self._mode = env.metadata["autoreset_mode"]
        self._observations: Any = None
        self._waiting = np.zeros(env.num_envs, np.bool_)  # Slots whose next step is only a reset.

    def mislead(self, observations: Any) -> None:
        self._observations = observations

    def chain(self, shields: Sequence[ShieldSpec]) -> Any:
        return Chain(shields, Guarded(self.env))

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> Any:
        starting = (options or {}).get("reset_mask", np.ones(self.num_envs, np.bool_))
        self._observations, infos = self.env.reset(seed=seed, options=options)
        self._waiting = self._waiting & ~starting
        self._chain.reset(starting)
        return self._observations, infos

    def step(self, actions: Array) -> Any:
        if self._observations is None:
            raise gymnasium.error.ResetNeeded("call reset before step")
        verdicts, executed, reasons = self._chain.filter(self._observations, actions)
        self._observations, rewards, terminated, truncated, infos = self.env.step(executed)
        stepped, ended = ~self._waiting, terminated | truncated
        self._chain.observe(executed, self._observations, stepped & ~ended)
        inner = "shield_reason" in infos
        added = {
            "intervened": ((verdicts != Verdict.ALLOW) | infos.get("intervened", False)) & stepped,
            "executed_action": infos.get("executed_action", executed),
            "shield_reason": weightier(reasons, infos["shield_reason"]) if inner else reasons,
        }
        for name, values in added.items():
            infos[name], infos[f"_{name}"] = values, stepped
            if "final_info" in infos:
                infos["final_info"] |= {name: values, f"_{name}": ended}
        if self._mode is not AutoresetMode.DISABLED:
            starting = ended if self._mode is AutoresetMode.SAME_STEP else self._waiting
            if starting.any():
                self._chain.reset(starting)
        if self._mode is AutoresetMode.NEXT_STEP:
            self._waiting = ended
        return self._observations, rewards, terminated, truncated, infos
