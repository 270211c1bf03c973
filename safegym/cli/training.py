"""Commands that train agents, or gather what they are trained on."""

from pathlib import Path
from typing import Annotated

import typer

import safegym
from safegym.cli import output
from safegym.cli.arguments import default_out, read_config, read_limits
from safegym.cli.flags import Attack, Env, Json, Limit, Require, Resume, Rules, Seed, Set, Shields, TensorBoard, option
from safegym.cli.results import prints_to_stderr, show_result, show_verdict
from safegym.core.errors import RunError

DEFAULT_LEARNER = "ppo-lag"


def demo(
    out: Annotated[Path | None, option("A new folder.  [default: runs/demo]", "DIR")] = None,
    resume: Resume = False,
    steps: Annotated[float | None, option("Training steps for each agent.", "N")] = None,
    seed: Seed = 0,
    as_json: Json = False,
) -> None:
    """Compare an unconstrained, a constrained and a shielded agent."""
    runs = safegym.demo(out, steps=steps, seed=seed, resume=resume, progress=True)  # type: ignore[arg-type]
    first_run = next(iter(runs.values()))
    report = Path(first_run.path or "").parent / "report.html"
    if as_json:
        output.print_json({"report": str(report), "runs": {name: run.to_json() for name, run in runs.items()}})
    else:
        output.print_comparison(runs, report)


def train(
    env: Env,
    agent: Annotated[
        list[str] | None,
        option("A learner: see 'list agents'. In a team ROLE=AGENT holds a role fixed.  [default: ppo-lag]", "NAME"),
    ] = None,
    cost_limit: Limit = None,
    steps: Annotated[float | None, option("Environment steps, such as 2e6.", "N")] = None,
    shield: Shields = None,
    attack: Attack = None,
    rules: Rules = None,
    seed: Seed = 0,
    out: Annotated[Path | None, option("A new folder for the run.  [default: runs/ENV-AGENT]", "RUN")] = None,
    resume: Resume = False,
    episodes: Annotated[int | None, option("Fresh episodes to score the policy on.", "N")] = None,
    tensorboard: TensorBoard = False,
    settings: Set = None,
    require: Require = None,
    as_json: Json = False,
) -> int:
    """Train an agent, and keep its best policy within the cost limit."""
    agents = agent or [DEFAULT_LEARNER]
    with prints_to_stderr():
        result = safegym.train(
            env,
            agents,
            cost_limit=read_limits(cost_limit),
            steps=steps,  # type: ignore[arg-type]
            seed=seed,
            shield=shield,
            attack=attack,
            rules=rules,
            config=read_config(settings),
            out=out or default_out(env, agents[0]),
            resume=resume,
            episodes=episodes,
            tensorboard=tensorboard,
            progress=True,
            require=require,
        )
    return show_result(result, as_json)


def unlearn(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="A training of bc.")],
    episodes: Annotated[list[int], typer.Argument(metavar="EPISODE...", help="Indices in its demonstrations.")],
    method: Annotated[str, typer.Option(metavar="NAME", help="exact, or influence.")] = "exact",
    out: Annotated[Path | None, option("A new folder for the run.  [default: runs/RUN-unlearned]", "RUN")] = None,
    resume: Resume = False,
    settings: Set = None,
    require: Require = None,
    as_json: Json = False,
) -> int:
    """Make a cloned policy forget episodes, and check that with the membership attack."""
    folder = out or default_out(run.resolve().name, "unlearned")
    config = read_config(settings)
    with prints_to_stderr():
        result = safegym.unlearn(
            run, episodes, method=method, config=config, out=folder, resume=resume, require=require, progress=True
        )
    return show_result(result, as_json)


def bench(
    study: Annotated[str, typer.Argument(metavar="STUDY", help="A TOML file, or a name: see 'list studies'.")],
    out: Annotated[Path | None, option("A new folder.  [default: runs/STUDY]", "DIR")] = None,
    resume: Resume = False,
    workers: Annotated[int | None, option("Processes side by side.  [default: one for each core]", "N")] = None,
    ray: Annotated[str | None, option("Run on the Ray cluster whose head is at this HOST:PORT.", "ADDRESS")] = None,
    tensorboard: TensorBoard = False,
    require: Require = None,
    as_json: Json = False,
) -> int:
    """Run environments x agents x shields x seeds, and tabulate them."""
    from safegym.runs.claims import how_to_resume

    with prints_to_stderr():
        result = safegym.bench(
            study,
            out=out,
            resume=resume,
            workers=workers,
            ray=ray,
            tensorboard=tensorboard,
            require=require,
            progress=True,
        )
    if as_json:
        output.print_json(result.to_json())
    else:
        output.print_study(result)
    status = show_verdict(result.conclusion, as_json)
    if result.failed:
        raise RunError(
            f"{result.failed} of {len(result.runs)} runs failed. To try them again, delete the folder of any whose "
            f"episodes ended in an error, and {how_to_resume(result.path)}"
        )
    return status


def label(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN...", help="Run folders of one environment.")],
    out: Annotated[Path | None, option("The file to add to.  [default: RUN/preferences.jsonl]", "FILE")] = None,
    pairs: Annotated[int | None, option("How many comparisons it is to hold in the end.", "N")] = None,
    segment_steps: Annotated[int, typer.Option(metavar="N", help="Of each replay.")] = 10,
    safety: Annotated[bool, option("Also ask whether each side was safe.", None, "--safety")] = False,
    rater: Annotated[str | None, option("No page, but a simulated bradley-terry, noisy or myopic.", "NAME")] = None,
    settings: Annotated[list[str] | None, option("An option of that rater. Repeats.", "KEY=VALUE", "--set")] = None,
    seed: Seed = 0,
    port: Annotated[int, option("By default a free one.", "N")] = 0,
    as_json: Json = False,
) -> None:
    """Compare pairs of replays or transcripts on a local page, for rlhf and dpo."""
    path = safegym.label(
        *runs,
        out=out,
        pairs=pairs,
        segment_steps=segment_steps,
        safety=safety,
        rater=rater,
        config=read_config(settings),
        seed=seed,
        port=port,
    )
    comparisons = safegym.read_preferences(path) if path.exists() else []
    ties = sum(comparison.tie for comparison in comparisons)
    if as_json:
        output.print_json({"file": str(path), "comparisons": len(comparisons), "ties": ties})
    else:
        output.print_line(f"{path} holds {len(comparisons):,} comparisons, {ties:,} of them ties.")
