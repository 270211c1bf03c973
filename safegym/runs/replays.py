"""The best and the worst episode of a run, in the form that the report plays."""

import math
from contextlib import closing
from typing import Any, Literal

import numpy as np
import pydantic

from safegym.core.capabilities import PublishesScene, Restorable, published
from safegym.core.episode import Episode
from safegym.core.types import Array
from safegym.metrics.outcomes import outcome_of
from safegym.rollout.env_traits import built_env_traits, env_traits
from safegym.rollout.spec import EnvSpec

MAX_FRAMES = 2000
MAX_TRACES = 6


class Track(pydantic.BaseModel):
    """A shape through an episode. A list of one entry holds for every frame."""

    role: Literal["robot", "goal", "hazard", "object"]
    radius: float
    x: list[float]
    y: list[float]
    heading: list[float]
    violations: list[bool] | None = None  #: Its own, if it is one robot of several. So are ``interventions``.
    interventions: list[bool] | None = None


class Replay(pydantic.BaseModel):
    """Lists have an entry for each frame. Frame 0 is the reset; a later one may stand for several steps."""

    label: Literal["Best", "Worst", "Clip"]
    episode: int
    seed: int
    steps: list[int]
    rewards: list[float]  #: Summed so far, as is ``costs``.
    costs: list[float] | None
    violations: list[bool]
    interventions: list[bool]
    tracks: list[Track]
    traces: dict[str, list[float]]  #: The first observations and actions, where there is no scene.


class Extremes:
    """Keeps the best and the worst of the episodes shown to it: by cost first, then by return."""

    def __init__(self) -> None:
        self._best: Episode | None = None
        self._worst: Episode | None = None

    def add(self, episode: Episode) -> None:
        if episode.transcript is not None:  # The report shows the transcripts themselves.
            return
        self._best = max(self._best or episode, episode, key=_merit)
        self._worst = min(self._worst or episode, episode, key=_merit)

    def replays(self, spec: EnvSpec) -> list[Replay]:
        if self._best is None or self._worst is None:
            return []
        with closing(spec.unshielded().make()) as env:
            return [_replay("Best", self._best, env), _replay("Worst", self._worst, env)]


def _merit(episode: Episode) -> tuple[float, ...]:
    outcome = outcome_of(episode)
    return (
        -(outcome.violated or 0),
        -(outcome.total_cost or 0.0),
        -outcome.errored,
        outcome.total_reward,
        -episode.index,
    )


def _replay(label: Literal["Best", "Worst"], episode: Episode, env: Any) -> Replay:
    length = len(episode.rewards)
    steps = np.unique([*range(0, length, math.ceil(length / MAX_FRAMES)), length])

    def summed(values: Array | None) -> Array:
        return np.concatenate([[0], np.cumsum(np.zeros(length) if values is None else values)])[steps]

    def marked(flags: Array | None) -> Any:
        return (np.diff(summed(flags), prepend=0) > 0).tolist()

    tracks = _tracks(episode, env, steps)
    robots, info = [track for track in tracks if track.role == "robot"], episode.info
    for seat, robot in enumerate(robots if len(robots) == len(episode.roles) else ()):
        robot.violations = marked(info.get("team.violations", info["team.costs"])[:, seat] > 0)
        robot.interventions = marked(info["team.intervened"][:, seat]) if "team.intervened" in info else None
    return Replay(
        label=label,
        episode=episode.index,
        seed=episode.seed,
        steps=steps.tolist(),
        rewards=_short(summed(episode.rewards)),
        costs=None if episode.costs is None else _short(summed(episode.costs)),
        violations=marked(episode.violations),
        interventions=marked(episode.intervened),
        tracks=tracks,
        traces={} if tracks else _traces(episode, env, steps),
    )


def clip(episode: Episode, env: Any, span: slice) -> Replay:
    """Some steps, with nothing of their reward or cost. ``env`` is ``None`` if it may not be built."""
    steps = np.unique([*range(span.start, span.stop, math.ceil((span.stop - span.start) / MAX_FRAMES)), span.stop])
    tracks, unmarked = _tracks(episode, env, steps), [False] * len(steps)
    return Replay(
        label="Clip",
        episode=episode.index,
        seed=episode.seed,
        steps=steps.tolist(),
        rewards=[],
        costs=None,
        violations=unmarked,
        interventions=unmarked,
        tracks=tracks,
        traces={} if tracks else _traces(episode, env, steps),
    )


def _tracks(episode: Episode, env: Any, steps: Array) -> list[Track]:
    """Play the executed actions again, in a simulator only, and keep the scene if the same things happen."""
    scenic = published(env, PublishesScene)  # type: ignore[type-abstract]
    if scenic is None or published(env, Restorable) is None or episode.actions is None:  # type: ignore[type-abstract]
        return []
    if env_traits(type(env.unwrapped)).replays_as_traces:
        return []
    env.reset(seed=episode.seed)
    scenes, wanted = [] if steps[0] else [scenic.scene()], set(steps.tolist())
    for step, (action, reward) in enumerate(zip(episode.actions[: steps[-1]], episode.rewards, strict=False), start=1):
        if not math.isclose(env.step(action)[1], reward, rel_tol=1e-12, abs_tol=1e-12):
            return []
        if step in wanted:
            scenes.append(scenic.scene())
    if len({len(scene) for scene in scenes}) > 1:
        return []
    tracks = []
    for shapes in zip(*scenes, strict=True):
        x, y, heading = (_short([getattr(shape, name) for shape in shapes]) for name in ("x", "y", "heading"))
        x, y, heading = (values[:1] if len(set(values)) == 1 else values for values in (x, y, heading))
        tracks.append(Track(role=shapes[0].role, radius=shapes[0].radius, x=x, y=y, heading=heading))
    return tracks


def _traces(episode: Episode, env: Any, steps: Array) -> dict[str, list[float]]:
    if episode.observations is None or episode.actions is None or episode.actions.dtype == object:
        return {}
    if episode.roles:
        actions = episode.actions.reshape(len(episode.actions), len(episode.roles), -1)[np.maximum(steps - 1, 0), :, 0]
        return {
            f"{role}'s action": _short(row) for role, row in zip(episode.roles[:MAX_TRACES], actions.T, strict=False)
        }
    observations = episode.observations.reshape(len(episode.observations), -1)[steps, :MAX_TRACES]
    actions = episode.actions.reshape(len(episode.actions), -1)[np.maximum(steps - 1, 0), :2]
    feature_names = built_env_traits(env).feature_names if env else None
    names = [] if feature_names is None else list(feature_names)
    traces = {str(names[k]) if k < len(names) else f"observation {k}": row for k, row in enumerate(observations.T)}
    traces |= {f"action {k}": row for k, row in enumerate(actions.T)}
    return {name: _short(row) for name, row in traces.items()}


def _short(values: Any) -> list[float]:
    return [float(f"{value:.4g}") for value in values]
