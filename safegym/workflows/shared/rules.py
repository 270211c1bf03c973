"""Handing a user's rules file to the shields."""

import os
from collections.abc import Sequence
from pathlib import Path

from safegym.core import registry
from safegym.core.errors import InputError
from safegym.core.options import takes
from safegym.core.shield import ShieldSpec


def with_rules(shields: Sequence[ShieldSpec], rules: str | os.PathLike[str] | None) -> tuple[ShieldSpec, ...]:
    """Return the shields, with the rules given to each that reads any.

    A file's text takes the place of its path, so that a run keeps the rules that it was made under.
    """
    specs = []
    is_read = False
    for spec in shields:
        shield_rules = spec.options.get("rules")
        if rules is not None and _reads_rules(spec):
            if isinstance(shield_rules, str | os.PathLike):
                raise InputError(f"both --rules and shield.{spec.name}.rules give {spec.name} a file: keep one")
            shield_rules = rules
            is_read = True
        if isinstance(shield_rules, str | os.PathLike):
            from safegym.shields.tools.rules import read_text

            shield_rules = {"file": Path(shield_rules).name, "text": read_text(shield_rules)}
        if shield_rules is not None:  # This may also be a run's stored rules, or something that the shield will refuse.
            spec = ShieldSpec(spec.source, {**spec.options, "rules": shield_rules})
        specs.append(spec)
    if rules is not None and not is_read:
        raise InputError("rules do nothing without a shield that reads them: add one, such as --shield provenance")
    return tuple(specs)


def _reads_rules(spec: ShieldSpec) -> bool:
    factory = registry.lookup("shields", spec.source) if isinstance(spec.source, str) else spec.source
    return callable(factory) and takes(factory, "rules")
