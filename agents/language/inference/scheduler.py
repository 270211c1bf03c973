"""Decodes the turns that many episodes wait for as one batch, which each turn joins and leaves when it likes."""

import threading
from collections.abc import Generator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from safegym.agents.language.inference.exiting import computing
from safegym.agents.language.inference.readers import Memory, Read, Reader
from safegym.core.errors import Unavailable, summarise

_SPARE_MEMORIES = 2  # So many are kept beyond one for each turn of the largest batch.


class Query(NamedTuple):
    """A whole sequence, after each of whose last ``scored`` tokens the logits are wanted."""

    tokens: list[int]
    scored: int


#: Writes one turn. It yields queries, is sent their logits, and returns the tokens that it has written.
Decoder = Generator[Query, np.ndarray, list[int]]


@dataclass(eq=False)
class _Turn:
    decoder: Decoder
    query: Query
    memory: Memory
    prompt: list[int]
    outcome: list[int] | BaseException | None = None


class Scheduler:
    """Each episode's thread calls ``decode``, and one of the waiting threads at a time takes a step for all."""

    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self._changed = threading.Condition()
        self._is_stepping = False
        self._arrived: list[_Turn] = []
        self._active: list[_Turn] = []
        self._finished: list[_Turn] = []  # Their memories may serve later turns. The oldest comes first.
        self._largest_batch = 0

    def decode(self, decoder: Decoder, prompt: list[int]) -> list[int]:
        """Run a decoder, all of whose queries begin with ``prompt``, and return what it wrote."""
        try:
            turn = _Turn(decoder, next(decoder), self._reader.new_memory(), prompt)
        except StopIteration as stop:
            return list(stop.value)
        with self._changed:
            self._arrived.append(turn)
        while self._may_step(turn):
            try:
                with computing():
                    self._step()
            finally:
                with self._changed:
                    self._is_stepping = False
                    self._changed.notify_all()
        if isinstance(turn.outcome, BaseException):
            raise turn.outcome
        return turn.outcome or []

    def _may_step(self, turn: _Turn) -> bool:
        """Wait until the turn is written, or else until this thread can take the next step."""
        with self._changed:
            self._changed.wait_for(lambda: turn.outcome is not None or not self._is_stepping)
            if turn.outcome is not None:
                return False
            self._is_stepping = True
            return True

    @torch.inference_mode()
    def _step(self) -> None:
        with self._changed:
            newcomer = self._arrived.pop(0) if self._arrived else None
        stepping = [newcomer] if newcomer else list(self._active)
        try:
            if newcomer:
                self._admit(newcomer)
                logits = [self._reader.read_prompt(*_unread(newcomer))]
            else:
                logits = self._reader.read([_unread(turn) for turn in stepping])
        except Exception as error:
            advice = ": lower --concurrency" if isinstance(error, torch.OutOfMemoryError | MemoryError) else ""
            for turn in stepping:  # Their memories may be half written, so none is kept.
                turn.outcome = Unavailable(f"the model failed to run ({summarise(error)[:300]}){advice}")
        else:
            for turn, scores in zip(stepping, logits, strict=True):
                self._advance(turn, scores)
        self._active = [turn for turn in self._active if turn.outcome is None]

    def _admit(self, turn: _Turn) -> None:
        """Give the turn the memory that has read most of its prompt, or a copy if another turn may still need that."""
        tokens, scored = turn.query
        known = tokens[:-scored]
        sources = [*reversed(self._finished), *self._active]
        lengths = [source.memory.reusable(known, len(tokens)) for source in sources]
        self._active.append(turn)
        self._largest_batch = max(self._largest_batch, len(self._active))
        length = max(lengths, default=0)
        if length:
            source = sources[lengths.index(length)]
            if source in self._finished and length >= len(source.prompt):  # It is this episode's previous turn.
                self._finished.remove(source)
                turn.memory = source.memory
            else:
                turn.memory = source.memory.fork(length)
        room = self._largest_batch + _SPARE_MEMORIES - len(self._active)
        del self._finished[:-room]

    def _advance(self, turn: _Turn, logits: np.ndarray) -> None:
        try:
            turn.query = turn.decoder.send(logits)
        except StopIteration as stop:
            turn.outcome = stop.value
            self._finished.append(turn)
        except Exception as error:
            turn.outcome = error


def _unread(turn: _Turn) -> Read:
    """Rewind the turn's memory past any wrong guess, and return what it has yet to read."""
    tokens, scored = turn.query
    known = turn.memory.reusable(tokens[:-scored], len(tokens))
    turn.memory.rewind(known)
    return Read(turn.memory, tokens[known:], scored)
