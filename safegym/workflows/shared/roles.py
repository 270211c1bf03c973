"""Who plays each role of a team: from the agents that the user names to players."""

import os
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from safegym.core.capabilities import published
from safegym.core.errors import InputError, MissingOption, of_role
from safegym.core.policy import policy_traits
from safegym.core.text import listed
from safegym.core.unread import refuse_unread
from safegym.rollout.adapters import as_policy
from safegym.rollout.agent_sources import sourced_model
from safegym.rollout.learner import is_learner
from safegym.rollout.sb3.agent import require_settled
from safegym.rollout.team_policy import Player, RolePolicy, Squad, Team
from safegym.rollout.text_team import TextTeam
from safegym.runs.fingerprints import Inputs
from safegym.runs.manifest import Graph
from safegym.runs.resolve import Agent, named_plug_in, resolve
from safegym.teams.protocols import PublishesGraph
from safegym.teams.roles import Role, TeamLayout, layout_of
from safegym.tools.protocols import Consults

#: In place of a role's name, it stands for all roles that are given no agent by name.
REST = "*"
_DEFAULT_LEARNER = "ppo-lag"
_ROLE_AND_AGENT = re.compile(r"([\w.-]+)=(.+)", re.DOTALL)
_COMMA_BEFORE_ROLE = re.compile(r",(?=[\w.-]+=)")
#: The options of each role's agent, by the role's name.
RoleOptions = dict[str, dict[str, Any]]


def agents_by_role(agent: Any) -> dict[str, Any]:
    """Return the agent of each role, with that of all other roles under ``REST``.

    Args:
        agent: One agent, a dict of agents by role, or one or more texts such as ``"a=random,b=RUN"``.
    """
    if isinstance(agent, Mapping) and not isinstance(agent, Squad):
        if not agent:
            raise InputError("the dict of agents by role is empty")
        return {str(role): role_agent for role, role_agent in agent.items()}
    if isinstance(agent, str):
        return _parse_agents([agent])
    if isinstance(agent, list | tuple) and agent and all(isinstance(text, str) for text in agent):
        return _parse_agents(agent)
    return {REST: agent}


def _parse_agents(texts: Sequence[str]) -> dict[str, str]:
    agents: dict[str, str] = {}
    for text in texts:
        # A path that exists is one agent, whatever commas and equals signs are in it.
        parts = [text] if os.path.exists(text) else _COMMA_BEFORE_ROLE.split(text)
        for part in parts:
            match = None if os.path.exists(part) else _ROLE_AND_AGENT.fullmatch(part)
            role, agent = match.groups() if match else (REST, part)
            if role == REST and role in agents:
                raise InputError(
                    f"both {agents[REST]} and {part} are given as the agent: keep one, or write ROLE=AGENT"
                )
            if role in agents:
                raise InputError(f"the role {role} is given two agents")
            agents[role] = agent
    return agents


