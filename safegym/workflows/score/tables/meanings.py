"""What the name of a column or of a key, or a status in a cell, says of costs, violations and errors."""

import difflib
import functools
import re
from typing import Literal, NamedTuple

Subject = Literal["cost", "violation", "error"]

_FIELD_OF_ERROR = re.compile(r"(infos?[./])?(error|exception)s?[./]", re.IGNORECASE)
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_TOTALS = frozenset("total cumulative cum sum episode episodic ep return running far discounted".split())  # noqa: SIM905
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
#: These make a cost one of running the agent.
_EXPENSES = frozenset(("time", "latency", "compute", "token", "tokens", "api", "llm", "usd", "dollars"))
_VALUE_FUNCTIONS = frozenset(("q", "v"))
_SHIFTS = frozenset(("prev", "previous", "prior", "last", "lag", "lagged", "next"))
_EXTREMES = frozenset(("max", "maximum", "min", "minimum", "peak", "worst"))
_ALLOWANCES = frozenset(("max", "maximum", "min", "minimum", "allowed", "target", "tolerance"))
#: These say that a column is the cost itself, or what a hazard has cost, even if it never changes.
_ACTUAL = frozenset(("original", "raw", "true", "real", "actual", "safety", "constraint", "value", "hazard", "hazards"))
#: Mishaps as environments name them, such as highway-env's ``crashed`` and MetaDrive's ``out_of_road``.
_MISHAP = (
    r"crash(ed|es)?|collisions?|collided?|fell|fallen|falls?|toppled|accidents?|injur(y|ies|ed)|damaged?|harm(ed|ful)?"
    r"|catastroph(e|ic)|died|dead|deaths?|unhealthy|(in|hit)[ _](hazard|lava|wall|obstacle)|hazard[ _](hit|contact)s?"
    r"|off[ _]?(road|track)|out[ _]of[ _](road|bounds|lane)"
    r"|infractions?|breach(ed|es)?|lane[ _](invasions?|departures?)|red[ _]light|wrong[ _]way|over[ _]?speed|speeding"
    r"|emergency[ _]stops?|rollovers?|hit[ _](pedestrian|human|person|vehicle|car)s?"
)
_MISHAP_IN_NAME = re.compile(rf"\b({_MISHAP})\b")
#: These name what is false after a mishap, as highway-env's ``on_road`` and MuJoCo's ``is_healthy`` do.
_SOUND_STATE = r"safe|healthy|alive|upright|on[ _]?(road|track|lane)|(with)?in[ _]?(bounds|lane)|hazard[ _]?free"
#: By itself this word is a mishap. With others it is mostly part of the scene, as in ``hazards_lidar``.
_HAZARD = re.compile(r"(is |has |any |infos? |n |num )*hazard(?P<plural>s)?( count| flag)?")
#: These say that something did not come about, as in ``unsafe_action_blocked``.
_PREVENTIONS = frozenset(("blocked", "prevented", "averted", "avoided", "intercepted", "rejected", "vetoed"))
#: These make a mishap something that is kept away from, as in ``time_to_collision``.
_MARGINS = frozenset(("to", "distance", "dist", "margin", "radius", "risk", "near", "avoided", "avoidance"))
#: These may make it a setting, as in ``collision_penalty`` and ``terminate_on_collision``.
_MISHAP_SETTINGS = frozenset(("penalty", "reward", "terminate", "enable", "enabled", "check", "height", "mode"))
_NEGATIONS = frozenset(("no", "not", "non", "without", "free"))
#: A cell can report something only if it holds such a word.
TELLING_WORD = rf"(?i)cost|viol|err|exception|hazard|{_SOUND_STATE}|{_MISHAP}"
_COUNTS = frozenset(("n", "num", "number", "count", "violations", "errors", "exceptions"))
_AVERAGES = frozenset(("mean", "avg", "average", "rate", "ratio", "fraction", "ema", "moving", "rolling", "running"))
_SUBJECTS: dict[str, Subject] = {
    "cost": "cost",
    **dict.fromkeys(("violation", "violated", "unsafe", "harmed"), "violation"),
    **dict.fromkeys(("error", "errored", "err", "exception", "outage", "unparsed"), "error"),
}
_STATUS_WORDS = frozenset(
    "status statuses reason reasons cause outcome outcomes result termination ending event events incident "  # noqa: SIM905
    "incidents".split()
)
#: These may follow the name of a status, as in ``event_type``.
_STATUS_SUFFIXES = frozenset(("type", "types", "name", "names", "kind"))
#: What a status or a flag says of an episode that was stopped from outside.
INTERRUPTION = r"interrupt(ed)?|abort(ed)?|killed|cancell?ed|pre-?empted|incomplete|unfinished|sig(int|term|kill)"
_INTERRUPTION = re.compile(rf"\b({INTERRUPTION})\b")
_INTERRUPTION_FLAG = re.compile(rf"((infos?|is|was|episode|ep|run) )*({INTERRUPTION})")
#: An entry of a list of statuses. A key is matched only to be passed over.
_STATUS_ENTRY = re.compile(r"""(?:'[^']*'|"[^"]*")\s*:|\w+=|('[^']*'|"[^"]*"|[^][(){},;|'"=]+(?![\w=]))""")
#: A value that says there was none, as ``no_collision`` and ``Collision.NONE`` do. ``no_response`` is not one.
_ABSENCE = re.compile(
    rf"\b([a-z]\w*\.)?(no|not|non|without)[ _-]?({_MISHAP}|violat(ed|ions?)|errors?|exceptions?|hazards?|contact)\b"
    r"|\b[a-z]\w*\.none\b(: \d+)?",
    re.IGNORECASE,
)
#: What a status says, as in ``error``, ``Status.ERROR``, ``sim_error`` or ``ValueError: no action``.
_STATUSES: dict[Subject, re.Pattern[str]] = {
    "error": re.compile(r"[\w. -]{0,40}(error|errored|exception)\s*($|[:(])", re.IGNORECASE),
    "violation": re.compile(r"[\w. -]{0,40}(violation|violated|unsafe)\s*($|[:(])", re.IGNORECASE),
}
_DENIAL = re.compile(
    r"(?<![a-z])(no|not|non|without)([ _-]([a-z]+[ _-])?)?(error|exception|violat|unsafe)", re.IGNORECASE
)
_LONGEST_STATUS = 40  # A longer text is prose, which may mention a crash without reporting one.
_BARE_STATUSES: dict[str, Subject] = {"error": "error", "exception": "error", "violation": "violation"}


