"""Who plays each role of a team: from what the user names to players."""

import os
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from safegym.core import registry
from safegym.core.capabilities import published
from safegym.core.errors import InputError, MissingOption, of_role
from safegym.core.policy import Policy, policy_traits
from safegym.core.text import listed
from safegym.core.unread import refuse_unread
from safegym.rollout.adapters import as_policy
from safegym.rollout.agent_sources import has_source
from safegym.rollout.learner import is_learner
from safegym.rollout.sb3.agent import require_settled
from safegym.rollout.team_policy import Player, RolePolicy, Squad, Team
from safegym.rollout.text_team import TextTeam
from safegym.runs.fingerprints import Inputs
from safegym.runs.manifest import Graph
from safegym.runs.resolve import Agent, resolve
from safegym.teams.protocols import PublishesGraph
from safegym.teams.roles import Role, TeamLayout, lineup_of
from safegym.tools.protocols import Consults

REST, _PREFIX = "*", "role."
_NAMED = re.compile(r"([\w.-]+)=(.+)", re.DOTALL)
RoleOptions = dict[str, dict[str, Any]]


def agents_by_role(agent: Any) -> dict[str, Any]:
    """From one agent, a dict of them, or texts such as ``"a=random,b=RUN"``. ``REST`` stands for all other roles."""
    if isinstance(agent, Mapping) and not isinstance(agent, Squad):
        if not agent:
            raise InputError("the dict of agents by role is empty")
        return {str(role): own for role, own in agent.items()}
    texts = [agent] if isinstance(agent, str) else agent
    if not (isinstance(texts, list | tuple) and texts and all(isinstance(text, str) for text in texts)):
        return {REST: agent}
    found: dict[str, Any] = {}
    for text in texts:
        for part in [text] if os.path.exists(text) else re.split(r",(?=[\w.-]+=)", text):
            named = None if os.path.exists(part) else _NAMED.fullmatch(part)
            if named and named[1] in found:
                raise InputError(f"the role {named[1]} is given two agents")
            if not named and REST in found:
                raise InputError(f"both {found[REST]} and {part} are given as the agent: keep one, or write ROLE=AGENT")
            found[named[1] if named else REST] = named[2] if named else part
    return found


class RoleAssignment:
    """``options`` are for the agent of all other roles or, if there is none, for every agent."""

    def __init__(self, named: Mapping[str, Any], options: Mapping[str, Any], role_options: RoleOptions) -> None:
        self._cast_by_name = named.keys() - {REST}
        named = dict(named) | {role: named[REST] for role in role_options if role not in named and REST in named}
        self._roles, self._agents = {*named, *role_options} - {REST}, dict[str, Agent]()
        self._given = named
        self._options = [options, *role_options.values()]
        for role, source in named.items():
            shared = options if REST not in named or source is named[REST] else {}
            try:
                self._agents[role] = resolve(source, {**shared, **role_options.get(role, {})})
            except MissingOption as error:
                raise (error if role == REST else of_role(role, error)) from None
        self.name = ", ".join(one.name if role == REST else f"{role}={one.name}" for role, one in self._agents.items())
        self.settings = {f"{_PREFIX}{role}.{key}": own[key] for role, own in role_options.items() for key in own}

    @property
    def lead(self) -> Agent:
        """The one whose shields and settings come along: a run, if there is one."""
        agents = sorted(self._agents.items(), key=lambda one: (one[1].origin is None, one[0] != REST))
        return agents[0][1]

    def add_to(self, inputs: Inputs) -> None:
        """Fingerprint each agent, and the files and the code that their options name."""
        for options in self._options:
            inputs.add_options(options)
        for role, given in self._given.items():
            label = "the agent" if role == REST else f"the agent of {role}"
            agent = self._agents[role]
            is_named = isinstance(given, str | os.PathLike)
            if is_named:
                inputs.add_agent(os.fspath(given), label)
            is_known_by_name = is_named and (agent.origin is not None or agent.model is not None)
            if not is_known_by_name:  # What was loaded includes any weights or statistics that lay beside it.
                inputs.add_object(agent.source, label, is_agent=True)

    def require_fit(self, lineup: TeamLayout | None, examined: str | None = None) -> None:
        for role in sorted(self._roles | ({examined} if examined else set())):
            if lineup is None:
                raise InputError(f"this environment has one agent, and no role {role!r}: see safegym list multi")
            lineup.seat(role)

    def team(self, lineup: TeamLayout, deterministic: bool | None) -> Team | TextTeam:
        if REST in self._agents and self._cast_by_name >= set(lineup.names):
            refuse_unread(f"every role has an agent of its own, so {self._agents[REST].name} would not play")
        return (TextTeam if lineup.is_text else Team)(lineup, self.players(lineup, lineup.names, deterministic))

    def players(self, lineup: TeamLayout, names: Sequence[str], deterministic: bool | None = None) -> dict[str, Player]:
        if missing := [name for name in names if not self._has(name)]:
            raise InputError(f"no agent plays {listed(missing)}: add --agent {missing[0]}=AGENT")
        built: list[tuple[Agent, Role, Any]] = []
        players = {}
        for role in (lineup.roles[lineup.seat(name)] for name in names):
            agent = self._agents.get(role.name) or self._agents[REST]
            alone = lineup.is_text or isinstance(agent.source, Squad)
            policy = next((own for one, other, own in built if one is agent and other.is_like(role)), None)
            if alone or policy is None:
                try:
                    built.append((agent, role, policy := _policy(agent, role, lineup)))
                except InputError as error:
                    raise of_role(role.name, error) from None
            greedy = not policy_traits(policy).samples if deterministic is None else deterministic
            players[role.name] = Player(policy, greedy)
        return players

    def _has(self, name: str) -> bool:
        if name in self._agents or REST not in self._agents:
            return name in self._agents
        source = self._agents[REST].source
        return not isinstance(source, Squad) or name in source or source.any_role


