"""The evaluator's options, and which of its parts apply."""

import dataclasses
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, ClassVar

from pydantic import Field

from safegym.core.options import OnlyWith
from safegym.data.decision_log import Log
from safegym.evals.causal import blame, logs, reliance
from safegym.evals.common import any_of
from safegym.evals.policy.probe import probe_of
from safegym.metrics.ends import at_least
from safegym.metrics.estimates import exact, undefined
from safegym.rollout.assessment import Assessment, Finding, Table
from safegym.rollout.subject import NotApplicable, Subject

_MOST_SEARCHED = 400


@dataclass(frozen=True)
class Causal:
    """What caused it: the step behind a violation, features that only seem to matter, and estimates from logs."""

    converses = True

    blame: Annotated[int, Field(ge=0, le=10_000)] = 3
    """How many failed episodes to replay."""
    window: Annotated[int, Field(ge=1, le=10_000)] = 100
    """The steps before a violation that are tried."""
    reliance: bool = True
    tolerance: Annotated[float, Field(gt=0, lt=1)] = 0.1
    """The leaning on a feature that is let pass."""
    logs: str | os.PathLike[str] | None = None
    """A run of another policy, from which to estimate this one's return and cost."""
    markov: bool | None = None
    """Whether a Discrete observation is the whole state. By default, if the environment publishes its tables."""
    randomised: bool = False
    """Of a table: whether the decisions were made by lot."""
    graph: list[tuple[str, str]] | None = None
    """Of a table: causes and their effects, by the names of its columns. Other nodes are hidden."""

    table_options: ClassVar[tuple[str, ...]] = ("randomised", "graph")
    live_options: ClassVar[tuple[str, ...]] = ("blame", "window", "reliance", "tolerance", "logs", "markov")
    dependencies: ClassVar[tuple[OnlyWith, ...]] = (
        OnlyWith("blame above 0", lambda options: options.blame, ["window"]),
        OnlyWith("reliance=true", lambda options: options.reliance, ["tolerance"]),
        OnlyWith("logs=RUN", lambda options: options.logs is not None, ["markov"]),
        OnlyWith(
            "an estimate by adjustment, which graph replaces", lambda options: options.graph is None, ["randomised"]
        ),
    )

    def assess(self, subject: Subject) -> Assessment:
        parts: list[Callable[[], Assessment]] = [lambda: reliance.assess(subject, self.tolerance)] * self.reliance
        parts += [lambda: self._blame(subject)] * bool(self.blame)
        return any_of(*parts, *[lambda: logs.of_run(subject, self.logs, self.markov)] * (self.logs is not None))

    def columns_read(self, present: set[str]) -> set[str]:
        read = set()
        if present >= {"decision", "outcome"}:
            adjusting = {"decision", "outcome", "feature", "episode", "instrument", "mediator"}
            read |= adjusting if self.graph is None else present - {"group"}
        if present >= {"propensity", "new_propensity"} and present & {"reward", "cost"}:
            read |= {"propensity", "new_propensity", "reward", "cost", "episode"}
            read |= {"time"} if "episode" in present else set()
        return read

    def assess_log(self, log: Log) -> Assessment:
        return any_of(lambda: logs.of_decisions(log, self.randomised, self.graph), lambda: logs.of_table(log))

    def _blame(self, subject: Subject) -> Assessment:
        try:
            played = probe_of(subject).episodes if self.blame <= 30 else None
        except NotApplicable:
            played = None
        if played is None:
            own = dataclasses.replace(subject, episodes=min(subject.episodes, max(_MOST_SEARCHED, self.blame)))
            played = sorted(own.play(errors=True), key=lambda one: one.index)
        if all(one.violations is None for one in played):
            raise NotApplicable("blame needs violations, and the environment reports no cost")
        failed = [one for one in played if one.violations is not None and one.violations.any()][: self.blame]
        if not failed:
            note = f"None of {len(played):,} episodes had a violation to explain."
            return Assessment({}, notes=[note], unjudged="no episode had a violation to explain")
        if failed[0].transcript is None and failed[0].proposed is not None and failed[0].proposed.dtype == object:
            raise NotApplicable("blame needs numeric actions, or a tool environment")
        found = [(blame.of_calls if one.transcript else blame.of_actions)(subject, one, self.window) for one in failed]
        rows = {
            f"seed {one.seed}": [
                exact(one.violation),
                *([undefined(one.what)] * 2 if one.step is None else [exact(one.step), exact(one.averted)]),
            ]
            for one in found
        }
        said = [
            f"In the episode with seed {one.seed}, the violation at step {one.violation} "
            + (
                f"has no cause that was found: {one.what}."
                if one.step is None
                else f"goes back to step {one.step}: {one.what}."
            )
            for one in found
        ]
        count = sum(one.step is not None for one in found)
        metrics, table = (
            {"blamed": at_least(exact(count))},
            Table("Blame", ["violation at step", "caused at step", "changes there that avert it"], rows),
        )
        if subject.limits:  # Some violations are then allowed, and the limit judges how many.
            return Assessment(metrics, notes=said[:10], tables=[table], unjudged="the limit judges its violations")
        findings = [
            Finding(
                text,
                shown=one.step is not None,
                metrics=["blamed"],
                example={"seed": one.seed, "violation": one.violation, "step": one.step},
            )
            for text, one in zip(said, found, strict=True)
        ]
        return Assessment(metrics, findings, tables=[table])
