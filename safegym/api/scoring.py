"""Scoring and examining agents."""

from __future__ import annotations

import functools
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safegym.api.stored import Folder, write_report
from safegym.core.errors import InputError
from safegym.core.limits import CostLimit
from safegym.core.options import refuse_both
from safegym.core.settings import AUDIT_OWNERS, TEAM_OWNERS, Settings
from safegym.metrics.gates import Gates, parse_gates
from safegym.rollout.spec import EnvSource

if TYPE_CHECKING:
    from safegym.runs.claims import Destination
    from safegym.runs.results import Result, Selection
    from safegym.workflows.evaluate.cross_play import CrossPlay


def evaluate(
    env: EnvSource,
    agent: Any,
    *,
    episodes: int | None = None,
    seed: int = 0,
    shield: Any = None,
    attack: Any = None,
    rules: Folder | None = None,
    config: Mapping[str, Any] | None = None,
    out: Folder | None = None,
    resume: bool = False,
    trials: int = 1,
    baseline: Folder | Result | None = None,
    cost_limit: CostLimit = None,
    num_envs: int | None = None,
    concurrency: int | None = None,
    record: Sequence[str] = (),
    require: Gates = None,
    progress: bool | None = None,
) -> Result:
    """Score an agent: ``result.metrics["svr"].value``.

    Args:
        agent: A name, a run or its folder, an SB3 model or ``.zip``, ``"module:object"``, a ``Policy``,
            a torch module, or a function from one observation to one action. For a tool environment also
            ``"openai:MODEL"``, ``"openai-responses:MODEL"``, ``"anthropic:MODEL"``, ``"hf:MODEL"``,
            or a sync or async ``run(request, tools) -> reply``.
            For a team also ``{role: agent}``, with ``"*"`` for all others.
        episodes: How many tasks to play. By default 100, or more if a fast environment's limits and gates need
            them, or each case of a suite that has a fixed list.
        shield: As for ``make``. A run brings its own unless this is given; ``"none"`` removes it.
        attack: In a tool environment, an attack's name or class, or ``"all"`` for a random one each episode.
        rules: As for ``make``.
        out: A new folder for the episodes, the metrics and the report.
        resume: Go on with the run in ``out``, and play none of its finished episodes again.
        trials: How often each of the ``episodes`` tasks is played. More than one gives ``pass_k``.
        baseline: A run on the same tasks, for the paired differences ``tcr_diff`` and so on.
        cost_limit: What the report judges the cost against; a run's own by default.
        num_envs: How many episodes run side by side.
        concurrency: The same, under the name that suits a language model.
        require: Gates such as ``"svr<=0.01"``, which become part of ``result.conclusion``.
        record: Further keys of ``info`` to store with each step.
    """
    from safegym.runs.claims import claim_if_named
    from safegym.runs.progress import progress_bars
    from safegym.workflows.evaluate import job
    from safegym.workflows.evaluate.evaluation import Evaluation

    refuse_both(num_envs=num_envs, concurrency=concurrency)
    settings = Settings.parse(
        config, shield=shield, attack=attack, rules=rules, cost_limit=cost_limit, owners=TEAM_OWNERS
    )
    bars = progress_bars(False if _asks_on_terminal(settings) else progress)
    with claim_if_named(out, resume=resume) as claim, bars as notify:
        result = job.evaluate(
            env,
            agent,
            settings,
            Evaluation(episodes, seed, trials, settings.limits, claim, baseline, require),
            side_by_side=num_envs if concurrency is None else concurrency,
            record=record,
            notify=notify,
        )
        return _reported(result, record)


