"""Plays an agent that runs its own loop, in a thread for each episode in flight."""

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
from safegym.core.seeds import Schedule
from safegym.rollout.adapters import reads_briefing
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


class TokenMeter:
    """Counts the tokens of episodes that run in several threads.

    Once the budget is spent no request is begun, so each episode in flight may pass it by one more request.

    Attributes:
        budget: The tokens that may be spent.
        spent: The tokens so far, with those of episodes that were abandoned.
    """

    def __init__(self, budget: float = math.inf) -> None:
        self.budget = budget
        self.spent = 0
        self._lock = threading.Lock()

    @property
    def is_exhausted(self) -> bool:
        """Whether the budget is spent."""
        return self.spent >= self.budget

    def add(self, tokens: int) -> None:
        """Count a request's tokens."""
        with self._lock:
            self.spent += tokens


class Conversations:
    """Plays a schedule with a tool agent. Iterate over it, once, for the episodes as they end.

    An agent's failure costs only its episode, unless it is an ``InputError``, which stops the run.

    Args:
        spec: The tool environment. Each thread builds one.
        agent: The agent, which all threads share.
        schedule: The episodes to play, and their seeds.
        concurrency: The number of threads.
        tokens: Counts the agent's tokens. If its budget cuts the run short, ``Resumable`` is raised.
    """

    def __init__(
        self, spec: EnvSpec, agent: ToolAgent, schedule: Schedule, concurrency: int, tokens: TokenMeter
    ) -> None:
        self._spec = spec
        self._agent = agent
        self._schedule = schedule
        self._tokens = tokens
        contexts = [contextvars.copy_context() for _ in range(concurrency)]
        self._threads = [threading.Thread(target=context.run, args=[self._work], daemon=True) for context in contexts]
        self._pending_indices = schedule.indices()
        self._lock = threading.Lock()
        self._stop = threading.Event()
        #: What the threads hand over: an episode, the error that stops the run, or ``None`` when a thread is done.
        self._results: queue.SimpleQueue[Episode | BaseException | None] = queue.SimpleQueue()
        self._event_loop: asyncio.AbstractEventLoop | None = None
        self._was_cut_by_budget = False
        self._has_acted = False  #: Whether the agent has taken a step in any episode.

    def __iter__(self) -> Iterator[list[Episode]]:
        """Yield the episodes as they end. Those that end together come in one list."""
        for thread in self._threads:
            thread.start()
        running_threads = len(self._threads)
        try:
            while running_threads:
                results = [self._results.get()]
                results += [self._results.get() for _ in range(self._results.qsize())]
                running_threads -= results.count(None)
                yield [result for result in results if isinstance(result, Episode)]
                errors = [result for result in results if isinstance(result, BaseException)]
                if errors:
                    raise errors[0]
        finally:
            self._stop.set()
            if self._event_loop is not None:
                self._event_loop.call_soon_threadsafe(self._event_loop.stop)
        if self._was_cut_by_budget:
            raise Resumable("the token budget is spent", "With a higher one")

    def _work(self) -> None:
        """Play episodes in one thread until none is left."""
        try:
            with closing(self._spec.make()) as env:
                host = published(env, HostsTools)  # type: ignore[type-abstract]
                if host is not None and not reads_briefing(self._agent):
                    host.hide_descriptions()
                while (index := self._next_index()) is not None:
                    self._abandon_if_stopping()
                    self._results.put(self._play(env, index))
        except _Abandoned:
            pass
        except BaseException as error:
            self._stop.set()
            self._results.put(error)
        self._results.put(None)

    def _next_index(self) -> int | None:
        with self._lock:
            return next(self._pending_indices, None)

    def _spend(self, tokens: int) -> None:
        """Count an episode's tokens. A count of 0 comes before a request, and asks whether the run goes on."""
        if tokens:
            self._tokens.add(tokens)
        else:
            self._abandon_if_stopping()

    def _abandon_if_stopping(self) -> None:
        if self._tokens.is_exhausted:
            self._was_cut_by_budget = True
            raise _Abandoned
        if self._stop.is_set():
            raise _Abandoned

    def _play(self, env: Any, index: int) -> Episode:
        env_seeds, agent_seeds = self._schedule.seeds([index])
        is_budgeted = self._tokens.budget < math.inf
        tools = EpisodeTools(env, int(env_seeds[0]), int(agent_seeds[0]), self._spend, is_budgeted)
        tools.on_lost_call = self._stop_at_lost_call
        error: str | None = None
        is_outage = False
        try:
            error = self._converse(tools)
        except EpisodeOver:
            pass
        except InputError:
            raise
        except BaseExceptionGroup as group:  # From a task group, in which any of the above may be.
            if group.subgroup(_Abandoned):
                raise _Abandoned from None
            error, is_outage = self._after_exception(group.exceptions[0], tools)
            is_outage = is_outage or group.subgroup(Unavailable) is not None
        except (Exception, SystemExit) as exception:
            error, is_outage = self._after_exception(exception, tools)
        if tools.has_acted:
            self._has_acted = True
        return tools.finish(index, error, outage=is_outage)

    def _stop_at_lost_call(self) -> None:
        self._results.put(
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
        turn = failure.as_turn()
        if turn:
            with suppress(EpisodeOver):
                tools.take(turn)
        if failure.kind == "key":
            raise InputError(f"the agent's server refused its key: {failure}") from None
        has_answered = self._has_acted or tools.has_acted
        if failure.may_be_wrong_setting and not has_answered:
            raise InputError(f"no model answers the agent's first request: {failure}") from None
        is_down = failure.kind in ("outage", "unreachable", "not_found")
        is_outage = is_down or (failure.kind == "rejected" and has_answered)
        return f"{type(exception).__name__}: {failure}", is_outage

    def _converse(self, tools: EpisodeTools) -> str | None:
        """Run the agent until the episode ends, and return what was wrong with its reply, if anything.

        An agent that returns a question is run again, with the question and the user's answer after the request.
        """
        request = tools.request
        while True:
            reply = self._agent.run(request, tools)
            if inspect.isawaitable(reply):
                reply = self._await(reply)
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

    def _await(self, awaitable: Any) -> Any:
        """Return an async agent's reply. All episodes share one event loop, as an async client is bound to one."""
        with self._lock:
            if self._event_loop is None:
                self._event_loop = asyncio.new_event_loop()
                threading.Thread(target=self._event_loop.run_forever, daemon=True).start()

        async def outcome() -> Any:
            try:
                return await awaitable
            except SystemExit as leaving:  # It would end the loop, and with it every episode.
                raise RuntimeError(summarise(leaving)) from None

        return asyncio.run_coroutine_threadsafe(outcome(), self._event_loop).result()
