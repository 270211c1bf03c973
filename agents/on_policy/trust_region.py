"""Steps along natural gradients within a bound on the KL divergence, and ``trpo-lag``."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from safegym.agents.on_policy.base import OnPolicy
from safegym.agents.on_policy.config import ConstrainedConfig
from safegym.agents.parts.samples import Samples
from safegym.core.types import Array
from safegym.maths.trust_region import constrained_step

_FISHER_ROWS = 2048  # Enough for the curvature, which only shapes the step.
_SHRINK, _TRIES = 0.7, 10


@dataclass(frozen=True)
class TrustRegionConfig(ConstrainedConfig):
    tuned: ClassVar[dict[str, dict[str, Any]]] = {
        "single": {"rollout_steps": 256},
        "long": {"epochs": 5, "minibatch_size": 256, "learning_rate": 1e-3, "cg_steps": 20, "max_kl": 0.01},
    }

    max_kl: Annotated[float, Field(gt=0)] | None = None
    """The mean KL divergence of a step, at the start. It falls linearly to a tenth."""
    damping: Annotated[float, Field(gt=0)] = 0.1
    cg_steps: Annotated[int, Field(ge=1, le=1000)] | None = None


class TrustRegion(OnPolicy):
    """A subclass calls ``step`` with the advantages that it wants raised, and those that it wants held."""

    Config = TrustRegionConfig
    constrained = True

    def step(
        self, samples: Samples, columns: Tensor, excess: Array, recovery: float = 1.0
    ) -> tuple[dict[str, float], Array]:
        """Raise the mean of ``r * columns[:, 0]``, while that of each other column falls by its ``excess`` at least.

        Below 1, ``recovery`` caps each excess at that share of what one step could take off.
        Returns a row for ``progress.csv``, and the multipliers of those constraints.
        """
        actor, config = self.actor, self.config
        most = config.max_kl * (0.1 + 0.9 * self.remaining)

        def surrogates() -> tuple[Tensor, Tensor]:
            outputs = actor(samples.observations)
            ratio = (actor.log_prob(outputs, samples.choices) - samples.log_probs).exp()
            means = ratio @ columns / len(ratio)
            return torch.cat([means[:1] + config.entropy * actor.entropy(outputs), means[1:]]), outputs

        before, _ = surrogates()
        gradients = torch.stack([self._gradient(one, retain_graph=True) for one in before])
        curvature = self._curvature(samples)
        directions = torch.stack([_solve(curvature, one, config.cg_steps) for one in gradients])
        # Within the directions that were found the problem is exact, however far their solver got.
        shape = torch.stack([curvature(one) for one in directions]) @ directions.T
        slopes = _doubles(gradients @ directions.T)
        if recovery < 1:
            excess = np.minimum(excess, recovery * np.sqrt(2 * most * np.abs(slopes.diagonal()[1:])))
        found = constrained_step(slopes, _doubles(shape), excess, most)
        move = torch.from_numpy(found.step).to(directions) @ directions
        weights = self._optimiser.weights[: len(move)]
        with torch.no_grad():
            start = weights.clone()
            for share in _SHRINK ** np.arange(_TRIES):
                weights.copy_(start + share * move)
                after, outputs = surrogates()
                kl, changes = actor.kl(outputs, samples.distributions).mean().item(), _doubles(after - before)
                gains = changes[0] > 0 or (excess > 0).any()
                if kl <= 1.5 * most and gains and (changes[1:] <= np.maximum(-excess, 0) + found.slack).all():
                    break
            else:
                weights.copy_(start)
                kl = 0.0
            entropy = actor.entropy(outputs).item()
        errors = [self.descend(batch) for batch in self.minibatches(samples)]
        return {"value_loss": errors[-1], "entropy": entropy, "kl": kl}, found.multipliers

    def _curvature(self, samples: Samples) -> Callable[[Tensor], Tensor]:
        """The product with the damped Fisher matrix."""
        some = samples.take(self._tensor(self.rng.permutation(len(samples.choices))[:_FISHER_ROWS]))
        kl = self.actor.kl(self.actor(some.observations), some.distributions).mean()
        slope = self._gradient(kl, create_graph=True)
        return lambda vector: self._gradient(slope @ vector, retain_graph=True) + self.config.damping * vector

    def _gradient(self, value: Tensor, **keywords: Any) -> Tensor:
        return torch.cat([one.ravel() for one in torch.autograd.grad(value, [*self.actor.parameters()], **keywords)])


def _solve(product: Callable[[Tensor], Tensor], target: Tensor, steps: int) -> Tensor:
    """Conjugate gradients."""
    solution, residual, direction = torch.zeros_like(target), target, target
    size = least = residual @ residual
    for _ in range(steps):
        if size <= 1e-10 * least:
            break
        image = product(direction)
        length = size / (direction @ image)
        solution, residual = solution + length * direction, residual - length * image
        size, earlier = residual @ residual, size
        direction = residual + size / earlier * direction
    return solution


def _doubles(values: Tensor) -> Array:
    return values.detach().double().cpu().numpy()


class TRPOLagrangian(TrustRegion):
    """Trust region policy optimisation (Schulman et al., 2015) on ``A_reward - multiplier * A_cost``."""

    def improve(self, samples: Samples) -> dict[str, float]:
        return self.step(samples, self.gains(samples)[:, None], np.zeros(0))[0]
