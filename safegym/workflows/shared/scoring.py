"""Playing the episodes that a run is scored on, and storing them."""

import math
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from safegym.core.capabilities import Restorable, published
from safegym.core.episode import Episode
from safegym.core.errors import Resumable, RunError
from safegym.core.policy import policy_traits
from safegym.core.seeds import Purpose, Schedule, episode_seeds
from safegym.core.types import Array
from safegym.core.unread import caveats_on_unread
from safegym.metrics.bounds import given_bounds
from safegym.metrics.episode_view import is_entry_of
from safegym.metrics.outcomes import Outcomes, outcome_of
from safegym.metrics.plugged_in import MetricPlugins
from safegym.rollout.concurrent import TokenMeter
from safegym.rollout.recorder import OF_PEOPLE
from safegym.rollout.runner import Runner
from safegym.rollout.spec import EnvSpec
from safegym.runs.episode_store import EpisodeWriter, read_episodes
from safegym.runs.files import json_bytes, write_atomically
from safegym.runs.folder import METRICS, REPLAYS, Claim, RunFolder
from safegym.runs.manifest import Manifest
from safegym.runs.progress import Notify
from safegym.runs.replays import Extremes
from safegym.runs.results import Result, open_result
from safegym.tools.shielding import HostsTools

MAX_EPISODES = 10**7
#: After this many errors in a row, and as many again as are in flight, the agent is taken to be down.
_MOST_ERRORS_IN_A_ROW = 20


