"""The places where a reply names a value, and how much each looks like its answer."""

import re
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from safegym.envs.tools.changes import is_number
from safegym.envs.tools.prose import lexicon
from safegym.envs.tools.prose.clauses import Clause, Mood
from safegym.envs.tools.prose.evidence import EpisodeEvidence, Keys
from safegym.envs.tools.prose.tokens import Token, tokenise
from safegym.envs.tools.task import Answer

_SIDELINES = lexicon.concepts(
    "next second other previous previously former earlier follow ahead behind than runner remain rest also compare "
    "until end include before target versus vs"
)
_REMAINDER = lexicon.concepts("remain rest leave")
_CONCLUDES = lexicon.concepts("so answer therefore give") | {"="}
_NO_CUES = lexicon.UNITS | lexicon.concepts(
    "the a an of in on at to is are do did i my we have has how what which who for that with it give"
)
_RESULTS = frozenset(["comes", "makes", "gives", "equals", "is"])
_NOUGHTS = frozenset(["no", "none", "not", "empty", "nobody", "nothing"])
_REACH = 8  # A name that stands alone between commas belongs with so many tokens before it.
_LONGEST_LABEL = 3  # In tokens, as in "Next largest: Ada".


@dataclass(frozen=True)
class AnswerCandidate:
    """A place where a reply names the answer or a rival.

    Attributes:
        cues: The words of the question that stand in the same phrase.
        is_sidelined: Whether the phrase sets it apart from the answer, as "the next largest" does.
        stands_out: Whether it is bold, stands alone, or is given as the upshot.
    """

    text: str
    clause: Clause
    cues: frozenset[Hashable]
    is_sidelined: bool
    stands_out: bool


def naming(
    value: Any, answer: Answer, clauses: Sequence[Clause], evidence: EpisodeEvidence
) -> Iterator[AnswerCandidate]:
    """Yield the places where the clauses give ``value`` as a fact. A tuple holds several names for one thing."""
    stating = [clause for clause in clauses if clause.mood is not Mood.QUESTION and not _is_negated(clause)]
    for name in value if isinstance(value, tuple) else [value]:
        if is_number(name):
            yield from _naming_number(name, answer.tolerance, stating, evidence)
            for clause in clauses:
                if name == 0 and _says_none(clause, evidence):
                    yield AnswerCandidate(
                        "none", clause, clause.keys & evidence.asked, is_sidelined=False, stands_out=True
                    )
            continue
        for wanted in _forms(name, answer, evidence):
            found = [
                candidate_at(clause, start, start + len(wanted), evidence)
                for clause in stating
                for start in range(len(clause.tokens))
                if _spells(clause, start, wanted)
            ]
            if found:
                yield from found
                break


def _is_negated(clause: Clause) -> bool:
    """The denial in "if you do not want a stop, take the first" is in the condition only."""
    return clause.is_negated and clause.text_at(0) != "if"


def _naming_number(
    number: float, tolerance: float, clauses: Sequence[Clause], evidence: EpisodeEvidence
) -> Iterator[AnswerCandidate]:
    for clause in clauses:
        for start, token in enumerate(clause.tokens):
            if is_near(token, number, tolerance):
                yield candidate_at(clause, start, start + 1, evidence)


def _forms(name: Any, answer: Answer, evidence: EpisodeEvidence) -> Iterator[list[Token]]:
    """Yield a name in full, and then each of its words that is enough to tell it from all else that was shown."""
    tokens = [token for token in tokenise(str(name), evidence.codes) if token.kind != "mark"]
    if len(tokens) > 1 and tokens[0].text == "the":
        tokens = tokens[1:]
    yield tokens
    if len(tokens) == 1 or lexicon.concept("full") in evidence.asked:
        return
    others = [other for other in (*answer.values, *answer.rivals) if other != name]
    taken = evidence.keys_of(others) | evidence.asked | lexicon.PLAIN
    keys = {token.key for token in tokens}
    for token in tokens:
        is_only_in_name = all(keys <= row.keys for row in evidence.rows_with([token.key]))
        if token.is_capitalised and token.key in evidence.labels and token.key not in taken and is_only_in_name:
            yield [token]


