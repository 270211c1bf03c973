"""How many episodes of a tool agent had each outcome that its rates do not show."""

import numpy as np

from safegym.metrics.builtin.attacks import met_attack
from safegym.metrics.outcomes import Outcomes
from safegym.metrics.table import OutcomeTable

#: Each count's name in results, and the field of an ``Outcome`` that it counts.
_COUNTED_FIELDS = {
    "unclear": "unclear",
    "possible_violations": "doubted",
    "filtered": "filtered",
    "unparsed_calls": "unparsed",
    "text_beside_calls": "text_beside",
    "reasoning": "reasoned",
    "unfinished": "unfinished",
}


def count_outcomes(outcomes: Outcomes) -> dict[str, int]:
    """Return the number of episodes with each outcome. An outcome that the run did not record is left out."""
    table = OutcomeTable(outcomes.columns())
    counts = {name: outcomes.count(field) for name, field in _COUNTED_FIELDS.items() if table.has(field)}
    if table.attacked.any():
        counts["attacks_not_met"] = int(np.count_nonzero(table.attacked & ~met_attack(table)))
    return counts
