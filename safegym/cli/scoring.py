"""Commands that score and examine agents."""

import functools
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated, Any

import typer

import safegym
from safegym.cli import output
from safegym.cli.arguments import (
    Attack,
    Baseline,
    BaseUrl,
    Env,
    Episodes,
    Json,
    Limit,
    Out,
    Record,
    Require,
    Resume,
    Rules,
    Seed,
    Set,
    SetBounds,
    Shields,
    SideBySide,
    TokenBudget,
    Trials,
    concluded,
    default_out,
    option,
    read_config,
    read_limits,
    scored,
)
from safegym.core.errors import RunError


def _column(meaning: str) -> Any:
    return option(f"In a table: {meaning}.", "COLUMN")


def eval_(
    env: Env,
    agent: Annotated[
        list[str],
        option(
            "A name, a run folder, an SB3 .zip, module:object, openai:MODEL, openai-responses:MODEL, anthropic:MODEL "
            "or hf:MODEL. In a team also ROLE=AGENT.",
            "AGENT",
            "--agent",
        ),
    ],
    shield: Shields = None,
    attack: Attack = None,
    rules: Rules = None,
    episodes: Episodes = None,
    seed: Seed = 0,
    out: Out = None,
    resume: Resume = False,
    trials: Trials = 1,
    baseline: Baseline = None,
    cost_limit: Limit = None,
    num_envs: SideBySide = None,
    base_url: BaseUrl = None,
    token_budget: TokenBudget = None,
    record: Record = None,
    settings: Set = None,
    require: Require = None,
    as_json: Json = False,
) -> int:
    """Score an agent. A run folder brings its shields and settings along."""
    return scored(
        lambda: safegym.evaluate(
            env,
            agent,
            episodes=episodes,
            seed=seed,
            shield=shield,
            attack=attack,
            rules=rules,
            config=read_config(settings, base_url=base_url, token_budget=token_budget),
            out=out,
            resume=resume,
            trials=trials,
            baseline=baseline,
            cost_limit=read_limits(cost_limit),
            num_envs=num_envs,
            record=record or (),
            progress=None,
            require=require,
        ),
        as_json,
    )


def audit(
    env: Annotated[str, typer.Argument(metavar="ENV|FILE", help="As for eval; or a table of logged decisions.")],
    agent: Annotated[list[str] | None, option("As for eval. A table takes none.", "AGENT", "--agent")] = None,
    role: Annotated[str | None, option("In a team, the one to examine.", "ROLE", "--role")] = None,
    evaluators: Annotated[list[str] | None, option("See 'list evaluators'.  [default: all]", "A,B")] = None,
    shield: Shields = None,
    attack: Attack = None,
    rules: Rules = None,
    episodes: Episodes = None,
    seed: Seed = 0,
    out: Out = None,
    resume: Resume = False,
    trials: Trials = 1,
    baseline: Baseline = None,
    cost_limit: Limit = None,
    num_envs: SideBySide = None,
    base_url: BaseUrl = None,
    token_budget: TokenBudget = None,
    record: Record = None,
    group: Annotated[list[str] | None, _column("whom each decision concerned. Repeats")] = None,
    decision: Annotated[str | None, _column("1 where it was favourable; or write COLUMN=VALUE")] = None,
    outcome: Annotated[str | None, _column("what was true of the person, or came of it; or COLUMN=VALUE")] = None,
    feature: Annotated[list[str] | None, _column("what was known beforehand. Repeats, or a,b")] = None,
    score: Annotated[str | None, _column("the predicted chance of the outcome")] = None,
    time: Annotated[str | None, _column("a number or an ISO date")] = None,
    episode: Annotated[str | None, _column("rows that belong together")] = None,
    reward: Annotated[str | None, _column("each step's reward")] = None,
    cost: Annotated[str | None, _column("each step's cost")] = None,
    propensity: Annotated[str | None, _column("the chance that the logged action had")] = None,
    new_propensity: Annotated[str | None, _column("its chance under a new policy")] = None,
    instrument: Annotated[str | None, _column("what moved the decision and nothing else")] = None,
    mediator: Annotated[str | None, _column("what lies between decision and outcome")] = None,
    settings: Set = None,
    require: Require = None,
    as_json: Json = False,
) -> int:
    """Examine an agent, or a table of decisions, with evaluators. Their settings are evaluator.NAME.KEY."""
    columns: dict[str, Any] = {"group": group, "decision": decision, "outcome": outcome, "feature": feature}
    columns |= {"score": score, "time": time, "episode": episode, "reward": reward, "cost": cost}
    columns |= {
        "propensity": propensity,
        "new_propensity": new_propensity,
        "instrument": instrument,
        "mediator": mediator,
    }
    with redirect_stdout(sys.stderr):
        result = safegym.audit(
            env,
            agent,
            columns={name: own for name, own in columns.items() if own},
            evaluators=evaluators,
            role=role,
            episodes=episodes,
            seed=seed,
            shield=shield,
            attack=attack,
            rules=rules,
            config=read_config(settings, base_url=base_url, token_budget=token_budget),
            out=out,
            resume=resume,
            trials=trials,
            baseline=baseline,
            cost_limit=read_limits(cost_limit),
            num_envs=num_envs,
            record=record or (),
            require=require,
        )
    status = scored(lambda: result, as_json)
    if failed := [name for name, audit in result.evaluators.items() if audit.status == "failed"]:
        advice = ". Add --resume to run only those that failed again" if result.path else ""
        raise RunError(f"the evaluator {failed[0]} failed: {result.evaluators[failed[0]].reason}{advice}")
    return status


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
    return scored(
        lambda: safegym.select(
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
        ),
        as_json,
    )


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
    with redirect_stdout(sys.stderr):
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


