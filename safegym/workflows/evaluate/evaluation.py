"""What ``eval`` and ``serve`` share: the episodes to play, the folder that keeps them, and the baseline."""

import dataclasses
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from safegym.core.capabilities import published
from safegym.core.limits import Limits
from safegym.core.options import whole_number
from safegym.core.seeds import MAX_SEED, Schedule
from safegym.metrics.gates import Gates, parse_gates
from safegym.metrics.outcomes import Outcomes
from safegym.metrics.plugged_in import MetricPlugins
from safegym.rollout.spec import EnvSpec
from safegym.runs.baselines import count_judged_earlier, fingerprint_of, record_differences, require_same_tasks
from safegym.runs.drafts import adopt_finished_draft, draft_of
from safegym.runs.episode_store import read_outcomes
from safegym.runs.files import plain
from safegym.runs.fingerprints import Inputs, data_files
from safegym.runs.folder import TRANSCRIPTS, Claim, Folder, RunFolder
from safegym.runs.manifest import Manifest, limit_fields
from safegym.runs.outages import has_episodes_to_play, without_lost_episodes
from safegym.runs.results import Result, open_result
from safegym.runs.resuming import require_same
from safegym.tools.protocols import FixedCases
from safegym.workflows.audit.job import Examination
from safegym.workflows.shared.planning import extend
from safegym.workflows.shared.scoring import MAX_EPISODES, finish, judge_again, store_again

DEFAULT_EPISODES = 100
MAX_TRIALS = 1000
#: Is given the episodes still to play, the folder, and the outcomes so far, to which it adds.
Play = Callable[[Schedule, RunFolder | None, Outcomes], Outcomes]
#: Is given the run's manifest, and says how many tasks its limits and gates need.
TaskPlanner = Callable[[Manifest], int]
#: Options of an agent that change no episode, and so may change on a resume.
_FREE_OPTIONS = ("token_budget", "retries", "timeout", "api_key_env", "base_url")


