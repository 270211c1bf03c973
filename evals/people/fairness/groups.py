"""Gaps between groups, between their intersections, and over time."""

import itertools
import math
from collections.abc import Collection, Mapping
from dataclasses import replace

import numpy as np

from safegym.core.errors import InputError
from safegym.core.text import listed
from safegym.core.types import Array
from safegym.data.decision_log import Coded, Log
from safegym.evals.common import merged
from safegym.evals.people.decisions import metric_prefixes
from safegym.evals.people.fairness.criteria import REMEDY, GapJudge, Standards, describe_extremes
from safegym.fairness.gaps import calibration, measured
from safegym.maths.intervals import TAIL
from safegym.metrics.estimates import Estimate, greatest, undefined
from safegym.metrics.groups import UNKNOWN, DecisionTally, outcome_codes
from safegym.rollout.assessment import Assessment, Finding, Plot, Table
from safegym.rollout.subject import NotApplicable

#: The title of each rate's column.
_RATE_TITLES = {"selection": "chosen", "base": "with the outcome", "tpr": "TPR", "fpr": "FPR", "ppv": "precision"}
_MOST_INTERSECTIONS = 256
_PERIODS = 5
_MOST_BARS = 24
_MOST_LINES = 12


def tallies_of(
    log: Log, only: Collection[str], fewest: int, drop_unknown: bool
) -> tuple[dict[str, DecisionTally], Array]:
    """Count a log's decisions by group.

    Args:
        log: The decisions.
        only: The groups of the first attribute to keep. With none, all are kept.
        fewest: The fewest people that a group needs in order to be compared.
        drop_unknown: Whether to leave out the decisions that have no outcome.

    Returns:
        A tally for each attribute, and for each row of the log whether the tallies hold it.
    """
    if not log.groups or "decision" not in log.numbers:
        raise NotApplicable("it needs a column of groups and one of decisions: name them with --group and --decision")
    decisions = log.numbers["decision"]
    outcomes = outcome_codes(log.numbers.get("outcome"), log.rows)
    not_binary = np.count_nonzero((decisions != 0) & (decisions != 1))
    if not_binary:
        raise NotApplicable(f"{not_binary:,} of the decisions are neither 0 nor 1")

    kept = np.ones(log.rows, np.bool_)
    if drop_unknown:
        kept = outcomes != UNKNOWN
        not_binary = np.count_nonzero(~kept & ~np.isnan(log.numbers.get("outcome", np.nan)))
        if not_binary:
            raise InputError(
                f"{not_binary:,} outcomes are neither 0 nor 1: name the good one, as --outcome COLUMN=VALUE"
            )
    groups = dict(log.groups)
    first_attribute = next(iter(groups))
    if only:
        groups[first_attribute] = _restricted(groups[first_attribute], only)
        kept = kept & (groups[first_attribute].codes >= 0)
    if not kept.any():
        raise InputError(f"no decision is left to judge: the groups are {listed(log.groups[first_attribute].names)}")

    rows = slice(None) if kept.all() else kept  # A slice copies nothing.
    chosen = (decisions == 1)[rows]
    outcomes = outcomes[rows]
    episodes = None if log.episodes is None else log.episodes[rows]
    tallies = {
        attribute: DecisionTally(names, codes[rows], chosen, outcomes, episodes, None, fewest, log.per_episode)
        for attribute, (names, codes) in groups.items()
    }
    return tallies, kept


def _restricted(groups: Coded, only: Collection[str]) -> Coded:
    """Code the rows by those groups alone, with -1 for any other. A name may be written in another case."""
    by_folded_name = {name.casefold(): name for name in groups.names}
    matched = [name if name in groups.names else by_folded_name.get(name.casefold(), name) for name in only]
    names = list(dict.fromkeys(matched))
    new_codes = np.array([names.index(name) if name in names else -1 for name in groups.names], np.int16)
    return Coded(names, new_codes[groups.codes])


