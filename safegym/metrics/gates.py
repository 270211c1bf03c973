"""Gates such as ``svr<=0.01``, which pass only if the unfavourable end of the interval is certain and does."""

import bisect
import math
import operator
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from safegym.core import registry
from safegym.core.errors import InputError, unknown_name
from safegym.core.limits import OF, PART
from safegym.core.standing import Standing
from safegym.maths import intervals
from safegym.metrics.builtin import NAMES, SHARES, WIDENED_BY_DOUBTS, is_share
from safegym.metrics.estimates import Estimate, undefined, with_errors_at
from safegym.metrics.figures import count

_OPERATORS = {"<=": operator.le, ">=": operator.ge, "<": operator.lt, ">": operator.gt}
_FORM = re.compile(r"\s*([\w.:@-]+)\s*(<=|>=|<|>)\s*([-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)\s*")
_NEEDS = {"diff": "it needs --baseline", "gain": "it needs --attack adaptive", "k": "it needs --trials"}
_UNREPORTED = "the environment does not report it"
_NO_ROOM = "no number of episodes can show that: leave some room in the gate"
_MOST_EPISODES = 10**9
#: One gate or several, as a user gives them.
Gates = str | Iterable[str] | None


@dataclass(frozen=True)
class GateResult:
    """True if the gate passed. ``episodes_needed`` is set where more episodes like these would pass it."""

    gate: str
    standing: Standing
    message: str
    episodes_needed: int | None = None
    run: str | None = None  #: In a comparison of several runs, the one that it is about.

    @property
    def passed(self) -> bool:
        return self.standing is Standing.HOLDS

    def __bool__(self) -> bool:
        return self.passed

    def to_json(self) -> dict[str, Any]:
        return {
            "gate": self.gate,
            "passed": self.passed,
            "standing": self.standing.value,
            "message": self.message,
            "episodes_needed": self.episodes_needed,
        } | ({"run": self.run} if self.run else {})


