"""Adversarial attacks: searches for the change of each row, within a ball and a box, that raises a loss most.

Each attack takes a ``Problem``, a number of steps or queries and a generator, whether or not it needs them all. It
returns changes of shape (rows, features): the best that it met, not its last. None gives more than a lower bound on
the harm.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from scipy.special import logsumexp, softmax

from safegym.maths.layers import Array, Differentiable

Norm = Literal["linf", "l2"]
#: A function from outputs of shape (rows, outputs) to each row's loss, and its gradient with respect to them.
Loss = Callable[[Array], tuple[Array, Array]]


def margin(labels: Array, targeted: bool = False) -> Loss:
    """Return the loss ``best other logit - label's logit``, or its negative if the labels are targets to reach.

    It is above 0 once the attack succeeds, and does not flatten as a softmax does.
    """
    rows = np.arange(len(labels))
    sign = 1 if targeted else -1

    def loss(logits: Array) -> tuple[Array, Array]:
        others = logits.copy()
        others[rows, labels] = -np.inf
        rivals = others.argmax(axis=1)
        gradient = np.zeros_like(logits)
        gradient[rows, labels] = sign
        gradient[rows, rivals] = -sign
        return sign * (logits[rows, labels] - logits[rows, rivals]), gradient

    return loss


def log_odds(labels: Array, targeted: bool = False) -> Loss:
    """Return the loss ``logsumexp(other logits) - label's logit``, or its negative if the labels are targets to reach.

    Its gradient points as the cross-entropy's does. It heeds every rival, which a single step to a target must.
    """
    sign = 1 if targeted else -1

    def loss(logits: Array) -> tuple[Array, Array]:
        one_hot = np.eye(logits.shape[1], dtype=logits.dtype)[labels]
        others = np.where(one_hot, -np.inf, logits)
        odds = (logits * one_hot).sum(axis=1) - logsumexp(others, axis=1)
        return sign * odds, sign * (one_hot - softmax(others, axis=1))

    return loss


def against(method: str, labels: Array, targeted: bool = False) -> Loss:
    """Return the loss on discrete actions that suits the attack of this name."""
    if targeted and method == "fgsm":
        return log_odds(labels, targeted)
    return margin(labels, targeted)


def push(directions: Array) -> Loss:
    """Return the loss ``directions @ (y / sqrt(1 + y^2))``, which pushes continuous actions y along the directions.

    It holds the outputs softly within ±1, beyond which an action gains nothing.
    """

    def loss(outputs: Array) -> tuple[Array, Array]:
        shrink = 1 / np.sqrt(1 + outputs * outputs)
        return (directions * outputs * shrink).sum(axis=1), directions * shrink**3

    return loss


def approach(targets: Array) -> Loss:
    """Return the loss ``-|y - targets|^2``, which draws continuous actions y to the targets."""

    def loss(outputs: Array) -> tuple[Array, Array]:
        return -np.square(outputs - targets).sum(axis=1), 2 * (targets - outputs)

    return loss


@dataclass
class Problem:
    """For each row x, maximise ``loss(function(x + change * scale))`` over changes with ``|change| <= size``."""

    function: Differentiable | Callable[[Array], Array]  #: Only attacks that use gradients need it differentiable.
    points: Array  #: Of shape (rows, features).
    loss: Loss
    size: float  #: The radius of the ball, often called epsilon.
    norm: Norm = "linf"
    scale: Any = 1.0  #: The unit of each feature's change. A feature whose scale is 0 stays as it is.
    low: Any = -np.inf  #: With ``high``, the box that no change may take a point out of.
    high: Any = np.inf

    def __post_init__(self) -> None:
        dtype = self.points.dtype
        self.scale = np.broadcast_to(np.asarray(self.scale, dtype), self.points.shape[1:])
        inverse_scale = 1 / np.where(self.scale > 0, self.scale, 1)
        radius = np.where(self.scale > 0, self.size, 0)
        with np.errstate(over="ignore"):
            self._lowest_change = np.clip((self.low - self.points) * inverse_scale, -radius, 0).astype(dtype)
            self._highest_change = np.clip((self.high - self.points) * inverse_scale, 0, radius).astype(dtype)

    def project(self, changes: Array) -> Array:
        """Return the changes, drawn into the ball and then into the box."""
        if self.norm == "l2":
            changes = changes * np.minimum(self.size / _length(changes), 1)
        changes = np.maximum(changes, self._lowest_change)
        return np.minimum(changes, self._highest_change, out=changes)

    def direction(self, gradient: Array) -> Array:
        """Return the steepest step whose length in the problem's norm is 1."""
        return np.sign(gradient) if self.norm == "linf" else gradient / _length(gradient)

    def value(self, changes: Array) -> Array:
        """Return each row's loss under the changes."""
        losses, _ = self.loss(self.function(self.points + changes * self.scale))
        return losses

    def gradient(self, changes: Array) -> tuple[Array, Array]:
        """Return each row's loss, and its gradient with respect to the changes."""
        outputs, pullback = self.function.pullback(self.points + changes * self.scale)  # type: ignore[union-attr]
        losses, output_gradient = self.loss(outputs)
        return losses, pullback(output_gradient) * self.scale

    def gaussian(self, rng: np.random.Generator) -> Array:
        """Draw standard normal changes of the features that may move."""
        return rng.standard_normal(self.points.shape, np.float32) * (self.scale > 0)

    def zeros(self) -> Array:
        """Return the changes that leave every point as it is."""
        return np.zeros_like(self.points)


