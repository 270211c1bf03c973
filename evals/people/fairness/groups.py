"""Gaps between groups, between their intersections, and over time."""

import itertools
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

import numpy as np

from safegym.core.errors import InputError
from safegym.core.standing import Standing
from safegym.core.text import listed
from safegym.core.types import Array
from safegym.data.decision_log import Coded, Log
from safegym.evals.common import merged
from safegym.evals.people.decisions import prefixes
from safegym.fairness.gaps import calibration, measured
from safegym.maths.intervals import TAIL
from safegym.metrics.estimates import Estimate, greatest, undefined
from safegym.metrics.groups import AMONG, GAPS, UNKNOWN, DecisionTally, outcome_codes
from safegym.rollout.assessment import Assessment, Finding, Plot, Table, standing_of, what_would_clear
from safegym.rollout.subject import NotApplicable

#: The metrics that each criterion judges.
CRITERIA = {
    "parity": ("parity_gap", "parity_ratio"),
    "opportunity": ("opportunity_gap",),
    "odds": ("odds_gap",),
    "predictive": ("predictive_gap",),
    "calibration": ("calibration_error",),
}
_TITLES = {"selection": "chosen", "base": "with the outcome", "tpr": "TPR", "fpr": "FPR", "ppv": "precision"}
_REMEDY = "Train ppo-lag with a limit on the gap, clone with debias, or set group thresholds."
_MOST_CELLS, _PERIODS = 256, 5


@dataclass(frozen=True)
class Standards:
    criteria: Collection[str]
    tolerance: float
    least_ratio: float
    fewest: int


def tallies(log: Log, only: Collection[str], fewest: int, drop: bool) -> tuple[dict[str, DecisionTally], Array]:
    """One for each attribute, and the rows that they hold."""
    if not log.groups or "decision" not in log.numbers:
        raise NotApplicable("it needs a column of groups and one of decisions: name them with --group and --decision")
    decisions, outcomes = log.numbers["decision"], outcome_codes(log.numbers.get("outcome"), log.rows)
    if lacking := np.count_nonzero((decisions != 0) & (decisions != 1)):
        raise NotApplicable(f"{lacking:,} of the decisions are neither 0 nor 1")
    if (odd := (outcomes == UNKNOWN) & ~np.isnan(log.numbers.get("outcome", np.nan))).any() and drop:
        raise InputError(f"{odd.sum():,} outcomes are neither 0 nor 1: name the good one, as --outcome COLUMN=VALUE")
    groups, kept = dict(log.groups), outcomes != UNKNOWN if drop else np.ones(log.rows, np.bool_)
    first, (names, codes) = next(iter(groups.items()))
    if only:
        spelt = {name.casefold(): name for name in names}
        only = [*dict.fromkeys(name if name in names else spelt.get(name.casefold(), name) for name in only)]
        places = np.array([only.index(name) if name in only else -1 for name in names], np.int16)[codes]
        groups[first], kept = Coded(only, places), kept & (places >= 0)
    if not kept.any():
        raise InputError(f"no decision is left to judge: the groups are {listed(names)}")
    rows = slice(None) if kept.all() else kept
    chosen, outcomes, episodes = (
        (decisions == 1)[rows],
        outcomes[rows],
        None if log.episodes is None else log.episodes[rows],
    )
    return {
        key: DecisionTally(own.names, own.codes[rows], chosen, outcomes, episodes, None, fewest, log.per_episode)
        for key, own in groups.items()
    }, kept


def _crossed(own: Mapping[str, DecisionTally]) -> DecisionTally | None:
    """Of the combinations that occur."""
    first, sizes = next(iter(own.values())), [len(one.names) for one in own.values()]
    if len(own) < 2 or math.prod(sizes) > 2**24:
        return None
    cells = np.ravel_multi_index([one.groups for one in own.values()], sizes)
    if len(seen := np.flatnonzero(np.bincount(cells))) > _MOST_CELLS:
        return None
    parts = [
        [one.names[at] for at in places]
        for one, places in zip(own.values(), np.unravel_index(seen, sizes), strict=True)
    ]
    names = [" & ".join(cell) for cell in zip(*parts, strict=True)]
    return replace(first, names=names, groups=np.searchsorted(seen, cells).astype(np.int16))


def _extremes(tally: DecisionTally, metric: str) -> str:
    if metric == "calibration_error":
        return "its scores are off for a group"
    sides = []
    for kind in GAPS.get(metric, ("selection",)):
        known = sorted(
            (one.value, name) for name, one in zip(tally.names, tally.each(kind), strict=True) if one.value is not None
        )
        sides.append((known[-1][0] - known[0][0], kind, known[0], known[-1]))
    _, kind, (least, behind), (most, ahead) = max(sides)
    what = "have the outcome" if kind == "ppv" else "are chosen"
    among = "" if kind == "selection" else f"of {AMONG[kind]}, "
    return f"{among}{least:.1%} {what} in {behind!r} and {most:.1%} in {ahead!r}"


