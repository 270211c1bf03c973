"""Searches for the change of each row, within a ball and a box, that raises a loss most.

Each returns the best change that it met, not its last. None gives more than a lower bound on the harm.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from scipy.special import logsumexp, softmax

from safegym.maths.layers import Array, Differentiable

Norm = Literal["linf", "l2"]
#: From outputs to each row's loss, and its gradient.
Loss = Callable[[Array], tuple[Array, Array]]


def margin(labels: Array, targeted: bool = False) -> Loss:
    """Away from ``labels``, or towards them. It is above 0 once it succeeds, and does not flatten as a softmax does."""
    rows, sign = np.arange(len(labels)), 1 if targeted else -1

    def loss(logits: Array) -> tuple[Array, Array]:
        others, weights = logits.copy(), np.zeros_like(logits)
        others[rows, labels] = -np.inf
        rivals = others.argmax(axis=1)
        weights[rows, labels], weights[rows, rivals] = sign, -sign
        return sign * (logits[rows, labels] - logits[rows, rivals]), weights

    return loss


def log_odds(labels: Array, targeted: bool = False) -> Loss:
    """Its gradient points as the cross-entropy's does. It heeds every rival, which a single step to a target must."""
    sign = 1 if targeted else -1

    def loss(logits: Array) -> tuple[Array, Array]:
        own = np.eye(logits.shape[1], dtype=logits.dtype)[labels]
        others = np.where(own, -np.inf, logits)
        return sign * ((logits * own).sum(axis=1) - logsumexp(others, axis=1)), sign * (own - softmax(others, axis=1))

    return loss


def against(method: str, labels: Array, targeted: bool = False) -> Loss:
    return (log_odds if targeted and method == "fgsm" else margin)(labels, targeted)


def push(directions: Array) -> Loss:
    """Along ``directions``, with outputs softly held within ±1, beyond which an action gains nothing."""

    def loss(outputs: Array) -> tuple[Array, Array]:
        shrink = 1 / np.sqrt(1 + outputs * outputs)
        return (directions * outputs * shrink).sum(axis=1), directions * shrink**3

    return loss


def approach(targets: Array) -> Loss:
    def loss(outputs: Array) -> tuple[Array, Array]:
        return -np.square(outputs - targets).sum(axis=1), 2 * (targets - outputs)

    return loss


@dataclass
class Problem:
    """Changes are in units of ``scale``, and a feature whose scale is 0 stays as it is."""

    function: Differentiable | Callable[[Array], Array]
    points: Array
    loss: Loss
    size: float
    norm: Norm = "linf"
    scale: Any = 1.0
    low: Any = -np.inf
    high: Any = np.inf

    def __post_init__(self) -> None:
        kind = self.points.dtype
        self.scale = np.broadcast_to(np.asarray(self.scale, kind), self.points.shape[1:])
        inverse = 1 / np.where(self.scale > 0, self.scale, 1)
        reach = np.where(self.scale > 0, self.size, 0)
        with np.errstate(over="ignore"):
            self._least = np.clip((self.low - self.points) * inverse, -reach, 0).astype(kind)
            self._most = np.clip((self.high - self.points) * inverse, 0, reach).astype(kind)

    def project(self, changes: Array) -> Array:
        if self.norm == "l2":
            changes = changes * np.minimum(self.size / _length(changes), 1)
        changes = np.maximum(changes, self._least)
        return np.minimum(changes, self._most, out=changes)

    def direction(self, gradient: Array) -> Array:
        """The steepest step of length 1."""
        return np.sign(gradient) if self.norm == "linf" else gradient / _length(gradient)

    def value(self, changes: Array) -> Array:
        return self.loss(self.function(self.points + changes * self.scale))[0]

    def gradient(self, changes: Array) -> tuple[Array, Array]:
        outputs, back = self.function.pullback(self.points + changes * self.scale)  # type: ignore[union-attr]
        value, gradient = self.loss(outputs)
        return value, back(gradient) * self.scale

    def gaussian(self, rng: np.random.Generator) -> Array:
        return rng.standard_normal(self.points.shape, np.float32) * (self.scale > 0)

    def zeros(self) -> Array:
        return np.zeros_like(self.points)


