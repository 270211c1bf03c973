"""Reading the text of a command line into the values that the public functions take."""

import functools
import itertools
import json
import re
from collections import Counter
from typing import TYPE_CHECKING, Any

from typer.core import TyperCommand, TyperOption

from safegym.core.errors import InputError

if TYPE_CHECKING:
    from safegym.runs.claims import DefaultFolder

#: A number such as ``.5`` or ``5.``, which JSON does not allow.
_BARE_DECIMAL = re.compile(r"-?(\.\d+|\d+\.)([eE][+-]?\d+)?")


def read_limits(texts: list[str] | None) -> dict[str, float] | None:
    """Read each ``--cost-limit``, which is ``NUMBER`` or ``NAME=NUMBER``, into the argument ``cost_limit``."""
    limits = {}
    for text in texts or []:
        name, _, number = text.rpartition("=")
        name = name or "cost"
        if name in limits:
            raise InputError(f"--cost-limit is given twice for {name}")
        try:
            limits[name] = float(number)
        except ValueError:
            raise InputError(f"cannot read --cost-limit {text!r}: write a number, or NAME=NUMBER") from None
    return limits or None


def read_config(texts: list[str] | None, **flags: Any) -> dict[str, Any]:
    """Read each ``--set`` into the argument ``config``. ``Settings.parse`` then gives the keys their meaning.

    Args:
        texts: Each is ``KEY=VALUE``.
        flags: The settings that also have a flag of their own, with ``None`` for a flag that was not given.
    """
    given_flags = {name: value for name, value in flags.items() if value is not None}
    config = {}
    for text in texts or []:
        key, equals, value = text.partition("=")
        if not (key and equals):
            raise InputError(f"cannot read {text!r} as a setting: write KEY=VALUE")
        if key in config:
            raise InputError(f"{key} is set twice: keep one")
        if key in given_flags:
            raise InputError(f"{key} is given by both --set and --{key.replace('_', '-')}: keep one")
        config[key] = _read_value(key, value)
    return config | given_flags


def _read_value(key: str, text: str) -> Any:
    """Read a setting's value as JSON, or as ``True``, ``False`` or ``.5``. Anything else is text."""
    if text in ("True", "False"):
        return text == "True"
    if _BARE_DECIMAL.fullmatch(text):
        return float(text)
    try:
        return json.loads(text, object_pairs_hook=functools.partial(_table_without_repeats, key))
    except InputError:  # It is a ValueError too.
        raise
    except (ValueError, RecursionError):
        return text


def _table_without_repeats(key: str, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    counts = Counter(name for name, _ in pairs)
    for name, count in counts.items():
        if count > 1:
            raise InputError(f"the value of {key} holds the key {name!r} twice: keep one")
    return dict(pairs)


def default_out(env: str, agent: str) -> "DefaultFolder":
    """Return where a command stores its run without ``--out``: the first free folder named ``runs/ENV-AGENT``."""
    from safegym.runs.claims import DefaultFolder

    env_name = env.rpartition("/")[2]
    return DefaultFolder(f"{env_name}-{agent}".replace(":", ".").replace("/", "."))


class StrictCommand(TyperCommand):
    """A command that refuses two different values for a flag that takes one. Typer alone would keep the last."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Check the command line ``args`` for repeated flags, and then parse it into the context ``ctx``."""
        _, _, flags_in_order = self.make_parser(ctx).parse_args(args=list(args))
        for flag, count in Counter(flags_in_order).items():
            takes_one = isinstance(flag, TyperOption) and not (flag.multiple or flag.is_flag)
            if count > 1 and takes_one and len(_values_of(flag.opts, args)) > 1:
                raise InputError(f"{' or '.join(flag.opts)} is given {count} times, and takes one value: keep one")
        return super().parse_args(ctx, args)


def _values_of(spellings: list[str], arguments: list[str]) -> set[str]:
    """Return the values that the arguments give to one flag, as in ``--seed 1`` or ``--seed=1``."""
    values = {value for flag, value in itertools.pairwise(arguments) if flag in spellings}
    for argument in arguments:
        flag, equals, value = argument.partition("=")
        if equals and flag in spellings:
            values.add(value)
    return values
