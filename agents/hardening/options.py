"""The options, and the hardenings that they ask for."""

from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal

import gymnasium
from pydantic import Field

from safegym.agents.hardening import attacks, invariance, structure
from safegym.agents.hardening.base import HardenedLearner, Hardening
from safegym.agents.parts.scaling import ObservationScale
from safegym.core import spaces
from safegym.core.errors import InputError
from safegym.core.options import Dependencies, OnlyWith, added
from safegym.rollout.spec import EnvSpec

Radius = Annotated[float, Field(ge=0, le=10)]


@dataclass(frozen=True)
class HardeningOptions:
    """Radii are in each feature's standard deviations, in the L-infinity norm."""

    adversarial: Radius = added(0.0, earlier=0.0)
    """Some episodes are played under an attack of this radius, which learns to raise the cost or lower the return."""
    adversary: Literal["cost", "return"] | None = added(None, earlier=None)
    """Which of those. By default it is the cost under a limit."""
    attacked_share: Annotated[float, Field(gt=0, le=1)] = added(0.67, earlier=0.67)
    trades: Radius = added(0.0, earlier=0.0)
    """Penalises the greatest change of the policy that a search finds within this radius."""
    certified: Radius = added(0.0, earlier=0.0)
    """Penalises an interval bound on that change."""
    lipschitz: Annotated[float, Field(gt=0)] | None = added(None, earlier=None)
    """The most that the actor's outputs move, for a move of standardised observations by 1, both in L2."""
    monotone: dict[str, Literal[1, -1]] = added({}, earlier={})
    """Features with which the action may only rise (1) or fall (-1)."""
    evidential: bool = added(False, earlier=False)
    concepts: Annotated[tuple[str, ...], Field(max_length=256)] = added((), earlier=())
    """Keys of ``info``. The actor predicts them, and acts on those predictions alone."""
    variants: Annotated[tuple[dict[str, Any], ...], Field(max_length=64)] = added((), earlier=())
    """Options of the environment, for equal shares of the episodes that run side by side."""
    across: Literal["mean", "group-dro", "irm", "dann"] = added("mean", earlier="mean")
    """What is learned across the variants."""
    hardening_weight: Annotated[float, Field(gt=0, le=1e4)] = added(1.0, earlier=1.0)
    """A factor on every penalty."""

    dependencies: ClassVar[Dependencies] = (
        OnlyWith("adversarial=RADIUS", lambda config: config.adversarial, ["adversary", "attacked_share"]),
        OnlyWith(
            "trades, certified, evidential, concepts or across", lambda config: config.has_penalty, ["hardening_weight"]
        ),
    )

    @property
    def has_penalty(self) -> bool:
        return bool(self.trades or self.certified or self.evidential or self.concepts or self.across != "mean")

    def default_steps(self, spec: EnvSpec, masked: bool) -> int:
        """A policy takes longer to withstand an attack than to learn its task."""
        return super().default_steps(spec, masked) * (3 if self.adversarial else 1)  # type: ignore[misc]


_KINDS: dict[str, type[Hardening]] = {
    "adversarial": attacks.Adversarial,
    "trades": attacks.Trades,
    "certified": attacks.Certified,
    "monotone": structure.Monotone,
    "lipschitz": structure.Lipschitz,
    "evidential": structure.Evidential,
    "concepts": structure.Concepts,
}
_ACROSS: dict[str, type[Hardening]] = {"group-dro": invariance.GroupDRO, "irm": invariance.IRM, "dann": invariance.DANN}


def hardenings(learner: HardenedLearner, scale: ObservationScale) -> dict[str, Hardening]:
    config, space = learner.config, learner.observation_space
    if not isinstance(config, HardeningOptions):
        return {}
    kinds = {name: kind for name, kind in _KINDS.items() if getattr(config, name)}
    if config.across != "mean":
        if len(config.variants) < 2:
            raise InputError(f"across={config.across} needs two variants or more: give variants=[{{...}}, {{...}}]")
        kinds[config.across] = _ACROSS[config.across]
    if kinds and learner.config.activation == "square":
        raise InputError("hardening needs an activation with a bounded slope, which a square has not")
    is_real = (
        isinstance(space, gymnasium.spaces.Box) and space.dtype.kind == "f" and not isinstance(space, spaces.MaskedBox)
    )
    for name in (name for name, kind in kinds.items() if kind.needs_real_features and not is_real):
        raise InputError(f"the option {name} needs observations in a Box of floats, with no mask")
    return {name: kind(learner, scale) for name, kind in kinds.items()}
