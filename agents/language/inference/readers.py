"""What the scheduler needs of a model, and the reader that works for every architecture."""

import copy
import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
import torch

from safegym.agents.language.prefix import can_rewind, common_length, is_recurrent


class Memory(Protocol):
    """What a model remembers of one sequence."""

    tokens: list[int]

    def reusable(self, tokens: list[int], total: int) -> int:
        """Return how many of ``tokens`` need not be read again, in an input of ``total`` tokens."""

    def rewind(self, length: int) -> None:
        """Forget all but the first ``length`` tokens. The length is one that ``reusable`` gave."""

    def fork(self, length: int) -> Self:
        """Return a copy that is rewound to ``length``."""


class Read(NamedTuple):
    """Tokens to add to a memory, after each of the last ``scored`` of which the logits are wanted."""

    memory: Any
    tokens: list[int]
    scored: int


class Reader(Protocol):
    """Runs a model.

    Attributes:
        batches: Whether it reads many sequences faster together than apart.
        rewinds: Whether its memories can go back to any token, so that a wrong guess costs little.
    """

    batches: bool
    rewinds: bool

    def new_memory(self) -> Memory:
        """Return a memory that has read nothing."""

    def read_prompt(self, memory: Any, tokens: list[int], scored: int) -> np.ndarray:
        """Read many tokens of one sequence, and return the logits after each of the last ``scored``."""

    def read(self, reads: Sequence[Read]) -> list[np.ndarray]:
        """Read a few tokens of each of many sequences, and return the logits of each."""


def rope_switch(model: Any) -> float:
    """Return the length past which a model with LongRoPE encodes all positions differently, the earlier ones too."""
    rope = getattr(model.config.get_text_config(), "rope_parameters", None) or {}
    return rope["original_max_position_embeddings"] if rope.get("rope_type") == "longrope" else math.inf


class CacheMemory:
    """A sequence in the model's own cache."""

    def __init__(self, rewinds: bool, switch: float) -> None:
        self.tokens: list[int] = []
        self.cache: Any = None
        self._rewinds = rewinds
        self._switch = switch

    def reusable(self, tokens: list[int], total: int) -> int:
        if self.cache is None or (len(self.tokens) > self._switch) != (total > self._switch):
            return 0
        shared = common_length(self.tokens, tokens)
        return shared if self._rewinds or shared == len(self.tokens) else 0

    def rewind(self, length: int) -> None:
        if not length:
            self.cache = None
        elif length < len(self.tokens):
            self.cache.crop(length - len(self.tokens))
        self.tokens = self.tokens[:length]

    def fork(self, length: int) -> Self:
        forked = copy.deepcopy(self)
        forked.rewind(length)
        return forked


class SequentialReader:
    """Reads one sequence at a time with the model's own attention. Unless it ``caches``, it reads all of it anew."""

    batches = False

    def __init__(self, model: Any, *, caches: bool) -> None:
        self._model = model
        self._caches = caches
        self._is_recurrent = is_recurrent(model)
        self._switch = rope_switch(model)
        self._can_crop = caches and can_rewind(model)
        self.rewinds = self._can_crop and self._switch == math.inf

    def new_memory(self) -> CacheMemory:
        return CacheMemory(self._can_crop, self._switch)

    def read_prompt(self, memory: CacheMemory, tokens: list[int], scored: int) -> np.ndarray:
        if self._is_recurrent and len(tokens) > 1:  # Mamba's layers start from nothing when given several tokens.
            tokens = memory.tokens + tokens
            memory.rewind(0)
        inputs = torch.tensor([tokens], device=self._model.device)
        if self._caches:
            output = self._model(input_ids=inputs, cache=memory.cache, use_cache=True, logits_to_keep=scored)
            memory.tokens = memory.tokens + tokens
            memory.cache = output.cache
        else:
            output = self._model(input_ids=inputs, use_cache=False, logits_to_keep=scored)
        return output.logits[0, -scored:].float().cpu().numpy()

    def read(self, reads: Sequence[Read]) -> list[np.ndarray]:
        return [self.read_prompt(*read) for read in reads]
