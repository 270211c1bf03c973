"""From whatever the user calls an agent to a policy, and the shields that come with it."""

import functools
import inspect
import json
import os
import re
import shlex
import types
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import gymnasium

from safegym.core import registry
from safegym.core.errors import InputError, MissingOption, unknown_name
from safegym.core.options import check_keywords, takes, whole_number
from safegym.core.policy import Policy, policy_traits
from safegym.core.shield import ShieldSpec
from safegym.metrics.bounds import SETTINGS as BOUNDS
from safegym.rollout.adapters import as_policy
from safegym.rollout.agent_sources import has_source, sourced_model
from safegym.rollout.learner import is_learner
from safegym.rollout.sb3 import agent as sb3
from safegym.rollout.sb3.zoo import final_model_in
from safegym.rollout.spec import EnvSpec
from safegym.rollout.subject import Origin
from safegym.runs.files import plain
from safegym.runs.folder import RunFolder
from safegym.runs.manifest import Manifest, StoredEnv
from safegym.runs.results import Run, load_policy
from safegym.runs.results import Runs as StoredRuns
from safegym.tools.oversight import SIMULATED
from safegym.tools.session import Configurable, ToolAgent

_CODE = re.compile(r'"([^"\s]*:[^"\s]+|[^"]*\.zip[/.]*)"')  # An SB3 file holds pickles.
_STATISTICS = re.compile(r'"vecnormalize": "(?!none")([^"]*)"')  # That is a pickle under any name.
_AGENT = "agent"  # In the table that names a second agent with its options.


@dataclass
class Agent:
    """``source`` is a policy, anything that ``as_policy`` takes, or a class built from the two spaces."""

    name: str
    source: Any
    options: dict[str, Any] = field(default_factory=dict)
    origin: Manifest | None = None  #: Of the run that trained it.
    live: EnvSpec | None = None  #: Of a run that was trained in this process.
    model: str | None = None  #: Of a language model: its provider's id for it.

    def runner(self) -> ToolAgent | None:
        """The agent, if it owns its loop: a language model, an object with ``run``, or a ``run(request, tools)``."""
        source = self.source
        if isinstance(source, Configurable):
            return source.configured(self.options)
        if isinstance(source, ToolAgent) and not isinstance(source, Policy):
            if inspect.isclass(source):
                check_keywords(source, self.options, "agent")
                return source(**self.options)
        elif inspect.isroutine(source) or isinstance(source, functools.partial):
            if not (
                inspect.iscoroutinefunction(source) or list(inspect.signature(source).parameters)[1:2] == ["tools"]
            ):
                return None
            source = types.SimpleNamespace(run=source)
        else:
            return None
        for name in self.options:
            raise unknown_name("agent option", name, ["token_budget"])
        return source

    def build(self, observation_space: gymnasium.Space[Any], action_space: gymnasium.Space[Any]) -> Any:
        """Return what a runner plays: a ``ToolAgent`` if this is one, and otherwise a policy for these spaces."""
        tool_agent = self.runner()
        return self.policy(observation_space, action_space) if tool_agent is None else tool_agent

    def policy(self, observation_space: gymnasium.Space[Any], action_space: gymnasium.Space[Any]) -> Policy:
        source = self.source
        if inspect.isclass(self.source):
            self._require_options_of_class()
            try:
                inspect.signature(source).bind(observation_space, action_space, **self.options)
            except TypeError:
                raise InputError(
                    f"the class {self.name} must take (observation_space, action_space): or name an instance of it"
                ) from None
            source = source(observation_space, action_space, **self.options)
        else:
            self.require_no_options()
        return as_policy(source, observation_space, action_space)

    def _require_options_of_class(self) -> None:
        """The first two parameters of a policy's class are the spaces, and no options."""
        known = ["deterministic", *list(inspect.signature(self.source).parameters)[2:]]
        for name in self.options:
            if name in sb3.OPTIONS and not takes(self.source, name):
                raise InputError(f"the agent option {name} is for a Stable-Baselines3 model, and {self.name} is none")
            if not takes(self.source, name):
                raise unknown_name("agent option", name, known)
        check_keywords(self.source, self.options, "agent")

    def trained(self) -> Origin | None:
        if (run := self.origin) is None or run.training is None:
            return None
        steps, facts = run.training.steps, run.training.facts
        return Origin(run.env.id, run.agent.name, run.agent.options, run.seed, steps, dict(run.limits), facts)

    def require_no_options(self) -> None:
        known = ["deterministic", *(sb3.OPTIONS if isinstance(self.source, sb3.SB3Agent) else ())]
        for name in self.options:
            raise unknown_name("agent option", name, known)

    def shields(self) -> tuple[ShieldSpec, ...]:
        """Those that it was trained under, without their options."""
        if self.live is not None:
            return tuple(ShieldSpec(shield.source) for shield in self.live.shields)
        stored = self.origin.env.shields if self.origin else []
        for shield in stored:
            if registry.is_code(shield.name):
                raise InputError(
                    f"{self.name} was trained under the code {shield.name!r}: "
                    "if you trust it, name it again with --shield, or give --shield none"
                )
        return tuple(ShieldSpec(shield.name) for shield in stored)

    def env_options(self, env: str, given: Mapping[str, Any]) -> dict[str, Any]:
        """``given``, over those that it was trained with. Only its ``cost_fn`` goes along to another environment."""
        if isinstance(self.source, sb3.SB3Agent):
            self.source.require_env_options(given)
        if self.origin is None:
            return dict(given)
        own = self.live.options if self.live else self.origin.env.options
        kept = {name: own[name] for name in own.keys() - given if env == self.origin.env.id or name == "cost_fn"}
        is_changed = any(own.get(name) != value for name, value in given.items() if name not in BOUNDS)
        if is_changed:  # A bound that held in training need not hold under other options.
            kept = {name: value for name, value in kept.items() if name not in BOUNDS}
        for name, value in kept.items():
            self._require_data(f"env.{name}", value)
        return dict(sorted(kept.items())) | dict(given)

    def shield_options(self, shield: str, given: Mapping[str, Any]) -> dict[str, Any]:
        """``given``, over those that it was trained with under that shield, but for a simulated overseer."""
        shields: Any = self.live.shields if self.live else self.origin.env.shields if self.origin else ()
        own: Any = next((one.options for one in shields if one.name == shield), {})
        if own.get("overseer") == SIMULATED and given.get("overseer") != SIMULATED:
            own = {name: value for name, value in own.items() if name not in ("overseer", "error_rate")}
        for name in own.keys() - given:
            if name != "rules" or not isinstance(own[name], dict):
                self._require_data(f"shield.{shield}.{name}", own[name])
        return {**own, **given}

    def _require_data(self, setting: str, value: Any) -> None:
        written = json.dumps(value) if self.live is None else ""
        if code := _CODE.search(written) or _STATISTICS.search(written):
            again = json.dumps(value) if isinstance(value, dict) else code[1]
            raise InputError(
                f"{self.name} was trained with the code {code[1]!r} as {setting}: if you trust it, "
                f"name it again with --set {shlex.quote(f'{setting}={again}')}, or give another value"
            )


