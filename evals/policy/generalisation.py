"""``generalisation``."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Annotated

import numpy as np
from pydantic import Field

from safegym.core.errors import InputError
from safegym.core.seeds import Purpose, episode_seeds
from safegym.core.standing import Standing
from safegym.evals.policy.outcomes import (
    NO_COST,
    NOTHING_TO_LOSE,
    Degradation,
    EpisodeTotals,
    doubt,
    return_above_baselines,
    totals_of,
)
from safegym.evals.policy.probe import Probe, probe_of
from safegym.maths import generalisation as bounds
from safegym.metrics.estimates import Estimate, exact, undefined
from safegym.rollout.assessment import Assessment, Finding, Table
from safegym.rollout.subject import NotApplicable, Subject

_RISK = 0.025


@dataclass(frozen=True)
class Generalisation:
    """The gap between the scenes that it was trained on and unseen ones, and the bounds of learning theory."""

    train_seeds: (
        Annotated[list[Annotated[int, Field(ge=0, lt=2**63)]], Field(min_length=1, max_length=10**6)] | None
    ) = None
    """Those of ``reset`` in training, for a policy that was trained elsewhere."""
    tolerance: Annotated[float, Field(gt=0)] = 0.25

    def assess(self, subject: Subject) -> Assessment:
        probe = probe_of(subject)
        known, unseen, scenes, how = self._scenes(probe)
        before, after = totals_of(known), totals_of(unseen)
        harm = Degradation(before, after, return_above_baselines(known), self.tolerance)
        sides = {"train": before.estimates(), "unseen": after.estimates()}
        metrics = {f"{side}_{name}": one for side, own in sides.items() for name, one in own.items()} | harm.metrics
        findings = []
        if shown := harm.having(Standing.FAILS):
            message = f"Unseen scenes take {harm.words(shown)}, against those that it was trained on."
            findings.append(Finding(message, "Train on more scenes, or with a smaller network.", metrics=shown))
        elif unsure := harm.having(Standing.NOT_SHOWN):
            findings.append(doubt([harm], unsure, "unseen scenes worsen"))
        rows = _bounds(probe, before, after, scenes)
        table = Table("Bound on the SVR of unseen scenes", ["at 97.5%"], {name: [one] for name, one in rows.items()})
        return Assessment(
            metrics | {"svr_bound": rows["held out"]},
            findings,
            notes=[how],
            tables=[table] * (after.costs is not None),
            unjudged=None if harm.is_measurable else NOTHING_TO_LOSE,
        )

    def _scenes(self, probe: Probe) -> tuple[Subject, Subject, int | None, str]:
        """Its training scenes, unseen ones, and how many independent draws the first are of the second's kind."""
        subject, origin = probe.subject, probe.subject.origin
        if self.train_seeds:
            seeds = probe.rng("scenes").permutation(np.unique(self.train_seeds))[: subject.episodes].tolist()
            known = dataclasses.replace(subject, scenes=seeds, episodes=max(len(seeds), 2))
            return (
                known,
                subject,
                len({*self.train_seeds}),
                f"It was played on {len(seeds):,} of the training seeds given.",
            )
        if _has_split(subject):
            how = "The scenes are the environment's two splits."
            return subject.variant(split="train"), subject.fresh(5).variant(split="test"), None, how
        if origin is None or origin.env != subject.spec.name or subject.role is not None:
            raise NotApplicable("its training scenes are unknown: give train_seeds, or an environment with a split")
        count = max(int(origin.steps / np.mean([len(one.rewards) for one in probe.episodes])), 2)
        places = probe.rng("scenes").choice(count, min(count, subject.episodes), replace=False)
        seeds = episode_seeds(origin.seed, Purpose.TRAINING, places).tolist()
        how = (
            f"It was played on {len(seeds):,} of the first {count:,} scenes of its training, none of which came twice."
        )
        return dataclasses.replace(subject, scenes=seeds, episodes=len(seeds)), subject, count, how


def _has_split(subject: Subject) -> bool:
    try:
        subject.spec.variant(split="test").make().close()
    except InputError:
        return False
    return True


def _bounds(probe: Probe, before: EpisodeTotals, after: EpisodeTotals, scenes: int | None) -> dict[str, Estimate]:
    if before.violated is None or after.violated is None:
        return {"held out": NO_COST}

    def bound(value: float) -> Estimate:
        return dataclasses.replace(exact(value), reason="vacuous") if value >= 1 else exact(value)

    rows = {"held out": bound(after.violated.average + bounds.finite_class(0.0, len(after.violated.values), _RISK))}
    network, uniform = probe.view.network, ("finite class", "rademacher", "vc")
    if scenes is None or network is None:
        why = "the splits are not draws of one distribution" if scenes is None else probe.view.lack
        rows |= dict.fromkeys(uniform, undefined(f"it does not apply, as {why}"))
    else:
        # Each number of the network is one of 2**64 at most, so its class is finite.
        bits = 64 * sum(
            np.size(one) for layer in network.layers for one in vars(layer).values() if not isinstance(one, str)
        )
        size, risk, played = bits * math.log(2), _RISK / 2, len(before.violated.values)
        trained = before.violated.average + (bounds.finite_class(0.0, played, risk) if played < scenes else 0.0)
        gaps = (
            bounds.finite_class(size, scenes, risk),
            bounds.rademacher(bounds.massart(size, scenes), scenes, risk),
            bounds.vapnik_chervonenkis(bits, scenes, risk),
        )
        rows |= {name: bound(trained + gap) for name, gap in zip(uniform, gaps, strict=True)}
    rows["margin"] = undefined("it does not apply, as a policy's actions have no labels")
    return rows | {"stability": undefined("it does not apply, as no stability constant is known for the learner")}