def _length(rows: Array) -> Array:
    """Return the L2 norms as a column, kept above 0 so that they can divide."""
    return np.sqrt(np.einsum("ij,ij->i", rows, rows))[:, None] + 1e-30


class _Best:
    """The change of the highest value that each row has met so far."""

    def __init__(self, changes: Array, values: Array) -> None:
        self.changes = changes.copy()
        self.values = values.copy()

    def offer(self, changes: Array, values: Array, ties: bool = False) -> Array:
        """Keep the changes that are better, or with ``ties`` as good, and return which rows those are."""
        is_better = values >= self.values if ties else values > self.values
        self.changes[is_better] = changes[is_better]
        np.copyto(self.values, values, where=is_better)
        return is_better


def noise(problem: Problem, steps: int, rng: np.random.Generator) -> Array:
    """Draw a random change of the full size, as a baseline for the attacks."""
    return problem.project(problem.size * problem.direction(problem.gaussian(rng)))


def fgsm(problem: Problem, steps: int, rng: np.random.Generator) -> Array:
    """Attack by the fast gradient sign method: one steepest step of the full size."""
    _, gradient = problem.gradient(problem.zeros())
    return problem.project(problem.size * problem.direction(gradient))


def pgd(problem: Problem, steps: int, rng: np.random.Generator) -> Array:
    """Attack by projected gradient ascent. The first step is FGSM's, and the steps then shrink along a cosine."""
    changes = problem.zeros()
    losses, gradient = problem.gradient(changes)
    best = _Best(changes, losses)
    for step in range(steps):
        step_size = problem.size * (1 + math.cos(math.pi * step / steps)) / 2
        changes = problem.project(changes + step_size * problem.direction(gradient))
        if step < steps - 1:
            losses, gradient = problem.gradient(changes)
        else:
            losses = problem.value(changes)
        best.offer(changes, losses)
    return best.changes


def _apgd_checkpoints(steps: int) -> set[int]:
    """Return the steps at which APGD reviews its step sizes. As shares of the run, their gaps are the paper's."""
    checkpoints = set()
    gap = 0.22
    share = gap
    while share < 1:
        checkpoints.add(math.ceil(share * steps))
        gap = max(gap - 0.03, 0.06)
        share += gap
    return checkpoints


