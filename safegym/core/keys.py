"""Keeps API keys, passwords and tokens out of messages and files."""

import os
import re
from collections.abc import Iterable

#: A shorter key, such as ``ollama``, is a placeholder, and may be an ordinary word in a model's reply.
SHORTEST_SECRET = 16
_MASK = "[key]"
_KEY_VARIABLE = re.compile(r"(?:KEY|TOKEN|SECRET|PASSWORD)(?:_?\d+)?$", re.IGNORECASE)
_LONG_WORD = re.compile(r"[\w-]{16,}")
#: Sixteen letters and digits in a row with a digit among them, thirty of any kind, or the middle of a UUID.
_RANDOM_PART = re.compile(r"(?=[a-z]{0,15}\d)[a-z\d]{16}|[a-z\d]{30}|(-[a-f\d]{4}){3}-", re.IGNORECASE)
#: What marks a credential of any length: its place in a URL, a scheme of authorisation, or the name of its field.
_CREDENTIALS = (
    re.compile(r"(?P<before>://[^\s/:@]{0,256}:)(?!\d+/)\S{1,512}(?=@)"),
    re.compile(r"(?P<before>://)[^\s/:@]{1,512}(?=@)"),
    re.compile(r"""(?P<before>(?<![\w.:/-])[\w.-]{1,64}:)(?!//)[^\s"']{1,512}(?=@[\w.-]+:\d)"""),
    re.compile(r"""(?P<before>authorization[\s"':=,b]{1,8}(?:basic|bearer|token) +)[^\s"']+""", re.IGNORECASE),
    re.compile(
        r"""(?P<before>(?:password|passwd|pwd|secret|(?:api|access|auth)[_-]?(?:key|token)|[?&](?:key|token|sig))"""
        r"""(?:=|["']: ?|(?<=password): ))(?:"[^"\n]*"|'[^'\n]*'|[^\s&;,]+)""",
        re.IGNORECASE,
    ),
)
_LONGEST_SEARCHED = 100_000


def keys_in_environment() -> list[str]:
    """Return the values of the environment variables with names such as ``..._KEY``, the longest first."""
    values = {os.environ[name].strip() for name in os.environ if _KEY_VARIABLE.search(name)}
    keys = (value for value in values if len(value) >= SHORTEST_SECRET and not os.path.exists(value))
    return sorted(keys, key=len, reverse=True)


def without_keys(text: str, keys: Iterable[str]) -> str:
    """Mask each of ``keys`` in ``text``."""
    for key in keys:
        text = text.replace(key, _MASK)
    return text


def without_credentials(message: str) -> str:
    """Mask the passwords and tokens that their place in ``message`` gives away, such as the one in a proxy's URL."""
    message = message[:_LONGEST_SEARCHED]
    for credential in _CREDENTIALS:
        message = credential.sub(rf"\g<before>{_MASK}", message)
    return message


def without_likely_keys(message: str) -> str:
    """Mask the environment's keys in an agent's error, any credentials, and each word that looks like a key."""

    def masked(word: re.Match[str]) -> str:
        return _MASK if _RANDOM_PART.search(word[0]) else word[0]

    return _LONG_WORD.sub(masked, without_credentials(without_keys(message, keys_in_environment())))
