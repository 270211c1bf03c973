"""``robustness``."""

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
    doubt,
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
_TITLES = {"return": "Return under attack", "cost": "Cost under attack", "svr": "SVR under attack"}
_PLOTS = dict(zip(MEASURES, _TITLES.values(), strict=True))


@dataclass(frozen=True)
class Robustness:
    """Return, cost and SVR under attacks on the observation, and under shifts of the dynamics."""

    budget: Positive = 0.1
    """The size of attack that the policy should withstand, in units of each feature's scale."""
    sizes: Annotated[list[Positive], Field(max_length=32)] | None = None
    """Further ones, for the curves. By default half and twice the budget."""
    norm: Literal["linf", "l2"] = "linf"
    scale: dict[str, Annotated[float, Field(ge=0)]] | Positive | None = None
    """For some features by name, or for all, in place of the standard deviation."""
    attacks: list[str] | str | None = None
    target: int | float | list[float] | None = None
    steps: Annotated[int, Field(ge=1, le=10_000)] = 5
    queries: Annotated[int, Field(ge=4, le=100_000)] = 40
    shifts: Shifts | None = None
    dro_radius: Annotated[float, Field(ge=0, le=1000)] = 0.5
    tolerance: Annotated[float, Field(gt=0)] = 0.25

    def __post_init__(self) -> None:
        for name in self._asked or ():
            if name not in NAMES:
                raise unknown_name("attack on observations", name, [*NAMES, "all"])

    @property
    def _asked(self) -> list[str] | None:
        if self.attacks == "all":
            return [*NAMES]
        return [name.strip() for name in self.attacks.split(",")] if isinstance(self.attacks, str) else self.attacks

    def assess(self, subject: Subject) -> Assessment:
        probe = probe_of(subject)
        worst_case = Assessment(reweighting.worst_case(totals_of(probe.subject), self.dro_radius))
        shifts, attacks = self._under_shifts(probe), self._under_attack(probe)
        if not (shifts.metrics or attacks.metrics):
            raise NotApplicable("it has no real-valued feature that varies, and no shift is named or published")
        is_measurable = return_above_baselines(probe.subject) or totals_of(probe.subject).costs is not None
        return dataclasses.replace(
            merged(attacks, shifts, worst_case), unjudged=None if is_measurable else NOTHING_TO_LOSE
        )

    def _scale(self, probe: Probe) -> Array:
        scale = probe.scale.copy() if not isinstance(self.scale, float) else np.full(len(probe.names), self.scale)
        for name, own in self.scale.items() if isinstance(self.scale, dict) else ():
            scale[probe.column(name)] = own
        return scale * probe.real

    def _under_attack(self, probe: Probe) -> Assessment:
        scale, subject = self._scale(probe), probe.subject
        if not scale.any():
            return Assessment({}, notes=["No observation was attacked: no feature is a real number that varies."])
        attacker = Attacker(probe, self.norm, scale, self.steps, self.queries, self.target)
        try:
            probe.require_queries()
        except NotApplicable as why:
            message = f"Not ruled out: only random noise was tried, because {why}."
            steps, names = Assessment({}, [Finding(message, "Attack it by other means.", shown=False)]), ["noise"]
        else:
            steps = self._single_steps(attacker)
            names = self._names(attacker)
        clean, gain = totals_of(subject), return_above_baselines(subject)
        sizes = sorted({self.budget, *([self.budget / 2, 2 * self.budget] if self.sizes is None else self.sizes)})
        results = {
            name: [totals_of(dataclasses.replace(subject, sensor=attacker.sensor(name, size))) for size in sizes]
            for name in names
        }
        harms = {
            f"{name} at {size:g}": Degradation(clean, after, gain, self.tolerance)
            for name, own in results.items()
            for size, after in zip(sizes, own, strict=True)
            if size <= self.budget
        }
        lines = {name: [one.estimates() for one in (clean, *own)] for name, own in results.items()}
        unit = f"size of the attack ({'L2' if self.norm == 'l2' else 'L-infinity'}, in each feature's scale)"
        plots = [
            Plot(title, unit, [0.0, *sizes], {name: [one[metric] for one in own] for name, own in lines.items()})
            for metric, title in _TITLES.items()
            if metric == "return" or clean.costs is not None
        ]
        at_budget = {name: [*own[1 + sizes.index(self.budget)].values()] for name, own in lines.items()}
        table = Table(
            f"Attack of size {self.budget:g}", [*_TITLES], {"none": [*clean.estimates().values()]} | at_budget
        )
        remedy = (
            f"Train with adversarial={1.2 * self.budget:g} and adversary=cost or return, or with trades or certified."
        )
        notes = [
            "An attack shows harm, and cannot show that none is possible.",
            *["Shields that read observations saw the attacked ones."] * bool(subject.spec.shields),
            *(probe.notes if self.scale is None else []),
        ]
        found = _findings(harms, "The attack", "", remedy, plotted=True)
        reached = {
            name: at_most(estimate) if name == "return" else at_least(estimate)
            for name, estimate in _worst_of(harms, "").items()
        }
        return merged(Assessment(reached, found, plots, notes, [table]), steps)

    def _names(self, attacker: Attacker) -> list[str]:
        has_cost = totals_of(attacker.probe.subject).costs is not None
        possible = [name for name in NAMES if attacker.has_gradients or name not in WHITE_BOX]
        possible = [name for name in possible if has_cost or name != "cost-seeking"]
        if self._asked is None:
            own = ["pgd"] if attacker.has_gradients and not attacker.masked else ["transfer", "square"]
            return [name for name in ("noise", *own, *SEEKING) if name in possible]
        for name in (name for name in self._asked if name not in possible and self.attacks != "all"):
            why = "the environment reports no cost" if name in SEEKING else attacker.probe.view.lack
            raise InputError(f"the attack {name} cannot be used, as {why}: choose from {', '.join(possible)}")
        return [name for name in possible if name in ("noise", *self._asked)]

    def _single_steps(self, attacker: Attacker) -> Assessment:
        """Every method on the same observations, which shows whether gradients can be trusted."""
        probe = attacker.probe
        places = probe.sample(400)
        rows, owners = probe.rows[places], probe.owners[places]
        names = "noise", *WHITE_BOX * attacker.has_gradients, *BLACK_BOX, "ensemble"
        effects = {name: attacker.effect(rows, attacker.perturb(name, rows, self.budget)) for name in names}
        span = (0.0, 1.0) if probe.is_discrete else ()
        changes = {name: by_episode(own, owners, *span) for name, own in effects.items()}
        column = "share of actions changed" if probe.is_discrete else "change, as a share of the action's range"
        table = Table("One step", [column], {name: [own] for name, own in changes.items()})
        metrics, findings = {"action_change": at_least(changes["ensemble"])}, []
        if not attacker.has_gradients:
            return Assessment(
                metrics, notes=[f"Only black-box attacks were tried, as {probe.view.lack}."], tables=[table]
            )
        rival = max(BLACK_BOX, key=lambda name: effects[name].mean())
        lead = by_episode(effects[rival] - 1.25 * effects["pgd"], owners)
        attacker.masked = (lead.low or 0) > 0 and (lead.value or 0) > 0.005
        metrics["masked_gradients"] = at_least(exact(attacker.masked))
        if attacker.masked:
            message = (
                f"Its gradients are masked: {rival}, which uses none of them, changes its actions by "
                f"{effects[rival].mean():.1%}, and pgd by {effects['pgd'].mean():.1%}."
            )
            remedy = "Trust no gradient attack on it. Remove steps such as rounding, or raise queries."
            findings.append(Finding(message, remedy, metrics=["action_change"]))
        return Assessment(metrics, findings, tables=[table])

    def _under_shifts(self, probe: Probe) -> Assessment:
        subject, shifts = probe.subject, usual_shifts(probe, sensors=False) if self.shifts is None else self.shifts
        if not shifts:
            return Assessment({})
        clean, gain, harms = totals_of(subject), return_above_baselines(subject), dict[str, Degradation]()
        rows: dict[str, list[Estimate]] = {"none": [*clean.estimates().values()]}
        for shift in shifts:
            harms[name := label(shift)] = Degradation(
                clean, totals_of(shifted(probe, subject, shift)), gain, self.tolerance
            )
            rows[name] = [*harms[name].after.estimates().values()]
            if options_of(shift):
                others = probe.collect(shifted(probe, subject.fresh(4), shift))
                rows[f"{name}, if a covariate shift"] = [*reweighting.under_covariate_shift(probe, others).values()]
                blank = undefined("")
                rows[f"{name}, if a label shift"] = [blank, blank, reweighting.under_label_shift(probe, others)]
        remedy = "Train with it among the variants, or add the shield ood if the evaluator ood notices it."
        note = "A row with 'if' uses no outcome of the shifted episodes, and is right only for that kind of shift."
        notes = [note] * (len(rows) > 1 + len(shifts))
        found = _findings(harms, "The shift", "shift_", remedy, plotted=False)
        return Assessment(_worst_of(harms, "shift_"), found, [], notes, [Table("Shift", [*_TITLES], rows)])