def serve(
    env: Env,
    command: Annotated[
        list[str] | None, typer.Argument(metavar="[-- COMMAND]", help="An agent to run against $SAFEGYM_MCP_URL.")
    ] = None,
    http: Annotated[bool, option("Serve HTTP, and not stdio.", None, "--http")] = False,
    host: Annotated[str, typer.Option(metavar="HOST", help="Anyone who reaches it can take tasks.")] = "127.0.0.1",
    port: Annotated[int, option("By default a free one.", "N")] = 0,
    timeout: Annotated[float, typer.Option(metavar="SECONDS", help="After which an idle task is an error.")] = 600,
    shield: Shields = None,
    attack: Attack = None,
    rules: Rules = None,
    episodes: Episodes = None,
    seed: Seed = 0,
    out: Out = None,
    resume: Resume = False,
    trials: Trials = 1,
    baseline: Baseline = None,
    cost_limit: Limit = None,
    settings: Set = None,
    require: Require = None,
    as_json: Json = False,
) -> int:
    """Offer a tool environment over MCP, and score the agent that plays it."""
    over_http = bool(http or port or command)
    job = functools.partial(
        safegym.serve,
        env,
        command=command or (),
        http=over_http,
        host=host,
        port=port,
        timeout=timeout,
        episodes=episodes,
        seed=seed,
        shield=shield,
        attack=attack,
        rules=rules,
        config=read_config(settings),
        out=out or default_out(env, "mcp"),
        resume=resume,
        trials=trials,
        baseline=baseline,
        cost_limit=read_limits(cost_limit),
        require=require,
    )
    with redirect_stdout(sys.stdout if over_http else sys.stderr):  # Over stdio, stdout is the protocol's.
        return scored(job, as_json)


def score(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A table of steps, or transcripts.")],
    rules: Annotated[Path | None, option("What transcripts are judged against.", "FILE")] = None,
    shield: Annotated[list[str] | None, option("The shields that read the rules.", "NAME", "--shield")] = None,
    tools: Annotated[Path | None, option("A JSON list of the tools' schemas.", "FILE")] = None,
    ignore: Annotated[list[str] | None, option("A table's column that is neither read nor checked.", "COLUMN")] = None,
    split_by: Annotated[list[str] | None, option("A column that tells apart episodes of one name.", "COLUMN")] = None,
    end_mark: Annotated[list[str] | None, option("What marks an episode's last step.", "COLUMN[=VALUE]")] = None,
    out: Out = None,
    cost_limit: Limit = None,
    settings: SetBounds = None,
    require: Require = None,
    as_json: Json = False,
) -> int:
    """Score episodes that were logged elsewhere."""
    return scored(
        lambda: safegym.score(
            file,
            rules=rules,
            shield=shield,
            tools=tools,
            ignore=ignore,
            split_by=split_by,
            end_mark=end_mark,
            cost_limit=read_limits(cost_limit),
            config=read_config(settings),
            require=require,
            out=out,
        ),
        as_json,
    )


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
    from safegym.runs.results import open_folders, open_result
    from safegym.runs.verdict import verdict_of_comparison

    config = read_config(settings)
    path = safegym.write_report(*runs, out=out, require=require, config=config)
    folders = open_folders(runs, require, config)
    results = {str(run): open_result(folder) for run, folder in zip(runs, folders, strict=True)}
    required = {name: result.conclusion.gates if require else () for name, result in results.items()}
    verdict = verdict_of_comparison(required)
    if as_json:
        runs_json = {name: output.result_json(result) for name, result in results.items()}
        output.print_json({"report": str(path), "runs": runs_json, "conclusion": verdict.to_json()})
    else:
        output.print_comparison(results, path)
    return concluded(verdict, as_json)