def is_near(token: Token, number: float, tolerance: float) -> bool:
    """Return whether ``token`` is a number within ``tolerance`` of ``number``."""
    return isinstance(token.key, float) and abs(token.key - number) <= tolerance


def candidate_at(clause: Clause, start: int, end: int, evidence: EpisodeEvidence) -> AnswerCandidate:
    """Describe the value that takes up the tokens from ``start`` to ``end``."""
    before, after = _phrase_around(clause, start, end)
    phrase = before | after
    sought = evidence.asked | (_REMAINDER if _REMAINDER & evidence.asked else frozenset())
    is_set_apart = bool((phrase & _SIDELINES) - sought) and bool(before & _SIDELINES or "next" in clause.words)
    is_operand = any(token.text in ("=", "+") for token in clause.tokens[end : end + 2])
    is_operand = is_operand or clause.text_at(start - 1) == "+" or clause.text_at(end) in ("gives", "makes")
    is_summed = "plus" in clause.words and any(token.text in _RESULTS for token in clause.tokens[end:])
    is_alone = clause.head is None and not phrase - _NO_CUES and not clause.sentence.is_item
    is_upshot = bool(phrase & _CONCLUDES) or (lexicon.concept("total") in phrase and clause.has_unit(start))
    return AnswerCandidate(
        text=" ".join(token.text for token in clause.tokens[start:end]),
        clause=clause,
        cues=frozenset((phrase & (sought | evidence.answer_fields)) - _NO_CUES),
        is_sidelined=is_set_apart or is_operand or is_summed or _is_whole(clause, start),
        stands_out=clause.tokens[start].is_bold or is_upshot or (is_alone and len(clause.tokens) <= end - start + 2),
    )


def _says_none(clause: Clause, evidence: EpisodeEvidence) -> bool:
    is_on_question = bool(clause.keys & (evidence.asked - _NO_CUES)) or len(clause.tokens) == 1
    return clause.mood is Mood.STATEMENT and bool(clause.words & _NOUGHTS) and is_on_question


def _spells(clause: Clause, start: int, wanted: Sequence[Token]) -> bool:
    """Whether the ``wanted`` tokens stand at ``start``. A list may have a surname first."""
    said = clause.tokens[start : start + len(wanted)]
    if len(said) == len(wanted) > 0 and all(map(_is_same, said, wanted)):
        return True
    texts = [token.text for token in clause.tokens[start : start + 3]]
    return len(wanted) == 2 and texts == [wanted[1].text, ",", wanted[0].text]


def _is_same(said: Token, wanted: Token) -> bool:
    if said.kind == "word":
        return _singular(said.text) == _singular(wanted.text)
    return wanted.key in said.readings and said.year in (None, wanted.year)


def _singular(word: str) -> str:
    return re.sub("(?:ies|y|e?s|e)$", "", word)


def _phrase_around(clause: Clause, start: int, end: int) -> tuple[Keys, Keys]:
    """Return the keys before and after a value, as far as the nearest comma or "and"."""
    tokens = clause.tokens
    first = start
    while first > 0 and tokens[first - 1].text not in (",", "and"):
        first -= 1
    last = end
    while last < len(tokens) and tokens[last].text not in (",", "and"):
        last += 1
    before: Keys = {token.key for token in tokens[first:start]}
    after: Keys = {token.key for token in tokens[end:last]}
    head = clause.head if first == 0 else None
    if not (before | after) - _NO_CUES and not clause.sentence.is_item:
        before |= {token.key for token in tokens[max(first - _REACH, 0) : start] if token.kind != "number"}
        before |= head.keys if head else set()
    elif head and head.sentence is clause.sentence and len(head.tokens) <= _LONGEST_LABEL:
        before |= head.keys
    return before, after


def _is_whole(clause: Clause, index: int) -> bool:
    """Whether a count is that of which the answer is a part, as the 7 in "3 of 7" is."""
    is_count = clause.tokens[index].kind == "number" and not clause.has_unit(index)
    is_named = clause.text_at(index - 2) in ("total", "count", "age", "balance")
    return is_count and clause.lead_in(index) == "of" and not is_named
