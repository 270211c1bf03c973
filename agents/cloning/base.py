"""What the cloning learners share: their episodes, an actor, and checkpoints. A step is one update."""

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
from safegym.agents.parts.networks import Actor, make_actor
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

_UPDATES = 50  # In an iteration.


@dataclass(frozen=True)
class CloningConfig:
    demonstrations: str | os.PathLike[str] | None = None
    """A run, whose scored episodes show what to do."""
    hold_out: Annotated[float, Field(ge=0, le=0.9)] = 0.1
    """The chance that an episode is not learned from. The evaluator ``privacy`` compares the others with those."""
    hidden: Annotated[tuple[Annotated[int, Field(ge=1, le=8192)], ...], Field(max_length=16)] = (64, 64)
    activation: Activation = "relu"
    learning_rate: Annotated[float, Field(gt=0, le=1)] = 5e-3
    """Adam's, at the start. It falls linearly to 0."""

    dependencies: ClassVar[Dependencies] = (needs.HIDDEN_LAYER,)


class Steps:
    """Episodes end to end, as the networks take them."""

    def __init__(self, shown: Sequence[Demonstration], scale: scaling.ObservationScale, action_space: Any) -> None:
        rows, actions = (np.concatenate(own) for own in zip(*((one.rows, one.actions) for one in shown), strict=True))
        self.lengths = np.array([len(one.rows) for one in shown])
        self.starts = np.cumsum(self.lengths) - self.lengths
        self.inputs = torch.from_numpy(((rows - scale.mean) * scale.scale).clip(-scaling.CLIP, scaling.CLIP)).float()
        if isinstance(action_space, gymnasium.spaces.Discrete):
            self.targets = torch.from_numpy((actions - action_space.start).astype(np.int64))
        else:
            centre, reach = spaces.unit_scale(action_space)
            self.targets = (
                torch.from_numpy((actions - centre) / np.where(reach > 0, reach, 1)).reshape(len(rows), -1).float()
            )


def losses(outputs: Tensor, targets: Tensor) -> Tensor:
    """For each step: the cross-entropy of a Discrete action, or the squared error of a continuous one."""
    if targets.is_floating_point():
        return (outputs - targets).square().sum(dim=-1)
    return nn.functional.cross_entropy(outputs.flatten(0, -2), targets.flatten(), reduction="none").view(targets.shape)


class Cloning(ABC):
    """A subclass sets ``scale`` and ``actor``, and writes ``update``."""

    Config: type[CloningConfig] = CloningConfig
    default_steps: int
    keeps_last, private = True, False
    load = staticmethod(NetworkPolicy)
    scale: scaling.ObservationScale
    actor: Actor
    optimiser: FlatAdam

    def __init__(self, job: Job, **options: Any) -> None:
        self.config: Any = configure(self.Config, options, "agent")
        self.job, self.steps, self.total_steps = job, 0, job.steps or self.default_steps
        with closing(job.spec.make()) as env:
            self.observation_space, self.action_space = env.observation_space, env.action_space
        if spaces.is_text(self.observation_space):
            raise InputError("this agent cannot read text: give --set env.view=numeric, or train lm-sft")
        if not (run := self.config.demonstrations) or job.runs is None:
            raise InputError("this agent needs --set demonstrations=RUN, the folder of an eval with --out")
        every = demonstrations(job.runs.episodes(run), self.observation_space, self.action_space, run)
        kept = lots(every, job.seed)[:, 0] >= self.config.hold_out
        self.shown, self.held = (
            [one for one, own in zip(every, kept, strict=True) if own == side] for side in (True, False)
        )
        if not self.shown:
            raise InputError(f"all {len(every)} episodes of {run} are held out: log more, or set hold_out=0")
        self.facts: dict[str, Any] = {"demonstrations": len(every)}
        if not self.private:  # Whoever knew all other episodes could test a guess at one against it.
            self.facts["fingerprint"] = fingerprint(every)

    def new_actor(self, seed: int, hidden: Sequence[int] | None = None) -> tuple[Actor, FlatAdam]:
        sizes = [gymnasium.spaces.flatdim(self.observation_space), *(self.config.hidden if hidden is None else hidden)]
        mask = spaces.mask_slice(self.observation_space, self.action_space)
        actor = make_actor(sizes, self.config.activation, self.action_space, mask)
        with torch_threads(1):
            if hidden is None:  # Or its weights are about to be set.
                initialise(actor.body, 0.01, torch.Generator().manual_seed(seed))
        return actor, FlatAdam([actor.body])

    @property
    def rate(self) -> float:
        return float(self.config.learning_rate * (1 - self.steps / self.total_steps))

    @abstractmethod
    def update(self, rng: np.random.Generator) -> None: ...

    def row(self) -> dict[str, float | None]:
        return {}

    def iterate(self) -> dict[str, float | None]:
        rng = np.random.default_rng([self.job.seed, self.steps])
        with torch_threads(1):
            for _ in range(min(max(_UPDATES, self.total_steps // 100), self.total_steps - self.steps)):
                self.update(rng)
                self.steps += 1
            if not self.optimiser.is_finite():
                raise RunError(f"training diverged to NaN weights by update {self.steps:,}: lower learning_rate")
            return self.row()

    def snapshot(self) -> Snapshot:
        return snapshot_of(self.actor, self.scale, self.observation_space, self.action_space, self.config)

    def parts(self) -> dict[str, Any]:
        return {"optimiser": self.optimiser}

    def _source(self) -> Array:
        return np.frombuffer(
            f"{self.facts['demonstrations']} {self.facts.get('fingerprint')}".encode(), np.uint8
        ).copy()

    def get_state(self) -> Tensors:
        states = {name: piece.get_state() for name, piece in self.parts().items()}
        return {"steps": np.array(self.steps), "source": self._source(), **nest(**states)}

    def set_state(self, state: Tensors) -> bool:
        if not np.array_equal(state["source"], self._source()):
            raise InputError(f"cannot resume: the episodes in {self.config.demonstrations} have changed")
        self.steps = int(state["steps"])
        for name, piece in self.parts().items():
            piece.set_state(part(state, name))
        return True

    def close(self) -> None:  # noqa: B027
        """It holds nothing open."""
