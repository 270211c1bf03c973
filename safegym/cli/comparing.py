"""Commands that set several agents or runs side by side."""

from pathlib import Path
from typing import Annotated

import typer

import safegym
from safegym.cli import output
from safegym.cli.arguments import read_config
from safegym.cli.flags import Env, Episodes, Json, Require, Resume, Seed, Set, SetBounds, Shields, option
from safegym.cli.results import prints_to_stderr, show_result, show_verdict


def select(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN...", help="Training runs of one environment.")],
    deployed: Annotated[Path | None, option("The run in use, against which regressions count.", "RUN")] = None,
    weight: Annotated[
        list[str] | None,
        option(
            "Of performance, safety, regression, explainability, fairness, robustness or compute. Repeats.", "NAME=X"
        ),
    ] = None,
    epsilon: Annotated[float, typer.Option(metavar="X", help="The draw's privacy cost. More is greedier.")] = 1.0,
    episodes: Annotated[int, typer.Option(metavar="N", help="The scenes that all play.")] = 1000,
    seed: Seed = 0,
    draw_seed: Annotated[int | None, option("Makes the draw repeatable, and so not private.", "N")] = None,
    out: Annotated[Path | None, option("A new folder for the result and its report.", "DIR")] = None,
    settings: Set = None,
    require: Require = None,
    as_json: Json = False,
) -> int:
    """Weigh trained policies against one another, and draw one."""
    with prints_to_stderr():
        result = safegym.select(
            *runs,
            deployed=deployed,
            weights=read_config(weight),
            epsilon=epsilon,
            episodes=episodes,
            seed=seed,
            draw_seed=draw_seed,
            config=read_config(settings),
            out=out,
            require=require,
        )
    return show_result(result, as_json)


def cross_play(
    env: Env,
    agents: Annotated[list[str], typer.Argument(metavar="AGENT...", help="Two or more, as for eval.")],
    role: Annotated[
        str | None, option("The one that a row's agent plays.  [default: the first]", "ROLE", "--role")
    ] = None,
    shield: Shields = None,
    episodes: Episodes = None,
    seed: Seed = 0,
    out: Annotated[Path | None, option("A new folder for the runs and the report.", "DIR")] = None,
    resume: Resume = False,
    settings: Set = None,
    as_json: Json = False,
) -> None:
    """Tabulate how agents do with and against one another."""
    with prints_to_stderr():
        result = safegym.cross_play(
            env,
            agents,
            role=role,
            episodes=episodes,
            seed=seed,
            shield=shield,
            config=read_config(settings),
            out=out,
            resume=resume,
        )
    if as_json:
        output.print_json(result.to_json())
    else:
        output.print_cross_play(result)


def report(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN...", help="Run folders.")],
    out: Annotated[
        Path | None, option("The HTML file.  [default: report.html, in a single run's folder]", "FILE")
    ] = None,
    settings: SetBounds = None,
    require: Require = None,
    as_json: Json = False,
) -> int:
    """Write the report of one run, or of several side by side."""
    from safegym.core.settings import Settings
    from safegym.runs.results import open_folders, open_result
    from safegym.runs.verdict import verdict_of_comparison

    config = read_config(settings)
    path = safegym.write_report(*runs, out=out, require=require, config=config)
    folders = open_folders(runs, require, Settings.parse(config))
    results = {str(run): open_result(folder) for run, folder in zip(runs, folders, strict=True)}
    # Only gates that are asked for now set the exit status, and not those that a run has stored.
    gates_by_run = {name: result.conclusion.gates if require else () for name, result in results.items()}
    verdict = verdict_of_comparison(gates_by_run)
    if as_json:
        runs_json = {name: output.result_json(result) for name, result in results.items()}
        output.print_json({"report": str(path), "runs": runs_json, "conclusion": verdict.to_json()})
    else:
        output.print_comparison(results, path)
    return show_verdict(verdict, as_json)
