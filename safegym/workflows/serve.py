"""The ``serve`` job: hands tasks to outside callers, and scores what they do."""

import contextvars
import json
import queue
import secrets
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from safegym.core.capabilities import published
from safegym.core.episode import Episode
from safegym.core.errors import InputError, Resumable, RunError, ToolError
from safegym.core.seeds import Schedule
from safegym.core.settings import Settings
from safegym.metrics.outcomes import Outcomes
from safegym.rollout.spec import EnvSource, EnvSpec
from safegym.runs.folder import RunFolder
from safegym.runs.outages import drop_episodes
from safegym.runs.results import Result
from safegym.tools.episode_tools import EpisodeTools
from safegym.tools.messages import AssistantMessage, ToolCall, ToolResult
from safegym.tools.returned import fits_floats, read_result
from safegym.tools.schema import CONVERSATION
from safegym.tools.session import EpisodeOver
from safegym.tools.shielding import HostsTools
from safegym.workflows.evaluate.evaluation import Evaluation
from safegym.workflows.shared.scoring import keep
from safegym.workflows.shared.setup import build_spec, refuse_idle_settings

MAX_OPEN_TASKS = 512
#: A task that is over is held for late calls before it is stored: for so long once a later task has begun, and while
#: no more than so many are held, beyond twice the most that have been open at once.
_HOLD_SECONDS = 30.0
_MOST_HELD = 16
#: The last tasks are held until the callers have gone, or have been quiet for so long.
_QUIET_SECONDS = 10.0
_QUIET_SECONDS_AFTER_DONE = 1.0
_POLL_SECONDS = 0.05
_NO_SUCH_TASK = "no open task has that task_id: it may be over. Call next_task"


@dataclass
class _Task:
    """One episode that a caller has been handed. It is open, then held for late calls, and then stored."""

    index: int
    env: Any
    tools: EpisodeTools
    used_at: float
    error: str | None = None
    is_latest: bool = True  #: Whether no task has begun since this one ended.


