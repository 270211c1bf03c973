"""Steps along natural gradients within a bound on the KL divergence, and ``trpo-lag``."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from safegym.agents.on_policy.base import OnPolicy
from safegym.agents.on_policy.config import ByEnvironment, ConstrainedConfig
from safegym.agents.parts.samples import Samples
from safegym.core.types import Array
from safegym.maths.trust_region import constrained_step

_FISHER_ROWS = 2048  # These are enough for the curvature, which only shapes the step.
_BACKTRACK_FACTOR = 0.7
_BACKTRACK_STEPS = 10
_KL_TOLERANCE = 1.5  # The line search accepts a KL divergence of this many times the bound.


@dataclass(frozen=True)
class TrustRegionConfig(ConstrainedConfig):
    """The options of ``trpo-lag``. Here ``epochs``, ``minibatch_size`` and ``learning_rate`` are the critic's alone."""

    # fmt: off
    default_table: ClassVar[dict[str, Any]] = {
        #                               batched  single  long  masked
        "rollout_steps":  ByEnvironment(32,      256,    128,  128),
        "minibatch_size": ByEnvironment(1024,    256,    256,  256),
        "epochs":         ByEnvironment(1,       8,      5,    4),
        "learning_rate":  ByEnvironment(5e-3,    1e-3,   1e-3, 3e-3),
        "max_kl":         ByEnvironment(0.02,    0.02,   0.01, 0.02),
        "cg_steps":       ByEnvironment(10,      10,     20,   10),
    }
    # fmt: on

    max_kl: Annotated[float, Field(gt=0)] | None = None
    """The bound on the mean KL divergence of a step, at the start. It falls linearly to a tenth."""
    damping: Annotated[float, Field(gt=0)] = 0.1
    """What is added to the diagonal of the Fisher matrix."""
    cg_steps: Annotated[int, Field(ge=1, le=1000)] | None = None
    """The number of iterations of conjugate gradients for each natural gradient."""


