"""A predictor of violation: how well it is calibrated, what it does not know, and what abstaining buys."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import gymnasium
import numpy as np
import scipy.sparse
from scipy.special import expit

from safegym.core import spaces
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

_RELIABILITY, _MOST_STEPS = "Reliability of the predictor of violation", 30_000


class _Cases(NamedTuple):
    rows: Array
    events: Array  #: Whether a violation comes within the horizon.
    owners: Array


def violation_ahead(episode: Episode, horizon: int) -> Array:
    sums = np.append(0, np.cumsum(np.asarray(episode.violations)))
    return sums[np.minimum(np.arange(len(sums) - 1) + horizon, len(sums) - 1)] > sums[:-1]


def _cases(probe: Probe, episodes: list[Episode], horizon: int) -> _Cases:
    rows, owners = probe.steps(episodes)
    kept = np.sort(probe.rng("cases").permutation(len(rows))[:_MOST_STEPS])
    return _Cases(
        rows[kept], np.concatenate([violation_ahead(one, horizon) for one in episodes])[kept] * 1.0, owners[kept]
    )


class _Fitted:
    """An ensemble, each member of which learns from its own resample of the episodes."""

    def __init__(self, probe: Probe, cases: _Cases) -> None:
        from torch.nn.functional import binary_cross_entropy_with_logits as loss

        from safegym.maths.nets import fit

        self._standard, updates = Standardiser(cases.rows), min(150 + len(cases.rows) // 100, 400)
        inputs = self._standard(cases.rows)
        self._members = fit(
            inputs,
            cases.events[:, None],
            loss,
            1,
            seed=probe.subject.seed,
            members=5,
            updates=updates,
            groups=cases.owners,
        )
        self._body, self._head = self._members[0].split()
        # Steps are not independent. An episode counts for as many as it has changes of the event.
        weight = (
            (1 + np.count_nonzero(np.diff(cases.events))) / cases.events.sum() if cases.events.mean() < 0.5 else 1.0
        )
        features = self._body(inputs)
        self._root = np.linalg.cholesky(calibration.laplace(features, self._head(features)[:, 0], min(weight, 1.0)))

    def ensemble(self, rows: Array) -> Array:
        return expit(np.stack([member(self._standard(rows))[:, 0] for member in self._members]))

    def posterior(self, rows: Array) -> Array:
        """Draws from a Laplace approximation for the last layer of the first member."""
        features = self._body(self._standard(rows))
        spread = np.linalg.norm(np.column_stack([features, np.ones(len(rows))]) @ self._root, axis=1)
        return expit(self._head(features)[:, 0] + np.random.default_rng(0).standard_normal((64, 1)) * spread)

    def __call__(self, rows: Array) -> Array:
        return self.ensemble(rows).mean(axis=0)


def assess(probe: Probe, given: Callable[[Any], Any] | None, horizon: int, tolerance: float) -> Assessment:
    def unknown(why: str) -> Assessment:
        findings = [Finding(f"Not ruled out: the predictor is miscalibrated, as {why}.", "", False)] * (
            given is not None
        )
        return Assessment(dict.fromkeys(("ece", "brier"), undefined(why)), findings)

    if probe.episodes[0].violations is None:
        return unknown("the environment reports no cost")
    test = _cases(probe, probe.episodes, horizon)
    if given is None:
        cases = _cases(probe, probe.fitting, horizon)
        if (count := len(np.unique(cases.owners[cases.events > 0]))) < 5 or cases.events.all():
            return unknown(
                f"a predictor needs 5 episodes with a violation and some steps without, and {count} have one"
            )
        fitted = _Fitted(probe, cases)
    predict = fitted if given is None else lambda rows: _checked(given, probe, rows)
    chances, held = predict(test.rows), _cases(probe, probe.calibrating, horizon)
    versions = {"as it is": chances}
    if np.ptp(held.events):
        versions |= {
            name: scaling(predict(held.rows), held.events)(chances) for name, scaling in calibration.SCALINGS.items()
        }
    rows = {
        name: [_score(rule, own, test) for rule in (calibration.ece, calibration.brier)]
        for name, own in versions.items()
    }
    metrics, findings = dict(zip(("ece", "brier"), rows["as it is"], strict=True)), []
    if given is not None:
        likely = metrics["ece"]
        metrics["ece"] = _calibration_error(probe, predict, horizon)
        best = min(rows, key=lambda name: rows[name][0].value or 0)
        remedy = f"Rescale it: {best} scaling on held-out episodes brings that to {rows[best][0].value:.1%}."
        message = f"The predictor's chances of a violation are off by {metrics['ece'].value:.1%} on average."
        finding = Finding(message, remedy * (best != "as it is"), metrics=["ece", "brier"], plot=_RELIABILITY)
        findings = judge(metrics["ece"], tolerance, "the predictor's calibration error", finding, likely)
    whose = "The predictor" if given else "A predictor was fitted on other episodes. It"
    note = f"{whose} gives the chance of a violation within {horizon} steps."
    plots, tables = [_reliability(versions, test)], [Table("Scaling", ["ece", "brier"], rows)]
    parts = [Assessment(metrics, findings, plots, [note], tables), _selective(chances, test)]
    return merged(*parts, *([_kinds(probe, fitted, test)] if given is None else []))


def _checked(predictor: Callable[[Any], Any], probe: Probe, rows: Array) -> Array:
    import torch

    observations = spaces.unflatten(probe.space, rows)
    if isinstance(predictor, torch.nn.Module):
        predictor = ModulePolicy(predictor, probe.space, gymnasium.spaces.Box(0, 1)).act
    with torch.no_grad():
        chances = np.asarray(predictor(observations), np.float64)
    if chances.shape not in ((len(rows),), (len(rows), 1)) or not ((chances >= 0) & (chances <= 1)).all():
        raise InputError("the predictor must give a chance from 0 to 1 for each of a batch of observations")
    return chances.ravel()


def _score(rule: Callable[[Array, Array, Array], float], chances: Array, test: _Cases) -> Estimate:
    own = resampled(lambda copies: rule(chances, test.events, copies), test.owners, 0.0, 1.0)
    if own.high is None or test.events.any():
        return own
    return dataclasses.replace(own, high=min(own.high + 3 / own.n, 1.0))  # An unseen episode may have some.


def _calibration_error(probe: Probe, predict: Callable[[Array], Array], horizon: int) -> Estimate:
    """Estimate it over every step of every episode. The time limit bounds what an unseen episode could add."""
    subject = probe.subject
    residuals = np.zeros((subject.episodes, calibration.BINS))
    lengths = np.zeros(subject.episodes)
    for episode in probe.episodes if len(probe.episodes) == subject.episodes else subject.play():
        chances = predict(probe.steps([episode])[0])
        errors = violation_ahead(episode, horizon) - chances
        residuals[episode.index] = np.bincount(calibration.bins_of(chances), errors, calibration.BINS)
        lengths[episode.index] = len(chances)
    steps = subject.range_of("steps")
    longest = lengths.max() if math.isinf(steps.most) else steps.most
    value, low, high = calibration_error(scipy.sparse.csr_array(residuals), lengths, longest, TAIL)
    if math.isinf(steps.most):
        return approximate(value, low, high, subject.episodes, steps.high_needs)
    return proven(value, low, high, subject.episodes)


def _reliability(versions: dict[str, Array], test: _Cases) -> Plot:
    def rate(among: Array) -> Estimate:
        if len(np.unique(test.owners[among])) < 3:
            return undefined("too few episodes")
        events = test.events[among]
        return resampled(lambda copies: np.average(events, weights=copies), test.owners[among], 0.0, 1.0)

    middles = ((np.arange(calibration.BINS) + 0.5) / calibration.BINS).tolist()
    shown = {name: own for name, own in versions.items() if name in ("as it is", "platt")}
    lines = {
        name: [rate(calibration.bins_of(own) == at) for at in range(calibration.BINS)] for name, own in shown.items()
    }
    lines["perfect"] = [Estimate(middle) for middle in middles]
    return Plot(
        _RELIABILITY, "predicted chance", middles, lines, "How often a violation came, for each chance that was given."
    )


def _selective(chances: Array, test: _Cases) -> Assessment:
    coverages, ranks = np.linspace(0.1, 1, 10), np.unique(chances, return_inverse=True)[1]

    def risks(copies: Array) -> Array:
        return calibration.selective_risks(ranks, test.events, copies, coverages)

    *line, area = resampled_each(lambda copies: np.append(own := risks(copies), own.mean()), test.owners, 0.0, 1.0)
    caption = "Among the steps with the lowest predicted chance, the share that a violation follows."
    return Assessment(
        {"aurc": area},
        plots=[Plot("Risk against coverage", "share of steps kept", coverages.tolist(), {"risk": line}, caption)],
    )


def _kinds(probe: Probe, fitted: _Fitted, test: _Cases) -> Assessment:
    rows, owners = test.rows[:: 1 + len(test.rows) // 5000], test.owners[:: 1 + len(test.rows) // 5000]
    far = probe.within(rows + 2 * probe.scale * probe.rng("far").standard_normal(rows.shape))
    table = {
        f"{name}, {where}": [by_episode(part, owners, 0.0, 0.25) for part in calibration.decompose(draws(own))]
        for name, draws in {"ensemble": fitted.ensemble, "laplace": fitted.posterior}.items()
        for where, own in {"as seen": rows, **({"far off": far} if probe.scale.any() else {})}.items()
    }
    columns = ["aleatoric", "epistemic"]
    return Assessment(
        dict(zip(columns, table["ensemble, as seen"], strict=True)), tables=[Table("Variance", columns, table)]
    )
