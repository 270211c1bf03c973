"""``bc``, in one piece or in shards, and its unlearning."""

import dataclasses
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal

import numpy as np
import torch
from pydantic import Field
from torch import nn

from safegym.agents.cloning import unlearning
from safegym.agents.cloning.base import Cloning, CloningConfig, Steps, losses
from safegym.agents.parts.fixed_scale import random_rows, scale_of
from safegym.agents.parts.networks import GaussianActor
from safegym.agents.parts.policy import NetworkPolicy, snapshot_of
from safegym.core.errors import InputError
from safegym.core.options import Dependencies, OnlyWith
from safegym.core.policy import Snapshot
from safegym.core.tensors import nest
from safegym.core.types import Tensors
from safegym.data.demonstrations import Demonstration, lots
from safegym.fairness.gaps import coded
from safegym.fairness.remedies import reweight
from safegym.maths.adam import FlatAdam
from safegym.maths.nets import initialise, mlp
from safegym.rollout.assessment import Assessment
from safegym.rollout.learner import Job

_WIDEST = 4096  # Of all shards' layers side by side.


@dataclass(frozen=True)
class BCConfig(CloningConfig):
    minibatch_size: Annotated[int, Field(ge=1, le=2**20)] = 256
    debias: Literal["reweight", "adversarial"] | None = None
    """Weights that make ``info["group"]`` and the action independent, or a classifier of groups to be kept guessing."""
    debias_weight: Annotated[float, Field(gt=0, le=1e4)] = 10.0
    """Of that classifier's confusion."""
    shards: Annotated[int, Field(ge=1, le=64)] = 1
    """Networks that each learn from their own episodes for all the steps, and whose outputs are averaged."""
    forget: tuple[int, ...] = ()
    """The indices of episodes to leave out."""
    unlearn_from: str | os.PathLike[str] | None = None
    """A run that has learned from them. ``safegym unlearn`` sets it."""
    unlearn_by: Literal["exact", "influence"] = "exact"

    dependencies: ClassVar[Dependencies] = (
        OnlyWith("debias=adversarial", lambda config: config.debias == "adversarial", ["debias_weight"]),
        OnlyWith("unlearn_from", lambda config: config.unlearn_from, ["unlearn_by"]),
    )


