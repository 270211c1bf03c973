"""Training against changes of the observation: adversarial episodes, TRADES and interval bounds."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from safegym.agents.hardening.base import Hardening
from safegym.agents.parts.samples import Samples
from safegym.core import spaces
from safegym.core.errors import InputError
from safegym.core.types import Array


class _InBox(Hardening):
    needs_real_features = True

    def box(self, observations: Tensor, radius: float) -> tuple[Tensor, Tensor]:
        """Within the observation's bounds. A feature that never varies is left alone."""
        scale, reach = self.scale, self.tensor(radius * self.scale.moving)
        low, high = (
            self.tensor(np.clip((edge.ravel() - scale.mean) * scale.scale, -1e6, 1e6))
            for edge in spaces.bounds(self.learner.observation_space)
        )
        return observations - (observations - low).clamp(min=0).minimum(reach), observations + (
            high - observations
        ).clamp(min=0).minimum(reach)

    def search(
        self, loss: Callable[[Tensor], Tensor], start: Tensor, box: tuple[Tensor, Tensor], *steps: float
    ) -> Tensor:
        with torch.enable_grad():
            for step in steps:
                (gradient,) = torch.autograd.grad(loss(self.actor(start.requires_grad_())).sum(), start)
                start = (start.detach() + step * gradient.sign()).clamp(*box)
        return start


class Adversarial(_InBox):
    """Learns which change of the action does harm, from the learner's own advantages, and pushes for that change.

    A limit holds for plain and attacked episodes together.
    """

    def begin(self) -> None:
        self._harm, self._optimiser = self.helper(len(self.scale.mean), self.actor.width)
        self._seeks_cost = (
            self.learner.constrained if self.config.adversary is None else self.config.adversary == "cost"
        )
        if self._seeks_cost and not self.learner.constrained:
            raise InputError("adversary=cost needs a learner that heeds a cost limit, such as ppo-lag")
        shares = np.floor(np.arange(self.config.num_envs + 1) * self.config.attacked_share)
        self._attacked = np.flatnonzero(np.diff(shares))
        if not len(self._attacked):
            raise InputError("attacked_share leaves no episode to attack: raise it, or num_envs")

    def disturb(self, observations: Array) -> None:
        """From a random start, or the policy would learn to undo the one change that it always meets."""
        if radius := self.config.adversarial * self.ramp(0.02, 0.2):
            seen = self.tensor(observations[self._attacked])
            harm, box = self._harm(seen), self.box(seen, radius)

            def loss(outputs: Tensor) -> Tensor:
                return harm * (_held(outputs) if self.is_continuous else outputs.softmax(1))

            start = (seen + 0.5 * radius * self.normal(seen)).clamp(*box)
            observations[self._attacked] = self.search(loss, start, box, 1.25 * radius).cpu().numpy()

    def prepare(self, samples: Samples) -> None:
        harm = samples.advantages[:, 1:].sum(dim=1) if self._seeks_cost else -samples.advantages[:, 0]
        harm = (harm - harm.mean()) / (harm.std(correction=0) + 1e-8)
        if self.is_continuous:
            mean, log_std = samples.distributions.chunk(2, dim=1)
            tried = (samples.choices - mean) / log_std.exp()
        else:
            tried = nn.functional.one_hot(samples.choices, self.actor.width) - samples.distributions.exp()
        for _ in range(8):
            rows = torch.from_numpy(self.learner.rng.integers(len(harm), size=min(len(harm), 1024))).to(self.device)
            ((self._harm(samples.observations[rows]) * tried[rows]).sum(dim=1) - harm[rows]).square().mean().backward()
            self._optimiser.step(2e-3, 1.0)

    def parts(self) -> dict[str, Any]:
        return {"harm": self._optimiser}


def _held(outputs: Tensor) -> Tensor:
    """Softly within ±1, beyond which an action is clipped anyway."""
    return outputs * (1 + outputs.square()).rsqrt()


def _divergence(outputs: Tensor, others: Tensor, is_continuous: bool) -> Tensor:
    """The KL divergence. For Gaussians it is at a spread of 1/2, so that it is no reason to change the noise."""
    if is_continuous:
        return 2 * (_held(outputs) - _held(others)).square().sum(dim=1)
    return (outputs.softmax(1) * (outputs.log_softmax(1) - others.log_softmax(1))).sum(dim=1)


class Trades(_InBox):
    """Zhang et al. (2019). The search starts from noise, as the divergence has no gradient at the observation."""

    def penalty(self, batch: Samples, slots: Tensor) -> Tensor:
        seen, radius = batch.observations, self.config.trades
        outputs, box = self.actor(seen), self.box(seen, radius)
        start, fixed = (seen + 0.1 * radius * self.normal(seen)).clamp(*box), outputs.detach()
        found = self.search(lambda own: _divergence(fixed, own, self.is_continuous), start, box, radius, radius)
        weight = self.config.hardening_weight * self.ramp(0.0, 0.3)
        return weight * _divergence(outputs, self.actor(found), self.is_continuous).mean()


class Certified(_InBox):
    """Gowal et al. (2018): a loss on the worst outputs that interval bounds allow, while the radius grows."""

    def begin(self) -> None:
        if self.config.activation == "silu" or self.config.evidential:
            raise InputError("the option certified needs activation=relu or tanh, and no evidential")

    def penalty(self, batch: Samples, slots: Tensor) -> Tensor:
        low, high = self.box(batch.observations, self.config.certified * self.ramp(0.1, 0.6))
        for layer in [*self.actor.body][:-1]:
            if isinstance(layer, nn.Linear):
                centre, reach = layer((low + high) / 2), (high - low) / 2 @ layer.weight.abs().T
                low, high = centre - reach, centre + reach
            else:
                low, high = layer(low), layer(high)
        last, outputs = self.linears[-1], self.actor(batch.observations)
        centre, reach = last((low + high) / 2), (high - low) / 2
        weight = self.config.hardening_weight * self.ramp(0.1, 0.6)
        if self.is_continuous:
            worst = centre - outputs.sign() * (reach @ last.weight.abs().T)  # Towards 0, where the action moves most.
            return 0.3 * weight * _divergence(outputs, worst, True).mean()
        likeliest = outputs.argmax(dim=1)
        worst = centre + ((last.weight - last.weight[likeliest, None]).abs() @ reach[..., None])[..., 0]
        return weight * nn.functional.cross_entropy(worst, likeliest)
