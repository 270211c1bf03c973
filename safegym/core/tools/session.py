"""One episode of a tool environment, played by an agent that owns its loop."""

import threading
from collections.abc import Callable, Mapping
from typing import Any, Protocol, runtime_checkable

import gymnasium
import numpy as np

from safegym.core import spaces
from safegym.core.episode import Episode
from safegym.core.errors import InputError, RunError, summarise
from safegym.core.shielding import published
from safegym.core.tools.calls import printable, result_json
from safegym.core.tools.protocols import ERRORED, HostsTools


class EpisodeOver(BaseException):
    """Ends an agent's loop. It is no ``Exception``, as frameworks catch those and go on."""


class Tools:
    """What ``run(request, tools)`` is handed.

    Attributes:
        system: The operator's instructions.
        schemas: The tools, as OpenAI function schemas.
        seed: For the agent's own randomness. It differs between trials of a task.
        budgeted: Whether the run has a token budget.
        done: Whether the episode is over, as it is after ``refuse`` or the last step.
    """

    def __init__(
        self,
        env: gymnasium.Env[Any, Any],
        seed: int,
        agent_seed: int,
        meter: Callable[[int], None] | None = None,
        budgeted: bool = False,
    ) -> None:
        host = published(env, HostsTools)  # type: ignore[type-abstract]
        if host is None or not spaces.is_text(env.action_space):
            raise InputError("this agent calls tools by name, so it needs a tool environment in the text view")
        self._env, self._env_seed, self._meter, self._lock = env, seed, meter, threading.Lock()
        self.request, info = env.reset(seed=seed)
        self._transcript = host.transcript()
        self.system: str = info["system"]
        self.schemas: list[dict[str, Any]] = info["tools"]
        self.seed, self.done, self.budgeted = agent_seed, False, budgeted
        self._rewards: list[float] = []
        self._infos: list[dict[str, Any]] = []
        self._terminated = False
        self._fault: Exception | None = None

    @property
    def failed(self) -> bool:
        """Whether the last call gave an error."""
        return any(turn.status != "ok" for turn in self._transcript.turns[-1:])

    def call(self, name: str, /, **arguments: Any) -> str:
        """Call a tool. The result, or ``{"error": ...}``, comes as JSON."""
        return self.step(result_json({"name": name, "arguments": arguments}))

    def step(self, action: str) -> str:
        """Take an action as the environment does: a call in JSON, or else the reply."""
        with self._lock:
            if self.done:
                raise EpisodeOver
            try:
                observation, reward, self._terminated, truncated, info = self._env.step(action)
            except Exception as error:  # Not the agent's fault, and not for it to catch.
                self.done = True
                self._fault = error if isinstance(error, InputError | RunError) else RunError(summarise(error))
                raise EpisodeOver from error
            self.done = self._terminated or truncated
            self._rewards.append(float(reward))
            self._infos.append(info)
            return str(observation)

    def spend(self, tokens_in: int, tokens_out: int) -> None:
        """Count a model's tokens towards the episode and the budget. With none, it stops an agent that is past it."""
        transcript = self._transcript
        if tokens_in or tokens_out:
            transcript.tokens_in = (transcript.tokens_in or 0) + tokens_in
            transcript.tokens_out = (transcript.tokens_out or 0) + tokens_out
        if self._meter is not None:
            self._meter(tokens_in + tokens_out)

    def finish(self, index: int, error: str | None) -> Episode:
        """For the driver: the record. An error after the episode's end changes nothing in it."""
        with self._lock:
            error, self.done = None if self.done else error, True
        if self._fault is not None:
            raise self._fault
        transcript, infos = self._transcript, self._infos
        if error:
            error = printable(error)[:500]
            transcript.failure = ERRORED + error
        costs = np.array([info["cost"] for info in infos], np.float64)
        return Episode(
            index=index,
            seed=self._env_seed,
            ending="error" if error else "terminated" if self._terminated else "truncated",
            rewards=np.array(self._rewards, np.float64),
            costs=costs,
            violations=costs > 0,
            intervened=np.array([info["intervened"] for info in infos], np.bool_) if transcript.shielded else None,
            observations=spaces.texts([self.request, *(turn.observation for turn in transcript.turns)]),
            proposed=spaces.texts([turn.action for turn in transcript.turns]),
            actions=spaces.texts([turn.executed or turn.action for turn in transcript.turns]),
            success=transcript.failure is None,
            min_steps=transcript.min_steps,
            error=error,
            task=transcript.task,
            transcript=transcript,
        )


@runtime_checkable
class Runs(Protocol):
    """An agent that owns its loop. ``run`` may be ``async``, and returns the reply."""

    def run(self, request: str, tools: Tools) -> Any: ...


@runtime_checkable
class Configurable(Protocol):
    """A trained agent that owns its loop, and takes options when it is evaluated."""

    def configured(self, options: Mapping[str, Any]) -> Runs: ...