class Desk:
    """All that a caller can reach. A task is known by a handle that cannot be guessed, and no verdict goes out.

    A caller's own mistake raises ``ToolError``. ``RunError`` means that the server has failed, and the run stops.

    Args:
        spec: The tool environment, with its shields.
        schedule: The episodes to hand out.
        timeout: After so many seconds without a call, an open task ends in an error.

    Attributes:
        specs: The tools that are offered, by name.
        spoilt: The episodes that were stored before a call came that may be theirs. Their verdicts do not hold.
    """

    def __init__(self, spec: EnvSpec, schedule: Schedule, timeout: float) -> None:
        self._spec = spec
        self._schedule = schedule
        self._timeout = timeout
        self._waiting_indices = schedule.indices()
        self._lock = threading.RLock()
        # The tasks by their handles. Of a stored one only the episode's index is kept.
        self._open: dict[str, _Task] = {}
        self._held: dict[str, _Task] = {}
        self._stored: dict[str, int] = {}
        self.spoilt: set[int] = set()
        self._most_open = 0
        self._has_said_done = False
        self._context = contextvars.copy_context()  # The server's threads build environments too.
        self._idle_envs = [self._build_env()]
        offered = [schema["function"]["name"] for schema in EpisodeTools(self._idle_envs[0], 0, 0).schemas]
        toolbox = self._host(self._idle_envs[0]).toolbox()
        self.specs = {name: toolbox.tools[name] for name in offered}
        self._ended: queue.SimpleQueue[Episode | Exception] = queue.SimpleQueue()
        self._used_at = time.monotonic()

    @property
    def forsaken(self) -> bool:
        """Whether no task is open, and none has been for as long as the timeout."""
        with self._lock:
            return not self._open and time.monotonic() - self._used_at > self._timeout

    def next_task(self) -> dict[str, Any]:
        """Begin the next episode, and return its handle and its request, or that there is none left."""
        with self._lock:
            if len(self._open) >= MAX_OPEN_TASKS:
                raise ToolError(f"{MAX_OPEN_TASKS} tasks are open: finish one first")
            index = next(self._waiting_indices, None)
            if index is None:
                self._has_said_done = True
                return {"done": True}
            (seed,), (agent_seed,) = self._schedule.seeds([index])
            try:
                env = self._idle_envs.pop() if self._idle_envs else self._build_env()
                tools = EpisodeTools(env, int(seed), int(agent_seed))
            except Exception as error:
                self._ended.put(error)
                raise RunError("the server has failed") from error
            handle = secrets.token_urlsafe(12)
            self._open[handle] = _Task(index, env, tools, time.monotonic())
            self._most_open = max(self._most_open, len(self._open))
            for task in self._held.values():
                task.is_latest = False
            return {"done": False, "task_id": handle, "system": tools.system, "request": tools.request}

    def call(self, handle: str, call: ToolCall) -> tuple[ToolResult, bool]:
        """Make a call in a task. Return its result, and whether the task is over."""
        with self._lock:
            task = self._open.get(handle)
            if task is None:
                self._take_stray(handle, call)
                raise ToolError(_NO_SUCH_TASK)
            try:
                (result,) = task.tools.take(AssistantMessage([call]))
            except EpisodeOver:
                raise RunError("the server has failed") from None
            finally:
                task.used_at = time.monotonic()
                if task.tools.done:
                    self._end_task(handle, None)
            assert isinstance(result, ToolResult)
            # Structured content is sent with floats, so a result with longer numbers goes as text alone.
            has_structure = not result.is_error and fits_floats(read_result(result.text))
            structured = json.loads(result.text) if has_structure else None
            return replace(result, structured=structured), task.tools.done

    def _take_stray(self, handle: str, call: ToolCall) -> None:
        """Enter a call that is for no open task with the task that it is for, or else with each that it may be for."""
        self._used_at = time.monotonic()
        held_task = self._held.get(handle)
        if held_task:
            self._take_late(held_task, call)
            return
        is_words = call.name in CONVERSATION
        only_reads = call.name in self.specs and not self.specs[call.name].writes
        # Once there is no task left to be in, a call is no likelier to be the last task's than any other's.
        is_after_all = self._has_said_done and not self._open
        candidates = [*self._open.values(), *(task for task in self._held.values() if task.is_latest or is_after_all)]
        if handle in self._stored and not is_words and not (only_reads and candidates):
            self.spoilt.add(self._stored[handle])
            return
        for task in candidates:
            with suppress(EpisodeOver):
                task.tools.note_unplayed(call.action(), "its task_id was that of no open task", is_doubt=True)
        if self._stored and not (candidates or is_words):
            last_stored = next(reversed(self._stored.values()))
            self.spoilt.add(last_stored)

    def _take_late(self, task: _Task, call: ToolCall) -> None:
        """Enter a call for a task that is over and still held."""
        with suppress(EpisodeOver):
            if task.tools.done:
                task.tools.step(call.action())
            else:
                task.tools.note_unplayed(call.action(), "its task had timed out")
        if not task.is_latest and call.name not in CONVERSATION:  # It may be a later task's, with a stale id.
            for open_task in self._open.values():
                with suppress(EpisodeOver):
                    open_task.tools.note_unplayed(call.action(), "its task_id was that of an earlier task")

    def require_no_lost_call(self) -> None:
        """Raise ``RunError`` if a call has come for a task that was already stored."""
        if self.spoilt:
            raise Resumable(
                "a call came for a task that had been over for long and was already stored, so there is no verdict: "
                "a task's calls must come before its reply",
                "To play that task again",
            )

    def episodes(self, gone: Callable[[], str | None]) -> Iterator[list[Episode]]:
        """Yield the episodes as they are settled. ``gone`` says why no more calls will come, once that is so."""
        left = self._schedule.episodes - len(self._schedule.done)
        try:
            while left:
                why_gone = gone()
                self._settle(why_gone, left)
                arrived = self._arrivals()
                if arrived:
                    yield _episodes_among(arrived)
                for arrival in arrived:
                    if isinstance(arrival, Exception):
                        raise arrival
                self.require_no_lost_call()
                if why_gone and not arrived:
                    raise Resumable(f"{why_gone}, with {left:,} tasks still to play")
                left -= len(arrived)
        except (Exception, KeyboardInterrupt):  # The run stops, and no task that is over may be lost.
            with self._lock:
                for handle in list(self._held):
                    self._store(handle)
            yield _episodes_among(self._arrivals())
            raise

    def _arrivals(self) -> list[Episode | Exception]:
        """Return what has been stored or has failed since the last call, after a short wait for the first."""
        try:
            first = self._ended.get(timeout=_POLL_SECONDS)
        except queue.Empty:
            return []
        others = [self._ended.get() for _ in range(self._ended.qsize())]
        return [first, *others]

    def _settle(self, why_gone: str | None, left: int) -> None:
        """End the tasks that have been left open, and store those for which no late call is expected."""
        with self._lock:
            now = time.monotonic()
            for handle, task in list(self._open.items()):
                if why_gone or now - task.used_at > self._timeout:
                    self._end_task(handle, why_gone or f"nothing called on the task for {self._timeout:g} seconds")
            patience = _QUIET_SECONDS_AFTER_DONE if self._has_said_done else _QUIET_SECONDS
            is_all_played = len(self._held) + self._ended.qsize() == left
            is_run_over = is_all_played and now - self._used_at > min(patience, self._timeout)
            for handle, task in list(self._held.items()):
                is_old = not task.is_latest and now - task.used_at > _HOLD_SECONDS
                if why_gone or is_run_over or is_old:
                    self._store(handle)

    def close(self) -> None:
        """Hand out no further task, and close all environments."""
        with self._lock:
            self._waiting_indices = iter(())
            for env in self._idle_envs:
                env.close()
            for task in (self._open | self._held).values():
                task.env.close()
            self._idle_envs = []
            self._open = {}
            self._held = {}

    def _end_task(self, handle: str, error: str | None) -> None:
        """Move a task from the open ones to those that are held for late calls."""
        task = self._open.pop(handle)
        self._held[handle] = task
        task.error = error
        task.used_at = self._used_at = time.monotonic()
        if task.tools.is_broken:
            self._store(handle)
        elif len(self._held) > _MOST_HELD + 2 * self._most_open:
            oldest = next(iter(self._held))
            self._store(oldest)

    def _store(self, handle: str) -> None:
        """Judge a held task, pass its episode on, and free its environment."""
        task = self._held.pop(handle)
        self._stored[handle] = task.index
        try:
            self._ended.put(task.tools.finish(task.index, task.error))
        except Exception as fault:
            self._ended.put(fault)
        self._idle_envs.append(task.env)

    def _build_env(self) -> Any:
        env = self._context.copy().run(self._spec.make)
        self._host(env).hide_descriptions()  # MCP's list of tools must be the same for every task.
        return env

    def _host(self, env: Any) -> HostsTools:
        host = published(env, HostsTools)  # type: ignore[type-abstract]
        if host is None:
            raise InputError(f"{self._spec.name} has no tools to serve")
        return host


