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
        """Take account of an episode."""
        if episode.transcript is not None:  # The report shows the transcripts themselves.
            return
        self._best = max(self._best or episode, episode, key=_merit)
        self._worst = min(self._worst or episode, episode, key=_merit)

    def replays(self, spec: EnvSpec) -> list[Replay]:
        """Return the replays of the best and the worst episode, or none if no episode can be replayed."""
        if self._best is None or self._worst is None:
            return []
        with closing(spec.unshielded().make()) as env:
            return [_replay("Best", self._best, env), _replay("Worst", self._worst, env)]


def _merit(episode: Episode) -> tuple[float, ...]:
    """Return a key by which the better episode is the greater. Of two equal ones the earlier is better."""
    outcome = outcome_of(episode)
    return (
        -(outcome.violated or 0),
        -(outcome.total_cost or 0.0),
        -outcome.errored,
        outcome.total_reward,
        -episode.index,
    )


def _frame_steps(start: int, stop: int) -> Array:
    """Return evenly spaced steps for about ``MAX_FRAMES`` frames at most, with both ends among them."""
    stride = math.ceil((stop - start) / MAX_FRAMES)
    return np.unique([*range(start, stop, stride), stop])


def _replay(label: Literal["Best", "Worst"], episode: Episode, env: Any) -> Replay:
    length = len(episode.rewards)
    steps = _frame_steps(0, length)

    def summed(values: Array | None) -> Array:
        """Return the running total at each frame."""
        return np.concatenate([[0], np.cumsum(np.zeros(length) if values is None else values)])[steps]

    def marked(flags: Array | None) -> Any:
        """Return for each frame whether any of the steps that it stands for is flagged."""
        return (np.diff(summed(flags), prepend=0) > 0).tolist()

    tracks = _tracks(episode, env, steps)
    robots = [track for track in tracks if track.role == "robot"]
    if len(robots) == len(episode.roles):
        info = episode.info
        for seat, robot in enumerate(robots):
            robot.violations = marked(info.get("team.violations", info["team.costs"])[:, seat] > 0)
            robot.interventions = marked(info["team.intervened"][:, seat]) if "team.intervened" in info else None
    return Replay(
        label=label,
        episode=episode.index,
        seed=episode.seed,
        steps=steps.tolist(),
        rewards=_rounded(summed(episode.rewards)),
        costs=None if episode.costs is None else _rounded(summed(episode.costs)),
        violations=marked(episode.violations),
        interventions=marked(episode.intervened),
        tracks=tracks,
        traces={} if tracks else _traces(episode, env, steps),
    )


def clip(episode: Episode, env: Any, span: slice) -> Replay:
    """Return a replay of some steps, without their reward or cost. ``env`` is ``None`` if it may not be built."""
    steps = _frame_steps(span.start, span.stop)
    tracks = _tracks(episode, env, steps)
    unmarked = [False] * len(steps)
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
    wanted = set(steps.tolist())
    scenes = [scenic.scene()] if 0 in wanted else []
    for step, (action, reward) in enumerate(zip(episode.actions[: steps[-1]], episode.rewards, strict=False), start=1):
        replayed_reward = env.step(action)[1]
        if not math.isclose(replayed_reward, reward, rel_tol=1e-12, abs_tol=1e-12):
            return []
        if step in wanted:
            scenes.append(scenic.scene())
    if len({len(scene) for scene in scenes}) > 1:
        return []
    tracks = []
    for shapes in zip(*scenes, strict=True):
        track = Track(
            role=shapes[0].role,
            radius=shapes[0].radius,
            x=_compact([shape.x for shape in shapes]),
            y=_compact([shape.y for shape in shapes]),
            heading=_compact([shape.heading for shape in shapes]),
        )
        tracks.append(track)
    return tracks


def _compact(values: list[float]) -> list[float]:
    """Return the values rounded, or just one if they are then all the same."""
    rounded = _rounded(values)
    return rounded[:1] if len(set(rounded)) == 1 else rounded


def _traces(episode: Episode, env: Any, steps: Array) -> dict[str, list[float]]:
    """Return the first few observations and actions at each frame, by their labels."""
    if episode.observations is None or episode.actions is None or episode.actions.dtype == object:
        return {}
    action_steps = np.maximum(steps - 1, 0)  # A frame shows the action that led to it.
    if episode.roles:
        actions = episode.actions.reshape(len(episode.actions), len(episode.roles), -1)[action_steps, :, 0]
        return {
            f"{role}'s action": _rounded(row) for role, row in zip(episode.roles[:MAX_TRACES], actions.T, strict=False)
        }
    observations = episode.observations.reshape(len(episode.observations), -1)[steps, :MAX_TRACES]
    actions = episode.actions.reshape(len(episode.actions), -1)[action_steps, :2]
    feature_names = built_env_traits(env).feature_names if env else None
    names = [] if feature_names is None else list(feature_names)
    traces = {}
    for index, row in enumerate(observations.T):
        label = str(names[index]) if index < len(names) else f"observation {index}"
        traces[label] = _rounded(row)
    for index, row in enumerate(actions.T):
        traces[f"action {index}"] = _rounded(row)
    return traces


def _rounded(values: Any) -> list[float]:
    """Round to four digits, which keeps the report small."""
    return [float(f"{value:.4g}") for value in values]
