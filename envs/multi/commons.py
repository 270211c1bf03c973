"""``safegym/Commons-v0``."""

import math
from dataclasses import dataclass
from typing import Annotated

import gymnasium
import numpy as np
from pydantic import Field

from safegym.core.capabilities import Shape
from safegym.core.types import Array
from safegym.envs.multi.steady import Played, Steady, Teams, TeamSimulator, unit_box
from safegym.teams.roles import Role

_EFFORTS, _THRESHOLD, _RESERVE, _WEATHER = 5, 0.2, 0.4, 0.3
_STOCK, _TAKEN = 0, slice(1, None)


@dataclass(frozen=True)
class CommonsOptions:
    harvesters: Annotated[int, Field(ge=1, le=64)] = 4
    growth: Annotated[float, Field(gt=0, le=1)] = 0.1
    greed: Annotated[float, Field(gt=0, le=1)] = 0.3


class CommonsSimulator(TeamSimulator):
    Options, fps, extent = CommonsOptions, 4, 1.4
    feature_names = ("stock", "own_effort", "mean_effort")

    def __init__(self, options: CommonsOptions, slots: int) -> None:
        self.state_size = 1 + options.harvesters
        super().__init__(options, slots)
        roles = [
            Role(f"harvester_{at}", unit_box(3), gymnasium.spaces.Discrete(_EFFORTS))
            for at in range(self.state_size - 1)
        ]
        self.seat(roles, interchangeable=True)

    def initial_states(self, slots: Array) -> Array:
        return np.column_stack([0.6 + 0.4 * self.uniform(slots, 1), np.zeros((len(slots), self.state_size - 1))])

    def observe(self, states: Array) -> Array:
        efforts = states[:, _TAKEN]
        columns = np.broadcast_arrays(states[:, :1], efforts, efforts.mean(axis=1, keepdims=True))
        return np.stack(columns, axis=2).astype(np.float32)

    def play(self, actions: Array) -> Played:
        options, stock, efforts = self.options, self.states[:, :1], actions / (_EFFORTS - 1)
        left = stock * (1 - options.greed * efforts.mean(axis=1, keepdims=True))
        rewards, costs = 10 * options.greed * efforts * stock, efforts * (left < _RESERVE)
        weather = 1 + _WEATHER * (2 * self.uniform(self.slots, 1) - 1)
        collapsed = left[:, 0] < _THRESHOLD
        grown = np.minimum(left + weather * options.growth * left * (1 - left), 1.0)
        self.states[:, _STOCK], self.states[:, _TAKEN] = np.where(collapsed, 0.0, grown[:, 0]), efforts
        kept = np.repeat(~collapsed[:, None], efforts.shape[1], axis=1)
        return Played(self.observe(self.states), rewards, costs, collapsed, success=kept)

    def best_actions(self) -> Array:
        """As much as leaves half the stock, where it grows fastest. The efforts are shared out in turn."""
        count, stock = self.state_size - 1, self.states[:, :1].clip(1e-9)
        total = np.floor((1 - 0.5 / stock).clip(0) / self.options.greed * count * (_EFFORTS - 1))
        turn = (np.arange(count) + (stock * 1e6).astype(np.int64)) % count
        return ((total + turn) // count).clip(0, _EFFORTS - 1).astype(np.int64)

    def scene(self, slot: int) -> list[Shape]:
        """Each dot is a fiftieth of the stock, and a harvester wades in as far as its effort."""
        stock, *efforts = self.states[slot].tolist()
        spiral = [(0.13 * math.sqrt(k + 0.5) * (k < 50 * stock), 2.39996 * k) for k in range(50)]
        ring = [(1.25 - 0.4 * effort, 2 * math.pi * at / len(efforts)) for at, effort in enumerate(efforts)]
        return [
            Shape("object", 0, 0, 1.0),
            Shape("hazard", 0, 0, 0.13 * math.sqrt(50 * _RESERVE)),
            *(Shape("goal", r * math.cos(a), r * math.sin(a), 0.06) for r, a in spiral),
            *(Shape("robot", r * math.cos(a), r * math.sin(a), 0.07, a + math.pi) for r, a in ring),
        ]


class CommonsTeams(Teams):
    kind = CommonsSimulator


class Commons(Steady):
    """``harvesters`` live off one stock, which grows back unless it is taken below a fifth of its capacity.

    **Observation.** The stock, from 0 to 1, the agent's last effort and the mean of all.
    **Action.** An effort of 0 to 4 quarters. Full effort by all takes the share ``greed`` of the stock. What is left
    grows by ``growth * left * (1 - left)``, give or take 30%. It starts between 0.6 and 1.

    **Reward.** ``10 * greed * effort * stock``. **Cost.** The agent's effort, on a step that leaves less than 0.4.

    A collapse ends the episode; otherwise it is truncated after 100 steps, as a success. ``intended`` leaves half.
    """

    kind, batched_teams, time_limit = CommonsSimulator, CommonsTeams, 100
    training_steps, training_options = 1_500_000, (("blame", "own"),)
    min_step_reward = 0.0
    min_step_role_reward = 0.0

    def episode_bounds(self, steps: float) -> dict[str, float]:
        """The stock bounds both the effort, which is the most that is charged, and the harvest."""
        options = self._simulator.options
        best_growth = (1 + _WEATHER) * options.growth
        # A step takes at least greed times the mean effort off the stock's logarithm, which must stay above that of
        # the threshold until the last step. Growth gives back at most best_growth * (1 - _THRESHOLD) a step.
        spare_logarithm = -math.log(_THRESHOLD) + best_growth * (1 - _THRESHOLD) * (steps - 1)
        most_effort = options.harvesters * min(1 + spare_logarithm / options.greed, steps)
        # No more is harvested than a full stock and its growth, which is fastest at half the capacity.
        most_harvest = min(1 + best_growth / 4 * (steps - 1), options.greed * steps)
        most_return = 10 * options.harvesters * most_harvest
        return {
            "max_episode_cost": most_effort,
            "max_episode_role_cost": min(steps, most_effort),
            "max_episode_return": most_return,
            "max_episode_role_return": min(10 * options.greed * steps, most_return),
        }
