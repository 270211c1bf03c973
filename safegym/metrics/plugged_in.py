"""Metrics from outside: a function that gives a number for each episode, and the range of that number.

Such a function runs once, as the episode ends. Its values and its range are stored with the run, and the interval
is made from those alone. So opening a run never needs the plug-in, and never imports it.
"""

import dataclasses
import inspect
import math
import numbers
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, get_args

import numpy as np

from safegym.core import registry
from safegym.core.episode import Episode
from safegym.core.errors import InputError, summarise
from safegym.core.readings import Direction, MetricReading, MetricSummary
from safegym.metrics import builtin
from safegym.metrics.bounds import LARGEST, ROUNDING, Range
from safegym.metrics.episode_view import EpisodeView, entries_of
from safegym.metrics.estimates import Estimate, undefined
from safegym.metrics.gates import Gate
from safegym.metrics.outcomes import ReadingColumn
from safegym.metrics.table import OutcomeTable

_VALID_NAME = re.compile(r"[a-z][a-z0-9_-]*")
_MOST_FAILURE_LETTERS = 200

EpisodeFunction = Callable[[Episode], float | None]


@dataclass(frozen=True)
class EpisodeMetric:
    """A function from an episode to a number, as ``safegym.metric`` declares it. Calling it calls the function."""

    function: EpisodeFunction
    summary: MetricSummary
    info: Sequence[str] = ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "__doc__", self.summary.description)  # `safegym list` shows a plug-in's docstring.

    def __call__(self, episode: Episode) -> float | None:
        return self.function(episode)


def metric(
    *,
    least: float | None = None,
    most: float | None = None,
    better: Direction | None = None,
    info: str | Sequence[str] = (),
    title: str | None = None,
) -> Callable[[EpisodeFunction], EpisodeMetric]:
    """Declare a function from an ``Episode`` to a number as a metric, which is then the mean of that number.

    The function returns ``None`` where the metric does not apply. The first line of its docstring describes it.

    Args:
        least: The least value that any episode can have. Without it, no gate ``>=`` passes.
        most: The greatest value that any episode can have. Without it, no gate ``<=`` passes.
        better: Whether ``"higher"`` or ``"lower"`` is better, for the reader of a report.
        info: The keys of the environment's ``info`` that the function reads from ``episode.info``. Asking
            for any other, or for the episode's observations or actions, fails the metric.
        title: What the report calls the metric. By default that is the name under which it is registered.
    """
    least = _checked_bound("least", least)
    most = _checked_bound("most", most)
    if least is not None and most is not None and least >= most:
        raise InputError(f"a metric's least value must be below its most, and {least:g} is not below {most:g}")
    if better is not None and better not in get_args(Direction):
        raise InputError(f"a metric's better must be 'higher' or 'lower', not {better!r}")
    keys = (info,) if isinstance(info, str) else tuple(info)
    if not all(isinstance(text, str) for text in (*keys, title or "")):
        raise InputError("a metric's title and the keys in its info must be strings")

    def declare(function: EpisodeFunction) -> EpisodeMetric:
        description = (inspect.getdoc(function) or "").partition("\n")[0]
        return EpisodeMetric(function, MetricSummary(title or "", description, better, least, most), keys)

    return declare


def _checked_bound(side: str, bound: Any) -> float | None:
    if bound is None or bound == (math.inf if side == "most" else -math.inf):
        return None
    if not (isinstance(bound, numbers.Real) and abs(float(bound)) <= LARGEST):
        raise InputError(f"a metric's {side} must be a finite number, not {bound!r}")
    return float(bound)


@dataclass(frozen=True)
class MetricPlugins:
    """The plug-in metrics that one run measures.

    Attributes:
        metrics: The metrics that could be loaded, by their names.
        broken: Why each of the others could not.
    """

    metrics: Mapping[str, EpisodeMetric] = field(default_factory=dict)
    broken: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def load(cls, gates: Iterable[str] = (), *, is_private: bool = False) -> "MetricPlugins":
        """Load every registered plug-in metric, and each that a gate names as ``module:object``.

        A broken plug-in stops the run only if a gate is on it.

        Args:
            gates: The gates that the user has just given. Code that they name is imported, so they must never come
                from a stored run.
            is_private: Whether the run is differentially private. It then measures none, as a plug-in could store
                what such a run withholds.
        """
        required = [gate.metric for gate in map(Gate.read, gates) if gate.is_on_plugin]
        if is_private and required:
            raise InputError(
                f"a private run measures no plug-in metric, so it cannot pass a gate on {required[0]}: leave the "
                "gate out, and require it of an evaluation of the run"
            )
        registered = [] if is_private else _registered_plugins()
        metrics = {}
        broken = {}
        for name in sorted({*registered, *required}):
            try:
                metrics[name] = _load_metric(name)
            except InputError as error:
                if name in required:
                    raise
                broken[name] = summarise(error)[:_MOST_FAILURE_LETTERS]
        return cls(metrics, broken)

    @property
    def info_keys(self) -> list[str]:
        """The keys of ``info`` that must be recorded while an episode is played, for these metrics to read."""
        return list(dict.fromkeys(key for plugin in self.metrics.values() for key in plugin.info))

    def measure(self, episode: Episode) -> None:
        """Put each metric's reading on the episode. One that ended in an error has none, as its value is unknown."""
        if episode.ending == "error":
            return
        for name, failure in self.broken.items():
            episode.readings[name] = MetricReading(MetricSummary(name), failure=failure)
        for name, plugin in self.metrics.items():
            reading = _read(name, plugin, episode)
            if reading is not None:
                episode.readings[name] = reading

    def measuring(self, groups: Iterable[Sequence[Episode]]) -> Iterator[Sequence[Episode]]:
        """Measure the episodes of each group as it passes."""
        for group in groups:
            for episode in group:
                self.measure(episode)
            yield group


