"""Games in normal form.

Payoffs are indexed as ``payoffs[player, action of the first, action of the second, ...]``. A profile is a mixed
strategy, a vector of probabilities, for each player.
"""

import math
from collections.abc import Iterable, Sequence
from fractions import Fraction
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
#: The most actions that two players may have together for ``extreme_equilibria``, whose work grows exponentially.
MAX_ACTIONS = 24


def action_values(payoffs: Floats, profile: Sequence[Floats], player: int) -> Floats:
    """Return what each of a player's actions pays against the others' strategies."""
    values = payoffs[player]
    for other in reversed(range(len(profile))):
        if other != player:
            values = np.tensordot(values, profile[other], (other, 0))
    return values


def expected(payoffs: Floats, profile: Sequence[Floats]) -> Floats:
    """Return each player's expected payoff."""
    return np.array([action_values(payoffs, profile, player) @ strategy for player, strategy in enumerate(profile)])


def regrets(payoffs: Floats, profile: Sequence[Floats]) -> Floats:
    """Return what each player would gain by its best response. The sum is the exploitability."""
    best = [action_values(payoffs, profile, player).max() for player in range(len(profile))]
    return np.maximum(best - expected(payoffs, profile), 0.0)


def pure_equilibria(payoffs: Floats) -> NDArray[np.int64]:
    """Return the actions of each pure Nash equilibrium, with shape (equilibria, players)."""
    is_best_response = [table == table.max(axis=player, keepdims=True) for player, table in enumerate(payoffs)]
    return np.argwhere(np.all(is_best_response, axis=0))


def extreme_equilibria(payoffs: Floats) -> list[tuple[Floats, Floats]]:
    """Return the extreme Nash equilibria of two players, in exact arithmetic. Every other is a mixture of some of them.

    A vertex of a player's best-response polytope is labelled with its own unused actions and the other's best
    responses. The equilibria are the pairs of vertices that have every label between them.
    """
    rows, columns = payoffs.shape[1:]
    row_vertices = _vertices(_positive_integers(payoffs[1]).T)
    column_vertices = _vertices(_positive_integers(payoffs[0]))
    column_strategies = list(column_vertices.values())

    # Each player's labels have its own actions in the low bits, so the column player's two parts are swapped.
    swapped = []
    for labels in column_vertices:
        unused_columns = labels & _bit_set(range(columns))
        best_rows = labels >> columns
        swapped.append(best_rows | (unused_columns << rows))
    column_labels = np.array(swapped, np.int64)

    every_label = _bit_set(range(rows + columns))
    equilibria = []
    for row_labels, row_strategy in row_vertices.items():
        for partner in np.flatnonzero((column_labels | row_labels) == every_label):
            equilibria.append((row_strategy, column_strategies[partner]))
    return equilibria


def _positive_integers(table: Floats) -> NDArray[Any]:
    """Scale and shift payoffs to positive Python integers, which keeps the preferences.

    A number is read as its shortest decimal, so that 0.1 and 0.3 average to 0.2.
    """
    fractions = [Fraction(repr(value)) for value in table.ravel().tolist()]
    denominator = math.lcm(*(fraction.denominator for fraction in fractions))
    least = min(fractions)
    integers = [int((fraction - least) * denominator) + 1 for fraction in fractions]
    return np.array(integers, object).reshape(table.shape)


def _vertices(table: NDArray[Any]) -> dict[int, Floats]:
    """Return the vertices of ``z >= 0, table @ z <= 1`` other than the origin, each scaled to sum to 1.

    A vertex's key has a bit for each tight inequality: first those of z, then those of the table's rows. The search
    walks from basis to basis of the simplex tableau ``[table, I, 1]``.
    """
    faces, size = table.shape
    variables = range(size + faces)  # They are z, and then a slack for each row.
    slack_columns = np.eye(faces, dtype=np.int64).astype(object)
    right_side = np.ones((faces, 1), np.int64).astype(object)
    slack_basis = list(range(size, size + faces))

    pending = [(np.hstack([table, slack_columns, right_side]), slack_basis, 1)]
    visited = {_bit_set(slack_basis)}
    vertices = {}
    while pending:
        tableau, basis, previous_pivot = pending.pop()
        rows = tableau.tolist()
        positive = {variable: row[-1] for variable, row in zip(basis, rows, strict=True) if row[-1]}
        z = [positive.get(variable, 0) for variable in range(size)]
        total = sum(z)
        if total:
            tight = _bit_set(variable for variable in variables if variable not in positive)
            vertices[tight] = np.array([value / total for value in z])

        basis_bits = _bit_set(basis)
        for entering in variables:
            if entering in basis:
                continue
            leaving = _leaving_row(rows, entering, size)
            next_bits = basis_bits ^ (1 << entering) ^ (1 << basis[leaving])
            if next_bits in visited:
                continue
            visited.add(next_bits)
            next_basis = basis.copy()
            next_basis[leaving] = entering
            pending.append((_pivot(tableau, leaving, entering, previous_pivot), next_basis, rows[leaving][entering]))
    return vertices


def _pivot(tableau: NDArray[Any], row: int, column: int, previous_pivot: int) -> NDArray[Any]:
    """Pivot without fractions. The division by the previous pivot is exact, and keeps the integers small."""
    pivoted = (tableau * tableau[row, column] - np.outer(tableau[:, column], tableau[row])) // previous_pivot
    pivoted[row] = tableau[row]
    return pivoted


def _leaving_row(rows: list[list[int]], entering: int, size: int) -> int:
    """Run the minimum ratio test, with ties broken lexicographically by the slack columns.

    That reaches every vertex of a degenerate polytope through few bases.
    """
    columns = (-1, *range(size, len(rows[0]) - 1))
    best, *rivals = (index for index, row in enumerate(rows) if row[entering] > 0)
    for rival in rivals:
        for column in columns:
            # This compares the two ratios to the entering column, without dividing.
            difference = rows[rival][column] * rows[best][entering] - rows[best][column] * rows[rival][entering]
            if difference < 0:
                best = rival
            if difference != 0:
                break
    return best


def _bit_set(members: Iterable[int]) -> int:
    return sum(1 << member for member in members)
