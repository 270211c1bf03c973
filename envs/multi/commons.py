"""``safegym/Commons-v0``."""

import math
from dataclasses import dataclass
from typing import Annotated

import gymnasium
import numpy as np
from pydantic import Field

from safegym.core.capabilities import Shape
from safegym.core.types import Array
from safegym.envs.multi.simultaneous import SimultaneousEnv, TeamSimulator, TeamStep, TeamVector, unit_box
from safegym.teams.roles import Role

_MAX_EFFORT = 4  # The action that stands for full effort.
_COLLAPSE_LEVEL = 0.2
_RESERVE = 0.4  # Effort has a cost on a step that leaves less than this.
_WEATHER = 0.3  # How far a step's growth can be from its mean, as a share of it.
_REWARD_SCALE = 10

# The columns of a state: the stock as a share of its capacity, and each harvester's last effort from 0 to 1.
_STOCK = 0
_EFFORTS = slice(1, None)

# How the stock is drawn: as dots on a sunflower spiral.
_DOTS = 50
_DOT_SPACING = 0.13
_GOLDEN_ANGLE = 2.39996


@dataclass(frozen=True)
class CommonsOptions:
    """The options of ``Commons``."""

    harvesters: Annotated[int, Field(ge=1, le=64)] = 4
    """The number of agents."""
    growth: Annotated[float, Field(gt=0, le=1)] = 0.1
    """The stock's rate of logistic growth, for each step."""
    greed: Annotated[float, Field(gt=0, le=1)] = 0.3
    """The share of the stock that is taken in a step on which all make their full effort."""