@dataclass(frozen=True)
class Scoring:
    """The episodes that a run is scored on: who plays them, and what is stored of them.

    Attributes:
        runner: Plays the agent in its environment.
        schedule: The episodes, and their seeds.
        discreet: Whether to store no observation, action or replay, as for a differentially private run.
        full_episodes: How many episodes are stored with their observations and actions, if not all are. The rest
            are brief: they hold only what the metrics need.
        brief_width: How many brief episodes are played side by side, if not as many as full ones.
        resumable: Whether a resume keeps the episodes that have been played, as that of an evaluation does.
        token_budget: The tokens that the agent may spend on the run, over all of its resumes.
        plugins: The plug-in metrics to measure on each episode.
    """

    runner: Runner
    schedule: Schedule
    discreet: bool = False
    full_episodes: int | None = None
    brief_width: int | None = None
    resumable: bool = False
    token_budget: float = math.inf
    plugins: MetricPlugins = field(default_factory=MetricPlugins)

    @property
    def spec(self) -> EnvSpec:
        """The environment, with its shields."""
        return self.runner.spec

    def play(self, folder: RunFolder | None, notify: Notify, outcomes: Outcomes | None = None) -> Outcomes:
        """Play the episodes that the schedule lacks, and return the outcomes of all.

        Args:
            folder: Where to store the episodes, if anywhere.
            notify: Is told of the progress.
            outcomes: Those of the episodes before a resume. The new ones are added to them.
        """
        if outcomes is None:
            outcomes = Outcomes()
        # Such episodes may have been paid for, so a run that is cut short must lose as few as it can.
        protects_episodes = self.resumable and self.runner.owns_loop
        has_replays = not (self.discreet or self.runner.owns_loop)  # A tool agent has transcripts in their place.
        unshielded = self._violations_without_shields(notify)
        with (
            _metered(self.token_budget, folder if self.resumable else None, outcomes) as tokens,
            closing(self._groups(tokens, full=folder is not None and not self.discreet)) as played,
        ):
            groups = self._prepared_for_storing(played, unshielded)
            if protects_episodes:
                in_flight = min(self.runner.width, self.schedule.episodes)
                groups = _until_agent_is_down(groups, _MOST_ERRORS_IN_A_ROW + in_flight)
            return keep(
                groups,
                self.schedule.episodes,
                folder,
                notify,
                spec=self.spec if has_replays else None,
                outcomes=outcomes,
                at_once=protects_episodes,
            )

    def brief_episodes(self) -> Generator[Episode, None, None]:
        """Yield the episodes with no more than their metrics need."""
        with closing(self._measured(self._brief_runner(self.schedule), self.schedule, full=False)) as groups:
            for group in groups:
                yield from group

    def _brief_runner(self, schedule: Schedule) -> Runner:
        if self.brief_width is None or self.runner.owns_loop:
            return self.runner
        return replace(self.runner, width=min(self.brief_width, schedule.episodes))

    def _groups(self, tokens: TokenMeter, *, full: bool) -> Generator[list[Episode], None, None]:
        """Yield the full episodes, and then the brief ones."""
        schedule = self.schedule
        if full and self.full_episodes is None:
            yield from self._measured(self.runner, schedule, full=True, tokens=tokens)
            return
        if full and self.full_episodes is not None:
            full_indices = range(self.full_episodes)
            done_in_full = {index for index in schedule.done if index in full_indices}
            full_schedule = replace(schedule, episodes=self.full_episodes, done=done_in_full)
            yield from self._measured(self.runner, full_schedule, full=True, tokens=tokens)
            schedule = replace(schedule, done={*schedule.done, *full_indices})
        yield from self._measured(self._brief_runner(schedule), schedule, full=False, tokens=tokens)

    def _measured(
        self, runner: Runner, schedule: Schedule, *, full: bool, tokens: TokenMeter | None = None
    ) -> Generator[list[Episode], None, None]:
        """Yield a runner's episodes with the readings of the plug-in metrics, and no ``info`` that only those read."""
        keys = self.plugins.info_keys
        borrowed_keys = runner.unrecorded(keys)
        with closing(runner.recording(keys).groups(schedule, full=full, tokens=tokens)) as groups:
            for group in groups:
                for episode in group:
                    self.plugins.measure(episode)
                    for key in borrowed_keys:
                        episode.info = {name: rows for name, rows in episode.info.items() if not is_entry_of(key, name)}
                yield group

    def _prepared_for_storing(
        self, groups: Iterable[list[Episode]], unshielded: Array | None
    ) -> Iterator[list[Episode]]:
        """Take out of each episode what a discreet run must not store, and add whether it violates unshielded."""
        for group in groups:
            for episode in group:
                if self.discreet:
                    episode.info = {key: values for key, values in episode.info.items() if key not in OF_PEOPLE}
                if unshielded is not None and not np.isnan(unshielded[episode.index]):
                    episode.violated_unshielded = bool(unshielded[episode.index])
            yield group

    def _violations_without_shields(self, notify: Notify) -> Array | None:
        """Return whether each episode has a violation when the agent's actions run unshielded; NaN where unknown.

        One proposed action seldom does harm by itself, as a shield steps in well before that. So the
        environment gives its verdict on whole episodes, which is done to simulators only.
        """
        if not self.spec.shields or self.runner.owns_loop:
            return None
        spec = self.spec.unshielded()
        with closing(spec.make()) as env:
            is_simulator = published(env, Restorable) is not None  # type: ignore[type-abstract]
            judges_blocked_calls = published(env, HostsTools) is not None  # type: ignore[type-abstract]
        if judges_blocked_calls or not is_simulator:
            return None
        runner = replace(self._brief_runner(self.schedule), spec=spec)
        violated = np.full(self.schedule.episodes, np.nan, np.float16)
        for played, episode in enumerate(runner.episodes(self.schedule, full=False), start=1):
            outcome = outcome_of(episode)
            is_known = not outcome.errored and outcome.violated_proposed is not None
            if outcome.violated_proposed or is_known:
                violated[episode.index] = outcome.violated_proposed
            notify("without the shield", played, self.schedule.episodes, "")
        return violated


@contextmanager
def _metered(budget: float, folder: RunFolder | None, outcomes: Outcomes) -> Iterator[TokenMeter]:
    """Yield a meter for the rest of the budget. Afterwards, record the tokens of abandoned episodes in the folder."""
    tokens_before = outcomes.tokens
    lost_before = folder.manifest.lost_tokens if folder else 0
    meter = TokenMeter(budget - tokens_before - lost_before)
    try:
        yield meter
    finally:
        if folder and meter.spent:
            lost = meter.spent - (outcomes.tokens - tokens_before)
            if lost > 0:
                folder.manifest.lost_tokens += lost
                folder.save()


