"""Gymnasium spaces: batches of their values, their zero action, and their stored form."""

from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import Space, spaces
from gymnasium.vector.utils import batch_space, concatenate, create_empty_array, iterate

from safegym.core.errors import InputError
from safegym.core.text import MAX_ACTION_CHARACTERS, Call, printable
from safegym.core.types import Array

NO_TEXT = "this agent cannot read or write text: in a tool world give --set env.view=numeric, or else train lm-sft"
ARRAY_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)
_UNBOUNDED = 1e30  # A Box's bound of this size stands for no bound.


class AnyText(spaces.Text):
    """The space of every ``str``. Its samples are short, and made of letters and digits."""

    def __init__(self) -> None:
        super().__init__(32, min_length=0)

    def contains(self, x: Any) -> bool:
        return isinstance(x, str)

    @property
    def is_np_flattenable(self) -> bool:
        return False

    def __repr__(self) -> str:
        return "AnyText()"


class MaskedBox(spaces.Box):
    """A vector of features from 0 to 1, which ends with a Discrete space's mask: 1 for each action allowed now."""


def mask_slice(observation_space: Space[Any], action_space: Space[Any]) -> slice | None:
    """Return the columns of an observation that hold the action mask, if the space is a ``MaskedBox``."""
    if isinstance(observation_space, MaskedBox) and isinstance(action_space, spaces.Discrete):
        return slice(-int(action_space.n), None)
    return None


def is_text(space: Space[Any]) -> bool:
    """Say whether a space holds text, as those of tool worlds do."""
    return isinstance(space, spaces.Text)


def texts(values: Any) -> Array:
    """Return texts as an array of objects. NumPy's own string type would pad them all to the longest."""
    array = np.empty(len(values), object)
    array[:] = values
    return array


def bounds(space: Space[Any]) -> tuple[Array, Array]:
    """Return the least and the greatest action, element by element."""
    if isinstance(space, spaces.Box):
        return space.low, space.high
    if isinstance(space, spaces.Discrete):
        return np.asarray(space.start), np.asarray(space.start + space.n - 1)
    if isinstance(space, spaces.MultiDiscrete):
        return space.start, space.start + space.nvec - 1
    if isinstance(space, spaces.MultiBinary):
        return np.zeros(space.shape, space.dtype), np.ones(space.shape, space.dtype)
    raise InputError(
        f"{type(space).__name__} actions are not supported: use Box, Discrete, MultiDiscrete or MultiBinary"
    )


def unit_scale(space: spaces.Box) -> tuple[Array, Array]:
    """Return the centre and the half-width that map a Box to ±1. They are 0 and 1 for an unbounded entry."""
    is_bounded = (np.abs(space.low) < _UNBOUNDED) & (np.abs(space.high) < _UNBOUNDED)
    low = np.where(is_bounded, space.low, -1).astype(np.float64)
    high = np.where(is_bounded, space.high, 1).astype(np.float64)
    return (low + high) / 2, (high - low) / 2


def zero_action(space: Space[Any]) -> Array:
    """Return the action nearest to zero, or the empty text."""
    if is_text(space):
        return np.array("", object)
    return np.asarray(np.clip(0, *bounds(space)), space.dtype)


class ActionFormat:
    """Brings batches of actions into the exact form that the environment is given."""

    def __init__(self, space: Space[Any]) -> None:
        self.space = space
        self._low, self._high = bounds(space)
        self._continuous = isinstance(space, spaces.Box)

    def __call__(self, actions: Any, rows: int) -> tuple[Array, Array]:
        """Return a copy of ``rows`` actions in the space's type, clipped if it is a Box, and which were invalid.

        The invalid rows hold the zero action. A wrong shape or type is an error.
        """
        values = np.asarray(actions)
        if values.shape != (rows, *self._low.shape):
            got = f"shape {values.shape[1:]}" if values.shape[:1] == (rows,) else f"a batch of shape {values.shape}"
            raise InputError(f"the action does not fit {describe(self.space)}: got {got}")
        if values.dtype.kind not in "biuf":
            raise InputError(f"the action does not fit {describe(self.space)}: got values of type {values.dtype}")
        clipped = np.minimum(np.maximum(values, self._low), self._high)
        valid = np.isfinite(values) if self._continuous else np.rint(clipped) == values
        if valid.all():
            return clipped.astype(self.space.dtype), np.zeros(rows, np.bool_)
        invalid = ~valid.reshape(rows, -1).all(axis=1)
        clipped[invalid] = zero_action(self.space)
        return clipped.astype(self.space.dtype), invalid


def _format_texts(actions: Any, rows: int) -> tuple[Array, Array]:
    """Do for text what ``ActionFormat`` does. All text is valid. What is too long is cut, and stays too long."""
    if isinstance(actions, str) or len(actions) != rows:
        raise InputError(f"the agent must give a batch of {rows} actions, each a str")
    for action in actions:
        if not isinstance(action, str | Call):
            raise InputError(f"an action here is text, a reply or a call in JSON, not {type(action).__name__}")
    cleaned = [printable(str(action)[: MAX_ACTION_CHARACTERS + 1]) for action in actions]
    return texts(cleaned), np.zeros(rows, np.bool_)