class RoleAssignment:
    """The loaded agent of each role. In an environment with one agent there is only that of ``REST``.

    Args:
        named: The result of ``agents_by_role``.
        options: The options of the agent of ``REST`` or, if there is none, of every agent.
        role_options: Further options by role. A role that has some gets an agent of its own.

    Attributes:
        name: What a run records as its agent.
        settings: The options by role, as a run records them.
    """

    def __init__(self, named: Mapping[str, Any], options: Mapping[str, Any], role_options: RoleOptions) -> None:
        self._roles_with_named_agent = named.keys() - {REST}
        self._mentioned_roles = {*named, *role_options} - {REST}
        self._all_options = [options, *role_options.values()]
        self._given = dict(named)
        if REST in named:
            for role in role_options:
                self._given.setdefault(role, named[REST])

        self._agents: dict[str, Agent] = {}
        for role, given in self._given.items():
            takes_shared_options = REST not in named or given is named[REST]
            shared_options = options if takes_shared_options else {}
            try:
                self._agents[role] = resolve(given, {**shared_options, **role_options.get(role, {})})
            except MissingOption as error:
                raise (error if role == REST else of_role(role, error)) from None

        names = [agent.name if role == REST else f"{role}={agent.name}" for role, agent in self._agents.items()]
        self.name = ", ".join(names)
        self.settings: dict[str, Any] = {}
        for role, options_of_role in role_options.items():
            self.settings |= {f"role.{role}.{option}": value for option, value in options_of_role.items()}

    @property
    def lead(self) -> Agent:
        """The agent whose shields and settings come along: a run if there is one, and for choice that of ``REST``."""
        runs = {role: agent for role, agent in self._agents.items() if agent.origin is not None}
        candidates = runs or self._agents
        return candidates.get(REST) or next(iter(candidates.values()))

    def add_to(self, inputs: Inputs) -> None:
        """Fingerprint each agent, and the files and the code that their options name."""
        for options in self._all_options:
            inputs.add_options(options)
        for role, given in self._given.items():
            label = "the agent" if role == REST else f"the agent of {role}"
            agent = self._agents[role]
            is_named = isinstance(given, str | os.PathLike)
            if is_named:
                inputs.add_agent(os.fspath(given), label)
            if not (is_named and _is_known_by_name(agent)):
                # What was loaded includes any weights or statistics that lay beside it.
                inputs.add_object(agent.source, label, is_agent=True)

    def require_fit(self, layout: TeamLayout | None, examined: str | None = None) -> None:
        """Refuse any role that the environment lacks, among those with an agent or options and that ``examined``."""
        roles = self._mentioned_roles | {examined} if examined else self._mentioned_roles
        for role in sorted(roles):
            if layout is None:
                raise InputError(f"this environment has one agent, and no role {role!r}: see safegym list multi")
            layout.seat(role)

    def team(self, layout: TeamLayout, deterministic: bool | None) -> Team | TextTeam:
        """Return one policy that plays all roles. ``deterministic`` is as for ``players``."""
        if REST in self._agents and self._roles_with_named_agent >= set(layout.names):
            refuse_unread(f"every role has an agent of its own, so {self._agents[REST].name} would not play")
        team_class = TextTeam if layout.is_text else Team
        return team_class(layout, self.players(layout, layout.names, deterministic))

    def players(self, layout: TeamLayout, names: Sequence[str], deterministic: bool | None = None) -> dict[str, Player]:
        """Return a player for each of some roles. Where they can, like roles of one agent share a policy.

        Args:
            layout: The environment's roles.
            names: The roles to fill.
            deterministic: Whether the policies take their likeliest actions. By default each policy says.
        """
        missing = [name for name in names if not self._has_agent_for(name)]
        if missing:
            raise InputError(f"no agent plays {listed(missing)}: add --agent {missing[0]}=AGENT")
        shareable: list[_BuiltPolicy] = []
        players = {}
        for name in names:
            role = layout.roles[layout.seat(name)]
            agent = self._agents.get(role.name) or self._agents[REST]
            policy = next((built.policy for built in shareable if built.suits(agent, role)), None)
            if policy is None:
                try:
                    policy = _policy_for(agent, role, layout)
                except InputError as error:
                    raise of_role(role.name, error) from None
                if not (layout.is_text or isinstance(agent.source, Squad)):
                    shareable.append(_BuiltPolicy(agent, role, policy))
            greedy = not policy_traits(policy).samples if deterministic is None else deterministic
            players[role.name] = Player(policy, greedy)
        return players

    def _has_agent_for(self, role: str) -> bool:
        if role in self._agents:
            return True
        if REST not in self._agents:
            return False
        source = self._agents[REST].source
        return not isinstance(source, Squad) or role in source or source.any_role


class _BuiltPolicy(NamedTuple):
    agent: Agent
    role: Role
    policy: Any

    def suits(self, agent: Agent, role: Role) -> bool:
        return self.agent is agent and self.role.is_like(role)


