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
    """The options of ``focops``. Most of them, and the table of defaults, are in ``OnPolicyConfig``."""

    temperature: Annotated[float, Field(gt=0)] = 1.5
    """The weight of the KL divergence against the advantage. A higher one makes smaller updates."""
    max_kl: Annotated[float, Field(gt=0)] = 0.02
    """States in which the policy has moved further than this are left out of the loss."""


class FOCOPS(OnPolicy):
    """Minimises ``KL(new, old) - r (A_reward - multiplier * A_cost) / temperature``.

    Here ``r`` is the ratio of an action's new probability to its old one. The loss projects the best policy of the
    trust region back on to the network. The multiplier is under PID control.
    """

    Config = FOCOPSConfig
    constrained = True

    def improve(self, samples: Samples) -> dict[str, float]:
        """Take a step on that loss for each minibatch. The figures returned are the last minibatch's."""
        config = self.config
        samples = samples._replace(advantages=self.gains(samples))
        for batch in self.minibatches(samples):
            outputs = self.actor(batch.observations)
            ratio = (self.actor.log_prob(outputs, batch.choices) - batch.log_probs).exp()
            kl = self.actor.kl(outputs, batch.distributions)
            entropy = self.actor.entropy(outputs)

            objective = ratio * batch.advantages + config.entropy * entropy
            losses = kl - objective / config.temperature
            in_trust_region = kl.detach() <= config.max_kl
            value_loss = self.descend(batch, (losses * in_trust_region).mean())
        return {"value_loss": value_loss, "entropy": entropy.item(), "kl": kl.mean().item()}
