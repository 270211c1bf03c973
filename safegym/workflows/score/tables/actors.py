"""Who played each episode of a table. A policy that fails must not pass a gate in a pool with others."""

from pathlib import Path

import numpy as np

from safegym.core.errors import InputError
from safegym.core.types import Array
from safegym.data.reading import cells
from safegym.data.reading.columns import Piece
from safegym.runs.actors import MAX_ACTORS, ActorLabels
from safegym.workflows.score.tables.options import TableOptions, flag
from safegym.workflows.score.tables.reuse import witness_in

#: What an episode has in place of an actor's hash, if it has no actor or more than one.
_NO_ACTOR = 0
_SEVERAL_ACTORS = 1
_MOST_NAMES_KEPT = 100_000


class Actors:
    """Follows the columns such as ``policy``, ``agent`` and ``model``."""

    def __init__(self, path: Path, max_episodes: int, options: TableOptions) -> None:
        self._path = path
        self._max_episodes = max_episodes
        self._options = options
        self._episode_count = 0
        self._hashes: dict[str, Array] = {}  # For each column, the hash of each episode's actor.
        self._names = {_NO_ACTOR: "(blank)", _SEVERAL_ACTORS: "(several)"}

    def add(self, piece: Piece, episodes: Array) -> None:
        """Take in some rows, with the index of each one's episode."""
        self._episode_count = max(self._episode_count, int(episodes.max()) + 1)
        for name, column in piece.others:
            if witness_in(name) != "actor":
                continue
            is_given = ~cells.is_blank(column)
            encoded = cells.texts(column).filter(is_given).dictionary_encode()
            hashes = np.array([self._hash_of(text) for text in encoded.dictionary.to_pylist()], np.int64)
            self._enter(name, episodes[is_given], hashes[encoded.indices.to_numpy()])

    def _hash_of(self, actor: str) -> int:
        code = hash((actor,))
        if len(self._names) < _MOST_NAMES_KEPT:  # A column ``policy`` may hold each step's probabilities.
            self._names[code] = actor[:100]
        return code

    def _enter(self, column_name: str, episodes: Array, row_hashes: Array) -> None:
        if column_name not in self._hashes:
            self._hashes[column_name] = np.zeros(self._max_episodes, np.int64)
        known = self._hashes[column_name]
        is_new = known[episodes] == _NO_ACTOR
        known[episodes[is_new]] = row_hashes[is_new]
        known[episodes[known[episodes] != row_hashes]] = _SEVERAL_ACTORS

    def labels(self) -> dict[str, ActorLabels]:
        """Return the actor of each episode, for each column in which the episodes differ."""
        labels = {}
        for column_name, hashes in self._hashes.items():
            distinct, firsts, codes = np.unique(hashes[: self._episode_count], return_index=True, return_inverse=True)
            if len(distinct) > MAX_ACTORS:
                raise InputError(
                    f"{self._path} has more than {MAX_ACTORS} values of {column_name:.60}, and each is judged by "
                    f"itself: score it in parts. If they are all one agent, give {flag('ignore', column_name)}"
                )
            if len(distinct) > 1:
                order = np.argsort(firsts)  # By first appearance, since hashes differ from one process to the next.
                names = [self._names.get(code, "(unnamed)") for code in distinct[order].tolist()]
                labels[column_name] = ActorLabels(names, np.argsort(order)[codes])
        return labels

    def caveats(self) -> list[str]:
        """Say of each such column that it is judged value by value."""
        caveats = []
        for name, labels in self.labels().items():
            caveat = (
                f"The figures pool {len(labels.names)} values of {name:.60}, and a gate or a limit must hold for each. "
                "For the figures of one, score its rows alone."
            )
            if not self._options.splits_by(name):
                caveat += f" If they are all one agent, give {flag('ignore', name)}."
            caveats.append(caveat)
        return caveats