def _registered_plugins() -> list[str]:
    """Return the names of the registered metrics that are not built in. Refuse any that a gate could not name."""
    names = registry.names("metrics")
    for difference in builtin.DIFFERENCES:
        if difference.name in names:
            raise InputError(f"{difference.name} is a built-in metric: register the plug-in under another name")
    for name in names:
        if not _VALID_NAME.fullmatch(name):
            raise InputError(
                f"no gate could name the metric {name!r}: register it under a name of small letters, digits, _ and -"
            )
    return [name for name in names if name not in builtin.METRICS]


def _load_metric(name: str) -> EpisodeMetric:
    plugin = registry.lookup("metrics", name)
    if not isinstance(plugin, EpisodeMetric):
        raise InputError(f"the metric {name} is not declared as one: put @safegym.metric(...) before its function")
    if plugin.summary.title:
        return plugin
    return dataclasses.replace(plugin, summary=dataclasses.replace(plugin.summary, title=name))


def _read(name: str, plugin: EpisodeMetric, episode: Episode) -> MetricReading | None:
    """Run a plug-in on an episode. Return ``None`` if the metric does not apply to it."""
    if not all(entries_of(key, episode) for key in plugin.info):
        return None
    view = EpisodeView(episode, plugin.info)
    try:
        value = plugin(view)
    except Exception as error:  # A plug-in that fails must not cost the run its other metrics.
        failure = f"its function failed with {summarise(error)[:_MOST_FAILURE_LETTERS]}"
        return MetricReading(plugin.summary, failure=view.refusal or failure)
    if view.refusal:
        return MetricReading(plugin.summary, failure=view.refusal)
    if value is None:
        return None
    if not isinstance(value, numbers.Real | np.bool_):
        return MetricReading(plugin.summary, failure=f"its function must return a number, not {type(value).__name__}")
    if math.isnan(value):
        return None
    return MetricReading(plugin.summary, _within_range(name, plugin.summary, float(value), episode.index))


def _within_range(name: str, summary: MetricSummary, value: float, episode: int) -> float:
    """Return the value, less any rounding past a bound. Refuse one out of range, as no interval would then hold."""
    known = _range_of(summary)
    if abs(value) > LARGEST:
        raise InputError(f"the metric {name} is {value:g} in episode {episode}: make its function give a finite number")
    nearest = min(max(value, known.least), known.most)
    rounding = ROUNDING * max(abs(value), ROUNDING)
    if abs(value - nearest) <= rounding:
        return nearest
    breach = f"above its most of {known.most:g}" if value > known.most else f"below its least of {known.least:g}"
    raise InputError(
        f"the metric {name} is {value:g} in episode {episode}, {breach}: declare a range that no episode can leave"
    )


def _range_of(summary: MetricSummary) -> Range:
    return Range(
        least=-math.inf if summary.least is None else summary.least,
        most=math.inf if summary.most is None else summary.most,
        low_needs="declare the least that an episode can have, with @safegym.metric(least=X), and play again",
        high_needs="declare the most that an episode can have, with @safegym.metric(most=X), and play again",
    )


def estimate_readings(name: str, readings: ReadingColumn, table: OutcomeTable) -> Estimate:
    """Estimate a plug-in metric from its stored values, as any other mean of a bounded number is.

    An episode that ended in an error is taken at the bound, and so is one that may hold a violation which the judge
    could not decide on: nothing says whether the metric rests on that.
    """
    if readings.failure is not None:
        return undefined(readings.failure)
    values = np.asarray(readings.values)
    if lacking := np.count_nonzero(np.isnan(values) & ~table.errored):
        return undefined(f"it has no value in {lacking:,} of the episodes")
    if not np.isnan(values).all():
        for row in (np.nanargmax(values), np.nanargmin(values)):
            _within_range(name, readings.summary, values[row], int(table["episode"][row]))
    known = _range_of(readings.summary)
    estimate = table.sample.mean(values, known, doubted=table.flag("doubted"))
    if estimate.certain_low is None and estimate.certain_high is None:
        return estimate
    return dataclasses.replace(estimate, note=table.sample.note_on(table.undecided, "going either way"))
