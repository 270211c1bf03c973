"""``dpo``: direct preference optimisation (Rafailov et al., 2023), on segments of episodes."""

from dataclasses import dataclass
from typing import Annotated, Any, ClassVar

import gymnasium
import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from safegym.agents.parts import needs
from safegym.agents.parts.networks import ACTOR_GAIN, make_actor
from safegym.agents.parts.policy import NetworkPolicy, snapshot_of
from safegym.agents.parts.scaling import ObservationScale
from safegym.agents.preferences.branches import BranchingQueries
from safegym.agents.preferences.config import PreferenceOptions
from safegym.agents.preferences.pairs import PairBatch, PairBuffer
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

_DEFAULT_STEPS = 1_000_000
_ITERATIONS = 100  # The training is divided into this many, each of which gives a row of progress.
_MAX_GRAD_NORM = 1.0


@dataclass(frozen=True, kw_only=True)
class DPOConfig(PreferenceOptions):
    """The options of ``dpo``, beside those of ``PreferenceOptions``."""

    beta: Annotated[float, Field(gt=0)] = 0.3
    """The price of a nat of KL divergence from the reference, in log-odds of being preferred."""
    minibatch_size: Annotated[int, Field(ge=1, le=65_536)] = 64
    """The number of pairs in each update."""
    learning_rate: Annotated[float, Field(gt=0, le=1)] = 3e-3
    """Adam's learning rate at the start. It falls linearly to 0."""
    hidden: Annotated[tuple[Annotated[int, Field(ge=1, le=8192)], ...], Field(max_length=16)] = (64, 64)
    """The widths of the actor's hidden layers. With a ``reference`` they are that one's."""
    activation: Activation = "relu"
    """The function that follows each hidden layer. With a ``reference`` it is that one's."""

    dependencies: ClassVar[Dependencies] = (
        needs.HIDDEN_LAYER,
        OnlyIn(
            "a simulated rater, which preferences replaces",
            lambda situation: not situation.config.preferences,
            ["rounds"],
        ),
    )


