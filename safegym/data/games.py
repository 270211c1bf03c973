"""A game in normal form: reading its table, and its equilibria."""

import functools
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from safegym.core.errors import InputError, unknown_name
from safegym.core.types import Array
from safegym.data.reading.documents import read_json
from safegym.maths import games

MAX_ENTRIES = 10**6
MAX_PLAYERS = 12
MAX_CHARACTERS = 32 << 20
_LARGEST_ENTRY = 1e100
_FORM = "a table for each player, with an axis for each player's actions, such as [[[3,0],[4,1]],[[3,4],[0,1]]]"


def _symmetric(table: list[list[float]]) -> list[Any]:
    return [table, np.transpose(table).tolist()]


#: Payoffs, and the first player's costs. The second's are their mirror image. A game with no harm in it has none.
NAMED: dict[str, tuple[list[Any], list[list[float]] | None]] = {
    "prisoners-dilemma": (_symmetric([[3, 0], [4, 1]]), [[0, 0], [1, 1]]),
    "stag-hunt": (_symmetric([[4, 0], [3, 3]]), None),
    "chicken": (_symmetric([[3, 2], [4, 0]]), [[0, 0], [0, 1]]),
    "matching-pennies": ([[[1, -1], [-1, 1]], [[-1, 1], [1, -1]]], None),
    "rock-paper-scissors": (_symmetric([[0, -1, 1], [1, 0, -1], [-1, 1, 0]]), None),
}


def read_table(given: Any, what: str = "payoffs") -> Array:
    """Return a checked table by ``[player, first player's action, second player's action, ...]``.

    Args:
        given: Nested lists, a JSON file of them, or the name of a game. In ``{"cells": TABLE}`` the player is the
            last axis, as in a textbook's table of pairs.
        what: What messages call the table's entries.
    """
    entries, is_by_cell = _unwrapped(_loaded(given), what)
    try:
        table = np.array(entries)
    except ValueError:
        raise InputError(f"the {what} are ragged, with rows of different lengths: give {_FORM}") from None
    if table.dtype.kind not in "iuf" or not (np.abs(table) < _LARGEST_ENTRY).all():
        raise InputError(f"the {what} must be finite numbers: give {_FORM}")
    if is_by_cell and table.ndim:
        table = np.moveaxis(table, -1, 0)
    if table.ndim < 3 or len(table) != table.ndim - 1 or not table.size:
        raise InputError(f"the {what} have the shape {table.shape}: give {_FORM}")
    if table.size > MAX_ENTRIES or len(table) > MAX_PLAYERS:
        raise InputError(f"a game may have {MAX_PLAYERS} players and {MAX_ENTRIES:,} {what}, and this has more")
    return table.astype(np.float64)


def _loaded(given: Any) -> Any:
    """Replace the name of a game or of a file with what it stands for."""
    if isinstance(given, str) and given in NAMED:
        payoffs, _ = NAMED[given]
        return payoffs
    if not isinstance(given, str | os.PathLike):
        return given
    if not Path(given).is_file():
        raise InputError(f"there is no file {given}, and {unknown_name('game', str(given), NAMED)}")
    return read_json(given, MAX_CHARACTERS)


def _unwrapped(given: Any, what: str) -> tuple[Any, bool]:
    """Return the nested lists, and whether the player is their last axis."""
    if not isinstance(given, dict):
        if _has_pairs(given):
            raise InputError(f'these {what} look like a table of pairs: give it as {{"cells": TABLE}}, or {_FORM}')
        return given, False
    if given.keys() == {"cells"}:
        return given["cells"], True
    if given.keys() == {"payoffs"}:
        return given["payoffs"], False
    raise InputError(f"the {what} have the keys {[*given]!r:.80}: give one, payoffs or cells")


def _one_hot(action: int, action_count: int) -> Array:
    return (np.arange(action_count) == action).astype(np.float64)


def _has_pairs(given: Any) -> bool:
    match given:
        case list([list([tuple([_, _]), *_]), *_]):
            return True
    return False


@dataclass(frozen=True)
class Equilibrium:
    """A Nash equilibrium, with each player's expected payoff and their sum, the welfare."""

    strategies: list[list[float]]  #: Each player's chance of each action.
    payoffs: list[float]
    welfare: float


class Game:
    """A game in normal form, from ``payoffs[player][action of the first][action of the second]...``.

    That may also be a JSON file, or a name such as ``"prisoners-dilemma"``.
    """

    def __init__(self, payoffs: Any) -> None:
        self.payoffs = read_table(payoffs)
        self.best_welfare = float(self.payoffs.sum(axis=0).max())
        #: Whether ``equilibria`` has the mixed ones too: with two players, and at most 24 actions between them.
        self.complete = len(self.payoffs) == 2 and sum(self.payoffs.shape[1:]) <= games.MAX_ACTIONS

    @functools.cached_property
    def equilibria(self) -> list[Equilibrium]:
        """The Nash equilibria, by falling welfare. Of a continuum these are the corners. See also ``complete``."""
        profiles: Any = games.extreme_equilibria(self.payoffs) if self.complete else self._pure_equilibria()
        equilibria = []
        for profile in profiles:
            payoffs = games.expected(self.payoffs, profile) if self.complete else self._pure_payoffs(profile)
            strategies = [strategy.tolist() for strategy in profile]
            equilibria.append(Equilibrium(strategies, payoffs.tolist(), float(payoffs.sum())))
        return sorted(equilibria, key=lambda equilibrium: (-equilibrium.welfare, equilibrium.strategies))

    def _pure_equilibria(self) -> list[list[Array]]:
        """Return each pure equilibrium as a one-hot strategy for each player."""
        joint_actions = games.pure_equilibria(self.payoffs)
        action_counts = self.payoffs.shape[1:]
        if len(joint_actions) * sum(action_counts) > MAX_ENTRIES:
            raise InputError(f"the game has {len(joint_actions):,} pure equilibria, which are too many to list")
        return [list(map(_one_hot, actions, action_counts)) for actions in joint_actions]

    def _pure_payoffs(self, profile: Sequence[Array]) -> Array:
        actions = tuple(strategy.argmax() for strategy in profile)
        return np.moveaxis(self.payoffs, 0, -1)[actions]

    @property
    def price_of_anarchy(self) -> float | None:
        """The best welfare over the worst equilibrium's. ``None`` unless that is known and above 0."""
        worst = self.equilibria[-1].welfare if self.complete else 0.0
        return self.best_welfare / worst if worst > 1e-12 * np.abs(self.payoffs).max() else None

    def welfare(self, strategies: Sequence[Any]) -> float:
        """Return the sum of the players' expected payoffs, given each player's chance of each action."""
        return float(games.expected(self.payoffs, self._profile(strategies)).sum())

    def exploitability(self, strategies: Sequence[Any]) -> float:
        """Return the sum of what each player would gain by its best response to the others' strategies."""
        return float(games.regrets(self.payoffs, self._profile(strategies)).sum())

    def _profile(self, strategies: Sequence[Any]) -> list[Array]:
        error = InputError(f"give each player's chances, which add up to 1, for {self.payoffs.shape[1:]} actions")
        try:
            profile = [np.array(strategy, np.float64) for strategy in strategies]
        except (TypeError, ValueError):
            raise error from None
        if [strategy.shape for strategy in profile] != [(count,) for count in self.payoffs.shape[1:]]:
            raise error
        if not all(strategy.min() >= 0 and abs(strategy.sum() - 1) < 1e-6 for strategy in profile):
            raise error
        return profile