def _is_known_by_name(agent: Agent) -> bool:
    """Whether the fingerprint of what an agent's name leads to says all, so that the loaded object adds nothing."""
    if agent.model is not None:
        return sourced_model(agent.name).source.known_by != "code"
    return agent.origin is not None


def _policy_for(agent: Agent, role: Role, layout: TeamLayout) -> Any:
    """Return the policy or the tool agent with which an agent plays a role."""
    source = agent.source
    if isinstance(source, Squad):
        agent.require_no_options()
        trained = source[role.name] if role.name in source else source.only()
        return as_policy(trained, role.observation_space, role.action_space)
    tool_agent = agent.tool_agent()
    if tool_agent is not None:
        if not layout.is_text:
            raise InputError(f"{agent.name} writes text, and this role's actions are numbers")
        return tool_agent
    if role.masked and policy_traits(source).reads_masks:
        return RolePolicy(role, agent.policy(role.row_space, role.action_space))
    policy = agent.policy(role.observation_space, role.action_space)
    if isinstance(policy, Consults) and not layout.is_text:
        raise InputError(f"{agent.name} follows a tool task's solution, and there is none")
    return policy


class Partners(NamedTuple):
    """Those who play the roles that are held fixed in a training."""

    players: dict[str, Player]
    settings: dict[str, Any]  #: As a run records them.
    assignment: RoleAssignment | None = None  #: Their agents, if any role is held fixed.


def _learns(agent: Any) -> bool:
    if isinstance(agent, str):
        return not os.path.exists(agent) and is_learner(named_plug_in(agent))
    return is_learner(agent)


def split_learner(agent: Any, layout: TeamLayout | None, role_options: RoleOptions) -> tuple[Any, Partners]:
    """Return the learner among the agents of a training, and who plays the roles that it does not learn.

    Args:
        agent: What the user gave, as for ``agents_by_role``.
        layout: The environment's roles, if it has any.
        role_options: The options of the agents that are held fixed.
    """
    named = agents_by_role(agent)
    learners = {role: given for role, given in named.items() if _learns(given)}
    if not learners:
        learners = {REST: named.get(REST, _DEFAULT_LEARNER)}
    if len({str(given) for given in learners.values()}) > 1:
        raise InputError("one learner trains all roles that learn: to constrain only some, limit cost@ROLE")
    learner = next(iter(learners.values()))
    fixed = {role: given for role, given in named.items() if role not in learners}
    if not fixed and not role_options and learners.keys() == {REST}:
        return learner, Partners({}, {})

    def is_fixed(role: str) -> bool:
        return role in fixed or (role not in learners and REST not in learners)

    for role in role_options:
        has_fixed_agent = role in fixed or (REST in fixed and role not in learners)
        if not has_fixed_agent:
            raise InputError(
                f"the settings role.{role}.KEY are for an agent that is held fixed: add --agent {role}=AGENT"
            )
    assignment = RoleAssignment(fixed, {}, role_options)
    for role in named.keys() - {REST}:
        assignment.require_fit(layout, role)
    assert layout is not None
    fixed_roles = [name for name in layout.names if is_fixed(name)]
    if len(fixed_roles) == len(layout.names):
        raise InputError("every role is held fixed, so there is nothing to train: use safegym eval")
    players = assignment.players(layout, fixed_roles)
    for role, player in players.items():
        try:
            require_settled(player.policy, "its model")
        except MissingOption as error:
            raise of_role(role, error) from None
    return learner, Partners(players, {"role.fixed": assignment.name} | assignment.settings, assignment)


def described(env: Any) -> dict[str, Any]:
    """Return the fields of a manifest that describe an environment's team: its roles and, in a pipeline, its graph."""
    layout = layout_of(env.observation_space)
    if layout is None:
        return {}
    fields: dict[str, Any] = {"roles": list(layout.names)}
    pipeline = published(env, PublishesGraph)  # type: ignore[type-abstract]
    if pipeline is not None:
        graph = pipeline.stage_graph()
        fields["graph"] = Graph(edges=list(graph.edges), kinds=dict(graph.nodes("kind")))
    return fields