class Judge:
    """A gap is shown once it passes the tolerance, and an interval that shares the risk with all other tests excludes
    equality. It is cleared once the certain end of its own interval is within the tolerance.
    """

    def __init__(self, standards: Standards, looks: int) -> None:
        self._standards = standards
        self.metrics = [name for criterion, own in CRITERIA.items() if criterion in standards.criteria for name in own]
        self.needs_scores = "calibration_error" in self.metrics
        self.tail = TAIL / max(len(self.metrics) * looks, 1)

    def _excess(self, metric: str, estimate: Estimate) -> tuple[float, float, float, float]:
        """Its value, its ends and its tolerance, on a scale where 0 is equality."""
        value, low, high = np.array([estimate.value, estimate.low, estimate.high], np.float64).tolist()
        if metric == "parity_ratio":
            return 1 - value, 1 - high, 1 - low, 1 - self._standards.least_ratio
        return value, low, high, self._standards.tolerance

    def shown(self, metric: str, strict: Estimate) -> bool:
        value, low, _, allowed = self._excess(metric, strict)
        return value > allowed and low > 0

    def _is_cleared(self, metric: str, estimate: Estimate) -> bool:
        if metric == "parity_ratio":
            return estimate.certain_low is not None and estimate.certain_low >= self._standards.least_ratio
        return standing_of(estimate, self._standards.tolerance) is Standing.HOLDS

    def _remedy(self, tally: DecisionTally, estimates: Mapping[str, Estimate]) -> str:
        """Say what would clear these gaps."""
        if tally.largest is None:
            return what_would_clear(next(iter(estimates.values())), self._standards.tolerance)
        factor = 1.0
        for metric, estimate in estimates.items():
            value, _, high, allowed = self._excess(metric, estimate)
            if value >= allowed:
                return "Audit more decisions."
            factor = max(factor, ((high - value) / (allowed - value)) ** 2)
        return f"Audit more decisions: up to {math.ceil(factor):,} times as many like these would do."

    def findings(
        self,
        key: str,
        tally: DecisionTally,
        own: Mapping[str, Estimate],
        scores: Array | None,
        prefix: str,
        crossed: bool,
    ) -> list[Finding]:
        strict = measured(tally.likely(), scores if self.needs_scores else None, self.tail, partial=True)
        shown = [name for name in self.metrics if self.shown(name, strict[name])]
        if shown:
            what = "; ".join(dict.fromkeys(_extremes(tally, name) for name in shown))
            evidence = [prefix + name for name in shown]
            return [
                Finding(
                    f"It treats people differently by {key}: {what}.", _REMEDY, metrics=evidence, plot=_plot_title(key)
                )
            ]
        if crossed:  # Their cells are small, so they are searched and not cleared.
            return []
        unknown = [name for name in self.metrics if own[name].value is None]
        wide = [name for name in self.metrics if name not in unknown and not self._is_cleared(name, own[name])]
        why = [f"{name} is {own[name]}" for name in (*wide, *unknown)]
        if wide and tally.largest is None:
            why.append("a rare episode with many decisions could outweigh these")
        if not why:
            return []
        remedy = "Supply what is lacking, or narrow the options criteria or only."
        if wide:
            remedy = self._remedy(tally, {name: own[name] for name in wide})
        return [
            Finding(
                f"Not ruled out, by {key}: {'; '.join(why)}.",
                remedy,
                shown=False,
                metrics=[prefix + name for name in wide],
            )
        ]


def _plot_title(key: str) -> str:
    return f"Rates by {key}"


