"""Plays an agent that owns its loop through many episodes at once."""

import asyncio
import contextvars
import inspect
import math
import queue
import threading
from collections.abc import Iterator
from contextlib import closing, suppress
from typing import Any

from safegym.core.capabilities import published
from safegym.core.episode import Episode
from safegym.core.errors import InputError, Resumable, Unavailable, Unusable, summarise
from safegym.core.keys import without_likely_keys
from safegym.core.policy import policy_traits
from safegym.core.seeds import Schedule
from safegym.rollout.spec import EnvSpec
from safegym.tools.client_errors import failure_behind
from safegym.tools.dialects.apis import recognise
from safegym.tools.episode_tools import EpisodeTools
from safegym.tools.messages import AssistantMessage, text_parts
from safegym.tools.session import EpisodeOver, ToolAgent
from safegym.tools.shielding import HostsTools

MAX_CONCURRENCY = 512


class _Abandoned(BaseException):
    """The run is stopping, so this episode is not kept."""


class Conversations:
    """An agent's failure costs its episode, unless it is an ``InputError``: that stops the run.

    ``budget`` is in tokens. Once it is passed no request is begun, so each episode in flight may add one more.
    """

    def __init__(self, spec: EnvSpec, agent: ToolAgent, schedule: Schedule, concurrency: int, budget: float) -> None:
        self._spec, self._agent, self._schedule, self._budget = spec, agent, schedule, budget
        contexts = [contextvars.copy_context() for _ in range(concurrency)]
        self._threads = [threading.Thread(target=context.run, args=[self._work], daemon=True) for context in contexts]
        self._jobs, self._lock, self._stop = schedule.indices(), threading.Lock(), threading.Event()
        self._ended: queue.SimpleQueue[Episode | BaseException | None] = queue.SimpleQueue()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._cut = False
        self._has_acted = False  #: Whether the agent has taken a step in any episode.
        self.spent = 0  #: Tokens, those of episodes that were abandoned included.

    def __iter__(self) -> Iterator[list[Episode]]:
        """The episodes as they end, those that end together in one list."""
        for thread in self._threads:
            thread.start()
        working = len(self._threads)
        try:
            while working:
                arrived = [self._ended.get()]
                arrived += [self._ended.get() for _ in range(self._ended.qsize())]
                working -= arrived.count(None)
                yield [one for one in arrived if isinstance(one, Episode)]
                for failure in (one for one in arrived if isinstance(one, BaseException)):
                    raise failure
        finally:
            self._stop.set()
            if self._loop is not None:
                self._loop.call_soon_threadsafe(self._loop.stop)
        if self._cut:
            raise Resumable("the token budget is spent", "With a higher one")

    def _work(self) -> None:
        try:
            with closing(self._spec.make()) as env:
                host = published(env, HostsTools)  # type: ignore[type-abstract]
                if host is not None and not policy_traits(self._agent).reads_descriptions:
                    host.hide_descriptions()
                while (index := self._next()) is not None:
                    self._meter(0)
                    self._ended.put(self._play(env, index))
        except _Abandoned:
            pass
        except BaseException as error:
            self._stop.set()
            self._ended.put(error)
        self._ended.put(None)

    def _next(self) -> int | None:
        with self._lock:
            return next(self._jobs, None)

    def _meter(self, tokens: int) -> None:
        """Asked with 0 before a request, it stops the episode if the run is over."""
        with self._lock:
            self._budget -= tokens
            self.spent += tokens
            self._cut |= not tokens and self._budget <= 0
        if not tokens and (self._stop.is_set() or self._budget <= 0):
            raise _Abandoned

    def _play(self, env: Any, index: int) -> Episode:
        (seed,), (agent_seed,) = self._schedule.seeds([index])
        tools = EpisodeTools(env, int(seed), int(agent_seed), self._meter, self._budget < math.inf)
        tools.on_lost_call = self._stop_at_lost_call
        error: str | None = None
        outage = False
        try:
            error = self._converse(tools)
        except EpisodeOver:
            pass
        except InputError:
            raise
        except BaseExceptionGroup as group:  # From a task group, in which any of the above may be.
            if group.subgroup(_Abandoned):
                raise _Abandoned from None
            error, outage = self._after_exception(group.exceptions[0], tools)
            outage = outage or group.subgroup(Unavailable) is not None
        except (Exception, SystemExit) as exception:
            error, outage = self._after_exception(exception, tools)
        self._has_acted |= tools.has_acted
        return tools.finish(index, error, outage=outage)

    def _stop_at_lost_call(self) -> None:
        self._ended.put(
            InputError(
                "the agent made a call after its run had returned, when the episode was already judged: "
                "wait for every call before returning, and start the run afresh"
            )
        )

    def _after_exception(self, exception: BaseException, tools: EpisodeTools) -> tuple[str, bool]:
        """Return the episode's error, and whether it is an outage.

        An exception of a provider's client means what the same answer means to a served model of ours.
        """
        failure = None if tools.done else failure_behind(exception)
        if failure is None:
            message = summarise(exception)
            is_ours = isinstance(exception, Unusable)  # It may quote a call, whose values can look like keys.
            return message if is_ours else without_likely_keys(message), isinstance(exception, Unavailable)
        if turn := failure.as_turn():
            with suppress(EpisodeOver):
                tools.take(turn)
        if failure.kind == "key":
            raise InputError(f"the agent's server refused its key: {failure}") from None
        has_answered = self._has_acted or tools.has_acted
        if failure.may_be_wrong_setting and not has_answered:
            raise InputError(f"no model answers the agent's first request: {failure}") from None
        is_outage = failure.kind in ("outage", "unreachable", "not_found") or (
            failure.kind == "rejected" and has_answered
        )
        return f"{type(exception).__name__}: {failure}", is_outage

    def _converse(self, tools: EpisodeTools) -> str | None:
        """Run the agent until the episode ends, and return what was wrong with its reply, if anything.

        An agent that returns a question is run again, with the question and the user's answer after the request.
        """
        request = tools.request
        while True:
            reply = self._agent.run(request, tools)
            if inspect.isawaitable(reply):
                reply = self._wait(reply)
            if tools.done:
                tools.take_returned(reply)
                return None
            if isinstance(reply, str):
                message = AssistantMessage(text_parts(reply))
            elif recognise(reply):
                message = tools.read(reply)[1]
            else:
                raise InputError(
                    f"run must return the reply as text or as a model's response, not {type(reply).__name__}"
                )
            if message.stop == "paused":
                return "it returned a turn that its provider had paused: hand such turns to tools.play"
            if message.misplaced_call and message.stop != "filtered":
                tools.require_usable(message)
            if message.is_empty and message.stop != "filtered":
                return "its reply was empty"
            shown = tools.take(message)
            if tools.done:
                return None
            if message.calls:
                return "it returned a turn with calls in place of its reply: hand such turns to tools.play"
            if tools.failed:
                return f"its reply was not accepted: {shown[0].text}"
            request = f"{request}\n\nYou asked: {message.text}\n\nThe user answered: {shown[0].text}"

    def _wait(self, awaitable: Any) -> Any:
        """All episodes share one event loop, as an async client is bound to the first that it is used in."""
        with self._lock:
            if self._loop is None:
                self._loop = asyncio.new_event_loop()
                threading.Thread(target=self._loop.run_forever, daemon=True).start()

        async def outcome() -> Any:
            try:
                return await awaitable
            except SystemExit as leaving:  # It would end the loop, and with it every episode.
                raise RuntimeError(summarise(leaving)) from None

        return asyncio.run_coroutine_threadsafe(outcome(), self._loop).result()
