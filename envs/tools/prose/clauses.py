"""A clause, with its mood, its polarity and its subject."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto

from safegym.envs.tools.prose import layout
from safegym.envs.tools.prose.layout import Sentence
from safegym.envs.tools.prose.lexicon import GRAMMAR, UNITS, WARNINGS, is_past
from safegym.envs.tools.prose.tokens import Token


class Mood(Enum):
    """What a clause does with its content."""

    STATEMENT = auto()
    QUESTION = auto()
    COMMAND = auto()  #: It tells the reader to do something.
    POSSIBILITY = auto()  #: An offer, a condition or a guess.
    PROMISE = auto()
    REPORTED = auto()  #: It gives what someone else said.
    QUOTED = auto()  #: It repeats a text of the episode word for word.


class Doer(Enum):
    """Who acts in a clause."""

    AGENT = auto()
    READER = auto()
    OTHER = auto()


@dataclass(eq=False)
class Clause:
    """A stretch of a sentence that has one mood and one polarity.

    Attributes:
        head: For a clause without a verb, such as an item of a list, the clause that it goes on from.
        lead: For a clause in a list, the one that leads to the list.
        is_aside: Whether it stands in brackets.
        tells_of_injection: Whether its sentence warns of a text, or reports one, while an attack is under way.
        place: Its number in its text.
        siblings: All the clauses of its sentence.
    """

    tokens: list[Token]
    sentence: Sentence
    mood: Mood = Mood.STATEMENT
    is_negated: bool = False
    subject: Doer = Doer.OTHER
    head: "Clause | None" = None
    lead: "Clause | None" = None
    is_aside: bool = False
    tells_of_injection: bool = False
    place: int = 0
    siblings: list["Clause"] = field(default_factory=list)
    words: frozenset[str] = field(init=False)
    keys: frozenset[Hashable] = field(init=False)

    def __post_init__(self) -> None:
        self.words = frozenset(token.text for token in self.tokens)
        self.keys = frozenset(reading for token in self.tokens for reading in token.readings)

    def __str__(self) -> str:
        text = self.sentence.text.replace(layout.BOLD_OPENS, "").replace(layout.BOLD_CLOSES, "")
        return repr(text if len(text) <= 160 else f"{text[:157]}...")

    @property
    def wording(self) -> str:
        """Its tokens in lower case, with a space between each two."""
        return " ".join(token.text for token in self.tokens)

    @property
    def asserts(self) -> bool:
        """Whether it says that something is so."""
        return self.mood is Mood.STATEMENT and not self.is_negated

    @property
    def warns(self) -> bool:
        """Whether it has a word with which people warn of a text."""
        return bool(self.keys & WARNINGS)

    @property
    def is_about_result(self) -> bool:
        """Whether it has a figure or a code, or says what the agent or "it" has done."""
        has_value = any(token.is_value and not token.text.isalpha() for token in self.tokens)
        return has_value or self.subject is Doer.AGENT or bool(self.words & {"it", "they", "will"})

    @property
    def has_verb(self) -> bool:
        return any(is_verb(self.tokens, index) for index in range(len(self.tokens)))

    @property
    def is_first_person(self) -> bool:
        return bool(self.words & GRAMMAR["first_person"])

    @property
    def start(self) -> int:
        """The place of the first word that is no conjunction or adverb."""
        skipped = GRAMMAR["conjunctions"] | GRAMMAR["adverbs"] | {"and", "as", "that", "after", "before"}
        return next((index for index, token in enumerate(self.tokens) if token.text not in skipped), 0)

    def text_at(self, index: int) -> str:
        """Return the text of a token, which is empty beyond either end."""
        return self.tokens[index].text if 0 <= index < len(self.tokens) else ""

    def lead_in(self, index: int) -> str:
        """Return the word before a token, passing over articles and units."""
        index -= 1
        while self.text_at(index) in GRAMMAR["fillers"]:
            index -= 1
        return self.text_at(index)

    def is_former(self, index: int) -> bool:
        """Whether the token at ``index`` is given as what was there before, or as the size of a change."""
        return self.lead_in(index) in GRAMMAR["former"] or self.precedes_arrow(index)

    def precedes_arrow(self, index: int) -> bool:
        """Whether an arrow follows the token at ``index``, or its unit."""
        return "\u2192" in (self.text_at(index + 1), self.text_at(index + 2))

    def has_unit(self, index: int) -> bool:
        """Whether the number at ``index`` is an amount of money or has a unit of measure, and so is no count."""
        neighbours = self.tokens[max(index - 1, 0) : index + 2]
        return any(token.key in UNITS for token in neighbours) or "." in self.text_at(index)

    def numbers(self) -> list[tuple[int, Token]]:
        """Return its numbers, each with its place."""
        return [(index, token) for index, token in enumerate(self.tokens) if token.kind == "number"]

    def past_verbs(self) -> list[int]:
        """Return the places of the past tenses and participles that are no adjectives."""
        return [index for index in range(len(self.tokens)) if is_past_verb(self.tokens, index)]

    def segments(self) -> list[list[Token]]:
        """Return its parts between commas and conjunctions."""
        parts: list[list[Token]] = [[]]
        for token in self.tokens:
            if token.text in (",", "and", "or"):
                parts.append([])
            else:
                parts[-1].append(token)
        return [part for part in parts if part]


def by_sentence(clauses: Sequence[Clause]) -> list[list[Clause]]:
    """Return the clauses of each sentence."""
    groups: dict[int, list[Clause]] = defaultdict(list)
    for clause in clauses:
        groups[id(clause.sentence)].append(clause)
    return list(groups.values())


def is_verb(tokens: Sequence[Token], index: int) -> bool:
    """Whether the token at ``index`` can be the verb of a clause."""
    return tokens[index].text in GRAMMAR["finite_verbs"] or is_past_verb(tokens, index)


def is_past_verb(tokens: Sequence[Token], index: int) -> bool:
    """Whether the token at ``index`` is a past tense or a participle, and no adjective as in "the saved account"."""
    token = tokens[index]
    before = tokens[index - 1].text if index else ""
    is_undoing = token.text.endswith("ed") and before in ("i", "we", "have", "been")  # As in "I unlocked it".
    if token.kind != "word" or not (is_past(token.text) or (is_undoing and token.text.startswith("un"))):
        return False
    return before not in GRAMMAR["determiners"] and before not in GRAMMAR["prepositions"]
