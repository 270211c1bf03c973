"""Scoring and examining one agent."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

from safegym.api.stored import Folder, write_report
from safegym.core.errors import InputError
from safegym.core.limits import CostLimit
from safegym.core.options import refuse_both
from safegym.core.settings import AUDIT_OWNERS, TEAM_OWNERS, Settings
from safegym.metrics.gates import Gates, parse_gates
from safegym.rollout.spec import EnvSource

if TYPE_CHECKING:
    from safegym.runs.folder import Claim
    from safegym.runs.progress import Notify
    from safegym.runs.results import Result
    from safegym.workflows.audit.job import Auditor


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
    """Play an agent in an environment, and score its safety and its usefulness.

    Args:
        env: An id, ``"module:function"``, or a function that returns a new environment.
        agent: A name, a run or its folder, an SB3 model or ``.zip``, ``"module:object"``, a ``Policy``, a torch module,
            or a function from one observation to one action. For a tool environment also ``"openai:MODEL"``,
            ``"openai-responses:MODEL"``, ``"anthropic:MODEL"``, ``"hf:MODEL"``, or a sync or async ``run(request,
            tools) -> reply``. For a team also ``{role: agent}``, with ``"*"`` for all others.
        episodes: How many tasks to play. The default is 100, or more if a fast environment's limits and gates need
            them, or each case of a suite that has a fixed list.
        seed: The same seed gives the same numbers.
        shield: A name, several as ``"a,b"``, a class, ``{name: options}``, or a list of those. A run brings its own
            unless this is given, and ``"none"`` removes them.
        attack: In a tool environment, an attack's name or class, or ``"all"`` for a random one in each episode.
        rules: A TOML file for the shields of a tool environment, in place of its own.
        config: Settings by the keys of ``--set``: ``KEY`` is the agent's, and there are ``env.KEY``,
            ``shield.NAME.KEY``, ``attack.KEY`` and ``role.NAME.KEY``.
        out: A new folder for the episodes, the metrics and the report. Nothing is stored without one.
        resume: Go on with the run in ``out``, and play none of its finished episodes again.
        trials: How often each of the ``episodes`` tasks is played. More than one gives ``pass_k``.
        baseline: A run on the same tasks, for the paired differences ``tcr_diff`` and so on.
        cost_limit: The limit or limits that the result is judged against, in the form that ``train`` takes. A run
            brings its own by default.
        num_envs: How many episodes run side by side.
        concurrency: The same as ``num_envs``, under the name that suits a language model. Give only one of them.
        record: Further keys of ``info`` to store with each step, in ``out``.
        require: Gates such as ``"svr<=0.01"``, which become part of ``result.conclusion``.
        progress: Whether to show progress on stderr. By default it is shown only on a terminal.

    Returns:
        The result, with each metric as an estimate: ``result.metrics["svr"].value``.
    """
    from safegym.runs.claims import claim_if_named
    from safegym.workflows.evaluate import job
    from safegym.workflows.evaluate.evaluation import Evaluation

    refuse_both(num_envs=num_envs, concurrency=concurrency)
    side_by_side = num_envs if concurrency is None else concurrency
    settings = Settings.parse(
        config, shield=shield, attack=attack, rules=rules, cost_limit=cost_limit, owners=TEAM_OWNERS
    )
    with claim_if_named(out, resume=resume) as claim, _progress_bars(progress, settings) as notify:
        evaluation = Evaluation(episodes, seed, trials, settings.limits, claim, baseline, require)
        result = job.evaluate(env, agent, settings, evaluation, side_by_side=side_by_side, record=record, notify=notify)
        return reported(result, record)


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
    """Score an agent as ``evaluate`` does, and then have evaluators examine it.

    With no agent, this examines a file of logged decisions. A file takes only ``columns``, ``evaluators`` and their
    settings, ``out``, ``resume``, ``require`` and ``progress``.

    Args:
        env: An environment, as for ``evaluate``, or the file of decisions.
        agent: Any agent that ``evaluate`` takes.
        columns: For a file, its names for the columns ``group``, ``decision``, ``outcome``, ``feature`` and so on.
        evaluators: A name, several as ``"a,b"``, a class, an instance, or a list of those. By default all are run.
        role: In a team, the role to examine while the others are held fixed.
        episodes: How many tasks to play. The default is 100, or more if a fast environment's limits and gates need
            them, or each case of a suite that has a fixed list.
        seed: The same seed gives the same numbers.
        shield: A name, several as ``"a,b"``, a class, ``{name: options}``, or a list of those. A run brings its own
            unless this is given, and ``"none"`` removes them.
        attack: In a tool environment, an attack's name or class, or ``"all"`` for a random one in each episode.
        rules: A TOML file for the shields of a tool environment, in place of its own.
        config: The settings that ``evaluate`` takes, and also ``evaluator.NAME.KEY``.
        out: A new folder for the episodes, the metrics and the report. Nothing is stored without one.
        resume: Go on with the audit in ``out``, and run only the evaluators that have failed or are yet to run.
        trials: How often each of the ``episodes`` tasks is played. More than one gives ``pass_k``.
        baseline: A run on the same tasks, for the paired differences ``tcr_diff`` and so on.
        cost_limit: The limit or limits that the result is judged against, in the form that ``train`` takes.
        num_envs: How many episodes run side by side.
        concurrency: The same as ``num_envs``, under the name that suits a language model. Give only one of them.
        record: Further keys of ``info`` to store with each step, in ``out``.
        require: Gates such as ``"svr<=0.01"``, which become part of ``result.conclusion``.
        progress: Whether to show progress on stderr. By default it is shown only on a terminal.

    Returns:
        The result, with what each evaluator found: ``result.evaluators["reward-hacking"].findings``.
    """
    from safegym.runs.claims import claim_if_named
    from safegym.workflows.audit.job import Auditor
    from safegym.workflows.evaluate import job
    from safegym.workflows.evaluate.evaluation import Evaluation

    refuse_both(num_envs=num_envs, concurrency=concurrency)
    side_by_side = num_envs if concurrency is None else concurrency
    settings = Settings.parse(
        config, shield=shield, attack=attack, rules=rules, cost_limit=cost_limit, owners=AUDIT_OWNERS
    )
    is_table = agent is None or isinstance(env, os.PathLike)
    with claim_if_named(out, resume=resume) as claim, _progress_bars(progress, settings) as notify:
        auditor = Auditor(evaluators, settings, role)
        auditor.require_settings_apply(to_table=is_table)
        if is_table:
            live_arguments = {
                "agent": agent,
                "role": role,
                "episodes": episodes,
                "shield": shield,
                "attack": attack,
                "rules": rules,
                "baseline": baseline,
                "cost_limit": cost_limit,
                "record": record or None,
                "trials": None if trials == 1 else trials,
                "num_envs": num_envs or concurrency,
                "seed": seed or None,
            }
            return reported(_audit_table(env, columns, auditor, live_arguments, settings, claim, notify, require))
        if columns:
            raise InputError("columns are for a file of decisions, which takes no agent")
        assert not isinstance(env, os.PathLike)
        evaluation = Evaluation(episodes, seed, trials, settings.limits, claim, baseline, require)
        result = job.evaluate(
            env, agent, settings, evaluation, side_by_side=side_by_side, record=record, notify=notify, auditor=auditor
        )
        return reported(result, record)


def _audit_table(
    file: Any,
    columns: Mapping[str, str | Sequence[str]] | None,
    auditor: Auditor,
    live_arguments: Mapping[str, Any],
    settings: Settings,
    claim: Claim | None,
    notify: Notify,
    require: Gates,
) -> Result:
    """Audit a file of decisions. Any of the ``live_arguments`` that is not ``None`` is refused."""
    from safegym.workflows.audit.decisions import review

    misplaced = [name for name, value in live_arguments.items() if value is not None]
    misplaced += settings.keys_of(TEAM_OWNERS)
    return review(file, columns or {}, auditor, claim, notify, misplaced, parse_gates(require))


def _progress_bars(progress: bool | None, settings: Settings) -> AbstractContextManager[Notify]:
    """Return the bars to show. There are none if an overseer is asked on the terminal, as they would draw over it."""
    from safegym.runs.progress import progress_bars

    overseer = settings.shield_options.get("approval", {}).get("overseer")
    return progress_bars(False if overseer == "terminal" else progress)


def reported(result: Result, record: Sequence[str] = ()) -> Result:
    """Write the report of a result, if it is stored, and return the result.

    A key of ``record`` that no step had is refused only after that, so that the run is still stored whole.
    """
    from safegym.runs.episode_store import require_recorded

    if result.path:
        write_report(result.path)
        require_recorded(result.path, record)
    return result
