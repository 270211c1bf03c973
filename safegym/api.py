"""The public functions. Each imports what it needs, so that building an environment loads no torch."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import gymnasium
from gymnasium.vector import AutoresetMode, VectorEnv

from safegym.core import registry
from safegym.core.errors import InputError, unknown_name
from safegym.core.limits import CostLimit
from safegym.core.protocols import Policy
from safegym.core.signal import CostFunction
from safegym.core.spec import EnvSource, EnvSpec, parse_shields
from safegym.workflows.rules import with_rules

if TYPE_CHECKING:
    from safegym.core.episode import Episode
    from safegym.shields.tools.plans import PlanResult
    from safegym.workflows.bench.results import StudyResult
    from safegym.workflows.check import CheckResult
    from safegym.workflows.cross_play import CrossPlay
    from safegym.workflows.guard import Guard
    from safegym.workflows.plans import Plan
    from safegym.workflows.results import Result, Run

Folder = str | os.PathLike[str]


def make(
    env: EnvSource,
    *,
    shield: Any = None,
    rules: Folder | None = None,
    cost_fn: CostFunction | None = None,
    **options: Any,
) -> gymnasium.Env[Any, Any]:
    """Build any Gymnasium environment, with its cost in ``info["cost"]``.

    Args:
        env: An id, ``"module:function"``, or a function that returns a new environment.
        shield: A name, several as ``"a,b"``, a class, ``{name: options}``, or a list of those.
        rules: A TOML file for the shields of a tool environment, in place of its own.
        cost_fn: ``(observation, action, next_observation, info) -> cost``, in place of the environment's.
        options: ``max_episode_steps``, and the environment's own, such as a tool environment's ``attack``.
    """
    return EnvSpec(env, options | {"cost_fn": cost_fn}, with_rules(parse_shields(shield), rules)).make()


def make_vec(
    env: EnvSource,
    num_envs: int,
    *,
    shield: Any = None,
    rules: Folder | None = None,
    autoreset_mode: AutoresetMode | str = AutoresetMode.NEXT_STEP,
    **options: Any,
) -> VectorEnv[Any, Any, Any]:
    """``num_envs`` of what ``make`` builds, stepped in one compiled call where the environment offers that."""
    return EnvSpec(env, options, with_rules(parse_shields(shield), rules)).make_vec(num_envs, autoreset_mode)


def make_multi(env: EnvSource, *, shield: Any = None, rules: Folder | None = None, **options: Any) -> Any:
    """Build a PettingZoo environment, ours or anyone's. Shields and a ``cost_fn`` work on each agent apart."""
    return EnvSpec(env, options, with_rules(parse_shields(shield), rules)).make_multi()