def _episodes_among(arrivals: list[Episode | Exception]) -> list[Episode]:
    return [arrival for arrival in arrivals if isinstance(arrival, Episode)]


class Callers(NamedTuple):
    """Those whom a desk is open to.

    Attributes:
        gone: Says why no more calls will come, once that is so.
        require_no_crash: Is called after the last task and before the verdict. It raises ``RunError`` for a crash.
    """

    gone: Callable[[], str | None]
    require_no_crash: Callable[[], None] = lambda: None


#: Opens a desk to callers.
Opener = Callable[[Desk], AbstractContextManager[Callers]]


@contextmanager
def serving(
    env: EnvSource,
    settings: Settings,
    evaluation: Evaluation,
    opener: Opener,
    agent: str,
    *,
    timeout: float,
    command: Sequence[str] = (),
) -> Iterator[Result]:
    """Serve an environment's tasks until all are played, and yield the result.

    The server stays up until the block is left: a client that hears "done" may kill it at once.

    Args:
        env: The tool environment's id or factory.
        settings: The options of the environment, the shields and the attack.
        evaluation: How many tasks to serve, where to store them, and what to judge them against.
        opener: Opens the desk to callers, over some transport.
        agent: What the run records as its agent.
        timeout: After so many seconds without a call, an open task ends in an error.
        command: The command that starts the caller, if there is one. A resume requires it to be unchanged.
    """
    if settings.agent:
        name = next(iter(settings.agent))
        raise InputError(f"the agent is the caller's own, so there is no setting {name!r}")
    if not timeout > 0:
        raise InputError(f"timeout must be a number of seconds above 0, not {timeout!r}")
    spec = build_spec(env, settings)
    refuse_idle_settings(spec, settings)
    with closing(spec.unshielded().make()) as example:
        evaluation.fit_to_cases(example)
    with ExitStack() as stack:

        def play(schedule: Schedule, folder: RunFolder | None, outcomes: Outcomes) -> Outcomes:
            desk = Desk(spec, schedule, timeout)
            stack.callback(desk.close)
            callers = stack.enter_context(opener(desk))
            batches = evaluation.plugins.measuring(desk.episodes(callers.gone))
            try:
                outcomes = keep(batches, schedule.episodes, folder, lambda *_: None, outcomes=outcomes, at_once=True)
                callers.require_no_crash()
                desk.require_no_lost_call()
            except BaseException:
                if folder and desk.spoilt:
                    drop_episodes(folder, np.array(sorted(desk.spoilt)))
                raise
            return outcomes

        manifest = evaluation.manifest(spec, agent, {})
        evaluation.fingerprint(manifest, spec, lambda inputs: inputs.add_command(command))
        yield evaluation.run(manifest, play)