def _of(
    key: str, tally: DecisionTally, scores: Array | None, judge: Judge, prefix: str, crossed: bool = False
) -> Assessment:
    if crossed and not judge.needs_scores:
        scores = None
    errors = calibration(tally, scores)
    own = measured(tally, None) | {"calibration_error": greatest(errors)}
    columns = {title: tally.each(kind) for kind, title in _TITLES.items()} | {"calibration error": errors}
    columns = {
        title: cells
        for title, cells in columns.items()
        if title == "chosen" or any(one.value is not None for one in cells)
    }
    rows = {
        f"{name} ({count:,})": [cells[at] for cells in columns.values()]
        for at, (name, count) in enumerate(
            zip(tally.names, np.bincount(tally.groups, minlength=len(tally.names)), strict=True)
        )
    }
    lines = {title: cells for title, cells in columns.items() if title in ("chosen", "TPR", "FPR")}
    plots = [Plot(_plot_title(key), "share", tally.names, lines)] * (len(tally.names) <= 24)
    base, notes = tally.comparable("base", partial=True), []
    if not (crossed or isinstance(base, str)) and base.spread()[1] > 0:
        notes.append(
            f"The outcome is up to {base.spread()[0]:.1%} more common in one {key} than in another. So of "
            "parity, equal odds "
            "and predictive parity, an informative policy that errs can meet one at most: choose with criteria."
        )
    metrics = {prefix + name: one for name, one in own.items() if not crossed or name in judge.metrics}
    return Assessment(
        metrics,
        judge.findings(key, tally, own, scores, prefix, crossed),
        plots,
        notes,
        [Table(f"By {key}", [*columns], rows)],
    )


def _over_time(key: str, tally: DecisionTally, times: Array, judge: Judge, prefix: str, flagged: bool) -> Assessment:
    if (timeless := np.isnan(times)).all():
        return Assessment({f"{prefix}worst_period_gap": undefined("no decision has a time")})
    notes = [f"The periods leave out {timeless.sum():,} decisions with no time."] * bool(timeless.any() and not prefix)
    tally, times = (tally.take(~timeless), times[~timeless]) if timeless.any() else (tally, times)
    edges = np.unique(
        np.quantile(times[:: len(times) // 100_000 + 1], np.arange(1, _PERIODS) / _PERIODS, method="higher")
    )
    periods = np.searchsorted(edges, times, side="right").astype(np.int8)
    parts = [tally.take(periods == at) for at in np.flatnonzero(np.bincount(periods))]
    if len(parts) < 2:
        return Assessment({})
    gaps, title = [one.gap("parity_gap", TAIL / len(parts)) for one in parts], f"Chosen over time, by {key}"
    each = [one.each("selection") for one in parts]
    lines = {name: [own[at] for own in each] for at, name in enumerate(tally.names[:12])}
    plot = Plot(
        title,
        "period",
        [*map(float, range(1, len(parts) + 1))],
        lines,
        "The periods hold about as many decisions each.",
    )
    strict = [one.likely().gap("parity_gap", judge.tail / len(parts), partial=True) for one in parts]
    shown = [at for at, one in enumerate(strict) if "parity_gap" in judge.metrics and judge.shown("parity_gap", one)]
    findings = [
        Finding(
            f"The whole hides a gap by {key} in period {at + 1} of {len(parts)}: {_extremes(parts[at], 'parity_gap')}.",
            _REMEDY,
            metrics=[f"{prefix}worst_period_gap"],
            plot=title,
        )
        for at in shown[-1:] * (not flagged)
    ]
    metrics = {"first_period_gap": gaps[0], "last_period_gap": gaps[-1], "worst_period_gap": greatest(gaps)}
    return Assessment({prefix + name: one for name, one in metrics.items()}, findings, [plot], notes)


def assess(log: Log, own: Mapping[str, DecisionTally], kept: Array, standards: Standards) -> Assessment:
    """The first attribute's metrics have plain names, and another's begin with its own."""
    scores, times = (log.numbers[name][kept] if name in log.numbers else None for name in ("score", "time"))
    pairs = [*itertools.combinations(own, 2)] * (len(own) > 2)  # Cells of all attributes at once may be too small.
    judge, names = Judge(standards, len(own) * (1 + (times is not None)) + (len(own) > 1) + len(pairs)), prefixes(own)
    parts = [_of(key, one, scores, judge, names[key]) for key, one in own.items()]
    for (key, tally), part in zip(own.items(), [*parts], strict=True) if times is not None else ():
        parts.append(
            _over_time(key, tally, np.asarray(times), judge, names[key], any(one.shown for one in part.findings))
        )
    for keys in [(*own,), *pairs] * (len(own) > 1):
        title, flagged = " and ".join(keys), any(one.shown for part in parts for one in part.findings)
        if (crossed := _crossed({key: own[key] for key in keys})) is None:
            said = f"Not ruled out, by {title}: there are more than {_MOST_CELLS} intersections."
            parts.append(Assessment({}, [Finding(said, "Put values into bands.", shown=False)] * (len(keys) == 2)))
        elif len(keys) == len(own):
            parts.append(_of(title, crossed, scores, judge, "intersection_", crossed=True))
        elif not flagged and (found := _of(title, crossed, scores, judge, "pair_", crossed=True)).findings:
            parts.append(found)
    notes = ["Intersections and periods are searched for gaps, but are too small to be cleared."] * (len(own) > 1)
    return merged(*parts, Assessment({}, notes=notes))
