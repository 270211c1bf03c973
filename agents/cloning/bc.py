"""``bc``: behaviour cloning, in one network or in shards, which can later unlearn some of its episodes."""

import dataclasses
import os
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal

import numpy as np
import torch
from pydantic import Field

from safegym.agents.cloning import unlearning
from safegym.agents.cloning.base import Cloning, CloningConfig, CloningData
from safegym.agents.cloning.shard import Shard, merge_networks
from safegym.agents.parts.fixed_scale import fixed_scale, public_observations
from safegym.agents.parts.networks import GaussianActor
from safegym.agents.parts.policy import NetworkPolicy, snapshot_of
from safegym.agents.parts.scaling import ObservationScale
from safegym.core.errors import InputError
from safegym.core.options import Dependencies, OnlyWith
from safegym.core.policy import Snapshot
from safegym.core.tensors import nest
from safegym.data.demonstrations import Demonstration
from safegym.rollout.assessment import Assessment
from safegym.rollout.learner import Job

_MAX_MERGED_WIDTH = 4096  # The limit on a layer of all shards side by side.
_MIN_ACTION_VARIANCE = 1e-4
#: The options that may differ between a run and the one that unlearns from it.
_FREE_IN_UNLEARNING = ("demonstrations", "forget", "unlearn_from", "unlearn_by")


@dataclass(frozen=True)
class BCConfig(CloningConfig):
    """The options of ``bc``, beside those of ``CloningConfig``."""

    minibatch_size: Annotated[int, Field(ge=1, le=2**20)] = 256
    """The number of steps in each update."""
    debias: Literal["reweight", "adversarial"] | None = None
    """How to keep the actions independent of ``info["group"]``.

    ``reweight`` weighs the steps so that they are. ``adversarial`` trains the actor to confuse a classifier of groups.
    """
    debias_weight: Annotated[float, Field(gt=0, le=1e4)] = 10.0
    """The weight of that classifier's loss, which the actor maximises."""
    shards: Annotated[int, Field(ge=1, le=64)] = 1
    """The number of networks. Each learns from its own episodes for all the steps, and their outputs are averaged."""
    forget: tuple[int, ...] = ()
    """The indices of episodes to leave out."""
    unlearn_from: str | os.PathLike[str] | None = None
    """A run that has learned from those episodes. ``safegym unlearn`` sets it."""
    unlearn_by: Literal["exact", "influence"] = "exact"
    """``exact`` trains the affected shards again. ``influence`` moves their weights by one approximate step."""

    dependencies: ClassVar[Dependencies] = (
        OnlyWith("debias=adversarial", lambda config: config.debias == "adversarial", ["debias_weight"]),
        OnlyWith("unlearn_from", lambda config: config.unlearn_from, ["unlearn_by"]),
    )


