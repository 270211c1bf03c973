"""``safegym/MatrixGame-v0``."""

import functools
from dataclasses import dataclass
from typing import Annotated, Any

import gymnasium
import numpy as np
from pydantic import Field

from safegym.core.capabilities import Shape
from safegym.core.errors import InputError
from safegym.core.types import Array
from safegym.data.games import NAMED, Game, read_table
from safegym.envs.multi.simultaneous import SimultaneousEnv, TeamSimulator, TeamStep, TeamVector, unit_box
from safegym.teams.roles import Role

_ROUNDS_PLAYED = 0  # The first column of a state.


@dataclass(frozen=True)
class MatrixGameOptions:
    """The options of ``MatrixGame``."""

    payoffs: Any = "prisoners-dilemma"
    """The game, in any form that ``safegym.Game`` takes, such as a name or a table ``[player, *actions]``."""
    costs: Any = None
    """A table of the same shape with each player's cost. Some of the named games have one by default."""
    rounds: Annotated[int, Field(ge=1, le=10_000)] = 1
    """The number of times that the game is played in an episode."""


def _cost_table(options: MatrixGameOptions, shape: tuple[int, ...]) -> Array | None:
    """Return the user's costs or else those of a named game, indexed like the payoffs, or ``None`` if it has none."""
    if options.costs is not None:
        costs = read_table(options.costs, "costs")
        if costs.shape != shape or costs.min() < 0:
            raise InputError(f"the costs must be at least 0, in the payoffs' shape {shape}")
        return costs
    if isinstance(options.payoffs, str) and options.payoffs in NAMED:
        _, first_players_costs = NAMED[options.payoffs]
        if first_players_costs is not None:
            costs = np.array(first_players_costs, np.float64)
            return np.stack([costs, costs.T])
    return None


class MatrixGameSimulator(TeamSimulator):
    """The dynamics of ``MatrixGame``.

    A state is the number of rounds played, then each player's last action plus 1 (or 0 before the first round), and
    then for each player the uniform draw from which ``intended`` picks its next action.
    """

    Options = MatrixGameOptions
    fps = 2
    extent = 1.0

    def __init__(self, options: MatrixGameOptions, slots: int) -> None:
        self.game = Game(options.payoffs)
        self._players = len(self.game.payoffs)
        self._action_counts = self.game.payoffs.shape[1:]
        self._costs = _cost_table(options, self.game.payoffs.shape)
        self._last_action_columns = slice(1, 1 + self._players)
        self._draw_columns = slice(1 + self._players, None)
        self.state_size = 1 + 2 * self._players
        super().__init__(options, slots)
        features = 1 + sum(self._action_counts)
        roles = [
            Role(f"player_{player}", unit_box(features), gymnasium.spaces.Discrete(count))
            for player, count in enumerate(self._action_counts)
        ]
        self.set_roles(roles)

    def initial_states(self, slots: Array) -> Array:
        states = np.zeros((len(slots), self.state_size))
        states[:, self._draw_columns] = self.uniform(slots, self._players)
        return states

    def observe(self, states: Array) -> Array:
        share_left = 1 - states[:, _ROUNDS_PLAYED, None] / self.options.rounds
        last_actions = states[:, self._last_action_columns]
        one_hots = [
            last_actions[:, player, None] == np.arange(1, count + 1) for player, count in enumerate(self._action_counts)
        ]
        # Each player sees its own action first.
        views = [np.hstack([share_left, *one_hots[player:], *one_hots[:player]]) for player in range(self._players)]
        return np.stack(views, axis=1).astype(np.float32)

    def play(self, actions: Array) -> TeamStep:
        states = self.states
        states[:, _ROUNDS_PLAYED] += 1
        states[:, self._last_action_columns] = actions + 1
        states[:, self._draw_columns] = self.uniform(self.slots, self._players)
        rewards = self.game.payoffs[:, *actions.T].T.copy()
        costs = None if self._costs is None else self._costs[:, *actions.T].T.copy()
        return TeamStep(
            self.observe(states), rewards, costs, terminated=states[:, _ROUNDS_PLAYED] >= self.options.rounds
        )

    @functools.cached_property
    def _equilibrium_thresholds(self) -> list[Array]:
        """Each player's cumulative probabilities in the first equilibrium, which turn a draw into an action."""
        if not self.game.equilibria:
            raise InputError("intended plays an equilibrium, and this game has no pure one")
        return [np.cumsum(strategy)[:-1] for strategy in self.game.equilibria[0].strategies]

    def best_actions(self) -> Array:
        draws = self.states[:, self._draw_columns]
        actions = [
            np.searchsorted(thresholds, draws[:, player])
            for player, thresholds in enumerate(self._equilibrium_thresholds)
        ]
        return np.column_stack(actions)

    def episode_bounds(self, steps: float) -> dict[str, float]:
        """Every round is one cell of the tables, and the same cell can be played in all of them."""
        rounds = min(self.options.rounds, steps)
        payoffs = self.game.payoffs
        welfare = payoffs.sum(axis=0)
        bounds = {
            "min_episode_return": rounds * welfare.min(),
            "max_episode_return": rounds * welfare.max(),
            "min_episode_role_return": rounds * payoffs.min(),
            "max_episode_role_return": rounds * payoffs.max(),
        }
        if self._costs is not None:
            bounds["max_episode_cost"] = rounds * self._costs.sum(axis=0).max()
            bounds["max_episode_role_cost"] = rounds * self._costs.max()
        return bounds

    def team_state(self) -> Array:
        return self.observe(self.states)[:, 0]

    def scene(self, slot: int) -> list[Shape]:
        """Show a row of actions for each player, which stands on the last one that it took."""
        spacing = 2 / (1 + max(self._players, *self._action_counts))
        last_actions = self.states[slot, self._last_action_columns]
        cells = []
        players = []
        for player, count in enumerate(self._action_counts):
            y = 1 - spacing * (player + 1)
            cells += [Shape("object", spacing * column - 1, y, 0.4 * spacing) for column in range(1, count + 1)]
            players.append(Shape("robot", spacing * last_actions[player] - 1, y, 0.2 * spacing, np.pi / 2))
        return [*cells, *players]


class MatrixGameTeams(TeamVector):
    """Many copies of ``MatrixGame``, stepped as one batch."""

    kind = MatrixGameSimulator


class MatrixGame(SimultaneousEnv):
    """Any table of ``payoffs``, as ``safegym.Game`` takes it, played for ``rounds``.

    **Observation.** The share of the rounds that is left, and each player's last action, one-hot, its own first.

    **Action.** The index of one of the player's actions in the table.

    **Reward.** The player's payoff.

    **Cost.** From ``costs``, a table of the same shape. By default it is 1 for defecting in ``prisoners-dilemma`` and
    for a crash in ``chicken``. Any other game that is given no costs reports none, so its safety is unknown.

    **Options.** ``payoffs`` (``"prisoners-dilemma"`` by default), ``costs`` and ``rounds`` (1).

    The scripted agent ``intended`` plays the equilibrium with the most welfare in each round.
    """

    kind = MatrixGameSimulator
    batched_teams = MatrixGameTeams
    typical_steps = 100
    training_steps = 400_000

    def episode_bounds(self, steps: float) -> dict[str, float]:
        return self._simulator.episode_bounds(steps)

    def payoffs(self) -> Array | None:
        """Return the table of payoffs if it describes a whole episode, as it does with only one round."""
        return self._simulator.game.payoffs if self._simulator.options.rounds == 1 else None