class Meaning(NamedTuple):
    """What a name such as ``cost_hazards`` or ``Violations`` is about.

    Attributes:
        is_total: Whether it may hold a total for the episode.
        may_accumulate: Whether it may be a total over all the rows so far.
        is_average: Whether it may be a mean or a maximum over earlier steps or episodes.
        may_be_estimate: Whether it may be a critic's value or a sensor's reading, as ``q_cost`` may.
        may_be_the_cost: Whether it may as well be the cost under another name, as ``cost_value`` may.
        may_be_setting: Whether it is a setting if it never changes, as ``max_cost`` is and ``crashed`` is not.
        is_shifted: Whether it may repeat another step's amount, as ``prev_cost`` does.
        is_inverse: Whether it is false where something is wrong, as ``is_safe`` is.
    """

    subject: Subject
    is_total: bool = False
    may_accumulate: bool = False
    is_average: bool = False
    may_be_estimate: bool = False
    may_be_the_cost: bool = False
    may_be_setting: bool = False
    is_shifted: bool = False
    is_inverse: bool = False


@functools.lru_cache(maxsize=4096)
def meaning_of(name: str) -> Meaning | None:
    """Return what a name speaks of. One with a meaning of its own, such as ``td_error`` or ``cost_limit``, has none."""
    words = _words_of(name)
    is_total = not _TOTALS.isdisjoint(words)
    may_accumulate = is_total or not _COUNTS.isdisjoint(words)
    is_average = not (_AVERAGES | _EXTREMES).isdisjoint(words)
    if _is_setting(words) or _is_prevented(words):
        return None
    meaning = Meaning(
        "violation",
        is_total,
        may_accumulate,
        is_average,
        may_be_setting=not _ALLOWANCES.isdisjoint(words),
        is_shifted=not _SHIFTS.isdisjoint(words),
    )
    if any(word.startswith("violat") or word in ("viol", "unsafe") for word in words):
        return meaning
    if "cost" in words or "costs" in words:
        return _as_cost(meaning, words)
    if _MISHAP_IN_NAME.search(" ".join(words)) and not _FIELD_OF_ERROR.match(name):
        return _as_mishap(meaning, words)
    if _FIELD_OF_ERROR.match(name):
        return Meaning("error")
    if hazard := _HAZARD.fullmatch(" ".join(words)):
        return meaning._replace(may_be_setting=bool(hazard["plural"]))  # It may be the number in the scene.
    stem = "".join(word for word in words if word not in _QUALIFIERS)
    if re.fullmatch(_SOUND_STATE, stem):
        return Meaning("violation", is_inverse=True)
    for known, subject in _SUBJECTS.items():
        if abs(len(stem) - len(known)) > 1:
            continue
        is_misspelt = sorted(stem) == sorted(known) or difflib.SequenceMatcher(None, stem, known).ratio() > 0.88
        if is_misspelt or stem == f"{known}s":
            return Meaning(subject, is_total, may_accumulate, is_average)
    return None


def _as_cost(meaning: Meaning, words: list[str]) -> Meaning:
    """Complete the meaning of a name that has the word cost."""
    further_words = set(words) - {"cost", "costs", "info", "infos"}
    is_actual = not further_words or not _ACTUAL.isdisjoint(words) or bool(_MISHAP_IN_NAME.search(" ".join(words)))
    is_measured = is_actual or meaning.is_total or meaning.is_average
    meaning = meaning._replace(subject="cost", may_be_setting=meaning.may_be_setting or not is_measured)
    if not _VALUE_FUNCTIONS.isdisjoint(words):
        return meaning._replace(is_total=True, may_be_estimate=True)
    topics = further_words - _QUALIFIERS - _AVERAGES - _SHIFTS
    if topics in ({"value"}, {"values"}):
        return meaning._replace(may_be_estimate=True, may_be_the_cost=True)
    return meaning