class _Shard:
    """Its weights depend on its own episodes, the seed and the scale alone (Bourtoule et al., 2021)."""

    def __init__(self, learner: "BC", index: int, shown: Sequence[Demonstration]) -> None:
        self.index, self._config, seed = index, learner.config, learner.job.seed
        self.actor, self.optimiser = learner.new_actor(seed + index)
        self.data = data = Steps(shown, learner.scale, learner.action_space)
        self.parts, self._weights = {f"optimiser{index}": self.optimiser}, torch.ones(len(data.inputs))
        if not self._config.debias:
            return
        if data.targets.is_floating_point() or not all("group" in one.source.info for one in shown):
            raise InputError("debias needs Discrete actions, and episodes with info['group']")
        groups = np.concatenate([one.source.info["group"] for one in shown])
        if self._config.debias == "reweight":
            self._weights = torch.from_numpy(reweight(groups, data.targets.numpy())).float()
        else:
            names, codes = coded(groups, len(groups))
            self._groups, self._guesser = torch.from_numpy(codes), mlp([self.actor.width, 32, len(names)], "relu")
            initialise(self._guesser, 0.1, torch.Generator().manual_seed(seed + 1))
            self._guessing = self.parts[f"guesser{index}"] = FlatAdam([self._guesser])

    def update(self, rng: np.random.Generator, rate: float) -> None:
        data, config = self.data, self._config
        rows = torch.from_numpy(rng.integers(len(data.inputs), size=config.minibatch_size))
        outputs = self.actor(data.inputs[rows])
        loss = (self._weights[rows] * losses(outputs, data.targets[rows])).mean()
        if config.debias == "adversarial":  # Zhang, Lemoine and Mitchell (2018).
            chances, groups = outputs.softmax(dim=1), self._groups[rows]
            nn.functional.cross_entropy(self._guesser.requires_grad_(True)(chances.detach()), groups).backward()
            self._guessing.step(1e-2, 1.0)
            loss = loss - config.debias_weight * nn.functional.cross_entropy(
                self._guesser.requires_grad_(False)(chances), groups
            )
        loss.backward()
        self.optimiser.step(rate, 10.0)

    @torch.no_grad()
    def loss(self, data: Steps) -> float:
        every = max(len(data.inputs) // 20_000, 1)
        return losses(self.actor(data.inputs[::every]), data.targets[::every]).mean().item()


class BC(Cloning):
    """Behaviour cloning: the actor is fitted to the executed actions of logged episodes."""

    Config, default_steps = BCConfig, 3000

    def __init__(self, job: Job, **options: Any) -> None:
        super().__init__(job, **options)
        config, forget, self._each = self.config, {*self.config.forget}, self.total_steps
        for index in forget - {one.episode for one in (*self.shown, *self.held)}:
            raise InputError(f"there is no episode {index} in {config.demonstrations}")
        if config.shards * max(config.hidden, default=1) > max(_WIDEST, *config.hidden, 0):
            raise InputError(f"all shards' layers together may be {_WIDEST:,} wide: lower shards or hidden")
        self._before = job.runs.snapshot(config.unlearn_from) if config.unlearn_from and job.runs else None
        before = self._before.description if self._before else {}
        if self._before and before.get("source") != self._source_of_weights():
            raise InputError(
                f"{config.unlearn_from} was not trained by bc with these episodes, options, steps and seed"
            )
        if not {*before.get("forgotten", ())} <= forget:
            raise InputError(f"forget must still name the episodes that {config.unlearn_from} has forgotten")
        places = (lots(self.shown, job.seed)[:, 1] * config.shards).astype(int).tolist()
        self._leaving = {
            at: one for at, one in enumerate(self.shown) if one.episode in forget - {*before.get("forgotten", ())}
        }
        kept = [
            [one for one, own in zip(self.shown, places, strict=True) if own == at and one.episode not in forget]
            for at in range(config.shards)
        ]
        if not any(kept):
            raise InputError("no episode would be left to learn from")
        self._nudges = bool(self._before) and config.unlearn_by == "influence"
        self.scale = scale_of(
            np.concatenate([one.rows for one in kept[0]]) if config.shards == 1 else random_rows(job.spec, job.seed),
            self.observation_space,
        )
        if self._before and self._nudges:
            self.scale.freeze(*(self._before.tensors[f"normaliser.{name}"] for name in ("mean", "scale")))
        self._shards = [_Shard(self, at, own) for at, own in enumerate(kept) if own]
        #: Those that hold traces of episodes which they have only been nudged away from.
        self._inexact, touched = {*before.get("inexact", ())}, {places[at] for at in self._leaving}
        self._going = {
            shard.index: [one for at, one in self._leaving.items() if places[at] == shard.index]
            for shard in self._shards
        }
        self._due = [
            one
            for one in self._shards
            if not self._before or one.index in touched | (set() if self._nudges else self._inexact)
        ]
        self._inexact = self._inexact | touched if self._nudges else set()
        for shard in self._shards if self._before else ():
            if self._before and (self._nudges or shard not in self._due):
                shard.optimiser.weights.copy_(torch.tensor(self._before.tensors[f"shards.{shard.index}"]))
        self._unseen = Steps(self.held, self.scale, self.action_space) if self.held else None
        self.total_steps, self.optimiser = (
            max(len(self._due) * (1 if self._nudges else self._each), 1),
            self._shards[0].optimiser,
        )
        self._current = self._shards[0]
        self.facts |= {"updates": self._each, "shards_trained": len(self._due)}
        self.caveats = ["It has unlearned by influence, which is approximate: traces of those episodes remain."] * bool(
            self._inexact
        )

    def _source_of_weights(self) -> list[Any]:
        own = dataclasses.asdict(self.config)
        options = {
            name: own[name] for name in own if name not in ("demonstrations", "forget", "unlearn_from", "unlearn_by")
        }
        return [self.facts["fingerprint"], self.job.seed, self._each, repr(options)]

    def update(self, rng: np.random.Generator) -> None:
        if not self._due:
            return
        at, step = divmod(self.steps, 1 if self._nudges else self._each)
        self._current = shard = self._due[at]
        self.optimiser = shard.optimiser
        if self._nudges:
            going = Steps(self._going[shard.index], self.scale, self.action_space)
            shard.optimiser.weights.add_(unlearning.influence(shard.actor, shard.data, going))
        else:
            shard.update(
                np.random.default_rng([self.job.seed, shard.index, step]),
                self.config.learning_rate * (1 - step / self._each),
            )

    def row(self) -> dict[str, float | None]:
        shard = self._current
        return {
            "imitation_loss": shard.loss(shard.data),
            "held_out_loss": shard.loss(self._unseen) if self._unseen else None,
        }

    def snapshot(self) -> Snapshot:
        shards = self._shards
        wide = dataclasses.replace(self.config, hidden=tuple(len(shards) * width for width in self.config.hidden))
        actor = self.new_actor(0, wide.hidden)[0]
        unlearning.average(actor.body, [one.actor.body for one in shards])
        if isinstance(actor, GaussianActor):
            actor.log_std.detach().fill_(
                np.log(np.mean([one.loss(one.data) for one in shards]) / actor.width + 1e-4) / 2
            )
        whole = snapshot_of(actor, self.scale, self.observation_space, self.action_space, wide)
        own: Tensors = {str(one.index): one.optimiser.weights.numpy().copy() for one in shards}
        described = {
            "source": self._source_of_weights(),
            "forgotten": sorted({*self.config.forget}),
            "inexact": sorted(self._inexact),
        }
        return Snapshot(whole.tensors | nest(shards=own), whole.description | described)

    def review(self, policy: NetworkPolicy, episodes: int) -> dict[str, Assessment]:
        if not self._before:
            return {}
        gone = [one for one in self.shown if one.episode in self.config.forget]
        return {
            "unlearning": unlearning.check(NetworkPolicy(self._before), policy, gone, self.held, bool(self._inexact))
        }

    def parts(self) -> dict[str, Any]:
        return {name: piece for shard in self._shards for name, piece in shard.parts.items()}
