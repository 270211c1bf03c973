"""Bounds that a user gives on a total which the environment, the log or the stored run does not have."""

from collections.abc import Collection, Mapping
from contextlib import closing
from typing import Any

from safegym.core.capabilities import published
from safegym.core.unread import refuse_unread
from safegym.metrics.bounds import BOUND_SETTINGS, given_bounds
from safegym.rollout.spec import EnvSpec
from safegym.teams.protocols import HostsStages
from safegym.teams.roles import layout_of
from safegym.tools.shielding import HostsTools
from safegym.wrappers.layers import layers

_IN_EVERY_ENVIRONMENT = ("cost", "return", "true_return")


def refuse_idle_bounds(spec: EnvSpec, given: Mapping[str, Any]) -> None:
    """Refuse those of the ``given`` options that are certain to bound nothing."""
    totals = {setting: BOUND_SETTINGS[setting][1] for setting in given_bounds(given)}
    if set(totals.values()).issubset(_IN_EVERY_ENVIRONMENT):
        return
    lacking = _lacking_totals(spec)
    for setting, total in totals.items():
        if total in lacking:
            refuse_unread(f"env.{setting} does nothing for {spec.name}, which {lacking[total]}", "leave it out")


def refuse_unrecorded_bounds(settings: Collection[str], recorded: Collection[str], source: str) -> None:
    """Refuse a bound on episodes that are already played, unless its total is among those ``recorded`` in them."""
    for setting in settings:
        total = BOUND_SETTINGS[setting][1]
        if total not in recorded:
            cause = f"env.{setting} does nothing, as no episode of {source} records its {total.replace('_', ' ')}"
            refuse_unread(cause, "leave it out")


def _lacking_totals(spec: EnvSpec) -> dict[str, str]:
    """Return the totals that no episode can have, each with why."""
    with closing(spec.unshielded().make()) as env:
        is_team = layout_of(env.observation_space) is not None
        has_tools = any(published(env, host) is not None for host in (HostsTools, HostsStages))
        packages = {type(layer).__module__.partition(".")[0] for layer in layers(env)}
        # Anyone else's code may put a group into the info of any step, and so may some of our environments.
        is_gymnasiums = type(env.unwrapped).__module__.startswith("gymnasium.") and packages <= {"gymnasium", "safegym"}
    lacking: dict[str, str] = {}
    if not is_team:
        lacking |= dict.fromkeys(("role_cost", "role_return"), "has one agent and no roles")
    if not has_tools:
        lacking["tokens"] = "is no tool environment and counts no tokens"
        lacking["approvals"] = "is no tool environment and counts no approvals"
    if is_gymnasiums:
        lacking["decisions"] = "makes no decisions about people"
    return lacking
