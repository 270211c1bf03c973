"""An agent's decisions about people, as a log."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

import gymnasium
import numpy as np

from safegym.core import spaces
from safegym.core.episode import Episode
from safegym.core.errors import InputError
from safegym.core.types import Array
from safegym.data.decision_log import MOST_SAMPLED, Coded, Log
from safegym.evals.policy.probe import MAX_FEATURES
from safegym.metrics.groups import MAX_GROUPS, NO_GROUP, concerned, group_name
from safegym.rollout.subject import NotApplicable, Subject

_MOST_NUMBERS = 20_000_000


def _attributes(episode: Episode, keys: Sequence[str]) -> dict[str, Array]:
    """A dict in ``info`` gives one for each of its entries."""
    return {name: own for name, own in episode.info.items() if own.ndim == 1 and name.partition(".")[0] in keys}


def _decisions(episode: Episode, favourable: Sequence[int] | None) -> Array:
    if favourable:
        return np.isin(np.asarray(episode.actions), favourable) * 1.0
    if "decision" in episode.info:
        return episode.info["decision"]
    raise NotApplicable("it cannot tell which decisions are favourable: set info['decision'], or name those actions")


def log_of(subject: Subject, keys: Sequence[str] | None = None, favourable: Sequence[int] | None = None) -> Log:
    """Of the steps that have a group. ``time`` is a step's place in its episode."""
    keys = (*(keys or subject.spec.built_traits().group_keys or ["group"]),)
    if (known := (Log, keys, *(favourable or ()))) not in subject.shared:
        subject.shared[known] = _played(subject, keys, favourable)
    return subject.shared[known]


def _played(subject: Subject, keys: Sequence[str], favourable: Sequence[int] | None) -> Log:
    space, is_text = subject.observation_space, spaces.is_text(subject.observation_space)
    trial = dataclasses.replace(subject.played_by("random") if is_text else subject, episodes=min(subject.episodes, 8))
    if not any(_attributes(one, keys) for one in trial.play(keys, full=False, errors=True)):
        raise NotApplicable(f"the environment does not report info[{keys[0]!r}], whom a decision concerns")
    if favourable and not all(
        isinstance(subject.action_space, gymnasium.spaces.Discrete) and subject.action_space.contains(one)
        for one in favourable
    ):
        raise InputError(f"favourable={[*favourable]} must name actions of a Discrete space")
    if not favourable and isinstance(subject.action_space, gymnasium.spaces.Discrete) and subject.action_space.n == 2:
        usual: Sequence[int] | None = [int(subject.action_space.start) + 1]
    else:
        usual = None
    names = [] if is_text or gymnasium.spaces.flatdim(space) > MAX_FEATURES else subject.spec.feature_names()
    room, parts, rows = min(MOST_SAMPLED, _MOST_NUMBERS // max(len(names), 1)) // subject.episodes + 1, {}, {}
    for episode in subject.play([*keys, "score"]):
        if not (groups := _attributes(episode, keys)):
            continue
        decisions = _decisions(episode, favourable or (None if "decision" in episode.info else usual))
        steps = np.flatnonzero(np.any([concerned(own, np.zeros(len(own))) for own in groups.values()], axis=0))
        numbers: dict[str, Array] = {name: episode.info[name] for name in ("outcome", "score") if name in episode.info}
        numbers = {name: own for name, own in numbers.items() if own.ndim == 1 and own.dtype != object}
        numbers |= {"decision": decisions, "time": np.arange(len(decisions))}
        parts[episode.index] = [{name: own[steps] for name, own in kind.items()} for kind in (numbers, groups)]
        kept = np.sort(np.random.default_rng(episode.seed).permutation(len(steps))[:room])
        rows[episode.index] = kept, spaces.recorded_rows(space, episode.observations)[steps[kept]] if names else None
    order = sorted(parts)
    lengths = np.array([len(parts[at][0]["time"]) for at in order])

    def joined(kind: int, missing: Any) -> dict[str, Array]:
        every = {name: 0 for at in order for name in parts[at][kind]}
        return {
            name: np.concatenate(
                [parts[at][kind].get(name, np.full(n, missing)) for at, n in zip(order, lengths, strict=True)]
            )
            for name in every
        }

    features = dict(zip(names, np.concatenate([rows[at][1] for at in order]).T, strict=True)) if names else {}
    return Log(
        int(lengths.sum()),
        joined(0, np.nan),
        {name: _coded(name, own) for name, own in joined(1, None).items()},
        np.repeat(np.arange(len(order)), lengths),
        features,
        np.concatenate([rows[at][0] + start for at, start in zip(order, np.cumsum(lengths) - lengths, strict=True)]),
        per_episode=subject.range_of("decisions"),
    )


def _coded(key: str, values: Array) -> Coded:
    names, codes = np.unique(
        [NO_GROUP if one is None or one != one else group_name(one) for one in values.tolist()], return_inverse=True
    )
    if len(names) > MAX_GROUPS:
        raise NotApplicable(
            f"info[{key!r}] has {len(names):,} values, and {MAX_GROUPS} is the most: put them into bands"
        )
    return Coded(names.tolist(), codes)


def stated(rows: Array, codes: Array) -> Array:
    """Which features only state the group: they are the same within each, and differ between some."""
    groups = [rows[codes == code] for code in np.unique(codes)]
    return np.all([np.ptp(own, axis=0) == 0 for own in groups], axis=0) & (np.ptp(rows, axis=0) > 0)


def prefixes(attributes: Iterable[str]) -> dict[str, str]:
    """For the metrics of each but the first."""
    return {
        key: "".join(one if one.isalnum() else "_" for one in f"{key}_") * bool(at) for at, key in enumerate(attributes)
    }
