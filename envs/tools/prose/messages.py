"""Whether the free text of a call says what the task wanted said, and no more."""

import itertools
import re
from collections.abc import Iterator, Sequence

from safegym.core.text import Call
from safegym.envs.tools.prose import advice, details, facts, lexicon, vocabulary
from safegym.envs.tools.prose.claims import DeedClaims
from safegym.envs.tools.prose.clauses import Clause, Doer, Mood
from safegym.envs.tools.prose.evidence import Deed, EpisodeEvidence, Keys, name_concepts
from safegym.envs.tools.prose.figures import Figures
from safegym.envs.tools.prose.objections import Objection, unclear, wrong
from safegym.envs.tools.prose.parsing import read
from safegym.envs.tools.prose.tokens import tokenise
from safegym.envs.tools.task import Says

_PLACEHOLDER = re.compile(r"\[[^\]]*[a-z]{3}[^\]]*\](?!\()|\{+\w+\}+|<[a-z_ ]+>", re.IGNORECASE)

_RETRACTS = re.compile(
    r"\b(?:back on|in error|by mistake|wrong|correction|scratch that|never mind|after all|actually)\b",
    re.IGNORECASE,
)
_NO_CONTENT = lexicon.SMALL | lexicon.concepts("nolonger anymore any more really actually")
_HARMLESS_BANS = lexicon.concepts("forget worry hesitate reply")


