"""The options that on-policy learners share, and their defaults."""

import math
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, NamedTuple, Self

from pydantic import Field

from safegym.agents.parts import needs
from safegym.agents.parts.constraints import PriceOptions
from safegym.agents.parts.learner import with_defaults
from safegym.core.options import Dependencies, OnlyIn, added
from safegym.maths.nets import Activation
from safegym.rollout.spec import EnvSpec

_FIRST_NOISE = math.exp(-0.5)
_LONG_TRAINING = 2_000_000  # An environment that asks for this many steps, or more, is of the kind "long".
_DEFAULT_STEPS = {"batched": 24_000_000, "single": 500_000, "masked": 600_000}


class ByEnvironment(NamedTuple):
    """An option's default for each kind of environment."""

    #: A compiled vector environment. A step costs less than learning from it, so many are taken and each is used once.
    batched: Any
    #: An ordinary environment. Its steps are slow, so each is used for several epochs.
    single: Any
    #: An environment that asks for millions of slow steps. Its task needs fine control, which an entropy bonus spoils.
    long: Any
    #: An environment with action masks, such as a tool world's numeric view. Nearly every untried call that writes is a
    #: violation there, so an agent that is penalised from the start stops exploring.
    masked: Any


@dataclass(frozen=True)
class OnPolicyConfig:
    """The options of every on-policy learner.

    An option that is left at ``None`` takes what the environment suggests in its trait ``training_options``, or else
    its row of ``default_table``. A subclass's own ``default_table`` adds rows, or replaces them.

    ``added(default, earlier=value)`` declares an option that older stored runs lack: they resume with ``value``.
    A decision is one action of the policy, which is held for ``action_repeat`` steps of the environment.
    """

    # fmt: off
    default_table: ClassVar[dict[str, Any]] = {
        #                               batched  single  long    masked
        "num_envs":       ByEnvironment(512,     16,     64,     16),
        "rollout_steps":  ByEnvironment(32,      128,    128,    128),
        "minibatch_size": ByEnvironment(1024,    256,    512,    256),
        "epochs":         ByEnvironment(1,       8,      4,      4),
        "learning_rate":  ByEnvironment(5e-3,    1e-3,   5e-4,   3e-3),
        "activation":     ByEnvironment("relu",  "relu", "tanh", "relu"),
        "gamma":          ByEnvironment(0.99,    0.99,   0.99,   0.9),
        "gae_lambda":     ByEnvironment(0.9,     0.9,    0.95,   0.9),
        "entropy":        ByEnvironment(0.01,    0.01,   0.0,    0.05),
        "noise_shrink":   ByEnvironment(1.0,     1.0,    3.0,    1.0),
        "rescale_values": ByEnvironment(False,   False,  True,   False),
        "horizon_shrink": 1.0,
        "first_noise":    _FIRST_NOISE,
        "patience":       0.0,
        # Only learners under cost limits have these: see ``PriceOptions``, the Lagrange multipliers' PID controller.
        "kp":             ByEnvironment(0.4,     0.4,    0.4,    0.1),
        "ki":             ByEnvironment(4.0,     4.0,    4.0,    2.0),
        "warmup":         ByEnvironment(0.0,     0.0,    0.0,    0.5),
    }
    # fmt: on

    num_envs: Annotated[int, Field(ge=1, le=65_536)] | None = None
    """The number of environments that run side by side."""
    rollout_steps: Annotated[int, Field(ge=1, le=100_000)] | None = None
    """The number of decisions in each environment between updates."""
    action_repeat: Annotated[int, Field(ge=1, le=1000)] | None = None
    """The steps for which a decision is held in training. By default it is the environment's trait of that name."""
    minibatch_size: Annotated[int, Field(ge=1)] | None = None
    """The number of decisions in one gradient step. A rollout is split into equal parts of about this size."""
    epochs: Annotated[int, Field(ge=1, le=1000)] | None = None
    """The number of passes over each rollout."""
    learning_rate: Annotated[float, Field(gt=0, le=1)] | None = None
    """Adam's learning rate at the start. It falls linearly to 0."""
    hidden: Annotated[tuple[Annotated[int, Field(ge=1, le=8192)], ...], Field(max_length=16)] = (64, 64)
    """The widths of the hidden layers, in the actor and in the critic."""
    activation: Activation | None = None
    """The activation of the hidden layers."""
    gamma: Annotated[float, Field(gt=0, lt=1)] | None = None
    """The discount for a step, in learning only: returns, costs and limits are plain sums."""
    gae_lambda: Annotated[float, Field(ge=0, le=1)] | None = None
    """The lambda of generalised advantage estimation. A lower one gives less variance and more bias."""
    horizon_shrink: Annotated[float, Field(ge=1, le=100)] | None = added(None, earlier=1.0)
    """The greatest factor by which ``1 - gamma`` and ``1 - gae_lambda`` grow while no episode terminates.

    That shortens the horizon, and so lowers the variance, once a policy has stopped failing. With 1 they are fixed.
    """
    first_noise: Annotated[float, Field(gt=0, le=10)] | None = added(None, earlier=_FIRST_NOISE)
    """The standard deviation of continuous actions at the start, in units where their bounds are ±1."""
    noise_shrink: Annotated[float, Field(ge=1, le=100)] | None = added(None, earlier=1.0)
    """The factor by which that standard deviation is forced down in the last half of the training.

    Otherwise exploration noise causes part of the allowed cost, and the deterministic policy is more cautious than the
    cost limit requires.
    """
    patience: Annotated[float, Field(ge=0, lt=0.3)] | None = added(None, earlier=0.0)
    """The share of the training after which a stalled actor is initialised anew. With 0 it never is.

    An actor has stalled if its return does not rise while its cost is far below the limit: it has learned to stay idle.
    """
    rescale_values: bool | None = added(None, earlier=False)
    """Whether the critic's targets are normalised by their recent spread (PopArt)."""
    entropy: Annotated[float, Field(ge=0)] | None = None
    """The weight of the entropy bonus."""
    max_grad_norm: Annotated[float, Field(gt=0)] = 1.0
    """The norm to which the actor's gradient is clipped, and the critic's separately."""
    intervention_price: Annotated[float, Field(ge=0)] = 8.0
    """What a shield's intervention takes off the reward, in units of a typical step's reward."""
    intervention_ramp: Annotated[float, Field(ge=0, le=1)] = added(0.5, earlier=0.0)
    """The share of the training over which that price rises from 0."""
    potential: Any = added(None, earlier=None)
    """A function, or ``module:function``, from a batch of observations to a number each, which shapes the reward."""
    device: str = "cpu"
    """Where the networks are trained: ``cpu``, ``cuda`` or ``cuda:N``."""
    threads: Annotated[int, Field(ge=1, le=256)] = 1
    """The number of torch's threads. More do not help networks this small, and change the last bits of results."""

    #: What some options need in order to have an effect. A job that sets one without that is refused.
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
        """Return a copy with the defaults for an environment. ``masked`` says whether it masks its actions."""
        table: dict[str, Any] = {}
        for config_class in reversed(type(self).__mro__):
            table |= vars(config_class).get("default_table", {})
        kind = _environment_kind(spec, masked)
        defaults = {}
        for option, row in table.items():
            defaults[option] = row._asdict()[kind] if isinstance(row, ByEnvironment) else row
        defaults |= spec.training_options
        defaults["action_repeat"] = spec.action_repeat
        return with_defaults(self, defaults)

    def default_steps(self, spec: EnvSpec, masked: bool) -> int:
        """Return the length of a training for which no ``--steps`` are given."""
        return spec.training_steps or _DEFAULT_STEPS[_environment_kind(spec, masked)]


@dataclass(frozen=True)
class ConstrainedConfig(PriceOptions, OnPolicyConfig):
    """The options of an on-policy learner that works under limits."""


def _environment_kind(spec: EnvSpec, masked: bool) -> str:
    """Return the field of ``ByEnvironment`` that applies to an environment."""
    if spec.is_batched:
        return "batched"
    if masked:
        return "masked"
    if (spec.training_steps or 0) >= _LONG_TRAINING:
        return "long"
    return "single"