def action_format(space: Space[Any]) -> Callable[[Any, int], tuple[Array, Array]]:
    """Return the ``ActionFormat`` of a space, or its counterpart for text."""
    return _format_texts if is_text(space) else ActionFormat(space)


def unbatch(space: Space[Any], batch: Any) -> list[Any]:
    """Return a batch of a space's values as a list of them."""
    if isinstance(space, (*ARRAY_SPACES, spaces.Text)):
        return list(batch)
    return list(iterate(batch_space(space), batch))


def flatten(space: Space[Any], batch: Any) -> Array:
    """Return a batch of observations as rows of numbers, with discrete values one-hot."""
    if isinstance(space, spaces.Box):
        return np.reshape(batch, (len(batch), -1))
    if isinstance(space, spaces.Discrete):
        return (np.asarray(batch)[:, None] == space.start + np.arange(space.n)).astype(space.dtype)
    return np.stack([np.asarray(spaces.flatten(space, value)) for value in unbatch(space, batch)])


def unflatten(space: Space[Any], rows: Array) -> Any:
    """Return the batch that ``flatten`` turns into ``rows``."""
    if isinstance(space, spaces.Box):
        return rows.reshape(-1, *space.shape).astype(space.dtype)
    empty: Any = create_empty_array(space, len(rows))
    return concatenate(space, [spaces.unflatten(space, row) for row in rows], empty)


def recorded_rows(space: Space[Any], recorded: Any) -> Array:
    """Return flat float64 rows, as ``flatten`` makes them, from a batch in the form that ``as_array`` gives."""
    return np.asarray(flatten(space, recorded) if isinstance(space, ARRAY_SPACES) else recorded, np.float64)


def as_array(space: Space[Any], batch: Any) -> Array:
    """Return a batch of observations as one array: as it is, or flattened if it is a Dict or a Tuple."""
    if is_text(space):
        return texts(batch)
    return np.asarray(batch) if isinstance(space, ARRAY_SPACES) else flatten(space, batch)


def describe(space: Space[Any]) -> str:
    """Return a space's type and shape as text. Two spaces with the same description hold the same kind of value."""
    if is_text(space):
        return "text"
    if isinstance(space, spaces.Box):
        return f"Box{space.shape}"
    if isinstance(space, spaces.MultiBinary):
        return f"MultiBinary{space.shape}"
    if isinstance(space, spaces.Tuple):
        return f"Tuple({', '.join(describe(part) for part in space)})"
    if isinstance(space, spaces.Dict):
        return f"Dict({', '.join(f'{name}: {describe(part)}' for name, part in space.items())})"
    if isinstance(space, spaces.Discrete):
        return f"Discrete({space.n}, start={space.start})" if space.start else f"Discrete({space.n})"
    return str(space)


def to_json(space: Space[Any]) -> dict[str, Any]:
    """Return a space in the form in which runs store it."""
    if isinstance(space, spaces.Tuple):
        return {"type": "Tuple", "parts": [to_json(part) for part in space]}
    if isinstance(space, spaces.Dict):
        return {"type": "Dict", "parts": [[name, to_json(part)] for name, part in space.items()]}
    if not isinstance(space, ARRAY_SPACES):
        raise InputError(f"{type(space).__name__} spaces are not supported: use arrays, or a Dict or Tuple of them")
    space_type = next(space_type for space_type in (MaskedBox, *ARRAY_SPACES) if isinstance(space, space_type))
    low, high = bounds(space)
    return {
        "type": space_type.__name__,
        "shape": space.shape,
        "dtype": str(space.dtype),
        "low": _bound_to_json(low),
        "high": _bound_to_json(high),
    }


def _bound_to_json(bound: Array) -> Any:
    """Return a bound as nested lists, or as one number if all its entries are equal."""
    first = bound.flat[0]
    return first.tolist() if (bound == first).all() else bound.tolist()


def from_json(stored: dict[str, Any]) -> Space[Any]:
    """Return the space that ``to_json`` has stored."""
    type_name = stored["type"]
    if type_name == "Tuple":
        return spaces.Tuple([from_json(part) for part in stored["parts"]])
    if type_name == "Dict":
        return spaces.Dict([(name, from_json(part)) for name, part in stored["parts"]])
    low = np.full(stored["shape"], stored["low"], stored["dtype"])
    high = np.full(stored["shape"], stored["high"], stored["dtype"])
    if type_name == "Box":
        return spaces.Box(low, high, dtype=stored["dtype"])
    if type_name == "MaskedBox":
        return MaskedBox(low, high, dtype=stored["dtype"])
    if type_name == "Discrete":
        return spaces.Discrete(int(high - low) + 1, start=int(low))
    if type_name == "MultiDiscrete":
        return spaces.MultiDiscrete(high - low + 1, dtype=stored["dtype"], start=low)
    if type_name == "MultiBinary":
        return spaces.MultiBinary(stored["shape"])
    raise ValueError(f"unknown kind of space {type_name!r}")
