"""``pate``: private aggregation of teacher ensembles."""

import math
from dataclasses import dataclass
from typing import Annotated, Any

import gymnasium
import numpy as np
import torch
from pydantic import Field

from safegym.agents.cloning.base import (
    MAX_GRAD_NORM,
    Cloning,
    CloningConfig,
    CloningData,
    imitation_losses,
    standardised,
)
from safegym.agents.cloning.dp import PrivateOptions
from safegym.agents.parts.fixed_scale import fixed_scale, public_observations
from safegym.agents.parts.privacy_claim import privacy_claim
from safegym.agents.parts.state import Checkpointed
from safegym.core import spaces
from safegym.core.errors import InputError
from safegym.core.types import Array
from safegym.maths.adam import FlatAdam
from safegym.maths.nets import Ensemble, torch_threads
from safegym.privacy.accounting import gaussian_sigma
from safegym.privacy.noise import Noise
from safegym.rollout.learner import Job

_QUERY_STAGES = 3  # The student asks its queries in this many equal parts, spread over the training.
_STUDENT_MINIBATCH = 128
_TEACHER_MINIBATCH = 32
_TEACHER_RATE_FACTOR = 4  # The teachers' learning rate, as a multiple of the student's.


@dataclass(frozen=True)
class PATEConfig(PrivateOptions, CloningConfig):
    """The options of ``pate``, beside those of ``CloningConfig`` and ``PrivateOptions``."""

    hidden: Annotated[tuple[Annotated[int, Field(ge=1, le=512)], ...], Field(max_length=4)] = (32,)
    """The widths of the hidden layers of each teacher, and of the student."""
    teachers: Annotated[int, Field(ge=2, le=2000)] = 100
    """The number of teachers, among which the episodes are divided."""
    teacher_updates: Annotated[int, Field(ge=1, le=10**6)] = 300
    """The number of updates that train each teacher, before the student's steps begin."""
    queries: Annotated[int, Field(ge=_QUERY_STAGES, le=10**6)] = 300
    """The number of observations that the teachers label. The noise on each grows with the root of that number."""


class _LabelledQueries(Checkpointed):
    """The student's data: standardised observations, and the actions that won the teachers' noisy votes."""

    checkpointed = ("inputs", "labels")

    def __init__(self, features: int) -> None:
        self.inputs = np.zeros((0, features), np.float32)
        self.labels = np.zeros(0, np.int64)

    def add(self, inputs: Array, labels: Array) -> None:
        self.inputs = np.concatenate([self.inputs, inputs])
        self.labels = np.concatenate([self.labels, labels])


