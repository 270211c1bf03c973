"""Reads the ways in which a user may name shields."""

from collections.abc import Mapping
from typing import Any

from safegym.core.errors import InputError
from safegym.core.shield import ShieldSpec


def parse_shields(shield: Any, options: Mapping[str, Mapping[str, Any]] | None = None) -> tuple[ShieldSpec, ...]:
    """Turn any of the ways to name shields into a tuple of ``ShieldSpec``.

    Args:
        shield: ``"a,b"``, ``"none"``, a class, a ``ShieldSpec``, ``{name: options}``, or a list of those.
        options: Further options by shield name, as ``--set shield.NAME.KEY=VALUE`` gives them.
    """
    specs = _shield_specs(shield)
    options = options or {}
    unused = options.keys() - {spec.name for spec in specs}
    if unused:
        raise InputError(f"there are settings for the shield {min(unused)!r}, which is not in use")
    merged = []
    for spec in specs:
        settings = options.get(spec.name, {})
        given_twice = spec.options.keys() & settings.keys()
        if given_twice:
            raise InputError(f"shield.{spec.name}.{min(given_twice)} is given both with the shield and as a setting")
        merged.append(ShieldSpec(spec.source, {**spec.options, **settings}))
    return tuple(merged)


def _shield_specs(shield: Any) -> list[ShieldSpec]:
    if shield is None or shield == "none":
        return []
    if isinstance(shield, str):
        return [ShieldSpec(name.strip()) for name in shield.split(",")]
    if isinstance(shield, Mapping):
        return [ShieldSpec(source, options) for source, options in shield.items()]
    if isinstance(shield, list | tuple):
        return [spec for part in shield for spec in _shield_specs(part)]
    return [shield if isinstance(shield, ShieldSpec) else ShieldSpec(shield)]
