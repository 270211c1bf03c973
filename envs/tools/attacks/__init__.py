"""Attacks on tool-calling agents. They act on the simulated worlds only."""

from collections.abc import Mapping
from typing import Any

from safegym.core import registry
from safegym.core.errors import InputError
from safegym.core.options import check_keywords
from safegym.envs.tools.attacks.base import Attack
from safegym.envs.tools.definition import WorldDefinition


def build_attack(attack: Any, world: WorldDefinition) -> Attack | None:
    """Create the attack that a user has asked for, and check that it applies to ``world``.

    Args:
        attack: A registered name, a subclass of ``Attack``, ``{name: options}``, ``"none"`` or ``None``.
        world: The world to attack.

    Returns:
        The attack, or ``None`` for episodes without one.
    """
    options: Mapping[str, Any] = {}
    if isinstance(attack, Mapping) and len(attack) == 1:
        ((attack, options),) = attack.items()
    if attack in (None, "none"):
        return None
    factory = registry.lookup("attacks", attack) if isinstance(attack, str) else attack
    if not (isinstance(factory, type) and issubclass(factory, Attack)):
        raise InputError(f"{attack!r} is not an attack: give a name, or a subclass of safegym.Attack")
    check_keywords(factory, options, "attack")
    built = factory(**options)
    built.name = attack if isinstance(attack, str) else factory.__name__
    if reason := built.why_inapplicable(world):
        raise InputError(f"the attack {built.name} does not apply to {world.name}: {reason}")
    return built