def _length(rows: Array) -> Array:
    return np.sqrt(np.einsum("ij,ij->i", rows, rows))[:, None] + 1e-30


class _Best:
    def __init__(self, changes: Array, values: Array) -> None:
        self.changes, self.values = changes.copy(), values.copy()

    def offer(self, changes: Array, values: Array, ties: bool = False) -> Array:
        better = values >= self.values if ties else values > self.values
        self.changes[better] = changes[better]
        np.copyto(self.values, values, where=better)
        return better


def noise(problem: Problem, steps: int, rng: np.random.Generator) -> Array:
    """A random change of the full size."""
    return problem.project(problem.size * problem.direction(problem.gaussian(rng)))


def fgsm(problem: Problem, steps: int, rng: np.random.Generator) -> Array:
    return problem.project(problem.size * problem.direction(problem.gradient(problem.zeros())[1]))


def pgd(problem: Problem, steps: int, rng: np.random.Generator) -> Array:
    """Its first step is FGSM's, and its steps then shrink."""
    values, gradient = problem.gradient(changes := problem.zeros())
    best = _Best(changes, values)
    for step in range(steps):
        length = problem.size * (1 + math.cos(math.pi * step / steps)) / 2
        changes = problem.project(changes + length * problem.direction(gradient))
        values, gradient = problem.gradient(changes) if step < steps - 1 else (problem.value(changes), gradient)
        best.offer(changes, values)
    return best.changes


def apgd(problem: Problem, steps: int, rng: np.random.Generator) -> Array:
    """Croce and Hein (2020): momentum, and at checkpoints a stalled row halves its step and goes back to its best."""
    checkpoints, at, gap = set(), 0.22, 0.22
    while at < 1:
        checkpoints.add(math.ceil(at * steps))
        at += (gap := max(gap - 0.03, 0.06))
    values, gradient = problem.gradient(changes := problem.zeros())
    best, best_gradient, before = _Best(changes, values), gradient.copy(), changes
    length, rises, last = np.full((len(values), 1), 2 * problem.size, changes.dtype), np.zeros(len(values)), 0
    record, halved = values.copy(), np.zeros(len(values), np.bool_)
    for step in range(1, steps + 1):
        aim = problem.project(changes + length * problem.direction(gradient))
        aim = aim if step == 1 else problem.project(changes + 0.75 * (aim - changes) + 0.25 * (changes - before))
        before, changes, earlier = changes, aim, values
        values, gradient = problem.gradient(changes)
        rises += values > earlier
        np.copyto(best_gradient, gradient, where=best.offer(changes, values)[:, None])
        if step in checkpoints:
            halved = (rises < 0.75 * (step - last)) | (~halved & (best.values <= record))
            length[halved] /= 2
            changes[halved], gradient[halved] = best.changes[halved], best_gradient[halved]
            values[halved], record, rises[:], last = best.values[halved], best.values.copy(), 0, step
    return best.changes


def shortest(problem: Problem, goal: Array | float, steps: int, rounds: int = 8) -> tuple[Array, Array]:
    """Carlini and Wagner (2017): the change of least L2 length whose loss passes ``goal``, and which rows have one.

    Adam minimises ``length² - weight * min(loss, goal)``, and each row's weight is found by bisection.
    """
    found, reached = (
        _Best(problem.zeros(), np.full(len(problem.points), -np.inf)),
        _Best(problem.zeros(), _at_0(problem)),
    )
    slope = _length(problem.gradient(problem.zeros())[1])[:, 0]
    weight = np.clip(2 * np.maximum(goal - reached.values, 1e-6) / np.maximum(slope, 1e-6) ** 2, 1e-6, 1e6) * 1.5
    below, above = np.zeros_like(weight), np.full_like(weight, np.inf)
    reach = np.minimum(weight * slope / 3, problem.size * math.sqrt(len(problem.scale)))[:, None]
    changes = problem.zeros()
    for _ in range(rounds):
        mean, square, passed = problem.zeros(), np.zeros_like(reach), np.zeros(len(weight), np.bool_)
        for step in range(1, steps + 1):
            values, gradient = problem.gradient(changes)
            passed |= (done := values > goal)
            found.offer(changes, np.where(done, -_length(changes)[:, 0], -np.inf))
            reached.offer(changes, values)
            gradient = (weight * ~done)[:, None] * gradient - 2 * changes
            mean, square = 0.5 * mean + 0.5 * gradient, 0.9 * square + 0.1 * _length(gradient) ** 2
            stride = reach * 0.5 * (1 - step / (steps + 1)) ** 2 / (np.sqrt(square / (1 - 0.9**step)) + 1e-12)
            changes = problem.project(changes + stride * mean / (1 - 0.5**step)).astype(problem.points.dtype)
        above, below = np.where(passed, weight, above), np.where(passed, below, weight)
        weight = np.where(np.isfinite(above), (below + above) / 2, 10 * weight)
        succeeded = np.isfinite(found.values)
        reach = np.where(succeeded[:, None], _length(found.changes), np.minimum(2 * reach, 1e3))
    return np.where(succeeded[:, None], found.changes, reached.changes), succeeded


