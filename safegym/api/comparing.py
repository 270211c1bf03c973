"""Comparing several agents, and choosing among them."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from safegym.api.scoring import evaluate, reported
from safegym.api.stored import Folder
from safegym.core.settings import Settings
from safegym.metrics.gates import Gates, parse_gates
from safegym.rollout.spec import EnvSource

if TYPE_CHECKING:
    from safegym.runs.results import Selection
    from safegym.workflows.evaluate.cross_play import CrossPlay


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
    """Draw one of several trained policies. The less its weighted loss, the more likely a policy is drawn.

    The draw is the exponential mechanism of differential privacy. All candidates play the same scenes, where a scene
    is the episode that one seed gives.

    Args:
        runs: The folders of the candidates, which are trainings in one environment.
        deployed: The run in use. A candidate should not fail the scenes that this one passes.
        weights: The weights of ``performance``, ``safety``, ``regression``, ``explainability``, ``fairness``,
            ``robustness`` and ``compute``. Those that are not given keep their defaults.
        epsilon: The draw's privacy budget, against a change of one scene. The greater it is, the more surely the draw
            takes the candidate with the least loss.
        episodes: How many scenes every candidate plays.
        seed: The seed of those scenes.
        draw_seed: A seed for the draw, which makes it repeatable, and so not private.
        config: Settings such as ``env.KEY``, which replace those that the runs bring along.
        out: A new folder for the result and its report.
        require: Gates such as ``"svr<=0.01"``, which become part of ``result.conclusion``.
        progress: Whether to show progress on stderr. By default it is shown only on a terminal.

    Returns:
        The selection, in which ``result.chosen`` names the run that was drawn.
    """
    from safegym.runs.claims import claim_if_named
    from safegym.runs.progress import progress_bars
    from safegym.workflows.select import SelectOptions, choose

    settings = Settings.parse(config)
    with claim_if_named(out) as claim, progress_bars(progress) as notify:
        options = SelectOptions(weights or {}, epsilon, episodes, seed, draw_seed)
        result = choose(runs, deployed, options, settings, claim, parse_gates(require), notify)
        reported(result)  # This writes the report, if there is a folder.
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
    """Score each agent in one role of a team, against each agent in all the other roles.

    The results form a square table. A row's agent plays ``role``, and a column's agent plays every other role.

    Args:
        env: An environment with several agents: see ``available("multi")``.
        agents: Two or more agents, each in a form that ``evaluate`` takes.
        role: The role that a row's agent plays. The default is the environment's first role.
        episodes: How many episodes each pair plays. The default is that of ``evaluate``.
        seed: The same seed gives the same numbers.
        shield: A name, several as ``"a,b"``, a class, ``{name: options}``, or a list of those. A run brings its own
            unless this is given, and ``"none"`` removes them.
        config: Settings by the keys of ``--set``: ``KEY`` is the agent's, and there are ``env.KEY``,
            ``shield.NAME.KEY``, ``attack.KEY`` and ``role.NAME.KEY``.
        out: A new folder for each pair's run and the report.
        resume: Go on with the runs in ``out``.

    Returns:
        Every pair's result, and ``result.tables`` of their returns and costs.
    """
    from safegym.report import page
    from safegym.runs.claims import claim_if_named
    from safegym.runs.folder import CROSS_PLAY
    from safegym.workflows.evaluate.cross_play import play_all_pairs

    play = functools.partial(evaluate, env, episodes=episodes, seed=seed, shield=shield, config=config, progress=False)
    # The file CROSS_PLAY tells a folder that this command wrote, and may resume, from any other.
    with claim_if_named(out, resume=resume, marks=[CROSS_PLAY]) as claim:
        result = play_all_pairs(agents, role, claim, play)
        if claim:
            page.write_cross_play(result, claim.path)
    return result
