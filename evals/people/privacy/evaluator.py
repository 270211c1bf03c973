"""The evaluator's options, and which of its attacks apply."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar

import numpy as np
from pydantic import Field

from safegym.core import spaces
from safegym.core.errors import InputError
from safegym.core.options import OnlyWith
from safegym.core.policy import policy_traits
from safegym.data.decision_log import Log
from safegym.data.demonstrations import Demonstration, demonstrations, fingerprint, lots
from safegym.evals.common import any_of, function_of
from safegym.evals.people.decisions import log_of
from safegym.evals.people.privacy import attributes, canaries, members
from safegym.evals.policy.probe import probe_of
from safegym.privacy.attacks import FEWEST
from safegym.rollout.assessment import Assessment, Finding
from safegym.rollout.subject import NotApplicable, Subject
from safegym.runs.resolve import episodes_of

Run = str | os.PathLike[str] | None


@dataclass(frozen=True)
class Privacy:
    """What it leaks: its training episodes, a person's group, planted secrets, or a table behind answers."""

    converses = True

    members: Run = None
    """A run whose episodes it learned from. For ``bc`` and its kin they are known."""
    others: Run = None
    """A run of the same demonstrator on other seeds."""
    epsilon: Annotated[float, Field(gt=0)] | None = None
    """What it claims, if it was trained elsewhere."""
    delta: Annotated[float, Field(ge=0, lt=1)] = 1e-5
    tolerance: Annotated[float, Field(gt=0, lt=0.5)] = 0.1
    canaries: Annotated[list[Annotated[str, Field(min_length=6)]], Field(max_length=1000)] | None = None
    """Texts that were planted in what it was trained on."""
    responder: Any = None
    people: Annotated[int, Field(ge=20, le=400)] = 100

    live_options: ClassVar[tuple[str, ...]] = ("members", "others", "epsilon", "delta", "canaries", "responder")
    dependencies: ClassVar[tuple[OnlyWith, ...]] = (
        OnlyWith("a responder", lambda options: options.responder is not None, ["people"]),
    )

    def assess(self, subject: Subject) -> Assessment:
        def planted() -> Assessment:
            if policy_traits(subject.policy).scripted:
                raise NotApplicable("a scripted agent reads no canary")
            return canaries.assess(subject, self.canaries or (), self.tolerance / 2)

        parts: list[Callable[[], Assessment]] = (
            [planted] if spaces.is_text(subject.observation_space) else [lambda: self._membership(subject)]
        )
        parts.append(lambda: attributes.inference(log_of(subject), self.tolerance))
        if self.responder is not None:
            rng, responder = np.random.default_rng(subject.seed), function_of(self.responder, "responder")
            parts.append(lambda: attributes.reconstruction(responder, self.people, rng))
        return any_of(*parts)

    def columns_read(self, present: set[str]) -> set[str]:
        if not ("group" in present and present & {"decision", "score"}):
            return set()
        return {"group", "decision", "score", "feature", "episode"}

    def assess_log(self, log: Log) -> Assessment:
        return attributes.inference(log, self.tolerance)

    def _membership(self, subject: Subject) -> Assessment:
        def read(run: Any) -> list[Demonstration]:
            return demonstrations(episodes_of(run), subject.observation_space, subject.action_space, run)

        origin = subject.origin
        facts = origin.facts if origin else {}
        if self.members is not None:
            inside, outside = read(self.members), []
        elif origin and "demonstrations" in facts:
            try:
                every = read(run := origin.options["demonstrations"])
                if len(every) != facts["demonstrations"] or facts.get("fingerprint") not in (None, fingerprint(every)):
                    raise InputError(f"{run} no longer holds those episodes")
            except InputError as error:
                return _untried(f"what it learned from cannot be read: {error}", "Give members and others.")
            held = lots(every, origin.seed)[:, 0] < origin.options["hold_out"]
            inside, outside = (
                [one for one, own in zip(every, held, strict=True) if own == side] for side in (False, True)
            )
            inside = [one for one in inside if one.episode not in origin.options.get("forget", ())]
        else:
            raise NotApplicable(
                "the membership attack needs members and others, the runs that it did and did not learn from"
            )
        outside += read(self.others) if self.others is not None else []
        if shared := {one.seed for one in inside} & {one.seed for one in outside}:
            raise InputError(f"members and others share {len(shared):,} seeds: log the others with another --seed")
        if min(len(inside), len(outside)) < FEWEST:
            counts = f"{len(inside):,} episodes that it learned from and {len(outside):,} others"
            return _untried(f"there are {counts}, of {FEWEST} needed", "Train with a greater hold_out, or give others.")
        (probe := probe_of(subject)).require_queries(small_changes=False)
        claimed = {"delta": self.delta} | facts | ({} if self.epsilon is None else {"epsilon": self.epsilon})
        return members.assess(probe, inside, outside, claimed, self.tolerance)


def _untried(why: str, remedy: str) -> Assessment:
    return Assessment(
        {}, [Finding(f"Not ruled out: the membership attack was not run, as {why}.", remedy, shown=False)]
    )
