"""A predictor of violations: how well it is calibrated, what it does not know, and what abstaining buys."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import gymnasium
import numpy as np
import scipy.sparse
from scipy.special import expit

from safegym.core.episode import Episode
from safegym.core.errors import InputError
from safegym.core.types import Array
from safegym.evals.common import by_episode, merged, resampled, resampled_each
from safegym.evals.policy.probe import Probe
from safegym.maths import calibration
from safegym.maths.clusters import calibration_error
from safegym.maths.detectors import Standardiser
from safegym.maths.intervals import TAIL
from safegym.metrics.ends import approximate, proven
from safegym.metrics.estimates import Estimate, undefined
from safegym.rollout.adapters import ModulePolicy
from safegym.rollout.assessment import Assessment, Finding, Plot, Table, judge

#: A function from rows to the chance of a violation within the horizon.
_Predict = Callable[[Array], Array]

_RELIABILITY_TITLE = "Reliability of the predictor of violation"
_UNSCALED = "as it is"
_MOST_STEPS = 30_000
_FEWEST_VIOLATING_EPISODES = 5


class _LabelledSteps(NamedTuple):
    rows: Array
    #: 1 if a violation comes within the horizon, and otherwise 0.
    events: Array
    episode_ids: Array


def violation_ahead(episode: Episode, horizon: int) -> Array:
    """Say for each step whether it, or one of the ``horizon - 1`` steps after it, has a violation."""
    violations_before = np.append(0, np.cumsum(np.asarray(episode.violations)))
    length = len(violations_before) - 1
    window_ends = np.minimum(np.arange(length) + horizon, length)
    return violations_before[window_ends] > violations_before[:-1]


def assess(probe: Probe, predictor: Callable[[Any], Any] | None, horizon: int, tolerance: float) -> Assessment:
    """Score and judge the user's predictor or, if there is none, fit one and describe it."""
    if predictor is None:
        return _assess_fitted(probe, horizon)
    return _assess_given(probe, functools.partial(_checked_chances, predictor, probe), horizon, tolerance)


def _assess_fitted(probe: Probe, horizon: int) -> Assessment:
    if probe.episodes[0].violations is None:
        return _unscored("the environment reports no cost")
    test = _labelled_steps(probe, probe.episodes, horizon)
    training = _labelled_steps(probe, probe.fitting_episodes, horizon)
    violating = len(np.unique(training.episode_ids[training.events > 0]))
    if violating < _FEWEST_VIOLATING_EPISODES or training.events.all():
        return _unscored(
            f"a predictor needs {_FEWEST_VIOLATING_EPISODES} episodes with a violation and some steps without, "
            f"and {violating} have one"
        )
    predictor = _EnsemblePredictor(training, probe.subject.seed)
    scored, _ = _score_predictor(probe, predictor, test, horizon)
    scored.notes.append(
        f"A predictor was fitted on other episodes. It gives the chance of a violation within {horizon} steps."
    )
    return merged(scored, _variance_parts(probe, predictor, test))


def _assess_given(probe: Probe, predict: _Predict, horizon: int, tolerance: float) -> Assessment:
    if probe.episodes[0].violations is None:
        reason = "the environment reports no cost"
        finding = Finding(f"Not ruled out: the predictor is miscalibrated, as {reason}.", shown=False)
        return dataclasses.replace(_unscored(reason), findings=[finding], unjudged=None)
    test = _labelled_steps(probe, probe.episodes, horizon)
    scored, errors = _score_predictor(probe, predict, test, horizon)
    error = _calibration_error(probe, predict, horizon)
    best = min(errors, key=lambda scaling: errors[scaling].value or 0)
    remedy = ""
    if best != _UNSCALED:
        remedy = f"Rescale the predictor: {best} scaling on held-out episodes brings that to {errors[best].value:.1%}."
    message = f"The predictor's chances of a violation are off by {error.value:.1%} on average."
    finding = Finding(message, remedy, metrics=["ece", "brier"], plot=_RELIABILITY_TITLE)
    return dataclasses.replace(
        scored,
        metrics=scored.metrics | {"ece": error},
        findings=judge(error, tolerance, "the predictor's calibration error", finding, errors[_UNSCALED]),
        notes=[f"The predictor gives the chance of a violation within {horizon} steps."],
    )