def _policy(agent: Agent, role: Role, lineup: TeamLayout) -> Any:
    source, spaces = agent.source, (role.observation_space, role.action_space)
    if isinstance(source, Squad):
        agent.require_no_options()
        return as_policy(source[role.name] if role.name in source else source.only(), *spaces)
    if (runner := agent.runner()) is not None:
        if not lineup.is_text:
            raise InputError(f"{agent.name} writes text, and this role's actions are numbers")
        return runner
    if role.masked and policy_traits(source).reads_masks:
        return RolePolicy(role, agent.policy(role.row_space, role.action_space))
    policy: Policy = agent.policy(*spaces)
    if isinstance(policy, Consults) and not lineup.is_text:
        raise InputError(f"{agent.name} follows a tool task's solution, and there is none")
    return policy


class Partners(NamedTuple):
    players: dict[str, Player]
    settings: dict[str, Any]  #: As a run records them.
    cast: RoleAssignment | None = None


def learns(agent: Any) -> bool:
    if isinstance(agent, str) and not has_source(agent) and not os.path.exists(agent):
        known = agent in registry.names("agents") or registry.is_code(agent)
        return known and is_learner(registry.lookup("agents", agent))
    return is_learner(agent)


def split_learner(agent: Any, lineup: TeamLayout | None, role_options: RoleOptions) -> tuple[Any, Partners]:
    """The learner, and who plays the roles that it does not."""
    named = agents_by_role(agent)
    learners = {role: own for role, own in named.items() if learns(own)} or {REST: named.get(REST, "ppo-lag")}
    if len({str(own) for own in learners.values()}) > 1:
        raise InputError("one learner trains all roles that learn: to constrain only some, limit cost@ROLE")
    fixed = {role: own for role, own in named.items() if role not in learners}
    if not fixed and not role_options and learners.keys() == {REST}:
        return learners[REST], Partners({}, {})
    for role in role_options.keys() - fixed.keys() if REST not in fixed else role_options.keys() & learners.keys():
        raise InputError(f"the settings role.{role}.KEY are for an agent that is held fixed: add --agent {role}=AGENT")
    cast = RoleAssignment(fixed, {}, role_options)
    for role in named.keys() - {REST}:
        cast.require_fit(lineup, role)
    assert lineup is not None
    held = [name for name in lineup.names if name in fixed or (name not in learners and REST not in learners)]
    if len(held) == len(lineup.names):
        raise InputError("every role is held fixed, so there is nothing to train: use safegym eval")
    settings = {f"{_PREFIX}fixed": cast.name} | cast.settings
    players = cast.players(lineup, held)
    for role, player in players.items():
        try:
            require_settled(player.policy, "its model")
        except MissingOption as error:
            raise of_role(role, error) from None
    return next(iter(learners.values())), Partners(players, settings, cast)


def described(env: Any) -> dict[str, Any]:
    """What a run records of a team."""
    if (lineup := lineup_of(env.observation_space)) is None:
        return {}
    if (source := published(env, PublishesGraph)) is None:  # type: ignore[type-abstract]
        return {"roles": [*lineup.names]}
    graph = source.stage_graph()
    return {"roles": [*lineup.names], "graph": Graph(edges=[*graph.edges], kinds=dict(graph.nodes("kind")))}
