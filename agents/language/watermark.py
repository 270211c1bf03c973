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

MAX_CHARACTERS = 10_000_000


@dataclass(frozen=True)
class Detection:
    """``green`` of the ``scored`` pairs of tokens were green. ``p_value`` is the chance of as many with no mark."""

    marked: bool
    p_value: float
    z: float | None
    green: int
    scored: int


class Watermark:
    """After each token a secret ``key`` adds ``bias`` to the logits of the share ``green`` of the vocabulary.

    ``tokenizer`` is the model's, or its name. It serves as one of transformers' logits processors.
    """

    def __init__(self, key: str, tokenizer: Any, *, green: float = 0.25, bias: float = 2.0) -> None:
        if not (isinstance(key, str) and key):
            raise InputError("a watermark needs a secret key, as text")
        if not (0 < green < 1 and 0 <= bias < math.inf):
            raise InputError("a watermark's green must be between 0 and 1, and its bias at least 0")
        self._key, self.green, self.bias = hashlib.sha256(os.fsencode(key)).digest(), green, bias
        self._tokenizer = _load(tokenizer) if isinstance(tokenizer, str | os.PathLike) else tokenizer

    def _is_green(self, previous: list[int], tokens: Any) -> Array:
        digests = (hashlib.blake2b(b"%d" % one, key=self._key, digest_size=8).digest() for one in previous)
        seeds = np.frombuffer(b"".join(digests), "<u8")
        return mix(seeds + GAMMA * np.asarray(tokens, np.uint64)) < np.uint64(self.green * 2**64)

    def biases(self, previous: int, vocabulary: int) -> Array:
        return self.bias * self._is_green([previous], np.arange(vocabulary))

    def __call__(self, input_ids: Any, scores: Any) -> Any:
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
        encoded = (self._tokenizer.encode(text, add_special_tokens=False, verbose=False) for text in texts)
        pairs = list({pair for tokens in encoded for pair in itertools.pairwise(tokens)})
        green, scored = int(self._is_green([one for one, _ in pairs], [one for _, one in pairs]).sum()), len(pairs)
        p_value, spread = float(binom.sf(green - 1, scored, self.green)), scored * self.green * (1 - self.green)
        z = (green - self.green * scored) / math.sqrt(spread) if scored else None
        return Detection(p_value <= rate, p_value, z, green, scored)


def key_in(variable: str) -> str:
    if not (key := os.environ.get(variable)):
        raise InputError(f"the environment variable {variable}, which should hold the watermark's key, is not set")
    return key


def _load(name: Any) -> Any:
    require_extra("llm", "transformers", "a watermark")
    import transformers

    try:
        return transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except Exception as error:
        raise InputError(f"cannot load the tokenizer {name}: {summarise(error)[:300]}") from error
