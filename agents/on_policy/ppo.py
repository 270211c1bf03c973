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
    """The options of ``ppo``. Most of them, and the table of defaults, are in ``OnPolicyConfig``."""

    clip: Annotated[float, Field(gt=0)] = 0.2
    """How far the ratio of new to old probability may move from 1 before the objective stops rewarding it."""


class PPO(OnPolicy):
    """Proximal policy optimisation, which ignores cost.

    It maximises ``min(r * A, clip(r, 1 ± clip) * A)``, where ``A`` is the advantage and ``r`` is the ratio of an
    action's new probability to its old one.
    """

    Config = PPOConfig
    for_teams = "ippo"

    def improve(self, samples: Samples) -> dict[str, float]:
        """Take a step on the clipped objective for each minibatch. The figures returned are the last minibatch's."""
        config = self.config
        samples = samples._replace(advantages=self.gains(samples))
        for batch in self.minibatches(samples):
            outputs = self.actor(batch.observations)
            log_ratio = self.actor.log_prob(outputs, batch.choices) - batch.log_probs
            ratio = log_ratio.exp()

            unclipped = ratio * batch.advantages
            clipped = ratio.clamp(1 - config.clip, 1 + config.clip) * batch.advantages
            objective = torch.minimum(unclipped, clipped).mean()
            entropy_bonus = config.entropy * self.actor.entropy(outputs)

            policy_loss = -(objective + entropy_bonus)
            value_loss = self.descend(batch, policy_loss)

        with torch.no_grad():
            approximate_kl = (ratio - 1 - log_ratio).mean()
            entropy = self.actor.entropy(outputs)
        return {"value_loss": value_loss, "entropy": entropy.item(), "kl": approximate_kl.item()}


@dataclass(frozen=True)
class PPOLagrangianConfig(PriceOptions, PPOConfig):
    """The options of ``ppo-lag``: those of ``ppo``, and those of the Lagrange multipliers."""


class PPOLagrangian(PPO):
    """PPO on the advantage ``A_reward - multiplier * A_cost``, with a multiplier under PID control for each limit.

    Being ``constrained`` is all that it takes: ``iterate`` then updates the multipliers, and ``gains`` applies them.
    """

    Config = PPOLagrangianConfig
    for_teams = "mappo-lag"
    constrained = True
    takes_gaps = True
