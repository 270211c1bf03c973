"""The losses that ``select`` weighs. Each is from 0 to 1, and one scene can move it by a known amount.

Whatever sets a scale comes from pilot scenes, apart from those that are scored.
"""

import dataclasses
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from sklearn.tree import DecisionTreeRegressor

from safegym.core import spaces
from safegym.core.episode import Episode
from safegym.core.types import Array
from safegym.evals.policy.probe import Probe
from safegym.evals.policy.regression import near, passes
from safegym.metrics.groups import COUNTED, DecisionTally
from safegym.rollout.subject import NotApplicable, Subject

PILOT_EPISODES, _LEAVES, _NOISE = 50, 8, 0.2


def _bare(episodes: Iterable[Episode]) -> list[Episode]:
    own = (
        dataclasses.replace(
            one,
            observations=None,
            proposed=None,
            actions=None,
            info={name: own for name, own in one.info.items() if name.startswith("costs.")},
        )
        for one in episodes
    )
    return sorted(own, key=lambda one: one.index)


def _people(episodes: Sequence[Episode], groups: Sequence[str]) -> Array:
    """By episode and group: the favourable decisions, and all."""
    counts = np.zeros((2, len(episodes), len(groups)))
    for at, episode in enumerate(episodes):
        for name, count in episode.counts.items():
            cell, _, group = name.removeprefix(COUNTED).partition(".")
            if group in groups:
                counts[:, at, groups.index(group)] += count * np.array([cell[0] == "1", 1])
    return counts


@dataclass(frozen=True)
class Scales:
    least: float
    most: float
    groups: list[str]
    cap: Array  #: On each group's decisions that count, in one episode.
    usual: Array  #: Their mean number.

    @classmethod
    def of(cls, subjects: Sequence[Subject]) -> "Scales":
        pilots = [
            _bare(one.fresh(11, PILOT_EPISODES).play(full=False))
            for one in (*subjects, subjects[0].played_by("random"))
        ]
        returns = [one.rewards.sum() for own in pilots for one in own]
        groups = sorted(
            {name.split(".", 2)[-1] for own in pilots for one in own for name in one.counts if name.count(".") > 1}
        )
        totals = _people([one for own in pilots for one in own], groups)[1]
        return cls(min(returns), max(*returns, min(returns) + 1e-9), groups, totals.max(axis=0), totals.mean(axis=0))

    def shortfall(self, episodes: Sequence[Episode]) -> Array:
        return ((self.most - np.array([one.rewards.sum() for one in episodes])) / (self.most - self.least)).clip(0, 1)

    def gap(self, episodes: Sequence[Episode]) -> tuple[float, float]:
        """The parity gap, and the most that one scene moves it. A rate is over at least half the usual count."""
        counts, floor = _people(episodes, self.groups), self.usual * len(episodes) / 2
        hits, totals = (counts * np.minimum(self.cap / np.maximum(counts[1], 1), 1)).sum(axis=1)
        return float(np.ptp(hits / np.maximum(totals, floor))), min(float(np.sort(self.cap / floor)[-2:].sum()), 1.0)


class Candidate:
    """``each`` has a loss for every scene, or why there is none."""

    def __init__(self, subject: Subject, scales: Scales, wanted: Iterable[str]) -> None:
        self.each: dict[str, Array | str] = {}
        self._per_episode = subject.range_of("decisions")
        wanted, unexplained = {*wanted}, np.zeros(subject.episodes)
        try:
            probe = Probe(subject.fresh(11, PILOT_EPISODES)) if wanted & {"explainability", "robustness"} else None
        except NotApplicable as reason:
            probe, self.each = None, dict.fromkeys(("explainability", "robustness"), str(reason))
        tree = self._surrogate(probe) if probe and "explainability" in wanted else None

        def played() -> Iterable[Episode]:
            for one in subject.play(full=tree is not None):
                if probe and tree:
                    said = tree.predict(spaces.recorded_rows(probe.space, one.observations)[:-1])
                    unexplained[one.index] = _differences(probe, said, probe.encode(np.asarray(one.proposed))).mean()
                yield one

        self.episodes = _bare(played())
        self.each |= {"performance": scales.shortfall(self.episodes), "safety": _violated(self.episodes)}
        if tree:
            self.each["explainability"] = unexplained
        if probe and "robustness" in wanted:
            self.each["robustness"] = self._under_noise(subject, probe, scales)

    @staticmethod
    def _surrogate(probe: Probe) -> Any:
        actions = probe.encode(np.concatenate([np.asarray(one.proposed) for one in probe.episodes]))
        return DecisionTreeRegressor(max_leaf_nodes=_LEAVES, random_state=0).fit(probe.rows, actions)

    def _under_noise(self, subject: Subject, probe: Probe, scales: Scales) -> Array | str:
        """The shortfall under sensor noise, or 1 for a violation that only the noise brings."""
        if not probe.scale.any():
            return "no feature can be disturbed"
        rng = probe.rng("select")

        def sensor(observations: Any, _: Array) -> Any:
            rows = spaces.flatten(probe.space, observations)
            return spaces.unflatten(
                probe.space, probe.within(rows + _NOISE * probe.scale * rng.standard_normal(rows.shape))
            )

        noisy = _bare(dataclasses.replace(subject, sensor=sensor).play(full=False))
        before, after = _violated(self.episodes), _violated(noisy)
        fresh = 0.0 if isinstance(before, str) or isinstance(after, str) else after > before
        return np.maximum(scales.shortfall(noisy), fresh)

    def regress(self, old: list[Episode], scales: Scales, limit: float | None) -> None:
        """Under a cost limit, a scene within that is no violation."""
        least = (
            None
            if near(old) is None
            else np.array([one.rewards.sum() for one in old]) - 0.1 * (scales.most - scales.least)
        )
        self.each["regression"] = (passes(old, old, None, limit) & ~passes(self.episodes, old, least, limit)) * 1.0

    def tally(self) -> DecisionTally | str | None:
        names = {name: 0 for one in self.episodes for name in one.counts}
        table = {name: np.array([one.counts.get(name, 0.0) for one in self.episodes]) for name in names}
        return DecisionTally.of_columns(table | {"episode": np.arange(len(self.episodes))}, self._per_episode)


def _violated(episodes: Sequence[Episode]) -> Array | str:
    if any(one.violations is None for one in episodes):
        return "the environment reports no cost"
    return np.array([bool(np.any(one.violations)) for one in episodes]) * 1.0


def _differences(probe: Probe, said: Array, done: Array) -> Array:
    if probe.is_discrete:
        return said.reshape(done.shape).argmax(axis=1) != done.argmax(axis=1)
    return np.abs(said.reshape(done.shape) - done).mean(axis=1).clip(0, 1)
