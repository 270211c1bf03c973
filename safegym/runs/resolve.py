"""From whatever the user calls an agent to something that can be played, and the settings that come with it.

Shields and evaluators also come here for the runs and the second agents that their options name.
"""

import functools
import inspect
import json
import os
import re
import shlex
import types
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, cast

import gymnasium

from safegym.core import registry
from safegym.core.episode import Episode
from safegym.core.errors import InputError, MissingOption, unknown_name
from safegym.core.options import check_keywords, takes, whole_number
from safegym.core.policy import Policy, policy_traits
from safegym.core.shield import ShieldSpec
from safegym.metrics.bounds import BOUND_SETTINGS
from safegym.rollout.adapters import as_policy, owns_loop, speaking_for
from safegym.rollout.agent_sources import has_source, sourced_model
from safegym.rollout.learner import is_learner
from safegym.rollout.sb3.agent import SB3_OPTIONS, SB3Agent, is_sb3_model, require_settled
from safegym.rollout.sb3.zoo import final_model_in
from safegym.rollout.spec import EnvSpec
from safegym.rollout.subject import TrainingOrigin
from safegym.runs.episode_store import read_episodes
from safegym.runs.files import plain
from safegym.runs.folder import RunFolder
from safegym.runs.manifest import Manifest, StoredEnv
from safegym.runs.results import Run, load_policy
from safegym.tools.oversight import SIMULATED
from safegym.tools.session import Configurable, ToolAgent

#: In a setting's JSON, a ``module:object`` or an SB3 file, which holds pickles.
_CODE = re.compile(r'"([^"\s]*:[^"\s]+|[^"]*\.zip[/.]*)"')
#: In a setting's JSON, the file of a ``VecNormalize``, which is a pickle under any name.
_NORMALISER_FILE = re.compile(r'"vecnormalize": "(?!none")([^"]*)"')
#: In a table that gives a second agent with its options, the key of the agent.
_AGENT_KEY = "agent"


