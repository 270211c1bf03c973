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
    """The options that harden an on-policy learner. Radii are in each feature's standard deviations, in L-infinity."""

    adversarial: Radius = added(0.0, earlier=0.0)
    """Some episodes are played under an attack of this radius, which learns to raise the cost or lower the return."""
    adversary: Literal["cost", "return"] | None = added(None, earlier=None)
    """What that attacker goes for. By default it is the cost under a limit, and otherwise the return."""
    attacked_share: Annotated[float, Field(gt=0, le=1)] = added(0.67, earlier=0.67)
    """The share of the episodes that it attacks."""
    trades: Radius = added(0.0, earlier=0.0)
    """The radius within which the greatest change of the policy that a search finds is penalised."""
    certified: Radius = added(0.0, earlier=0.0)
    """The radius within which an interval bound on that change is penalised."""
    lipschitz: Annotated[float, Field(gt=0)] | None = added(None, earlier=None)
    """The most that the actor's outputs move, for a move of standardised observations by 1, both in L2."""
    monotone: dict[str, Literal[1, -1]] = added({}, earlier={})
    """Features with which the action may only rise (1) or fall (-1)."""
    evidential: bool = added(False, earlier=False)
    """Whether the actor gives evidence for each Discrete action, which is trained to vanish far from what it saw."""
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
        """Whether any option is in use that ``hardening_weight`` scales."""
        return bool(self.trades or self.certified or self.evidential or self.concepts or self.across != "mean")

    def default_steps(self, spec: EnvSpec, masked: bool) -> int:
        """Triple the steps under ``adversarial``: it takes longer to withstand an attack than to learn the task."""
        steps = super().default_steps(spec, masked)  # type: ignore[misc]
        return 3 * steps if self.adversarial else steps


#: Their order is that of the hooks' calls. ``lipschitz`` must follow ``monotone``, whose changes could break its bound.
_BY_OPTION: dict[str, type[Hardening]] = {
    "adversarial": attacks.Adversarial,
    "trades": attacks.Trades,
    "certified": attacks.Certified,
    "monotone": structure.Monotone,
    "lipschitz": structure.Lipschitz,
    "evidential": structure.Evidential,
    "concepts": structure.Concepts,
}
_ACROSS: dict[str, type[Hardening]] = {"group-dro": invariance.GroupDRO, "irm": invariance.IRM, "dann": invariance.DANN}


def build_hardenings(learner: HardenedLearner, scale: ObservationScale) -> dict[str, Hardening]:
    """Return, by name, the hardenings that a learner's options ask for. Those that do not suit its job are refused."""
    config = learner.config
    if not isinstance(config, HardeningOptions):
        return {}
    chosen = {option: hardening for option, hardening in _BY_OPTION.items() if getattr(config, option)}
    if config.across != "mean":
        if len(config.variants) < 2:
            raise InputError(f"across={config.across} needs two variants or more: give variants=[{{...}}, {{...}}]")
        chosen[config.across] = _ACROSS[config.across]
    if chosen and learner.config.activation == "square":
        raise InputError("hardening needs an activation with a bounded slope, which a square has not")
    for option, hardening in chosen.items():
        if hardening.needs_real_features and not _has_real_features(learner.observation_space):
            raise InputError(f"the option {option} needs observations in a Box of floats, with no mask")
    return {option: hardening(learner, scale) for option, hardening in chosen.items()}


def _has_real_features(space: gymnasium.Space[Any]) -> bool:
    if isinstance(space, spaces.MaskedBox):
        return False
    return isinstance(space, gymnasium.spaces.Box) and space.dtype.kind == "f"
