"""Proximal policy optimisation (Schulman et al., 2017)."""

import math
from typing import Any, NamedTuple

import gymnasium
import numpy as np
import torch
from torch import Tensor

from safegym.agents.on_policy.config import DEFAULT_STEPS, Kind, PPOConfig
from safegym.agents.parts import scaling
from safegym.agents.parts.advantages import advantages
from safegym.agents.parts.episodes import Tally, TrainingEpisodes
from safegym.agents.parts.networks import initialise, make_actor, mlp, torch_threads
from safegym.agents.parts.optimiser import FlatAdam, find_device
from safegym.agents.parts.policy import NetworkPolicy
from safegym.core import spaces
from safegym.core.errors import InputError, RunError
from safegym.core.options import configure
from safegym.core.protocols import Array, Job, Snapshot, Tensors
from safegym.core.tensors import nest, part

MAX_ROLLOUT_NUMBERS = 2**29  # 2 GB of observations.


class Samples(NamedTuple):
    """A rollout, a row for each step of each slot. The last axis of the last two is (reward, cost)."""

    observations: Tensor
    choices: Tensor
    log_probs: Tensor
    advantages: Tensor
    targets: Tensor


class PPO:
    """Maximises ``min(r A, clip(r, 1 ± clip) A)``, where ``r`` is the ratio of new to old probability.

    Rewards and costs are scaled by their own running size, and one critic has a head for each. A
    constrained variant overrides ``price_of_cost``.
    """

    Config: type[PPOConfig] = PPOConfig
    load = staticmethod(NetworkPolicy)

    def __init__(self, job: Job, **options: Any) -> None:
        self.job, self.steps = job, 0
        given = configure(self.Config, options, "agent")
        kind: Kind = "batched" if job.spec.is_batched else "single"
        config: Any = given.filled(job.spec, kind)
        self._device = find_device(config.device)
        self._episodes = TrainingEpisodes(job.spec, config.num_envs, job.seed, config.action_repeat)
        self._space, action_space = self._episodes.batch.observation_space, self._episodes.batch.action_space
        if spaces.is_text(self._space) or spaces.is_text(action_space):
            raise InputError("this agent cannot read or write text: for a tool environment give --set env.view=numeric")
        if (mask := spaces.mask_slice(self._space, action_space)) is not None and kind == "single":
            kind = "masked"
        self.config: Any = given.filled(job.spec, kind)
        config = self.config
        self.total_steps = math.ceil((job.steps or DEFAULT_STEPS[kind]) / config.num_envs) * config.num_envs
        features = gymnasium.spaces.flatdim(self._space)
        if config.num_envs * config.rollout_steps * features > MAX_ROLLOUT_NUMBERS:
            raise InputError("one rollout's observations would pass 2 GB: lower num_envs or rollout_steps")
        self._observations = np.empty((config.rollout_steps + 1, config.num_envs, features), np.float32)
        self._observation_scale = scaling.ObservationScale(features, raw=mask is not None)
        self._return_scale = scaling.ReturnScale(config.num_envs, 2)
        self._actor = make_actor([features, *config.hidden], config.activation, action_space, mask)
        self._critic = mlp([features, *config.hidden, 2], config.activation)
        with torch_threads(config.threads):
            generator = torch.Generator().manual_seed(job.seed)
            initialise(self._actor.body, 0.01, generator)
            initialise(self._critic, 0.1, generator)
        self._optimiser = FlatAdam([self._actor.to(self._device), self._critic.to(self._device)])

    def price_of_cost(self, tally: Tally) -> float | None:
        """The weight of scaled cost against scaled reward in this update; ``None`` to ignore cost."""
        return None

    def iterate(self) -> dict[str, float | None]:
        # Each iteration's randomness comes from the seed and the step count, so a checkpoint needs none.
        rng = np.random.default_rng([self.job.seed, self.steps])
        learning_rate = self.config.learning_rate * (1 - self.steps / self.total_steps)
        with torch_threads(self.config.threads):
            samples = self._collect(rng)
            tally = self._episodes.take_tally()
            price = self.price_of_cost(tally)
            losses = self._update(samples, price, learning_rate, rng)
        self._observation_scale.refresh()
        self.steps += tally.steps
        if not self._optimiser.is_finite():
            raise RunError(f"training diverged to NaN weights by step {self.steps:,}: lower learning_rate")
        has_cost = self._episodes.batch.reports_cost
        return {
            "episodes": len(tally.returns),
            "return": float(np.mean(tally.returns)) if tally.returns else None,
            "cost": float(np.mean(tally.costs)) if tally.costs and has_cost else None,
            "worst_cost": max(tally.costs) if tally.costs and has_cost else None,
            "violations": tally.violations if has_cost else None,
            "interventions": tally.interventions,
            "multiplier": price,
            **losses,
        }

    @torch.no_grad()
    def _collect(self, rng: np.random.Generator) -> Samples:
        config, actor, episodes = self.config, self._actor, self._episodes
        slots = config.num_envs
        noise = self._tensor(rng.standard_normal((config.rollout_steps, slots, actor.width), np.float32))
        observations = self._observations
        outputs, choices, results, last_observations = [], [], [], []
        for t in range(config.rollout_steps + 1):
            self._observation_scale.apply(spaces.flatten(self._space, episodes.observations), observations[t])
            steps_left = (self.total_steps - self.steps - episodes.tally.steps) // slots
            if t == config.rollout_steps or not steps_left:
                break
            outputs.append(actor(self._tensor(observations[t])))
            choices.append(actor.choose(outputs[t], noise[t]))
            reached, *result, ended = episodes.step(actor.to_actions(choices[t].cpu().numpy()), steps_left)
            results.append((*result, ended))
            if ended.any():
                last_observations.append(spaces.flatten(self._space, reached)[ended])
        signals, intervened, terminated, over = map(np.array, zip(*results, strict=True))
        length, observations = t, observations[: t + 1]

        seen = self._tensor(observations).flatten(0, 1)
        values = self._values(seen).reshape(length + 1, slots, 2)
        next_values = values[1:].copy()
        if last_observations:  # A time limit is not the end of the world: value what would have come.
            last = np.concatenate(last_observations)
            scaled = np.empty(last.shape, np.float32)
            self._observation_scale.apply(last, scaled)
            next_values[over] = self._values(self._tensor(scaled))
            next_values[terminated] = 0.0
        gamma = config.gamma**config.action_repeat
        signals = self._return_scale.apply(signals, terminated, gamma)
        signals[:, :, 0] -= config.intervention_price * (1 - gamma) * intervened
        gains = advantages(signals, values[:-1], next_values, over, gamma, config.gae_lambda)
        chosen = torch.cat(choices)
        return Samples(
            seen[: length * slots],
            chosen,
            actor.log_prob(torch.cat(outputs), chosen),
            self._tensor(gains).flatten(0, 1),
            self._tensor(gains + values[:-1]).flatten(0, 1),
        )

    def _update(
        self, samples: Samples, price: float | None, learning_rate: float, rng: np.random.Generator
    ) -> dict[str, float]:
        config, actor = self.config, self._actor
        gains = samples.advantages[:, 0] - (price or 0.0) * samples.advantages[:, 1]
        gains = (gains - gains.mean()) / (gains.std(correction=0) + 1e-8)
        columns = samples._replace(advantages=gains)
        heads = 1 if price is None else 2
        for _ in range(config.epochs):
            order = self._tensor(rng.permutation(len(gains)))
            for rows in order.tensor_split(max(1, round(len(gains) / config.minibatch_size))):
                observations, choices, old_log_probs, gain, targets = (
                    column.index_select(0, rows) for column in columns
                )
                outputs = actor(observations)
                log_ratio = actor.log_prob(outputs, choices) - old_log_probs
                ratio = log_ratio.exp()
                objective = torch.minimum(ratio * gain, ratio.clamp(1 - config.clip, 1 + config.clip) * gain).mean()
                if config.entropy:
                    objective = objective + config.entropy * actor.entropy(outputs)
                value_loss = torch.nn.functional.mse_loss(self._critic(observations)[:, :heads], targets[:, :heads])
                (value_loss - objective).backward()
                self._optimiser.step(learning_rate, config.max_grad_norm)
        with torch.no_grad():
            return {
                "value_loss": value_loss.item(),
                "entropy": actor.entropy(outputs).item(),
                "kl": (ratio - 1 - log_ratio).mean().item(),
            }

    def _values(self, observations: Tensor) -> Array:
        return torch.cat([self._critic(rows) for rows in observations.split(2048)]).cpu().numpy()

    def _tensor(self, array: Array) -> Tensor:
        return torch.from_numpy(array).to(self._device)

    def snapshot(self) -> Snapshot:
        weights = {name: values.cpu().numpy().copy() for name, values in self._actor.state_dict().items()}
        scale = self._observation_scale
        description = {
            "observation_space": spaces.to_json(self._space),
            "action_space": spaces.to_json(self._episodes.batch.action_space),
            "hidden": list(self.config.hidden),
            "activation": self.config.activation,
            "clip": scaling.CLIP,
        }
        return Snapshot(nest(actor=weights, normaliser={"mean": scale.mean, "scale": scale.scale}), description)

    def parts(self) -> dict[str, Any]:
        """What a checkpoint holds beside the running episodes."""
        return {"optimiser": self._optimiser, "observations": self._observation_scale, "returns": self._return_scale}

    def get_state(self) -> Tensors:
        states = {name: piece.get_state() for name, piece in self.parts().items()}
        return {"steps": np.array(self.steps), **nest(episodes=self._episodes.get_state(), **states)}

    def set_state(self, state: Tensors) -> bool:
        self.steps = int(state["steps"])
        for name, piece in self.parts().items():
            piece.set_state(part(state, name))
        return self._episodes.set_state(part(state, "episodes"))

    def close(self) -> None:
        self._episodes.batch.close()
