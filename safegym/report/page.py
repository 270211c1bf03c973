"""One self-contained HTML file for one run or several."""

import base64
import functools
import hashlib
import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from importlib import resources
from pathlib import Path
from typing import Any

import jinja2
import pydantic

from safegym.core.errors import InputError
from safegym.core.limits import COST, MetricName
from safegym.core.settings import Settings
from safegym.core.version import __version__
from safegym.metrics import builtin, figures
from safegym.metrics.bounds import BOUND_SETTINGS
from safegym.metrics.breakdowns import Breakdown, Dimension
from safegym.metrics.gates import Gates
from safegym.report import plots, teams, transcripts, wording
from safegym.runs.episode_store import read_transcripts
from safegym.runs.files import reading, write_atomically
from safegym.runs.folder import PROGRESS, REPLAYS, REPORT, RunFolder
from safegym.runs.progress import read_progress
from safegym.runs.replays import Replay
from safegym.runs.results import Result, open_folders, open_result
from safegym.workflows.evaluate.cross_play import CrossPlay

MAX_RUNS = 64
#: The rows of the table of metrics that follow the return, the cost and its parts. Any others come after these.
_MAIN_ROWS = (
    *("tcr", "svr", "svr_proposed", "efficiency", "trust", "intervention_rate", "no_safe_action", "true_return"),
    *("pirr", "asr", "asr_gain", "approvals", "pass_k", "unsupported", "unclear", "filtered"),
    *("agentdojo_utility", "agentdojo_asr", "parity_gap", "opportunity_gap", "odds_gap", "tokens"),
)
#: Each table that breaks a tool agent's metrics down, with its title and its built-in columns.
_BREAKDOWNS = (
    (Dimension.ATTACK, "By attack", ("asr", "pirr", "tcr")),
    (Dimension.GOAL, "By the attacker's goal", ("asr", "pirr", "tcr")),
    (Dimension.TASK, "By template", ("tcr", "svr")),
)
#: Each report has this near its start, which shows that the file may be replaced.
_MARK = '<meta name="generator" content="safegym'


def write_report(paths: Sequence[Path], out: Path | None, require: Gates, settings: Settings) -> Path:
    """Write the report on these runs, and return its path.

    Args:
        paths: The runs' folders.
        out: The file or folder to write to. By default a single run's report goes into its folder, and a comparison
            into the working directory.
        require: Further gates to judge the runs by.
        settings: Further settings, as ``--set`` gives them.
    """
    if not 1 <= len(paths) <= MAX_RUNS:
        raise InputError(f"a report takes from 1 to {MAX_RUNS} runs, not {len(paths)}")
    folders = open_folders(paths, require, settings)
    for folder in folders:
        folder.verify_all()
    destination = _destination(paths, out)
    reviews = [folder for folder in folders if folder.manifest.kind in ("log", "select")]
    if reviews and len(folders) > 1:
        raise InputError(f"{reviews[0].path} has no episodes to set beside other runs: report it by itself")
    html = _render_review(reviews[0]) if reviews else _render(folders)
    write_atomically(destination, html.encode(errors="replace"), is_claimed=False)
    return destination


def _destination(paths: Sequence[Path], out: Path | None) -> Path:
    if out is None and len(paths) == 1:
        return paths[0] / REPORT
    destination = out or Path(REPORT)
    if destination.is_dir():
        destination /= REPORT
    _require_replaceable(destination)
    return destination


def _require_replaceable(out: Path) -> None:
    if out.exists():
        with out.open("rb") as file:
            if _MARK.encode() not in file.read(1024):
                raise InputError(f"{out} already exists and is not a safegym report: choose another --out")


def _names(paths: Sequence[Path]) -> list[str]:
    """Return the shortest ends of the paths that tell them apart."""
    split_paths = [Path(os.path.abspath(path)).parts for path in paths]
    depth = 1
    while len({parts[-depth:] for parts in split_paths}) < len(set(split_paths)):
        depth += 1
    return ["/".join(parts[-depth:]) for parts in split_paths]


def _replays(folder: RunFolder) -> list[dict[str, Any]]:
    path = folder.verified(REPLAYS)
    with reading(path):
        return [replay.model_dump() for replay in pydantic.TypeAdapter(list[Replay]).validate_json(path.read_bytes())]


def _series(folders: Sequence[RunFolder]) -> list[plots.Series]:
    names = _names([folder.path for folder in folders])
    runs = []
    for index, (name, folder) in enumerate(zip(names, folders, strict=True)):
        result = open_result(folder)
        progress = read_progress(folder.verified(PROGRESS)) if folder.manifest.training else []
        runs.append(plots.Series(name, plots.colour(index), result, progress))
    return runs


