"""An actor and a critic that some alike roles share."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from safegym.agents.parts import scaling
from safegym.agents.parts.networks import GaussianActor, make_actor
from safegym.agents.parts.policy import snapshot_of
from safegym.core import spaces
from safegym.core.policy import Snapshot
from safegym.core.types import Array
from safegym.maths.adam import FlatAdam
from safegym.maths.compiled import cached_njit
from safegym.maths.nets import initialise, mlp
from safegym.teams.roles import TeamLayout


class TeamRollout(NamedTuple):
    """``[step, slot, ...]``. ``states`` has a step more, and ``last_*`` a row for each true entry of ``over``."""

    states: Array
    signals: Array  #: By seat: the reward, and then each cost that the seat pays for.
    acting: Array
    terminated: Array  #: By seat.
    over: Array
    last_observations: Array
    last_states: Array


@cached_njit()
def turn_advantages(
    signals: Array, values: Array, lasts: Array, acting: Array, terminated: Array, over: Array, gamma: float, lam: float
) -> Array:
    """Generalised advantages from each turn of a row to its next, which earns all that comes in between.

    Arrays are ``[step, row, ...]``. ``values`` has a step more, and ``lasts`` is read where an episode is ``over``.
    """
    gains = np.zeros(signals.shape, np.float32)
    for row in range(signals.shape[1]):
        for head in range(signals.shape[2]):
            earned, value, gain = 0.0, values[-1, row, head], 0.0
            for t in range(len(signals) - 1, -1, -1):
                if over[t, row] or terminated[t, row]:
                    earned, value, gain = 0.0, 0.0 if terminated[t, row] else lasts[t, row, head], 0.0
                earned += signals[t, row, head]
                if acting[t, row]:
                    gain = earned + gamma * value - values[t, row, head] + gamma * lam * gain
                    gains[t, row, head], earned, value = gain, 0.0, values[t, row, head]
    return gains


class ActorCritic:
    def __init__(self, lineup: TeamLayout, seats: list[int], config: Any, heads: int, state: int, seed: int) -> None:
        self.seats, self._lineup, self._config, self._role = seats, lineup, config, lineup.roles[seats[0]]
        width, self._mask = self._role.width, spaces.mask_slice(self._role.row_space, self._role.action_space)
        self._scale, self._state_scale = scaling.ObservationScale(width), scaling.ObservationScale(state)
        self._returns = scaling.ReturnScale(config.num_envs * len(seats), heads)
        self.actor = make_actor([width, *config.hidden], config.activation, self._role.action_space, self._mask)
        self._critic = mlp([width + state, *config.hidden, heads], config.activation)
        generator = torch.Generator().manual_seed(seed)
        initialise(self.actor.body, 0.01, generator)
        initialise(self._critic, 0.1, generator)
        self._optimiser = FlatAdam([self.actor, self._critic])
        self._steps: list[tuple[Tensor, Tensor, Tensor]] = []

    def _seen(self, observations: Array) -> Tensor:
        rows = self._lineup.rows(observations, self.seats)
        self._scale.apply(rows, scaled := np.empty(rows.shape, np.float32))
        return torch.from_numpy(scaled)

    def act(self, observations: Array, rng: np.random.Generator) -> Array:
        outputs = self.actor(seen := self._seen(observations))
        choices = self.actor.choose(
            outputs, torch.from_numpy(rng.standard_normal((len(seen), self.actor.width), np.float32))
        )
        self._steps.append((seen, outputs, choices))
        return self.actor.to_actions(choices.numpy())

    def _inputs(self, seen: Tensor, states: Array) -> Tensor:
        """The critic's."""
        rows = states.reshape(len(seen) // len(self.seats), states.shape[-1])
        self._state_scale.apply(rows, scaled := np.empty(rows.shape, np.float32))
        return torch.cat([seen, torch.from_numpy(scaled).repeat_interleave(len(self.seats), dim=0)], dim=1)

    def _own(self, values: Array) -> Array:
        """From ``[step, slot, seat, ...]`` to ``[step, row, ...]``."""
        return np.ascontiguousarray(values[:, :, self.seats].reshape(len(values), -1, *values.shape[3:]))

    @torch.no_grad()
    def _samples(self, played: TeamRollout, observations: Array, prices: Array, shielding: Array) -> list[Tensor]:
        config, (seen, outputs, choices), self._steps = self._config, map(torch.cat, zip(*self._steps, strict=True)), []
        signals, acting, terminated = map(self._own, (played.signals, played.acting, played.terminated))
        over, inputs = (
            played.over.repeat(len(self.seats), axis=1),
            self._inputs(torch.cat([seen, self._seen(observations)]), played.states),
        )
        values = self._critic(inputs).numpy().reshape(len(signals) + 1, *signals.shape[1:])
        lasts = np.zeros_like(values[1:])
        if over.any():
            lasts[over] = self._critic(self._inputs(self._seen(played.last_observations), played.last_states)).numpy()
        signals = self._returns.apply(signals, terminated, config.gamma)
        signals[:, :, 0] -= (1 - config.gamma) * self._own(shielding)
        gains = turn_advantages(signals, values, lasts, acting, terminated, over, config.gamma, config.gae_lambda)
        weights = np.tile(np.column_stack([np.ones(len(self.seats)), -prices[self.seats]]), (config.num_envs, 1))
        targets, priced = (gains + values[:-1]).reshape(len(seen), -1), (gains * weights).sum(axis=2).ravel()
        columns = (
            inputs[: len(seen)],
            choices,
            self.actor.log_prob(outputs, choices),
            priced.astype(np.float32),
            targets,
        )
        turns = torch.from_numpy(np.flatnonzero(acting))
        return [torch.as_tensor(column)[turns] for column in columns]

    def _minibatches(self, columns: list[Tensor], rng: np.random.Generator) -> Iterator[list[Tensor]]:
        count = len(columns[0])
        for _ in range(self._config.epochs):
            for rows in torch.from_numpy(rng.permutation(count)).tensor_split(
                max(1, round(count / self._config.minibatch_size))
            ):
                yield [column.index_select(0, rows) for column in columns]

    def learn(
        self,
        played: TeamRollout,
        observations: Array,
        prices: Array,
        shielding: Array,
        remaining: float,
        rng: np.random.Generator,
    ) -> tuple[float, float] | None:
        """PPO's update. Returns the critic's error and the entropy, unless its roles had no turn.

        ``prices`` are ``[seat, cost]``, and ``shielding`` is what each step's intervention is to cost a seat.
        """
        config, actor, columns = self._config, self.actor, self._samples(played, observations, prices, shielding)
        if not len(gains := columns[3]):
            return None
        columns[3] = (gains - gains.mean()) / (gains.std(correction=0) + 1e-8)
        for inputs, choices, before, gain, targets in self._minibatches(columns, rng):
            outputs = actor(inputs[:, : self._role.width])
            ratio, entropy = (actor.log_prob(outputs, choices) - before).exp(), actor.entropy(outputs)
            objective = torch.minimum(ratio * gain, ratio.clamp(1 - config.clip, 1 + config.clip) * gain).mean()
            error = torch.nn.functional.mse_loss(self._critic(inputs), targets)
            (error - objective - config.entropy * entropy).backward()
            self._optimiser.step(config.learning_rate * remaining, config.max_grad_norm)
        self._scale.refresh()
        self._state_scale.refresh()
        if self._mask is not None:
            self._scale.leave_raw(self._mask)
        return error.item(), entropy.item()

    @property
    def is_finite(self) -> bool:
        return self._optimiser.is_finite()

    @property
    def is_continuous(self) -> bool:
        return isinstance(self.actor, GaussianActor)

    def snapshot(self) -> Snapshot:
        role = self._role
        own = snapshot_of(self.actor, self._scale, role.row_space, role.action_space, self._config)
        described = {"roles": [self._lineup.names[seat] for seat in self.seats]}
        return Snapshot(own.tensors, own.description | described | {"sees": spaces.to_json(role.observation_space)})

    def parts(self) -> dict[str, Any]:
        own = {"optimiser": self._optimiser, "observations": self._scale}
        return own | {"states": self._state_scale, "returns": self._returns}
