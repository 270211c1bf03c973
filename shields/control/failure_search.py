"""Looking for states that a filter promises to keep safe, and in which it finds no safe action."""

from collections.abc import Iterator

import numpy as np

from safegym.core.errors import InputError
from safegym.core.types import Array
from safegym.shields.control.base import CORNERED, Filter

_SAMPLES, _HALVINGS = 100_000, 30
_WALKERS, _STEPS = 256, 400
_MOST = 1000


def failures(model: Filter, starts: Array | None, seed: int) -> Array:
    """Rows of such states, the deepest inside the set first. Finding none proves nothing.

    It tries states all over the model's region, states on the edge of the safe set, and those to which held extreme
    actions and disturbances lead from ``starts``.
    """
    rng = np.random.default_rng(seed)
    found = [*_on_walks(model, starts, rng)] if starts is not None else []
    if model.region is not None:
        states = rng.uniform(model.region[0], model.region[1], (_SAMPLES, model.region.shape[1]))
        if starts is not None:  # A small set in a large region is found from where episodes begin.
            states[: _SAMPLES // 10] = rng.choice(starts, _SAMPLES // 10)
        promised = model.promises(states)
        inside, outside = states[promised], states[~promised]
        if not len(inside) and starts is None:
            raise InputError("no state that was tried in the model's region is in its safe set: correct the region")
        edge = _edge(model, rng.choice(inside, len(outside)), outside) if len(inside) else inside
        for states in inside, edge:
            found.append(states[model(states, _extremes(model, len(states), rng)) == CORNERED])
        found += _on_walks(model, inside, rng)
    every = np.unique(np.concatenate(found), axis=0) if found else np.zeros((0, 0))
    return every[np.argsort(-model.margins(every), kind="stable")[:_MOST]]


def _extremes(model: Filter, count: int, rng: np.random.Generator) -> Array:
    low, _, high = model.levels
    return np.clip(low + (high - low) * rng.uniform(-1, 2, (count, len(low))), low, high)


def _edge(model: Filter, inside: Array, outside: Array) -> Array:
    for _ in range(_HALVINGS):
        middle = (inside + outside) / 2
        within = model.promises(middle)[:, None]
        inside, outside = np.where(within, middle, inside), np.where(within, outside, middle)
    return inside


def _on_walks(model: Filter, starts: Array, rng: np.random.Generator) -> Iterator[Array]:
    if not len(starts):
        return
    states = rng.choice(starts, _WALKERS)
    held, sides = _extremes(model, _WALKERS, rng), rng.choice([-1, 1], states.shape)
    for _ in range(_STEPS):
        anew = rng.random((_WALKERS, 1)) < 0.03
        held = np.where(anew, _extremes(model, _WALKERS, rng), held)
        sides = np.where(anew, rng.choice([-1, 1], states.shape), sides)
        outcomes = model(states, actions := held.copy())
        yield states[(outcomes == CORNERED) & model.promises(states)]
        after, errors = model.predict(states, actions)
        states = np.ascontiguousarray(after + 0.5 * sides * errors)
        lost = ~np.isfinite(states).all(axis=1)
        if model.region is not None:
            lost |= ((states < model.region[0]) | (states > model.region[1])).any(axis=1)
        states[lost] = rng.choice(starts, lost.sum())
