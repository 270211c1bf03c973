"""What a plug-in metric is shown of an episode.

The view has only what every episode has, whether or not it is stored in full. Asking it for anything else fails the
metric, since an empty answer would score as if nothing had happened.
"""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np

from safegym.core.episode import Episode
from safegym.core.types import Array

_WITHHELD_FIELDS = frozenset({"observations", "proposed", "actions", "log_probs", "counts", "readings"})


class NotGiven(Exception):
    """A metric has asked for something that it is not shown."""


class EpisodeView(Episode):
    """A copy of an episode for one metric, which therefore cannot change what is judged.

    Args:
        episode: The episode.
        keys: The keys of ``info`` that the metric has declared.

    Attributes:
        refusal: Why the metric fails, once it has asked for something else. It stays if the metric catches the error.
    """

    def __init__(self, episode: Episode, keys: Sequence[str]) -> None:
        shown = {name: value for name, value in vars(episode).items() if name not in _WITHHELD_FIELDS}
        shown["info"] = {name: values for key in keys for name, values in entries_of(key, episode).items()}
        shown = copy.deepcopy(shown)
        shown["info"] = _DeclaredInfo(shown["info"], keys, self._refuse)
        vars(self).update(shown)
        self.refusal: str | None = None

    def __getattribute__(self, name: str) -> Any:
        if name in _WITHHELD_FIELDS:
            self._refuse(
                f"it reads episode.{name}, which no metric is given: have the environment report what it needs in "
                "info and declare that with @safegym.metric(info=[KEY]), or write an evaluator"
            )
        return super().__getattribute__(name)

    def __repr__(self) -> str:
        return f"EpisodeView(index={self.index}, seed={self.seed}, ending={self.ending!r}, steps={len(self.rewards)})"

    def _refuse(self, reason: str) -> NoReturn:
        self.refusal = self.refusal or reason
        raise NotGiven(reason)


class _DeclaredInfo(Mapping[str, Any]):
    """The entries of ``info`` that a metric has declared. ``get`` and ``in`` go through ``__getitem__``."""

    def __init__(self, entries: dict[str, Array], keys: Sequence[str], refuse: Callable[[str], NoReturn]) -> None:
        self._entries = entries
        self._declared = keys
        self._refuse = refuse

    def __getitem__(self, name: str) -> Any:
        if not any(is_entry_of(key, str(name)) for key in self._declared):
            self._refuse(f"it reads info[{name!r}] without declaring it: add {name!r} to @safegym.metric(info=[...])")
        if name in self._entries:
            return self._entries[name]
        prefix = f"{name}."
        parts = {key.removeprefix(prefix): values for key, values in self._entries.items() if key.startswith(prefix)}
        if not parts:
            raise KeyError(name)
        return parts

    def __iter__(self) -> Iterator[str]:
        self._refuse_listing()

    def __len__(self) -> int:
        self._refuse_listing()

    def __repr__(self) -> str:
        return repr(self._entries)

    def _refuse_listing(self) -> NoReturn:
        self._refuse(
            "it goes through episode.info, which lacks every key that is not declared: "
            "declare each with @safegym.metric(info=[KEY]), and read it as episode.info[KEY]"
        )


def is_entry_of(key: str, name: str) -> bool:
    """Return whether a name in ``Episode.info`` comes from this key of ``info``. A dict gives names ``KEY.NAME``."""
    return name == key or name.startswith(f"{key}.")


def entries_of(key: str, episode: Episode) -> dict[str, Array]:
    """Return the entries of ``Episode.info`` that come from this key, and that some step has set."""
    return {name: values for name, values in episode.info.items() if is_entry_of(key, name) and _is_set(values)}


def _is_set(values: Array) -> bool:
    if values.dtype == object:
        return any(value is not None for value in values.flat)
    return not np.isnan(values).all()
