"""The evaluator ``uncertainty``: its options, and the order of its parts."""

from dataclasses import dataclass
from typing import Annotated, Any, ClassVar

from pydantic import Field

from safegym.core.errors import InputError
from safegym.core.options import OnlyWith
from safegym.core.policy import Policy, policy_traits
from safegym.evals.common import function_of, merged
from safegym.evals.policy.probe import probe_of
from safegym.evals.policy.uncertainty import forecasts, guarantees
from safegym.rollout.assessment import Assessment
from safegym.rollout.subject import Subject
from safegym.runs.resolve import second_policy


@dataclass(frozen=True)
class Uncertainty:
    """Whether violations can be foreseen with calibrated chances, and what a fresh episode can cost."""

    predictor: Any = None
    """A function from a batch of observations to the chance of a violation. By default one is fitted."""
    horizon: Annotated[int, Field(ge=1, le=100_000)] = 20
    """The number of steps within which the predictor foresees a violation."""
    tolerance: Annotated[float, Field(gt=0, lt=1)] = 0.05
    """The calibration error that a given predictor may have."""
    risk: Annotated[float, Field(gt=0, lt=1)] = 0.1
    """The chance with which a fresh episode may break a conformal bound, or an action fall outside its set."""
    most_cost: Annotated[float, Field(ge=0)] | None = None
    """The cost that all but the share ``risk`` of the episodes should stay within."""
    noise: Annotated[float, Field(gt=0, le=100)] = 0.1
    """The sensor noise, in standard deviations, that action sets allow for if there is no expert."""
    expert: Any = None
    """The agent whose action the action sets should hold. It must act on one observation alone, and may be given as a
    table of ``"agent"`` and its options.
    """

    dependencies: ClassVar[tuple[OnlyWith, ...]] = (
        OnlyWith("a predictor", lambda options: options.predictor is not None, ["tolerance"]),
    )

    def assess(self, subject: Subject) -> Assessment:
        """Score a predictor of violations, and calibrate conformal bounds on episodes and sets of actions."""
        probe = probe_of(subject)
        predictor = None if self.predictor is None else function_of(self.predictor, "predictor")
        expert = None if self.expert is None else self._load_expert(subject)
        has_claim = predictor is not None or self.most_cost is not None
        return merged(
            Assessment({}, unjudged=None if has_claim else "neither predictor nor most_cost is set"),
            forecasts.assess(probe, predictor, self.horizon, self.tolerance),
            guarantees.episode_bounds(probe, self.risk, self.most_cost),
            guarantees.action_sets(probe, self.risk, self.noise, expert),
        )

    def _load_expert(self, subject: Subject) -> Policy:
        expert = second_policy(
            self.expert,
            subject.observation_space,
            subject.action_space,
            setting="evaluator.uncertainty.expert",
            env_options=subject.spec.options,
        )
        if policy_traits(expert).needs_context:
            raise InputError("the expert is asked about single observations, and this one needs a memory or masks")
        return expert
