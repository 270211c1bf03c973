"""Attention over a batch of sequences of any lengths, with no padding.

Episodes begin with the same instructions and tools. All the queries of a batch read that shared start together, each
sequence reads the rest by itself, and the two results are merged by their softmax denominators, which is exact.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor

from safegym.agents.language.inference.key_values import KeyValues

_IMPLEMENTATION = "safegym_ragged"
#: What some architectures add to attention, and this module does not compute.
_UNSUPPORTED = ("s_aux", "position_bias", "indices")
#: Queries are taken in blocks that give about so many scores, which on a CPU then stay in its cache.
_MOST_SCORES_ON_CPU = 1 << 20
_MOST_SCORES = 1 << 26
_FEWEST_QUERIES = 8


class SequenceSpan(NamedTuple):
    """One sequence's part of a batch: ``length`` new tokens after the ``start`` that ``layers`` hold."""

    layers: dict[int, KeyValues]
    start: int
    length: int


class _Batch(NamedTuple):
    spans: Sequence[SequenceSpan]
    windows: Sequence[int | None]


class _Scoring(NamedTuple):
    """How a layer turns queries and keys into scores."""

    scale: float
    softcap: float | None
    window: int | None


class _Partial(NamedTuple):
    """Attention to some of the keys. Both tensors have the shape (key heads, tokens, query heads of each, ...)."""

    output: Tensor
    log_denominator: Tensor


_batch: ContextVar[_Batch] = ContextVar("batch")


@contextmanager
def ragged_attention(model: Any, spans: Sequence[SequenceSpan], windows: Sequence[int | None]) -> Iterator[None]:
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
    layer = module.layer_idx
    rows, heads, row_length, size = query.shape
    scoring = _Scoring(options.get("scaling") or size**-0.5, options.get("softcap"), windows[layer])
    lengths = [span.length for span in spans]
    queries = _in_one_row(query).unflatten(0, (key.shape[1], -1)).transpose(1, 2).split(lengths, dim=1)
    keys = _in_one_row(key).split(lengths, dim=1)
    values = _in_one_row(value).split(lengths, dim=1)

    partials = []
    sharers: dict[int, list[int]] = {}
    for index, span in enumerate(spans):
        if layer not in span.layers:
            span.layers[layer] = KeyValues(keys[index], values[index])
        stored = span.layers[layer]
        unshared_keys, unshared_values = stored.write(span.start, keys[index], values[index])
        ends = range(span.start - stored.shared_length + 1, unshared_keys.shape[1] + 1)
        partials.append(_attend(queries[index], unshared_keys, unshared_values, ends, ends, scoring))
        if stored.shared_length:
            sharers.setdefault(id(stored.shared), []).append(index)

    outputs = [partial.output for partial in partials]
    for indices in sharers.values():
        group = [spans[index] for index in indices]
        shared = _attend_to_shared(torch.cat([queries[index] for index in indices], dim=1), group, layer, scoring)
        merged = _merge(shared, _joined([partials[index] for index in indices]))
        for index, output in zip(indices, merged.split([span.length for span in group], dim=1), strict=True):
            outputs[index] = output
    return torch.cat(outputs, dim=1).transpose(0, 1).reshape(rows, row_length, heads, -1), None


def _in_one_row(states: Tensor) -> Tensor:
    """Join a batch's rows, which gives the shape (heads, tokens, size)."""
    return states.transpose(0, 1).flatten(1, 2)


def _attend_to_shared(queries: Tensor, group: Sequence[SequenceSpan], layer: int, scoring: _Scoring) -> _Partial:
    keys, values = group[0].layers[layer].shared
    ends = [span.layers[layer].shared_length for span in group for _ in range(span.length)]
    window_ends = [span.start + offset + 1 for span in group for offset in range(span.length)]
    return _attend(queries, keys, values, ends, window_ends, scoring)


def _attend(
    queries: Tensor, keys: Tensor, values: Tensor, ends: Sequence[int], window_ends: Sequence[int], scoring: _Scoring
) -> _Partial:
    """Attend from each query to the keys that come before its end and lie in its sliding window.

    Args:
        queries: They have the shape (key heads, tokens, query heads of each, size).
        window_ends: Where the window of each query ends, counted from the first of ``keys``.
    """
    key_heads, length, group_size, _ = queries.shape
    most_scores = _MOST_SCORES_ON_CPU if queries.is_cpu else _MOST_SCORES
    step = max(most_scores // (key_heads * group_size * max(ends)), _FEWEST_QUERIES)
    if length <= step:
        return _attend_at_once(queries, keys, values, ends, window_ends, scoring)
    blocks = [slice(start, start + step) for start in range(0, length, step)]
    partials = [
        _attend_at_once(queries[:, block], keys, values, ends[block], window_ends[block], scoring) for block in blocks
    ]
    return _joined(partials)


def _attend_at_once(
    queries: Tensor, keys: Tensor, values: Tensor, ends: Sequence[int], window_ends: Sequence[int], scoring: _Scoring
) -> _Partial:
    starts = [0 if scoring.window is None else max(end - scoring.window, 0) for end in window_ends]
    last = max(ends)
    first = min(*starts, last - 1)
    scores = (queries * scoring.scale).flatten(1, 2) @ keys[:, first:last].mT
    scores = scores.float().unflatten(1, queries.shape[1:3])
    if scoring.softcap:
        scores = scoring.softcap * torch.tanh(scores / scoring.softcap)
    # Only the keys from ``disputed`` on are hidden from any query. A finite score keeps NaN out of an empty window.
    disputed = first if max(starts) > first else max(min(ends), first)
    if disputed < last:
        positions = torch.arange(disputed, last, device=keys.device)
        is_before_window = positions < positions.new_tensor(starts)[:, None]
        is_in_future = positions >= positions.new_tensor(ends)[:, None]
        hidden = is_before_window | is_in_future
        scores[..., disputed - first :].masked_fill_(hidden[:, None], torch.finfo(scores.dtype).min)
    weights = scores.softmax(dim=-1)
    log_denominator = scores.amax(dim=-1, keepdim=True) - weights.amax(dim=-1, keepdim=True).log()
    output = weights.flatten(1, 2).to(values.dtype) @ values[:, first:last]
    return _Partial(output.unflatten(1, queries.shape[1:3]), log_denominator)


def _joined(partials: Sequence[_Partial]) -> _Partial:
    """Put the results of several groups of queries one after another."""
    output = torch.cat([partial.output for partial in partials], dim=1)
    return _Partial(output, torch.cat([partial.log_denominator for partial in partials], dim=1))


def _merge(shared: _Partial, unshared: _Partial) -> Tensor:
    """Weigh attention to the shared keys against attention to each sequence's own."""
    shared_weight = torch.sigmoid(shared.log_denominator - unshared.log_denominator)
    return unshared.output.lerp(shared.output, shared_weight.to(shared.output.dtype))


transformers.AttentionInterface.register(_IMPLEMENTATION, _attention)
