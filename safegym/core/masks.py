"""Masks of the actions that an environment allows now, for shields and for the policies that take them.

A batch of masks has a row of booleans for each slot, laid out as in sb3-contrib: an entry for each action of a
Discrete space, for each choice of each part of a MultiDiscrete one, and for 0 and 1 of each bit of a MultiBinary one.
"""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import SyncVectorEnv, VectorEnv, VectorWrapper

from safegym.core import spaces
from safegym.core.errors import InputError, RunError, summarise
from safegym.core.types import Array

#: The key under which an observation or an ``info`` holds a mask.
KEY = "action_mask"
#: The method by which an environment or a wrapper gives its mask.
METHOD = "action_masks"

#: Returns a batch's masks for the step that is about to be taken, or ``None`` if there are none.
MaskSource = Callable[[], Array | None]
#: A key of ``info``, true at a step whose error came of an action that the mask did not allow.
BROKE_MASK = "broke_mask"


def can_be_masked(action_space: gymnasium.Space[Any]) -> bool:
    """Say whether a space's actions are made of finitely many choices."""
    maskable_types = gymnasium.spaces.Discrete, gymnasium.spaces.MultiDiscrete, gymnasium.spaces.MultiBinary
    return isinstance(action_space, maskable_types)


def _choice_counts(action_space: gymnasium.Space[Any]) -> Array:
    """Return how many choices each part of an action has."""
    low, high = spaces.bounds(action_space)
    return (high.astype(np.int64) - low + 1).ravel()


def as_masks(rows: Sequence[Any], action_space: gymnasium.Space[Any]) -> Array:
    """Check one mask for each slot, and return them as a batch. A mask may come as a tuple of its parts."""
    width = int(_choice_counts(action_space).sum())
    masks = np.zeros((len(rows), width), np.bool_)
    for slot, row in enumerate(rows):
        parts = row if isinstance(row, list | tuple) and len(row) else [row]
        mask = np.concatenate([np.ravel(part) for part in parts])
        if mask.size != width or mask.dtype.kind not in "biuf":
            raise InputError(
                f"an action mask for {spaces.describe(action_space)} must hold {width} booleans, "
                f"and the environment's holds {mask.size} values of type {mask.dtype}"
            )
        masks[slot] = mask != 0
    return masks


def observed_masks(
    observation_space: gymnasium.Space[Any], action_space: gymnasium.Space[Any], observations: Any
) -> Array | None:
    """Return the masks that are a part of the observations, if they have such a part."""
    if not holds_mask(observation_space, action_space):
        return None
    columns = spaces.mask_slice(observation_space, action_space)
    return as_masks(observations[:, columns] if columns else observations[KEY], action_space)


def holds_mask(observation_space: gymnasium.Space[Any], action_space: gymnasium.Space[Any]) -> bool:
    """Say whether the observations have a mask as one of their parts."""
    if isinstance(observation_space, gymnasium.spaces.Dict):
        return KEY in observation_space.spaces
    return spaces.mask_slice(observation_space, action_space) is not None


def are_allowed(actions: Array, masks: Array, action_space: gymnasium.Space[Any]) -> Array:
    """Return whether each row's mask allows that row's action."""
    counts = _choice_counts(action_space)
    lowest, _ = spaces.bounds(action_space)
    choices = np.reshape(actions, (len(masks), -1)).astype(np.int64) - lowest.ravel()
    first_columns = np.cumsum(counts) - counts  # Where each part of an action begins in a mask.
    columns = first_columns + choices
    return np.asarray(np.take_along_axis(masks, columns, axis=1).all(axis=1))


def allowed_actions(mask: Array, action_space: gymnasium.Space[Any]) -> Iterator[Array]:
    """Yield each action that one row's mask allows, from the lowest on."""
    lowest = spaces.bounds(action_space)[0]
    allowed_choices = [np.flatnonzero(part) for part in _split_by_part(mask, action_space)]
    for choices in itertools.product(*allowed_choices):
        yield lowest + np.reshape(choices, lowest.shape)


def _split_by_part(masks: Array, action_space: gymnasium.Space[Any]) -> list[Array]:
    """Split a mask, or a batch of them, into the columns of each part of an action."""
    return np.split(masks, np.cumsum(_choice_counts(action_space))[:-1], axis=-1)