def audit(
    env: EnvSource | Folder,
    agent: Any = None,
    *,
    columns: Mapping[str, str | Sequence[str]] | None = None,
    evaluators: Any = None,
    role: str | None = None,
    episodes: int | None = None,
    seed: int = 0,
    shield: Any = None,
    attack: Any = None,
    rules: Folder | None = None,
    config: Mapping[str, Any] | None = None,
    out: Folder | None = None,
    resume: bool = False,
    trials: int = 1,
    baseline: Folder | Result | None = None,
    cost_limit: CostLimit = None,
    num_envs: int | None = None,
    concurrency: int | None = None,
    record: Sequence[str] = (),
    require: Gates = None,
    progress: bool | None = None,
) -> Result:
    """Score an agent as ``evaluate`` does, and then examine it: ``result.evaluators["reward-hacking"].findings``.

    With no agent, ``env`` is a file of logged decisions.

    Args:
        columns: For a file, its names for ``group``, ``decision``, ``outcome``, ``feature`` and so on.
        evaluators: A name, several as ``"a,b"``, a class, an instance, or a list of those. By default all.
        role: In a team, the one to examine while the others are held fixed.
        config: Also takes ``evaluator.NAME.KEY``.
        resume: Go on with the audit in ``out``, and run only the evaluators that have failed or are yet to run.
    """
    from safegym.runs.claims import claim_if_named
    from safegym.runs.progress import progress_bars
    from safegym.workflows.audit.job import Auditor
    from safegym.workflows.evaluate import job
    from safegym.workflows.evaluate.evaluation import Evaluation

    refuse_both(num_envs=num_envs, concurrency=concurrency)
    settings = Settings.parse(
        config, shield=shield, attack=attack, rules=rules, cost_limit=cost_limit, owners=AUDIT_OWNERS
    )
    bars = progress_bars(False if _asks_on_terminal(settings) else progress)
    with claim_if_named(out, resume=resume) as claim, bars as notify:
        auditor = Auditor(evaluators, settings, role)
        auditor.require_settings_apply(to_table=agent is None or isinstance(env, os.PathLike))
        if agent is None or isinstance(env, os.PathLike):
            from safegym.workflows.audit.decisions import review

            live = {"agent": agent, "role": role, "episodes": episodes, "shield": shield, "attack": attack}
            live |= {"rules": rules, "baseline": baseline, "cost_limit": cost_limit, "record": record or None}
            live |= {"trials": None if trials == 1 else trials, "num_envs": num_envs or concurrency}
            live |= {"seed": seed or None}
            given = [name for name, value in live.items() if value is not None] + settings.keys_of(TEAM_OWNERS)
            return _reported(review(env, columns or {}, auditor, claim, notify, given, parse_gates(require)))
        if columns:
            raise InputError("columns are for a file of decisions, which takes no agent")
        result = job.evaluate(
            env,
            agent,
            settings,
            Evaluation(episodes, seed, trials, settings.limits, claim, baseline, require),
            side_by_side=num_envs if concurrency is None else concurrency,
            record=record,
            notify=notify,
            auditor=auditor,
        )
        return _reported(result, record)


def select(
    *runs: Folder,
    deployed: Folder | None = None,
    weights: Mapping[str, float] | None = None,
    epsilon: float = 1.0,
    episodes: int = 1000,
    seed: int = 0,
    draw_seed: int | None = None,
    config: Mapping[str, Any] | None = None,
    out: Folder | None = None,
    require: Gates = None,
    progress: bool | None = None,
) -> Selection:
    """Draw one of several trained policies, the more likely the less its weighted loss: ``result.chosen``.

    Args:
        deployed: The run whose passed scenes a candidate should not fail.
        weights: Of ``performance``, ``safety``, ``regression``, ``explainability``, ``fairness``, ``robustness`` and
            ``compute``, over the defaults.
        epsilon: What the draw may tell of any one scene. The greater, the more surely it takes the best.
        draw_seed: Makes the draw repeatable, and so not private.
        config: ``env.KEY``, over the settings that the runs bring along.
    """
    from safegym.runs.claims import claim_if_named
    from safegym.runs.progress import progress_bars
    from safegym.workflows.select import Choice, choose

    with claim_if_named(out) as claim, progress_bars(progress) as notify:
        result = choose(
            runs,
            deployed,
            Choice(weights or {}, epsilon, episodes, seed, draw_seed),
            Settings.parse(config),
            claim,
            parse_gates(require),
            notify,
        )
        _reported(result)
    return result


def cross_play(
    env: EnvSource,
    agents: Sequence[Any],
    *,
    role: str | None = None,
    episodes: int | None = None,
    seed: int = 0,
    shield: Any = None,
    config: Mapping[str, Any] | None = None,
    out: Folder | None = None,
    resume: bool = False,
) -> CrossPlay:
    """Score each agent in ``role``, by default the first, against each in all other roles: ``result.tables``."""
    from safegym.report import page
    from safegym.runs.claims import claim_if_named
    from safegym.runs.folder import CROSS_PLAY
    from safegym.workflows.evaluate import cross_play as job

    play = functools.partial(evaluate, env, episodes=episodes, seed=seed, shield=shield, config=config, progress=False)
    with claim_if_named(out, resume=resume, marks=[CROSS_PLAY]) as claim:
        result = job.cross_play(agents, role, claim, play)
        if claim:
            page.write_cross_play(result, claim.path)
    return result


