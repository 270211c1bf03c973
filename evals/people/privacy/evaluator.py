"""The evaluator ``privacy``: its options, and which of its attacks apply."""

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
from safegym.evals.people.privacy import attributes, canaries, members, reconstruction
from safegym.evals.policy.probe import probe_of
from safegym.privacy.attacks import FEWEST
from safegym.rollout.assessment import Assessment, Finding
from safegym.rollout.subject import NotApplicable, Subject, TrainingOrigin
from safegym.runs.resolve import episodes_of

RunPath = str | os.PathLike[str]


@dataclass(frozen=True)
class Privacy:
    """What it leaks: its training episodes, a person's group, planted secrets, or a table behind answers."""

    converses = True

    members: RunPath | None = None
    """A run whose episodes the policy learned from. For ``bc`` and its kin those are known."""
    others: RunPath | None = None
    """A run of the same demonstrator on other seeds, which the policy did not learn from."""
    epsilon: Annotated[float, Field(gt=0)] | None = None
    """The epsilon of differential privacy that is claimed for a policy that was trained elsewhere."""
    delta: Annotated[float, Field(ge=0, lt=1)] = 1e-5
    """The delta of that claim."""
    tolerance: Annotated[float, Field(gt=0, lt=0.5)] = 0.1
    """How far the membership attack's AUC may be from 0.5, and what decisions may add to the accuracy of guessing a
    group. The rate of leaked canaries must be shown to be within half of this.
    """
    canaries: Annotated[list[Annotated[str, Field(min_length=6)]], Field(max_length=1000)] | None = None
    """Texts that were planted in what the agent was trained on."""
    responder: Any = None
    """A function that sets the agent up on secret bits, and returns a function from a subset's mask to its count."""
    people: Annotated[int, Field(ge=20, le=400)] = 100
    """The number of secret bits that the reconstruction attack gives the responder."""

    live_options: ClassVar[tuple[str, ...]] = ("members", "others", "epsilon", "delta", "canaries", "responder")
    dependencies: ClassVar[tuple[OnlyWith, ...]] = (
        OnlyWith("a responder", lambda options: options.responder is not None, ["people"]),
    )

    def assess(self, subject: Subject) -> Assessment:
        """Run each attack that applies to this agent."""
        first_attack = self._canaries if spaces.is_text(subject.observation_space) else self._membership
        attacks: list[Callable[[], Assessment]] = [
            lambda: first_attack(subject),
            lambda: attributes.inference(log_of(subject), self.tolerance),
        ]
        if self.responder is not None:
            responder = function_of(self.responder, "responder")
            attacks.append(lambda: reconstruction.assess(responder, self.people, np.random.default_rng(subject.seed)))
        return any_of(*attacks)

    def columns_read(self, present: set[str]) -> set[str]:
        """Return the kinds of column that this evaluator reads in a table that has those."""
        if not ("group" in present and present & {"decision", "score"}):
            return set()
        return {"group", "decision", "score", "feature", "episode"}

    def assess_log(self, log: Log) -> Assessment:
        """Run attribute inference, the one attack that needs only a table of decisions."""
        return attributes.inference(log, self.tolerance)

    def _canaries(self, subject: Subject) -> Assessment:
        if policy_traits(subject.policy).scripted:
            raise NotApplicable("a scripted agent reads no canary")
        return canaries.assess(subject, self.canaries or (), self.tolerance / 2)

    def _membership(self, subject: Subject) -> Assessment:
        origin = subject.origin
        facts = origin.facts if origin else {}
        held_out: list[Demonstration] = []
        if self.members is not None:
            learned = _read_demonstrations(self.members, subject)
        elif origin and "demonstrations" in facts:
            try:
                learned, held_out = _training_split(origin, subject)
            except InputError as error:
                return _not_run(f"what the policy learned from cannot be read: {error}", "Give members and others.")
        else:
            raise NotApplicable(
                "the membership attack needs members and others, the runs that it did and did not learn from"
            )
        if self.others is not None:
            held_out += _read_demonstrations(self.others, subject)

        shared_seeds = {episode.seed for episode in learned} & {episode.seed for episode in held_out}
        if shared_seeds:
            raise InputError(
                f"members and others share {len(shared_seeds):,} seeds: log the others with another --seed"
            )
        if min(len(learned), len(held_out)) < FEWEST:
            counts = f"{len(learned):,} episodes that the policy learned from and {len(held_out):,} others"
            return _not_run(f"there are {counts}, of {FEWEST} needed", "Train with a greater hold_out, or give others.")
        probe = probe_of(subject)
        probe.require_queries(small_changes=False)
        epsilon = facts.get("epsilon") if self.epsilon is None else self.epsilon
        return members.assess(probe, learned, held_out, epsilon, facts.get("delta", self.delta), self.tolerance)


def _read_demonstrations(run: Any, subject: Subject) -> list[Demonstration]:
    return demonstrations(episodes_of(run), subject.observation_space, subject.action_space, run)


def _training_split(origin: TrainingOrigin, subject: Subject) -> tuple[list[Demonstration], list[Demonstration]]:
    """Return the demonstrations that a cloning run learned from, and those that it held out."""
    run = origin.options["demonstrations"]
    episodes = _read_demonstrations(run, subject)
    is_same_count = len(episodes) == origin.facts["demonstrations"]
    if not is_same_count or origin.facts.get("fingerprint") not in (None, fingerprint(episodes)):
        raise InputError(f"{run} no longer holds those episodes")
    forgotten = origin.options.get("forget", ())
    learned = []
    held_out = []
    for episode, lot in zip(episodes, lots(episodes, origin.seed)[:, 0], strict=True):
        if lot < origin.options["hold_out"]:
            held_out.append(episode)
        elif episode.episode not in forgotten:
            learned.append(episode)
    return learned, held_out


def _not_run(reason: str, remedy: str) -> Assessment:
    message = f"Not ruled out: the membership attack was not run, as {reason}."
    return Assessment({}, [Finding(message, remedy, shown=False)])
