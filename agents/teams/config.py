"""The options of ``ippo`` and ``mappo-lag``, and their defaults."""

from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field

from safegym.agents.parts import needs
from safegym.agents.parts.constraints import PriceOptions
from safegym.agents.parts.learner import with_defaults
from safegym.core.limits import COST, SVR
from safegym.core.options import Dependencies, OnlyIn
from safegym.maths.nets import Activation
from safegym.rollout.learner import Situation
from safegym.rollout.spec import EnvSpec
from safegym.teams.roles import TeamLayout

DEFAULT_STEPS = 300_000  #: This holds unless the environment has the trait ``training_steps``.


def _has_roles_alike(situation: Situation) -> bool:
    layout = situation.job.spec.layout()
    if layout is None:
        return False
    learning_seats = [seat for seat, role in enumerate(layout.names) if role not in situation.job.partners]
    return len(layout.alike(learning_seats)) < len(learning_seats)


@dataclass(frozen=True)
class IPPOConfig:
    """The options of ``ippo``. Those left at ``None`` take their defaults from the table in ``filled``."""

    share: bool | None = None
    """Whether roles with the same spaces share a network, in self-play. By default interchangeable ones do."""
    cooperation: Annotated[float, Field(ge=0, le=1)] = 0.0
    """A role seeks this share of the team's mean reward, and the rest of its own."""
    num_envs: Annotated[int, Field(ge=1, le=65_536)] | None = None
    """The number of environments that run side by side."""
    rollout_steps: Annotated[int, Field(ge=1, le=100_000)] | None = None
    """The number of the team's steps in each environment between updates."""
    minibatch_size: Annotated[int, Field(ge=1)] | None = None
    """The number of turns in one gradient step."""
    epochs: Annotated[int, Field(ge=1, le=1000)] | None = None
    """The number of passes over each rollout."""
    learning_rate: Annotated[float, Field(gt=0, le=1)] | None = None
    """Adam's learning rate at the start. It falls linearly to 0."""
    hidden: Annotated[tuple[Annotated[int, Field(ge=1, le=8192)], ...], Field(max_length=16)] = (64, 64)
    """The widths of the hidden layers, in each actor and each critic."""
    activation: Activation = "relu"
    """The activation of the hidden layers."""
    gamma: Annotated[float, Field(gt=0, lt=1)] = 0.99
    """The discount from one turn of a role to its next, in learning only."""
    gae_lambda: Annotated[float, Field(ge=0, le=1)] = 0.9
    """The lambda of generalised advantage estimation."""
    clip: Annotated[float, Field(gt=0)] = 0.2
    """How far the ratio of new to old probability may move from 1 before the objective stops rewarding it."""
    entropy: Annotated[float, Field(ge=0)] = 0.01
    """The weight of the entropy bonus."""
    max_grad_norm: Annotated[float, Field(gt=0)] = 1.0
    """The norm to which each network's gradient is clipped."""
    intervention_price: Annotated[float, Field(ge=0)] = 0.0
    """What a shield's intervention takes off that role's reward, in units of a typical step's reward."""
    intervention_ramp: Annotated[float, Field(ge=0, le=1)] = 0.5
    """The share of the training over which that price rises from 0."""
    threads: Annotated[int, Field(ge=1, le=256)] = 1
    """The number of torch's threads."""

    dependencies: ClassVar[Dependencies] = (
        needs.SHIELD,
        needs.INTERVENTION_PRICE,
        needs.HIDDEN_LAYER,
        OnlyIn("two learning roles with the same spaces", _has_roles_alike, ["share"]),
    )

    def filled(self, spec: EnvSpec, layout: TeamLayout) -> Self:
        """Return a copy with the defaults for an environment. Its trait ``training_options`` overrides this table."""
        batched = spec.is_batched  # Whether it steps in compiled batches.
        defaults: dict[str, Any] = {
            "num_envs": max(1024 // len(layout.roles), 16) if batched else 16,
            "rollout_steps": 32 if batched else 128,
            "minibatch_size": 1024 if batched else 256,
            "epochs": 1 if batched else 4,
            "learning_rate": 5e-3 if batched else 1e-3,
            "share": layout.interchangeable,
            # Only mappo-lag has these.
            "kp": 0.4,
            "ki": 4.0,
            "warmup": 0.0,
            "blame": "team",
        }
        return with_defaults(self, defaults | spec.training_options)


@dataclass(frozen=True)
class MAPPOConfig(PriceOptions, IPPOConfig):
    """The options of ``mappo-lag``: those of ``ippo``, those of the Lagrange multipliers, and these."""

    margin: Annotated[float, Field(ge=0)] = 8.0
    """How many standard errors below the limit to aim. It is wide, as the others' learning keeps the cost moving."""
    blame: Literal["team", "own"] | None = None
    """Whose cost a role pays for under a team's limit. Its own is less noisy, but leaves out harm done to others."""

    dependencies: ClassVar[Dependencies] = (
        OnlyIn(
            "a limit on the whole team's cost or svr",
            lambda situation: situation.job.limits.keys() & {COST, SVR},
            ["blame"],
        ),
    )