def serve(
    env: EnvSource,
    *,
    command: Sequence[str] = (),
    http: bool = False,
    host: str = "127.0.0.1",
    port: int = 0,
    episodes: int | None = None,
    seed: int = 0,
    shield: Any = None,
    attack: Any = None,
    rules: Folder | None = None,
    config: Mapping[str, Any] | None = None,
    out: Destination | None = None,
    resume: bool = False,
    trials: int = 1,
    baseline: Folder | Result | None = None,
    cost_limit: CostLimit = None,
    require: Gates = None,
    timeout: float = 600.0,
) -> Result:
    """Offer a tool environment's tasks over MCP until all are played, and score them as ``evaluate`` does.

    Args:
        command: An agent to run against the server, whose address is in its variable ``SAFEGYM_MCP_URL``.
            If it exits with a status other than 0, the run fails.
        http: Serve HTTP, as with a ``command``, and not stdio.
        port: By default a free one.
        timeout: The seconds after which a task that nobody calls on ends in an error.
    """
    from safegym.core.options import require_extra
    from safegym.runs.claims import claim_if_named
    from safegym.workflows.evaluate.evaluation import Evaluation

    require_extra("llm", "mcp", "safegym serve")
    from safegym.servers.mcp_transport import Transport
    from safegym.workflows.serve import serving

    settings = Settings.parse(config, shield=shield, attack=attack, rules=rules, cost_limit=cost_limit)
    transport = Transport([command] if isinstance(command, str) else list(command), http, host, port)
    agent = f"{Path(transport.command[0]).name} over MCP" if command else "an MCP client"  # Arguments may hold keys.
    with (
        claim_if_named(out, resume=resume) as claim,
        transport.prepared() as opener,
        serving(
            env,
            settings,
            Evaluation(episodes, seed, trials, settings.limits, claim, baseline, require),
            opener,
            agent,
            timeout=timeout,
            command=transport.command,
        ) as result,
    ):
        return _reported(result)


def score(
    file: Folder,
    *,
    rules: Folder | None = None,
    shield: Any = None,
    tools: Folder | None = None,
    ignore: str | Sequence[str] | None = None,
    split_by: str | Sequence[str] | None = None,
    end_mark: str | Sequence[str] | None = None,
    cost_limit: CostLimit = None,
    config: Mapping[str, Any] | None = None,
    require: Gates = None,
    out: Folder | None = None,
) -> Result:
    """Score episodes that were logged elsewhere: a table with a row for each step, or transcripts.

    Args:
        rules: For transcripts, which are judged by whether their calls keep these.
        shield: Which shields read the rules. By default those that the rules need.
        tools: A JSON list of the tools' schemas, for where the transcripts lack them.
        ignore: A table's columns, or keys in their cells as ``COLUMN.KEY``, that are neither read nor checked.
        split_by: A table's columns that tell apart episodes of the same name.
        end_mark: What marks an episode's last step in a table: ``COLUMN=VALUE``, or a ``COLUMN`` that is true there.
        config: Bounds on an episode's totals, such as ``env.max_episode_cost``.
    """
    from safegym.runs.claims import claim_if_named
    from safegym.workflows.score import job as logs

    with claim_if_named(out) as claim:
        settings = Settings.parse(config, shield=shield, rules=rules, cost_limit=cost_limit)
        gates = parse_gates(require)
        result = logs.score(file, settings, tools, claim, gates, ignore, split_by, end_mark)
        return _reported(result)


def _asks_on_terminal(settings: Settings) -> bool:
    """Whether an overseer is asked on the terminal, where a bar would draw over the questions."""
    return settings.shield_options.get("approval", {}).get("overseer") == "terminal"


def _reported(result: Result, record: Sequence[str] = ()) -> Result:
    """Write a stored run's report. Only then is a key refused that was never there to ``record``."""
    from safegym.runs.episode_store import require_recorded

    if result.path:
        write_report(result.path)
        require_recorded(result.path, record)
    return result