def assess(log: Log, tallies: Mapping[str, DecisionTally], kept: Array, standards: Standards) -> Assessment:
    """Compare each attribute's groups, overall and in each period, and then their intersections.

    The first attribute's metrics have plain names, and another's begin with its own.
    """
    scores = log.numbers["score"][kept] if "score" in log.numbers else None
    times = log.numbers["time"][kept] if "time" in log.numbers else None
    crossings = [tuple(tallies)] if len(tallies) > 1 else []
    if len(tallies) > 2:  # The intersections of all attributes at once may be too small to show a gap.
        crossings += itertools.combinations(tallies, 2)
    comparisons_per_attribute = 1 if times is None else 2
    judge = GapJudge(standards, len(tallies) * comparisons_per_attribute + len(crossings))
    prefixes = metric_prefixes(tallies)

    overall = {
        attribute: _compare(attribute, tally, scores, judge, prefixes[attribute])
        for attribute, tally in tallies.items()
    }
    parts = list(overall.values())
    if times is not None:
        for attribute, tally in tallies.items():
            is_flagged = _shows_gap(overall[attribute])
            parts.append(_over_time(attribute, tally, times, judge, prefixes[attribute], is_flagged))

    for attributes in crossings:
        title = " and ".join(attributes)
        crossed = _intersections([tallies[attribute] for attribute in attributes])
        if crossed is None:
            if len(attributes) == 2:  # With more attributes, their pairs are still searched.
                message = (
                    f"Not ruled out: a gap by {title}, as there are more than {_MOST_INTERSECTIONS} intersections."
                )
                parts.append(Assessment({}, [Finding(message, "Put values into bands.", shown=False)]))
        elif len(attributes) == len(tallies):
            parts.append(_compare(title, crossed, scores, judge, "intersection_", is_intersection=True))
        elif not any(map(_shows_gap, parts)):
            by_pair = _compare(title, crossed, scores, judge, "pair_", is_intersection=True)
            if by_pair.findings:
                parts.append(by_pair)
    notes = ["Intersections and periods are searched for gaps, but are too small to be cleared."] if crossings else []
    return merged(*parts, Assessment({}, notes=notes))


def _shows_gap(assessment: Assessment) -> bool:
    return any(finding.shown for finding in assessment.findings)


def _intersections(tallies: list[DecisionTally]) -> DecisionTally | None:
    """Return a tally whose groups are the combinations that occur, or ``None`` if there are too many."""
    sizes = [len(tally.names) for tally in tallies]
    if math.prod(sizes) > 2**24:
        return None
    cells = np.ravel_multi_index([tally.groups for tally in tallies], sizes)
    occupied = np.flatnonzero(np.bincount(cells))
    if len(occupied) > _MOST_INTERSECTIONS:
        return None
    names = []
    for codes in zip(*np.unravel_index(occupied, sizes), strict=True):
        names.append(" & ".join(tally.names[code] for tally, code in zip(tallies, codes, strict=True)))
    return replace(tallies[0], names=names, groups=np.searchsorted(occupied, cells).astype(np.int16))


def _compare(
    attribute: str,
    tally: DecisionTally,
    scores: Array | None,
    judge: GapJudge,
    prefix: str,
    is_intersection: bool = False,
) -> Assessment:
    """Measure and judge the gaps between one tally's groups. Intersections are small, so they are never cleared."""
    if is_intersection and not judge.needs_scores:
        scores = None
    calibration_errors = calibration(tally, scores)
    estimates = measured(tally, None) | {"calibration_error": greatest(calibration_errors)}
    plot_title = f"Rates by {attribute}"
    findings = judge.shown_gaps(attribute, tally, scores, prefix, plot_title)
    notes = []
    if is_intersection:
        estimates = {name: estimate for name, estimate in estimates.items() if name in judge.metrics}
    else:
        findings = findings or judge.open_gaps(attribute, tally, estimates, prefix)
        notes = _base_rate_notes(attribute, tally)

    columns = _rate_columns(tally, calibration_errors)
    sizes = np.bincount(tally.groups, minlength=len(tally.names))
    rows = {}
    for code, name in enumerate(tally.names):
        rows[f"{name} ({sizes[code]:,})"] = [column[code] for column in columns.values()]
    plots = []
    if len(tally.names) <= _MOST_BARS:
        bars = {title: column for title, column in columns.items() if title in ("chosen", "TPR", "FPR")}
        plots.append(Plot(plot_title, "share", tally.names, bars))
    metrics = {prefix + name: estimate for name, estimate in estimates.items()}
    return Assessment(metrics, findings, plots, notes, [Table(f"By {attribute}", list(columns), rows)])


