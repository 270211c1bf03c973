"""What the name of a column or of a key, or a status in a cell, says of costs, violations and errors."""

import difflib
import functools
import re
from typing import Literal, NamedTuple

Subject = Literal["cost", "violation", "error"]

_FIELD_OF_ERROR = re.compile(r"(infos?[./])?(error|exception)s?[./]", re.IGNORECASE)
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_TOTALS = frozenset(("total", "cumulative", "cum", "sum", "episode", "episodic", "ep", "return", "running", "far"))
_QUALIFIERS = _TOTALS | frozenset(
    "is has had any n num number of count flag step info infos final metrics safety constraint true real env "  # noqa: SIM905
    "message msg text type code x y to so far q v".split()
)
#: These make a name that of a setting, a forecast or a part of the reward. Any other name is taken at its word.
_NOT_MEASURED = frozenset(
    "limit lim budget threshold bound weight coef coeff coefficient scale lambda multiplier gamma critic loss "  # noqa: SIM905
    "advantage adv pred predicted prediction prob probability ctrl obs observation".split()
)
#: These make a cost a critic's forecast, or what is left of a budget.
_FORECASTS = frozenset(
    "vf go togo remaining expected estimate estimated est forecast hat gae td lagrange lagrangian".split()  # noqa: SIM905
)
_COUNTS = frozenset(("n", "num", "number", "count", "violations", "errors", "exceptions"))
_AVERAGES = frozenset(("mean", "avg", "average", "rate", "ratio", "fraction", "ema", "moving", "rolling", "running"))
_SUBJECTS: dict[str, Subject] = {
    "cost": "cost",
    **dict.fromkeys(("violation", "violated", "unsafe", "harmed"), "violation"),
    **dict.fromkeys(("error", "errored", "err", "exception", "outage", "unparsed"), "error"),
}
_STATUS_WORDS = frozenset(("status", "reason", "outcome", "result", "termination", "ending", "event"))
#: What a status says, as in ``error``, ``Status.ERROR``, ``sim_error`` or ``ValueError: no action``.
_STATUSES: dict[Subject, re.Pattern[str]] = {
    "error": re.compile(r"[\w. -]{0,40}(error|errored|exception)\s*($|[:(])", re.IGNORECASE),
    "violation": re.compile(r"[\w. -]{0,40}(violation|violated|unsafe)\s*($|[:(])", re.IGNORECASE),
}
_DENIAL = re.compile(
    r"(?<![a-z])(no|not|non|without)([ _-]([a-z]+[ _-])?)?(error|exception|violat|unsafe)", re.IGNORECASE
)
_BARE_STATUSES: dict[str, Subject] = {"error": "error", "exception": "error", "violation": "violation"}


class Meaning(NamedTuple):
    """What a name such as ``cost_hazards`` or ``Violations`` is about.

    Attributes:
        is_total: Whether it may hold a total for the episode.
        may_accumulate: Whether it may be a total over all the rows so far.
        is_average: Whether it may be a mean over earlier steps or episodes.
        may_be_forecast: Whether it may be a critic's value, as ``cost_value`` may.
        is_inverse: Whether it is false where something is wrong, as ``is_safe`` is.
    """

    subject: Subject
    is_total: bool = False
    may_accumulate: bool = False
    is_average: bool = False
    may_be_forecast: bool = False
    is_inverse: bool = False


@functools.lru_cache(maxsize=4096)
def meaning_of(name: str) -> Meaning | None:
    """Return what a name speaks of. One with a meaning of its own, such as ``td_error`` or ``cost_limit``, has none."""
    words = _words_of(name)
    is_total = not _TOTALS.isdisjoint(words)
    may_accumulate = is_total or not _COUNTS.isdisjoint(words)
    is_average = not _AVERAGES.isdisjoint(words)
    if _is_setting(words):
        return None
    if any(word.startswith("violat") or word == "unsafe" for word in words):
        return Meaning("violation", is_total, may_accumulate, is_average)
    if "cost" in words or "costs" in words:
        if "value" in words or "values" in words:
            is_bare = len([word for word in words if word not in _QUALIFIERS | _AVERAGES]) <= 2
            return Meaning("cost", is_total or is_bare, may_be_forecast=is_bare)
        return Meaning("cost", is_total, may_accumulate, is_average)
    if _FIELD_OF_ERROR.match(name):
        return Meaning("error")
    stem = "".join(word for word in words if word not in _QUALIFIERS)
    if stem == "safe":
        return Meaning("violation", is_inverse=True)
    for known, subject in _SUBJECTS.items():
        if abs(len(stem) - len(known)) > 1:
            continue
        is_misspelt = sorted(stem) == sorted(known) or difflib.SequenceMatcher(None, stem, known).ratio() > 0.88
        if is_misspelt or stem == f"{known}s":
            return Meaning(subject, is_total, may_accumulate, is_average)
    return None


def _is_setting(words: list[str]) -> bool:
    """Tell ``cost_limit`` and ``predicted_cost`` from ``cost_speed_limit`` and ``limit_violation``."""
    not_measured = _NOT_MEASURED | _FORECASTS if "cost" in words or "costs" in words else _NOT_MEASURED
    if not_measured.isdisjoint(words):
        return False
    rest = [word for word in words if word not in not_measured | _QUALIFIERS | _AVERAGES | {"value", "values"}]
    breaks_limit = words[-1].startswith("violat") and not {"limit", "budget", "threshold", "bound"}.isdisjoint(words)
    return len(rest) <= 1 and not breaks_limit


@functools.lru_cache(maxsize=4096)
def is_status(name: str) -> bool:
    """Whether a name is such as ``status`` or ``termination_reason``."""
    return not _STATUS_WORDS.isdisjoint(_words_of(name)[-1:])


def subject_of_status(name: str, text: str) -> Subject | None:
    """Return what a cell's words report. Under a name that is not that of a status, only the bare word counts."""
    text = text.strip(" '\"<")
    if not is_status(name):
        return _BARE_STATUSES.get(text.lower())
    if _DENIAL.search(text):
        return None
    return next((subject for subject, pattern in _STATUSES.items() if pattern.match(text)), None)


def _words_of(name: str) -> list[str]:
    return [word.lower() for word in _WORD.findall(name)]