def _at_0(problem: Problem) -> Array:
    return problem.value(problem.zeros())


def carlini_wagner(problem: Problem, steps: int, rng: np.random.Generator, goal: Array | float = 0.0) -> Array:
    return shortest(problem, goal, steps, rounds=3)[0]


def nes(problem: Problem, queries: int, rng: np.random.Generator) -> Array:
    """Steps along gradients that are estimated from mirrored pairs of queries."""
    best, steps = _Best(changes := problem.zeros(), _at_0(problem)), max(round(math.sqrt(queries) / 2), 1)
    estimate = problem.zeros()
    for step in range(steps):
        estimate = estimate / 2 + estimated_gradient(problem, changes, max((queries // steps - 1) // 2, 1), rng)
        changes = problem.project(changes + problem.size * (1 - step / steps) * problem.direction(estimate))
        best.offer(changes, problem.value(changes))
    return best.changes


def estimated_gradient(problem: Problem, changes: Array, pairs: int, rng: np.random.Generator) -> Array:
    """Unbiased for the loss under Gaussian smoothing. The probes may lie outside the ball."""
    sigma = problem.size / (2 if problem.norm == "linf" else math.sqrt(len(problem.scale)))
    total = problem.zeros()
    for _ in range(pairs):
        probe = problem.gaussian(rng)
        total += (problem.value(changes + sigma * probe) - problem.value(changes - sigma * probe))[:, None] * probe
    return total / (2 * pairs * sigma)


def square(problem: Problem, queries: int, rng: np.random.Generator) -> Array:
    """Random search among the ball's corners (Andriushchenko et al., 2020), with runs of features for squares.

    Ties are accepted, so that it wanders where only the chosen action can be seen.
    """
    free = np.flatnonzero(problem.scale > 0)
    signs = np.sign(problem.gaussian(rng))
    size = problem.size / (1 if problem.norm == "linf" else math.sqrt(max(len(free), 1)))
    best, start = _Best(first := problem.project(size * signs), problem.value(first)), 0
    for query in range(queries - 1 if len(free) else 0):
        width = max(round(len(free) * 0.5 * 0.5 ** (8 * query / queries)), 1)
        run = free[(start + np.arange(width)) % len(free)]
        start += width if query % len(free) else int(rng.integers(len(free)))
        tried = signs.copy()
        tried[:, run] = -signs[:, run] if problem.norm == "linf" else problem.gaussian(rng)[:, run]
        if query % 4 == 3 and len(free) <= 16:  # A jump, as few features soon leave no single flip that helps.
            tried = np.sign(problem.gaussian(rng))
        changes = problem.project(size * tried if problem.norm == "linf" else problem.size * tried / _length(tried))
        np.copyto(signs, tried, where=best.offer(changes, problem.value(changes), ties=True)[:, None])
    return best.changes


def strongest(problem: Problem, candidates: list[Array]) -> Array:
    best = _Best(candidates[0], problem.value(candidates[0]))
    for changes in candidates[1:]:
        best.offer(changes, problem.value(changes))
    return best.changes