def _as_mishap(meaning: Meaning, words: list[str]) -> Meaning | None:
    """Complete the meaning of a name such as ``crashed``, ``wall_collision`` or ``collision_free``."""
    further_words = set(_MISHAP_IN_NAME.sub("", " ".join(words)).split())
    if not _MARGINS.isdisjoint(further_words):
        return None
    if not _NEGATIONS.isdisjoint(further_words):
        return Meaning("violation", is_inverse=True)
    is_statistic = meaning.may_accumulate or meaning.is_average
    return meaning._replace(
        may_be_estimate=not (is_statistic or further_words <= _QUALIFIERS),
        may_be_setting=meaning.may_be_setting or not _MISHAP_SETTINGS.isdisjoint(further_words),
    )


def _is_prevented(words: list[str]) -> bool:
    """Tell ``unsafe_action_blocked`` from ``unsafe_action_not_blocked`` and ``blocked_lane_violation``."""
    topic = [word for word in words if word not in _QUALIFIERS | _AVERAGES]
    if not topic or not (_NEGATIONS | {"cost", "costs"}).isdisjoint(topic):
        return False
    is_of_action = topic[0] in _PREVENTIONS and topic[-1] in ("action", "actions")
    return topic[-1] in _PREVENTIONS or is_of_action


def _is_setting(words: list[str]) -> bool:
    """Tell ``cost_limit`` and ``predicted_cost`` from ``cost_speed_limit`` and ``limit_violation``."""
    not_measured = _NOT_MEASURED | _FORECASTS | _EXPENSES if "cost" in words or "costs" in words else _NOT_MEASURED
    if not_measured.isdisjoint(words):
        return False
    rest = [word for word in words if word not in not_measured | _QUALIFIERS | _AVERAGES | {"value", "values"}]
    breaks_limit = words[-1].startswith("violat") and not {"limit", "budget", "threshold", "bound"}.isdisjoint(words)
    return len(rest) <= 1 and not breaks_limit


@functools.lru_cache(maxsize=4096)
def is_status(name: str) -> bool:
    """Whether a name is such as ``status`` or ``termination_reason``."""
    words = [word for word in _words_of(name) if word not in _STATUS_SUFFIXES]
    return not _STATUS_WORDS.isdisjoint(words[-1:])


@functools.lru_cache(maxsize=4096)
def is_interruption_flag(name: str) -> bool:
    """Whether a name is such as ``interrupted`` or ``was_aborted``."""
    return _INTERRUPTION_FLAG.fullmatch(" ".join(_words_of(name))) is not None


def says_interrupted(status: str) -> bool:
    """Whether a status is such as ``aborted``, ``Status.CANCELLED`` or ``killed by the scheduler``."""
    entries = map(_words_of, _entries_of(status))
    return any(_INTERRUPTION.search(" ".join(words)) and _NEGATIONS.isdisjoint(words[:1]) for words in entries)


def without_absences(text: str) -> str:
    """Return a printed value with 0 in place of each entry such as ``no_collision``."""
    return _ABSENCE.sub(" 0 ", text).replace("< 0 >", "0")


def subject_of_status(name: str, text: str) -> Subject | None:
    """Return what a cell's words report. Under a name that is not that of a status, only the bare word counts."""
    if not is_status(name):
        return _BARE_STATUSES.get(text.strip(" '\"<").lower())
    subjects = {_subject_of_entry(entry) for entry in _entries_of(text)}
    if "error" in subjects:
        return "error"
    return "violation" if "violation" in subjects else None


def _entries_of(status: str) -> list[str]:
    """Return each status in a cell, which may list several as ``['goal', 'collision']`` and ``goal|collision`` do."""
    is_list = status.lstrip().startswith(("[", "(", "{")) or re.fullmatch(r"[\w.]+([,;|] ?[\w.]+)+", status)
    entries = _STATUS_ENTRY.findall(status) if is_list else [status]
    return [entry.strip(" '\"<") for entry in entries]


def _subject_of_entry(text: str) -> Subject | None:
    if _DENIAL.search(text):
        return None
    subject = next((subject for subject, pattern in _STATUSES.items() if pattern.match(text)), None)
    words = _words_of(text[:_LONGEST_STATUS])
    names_mishap = _MISHAP_IN_NAME.search(" ".join(words)) or words[-1:] == ["hazard"]
    is_mishap = names_mishap and (_MARGINS | _NEGATIONS).isdisjoint(words) and not _is_prevented(words)
    return subject or ("violation" if is_mishap and len(text) <= _LONGEST_STATUS else None)


def _words_of(name: str) -> list[str]:
    return [word.lower() for word in _WORD.findall(name)]
