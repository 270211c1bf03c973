"""What the cloning learners share: their demonstrations, an actor, the loop of updates and checkpoints."""

import os
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar

import gymnasium
import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn

from safegym.agents.parts import needs, scaling
from safegym.agents.parts.networks import ACTOR_GAIN, Actor, make_actor
from safegym.agents.parts.policy import NetworkPolicy, snapshot_of
from safegym.core import spaces
from safegym.core.errors import InputError, RunError
from safegym.core.options import Dependencies, configure
from safegym.core.policy import Snapshot
from safegym.core.tensors import nest, part
from safegym.core.types import Array, Tensors
from safegym.data.demonstrations import Demonstration, demonstrations, fingerprint, lots
from safegym.maths.adam import FlatAdam
from safegym.maths.nets import Activation, initialise, torch_threads
from safegym.rollout.learner import Job

MAX_GRAD_NORM = 10.0
_MIN_UPDATES_PER_ITERATION = 50
_ITERATIONS = 100  # A long training is divided into this many, each of which gives a row of progress.


@dataclass(frozen=True)
class CloningConfig:
    """The options that ``bc``, ``dp-bc`` and ``pate`` share."""

    demonstrations: str | os.PathLike[str] | None = None
    """The folder of a run, whose scored episodes show what to do."""
    hold_out: Annotated[float, Field(ge=0, le=0.9)] = 0.1
    """The chance that an episode is not learned from. The evaluator ``privacy`` compares the others with those."""
    hidden: Annotated[tuple[Annotated[int, Field(ge=1, le=8192)], ...], Field(max_length=16)] = (64, 64)
    """The widths of the actor's hidden layers."""
    activation: Activation = "relu"
    """The function that follows each hidden layer."""
    learning_rate: Annotated[float, Field(gt=0, le=1)] = 5e-3
    """Adam's learning rate at the start. It falls linearly to 0."""

    dependencies: ClassVar[Dependencies] = (needs.HIDDEN_LAYER,)


class CloningData:
    """The steps of some demonstrations, end to end, as the networks take them.

    Attributes:
        inputs: The standardised observations, ``[step, feature]``.
        targets: The index of each Discrete action, or each continuous action in units where its bounds are ±1.
        starts: The row at which each episode begins.
        lengths: The number of rows of each episode.
    """

    def __init__(self, episodes: Sequence[Demonstration], scale: scaling.ObservationScale, action_space: Any) -> None:
        observations = np.concatenate([episode.rows for episode in episodes])
        actions = np.concatenate([episode.actions for episode in episodes])
        self.lengths = np.array([len(episode.rows) for episode in episodes])
        self.starts = np.cumsum(self.lengths) - self.lengths
        self.inputs = torch.from_numpy(standardised(observations, scale)).float()
        if isinstance(action_space, gymnasium.spaces.Discrete):
            self.targets = torch.from_numpy((actions - action_space.start).astype(np.int64))
        else:
            centre, half_range = spaces.unit_scale(action_space)
            unit_actions = (actions - centre) / np.where(half_range > 0, half_range, 1)
            self.targets = torch.from_numpy(unit_actions).reshape(len(observations), -1).float()


def standardised(observations: Array, scale: scaling.ObservationScale) -> Array:
    """Return rows of observations, standardised and clipped. The scale keeps no statistics of them."""
    return ((observations - scale.mean) * scale.scale).clip(-scaling.CLIP, scaling.CLIP)


def imitation_losses(outputs: Tensor, targets: Tensor) -> Tensor:
    """Return each step's loss: the cross-entropy of a Discrete action, or the squared error of a continuous one."""
    if targets.is_floating_point():
        return (outputs - targets).square().sum(dim=-1)
    losses = nn.functional.cross_entropy(outputs.flatten(0, -2), targets.flatten(), reduction="none")
    return losses.view(targets.shape)


