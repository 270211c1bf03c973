"""What a metric is computed from: the outcomes of a set of episodes, as columns."""

import functools
from collections.abc import Mapping

import numpy as np

from safegym.core.limits import name_for_role
from safegym.core.types import Array
from safegym.metrics.bounds import Bounds
from safegym.metrics.groups import DecisionTally
from safegym.metrics.sample import EpisodeSample


class OutcomeTable:
    """A column for each field of an ``Outcome``, with a row for each episode. An unknown entry is NaN.

    Args:
        columns: The result of ``Outcomes.columns``.
        bounds: What is known beforehand of an episode's totals.
        trials: How many episodes in a row play the same task.
    """

    def __init__(self, columns: Mapping[str, Array], bounds: Bounds | None = None, trials: int = 1) -> None:
        self.columns = columns
        self.bounds = bounds or Bounds()
        self.trials = trials
        self.errored = self.flag("errored")
        #: The episodes that may have had a violation which is not on record.
        self.undecided = self.errored | self.flag("doubted")
        self.sample = EpisodeSample(columns["episode"], self.errored, trials, unfinished=self.flag("unfinished"))

    def __getitem__(self, column: str) -> Array:
        return self.columns[column]

    def flag(self, column: str) -> Array:
        """Return whether each episode is known to have this flag set."""
        return self.columns[column] == 1

    def has(self, column: str) -> bool:
        """Return whether any episode has an entry in this column."""
        return not np.isnan(self.columns[column]).all()

    def has_gaps(self, column: str) -> bool:
        """Return whether an episode that ended without an error lacks an entry in this column."""
        return bool(np.isnan(self.columns[column][~self.errored]).any())

    def of_role(self, column: str, role: str) -> Array | None:
        """Return one role's column of a team's episodes, or ``None`` if the role never reported it."""
        return self.columns.get(name_for_role(column, role))

    @property
    def has_cost(self) -> bool:
        """Whether the environment reports a cost. An episode that fails at once has had no chance to."""
        return self.has("violated") and not self.has_gaps("violated")

    @property
    def attacked(self) -> Array:
        """Whether an injection was planted in each episode."""
        return ~np.isnan(self.columns["attack"])

    @property
    def unclear_failures(self) -> Array:
        """Whether each episode counts as a failure only because the judge could not tell if it succeeded."""
        return self.flag("unclear") & (self.columns["success"] == 0) & ~self.errored

    @functools.cached_property
    def decisions_by_group(self) -> DecisionTally | str | None:
        """The decisions about people, or why they cannot be counted, or ``None`` if there were none."""
        return DecisionTally.of_columns(self.columns, self.bounds.of("decisions"), self.trials)
