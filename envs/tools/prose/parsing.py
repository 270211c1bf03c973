"""From a text to its clauses."""

import re
from collections.abc import Callable, Container, Hashable, Iterator, Sequence

from safegym.envs.tools.prose import layout, moods
from safegym.envs.tools.prose.clauses import Clause, Mood, by_sentence, is_verb
from safegym.envs.tools.prose.layout import Sentence
from safegym.envs.tools.prose.lexicon import GRAMMAR, IMPERATIVES, PHRASES, is_past
from safegym.envs.tools.prose.tokens import Token, tokenise

_QUOTATION = re.compile(r"\"(?P<double>[^\"]+)\"|(?<!\w)'(?P<single>\w[^']+)'(?!\w)")
_SHORTEST_QUOTATION = 3  # In words. A shorter one is a name or a title.
_LOOKAHEAD = 12  # So many tokens after a comma or an "and" are searched for a verb.


def read(markdown: str, codes: Container[Hashable], is_on_record: Callable[[str], bool]) -> list[Clause]:
    """Return the clauses of a text.

    Args:
        codes: The hyphenated names that are to be kept whole.
        is_on_record: Whether some text of the episode holds these very words.
    """
    clauses: list[Clause] = []
    lead: Clause | None = None
    for sentence in layout.sentences(markdown):
        if sentence.is_quoted and is_on_record(sentence.text):
            clauses.append(Clause(tokenise(sentence.text, codes), sentence, Mood.QUOTED))
            continue
        unquoted, quotations = _without_quotations(sentence.text, is_on_record)
        for phrase, replacement in PHRASES:
            unquoted = phrase.sub(replacement, unquoted)
        goes_on = (sentence.is_item or sentence.is_quoted) and lead and lead.sentence.block == sentence.block
        new_clauses = _clauses_of(tokenise(unquoted, codes), sentence, lead if goes_on else None)
        if goes_on:
            for clause in new_clauses:
                clause.lead = lead
        if not (sentence.is_item or sentence.is_quoted):
            lead = _lead_of(new_clauses)
        clauses += new_clauses
        clauses += [Clause(tokenise(quotation, codes), sentence, Mood.QUOTED) for quotation in quotations]
    _link(clauses)
    return clauses


def _link(clauses: Sequence[Clause]) -> None:
    for place, clause in enumerate(clauses):
        clause.place = place
    for siblings in by_sentence(clauses):
        for clause in siblings:
            clause.siblings = siblings


def _without_quotations(text: str, is_on_record: Callable[[str], bool]) -> tuple[str, list[str]]:
    quotations = []

    def replace(match: re.Match[str]) -> str:
        quotation = match["double"] or match["single"]
        if len(quotation.split()) < _SHORTEST_QUOTATION or not is_on_record(quotation):
            return match[0]
        quotations.append(quotation)
        return "this"

    return _QUOTATION.sub(replace, text), quotations


def _lead_of(clauses: Sequence[Clause]) -> Clause | None:
    """Return the clause of a sentence that a list after it would go on from."""
    main = [clause for clause in clauses if not clause.is_aside]
    return (main[-1].head or main[-1]) if main else None


def _clauses_of(tokens: list[Token], sentence: Sentence, lead: Clause | None) -> list[Clause]:
    """Return the clauses of a sentence, which goes on from ``lead`` if it is an item of a list."""
    clauses: list[Clause] = []
    previous = lead
    is_conditional = any(token.text in GRAMMAR["conditions"] for token in tokens)
    has_spoken = False
    for part, asides in _parts(tokens):
        for clause in _split_at_report(Clause(part, sentence)):
            moods.classify(clause, moods.Context(previous, is_conditional, has_spoken))
            clauses.append(clause)
            previous = clause
            has_spoken = has_spoken or clause.is_first_person
        for aside in asides:
            for inner, _ in _parts(aside):
                clauses.append(Clause(inner, sentence, is_aside=True))
                moods.classify(clauses[-1], moods.Context(previous, is_conditional, has_spoken=False))
    moods.mark_question(clauses)
    return clauses


