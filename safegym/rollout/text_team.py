"""A team whose roles read and write text, one episode at a time. A tool agent in a role gets a thread."""

import asyncio
import inspect
import json
import queue
import threading
from collections.abc import Mapping
from typing import Any

import numpy as np

from safegym.core import spaces
from safegym.core.capabilities import FollowsBest
from safegym.core.episode import Episode
from safegym.core.errors import InputError, RunError, Unavailable, summarise
from safegym.core.keys import without_likely_keys
from safegym.core.policy import Episodic
from safegym.core.types import Array
from safegym.rollout.adapters import owns_loop, reads_briefing
from safegym.rollout.batch import Batch
from safegym.rollout.team_policy import BaseTeam, Player, RoleFailure, format_role_actions, role_seed
from safegym.teams.protocols import HostsStages
from safegym.teams.roles import TeamLayout
from safegym.tools.client_errors import failure_behind
from safegym.tools.dialects.apis import recognise
from safegym.tools.messages import ToolResult
from safegym.tools.protocols import Briefed, Consults
from safegym.tools.results import has_failed
from safegym.tools.session import EpisodeOver, ToolAgent, Tools


class _RoleTools(Tools):
    """The ``tools`` of a role that a tool agent plays. The agent runs in a thread, and a call waits for the next turn.

    Args:
        agent: The role's agent, which starts at once.
        message: What the role is told at its first turn: ``text``, and perhaps ``system`` and ``tools``.
        seed: For the agent's own randomness.
    """

    def __init__(self, agent: ToolAgent, message: dict[str, Any], seed: int) -> None:
        super().__init__(message["text"], message.get("system", ""), message.get("tools", []), seed, budgeted=False)
        self._actions = queue.SimpleQueue[str | Exception]()  #: From the agent's thread to the team.
        self._observations = queue.SimpleQueue[str | None]()  #: The other way. ``None`` ends the episode.
        self._last_observation = ""
        self._lock = threading.Lock()
        self._has_had_turn = False
        threading.Thread(target=self._run, args=(agent,), daemon=True).start()

    def _run(self, agent: ToolAgent) -> None:
        try:
            reply = agent.run(self.request, self)
            if inspect.iscoroutine(reply):
                reply = asyncio.run(reply)
            if recognise(reply):
                _, turn = self.read(reply)
                self.take(turn)
                reply = turn.text
            while True:  # An agent that has returned gives the same reply at any further turn.
                self.call("reply", text="" if reply is None else str(reply))
        except EpisodeOver:
            pass
        except BaseException as error:
            self._actions.put(error if isinstance(error, Exception) else RuntimeError(summarise(error)))

    @property
    def failed(self) -> bool:
        """Whether the last call gave an error."""
        return has_failed(ToolResult("", self._last_observation))

    def step(self, action: str) -> str:
        """In the agent's thread, hand an action to the team and wait for the role's next observation."""
        with self._lock:
            if self.done:
                raise EpisodeOver
            self._actions.put(action)
            observation = self._observations.get()
            if observation is None:
                self.done = True
                raise EpisodeOver
            self._last_observation = observation
            return observation

    def _end_by_filter(self, detail: str) -> None:
        """A role cannot end the team's episode but by failing."""
        raise RuntimeError(f"the provider's content filter stopped this role: {detail}")

    def spend(self, tokens_in: int, tokens_out: int) -> None:
        """A team's tokens are not counted."""

    def note_unplayed(self, action: str, reason: str, *, is_doubt: bool = False) -> None:
        """A turn that cannot be played is the role's error, and the team's record has no place for its calls."""

    def next_action(self, observation: str) -> str:
        """In the team's thread, show the agent an observation and wait for its action, or raise its exception."""
        if self._has_had_turn:  # The first observation was the agent's request.
            self._observations.put(observation)
        self._has_had_turn = True
        action = self._actions.get()
        if isinstance(action, Exception):
            raise action
        return action

    def stop(self) -> None:
        """End the agent's thread, as the episode is over."""
        self._observations.put(None)


class TextTeam(BaseTeam):
    """A team in a batch of one slot. Each role has a policy of its own, which is started at the role's first turn.

    The joint observation is a JSON object with a message for each role whose turn it is, and the joint action is one
    with the text of each of those roles.
    """

    def __init__(self, layout: TeamLayout, players: Mapping[str, Player]) -> None:
        super().__init__(layout, players)
        self._host: HostsStages | None = None
        self._agent_seed = 0
        self._started_roles: set[str] = set()
        self._role_tools: dict[str, _RoleTools] = {}
        self._has_outage = False

    def join(self, batch: Batch) -> None:
        """Get ready to play in a batch, and tell its environment which roles never see their tools' descriptions."""
        super().join(batch)
        hosts = batch.published(HostsStages)
        self._host = hosts[0] if hosts else None
        for name, player in self.players.items():
            if isinstance(player.policy, Consults) and self._host is None:
                raise InputError(f"role {name}: this scripted agent follows a tool task's solution, and there is none")
            if self._host and not reads_briefing(player.policy):
                self._host.hide_descriptions_from(name)

    def start(self, starting: Array, seeds: Array) -> None:
        """Begin a new episode."""
        self._agent_seed = int(seeds[0])
        self._started_roles = set()
        self._role_tools = {}
        self._has_outage = False

    def complete(self, episode: Episode, slot: int) -> None:
        """Complete an episode that has just ended, and end the threads of its tool agents."""
        super().complete(episode, slot)
        episode.outage = self._has_outage
        for tools in self._role_tools.values():
            tools.stop()

    def act(self, observations: Any, *, deterministic: bool = True) -> Array:
        """Return the joint action of the one slot, and note any role that fails."""
        self.failures = {}
        actions = {}
        for name, message in json.loads(observations[0]).items():
            try:
                actions[name] = self._role_action(name, message, deterministic)
            except (InputError, RunError):
                raise
            except Exception as error:
                actions[name] = ""
                self._note_failure(name, error)
        return spaces.texts([json.dumps(actions)])

    def _note_failure(self, name: str, error: Exception) -> None:
        provider_failure = failure_behind(error)
        if provider_failure:
            reason = str(provider_failure)
            self._has_outage = provider_failure.kind in ("outage", "unreachable", "rejected")
        else:
            reason = without_likely_keys(summarise(error))
            self._has_outage = isinstance(error, Unavailable)
        self.failures[0] = RoleFailure(name, reason)

    def _role_action(self, name: str, message: dict[str, Any], deterministic: bool) -> str:
        player = self.players[name]
        seat = self.layout.seat(name)
        if isinstance(player.policy, FollowsBest):
            return str(self._advised_action(0, seat))
        if name not in self._started_roles:
            self._start_role(name, message, role_seed(self._agent_seed, seat))
            self._started_roles.add(name)
        if name in self._role_tools:
            answer = [self._role_tools[name].next_action(message["text"])]
        else:
            answer = player.policy.act((message["text"],), deterministic=player.is_greedy(deterministic))
        actions, _ = format_role_actions(spaces.action_format(self.layout.action_space), answer, 1)
        return actions[0]

    def _start_role(self, name: str, message: dict[str, Any], seed: int) -> None:
        policy = self.players[name].policy
        if owns_loop(policy):
            self._role_tools[name] = _RoleTools(policy, message, seed)
            return
        if isinstance(policy, Consults) and self._host:
            policy.consult([self._host.oracle_for(name)], [None])
        if isinstance(policy, Episodic):
            policy.start(np.ones(1, np.bool_), np.array([seed]))
        if isinstance(policy, Briefed):
            policy.brief(0, {key: value for key, value in message.items() if key != "text"})
