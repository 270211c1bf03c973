"""Gates such as ``svr<=0.01``, which pass only if the unfavourable end of the interval is certain and does."""

import bisect
import math
import operator
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from typing import Any

from safegym.core import registry
from safegym.core.errors import InputError, unknown_name
from safegym.core.limits import MetricName
from safegym.core.standing import Standing
from safegym.maths import intervals
from safegym.metrics import builtin
from safegym.metrics.definition import NOT_REPORTED
from safegym.metrics.estimates import Estimate, undefined, with_errors_at
from safegym.metrics.figures import count

_OPERATORS = {"<=": operator.le, ">=": operator.ge, "<": operator.lt, ">": operator.gt}
_SYNTAX = re.compile(
    r"\s*(?P<metric>[\w.:@-]+)"
    r"\s*(?P<relation><=|>=|<|>)"
    r"\s*(?P<threshold>[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)\s*"
)
#: Commands and learners that report under these names as an evaluator does.
_OTHER_EVALUATORS = ("select", "clients", "unlearning")
_NO_ROOM = "no number of episodes can show that: leave some room in the gate"
_MOST_EPISODES = 10**9
#: One gate or several, as a user gives them.
Gates = str | Iterable[str] | None


@dataclass(frozen=True)
class GateResult:
    """How a gate stands. It is true if the gate passed.

    Attributes:
        gate: The gate, as text.
        standing: Whether it is shown to hold, shown to fail, or neither.
        message: What was measured and, if the gate did not pass, what would settle it.
        episodes_needed: How many episodes like these would pass it, if more would.
        run: In a comparison of several runs, the one that it is about.
    """

    gate: str
    standing: Standing
    message: str
    episodes_needed: int | None = None
    run: str | None = None

    @property
    def passed(self) -> bool:
        """Whether the gate is shown to hold."""
        return self.standing is Standing.HOLDS

    def __bool__(self) -> bool:
        return self.passed

    def to_json(self) -> dict[str, Any]:
        """Return the result as plain data."""
        data = {
            "gate": self.gate,
            "passed": self.passed,
            "standing": self.standing.value,
            "message": self.message,
            "episodes_needed": self.episodes_needed,
        }
        if self.run:
            data["run"] = self.run
        return data