def _rate_columns(tally: DecisionTally, calibration_errors: list[Estimate]) -> dict[str, list[Estimate]]:
    """Return each group's rate of being chosen, and each other rate that is defined for some group."""
    columns = {title: tally.each(rate) for rate, title in _RATE_TITLES.items()}
    columns["calibration error"] = calibration_errors
    return {
        title: column
        for title, column in columns.items()
        if title == "chosen" or any(estimate.value is not None for estimate in column)
    }


def _base_rate_notes(attribute: str, tally: DecisionTally) -> list[str]:
    """Warn that the criteria exclude each other, if the groups' base rates are shown to differ."""
    base_rates = tally.comparable("base", partial=True)
    if isinstance(base_rates, str):
        return []
    gap, least_gap, *_ = base_rates.spread()
    if not least_gap > 0:
        return []
    return [
        f"The outcome is up to {gap:.1%} more common in one {attribute} than in another. So of parity, equal odds "
        "and predictive parity, an informative policy that errs can meet one at most: choose with criteria."
    ]


def _over_time(
    attribute: str, tally: DecisionTally, times: Array, judge: GapJudge, prefix: str, is_flagged: bool
) -> Assessment:
    """Measure the parity gap in each period. A gap there is a finding unless the whole ``is_flagged`` already."""
    has_time = ~np.isnan(times)
    if not has_time.any():
        return Assessment({f"{prefix}worst_period_gap": undefined("no decision has a time")})
    notes = []
    if not has_time.all():
        tally = tally.take(has_time)
        times = times[has_time]
        if not prefix:  # The first attribute says this for all.
            notes.append(f"The periods leave out {(~has_time).sum():,} decisions with no time.")
    periods = _split_into_periods(tally, times)
    if len(periods) < 2:
        return Assessment({})

    gaps = [period.gap("parity_gap", TAIL / len(periods)) for period in periods]
    metrics = {
        f"{prefix}first_period_gap": gaps[0],
        f"{prefix}last_period_gap": gaps[-1],
        f"{prefix}worst_period_gap": greatest(gaps),
    }
    rates = [period.each("selection") for period in periods]
    lines = {name: [by_group[code] for by_group in rates] for code, name in enumerate(tally.names[:_MOST_LINES])}
    numbers = [float(index + 1) for index in range(len(periods))]
    caption = "The periods hold about as many decisions each."
    plot = Plot(f"Chosen over time, by {attribute}", "period", numbers, lines, caption)

    findings = []
    if "parity_gap" in judge.metrics and not is_flagged:
        strict = [period.likely().gap("parity_gap", judge.tail / len(periods), partial=True) for period in periods]
        shown = [index for index, gap in enumerate(strict) if judge.is_shown("parity_gap", gap)]
        if shown:
            latest = shown[-1]
            message = (
                f"The overall rates hide a gap by {attribute} in period {latest + 1} of {len(periods)}: "
                f"{describe_extremes(periods[latest], 'parity_gap')}."
            )
            findings.append(Finding(message, REMEDY, metrics=[f"{prefix}worst_period_gap"], plot=plot.title))
    return Assessment(metrics, findings, [plot], notes)


def _split_into_periods(tally: DecisionTally, times: Array) -> list[DecisionTally]:
    """Split the decisions by time into periods of about equal size. Equal times stay together."""
    thinned_times = times[:: len(times) // 100_000 + 1]
    edges = np.unique(np.quantile(thinned_times, np.arange(1, _PERIODS) / _PERIODS, method="higher"))
    periods = np.searchsorted(edges, times, side="right").astype(np.int8)
    return [tally.take(periods == period) for period in np.flatnonzero(np.bincount(periods))]