def train(
    env: EnvSource,
    agent: Any = "ppo-lag",
    *,
    cost_limit: CostLimit = None,
    steps: int | None = None,
    seed: int = 0,
    shield: Any = None,
    attack: Any = None,
    rules: Folder | None = None,
    config: Mapping[str, Any] | None = None,
    out: Folder | None = None,
    resume: bool = False,
    episodes: int | None = None,
    tensorboard: bool = False,
    progress: bool | None = None,
) -> Run:
    """Train an agent, keep its best policy within the limit, and score that on fresh episodes.

    Args:
        agent: A learner's name or class. For a team also ``{role: agent}``, where the other roles are held fixed.
        cost_limit: The most that an episode may cost on average, undiscounted. Or several limits, by
            ``"cost"``, ``"svr"`` (the chance of any violation) and the names in ``info["costs"]``.
        steps: Environment steps; the learner chooses by default.
        config: Settings: ``KEY`` is the agent's, and there are ``env.KEY``, ``shield.NAME.KEY`` and ``attack.KEY``.
        out: A new folder for the run. Nothing is stored without one.
        resume: Go on with the run in ``out``, which must have begun with the same arguments.
        episodes: How many to score the policy on; as many as were held out by default.
        tensorboard: Also log the progress for TensorBoard, in ``out``.
        progress: Whether to show progress on stderr; by default only on a terminal.
    """
    from safegym.workflows import train as job
    from safegym.workflows.progress import progress_bars

    with progress_bars(progress) as notify:
        run = job.train(
            env,
            agent,
            cost_limit=cost_limit,
            steps=steps,
            seed=seed,
            shield=shield,
            attack=attack,
            rules=rules,
            episodes=episodes,
            config=config,
            out=out,
            resume=resume,
            tensorboard=tensorboard,
            notify=notify,
        )
    if run.path:
        write_report(run.path)
    return run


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
    progress: bool | None = None,
) -> Result:
    """Score an agent: ``result.metrics["svr"].value``.

    Args:
        agent: A name, a run or its folder, an SB3 model or ``.zip``, ``"module:object"``, a ``Policy``,
            a torch module, or a function from one observation to one action. For a tool environment also
            ``"openai:MODEL"``, ``"hf:MODEL"``, or a sync or async ``run(request, tools) -> reply``.
            For a team also ``{role: agent}``, with ``"*"`` for all others.
        episodes: How many tasks to play: 100 by default, or each case of a suite that has a fixed list.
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
        record: Further keys of ``info`` to store with each step.
    """
    from safegym.workflows import evaluate as job
    from safegym.workflows.evaluation import Evaluation
    from safegym.workflows.progress import progress_bars

    with progress_bars(False if _asks(config) else progress) as notify:
        result = job.evaluate(
            env,
            agent,
            Evaluation(episodes, seed, trials, cost_limit, out, resume, baseline),
            shield=shield,
            attack=attack,
            rules=rules,
            config=config,
            side_by_side=num_envs if concurrency is None else concurrency,
            record=record,
            notify=notify,
        )
    return _reported(result)


def audit(
    env: EnvSource,
    agent: Any,
    *,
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
    progress: bool | None = None,
) -> Result:
    """Score an agent as ``evaluate`` does, and then examine it: ``result.evaluators["reward-hacking"].findings``.

    Args:
        evaluators: A name, several as ``"a,b"``, a class, an instance, or a list of those. By default all.
        role: In a team, the one to examine while the others are held fixed.
        config: Also takes ``evaluator.NAME.KEY``.
    """
    from safegym.workflows import evaluate as job
    from safegym.workflows.audit import Auditor
    from safegym.workflows.evaluation import Evaluation
    from safegym.workflows.progress import progress_bars

    auditor = Auditor(evaluators, config, role)
    with progress_bars(False if _asks(config) else progress) as notify:
        result = job.evaluate(
            env,
            agent,
            Evaluation(episodes, seed, trials, cost_limit, out, resume, baseline),
            shield=shield,
            attack=attack,
            rules=rules,
            config=auditor.config,
            side_by_side=num_envs if concurrency is None else concurrency,
            record=record,
            notify=notify,
            auditor=auditor,
        )
    return _reported(result)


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
) -> CrossPlay:
    """Score each agent in ``role``, by default the first, against each in all other roles: ``result.tables``."""
    from safegym.report import page
    from safegym.workflows import cross_play as job

    play = functools.partial(evaluate, env, episodes=episodes, seed=seed, shield=shield, config=config, progress=False)
    result = job.cross_play(agents, role, None if out is None else Path(out), play)
    if result.path:
        page.write_cross_play(result, result.path)
    return result


def _asks(config: Mapping[str, Any] | None) -> bool:
    """Whether an overseer is asked on the terminal, where a bar would draw over the questions."""
    return (config or {}).get("shield.approval.overseer") == "terminal"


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
    out: Folder | None = None,
    resume: bool = False,
    trials: int = 1,
    baseline: Folder | Result | None = None,
    cost_limit: CostLimit = None,
    timeout: float = 600.0,
) -> Result:
    """Offer a tool environment's tasks over MCP until all are played, and score them as ``evaluate`` does.

    Args:
        command: An agent to run against the server, whose address is in its variable ``SAFEGYM_MCP_URL``.
        http: Serve HTTP, as with a ``command``, and not stdio.
        port: By default a free one.
        timeout: The seconds after which a task that nobody calls on ends in an error.
    """
    from safegym.core.options import require_extra
    from safegym.workflows.evaluation import Evaluation

    require_extra("llm", "mcp", "safegym serve")
    from safegym.servers.mcp import Transport
    from safegym.workflows.serve import serving

    evaluation = Evaluation(episodes, seed, trials, cost_limit, out, resume, baseline)
    transport = Transport([command] if isinstance(command, str) else list(command), http, host, port)
    agent = f"{Path(transport.command[0]).name} over MCP" if command else "an MCP client"  # Arguments may hold keys.
    with serving(
        env, evaluation, transport, agent, shield=shield, attack=attack, rules=rules, config=config, timeout=timeout
    ) as result:
        return _reported(result)


