"""``bc``."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

import numpy as np
import torch
from pydantic import Field
from torch import nn

from safegym.agents.cloning.base import Cloning, CloningConfig, Steps, losses, scale_of
from safegym.agents.parts.networks import GaussianActor
from safegym.core.errors import InputError
from safegym.core.protocols import Job, Snapshot
from safegym.fairness.gaps import coded
from safegym.fairness.remedies import reweight
from safegym.maths.adam import FlatAdam
from safegym.maths.nets import initialise, mlp


@dataclass(frozen=True)
class BCConfig(CloningConfig):
    minibatch_size: Annotated[int, Field(ge=1, le=2**20)] = 256
    debias: Literal["reweight", "adversarial"] | None = None
    """Weights that make ``info["group"]`` and the action independent, or a classifier of groups to be kept guessing."""
    debias_weight: Annotated[float, Field(gt=0, le=1e4)] = 10.0
    """Of that classifier's confusion."""


class BC(Cloning):
    """Behaviour cloning: the actor is fitted to the executed actions of logged episodes."""

    Config, default_steps = BCConfig, 3000

    def __init__(self, job: Job, **options: Any) -> None:
        super().__init__(job, **options)
        self.actor, self.optimiser = self.new_actor(job.seed)
        self.scale = scale_of(np.concatenate([one.rows for one in self.shown]), self.observation_space)
        self._data = Steps(self.shown, self.scale, self.action_space)
        self._unseen = Steps(self.held, self.scale, self.action_space) if self.held else None
        self._weights, self._guesser = torch.ones(len(self._data.inputs)), None
        if not self.config.debias:
            return
        if self._data.targets.is_floating_point() or not all("group" in one.source.info for one in self.shown):
            raise InputError("debias needs Discrete actions, and episodes with info['group']")
        groups = np.concatenate([one.source.info["group"] for one in self.shown])
        if self.config.debias == "reweight":
            self._weights = torch.from_numpy(reweight(groups, self._data.targets.numpy())).float()
        else:
            names, codes = coded(groups, len(groups))
            self._groups, self._guesser = torch.from_numpy(codes), mlp([self.actor.width, 32, len(names)], "relu")
            initialise(self._guesser, 0.1, torch.Generator().manual_seed(job.seed + 1))
            self._guessing = FlatAdam([self._guesser])

    def update(self, rng: np.random.Generator) -> None:
        data = self._data
        rows = torch.from_numpy(rng.integers(len(data.inputs), size=self.config.minibatch_size))
        outputs = self.actor(data.inputs[rows])
        loss = (self._weights[rows] * losses(outputs, data.targets[rows])).mean()
        if self._guesser is not None:  # Zhang, Lemoine and Mitchell (2018).
            chances, groups = outputs.softmax(dim=1), self._groups[rows]
            nn.functional.cross_entropy(self._guesser.requires_grad_(True)(chances.detach()), groups).backward()
            self._guessing.step(1e-2, 1.0)
            guessed = nn.functional.cross_entropy(self._guesser.requires_grad_(False)(chances), groups)
            loss = loss - self.config.debias_weight * guessed
        loss.backward()
        self.optimiser.step(self.rate, 10.0)

    @torch.no_grad()
    def _losses(self, data: Steps) -> torch.Tensor:
        every = max(len(data.inputs) // 20_000, 1)
        return losses(self.actor(data.inputs[::every]), data.targets[::every])

    def row(self) -> dict[str, float | None]:
        held = self._losses(self._unseen).mean().item() if self._unseen else None
        return {"loss": self._losses(self._data).mean().item(), "held_out_loss": held}

    def snapshot(self) -> Snapshot:
        if isinstance(self.actor, GaussianActor):
            self.actor.log_std.detach().copy_((self._losses(self._data).mean() / self.actor.width + 1e-4).log() / 2)
        return super().snapshot()

    def parts(self) -> dict[str, Any]:
        return super().parts() | ({"guesser": self._guessing} if self._guesser is not None else {})