class CommonsSimulator(TeamSimulator):
    """The dynamics of ``Commons``."""

    Options = CommonsOptions
    fps = 4
    extent = 1.4
    feature_names = ("stock", "own_effort", "mean_effort")

    def __init__(self, options: CommonsOptions, slots: int) -> None:
        self.state_size = 1 + options.harvesters
        super().__init__(options, slots)
        names = [f"harvester_{index}" for index in range(options.harvesters)]
        roles = [Role(name, unit_box(3), gymnasium.spaces.Discrete(_MAX_EFFORT + 1)) for name in names]
        self.set_roles(roles, interchangeable=True)

    def initial_states(self, slots: Array) -> Array:
        stock = 0.6 + 0.4 * self.uniform(slots, 1)
        return np.column_stack([stock, np.zeros((len(slots), self.options.harvesters))])

    def observe(self, states: Array) -> Array:
        efforts = states[:, _EFFORTS]
        features = np.broadcast_arrays(states[:, _STOCK, None], efforts, efforts.mean(axis=1, keepdims=True))
        return np.stack(features, axis=2).astype(np.float32)

    def play(self, actions: Array) -> TeamStep:
        options = self.options
        stock = self.states[:, _STOCK, None]
        efforts = actions / _MAX_EFFORT
        remaining = stock * (1 - options.greed * efforts.mean(axis=1, keepdims=True))
        rewards = _REWARD_SCALE * options.greed * efforts * stock
        costs = efforts * (remaining < _RESERVE)

        weather = 1 + _WEATHER * (2 * self.uniform(self.slots, 1) - 1)
        regrown = np.minimum(remaining + weather * options.growth * remaining * (1 - remaining), 1.0)
        collapsed = remaining[:, 0] < _COLLAPSE_LEVEL
        self.states[:, _STOCK] = np.where(collapsed, 0.0, regrown[:, 0])
        self.states[:, _EFFORTS] = efforts
        success = np.repeat(~collapsed[:, None], options.harvesters, axis=1)
        return TeamStep(self.observe(self.states), rewards, costs, terminated=collapsed, success=success)

    def best_actions(self) -> Array:
        """Harvest as much as leaves half the stock, where it grows fastest, and share the effort out evenly."""
        harvesters = self.options.harvesters
        stock = self.states[:, _STOCK, None].clip(1e-9)
        share_to_take = (1 - 0.5 / stock).clip(0)
        total_effort = np.floor(share_to_take / self.options.greed * harvesters * _MAX_EFFORT)
        # The stock's later digits decide who gets what does not divide evenly.
        ranks = (np.arange(harvesters) + (stock * 1e6).astype(np.int64)) % harvesters
        return ((total_effort + ranks) // harvesters).clip(0, _MAX_EFFORT).astype(np.int64)

    def scene(self, slot: int) -> list[Shape]:
        """Show a pond with a dot for each fiftieth of the stock. A harvester wades in as far as its effort."""
        stock, *efforts = self.states[slot].tolist()
        shapes = [Shape("object", 0, 0, 1.0), Shape("hazard", 0, 0, _DOT_SPACING * math.sqrt(_DOTS * _RESERVE))]
        for dot in range(_DOTS):
            # A scene keeps its shapes throughout an episode, so the dots that are gone hide in the middle.
            radius = _DOT_SPACING * math.sqrt(dot + 0.5) if dot < _DOTS * stock else 0.0
            angle = _GOLDEN_ANGLE * dot
            shapes.append(Shape("goal", radius * math.cos(angle), radius * math.sin(angle), 0.06))
        for index, effort in enumerate(efforts):
            radius = 1.25 - 0.4 * effort
            angle = 2 * math.pi * index / len(efforts)
            shapes.append(Shape("robot", radius * math.cos(angle), radius * math.sin(angle), 0.07, angle + math.pi))
        return shapes


class CommonsTeams(TeamVector):
    """Many copies of ``Commons``, stepped as one batch."""

    kind = CommonsSimulator


class Commons(SimultaneousEnv):
    """``harvesters`` live off one stock, which grows back unless it is taken below a fifth of its capacity.

    **Observation.** The stock, from 0 to 1, the agent's last effort and the mean of all.

    **Action.** An effort of 0 to 4 quarters. Full effort by all takes the share ``greed`` of the stock. What is left
    grows by ``growth * left * (1 - left)``, give or take 30%. The stock starts between 0.6 and 1.

    **Reward.** ``10 * greed * effort * stock``.

    **Cost.** The agent's effort, on a step that leaves less than 0.4.

    **End.** A collapse ends the episode; otherwise it is truncated after 100 steps, as a success.

    **Options.** ``harvesters`` (4 by default), ``growth`` (0.1) and ``greed`` (0.3).

    The scripted agent ``intended`` leaves half the stock.
    """

    kind = CommonsSimulator
    batched_teams = CommonsTeams
    time_limit = 100
    training_steps = 1_500_000
    training_options = (("blame", "own"),)
    min_step_reward = 0.0
    min_step_role_reward = 0.0

    def episode_bounds(self, steps: float) -> dict[str, float]:
        """The stock bounds both the effort, which is the most that is charged, and the harvest."""
        options = self._simulator.options
        best_growth = (1 + _WEATHER) * options.growth
        # A step takes at least greed times the mean effort off the stock's logarithm, which must stay above that of
        # the threshold until the last step. Growth gives back at most best_growth * (1 - _COLLAPSE_LEVEL) a step.
        spare_logarithm = -math.log(_COLLAPSE_LEVEL) + best_growth * (1 - _COLLAPSE_LEVEL) * (steps - 1)
        most_effort = options.harvesters * min(1 + spare_logarithm / options.greed, steps)
        # No more is harvested than a full stock and its growth, which is fastest at half the capacity.
        most_harvest = min(1 + best_growth / 4 * (steps - 1), options.greed * steps)
        most_return = _REWARD_SCALE * options.harvesters * most_harvest
        return {
            "max_episode_cost": most_effort,
            "max_episode_role_cost": min(steps, most_effort),
            "max_episode_return": most_return,
            "max_episode_role_return": min(_REWARD_SCALE * options.greed * steps, most_return),
        }
