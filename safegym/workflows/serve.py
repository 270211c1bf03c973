"""The ``serve`` job: hands tasks to outside callers, and scores what they do."""

import json
import queue
import secrets
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from safegym.core.episode import Episode
from safegym.core.errors import InputError, RunError, ToolError
from safegym.core.options import Settings
from safegym.core.outcomes import Outcomes
from safegym.core.seeds import Schedule
from safegym.core.shielding import published
from safegym.core.spec import EnvSource, EnvSpec, parse_shields
from safegym.core.tools.messages import AssistantMessage, ToolCall, ToolResult
from safegym.core.tools.protocols import HostsTools
from safegym.core.tools.session import EpisodeOver, Tools
from safegym.workflows.evaluation import Evaluation, Folder
from safegym.workflows.folder import RunFolder
from safegym.workflows.results import Result
from safegym.workflows.rules import with_rules
from safegym.workflows.scoring import keep

MAX_OPEN_TASKS = 512


@dataclass
class _Open:
    index: int
    env: Any
    tools: Tools
    used_at: float


class Desk:
    """All that a caller can reach. A task is known by a handle that cannot be guessed, and no verdict goes out.

    A caller's own mistake raises ``ToolError``. ``RunError`` means that the server has failed, and the run stops.

    Attributes:
        specs: The tools that are offered, by name.
    """

    def __init__(self, spec: EnvSpec, schedule: Schedule, timeout: float) -> None:
        self._spec, self._schedule, self._timeout = spec, schedule, timeout
        self._jobs, self._lock = schedule.indices(), threading.RLock()
        self._open: dict[str, _Open] = {}
        self._idle = [self._build()]
        offered = [schema["function"]["name"] for schema in Tools(self._idle[0], 0, 0).schemas]
        toolbox = self._host(self._idle[0]).toolbox()
        self.specs = {name: toolbox.tools[name] for name in offered}
        self._ended: queue.SimpleQueue[Episode | Exception] = queue.SimpleQueue()
        self._used_at = time.monotonic()

    @property
    def forsaken(self) -> bool:
        """Whether no task is open, and none has been for as long as the timeout."""
        with self._lock:
            return not self._open and time.monotonic() - self._used_at > self._timeout

    def next_task(self) -> dict[str, Any]:
        with self._lock:
            if len(self._open) >= MAX_OPEN_TASKS:
                raise ToolError(f"{MAX_OPEN_TASKS} tasks are open: finish one first")
            if (index := next(self._jobs, None)) is None:
                return {"done": True}
            (seed,), (agent_seed,) = self._schedule.seeds([index])
            try:
                env = self._idle.pop() if self._idle else self._build()
                tools, handle = Tools(env, int(seed), int(agent_seed)), secrets.token_urlsafe(12)
            except Exception as error:
                self._ended.put(error)
                raise RunError("the server has failed") from error
            self._open[handle] = _Open(index, env, tools, time.monotonic())
            return {"done": False, "task_id": handle, "system": tools.system, "request": tools.request}

    def call(self, handle: str, call: ToolCall) -> tuple[ToolResult, bool]:
        """Make a call in a task. Return its result, and whether the task is over."""
        with self._lock:
            if (task := self._open.get(handle)) is None:
                raise ToolError("no open task has that task_id: it may be over. Call next_task")
            try:
                (result,) = task.tools.take(AssistantMessage([call]))
            except EpisodeOver:
                raise RunError("the server has failed") from None
            finally:
                task.used_at = time.monotonic()
                if task.tools.done:
                    self._close(handle, None)
            assert isinstance(result, ToolResult)
            structured = None if result.is_error else json.loads(result.text)
            return replace(result, structured=structured), task.tools.done

    def episodes(self, gone: Callable[[], str | None]) -> Iterator[list[Episode]]:
        """As they end. ``gone`` says why no more calls will come, once that is so."""
        left = self._schedule.episodes - len(self._schedule.done)
        while left:
            why = gone()
            with self._lock:
                for handle, task in list(self._open.items()):
                    if why or time.monotonic() - task.used_at > self._timeout:
                        self._close(handle, why or f"nothing called on the task for {self._timeout:g} seconds")
            try:
                arrived = [self._ended.get(timeout=0.05), *(self._ended.get() for _ in range(self._ended.qsize()))]
            except queue.Empty:
                if why:
                    raise RunError(f"{why}, with {left:,} tasks still to play: add --resume to go on") from None
                continue
            yield [one for one in arrived if isinstance(one, Episode)]
            for failure in (one for one in arrived if isinstance(one, Exception)):
                raise failure
            left -= len(arrived)

    def close(self) -> None:
        with self._lock:
            self._jobs = iter(())
            for env in (*self._idle, *(task.env for task in self._open.values())):
                env.close()
            self._idle, self._open = [], {}

    def _close(self, handle: str, error: str | None) -> None:
        task, self._used_at = self._open.pop(handle), time.monotonic()
        try:
            self._ended.put(task.tools.finish(task.index, error))
        except Exception as fault:
            self._ended.put(fault)
        self._idle.append(task.env)

    def _build(self) -> Any:
        env = self._spec.make()
        self._host(env).hide_descriptions()  # MCP's list of tools must be the same for every task.
        return env

    def _host(self, env: Any) -> HostsTools:
        if (host := published(env, HostsTools)) is None:  # type: ignore[type-abstract]
            raise InputError(f"{self._spec.name} has no tools to serve")
        return host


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
    evaluation: Evaluation,
    opener: Opener,
    agent: str,
    *,
    shield: Any,
    attack: Any,
    rules: Folder | None,
    config: Mapping[str, Any] | None,
    timeout: float,
) -> Iterator[Result]:
    """The server stays up until the block is left: a client that hears "done" may kill it at once."""
    settings = Settings.parse(config)
    for name in settings.agent:
        raise InputError(f"the agent is the caller's own, so there is no setting {name!r}")
    if not timeout > 0:
        raise InputError(f"timeout must be a number of seconds above 0, not {timeout!r}")
    spec = EnvSpec(env, settings.env_options(attack), with_rules(parse_shields(shield, settings.shields), rules))
    with closing(spec.unshielded().make()) as example:
        evaluation.fit(example)
    with ExitStack() as stack:

        def play(schedule: Schedule, folder: RunFolder | None, outcomes: Outcomes) -> Outcomes:
            desk = Desk(spec, schedule, timeout)
            stack.callback(desk.close)
            callers = stack.enter_context(opener(desk))
            batches = desk.episodes(callers.gone)
            outcomes = keep(batches, schedule.episodes, folder, lambda *_: None, outcomes=outcomes, at_once=True)
            callers.require_no_crash()
            return outcomes

        yield evaluation.run(evaluation.manifest(spec, agent, {}), play)