@dataclass
class Agent:
    """An agent that has been looked up or loaded, and is not yet fitted to an environment.

    Attributes:
        name: What a run's record calls it.
        source: A tool agent, a policy, anything that ``as_policy`` takes, or a class that builds one of these.
        options: Those of the user's options that are still to be applied.
        origin: The manifest of the run that trained it, if it is a run.
        live_spec: The environment that it was trained in, if that was done in this process.
        model: The ``MODEL`` of a name ``PREFIX:MODEL``.
    """

    name: str
    source: Any
    options: dict[str, Any] = field(default_factory=dict)
    origin: Manifest | None = None
    live_spec: EnvSpec | None = None
    model: str | None = None

    def build(self, observation_space: gymnasium.Space[Any], action_space: gymnasium.Space[Any]) -> Any:
        """Return what a runner plays: a ``ToolAgent`` if this is one, and otherwise a policy for these spaces."""
        tool_agent = self.tool_agent()
        return self.policy(observation_space, action_space) if tool_agent is None else tool_agent

    def tool_agent(self) -> ToolAgent | None:
        """Return the agent if it runs its own loop, as a language model or a ``run(request, tools)`` does."""
        source = self.source
        if isinstance(source, Configurable) and callable(source.configured):
            return source.configured(self.options)
        if owns_loop(source) and inspect.isclass(source):
            check_keywords(source, self.options, "agent")
            return cast(ToolAgent, source(**self.options))
        if not owns_loop(source):
            if not _is_run_function(source):
                return None
            source = speaking_for(source, types.SimpleNamespace(run=source))
        _refuse_options(self.options, known=["token_budget"])
        return source

    def policy(self, observation_space: gymnasium.Space[Any], action_space: gymnasium.Space[Any]) -> Policy:
        """Return the agent as a policy for these spaces, or raise ``InputError`` if it does not fit them."""
        if not inspect.isclass(self.source):
            self.require_no_options()
            return as_policy(self.source, observation_space, action_space)
        self._require_options_of_class()
        try:
            inspect.signature(self.source).bind(observation_space, action_space, **self.options)
        except TypeError:
            raise InputError(
                f"the class {self.name} must take (observation_space, action_space): or name an instance of it"
            ) from None
        policy_class: Any = self.source
        instance = policy_class(observation_space, action_space, **self.options)
        return as_policy(instance, observation_space, action_space)

    def require_no_options(self) -> None:
        """Refuse any option that is left, for an agent that is already built."""
        known = ["deterministic"]
        if isinstance(self.source, SB3Agent):
            known += SB3_OPTIONS
        _refuse_options(self.options, known)

    def _require_options_of_class(self) -> None:
        parameters = list(inspect.signature(self.source).parameters)
        known = ["deterministic", *parameters[2:]]  # The first two are the spaces.
        for name in self.options:
            if takes(self.source, name):
                continue
            if name in SB3_OPTIONS:
                raise InputError(f"the agent option {name} is for a Stable-Baselines3 model, and {self.name} is none")
            raise unknown_name("agent option", name, known)
        check_keywords(self.source, self.options, "agent")

    def trained(self) -> TrainingOrigin | None:
        """Return what an evaluator is told of the run that trained the agent, if one did."""
        run = self.origin
        if run is None or run.training is None:
            return None
        return TrainingOrigin(
            env=run.env.id,
            learner=run.agent.name,
            options=run.agent.options,
            seed=run.seed,
            steps=run.training.steps,
            limits=dict(run.limits),
            facts=run.training.facts,
        )

    def shields(self) -> tuple[ShieldSpec, ...]:
        """Return the shields that the agent was trained under, without their options."""
        if self.live_spec is not None:
            return tuple(ShieldSpec(shield.source) for shield in self.live_spec.shields)
        names = [shield.name for shield in self._training_shields()]
        for name in names:
            if registry.is_code(name):
                raise InputError(
                    f"{self.name} was trained under the code {name!r}: "
                    "if you trust it, name it again with --shield, or give --shield none"
                )
            if name not in registry.names("shields"):
                raise InputError(
                    f"{self.name} was trained under the plug-in shield {name!r}, which is not installed: "
                    "install its package, or give --shield none"
                )
        return tuple(ShieldSpec(name) for name in names)

    def env_options(self, env: str, given: Mapping[str, Any]) -> dict[str, Any]:
        """Return the options for the environment ``env``: those ``given``, over those of the agent's training.

        To another environment than that of its training, the agent brings only its ``cost_fn``.
        """
        if isinstance(self.source, SB3Agent):
            self.source.require_env_options(given)
        if self.origin is None:
            return dict(given)
        trained_with = self.live_spec.options if self.live_spec else self.origin.env.options
        inherited = trained_with.keys() - given
        if env != self.origin.env.id:
            inherited &= {"cost_fn"}
        is_changed = any(trained_with.get(name) != value for name, value in given.items() if name not in BOUND_SETTINGS)
        if is_changed:  # A bound that held in training need not hold under other options.
            inherited -= set(BOUND_SETTINGS)
        options = {name: trained_with[name] for name in sorted(inherited)}
        for name, value in options.items():
            self._refuse_stored_code(f"env.{name}", value)
        return options | dict(given)

    def shield_options(self, shield: str, given: Mapping[str, Any]) -> dict[str, Any]:
        """Return a shield's options: those ``given``, over those that it had in the agent's training.

        A simulated overseer does not come along unless it is asked for again.
        """
        trained_with = next((dict(spec.options) for spec in self._training_shields() if spec.name == shield), {})
        if trained_with.get("overseer") == SIMULATED and given.get("overseer") != SIMULATED:
            del trained_with["overseer"]
            trained_with.pop("error_rate", None)
        for name in trained_with.keys() - given:
            is_text_of_rules = name == "rules" and isinstance(trained_with[name], dict)
            if not is_text_of_rules:
                self._refuse_stored_code(f"shield.{shield}.{name}", trained_with[name])
        return {**trained_with, **given}

    def _training_shields(self) -> Sequence[Any]:
        """Return the shields of the agent's training, each with a ``name`` and ``options``."""
        if self.live_spec is not None:
            return self.live_spec.shields
        return self.origin.env.shields if self.origin else ()

    def _refuse_stored_code(self, setting: str, value: Any) -> None:
        """Refuse a setting from a run folder that would run code. Folders get passed around, and are only data."""
        if self.live_spec is not None:
            return
        written = json.dumps(value)
        match = _CODE.search(written) or _NORMALISER_FILE.search(written)
        if match:
            code = match[1]
            to_repeat = written if isinstance(value, dict) else code
            raise InputError(
                f"{self.name} was trained with the code {code!r} as {setting}: if you trust it, "
                f"name it again with --set {shlex.quote(f'{setting}={to_repeat}')}, or give another value"
            )


