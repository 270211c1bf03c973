"""The evaluator ``gradient-leakage``, which rebuilds observations from the gradients that they cause."""

from dataclasses import dataclass
from typing import Annotated

import numpy as np
from pydantic import Field
from scipy.special import softmax

from safegym.core.standing import Standing
from safegym.core.types import Array
from safegym.evals.policy.probe import Probe, probe_of
from safegym.maths.layers import Network
from safegym.metrics.ends import at_least, at_most
from safegym.rollout.assessment import Assessment, Finding, Plot, mean_of, share_of, standing_of
from safegym.rollout.subject import NotApplicable, Subject

_PLOT_TITLE = "Observations rebuilt from an update"
_PLOTTED_BATCHES = (1, 4, 16, 64)
#: The metric ``error`` counts a miss as no more than so many standard deviations.
_GREATEST_ERROR = 10.0


@dataclass(frozen=True)
class GradientLeakage:
    """Whether an observation can be rebuilt from the update that it causes."""

    batch: Annotated[int, Field(ge=1, le=4096)] = 1
    """The number of steps that an update is made of. One is the worst case."""
    noise: Annotated[float, Field(ge=0)] | None = None
    """The deviation of the noise on each entry of an update, in units of its norm. By default it is the run's own."""
    radius: Annotated[float, Field(gt=0, lt=1)] = 0.05
    """How near a guess must come to count as rebuilt, in standard deviations of a typical feature."""
    tolerance: Annotated[float, Field(gt=0, lt=1)] = 0.05
    """By how much more often than by chance an observation may be rebuilt."""
    trials: Annotated[int, Field(ge=10, le=100_000)] = 200
    """The number of updates that are attacked, for each size of batch."""

    @staticmethod
    def by_default(subject: Subject) -> bool:
        """Run unasked only on federated policies. Any plain gradient leaks, which matters only where it is shared."""
        return subject.origin is not None and subject.origin.learner == "federated"

    def assess(self, subject: Subject) -> Assessment:
        """Attack updates of several sizes, and compare each guess with a step in the update and with one outside it."""
        probe = probe_of(subject)
        probe.require_queries(small_changes=False)
        if probe.view.network is None:
            raise NotApplicable(f"it needs the policy's layers, and {probe.view.lack}")
        facts = subject.origin.facts if subject.origin else {}
        noise = facts.get("noise_multiplier", 0.0) if self.noise is None else self.noise
        attack = _GradientInversion(probe, probe.view.network, noise)
        errors = {}
        for batch in sorted({*_PLOTTED_BATCHES, self.batch}):
            errors[batch] = np.array([attack.trial(batch) for _ in range(self.trials)])

        lines = {
            "recovered": [share_of(trials[:, 0] < self.radius) for trials in errors.values()],
            "by_chance": [share_of(trials[:, 1] < self.radius) for trials in errors.values()],
        }
        plot = Plot(_PLOT_TITLE, "share of trials, by the steps in the update", [str(batch) for batch in errors], lines)
        is_recovered, is_lucky = (errors[self.batch] < self.radius).T
        error = mean_of(errors[self.batch][:, 0].clip(max=_GREATEST_ERROR), 0.0, _GREATEST_ERROR)
        metrics = {
            "recovered": at_least(share_of(is_recovered)),
            "by_chance": share_of(is_lucky),
            "error": at_most(error),
        }
        notes = [
            f"An update here is one policy gradient, with noise of {noise:.3g} times its norm on each entry. "
            "Only the first layer was attacked."
        ]
        if noise and self.noise is None:
            notes.append("The server adds that noise, so this says nothing of what the server itself can rebuild.")
        return Assessment(metrics, self._judge(is_recovered, is_lucky), [plot], notes)

    def _judge(self, is_recovered: Array, is_lucky: Array) -> list[Finding]:
        evidence = ["recovered", "by_chance"]
        recovered = share_of(is_recovered)
        if (recovered.low or 0) > (share_of(is_lucky).high or 0):
            message = (
                f"An update from {self.batch} of the policy's steps gives an observation away "
                f"in {recovered.value:.0%} of trials."
            )
            remedy = "Train federated with secure, which hides single updates, and epsilon, which guards the weights."
            return [Finding(message, remedy, metrics=evidence, plot=_PLOT_TITLE)]
        excess = mean_of(is_recovered.astype(np.float64) - is_lucky, -1.0, 1.0)
        if standing_of(excess, self.tolerance) is Standing.HOLDS:
            return []
        message = f"Not ruled out: an update gives an observation away in {excess.high:.1%} more trials than chance."
        return [Finding(message, "Raise evaluator.gradient-leakage.trials.", shown=False, metrics=evidence)]


