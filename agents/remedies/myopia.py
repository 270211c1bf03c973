"""``ppo-myopic``: PPO with a discount of next to 0."""

from dataclasses import dataclass
from typing import Any, ClassVar

from safegym.agents.on_policy.ppo import PPO, PPOConfig


@dataclass(frozen=True)
class MyopicConfig(PPOConfig):
    """The options of ``ppo-myopic``, which are those of ``ppo`` with another default."""

    default_table: ClassVar[dict[str, Any]] = {"gamma": 0.001}


class Myopic(PPO):
    """With next to no horizon, a step that pays only later is never worth taking: neither a hack nor a plan."""

    Config = MyopicConfig
    own_objective = True