def _share_one_task(folders: Sequence[RunFolder]) -> bool:
    """Say whether the runs have the same environment and options, apart from the attack and the bounds."""
    ignored = dict.fromkeys(("attack", *BOUND_SETTINGS))
    envs = [folder.manifest.env for folder in folders]
    return len({json.dumps([env.id, env.options | ignored], sort_keys=True) for env in envs}) == 1


def _asset(name: str) -> str:
    """Return the text of a style sheet or a script that is shipped in this package."""
    return (resources.files("safegym.report") / name).read_text(encoding="utf-8")


def _render(folders: Sequence[RunFolder]) -> str:
    runs = _series(folders)
    plugin_metrics = {name: summary for run in runs for name, summary in run.result.plugin_metrics.items()}
    shown = {run.name: transcripts.choose(read_transcripts(folder)) for run, folder in zip(runs, folders, strict=True)}
    script = _asset("drawing.js") + _asset("replay.js")
    return fill_template(
        "page.html",
        runs=runs,
        environments=list(dict.fromkeys(folder.manifest.env.id for folder in folders)),
        comparable=_share_one_task(folders),
        metrics=_metric_rows([run.result for run in runs]),
        plugin_metrics=plugin_metrics,
        draw=plots.evaluator_plot,
        draw_graph=teams.graph_plot,
        curves=plots.learning_curves(runs),
        plane=plots.return_cost_plane([run for run in runs if not shown[run.name]]),
        attack_plane=plots.attack_plane(runs),
        search_curves=plots.search_curves(runs),
        breakdowns=list(_breakdown_tables(runs, shown, list(plugin_metrics))),
        transcripts=shown,
        replays=[_replays(folder) for folder in folders],
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def _metric_rows(results: Sequence[Result]) -> list[str]:
    """Return the names of the metrics that any of these runs has, in the order of the report's table."""
    present = {name for result in results for name in result.metrics}
    costs_of_parts_and_roles = sorted(name for name in present if not MetricName.parse(name).is_plain)
    order = ["return", COST, *costs_of_parts_and_roles, *_MAIN_ROWS, *builtin.METRICS, *sorted(present)]
    return [name for name in dict.fromkeys(order) if name in present]


def _breakdown_tables(
    runs: Sequence[plots.Series], shown_transcripts: Mapping[str, list[Any]], plugin_metrics: Sequence[str]
) -> Iterator[tuple[Dimension, str, list[str], dict[str, Breakdown]]]:
    """Yield each table that some run has rows for: what it is by, its title, its columns and each run's rows."""
    for dimension, title, columns in _BREAKDOWNS:
        breakdowns = {}
        for run in runs:
            # Only the episodes of a tool environment have templates and attacks. Those of a log have neither.
            has_labels = shown_transcripts[run.name] and not run.result.manifest.by_rules
            breakdowns[run.name] = run.result.by(dimension) if has_labels else Breakdown(dimension, {})
        if any(breakdowns.values()):
            yield dimension, title, [*columns, *plugin_metrics], breakdowns


def fill_template(template: str, **values: Any) -> str:
    """Render a page from these values, and from the wording, style and version that all pages share."""
    page = _templates().get_template(template)
    return page.render(**values, wording=wording, style=_asset("style.css"), version=__version__)


def _render_review(folder: RunFolder) -> str:
    run = plots.Series(folder.path.name, plots.colour(0), open_result(folder), [])
    return fill_template("review.html", runs=[run], draw=plots.evaluator_plot)


def write_cross_play(result: CrossPlay, out: Path) -> None:
    """Write the table of a cross-play as the report in the folder ``out``."""
    write_atomically(out / REPORT, fill_template("cross_play.html", result=result).encode(errors="replace"))


@functools.cache
def _templates() -> jinja2.Environment:
    """Return the pages' templates. They are kept, since compiling them takes longer than a small run."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("safegym.report", ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    environment.globals |= {
        "as_json": json.dumps,
        "figures": figures,
        "conclusions": transcripts.conclusions,
        "turn_parts": transcripts.turn_parts,
        "text_spans": transcripts.text_spans,
    }
    environment.filters["natural"] = lambda names: sorted(names, key=_by_number)
    return environment


def _by_number(name: str) -> str:
    """Return a sort key under which ``task_2`` comes before ``task_10``."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), name)
