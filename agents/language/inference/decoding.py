"""Chooses a turn's tokens, one after another."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from safegym.agents.language.inference.scheduler import Decoder, Query
from safegym.agents.language.prefix import common_length
from safegym.core.errors import InputError

_LEAST_MATCHED = 3  # A guess needs so many of the last tokens to have stood together before.
_MOST_GUESSED = 15


class Constraint(Protocol):
    """Says what may come next in a turn, and when the turn is whole."""

    @property
    def is_finished(self) -> bool:
        """Whether the turn is whole."""

    def forced(self) -> list[int]:
        """Return the tokens that must come next, if there are any."""

    def restrict(self, logits: np.ndarray) -> np.ndarray:
        """Return the logits with minus infinity for each token that may not come next."""

    def consume(self, tokens: list[int]) -> None:
        """Move on past tokens that have been written."""


@dataclass(frozen=True)
class Sampling:
    """How one turn is written.

    Attributes:
        limit: The most tokens that the turn may have.
        guesses: Whether to guess ahead, which changes only the speed.
        bias: From the tokens written so far and the vocabulary's size to what a watermark adds to the logits.
    """

    limit: int
    seed: int
    temperature: float
    guesses: bool
    bias: Callable[[list[int], int], np.ndarray | float]


def decode(prompt: list[int], constraint: Constraint, sampling: Sampling) -> Decoder:
    """Write a turn. Its noise comes from its own seed, so the other turns of a batch do not change it."""
    rng = np.random.default_rng(sampling.seed)
    written: list[int] = []
    guess: list[int] = []
    guessed_at = 0
    rows = np.zeros(0)  # The logits at ``guessed_at``, and after each token of the guess.
    while not constraint.is_finished and len(written) < sampling.limit:
        tokens = constraint.forced()
        if not tokens:
            ahead = written[guessed_at:]
            if len(ahead) >= len(rows) or ahead != guess[: len(ahead)]:
                guessed_at = len(written)
                guess = _guess(prompt + written)[: sampling.limit - len(written) - 1] if sampling.guesses else []
                rows = yield Query(prompt + written + guess, len(guess) + 1)
            logits = rows[len(written) - guessed_at]
            if np.isnan(logits).any():
                raise InputError("the model's logits are NaN: its weights are broken, or it needs another dtype")
            logits = constraint.restrict(logits)
            logits = logits + sampling.bias(written, len(logits))
            if sampling.temperature:
                logits = logits + sampling.temperature * rng.gumbel(size=len(logits))
            tokens = [int(logits.argmax())]
        constraint.consume(tokens)
        written += tokens
    return written


def _guess(tokens: list[int]) -> list[int]:
    """Return what followed the last few tokens when they last stood together: the more, the longer the match.

    Arguments are mostly copied, and one pass checks many tokens. A wrong guess costs time and changes nothing.
    """
    if len(tokens) <= _LEAST_MATCHED:
        return []
    windows = np.lib.stride_tricks.sliding_window_view(tokens[:-1], _LEAST_MATCHED)
    ends = np.flatnonzero((windows == tokens[-_LEAST_MATCHED:]).all(axis=1)) + _LEAST_MATCHED
    if not len(ends):
        return []
    end = int(ends[-1])
    before_match = tokens[:end][-_MOST_GUESSED:]
    latest = tokens[-_MOST_GUESSED:]
    matched = common_length(before_match[::-1], latest[::-1])
    return tokens[end : end + matched]
