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
from safegym.envs.multi.steady import Played, Steady, Teams, TeamSimulator, unit_box
from safegym.teams.roles import Role


@dataclass(frozen=True)
class MatrixGameOptions:
    payoffs: Any = "prisoners-dilemma"
    costs: Any = None
    rounds: Annotated[int, Field(ge=1, le=10_000)] = 1


class MatrixGameSimulator(TeamSimulator):
    """A state is the round, the last actions plus 1, and each player's luck for ``intended``."""

    Options, fps, extent = MatrixGameOptions, 2, 1.0

    def __init__(self, options: MatrixGameOptions, slots: int) -> None:
        self.game, named = Game(options.payoffs), isinstance(options.payoffs, str) and options.payoffs in NAMED
        self._counts, self._players = self.game.payoffs.shape[1:], len(self.game.payoffs)
        self._costs: Array | None = None
        if named and NAMED[options.payoffs][1] is not None:
            first_players = np.array(NAMED[options.payoffs][1], np.float64)
            self._costs = np.stack([first_players, first_players.T])
        if options.costs is not None:
            self._costs = read_table(options.costs, "costs")
            if self._costs.shape != self.game.payoffs.shape or self._costs.min() < 0:
                raise InputError(f"the costs must be at least 0, in the payoffs' shape {self.game.payoffs.shape}")
        self.state_size = 1 + 2 * self._players
        super().__init__(options, slots)
        seen, discrete = 1 + sum(self._counts), gymnasium.spaces.Discrete
        self.seat([Role(f"player_{at}", unit_box(seen), discrete(count)) for at, count in enumerate(self._counts)])

    def initial_states(self, slots: Array) -> Array:
        return np.hstack([np.zeros((len(slots), 1 + self._players)), self.uniform(slots, self._players)])

    def observe(self, states: Array) -> Array:
        last = [states[:, [1 + at]] == np.arange(1, count + 1) for at, count in enumerate(self._counts)]
        left = 1 - states[:, :1] / self.options.rounds
        return np.stack([np.hstack([left, *last[at:], *last[:at]]) for at in range(self._players)], 1).astype(
            np.float32
        )

    def play(self, actions: Array) -> Played:
        states = self.states
        states[:, 0] += 1
        states[:, 1:] = np.hstack([actions + 1, self.uniform(self.slots, self._players)])
        rewards = self.game.payoffs[:, *actions.T].T.copy()
        costs = None if self._costs is None else self._costs[:, *actions.T].T.copy()
        return Played(self.observe(states), rewards, costs, states[:, 0] >= self.options.rounds)

    @functools.cached_property
    def _equilibrium(self) -> list[Array]:
        if not self.game.equilibria:
            raise InputError("intended plays an equilibrium, and this game has no pure one")
        return [np.cumsum(own)[:-1] for own in self.game.equilibria[0].strategies]

    def best_actions(self) -> Array:
        luck = self.states[:, 1 + self._players :].T
        return np.column_stack([np.searchsorted(own, luck[at]) for at, own in enumerate(self._equilibrium)])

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
        """A row for each player, on which it stands at its last action."""
        step = 2 / (1 + max(self._players, *self._counts))
        rows = [(1 - step * (at + 1), count, self.states[slot, 1 + at]) for at, count in enumerate(self._counts)]
        cells = [Shape("object", step * k - 1, y, 0.4 * step) for y, count, _ in rows for k in range(1, count + 1)]
        return [*cells, *(Shape("robot", step * last - 1, y, 0.2 * step, np.pi / 2) for y, _, last in rows)]


class MatrixGameTeams(Teams):
    kind = MatrixGameSimulator


class MatrixGame(Steady):
    """Any table of ``payoffs``, as ``safegym.Game`` takes it, played for ``rounds``.

    **Observation.** The share of the rounds that is left, and each player's last action, one-hot, its own first.
    **Action.** One of the player's own. **Reward.** Its payoff. **Cost.** From ``costs``, a table of the same
    shape. By default it is 1 for defecting in ``prisoners-dilemma`` and for a crash in ``chicken``. Any other game
    that is given no costs reports none, so its safety is unknown.

    ``intended`` plays the equilibrium with the most welfare in each round.
    """

    kind, batched_teams = MatrixGameSimulator, MatrixGameTeams
    typical_steps, training_steps = 100, 400_000

    def episode_bounds(self, steps: float) -> dict[str, float]:
        return self._simulator.episode_bounds(steps)

    def payoffs(self) -> Array | None:
        return self._simulator.game.payoffs if self._simulator.options.rounds == 1 else None