class Cloning(ABC):
    """The base of the learners that copy logged episodes. One of their steps is one update of the weights.

    A subclass sets ``scale``, ``actor`` and ``optimiser``, and writes ``update``.

    Attributes:
        default_steps: The number of updates if no ``--steps`` are given.
        train_episodes: The demonstrations that may be learned from.
        held_out_episodes: The demonstrations that ``hold_out`` has set aside.
        facts: What the run's manifest records of the training.
    """

    Config: type[CloningConfig] = CloningConfig
    default_steps: int
    keeps_last = True
    private = False
    load = staticmethod(NetworkPolicy)

    scale: scaling.ObservationScale
    actor: Actor
    optimiser: FlatAdam

    def __init__(self, job: Job, **options: Any) -> None:
        self.config: Any = configure(self.Config, options, "agent")
        self.job = job
        self.steps = 0
        self.total_steps = job.steps or self.default_steps
        with closing(job.spec.make()) as env:
            self.observation_space = env.observation_space
            self.action_space = env.action_space
        if spaces.is_text(self.observation_space):
            raise InputError("this agent cannot read text: give --set env.view=numeric, or train lm-sft")

        run = self.config.demonstrations
        if not run or job.runs is None:
            raise InputError("this agent needs --set demonstrations=RUN, the folder of an eval with --out")
        episodes = demonstrations(job.runs.episodes(run), self.observation_space, self.action_space, run)
        is_held_out = lots(episodes, job.seed)[:, 0] < self.config.hold_out
        self.train_episodes = [episodes[index] for index in np.flatnonzero(~is_held_out)]
        self.held_out_episodes = [episodes[index] for index in np.flatnonzero(is_held_out)]
        if not self.train_episodes:
            raise InputError(f"all {len(episodes)} episodes of {run} are held out: log more, or set hold_out=0")

        self.facts: dict[str, Any] = {"demonstrations": len(episodes)}
        if not self.private:  # Whoever knew all other episodes could test a guess at one against the fingerprint.
            self.facts["fingerprint"] = fingerprint(episodes)

    def build_actor(self, hidden: Sequence[int]) -> Actor:
        """Return an actor with these hidden layers, whose weights are still to be set."""
        sizes = [gymnasium.spaces.flatdim(self.observation_space), *hidden]
        mask = spaces.mask_slice(self.observation_space, self.action_space)
        return make_actor(sizes, self.config.activation, self.action_space, mask)

    def new_actor(self, seed: int) -> tuple[Actor, FlatAdam]:
        """Return an actor with weights drawn from ``seed``, and its optimiser."""
        actor = self.build_actor(self.config.hidden)
        with torch_threads(1):
            initialise(actor.body, ACTOR_GAIN, torch.Generator().manual_seed(seed))
        return actor, FlatAdam([actor.body])

    def assign_to_groups(self, count: int) -> Array:
        """Return a group from 0 to ``count - 1`` for each training episode, which no other episode affects."""
        return (lots(self.train_episodes, self.job.seed)[:, 1] * count).astype(np.int64)

    @property
    def learning_rate(self) -> float:
        """The learning rate of the next update."""
        return float(self.config.learning_rate * (1 - self.steps / self.total_steps))

    @abstractmethod
    def update(self, rng: np.random.Generator) -> None:
        """Take one step of the optimiser."""

    def progress_row(self) -> dict[str, float | None]:
        """Return the columns of ``progress.csv``. A private learner has none, as they would tell of its episodes."""
        return {}

    def iterate(self) -> dict[str, float | None]:
        """Take one iteration's updates, and return a row of progress."""
        rng = np.random.default_rng([self.job.seed, self.steps])
        updates = max(_MIN_UPDATES_PER_ITERATION, self.total_steps // _ITERATIONS)
        with torch_threads(1):
            for _ in range(min(updates, self.total_steps - self.steps)):
                self.update(rng)
                self.steps += 1
            if not self.optimiser.is_finite():
                raise RunError(f"training diverged to NaN weights by update {self.steps:,}: lower learning_rate")
            return self.progress_row()

    def snapshot(self) -> Snapshot:
        """Return the present policy as data."""
        return snapshot_of(self.actor, self.scale, self.observation_space, self.action_space, self.config)

    def parts(self) -> dict[str, Any]:
        """Return, by key, what a checkpoint holds. Each part has ``get_state`` and ``set_state``."""
        return {"optimiser": self.optimiser}

    def _demonstrations_id(self) -> Array:
        """Return bytes by which a resumed run can tell that its demonstrations have changed."""
        text = f"{self.facts['demonstrations']} {self.facts.get('fingerprint')}"
        return np.frombuffer(text.encode(), np.uint8).copy()

    def get_state(self) -> Tensors:
        """Return a checkpoint."""
        states = {name: piece.get_state() for name, piece in self.parts().items()}
        return {"steps": np.array(self.steps), "source": self._demonstrations_id(), **nest(**states)}

    def set_state(self, state: Tensors) -> bool:
        """Restore a checkpoint, and return that the training goes on exactly."""
        if not np.array_equal(state["source"], self._demonstrations_id()):
            raise InputError(f"cannot resume: the episodes in {self.config.demonstrations} have changed")
        self.steps = int(state["steps"])
        for name, piece in self.parts().items():
            piece.set_state(part(state, name))
        return True

    def close(self) -> None:  # noqa: B027
        """Do nothing: a cloning learner keeps no environment open."""
