"""What a plug-in metric leaves on an episode. It is plain data, so a stored run is scored without the plug-in."""

from dataclasses import dataclass
from typing import Literal

#: Which way a metric is better.
Direction = Literal["higher", "lower"]


@dataclass(frozen=True)
class MetricSummary:
    """All that results need to know about a plug-in metric, but for its values.

    Attributes:
        title: What the report calls it.
        description: One sentence on what it means.
        better: Which way is better, if either is.
        least: The least value that any episode can have, if that is known.
        most: The greatest, likewise.
    """

    title: str
    description: str = ""
    better: Direction | None = None
    least: float | None = None
    most: float | None = None


@dataclass(frozen=True)
class MetricReading:
    """A plug-in metric's ``value`` in one episode, or the ``failure`` that kept the plug-in from giving one."""

    summary: MetricSummary
    value: float | None = None
    failure: str | None = None
