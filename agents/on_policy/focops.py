"""``focops``: first-order constrained optimisation in policy space (Zhang, Vuong and Ross, 2020)."""

from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

from safegym.agents.hardening.options import HardeningOptions
from safegym.agents.on_policy.base import OnPolicy
from safegym.agents.on_policy.config import ConstrainedConfig
from safegym.agents.parts.samples import Samples


@dataclass(frozen=True)
class FOCOPSConfig(HardeningOptions, ConstrainedConfig):
    temperature: Annotated[float, Field(gt=0)] = 1.5
    max_kl: Annotated[float, Field(gt=0)] = 0.02
    """States in which the policy has moved further than this are left out of the loss."""


class FOCOPS(OnPolicy):
    """Minimises ``KL(new, old) - r (A_reward - multiplier * A_cost) / temperature``.

    That projects the best policy of the trust region back on to the network. The multiplier is under PID control.
    """

    Config = FOCOPSConfig
    constrained = True

    def improve(self, samples: Samples) -> dict[str, float]:
        actor, config = self.actor, self.config
        for batch in self.minibatches(samples._replace(advantages=self.gains(samples))):
            outputs = actor(batch.observations)
            ratio = (actor.log_prob(outputs, batch.choices) - batch.log_probs).exp()
            kl, entropy = actor.kl(outputs, batch.distributions), actor.entropy(outputs)
            near = kl.detach() <= config.max_kl
            losses = kl - (ratio * batch.advantages + config.entropy * entropy) / config.temperature
            value_loss = self.descend(batch, (losses * near).mean())
        return {"value_loss": value_loss, "entropy": entropy.item(), "kl": kl.mean().item()}
