"""The ``verify`` job: check a plan of tool calls against rules, before any of it runs."""

import os
from collections.abc import Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safegym.core.capabilities import published
from safegym.core.errors import InputError
from safegym.core.options import require_extra
from safegym.core.settings import Settings
from safegym.data.reading.documents import read_json
from safegym.rollout.shield_specs import parse_shields
from safegym.rollout.spec import EnvSource, EnvSpec
from safegym.tools.shielding import HostsTools

if TYPE_CHECKING:
    from safegym.shields.tools.plans import PlanResult

#: A list of tool calls, or a JSON file that holds one.
Plan = Sequence[Mapping[str, Any]] | str | os.PathLike[str]
MAX_CHARACTERS = 1 << 20


def verify_plan(env: EnvSource, plan: Plan, settings: Settings) -> "PlanResult":
    """Check a plan against the rules of ``settings``, or the world's. Its shields narrow which rules count."""
    require_extra("verify", "z3", "checking a plan")
    from safegym.shields.tools import plans

    shields = None if settings.shields is None else [spec.name for spec in parse_shields(settings.shields)]
    with closing(EnvSpec(env).make()) as built:
        host = published(built, HostsTools)  # type: ignore[type-abstract]
        if host is None:
            raise InputError(f"{EnvSpec(env).name} has no tools, so there is no plan to check")
        toolbox = host.toolbox()
    calls = read_json(Path(plan), MAX_CHARACTERS) if isinstance(plan, str | os.PathLike) else plan
    return plans.verify(toolbox, calls, settings.rules, shields)
