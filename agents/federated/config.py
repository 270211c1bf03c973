"""The options, and which of them go together."""

import dataclasses
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from safegym.agents.on_policy.config import ByEnvironment, ConstrainedConfig
from safegym.core.errors import InputError
from safegym.core.options import Dependencies, OnlyIn, OnlyWith, require_extra
from safegym.maths import aggregation

Share = Annotated[float, Field(gt=0, le=1)]


@dataclass(frozen=True)
class Federation:
    clients: Annotated[int, Field(ge=1, le=1000)] = 10
    environments: tuple[dict[str, Any], ...] = ()
    """Options of the environment, for each client in turn. By default those that it publishes for clients."""
    local_iterations: Annotated[int, Field(ge=1, le=10_000)] = 1
    """Rollouts and their updates, between two rounds."""
    proximal: Annotated[float, Field(ge=0)] = 0.0
    """FedProx's pull towards the shared weights. With none it is FedAvg."""
    personal: Literal["head", "fine-tune"] | None = None
    fine_tuning: Annotated[float, Field(gt=0, lt=1)] = 0.2
    """The share of the rounds, at the end, in which clients that fine-tune go on alone."""
    participation: Share = 1.0
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """The chance that a client's update is lost."""
    compression: Literal["top-k", "low-rank", "quantised"] | None = None
    compression_ratio: Annotated[float, Field(gt=1, le=1000)] = 10.0
    aggregator: Literal["mean", "median", "trimmed-mean", "krum"] = "mean"
    weighted: bool = True
    """Whether ``mean`` weighs a client by its multipliers, without which a strict one cannot outvote the lenient."""
    tolerated: Annotated[int, Field(ge=0)] | None = None
    """The liars that the aggregator allows for: by default ``byzantine``, and at least 1."""
    byzantine: Annotated[int, Field(ge=0)] = 0
    """So many of the last clients lie."""
    lie: Literal["sign-flip", "scaling", "collusion", "backdoor"] = "sign-flip"
    lie_scale: Annotated[float, Field(gt=0, le=1e6)] | None = None
    secure: bool = False
    threshold: int | None = None
    """Of a secure sum: the clients that must be left, by default the least majority of a round's."""
    epsilon: Annotated[float, Field(gt=0, le=1000)] | None = None
    delta: Annotated[float, Field(gt=0, lt=1)] = 1e-5
    update_clip: Annotated[float, Field(gt=0)] = 0.5
    seeded_noise: bool = False
    workers: Annotated[int, Field(ge=0, le=256)] = 0
    """Processes that the clients are spread over. With none they take turns in this one."""
    ray: str | None = None
    """``HOST:PORT`` of a running cluster, on which those then run."""
    deadline: Annotated[float, Field(gt=0, le=1e6)] = 600.0
    """The seconds that a client has for a round."""

    dependencies: ClassVar[Dependencies] = (
        OnlyWith("byzantine=K", lambda config: config.byzantine, ["lie", "lie_scale"]),
        OnlyWith("secure=true", lambda config: config.secure, ["threshold"]),
        OnlyWith("epsilon", lambda config: config.epsilon is not None, ["delta", "update_clip", "seeded_noise"]),
        OnlyWith("compression", lambda config: config.compression, ["compression_ratio"]),
        OnlyWith("personal=fine-tune", lambda config: config.personal == "fine-tune", ["fine_tuning"]),
        OnlyWith("a robust aggregator", lambda config: config.aggregator != "mean", ["tolerated"]),
        OnlyIn("a cost limit", lambda situation: situation.job.limits, ["weighted"]),
        OnlyIn("aggregator=mean", lambda situation: situation.config.aggregator == "mean", ["weighted"]),
        OnlyIn("a run that is not private", lambda situation: situation.config.epsilon is None, ["weighted"]),
    )

    @property
    def each_round(self) -> int:
        return max(round(self.participation * self.clients), 1)

    @property
    def liars_allowed(self) -> int:
        return max(self.byzantine, 1) if self.tolerated is None else self.tolerated

    @property
    def fewest(self) -> int:
        """The updates without which a round is skipped."""
        if not self.secure:
            return aggregation.fewest(self.aggregator, self.liars_allowed)
        require_extra("privacy", "cryptography", "a secure sum")
        from safegym.privacy.secure import threshold_for

        return threshold_for(self.each_round, self.threshold)

    def check(self) -> None:
        robust, private = self.aggregator != "mean", self.epsilon is not None
        for wrong, why in {
            "byzantine must be less than clients": self.byzantine >= self.clients,
            f"there are {len(self.environments)} environments for {self.clients} clients": len(self.environments)
            > self.clients,
            f"secure hides each update, and {self.aggregator} must see them: choose one": self.secure and robust,
            f"the privacy guarantee is for a sum, and not for {self.aggregator}: choose one": private and robust,
            "masked updates do not compress: choose secure or compression": self.secure and self.compression,
            "error feedback would carry a client's data past its clip: choose epsilon or compression": private
            and self.compression,
            "a client's own weights are not private, and the run stores them: choose epsilon or personal": private
            and self.personal,
            "the shared policy takes the clients' heads unmasked: choose secure or personal=head": self.secure
            and self.personal == "head",
            "ray needs workers=N, the processes to start there": self.ray and not self.workers,
        }.items():
            if why:
                raise InputError(wrong)
        if self.each_round * (1 - self.dropout) < (fewest := self.fewest) - 1e-9 and fewest > 1:
            need = (
                "recovery of the secure sum"
                if self.secure
                else f"{self.aggregator} with tolerated={self.liars_allowed}"
            )
            raise InputError(
                f"{need} needs {fewest} updates in a round, and {self.each_round * (1 - self.dropout):g} are "
                "expected: add clients"
            )


@dataclass(frozen=True)
class ClientConfig(ConstrainedConfig):
    clip: Annotated[float, Field(gt=0)] = 0.2


@dataclass(frozen=True)
class FederatedConfig(Federation, ClientConfig):
    """``ppo-lag``'s options are each client's."""

    default_table: ClassVar[dict[str, Any]] = {
        "num_envs": ByEnvironment(batched=64, single=4, long=8, masked=4),
        "minibatch_size": ByEnvironment(batched=256, single=256, long=512, masked=256),
    }

    def of_client(self) -> dict[str, Any]:
        return {one.name: getattr(self, one.name) for one in dataclasses.fields(ClientConfig)}