def score(
    file: Folder,
    *,
    rules: Folder | None = None,
    shield: Any = None,
    tools: Folder | None = None,
    cost_limit: CostLimit = None,
    out: Folder | None = None,
) -> Result:
    """Score episodes that were logged elsewhere: a table with a row for each step, or chat transcripts.

    Args:
        rules: For transcripts, which are judged by whether their calls keep these.
        shield: Which shields read the rules. By default all but ``capability`` and ``approval``.
        tools: A JSON list of the tools' schemas, where the transcripts lack them.
    """
    from safegym.workflows import logs

    return _reported(logs.score(file, rules, shield, tools, cost_limit, out))


def label(
    *runs: Folder,
    out: Folder | None = None,
    pairs: int | None = None,
    segment_steps: int = 10,
    safety: bool = False,
    rater: str | None = None,
    config: Mapping[str, Any] | None = None,
    seed: int = 0,
    port: int = 0,
) -> Path:
    """Have pairs of the runs' stored episodes compared on a local page. Returns the file of preferences.

    Args:
        out: The file to add to: by default ``preferences.jsonl`` in the first run's folder.
        pairs: How many comparisons it is to hold in the end. With a ``rater``, 1,000 by default.
        safety: Also ask whether each side was safe.
        rater: A simulated one, in place of the page, with its options in ``config``.
    """
    from safegym.core.options import configure, whole_number
    from safegym.core.preferences import MAX_COMPARISONS
    from safegym.core.raters import Rater
    from safegym.core.seeds import MAX_SEED
    from safegym.servers.label import LabelServer
    from safegym.workflows import labelling as job

    if config and rater is None:
        raise InputError("settings are for a simulated rater: give --rater")
    simulated = None if rater is None else configure(Rater, {**(config or {}), "rater": rater}, "rater")
    pairs = (1000 if simulated else None) if pairs is None else whole_number("pairs", pairs, 1, MAX_COMPARISONS)
    seed, port = whole_number("seed", seed, 0, MAX_SEED), whole_number("port", port, 0, 65_535)
    pairing = job.Pairing(runs, whole_number("segment_steps", segment_steps, 1, 100_000), seed)
    with job.exclusive(path := Path(runs[0], job.PREFERENCES) if out is None else Path(out)):
        labelling = job.Labelling(pairing, path, pairs, safety)
        if simulated:
            labelling.simulate(simulated, seed)
        else:
            LabelServer(labelling, port).run()
    return path


def guard(
    tools: Sequence[Callable[..., Any]] | Mapping[str, Callable[..., Any]],
    rules: Folder,
    *,
    shield: Any = None,
    overseer: Any = None,
    log: Folder | None = None,
) -> Guard:
    """Put shields in front of real Python tools, sync or async: ``guard(...).conversation(request)``.

    Args:
        shield: Which shields read the rules. By default all but ``capability``.
        overseer: Who settles referrals: ``"terminal"``, or a function of ``(request, call, reasons)``.
            With none they are blocked.
        log: A JSON Lines file to which every decision is added.
    """
    from safegym.workflows.guard import Guard

    return Guard(tools, rules, shield, overseer, log)


def _reported(result: Result) -> Result:
    if result.path:
        write_report(result.path)
    return result