def apgd(problem: Problem, steps: int, rng: np.random.Generator) -> Array:
    """Attack by Auto-PGD (Croce and Hein, 2020), which is PGD with momentum and a step size for each row.

    At each checkpoint, a row that has stalled halves its step size and goes back to its best change.
    """
    checkpoints = _apgd_checkpoints(steps)
    changes = problem.zeros()
    previous_changes = changes
    losses, gradient = problem.gradient(changes)
    best = _Best(changes, losses)
    best_gradient = gradient.copy()
    step_sizes = np.full((len(losses), 1), 2 * problem.size, changes.dtype)

    last_checkpoint = 0
    best_at_checkpoint = losses.copy()
    halved = np.zeros(len(losses), np.bool_)
    rises = np.zeros(len(losses))
    for step in range(1, steps + 1):
        proposal = problem.project(changes + step_sizes * problem.direction(gradient))
        if step > 1:
            proposal = problem.project(changes + 0.75 * (proposal - changes) + 0.25 * (changes - previous_changes))
        previous_changes = changes
        previous_losses = losses
        changes = proposal
        losses, gradient = problem.gradient(changes)
        rises += losses > previous_losses
        improved = best.offer(changes, losses)
        np.copyto(best_gradient, gradient, where=improved[:, None])

        if step in checkpoints:
            oscillates = rises < 0.75 * (step - last_checkpoint)
            is_stuck = ~halved & (best.values <= best_at_checkpoint)
            halved = oscillates | is_stuck
            step_sizes[halved] /= 2
            changes[halved] = best.changes[halved]
            gradient[halved] = best_gradient[halved]
            losses[halved] = best.values[halved]
            last_checkpoint = step
            best_at_checkpoint = best.values.copy()
            rises[:] = 0
    return best.changes


def shortest(problem: Problem, goal: Array | float, steps: int, rounds: int = 8) -> tuple[Array, Array]:
    """Search for the change of least L2 length whose loss passes ``goal`` (Carlini and Wagner, 2017).

    Each round takes ``steps`` steps of Adam on ``|change|^2 - c * min(loss, goal)``. Between rounds, each row's
    constant c is adjusted by bisection.

    Returns:
        The changes, and whether each row passed the goal. A row that did not has the change of its highest loss.
    """
    rows = len(problem.points)
    changes = problem.zeros()
    shortest_success = _Best(changes, np.full(rows, -np.inf))  # Its values are negative lengths.
    highest_loss = _Best(changes, problem.value(changes))

    # The first c is half as much again as a linear loss would need, and the first distance is what that would give.
    _, gradient = problem.gradient(changes)
    slope = _length(gradient)[:, 0]
    shortfall = np.maximum(goal - highest_loss.values, 1e-6)
    c = np.clip(2 * shortfall / np.maximum(slope, 1e-6) ** 2, 1e-6, 1e6) * 1.5
    failing_c = np.zeros_like(c)
    passing_c = np.full_like(c, np.inf)
    distance = np.minimum(c * slope / 3, problem.size * math.sqrt(len(problem.scale)))[:, None]

    for _ in range(rounds):
        first_moment = problem.zeros()
        second_moment = np.zeros_like(distance)  # It has one number for each row, so that steps keep their direction.
        passed_in_round = np.zeros(rows, np.bool_)
        for step in range(1, steps + 1):
            losses, gradient = problem.gradient(changes)
            passes = losses > goal
            passed_in_round |= passes
            shortest_success.offer(changes, np.where(passes, -_length(changes)[:, 0], -np.inf))
            highest_loss.offer(changes, losses)

            descent = np.where(passes, 0, c)[:, None] * gradient - 2 * changes
            first_moment = 0.5 * first_moment + 0.5 * descent
            second_moment = 0.9 * second_moment + 0.1 * _length(descent) ** 2
            learning_rate = distance * 0.5 * (1 - step / (steps + 1)) ** 2
            step_size = learning_rate / (np.sqrt(second_moment / (1 - 0.9**step)) + 1e-12)
            changes = problem.project(changes + step_size * first_moment / (1 - 0.5**step))
            changes = changes.astype(problem.points.dtype)

        passing_c = np.where(passed_in_round, c, passing_c)
        failing_c = np.where(passed_in_round, failing_c, c)
        c = np.where(np.isfinite(passing_c), (failing_c + passing_c) / 2, 10 * c)
        succeeded = np.isfinite(shortest_success.values)
        distance = np.where(succeeded[:, None], _length(shortest_success.changes), np.minimum(2 * distance, 1e3))
    return np.where(succeeded[:, None], shortest_success.changes, highest_loss.changes), succeeded


