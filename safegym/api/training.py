"""Training, alone and in studies."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safegym.api.stored import Folder, open_run, write_report
from safegym.core.limits import CostLimit
from safegym.core.settings import TEAM_OWNERS, Settings
from safegym.metrics.gates import Gates
from safegym.rollout.spec import EnvSource

if TYPE_CHECKING:
    from safegym.runs.claims import Destination
    from safegym.runs.results import Result, Run
    from safegym.workflows.bench.results import StudyResult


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
    out: Destination | None = None,
    resume: bool = False,
    episodes: int | None = None,
    require: Gates = None,
    tensorboard: bool = False,
    progress: bool | None = None,
) -> Run:
    """Train an agent, keep its best policy within the limit, and score that on fresh episodes.

    Args:
        env: An id, ``"module:function"``, or a function that returns a new environment.
        agent: A learner's name or class. For a team also ``{role: agent}``, where the other roles are held fixed.
        cost_limit: The most that an episode may cost on average, undiscounted. Or several limits, by ``"cost"``,
            ``"svr"`` (the chance of any violation) and the names in ``info["costs"]``.
        steps: How many steps of the environment to train for. By default the learner chooses.
        seed: The same seed gives the same numbers.
        shield: A name, several as ``"a,b"``, a class, ``{name: options}``, or a list of those.
        attack: In a tool environment, an attack's name or class, or ``"all"`` for a random one in each episode.
        rules: A TOML file for the shields of a tool environment, in place of its own.
        config: Settings by the keys of ``--set``: ``KEY`` is the agent's, and there are ``env.KEY``,
            ``shield.NAME.KEY``, ``attack.KEY`` and ``role.NAME.KEY``.
        out: A new folder for the run. Nothing is stored without one.
        resume: Go on with the run in ``out``, which must have begun with the same arguments.
        episodes: How many episodes to score the policy on. The default is as many as were held out, or as the limits
            need.
        require: Gates such as ``"svr<=0.01"``, which become part of ``run.conclusion``.
        tensorboard: Also log the progress for TensorBoard, in ``out``.
        progress: Whether to show progress on stderr. By default it is shown only on a terminal.

    Returns:
        The run, with the kept policy as ``run.policy`` and its scores as ``run.metrics``.
    """
    from safegym.runs.claims import claim_if_named
    from safegym.runs.progress import progress_bars
    from safegym.workflows.train import job

    settings = Settings.parse(
        config, shield=shield, attack=attack, rules=rules, cost_limit=cost_limit, owners=TEAM_OWNERS
    )
    with claim_if_named(out, resume=resume) as claim, progress_bars(progress) as notify:
        run = job.train(
            env,
            agent,
            settings,
            steps=steps,
            seed=seed,
            episodes=episodes,
            claim=claim,
            tensorboard=tensorboard,
            require=require,
            notify=notify,
        )
        if claim:
            write_report(claim.path)
    return run


def unlearn(
    run_folder: Folder,
    episodes: Sequence[int],
    *,
    method: str = "exact",
    config: Mapping[str, Any] | None = None,
    out: Destination | None = None,
    resume: bool = False,
    require: Gates = None,
    progress: bool | None = None,
) -> Run:
    """Make a policy that ``bc`` has cloned forget some episodes of its demonstrations.

    Args:
        run_folder: The folder of a training of ``bc``.
        episodes: The episodes to forget, by their indices in the demonstrations.
        method: ``"exact"`` trains the shards that held them again, and ``"influence"`` takes one approximate step.
        config: Settings: ``demonstrations``, if those have moved, and ``env.id`` for an environment that is code.
        out: A new folder for the run. Nothing is stored without one.
        resume: Go on with the run in ``out``.
        require: Gates such as ``"svr<=0.01"``, which become part of ``run.conclusion``.
        progress: Whether to show progress on stderr. By default it is shown only on a terminal.

    Returns:
        A new run, as from ``train``.
    """
    from safegym.workflows.train.unlearn import arguments

    training = arguments(run_folder, episodes, method, Settings.parse(config))
    return train(**training, out=out, resume=resume, require=require, progress=progress)


def demo(
    out: Folder | None = None,
    *,
    steps: int | None = None,
    seed: int = 0,
    resume: bool = False,
    progress: bool | None = None,
) -> dict[str, Result]:
    """Train an unconstrained, a constrained and a shielded agent, and compare them in ``out/report.html``.

    Args:
        out: A new folder. The default is the first of ``runs/demo``, ``runs/demo-2``, ... that is free.
        steps: How many steps each agent trains for.
        seed: The same seed gives the same numbers.
        resume: Go on with the demo in ``out``.
        progress: Whether to show progress on stderr. By default it is shown only on a terminal.

    Returns:
        Each agent's result, by the name of its folder.
    """
    from safegym.runs.claims import DefaultFolder, claim
    from safegym.runs.folder import DEMO
    from safegym.runs.progress import progress_bars
    from safegym.workflows.demo import train_demo_agents

    destination = DefaultFolder("demo") if out is None else out
    with claim(destination, resume=resume, marks=[DEMO]) as claimed:
        with progress_bars(progress) as notify:
            folders = train_demo_agents(claimed, steps, seed, notify)
        for folder in folders:
            write_report(folder)
        write_report(*folders, out=claimed.path / "report.html")
        return {folder.name: open_run(folder) for folder in folders}


def bench(
    study: Folder,
    *,
    out: Folder | None = None,
    resume: bool = False,
    workers: int | None = None,
    ray: str | None = None,
    tensorboard: bool = False,
    require: Gates = None,
    progress: bool | None = None,
) -> StudyResult:
    """Run every cell of a study, and write its tables and its report.

    Args:
        study: The name of a shipped study, or a TOML file.
        out: A new folder. The default is ``runs/NAME``.
        resume: Go on with the study in ``out``, and run none of its finished cells again.
        workers: How many processes run side by side. The default is one for each core.
        ray: ``HOST:PORT`` of the head of a running Ray cluster, on which the cells then run.
        tensorboard: Also log each training for TensorBoard, in its cell's folder.
        require: Gates for every cell, which plays the episodes that they need. They make up ``result.conclusion``.
        progress: Whether to show progress on stderr. By default it is shown only on a terminal.

    Returns:
        The cells' results. A cell that fails raises nothing, and is counted in ``result.failed``.
    """
    from safegym.report.study import write_study_report
    from safegym.runs.claims import DefaultFolder, claim
    from safegym.runs.folder import STUDY
    from safegym.runs.progress import progress_bars
    from safegym.workflows.bench import job
    from safegym.workflows.bench.study import Study

    destination = DefaultFolder(Path(study).stem) if out is None else out
    with claim(destination, resume=resume, marks=[STUDY]) as claimed:
        planned = Study(study, require)
        with progress_bars(progress) as notify:
            result = job.bench(planned, claimed, workers, ray, tensorboard, notify)
        write_study_report(result)
    return result
