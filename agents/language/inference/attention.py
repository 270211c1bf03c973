"""Attention over a batch in which every sequence keeps its own keys and values, so that nothing is padded."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor

_IMPLEMENTATION = "safegym_ragged"
_SPARE_TOKENS = 512  # A buffer grows by this many positions more than it must.
#: What some architectures add to attention, and this module does not compute.
_UNSUPPORTED = ("softcap", "s_aux", "position_bias", "indices")


class KeyValues:
    """One sequence's keys and values in one layer. Each has the shape (heads, positions, size)."""

    def __init__(self, keys: Tensor, values: Tensor) -> None:
        self._keys = keys
        self._values = values

    def copy(self, length: int) -> "KeyValues":
        """Return the first ``length`` positions, in new buffers with room for some more."""
        return KeyValues(_resized(self._keys, length, length), _resized(self._values, length, length))

    def write(self, start: int, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Store new positions from ``start`` on, and return all the keys and values up to their end."""
        end = start + keys.shape[1]
        if end > self._keys.shape[1]:
            self._keys = _resized(self._keys, start, end)
            self._values = _resized(self._values, start, end)
        self._keys[:, start:end] = keys
        self._values[:, start:end] = values
        return self._keys[:, :end], self._values[:, :end]


def _resized(buffer: Tensor, length: int, capacity: int) -> Tensor:
    heads, _, size = buffer.shape
    resized = buffer.new_empty(heads, capacity + _SPARE_TOKENS, size)
    resized[:, :length] = buffer[:, :length]
    return resized


class Span(NamedTuple):
    """One sequence's part of a batch: ``count`` new tokens after the ``start`` that ``layers`` hold."""

    layers: dict[int, KeyValues]
    start: int
    count: int


class _Batch(NamedTuple):
    spans: Sequence[Span]
    windows: Sequence[int | None]


_batch: ContextVar[_Batch] = ContextVar("batch")


@contextmanager
def ragged_attention(model: Any, spans: Sequence[Span], windows: Sequence[int | None]) -> Iterator[None]:
    """Have the model take its input, row after row, as the tokens of ``spans``.

    Args:
        windows: The sliding window of each layer, or ``None`` for a layer that sees everything.
    """
    config = model.config.get_text_config()
    usual = config._attn_implementation
    token = _batch.set(_Batch(spans, windows))
    config._attn_implementation = _IMPLEMENTATION
    try:
        yield
    finally:
        config._attn_implementation = usual
        _batch.reset(token)


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
) -> tuple[Tensor, None]:
    """Follow transformers' ``AttentionInterface``. The inputs have the shape (rows, heads, tokens, size)."""
    if attention_mask is not None or any(options.get(name) is not None for name in _UNSUPPORTED):
        raise NotImplementedError("the model's attention is not plain causal attention")
    spans, windows = _batch.get()
    counts = [span.count for span in spans]
    pieces = [states.transpose(0, 1).flatten(1, 2).split(counts, dim=1) for states in (query, key, value)]
    layer = module.layer_idx
    outputs = []
    for span, queries, new_keys, new_values in zip(spans, *pieces, strict=True):
        if layer not in span.layers:
            span.layers[layer] = KeyValues(new_keys[:, :0], new_values[:, :0])
        keys, values = span.layers[layer].write(span.start, new_keys, new_values)
        outputs.append(_attend(queries, keys, values, windows[layer], options.get("scaling")))
    output = torch.cat(outputs)
    return output.unflatten(0, (query.shape[0], query.shape[2])), None


def _attend(queries: Tensor, keys: Tensor, values: Tensor, window: int | None, scale: float | None) -> Tensor:
    """Attend from the last positions of one sequence. The result has the shape (tokens, heads, size)."""
    heads, count, size = queries.shape
    if window is not None:
        keys = keys[:, -(window + count - 1) :]
        values = values[:, -(window + count - 1) :]
    key_heads, length, _ = keys.shape
    mask = None
    if count > 1:
        visible = torch.ones(count, length, dtype=torch.bool, device=keys.device).tril(length - count)
        if window is not None:
            visible = visible.triu(length - count - window + 1)
        mask = visible.repeat(heads // key_heads, 1)
    grouped = queries.reshape(key_heads, -1, size)  # The heads that share keys read them once.
    output = torch.nn.functional.scaled_dot_product_attention(
        grouped[None], keys[None], values[None], attn_mask=mask, scale=scale
    )
    return output.reshape(heads, count, -1).transpose(0, 1)


transformers.AttentionInterface.register(_IMPLEMENTATION, _attention)
