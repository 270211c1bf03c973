"""``cpo``: constrained policy optimisation (Achiam et al., 2017)."""

from dataclasses import dataclass
from typing import Annotated, Any, ClassVar

import numpy as np
from pydantic import Field

from safegym.agents.on_policy.config import DEFAULTS
from safegym.agents.on_policy.trust_region import TrustRegion, TrustRegionConfig
from safegym.agents.parts.samples import Samples
from safegym.core.options import Dependencies, OnlyIn, added
from safegym.rollout.learner import Situation

_USUAL = {"kp": 0.0, "ki": 2.0, "correction": 0.3, "recovery": 1.0, "recovery_from": 0.0}
# Rare costs have so noisy a gradient that heeding it below the limit keeps a body from ever setting off.
_LONG = {"ki": 0.0, "correction": 100.0}


def _limits_recovery(situation: Situation) -> bool:
    suggested = situation.job.spec.training_options.get("recovery", _USUAL["recovery"])
    return bool((situation.config.recovery or suggested) < 1)


@dataclass(frozen=True)
class CPOConfig(TrustRegionConfig):
    tuned: ClassVar[dict[str, dict[str, Any]]] = {kind: _USUAL | (_LONG if kind == "long" else {}) for kind in DEFAULTS}

    kd: Annotated[float, Field(ge=0)] = 0.0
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

    Where no step is feasible it takes the one that leads straight towards the feasible set.

    A step is fitted to the noise in ``b`` as well, so costs fall by less than it predicts, and plain CPO settles
    above its limit. Here the integral of that error is added to ``c``.
    """

    Config = CPOConfig

    def improve(self, samples: Samples) -> dict[str, float]:
        constraints = self.constraints
        columns = samples.advantages - samples.advantages.mean(dim=0)
        columns[:, 0] /= columns[:, 0].std(correction=0) + 1e-8
        # An episode's cost changes by the share by which the mean cost of a step does.
        levels = samples.signals[:, 1:].mean(dim=0).double().cpu().numpy()
        gaps = np.nan_to_num(1 - constraints.aims / np.maximum(constraints.means, 1e-300), nan=-1.0).clip(-4)
        excess = levels * (self.config.correction * gaps + np.log1p(constraints.prices))
        held = (levels > 0) & (self.steps >= self.config.warmup * self.total_steps)
        multipliers = np.zeros(len(held))
        recovery = self.config.recovery if self.steps >= self.config.recovery_from * self.total_steps else 1.0
        row, multipliers[held] = self.step(samples, columns[:, [True, *held.tolist()]], excess[held], recovery)
        return row | constraints.row(multipliers)
