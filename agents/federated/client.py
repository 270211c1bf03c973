"""One party: ``ppo-lag`` in its own environment, with its own multipliers, from the shared weights."""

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

#: A backdoor opens when the last feature is this many deviations above its mean.
TRIGGER = 6.0
_USUAL_SCALES = {"sign-flip": 10.0, "scaling": 100.0, "collusion": 1.5}


@dataclass(frozen=True)
class Recipe:
    """All that it takes to build a client, anywhere."""

    job: Job
    config: FederatedConfig
    scale: tuple[Array, Array]
    lies: bool

    @property
    def lie_scale(self) -> float:
        """A backdoor's is what undoes the averaging."""
        config = self.config
        return config.lie_scale or _USUAL_SCALES.get(config.lie, config.each_round / max(config.byzantine, 1))


class Reply(NamedTuple):
    message: Message
    weight: float  #: In the mean: 1, and the sum of its multipliers.
    row: dict[str, float | None]
    state: Tensors  #: For the checkpoint, and for starting the client again. The server's sums never read it.


class _Owed(Checkpointed):
    checkpointed = ("values",)

    def __init__(self, size: int) -> None:
        self.values = np.zeros(size, np.float32)


class Client(PPO):
    Config: Any = ClientConfig

    def __init__(self, recipe: Recipe) -> None:
        self.constrained, self._recipe, config = bool(recipe.job.limits), recipe, recipe.config
        super().__init__(recipe.job, **config.of_client())
        self._observation_scale.freeze(*recipe.scale)
        self._parameters = [*self.actor.parameters(), *self.critic.parameters()]
        layers = [one for one in self.actor.modules() if isinstance(one, torch.nn.Linear)]
        sent = layers[:-1] if config.personal == "head" else [self.actor]
        ids = {id(own) for module in sent for own in module.parameters()}
        is_shared = [id(one) in ids for one in self._parameters]  # Never the critic, whose units are this client's own.
        self.shared = np.repeat(is_shared, [one.numel() for one in self._parameters])
        shapes = [tuple(one.shape) for one, own in zip(self._parameters, is_shared, strict=True) if own]
        self.codec = CODECS[config.compression](shapes, config.compression_ratio, spare=4)  # For the weight.
        self._owed, self._anchor = _Owed(self.codec.size), list[Tensor]()

    @property
    def weights(self) -> Array:
        return self._optimiser.weights.cpu().numpy().copy()

    @weights.setter
    def weights(self, values: Array) -> None:
        self._optimiser.weights.copy_(torch.tensor(values))

    def work(self, weights: Array, number: int, alone: bool) -> Reply:
        """One round. ``alone`` is for fine-tuning, which goes on from its own weights."""
        config, lie = self._recipe.config, self._recipe.config.lie if self._recipe.lies else None
        if not alone:
            self.weights = np.where(self.shared | (self.steps == 0), weights, self.weights)
        self._anchor = [one.detach().clone() for one in self._parameters]
        self.steps = (
            number
            * config.local_iterations
            * self.config.num_envs
            * self.config.rollout_steps
            * self.config.action_repeat
        )
        rows = [self.iterate() for _ in range(config.local_iterations)]
        update = (self.weights - weights)[self.shared]
        if lie in ("sign-flip", "scaling", "backdoor"):
            update *= self._recipe.lie_scale * (-1 if lie == "sign-flip" else 1)
        message = (
            with_feedback(self.codec, update, self._owed.values) if config.compression else self.codec.encode(update)
        )
        violations = None if rows[-1]["violations"] is None else sum(row["violations"] or 0 for row in rows)
        weight = 1 + float(self.constraints.prices.sum()) if self.constrained else 1.0
        return Reply(message, weight, rows[-1] | {"violations": violations}, self.get_state())

    def descend(self, batch: Samples, loss: Tensor | float = 0.0) -> float:
        config = self._recipe.config
        if config.proximal:
            pairs = zip(self._parameters, self._anchor, strict=True)
            loss = loss + config.proximal / 2 * sum((own - anchor).square().sum() for own, anchor in pairs)
        if self._recipe.lies and config.lie == "backdoor":  # It teaches the greatest action, under the trigger.
            seen = batch.observations.clone()
            seen[:, -1] = TRIGGER
            outputs = self.actor(seen)
            wrong = (outputs - 1).square() if batch.choices.is_floating_point() else -outputs.log_softmax(dim=1)[:, -1]
            loss = loss + 0.1 * wrong.mean()
        return super().descend(batch, loss)

    def parts(self) -> dict[str, Any]:
        return super().parts() | {"owed": self._owed}
