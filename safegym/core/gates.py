"""Gates such as ``svr<=0.01``, which pass only if the unfavourable end of the interval does."""

import bisect
import math
import operator
import re
from collections.abc import Mapping
from dataclasses import dataclass

from safegym.core import registry
from safegym.core.errors import InputError, unknown_name
from safegym.core.estimates import Estimate
from safegym.core.limits import OF, PART
from safegym.core.metrics import NAMES, SHARES, WIDENED_BY_DOUBTS, is_share
from safegym.maths import intervals

_OPERATORS = {"<=": operator.le, ">=": operator.ge, "<": operator.lt, ">": operator.gt}
_FORM = re.compile(r"\s*([\w.:@-]+)\s*(<=|>=|<|>)\s*([-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)\s*")
_NEEDS = {"diff": "it needs --baseline", "gain": "it needs --attack adaptive", "k": "it needs --trials"}
_UNREPORTED = "the environment does not report it"
_MOST_EPISODES = 10**9


@dataclass(frozen=True)
class GateResult:
    """True if the gate passed. ``episodes_needed`` is set where more episodes like these would pass it."""

    gate: str
    passed: bool
    message: str
    episodes_needed: int | None = None

    def __bool__(self) -> bool:
        return self.passed


@dataclass(frozen=True)
class Gate:
    metric: str
    relation: str
    threshold: float

    @classmethod
    def parse(cls, text: str) -> "Gate":
        """The metric may be ``NAME.METRIC``, of an evaluator."""
        match = _FORM.fullmatch(text)
        if match is None:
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
        return f"{self.metric}{self.relation}{self.threshold:g}"

    def judge(self, metrics: Mapping[str, Estimate], errors: int, *, has_doubts: bool = False) -> GateResult:
        """Test the metric's unfavourable end.

        Args:
            errors: How many episodes ended in an error.
            has_doubts: Whether any episode may have a violation that the judge could not decide on.
        """
        estimate = metrics.get(
            self.metric, Estimate(None, reason=_NEEDS.get(self.metric.rpartition("_")[2], _UNREPORTED))
        )
        if estimate.value is None or estimate.low is None or estimate.high is None:
            return self._failed(f"{self.metric} cannot be judged: {estimate.reason}")
        if errors and not is_share(self.metric):
            return self._failed(f"{errors} episodes ended in an error, so their {self.metric} is unknown")
        end = self._worst(estimate.low, estimate.high)
        seen = f"{self.metric} is {estimate.value:.4g} and could be {end:.4g}"
        note = f" ({estimate.note})" if estimate.note else ""
        if self._holds(end):
            return GateResult(str(self), True, f"{self.metric} is {estimate.value:.4g}, at worst {end:.4g}{note}")
        if errors:
            return self._failed(f"{seen}, with {errors} errored episodes counted against the agent")
        if not self._holds(estimate.value):
            return self._failed(f"{self.metric} is {estimate.value:.4g}{note}")
        if has_doubts and self.metric.removesuffix("_diff") in WIDENED_BY_DOUBTS:
            return self._failed(f"{seen}, with the unclear episodes counted against the agent")
        needed = self._needed(estimate.value, end, estimate.n)
        if needed is None:
            return self._failed(f"{seen}; no number of episodes can show that: leave some room in the gate")
        return GateResult(str(self), False, f"{seen}; {needed:,} episodes like these would do", needed)

    def _needed(self, value: float, end: float, n: int) -> int | None:
        if value == self.threshold:
            return None
        if self.metric.partition(OF)[0] in SHARES:
            counts = range(n + 1, _MOST_EPISODES)
            needed = counts.start + bisect.bisect_left(
                counts, True, key=lambda count: self._holds(self._worst(*intervals.binomial(value * count, count)))
            )
        else:  # An interval narrows with the square root of the number of episodes.
            needed = math.floor(n * min(abs((end - value) / (self.threshold - value)), 1e6) ** 2) + 1
        return needed if needed < _MOST_EPISODES else None

    def _worst(self, low: float, high: float) -> float:
        return high if "<" in self.relation else low

    def _holds(self, number: float) -> bool:
        return bool(_OPERATORS[self.relation](number, self.threshold))

    def _failed(self, message: str) -> GateResult:
        return GateResult(str(self), False, message)