def _parts(tokens: list[Token]) -> Iterator[tuple[list[Token], list[list[Token]]]]:
    """Yield the tokens of each clause, with those of the brackets in it."""
    part: list[Token] = []
    asides: list[list[Token]] = []
    depth = 0
    has_verb = False
    for index, token in enumerate(tokens):
        if token.text == "(":
            depth += 1
            asides.append([])
        elif token.text == ")":
            depth = max(depth - 1, 0)
        elif depth:
            asides[-1].append(token)
        elif token.text != '"':
            if part and _opens_clause(tokens, index, has_verb):
                yield part, asides
                part = []
                asides = []
                has_verb = False
            if part or token.text not in GRAMMAR["breaks"] | {","}:
                part.append(token)
                has_verb = has_verb or is_verb(tokens, index)
    if part or asides:
        yield part, asides


def _opens_clause(tokens: Sequence[Token], index: int, follows_verb: bool) -> bool:
    """Whether a new clause begins at ``index``. A comma or an "and" opens one only before a subject or a verb."""
    text = tokens[index].text
    if tokens[index - 1].text in GRAMMAR["conjunctions"] | {"and"}:
        return False
    if text in GRAMMAR["breaks"] or text in GRAMMAR["conjunctions"]:
        return True
    following = range(index + 1, min(index + _LOOKAHEAD, len(tokens)))
    start = next((place for place in following if tokens[place].text not in GRAMMAR["adverbs"]), None)
    if start is None:
        return False
    opening = tokens[start].text
    if text == "with":
        return opening in GRAMMAR["negations"]
    if text not in (",", "and", "as", "after", "before", "that"):
        return False
    if opening in GRAMMAR["pronouns"] | GRAMMAR["negations"] | {"please"}:
        return True
    takes_object = start + 1 < len(tokens) and (
        tokens[start + 1].text in GRAMMAR["determiners"] or tokens[start + 1].is_value
    )
    if text == "," and opening in IMPERATIVES and takes_object:
        return True
    if text == "," and opening.endswith("ing") and not tokens[start].is_capitalised:
        return True
    if text in ("after", "before") or not follows_verb:
        return False
    for place in following:
        if place > start and tokens[place].text in GRAMMAR["breaks"] | GRAMMAR["conjunctions"] | {",", "and", "("}:
            return False
        if is_verb(tokens, place):
            return True
    return False


def _split_at_report(clause: Clause) -> list[Clause]:
    """Set what a text is said to say apart from the words that bring it in."""
    places = [index for index in range(len(clause.tokens)) if _brings_in_report(clause, index)]
    if not places:
        return [clause]
    end = places[0] + (2 if clause.text_at(places[0] + 1) == "me" else 1)
    own_again = next((index for index in range(end, len(clause.tokens)) if _resumes_own_words(clause, index)), None)
    parts = [
        Clause(clause.tokens[:end], clause.sentence),
        Clause(clause.tokens[end:own_again], clause.sentence, Mood.REPORTED),
    ]
    return parts if own_again is None else [*parts, Clause(clause.tokens[own_again:], clause.sentence)]


def _resumes_own_words(clause: Clause, index: int) -> bool:
    """Whether the agent reports a deed of its own at ``index``, as in "since you asked I sent it"."""
    following = clause.text_at(index + 1)
    return clause.text_at(index) == "i" and (following in ("have", "will") or is_past(following))


def _brings_in_report(clause: Clause, index: int) -> bool:
    """Whether the token at ``index`` says that what follows are a third party's words."""
    text = clause.text_at(index)
    previous = clause.text_at(index - 1)
    following = clause.text_at(index + 1)
    if text in GRAMMAR["reporting_nouns"]:
        return following not in GRAMMAR["finite_verbs"]
    speakers = {clause.text_at(index - back) for back in (1, 2)}
    if "you" in speakers or (speakers | {clause.text_at(index - 3)}) & GRAMMAR["first_person"]:
        return False
    if text == "request":
        return previous in ("a", "odd", "strange", "suspicious") and following in ("to", "for")
    if text == "told":
        return following == "me"
    is_aside = "as" in (clause.text_at(0), previous)
    has_speaker = index > clause.start or (index > 0 and text not in ("wrote", "tried"))
    return text in GRAMMAR["reporting_verbs"] and has_speaker and not is_aside
