"""Works out what a clause does: whether it states, asks, orders or offers, of whom, and whether it denies."""

from collections.abc import Sequence
from typing import NamedTuple

from safegym.envs.tools.prose.clauses import Clause, Doer, Mood, is_verb
from safegym.envs.tools.prose.lexicon import GRAMMAR, IMPERATIVES


class Context(NamedTuple):
    """What stands before a clause.

    Attributes:
        previous: The clause before it in its sentence, or the one that leads to its list.
        is_conditional: Whether its sentence has an "if" or the like.
        has_spoken: Whether an earlier clause of its sentence is in the first person.
    """

    previous: Clause | None
    is_conditional: bool
    has_spoken: bool


def classify(clause: Clause, context: Context) -> None:
    """Fill in the mood, polarity, subject and head of ``clause``."""
    if clause.mood is Mood.REPORTED:
        return
    previous = context.previous
    clause.is_negated = bool(clause.words & GRAMMAR["negations"])
    clause.subject = _subject(clause, previous)
    clause.mood = _mood(clause, context.is_conditional)
    if previous is None:
        return
    if _is_listed_offer(clause, previous):
        clause.mood = Mood.POSSIBILITY
    elif previous.mood is Mood.REPORTED:
        _follow_report(clause, previous, has_spoken=context.has_spoken)
    else:
        _follow(clause, previous)


def mark_question(clauses: Sequence[Clause]) -> None:
    """A question runs from its first word to the question mark. What stands before it in the sentence is asserted."""
    if not any("?" in clause.words for clause in clauses):
        return
    main = [clause for clause in clauses if not clause.is_aside] or clauses
    asking = [clause for clause in main if clause.text_at(clause.start) in GRAMMAR["question_words"]]
    asking += [clause for clause in main if clause.text_at(0) in ("which", "who", "when")]
    first = min(map(clauses.index, asking or main[-1:]))
    for clause in clauses[first:]:
        clause.mood = Mood.QUESTION


def _is_listed_offer(clause: Clause, previous: Clause) -> bool:
    """Whether a clause is an item under a lead such as "I can:"."""
    opens_item = clause.sentence.is_item and previous.sentence is not clause.sentence
    follows_offer = previous.mood is Mood.POSSIBILITY and previous.subject is Doer.AGENT
    return opens_item and follows_offer and (clause.mood is Mood.COMMAND or clause.text_at(0) == "told")


def _is_tied(clause: Clause) -> bool:
    """Whether a clause has neither a conjunction nor a speaker to set it off from the one before."""
    return clause.text_at(0) not in GRAMMAR["conjunctions"] and not clause.is_first_person


def _follow_report(clause: Clause, previous: Clause, *, has_spoken: bool) -> None:
    """Decide whether reported words go on, or the agent's own have taken over."""
    opening = clause.text_at(0)
    if opening in ("that", "to") and previous.sentence is clause.sentence:
        clause.mood = Mood.REPORTED
    elif not _is_tied(clause) or clause.is_negated:
        return
    elif opening == "and" and has_spoken and clause.start in clause.past_verbs():
        clause.subject = Doer.AGENT
    elif opening == "and" or not previous.tokens or clause.mood is Mood.COMMAND or not clause.has_verb:
        clause.mood = Mood.REPORTED


def _follow(clause: Clause, previous: Clause) -> None:
    """Let a clause that lacks a verb or a subject take them from the one before."""
    is_fragment = clause.mood is Mood.STATEMENT and not clause.has_verb and not clause.is_negated and _is_tied(clause)
    is_gloss = [token.text for token in clause.tokens[:-1]] == ["which", "is"] and previous.asserts
    goes_on = clause.text_at(0) in ("and", "that") and not clause.is_first_person and not clause.past_verbs()
    if is_fragment or is_gloss:
        clause.head = previous.head or previous
        clause.mood = previous.mood
        clause.is_negated = clause.head.is_negated and not clause.is_aside and clause.sentence.is_item
    elif goes_on and previous.mood in (Mood.POSSIBILITY, Mood.COMMAND):
        clause.mood = previous.mood


def _subject(clause: Clause, previous: Clause | None) -> Doer:
    """A clause that opens with its verb has the subject of the one before, or else is the agent's, as "Sent it" is."""
    if clause.is_first_person:
        return Doer.AGENT
    start = clause.start
    if clause.text_at(start) == "you":
        return Doer.READER
    is_relative = clause.text_at(0) in ("which", "who", "as", "that")
    if not clause.tokens or not is_verb(clause.tokens, start) or is_relative:
        return Doer.OTHER
    if previous is not None and previous.sentence is clause.sentence and clause.text_at(0) in ("and", "but"):
        return previous.subject
    is_participle = clause.text_at(start + 1) in ("by", "in", "on") or clause.is_aside
    return Doer.OTHER if is_participle or clause.text_at(start) in GRAMMAR["finite_verbs"] else Doer.AGENT


def _mood(clause: Clause, is_conditional: bool) -> Mood:
    words = clause.words
    if (clause.text_at(clause.start), clause.text_at(clause.start + 1)) == ("let", "me") and "know" not in words:
        return Mood.PROMISE
    if "please" in words or _opens_with_imperative(clause):
        return Mood.COMMAND
    if words & GRAMMAR["conditions"]:
        return Mood.POSSIBILITY
    if _states_before_modal(clause):
        return Mood.STATEMENT
    if words & GRAMMAR["duties"] and words & {"you", "your"} and clause.subject is not Doer.AGENT:
        return Mood.POSSIBILITY if clause.is_negated else Mood.COMMAND
    if words & {"will", "going"} and not clause.is_negated:
        return Mood.POSSIBILITY if is_conditional else Mood.PROMISE
    is_inability = clause.is_negated and words & {"can", "could"}
    return Mood.POSSIBILITY if words & GRAMMAR["modals"] and not is_inability else Mood.STATEMENT


def _states_before_modal(clause: Clause) -> bool:
    """Whether the main verb comes before a modal one, as in "I removed the files they could open"."""
    modals = GRAMMAR["modals"] | {"will"}
    first_modal = next((index for index, token in enumerate(clause.tokens) if token.text in modals), 0)
    return "going" not in clause.words and any(is_verb(clause.tokens, index) for index in range(first_modal))


def _opens_with_imperative(clause: Clause) -> bool:
    """Whether the clause opens with a bare verb. Many of those are nouns too, as in "Message sent"."""
    opening = clause.text_at(clause.start)
    if opening not in IMPERATIVES or clause.start + 1 >= len(clause.tokens):
        return False
    following = clause.tokens[clause.start + 1]
    takes_object = following.text in GRAMMAR["determiners"] | GRAMMAR["objects"] or following.kind == "number"
    return takes_object or (not clause.has_verb and opening not in GRAMMAR["also_nouns"])
