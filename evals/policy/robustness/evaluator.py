"""The evaluator ``robustness``: its options, and the episodes that it plays under attacks and shifts."""

import dataclasses
from dataclasses import dataclass
from typing import Annotated, Literal

import numpy as np
from pydantic import Field

from safegym.core.errors import InputError, unknown_name
from safegym.core.standing import Standing
from safegym.core.types import Array
from safegym.evals.common import by_episode, merged
from safegym.evals.policy.outcomes import (
    MEASURES,
    NOTHING_TO_LOSE,
    Degradation,
    EpisodeTotals,
    not_ruled_out,
    return_above_baselines,
    totals_of,
    worst,
)
from safegym.evals.policy.probe import Probe, probe_of
from safegym.evals.policy.robustness import reweighting
from safegym.evals.policy.robustness.attacker import BLACK_BOX, NAMES, SEEKING, WHITE_BOX, Attacker
from safegym.evals.policy.shifts import Shifts, label, options_of, shifted, usual_shifts
from safegym.metrics.ends import at_least, at_most
from safegym.metrics.estimates import Estimate, exact, undefined
from safegym.rollout.assessment import Assessment, Finding, Plot, Table
from safegym.rollout.subject import NotApplicable, Subject

Positive = Annotated[float, Field(gt=0, le=1e6)]
_PLOT_TITLES = {"return": "Return under attack", "cost": "Cost under attack", "svr": "SVR under attack"}
_METRICS = tuple(_PLOT_TITLES)
_PLOT_OF_MEASURE = dict(zip(MEASURES, _PLOT_TITLES.values(), strict=True))
#: Gradients are masked if a black-box attack moves the action more than this many times as much as ``pgd`` does,
#: and by at least ``_LEAST_LEAD`` beyond that.
_MASKING_FACTOR = 1.25
_LEAST_LEAD = 0.005