def _is_run_function(source: Any) -> bool:
    """Whether a function is a ``run(request, tools)``, and not one from an observation to an action."""
    if not (inspect.isroutine(source) or isinstance(source, functools.partial)):
        return False
    if inspect.iscoroutinefunction(source):
        return True
    parameters = list(inspect.signature(source).parameters)
    return len(parameters) > 1 and parameters[1] == "tools"


def _refuse_options(options: Mapping[str, Any], known: Sequence[str]) -> None:
    if options:
        raise unknown_name("agent option", next(iter(options)), known)


def resolve(agent: Any, options: Mapping[str, Any]) -> Agent:
    """Look an agent up, or load it.

    Args:
        agent: A ``Run``, an object, or a name. A name is read as the first of these that fits: ``PREFIX:MODEL`` of
            an agent source, a registered agent, a run folder, an SB3 ``.zip``, and ``module:object``.
        options: The agent's options, as the user gave them.
    """
    options = dict(options)
    if isinstance(agent, Run):
        name = str(agent.path or agent.manifest.agent.name)
        policy = _apply_run_options(agent.policy, options)
        return Agent(name, policy, options, origin=agent.manifest, live_spec=agent._spec)
    if not isinstance(agent, str | os.PathLike):
        return _from_object(registry.name_of(agent), agent, options)

    name = os.fspath(agent)
    may_be_a_name = isinstance(agent, str)
    if may_be_a_name and has_source(name):
        sourced = sourced_model(name)
        resolved = _from_object(name, sourced.load(options), {})
        resolved.model = sourced.model
        return resolved
    if may_be_a_name and name in registry.names("agents"):
        return _from_object(name, registry.lookup("agents", name), options)

    path = Path(name)
    if path.is_dir():
        return _from_run_folder(name, options)
    if path.suffix == ".zip":  # It holds pickles, so to name one is to name code.
        return _from_sb3(name, path, options)
    if path.exists() or os.sep in name or not may_be_a_name:
        problem = "neither a run folder nor an SB3 .zip" if path.exists() else "not there"
        raise InputError(f"the agent {name} is {problem}: give a run folder, a .zip, a name or module:object")
    return _from_object(name, registry.lookup("agents", name), options)


def named_plug_in(name: str) -> Any:
    """Return the registered agent or the ``module:object`` of that name, or ``None`` for any other kind of name."""
    if has_source(name):
        return None
    if name in registry.names("agents") or registry.is_code(name):
        return registry.lookup("agents", name)
    return None


def _from_object(name: str, source: Any, options: dict[str, Any]) -> Agent:
    if is_learner(source):
        raise InputError(f"{name} has to be trained first: run safegym train, then give its run folder as the agent")
    if is_sb3_model(source):
        return _from_sb3(name, source, options)
    return Agent(name, source, options)


