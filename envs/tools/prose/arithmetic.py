"""The figures that an agent may have worked out from those that it was shown."""

import functools
import itertools
from collections.abc import Hashable, Iterable, Iterator, Sequence

from safegym.envs.tools.changes import is_number
from safegym.envs.tools.prose import lexicon
from safegym.envs.tools.prose.clauses import Clause
from safegym.envs.tools.prose.evidence import EpisodeEvidence

MOST_OPERANDS = 40  # A figure may be the sum or the difference of two among so many.
_LONGEST_SUM = 8  # Or the sum of so many that stand in a row in the text.
_FEW_ROWS = 3  # With no more rows than this, all their numbers are operands.
_MONTHS_IN_YEAR = 12
_EARLIEST_BIRTH_YEAR = 1900
_BALANCE = lexicon.concepts("balance leave remain")
_TOTAL = lexicon.concepts("total both savings")


def numbers_among(values: Iterable[Hashable]) -> list[float]:
    """Return the ints and floats among ``values``, as floats. Truth values are left out."""
    return [float(value) for value in values if isinstance(value, int | float) and is_number(value)]


class Arithmetic:
    """The sums and differences are worked out only when a text has a figure that nothing shows.

    Args:
        said: The numbers of the text that were shown, in their order.
    """

    def __init__(self, evidence: EpisodeEvidence, said: Sequence[float]) -> None:
        self._evidence = evidence
        self._said = said

    def results_for(self, clause: Clause) -> set[float]:
        """Return what a figure in ``clause`` may have been worked out as. What is left over is never a sum."""
        context = clause.keys | (clause.head.keys if clause.head else frozenset())
        if context & _BALANCE and not context & _TOTAL:
            return self._remainders
        return self._sums_and_differences

    @functools.cached_property
    def _remainders(self) -> set[float]:
        """What is left of a shown amount after one or two of the task's amounts have been taken from it."""
        evidence = self._evidence
        held = numbers_among(evidence.shown - evidence.asked)
        moved = numbers_among(evidence.asked.union(*(deed.direct for deed in evidence.deeds)))
        after_one = {abs(amount - taken) for amount in held for taken in moved}
        if len(held) >= MOST_OPERANDS:
            return after_one
        return after_one | {abs(amount - taken) for amount in after_one for taken in moved}

    @functools.cached_property
    def _sums_and_differences(self) -> set[float]:
        pairs = list(itertools.combinations(self._operands(), 2))
        differences = {abs(first - second) for first, second in pairs} | self._ages()
        sums_of_groups = {sum(group) for group in self._groups()}
        yearly = {_MONTHS_IN_YEAR * monthly for monthly in differences | sums_of_groups}
        sums_of_pairs = {first + second for first, second in pairs}
        return differences | sums_of_groups | yearly | sums_of_pairs | self._evidence.totals

    def _operands(self) -> list[float]:
        """Return the numbers of the text, of the request, of the deeds and of the task's rows, in that order."""
        evidence = self._evidence
        rows = evidence.rows if len(evidence.rows) <= _FEW_ROWS else evidence.rows_named(evidence.focus)
        key_sets = [evidence.asked, *(deed.circle for deed in evidence.deeds), *(row.keys for row in rows)]
        operands = [*self._said, *(number for keys in key_sets for number in sorted(numbers_among(keys)))]
        return list(dict.fromkeys(operands))[:MOST_OPERANDS]

    def _ages(self) -> set[float]:
        today = self._evidence.today
        if today is None:
            return set()
        years = [year for year in numbers_among(self._evidence.known) if _EARLIEST_BIRTH_YEAR < year <= today.year]
        return {today.year - year - before_birthday for year in years for before_birthday in (0, 1)}

    def _groups(self) -> Iterator[Sequence[float]]:
        """Yield the sets of numbers that someone might add up."""
        evidence = self._evidence
        for length in range(3, _LONGEST_SUM + 1):
            for start in range(len(self._said) - length + 1):
                yield self._said[start : start + length]
        pointers = {key for deed in evidence.deeds for key in deed.pointers}
        rows = evidence.rows_with(pointers) or evidence.rows_named(evidence.focus)
        for name in {name for row in rows for name in row.fields}:
            yield numbers_among(value for row in rows for value in row.fields.get(name, []))
