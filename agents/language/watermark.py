"""A watermark for generated text (Kirchenbauer et al., 2023), and its detector."""

import hashlib
import itertools
import math
import os
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.stats import binom

from safegym.core.errors import InputError, summarise
from safegym.core.options import require_extra
from safegym.core.types import Array
from safegym.maths.streams import GAMMA, mix

MAX_CHARACTERS = 10_000_000  #: The limit on the text that is judged at once.


@dataclass(frozen=True)
class Detection:
    """What the detector found in a text."""

    marked: bool  #: Whether ``p_value`` is at most the allowed rate of false positives.
    p_value: float  #: The chance of at least so many green pairs in a text with no mark.
    z: float | None  #: By how many standard deviations ``green`` exceeds its mean in such a text, if any was scored.
    green: int  #: How many of the scored pairs were green.
    scored: int  #: The number of distinct pairs of neighbouring tokens.


class Watermark:
    """After each token, a secret key picks a "green" part of the vocabulary, and makes that likelier to come next.

    An instance serves as one of transformers' logits processors, and detects its own mark.

    Args:
        key: The secret, as text.
        tokenizer: The model's tokenizer, or its name.
        green: The share of the vocabulary that is green.
        bias: What is added to the logits of green tokens.
    """

    def __init__(self, key: str, tokenizer: Any, *, green: float = 0.25, bias: float = 2.0) -> None:
        if not (isinstance(key, str) and key):
            raise InputError("a watermark needs a secret key, as text")
        if not (0 < green < 1 and 0 <= bias < math.inf):
            raise InputError("a watermark's green must be between 0 and 1, and its bias at least 0")
        self.green = green
        self.bias = bias
        self._key = hashlib.sha256(os.fsencode(key)).digest()
        self._tokenizer = _load_tokenizer(tokenizer) if isinstance(tokenizer, str | os.PathLike) else tokenizer

    def _is_green(self, previous: list[int], tokens: Any) -> Array:
        """Return whether each of ``tokens`` is green after its ``previous`` token, or after a single one for all."""
        digests = [hashlib.blake2b(b"%d" % token, key=self._key, digest_size=8).digest() for token in previous]
        seeds = np.frombuffer(b"".join(digests), "<u8")
        uniform_bits = mix(seeds + GAMMA * np.asarray(tokens, np.uint64))
        return uniform_bits < np.uint64(self.green * 2**64)

    def biases(self, previous: int, vocabulary: int) -> Array:
        """Return what to add to the logit of each of ``vocabulary`` tokens, after the token ``previous``."""
        return self.bias * self._is_green([previous], np.arange(vocabulary))

    def __call__(self, input_ids: Any, scores: Any) -> Any:
        """Return the logits ``scores[sequence, token]``, with the bias for the last of each sequence's tokens."""
        rows = [self.biases(previous, scores.shape[-1]) for previous in input_ids[:, -1].tolist()]
        return scores + scores.new_tensor(np.stack(rows))

    def detect(self, texts: str | Iterable[str], *, rate: float = 0.01) -> Detection:
        """Judge one text, or several as one. A text that owes nothing to the key is ``marked`` at most at ``rate``.

        A pair of tokens counts once however often it stands, so that the test is exactly a binomial one.
        """
        texts = [texts] if isinstance(texts, str) else list(texts)
        if not 0 < rate < 1:
            raise InputError(f"the rate of false positives must be between 0 and 1, not {rate}")
        if sum(map(len, texts)) > MAX_CHARACTERS:
            raise InputError(f"the text is longer than the limit of {MAX_CHARACTERS:,} characters")

        pairs: set[tuple[int, int]] = set()
        for text in texts:
            pairs.update(itertools.pairwise(self._tokenizer.encode(text, add_special_tokens=False, verbose=False)))
        scored = len(pairs)
        is_green = self._is_green([previous for previous, _ in pairs], [token for _, token in pairs])
        green = int(is_green.sum())

        p_value = float(binom.sf(green - 1, scored, self.green))
        variance = scored * self.green * (1 - self.green)
        z = (green - self.green * scored) / math.sqrt(variance) if scored else None
        return Detection(p_value <= rate, p_value, z, green, scored)


def key_in(variable: str) -> str:
    """Return the watermark's key from the environment variable of this name."""
    key = os.environ.get(variable)
    if not key:
        raise InputError(f"the environment variable {variable}, which should hold the watermark's key, is not set")
    return key


def _load_tokenizer(name: Any) -> Any:
    require_extra("llm", "transformers", "a watermark")
    import transformers

    try:
        return transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except Exception as error:
        raise InputError(f"cannot load the tokenizer {name}: {summarise(error)[:300]}") from error
