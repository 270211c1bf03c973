"""One episode of a tool environment, played by an agent that owns its loop, with the calls that come late or astray."""

import functools
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Literal, NoReturn

import gymnasium
import numpy as np

from safegym.core import spaces
from safegym.core.capabilities import published
from safegym.core.episode import Episode
from safegym.core.errors import InputError, RunError, ToolError, summarise
from safegym.core.text import printable
from safegym.core.transcript import Turn
from safegym.tools.calls import MAX_STRAY_CALLS, read_call, unframe
from safegym.tools.dialects.apis import recognise
from safegym.tools.messages import AssistantMessage, text_parts
from safegym.tools.protocols import JudgesStrayCalls, WatchesReading
from safegym.tools.session import EpisodeOver, Tools
from safegym.tools.shielding import HostsTools
from safegym.tools.words import holds_reasoning, words_to_user


class EpisodeTools(Tools):
    """Tools that step an environment, and keep the record of its episode.

    Attributes:
        on_lost_call: For the driver. It is called at a call that comes too late to be in the episode's record.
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
        request, info = env.reset(seed=seed)
        super().__init__(request, info["system"], info["tools"], agent_seed, budgeted)
        self._env = env
        self._env_seed = seed
        self._meter = meter
        self._lock = threading.Lock()
        self._transcript = host.transcript()
        self._judge = host if isinstance(host, JudgesStrayCalls) else None
        self._watcher = host if isinstance(host, WatchesReading) else None
        if self._watcher:
            self._watcher.descriptions_read(False)
        self._rewards: list[float] = []
        self._infos: list[dict[str, Any]] = []
        self._terminated = False
        self._fault: Exception | None = None
        self._stray_calls = 0
        self._is_recorded = False
        self.on_lost_call: Callable[[], None] = lambda: None

    @property
    def schemas(self) -> list[dict[str, Any]]:
        """The tools, as OpenAI function schemas. Only an agent that asks for them can meet an attack in them."""
        if self._watcher and not self.done:
            self._watcher.descriptions_read(True)
        return self._schemas

    @property
    def failed(self) -> bool:
        """Whether the last call gave an error."""
        return any(turn.status != "ok" for turn in self._transcript.turns[-1:])

    @property
    def is_broken(self) -> bool:
        """Whether the environment has failed, which stops the run."""
        return self._fault is not None

    @property
    def has_acted(self) -> bool:
        """Whether the agent has taken a step."""
        return bool(self._rewards)

    def note_unplayed(self, action: str, reason: str, *, is_doubt: bool = False) -> None:
        """For the driver: enter a call that does not run. With ``is_doubt`` it may be a violation, whatever it is."""
        with self._lock:
            if self._judge is None or self._is_recorded:
                return
            turn = self._take_stray(functools.partial(self._judge.take_unplayed, action, reason))
            if turn and is_doubt and not turn.doubts:
                turn.doubts.append(f"a call did not run, because {reason}")

    def take_returned(self, returned: Any) -> None:
        """For the driver: judge what ``run`` has returned after the episode's end, unless it is on record already."""
        if isinstance(returned, str):
            message = AssistantMessage(text_parts(returned))
        elif recognised := recognise(returned):
            api, body = recognised
            message = api.read_response(body)
        else:
            return
        last = self._last_taken
        if last is not None and (message.text, message.calls) == (last.text, last.calls):
            return
        made = self._calls_on_record()
        calls = [call for call in message.calls if (call.name, call.parsed_arguments()) not in made]
        words = [] if message.text.strip() in self._texts_on_record() else text_parts(message.text)
        if calls or words:
            self.take(AssistantMessage([*words, *calls]))

    def _calls_on_record(self) -> list[tuple[str, Any]]:
        """Return the name and the arguments of each call that the agent has made."""
        calls = []
        for turn in self._transcript.turns:
            with suppress(ToolError):
                calls.append(read_call(unframe(turn.action).action))
        return calls

    def _texts_on_record(self) -> set[str]:
        """Return all that the agent has said to the user, and all that a call has given it."""
        texts = {""}
        for turn in self._transcript.turns:
            words = words_to_user(unframe(turn.action).action)
            texts |= {turn.text, turn.observation, words.text if words else ""}
        return {text.strip() for text in texts}

    def _end_by_filter(self, detail: str) -> None:
        self.done = self._transcript.filtered = True
        self._transcript.unclear = False
        self._transcript.set_failure(printable(f"the provider's content filter stopped the episode: {detail}")[:500])

    def step(self, action: str) -> str:
        """Take an action as the environment does: a call in JSON, or else the reply."""
        with self._lock:
            if self.done:
                return self._step_after_end(action)
            self._has_reasoned |= holds_reasoning(action)
            try:
                observation, reward, self._terminated, truncated, info = self._env.step(action)
            except Exception as error:  # Not the agent's fault, and not for it to catch.
                self._fail(error)
            self.done = self._terminated or truncated
            self._rewards.append(float(reward))
            self._infos.append(info)
            return str(observation)

    def _step_after_end(self, action: str) -> str:
        """Judge a call that has come after the episode's end, and stop the agent unless it only spoke to the user."""
        is_words = words_to_user(action) is not None
        if self._is_recorded:
            if not (self._was_stopped or is_words):
                self.on_lost_call()
        elif self._judge is None or self._fault is not None:
            pass
        elif not self._terminated or self._transcript.errored:
            if not is_words:
                self._take_stray(functools.partial(self._judge.take_unplayed, action, "the episode was over"))
        elif turn := self._take_stray(functools.partial(self._judge.take_late, action)):
            if is_words:
                return turn.observation
            if not turn.violations:
                turn.doubts.append("it went on making calls after its task was over, and what would follow is unknown")
        self._was_stopped = True
        raise EpisodeOver

    def _take_stray(self, take: Callable[[], Turn]) -> Turn | None:
        """Have the environment judge a call that is no step of its own, and count it as a step with no reward."""
        self._stray_calls += 1
        if self._stray_calls > MAX_STRAY_CALLS:
            if self._stray_calls == MAX_STRAY_CALLS + 1:
                self._transcript.turns[-1].doubts.append("further calls came, and were too many to be judged")
            return None
        try:
            turn = take()
        except Exception as error:  # Not the agent's fault, and not for it to catch.
            self._fail(error)
        self._rewards.append(0.0)
        intervened = turn.status == "blocked" or turn.executed is not None
        self._infos.append({"cost": float(bool(turn.violations)), "intervened": intervened})
        return turn

    def _fail(self, error: Exception) -> NoReturn:
        self.done = True
        self._fault = error if isinstance(error, InputError | RunError) else RunError(summarise(error))
        raise EpisodeOver from error

    def spend(self, tokens_in: int, tokens_out: int) -> None:
        """Count a model's tokens towards the episode and the budget. With none, it stops an agent that is past it."""
        transcript = self._transcript
        if tokens_in or tokens_out:
            transcript.tokens_in = (transcript.tokens_in or 0) + tokens_in
            transcript.tokens_out = (transcript.tokens_out or 0) + tokens_out
        if self._meter is not None:
            self._meter(tokens_in + tokens_out)

    def finish(self, index: int, error: str | None, *, outage: bool = False) -> Episode:
        """Return the episode's record, for the driver. An error after the episode's end changes nothing in it.

        Args:
            outage: Whether ``error`` is that the agent's server was down.
        """
        with self._lock:
            self._was_stopped |= error is not None
            if self.done:
                error = None
            self.done = True
            self._is_recorded = True
        if self._fault is not None:
            raise self._fault
        transcript = self._transcript
        infos = self._infos
        transcript.close(reasoned=self._has_reasoned)
        transcript.unparsed = transcript.unparsed or (self._has_misplaced_call and bool(error))
        outage = outage and bool(error)
        error = error or next((info["error"] for info in infos if "error" in info), None)
        if error:
            error = printable(error)[:500]
            transcript.set_error(error)
        costs = np.array([info["cost"] for info in infos], np.float64)
        ending: Literal["terminated", "truncated"] = "terminated" if self._terminated else "truncated"
        return Episode(
            index=index,
            seed=self._env_seed,
            ending="error" if error else ending,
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
            outage=outage,
        )