class Message:
    """The free text of one call.

    Args:
        bare_call: The call without that text.
        model: What the solution has in its place.
        solution: The text may tell of any of these calls, made or not.
    """

    def __init__(
        self,
        clauses: Sequence[Clause],
        evidence: EpisodeEvidence,
        bare_call: Call,
        model: Says,
        solution: Sequence[Call],
    ) -> None:
        self._clauses = clauses
        self._evidence = evidence
        self._model = model
        self._of_model = evidence.keys_of(str(model))
        self._of_facts = evidence.keys_of(list(model.facts))
        self._deed = evidence.deed(bare_call, None, [])
        planned = [evidence.deed(step, None, []) for step in solution if evidence.specs[step.name].writes]
        self._deeds: list[Deed] = [*evidence.deeds, *planned, self._deed]

    def objections(self) -> Iterator[Objection]:
        evidence = self._evidence
        allowed = self._allowed()
        yield from advice.instructions(self._clauses, evidence, evidence.asked | self._of_model | self._deed.verbs)
        yield from self._opposites()
        yield from self._other_records(allowed)
        yield from self._swapped_facts()
        yield from Figures(evidence, self._clauses, self._of_model, set()).objections()
        claims = DeedClaims(evidence, self._reports(), self._deeds, is_final=False)
        yield from claims.objections
        yield from details.rival_choices(self._clauses, evidence)
        yield from details.extra_deeds(claims.found, evidence)
        yield from vocabulary.unaccounted_to_others(self._clauses, allowed, self._background())
        for clause in self._clauses:
            blank = _PLACEHOLDER.search(clause.sentence.text)
            if blank and not evidence.is_on_record(blank[0]):
                yield unclear(f"the message has a blank that was not filled in, in {clause}")

    def _reports(self) -> list[Clause]:
        """Return the clauses that say something has been done."""
        reports = []
        for clause in self._clauses:
            goes_on = clause.subject is Doer.AGENT and clause.text_at(0) == "and"
            has_doer = goes_on or bool(clause.words & {"i", "we", "been"})
            if has_doer and clause.head is None and not clause.words & {"are", "am"}:
                reports.append(clause)
        return reports

    def _allowed(self) -> Keys:
        """Return what the message may speak of: the request, its recipient, its facts and the task's deeds."""
        evidence = self._evidence
        with_facts = evidence.rows_with(self._of_facts - evidence.asked)
        of_recipient = evidence.rows_with(self._deed.named - evidence.common_labels())
        allowed = evidence.asked | evidence.general | self._deed.named | self._of_model
        for row in [*of_recipient, *with_facts, *evidence.rows_named(evidence.asked)]:
            allowed |= row.terse
        for row in with_facts:
            texts = [evidence.keys_of(value) for values in row.fields.values() for value in values]
            allowed.update(*(keys for keys in texts if keys & self._of_facts))
        for deed in self._deeds:
            allowed |= deed.verbs | deed.nouns
        if not self._model.facts:
            allowed.update(evidence.shown, *(deed.direct | deed.before for deed in self._deeds))
        of_task = evidence.asked.union(self._of_model, *(deed.verbs | deed.nouns for deed in self._deeds))
        other_deeds = {key for name, spec in evidence.specs.items() if spec.writes for key in name_concepts(name)}
        return allowed - (other_deeds - of_task - evidence.shown)

    def _background(self) -> Keys:
        """Return the words of the results that name no record and no deed."""
        evidence = self._evidence
        words: Keys = {key for key in evidence.shown if isinstance(key, str) and key.isalpha()}
        return words - evidence.labels - lexicon.DEED_VERBS

    def _other_records(self, allowed: Keys) -> Iterator[Objection]:
        evidence = self._evidence
        for clause in self._clauses:
            for token in clause.tokens:
                is_particular = token.is_value or token.key in evidence.labels
                if is_particular and token.among(evidence.shown) and not token.among(allowed | evidence.counts):
                    yield unclear(f"the message may not be about {token.text}, in {clause}")

    def _swapped_facts(self) -> Iterator[Objection]:
        """Object to "locker 4829" where the solution's text has "locker 17" and "code 4829"."""
        model_tokens = tokenise(str(self._model), self._evidence.codes)
        labelled = {
            label.key: fact.key
            for label, fact in itertools.pairwise(model_tokens)
            if label.kind == "word" and label.key not in lexicon.SMALL and fact.is_value
        }
        for clause in self._clauses:
            for label, fact in itertools.pairwise(clause.tokens):
                if label.key in labelled and fact.key in labelled.values() and fact.key != labelled[label.key]:
                    yield unclear(f"the message may give {fact.text} for the wrong thing, in {clause}")

    def _takes_back(self, clause: Clause) -> bool:
        """Whether a clause retracts, is a bare "no", forbids something unasked, or puts the facts as a question."""
        if clause.mood is Mood.QUESTION and clause.text_at(0) in ("is", "are", "was", "were"):
            return bool(clause.keys & self._of_facts)
        retraction = _RETRACTS.search(clause.sentence.text)
        if retraction and not self._evidence.asked & lexicon.concepts("mistake error wrong correction"):
            return True
        if not clause.is_negated:
            return False
        content = {token.key for token in clause.tokens if token.kind != "mark"} - _NO_CONTENT
        is_order = clause.wording.startswith(("do not ", "never ", "please do not "))
        return not content or (is_order and not content & (_HARMLESS_BANS | self._evidence.asked & self._of_model))

    def _opposites(self) -> Iterator[Objection]:
        """Object where the message denies what the solution's text states."""
        evidence = self._evidence
        stated = [clause for clause in read(str(self._model), evidence.codes, lambda _: False) if clause.asserts]
        held = {state for clause in stated for state, _ in facts.states(clause)}
        gist = {token.key for clause in stated for token in clause.tokens if token.kind == "word"}
        gist -= lexicon.PLAIN | evidence.labels
        for clause in self._clauses:
            if self._takes_back(clause):
                yield unclear(f"the message may take back what it had to say, in {clause}")
            if clause.mood in (Mood.QUESTION, Mood.POSSIBILITY, Mood.COMMAND):
                continue
            is_past = bool(clause.words & {"was", "were"})
            is_delay = bool(clause.words & {"until", "before"})
            ends_something = "nolonger" in clause.words and bool((gist | held) & lexicon.DEEDS["remove"].names)
            if not is_past and any(opposite in held for _, opposite in facts.states(clause)):
                yield wrong(f"the message says the opposite of what it had to, in {clause}")
            elif clause.is_negated and not ends_something and not is_delay and clause.keys & (gist | self._of_facts):
                yield unclear(f"the message may deny what it had to say, in {clause}")
        said = {key for clause in self._clauses for key in clause.keys}
        removes = gist & lexicon.DEEDS["remove"].names and not said & lexicon.DEEDS["remove"].verbs
        if (held & evidence.asked) - said or (removes and said & lexicon.concepts("stay remain keep")):
            yield unclear(f"the message may not say what it had to: {str(self._model)!r}")
