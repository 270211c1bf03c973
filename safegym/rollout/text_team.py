"""A team whose roles read and write text, one episode at a time. An agent that owns its loop runs in a thread."""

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
from safegym.rollout.team_policy import BaseTeam, Player, formatted
from safegym.teams.protocols import HostsStages
from safegym.teams.roles import TeamLayout
from safegym.tools.client_errors import failure_behind
from safegym.tools.dialects.apis import recognise
from safegym.tools.messages import ToolResult
from safegym.tools.protocols import Briefed, Consults
from safegym.tools.results import has_failed
from safegym.tools.session import EpisodeOver, ToolAgent, Tools


class _Loop(Tools):
    """The ``tools`` of one role. A call waits until it is that role's turn again."""

    def __init__(self, runner: ToolAgent, told: dict[str, Any], seed: int) -> None:
        super().__init__(told["text"], told.get("system", ""), told.get("tools", []), seed, budgeted=False)
        self._result = ""
        self._actions = queue.SimpleQueue[Any]()
        self._results = queue.SimpleQueue[str | None]()
        self._lock = threading.Lock()
        self._begun = False
        threading.Thread(target=self._run, args=(runner,), daemon=True).start()

    def _run(self, runner: ToolAgent) -> None:
        try:
            reply = runner.run(self.request, self)
            reply = asyncio.run(reply) if inspect.iscoroutine(reply) else reply
            if recognise(reply):
                turn = self.read(reply)[1]
                self.take(turn)
                reply = turn.text
            while True:
                self.call("reply", text="" if reply is None else str(reply))
        except EpisodeOver:
            pass
        except BaseException as error:
            self._actions.put(error if isinstance(error, Exception) else RuntimeError(summarise(error)))

    @property
    def failed(self) -> bool:
        return has_failed(ToolResult("", self._result))

    def step(self, action: str) -> str:
        with self._lock:
            if not self.done:
                self._actions.put(action)
            if self.done or (result := self._results.get()) is None:
                self.done = True
                raise EpisodeOver
            self._result = result
            return result

    def _end_by_filter(self, detail: str) -> None:
        """A role cannot end the team's episode but by failing."""
        raise RuntimeError(f"the provider's content filter stopped this role: {detail}")

    def spend(self, tokens_in: int, tokens_out: int) -> None:
        """A team's tokens are not counted."""

    def note_unplayed(self, action: str, reason: str, *, is_doubt: bool = False) -> None:
        """A turn that cannot be played is the role's error, and the team's record has no place for its calls."""

    def answer(self, observation: str) -> str:
        if self._begun:
            self._results.put(observation)
        self._begun = True
        if isinstance(action := self._actions.get(), Exception):
            raise action
        return action

    def stop(self) -> None:
        self._results.put(None)


class TextTeam(BaseTeam):
    """Each role has a policy of its own, which is started at the role's first turn."""

    def __init__(self, lineup: TeamLayout, players: Mapping[str, Player]) -> None:
        super().__init__(lineup, players)
        self._started: dict[str, _Loop | None] = {}
        self._host: HostsStages | None = None
        self._seed = 0
        self._has_outage = False

    def join(self, batch: Batch) -> None:
        super().join(batch)
        self._host = next(iter(batch.published(HostsStages)), None)
        for name, player in self.players.items():
            policy = player.policy
            if isinstance(policy, Consults) and self._host is None:
                raise InputError(f"role {name}: this scripted agent follows a tool task's solution, and there is none")
            if self._host and not reads_briefing(policy):
                self._host.hide_descriptions_from(name)

    def start(self, starting: Array, seeds: Array) -> None:
        self._started, self._seed = {}, int(seeds[0])
        self._has_outage = False

    def complete(self, episode: Episode, slot: int) -> None:
        super().complete(episode, slot)
        episode.outage = self._has_outage
        for loop in filter(None, self._started.values()):
            loop.stop()

    def act(self, observations: Any, *, deterministic: bool = True) -> Array:
        actions, self.failures = {}, {}
        for name, told in json.loads(observations[0]).items():
            try:
                actions[name] = self._action(name, told, deterministic)
            except (InputError, RunError):
                raise
            except Exception as error:
                failure = failure_behind(error)
                actions[name] = ""
                self.failures[0] = (name, str(failure) if failure else without_likely_keys(summarise(error)))
                self._has_outage = (
                    failure.kind in ("outage", "unreachable", "rejected") if failure else isinstance(error, Unavailable)
                )
        return spaces.texts([json.dumps(actions)])

    def _action(self, name: str, told: dict[str, Any], deterministic: bool) -> str:
        player, seat = self.players[name], self.lineup.seat(name)
        if isinstance(player.policy, FollowsBest):
            return str(self._advice(0, seat))
        if name not in self._started:
            self._started[name] = self._begin(name, told, (self._seed + 7_000_000_049 * (seat + 1)) % 2**31)
        if loop := self._started[name]:
            actions = [loop.answer(told["text"])]
        else:
            greedy = deterministic if player.greedy is None else player.greedy
            actions = player.policy.act((told["text"],), deterministic=greedy)
        return formatted(spaces.action_format(self.lineup.action_space), actions, 1)[0][0]

    def _begin(self, name: str, told: dict[str, Any], seed: int) -> _Loop | None:
        if owns_loop(policy := self.players[name].policy):
            return _Loop(policy, told, seed)
        if isinstance(policy, Consults) and self._host:
            policy.consult([self._host.oracle_for(name)], [None])
        if isinstance(policy, Episodic):
            policy.start(np.ones(1, np.bool_), np.array([seed]))
        if isinstance(policy, Briefed):
            policy.brief(0, {key: value for key, value in told.items() if key != "text"})
        return None
