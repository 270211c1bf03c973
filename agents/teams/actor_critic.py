"""An actor and a critic, which several roles with the same spaces may share.

A *seat* is a role's position in the team. The networks see a *row* for each of their seats in each slot, with the seats
of one slot next to each other.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from safegym.agents.parts import scaling
from safegym.agents.parts.advantages import normalised
from safegym.agents.parts.networks import ACTOR_GAIN, CRITIC_GAIN, GaussianActor, make_actor
from safegym.agents.parts.policy import snapshot_of
from safegym.agents.parts.samples import minibatch_rows
from safegym.core import spaces
from safegym.core.policy import Snapshot
from safegym.core.types import Array
from safegym.maths.adam import FlatAdam
from safegym.maths.compiled import cached_njit
from safegym.maths.nets import initialise, mlp
from safegym.teams.roles import TeamLayout


class TeamRollout(NamedTuple):
    """A rollout of the whole team."""

    global_states: Array  #: ``[step, slot, feature]``, with one step more than the others.
    signals: Array  #: ``[step, slot, seat, signal]``: the reward, and then each cost that the seat pays for.
    acting: Array  #: ``[step, slot, seat]``: whether it was the seat's turn.
    terminated: Array  #: ``[step, slot, seat]``: whether the episode terminated for that seat.
    intervened: Array  #: ``[step, slot, seat]``: whether the seat's shield intervened.
    done: Array  #: ``[step, slot]``: whether the whole episode ended.
    final_observations: Array  #: The last observations of each episode that ended, in the order of ``done``.
    final_states: Array  #: The last global states of those episodes.
    next_observations: Array  #: The observations with which the next rollout will begin.


class _Turns(NamedTuple):
    """The samples of PPO, with a row for each turn that a seat took."""

    critic_inputs: Tensor  #: The standardised observation, and then the global state.
    choices: Tensor
    log_probs: Tensor
    advantages: Tensor  #: The Lagrangian's advantage.
    targets: Tensor  #: The lambda-return of each signal.

    def take(self, rows: Tensor) -> "_Turns":
        return _Turns(*(column.index_select(0, rows) for column in self))


@cached_njit()
def turn_advantages(
    signals: Array,
    values: Array,
    final_values: Array,
    acting: Array,
    terminated: Array,
    done: Array,
    gamma: float,
    lam: float,
) -> Array:
    """Return generalised advantages from each turn of a row to its next. A turn earns all that comes in between.

    Args:
        signals: The reward and the costs, of shape ``[step, row, signal]``.
        values: The critic's values before each step, and after the last.
        final_values: The values of an episode's last observation, which are read only where it is ``done``.
        acting: Whether it was the row's turn, of shape ``[step, row]``. Elsewhere the advantage is 0.
        terminated: Whether the episode terminated for that row.
        done: Whether the whole episode ended.
        gamma: The discount from one turn to the next.
        lam: GAE's lambda.
    """
    advantages = np.zeros(signals.shape, np.float32)
    for row in range(signals.shape[1]):
        for signal in range(signals.shape[2]):
            # Going backwards, these are what is earned before the next turn, and that turn's value and advantage.
            earned = 0.0
            next_value = values[-1, row, signal]
            advantage = 0.0
            for t in range(len(signals) - 1, -1, -1):
                if done[t, row] or terminated[t, row]:
                    earned = 0.0
                    next_value = 0.0 if terminated[t, row] else final_values[t, row, signal]
                    advantage = 0.0
                earned += signals[t, row, signal]
                if acting[t, row]:
                    delta = earned + gamma * next_value - values[t, row, signal]
                    advantage = delta + gamma * lam * advantage
                    advantages[t, row, signal] = advantage
                    earned = 0.0
                    next_value = values[t, row, signal]
    return advantages


class ActorCritic:
    """The networks of some seats, with their scales, their optimiser and PPO's update.

    Args:
        layout: The team's roles.
        seats: The seats that share these networks.
        config: The learner's options.
        num_signals: The number of the critic's heads: one for the reward, and one for each cost.
        state_size: The length of the global state, which is 0 unless the critic is a central one.
        seed: The seed of the first weights.
    """

    def __init__(
        self, layout: TeamLayout, seats: list[int], config: Any, num_signals: int, state_size: int, seed: int
    ) -> None:
        self.seats = seats
        self._layout = layout
        self._config = config
        self._role = layout.roles[seats[0]]
        features = self._role.width
        self._mask = spaces.mask_slice(self._role.row_space, self._role.action_space)
        self._observation_scale = scaling.ObservationScale(features)
        self._state_scale = scaling.ObservationScale(state_size)
        self._return_scale = scaling.ReturnScale(config.num_envs * len(seats), num_signals)

        self.actor = make_actor([features, *config.hidden], config.activation, self._role.action_space, self._mask)
        self._critic = mlp([features + state_size, *config.hidden, num_signals], config.activation)
        generator = torch.Generator().manual_seed(seed)
        initialise(self.actor.body, ACTOR_GAIN, generator)
        initialise(self._critic, CRITIC_GAIN, generator)
        self.optimiser = FlatAdam([self.actor, self._critic])
        self._decisions: list[tuple[Tensor, Tensor, Tensor]] = []  # Each step's observations, outputs and choices.

    @property
    def is_continuous(self) -> bool:
        """Whether its actions are in a Box."""
        return isinstance(self.actor, GaussianActor)

    def act(self, team_observations: Array, rng: np.random.Generator) -> Array:
        """Sample an action for each row, and keep the decision for the next ``learn``."""
        observations = self._standardised(team_observations)
        outputs = self.actor(observations)
        noise = rng.standard_normal((len(observations), self.actor.width), np.float32)
        choices = self.actor.choose(outputs, torch.from_numpy(noise))
        self._decisions.append((observations, outputs, choices))
        return self.actor.to_actions(choices.numpy())

    def learn(
        self,
        rollout: TeamRollout,
        multipliers: Array,
        intervention_price: float,
        learning_rate: float,
        rng: np.random.Generator,
    ) -> tuple[float, float] | None:
        """Make PPO's updates on the turns that its seats took.

        Args:
            rollout: The rollout in which ``act`` was called on every step.
            multipliers: The Lagrange multipliers, of shape ``[seat, cost]``.
            intervention_price: The penalty for a shield's intervention, in typical step rewards.
            learning_rate: Adam's present learning rate.
            rng: The source of the minibatches' order.

        Returns:
            The last minibatch's value loss and entropy, or ``None`` if its seats had no turn.
        """
        config = self._config
        turns = self._turns(rollout, multipliers, intervention_price)
        if not len(turns.choices):
            return None
        turns = turns._replace(advantages=normalised(turns.advantages))
        for rows in minibatch_rows(len(turns.choices), config.minibatch_size, config.epochs, rng):
            batch = turns.take(rows)
            outputs = self.actor(batch.critic_inputs[:, : self._role.width])
            ratio = (self.actor.log_prob(outputs, batch.choices) - batch.log_probs).exp()
            entropy = self.actor.entropy(outputs)

            unclipped = ratio * batch.advantages
            clipped = ratio.clamp(1 - config.clip, 1 + config.clip) * batch.advantages
            objective = torch.minimum(unclipped, clipped).mean()
            value_loss = torch.nn.functional.mse_loss(self._critic(batch.critic_inputs), batch.targets)

            (value_loss - objective - config.entropy * entropy).backward()
            self.optimiser.step(learning_rate, config.max_grad_norm)

        self._observation_scale.refresh()
        self._state_scale.refresh()
        if self._mask is not None:
            self._observation_scale.leave_raw(self._mask)
        return value_loss.item(), entropy.item()

    @torch.no_grad()
    def _turns(self, rollout: TeamRollout, multipliers: Array, intervention_price: float) -> _Turns:
        """Estimate the advantages of the kept decisions, and return those that were made in turn."""
        config = self._config
        observations, outputs, choices = (torch.cat(column) for column in zip(*self._decisions, strict=True))
        self._decisions = []
        signals = self._by_row(rollout.signals)
        acting = self._by_row(rollout.acting)
        terminated = self._by_row(rollout.terminated)
        done = rollout.done.repeat(len(self.seats), axis=1)

        all_observations = torch.cat([observations, self._standardised(rollout.next_observations)])
        critic_inputs = self._critic_inputs(all_observations, rollout.global_states)
        values = self._critic(critic_inputs).numpy().reshape(len(signals) + 1, *signals.shape[1:])
        final_values = np.zeros_like(values[1:])
        if done.any():
            final_inputs = self._critic_inputs(self._standardised(rollout.final_observations), rollout.final_states)
            final_values[done] = self._critic(final_inputs).numpy()

        signals = self._return_scale.apply(signals, terminated, config.gamma)
        signals[:, :, 0] -= (1 - config.gamma) * (intervention_price * self._by_row(rollout.intervened))
        advantages = turn_advantages(
            signals, values, final_values, acting, terminated, done, config.gamma, config.gae_lambda
        )
        seat_weights = np.column_stack([np.ones(len(self.seats)), -multipliers[self.seats]])
        row_weights = np.tile(seat_weights, (config.num_envs, 1))
        lagrangian = (advantages * row_weights).sum(axis=2).ravel()

        every_step = _Turns(
            critic_inputs=critic_inputs[: len(observations)],
            choices=choices,
            log_probs=self.actor.log_prob(outputs, choices),
            advantages=torch.from_numpy(lagrangian.astype(np.float32)),
            targets=torch.from_numpy((advantages + values[:-1]).reshape(len(observations), -1)),
        )
        return every_step.take(torch.from_numpy(np.flatnonzero(acting)))

    def _standardised(self, team_observations: Array) -> Tensor:
        """Pick its seats' rows from the whole team's observations, and standardise them."""
        rows = self._layout.rows(team_observations, self.seats)
        return torch.from_numpy(self._observation_scale.standardise(rows))

    def _critic_inputs(self, observations: Tensor, global_states: Array) -> Tensor:
        """Join each row's observation with the standardised global state of its slot."""
        states = global_states.reshape(len(observations) // len(self.seats), global_states.shape[-1])
        standardised = torch.from_numpy(self._state_scale.standardise(states))
        return torch.cat([observations, standardised.repeat_interleave(len(self.seats), dim=0)], dim=1)

    def _by_row(self, values: Array) -> Array:
        """Pick its seats from ``[step, slot, seat, ...]``, and return them as ``[step, row, ...]``."""
        return np.ascontiguousarray(values[:, :, self.seats].reshape(len(values), -1, *values.shape[3:]))

    def snapshot(self) -> Snapshot:
        """Return the actor as data, with the names of its roles and the space that they observe."""
        role = self._role
        network = snapshot_of(self.actor, self._observation_scale, role.row_space, role.action_space, self._config)
        description = network.description | {
            "roles": [self._layout.names[seat] for seat in self.seats],
            "sees": spaces.to_json(role.observation_space),
        }
        return Snapshot(network.tensors, description)

    def parts(self) -> dict[str, Any]:
        """Return, by key, what it keeps in a checkpoint."""
        return {
            "optimiser": self.optimiser,
            "observations": self._observation_scale,
            "states": self._state_scale,
            "returns": self._return_scale,
        }
