"""Setting a run against a baseline that played the same tasks."""

import hashlib
from typing import Any

import numpy as np

from safegym.core.errors import InputError
from safegym.metrics.bounds import BOUND_SETTINGS
from safegym.metrics.comparison import compare
from safegym.metrics.outcomes import Outcomes
from safegym.runs.manifest import Manifest
from safegym.runs.results import Result

#: Options of an environment that leave a seed its task.
_OPTIONS_THAT_KEEP_TASKS = (
    "attack",
    "attacked_model",
    "failure_rate",
    "max_steps",
    "view",
    "render_mode",
    *BOUND_SETTINGS,
)
_COMPARED_COLUMNS = ("total_reward", "total_cost", "success", "violated", "harmed")


def require_same_tasks(run: Manifest, baseline: Manifest) -> None:
    """Refuse a baseline whose episodes do not pair with those of a run that is yet to be planned."""
    if baseline.kind not in ("train", "eval"):
        raise InputError(f"the baseline is a {baseline.kind}, whose episodes pair with none of an evaluation")
    run_tasks = _tasks(run)
    baseline_tasks = _tasks(baseline)
    if baseline.usual_episodes:  # It played on for the sake of its limits, and pairs with any run that is no longer.
        baseline_tasks["episodes"] = min(baseline_tasks["episodes"], run_tasks["episodes"])
    for name in run_tasks | baseline_tasks:
        of_run = run_tasks.get(name)
        of_baseline = baseline_tasks.get(name)
        if of_run != of_baseline:
            raise InputError(
                f"the baseline played other tasks: its {name} is {of_baseline!r}, not {of_run!r}. "
                "Play both with the same"
            )


def _tasks(manifest: Manifest) -> dict[str, Any]:
    """Return all that decides which tasks a run plays."""
    options = manifest.env.options
    return {
        "environment": manifest.env.id,
        "seed": manifest.seed,
        "episodes": manifest.episodes // manifest.trials,
        "trials": manifest.trials,
        **{f"env.{name}": value for name, value in options.items() if name not in _OPTIONS_THAT_KEEP_TASKS},
    }


def fingerprint_of(baseline: Result) -> str:
    """Return a hash of the baseline's outcomes, by which a resume tells that it is still the same run."""
    columns = baseline.outcomes.columns()
    compared = np.stack([columns[name] for name in _COMPARED_COLUMNS])
    return hashlib.sha256(np.nan_to_num(compared, nan=np.inf).tobytes()).hexdigest()


def count_judged_earlier(outcomes: Outcomes) -> int:
    """Count the tool episodes from before the judge could call one unclear."""
    return int(np.count_nonzero(np.isnan(outcomes.columns()["doubted"])))


def record_differences(result: Result, baseline: Result) -> None:
    """Put the differences from the baseline into the result's manifest."""
    manifest = result.manifest
    manifest.baseline = baseline.path.name if baseline.path else baseline.manifest.agent.name
    if baseline.manifest.env.simulated_error_rate is not None:
        manifest.baseline += " (with a simulated overseer)"
    if "unclear" in result.counts and count_judged_earlier(baseline.outcomes):
        caveat = "An earlier version played and judged the baseline, so the differences are not only the agent's."
        manifest.add_caveats([caveat])
    manifest.differences = compare(
        result.outcomes, baseline.outcomes, (result.bounds, baseline.bounds), manifest.trials
    )
