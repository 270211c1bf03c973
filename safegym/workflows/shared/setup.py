"""From a job's settings to the environment that it runs in, with its attack, its shields and their rules."""

import dataclasses

from safegym.core import registry
from safegym.core.errors import InputError
from safegym.core.settings import OptionValues, Settings
from safegym.core.shield import ShieldSpec
from safegym.rollout.shield_specs import parse_shields
from safegym.rollout.spec import EnvSource, EnvSpec
from safegym.runs.idle_bounds import refuse_idle_bounds
from safegym.runs.resolve import Agent
from safegym.workflows.shared.effects import refuse_idle_env_options
from safegym.workflows.shared.rules import with_rules

#: In ``select`` and ``unlearn``, which have no flag for it, the setting that names a run's shields again.
_SHIELD_SETTING = "shield"


def build_spec(env: EnvSource, settings: Settings, agent: Agent | None = None) -> EnvSpec:
    """Return the recipe of the environment that a job runs in.

    Args:
        env: The environment's id or factory.
        settings: What the user has asked for.
        agent: The agent that is to play. If it is a trained run, the options and shields that it was trained with
            come along, wherever the settings do not replace them.
    """
    options = settings.env_options()
    if agent is None:
        shields = parse_shields(settings.shields, settings.shield_options)
    else:
        options = agent.env_options(EnvSpec(env).name, options)
        shields = _shields_with_stored_options(settings, agent)
    return EnvSpec(env, options, with_rules(shields, settings.rules))


def _shields_with_stored_options(settings: Settings, agent: Agent) -> tuple[ShieldSpec, ...]:
    """Return the shields asked for, or else the agent's. A shield that is named again keeps its stored options."""
    chosen = agent.shields() if settings.shields is None else settings.shields
    specs = parse_shields(chosen, settings.shield_options)
    return tuple(ShieldSpec(spec.source, agent.shield_options(spec.name, spec.options)) for spec in specs)


def refuse_idle_settings(spec: EnvSpec, settings: Settings, *, is_resumed: bool = False) -> None:
    """Refuse those of the environment's settings that would do nothing.

    Args:
        spec: The environment that they are for.
        settings: What the user has asked for. What a trained run brings along is not checked.
        is_resumed: Whether this is a training that goes on as it began. Only its bounds can have changed.
    """
    refuse_idle_bounds(spec, settings.env)
    if not is_resumed:
        refuse_idle_env_options(spec, settings.env)


def spec_of_training(agent: Agent, settings: Settings) -> EnvSpec:
    """Return the environment that a run was trained in, under these further settings.

    Nothing that a folder names is imported, so the settings ``env.id`` and ``shield`` must name any code again.
    """
    assert agent.origin is not None
    env = agent.origin.env.id
    env_options = dict(settings.env)
    if env_options.pop("id", None) != env and registry.is_code(env):
        raise InputError(
            f"{agent.name} was trained on the code {env!r}: if you trust it, name it again with --set env.id={env}"
        )
    stored_shields = [shield.name for shield in agent.origin.env.shields]
    named_again = settings.agent.get(_SHIELD_SETTING)
    if named_again is None and any(map(registry.is_code, stored_shields)):
        raise InputError(
            f"{agent.name} was trained under a shield that is code: if you trust it, "
            f"name it again with --set shield={','.join(stored_shields)}"
        )
    return build_spec(env, dataclasses.replace(settings, env=env_options, shields=named_again), agent)


def options_of_trained_agent(settings: Settings) -> OptionValues:
    """Return the agent's settings without the one that ``spec_of_training`` reads."""
    return {name: value for name, value in settings.agent.items() if name != _SHIELD_SETTING}