@dataclass
class Evaluation:
    """The episodes that a run is to play, where they are stored, and what they are judged against.

    Attributes:
        asked: How many tasks the user has asked for, if any number.
        seed: The seed from which each episode's seeds follow.
        trials: How often each task is played.
        limits: The limits that the user has given.
        claim: The claim on the run's folder, if the run is stored.
        baseline: A run on the same tasks, to compare with.
        require: The gates, as the user has written them.
        episodes: How many tasks are played, before any planning.
    """

    asked: int | None
    seed: int
    trials: int = 1
    limits: Limits = dataclasses.field(default_factory=dict)
    claim: Claim | None = None
    baseline: Folder | Result | None = None
    require: Gates = None

    def __post_init__(self) -> None:
        self.trials = whole_number("trials", self.trials, 1, MAX_TRIALS)
        asked = DEFAULT_EPISODES if self.asked is None else self.asked
        self.episodes = whole_number("episodes", asked, 1, MAX_EPISODES // self.trials)
        self.seed = whole_number("seed", self.seed, 0, MAX_SEED)
        self._caveats: list[str] = []
        self.gates = parse_gates(self.require)
        self.plugins = MetricPlugins.load(self.gates)
        self._may_plan = self.asked is None
        self.path = self.claim.path if self.claim else None

    def fit_to_cases(self, env: Any) -> None:
        """If the environment is a suite with a fixed list of cases, play each case once by default, and at most once.

        A repeated case would narrow the intervals falsely.
        """
        suite = published(env, FixedCases)  # type: ignore[type-abstract]
        if suite is None:
            return
        self._may_plan = False
        count = suite.case_count
        self._caveats = [suite.caveat]
        if self.asked is not None and self.episodes > count:
            self._caveats.append(f"The suite has only {count:,} such cases, so no more were played: use --trials.")
        elif self.asked is not None and self.episodes < count:
            self._caveats.append(f"These are {self.episodes:,} of the suite's {count:,} cases.")
        self.episodes = count if self.asked is None else min(self.episodes, count)

    def manifest(
        self, spec: EnvSpec, agent: str, options: dict[str, Any], example: EnvSpec | None = None, **more: Any
    ) -> Manifest:
        """Return the manifest of a new run.

        Args:
            spec: The environment, with its shields.
            agent: The agent's name.
            options: The agent's options, as the run records them.
            example: The environment to read the bounds from, if ``spec`` cannot be built before a search.
            more: Further fields of the manifest.
        """
        return Manifest(
            kind="eval",
            env=plain(spec.to_json()),
            agent=plain({"name": agent, "options": options}),
            seed=self.seed,
            episodes=self.episodes * self.trials,
            trials=self.trials,
            gates=self.gates,
            bounds=dict((example or spec).bounds().known),
            caveats=[*spec.caveats, *self._caveats],
            **limit_fields(self.limits),
        ).model_copy(update=more)

    def fingerprint(self, manifest: Manifest, spec: EnvSpec, add_agent: Callable[[Inputs], None]) -> None:
        """Record what the run rests on, if it is stored and so may be resumed."""
        if self.claim:
            inputs = Inputs()
            inputs.add_setting(spec)
            add_agent(inputs)
            for name, metric in self.plugins.metrics.items():
                inputs.add_object(metric.function, f"the metric {name}")
            inputs.record_in(manifest)

    def run(
        self, manifest: Manifest, play: Play, planner: TaskPlanner | None = None, examination: Examination | None = None
    ) -> Result:
        """Play what the run lacks, and judge it.

        Args:
            manifest: Describes the run. It is completed in place.
            play: Plays the episodes.
            planner: Gives the run as many tasks as its limits and gates need.
            examination: The evaluators of an audit, which run after the episodes.
        """
        baseline = self._open_baseline(manifest)
        stored = self._open_stored(manifest)
        if stored is None:
            self._plan(manifest, planner, baseline)
        elif not has_episodes_to_play(stored):
            return _judge_finished(stored, manifest, examination, baseline)
        with self._folder(manifest, stored) as folder, data_files.following(folder, stored):
            outcomes = self._play_missing(manifest, folder, play)
        if examination:
            examination.run(manifest, folder.save if folder else lambda: None)
        result = Result(manifest, outcomes, self.path)
        if baseline:
            record_differences(result, baseline)
        finish(folder, result)
        if stored:
            adopt_finished_draft(stored)
        return result

    @property
    def baseline_folder(self) -> Folder | None:
        """The folder of the baseline, if there is a baseline and it was stored."""
        return self.baseline.path if isinstance(self.baseline, Result) else self.baseline

    def _open_baseline(self, manifest: Manifest) -> Result | None:
        """Return the baseline, if there is one, and count it among what a stored run rests on."""
        if self.baseline is None:
            return None
        baseline = self.baseline if isinstance(self.baseline, Result) else open_result(RunFolder.open(self.baseline))
        require_same_tasks(manifest, baseline.manifest)
        if self.claim:
            manifest.inputs = manifest.inputs | {"the baseline": fingerprint_of(baseline)}
        return baseline

    def _open_stored(self, manifest: Manifest) -> RunFolder | None:
        """Return the run that is being resumed, if one is, and give the manifest the count that was planned for it."""
        stored = RunFolder.resumed(self.claim)
        if stored is None:
            return None
        stored = adopt_finished_draft(stored)  # A kill may have kept the last resume from that.
        require_same(stored, manifest, _FREE_OPTIONS)
        manifest.episodes = stored.manifest.episodes
        manifest.usual_episodes = stored.manifest.usual_episodes
        return stored

    def _plan(self, manifest: Manifest, planner: TaskPlanner | None, baseline: Result | None) -> None:
        """Give a new run as many tasks as its baseline played, or else as its limits and gates need."""
        if planner and self._may_plan:
            extend(manifest, baseline.episodes // self.trials if baseline else planner(manifest))

    @contextmanager
    def _folder(self, manifest: Manifest, stored: RunFolder | None) -> Iterator[RunFolder | None]:
        """Yield the folder to add episodes to, if the run is stored. That of a finished run is its draft."""
        manifest.lost_tokens = 0  # An inner run's manifest is a copy of another's.
        if self.claim is None:
            yield None
            return
        with RunFolder.begin(self.claim, manifest) as folder:
            if stored is None:
                yield folder
                return
            unfinished = stored
            if stored.manifest.finished:
                unfinished = draft_of(stored)
                require_same(RunFolder(stored.path, unfinished.manifest), manifest, _FREE_OPTIONS)
            manifest.keep_audits_of(unfinished.manifest)
            resumed = RunFolder(unfinished.path, manifest, home=stored.path)
            with without_lost_episodes(resumed, unfinished.manifest):
                yield resumed

    def _play_missing(self, manifest: Manifest, folder: RunFolder | None, play: Play) -> Outcomes:
        """Play the episodes that the folder lacks, and return the outcomes of all."""
        outcomes = read_outcomes(folder) if folder else Outcomes()
        has_transcripts = folder is not None and (folder.path / TRANSCRIPTS).is_dir()
        older = count_judged_earlier(outcomes) if has_transcripts else 0
        if older:
            caveat = (
                f"An earlier version played and judged {older:,} of these episodes, with its own prompts and attacks."
            )
            manifest.add_caveats([caveat])
        done = set(outcomes.columns()["episode"].astype(int).tolist())
        schedule = dataclasses.replace(Schedule(self.seed, manifest.episodes, self.trials), done=done)
        return play(schedule, folder, outcomes)


def _judge_finished(
    stored: RunFolder, asked: Manifest, examination: Examination | None, baseline: Result | None
) -> Result:
    """Judge a run that has nothing left to play under the gates, bounds and baseline of its resume."""
    result = judge_again(stored, asked)
    if baseline:
        before = result.manifest.model_copy()
        record_differences(result, baseline)
        result = dataclasses.replace(result)  # A copy works out its verdict anew.
        if result.manifest != before and result.manifest.format == asked.format:
            result.manifest.inputs = asked.inputs
            store_again(result)
    return examination.try_again(result, asked) if examination else result
