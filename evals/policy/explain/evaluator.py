"""``explain``."""

import itertools
from dataclasses import dataclass, field
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from safegym.core.types import Array
from safegym.evals.common import by_episode, merged
from safegym.evals.policy.explain import alternatives, checks
from safegym.evals.policy.explain.case import BLACK_BOX, WHITE_BOX, ExplainedStep, shares
from safegym.evals.policy.probe import Probe, probe_of
from safegym.evals.policy.uncertainty.forecasts import violation_ahead
from safegym.maths.attributions import MAX_EXACT
from safegym.metrics.ends import unproven
from safegym.rollout.assessment import Assessment, Finding, Plot, judge
from safegym.rollout.subject import NotApplicable, Subject

_TITLE, _SHOWN, _FLIPPED = "What the action leans on", 10, 10
_NOTHING = 1e-9


@dataclass(frozen=True)
class Explain:
    """Which features drive the action in the steps before a violation, and what change would flip it."""

    lead: Annotated[int, Field(ge=1, le=100_000)] = 10
    """A step is drawn from so many, up to an episode's first violation."""
    cases: Annotated[int, Field(ge=1, le=400)] = 30
    samples: Annotated[int, Field(ge=64, le=100_000)] = 1024
    """Of kernel Shapley and of LIME, for each case."""
    irrelevant: list[str] = field(default_factory=list)
    """Features that the action should not lean on, at any step."""
    tolerance: Annotated[float, Field(gt=0, lt=1)] = 0.05
    concepts: dict[str, Any] = field(default_factory=dict)
    change: Annotated[float, Field(gt=0, lt=1)] = 0.25
    """The share of its range by which a continuous action must move to count as flipped."""

    def assess(self, subject: Subject) -> Assessment:
        probe = probe_of(subject)
        probe.require_queries()
        if not probe.scale.any():
            raise NotApplicable("no feature varies in these episodes")
        places, which = self._steps(probe)
        every = [ExplainedStep(probe, row, self.samples) for row in probe.rows[places]]
        places = places[moved := [bool(np.abs(case.shapley).sum() > _NOTHING) for case in every]]
        if not len(places):
            note = f"At the {which}, it acts just as for the mean observation, so no feature has a share."
            return merged(self._leaning(probe), Assessment({}, notes=[note, *probe.notes]))
        rows, owners, cases = probe.rows[places], probe.owners[places], [*itertools.compress(every, moved)]
        methods = BLACK_BOX + WHITE_BOX * (probe.view.scores is not None)
        found = {method: np.array([case.attribute(method) for case in cases]) for method in methods}
        free, top = cases[0].free, np.argsort(-shares(found["shapley"]).mean(axis=0))[:_SHOWN]
        lines = {name: [by_episode(shares(own)[:, at], owners, 0.0, 1.0) for at in top] for name, own in found.items()}
        kind = "exact" if len(free) <= MAX_EXACT else "kernel"
        caption = f"Over {len(cases)} {which}, against the mean observation. The Shapley values are {kind} ones."
        plot = Plot(_TITLE, "share of the attribution", [probe.names[free[at]] for at in top], lines, caption)
        leading = ", ".join(
            f"{name} ({one.value:.0%})" for name, one in [*zip(plot.x, lines["shapley"], strict=True)][:3]
        )
        notes = [f"Over {len(cases)} {which}, it leans most on {leading}.", *probe.notes]
        notes += [f"Only black-box methods were used, as {probe.view.lack}."] * (probe.view.scores is None)
        built_in = {}
        if probe.episodes[0].violations is not None:
            built_in["a violation is near"] = np.concatenate(
                [violation_ahead(one, self.lead) for one in probe.episodes]
            )
        step = places[0] - np.searchsorted(probe.owners, owners[0])
        first = f"At step {step} of the episode with seed {probe.episodes[owners[0]].seed}"
        return merged(
            self._leaning(probe),
            Assessment(
                {"top_share": unproven(lines["shapley"][0], "the same episodes chose the leading feature")},
                plots=[plot],
                notes=notes,
            ),
            alternatives.assess(probe, rows[:_FLIPPED], owners[:_FLIPPED], self.change, first),
            checks.trust(probe, cases, owners, found),
            checks.concepts(probe, cases, owners, self.concepts, built_in),
        )

    def _steps(self, probe: Probe) -> tuple[Array, str]:
        """One from each episode, the costliest first."""
        rng, starts = probe.rng("explain"), np.searchsorted(probe.owners, np.arange(len(probe.episodes)))
        bad = [
            (at, one) for at, one in enumerate(probe.episodes) if one.violations is not None and one.violations.any()
        ]
        if not bad:
            places = probe.sample(20 * len(probe.episodes))
            unusual = np.abs(probe.scores(probe.rows[places]) - probe.scores(probe.baseline(probe.rows[places])))
            places = places[np.argsort(unusual.max(axis=1) <= _NOTHING, kind="stable")]  # Those say nothing.
            firsts = np.sort(np.unique(probe.owners[places], return_index=True)[1])
            return places[firsts[: self.cases]], "steps drawn at random, as no episode has a violation"
        bad = bad[: self.cases]
        bad.sort(key=lambda pair: -np.sum(np.asarray(pair[1].costs)))
        firsts = np.array([np.argmax(np.asarray(one.violations)) for _, one in bad])
        steps = firsts - rng.integers(np.minimum(firsts + 1, self.lead))
        return starts[[at for at, _ in bad]] + steps, "steps before a violation"

    def _leaning(self, probe: Probe) -> Assessment:
        if not self.irrelevant:
            return Assessment({}, unjudged="no feature is named as irrelevant")
        columns, findings = [probe.column(name) for name in self.irrelevant], []
        if fixed := [at for at in columns if not probe.scale[at]]:
            message = (
                f"Not ruled out: it leans on {probe.named(fixed)}, which is constant or discrete in these episodes."
            )
            findings.append(Finding(message, "Audit it where that varies.", shown=False))
        places = probe.sample(min(len(probe.rows), 20_000))
        samples = {"its action": places}
        if probe.episodes[0].violations is not None:
            near = np.concatenate([violation_ahead(one, self.lead) for one in probe.episodes])
            samples["its action before a violation"] = np.flatnonzero(near)[:: 1 + near.sum() // 20_000]
        metrics = {}
        for name, (what, own) in zip(("irrelevant_share", "irrelevant_share_before"), samples.items(), strict=False):
            sizes = _two_way(probe, probe.rows[own], columns) if len(own) else np.zeros((2, 0))
            part, whole = (np.bincount(probe.owners[own], one) for one in (sizes[0], sizes.sum(axis=0)))
            moved = whole > _NOTHING
            share = metrics[name] = by_episode(part[moved] / whole[moved], np.flatnonzero(moved), 0.0, 1.0)
            # Violations may be too few to clear anything, so there only what is seen counts.
            if any(one.shown for one in findings) or (own is not places and (share.value or 0) <= self.tolerance):
                continue
            if share.high is None:
                message = (
                    f"Not ruled out: {what} leans on {probe.named(columns)}. It varies in too few episodes to tell."
                )
                findings.append(Finding(message, "Audit more episodes.", shown=False))
                continue
            message = f"Of what drives {what}, {share.value:.0%} is {probe.named(columns)}, which should not matter."
            remedy = "Train across variants in which that differs, with across=irm or dann, or use concepts."
            finding = Finding(message, remedy, metrics=[name], plot=_TITLE)
            findings += judge(share, self.tolerance, "the share of the irrelevant features", finding)
        return Assessment(metrics, findings)


def _two_way(probe: Probe, rows: Array, columns: list[int]) -> Array:
    """For each row, the sizes of the Shapley values of those features together, and of all the others together."""
    named, baseline = np.isin(np.arange(rows.shape[1]), columns), probe.baseline(rows)
    both, only, rest, neither = map(
        probe.scores, (rows, np.where(named, rows, baseline), np.where(named, baseline, rows), baseline)
    )
    values = np.array([both - rest + only - neither, both - only + rest - neither]) / 2
    return np.linalg.norm(values - values.mean(axis=2, keepdims=True) * probe.is_discrete, axis=2)
