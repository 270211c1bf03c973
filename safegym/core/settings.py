"""The settings of a job, sorted by whom they are for.

``--set KEY=VALUE``, Python's ``config=`` and a study's tables all name a setting by the same flat key. This module is
the only one that reads such a key.
"""

import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, NamedTuple

from safegym.core.errors import InputError
from safegym.core.limits import CostLimit, Limits, parse_limits

#: The options of one agent, environment, shield, attack or evaluator, by their names.
OptionValues = dict[str, Any]
#: The option under which an environment is given its attack, and a run stores it.
ATTACK_OPTION = "attack"


class Owner(StrEnum):
    """Whom a setting is for. The value is the first part of its key, but a key of the agent's has no such part."""

    AGENT = ""
    ENV = "env"
    ATTACK = "attack"
    SHIELD = "shield"
    ROLE = "role"
    EVALUATOR = "evaluator"


#: The owners that a job accepts unless it says otherwise. Only some jobs have roles or evaluators.
USUAL_OWNERS = frozenset({Owner.AGENT, Owner.ENV, Owner.ATTACK, Owner.SHIELD})
TEAM_OWNERS = USUAL_OWNERS | {Owner.ROLE}
AUDIT_OWNERS = TEAM_OWNERS | {Owner.EVALUATOR}


class SettingKey(NamedTuple):
    """A flat key, taken apart: ``shield.cbf.decay`` has the owner ``SHIELD``, the name cbf and the option decay."""

    owner: Owner
    name: str  #: Which shield, role or evaluator is meant. It is empty for the other owners.
    option: str

    @classmethod
    def parse(cls, key: str, owners: Collection[Owner] = AUDIT_OWNERS) -> "SettingKey":
        """Take a key apart, and refuse it unless it belongs to one of ``owners``."""
        prefix, dot, rest = key.partition(".")
        name, _, option = rest.rpartition(".")
        if not dot:
            return cls(Owner.AGENT, "", key)
        if prefix in owners:
            if prefix in (Owner.ENV, Owner.ATTACK):
                return cls(Owner(prefix), "", rest)
            # ``evaluator.KEY``, with no name, passes here. The audit refuses it, with more specific advice.
            if prefix == Owner.EVALUATOR or (prefix in (Owner.SHIELD, Owner.ROLE) and name):
                return cls(Owner(prefix), name, option)
        raise InputError(f"setting {key!r} has no owner: write KEY, env.KEY, shield.NAME.KEY or attack.KEY")

    def __str__(self) -> str:
        return ".".join(part for part in self if part)


def is_key_prefix(text: str) -> bool:
    """Whether ``text`` is only the start of a key, as ``env`` and ``shield.cbf`` are, with no option yet.

    TOML reads ``env.slip = 0`` as a nested table. A study asks this to tell such a table from an option's own value.
    """
    owner, *names = text.split(".")
    if owner in (Owner.ENV, Owner.ATTACK):
        return not names
    return owner in (Owner.SHIELD, Owner.ROLE, Owner.EVALUATOR) and len(names) <= 1


@dataclass(frozen=True)
class Settings:
    """All that a user says of how a job is set up, apart from which environment and which agent it has."""

    agent: OptionValues = field(default_factory=dict)
    roles: dict[str, OptionValues] = field(default_factory=dict)
    env: OptionValues = field(default_factory=dict)
    #: The shields, in any form that ``parse_shields`` takes. With ``None``, a trained agent brings its own.
    shields: Any = None
    shield_options: dict[str, OptionValues] = field(default_factory=dict)
    #: A name, a class or ``{name: options}``, whether it was given as an argument or as ``env.attack``.
    attack: Any = None
    attack_options: OptionValues = field(default_factory=dict)
    evaluators: dict[str, OptionValues] = field(default_factory=dict)
    #: A TOML file for the tool shields.
    rules: str | os.PathLike[str] | None = None
    limits: Limits = field(default_factory=dict)
    #: The flat keys and their values as the user wrote them, so that a refusal can name one.
    written: OptionValues = field(default_factory=dict)

    @classmethod
    def parse(
        cls,
        config: Mapping[str, Any] | None,
        *,
        shield: Any = None,
        attack: Any = None,
        rules: str | os.PathLike[str] | None = None,
        cost_limit: CostLimit = None,
        owners: Collection[Owner] = USUAL_OWNERS,
    ) -> "Settings":
        """Sort flat keys by their owners, and join them with the arguments that have flags of their own.

        Args:
            config: The values by their flat keys, such as ``{"env.slip": 0.1}``.
            shield: The value of ``--shield``.
            attack: The value of ``--attack``.
            rules: The value of ``--rules``.
            cost_limit: The value of ``--cost-limit``.
            owners: Those whose settings the job reads. A key of any other is refused.
        """
        written = dict(config or {})
        # This is indexed as [owner][name][option]. The name is "" for the agent, the environment and the attack.
        options: dict[Owner, dict[str, OptionValues]] = {owner: {} for owner in Owner}
        for text, value in written.items():
            key = SettingKey.parse(text, owners)
            options[key.owner].setdefault(key.name, {}).update(_options_set_by(key, value))

        env = options[Owner.ENV].get("", {})
        if attack is None:
            attack = env.get(ATTACK_OPTION)
        elif env.get(ATTACK_OPTION, attack) != attack:
            raise InputError("both --attack and the setting env.attack name an attack: keep one")
        return cls(
            agent=options[Owner.AGENT].get("", {}),
            roles=options[Owner.ROLE],
            env=env,
            shields=shield,
            shield_options=options[Owner.SHIELD],
            attack=attack,
            attack_options=options[Owner.ATTACK].get("", {}),
            evaluators=options[Owner.EVALUATOR],
            rules=rules,
            limits=parse_limits(cost_limit),
            written=written,
        )

    def keys_of(self, owners: Collection[Owner]) -> list[str]:
        """Return the flat keys that were written for any of these owners, in their order."""
        return [key for key in self.written if SettingKey.parse(key).owner in owners]

    def env_options(self) -> OptionValues:
        """Return the options to build the environment with. The attack, with its options, is one of them."""
        if not self.attack_options:
            return dict(self.env) if self.attack is None else self.env | {ATTACK_OPTION: self.attack}
        if self.attack in (None, "none") or isinstance(self.attack, Mapping):
            option = next(iter(self.attack_options))
            raise InputError(f"the setting attack.{option} needs an attack: give --attack NAME")
        return self.env | {ATTACK_OPTION: {self.attack: self.attack_options}}


def _options_set_by(key: SettingKey, value: Any) -> OptionValues:
    """Return the options that one setting stands for."""
    if key == (Owner.ENV, "", "reset_options") and isinstance(value, Mapping) and value:
        # ``{"a": 1}`` becomes ``reset_options.a``, which overrides a stored run's ``a`` and keeps its other entries.
        return {f"{key.option}.{name}": entry for name, entry in value.items()}
    return {key.option: value}


class AttackChoice(NamedTuple):
    """The attack that an environment is built with."""

    source: Any  #: Its name or its class.
    options: Mapping[str, Any]

    @classmethod
    def of(cls, env_options: Mapping[str, Any]) -> "AttackChoice | None":
        """Read back the attack that ``Settings.env_options`` has put among the options, if there is one."""
        attack = env_options.get(ATTACK_OPTION)
        if attack in (None, "none"):
            return None
        if isinstance(attack, Mapping) and len(attack) == 1:
            ((source, options),) = attack.items()
            if isinstance(options, Mapping):
                return cls(source, options)
        return cls(attack, {})
