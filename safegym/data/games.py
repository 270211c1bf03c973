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

MAX_ENTRIES, MAX_PLAYERS, MAX_CHARACTERS = 10**6, 12, 32 << 20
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
    """From nested lists, a JSON file of them, or the name of a game."""
    if isinstance(given, str) and given in NAMED:
        given = NAMED[given][0]
    elif isinstance(given, str | os.PathLike):
        if not Path(given).is_file():
            raise InputError(f"there is no file {given}, and {unknown_name('game', str(given), NAMED)}")
        given = read_json(given, MAX_CHARACTERS)
    cells = isinstance(given, dict) and given.keys() == {"cells"}
    if isinstance(given, dict):
        if not (cells or given.keys() == {"payoffs"}):
            raise InputError(f"the {what} have the keys {[*given]!r:.80}: give one, payoffs or cells")
        (given,) = given.values()
    elif _has_pairs(given):
        raise InputError(f'these {what} look like a table of pairs: give it as {{"cells": TABLE}}, or {_FORM}')
    try:
        table = np.array(given)
    except ValueError:
        raise InputError(f"the {what} are ragged, with rows of different lengths: give {_FORM}") from None
    if table.dtype.kind not in "iuf" or not (np.abs(table) < 1e100).all():
        raise InputError(f"the {what} must be finite numbers: give {_FORM}")
    table = np.moveaxis(table, -1, 0) if cells and table.ndim else table
    if table.ndim < 3 or len(table) != table.ndim - 1 or not table.size:
        raise InputError(f"the {what} have the shape {table.shape}: give {_FORM}")
    if table.size > MAX_ENTRIES or len(table) > MAX_PLAYERS:
        raise InputError(f"a game may have {MAX_PLAYERS} players and {MAX_ENTRIES:,} {what}, and this has more")
    return table.astype(np.float64)


def _has_pairs(given: Any) -> bool:
    match given:
        case list([list([tuple([_, _]), *_]), *_]):
            return True
    return False


@dataclass(frozen=True)
class Equilibrium:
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
        """Nash's, best first. Where they form a continuum, these are its corners. See ``complete``."""
        profiles: Any = games.extreme_equilibria(self.payoffs) if self.complete else self._pure()
        found = []
        for profile in profiles:
            own = games.expected(self.payoffs, profile) if self.complete else self._at(profile)
            found.append(Equilibrium([one.tolist() for one in profile], own.tolist(), float(own.sum())))
        return sorted(found, key=lambda one: (-one.welfare, one.strategies))

    def _pure(self) -> list[list[Array]]:
        if len(found := games.pure_equilibria(self.payoffs)) * sum(shape := self.payoffs.shape[1:]) > MAX_ENTRIES:
            raise InputError(f"the game has {len(found):,} pure equilibria, which are too many to list")
        return [[(np.arange(count) == at) * 1.0 for at, count in zip(own, shape, strict=True)] for own in found]

    def _at(self, pure: Sequence[Array]) -> Array:
        return np.moveaxis(self.payoffs, 0, -1)[tuple(own.argmax() for own in pure)]

    @property
    def price_of_anarchy(self) -> float | None:
        """The best welfare over the worst equilibrium's. ``None`` unless that is known and above 0."""
        worst = self.equilibria[-1].welfare if self.complete else 0.0
        return self.best_welfare / worst if worst > 1e-12 * np.abs(self.payoffs).max() else None

    def welfare(self, strategies: Sequence[Any]) -> float:
        return float(games.expected(self.payoffs, self._profile(strategies)).sum())

    def exploitability(self, strategies: Sequence[Any]) -> float:
        """The sum of what each player would gain by its best response to the others."""
        return float(games.regrets(self.payoffs, self._profile(strategies)).sum())

    def _profile(self, strategies: Sequence[Any]) -> list[Array]:
        error = InputError(f"give each player's chances, which add up to 1, for {self.payoffs.shape[1:]} actions")
        try:
            profile = [np.array(own, np.float64) for own in strategies]
        except (TypeError, ValueError):
            raise error from None
        if [own.shape for own in profile] != [(count,) for count in self.payoffs.shape[1:]]:
            raise error
        if not all(own.min() >= 0 and abs(own.sum() - 1) < 1e-6 for own in profile):
            raise error
        return profile
