"""A model's cache of its last input, of which the next input reuses the start."""

from typing import Any


class Prefix:
    def __init__(self) -> None:
        self.tokens: list[int] = []
        self.cache: Any = None

    @property
    def rewinds(self) -> bool:
        """A cache with a sliding window cannot take back what it has read."""
        return self.cache is not None and not any(self.cache.is_sliding)

    def share(self, tokens: list[int]) -> int:
        """Cut the cache back to the start that it shares with ``tokens``, and return how long that is."""
        pairs = enumerate(zip(self.tokens, tokens, strict=False))
        shared = next((at for at, (old, new) in pairs if old != new), min(len(self.tokens), len(tokens)))
        if shared < len(self.tokens):
            if shared and self.rewinds:
                self.cache.crop(shared - len(self.tokens))
            else:
                shared, self.cache = 0, None
        self.tokens = self.tokens[:shared]
        return shared