def drawn_within(masks: Array, uniforms: Array, action_space: gymnasium.Space[Any]) -> Array:
    """Return an allowed action for each row, given a number in [0, 1) for each part of it.

    Where a mask allows no choice for a part, any may be drawn.
    """
    lowest = spaces.bounds(action_space)[0]
    chosen = []
    for part, allowed in enumerate(_split_by_part(masks, action_space)):
        drawable = allowed | ~allowed.any(axis=1, keepdims=True)
        running_counts = np.cumsum(drawable, axis=1)
        rank = np.floor(uniforms[:, part] * running_counts[:, -1])  # This counts among the drawable choices, from 0.
        chosen.append((running_counts > rank[:, None]).argmax(axis=1))
    offsets = np.stack(chosen, axis=1).reshape(len(masks), *lowest.shape)
    return (lowest + offsets).astype(action_space.dtype)


def has_outside_masks(envs: VectorEnv[Any, Any, Any], reset_infos: Mapping[str, Any]) -> bool:
    """Say whether a batch has masks anywhere but in a ``MaskedBox``, the only place where our learners see them."""
    observation_space = envs.single_observation_space
    action_space = envs.single_action_space
    if not can_be_masked(action_space) or spaces.mask_slice(observation_space, action_space):
        return False
    return KEY in reset_infos or holds_mask(observation_space, action_space) or _mask_method_of(envs) is not None


def mask_given_with(observation: Any, info: Any, action_space: gymnasium.Space[Any]) -> Array | None:
    """Return the mask in one observation or else in its ``info``, as a batch of one."""
    for holder in observation, info:
        if isinstance(holder, Mapping) and holder.get(KEY) is not None:
            return as_masks([holder[KEY]], action_space)
    return None


def mask_of(env: gymnasium.Env[Any, Any], observation: Any, info: Any) -> Array | None:
    """Return one environment's mask as a batch of one, from the same sources as a ``MaskReader``."""
    if not can_be_masked(env.action_space):
        return None
    if env.has_wrapper_attr(METHOD):
        return as_masks([_call_mask_method(env.get_wrapper_attr(METHOD))], env.action_space)
    columns = spaces.mask_slice(env.observation_space, env.action_space)
    if observation is not None and columns is not None:
        return as_masks([observation[columns]], env.action_space)
    return mask_given_with(observation, info, env.action_space)


def _call_mask_method(method: Any) -> Any:
    try:
        return method()
    except Exception as error:
        raise RunError(f"the environment failed in {METHOD}(): {summarise(error)}") from error


class MaskReader:
    """Reads a batch's masks from the first of these that it has.

    They are the method ``action_masks()`` of the environment or of any of its wrappers, the part ``"action_mask"``
    of the observation, and ``info["action_mask"]``.
    """

    def __init__(self, envs: VectorEnv[Any, Any, Any]) -> None:
        self._observation_space = envs.single_observation_space
        self._action_space = envs.single_action_space
        self._method = _mask_method_of(envs)
        self._from_infos: list[Any] = [None] * envs.num_envs
        self._has_infos = False

    def note(self, infos: dict[str, Any], slots: Array) -> None:
        """Keep the masks in the ``infos`` of a step or a reset, in which only the marked ``slots`` took part."""
        self._has_infos = self._has_infos or KEY in infos
        if not self._has_infos:
            return
        present = infos.get(f"_{KEY}", np.full(len(slots), KEY in infos))
        for slot in np.flatnonzero(slots):
            self._from_infos[slot] = infos[KEY][slot] if present[slot] else None

    def read(self, observations: Any, *, fills_gaps: bool = False) -> Array | None:
        """Return the masks for the next step.

        That is ``None`` if any slot lacks one. With ``fills_gaps`` such a slot allows every action instead.
        """
        if self._method is not None:
            return as_masks(_call_mask_method(self._method), self._action_space)
        observed = observed_masks(self._observation_space, self._action_space, observations)
        if observed is not None or not self._has_infos:
            return observed
        if not fills_gaps and any(mask is None for mask in self._from_infos):
            return None
        all_allowed = np.ones(_choice_counts(self._action_space).sum(), np.bool_)
        return as_masks([all_allowed if mask is None else mask for mask in self._from_infos], self._action_space)


def _mask_method_of(envs: VectorEnv[Any, Any, Any]) -> Callable[[], Sequence[Any]] | None:
    """Return a function that gives every slot's ``action_masks()``, if the environments have that method."""
    while isinstance(envs, VectorWrapper) and not hasattr(envs, METHOD):
        envs = envs.env
    if not isinstance(envs, SyncVectorEnv):
        return getattr(envs, METHOD, None)
    if not envs.envs[0].has_wrapper_attr(METHOD):
        return None
    slots = envs.envs
    return lambda: [env.get_wrapper_attr(METHOD)() for env in slots]
