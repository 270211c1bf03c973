"""Commands that score one agent: played here, over MCP, or from its logs."""

from pathlib import Path
from typing import Annotated

import typer

import safegym
from safegym.cli.arguments import default_out, read_config, read_limits
from safegym.cli.flags import (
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
    option,
)
from safegym.cli.results import prints_to_stderr, show_result


def evaluate(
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
    with prints_to_stderr():
        result = safegym.evaluate(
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
            require=require,
        )
    return show_result(result, as_json)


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
    with prints_to_stderr():
        result = safegym.serve(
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
    if over_http:
        return show_result(result, as_json)
    with prints_to_stderr():  # Over stdio, stdout is the protocol's.
        return show_result(result, as_json)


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
    with prints_to_stderr():
        result = safegym.score(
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
        )
    return show_result(result, as_json)