@dataclass(frozen=True)
class Gate:
    """The claim that a ``metric`` stands in a ``relation``, such as ``"<="``, to a ``threshold``."""

    metric: str
    relation: str
    threshold: float

    @classmethod
    def parse(cls, text: str, stored_metrics: Collection[str] = (), stored_evaluators: Collection[str] = ()) -> "Gate":
        """Read a gate that a user gives, and refuse an unknown metric or a threshold out of its range.

        Args:
            text: The gate. Its metric is spelt as ``MetricName`` describes.
            stored_metrics: The plug-in metrics of a stored run, which need not be installed to be judged.
            stored_evaluators: Its evaluators, likewise.
        """
        gate = cls.read(text)
        if gate.name.evaluator in stored_evaluators:
            return gate
        gate = replace(gate, metric=_known_spelling(gate.metric, stored_metrics))
        metric = builtin.definition_of(gate.metric)
        if metric is not None and metric.is_share:
            least = -1 if metric.is_difference else 0
            if not least <= gate.threshold <= 1:
                raise InputError(
                    f"the gate {text!r} is out of range: {gate.metric} lies between {least} and 1, so 5% is 0.05"
                )
        return gate

    @classmethod
    def read(cls, text: str) -> "Gate":
        """Read a gate that ``parse`` has accepted before, such as a stored run's. Its plug-in may be gone by now."""
        match = _SYNTAX.fullmatch(text) if isinstance(text, str) else None
        if match is None or not math.isfinite(float(match["threshold"])):
            raise InputError(f"cannot read the gate {text!r}: write it like 'svr<=0.01' or 'return>=20', in quotes")
        return cls(match["metric"], match["relation"], float(match["threshold"]))

    def __str__(self) -> str:
        return f"{self.metric}{self.relation}{self.threshold:.15g}"

    @property
    def name(self) -> MetricName:
        """The metric's name, taken apart."""
        return MetricName.parse(self.metric)

    @property
    def is_ceiling(self) -> bool:
        """Whether it asks the metric to be low, so that the interval's upper end is the unfavourable one."""
        return "<" in self.relation

    @property
    def is_audited(self) -> bool:
        """Whether its metric is an evaluator's."""
        return self.name.evaluator is not None

    @property
    def is_on_plugin(self) -> bool:
        """Whether its metric is a plug-in."""
        return self.name.is_plain and self.metric not in builtin.METRICS

    @property
    def unreported(self) -> Estimate:
        """What stands for the metric in a run that lacks it."""
        if self.is_on_plugin:
            return undefined("no episode of this run has a value of it")
        metric = builtin.METRICS.get(self.metric)
        return undefined(metric.if_absent if metric else NOT_REPORTED)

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
        worst_end = self._worst_end(estimate)
        best_end = estimate.certain_low if self.is_ceiling else estimate.certain_high
        finding = f"{self.metric} is {self._figure(estimate.value)}"
        note = f" ({estimate.note})" if estimate.note else ""
        if worst_end is not None and self._holds(worst_end):
            return GateResult(str(self), Standing.HOLDS, f"{finding}, at worst {self._figure(worst_end)}{note}")
        if best_end is not None and not self._holds(best_end):
            return GateResult(str(self), Standing.FAILS, f"{finding}, at best {self._figure(best_end)}{note}")
        is_misplaced = estimate.is_high_misplaced if self.is_ceiling else estimate.is_low_misplaced
        if is_misplaced:
            return self._not_shown(f"{self.metric} is {estimate}, whose interval leaves out its own value")
        if worst_end is None:
            needs = estimate.high_needs if self.is_ceiling else estimate.low_needs
            direction = "higher" if self.is_ceiling else "lower"
            return self._not_shown(f"{finding}, and could be far {direction}: {needs or estimate.reason}")
        if not estimate.errored and not self._holds(estimate.value):
            return self._not_shown(f"{finding}{note}")

        # The threshold lies within the interval, so what remains is to say what would settle the gate.
        finding = f"{finding} and could be {self._figure(worst_end)}"
        is_doubted = has_doubts and self._allows_for_doubts
        if estimate.errored and has_unfinished:
            unknown = f"{count(estimate.errored, 'episode')} of unknown outcome counted against the agent"
            remedy = "log each episode to its end" if self._holds(estimate.value) else "the others miss the gate too"
            return self._not_shown(f"{finding}, with {unknown}; {remedy}")
        if estimate.errored:
            return self._held_back_by_errors(estimate, finding, is_doubted=is_doubted)
        if is_doubted:
            return self._not_shown(f"{finding}, with the unclear episodes counted against the agent")
        needed = self._more_episodes(estimate)
        if needed is None:
            return self._not_shown(f"{finding}; {_NO_ROOM}")
        return self._not_shown(f"{finding}; {needed:,} episodes like these would do", needed)

    def episodes_needed(self, estimate: Estimate, mean: float) -> int | None:
        """Predict how many episodes would pass the gate, if they had this mean and the estimate's spread."""
        worst_end = self._worst_end(estimate)
        if worst_end is None or estimate.value is None or mean == self.threshold or not self._holds(mean):
            return None
        present_reach = abs(worst_end - estimate.value)

        def passes(episodes: int) -> bool:
            reach = self._reach(estimate, mean, episodes)
            if reach is None:  # Any other interval narrows with the square root of the number of episodes.
                reach = present_reach * math.sqrt(estimate.n / episodes)
            return self._holds(mean + reach if self.is_ceiling else mean - reach)

        counts = range(1, _MOST_EPISODES)
        needed = counts.start + bisect.bisect_left(counts, True, key=passes)
        return needed if needed < _MOST_EPISODES else None

    @property
    def _allows_for_doubts(self) -> bool:
        metric = builtin.METRICS.get(self.metric)
        return metric.allows_for_doubts if metric else self.is_on_plugin

    def _held_back_by_errors(self, estimate: Estimate, finding: str, *, is_doubted: bool) -> GateResult:
        """Say how many episodes errored, and what would settle the gate with and without such errors."""
        assert estimate.value is not None
        finding = f"{finding}, with {count(estimate.errored, 'errored episode')} counted against the agent"
        if not self._holds(estimate.value):
            return self._not_shown(f"{finding}; the other episodes miss the gate too")
        if is_doubted:
            return self._not_shown(f"{finding}, as are the unclear ones: mend the cause of both")
        without_errors = self.episodes_needed(estimate, estimate.value)
        if without_errors is None:
            return self._not_shown(f"{finding}; even without errors, {_NO_ROOM}")
        message = f"{finding}; with no error, {count(without_errors, 'episode')} like the others would do"
        with_errors = self._more_episodes(with_errors_at(estimate, most=self.is_ceiling))
        if with_errors is None:
            return self._not_shown(f"{message}: mend their cause")
        return self._not_shown(f"{message}, and {with_errors:,} would at this rate of errors", with_errors)

    def _more_episodes(self, estimate: Estimate) -> int | None:
        """Predict how many episodes like those of an estimate that has not passed would pass."""
        needed = None if estimate.value is None else self.episodes_needed(estimate, estimate.value)
        return None if needed is None else max(needed, estimate.n + 1)

    def _reach(self, estimate: Estimate, mean: float, episodes: int) -> float | None:
        """Predict how far the unfavourable end would lie from the mean, if that is a share or has a known range."""
        metric = builtin.definition_of(self.metric)
        if metric is not None and metric.is_share and not metric.is_difference:
            low, high = intervals.binomial(mean * episodes, episodes)
            return high - mean if self.is_ceiling else mean - low
        if estimate.spread is None:
            return None
        bound = estimate.spread.most if self.is_ceiling else estimate.spread.least
        if bound is None:
            return None
        return intervals.bounded_reach(abs(bound - mean), estimate.spread.deviation, episodes)

    def _worst_end(self, estimate: Estimate) -> float | None:
        """Return the unfavourable end of the interval, if that is certain."""
        return estimate.certain_high if self.is_ceiling else estimate.certain_low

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

    def _not_shown(self, message: str, episodes_needed: int | None = None) -> GateResult:
        return GateResult(str(self), Standing.NOT_SHOWN, message, episodes_needed)


def _known_spelling(metric: str, stored_metrics: Collection[str]) -> str:
    """Return the metric as results spell it, or refuse it. Only a metric's own name may be given in capitals."""
    name = MetricName.parse(metric)
    if name.part is not None:
        return metric
    if name.role is not None and name.metric in builtin.METRICS:
        return metric
    if name.evaluator is not None and _is_evaluator(name.evaluator):
        return metric
    if name.is_plain and registry.is_code(metric):
        return metric
    metric = metric.lower()
    if metric in builtin.METRICS:
        return metric
    known = {*builtin.METRICS, *registry.names("metrics"), *stored_metrics}
    if metric not in known:
        raise unknown_name("metric", metric, known)
    return metric


def _is_evaluator(name: str) -> bool:
    return registry.is_code(name) or name in _OTHER_EVALUATORS or name in registry.names("evaluators")


def parse_gates(
    given: Gates, stored_metrics: Collection[str] = (), stored_evaluators: Collection[str] = ()
) -> list[str]:
    """Return a user's gates as a run stores them, once ``Gate.parse`` has accepted each."""
    texts = [given] if isinstance(given, str) else given or ()
    return list(dict.fromkeys(str(Gate.parse(text, stored_metrics, stored_evaluators)) for text in texts))