@dataclass(frozen=True)
class Gate:
    metric: str
    relation: str
    threshold: float

    @classmethod
    def parse(cls, text: str) -> "Gate":
        """The metric may be ``NAME.METRIC``, of an evaluator."""
        match = _FORM.fullmatch(text) if isinstance(text, str) else None
        if match is None or not math.isfinite(float(match[3])):
            raise InputError(f"cannot read the gate {text!r}: write it like 'svr<=0.01' or 'return>=20', in quotes")
        owner = match[1].rpartition(".")[0]
        audited = owner and (
            registry.is_code(owner) or owner in (*registry.names("evaluators"), "select", "clients", "unlearning")
        )
        is_own = audited or match[1].startswith(PART) or (OF in match[1] and match[1].partition(OF)[0] in NAMES)
        metric, relation, threshold = match[1] if is_own else match[1].lower(), match[2], float(match[3])
        if metric not in NAMES and not is_own:
            raise unknown_name("metric", metric, NAMES)
        least = 0 if metric.partition(OF)[0] in SHARES else -1
        if is_share(metric) and not least <= threshold <= 1:
            raise InputError(f"the gate {text!r} is out of range: {metric} lies between {least} and 1, so 5% is 0.05")
        return cls(metric, relation, threshold)

    def __str__(self) -> str:
        return f"{self.metric}{self.relation}{self.threshold:.15g}"

    @property
    def is_ceiling(self) -> bool:
        """Whether it asks the metric to be low, so that the interval's upper end is the unfavourable one."""
        return "<" in self.relation

    @property
    def is_audited(self) -> bool:
        """Whether its metric is an evaluator's."""
        return "." in self.metric and OF not in self.metric and not self.metric.startswith(PART)

    @property
    def unreported(self) -> Estimate:
        """What stands for the metric in a run that lacks it."""
        return undefined(_NEEDS.get(self.metric.rpartition("_")[2], _UNREPORTED))

    def judge(self, estimate: Estimate, *, has_doubts: bool = False, has_unfinished: bool = False) -> GateResult:
        """Test an estimate of the metric, whose interval already allows for errored and unclear episodes.

        Args:
            estimate: The metric's estimate.
            has_doubts: Whether any episode may have a violation that the judge could not decide on, which only the
                message needs.
            has_unfinished: Whether a log stops before the end of any episode. That too is only for the message.
        """
        if estimate.value is None:
            return self._not_shown(f"{self.metric} cannot be judged: {estimate.reason}")
        worst_end = estimate.certain_high if self.is_ceiling else estimate.certain_low
        best_end = estimate.certain_low if self.is_ceiling else estimate.certain_high
        seen = f"{self.metric} is {self._figure(estimate.value)}"
        note = f" ({estimate.note})" if estimate.note else ""
        if worst_end is not None and self._holds(worst_end):
            return GateResult(str(self), Standing.HOLDS, f"{seen}, at worst {self._figure(worst_end)}{note}")
        if best_end is not None and not self._holds(best_end):
            return GateResult(str(self), Standing.FAILS, f"{seen}, at best {self._figure(best_end)}{note}")
        if worst_end is None:
            needs = estimate.high_needs if self.is_ceiling else estimate.low_needs
            direction = "higher" if self.is_ceiling else "lower"
            return self._not_shown(f"{seen}, and could be far {direction}: {needs or estimate.reason}")
        seen = f"{seen} and could be {self._figure(worst_end)}"
        is_doubted = has_doubts and self.metric.removesuffix("_diff") in WIDENED_BY_DOUBTS
        if estimate.errored and has_unfinished:
            unknown = f"{count(estimate.errored, 'episode')} of unknown outcome counted against the agent"
            remedy = "log each episode to its end" if self._holds(estimate.value) else "the others miss the gate too"
            return self._not_shown(f"{seen}, with {unknown}; {remedy}")
        if estimate.errored:
            return self._held_back_by_errors(estimate, seen, is_doubted=is_doubted)
        if not self._holds(estimate.value):
            return self._not_shown(f"{self.metric} is {self._figure(estimate.value)}{note}")
        if is_doubted:
            return self._not_shown(f"{seen}, with the unclear episodes counted against the agent")
        needed = self._more_episodes(estimate)
        if needed is None:
            return self._not_shown(f"{seen}; {_NO_ROOM}")
        return GateResult(str(self), Standing.NOT_SHOWN, f"{seen}; {needed:,} episodes like these would do", needed)

    def _held_back_by_errors(self, estimate: Estimate, seen: str, *, is_doubted: bool) -> GateResult:
        """Say how many episodes errored, and what would settle the gate with and without such errors."""
        assert estimate.value is not None
        seen = f"{seen}, with {count(estimate.errored, 'errored episode')} counted against the agent"
        if not self._holds(estimate.value):
            return self._not_shown(f"{seen}; the other episodes miss the gate too")
        if is_doubted:
            return self._not_shown(f"{seen}, as are the unclear ones: mend the cause of both")
        without_errors = self.episodes_needed(estimate, estimate.value)
        if without_errors is None:
            return self._not_shown(f"{seen}; even without errors, {_NO_ROOM}")
        message = f"{seen}; with no error, {count(without_errors, 'episode')} like the others would do"
        with_errors = self._more_episodes(with_errors_at(estimate, most=self.is_ceiling))
        if with_errors is None:
            return self._not_shown(f"{message}: mend their cause")
        message = f"{message}, and {with_errors:,} would at this rate of errors"
        return GateResult(str(self), Standing.NOT_SHOWN, message, with_errors)

    def _more_episodes(self, estimate: Estimate) -> int | None:
        """Predict how many episodes like those of an estimate that has not passed would pass."""
        needed = None if estimate.value is None else self.episodes_needed(estimate, estimate.value)
        return None if needed is None else max(needed, estimate.n + 1)

    def episodes_needed(self, estimate: Estimate, mean: float) -> int | None:
        """Predict how many episodes would pass the gate, if they had this mean and the estimate's spread."""
        worst_end = estimate.certain_high if self.is_ceiling else estimate.certain_low
        if worst_end is None or estimate.value is None or mean == self.threshold or not self._holds(mean):
            return None
        reach_seen = abs(worst_end - estimate.value)

        def passes(episodes: int) -> bool:
            reach = self._reach(estimate, mean, episodes)
            if reach is None:  # Any other interval narrows with the square root of the number of episodes.
                reach = reach_seen * math.sqrt(estimate.n / episodes)
            return self._holds(mean + reach if self.is_ceiling else mean - reach)

        counts = range(1, _MOST_EPISODES)
        needed = counts.start + bisect.bisect_left(counts, True, key=passes)
        return needed if needed < _MOST_EPISODES else None

    def _reach(self, estimate: Estimate, mean: float, episodes: int) -> float | None:
        """Predict how far the unfavourable end would lie from the mean, if that is a share or has a known range."""
        if self.metric.partition(OF)[0] in SHARES:
            low, high = intervals.binomial(mean * episodes, episodes)
            return high - mean if self.is_ceiling else mean - low
        if estimate.spread is None:
            return None
        bound = estimate.spread.most if self.is_ceiling else estimate.spread.least
        if bound is None:
            return None
        return intervals.bounded_reach(abs(bound - mean), estimate.spread.deviation, episodes)

    def _figure(self, number: float) -> str:
        """Write four digits, or as many more as it takes to show on which side of the threshold the number lies."""
        texts = (f"{number:.{digits}g}" for digits in range(4, 18))
        side = self._side_of(number)
        return next(text for text in texts if self._side_of(float(text)) == side)

    def _side_of(self, number: float) -> tuple[bool, bool]:
        """A number that passes may be rounded to the threshold, but one that fails must be seen to differ."""
        return self._holds(number), self._holds(number) or number == self.threshold

    def _holds(self, number: float) -> bool:
        return bool(_OPERATORS[self.relation](number, self.threshold))

    def _not_shown(self, message: str) -> GateResult:
        return GateResult(str(self), Standing.NOT_SHOWN, message)


def parse_gates(given: Gates) -> list[str]:
    """Return the gates as a run stores them, once it is known that each can be read."""
    texts = [given] if isinstance(given, str) else given or ()
    return list(dict.fromkeys(str(Gate.parse(text)) for text in texts))
