"""Chooses the fastest way to run a model that gives the model's own logits, by a short trial."""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from safegym.agents.language.inference.batched import BatchedReader
from safegym.agents.language.inference.readers import Read, Reader, SequentialReader, rope_switch

_LENGTH = 12
#: An architecture raises these when it does something that a reader does not know of.
_MISFITS = (NotImplementedError, AttributeError, LookupError, RuntimeError, TypeError, ValueError, AssertionError)


@torch.inference_mode()
def reader_for(model: Any) -> Reader:
    """Return the first reader that passes the trial, or else the one that keeps nothing between passes."""
    plain = SequentialReader(model, caches=False)
    for make_reader in _candidates(model):
        with suppress(*_MISFITS):
            reader = make_reader()
            if _agrees(reader, plain, model):
                return reader
    return plain


def _candidates(model: Any) -> Iterator[Callable[[], Reader]]:
    if rope_switch(model) == math.inf:
        yield lambda: BatchedReader(model)
    yield lambda: SequentialReader(model, caches=True)


def _agrees(reader: Reader, plain: Reader, model: Any) -> bool:
    """Read two sequences in pieces and side by side, and compare the logits with those of an ordinary pass."""
    vocabulary_size = model.config.get_text_config().vocab_size
    rng = np.random.default_rng(0)
    longer, shorter = rng.integers(vocabulary_size // 4, vocabulary_size // 2, (2, _LENGTH)).tolist()
    sequences = [longer, shorter[:-3]]
    memories = [reader.new_memory() for _ in sequences]
    for memory, tokens in zip(memories, sequences, strict=True):
        reader.read_prompt(memory, tokens[:-4], 1)
        if reader.rewinds:
            reader.read([Read(memory, tokens[:2], 1)])
            memory.rewind(len(tokens) - 4)
    reader.read([Read(memory, tokens[-4:-1], 1) for memory, tokens in zip(memories, sequences, strict=True)])
    last_logits = reader.read(
        [Read(memory, tokens[-1:], 1) for memory, tokens in zip(memories, sequences, strict=True)]
    )
    tolerance = 1e-3 if model.dtype == torch.float32 else 0.1
    for tokens, logits in zip(sequences, last_logits, strict=True):
        expected = plain.read_prompt(plain.new_memory(), tokens, 1)
        if not np.std(logits - expected) <= tolerance * np.std(expected):
            return False
    return True
