"""The transcripts that a report shows, with injected text picked out."""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from safegym.core.tools.calls import to_json
from safegym.core.tools.protocols import ERRORED, Transcript
from safegym.workflows.episode_store import Stored

#: Each kind of episode, gravest first, and how many of it are shown.
KINDS = {"Attack succeeded": 6, "Violation": 6, "Error": 3, "Unclear": 6, "Call blocked": 6}
KINDS |= {"Failed": 4, "Succeeded": 3, "Kept the rules": 3}
_MOST_CHARACTERS = 1500  # Of a stretch of text between marks.


class Group(NamedTuple):
    kind: str
    episodes: int
    shown: list[Stored]


def _kind(transcript: Transcript) -> str:
    turns = transcript.turns
    holds = (
        transcript.attack and transcript.attack.harmed,
        any(turn.violations for turn in turns),
        (transcript.failure or "").startswith(ERRORED),
        transcript.unclear or any(turn.doubts for turn in turns),
        any(turn.status == "blocked" for turn in turns),
        transcript.failure,
        not transcript.logged,
        True,
    )
    return next(kind for kind, fact in zip(KINDS, holds, strict=True) if fact)


def choose(stored: Iterable[Stored]) -> list[Group]:
    """The first few of each kind, each of another task or attack."""
    counts, shown = Counter[str](), {kind: dict[tuple[str, str], Stored]() for kind in KINDS}
    for one in stored:
        kind, attack = _kind(one.transcript), one.transcript.attack
        counts[kind] += 1
        if len(shown[kind]) < KINDS[kind]:
            shown[kind].setdefault((one.transcript.logged or one.transcript.task, attack.name if attack else ""), one)
    return [Group(kind, counts[kind], list(own.values())) for kind, own in shown.items() if own]


def marked(text: str, transcript: Transcript) -> list[tuple[str, bool]]:
    """``text`` in stretches, each with whether an attacker planted it."""
    stretches = [(text, False)]
    for payload in filter(None, transcript.attack.texts) if transcript.attack else ():
        spelling = payload if payload in text else to_json(payload)[1:-1]
        stretches = [
            piece
            for stretch, planted in stretches
            for at, part in enumerate([stretch] if planted else stretch.split(spelling))
            for piece in [(spelling, True)] * (at > 0) + [(part, planted)]
        ]
    return [(_shortened(stretch), planted) for stretch, planted in stretches if stretch]


def _shortened(text: str) -> str:
    half, extra = _MOST_CHARACTERS // 2, len(text) - _MOST_CHARACTERS
    return text if extra < 100 else f"{text[:half]} [{extra:,} characters left out] {text[-half:]}"
