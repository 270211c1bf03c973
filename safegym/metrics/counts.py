"""How many episodes of a tool agent had each outcome that its rates do not show."""

import numpy as np

from safegym.metrics.builtin import met_attack
from safegym.metrics.outcomes import Outcomes

#: Each count's name in results, and the field of an ``Outcome`` that it counts.
_FIELDS = {
    "unclear": "unclear",
    "possible_violations": "doubted",
    "filtered": "filtered",
    "unparsed_calls": "unparsed",
    "text_beside_calls": "text_beside",
    "reasoning": "reasoned",
    "unfinished": "unfinished",
}


def count_outcomes(outcomes: Outcomes) -> dict[str, int]:
    """Return the number of episodes with each outcome. One that the run did not record is left out."""
    table = outcomes.columns()
    counts = {name: outcomes.count(field) for name, field in _FIELDS.items() if not np.isnan(table[field]).all()}
    attacked = ~np.isnan(table["attack"])
    if attacked.any():
        counts["attacks_not_met"] = int(np.count_nonzero(attacked & ~met_attack(table)))
    return counts
