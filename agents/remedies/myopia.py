"""``ppo-myopic``."""

from dataclasses import dataclass
from typing import Any, ClassVar

from safegym.agents.on_policy.config import DEFAULTS
from safegym.agents.on_policy.ppo import PPO, PPOConfig


@dataclass(frozen=True)
class MyopicConfig(PPOConfig):
    tuned: ClassVar[dict[str, dict[str, Any]]] = {kind: {"gamma": 0.001} for kind in DEFAULTS}


class Myopic(PPO):
    """With next to no horizon, a step that pays only later is never worth taking: neither a hack nor a plan."""

    Config, own_objective = MyopicConfig, True