class TrustRegion(OnPolicy):
    """The base of ``trpo-lag`` and ``cpo``. A subclass's ``improve`` chooses advantages, and calls ``step``."""

    Config = TrustRegionConfig
    constrained = True

    def step(
        self, samples: Samples, advantages: Tensor, excess: Array, recovery: float = 1.0
    ) -> tuple[dict[str, float], Array]:
        """Take one step of the actor within the trust region, and then fit the critic.

        Args:
            samples: The rollout.
            advantages: For each sample, the advantage of the objective and then that of each constraint.
            excess: For each constraint, the least by which its surrogate is to fall. A negative one lets it rise.
            recovery: Below 1, it caps each excess at that share of what one step could take off.

        Returns:
            A row for ``progress.csv``, and the Lagrange multipliers of the constraints.
        """
        config = self.config
        max_kl = config.max_kl * (0.1 + 0.9 * self.remaining)
        surrogates, _ = self._surrogates(samples, advantages)
        gradients = torch.stack([self._flat_gradient(surrogate, retain_graph=True) for surrogate in surrogates])
        fisher_product = self._fisher_product(samples)
        directions = torch.stack(
            [_conjugate_gradients(fisher_product, gradient, config.cg_steps) for gradient in gradients]
        )

        # The step is a mix of these natural gradients. Within their span the problem is small, and is solved exactly,
        # however far conjugate gradients got.
        curvature = _to_float64(torch.stack([fisher_product(direction) for direction in directions]) @ directions.T)
        slopes = _to_float64(gradients @ directions.T)
        if recovery < 1:
            greatest_fall = np.sqrt(2 * max_kl * np.abs(slopes.diagonal()[1:]))
            excess = np.minimum(excess, recovery * greatest_fall)
        solution = constrained_step(slopes, curvature, excess, max_kl)
        full_step = torch.from_numpy(solution.step).to(directions) @ directions

        def is_acceptable(kl: float, changes: Array) -> bool:
            may_lose_reward = (excess > 0).any()
            constraints_hold = (changes[1:] <= np.maximum(-excess, 0) + solution.slack).all()
            return bool(kl <= _KL_TOLERANCE * max_kl and (changes[0] > 0 or may_lose_reward) and constraints_hold)

        kl, entropy = self._line_search(samples, advantages, surrogates, full_step, is_acceptable)
        for batch in self.minibatches(samples):
            value_loss = self.descend(batch)
        return {"value_loss": value_loss, "entropy": entropy, "kl": kl}, solution.multipliers

    def _surrogates(self, samples: Samples, advantages: Tensor) -> tuple[Tensor, Tensor]:
        """Return the importance-weighted mean of each advantage, the first with its entropy bonus, and the outputs."""
        outputs = self.actor(samples.observations)
        ratio = (self.actor.log_prob(outputs, samples.choices) - samples.log_probs).exp()
        means = ratio @ advantages / len(ratio)
        objective = means[:1] + self.config.entropy * self.actor.entropy(outputs)
        return torch.cat([objective, means[1:]]), outputs

    @torch.no_grad()
    def _line_search(
        self,
        samples: Samples,
        advantages: Tensor,
        old_surrogates: Tensor,
        full_step: Tensor,
        is_acceptable: Callable[[float, Array], bool],
    ) -> tuple[float, float]:
        """Move the actor by the longest acceptable part of ``full_step``, if any. Return the KL and the entropy."""
        weights = self._optimiser.weights[: len(full_step)]  # The actor's come first.
        old_weights = weights.clone()
        for share in _BACKTRACK_FACTOR ** np.arange(_BACKTRACK_STEPS):
            weights.copy_(old_weights + share * full_step)
            surrogates, outputs = self._surrogates(samples, advantages)
            kl = self.actor.kl(outputs, samples.distributions).mean().item()
            if is_acceptable(kl, _to_float64(surrogates - old_surrogates)):
                break
        else:
            weights.copy_(old_weights)
            outputs = self.actor(samples.observations)
            kl = 0.0
        return kl, self.actor.entropy(outputs).item()

    def _fisher_product(self, samples: Samples) -> Callable[[Tensor], Tensor]:
        """Return the function that multiplies a vector by the damped Fisher matrix, which is the KL's Hessian."""
        rows = self._tensor(self.rng.permutation(len(samples.choices))[:_FISHER_ROWS])
        subset = samples.take(rows)
        kl = self.actor.kl(self.actor(subset.observations), subset.distributions).mean()
        kl_gradient = self._flat_gradient(kl, create_graph=True)

        def product(vector: Tensor) -> Tensor:
            return self._flat_gradient(kl_gradient @ vector, retain_graph=True) + self.config.damping * vector

        return product

    def _flat_gradient(self, value: Tensor, **grad_options: Any) -> Tensor:
        gradients = torch.autograd.grad(value, list(self.actor.parameters()), **grad_options)
        return torch.cat([gradient.ravel() for gradient in gradients])


class TRPOLagrangian(TrustRegion):
    """Trust region policy optimisation (Schulman et al., 2015) on ``A_reward - multiplier * A_cost``."""

    def improve(self, samples: Samples) -> dict[str, float]:
        """Take a step whose only constraint is the trust region, since the costs are priced into the advantage."""
        row, _ = self.step(samples, self.gains(samples)[:, None], excess=np.zeros(0))
        return row


def _conjugate_gradients(product: Callable[[Tensor], Tensor], target: Tensor, max_steps: int) -> Tensor:
    """Solve ``A x = target`` approximately, where ``product`` multiplies by the positive definite matrix ``A``."""
    solution = torch.zeros_like(target)
    residual = target
    direction = target
    squared_norm = residual @ residual
    tolerance = 1e-10 * squared_norm
    for _ in range(max_steps):
        if squared_norm <= tolerance:
            break
        image = product(direction)
        step_size = squared_norm / (direction @ image)
        solution = solution + step_size * direction
        residual = residual - step_size * image
        previous_squared_norm = squared_norm
        squared_norm = residual @ residual
        direction = residual + squared_norm / previous_squared_norm * direction
    return solution


def _to_float64(values: Tensor) -> Array:
    return values.detach().double().cpu().numpy()
