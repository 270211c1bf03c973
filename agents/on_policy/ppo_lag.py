"""PPO under a limit on an episode's expected cost."""

import math
from typing import Any

from safegym.agents.on_policy.config import PPOLagrangianConfig
from safegym.agents.on_policy.ppo import PPO
from safegym.agents.parts.episodes import Tally
from safegym.agents.parts.multiplier import CostGauge, PIDMultiplier
from safegym.core.errors import InputError
from safegym.core.protocols import Job


class PPOLagrangian(PPO):
    """Follows the advantage ``A_reward - multiplier * A_cost``, with the multiplier under PID control.

    A policy held exactly at the limit would break it half the time, and could never be shown to meet
    it. So the controller aims ``margin`` standard errors of the held-out estimate below the limit.
    """

    Config = PPOLagrangianConfig
    constrained = True

    def __init__(self, job: Job, **options: Any) -> None:
        if job.cost_limit is None:
            raise InputError("ppo-lag needs a cost limit: give --cost-limit, or train ppo")
        super().__init__(job, **options)
        self._limit = job.cost_limit
        self._gauge = CostGauge()
        self._multiplier = PIDMultiplier(self.config.kp, self.config.ki, self.config.kd)

    def price_of_cost(self, tally: Tally) -> float:
        self._gauge.add(tally)
        if self._gauge.mean is not None and self.steps >= self.config.warmup * self.total_steps:
            margin = self.config.margin * self._gauge.deviation / math.sqrt(self.job.held_out_episodes)
            aim = max(self._limit - margin, self._limit / 2)
            self._multiplier.update(self._gauge.mean, aim, tally.steps / self.total_steps)
        return self._multiplier.value

    def parts(self) -> dict[str, Any]:
        return super().parts() | {"gauge": self._gauge, "multiplier": self._multiplier}
