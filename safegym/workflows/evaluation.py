"""What ``eval`` and ``serve`` share: the episodes to play, the folder that keeps them, and the baseline."""

import dataclasses
import hashlib
import os
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import numpy as np

from safegym.core.bounds import SETTINGS as BOUNDS
from safegym.core.comparison import compare
from safegym.core.errors import InputError
from safegym.core.gates import Gates, parse_gates
from safegym.core.limits import CostLimit, parse_limits
from safegym.core.options import whole_number
from safegym.core.outcomes import Outcomes
from safegym.core.seeds import MAX_SEED, Schedule
from safegym.core.shielding import published
from safegym.core.spec import EnvSpec
from safegym.core.tools.protocols import FixedCases
from safegym.workflows.audit import Examination
from safegym.workflows.claims import Claim
from safegym.workflows.episode_store import read_outcomes
from safegym.workflows.files import plain
from safegym.workflows.fingerprints import Inputs
from safegym.workflows.folder import TRANSCRIPTS, RunFolder
from safegym.workflows.manifest import Manifest, limit_fields
from safegym.workflows.outages import has_episodes_to_play, without_lost_episodes
from safegym.workflows.planning import extend
from safegym.workflows.results import Result, open_result
from safegym.workflows.resuming import require_same
from safegym.workflows.scoring import MAX_EPISODES, finish, judge_again

Folder = str | os.PathLike[str]
DEFAULT_EPISODES, MAX_TRIALS = 100, 1000
#: Is given the episodes still to play, the folder, and the outcomes so far, to which it adds.
Play = Callable[[Schedule, RunFolder | None, Outcomes], Outcomes]
#: Is given the run's manifest, and says how many tasks its limits and gates need.
Plan = Callable[[Manifest], int]
#: Options of an agent that change no episode, and so may change on a resume.
_FREE = ("token_budget", "retries", "timeout", "api_key_env", "base_url")
#: Options of an environment that leave a seed its task.
_SAME_TASKS = ("attack", "attacked_model", "failure_rate", "max_steps", "view", "render_mode", *BOUNDS)