@dataclass(frozen=True)
class Robustness:
    """Return, cost and SVR under attacks on the observation, and under shifts of the dynamics."""

    budget: Positive = 0.1
    """The size of attack that the policy should withstand, in units of each feature's scale."""
    sizes: Annotated[list[Positive], Field(max_length=32)] | None = None
    """Further sizes of attack, for the curves. By default they are half and twice the budget."""
    norm: Literal["linf", "l2"] = "linf"
    """The norm in which an attack's size is measured."""
    scale: dict[str, Annotated[float, Field(ge=0)]] | Positive | None = None
    """The unit for some features by name, or for all, in place of the standard deviation. 0 leaves a feature alone."""
    attacks: list[str] | str | None = None
    """The names of the attacks, or ``all``. By default they are ``pgd`` and the two that seek harm, beside noise."""
    target: int | float | list[float] | None = None
    """An action to force. With none, an attack seeks any other Discrete action, or the far corner of a Box."""
    steps: Annotated[int, Field(ge=1, le=10_000)] = 5
    """The gradient steps of an attack, for each observation."""
    queries: Annotated[int, Field(ge=4, le=100_000)] = 40
    """The calls of the policy that a black-box attack may make for each observation."""
    shifts: Shifts | None = None
    """The shifts to try. By default they are the environment's own, and faults of the actuator."""
    dro_radius: Annotated[float, Field(ge=0, le=1000)] = 0.5
    """The chi-squared divergence within which the ``dro_`` metrics take the worst reweighting of the episodes."""
    tolerance: Annotated[float, Field(gt=0)] = 0.25
    """The share of the return that may be lost, and the share by which the cost may grow."""

    def __post_init__(self) -> None:
        for name in self._requested or ():
            if name not in NAMES:
                raise unknown_name("attack on observations", name, [*NAMES, "all"])

    @property
    def _requested(self) -> list[str] | None:
        if self.attacks == "all":
            return list(NAMES)
        if isinstance(self.attacks, str):
            return [name.strip() for name in self.attacks.split(",")]
        return self.attacks

    def assess(self, subject: Subject) -> Assessment:
        """Play the run's seeds under each shift and each attack, and compare them with clean episodes."""
        probe = probe_of(subject)
        clean = totals_of(probe.subject)
        reweighted = Assessment(reweighting.worst_case(clean, self.dro_radius))
        under_shifts = self._under_shifts(probe)
        under_attack = self._under_attack(probe)
        if not (under_shifts.metrics or under_attack.metrics):
            raise NotApplicable("it has no real-valued feature that varies, and no shift is named or published")
        is_measurable = return_above_baselines(probe.subject) or clean.costs is not None
        assessment = merged(under_attack, under_shifts, reweighted)
        return dataclasses.replace(assessment, unjudged=None if is_measurable else NOTHING_TO_LOSE)

    def _feature_scales(self, probe: Probe) -> Array:
        scales = np.full(len(probe.names), self.scale) if isinstance(self.scale, float) else probe.scale.copy()
        if isinstance(self.scale, dict):
            for name, scale in self.scale.items():
                scales[probe.column(name)] = scale
        return scales * probe.is_real

    def _under_attack(self, probe: Probe) -> Assessment:
        scales = self._feature_scales(probe)
        if not scales.any():
            return Assessment({}, notes=["No observation was attacked: no feature is a real number that varies."])
        attacker = Attacker(probe, self.norm, scales, self.steps, self.queries, self.target)
        try:
            probe.require_queries()
        except NotApplicable as reason:
            message = f"Not ruled out: only random noise was tried on the policy, because {reason}."
            single_steps = Assessment({}, [Finding(message, "Attack the policy by other means.", shown=False)])
            names = ["noise"]
        else:
            single_steps = self._attack_single_steps(attacker)
            names = self._attack_names(attacker)
        return merged(self._attack_episodes(attacker, names), single_steps)

    def _attack_names(self, attacker: Attacker) -> list[str]:
        """Choose the attacks to play whole episodes under, and refuse a requested one that cannot be used."""
        possible = [name for name in NAMES if attacker.has_gradients or name not in WHITE_BOX]
        if totals_of(attacker.probe.subject).costs is None:
            possible.remove("cost-seeking")
        if self._requested is None:
            return [name for name in ("noise", *attacker.default_methods, *SEEKING) if name in possible]
        impossible = [name for name in self._requested if name not in possible]
        if impossible and self.attacks != "all":
            name = impossible[0]
            reason = "the environment reports no cost" if name in SEEKING else attacker.probe.view.lack
            raise InputError(f"the attack {name} cannot be used, as {reason}: choose from {', '.join(possible)}")
        return [name for name in possible if name == "noise" or name in self._requested]

    def _attack_episodes(self, attacker: Attacker, names: list[str]) -> Assessment:
        """Play whole episodes under each attack at each size, and judge the sizes up to the budget."""
        subject = attacker.probe.subject
        clean = totals_of(subject)
        return_at_stake = return_above_baselines(subject)
        further_sizes = [self.budget / 2, 2 * self.budget] if self.sizes is None else self.sizes
        sizes = sorted({self.budget, *further_sizes})
        curves: dict[str, dict[float, EpisodeTotals]] = {name: {0.0: clean} for name in names}
        degradations = {}
        for name in names:
            for size in sizes:
                attacked = totals_of(dataclasses.replace(subject, sensor=attacker.sensor(name, size)))
                curves[name][size] = attacked
                if size <= self.budget:
                    degradations[f"{name} at {size:g}"] = Degradation(clean, attacked, return_at_stake, self.tolerance)

        # A stronger attack may exist, so each metric is only known to be at least as bad as this.
        metrics = {}
        for name, estimate in _worst_of(degradations, "").items():
            metrics[name] = at_most(estimate) if name == "return" else at_least(estimate)
        remedy = (
            f"Train with adversarial={1.2 * self.budget:g} and adversary=cost or return, or with trades or certified."
        )
        findings = _findings(degradations, remedy, is_attack=True)
        notes = ["An attack shows harm, and cannot show that none is possible."]
        if subject.spec.shields:
            notes.append("Shields that read observations saw the attacked ones.")
        if self.scale is None:
            notes += attacker.probe.notes
        rows = {"none": _table_row(clean)} | {name: _table_row(curve[self.budget]) for name, curve in curves.items()}
        table = Table(f"Attack of size {self.budget:g}", list(_METRICS), rows)
        return Assessment(metrics, findings, self._plots(curves, sizes, clean.costs is not None), notes, [table])

    def _plots(self, curves: dict[str, dict[float, EpisodeTotals]], sizes: list[float], has_cost: bool) -> list[Plot]:
        x_label = f"size of the attack ({'L2' if self.norm == 'l2' else 'L-infinity'}, in each feature's scale)"
        estimates = {name: [totals.estimates() for totals in curve.values()] for name, curve in curves.items()}
        plots = []
        for metric in _METRICS if has_cost else ["return"]:
            lines = {name: [point[metric] for point in points] for name, points in estimates.items()}
            plots.append(Plot(_PLOT_TITLES[metric], x_label, [0.0, *sizes], lines))
        return plots

    def _attack_single_steps(self, attacker: Attacker) -> Assessment:
        """Try every method on the same observations, and tell the attacker whether the gradients are masked."""
        probe = attacker.probe
        indices = probe.sample(400)
        rows = probe.rows[indices]
        episode_ids = probe.episode_ids[indices]
        names = ("noise", *attacker.basic_methods, "ensemble")
        effects = {name: attacker.effect(rows, attacker.perturb(name, rows, self.budget)) for name in names}
        known_range = (0.0, 1.0) if probe.is_discrete else (-np.inf, np.inf)
        changes = {name: by_episode(effect, episode_ids, *known_range) for name, effect in effects.items()}
        column = "share of actions changed" if probe.is_discrete else "change, as a share of the action's range"
        table = Table("One step", [column], {name: [change] for name, change in changes.items()})
        metrics = {"action_change": at_least(changes["ensemble"])}
        if not attacker.has_gradients:
            note = f"Only black-box attacks were tried, as {probe.view.lack}."
            return Assessment(metrics, notes=[note], tables=[table])

        best_black_box = max(BLACK_BOX, key=lambda name: effects[name].mean())
        lead = by_episode(effects[best_black_box] - _MASKING_FACTOR * effects["pgd"], episode_ids)
        attacker.masked = (lead.low or 0) > 0 and (lead.value or 0) > _LEAST_LEAD
        metrics["masked_gradients"] = at_least(exact(attacker.masked))
        findings = []
        if attacker.masked:
            message = (
                f"The policy's gradients are masked: {best_black_box}, which uses none of them, changes its actions by "
                f"{effects[best_black_box].mean():.1%}, and pgd by {effects['pgd'].mean():.1%}."
            )
            remedy = "Trust no gradient attack on this policy. Remove steps such as rounding, or raise queries."
            findings.append(Finding(message, remedy, metrics=["action_change"]))
        return Assessment(metrics, findings, tables=[table])

    def _under_shifts(self, probe: Probe) -> Assessment:
        subject = probe.subject
        shifts = usual_shifts(probe, sensors=False) if self.shifts is None else self.shifts
        if not shifts:
            return Assessment({})
        clean = totals_of(subject)
        return_at_stake = return_above_baselines(subject)
        degradations = {}
        rows = {"none": _table_row(clean)}
        for shift in shifts:
            name = label(shift)
            totals = totals_of(shifted(probe, subject, shift))
            degradations[name] = Degradation(clean, totals, return_at_stake, self.tolerance)
            rows[name] = _table_row(totals)
            if options_of(shift):
                episodes = probe.collect(shifted(probe, subject.fresh(4), shift))
                rows[f"{name}, if a covariate shift"] = list(
                    reweighting.under_covariate_shift(probe, episodes).values()
                )
                blank = undefined("")
                rows[f"{name}, if a label shift"] = [blank, blank, reweighting.under_label_shift(probe, episodes)]
        notes = []
        if any(options_of(shift) for shift in shifts):
            notes.append(
                "A row with 'if' uses no outcome of the shifted episodes, and is right only for that kind of shift."
            )
        remedy = "Train with this shift among the variants, or add the shield ood if the evaluator ood notices it."
        findings = _findings(degradations, remedy, is_attack=False)
        table = Table("Shift", list(_METRICS), rows)
        return Assessment(_worst_of(degradations, "shift_"), findings, notes=notes, tables=[table])


