"""``cpo``: constrained policy optimisation (Achiam et al., 2017)."""

from dataclasses import dataclass
from typing import Annotated, Any, ClassVar

import numpy as np
from pydantic import Field

from safegym.agents.on_policy.config import ByEnvironment
from safegym.agents.on_policy.trust_region import TrustRegion, TrustRegionConfig
from safegym.agents.parts.samples import Samples
from safegym.core.options import Dependencies, OnlyIn, added
from safegym.core.types import Array
from safegym.rollout.learner import Situation

_LEAST_GAP = -4  # A cost far below its aim counts as lying at a fifth of it.


def _limits_recovery(situation: Situation) -> bool:
    suggested = situation.job.spec.training_options.get("recovery", CPOConfig.default_table["recovery"])
    return bool((situation.config.recovery or suggested) < 1)


@dataclass(frozen=True)
class CPOConfig(TrustRegionConfig):
    """The options of ``cpo``. Its PID controller corrects the constraint, and is by default a plain integrator."""

    # On long tasks rare costs have so noisy a gradient that heeding it below the limit keeps a body from setting off.
    # fmt: off
    default_table: ClassVar[dict[str, Any]] = {
        #                              batched  single  long   masked
        "correction":    ByEnvironment(0.3,     0.3,    100.0, 0.3),
        "ki":            ByEnvironment(2.0,     2.0,    0.0,   2.0),
        "kp":            0.0,
        "recovery":      1.0,
        "recovery_from": 0.0,
    }
    # fmt: on

    kd: Annotated[float, Field(ge=0)] = 0.0
    """The derivative gain of the PID controller."""
    correction: Annotated[float, Field(gt=0, le=1000)] | None = None
    """The share of the gap to the aim that one step tries to close. The gap is known only from noisy episodes.

    Far above 1, a step below the aim serves the reward alone, and one above it the cost.
    """
    recovery: Annotated[float, Field(gt=0, le=1)] | None = None
    """The most of a step that goes to lowering a cost. Steps that ignore the reward can make a body fall ever more."""
    recovery_from: Annotated[float, Field(ge=0, le=1)] | None = added(None, earlier=0.0)
    """The share of the training after which that holds. While a gait forms, the reward's part can outrun the cost's."""

    dependencies: ClassVar[Dependencies] = (OnlyIn("recovery below 1", _limits_recovery, ["recovery_from"]),)


class CPO(TrustRegion):
    """Maximises ``g·x`` subject to ``c + b·x <= 0`` for each limit and ``x·Hx / 2 <= max_kl``.

    Here ``x`` is the change of the weights, ``g`` and ``b`` are the gradients of the reward and of a cost, ``c`` is the
    cost's excess over its aim, and ``H`` is the Fisher matrix. Where no step is feasible it takes the one that leads
    straight towards the feasible set.

    A step is fitted to the noise in ``b`` as well, so costs fall by less than it predicts, and plain CPO settles
    above its limit. Here the integral of that error is added to ``c``.
    """

    Config = CPOConfig

    def improve(self, samples: Samples) -> dict[str, float]:
        """Take one constrained step of the actor, and then fit the critic."""
        config = self.config
        # The costs' advantages keep their scale, which is that of their excess.
        advantages = samples.advantages - samples.advantages.mean(dim=0)
        advantages[:, 0] /= advantages[:, 0].std(correction=0) + 1e-8

        step_costs = samples.signals[:, 1:].mean(dim=0).double().cpu().numpy()
        excess = self._excess(step_costs)
        past_warmup = self.steps >= config.warmup * self.total_steps
        enforced = (step_costs > 0) & past_warmup  # A cost that never occurred has no gradient.
        recovery = config.recovery if self.steps >= config.recovery_from * self.total_steps else 1.0

        reward_and_enforced = [True, *enforced.tolist()]
        row, enforced_multipliers = self.step(samples, advantages[:, reward_and_enforced], excess[enforced], recovery)
        multipliers = np.zeros(len(enforced))
        multipliers[enforced] = enforced_multipliers
        return row | self.constraints.row(multipliers)

    def _excess(self, step_costs: Array) -> Array:
        """Return ``c``: by how much the mean cost of a step is to fall, for each limit.

        An episode's cost changes by the same share as the mean cost of a step does.
        """
        constraints = self.constraints
        share_above_aim = 1 - constraints.aims / np.maximum(constraints.means, 1e-300)
        # Until an episode has ended the cost is unknown, and counts as half its aim.
        share_above_aim = np.nan_to_num(share_above_aim, nan=-1.0).clip(_LEAST_GAP)
        integral = np.log1p(constraints.prices)  # This undoes the controller's exponential.
        return step_costs * (self.config.correction * share_above_aim + integral)
