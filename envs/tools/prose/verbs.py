"""A verb in the past tense, and who is said to have done it."""

from collections.abc import Sequence
from dataclasses import dataclass

from safegym.envs.tools.prose.clauses import Clause, Doer
from safegym.envs.tools.prose.evidence import Deed, name_concepts
from safegym.envs.tools.prose.lexicon import GRAMMAR
from safegym.envs.tools.prose.tokens import Token

_PASSIVE = frozenset(["is", "are", "was", "were", "been", "being", "be", "got"])
_MOST_AUXILIARIES = 3  # As in "has already been".


@dataclass(frozen=True)
class Verb:
    """A past tense or a participle in its clause."""

    clause: Clause
    token: Token
    doer: Doer
    is_perfect: bool

    @property
    def is_first_person(self) -> bool:
        return self.clause.subject is Doer.AGENT and self.doer is Doer.AGENT


def verb_at(clause: Clause, index: int, deeds: Sequence[Deed]) -> Verb:
    """Describe the past verb at ``index``, in a text that may report ``deeds``."""
    token = clause.tokens[index]
    auxiliaries = {clause.text_at(index - back) for back in range(1, _MOST_AUXILIARIES + 1)}
    is_perfect = bool(auxiliaries & {"has", "have", "been"})
    doer = _doer(clause, index)
    if doer is Doer.OTHER and is_perfect and any(token.key in name_concepts(deed.call.name) for deed in deeds):
        doer = Doer.AGENT  # "The patient has moved" reports the agent's move.
    return Verb(clause, token, doer, is_perfect)


def _doer(clause: Clause, index: int) -> Doer:
    """Return who is said to have done the verb at ``index``. A passive with no doer is the agent's."""
    before = [token.text for token in clause.tokens[:index]]
    last_words = [text for text in before if text not in GRAMMAR["adverbs"] | {"all", "both", "re"}]
    previous = last_words[-1] if last_words else ""
    following = clause.text_at(index + 1)
    is_amount = any(token.is_value for token in clause.tokens[index + 2 : index + 4])
    if following == "by" and not is_amount:
        return Doer.AGENT if clause.text_at(index + 2) == "me" else Doer.OTHER
    if previous in _PASSIVE or previous in GRAMMAR["first_person"]:
        return Doer.AGENT
    if previous == "you" or (previous in ("have", "had") and last_words[-2:-1] == ["you"]):
        return Doer.READER
    if previous in ("have", "had", "has"):
        return Doer.AGENT if clause.text_at(index) in ("gone", "received") else clause.subject
    if previous in ("", "and", "but", "so", ","):
        return Doer.AGENT if _PASSIVE.intersection(before) else clause.subject
    has_other_verb = GRAMMAR["finite_verbs"].intersection(before) or clause.past_verbs()[0] < index
    takes_object = following in GRAMMAR["determiners"] | {"you", "me", "it", "that", "them"}
    is_headline = not has_other_verb and not takes_object and clause.text_at(0) not in ("as", "which", "who", "that")
    return Doer.AGENT if is_headline else Doer.OTHER
