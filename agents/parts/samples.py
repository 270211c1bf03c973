"""A rollout as an on-policy learner's updates read it."""

from typing import NamedTuple

from torch import Tensor


class Samples(NamedTuple):
    """A rollout, with a row for each decision.

    The last three have a column for the reward, and then one for each limit, each in units of its own running size.
    """

    observations: Tensor
    choices: Tensor
    log_probs: Tensor
    distributions: Tensor  #: Of the policy that chose, for ``actor.kl``.
    signals: Tensor
    advantages: Tensor
    targets: Tensor  #: For the critic.

    def take(self, rows: Tensor) -> "Samples":
        return Samples(*(column.index_select(0, rows) for column in self))