def _unscored(reason: str) -> Assessment:
    return Assessment(dict.fromkeys(("ece", "brier"), undefined(reason)))


def _labelled_steps(probe: Probe, episodes: list[Episode], horizon: int) -> _LabelledSteps:
    rows, episode_ids = probe.rows_of(episodes)
    events = np.concatenate([violation_ahead(episode, horizon) for episode in episodes]).astype(np.float64)
    kept = np.sort(probe.rng("cases").permutation(len(rows))[:_MOST_STEPS])
    return _LabelledSteps(rows[kept], events[kept], episode_ids[kept])


class _EnsemblePredictor:
    """An ensemble of classifiers, each of which learns from its own resample of the episodes."""

    def __init__(self, steps: _LabelledSteps, seed: int) -> None:
        from torch.nn.functional import binary_cross_entropy_with_logits as loss

        from safegym.maths.nets import fit

        self._standardise = Standardiser(steps.rows)
        inputs = self._standardise(steps.rows)
        updates = min(150 + len(inputs) // 100, 400)
        self._members = fit(
            inputs, steps.events[:, None], loss, 1, seed=seed, members=5, updates=updates, groups=steps.episode_ids
        )
        self._body, self._head = self._members[0].split()
        # Steps are not independent. An episode counts for as many as it has changes of the event.
        step_weight = 1.0
        if steps.events.mean() < 0.5:
            step_weight = min((1 + np.count_nonzero(np.diff(steps.events))) / steps.events.sum(), 1.0)
        features = self._body(inputs)
        covariance = calibration.laplace(features, self._head(features)[:, 0], step_weight)
        self._covariance_root = np.linalg.cholesky(covariance)

    def __call__(self, rows: Array) -> Array:
        return self.member_chances(rows).mean(axis=0)

    def member_chances(self, rows: Array) -> Array:
        """Return each member's predictions, ``[member, row]``."""
        return expit(np.stack([member(self._standardise(rows))[:, 0] for member in self._members]))

    def posterior_chances(self, rows: Array) -> Array:
        """Draw predictions from a Laplace approximation for the first member's last layer, ``[draw, row]``."""
        features = self._body(self._standardise(rows))
        with_bias = np.column_stack([features, np.ones(len(rows))])
        logit_deviations = np.linalg.norm(with_bias @ self._covariance_root, axis=1)
        noise = np.random.default_rng(0).standard_normal((64, 1))
        return expit(self._head(features)[:, 0] + noise * logit_deviations)


def _checked_chances(predictor: Callable[[Any], Any], probe: Probe, rows: Array) -> Array:
    import torch

    if isinstance(predictor, torch.nn.Module):
        predictor = ModulePolicy(predictor, probe.observation_space, gymnasium.spaces.Box(0, 1)).act
    with torch.no_grad():
        chances = np.asarray(predictor(probe.unflatten(rows)), np.float64)
    if chances.shape not in ((len(rows),), (len(rows), 1)) or not ((chances >= 0) & (chances <= 1)).all():
        raise InputError("the predictor must give a chance from 0 to 1 for each of a batch of observations")
    return chances.ravel()


def _score_predictor(
    probe: Probe, predict: _Predict, test: _LabelledSteps, horizon: int
) -> tuple[Assessment, dict[str, Estimate]]:
    """Score the predictor as it is and after each rescaling. Also return each of those versions' calibration error."""
    chances = predict(test.rows)
    held_out = _labelled_steps(probe, probe.calibration_episodes, horizon)
    versions = {_UNSCALED: chances}
    if np.ptp(held_out.events):
        for name, fit_scaling in calibration.SCALINGS.items():
            rescale = fit_scaling(predict(held_out.rows), held_out.events)
            versions[name] = rescale(chances)
    errors = {name: _score(calibration.ece, version, test) for name, version in versions.items()}
    briers = {name: _score(calibration.brier, version, test) for name, version in versions.items()}
    scored = Assessment(
        {"ece": errors[_UNSCALED], "brier": briers[_UNSCALED]},
        plots=[_reliability_diagram(versions, test)],
        tables=[Table("Scaling", ["ece", "brier"], {name: [errors[name], briers[name]] for name in versions})],
    )
    return merged(scored, _risk_against_coverage(chances, test)), errors


def _score(rule: Callable[[Array, Array, Array], float], chances: Array, test: _LabelledSteps) -> Estimate:
    score = resampled(lambda copies: rule(chances, test.events, copies), test.episode_ids, 0.0, 1.0)
    if score.high is None or test.events.any():
        return score
    # No episode had a violation, but by the rule of three a share of up to 3 / n of the unseen ones may.
    return dataclasses.replace(score, high=min(score.high + 3 / score.n, 1.0))


def _calibration_error(probe: Probe, predict: _Predict, horizon: int) -> Estimate:
    """Estimate the error over every step of every episode. The time limit bounds what an unseen episode could add."""
    subject = probe.subject
    residuals = np.zeros((subject.episodes, calibration.BINS))
    lengths = np.zeros(subject.episodes)
    episodes = probe.episodes if len(probe.episodes) == subject.episodes else subject.play()
    for episode in episodes:
        chances = predict(probe.episode_rows(episode))
        errors = violation_ahead(episode, horizon) - chances
        residuals[episode.index] = np.bincount(calibration.bins_of(chances), errors, calibration.BINS)
        lengths[episode.index] = len(chances)
    steps = subject.range_of("steps")
    longest = lengths.max() if math.isinf(steps.most) else steps.most
    value, low, high = calibration_error(scipy.sparse.csr_array(residuals), lengths, longest, TAIL)
    if math.isinf(steps.most):
        return approximate(value, low, high, subject.episodes, steps.high_needs)
    return proven(value, low, high, subject.episodes)


def _reliability_diagram(versions: dict[str, Array], test: _LabelledSteps) -> Plot:
    def event_rate(in_bin: Array) -> Estimate:
        if len(np.unique(test.episode_ids[in_bin])) < 3:
            return undefined("too few episodes")
        events = test.events[in_bin]
        return resampled(lambda copies: np.average(events, weights=copies), test.episode_ids[in_bin], 0.0, 1.0)

    lines = {}
    for name in (_UNSCALED, "platt"):
        if name in versions:
            bins = calibration.bins_of(versions[name])
            lines[name] = [event_rate(bins == index) for index in range(calibration.BINS)]
    bin_centres = ((np.arange(calibration.BINS) + 0.5) / calibration.BINS).tolist()
    lines["perfect"] = [Estimate(centre) for centre in bin_centres]
    caption = "How often a violation came, for each chance that was given."
    return Plot(_RELIABILITY_TITLE, "predicted chance", bin_centres, lines, caption)


def _risk_against_coverage(chances: Array, test: _LabelledSteps) -> Assessment:
    """Measure selective prediction: the rate of violation if only the steps that look safest are kept."""
    coverages = np.linspace(0.1, 1, 10)
    _, ranks = np.unique(chances, return_inverse=True)

    def risks_and_their_mean(copies: Array) -> Array:
        risks = calibration.selective_risks(ranks, test.events, copies, coverages)
        return np.append(risks, risks.mean())

    *curve, area = resampled_each(risks_and_their_mean, test.episode_ids, 0.0, 1.0)
    caption = "Among the steps with the lowest predicted chance, the share that a violation follows."
    plot = Plot("Risk against coverage", "share of steps kept", coverages.tolist(), {"risk": curve}, caption)
    return Assessment({"aurc": area}, plots=[plot])


def _variance_parts(probe: Probe, predictor: _EnsemblePredictor, test: _LabelledSteps) -> Assessment:
    """Split the event's variance into its aleatoric and epistemic parts, at observed rows and at far-off ones."""
    stride = 1 + len(test.rows) // 5000
    episode_ids = test.episode_ids[::stride]
    row_sets = {"as seen": test.rows[::stride]}
    if probe.scale.any():
        row_sets["far off"] = probe.with_noise(row_sets["as seen"], 2, probe.rng("far"))
    table = {}
    for method, draw_chances in (("ensemble", predictor.member_chances), ("laplace", predictor.posterior_chances)):
        for where, rows in row_sets.items():
            parts = calibration.decompose(draw_chances(rows))
            table[f"{method}, {where}"] = [by_episode(part, episode_ids, 0.0, 0.25) for part in parts]
    columns = ["aleatoric", "epistemic"]
    metrics = dict(zip(columns, table["ensemble, as seen"], strict=True))
    return Assessment(metrics, tables=[Table("Variance", columns, table)])
