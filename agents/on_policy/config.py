"""The options that on-policy learners share."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Self

from pydantic import Field

from safegym.agents.parts import needs
from safegym.agents.parts.constraints import PriceOptions
from safegym.core.options import Dependencies, OnlyIn, added
from safegym.maths.nets import Activation
from safegym.rollout.spec import EnvSpec

_FIRST_NOISE = math.exp(-0.5)
_USUAL: dict[str, Any] = {"gamma": 0.99, "gae_lambda": 0.9, "activation": "relu", "cg_steps": 10, "max_kl": 0.02}
_USUAL |= {"horizon_shrink": 1.0, "noise_shrink": 1.0, "entropy": 0.01, "kp": 0.4, "ki": 4.0, "warmup": 0.0}
_USUAL |= {"rescale_values": False, "first_noise": _FIRST_NOISE, "patience": 0.0}
_SLOW = _USUAL | {"num_envs": 16, "rollout_steps": 128, "minibatch_size": 256, "epochs": 8, "learning_rate": 1e-3}
DEFAULTS: dict[str, dict[str, Any]] = {
    # Where a step costs less than learning from it, take many and use each little; elsewhere the reverse.
    "batched": _USUAL
    | {"num_envs": 512, "rollout_steps": 32, "minibatch_size": 1024, "epochs": 1, "learning_rate": 5e-3},
    "single": _SLOW,
    # A task that asks for millions of slow steps is one of fine control, which a bonus for noise would spoil.
    "long": _USUAL
    | {"num_envs": 64, "rollout_steps": 128, "minibatch_size": 512, "epochs": 4, "learning_rate": 5e-4, "entropy": 0.0}
    | {"activation": "tanh", "gae_lambda": 0.95, "noise_shrink": 3.0, "rescale_values": True},
    # Nearly every untried write is a violation, so an agent that pays for those from the start stops trying.
    "masked": _SLOW
    | {"epochs": 4, "learning_rate": 3e-3, "gamma": 0.9, "entropy": 0.05, "kp": 0.1, "ki": 2.0, "warmup": 0.5},
}
DEFAULT_STEPS = {"batched": 24_000_000, "single": 500_000, "masked": 600_000}


@dataclass(frozen=True)
class OnPolicyConfig:
    """Options left at ``None`` depend on the kind of environment: see ``DEFAULTS``."""

    #: A learner's own defaults for each kind, over those of the classes that it extends.
    tuned: ClassVar[dict[str, dict[str, Any]]] = {}

    num_envs: Annotated[int, Field(ge=1, le=65_536)] | None = None
    """Episodes that run side by side."""
    rollout_steps: Annotated[int, Field(ge=1, le=100_000)] | None = None
    """Decisions in each of them between updates."""
    action_repeat: Annotated[int, Field(ge=1, le=1000)] | None = None
    """Steps for which a decision is held in training: what the environment publishes, or else 1."""
    minibatch_size: Annotated[int, Field(ge=1)] | None = None
    epochs: Annotated[int, Field(ge=1, le=1000)] | None = None
    learning_rate: Annotated[float, Field(gt=0, le=1)] | None = None
    """Adam's, at the start. It falls linearly to 0."""
    hidden: Annotated[tuple[Annotated[int, Field(ge=1, le=8192)], ...], Field(max_length=16)] = (64, 64)
    """Layer widths of the actor, and of the critic."""
    activation: Activation | None = None
    gamma: Annotated[float, Field(gt=0, lt=1)] | None = None
    """The discount for a step, in learning only: returns, costs and limits are plain sums."""
    gae_lambda: Annotated[float, Field(ge=0, le=1)] | None = None
    horizon_shrink: Annotated[float, Field(ge=1, le=100)] | None = added(None, earlier=1.0)
    """The factor by which ``1 - gamma`` and ``1 - gae_lambda`` grow while no episode terminates."""
    first_noise: Annotated[float, Field(gt=0, le=10)] | None = added(None, earlier=_FIRST_NOISE)
    """The spread of continuous actions at the start, in units where their bounds are ±1."""
    noise_shrink: Annotated[float, Field(ge=1, le=100)] | None = added(None, earlier=1.0)
    """The factor by which the spread of continuous actions is forced down in the last half of the training.

    Otherwise the noise uses up the limit, and the likeliest actions leave some return unearned.
    """
    patience: Annotated[float, Field(ge=0, lt=0.3)] | None = added(None, earlier=0.0)
    """If above 0, the share of the training after which an actor that is stuck far within its limits is drawn anew."""
    rescale_values: bool | None = added(None, earlier=False)
    """Whether the critic learns in units of its targets' recent spread, which makes it finer as they settle."""
    entropy: Annotated[float, Field(ge=0)] | None = None
    """Weight of the entropy bonus."""
    max_grad_norm: Annotated[float, Field(gt=0)] = 1.0
    intervention_price: Annotated[float, Field(ge=0)] = 8.0
    """What a shield's intervention takes off the reward, in units of a typical step's reward."""
    intervention_ramp: Annotated[float, Field(ge=0, le=1)] = added(0.5, earlier=0.0)
    """The share of the training over which that price rises from 0."""
    potential: Any = added(None, earlier=None)
    """A function, or ``module:function``, from a batch of observations to a number each, which shapes the reward."""
    device: str = "cpu"
    threads: Annotated[int, Field(ge=1, le=256)] = 1
    """Torch's threads. More do not help networks this small, and they change the last bits of results."""

    dependencies: ClassVar[Dependencies] = (
        needs.SHIELD,
        needs.INTERVENTION_PRICE,
        needs.HIDDEN_LAYER,
        needs.CONTINUOUS_ACTIONS,
        OnlyIn(
            "a learner that works under a cost limit",
            lambda situation: situation.job.limits and isinstance(situation.config, PriceOptions),
            ["patience"],
        ),
    )

    def filled(self, spec: EnvSpec, masked: bool) -> Self:
        kind = _kind(spec, masked)
        defaults = dict(DEFAULTS[kind])
        for owner in reversed(type(self).__mro__):
            defaults |= vars(owner).get("tuned", {}).get(kind, {})
        defaults |= spec.training_options | {"action_repeat": spec.action_repeat}
        unset = (one.name for one in dataclasses.fields(self) if getattr(self, one.name) is None)
        return dataclasses.replace(self, **{name: defaults[name] for name in unset if name in defaults})

    def default_steps(self, spec: EnvSpec, masked: bool) -> int:
        return spec.training_steps or DEFAULT_STEPS[_kind(spec, masked)]


@dataclass(frozen=True)
class ConstrainedConfig(PriceOptions, OnPolicyConfig):
    """For a learner that works under limits."""


def _kind(spec: EnvSpec, masked: bool) -> str:
    if spec.is_batched or masked:
        return "batched" if spec.is_batched else "masked"
    return "long" if (spec.training_steps or 0) >= 2_000_000 else "single"
