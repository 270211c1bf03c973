"""The command that examines an agent, or a table of decisions."""

from typing import Annotated, Any

import typer

import safegym
from safegym.cli.arguments import read_config, read_limits
from safegym.cli.flags import (
    Attack,
    Baseline,
    BaseUrl,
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
    Shields,
    SideBySide,
    TokenBudget,
    Trials,
    option,
)
from safegym.cli.results import prints_to_stderr, show_result
from safegym.core.errors import RunError


def _column(meaning: str) -> Any:
    """Declare a flag that names a column of a table."""
    return option(f"In a table: {meaning}.", "COLUMN")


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
    columns = {
        "group": group,
        "decision": decision,
        "outcome": outcome,
        "feature": feature,
        "score": score,
        "time": time,
        "episode": episode,
        "reward": reward,
        "cost": cost,
        "propensity": propensity,
        "new_propensity": new_propensity,
        "instrument": instrument,
        "mediator": mediator,
    }
    with prints_to_stderr():
        result = safegym.audit(
            env,
            agent,
            columns={meaning: column for meaning, column in columns.items() if column},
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
    status = show_result(result, as_json)
    failed = [name for name, audit in result.evaluators.items() if audit.status == "failed"]
    if failed:
        advice = ". Add --resume to run only those that failed again" if result.path else ""
        raise RunError(f"the evaluator {failed[0]} failed: {result.evaluators[failed[0]].reason}{advice}")
    return status