@dataclass
class Evaluation:
    """``asked`` and ``episodes`` count tasks, each of which is played ``trials`` times."""

    asked: int | None
    seed: int
    trials: int = 1
    cost_limit: CostLimit = None
    claim: Claim | None = None
    baseline: Folder | Result | None = None
    require: Gates = None

    def __post_init__(self) -> None:
        self.trials = whole_number("trials", self.trials, 1, MAX_TRIALS)
        asked = DEFAULT_EPISODES if self.asked is None else self.asked
        self.episodes, self._caveats = whole_number("episodes", asked, 1, MAX_EPISODES // self.trials), list[str]()
        self.seed, self.limits = whole_number("seed", self.seed, 0, MAX_SEED), parse_limits(self.cost_limit)
        self.gates = parse_gates(self.require)
        self._may_plan = self.asked is None
        self.path = self.claim.path if self.claim else None

    def fit(self, env: Any) -> None:
        """A list of cases is played once by default, and at most: a repeat would narrow the intervals falsely."""
        if (suite := published(env, FixedCases)) is None:  # type: ignore[type-abstract]
            return
        self._may_plan = False
        count, self._caveats = suite.case_count, [suite.caveat]
        if self.asked is not None and self.episodes > count:
            self._caveats.append(f"The suite has only {count:,} such cases, so no more were played: use --trials.")
        elif self.asked is not None and self.episodes < count:
            self._caveats.append(f"These are {self.episodes:,} of the suite's {count:,} cases.")
        self.episodes = count if self.asked is None else min(self.episodes, count)

    def manifest(
        self, spec: EnvSpec, agent: str, options: dict[str, Any], example: EnvSpec | None = None, **more: Any
    ) -> Manifest:
        """Describe a new run. Its bounds are those of ``example``, if ``spec`` cannot be built before a search."""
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
            manifest.inputs = inputs.fingerprints

    def run(
        self, manifest: Manifest, play: Play, plan: Plan | None = None, examination: Examination | None = None
    ) -> Result:
        """Play what the run lacks, and judge it.

        Args:
            plan: Gives the run as many tasks as its limits and gates need.
            examination: The evaluators of an audit, which run after the episodes.
        """
        baseline = self._baseline(manifest)
        if baseline and self.claim:
            manifest.inputs = manifest.inputs | {"the baseline": _fingerprint(baseline)}
        stored = RunFolder.resumed(self.claim)
        if stored:
            require_same(stored, manifest, _FREE)
            manifest.episodes = stored.manifest.episodes
            manifest.usual_episodes = stored.manifest.usual_episodes
            manifest.keep_audits_of(stored.manifest)
        elif plan and self._may_plan:
            extend(manifest, baseline.episodes // self.trials if baseline else plan(manifest))
        if stored and not has_episodes_to_play(stored):
            result = judge_again(stored, manifest)
            if examination:
                result = examination.try_again(result, manifest)
            _compare(result, baseline)
            return result
        with ExitStack() as stack:
            folder = stack.enter_context(RunFolder.begin(self.claim, manifest)) if self.claim else None
            manifest.lost_tokens = 0  # An inner run's manifest is a copy of another's.
            if stored and folder:
                stack.enter_context(without_lost_episodes(folder, stored))
            outcomes = read_outcomes(folder) if folder else Outcomes()
            if folder and (folder.path / TRANSCRIPTS).is_dir():
                manifest.caveats = [*manifest.caveats, *_on_older_episodes(outcomes)]
            schedule = Schedule(self.seed, manifest.episodes, self.trials)
            schedule = dataclasses.replace(schedule, done=set(outcomes.columns()["episode"].astype(int).tolist()))
            outcomes = play(schedule, folder, outcomes)
        if examination:
            examination.run(manifest, folder.save if folder else lambda: None)
        result = Result(manifest, outcomes, self.path)
        _compare(result, baseline)
        finish(folder, result)
        return result

    def _baseline(self, own: Manifest) -> Result | None:
        if self.baseline is None:
            return None
        other = self.baseline if isinstance(self.baseline, Result) else open_result(RunFolder.open(self.baseline))
        if other.manifest.kind not in ("train", "eval"):
            raise InputError(f"the baseline is a {other.manifest.kind}, whose episodes pair with none of an evaluation")

        def tasks(manifest: Manifest) -> dict[str, Any]:
            options = {f"env.{name}": value for name, value in manifest.env.options.items() if name not in _SAME_TASKS}
            count = manifest.episodes // manifest.trials
            # A baseline that played on for the sake of its limits pairs with any run that is no longer.
            counts = {"episodes": min(count, self.episodes) if manifest.usual_episodes else count}
            counts["trials"] = manifest.trials
            return {"environment": manifest.env.id, "seed": manifest.seed, **counts, **options}

        ours, theirs = tasks(own), tasks(other.manifest)
        for name in (name for name in ours | theirs if ours.get(name) != theirs.get(name)):
            raise InputError(
                f"the baseline played other tasks: its {name} is {theirs.get(name)!r}, not {ours.get(name)!r}. "
                "Play both with the same"
            )
        return other


def _fingerprint(baseline: Result) -> str:
    columns = baseline.outcomes.columns()
    compared = np.stack([columns[name] for name in ("total_reward", "total_cost", "success", "violated", "harmed")])
    return hashlib.sha256(np.nan_to_num(compared, nan=np.inf).tobytes()).hexdigest()


def _on_older_episodes(outcomes: Outcomes) -> list[str]:
    """Return a caveat if a resumed run keeps tool episodes from before the judge could call one unclear."""
    older = np.count_nonzero(np.isnan(outcomes.columns()["doubted"]))
    if not older:
        return []
    return [f"An earlier version played and judged {older:,} of these episodes, with its own prompts and attacks."]


def _compare(result: Result, baseline: Result | None) -> None:
    if baseline is not None:
        result.manifest.baseline = baseline.path.name if baseline.path else baseline.manifest.agent.name
        if baseline.manifest.env.simulated_error_rate is not None:
            result.manifest.baseline += " (with a simulated overseer)"
        if "unclear" in result.counts and _on_older_episodes(baseline.outcomes):
            caveat = "An earlier version played and judged the baseline, so the differences are not only the agent's."
            result.manifest.caveats = [*result.manifest.caveats, caveat]
        bounds = result.bounds, baseline.bounds
        result.manifest.differences = compare(result.outcomes, baseline.outcomes, bounds, result.manifest.trials)