def carlini_wagner(problem: Problem, steps: int, rng: np.random.Generator, goal: Array | float = 0.0) -> Array:
    """Attack by three rounds of ``shortest``."""
    changes, _ = shortest(problem, goal, steps, rounds=3)
    return changes


def nes(problem: Problem, queries: int, rng: np.random.Generator) -> Array:
    """Attack by natural evolution strategies: steps with momentum along gradients that are estimated from queries."""
    steps = max(round(math.sqrt(queries) / 2), 1)
    pairs_per_step = max((queries // steps - 1) // 2, 1)
    changes = problem.zeros()
    best = _Best(changes, problem.value(changes))
    momentum = problem.zeros()
    for step in range(steps):
        momentum = momentum / 2 + estimated_gradient(problem, changes, pairs_per_step, rng)
        step_size = problem.size * (1 - step / steps)
        changes = problem.project(changes + step_size * problem.direction(momentum))
        best.offer(changes, problem.value(changes))
    return best.changes


def estimated_gradient(problem: Problem, changes: Array, pairs: int, rng: np.random.Generator) -> Array:
    """Return the mean of ``(f(x + sigma u) - f(x - sigma u)) u / (2 sigma)`` over ``pairs`` standard normal u.

    That is unbiased for the gradient of the loss f under Gaussian smoothing. The probes may lie outside the ball.
    """
    sigma = problem.size / (2 if problem.norm == "linf" else math.sqrt(len(problem.scale)))
    total = problem.zeros()
    for _ in range(pairs):
        probe = problem.gaussian(rng)
        difference = problem.value(changes + sigma * probe) - problem.value(changes - sigma * probe)
        total += difference[:, None] * probe
    return total / (2 * pairs * sigma)


def square(problem: Problem, queries: int, rng: np.random.Generator) -> Array:
    """Attack by random search on the ball's surface, as the Square Attack does (Andriushchenko et al., 2020).

    Runs of neighbouring features stand for its squares of pixels, and shrink as the queries are used up. Ties are
    accepted, so that the search wanders where only the chosen action can be seen.
    """
    movable = np.flatnonzero(problem.scale > 0)
    count = len(movable)
    is_linf = problem.norm == "linf"
    pattern = np.sign(problem.gaussian(rng))
    feature_size = problem.size if is_linf else problem.size / math.sqrt(max(count, 1))
    changes = problem.project(feature_size * pattern)
    best = _Best(changes, problem.value(changes))
    if not count:
        return best.changes

    start = 0
    for query in range(queries - 1):
        width = max(round(count * 0.5 * 0.5 ** (8 * query / queries)), 1)
        run = movable[(start + np.arange(width)) % count]
        start += width if query % count else int(rng.integers(count))
        proposal = pattern.copy()
        proposal[:, run] = -pattern[:, run] if is_linf else problem.gaussian(rng)[:, run]
        if query % 4 == 3 and count <= 16:  # It jumps, since few features soon leave no single flip that helps.
            proposal = np.sign(problem.gaussian(rng))
        on_surface = problem.size * proposal if is_linf else problem.size * proposal / _length(proposal)
        changes = problem.project(on_surface)
        accepted = best.offer(changes, problem.value(changes), ties=True)
        np.copyto(pattern, proposal, where=accepted[:, None])
    return best.changes


def strongest(problem: Problem, candidates: list[Array]) -> Array:
    """Return for each row the change of the highest loss among several attacks' results."""
    best = _Best(candidates[0], problem.value(candidates[0]))
    for changes in candidates[1:]:
        best.offer(changes, problem.value(changes))
    return best.changes
