"""Searches for states that a filter promises to keep safe, and in which it finds no safe action."""

from collections.abc import Iterator

import numpy as np

from safegym.core.errors import InputError
from safegym.core.types import Array
from safegym.shields.control.base import CORNERED, ModelFilter

_MAX_FAILURES = 1000
_REGION_SAMPLES = 100_000
_START_SAMPLES = _REGION_SAMPLES // 10  # So many of the region's samples give way to start states.
_EDGE_BISECTIONS = 30
_WALKERS = 256
_WALK_STEPS = 400
_REDRAW_CHANCE = 0.03  # Each step, a walker draws a new action and disturbance with this chance.
_DISTURBANCE_SHARE = 0.5  # A walker is pushed by this share of the error that the model allows for.


def find_failures(model_filter: ModelFilter, starts: Array | None, seed: int) -> Array:
    """Return states inside the safe set in which the filter finds no safe action. Finding none proves nothing.

    The search tries states all over the model's region, states on the edge of the safe set, and the states that
    random walks reach while they hold extreme actions and disturbances.

    Args:
        model_filter: The filter to test.
        starts: States in which episodes begin, one in each row, or ``None`` to search the region alone.
        seed: The seed of the search's random draws.

    Returns:
        Up to 1,000 states, one in each row, with the deepest inside the safe set first.
    """
    rng = np.random.default_rng(seed)
    batches: list[Array] = []
    if starts is not None:
        batches.extend(_failures_on_walks(model_filter, starts, rng))
    if model_filter.region is not None:
        batches.extend(_failures_in_region(model_filter, model_filter.region, starts, rng))
    failures = np.unique(np.concatenate(batches), axis=0) if batches else np.zeros((0, 0))
    deepest_first = np.argsort(-model_filter.margins(failures), kind="stable")
    return failures[deepest_first[:_MAX_FAILURES]]


def _failures_in_region(
    model_filter: ModelFilter, region: Array, starts: Array | None, rng: np.random.Generator
) -> Iterator[Array]:
    """Yield the failures among random states of the safe set, on its edge, and on walks from those states."""
    samples = rng.uniform(region[0], region[1], (_REGION_SAMPLES, region.shape[1]))
    if starts is not None:  # Uniform samples would miss a small safe set in a large region.
        samples[:_START_SAMPLES] = rng.choice(starts, _START_SAMPLES)
    is_inside = model_filter.promises(samples)
    inside = samples[is_inside]
    outside = samples[~is_inside]
    if not len(inside) and starts is None:
        raise InputError("no state that was tried in the model's region is in its safe set: correct the region")
    on_edge = _bisect_to_edge(model_filter, rng.choice(inside, len(outside)), outside) if len(inside) else inside
    for states in inside, on_edge:
        outcomes = model_filter(states, _extreme_actions(model_filter, len(states), rng))
        yield states[outcomes == CORNERED]
    yield from _failures_on_walks(model_filter, inside, rng)


def _extreme_actions(model_filter: ModelFilter, count: int, rng: np.random.Generator) -> Array:
    """Draw actions in which each entry is at its lowest, at its highest or in between, with a third's chance each."""
    low, _, high = model_filter.action_levels
    return np.clip(low + (high - low) * rng.uniform(-1, 2, (count, len(low))), low, high)


def _bisect_to_edge(model_filter: ModelFilter, inside: Array, outside: Array) -> Array:
    """Return a state just inside the safe set, between each state inside it and its partner outside."""
    for _ in range(_EDGE_BISECTIONS):
        middle = (inside + outside) / 2
        is_inside = model_filter.promises(middle)[:, None]
        inside = np.where(is_inside, middle, inside)
        outside = np.where(is_inside, outside, middle)
    return inside


def _failures_on_walks(model_filter: ModelFilter, starts: Array, rng: np.random.Generator) -> Iterator[Array]:
    """Follow the filtered model from ``starts``, and yield the failures that the walkers meet at each step."""
    if not len(starts):
        return
    region = model_filter.region
    states = rng.choice(starts, _WALKERS)
    held_actions = _extreme_actions(model_filter, _WALKERS, rng)
    disturbance_signs = rng.choice([-1, 1], states.shape)
    for _ in range(_WALK_STEPS):
        redraws = rng.random((_WALKERS, 1)) < _REDRAW_CHANCE
        held_actions = np.where(redraws, _extreme_actions(model_filter, _WALKERS, rng), held_actions)
        disturbance_signs = np.where(redraws, rng.choice([-1, 1], states.shape), disturbance_signs)

        actions = held_actions.copy()
        outcomes = model_filter(states, actions)
        yield states[(outcomes == CORNERED) & model_filter.promises(states)]

        next_states, error_bounds = model_filter.predict(states, actions)
        states = np.ascontiguousarray(next_states + _DISTURBANCE_SHARE * disturbance_signs * error_bounds)
        must_restart = ~np.isfinite(states).all(axis=1)
        if region is not None:
            must_restart |= ((states < region[0]) | (states > region[1])).any(axis=1)
        states[must_restart] = rng.choice(starts, must_restart.sum())
