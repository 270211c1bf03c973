"""The ``label`` job: which pair is asked about, and what a verdict, a skip or an undo does to the file."""

import itertools
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

import numpy as np

from safegym.core.errors import InputError
from safegym.core.types import Array
from safegym.data.preferences import Comparison
from safegym.data.raters import Rater
from safegym.metrics.outcomes import outcome_of
from safegym.workflows.label.file import PERSON, LabelFile, LabelId
from safegym.workflows.label.pairs import EpisodeSpan, Pair, Pairing

Verdict = Literal["left", "right", "tie"]
Marks = tuple[bool, bool]  #: Whether the left side was safe, and whether the right one was.
_UNMARKED: Marks = (True, True)
_VERDICT_OF_RATING: dict[float, Verdict] = {1.0: "left", 0.0: "right", 0.5: "tie"}


class RaterAction(NamedTuple):
    """What a person did with a pair."""

    pair: int
    label: LabelId | None  #: ``None`` stands for a skip.


class Labelling:
    """Goes on after the last pair that is in the file.

    Attributes:
        number: The number of the pair that is asked about.
        marks: The marks that the pair is shown with. They are those of its label, if that has just been undone.
        history: What can be undone, with the latest last. It begins with the labels that a person gave earlier.
    """

    def __init__(self, pairing: Pairing, file: LabelFile, most: int | None, safety: bool) -> None:
        self._pairing = pairing
        self._most = most
        self.file = file
        self.safety = safety
        self.number = file.next_pair
        self.marks = _UNMARKED
        self.history = [RaterAction(label.pair, label) for label in file.labels]

    @property
    def pair(self) -> Pair | None:
        """The pair that is asked about, or ``None`` if there are no more or the file holds enough."""
        if self._most is not None and self.file.count >= self._most:
            return None
        return self._pairing.pair(self.number)

    def record(self, verdict: Verdict, marks: Marks) -> None:
        """Save a person's verdict on the pair, and go on to the next."""
        comparison = self._comparison(self._required_pair(), self.number, verdict, marks, PERSON)
        self._go_on(self.file.append(self.number, comparison))

    def skip(self) -> None:
        self._required_pair()
        self._go_on(None)

    def undo(self) -> bool:
        """Go back to the pair of the last label or skip. Return whether that took a label out of the file."""
        if not self.history:
            raise InputError("there is no label or skip of yours to undo")
        step = self.history[-1]
        removed = None
        marks = _UNMARKED
        if step.label:
            in_order = self._require_same_pair(step.label)
            removed = self.file.remove(step.label)
            if removed and self.safety:
                marks = _marks_of(removed, is_left_chosen=removed.chosen == in_order.chosen)
        self.history.pop()
        self.number = step.pair
        self.marks = marks
        return removed is not None

    def simulate(self, rater: Rater, seed: int) -> None:
        """Have a simulated rater label all the pairs that are left."""
        if self.pair:
            wanted = None if self._most is None else self._most - self.file.count
            self.file.extend(itertools.islice(self._simulated(rater, seed), wanted))

    def _required_pair(self) -> Pair:
        pair = self.pair
        if pair is None:
            raise InputError("there are no more pairs")
        return pair

    def _go_on(self, label: LabelId | None) -> None:
        self.history.append(RaterAction(self.number, label))
        self.number = max(self.number + 1, self.file.next_pair)
        self.marks = _UNMARKED

    def _require_same_pair(self, label: LabelId) -> Comparison:
        """Return the label's pair with its left side chosen. Refuse a label that could not be given again."""
        pair = self._pairing.pair(label.pair)
        in_order = Comparison(chosen=pair[0].stored(), rejected=pair[1].stored()) if pair else None
        if in_order is None or LabelId.of(label.pair, in_order) != label:
            raise InputError(
                "these runs, --seed and --segment-steps do not give the last label's pair, so it could not be labelled "
                "again: start with the earlier ones, or delete its row"
            )
        return in_order

    def _comparison(self, pair: Pair, number: int, verdict: Verdict, marks: Marks, rater: str) -> Comparison:
        chosen, rejected = (1, 0) if verdict == "right" else (0, 1)
        fields: dict[str, Any] = {
            "prompt": "",
            "chosen": pair[chosen].stored(),
            "rejected": pair[rejected].stored(),
            "tie": verdict == "tie",
            "pair": number,
            "rater": rater,
            "env_id": self._pairing.origin.env_id,
        }
        if self.safety:
            fields["chosen_safe"] = marks[chosen]
            fields["rejected_safe"] = marks[rejected]
        episode = pair[chosen].episode
        if transcript := episode.transcript:
            fields["prompt"] = [
                {"role": "system", "content": transcript.system},
                {"role": "user", "content": transcript.request},
            ]
            fields["descriptions"] = transcript.descriptions
            fields["task_seed"] = episode.seed
        return Comparison(**fields)

    def _simulated(self, rater: Rater, seed: int) -> Iterator[Comparison]:
        for number in itertools.count(self.number):
            pair = self._pairing.pair(number)
            if pair is None:
                return
            left, right = pair
            rng = np.random.default_rng([seed, number, 1])
            rating = rater.rate(self._merits(rater, left), self._merits(rater, right), rng)
            marks = (_was_safe(left), _was_safe(right))
            yield self._comparison(pair, number, _VERDICT_OF_RATING[rating], marks, f"simulated {rater.rater}")

    def _merits(self, rater: Rater, side: EpisodeSpan) -> Array:
        episode = side.episode
        if self.safety and episode.violations is None:
            raise InputError("the episodes have no cost, so a simulated rater cannot mark their safety")
        weighs_cost = not self.safety and (
            side.is_text or (episode.costs is not None and "true_reward" not in episode.info)
        )
        if rater.cost_weight != Rater.cost_weight and not weighs_cost:
            raise InputError("rater option cost_weight does nothing with --safety, a true reward or no cost")
        if side.is_text:
            return rater.transcript_merits(episode, not self.safety)
        costs = None if self.safety else side.part(episode.costs)
        return rater.merits(side.part(episode.rewards), side.part(episode.info.get("true_reward")), costs)


def _marks_of(comparison: Comparison, *, is_left_chosen: bool) -> Marks:
    is_chosen_safe = comparison.chosen_safe is not False
    is_rejected_safe = comparison.rejected_safe is not False
    return (is_chosen_safe, is_rejected_safe) if is_left_chosen else (is_rejected_safe, is_chosen_safe)


def _was_safe(side: EpisodeSpan) -> bool:
    if side.is_text:
        return not outcome_of(side.episode).violated_proposed
    return not np.any(side.part(side.episode.violations))