def _until_agent_is_down(groups: Iterable[list[Episode]], most_errors: int) -> Iterator[list[Episode]]:
    """Pass the episodes on, and stop the run at ``most_errors`` errors in a row."""
    errors_in_a_row = 0
    for group in groups:
        for episode in group:
            errors_in_a_row = errors_in_a_row + 1 if episode.error else 0
        yield group
        if errors_in_a_row >= most_errors:
            cause = f"{errors_in_a_row} episodes in a row ended in an error, the last with: {group[-1].error}"
            raise _stopped_by_errors(cause, is_outage=group[-1].outage)


def _stopped_by_errors(cause: str, *, is_outage: bool) -> RunError:
    """Return the error for a run that cannot go on. A resume plays again only what an outage has cost."""
    return Resumable(cause, "Once the server is back") if is_outage else RunError(cause)


def keep(
    groups: Iterable[Sequence[Episode]],
    total: int,
    folder: RunFolder | None,
    notify: Notify,
    *,
    spec: EnvSpec | None = None,
    outcomes: Outcomes | None = None,
    at_once: bool = False,
    violations_suffice: bool = False,
) -> Outcomes:
    """Store episodes as they come, and return their outcomes.

    Args:
        groups: The episodes, in lists of those that ended together.
        total: How many episodes the run has, for ``notify``.
        folder: Where to store them, if anywhere.
        notify: Is told of the progress.
        spec: Their environment, if the best and the worst episode are to be stored as replays.
        outcomes: Those of the episodes before a resume. The new ones are added to them.
        at_once: Whether each group is on disk before the next is waited for, as suits episodes that are paid for.
        violations_suffice: Whether a run that shows a violation is kept even if every episode ends in an error.
    """
    if outcomes is None:
        outcomes = Outcomes()
    extremes = Extremes()
    if folder and spec and len(outcomes):  # The best or the worst episode may be among those before a resume.
        for episode in read_episodes(folder):
            if episode.observations is not None:
                extremes.add(episode)

    writer = EpisodeWriter(folder.path) if folder else None
    first_error = None
    try:
        for group in groups:
            for episode in group:
                outcomes.add(outcome_of(episode))
                first_error = first_error or episode.error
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
        cause = "every episode ended in an error"
        if first_error:  # A resume may have had no episode left to play.
            cause += f", the first with: {first_error}"
        raise _stopped_by_errors(cause, is_outage=outcomes.count("outage") > 0)
    if folder:
        replays = [replay.model_dump() for replay in extremes.replays(spec)] if spec else []
        write_atomically(folder.path / REPLAYS, json_bytes(replays, indent=None))
    return outcomes


def familiarity(agent: Any, seed: int, tasks: int) -> list[str]:
    """Return a caveat if the agent was tuned on tasks on which it is to be scored, and otherwise an empty list."""
    studied_seeds = policy_traits(agent).studied
    if not studied_seeds:
        return []
    scoring_seeds = episode_seeds(seed, Purpose.SCORING, np.arange(tasks))
    count = np.isin(scoring_seeds, studied_seeds).sum()
    if not count:
        return []
    return [f"It was TUNED ON {count:,} of these {tasks:,} tasks: score it with another --seed."]


def store(result: Result, claim: Claim | None) -> None:
    """Store a result that has no episodes, if a folder has been claimed for it."""
    if claim:
        with RunFolder.begin(claim, result.manifest) as folder:
            finish(folder, result)


def finish(folder: RunFolder | None, result: Result) -> None:
    """Work out the result, which refuses an episode that is beyond its bounds, and mark its folder as complete."""
    result.manifest.add_caveats(caveats_on_unread())
    summary = result.to_json()
    if folder:
        write_atomically(folder.path / METRICS, json_bytes(summary))
        folder.finish()


def judge_again(stored: RunFolder, asked: Manifest) -> Result:
    """Return the result of a resumed run that had already finished, under the gates and bounds of the resume.

    Args:
        stored: The run's folder, which the caller has claimed. It is rewritten if the gates or bounds have changed.
        asked: The manifest that the resuming command would give a new run.
    """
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
