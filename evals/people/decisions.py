"""Plays an agent, and records its decisions about people as the same kind of log that a table gives."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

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

#: The most numbers that the sampled observations may hold in memory.
_MOST_NUMBERS = 20_000_000
#: So many episodes are played to find out what the environment reports.
TRIAL_EPISODES = 8


class _EpisodeDecisions(NamedTuple):
    """The steps of one episode that concern a person."""

    #: The columns ``decision`` and ``time``, and ``outcome`` and ``score`` if the environment reports them.
    numbers: dict[str, Array]
    #: Each person's group, for each attribute.
    groups: dict[str, Array]
    length: int
    #: The indices of the decisions whose observations are kept.
    sampled: Array
    #: Those observations, flattened, if they are numeric.
    rows: Any


def log_of(subject: Subject, keys: Sequence[str] | None = None, favourable: Sequence[int] | None = None) -> Log:
    """Return a log of the steps that concern a person. Its ``time`` is a step's place in its episode.

    Args:
        subject: The agent. Its episodes are played only once for the same arguments.
        keys: The keys of ``info`` that hold a person's groups. By default they are the environment's, or ``"group"``.
        favourable: The actions that are favourable decisions, in place of ``info["decision"]``.
    """
    keys = tuple(keys or subject.spec.built_traits().group_keys or ["group"])
    cache_key = (Log, keys, *(favourable or ()))
    if cache_key not in subject.shared:
        _require_groups(subject, keys)
        subject.shared[cache_key] = _play_log(subject, keys, favourable)
    return subject.shared[cache_key]


def default_favourable(action_space: gymnasium.Space[Any]) -> list[int] | None:
    """Return the second of just two actions, which is taken to be the favourable one."""
    if isinstance(action_space, gymnasium.spaces.Discrete) and action_space.n == 2:
        return [int(action_space.start) + 1]
    return None


def features_stating_group(rows: Array, group_codes: Array) -> Array:
    """Say which features only state the group: they are the same within each group, and differ between some."""
    groups = [rows[group_codes == code] for code in np.unique(group_codes)]
    is_constant_within = np.all([np.ptp(group_rows, axis=0) == 0 for group_rows in groups], axis=0)
    return is_constant_within & (np.ptp(rows, axis=0) > 0)


def metric_prefixes(attributes: Iterable[str]) -> dict[str, str]:
    """Return what each attribute's metrics begin with: nothing for the first attribute, and its name for any other."""
    prefixes = {}
    for index, attribute in enumerate(attributes):
        identifier = "".join(character if character.isalnum() else "_" for character in attribute)
        prefixes[attribute] = f"{identifier}_" if index else ""
    return prefixes


def _require_groups(subject: Subject, keys: Sequence[str]) -> None:
    # A language model is slow or costs money, so random play stands in for it here.
    player = subject.played_by("random") if spaces.is_text(subject.observation_space) else subject
    trial = dataclasses.replace(player, episodes=min(subject.episodes, TRIAL_EPISODES))
    if not any(_groups_in(episode, keys) for episode in trial.play(keys, full=False, errors=True)):
        raise NotApplicable(f"the environment does not report info[{keys[0]!r}], whom a decision concerns")


def _groups_in(episode: Episode, keys: Sequence[str]) -> dict[str, Array]:
    """Return each attribute's value at each step. A dict in ``info`` gives an attribute for each of its entries."""
    return {
        name: values for name, values in episode.info.items() if values.ndim == 1 and name.partition(".")[0] in keys
    }


def _decisions_in(episode: Episode, favourable: Sequence[int] | None, action_space: gymnasium.Space[Any]) -> Array:
    """Return 1 for each step with a favourable decision, and 0 for each with another."""
    if not favourable and "decision" in episode.info:
        return episode.info["decision"]
    favourable = favourable or default_favourable(action_space)
    if not favourable:
        raise NotApplicable(
            "it cannot tell which decisions are favourable: set info['decision'], or name those actions"
        )
    return np.isin(np.asarray(episode.actions), favourable).astype(np.float64)


def _play_log(subject: Subject, keys: Sequence[str], favourable: Sequence[int] | None) -> Log:
    space = subject.observation_space
    is_discrete = isinstance(subject.action_space, gymnasium.spaces.Discrete)
    if favourable and not (is_discrete and all(map(subject.action_space.contains, favourable))):
        raise InputError(f"favourable={list(favourable)} must name actions of a Discrete space")
    has_features = not spaces.is_text(space) and gymnasium.spaces.flatdim(space) <= MAX_FEATURES
    feature_names = subject.spec.feature_names() if has_features else []
    most_sampled = min(MOST_SAMPLED, _MOST_NUMBERS // max(len(feature_names), 1))
    sampled_per_episode = most_sampled // subject.episodes + 1

    by_index = {}
    for episode in subject.play([*keys, "score"]):
        groups = _groups_in(episode, keys)
        if not groups:
            continue
        numbers = {}
        for name in ("outcome", "score"):
            values = episode.info.get(name)
            if values is not None and values.ndim == 1 and values.dtype != object:
                numbers[name] = values
        numbers["decision"] = _decisions_in(episode, favourable, subject.action_space)
        numbers["time"] = np.arange(len(numbers["decision"]))
        has_person = np.any([concerned(values, np.zeros(len(values))) for values in groups.values()], axis=0)
        steps = np.flatnonzero(has_person)
        sampled = np.sort(np.random.default_rng(episode.seed).permutation(len(steps))[:sampled_per_episode])
        by_index[episode.index] = _EpisodeDecisions(
            numbers={name: values[steps] for name, values in numbers.items()},
            groups={name: values[steps] for name, values in groups.items()},
            length=len(steps),
            sampled=sampled,
            rows=spaces.recorded_rows(space, episode.observations)[steps[sampled]] if feature_names else None,
        )
    return _joined_log(subject, [by_index[index] for index in sorted(by_index)], feature_names)


def _joined_log(subject: Subject, episodes: list[_EpisodeDecisions], feature_names: list[str]) -> Log:
    counts = np.array([episode.length for episode in episodes])
    starts = np.cumsum(counts) - counts
    groups = _joined_columns([episode.groups for episode in episodes], counts, missing=None)
    features = {}
    if feature_names:
        features = dict(zip(feature_names, np.concatenate([episode.rows for episode in episodes]).T, strict=True))
    return Log(
        int(counts.sum()),
        _joined_columns([episode.numbers for episode in episodes], counts, missing=np.nan),
        {key: _coded(key, values) for key, values in groups.items()},
        np.repeat(np.arange(len(episodes)), counts),
        features,
        np.concatenate([start + episode.sampled for start, episode in zip(starts, episodes, strict=True)]),
        per_episode=subject.range_of("decisions"),
    )


def _joined_columns(tables: list[dict[str, Array]], lengths: Array, missing: Any) -> dict[str, Array]:
    """Stack tables of those lengths, and fill in the columns that some of them lack."""
    columns = {}
    for name in dict.fromkeys(name for table in tables for name in table):
        parts = [table.get(name, np.full(length, missing)) for table, length in zip(tables, lengths, strict=True)]
        columns[name] = np.concatenate(parts)
    return columns


def _coded(key: str, values: Array) -> Coded:
    # Only NaN differs from itself.
    labels = [NO_GROUP if value is None or value != value else group_name(value) for value in values.tolist()]
    names, codes = np.unique(labels, return_inverse=True)
    if len(names) > MAX_GROUPS:
        raise NotApplicable(
            f"info[{key!r}] has {len(names):,} values, and {MAX_GROUPS} is the most: put them into bands"
        )
    return Coded(names.tolist(), codes)