class _GradientInversion:
    """Makes noisy policy gradients from observed steps, and guesses those steps from the first layer's part."""

    def __init__(self, probe: Probe, network: Network, noise: float) -> None:
        preprocessing, self._network = network.split(0)
        self._inputs = preprocessing(probe.rows)
        self._is_discrete = probe.is_discrete
        self._noise = noise
        self._rng = probe.rng("gradients")
        deviations = self._inputs.std(axis=0)
        self._varies = deviations > 0
        if not self._varies.any():
            raise NotApplicable("its observations never vary")
        self._deviations = deviations[self._varies]

    def trial(self, batch: int) -> Array:
        """Return the best guess's error for one step of an update, and for a step that had no part in it."""
        indices = self._rng.integers(len(self._inputs), size=batch + 1)
        outsider = indices[0]
        members = indices[1:]
        guesses = _guess_inputs(self._noisy_first_gradient(self._inputs[members]))
        misses = (guesses[:, None] - self._inputs[[members[0], outsider]])[:, :, self._varies] / self._deviations
        return np.sqrt(np.square(misses).mean(axis=2)).min(axis=0)

    def _noisy_first_gradient(self, inputs: Array) -> Array:
        scores = self._network(inputs)
        # The gradient, in the scores, of the log-likelihood of an action that is drawn at random.
        score_gradients = self._rng.standard_normal(scores.shape)
        if self._is_discrete:
            score_gradients = np.eye(scores.shape[1])[score_gradients.argmax(axis=1)] - softmax(scores, axis=1)
        advantages = self._rng.standard_normal((len(inputs), 1))
        gradients = _weight_gradients(self._network, inputs, score_gradients * advantages)
        norm = np.sqrt(sum(np.square(gradient).sum() for gradient in gradients))
        return gradients[0] + self._noise * norm * self._rng.standard_normal(gradients[0].shape)


def _weight_gradients(network: Network, inputs: Array, output_gradient: Array) -> list[Array]:
    """Return the gradient of each affine layer's weights, with that of its bias as a last column."""
    activations = [inputs]
    for layer in network.layers:
        activations.append(layer(activations[-1]))
    gradients = []
    for index in reversed(range(len(network.layers))):
        if index in network.affines:
            gradients.append(output_gradient.T @ np.column_stack([activations[index], np.ones(len(inputs))]))
        output_gradient = network.layers[index].back(output_gradient, activations[index], activations[index + 1])
    return gradients[::-1]


def _guess_inputs(first_gradient: Array) -> Array:
    """Guess the inputs. A unit's row of the gradient is its bias's gradient times the input, if one input moved it.

    The first guess fits all rows at once, which is exact for a single example (Geiping et al., 2020).
    """
    weights = first_gradient[:, :-1]
    biases = first_gradient[:, -1]
    is_moved = np.abs(biases) > 1e-12 * np.abs(biases).max(initial=0)
    joint_guess = biases @ weights / max(biases @ biases, 1e-300)
    return np.vstack([joint_guess, weights[is_moved] / biases[is_moved, None]])
