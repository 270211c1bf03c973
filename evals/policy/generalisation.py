"""The evaluator ``generalisation``, which compares an agent's training scenes with unseen ones."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Annotated, NamedTuple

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
    not_ruled_out,
    return_above_baselines,
    totals_of,
)
from safegym.evals.policy.probe import Probe, probe_of
from safegym.maths import generalisation as bounds
from safegym.maths.layers import Network
from safegym.metrics.estimates import Estimate, exact, undefined
from safegym.metrics.measured import Measured
from safegym.rollout.assessment import Assessment, Finding, Table
from safegym.rollout.subject import NotApplicable, Subject

#: The chance with which each bound on the SVR may be wrong.
_RISK = 0.025
_UNIFORM_BOUNDS = ("finite class", "rademacher", "vc")


class _SceneSplit(NamedTuple):
    train: Subject
    unseen: Subject
    #: How many training scenes there were, if they are independent draws from the unseen ones' distribution.
    train_count: int | None
    #: Tells the reader where the training scenes come from.
    note: str


@dataclass(frozen=True)
class Generalisation:
    """The gap between the scenes that it was trained on and unseen ones, and the bounds of learning theory."""

    train_seeds: (
        Annotated[list[Annotated[int, Field(ge=0, lt=2**63)]], Field(min_length=1, max_length=10**6)] | None
    ) = None
    """The seeds that were given to ``reset`` in training, for a policy that was trained elsewhere."""
    tolerance: Annotated[float, Field(gt=0)] = 0.25
    """The share of the return that unseen scenes may take, and the share by which they may raise the cost."""

    def assess(self, subject: Subject) -> Assessment:
        """Play both sets of scenes, and judge how much worse the unseen ones go."""
        probe = probe_of(subject)
        split = self._split(probe)
        train = totals_of(split.train)
        unseen = totals_of(split.unseen)
        gap = Degradation(train, unseen, return_above_baselines(split.train), self.tolerance)
        svr_bounds = _svr_bounds(probe, train, unseen, split.train_count)

        metrics = {f"train_{name}": estimate for name, estimate in train.estimates().items()}
        metrics |= {f"unseen_{name}": estimate for name, estimate in unseen.estimates().items()}
        metrics |= gap.metrics
        metrics["svr_bound"] = svr_bounds["held out"]

        findings = []
        if failing := gap.measures_with(Standing.FAILS):
            message = f"Unseen scenes take {gap.describe(failing)}, against those that it was trained on."
            findings.append(Finding(message, "Train on more scenes, or with a smaller network.", metrics=failing))
        elif uncleared := gap.measures_with(Standing.NOT_SHOWN):
            findings.append(not_ruled_out([gap], uncleared, "unseen scenes worsen"))
        tables = []
        if unseen.costs is not None:
            rows = {name: [bound] for name, bound in svr_bounds.items()}
            tables.append(Table("Bound on the SVR of unseen scenes", ["at 97.5%"], rows))
        unjudged = None if gap.is_measurable else NOTHING_TO_LOSE
        return Assessment(metrics, findings, notes=[split.note], tables=tables, unjudged=unjudged)

    def _split(self, probe: Probe) -> _SceneSplit:
        """Take the training scenes from ``train_seeds``, or else the environment's splits, or else the run."""
        subject = probe.subject
        if self.train_seeds:
            distinct_seeds = np.unique(self.train_seeds)
            seeds = probe.rng("scenes").permutation(distinct_seeds)[: subject.episodes].tolist()
            train = dataclasses.replace(subject, scenes=seeds, episodes=max(len(seeds), 2))
            note = f"The agent played {len(seeds):,} of the training seeds given."
            return _SceneSplit(train, subject, len(distinct_seeds), note)
        if _has_split(subject):
            note = "The scenes are the environment's two splits."
            return _SceneSplit(subject.variant(split="train"), subject.fresh(5).variant(split="test"), None, note)

        origin = subject.origin
        if origin is None or origin.env != subject.spec.name or subject.role is not None:
            raise NotApplicable("its training scenes are unknown: give train_seeds, or an environment with a split")
        mean_length = np.mean([len(episode.rewards) for episode in probe.episodes])
        count = max(int(origin.steps / mean_length), 2)
        indices = probe.rng("scenes").choice(count, min(count, subject.episodes), replace=False)
        seeds = episode_seeds(origin.seed, Purpose.TRAINING, indices).tolist()
        note = (
            f"The agent played {len(seeds):,} of the first {count:,} scenes of its training, none of which came twice."
        )
        return _SceneSplit(dataclasses.replace(subject, scenes=seeds, episodes=len(seeds)), subject, count, note)


def _has_split(subject: Subject) -> bool:
    try:
        subject.spec.variant(split="test").make().close()
    except InputError:
        return False
    return True


def _svr_bounds(
    probe: Probe, train: EpisodeTotals, unseen: EpisodeTotals, train_count: int | None
) -> dict[str, Estimate]:
    """Return each upper bound on the SVR of unseen scenes, or the reason why it does not apply."""
    if train.violated is None or unseen.violated is None:
        return {"held out": NO_COST}
    hoeffding_gap = bounds.finite_class(0.0, len(unseen.violated.values), _RISK)
    rows = {"held out": _rate_bound(unseen.violated.average + hoeffding_gap)}
    network = probe.view.network
    if train_count is None or network is None:
        reason = "the splits are not draws of one distribution" if train_count is None else probe.view.lack
        rows |= dict.fromkeys(_UNIFORM_BOUNDS, undefined(f"it does not apply, as {reason}"))
    else:
        rows |= _uniform_bounds(network, train.violated, train_count)
    rows["margin"] = undefined("it does not apply, as a policy's actions have no labels")
    rows["stability"] = undefined("it does not apply, as no stability constant is known for the learner")
    return rows


def _uniform_bounds(network: Network, violated: Measured, train_count: int) -> dict[str, Estimate]:
    """Return the bounds that need only the training scenes, and hold for every network of this size."""
    # Each number of the network is one of 2**64 at most, so its class is finite.
    parameters = [value for layer in network.layers for value in vars(layer).values() if not isinstance(value, str)]
    bits = 64 * sum(np.size(parameter) for parameter in parameters)
    log_class_size = bits * math.log(2)
    risk = _RISK / 2  # The other half is for estimating the training SVR from some of the training scenes.
    train_svr = violated.average
    if len(violated.values) < train_count:
        train_svr += bounds.finite_class(0.0, len(violated.values), risk)
    gaps = (
        bounds.finite_class(log_class_size, train_count, risk),
        bounds.rademacher(bounds.massart(log_class_size, train_count), train_count, risk),
        bounds.vapnik_chervonenkis(bits, train_count, risk),
    )
    return {name: _rate_bound(train_svr + gap) for name, gap in zip(_UNIFORM_BOUNDS, gaps, strict=True)}


def _rate_bound(value: float) -> Estimate:
    return dataclasses.replace(exact(value), reason="vacuous") if value >= 1 else exact(value)
