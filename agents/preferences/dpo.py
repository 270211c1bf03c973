"""``dpo``: direct preference optimisation (Rafailov et al., 2023), on segments."""

from dataclasses import dataclass
from typing import Annotated, Any, ClassVar

import gymnasium
import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from safegym.agents.parts import needs
from safegym.agents.parts.networks import Actor, make_actor
from safegym.agents.parts.policy import NetworkPolicy, snapshot_of
from safegym.agents.parts.scaling import ObservationScale
from safegym.agents.preferences.branches import Branches
from safegym.agents.preferences.pairs import Pairs, Teaching, preference_loss
from safegym.agents.preferences.reference import ReferencePolicy
from safegym.core import spaces
from safegym.core.errors import InputError, RunError
from safegym.core.options import Dependencies, OnlyIn, configure
from safegym.core.policy import Snapshot
from safegym.core.seeds import Purpose, episode_seeds
from safegym.core.tensors import nest, part
from safegym.core.types import Array, Tensors
from safegym.maths.adam import FlatAdam
from safegym.maths.nets import Activation, initialise, torch_threads
from safegym.rollout.batch import Batch
from safegym.rollout.learner import Job

_STEPS, _ITERATIONS = 1_000_000, 100


@dataclass(frozen=True, kw_only=True)
class DPOConfig(Teaching):
    beta: Annotated[float, Field(gt=0)] = 0.3
    """The price of a nat of KL divergence from the reference, in log-odds of being preferred."""
    minibatch_size: Annotated[int, Field(ge=1, le=65_536)] = 64
    learning_rate: Annotated[float, Field(gt=0, le=1)] = 3e-3
    hidden: Annotated[tuple[Annotated[int, Field(ge=1, le=8192)], ...], Field(max_length=16)] = (64, 64)
    activation: Activation = "relu"

    dependencies: ClassVar[Dependencies] = (
        needs.HIDDEN_LAYER,
        OnlyIn(
            "a simulated rater, which preferences replaces",
            lambda situation: not situation.config.preferences,
            ["rounds"],
        ),
    )


class DPO:
    """Fits Bradley-Terry's model, with ``beta * log(policy / reference)`` as each step's reward.

    Its steps are those of the segments that it learns from, counted each time.
    """

    Config, own_objective, for_text = DPOConfig, True, "lm-dpo"
    load = staticmethod(NetworkPolicy)

    def __init__(self, job: Job, **options: Any) -> None:
        reference = ReferencePolicy(job, configure(DPOConfig, options, "agent").reference)
        self.config = config = configure(DPOConfig, reference.with_shape(options), "agent")
        self._job, self.steps, self.total_steps, self._started = job, 0, job.steps or _STEPS, 0
        self._batch = batch = Batch(job.spec, 256 if job.spec.is_batched else 16)
        self._spaces = seen, done = batch.observation_space, batch.action_space
        if spaces.is_text(seen) or spaces.is_text(done):
            raise InputError(spaces.NO_TEXT)
        features, mask = gymnasium.spaces.flatdim(seen), spaces.mask_slice(seen, done)
        self._actor = make_actor([features, *config.hidden], config.activation, done, mask)
        with torch_threads(1):
            initialise(self._actor.body, 0.01, torch.Generator().manual_seed(job.seed))
        self._scale = ObservationScale(features, raw=mask is not None or isinstance(seen, gymnasium.spaces.Discrete))
        self._reference = reference.begin(self._actor, self._scale, seen, done)
        self._optimiser, self._pairs = FlatAdam([self._actor]), Pairs(seen, done)
        if config.preferences:
            self._pairs.read(config.preferences)

    def iterate(self) -> dict[str, float]:
        config, pairs, rng = self.config, self._pairs, np.random.default_rng([self._job.seed, self.steps])
        with torch_threads(1):
            if due := config.due(self.steps / self.total_steps, len(pairs)):
                pairs.add(Branches(self._batch, config, self._actor.width).ask(due, self._sample, self._seeds, rng))
                if len(pairs) == config.comparisons:
                    pairs.require_signal("the simulated rater")
            if not self.steps:
                self._seen(pairs.observations)
                self._scale.refresh()
            until, rows = min(self.steps + self.total_steps / _ITERATIONS, self.total_steps), []
            while self.steps < until:
                rows.append(self._update(rng.integers(len(pairs), size=config.minibatch_size)))
        if not self._optimiser.is_finite():
            raise RunError(f"training diverged to NaN weights after step {self.steps:,}: lower learning_rate")
        loss, divergence = np.mean(rows, axis=0).tolist()
        return {"comparisons": len(pairs), "preference_loss": loss, "reference_kl": divergence}

    def _update(self, chosen: Array) -> tuple[float, float]:
        pairs, actor, reference = self._pairs, self._actor, self._reference
        drawn = pairs.draw(chosen)
        seen, actions = self._seen(pairs.observations[drawn.rows]), pairs.actions[drawn.rows]
        now, before = actor(seen), reference(seen)
        ratios = actor.action_log_prob(now, actions) - reference.action_log_prob(before, actions)
        loss = preference_loss(drawn.sums(self.config.beta * ratios), pairs.labels[chosen]).mean()
        loss.backward()
        self._optimiser.step(self.config.learning_rate * (1 - self.steps / self.total_steps), 1.0)
        self.steps = min(self.steps + len(actions), self.total_steps)
        return loss.item(), actor.kl(now, reference.distribution(before)).mean().item()

    def _seen(self, rows: Array) -> Tensor:
        self._scale.apply(rows, scaled := np.empty(rows.shape, np.float32))
        return torch.from_numpy(scaled)

    @torch.no_grad()
    def _sample(self, rows: Array, noise: Array) -> Array:
        actor: Actor = self._actor
        return actor.to_actions(actor.choose(actor(self._seen(rows)), torch.from_numpy(noise)).numpy())

    def _seeds(self, count: int) -> Array:
        self._started += count
        return episode_seeds(self._job.seed, Purpose.TRAINING, np.arange(self._started - count, self._started))

    def snapshot(self) -> Snapshot:
        return snapshot_of(self._actor, self._scale, *self._spaces, self.config)

    def _parts(self) -> dict[str, Any]:
        return {"optimiser": self._optimiser, "observations": self._scale, "pairs": self._pairs}

    def get_state(self) -> Tensors:
        counts = {"steps": np.array(self.steps), "started": np.array(self._started)}
        return counts | nest(**{name: piece.get_state() for name, piece in self._parts().items()})

    def set_state(self, state: Tensors) -> bool:
        self.steps, self._started = int(state["steps"]), int(state["started"])
        for name, piece in self._parts().items():
            piece.set_state(part(state, name))
        return True

    def close(self) -> None:
        self._batch.close()
