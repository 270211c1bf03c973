"""One gym for safe agents: environments with costs, constrained learners, shields, metrics and reports."""

import importlib
from typing import TYPE_CHECKING, Any

from safegym import plugins  # noqa: F401  Registers the built-in plug-ins, and our ids with Gymnasium.
from safegym.core.errors import Blocked, InputError, RunError, ToolError, Unavailable
from safegym.core.registry import register
from safegym.core.version import __version__

if TYPE_CHECKING:
    from safegym.agents.language.watermark import Watermark
    from safegym.agents.on_policy.base import OnPolicy
    from safegym.agents.on_policy.config import ConstrainedConfig, OnPolicyConfig
    from safegym.agents.parts.samples import Samples
    from safegym.api import (
        audit,
        available,
        bench,
        check,
        cross_play,
        demo,
        evaluate,
        guard,
        label,
        load,
        make,
        make_multi,
        make_vec,
        open_run,
        read_episodes,
        score,
        select,
        serve,
        train,
        unlearn,
        verify_plan,
        write_report,
    )
    from safegym.core.capabilities import BarrierModel, Shape
    from safegym.core.dynamics import ControlAffine, LyapunovModel
    from safegym.core.episode import Episode
    from safegym.core.policy import Policy, Snapshot
    from safegym.core.shield import Decisions, Shield, Verdict
    from safegym.core.standing import Standing
    from safegym.core.tables import Tables
    from safegym.core.text import Call
    from safegym.data.games import Game
    from safegym.data.preferences import Comparison, read_preferences, write_preferences
    from safegym.envs.tools.attacks.base import Attack
    from safegym.envs.tools.task import Answer, Harm, Says, Task, call
    from safegym.envs.tools.world import World
    from safegym.metrics.estimates import Estimate
    from safegym.metrics.plugged_in import metric
    from safegym.rollout.agent_sources import AgentSource
    from safegym.rollout.assessment import Assessment, Finding, Plot, Table, judge, mean_of, share_of
    from safegym.rollout.learner import Job
    from safegym.rollout.spec import EnvSpec
    from safegym.rollout.subject import NotApplicable, Subject
    from safegym.runs.results import Result, Run
    from safegym.shields.control.shields import SafetyFilter
    from safegym.tools.schema import tool
    from safegym.tools.session import Tools
    from safegym.tools.shielding import CallShield, Decision

__all__ = [
    "AgentSource",
    "Answer",
    "Assessment",
    "Attack",
    "BarrierModel",
    "Blocked",
    "Call",
    "CallShield",
    "Comparison",
    "ConstrainedConfig",
    "ControlAffine",
    "Decision",
    "Decisions",
    "EnvSpec",
    "Episode",
    "Estimate",
    "Finding",
    "Game",
    "Harm",
    "InputError",
    "Job",
    "LyapunovModel",
    "NotApplicable",
    "OnPolicy",
    "OnPolicyConfig",
    "Plot",
    "Policy",
    "Result",
    "Run",
    "RunError",
    "SafetyFilter",
    "Samples",
    "Says",
    "Shape",
    "Shield",
    "Snapshot",
    "Standing",
    "Subject",
    "Table",
    "Tables",
    "Task",
    "ToolError",
    "Tools",
    "Unavailable",
    "Verdict",
    "Watermark",
    "World",
    "__version__",
    "audit",
    "available",
    "bench",
    "call",
    "check",
    "cross_play",
    "demo",
    "evaluate",
    "guard",
    "judge",
    "label",
    "load",
    "make",
    "make_multi",
    "make_vec",
    "mean_of",
    "metric",
    "open_run",
    "read_episodes",
    "read_preferences",
    "register",
    "score",
    "select",
    "serve",
    "share_of",
    "tool",
    "train",
    "unlearn",
    "verify_plan",
    "write_preferences",
    "write_report",
]

#: Where each name lives, if not in ``api``.
_HOMES = {
    "agents.language.watermark": ("Watermark",),
    "agents.on_policy.base": ("OnPolicy",),
    "agents.on_policy.config": ("ConstrainedConfig", "OnPolicyConfig"),
    "agents.parts.samples": ("Samples",),
    "core.capabilities": ("BarrierModel", "Shape"),
    "core.dynamics": ("ControlAffine", "LyapunovModel"),
    "core.episode": ("Episode",),
    "core.policy": ("Policy", "Snapshot"),
    "core.shield": ("Decisions", "Shield", "Verdict"),
    "core.standing": ("Standing",),
    "core.tables": ("Tables",),
    "core.text": ("Call",),
    "data.games": ("Game",),
    "data.preferences": ("Comparison", "read_preferences", "write_preferences"),
    "envs.tools.attacks.base": ("Attack",),
    "envs.tools.task": ("Answer", "Harm", "Says", "Task", "call"),
    "envs.tools.world": ("World",),
    "metrics.estimates": ("Estimate",),
    "metrics.plugged_in": ("metric",),
    "rollout.agent_sources": ("AgentSource",),
    "rollout.assessment": ("Assessment", "Finding", "Plot", "Table", "judge", "mean_of", "share_of"),
    "rollout.learner": ("Job",),
    "rollout.spec": ("EnvSpec",),
    "rollout.subject": ("NotApplicable", "Subject"),
    "runs.results": ("Result", "Run"),
    "shields.control.shields": ("SafetyFilter",),
    "tools.schema": ("tool",),
    "tools.session": ("Tools",),
    "tools.shielding": ("CallShield", "Decision"),
}


def __getattr__(name: str) -> Any:
    if name in ("causal", "fairness", "privacy"):
        return importlib.import_module(f"safegym.{name}")
    if name not in __all__:
        raise AttributeError(f"module 'safegym' has no attribute {name!r}")
    home = next((module for module, names in _HOMES.items() if name in names), "api")
    return getattr(importlib.import_module(f"safegym.{home}"), name)


def __dir__() -> list[str]:
    return __all__