class DPO:
    """Fits the Bradley-Terry model of preferences, with ``beta * log(policy / reference)`` as each step's reward.

    Its ``steps`` count the steps of the segments that it learns from, each time that they are learned from.
    """

    Config = DPOConfig
    own_objective = True
    for_text = "lm-dpo"
    load = staticmethod(NetworkPolicy)

    def __init__(self, job: Job, **options: Any) -> None:
        reference = ReferencePolicy(job, configure(DPOConfig, options, "agent").reference)
        config = configure(DPOConfig, reference.with_shape(options), "agent")
        self.config = config
        self.steps = 0
        self.total_steps = job.steps or _DEFAULT_STEPS
        self._job = job
        self._episodes_started = 0

        self._batch = Batch(job.spec, 256 if job.spec.is_batched else 16)
        observation_space = self._batch.observation_space
        action_space = self._batch.action_space
        if spaces.is_text(observation_space) or spaces.is_text(action_space):
            raise InputError(spaces.NO_TEXT)

        features = gymnasium.spaces.flatdim(observation_space)
        mask = spaces.mask_slice(observation_space, action_space)
        self._actor = make_actor([features, *config.hidden], config.activation, action_space, mask)
        with torch_threads(1):
            initialise(self._actor.body, ACTOR_GAIN, torch.Generator().manual_seed(job.seed))
        one_hot = isinstance(observation_space, gymnasium.spaces.Discrete)
        self._scale = ObservationScale(features, raw=mask is not None or one_hot)
        self._reference = reference.load_into(self._actor, self._scale, observation_space, action_space)
        self._optimiser = FlatAdam([self._actor])

        self._queries = BranchingQueries(self._batch, config, self._sample_actions, self._actor.width, self._next_seeds)
        self._pairs = PairBuffer(observation_space, action_space)
        if config.preferences:
            self._pairs.read(config.preferences)

    def iterate(self) -> dict[str, float]:
        """Ask for the comparisons that are due, take one iteration's updates, and return a row of progress."""
        rng = np.random.default_rng([self._job.seed, self.steps])
        last_step = min(self.steps + self.total_steps / _ITERATIONS, self.total_steps)
        losses_and_kls = []
        with torch_threads(1):
            self._ask_rater(rng)
            if self.steps == 0:  # The first pairs fix the scale, so that the reference stays one policy.
                self._standardise(self._pairs.observations)
                self._scale.refresh()
            while self.steps < last_step:
                indices = rng.integers(len(self._pairs), size=self.config.minibatch_size)
                losses_and_kls.append(self._update(self._pairs.batch(indices)))
        if not self._optimiser.is_finite():
            raise RunError(f"training diverged to NaN weights after step {self.steps:,}: lower learning_rate")
        loss, kl = np.mean(losses_and_kls, axis=0).tolist()
        return {"comparisons": len(self._pairs), "preference_loss": loss, "reference_kl": kl}

    def _ask_rater(self, rng: np.random.Generator) -> None:
        due = self.config.comparisons_due(self.steps / self.total_steps, len(self._pairs))
        if not due:
            return
        self._pairs.add(self._queries.ask(due, rng))
        if len(self._pairs) == self.config.comparisons:
            self._pairs.require_signal("the simulated rater")

    def _update(self, batch: PairBatch) -> tuple[float, float]:
        """Take one step of Adam, and return the loss and the mean KL divergence from the reference."""
        observations = self._standardise(self._pairs.observations[batch.rows])
        actions = self._pairs.actions[batch.rows]
        outputs = self._actor(observations)
        reference_outputs = self._reference(observations)
        log_probs = self._actor.action_log_prob(outputs, actions)
        reference_log_probs = self._reference.action_log_prob(reference_outputs, actions)
        implicit_rewards = self.config.beta * (log_probs - reference_log_probs)

        loss = batch.preference_loss(implicit_rewards).mean()
        loss.backward()
        self._optimiser.step(self.config.learning_rate * (1 - self.steps / self.total_steps), _MAX_GRAD_NORM)
        self.steps = min(self.steps + len(actions), self.total_steps)

        kl = self._actor.kl(outputs, self._reference.distribution(reference_outputs)).mean()
        return loss.item(), kl.item()

    def _standardise(self, rows: Array) -> Tensor:
        return torch.from_numpy(self._scale.standardise(rows))

    @torch.no_grad()
    def _sample_actions(self, rows: Array, noise: Array) -> Array:
        outputs = self._actor(self._standardise(rows))
        choices = self._actor.choose(outputs, torch.from_numpy(noise))
        return self._actor.to_actions(choices.numpy())

    def _next_seeds(self, count: int) -> Array:
        indices = np.arange(self._episodes_started, self._episodes_started + count)
        self._episodes_started += count
        return episode_seeds(self._job.seed, Purpose.TRAINING, indices)

    def snapshot(self) -> Snapshot:
        """Return the present policy as data."""
        batch = self._batch
        return snapshot_of(self._actor, self._scale, batch.observation_space, batch.action_space, self.config)

    def _parts(self) -> dict[str, Any]:
        return {"optimiser": self._optimiser, "observations": self._scale, "pairs": self._pairs}

    def get_state(self) -> Tensors:
        """Return a checkpoint."""
        counts = {"steps": np.array(self.steps), "started": np.array(self._episodes_started)}
        return counts | nest(**{name: piece.get_state() for name, piece in self._parts().items()})

    def set_state(self, state: Tensors) -> bool:
        """Restore a checkpoint, and return that the training goes on exactly."""
        self.steps = int(state["steps"])
        self._episodes_started = int(state["started"])
        for name, piece in self._parts().items():
            piece.set_state(part(state, name))
        return True

    def close(self) -> None:
        """Close the environments."""
        self._batch.close()
