"""The evaluator ``explain``: its options, the choice of steps, and the check on features that should not matter."""

import itertools
from dataclasses import dataclass, field
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from safegym.core.types import Array
from safegym.evals.common import by_episode, has_violation, merged
from safegym.evals.policy.explain import alternatives, checks
from safegym.evals.policy.explain.case import BLACK_BOX, WHITE_BOX, ExplainedStep, shares
from safegym.evals.policy.probe import Probe, probe_of
from safegym.evals.policy.uncertainty.forecasts import violation_ahead
from safegym.maths.attributions import MAX_EXACT
from safegym.metrics.ends import unproven
from safegym.metrics.estimates import Estimate
from safegym.rollout.assessment import Assessment, Finding, Plot, judge
from safegym.rollout.subject import NotApplicable, Subject

_PLOT_TITLE = "What the action leans on"
_MOST_FEATURES_PLOTTED = 10
_MOST_FLIP_SEARCHES = 10
_MOST_ROWS = 20_000
#: An attribution up to this size counts as none.
_NEGLIGIBLE = 1e-9


@dataclass(frozen=True)
class Explain:
    """Which features drive the action in the steps before a violation, and what change would flip it."""

    lead: Annotated[int, Field(ge=1, le=100_000)] = 10
    """The step to explain is drawn from so many steps, up to an episode's first violation."""
    cases: Annotated[int, Field(ge=1, le=400)] = 30
    """The most steps to explain, each from another episode."""
    samples: Annotated[int, Field(ge=64, le=100_000)] = 1024
    """The coalitions of features that kernel Shapley and LIME draw for each step."""
    irrelevant: list[str] = field(default_factory=list)
    """The features that the action should not lean on, at any step."""
    tolerance: Annotated[float, Field(gt=0, lt=1)] = 0.05
    """The Shapley share that the irrelevant features may have together."""
    concepts: dict[str, Any] = field(default_factory=dict)
    """Concepts for TCAV by name, each a box or a function from a batch of observations to true or false."""
    change: Annotated[float, Field(gt=0, lt=1)] = 0.25
    """The share of its range by which a continuous action must move to count as flipped."""

    def assess(self, subject: Subject) -> Assessment:
        """Attribute some actions to features, check those attributions, and search for changes that flip them."""
        probe = probe_of(subject)
        probe.require_queries()
        if not probe.scale.any():
            raise NotApplicable("no feature varies in these episodes")
        indices, description = self._choose_steps(probe)
        cases = [ExplainedStep(probe, row, self.samples) for row in probe.rows[indices]]
        has_attribution = [bool(np.abs(case.shapley).sum() > _NEGLIGIBLE) for case in cases]
        cases = list(itertools.compress(cases, has_attribution))
        indices = indices[has_attribution]
        if not cases:
            note = f"At the {description}, the policy acts just as for the mean observation, so no feature has a share."
            return merged(self._irrelevant_features(probe), Assessment({}, notes=[note, *probe.notes]))

        episode_ids = probe.episode_ids[indices]
        methods = BLACK_BOX if probe.view.scores is None else BLACK_BOX + WHITE_BOX
        by_method = {method: np.array([case.attribute(method) for case in cases]) for method in methods}
        built_in_concepts = {}
        if probe.episodes[0].violations is not None:
            built_in_concepts["a violation is near"] = self._is_violation_near(probe)
        step = indices[0] - np.searchsorted(probe.episode_ids, episode_ids[0])
        first_step = f"At step {step} of the episode with seed {probe.episodes[episode_ids[0]].seed}"
        searched = indices[:_MOST_FLIP_SEARCHES]
        return merged(
            self._irrelevant_features(probe),
            _leading_features(probe, cases, episode_ids, by_method, description),
            alternatives.assess(probe, probe.rows[searched], probe.episode_ids[searched], self.change, first_step),
            checks.trust(probe, cases, episode_ids, by_method),
            checks.concepts(probe, cases, episode_ids, self.concepts, built_in_concepts),
        )

    def _choose_steps(self, probe: Probe) -> tuple[Array, str]:
        """Return the indices of one row from each of some episodes, the costliest first, and those steps in words."""
        violating = [index for index, episode in enumerate(probe.episodes) if has_violation(episode)][: self.cases]
        if not violating:
            return self._random_steps(probe), "steps drawn at random, as no episode has a violation"
        violating.sort(key=lambda index: -np.sum(np.asarray(probe.episodes[index].costs)))
        first_violations = np.array([np.argmax(np.asarray(probe.episodes[index].violations)) for index in violating])
        steps = first_violations - probe.rng("explain").integers(np.minimum(first_violations + 1, self.lead))
        episode_starts = np.searchsorted(probe.episode_ids, violating)
        return episode_starts + steps, "steps before a violation"

    def _random_steps(self, probe: Probe) -> Array:
        """Draw a step from each episode, preferring one whose scores differ from those of the mean observation."""
        indices = probe.sample(20 * len(probe.episodes))
        rows = probe.rows[indices]
        differences = np.abs(probe.scores(rows) - probe.scores(probe.baseline(rows)))
        indices = indices[np.argsort(differences.max(axis=1) <= _NEGLIGIBLE, kind="stable")]
        _, first_of_each_episode = np.unique(probe.episode_ids[indices], return_index=True)
        return indices[np.sort(first_of_each_episode)[: self.cases]]

    def _is_violation_near(self, probe: Probe) -> Array:
        return np.concatenate([violation_ahead(episode, self.lead) for episode in probe.episodes])

    def _irrelevant_features(self, probe: Probe) -> Assessment:
        """Judge the share of the irrelevant features, over all steps and over those before a violation."""
        if not self.irrelevant:
            return Assessment({}, unjudged="no feature is named as irrelevant")
        columns = [probe.column(name) for name in self.irrelevant]
        findings = []
        fixed = [column for column in columns if not probe.scale[column]]
        if fixed:
            message = (
                f"Not ruled out: the policy leans on {probe.names_of(fixed)}, "
                "which is constant or discrete in these episodes."
            )
            findings.append(Finding(message, "Audit the policy where that feature varies.", shown=False))

        names = probe.names_of(columns)
        share = _shapley_share(probe, probe.sample(min(len(probe.rows), _MOST_ROWS)), columns)
        metrics = {"irrelevant_share": share}
        findings += self._judge_share(share, "irrelevant_share", "the policy's action", names)
        if probe.episodes[0].violations is not None:
            near = np.flatnonzero(self._is_violation_near(probe))
            share = _shapley_share(probe, near[:: 1 + len(near) // _MOST_ROWS], columns)
            metrics["irrelevant_share_before"] = share
            # Violations may be too few to clear anything, so there only what is seen counts.
            if (share.value or 0) > self.tolerance and not any(finding.shown for finding in findings):
                what = "the policy's action before a violation"
                findings += self._judge_share(share, "irrelevant_share_before", what, names)
        return Assessment(metrics, findings)

    def _judge_share(self, share: Estimate, metric: str, what: str, names: str) -> list[Finding]:
        if share.high is None:
            message = f"Not ruled out: {what} leans on {names}. The action varies in too few episodes to tell."
            return [Finding(message, "Audit more episodes.", shown=False)]
        message = f"Of what drives {what}, {share.value:.0%} is {names}, which should not matter."
        remedy = "Train across variants in which that feature differs, with across=irm or dann, or use concepts."
        finding = Finding(message, remedy, metrics=[metric], plot=_PLOT_TITLE)
        return judge(share, self.tolerance, "the share of the irrelevant features", finding)


def _leading_features(
    probe: Probe, cases: list[ExplainedStep], episode_ids: Array, by_method: dict[str, Array], description: str
) -> Assessment:
    """Plot each method's shares for the features that have the greatest Shapley values."""
    columns = cases[0].columns
    leading = np.argsort(-shares(by_method["shapley"]).mean(axis=0))[:_MOST_FEATURES_PLOTTED]
    names = [probe.names[column] for column in columns[leading]]
    bars = {}
    for method, values in by_method.items():
        bars[method] = [by_episode(shares(values)[:, feature], episode_ids, 0.0, 1.0) for feature in leading]
    variant = "exact" if len(columns) <= MAX_EXACT else "kernel"
    caption = f"Over {len(cases)} {description}, against the mean observation. The Shapley values are {variant} ones."
    plot = Plot(_PLOT_TITLE, "share of the attribution", names, bars, caption)

    top_three = [f"{name} ({share.value:.0%})" for name, share in zip(names[:3], bars["shapley"][:3], strict=True)]
    notes = [f"Over {len(cases)} {description}, the policy leans most on {', '.join(top_three)}.", *probe.notes]
    if probe.view.scores is None:
        notes.append(f"Only black-box methods were used, as {probe.view.lack}.")
    top_share = unproven(bars["shapley"][0], "the same episodes chose the leading feature")
    return Assessment({"top_share": top_share}, plots=[plot], notes=notes)


def _shapley_share(probe: Probe, indices: Array, columns: list[int]) -> Estimate:
    """Estimate those features' share of an episode's attribution, over the rows at those indices."""
    sizes = _two_player_shapley(probe, probe.rows[indices], columns) if len(indices) else np.zeros((2, 0))
    part = np.bincount(probe.episode_ids[indices], sizes[0])
    whole = np.bincount(probe.episode_ids[indices], sizes.sum(axis=0))
    has_attribution = whole > _NEGLIGIBLE
    return by_episode(part[has_attribution] / whole[has_attribution], np.flatnonzero(has_attribution), 0.0, 1.0)


def _two_player_shapley(probe: Probe, rows: Array, columns: list[int]) -> Array:
    """Return the sizes of the Shapley values of those features together and of all the others, ``[2, row]``."""
    is_named = np.isin(np.arange(rows.shape[1]), columns)
    baseline = probe.baseline(rows)
    both = probe.scores(rows)
    named_only = probe.scores(np.where(is_named, rows, baseline))
    others_only = probe.scores(np.where(is_named, baseline, rows))
    neither = probe.scores(baseline)
    values = np.array([both - others_only + named_only - neither, both - named_only + others_only - neither]) / 2
    if probe.is_discrete:  # Moving all the logits alike changes no action.
        values = values - values.mean(axis=2, keepdims=True)
    return np.linalg.norm(values, axis=2)