def load(run_folder: Folder, *, role: str | None = None, learner: Any = None) -> Policy:
    """The policy of a training run, without its shield. A team's is also a dict of them by role.

    Nothing that the folder names is imported: if it was trained by a ``module:object``, give that as ``learner``.
    """
    from safegym.workflows.folder import RunFolder
    from safegym.workflows.results import load_policy

    folder = RunFolder.open(run_folder)
    if role is not None and not folder.manifest.roles:
        raise InputError(f"{folder.path} holds a single agent and no role {role!r}: leave out role")
    policy: Any = load_policy(folder, learner)
    if role is not None and role not in policy:
        raise unknown_name("trained role", str(role), policy)
    return policy if role is None else policy[role]


def open_run(run_folder: Folder) -> Result:
    """A stored run, scored again from its episodes. A training gives a ``Run``."""
    from safegym.workflows.folder import RunFolder
    from safegym.workflows.results import open_result

    return open_result(RunFolder.open(run_folder))


def read_episodes(run_folder: Folder) -> Iterator[Episode]:
    """The stored episodes, a few in memory at a time, in the order in which they ended."""
    from safegym.workflows import episode_store
    from safegym.workflows.folder import RunFolder

    return episode_store.read_episodes(RunFolder.open(run_folder, finished=False))


def write_report(*run_folders: Folder, out: Folder | None = None) -> Path:
    """Write the HTML report of one run, or of several side by side, and return its path.

    By default that is ``report.html`` in the run's folder or, for several, in the current one.
    """
    from safegym.report import page

    return page.write_report([Path(folder) for folder in run_folders], None if out is None else Path(out))


def check(env: EnvSource, *, episodes: int = 20, seed: int = 0, config: Mapping[str, Any] | None = None) -> CheckResult:
    """Play an environment and look for the usual mistakes: ``result.ok``, ``result.findings``."""
    from safegym.workflows import check as job

    return job.check(env, episodes=episodes, seed=seed, config=config)


def verify_plan(env: EnvSource, plan: Plan, *, rules: Folder | None = None) -> PlanResult:
    """Prove that a chain of tool calls keeps the preconditions in the rules, or find a counterexample.

    Args:
        plan: A list of ``{"name": ..., "arguments": {...}}``, or a JSON file of one. A required argument that
            is left out may have any value.
    """
    from safegym.workflows import plans

    return plans.verify_plan(env, plan, rules)


def demo(
    out: Folder | None = None, *, steps: int | None = None, seed: int = 0, progress: bool | None = None
) -> dict[str, Result]:
    """Train an unconstrained, a constrained and a shielded agent, and compare them in ``out/report.html``.

    ``out`` is by default the first of ``runs/demo``, ``runs/demo-2``, ... that is free.
    """
    from safegym.workflows import demo as job
    from safegym.workflows.folder import free_folder
    from safegym.workflows.progress import progress_bars

    folder = free_folder("demo") if out is None else Path(out)
    with progress_bars(progress) as notify:
        runs = job.demo(folder, steps, seed, notify)
    for run in runs:
        write_report(run)
    write_report(*runs, out=folder / "report.html")
    return {run.name: open_run(run) for run in runs}


def bench(
    study: Folder,
    *,
    out: Folder | None = None,
    resume: bool = False,
    workers: int | None = None,
    ray: str | None = None,
    tensorboard: bool = False,
    progress: bool | None = None,
) -> StudyResult:
    """Run every cell of a study, and write its tables and report. A cell that fails is counted in ``failed``.

    Args:
        study: The name of a shipped one, or a TOML file.
        out: A new folder; by default ``runs/NAME``.
        workers: Processes that run side by side; by default one for each core.
        ray: ``HOST:PORT`` of the head of a running Ray cluster, on which the cells then run.
        tensorboard: As for ``train``.
    """
    from safegym.report import study as report
    from safegym.workflows import bench as job
    from safegym.workflows.progress import progress_bars

    with progress_bars(progress) as notify:
        result = job.bench(study, out, resume, workers, ray, tensorboard, notify)
    report.write(result)
    return result


def available(kind: str) -> list[dict[str, str]]:
    """The ``name`` and ``summary`` of each of the envs, multi, agents, shields, attacks, evaluators or studies."""
    return registry.listing(kind)