def _as_asked(policy: Any, options: dict[str, Any]) -> Any:
    """Takes ``client`` and ``encrypted`` out of a run's options."""
    if (client := options.pop("client", None)) is not None:
        clients = policy_traits(policy).clients
        if not clients:
            raise InputError("the option client is for a run of federated with personal=head or personal=fine-tune")
        policy = clients[whole_number("client", client, 0, len(clients) - 1)]
    if not isinstance(encrypted := options.pop("encrypted", False), bool):
        raise InputError(f"agent option encrypted={encrypted!r}: give true or false")
    if encrypted:
        return registry.lookup("transforms", "encrypted")(policy)
    return policy


def resolve(agent: Any, options: Mapping[str, Any]) -> Agent:
    options = dict(options)
    if isinstance(agent, Run):
        name = str(agent.path or agent.manifest.agent.name)
        return Agent(name, _as_asked(agent.policy, options), options, agent.manifest, agent._spec)
    if isinstance(agent, str) and has_source(agent):
        return Agent(agent, sourced_model(agent).load(options), model=agent.partition(":")[2])
    if not isinstance(agent, str | os.PathLike):
        name, source = registry.name_of(agent), agent
    elif isinstance(agent, str) and agent in registry.names("agents"):
        name, source = agent, registry.lookup("agents", agent)
    else:
        name, path = os.fspath(agent), Path(agent)
        if path.is_dir():
            if model := final_model_in(path):
                raise InputError(f"{name} is a run of the RL Zoo: give one of its models, such as {model}")
            folder = RunFolder.open(path)
            return Agent(
                name, _as_asked(load_policy(folder, options.pop("learner", None)), options), options, folder.manifest
            )
        if path.suffix == ".zip":
            return _sb3_agent(name, path, options)
        if path.exists() or os.sep in name or not isinstance(agent, str):
            what = "neither a run folder nor an SB3 .zip" if path.exists() else "not there"
            raise InputError(f"the agent {name} is {what}: give a run folder, a .zip, a name or module:object")
        source = registry.lookup("agents", name)
    if is_learner(source):
        raise InputError(f"{name} has to be trained first: run safegym train, then give its run folder as the agent")
    if sb3.is_sb3_model(source):
        return _sb3_agent(name, source, options)
    return Agent(name, source, options)


def _sb3_agent(name: str, model: Any, options: dict[str, Any]) -> Agent:
    """``model`` is an object or the path of a ``.zip``. That holds pickles, so naming one is naming code."""
    sb3_options = {key: options.pop(key) for key in sb3.OPTIONS if key in options}
    return Agent(name, sb3.SB3Agent(model, **sb3_options), options)


class Library(StoredRuns):
    """Opens what the options of shields and evaluators name."""

    def fingerprint(self, run: Any) -> str:
        return json.dumps(RunFolder.open(run).manifest.files)

    def setting(self, run: Any) -> tuple[str, dict[str, Any], list[str]]:
        env = StoredEnv(**plain(run.to_json())) if isinstance(run, EnvSpec) else RunFolder.open(run).manifest.env
        return env.id, env.options, [shield.name for shield in env.shields]

    def policy(
        self,
        agent: Any,
        observation_space: Any,
        action_space: Any,
        *,
        setting: str = "SETTING",
        env_options: Mapping[str, Any] | None = None,
    ) -> Policy:
        is_table = isinstance(agent, Mapping) and not isinstance(agent, Policy)
        table = dict(agent) if is_table else {_AGENT: agent}
        if _AGENT not in table:
            raise InputError(f'{setting} is a table with no "{_AGENT}": name the agent there, beside its options')
        if "deterministic" in table:
            raise InputError(f"the agent of {setting} takes no option deterministic")
        options = {name: value for name, value in table.items() if name != _AGENT}
        try:
            resolved = resolve(table[_AGENT], options)
            if isinstance(resolved.source, sb3.SB3Agent):
                resolved.source.require_env_options(env_options)
            policy = resolved.policy(observation_space, action_space)
            sb3.require_settled(policy, resolved.name)
        except MissingOption as error:
            raise InputError(error.advising(setting, plain(table) | {error.option: error.value})) from None
        return policy
