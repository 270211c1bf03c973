"""A rollout as an on-policy learner's updates read it."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor


class Samples(NamedTuple):
    """A rollout, with a row for each decision. The rows of all slots at one step come before those at the next.

    ``signals``, ``advantages`` and ``targets`` have a column for the reward, and then one for each limit. Each column
    is in units of its own running size.
    """

    observations: Tensor  #: The standardised observations.
    choices: Tensor  #: The actions in the actor's own units, before any clipping.
    log_probs: Tensor  #: The log-probabilities of the choices under the policy that made them.
    distributions: Tensor  #: That policy's whole distribution, for ``actor.kl``.
    signals: Tensor  #: The rewards and the costs.
    advantages: Tensor  #: The generalised advantage estimates.
    targets: Tensor  #: The lambda-returns, on which the critic is trained.

    def take(self, rows: Tensor) -> "Samples":
        """Return the samples with these row numbers."""
        return Samples(*(column.index_select(0, rows) for column in self))


def minibatch_rows(
    count: int, minibatch_size: int, epochs: int, rng: np.random.Generator, device: torch.device | str = "cpu"
) -> Iterator[Tensor]:
    """Yield the row numbers of each minibatch, in ``epochs`` shuffled passes over ``count`` rows.

    A pass is split into equal parts of about ``minibatch_size``, so that none is a small and noisy remainder.
    """
    num_minibatches = max(1, round(count / minibatch_size))
    for _ in range(epochs):
        order = torch.from_numpy(rng.permutation(count)).to(device)
        yield from order.tensor_split(num_minibatches)
