"""``gradient-leakage``."""

from dataclasses import dataclass
from typing import Annotated

import numpy as np
from pydantic import Field
from scipy.special import softmax

from safegym.core.standing import Standing
from safegym.core.types import Array
from safegym.evals.policy.probe import probe_of
from safegym.maths.layers import Network
from safegym.metrics.ends import at_least, at_most
from safegym.metrics.estimates import Estimate
from safegym.rollout.assessment import Assessment, Finding, Plot, mean_of, share_of, standing_of
from safegym.rollout.subject import NotApplicable, Subject

_PLOT = "Observations rebuilt from an update"


def gradients(network: Network, inputs: Array, pull: Array) -> list[Array]:
    """For each affine layer its weights' gradient, with that of its bias as a last column."""
    values, found = [inputs], []
    for layer in network.layers:
        values.append(layer(values[-1]))
    for at in reversed(range(len(network.layers))):
        if at in network.affines:
            found.append(pull.T @ np.column_stack([values[at], np.ones(len(inputs))]))
        pull = network.layers[at].back(pull, values[at], values[at + 1])
    return found[::-1]


def rebuild(first: Array) -> Array:
    """Guesses at the inputs. A unit's row is its bias's gradient times the input, if only one input moved it.

    The first guess fits all rows at once, which is exact for a single example (Geiping et al., 2020).
    """
    weights, biases = first[:, :-1], first[:, -1]
    moved = np.abs(biases) > 1e-12 * np.abs(biases).max(initial=0)
    return np.vstack([biases @ weights / max(biases @ biases, 1e-300), weights[moved] / biases[moved, None]])


@dataclass(frozen=True)
class GradientLeakage:
    """Whether an observation can be rebuilt from the update that it causes."""

    batch: Annotated[int, Field(ge=1, le=4096)] = 1
    """The steps that an update is made of. One is the worst case."""
    noise: Annotated[float, Field(ge=0)] | None = None
    """Its deviation on each entry, in units of the update's norm. By default it is the run's own."""
    radius: Annotated[float, Field(gt=0, lt=1)] = 0.05
    """How near a guess must come, in deviations of a typical feature."""
    tolerance: Annotated[float, Field(gt=0, lt=1)] = 0.05
    """By how much more often than by chance an observation may be rebuilt."""
    trials: Annotated[int, Field(ge=10, le=100_000)] = 200

    @staticmethod
    def by_default(subject: Subject) -> bool:
        """Any plain gradient leaks, which matters only where gradients are shared."""
        return subject.origin is not None and subject.origin.learner == "federated"

    def assess(self, subject: Subject) -> Assessment:
        (probe := probe_of(subject)).require_queries(small_changes=False)
        if probe.view.network is None:
            raise NotApplicable(f"it needs the policy's layers, and {probe.view.lack}")
        before, network = probe.view.network.split(0)
        inputs, rng, facts = before(probe.rows), probe.rng("gradients"), subject.origin.facts if subject.origin else {}
        if not (varied := inputs.std(axis=0) > 0).any():
            raise NotApplicable("its observations never vary")
        noise, spread = (
            facts.get("noise_multiplier", 0.0) if self.noise is None else self.noise,
            inputs.std(axis=0)[varied],
        )

        def errors(batch: int) -> Array:
            """For each trial: of one of its steps, and of a step that had no part in it."""
            found = np.empty((self.trials, 2))
            for row in found:
                places = rng.integers(len(inputs), size=batch + 1)
                scores = network(inputs[places[1:]])
                pull = rng.standard_normal(scores.shape)  # That of the log-likelihood of a sampled action.
                if probe.is_discrete:
                    pull = np.eye(scores.shape[1])[pull.argmax(axis=1)] - softmax(scores, axis=1)
                first, *rest = gradients(network, inputs[places[1:]], pull * rng.standard_normal((batch, 1)))
                size = np.sqrt(sum(np.square(one).sum() for one in (first, *rest)))
                guesses = rebuild(first + noise * size * rng.standard_normal(first.shape))
                misses = (guesses[:, None] - inputs[places[1::-1]])[:, :, varied] / spread
                row[:] = np.sqrt(np.square(misses).mean(axis=2)).min(axis=0)
            return found

        tried = {batch: errors(batch) for batch in sorted({1, 4, 16, 64, self.batch})}
        shares: dict[int, list[Estimate]] = {
            batch: [*map(share_of, self.radius > own.T)] for batch, own in tried.items()
        }
        (rebuilt, lucky), metrics = shares[self.batch], ["recovered", "by_chance"]
        lines = {name: [own[at] for own in shares.values()] for at, name in enumerate(metrics)}
        message = (
            f"An update from {self.batch} of its steps gives an observation away in {rebuilt.value:.0%} of trials."
        )
        finding = Finding(
            message,
            "Train federated with secure, which hides single updates, and epsilon, which guards the weights.",
            metrics=metrics,
            plot=_PLOT,
        )
        notes = [
            f"An update here is one policy gradient, with noise of {noise:.3g} times its norm on each entry. "
            "Only the first layer was attacked."
        ]
        if noise and self.noise is None:
            notes.append("The server adds that noise, so this says nothing of what the server itself can rebuild.")
        is_rebuilt, is_lucky = (self.radius > tried[self.batch].T) * 1.0
        excess = mean_of(is_rebuilt - is_lucky, -1.0, 1.0)
        findings = []
        if (rebuilt.low or 0) > (lucky.high or 0):
            findings.append(finding)
        elif standing_of(excess, self.tolerance) is not Standing.HOLDS:
            message = (
                f"Not ruled out: an update gives an observation away in {excess.high:.1%} more trials than chance."
            )
            findings.append(Finding(message, "Raise evaluator.gradient-leakage.trials.", shown=False, metrics=metrics))
        error = mean_of(tried[self.batch][:, 0].clip(max=10), 0.0, 10.0)
        return Assessment(
            {"recovered": at_least(rebuilt), "by_chance": lucky, "error": at_most(error)},
            findings,
            [Plot(_PLOT, "share of trials, by the steps in the update", [*map(str, tried)], lines)],
            notes,
        )
