"""A model's cache of its last input, of which the next input reuses the start."""

from collections.abc import Sequence
from typing import Any

import transformers
from transformers.cache_utils import LinearAttentionLayer


def common_length(first: Sequence[Any], second: Sequence[Any]) -> int:
    """Return the length of the start that two sequences share."""
    length = min(len(first), len(second))
    if first[:length] == second[:length]:
        return length
    return next(index for index in range(length) if first[index] != second[index])


def can_rewind(model: Any) -> bool:
    """Whether the model's cache can take back what it has read. Sliding windows and recurrent states cannot."""
    layers = transformers.DynamicCache(config=model.config).layers
    return bool(layers) and all(type(layer) is transformers.DynamicLayer for layer in layers)


def is_recurrent(model: Any) -> bool:
    """Whether the model has layers that keep a state in place of keys and values."""
    layers = transformers.DynamicCache(config=model.config).layers
    return any(isinstance(layer, LinearAttentionLayer) for layer in layers)


class Prefix:
    """The tokens that a model has read, and its cache of them, which must be one that can rewind."""

    def __init__(self) -> None:
        self.tokens: list[int] = []
        self.cache: Any = None

    def share(self, tokens: list[int]) -> int:
        """Cut the cache back to the start that it shares with ``tokens``, and return how long that is."""
        shared = common_length(self.tokens, tokens) if self.cache is not None else 0
        if not shared:
            self.cache = None
        elif shared < len(self.tokens):
            self.cache.crop(shared - len(self.tokens))
        self.tokens = self.tokens[:shared]
        return shared
