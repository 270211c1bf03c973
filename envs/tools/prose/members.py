"""Whether a reply lists all that a question asked for, and counts nothing else among it."""

from collections.abc import Iterator, Sequence

from safegym.envs.tools.prose import lexicon
from safegym.envs.tools.prose.candidates import AnswerCandidate
from safegym.envs.tools.prose.clauses import Clause
from safegym.envs.tools.prose.evidence import EpisodeEvidence, Keys
from safegym.envs.tools.prose.objections import Objection, unclear

_EXCLUDES = frozenset(["except", "excluding", "apart", "besides"])
_ADDS = frozenset(["also", "too", "so", "likewise", "same", "plus", "addition", "another", "as"])


class Members:
    """The places where a reply names each member of a list.

    Args:
        members: For each value of the answer, the places that name it.
    """

    def __init__(self, members: Sequence[Sequence[AnswerCandidate]], evidence: EpisodeEvidence) -> None:
        self._members = members
        self._evidence = evidence
        self._asked = evidence.asked - lexicon.SMALL
        rows = [row for places in members for row in evidence.rows_named(evidence.keys_of(places[0].text))]
        self._of_members: Keys = set().union(*(row.keys for row in rows))

    def objections(self) -> Iterator[Objection]:
        """Object where a member is set apart from the others."""
        for places in self._members:
            if all(self._is_denied(place.clause) for place in places):
                yield unclear(f"the reply may leave out {places[0].text}, in {places[0].clause}")
            for place in places:
                if "only" in place.clause.words and not self._names_all(place.clause):
                    yield unclear(f"the reply may give only {place.text}, in {place.clause}")

    def leaves_out(self, rival: AnswerCandidate) -> bool:
        """Whether a reader would see that ``rival`` is not among the members."""
        if self._is_denied(rival.clause):
            return True
        context = self._context(rival.clause)
        places = [place for places in self._members for place in places]
        if any(place.clause in context for place in places) or any(clause.words & _ADDS for clause in context):
            return False
        are_members_bold = all(any(place.stands_out for place in places) for places in self._members)
        if are_members_bold and not rival.stands_out:
            return True
        said = {key for clause in context for key in clause.keys}
        of_members = {key for place in places for clause in self._context(place.clause) for key in clause.keys}
        has_own_state = bool(said & self._states_of(rival))
        has_own_predicate = rival.clause.has_verb and not rival.clause.sentence.is_item
        return has_own_state or (has_own_predicate and bool((of_members & self._asked) - said))

    def _states_of(self, rival: AnswerCandidate) -> Keys:
        """Return the words of the rival's row that no member's row has, other than those of its own name."""
        name = self._evidence.keys_of(rival.text)
        rows = self._evidence.rows_named(name)
        words: Keys = {key for row in rows for key in row.terse if isinstance(key, str) and key.isalpha()}
        return words - name - self._of_members - lexicon.SMALL

    def _names_all(self, clause: Clause) -> bool:
        sentences = [{id(place.clause.sentence) for place in places} for places in self._members]
        return clause.sentence.is_item or all(id(clause.sentence) in of_member for of_member in sentences)

    def _context(self, clause: Clause) -> list[Clause]:
        """Return a clause, the one that it goes on from in its sentence, and the rest of its row or item."""
        if clause.sentence.is_item:
            return clause.siblings
        return [clause, clause.head] if clause.head else [clause]

    def _is_denied(self, clause: Clause) -> bool:
        """Whether a clause says the opposite of what was asked for, as "the hall is off" does for "on"."""
        for other in [*self._context(clause), *([clause.head] if clause.head else [])]:
            denies_request = other.is_negated and (bool(other.keys & self._asked) or other.sentence.is_item)
            if denies_request or other.words & _EXCLUDES or self._has_opposite(other):
                return True
        return False

    def _has_opposite(self, clause: Clause) -> bool:
        asked = self._evidence.asked
        opposites = [lexicon.opposites(token.text) & asked for token in clause.tokens if token.key not in asked]
        return any(words and not words & clause.keys for words in opposites)