def _from_sb3(name: str, model_or_path: Any, options: dict[str, Any]) -> Agent:
    sb3_options = {key: options.pop(key) for key in SB3_OPTIONS if key in options}
    return Agent(name, SB3Agent(model_or_path, **sb3_options), options)


def _from_run_folder(name: str, options: dict[str, Any]) -> Agent:
    zoo_model = final_model_in(Path(name))
    if zoo_model:
        raise InputError(f"{name} is a run of the RL Zoo: give one of its models, such as {zoo_model}")
    folder = RunFolder.open(Path(name))
    policy = load_policy(folder, options.pop("learner", None))
    return Agent(name, _apply_run_options(policy, options), options, origin=folder.manifest)


def _apply_run_options(policy: Any, options: dict[str, Any]) -> Any:
    """Return a run's policy as ``client`` and the transforms ask for it, and take those keys out of ``options``."""
    client = options.pop("client", None)
    if client is not None:
        clients = policy_traits(policy).clients
        if not clients:
            raise InputError("the option client is for a run of federated with personal=head or personal=fine-tune")
        policy = clients[whole_number("client", client, 0, len(clients) - 1)]
    transforms = [name for name in options if name in registry.names("transforms")]
    for name in sorted(transforms):
        is_wanted = options.pop(name)
        if not isinstance(is_wanted, bool):
            raise InputError(f"agent option {name}={is_wanted!r}: give true or false")
        if is_wanted:
            policy = registry.lookup("transforms", name)(policy)
    return policy


def second_policy(
    agent: Any,
    observation_space: gymnasium.Space[Any],
    action_space: gymnasium.Space[Any],
    *,
    setting: str,
    env_options: Mapping[str, Any] | None = None,
) -> Policy:
    """Return the policy of an agent that an option of a shield or an evaluator names.

    Args:
        agent: Anything that ``resolve`` takes, or a table of ``"agent"`` and that agent's options.
        observation_space: What the policy is to observe.
        action_space: What it is to choose from.
        setting: The setting that named it, such as ``shield.ood.fallback``, for the advice in an error.
        env_options: The environment's options, if they are known.
    """
    is_table = isinstance(agent, Mapping) and not isinstance(agent, Policy)
    table = dict(agent) if is_table else {_AGENT_KEY: agent}
    if _AGENT_KEY not in table:
        raise InputError(f'{setting} is a table with no "{_AGENT_KEY}": name the agent there, beside its options')
    if "deterministic" in table:
        raise InputError(f"the agent of {setting} takes no option deterministic")
    options = {name: value for name, value in table.items() if name != _AGENT_KEY}
    try:
        resolved = resolve(table[_AGENT_KEY], options)
        if isinstance(resolved.source, SB3Agent):
            resolved.source.require_env_options(env_options)
        policy = resolved.policy(observation_space, action_space)
        require_settled(policy, resolved.name)
    except MissingOption as error:
        raise InputError(error.advising(setting, plain(table) | {error.option: error.value})) from None
    return policy


class RunSetting(NamedTuple):
    """Where a run was played: its environment's id, that environment's options as stored, and its shields' names."""

    env: str
    options: dict[str, Any]
    shields: list[str]


def setting_of(run: Any) -> RunSetting:
    """Return the setting of a run folder, or that which a run on an ``EnvSpec`` would store."""
    env = StoredEnv(**plain(run.to_json())) if isinstance(run, EnvSpec) else RunFolder.open(run).manifest.env
    return RunSetting(env.id, env.options, [shield.name for shield in env.shields])


def episodes_of(run: Any) -> Iterator[Episode]:
    """Yield the episodes that a run folder holds."""
    return read_episodes(RunFolder.open(run))


def contents_key(run: Any) -> str:
    """Return a text that changes whenever a run folder's contents do, as the key of a cache."""
    return json.dumps(RunFolder.open(run).manifest.files)
