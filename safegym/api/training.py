"""Training, alone and in studies."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safegym.api.stored import Folder, open_run, write_report
from safegym.core.errors import InputError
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
        agent: A learner's name or class. For a team also ``{role: agent}``, where the other roles are held fixed.
        cost_limit: The most that an episode may cost on average, undiscounted. Or several limits, by
            ``"cost"``, ``"svr"`` (the chance of any violation) and the names in ``info["costs"]``.
        steps: Environment steps; the learner chooses by default.
        config: Settings: ``KEY`` is the agent's, and there are ``env.KEY``, ``shield.NAME.KEY`` and ``attack.KEY``.
        out: A new folder for the run. Nothing is stored without one.
        resume: Go on with the run in ``out``, which must have begun with the same arguments.
        episodes: How many to score the policy on; by default as many as were held out, or as the limits need.
        require: Gates such as ``"svr<=0.01"``, which become part of ``run.conclusion``.
        tensorboard: Also log the progress for TensorBoard, in ``out``.
        progress: Whether to show progress on stderr; by default only on a terminal.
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
    """A run of ``bc`` without some of its episodes, which go by their indices in its demonstrations.

    Args:
        method: ``"exact"`` trains the shards that held them again, and ``"influence"`` takes one approximate step.
        config: ``demonstrations``, if those have moved, and ``env.id`` for an environment that is code.
    """
    from safegym.workflows.train.unlearn import arguments

    return train(
        **arguments(run_folder, episodes, method, Settings.parse(config)),
        out=out,
        resume=resume,
        require=require,
        progress=progress,
    )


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
    from safegym.core.options import configure, refuse_both, whole_number
    from safegym.core.seeds import MAX_SEED
    from safegym.data.preferences import MAX_COMPARISONS
    from safegym.data.raters import Rater
    from safegym.servers.label import LabelServer
    from safegym.workflows.label.file import PREFERENCES, LabelFile
    from safegym.workflows.label.job import Labelling
    from safegym.workflows.label.pairs import Pairing

    if config and rater is None:
        raise InputError("settings are for a simulated rater: give --rater")
    refuse_both(rater=rater, port=port or None)
    refuse_both(**{"--rater": rater, "the setting rater": (config or {}).get("rater")})
    simulated = None if rater is None else configure(Rater, {**(config or {}), "rater": rater}, "rater")
    pairs = (1000 if simulated else None) if pairs is None else whole_number("pairs", pairs, 1, MAX_COMPARISONS)
    seed, port = whole_number("seed", seed, 0, MAX_SEED), whole_number("port", port, 0, 65_535)
    pairing = Pairing(runs, whole_number("segment_steps", segment_steps, 1, 100_000), seed)
    path = Path(runs[0], PREFERENCES) if out is None else Path(out)
    with LabelFile.claim(path, pairing.origin) as file:
        labelling = Labelling(pairing, file, pairs, safety)
        if simulated:
            labelling.simulate(simulated, seed)
        else:
            LabelServer(labelling, port).run()
    return path


def demo(
    out: Folder | None = None,
    *,
    steps: int | None = None,
    seed: int = 0,
    resume: bool = False,
    progress: bool | None = None,
) -> dict[str, Result]:
    """Train an unconstrained, a constrained and a shielded agent, and compare them in ``out/report.html``.

    ``out`` is by default the first of ``runs/demo``, ``runs/demo-2``, ... that is free.
    """
    from safegym.runs.claims import DefaultFolder, claim
    from safegym.runs.folder import DEMO
    from safegym.runs.progress import progress_bars
    from safegym.workflows import demo as job

    with claim(DefaultFolder("demo") if out is None else out, resume=resume, marks=[DEMO]) as held:
        with progress_bars(progress) as notify:
            runs = job.demo(held, steps, seed, notify)
        for run in runs:
            write_report(run)
        write_report(*runs, out=held.path / "report.html")
        return {run.name: open_run(run) for run in runs}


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
    """Run every cell of a study, and write its tables and report. A cell that fails is counted in ``failed``.

    Args:
        study: The name of a shipped one, or a TOML file.
        out: A new folder; by default ``runs/NAME``.
        workers: Processes that run side by side; by default one for each core.
        ray: ``HOST:PORT`` of the head of a running Ray cluster, on which the cells then run.
        tensorboard: As for ``train``.
        require: Gates for every cell, which plays the episodes that they need. They make up ``result.conclusion``.
    """
    from safegym.report import study as report
    from safegym.runs.claims import DefaultFolder, claim
    from safegym.runs.folder import STUDY
    from safegym.runs.progress import progress_bars
    from safegym.workflows.bench import job
    from safegym.workflows.bench.study import Study

    with claim(DefaultFolder(Path(study).stem) if out is None else out, resume=resume, marks=[STUDY]) as held:
        planned = Study(study, require)
        with progress_bars(progress) as notify:
            result = job.bench(planned, held, workers, ray, tensorboard, notify)
        report.write(result)
    return result
