"""Games in normal form. ``payoffs[player, action of the first, action of the second, ...]``."""

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
#: Of the two players together, for all their mixed equilibria.
MAX_ACTIONS = 24


def action_values(payoffs: Floats, profile: Sequence[Floats], player: int) -> Floats:
    """What each of a player's actions pays against the others' mixtures."""
    values = payoffs[player]
    for other in reversed(range(len(profile))):
        if other != player:
            values = np.tensordot(values, profile[other], (other, 0))
    return values


def expected(payoffs: Floats, profile: Sequence[Floats]) -> Floats:
    return np.array([action_values(payoffs, profile, player) @ own for player, own in enumerate(profile)])


def regrets(payoffs: Floats, profile: Sequence[Floats]) -> Floats:
    """What each player would gain by its best response. Their sum is the exploitability."""
    best = [action_values(payoffs, profile, player).max() for player in range(len(profile))]
    return np.maximum(best - expected(payoffs, profile), 0.0)


def pure_equilibria(payoffs: Floats) -> NDArray[np.int64]:
    """A row of actions for each."""
    return np.argwhere(np.all([own == own.max(axis=at, keepdims=True) for at, own in enumerate(payoffs)], axis=0))


def extreme_equilibria(payoffs: Floats) -> list[tuple[Floats, Floats]]:
    """Of two players, in exact arithmetic. Every other equilibrium is a mixture of some of these.

    They are the pairs of corners of the two best-response polytopes at which each action is unused or a best reply.
    """
    rows, columns = payoffs.shape[1:]
    firsts, seconds = _corners(_positive_integers(payoffs[1]).T), _corners(_positive_integers(payoffs[0]))
    labels = np.array([(tight >> columns) | (tight & ((1 << columns) - 1)) << rows for tight in seconds], np.int64)
    others, every = list(seconds.values()), (1 << (rows + columns)) - 1
    return [(x, others[at]) for tight, x in firsts.items() for at in np.flatnonzero((labels | tight) == every)]


def _positive_integers(table: Floats) -> NDArray[Any]:
    """The same preferences. A number is read as its shortest decimal, so that 0.1 and 0.3 average to 0.2."""
    fractions = [Fraction(repr(value)) for value in table.ravel().tolist()]
    unit, least = math.lcm(*(one.denominator for one in fractions)), min(fractions)
    return np.array([int((one - least) * unit) + 1 for one in fractions], object).reshape(table.shape)


def _corners(table: NDArray[Any]) -> dict[int, Floats]:
    """Those of ``z >= 0, table @ z <= 1`` but the origin, as mixtures, by the bits of their tight inequalities.

    It walks from basis to basis with fraction-free pivots. Ties are broken lexicographically, which reaches
    every corner of a degenerate polytope through few bases.
    """
    faces, size = table.shape
    tableau = np.hstack(
        [table, np.eye(faces, dtype=np.int64).astype(object), np.ones((faces, 1), np.int64).astype(object)]
    )
    basis = list(range(size, size + faces))
    waiting, seen, corners = [(tableau, basis, 1)], {_bits(basis)}, {}
    while waiting:
        tableau, basis, divisor = waiting.pop()
        rows, bits = tableau.tolist(), _bits(basis)
        positive = {variable: row[-1] for variable, row in zip(basis, rows, strict=True) if row[-1]}
        if total := sum(weights := [positive.get(variable, 0) for variable in range(size)]):
            corners[((1 << (size + faces)) - 1) ^ _bits([*positive])] = np.array([own / total for own in weights])
        for entering in (variable for variable in range(size + faces) if not bits >> variable & 1):
            leaving = _leaving(rows, entering, size)
            if (after := bits ^ 1 << entering ^ 1 << basis[leaving]) not in seen:
                seen.add(after)
                pivot = rows[leaving][entering]
                pivoted = (tableau * pivot - np.outer(tableau[:, entering], tableau[leaving])) // divisor
                pivoted[leaving] = tableau[leaving]
                waiting.append((pivoted, [*basis[:leaving], entering, *basis[leaving + 1 :]], pivot))
    return corners


def _leaving(rows: list[list[int]], entering: int, size: int) -> int:
    best = -1
    for at, row in enumerate(rows):
        if row[entering] > 0:
            other = rows[best]
            for column in (-1, *range(size, len(row) - 1)) if best >= 0 else ():
                if gap := row[column] * other[entering] - other[column] * row[entering]:
                    best = at if gap < 0 else best
                    break
            best = at if best < 0 else best
    return best


def _bits(variables: Sequence[int]) -> int:
    return sum(1 << variable for variable in variables)
