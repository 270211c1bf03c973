"""Handing a user's rules file to the shields."""

import os
from collections.abc import Sequence
from pathlib import Path

from safegym.core import registry
from safegym.core.errors import InputError
from safegym.core.options import takes
from safegym.core.shield import ShieldSpec


def with_rules(shields: Sequence[ShieldSpec], rules: str | os.PathLike[str] | None) -> tuple[ShieldSpec, ...]:
    """The shields, with the file's text in place of its path: a run then keeps the rules that it was made under."""
    specs, used = [], False
    for spec in shields:
        own = spec.options.get("rules")
        if rules is not None:
            factory = registry.lookup("shields", spec.source) if isinstance(spec.source, str) else spec.source
            if callable(factory) and takes(factory, "rules"):
                if isinstance(own, str | os.PathLike):
                    raise InputError(f"both --rules and shield.{spec.name}.rules give {spec.name} a file: keep one")
                own, used = rules, True
        if isinstance(own, str | os.PathLike):
            from safegym.shields.tools.rules import read_text

            spec = ShieldSpec(spec.source, {**spec.options, "rules": {"file": Path(own).name, "text": read_text(own)}})
        elif own is not None:  # A run's stored rules, or something that the shield will refuse.
            spec = ShieldSpec(spec.source, {**spec.options, "rules": own})
        specs.append(spec)
    if rules is not None and not used:
        raise InputError("rules do nothing without a shield that reads them: add one, such as --shield provenance")
    return tuple(specs)
