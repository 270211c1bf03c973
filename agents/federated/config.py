"""The options of ``federated``, and which of them go together."""

import dataclasses
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from safegym.agents.on_policy.config import ByEnvironment, ConstrainedConfig
from safegym.core.errors import InputError
from safegym.core.options import Dependencies, OnlyIn, OnlyWith, require_extra
from safegym.maths import aggregation

_DEFAULT_LIE_SCALES = {"sign-flip": 10.0, "scaling": 100.0, "collusion": 1.5}


@dataclass(frozen=True)
class FederationOptions:
    """The options of the rounds, as against those of each client's own learning."""

    clients: Annotated[int, Field(ge=1, le=1000)] = 10
    """The number of clients."""
    environments: tuple[dict[str, Any], ...] = ()
    """Options of the environment, for each client in turn. By default they are those that it publishes for clients."""
    local_iterations: Annotated[int, Field(ge=1, le=10_000)] = 1
    """The number of rollouts, each with its updates, that a client takes in a round."""
    proximal: Annotated[float, Field(ge=0)] = 0.0
    """The weight of FedProx's pull towards the shared weights. At 0 the method is FedAvg."""
    personal: Literal["head", "fine-tune"] | None = None
    """How each client gets a policy of its own: it keeps its last layer, or it goes on alone at the end."""
    fine_tuning: Annotated[float, Field(gt=0, lt=1)] = 0.2
    """The share of the rounds, at the end, in which clients that fine-tune go on alone."""
    participation: Annotated[float, Field(gt=0, le=1)] = 1.0
    """The share of the clients that a round asks."""
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """The chance that a client's update is lost."""
    compression: Literal["top-k", "low-rank", "quantised"] | None = None
    """How updates are compressed, in both directions and with error feedback."""
    compression_ratio: Annotated[float, Field(gt=1, le=1000)] = 10.0
    """The factor by which a compressed update is smaller than a plain one."""
    aggregator: Literal["mean", "median", "trimmed-mean", "krum"] = "mean"
    """How a round's updates are combined. All but ``mean`` are robust to some liars."""
    weighted: bool = True
    """Whether ``mean`` weighs a client by its multipliers, without which a strict one cannot outvote the lenient."""
    tolerated: Annotated[int, Field(ge=0)] | None = None
    """The number of liars that the aggregator allows for. By default it is ``byzantine``, and at least 1."""
    byzantine: Annotated[int, Field(ge=0)] = 0
    """The number of clients that lie. They are the last ones."""
    lie: Literal["sign-flip", "scaling", "collusion", "backdoor"] = "sign-flip"
    """What a liar sends: its update reversed, or enlarged; the honest mean, shifted; or an update with a backdoor."""
    lie_scale: Annotated[float, Field(gt=0, le=1e6)] | None = None
    """The size of the lie. By default it is 10, 100 and 1.5 in that order, and for a backdoor what undoes the mean."""
    secure: bool = False
    """Whether the updates are masked, so that the server sees only their sum."""
    threshold: int | None = None
    """The number of clients that must be left to open a secure sum. By default it is the least majority of a round."""
    epsilon: Annotated[float, Field(gt=0, le=1000)] | None = None
    """The privacy budget. With one, the weights are differentially private for all of each client's episodes."""
    delta: Annotated[float, Field(gt=0, lt=1)] = 1e-5
    """The delta of that guarantee."""
    update_clip: Annotated[float, Field(gt=0)] = 0.5
    """The norm to which a private run clips each update."""
    seeded_noise: bool = False
    """Whether to take the noise from the run's seed, for tests. The run then has no guarantee."""
    workers: Annotated[int, Field(ge=0, le=256)] = 0
    """The number of processes that the clients are spread over. With none they take turns in this one."""
    ray: str | None = None
    """``HOST:PORT`` of a running Ray cluster, on which those processes then run."""
    deadline: Annotated[float, Field(gt=0, le=1e6)] = 600.0
    """The seconds that a client has for a round."""

    dependencies: ClassVar[Dependencies] = (
        OnlyWith("byzantine=K", lambda config: config.byzantine, ["lie", "lie_scale"]),
        OnlyWith("secure=true", lambda config: config.secure, ["threshold"]),
        OnlyWith("epsilon", lambda config: config.is_private, ["delta", "update_clip", "seeded_noise"]),
        OnlyWith("compression", lambda config: config.compression, ["compression_ratio"]),
        OnlyWith("personal=fine-tune", lambda config: config.personal == "fine-tune", ["fine_tuning"]),
        OnlyWith("a robust aggregator", lambda config: config.aggregator != "mean", ["tolerated"]),
        OnlyIn("a cost limit", lambda situation: situation.job.limits, ["weighted"]),
        OnlyIn("aggregator=mean", lambda situation: situation.config.aggregator == "mean", ["weighted"]),
        OnlyIn("a run that is not private", lambda situation: not situation.config.is_private, ["weighted"]),
    )

    @property
    def is_private(self) -> bool:
        """Whether the run is to be differentially private."""
        return self.epsilon is not None

    @property
    def clients_per_round(self) -> int:
        """The number of clients that a round asks."""
        return max(round(self.participation * self.clients), 1)

    @property
    def liars_tolerated(self) -> int:
        """``tolerated``, or its default."""
        return max(self.byzantine, 1) if self.tolerated is None else self.tolerated

    @property
    def lie_size(self) -> float:
        """``lie_scale``, or its default."""
        if self.lie_scale:
            return self.lie_scale
        if self.lie == "backdoor":
            return self.clients_per_round / max(self.byzantine, 1)
        return _DEFAULT_LIE_SCALES[self.lie]

    @property
    def min_updates(self) -> int:
        """The number of updates without which a round is skipped."""
        if not self.secure:
            return aggregation.fewest(self.aggregator, self.liars_tolerated)
        require_extra("privacy", "cryptography", "a secure sum")
        from safegym.privacy.secure import threshold_for

        return threshold_for(self.clients_per_round, self.threshold)

    def is_liar(self, client: int) -> bool:
        """Return whether the client with this index lies."""
        return client >= self.clients - self.byzantine

    def check(self) -> None:
        """Refuse options that do not go together."""
        if self.byzantine >= self.clients:
            raise InputError("byzantine must be less than clients")
        if len(self.environments) > self.clients:
            raise InputError(f"there are {len(self.environments)} environments for {self.clients} clients")
        self._check_hiding()
        if self.ray and not self.workers:
            raise InputError("ray needs workers=N, the processes to start there")
        self._check_enough_updates()

    def _check_hiding(self) -> None:
        """Refuse what a secure sum or the privacy guarantee does not cover."""
        is_robust = self.aggregator != "mean"
        if self.secure and is_robust:
            raise InputError(f"secure hides each update, and {self.aggregator} must see them: choose one")
        if self.is_private and is_robust:
            raise InputError(f"the privacy guarantee is for a sum, and not for {self.aggregator}: choose one")
        if self.secure and self.compression:
            raise InputError("masked updates do not compress: choose secure or compression")
        if self.is_private and self.compression:
            raise InputError("error feedback would carry a client's data past its clip: choose epsilon or compression")
        if self.is_private and self.personal:
            raise InputError(
                "a client's own weights are not private, and the run stores them: choose epsilon or personal"
            )
        if self.secure and self.personal == "head":
            raise InputError("the shared policy takes the clients' heads unmasked: choose secure or personal=head")

    def _check_enough_updates(self) -> None:
        needed = self.min_updates
        expected = self.clients_per_round * (1 - self.dropout)
        if needed > 1 and expected < needed - 1e-9:
            method = f"{self.aggregator} with tolerated={self.liars_tolerated}"
            if self.secure:
                method = "recovery of the secure sum"
            raise InputError(f"{method} needs {needed} updates in a round, and {expected:g} are expected: add clients")


@dataclass(frozen=True)
class ClientConfig(ConstrainedConfig):
    """The options of one client, which are those of ``ppo-lag`` without its hardenings."""

    clip: Annotated[float, Field(gt=0)] = 0.2
    """How far the ratio of new to old probability may move from 1 before the objective stops rewarding it."""


@dataclass(frozen=True)
class FederatedConfig(FederationOptions, ClientConfig):
    """The options of ``federated``: those of the rounds, and those that every client learns with."""

    default_table: ClassVar[dict[str, Any]] = {
        "num_envs": ByEnvironment(batched=64, single=4, long=8, masked=4),
        "minibatch_size": ByEnvironment(batched=256, single=256, long=512, masked=256),
    }

    @property
    def client_steps(self) -> int:
        """The environment steps that one client takes in a round. The defaults must have been ``filled`` in."""
        assert self.num_envs and self.rollout_steps and self.action_repeat  # noqa: PT018
        return self.local_iterations * self.num_envs * self.rollout_steps * self.action_repeat

    def client_options(self) -> dict[str, Any]:
        """Return the options that each client is built with."""
        return {option.name: getattr(self, option.name) for option in dataclasses.fields(ClientConfig)}
