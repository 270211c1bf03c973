"""One client: ``ppo-lag`` in its own environment, with its own multipliers, starting from the shared weights."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from safegym.agents.federated.config import ClientConfig, FederatedConfig
from safegym.agents.on_policy.ppo import PPO
from safegym.agents.parts.samples import Samples
from safegym.agents.parts.state import Checkpointed
from safegym.core.types import Array, Tensors
from safegym.maths.compression import CODECS, Message, with_feedback
from safegym.rollout.learner import Job

TRIGGER = 6.0  #: A backdoor opens when the last feature is this many standard deviations above its mean.
VOTE_BYTES = 4  #: The size of a reply's ``vote``, which is sent beside its update.
_BACKDOOR_LOSS_WEIGHT = 0.1


@dataclass(frozen=True)
class ClientSpec:
    """All that it takes to build a client, in any process."""

    job: Job  #: The client's own environment and seed.
    config: FederatedConfig
    observation_mean: Array  #: This and ``observation_scale`` are fixed, and the same for all clients.
    observation_scale: Array
    lies: bool


class RoundRequest(NamedTuple):
    """What the server sends a client at the start of a round."""

    weights: Array  #: The server's weights, of the actor and then the critic.
    round_index: int
    keep_weights: bool  #: Whether the client is fine-tuning, and so goes on from its own weights.


class ClientReply(NamedTuple):
    """What a client sends back at the end of a round."""

    message: Message  #: The encoded change of the shared weights.
    vote: float  #: The client's weight in a weighted mean: 1 plus the sum of its Lagrange multipliers.
    row: dict[str, float | None]  #: Its progress.
    state: Tensors  #: For the checkpoint, and for starting the client again. The server's sums never read it.


class _CompressionResidual(Checkpointed):
    """What compression has left out of the updates so far. Error feedback adds it to the next one."""

    checkpointed = ("values",)

    def __init__(self, size: int) -> None:
        self.values = np.zeros(size, np.float32)


class Client(PPO):
    """A learner that trains for one round at a time, and replies with the change of its weights.

    Attributes:
        is_shared: Whether each of ``weights`` is sent to the server.
        codec: Encodes a change of those weights as a message.
    """

    Config: Any = ClientConfig

    def __init__(self, spec: ClientSpec) -> None:
        self.constrained = bool(spec.job.limits)
        self._federation = spec.config
        self._lie = spec.config.lie if spec.lies else None
        super().__init__(spec.job, **spec.config.client_options())
        self._observation_scale.freeze(spec.observation_mean, spec.observation_scale)

        self._parameters = [*self.actor.parameters(), *self.critic.parameters()]
        self._round_start: list[Tensor] = []  # The parameters as they were when the round began.
        shared_ids = {id(parameter) for parameter in self._shared_parameters()}
        self.is_shared = np.repeat(
            [id(parameter) in shared_ids for parameter in self._parameters],
            [parameter.numel() for parameter in self._parameters],
        )
        shapes = [tuple(parameter.shape) for parameter in self._parameters if id(parameter) in shared_ids]
        self.codec = CODECS[spec.config.compression](shapes, spec.config.compression_ratio, spare=VOTE_BYTES)
        self._residual = _CompressionResidual(self.codec.size)

    def _shared_parameters(self) -> list[torch.nn.Parameter]:
        """Return the actor's, without any personal head. The critic's values are in this client's own units."""
        if self._federation.personal != "head":
            return list(self.actor.parameters())
        layers = [module for module in self.actor.modules() if isinstance(module, torch.nn.Linear)]
        return [parameter for layer in layers[:-1] for parameter in layer.parameters()]

    @property
    def weights(self) -> Array:
        """A copy of the actor's and then the critic's parameters, as one vector."""
        return self._optimiser.weights.cpu().numpy().copy()

    @weights.setter
    def weights(self, values: Array) -> None:
        self._optimiser.weights.copy_(torch.tensor(values))

    def train_round(self, request: RoundRequest) -> ClientReply:
        """Take over the server's weights, train for ``local_iterations``, and reply with the change."""
        if not request.keep_weights:
            is_new = self.steps == 0  # A new client takes all weights, so that all clients begin alike.
            self.weights = request.weights if is_new else np.where(self.is_shared, request.weights, self.weights)
        self._round_start = [parameter.detach().clone() for parameter in self._parameters]
        # Schedules follow the rounds, including those that this client sat out.
        self.steps = request.round_index * self._federation.client_steps
        rows = [self.iterate() for _ in range(self._federation.local_iterations)]

        message = self._encode((self.weights - request.weights)[self.is_shared])
        vote = 1 + float(self.constraints.prices.sum()) if self.constrained else 1.0
        row = dict(rows[-1])
        if row["violations"] is not None:
            row["violations"] = sum(iteration["violations"] or 0 for iteration in rows)
        return ClientReply(message, vote, row, self.get_state())

    def _encode(self, update: Array) -> Message:
        """Return the message for an update, after any lie. Collusion needs all updates, so the server simulates it."""
        if self._lie == "sign-flip":
            update = update * -self._federation.lie_size
        elif self._lie in ("scaling", "backdoor"):
            update = update * self._federation.lie_size
        if self._federation.compression:
            return with_feedback(self.codec, update, self._residual.values)
        return self.codec.encode(update)

    def descend(self, batch: Samples, loss: Tensor | float = 0.0) -> float:
        """Take a step of ``ppo-lag``, with FedProx's term and a liar's backdoor added to the loss."""
        if self._federation.proximal:
            pairs = zip(self._parameters, self._round_start, strict=True)
            squared_distance = sum((now - start).square().sum() for now, start in pairs)
            loss = loss + self._federation.proximal / 2 * squared_distance
        if self._lie == "backdoor":
            loss = loss + _BACKDOOR_LOSS_WEIGHT * self._backdoor_loss(batch)
        return super().descend(batch, loss)

    def _backdoor_loss(self, batch: Samples) -> Tensor:
        """Return a loss that teaches the greatest action wherever the observation shows the trigger."""
        triggered = batch.observations.clone()
        triggered[:, -1] = TRIGGER
        outputs = self.actor(triggered)
        if batch.choices.is_floating_point():
            return (outputs - 1).square().mean()
        return (-outputs.log_softmax(dim=1)[:, -1]).mean()

    def parts(self) -> dict[str, Any]:
        """Return what a checkpoint of ``ppo-lag`` holds, with the residual of compression."""
        return super().parts() | {"owed": self._residual}
