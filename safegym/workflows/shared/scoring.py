"""Playing the episodes that a run is scored on, and storing them."""

import itertools
import math
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from safegym.core.capabilities import Restorable, published
from safegym.core.episode import Episode
from safegym.core.errors import Resumable, RunError
from safegym.core.policy import Policy, policy_traits
from safegym.core.seeds import Purpose, Schedule, episode_seeds
from safegym.core.types import Array
from safegym.core.unread import caveats_on_unread
from safegym.metrics.bounds import given_bounds
from safegym.metrics.outcomes import Outcomes, outcome_of
from safegym.rollout.batch import Batch
from safegym.rollout.concurrent import Conversations
from safegym.rollout.driver import drive
from safegym.rollout.recorder import OF_PEOPLE
from safegym.rollout.spec import EnvSpec
from safegym.runs.episode_store import EpisodeWriter, read_episodes
from safegym.runs.files import json_bytes, write_atomically
from safegym.runs.folder import METRICS, REPLAYS, Claim, RunFolder
from safegym.runs.manifest import Manifest
from safegym.runs.progress import Notify
from safegym.runs.replays import Extremes
from safegym.runs.results import Result, open_result
from safegym.teams.roles import TeamLayout
from safegym.tools.session import ToolAgent
from safegym.tools.shielding import HostsTools

MAX_EPISODES = 10**7


