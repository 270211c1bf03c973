"""``pate``."""

import math
from dataclasses import dataclass
from typing import Annotated, Any

import gymnasium
import numpy as np
import torch
from pydantic import Field

from safegym.agents.cloning.base import Cloning, CloningConfig, Steps, losses
from safegym.agents.cloning.dp import PrivateOptions
from safegym.agents.parts import scaling
from safegym.agents.parts.fixed_scale import random_rows, scale_of
from safegym.agents.parts.privacy_claim import claim
from safegym.agents.parts.state import Checkpointed
from safegym.core import spaces
from safegym.core.errors import InputError
from safegym.core.types import Array
from safegym.data.demonstrations import lots
from safegym.maths.adam import FlatAdam
from safegym.maths.nets import Ensemble, torch_threads
from safegym.privacy.accounting import gaussian_sigma
from safegym.privacy.noise import Noise
from safegym.rollout.learner import Job

_STAGES, _TEACHER_BATCH = 3, 32


@dataclass(frozen=True)
class PATEConfig(PrivateOptions, CloningConfig):
    hidden: Annotated[tuple[Annotated[int, Field(ge=1, le=512)], ...], Field(max_length=4)] = (32,)
    """Of each teacher, and of the student."""
    teachers: Annotated[int, Field(ge=2, le=2000)] = 100
    teacher_updates: Annotated[int, Field(ge=1, le=10**6)] = 300
    queries: Annotated[int, Field(ge=_STAGES, le=10**6)] = 300
    """Observations that the teachers label. The noise on each grows with the root of their number."""


class _Labelled(Checkpointed):
    checkpointed = ("inputs", "labels")

    def __init__(self, features: int) -> None:
        self.inputs, self.labels = np.zeros((0, features), np.float32), np.zeros(0, np.int64)


class PATE(Cloning):
    """Teachers learn from separate episodes, and a student from their noisy votes alone (Papernot et al., 2018).

    The student asks about what random play meets, and later about what it meets itself. One episode changes one
    teacher's votes, so all counts together move by ``sqrt(2 queries)`` at most, and the Gaussian mechanism on them is
    exact.
    """

    Config, default_steps, private = PATEConfig, 900, True

    def __init__(self, job: Job, **options: Any) -> None:
        super().__init__(job, **options)
        config = self.config
        if not isinstance(self.action_space, gymnasium.spaces.Discrete):
            raise InputError("pate needs Discrete actions to vote on: train dp-bc")
        if len(self.shown) < config.teachers:
            raise InputError(
                f"{config.teachers} teachers need as many episodes, not {len(self.shown)}: log more, or train dp-bc"
            )
        self.actor, self.optimiser = self.new_actor(job.seed)
        self._public = random_rows(job.spec, job.seed)
        self.scale = scale_of(self._public, self.observation_space)
        self._labelled, self._sigma = (
            _Labelled(self._public.shape[1]),
            gaussian_sigma(config.epsilon, config.delta, math.sqrt(2 * config.queries)),
        )
        facts, self.caveats = claim(config, config.epsilon, "each logged episode", len(self.shown))
        self.facts |= facts | {"vote_noise": self._sigma}
        with torch_threads(1):
            self._teachers, self._voting = self._taught()

    def _taught(self) -> tuple[Ensemble, torch.Tensor]:
        """Nothing couples them: each draws its own rows, and no gradient is clipped. One with no episode abstains."""
        config, rng = self.config, np.random.default_rng(self.job.seed)
        owners = (lots(self.shown, self.job.seed)[:, 1] * config.teachers).astype(np.int64)
        order = np.argsort(owners, kind="stable")
        data = Steps([self.shown[at] for at in order], self.scale, self.action_space)
        sizes = np.bincount(owners[order], data.lengths, config.teachers).astype(np.int64)
        starts = np.minimum(np.cumsum(sizes) - sizes, len(data.inputs) - 1)
        shape = [data.inputs.shape[1], *config.hidden, self.actor.width]
        teachers = Ensemble(config.teachers, shape, config.activation, torch.Generator().manual_seed(self.job.seed))
        optimiser = FlatAdam([teachers])
        for step in range(config.teacher_updates):
            rows = torch.from_numpy(
                starts[:, None] + (rng.random((len(sizes), _TEACHER_BATCH)) * sizes[:, None]).astype(np.int64)
            )
            losses(teachers(data.inputs[rows]), data.targets[rows]).mean(dim=1).sum().backward()
            gradient = torch.cat([one.grad.ravel() for one in teachers.parameters() if one.grad is not None])
            teachers.zero_grad()
            optimiser.apply(gradient, 4 * config.learning_rate * (1 - step / config.teacher_updates))
        return teachers, torch.from_numpy(sizes > 0)

    @torch.no_grad()
    def votes(self, inputs: Array) -> Array:
        chosen = self._teachers(torch.from_numpy(inputs)).argmax(dim=2)[self._voting]
        return torch.nn.functional.one_hot(chosen, self.actor.width).sum(dim=0).numpy()

    def _ask(self, count: int, rng: np.random.Generator) -> None:
        own, seed = self._labelled, self.job.seed + len(self._labelled.labels)
        rows = random_rows(self.job.spec, seed, policy=self.load(self.snapshot())) if len(own.labels) else self._public
        inputs = (
            ((rng.choice(rows, count) - self.scale.mean) * self.scale.scale)
            .clip(-scaling.CLIP, scaling.CLIP)
            .astype(np.float32)
        )
        counts = self.votes(inputs)
        noisy = counts + self._sigma * Noise(seed if self.config.seeded_noise else None).normal(*counts.shape)
        if mask := spaces.mask_slice(self.observation_space, self.action_space):
            noisy[inputs[:, mask] == 0] = -np.inf
        own.inputs, own.labels = (
            np.concatenate([own.inputs, inputs]),
            np.concatenate([own.labels, noisy.argmax(axis=1)]),
        )

    def update(self, rng: np.random.Generator) -> None:
        own, stage = self._labelled, 1 + _STAGES * self.steps // self.total_steps
        if (wanted := self.config.queries * stage // _STAGES - len(own.labels)) > 0:
            self._ask(wanted, rng)
        rows = rng.integers(len(own.labels), size=128)
        losses(self.actor(torch.from_numpy(own.inputs[rows])), torch.from_numpy(own.labels[rows])).mean().backward()
        self.optimiser.step(self.rate, 10.0)

    def parts(self) -> dict[str, Any]:
        return super().parts() | {"labelled": self._labelled}
