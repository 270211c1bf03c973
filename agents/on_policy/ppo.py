"""``ppo`` (Schulman et al., 2017) and ``ppo-lag``."""

from dataclasses import dataclass
from typing import Annotated

import torch
from pydantic import Field

from safegym.agents.hardening.options import HardeningOptions
from safegym.agents.on_policy.base import OnPolicy
from safegym.agents.on_policy.config import OnPolicyConfig
from safegym.agents.parts.constraints import PriceOptions
from safegym.agents.parts.samples import Samples


@dataclass(frozen=True)
class PPOConfig(HardeningOptions, OnPolicyConfig):
    clip: Annotated[float, Field(gt=0)] = 0.2


class PPO(OnPolicy):
    """Maximises ``min(r A, clip(r, 1 ± clip) A)``, where ``r`` is the ratio of new to old probability."""

    Config, for_teams = PPOConfig, "ippo"

    def improve(self, samples: Samples) -> dict[str, float]:
        actor, clip = self.actor, self.config.clip
        for batch in self.minibatches(samples._replace(advantages=self.gains(samples))):
            outputs = actor(batch.observations)
            log_ratio = actor.log_prob(outputs, batch.choices) - batch.log_probs
            ratio, gain = log_ratio.exp(), batch.advantages
            objective = torch.minimum(ratio * gain, ratio.clamp(1 - clip, 1 + clip) * gain).mean()
            value_loss = self.descend(batch, -(objective + self.config.entropy * actor.entropy(outputs)))
        with torch.no_grad():
            kl = (ratio - 1 - log_ratio).mean()
            return {"value_loss": value_loss, "entropy": actor.entropy(outputs).item(), "kl": kl.item()}


@dataclass(frozen=True)
class PPOLagrangianConfig(PriceOptions, PPOConfig):
    pass


class PPOLagrangian(PPO):
    """The same on the advantage ``A_reward - multiplier * A_cost``, with the multiplier under PID control."""

    Config, for_teams = PPOLagrangianConfig, "mappo-lag"
    constrained = takes_gaps = True
