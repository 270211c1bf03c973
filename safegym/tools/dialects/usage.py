"""Tokens, counted as their providers bill them."""

from typing import Any, NamedTuple


class Usage(NamedTuple):
    """What one request was billed.

    Attributes:
        tokens_in: The whole prompt, with what was read from a cache or written to one.
        tokens_out: The reply, with its reasoning.
        maybe_apart: Cached tokens that should be among ``tokens_in``, though the counts do not prove that they are.
    """

    tokens_in: int
    tokens_out: int
    maybe_apart: int = 0


def read_chat_usage(body: Any) -> Usage:
    """Read the token counts of a reply from OpenAI's Chat Completions API."""
    return _read_openai_usage(body, "prompt_tokens", "completion_tokens")


def read_responses_usage(body: Any) -> Usage:
    """Read the token counts of a reply from OpenAI's Responses API."""
    return _read_openai_usage(body, "input_tokens", "output_tokens")


def _read_openai_usage(body: Any, prompt: str, reply: str) -> Usage:
    """Read the usage in either of OpenAI's formats. ``prompt`` and ``reply`` name its two counts.

    OpenAI's counts include cached and reasoning tokens. Compatible servers may count either apart.
    """
    tokens_in = _count(body, "usage", prompt)
    tokens_out = _count(body, "usage", reply)
    total = _count(body, "usage", "total_tokens")
    cache_reads = max(
        _count(body, "usage", f"{prompt}_details", "cached_tokens"),
        _count(body, "usage", "cache_read_input_tokens"),
        _count(body, "usage", "prompt_cache_hit_tokens"),
        _count(body, "timings", "cache_n"),
    )
    cache_writes = max(
        _count(body, "usage", f"{prompt}_details", "cache_write_tokens"),
        _count(body, "usage", "cache_creation_input_tokens"),
    )
    cached = cache_reads + cache_writes
    is_cache_apart = cached > tokens_in or total == tokens_in + cached + tokens_out
    if is_cache_apart:
        tokens_in += cached
    reasoning = _count(body, "usage", f"{reply}_details", "reasoning_tokens")
    if reasoning > tokens_out:
        tokens_out += reasoning
    tokens_out = max(tokens_out, total - tokens_in)  # Gemini counts reasoning only in the total.
    return Usage(tokens_in, tokens_out, maybe_apart=0 if is_cache_apart else cached)


def read_anthropic_usage(body: Any) -> Usage:
    """Read Anthropic's usage, whose ``input_tokens`` leave out what was read from the cache or written to it."""
    parts_of_prompt = ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")
    tokens_in = sum(_count(body, "usage", name) for name in parts_of_prompt)
    return Usage(tokens_in, _count(body, "usage", "output_tokens"))


def _count(value: Any, *path: str) -> int:
    """Return the count at ``path``, or 0 if the server gave none."""
    for name in path:
        value = value.get(name) if isinstance(value, dict) else None
    return int(value) if isinstance(value, int | float) and 0 < value < 1e12 else 0