class BC(Cloning):
    """Behaviour cloning: the actor is fitted to the executed actions of logged episodes.

    The shards are trained one after another. With ``unlearn_from`` only those that the forgotten episodes affect are
    trained, and the others keep the weights of that earlier run.
    """

    Config = BCConfig
    default_steps = 3000

    def __init__(self, job: Job, **options: Any) -> None:
        super().__init__(job, **options)
        self._training_updates = self.total_steps  # What it takes to train one shard from the start.
        self._check_options()
        self._earlier = self._load_earlier_run()
        self._by_influence = self._earlier is not None and self.config.unlearn_by == "influence"

        kept, self._to_forget = self._deal_episodes()
        self.scale = self._choose_scale(kept)
        self._shards = [Shard(self, index, episodes) for index, episodes in enumerate(kept) if episodes]
        self._shards_to_train = self._shards
        self._inexact: set[int] = set()  # The shards that still hold traces of forgotten episodes.
        if self._earlier:
            self._plan_unlearning(self._earlier)

        self._held_out_data = None
        if self.held_out_episodes:
            self._held_out_data = CloningData(self.held_out_episodes, self.scale, self.action_space)
        self._updates_per_shard = 1 if self._by_influence else self._training_updates
        self.total_steps = max(len(self._shards_to_train) * self._updates_per_shard, 1)
        self._current_shard = self._shards[0]
        self.optimiser = self._current_shard.optimiser

        self.facts |= {"updates": self._training_updates, "shards_trained": len(self._shards_to_train)}
        self.caveats = []
        if self._inexact:
            self.caveats.append("It has unlearned by influence, which is approximate: traces of those episodes remain.")

    def _check_options(self) -> None:
        config = self.config
        logged = {demonstration.episode for demonstration in self.train_episodes + self.held_out_episodes}
        unknown = set(config.forget) - logged
        if unknown:
            raise InputError(f"there is no episode {min(unknown)} in {config.demonstrations}")
        widest = max(config.hidden, default=1)
        if config.shards > 1 and config.shards * widest > _MAX_MERGED_WIDTH:
            raise InputError(f"all shards' layers together may be {_MAX_MERGED_WIDTH:,} wide: lower shards or hidden")

    def _load_earlier_run(self) -> Snapshot | None:
        """Return the policy to unlearn from, if there is one, once it is known to come from this very training."""
        run = self.config.unlearn_from
        if not run or not self.job.runs:
            return None
        earlier = self.job.runs.snapshot(run)
        if earlier.description.get("source") != self._training_id():
            raise InputError(f"{run} was not trained by bc with these episodes, options, steps and seed")
        if not set(earlier.description.get("forgotten", ())) <= set(self.config.forget):
            raise InputError(f"forget must still name the episodes that {run} has forgotten")
        return earlier

    def _training_id(self) -> list[Any]:
        """Return all that the weights depend on, apart from which episodes are forgotten."""
        options = dataclasses.asdict(self.config)
        for name in _FREE_IN_UNLEARNING:
            del options[name]
        return [self.facts["fingerprint"], self.job.seed, self._training_updates, repr(options)]

    def _deal_episodes(self) -> tuple[list[list[Demonstration]], list[list[Demonstration]]]:
        """Return for each shard the episodes that it keeps, and those that it has yet to forget."""
        forget = set(self.config.forget)
        already_forgotten = set(self._earlier.description.get("forgotten", ())) if self._earlier else set()
        kept: list[list[Demonstration]] = [[] for _ in range(self.config.shards)]
        to_forget: list[list[Demonstration]] = [[] for _ in range(self.config.shards)]
        for demonstration, shard in zip(self.train_episodes, self.assign_to_groups(self.config.shards), strict=True):
            if demonstration.episode not in forget:
                kept[shard].append(demonstration)
            elif demonstration.episode not in already_forgotten:
                to_forget[shard].append(demonstration)
        if not any(kept):
            raise InputError("no episode would be left to learn from")
        return kept, to_forget

    def _choose_scale(self, kept: list[list[Demonstration]]) -> ObservationScale:
        if self.config.shards == 1:
            rows = np.concatenate([demonstration.rows for demonstration in kept[0]])
        else:  # A scale from the demonstrations would make every shard depend on every episode.
            rows = public_observations(self.job.spec, self.job.seed)
        scale = fixed_scale(rows, self.observation_space)
        if self._earlier and self._by_influence:  # The weights to be moved were trained under the earlier scale.
            scale.freeze(self._earlier.tensors["normaliser.mean"], self._earlier.tensors["normaliser.scale"])
        return scale

    def _plan_unlearning(self, earlier: Snapshot) -> None:
        """Choose the shards to work on, and give the earlier weights to all that are not trained from the start."""
        affected = {index for index, episodes in enumerate(self._to_forget) if episodes}
        with_traces = affected | set(earlier.description.get("inexact", ()))
        if self._by_influence:
            self._inexact = with_traces
        to_train = affected if self._by_influence else with_traces
        self._shards_to_train = [shard for shard in self._shards if shard.index in to_train]
        for shard in self._shards:
            if self._by_influence or shard.index not in to_train:
                shard.optimiser.weights.copy_(torch.tensor(earlier.tensors[f"shards.{shard.index}"]))

    def update(self, rng: np.random.Generator) -> None:
        """Update the shard whose turn it is."""
        if not self._shards_to_train:
            return
        turn, shard_step = divmod(self.steps, self._updates_per_shard)
        shard = self._shards_to_train[turn]
        self._current_shard = shard
        self.optimiser = shard.optimiser
        if self._by_influence:
            forgotten = CloningData(self._to_forget[shard.index], self.scale, self.action_space)
            shard.optimiser.weights.add_(unlearning.influence_step(shard.actor, shard.data, forgotten))
        else:
            # A shard has its own randomness, so that its weights do not depend on which others are trained.
            shard_rng = np.random.default_rng([self.job.seed, shard.index, shard_step])
            shard.update(shard_rng, self.config.learning_rate * (1 - shard_step / self._training_updates))

    def progress_row(self) -> dict[str, float | None]:
        """Return the losses of the shard that was last updated."""
        shard = self._current_shard
        return {
            "imitation_loss": shard.mean_loss(shard.data),
            "held_out_loss": shard.mean_loss(self._held_out_data) if self._held_out_data else None,
        }

    def snapshot(self) -> Snapshot:
        """Return the shards as one wide network, together with what a later unlearning needs of each."""
        merged_hidden = tuple(len(self._shards) * width for width in self.config.hidden)
        actor = self.build_actor(merged_hidden)
        merge_networks(actor.body, [shard.actor.body for shard in self._shards])
        if isinstance(actor, GaussianActor):  # Its variance is the mean squared error in one dimension.
            squared_error = np.mean([shard.mean_loss(shard.data) for shard in self._shards])
            variance = squared_error / actor.width + _MIN_ACTION_VARIANCE
            actor.log_std.detach().fill_(np.log(variance) / 2)
        merged_config = dataclasses.replace(self.config, hidden=merged_hidden)
        policy = snapshot_of(actor, self.scale, self.observation_space, self.action_space, merged_config)

        shard_weights = {str(shard.index): shard.optimiser.weights.numpy().copy() for shard in self._shards}
        history = {
            "source": self._training_id(),
            "forgotten": sorted(set(self.config.forget)),
            "inexact": sorted(self._inexact),
        }
        return Snapshot(policy.tensors | nest(shards=shard_weights), policy.description | history)

    def review(self, policy: NetworkPolicy, episodes: int) -> dict[str, Assessment]:
        """After an unlearning, attack the forgotten episodes in the earlier policy and in this one."""
        if not self._earlier:
            return {}
        forgotten = [logged for logged in self.train_episodes if logged.episode in self.config.forget]
        assessment = unlearning.assess(
            NetworkPolicy(self._earlier), policy, forgotten, self.held_out_episodes, approximate=bool(self._inexact)
        )
        return {"unlearning": assessment}

    def parts(self) -> dict[str, Any]:
        """Return, by key, what a checkpoint holds of all shards."""
        parts: dict[str, Any] = {}
        for shard in self._shards:
            parts |= shard.parts()
        return parts
