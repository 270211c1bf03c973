"""The settings of a job, sorted by whom they are for."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from safegym.core.errors import InputError


@dataclass(frozen=True)
class Settings:
    """A flat config sorted by owner: ``KEY`` (the agent's), ``env.KEY``, ``shield.NAME.KEY`` and ``attack.KEY``."""

    agent: dict[str, Any] = field(default_factory=dict)
    env: dict[str, Any] = field(default_factory=dict)
    shields: dict[str, dict[str, Any]] = field(default_factory=dict)
    attack: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def parse(cls, config: Mapping[str, Any] | None) -> "Settings":
        settings = cls()
        for key, value in (config or {}).items():
            owner, dot, rest = key.partition(".")
            if not dot:
                settings.agent[key] = value
            elif key == "env.reset_options" and isinstance(value, Mapping) and value:
                # One by one, so that each takes the place of just that option of a stored run.
                settings.env.update({f"{rest}.{name}": entry for name, entry in value.items()})
            elif owner == "env":
                settings.env[rest] = value
            elif owner == "attack":
                settings.attack[rest] = value
            elif owner == "shield" and "." in rest:
                shield, _, option = rest.rpartition(".")
                settings.shields.setdefault(shield, {})[option] = value
            else:
                raise InputError(f"setting {key!r} has no owner: write KEY, env.KEY, shield.NAME.KEY or attack.KEY")
        return settings

    def env_options(self, attack: Any) -> dict[str, Any]:
        """The environment's, among which is the attack with its own."""
        if attack is not None and self.env.get("attack", attack) != attack:
            raise InputError("both --attack and the setting env.attack name an attack: keep one")
        attack = self.env.get("attack") if attack is None else attack
        if not self.attack:
            return self.env if attack is None else self.env | {"attack": attack}
        if attack in (None, "none") or isinstance(attack, Mapping):
            raise InputError(f"the setting attack.{next(iter(self.attack))} needs an attack: give --attack NAME")
        return self.env | {"attack": {attack: self.attack}}