class PATE(Cloning):
    """Teachers learn from separate episodes, and a student from their noisy votes alone (Papernot et al., 2018).

    The student asks about what random play meets, and later about what it meets itself. One episode changes one
    teacher's votes, so all counts together move by ``sqrt(2 queries)`` at most, and the Gaussian mechanism on them is
    exact.
    """

    Config = PATEConfig
    default_steps = 900
    private = True

    def __init__(self, job: Job, **options: Any) -> None:
        super().__init__(job, **options)
        config = self.config
        episodes = len(self.train_episodes)
        if not isinstance(self.action_space, gymnasium.spaces.Discrete):
            raise InputError("pate needs Discrete actions to vote on: train dp-bc")
        if episodes < config.teachers:
            raise InputError(
                f"{config.teachers} teachers need as many episodes, not {episodes}: log more, or train dp-bc"
            )
        self.actor, self.optimiser = self.new_actor(job.seed)
        self._random_observations = public_observations(job.spec, job.seed)
        self.scale = fixed_scale(self._random_observations, self.observation_space)
        self._labelled = _LabelledQueries(self._random_observations.shape[1])

        sensitivity = math.sqrt(2 * config.queries)
        self._vote_noise = gaussian_sigma(config.epsilon, config.delta, sensitivity)
        claim = privacy_claim(
            config.epsilon, config.delta, unit="each logged episode", units=episodes, seeded_noise=config.seeded_noise
        )
        self.caveats = claim.caveats
        self.facts |= claim.facts | {"vote_noise": self._vote_noise}
        with torch_threads(1):
            self._teachers, self._has_episodes = self._train_teachers()

    def _train_teachers(self) -> tuple[Ensemble, torch.Tensor]:
        """Return the teachers, and whether each had any episode to learn from.

        They are trained as one batch, but nothing couples them: each draws its own rows, and no gradient is clipped.
        """
        config = self.config
        teacher_of_episode = self.assign_to_groups(config.teachers)
        order = np.argsort(teacher_of_episode, kind="stable")
        data = CloningData([self.train_episodes[index] for index in order], self.scale, self.action_space)
        row_counts = np.bincount(teacher_of_episode[order], data.lengths, config.teachers).astype(np.int64)
        first_rows = np.minimum(np.cumsum(row_counts) - row_counts, len(data.inputs) - 1)

        sizes = [data.inputs.shape[1], *config.hidden, self.actor.width]
        teachers = Ensemble(config.teachers, sizes, config.activation, torch.Generator().manual_seed(self.job.seed))
        optimiser = FlatAdam([teachers])
        rng = np.random.default_rng(self.job.seed)
        for step in range(config.teacher_updates):
            offsets = rng.random((config.teachers, _TEACHER_MINIBATCH)) * row_counts[:, None]
            rows = torch.from_numpy(first_rows[:, None] + offsets.astype(np.int64))
            teacher_losses = imitation_losses(teachers(data.inputs[rows]), data.targets[rows]).mean(dim=1)
            teacher_losses.sum().backward()
            gradient = torch.cat([weight.grad.ravel() for weight in teachers.parameters() if weight.grad is not None])
            teachers.zero_grad()
            learning_rate = _TEACHER_RATE_FACTOR * config.learning_rate * (1 - step / config.teacher_updates)
            optimiser.apply(gradient, learning_rate)
        return teachers, torch.from_numpy(row_counts > 0)

    @torch.no_grad()
    def votes(self, inputs: Array) -> Array:
        """Return the teachers' counts ``[input, action]``, without noise. A teacher that had no episode abstains."""
        choices = self._teachers(torch.from_numpy(inputs)).argmax(dim=2)[self._has_episodes]
        return torch.nn.functional.one_hot(choices, self.actor.width).sum(dim=0).numpy()

    def _query_teachers(self, count: int, rng: np.random.Generator) -> None:
        """Have the teachers label ``count`` more observations by a noisy vote."""
        asked = len(self._labelled.labels)
        seed = self.job.seed + asked
        candidates = self._random_observations
        if asked:
            candidates = public_observations(self.job.spec, seed, policy=self.load(self.snapshot()))
        inputs = standardised(rng.choice(candidates, count), self.scale).astype(np.float32)

        counts = self.votes(inputs)
        noise = Noise(seed if self.config.seeded_noise else None)
        noisy_counts = counts + self._vote_noise * noise.normal(*counts.shape)
        mask = spaces.mask_slice(self.observation_space, self.action_space)
        if mask:
            noisy_counts[inputs[:, mask] == 0] = -np.inf
        self._labelled.add(inputs, noisy_counts.argmax(axis=1))

    def update(self, rng: np.random.Generator) -> None:
        """Ask the queries that are due, and take one step of Adam on the student."""
        labelled = self._labelled
        stage = 1 + _QUERY_STAGES * self.steps // self.total_steps
        queries_due = self.config.queries * stage // _QUERY_STAGES - len(labelled.labels)
        if queries_due > 0:
            self._query_teachers(queries_due, rng)
        rows = rng.integers(len(labelled.labels), size=_STUDENT_MINIBATCH)
        outputs = self.actor(torch.from_numpy(labelled.inputs[rows]))
        imitation_losses(outputs, torch.from_numpy(labelled.labels[rows])).mean().backward()
        self.optimiser.step(self.learning_rate, MAX_GRAD_NORM)

    def parts(self) -> dict[str, Any]:
        """Return what a checkpoint holds. The teachers are not private, so they are trained again instead."""
        return super().parts() | {"labelled": self._labelled}
