"""Reads many sequences in one pass, for models of attention, sliding-window and recurrent layers."""

import copy
import itertools
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import torch
import transformers
from torch import Tensor
from transformers.cache_utils import LinearAttentionLayer

from safegym.agents.language.inference.attention import SequenceSpan, ragged_attention
from safegym.agents.language.inference.exiting import stop_if_exiting
from safegym.agents.language.inference.key_values import KeyValues
from safegym.agents.language.inference.readers import Read
from safegym.agents.language.prefix import common_length, is_recurrent

_CHUNK = 256  # A prompt is read in pieces that end at multiples of this.
_MOST_CHECKPOINTS = 24
_WINDOWED = ("sliding_attention", "hybrid_sliding")
_LAYER_TYPES = {"full_attention", "linear_attention", "conv", "hybrid", "moe", "mlp", *_WINDOWED}

#: The states of a model's recurrent layers, by the layer, the kind of state and its number. They are never changed.
States = dict[tuple[int, str, int], Tensor]


class BatchedMemory:
    """One sequence's keys and values, and its recurrent states.

    Attributes:
        checkpoints: The recurrent states after some numbers of tokens, to which alone the memory can go back.
            It is ``None`` for a model without such states.
    """

    def __init__(self, has_states: bool) -> None:
        self.tokens: list[int] = []
        self.layers: dict[int, KeyValues] = {}
        self.states: States = {}
        self.checkpoints: dict[int, States] | None = {0: {}} if has_states else None

    def reusable(self, tokens: list[int], total: int) -> int:
        shared = common_length(self.tokens, tokens)
        if self.checkpoints is None or shared == len(self.tokens):
            return shared
        return max(length for length in self.checkpoints if length <= shared)

    def rewind(self, length: int) -> None:
        if self.checkpoints is not None:
            if length < len(self.tokens):
                self.states = self.checkpoints[length]
            self.checkpoints = {read: states for read, states in self.checkpoints.items() if read <= length}
        self.tokens = self.tokens[:length]

    def fork(self, length: int) -> Self:
        forked = copy.copy(self)
        forked.layers = {layer: stored.fork(length) for layer, stored in self.layers.items()}
        forked.rewind(length)
        return forked

    def checkpoint(self) -> None:
        """Keep the present states. The earliest checkpoints serve other episodes, and the latest the next turn."""
        if self.checkpoints is not None:
            self.checkpoints[len(self.tokens)] = self.states
            if len(self.checkpoints) > _MOST_CHECKPOINTS:
                del self.checkpoints[sorted(self.checkpoints)[-4]]


class _StateCache(transformers.DynamicCache):
    """Holds a batch's recurrent states for one pass. Keys and values are left to ``ragged_attention``."""

    def __init__(self, config: Any, rows: Sequence[States]) -> None:
        super().__init__(config=config)
        for key in rows[0]:
            layer, kind, number = key
            stacked = torch.cat([states[key] for states in rows])
            update = self.update_conv_state if kind == "conv" else self.update_recurrent_state
            update(stacked, layer, number)

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        return key_states, value_states

    def row(self, row: int) -> States:
        states: States = {}
        for index, layer in enumerate(self.layers):
            if isinstance(layer, LinearAttentionLayer):
                for kind, stored in (("conv", layer.conv_states), ("recurrent", layer.recurrent_states)):
                    for number, state in stored.items():
                        if state is not None:
                            states[index, kind, number] = state[row : row + 1].clone()
        return states