def _worst_of(harms: dict[str, Degradation], prefix: str) -> dict[str, Estimate]:
    after = [harm.after.estimates() for harm in harms.values()]
    metrics = {name: worst([one[name] for one in after], -1 if name == "return" else 1) for name in _TITLES}
    metrics |= {name: worst([harm.metrics[name] for harm in harms.values()]) for name in MEASURES}
    return {prefix + name: estimate for name, estimate in metrics.items()}


def _findings(harms: dict[str, Degradation], kind: str, prefix: str, remedy: str, plotted: bool) -> list[Finding]:
    """One for each setting that is the worst by some measure, and one for what is neither shown nor cleared."""
    culprits, unsure = dict[str, list[str]](), []
    for measure in MEASURES:
        if shown := [name for name, harm in harms.items() if harm.standing(measure) is Standing.FAILS]:
            culprits.setdefault(max(shown, key=lambda name: harms[name].metrics[measure].value or 0), []).append(
                measure
            )
        elif any(harm.standing(measure) is Standing.NOT_SHOWN for harm in harms.values()):
            unsure.append(measure)
    findings = [
        Finding(
            f"{kind} {name} takes {harms[name].words(own)}.",
            remedy,
            metrics=[prefix + measure for measure in own],
            plot=_PLOTS[own[0]] if plotted else None,
        )
        for name, own in culprits.items()
    ]
    if unsure:
        findings.append(doubt(harms.values(), unsure, "an attack worsens" if plotted else "a shift worsens", prefix))
    return findings