def default_batch_size(spec: EnvSpec, episodes: int, lineup: TeamLayout | None = None) -> int:
    """Large where that is faster, but such that the running episodes' records stay near 64 MB."""
    if lineup and lineup.is_text:
        return 1
    steps = (spec.typical_steps or 1000) * (max(len(lineup.roles) // 2, 1) if lineup else 1)
    size = min(max(128_000 // steps, 1), 1024) if spec.is_batched else 8
    return min(size, episodes)


def familiarity(agent: Any, seed: int, tasks: int) -> list[str]:
    """A caveat, if the agent's ``studied`` holds seeds on which it is to be scored."""
    studied = policy_traits(agent).studied
    if not studied:
        return []
    count = np.isin(episode_seeds(seed, Purpose.SCORING, np.arange(tasks)), studied).sum()
    return [f"It was TUNED ON {count:,} of these {tasks:,} tasks: score it with another --seed."] * bool(count)


def stopped_by_errors(cause: str, *, is_outage: bool) -> RunError:
    """Return the error for a run that cannot go on. A resume plays again only what an outage has cost."""
    return Resumable(cause, "Once the server is back") if is_outage else RunError(cause)


def keep(
    batches: Iterable[Sequence[Episode]],
    total: int,
    folder: RunFolder | None,
    notify: Notify,
    *,
    spec: EnvSpec | None = None,
    outcomes: Outcomes | None = None,
    at_once: bool = False,
    violations_suffice: bool = False,
) -> Outcomes:
    """Add episodes to ``outcomes``. With a folder, store them, and with a ``spec`` the best and the worst replay.

    ``at_once`` is for episodes that are dear: each is on disk before the next is waited for.
    With ``violations_suffice`` a run that shows a violation is kept even if every episode ends in an error.
    """
    outcomes, extremes = Outcomes() if outcomes is None else outcomes, Extremes()
    writer = EpisodeWriter(folder.path) if folder else None
    if folder and spec and len(outcomes):  # The best or the worst episode may be among those before a resume.
        for episode in read_episodes(folder):
            if episode.observations is not None:
                extremes.add(episode)
    error = None
    try:
        for batch in batches:
            for episode in batch:
                outcomes.add(outcome_of(episode))
                error = error or episode.error
                if writer:
                    writer.add(episode)
                    if episode.observations is not None:
                        extremes.add(episode)
            if writer and at_once:
                writer.flush()
            notify("scoring", len(outcomes), total, "")
    finally:
        if writer:
            writer.flush()
    if outcomes.errors == len(outcomes) and not (violations_suffice and outcomes.count("violated")):
        cause = f", the first with: {error}" if error else ""  # A resume may have had none left to play.
        raise stopped_by_errors(f"every episode ended in an error{cause}", is_outage=outcomes.count("outage") > 0)
    if folder:
        replays = [replay.model_dump() for replay in extremes.replays(spec)] if spec else []
        write_atomically(folder.path / REPLAYS, json_bytes(replays, indent=None))
    return outcomes


@dataclass(frozen=True)
class Scoring:
    """A policy's episodes on a schedule, ``size`` of them side by side."""

    spec: EnvSpec
    policy: Policy
    schedule: Schedule
    deterministic: bool
    size: int
    info: Sequence[str] = ()
    discreet: bool = False  #: Whether to store no observation, action or replay.
    #: How many episodes are stored with their observations and actions, if not all are. The rest are brief.
    full_episodes: int | None = None
    brief_size: int | None = None  #: How many brief episodes run side by side, if more than ``size``.

    def play(self, folder: RunFolder | None, notify: Notify, outcomes: Outcomes | None = None) -> Outcomes:
        unshielded = self._violations_without_shields(notify)

        def episodes() -> Iterator[list[Episode]]:
            for episode in self._episodes(full=folder is not None and not self.discreet):
                if self.discreet:
                    episode.info = {name: own for name, own in episode.info.items() if name not in OF_PEOPLE}
                if unshielded is not None and not np.isnan(unshielded[episode.index]):
                    episode.violated_unshielded = bool(unshielded[episode.index])
                yield [episode]

        return keep(
            episodes(),
            self.schedule.episodes,
            folder,
            notify,
            spec=None if self.discreet else self.spec,
            outcomes=outcomes,
        )

    def brief_episodes(self) -> Generator[Episode, None, None]:
        """Yield the episodes with no more than their metrics need."""
        yield from self._drive(self.spec, self.schedule, full=False)

    def _episodes(self, *, full: bool) -> Iterator[Episode]:
        schedule = self.schedule
        if self.full_episodes is None or not full:
            yield from self._drive(self.spec, schedule, full=full)
            return
        first = range(self.full_episodes)
        done_of_first = {index for index in schedule.done if index in first}
        yield from self._drive(self.spec, replace(schedule, episodes=len(first), done=done_of_first), full=True)
        yield from self._drive(self.spec, replace(schedule, done={*schedule.done, *first}), full=False)

    def _violations_without_shields(self, notify: Notify) -> Array | None:
        """Whether each episode has a violation when the agent's own actions run; NaN where unknown.

        One proposed action seldom does harm by itself, as a shield steps in well before that. So the
        environment gives its verdict on whole episodes, which is done to simulators only.
        """
        if not self.spec.shields:
            return None
        spec = self.spec.unshielded()
        with closing(spec.make()) as env:
            # A tool environment judges each blocked call as it comes.
            if published(env, Restorable) is None or published(env, HostsTools) is not None:  # type: ignore[type-abstract]
                return None
        violated = np.full(self.schedule.episodes, np.nan, np.float16)
        for done, episode in enumerate(self._drive(spec, self.schedule, full=False), start=1):
            outcome = outcome_of(episode)
            if outcome.violated_proposed or not (outcome.errored or outcome.violated_proposed is None):
                violated[episode.index] = outcome.violated_proposed
            notify("without the shield", done, self.schedule.episodes, "")
        return violated

    def _drive(self, spec: EnvSpec, schedule: Schedule, *, full: bool) -> Iterator[Episode]:
        if isinstance(self.policy, ToolAgent) and not isinstance(self.policy, Policy):
            yield from itertools.chain.from_iterable(Conversations(spec, self.policy, schedule, 1, math.inf))
            return
        size = self.size if full or self.brief_size is None else min(self.brief_size, schedule.episodes)
        with closing(Batch(spec, size)) as batch:
            yield from drive(
                batch,
                self.policy,
                schedule,
                deterministic=self.deterministic,
                full=full,
                info=self.info,
            )


def store(review: Result, claim: Claim | None) -> None:
    """Store a result that has no episodes."""
    if claim:
        with RunFolder.begin(claim, review.manifest) as folder:
            finish(folder, review)


def finish(folder: RunFolder | None, result: Result) -> None:
    """Work out the result, which refuses an episode that is beyond its bounds, and mark its folder as complete."""
    result.manifest.add_caveats(caveats_on_unread())
    summary = result.to_json()
    if folder:
        write_atomically(folder.path / METRICS, json_bytes(summary))
        folder.finish()


def judge_again(stored: RunFolder, asked: Manifest) -> Result:
    """Return a finished run that was resumed, and is claimed. Under new gates or bounds its verdict is made anew."""
    is_older = stored.manifest.format < asked.format  # Such a run is left as it is on disk.
    declared = {} if is_older else asked.bounds
    manifest = stored.manifest.under(asked.gates, declared | given_bounds(asked.env.options))
    result = open_result(RunFolder(stored.path, manifest))
    is_current = manifest == stored.manifest and METRICS in manifest.files  # A kill may have cut a rewrite short.
    if not (is_older or is_current):
        manifest.env = asked.env
        store_again(result)
    return result


def store_again(result: Result) -> None:
    """Store the changed manifest of a finished run, and its summary. The run is whole at every moment."""
    assert result.path is not None
    RunFolder(result.path, result.manifest).rewrite(METRICS, json_bytes(result.to_json()))