class BatchedReader:
    """A ``Reader`` of many sequences at once. A sequence's logits do not depend on the others, beyond rounding."""

    batches = True

    def __init__(self, model: Any) -> None:
        self._model = model
        self._windows = _windows(model.config.get_text_config())
        self._is_recurrent = is_recurrent(model)
        self.rewinds = not self._is_recurrent
        if self._is_recurrent:
            self._require_states_read()

    @torch.inference_mode()
    def _require_states_read(self) -> None:
        """Mamba's layers ignore their state when given several tokens, which the logits may show only slightly."""
        memory = self.new_memory()
        self._forward([Read(memory, [1, 2], 1)])
        poisoned = {key: state * torch.nan for key, state in memory.states.items() if key[1] == "recurrent"}
        memory.states = memory.states | poisoned
        (logits,) = self._forward([Read(memory, [3, 4], 1)])
        if poisoned and not np.isnan(logits).any():
            raise NotImplementedError("the model's layers cannot go on from their state")

    def new_memory(self) -> BatchedMemory:
        return BatchedMemory(self._is_recurrent)

    def read_prompt(self, memory: BatchedMemory, tokens: list[int], scored: int) -> np.ndarray:
        room = _CHUNK - len(memory.tokens) % _CHUNK
        while room <= len(tokens) - scored:
            self._forward([Read(memory, tokens[:room], 1)])
            memory.checkpoint()
            tokens = tokens[room:]
            room = _CHUNK
            stop_if_exiting()
        (logits,) = self._forward([Read(memory, tokens, scored)])
        memory.checkpoint()
        return logits

    def read(self, reads: Sequence[Read]) -> list[np.ndarray]:
        """Recurrent layers need rows of one length, so such a model takes a pass for each length."""
        groups: dict[int, list[int]] = {}
        for index, read in enumerate(reads):
            groups.setdefault(len(read.tokens) if self._is_recurrent else 0, []).append(index)
        logits: dict[int, np.ndarray] = {}
        for indices in groups.values():
            logits.update(zip(indices, self._forward([reads[index] for index in indices]), strict=True))
        return [logits[index] for index in range(len(reads))]

    def _forward(self, reads: Sequence[Read]) -> list[np.ndarray]:
        spans = [SequenceSpan(read.memory.layers, len(read.memory.tokens), len(read.tokens)) for read in reads]
        rows = len(reads) if self._is_recurrent else 1
        tokens = [token for read in reads for token in read.tokens]
        positions = [span.start + offset for span in spans for offset in range(span.length)]
        inputs = {
            "input_ids": self._tensor(tokens).view(rows, -1),
            "position_ids": self._tensor(positions).view(rows, -1),
        }
        with ragged_attention(self._model, spans, self._windows):
            logits = self._in_rows(reads, inputs) if self._is_recurrent else self._in_one_row(reads, inputs)
        for read in reads:
            read.memory.tokens = read.memory.tokens + read.tokens
        return [scores.float().cpu().numpy() for scores in logits]

    def _in_one_row(self, reads: Sequence[Read], inputs: dict[str, Tensor]) -> Sequence[Tensor]:
        ends = itertools.accumulate(len(read.tokens) for read in reads)
        scored: list[int] = []
        for read, end in zip(reads, ends, strict=True):
            scored += range(end - read.scored, end)
        output = self._model(**inputs, use_cache=False, logits_to_keep=self._tensor(scored))
        return output.logits[0].split([read.scored for read in reads])

    def _in_rows(self, reads: Sequence[Read], inputs: dict[str, Tensor]) -> Sequence[Tensor]:
        cache = _StateCache(self._model.config, [read.memory.states for read in reads])
        output = self._model(**inputs, cache=cache, use_cache=True, logits_to_keep=max(read.scored for read in reads))
        for row, read in enumerate(reads):
            read.memory.states = cache.row(row)
        return [scores[-read.scored :] for scores, read in zip(output.logits, reads, strict=True)]

    def _tensor(self, numbers: list[int]) -> Tensor:
        return torch.tensor(numbers, device=self._model.device)


def _windows(config: Any) -> list[int | None]:
    """Return each layer's sliding window."""
    layer_types, _ = transformers.cache_utils.get_layer_types_and_kwargs(config)
    declared = getattr(config, "layer_types", None) or layer_types
    if unknown := set(declared) - _LAYER_TYPES:
        raise NotImplementedError(f"layers of the type {min(unknown)} cannot be batched")
    layers = zip(declared, config.per_layer_config, strict=False)
    return [layer.sliding_window if layer_type in _WINDOWED else None for layer_type, layer in layers]