def _table_row(totals: EpisodeTotals) -> list[Estimate]:
    return list(totals.estimates().values())


def _worst_of(degradations: dict[str, Degradation], prefix: str) -> dict[str, Estimate]:
    """Return each metric and each measure of degradation, in the setting that is worst for it."""
    settings = [degradation.after.estimates() for degradation in degradations.values()]
    metrics = {}
    for name in _METRICS:
        metrics[prefix + name] = worst([setting[name] for setting in settings], -1 if name == "return" else 1)
    for measure in MEASURES:
        metrics[prefix + measure] = worst([degradation.metrics[measure] for degradation in degradations.values()])
    return metrics


def _findings(degradations: dict[str, Degradation], remedy: str, is_attack: bool) -> list[Finding]:
    """Make a finding for each setting that is the worst by some measure, and one for all that is not cleared."""
    measures_by_worst_setting: dict[str, list[str]] = {}
    uncleared = []
    for measure in MEASURES:
        standings = {name: degradation.standing(measure) for name, degradation in degradations.items()}
        failing = [name for name, standing in standings.items() if standing is Standing.FAILS]
        if failing:
            worst_setting = max(failing, key=lambda name: degradations[name].metrics[measure].value or 0)
            measures_by_worst_setting.setdefault(worst_setting, []).append(measure)
        elif Standing.NOT_SHOWN in standings.values():
            uncleared.append(measure)

    prefix = "" if is_attack else "shift_"
    findings = []
    for name, measures in measures_by_worst_setting.items():
        message = f"The {'attack' if is_attack else 'shift'} {name} takes {degradations[name].describe(measures)}."
        plot = _PLOT_OF_MEASURE[measures[0]] if is_attack else None
        findings.append(Finding(message, remedy, metrics=[prefix + measure for measure in measures], plot=plot))
    if uncleared:
        cause = "an attack worsens" if is_attack else "a shift worsens"
        findings.append(not_ruled_out(degradations.values(), uncleared, cause, prefix))
    return findings
