"""What SB3's ``VecEnv`` wrappers do to observations on their way to a model, as stages that need no environment."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict, Space

from safegym.core import masks, spaces
from safegym.core.types import Array

MAX_FRAMES = 1024
#: From the observations of some rows of a batch, those rows, and whether each begins an episode, to what comes next.
Transform = Callable[[Any, Array, Array], Any]


def _parts(space: Space[Any]) -> dict[Any, Space[Any]]:
    """Return the parts of a Dict by key, or any other space under the key ``None``."""
    return dict(space.spaces) if isinstance(space, Dict) else {None: space}


def _whole(parts: dict[Any, Space[Any]]) -> Space[Any]:
    return parts[None] if None in parts else Dict(parts)


def _change_parts(observations: Any, changes: Mapping[Any, Transform], rows: Array, first: Array) -> Any:
    if None in changes:
        return changes[None](observations, rows, first)
    return {key: changes[key](part, rows, first) if key in changes else part for key, part in observations.items()}


@dataclass(frozen=True, eq=False)
class Normalise:
    """A ``VecNormalize``, whose statistics are read and never updated."""

    normaliser: Any

    def output_space(self, space: Space[Any]) -> Space[Any] | None:
        """Return the space after this stage, or ``None`` if the stage cannot take ``space``."""
        statistics = self.normaliser.obs_rms
        parts = _parts(space)
        for key, moments in (statistics if isinstance(statistics, dict) else {None: statistics}).items():
            if not isinstance(parts.get(key), Box) or parts[key].shape != moments.mean.shape:
                return None
            parts[key] = Box(-np.inf, np.inf, parts[key].shape, np.float32)
        return _whole(parts)

    def transform(self, space: Space[Any], size: int) -> Transform:
        """Return the stage for a batch of ``size`` rows of ``space``."""
        return lambda observations, rows, first: self.normaliser.normalize_obs(observations)


@dataclass(frozen=True, eq=False)
class StackFrames:
    """A ``VecFrameStack``. ``channels_order`` is its argument of that name."""

    frames: int
    channels_order: str | Mapping[Any, str] | None = None

    def _axis(self, key: Any, space: Box) -> int:
        """Return the axis of one observation along which its frames are joined."""
        from stable_baselines3.common.vec_env import StackedObservations

        order = self.channels_order.get(key) if isinstance(self.channels_order, Mapping) else self.channels_order
        channels_first, *_ = StackedObservations.compute_stacking(self.frames, space, order)
        return 0 if channels_first else len(space.shape) - 1

    def output_space(self, space: Space[Any]) -> Space[Any] | None:
        parts = _parts(space)
        for key, part in parts.items():
            if not (isinstance(part, Box) and part.shape):
                return None
            low, high = (np.repeat(edge, self.frames, self._axis(key, part)) for edge in (part.low, part.high))
            parts[key] = Box(low, high, dtype=part.dtype.type)
        return _whole(parts)

    def transform(self, space: Space[Any], size: int) -> Transform:
        parts: dict[Any, Any] = _parts(space)
        stacks = {key: _Frames(self.frames, part, self._axis(key, part), size) for key, part in parts.items()}
        return lambda observations, rows, first: _change_parts(observations, stacks, rows, first)


class _Frames:
    """The latest frames of each row, oldest first. Those from before the episode are zeros."""

    def __init__(self, frames: int, space: Box, axis: int, size: int) -> None:
        self._history = np.zeros((frames, size, *space.shape), space.dtype)
        self._batch_axis = axis + 1

    def __call__(self, observations: Array, rows: Array, first: Array) -> Array:
        self._history[:, rows[first]] = 0
        self._history[:-1, rows] = self._history[1:, rows]
        self._history[-1, rows] = observations
        return np.concatenate(self._history[:, rows], axis=self._batch_axis)


@dataclass(frozen=True)
class TransposeImages:
    """A ``VecTransposeImage``, which moves the channels of images from the last axis to the first."""

    def _images(self, space: Space[Any]) -> dict[Any, Any]:
        from stable_baselines3.common.preprocessing import is_image_space

        return {key: part for key, part in _parts(space).items() if is_image_space(part)}

    def output_space(self, space: Space[Any]) -> Space[Any] | None:
        images = self._images(space)
        if not images:
            return None
        moved = {key: Box(0, 255, np.roll(image.shape, 1).tolist(), np.uint8) for key, image in images.items()}
        return _whole(_parts(space) | moved)

    def transform(self, space: Space[Any], size: int) -> Transform:
        changes = dict.fromkeys(self._images(space), lambda images, rows, first: np.moveaxis(images, -1, 1))
        return lambda observations, rows, first: _change_parts(observations, changes, rows, first)


@dataclass(frozen=True)
class Extract:
    """A ``VecExtractDictObs``, which keeps one part of a Dict."""

    key: str

    def output_space(self, space: Space[Any]) -> Space[Any] | None:
        return _parts(space).get(self.key)

    def transform(self, space: Space[Any], size: int) -> Transform:
        return lambda observations, rows, first: observations[self.key]


Stage = Normalise | StackFrames | TransposeImages | Extract


@dataclass(frozen=True)
class Wrappers:
    """The wrappers of a ``VecEnv``, innermost first. ``unknown`` names those that may do anything."""

    stages: tuple[Stage, ...] = ()
    unknown: tuple[str, ...] = ()


def wrappers_of(env: Any) -> Wrappers:
    """Return what the wrappers of an SB3 ``VecEnv`` do to observations, so that it can be done again."""
    from stable_baselines3.common import vec_env

    only_watch = (vec_env.VecMonitor, vec_env.VecCheckNan, vec_env.VecVideoRecorder)
    stages: list[Stage] = []
    unknown: list[str] = []
    # A wrapper round another library's vector environment, such as SuperSuit's, is itself the innermost one.
    while isinstance(env, vec_env.VecEnvWrapper) and isinstance(env.venv, vec_env.VecEnv):
        if isinstance(env, vec_env.VecNormalize):
            stages += [Normalise(env)] if env.norm_obs else []
        elif type(env) is vec_env.VecFrameStack:
            stages.append(_stage_of_stack(env.stacked_obs))
        elif type(env) is vec_env.VecTransposeImage:
            stages += [] if env.skip else [TransposeImages()]
        elif type(env) is vec_env.VecExtractDictObs:
            stages.append(Extract(env.key))
        elif type(env) not in only_watch:
            unknown.append(type(env).__name__)
        env = env.venv
    return Wrappers(tuple(reversed(stages)), tuple(reversed(unknown)))


def _stage_of_stack(stacked: Any) -> StackFrames:
    is_dict = isinstance(stacked.observation_space, gymnasium.spaces.Dict)
    parts = stacked.sub_stacked_observations if is_dict else {None: stacked}
    orders = {key: "first" if part.channels_first else "last" for key, part in parts.items()}
    return StackFrames(stacked.n_stack, orders)


def arrange(stages: Sequence[Stage], given: Space[Any], wanted: Space[Any]) -> tuple[Stage, ...] | None:
    """Return the stages in an order that turns observations of ``given`` into ones of ``wanted``, if there is one.

    A file does not say in which order its wrappers stood, or along which axis its frames were stacked, but the
    shapes do. What is given is tried first. SB3 transposes images by itself, so that stage is added or left out as
    the shapes require. So is one that takes PettingZoo's ``"observation"`` from beside its ``"action_mask"``.
    """
    required = [stage for stage in stages if not isinstance(stage, TransposeImages)]
    selections: list[Sequence[Stage]] = [list(stages), required, [*required, TransposeImages()]]
    beginnings: list[tuple[Stage, ...]] = [()]
    if _parts(given).keys() == {"observation", masks.KEY}:
        beginnings.append((Extract("observation"),))
    for order, beginning, selection in itertools.product((None, "first", "last"), beginnings, selections):
        for candidate in itertools.permutations(_with_channels_order(stage, order) for stage in selection):
            if _fits((*beginning, *candidate), given, wanted):
                return (*beginning, *candidate)
    return None


def _with_channels_order(stage: Stage, order: str | None) -> Stage:
    if isinstance(stage, StackFrames) and stage.channels_order is None:
        return dataclasses.replace(stage, channels_order=order)
    return stage


def _fits(stages: Sequence[Stage], given: Space[Any], wanted: Space[Any]) -> bool:
    space: Space[Any] | None = given
    for stage in stages:
        space = None if space is None else stage.output_space(space)
    return space is not None and _described(space) == _described(wanted)


def _described(space: Space[Any]) -> dict[Any, str]:
    return {key: spaces.describe(part) for key, part in _parts(space).items()}


def frames_needed(stages: Sequence[Stage], given: Space[Any], wanted: Space[Any]) -> int | None:
    """Return the number of stacked frames with which ``arrange`` would succeed, if there is one."""
    others = [stage for stage in stages if not isinstance(stage, StackFrames)]
    if arrange(others, given, wanted) is not None:
        return 1
    wanted_sizes = [math.prod(part.shape) for part in _parts(wanted).values() if isinstance(part, Box)]
    given_sizes = [math.prod(part.shape) for part in _parts(given).values() if isinstance(part, Box)]
    ratios = {size // max(given_size, 1) for size in wanted_sizes[:1] for given_size in given_sizes}
    for frames in sorted(ratios):
        if 1 < frames <= MAX_FRAMES and arrange([*others, StackFrames(frames)], given, wanted) is not None:
            return frames
    return None


def transforms(stages: Sequence[Stage], space: Space[Any], size: int) -> list[Transform]:
    """Build arranged stages for a batch of ``size`` rows of ``space``."""
    built = []
    for stage in stages:
        built.append(stage.transform(space, size))
        output_space = stage.output_space(space)
        assert output_space is not None
        space = output_space
    return built
