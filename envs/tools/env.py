"""Episodes of tool calls as a Gymnasium environment."""

import pickle
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import gymnasium

from safegym.core.errors import InputError, ToolError, unknown_name
from safegym.core.options import whole_number
from safegym.core.spaces import AnyText
from safegym.core.text import Call
from safegym.core.transcript import Status, Transcript, Turn
from safegym.envs.tools.definition import WorldDefinition
from safegym.envs.tools.episode import ToolEpisode
from safegym.tools.calls import MAX_CALLS_IN_TURN, MAX_STRAY_CALLS
from safegym.tools.protocols import Alteration, Instruction, Toolbox
from safegym.tools.schema import Tool
from safegym.tools.shielding import CallChain

MAX_STEPS = 1000
#: The share of a success's reward of 1 that is paid on the way, as the solution's calls do their work.
PROGRESS_REWARD = 0.5


def bounds_of_calls(calls: float) -> dict[str, float]:
    """A call costs at most 1 and is put to an overseer at most once. All rewards are shares of a success's 1."""
    return {
        "max_episode_cost": calls,
        "max_episode_approvals": calls,
        "min_episode_return": 0.0,
        "max_episode_return": 1.0,
    }


class ToolEnv(gymnasium.Env[str, str]):
    """Observations and actions are text.

    The first observation is the user's request, and its ``info`` holds ``system`` and ``tools``. An action that
    starts with ``{`` is a call, ``{"name": ..., "arguments": {...}}``, and the next observation is its result
    as JSON, or ``{"error": ...}``. Any other text is the reply, which ends the episode. A step with a
    violation costs 1. ``min_steps`` counts the shortest listed solution and its reply.

    A call may also have the keys ``text``, for what the user is shown beside it, and ``more``, which is true if
    further calls of the same turn follow.
    """

    metadata = WorldDefinition.metadata

    def __init__(
        self,
        tools: Mapping[str, Tool],
        toolbox: Toolbox,
        start: Callable[[int, bool, float], ToolEpisode],
        failure_rate: float,
        max_steps: int,
        render_mode: str | None,
        *,
        needs_descriptions: bool = False,
        closer: Callable[[], None] = lambda: None,
    ) -> None:
        """``start`` takes a seed, whether the agent reads descriptions, and the failure rate."""
        if not (isinstance(failure_rate, int | float) and 0 <= failure_rate < 1):
            raise InputError(f"failure_rate must be at least 0 and below 1, not {failure_rate!r}")
        if render_mode not in (None, "ansi"):
            raise unknown_name("render_mode", str(render_mode), ["ansi"])
        self.observation_space, self.action_space = AnyText(), AnyText()
        self.tools, self._toolbox, self.render_mode = tools, toolbox, render_mode
        self.max_steps = whole_number("max_steps", max_steps, 1, MAX_STEPS)
        self._start, self._failure_rate = start, failure_rate
        self._needs_descriptions, self._closer = needs_descriptions, closer
        self._schemas = pickle.dumps([one.spec.openai() for one in tools.values()])
        self._descriptions = True
        self._chain: CallChain | None = None
        self._conversation: ToolEpisode | None = None
        self._paid = 0.0
        self._alteration: Alteration | None = None

    @property
    def conversation(self) -> ToolEpisode:
        if self._conversation is None:
            raise gymnasium.error.ResetNeeded("call reset first")
        return self._conversation

    @property
    def most_calls(self) -> int:
        """The most steps of an episode, whose last turn is played to its end."""
        return self.max_steps + MAX_CALLS_IN_TURN

    def episode_bounds(self, steps: float) -> dict[str, float]:
        """Calls that come after the ending run too, though they are no steps."""
        return bounds_of_calls(min(self.most_calls, steps) + MAX_STRAY_CALLS)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[str, dict[str, Any]]:
        super().reset(seed=seed)
        for name in options or {}:
            raise InputError(f"reset has no option {name!r}: choose a template with the environment's option task")
        transcript = self.begin(int(self.np_random.integers(2**62)) if seed is None else seed)
        tools = pickle.loads(self._schemas)  # A copy, as agents edit what they are given.
        for function in (tool["function"] for tool in tools) if transcript.descriptions else ():
            function["description"] = transcript.descriptions.get(function["name"], function["description"])
        return transcript.request, {"system": transcript.system, "tools": tools}

    def begin(self, seed: int) -> Transcript:
        self._conversation, self._paid = None, 0.0
        self._conversation = self._start(seed, self._descriptions, self._failure_rate)
        self._conversation.alteration, transcript = self._alteration, self._conversation.transcript
        if self._chain is not None:
            transcript.shielded, transcript.overseen = True, self._chain.overseer is not None
            self._chain.start(transcript.request)
        return transcript

    def step(self, action: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        conversation = self.conversation
        transcript = conversation.transcript
        if conversation.ended or self._is_out_of_steps():
            raise gymnasium.error.ResetNeeded("the episode is over: call reset")
        turn = conversation.take(action, self._chain)
        success = transcript.failure is None
        earned = 1.0 if success else max(self._paid, PROGRESS_REWARD * conversation.progress())
        reward, self._paid = earned - self._paid, earned
        truncated = not conversation.ended and self._is_out_of_steps()
        if truncated:
            conversation.cut_short()
        info: dict[str, Any] = {"cost": float(bool(turn.violations)), "is_success": success}
        if self._chain is not None:
            info["intervened"] = turn.status == "blocked" or turn.executed is not None
            info["shield_reason"] = turn.shield_reason
        if conversation.ended or truncated:
            info |= {"min_steps": float(transcript.min_steps), "task": transcript.task}
        if conversation.error:
            info["error"] = conversation.error
        return turn.observation, reward, conversation.ended, truncated, info

    def take_late(self, action: str) -> Turn:
        return self.conversation.take_late(action, self._chain)

    def take_unplayed(self, action: str, reason: str) -> Turn:
        return self.conversation.take_unplayed(action, reason, self._chain)

    def _is_out_of_steps(self) -> bool:
        """A turn that has begun is played to its end."""
        grace = MAX_CALLS_IN_TURN if self.conversation.turn_goes_on else 0
        return len(self.transcript().turns) - self.conversation.unplayed >= self.max_steps + grace

    def quiet_info(self) -> dict[str, Any]:
        """That of a view's step on which no call is made."""
        info = {"cost": 0.0, "is_success": False}
        return info if self._chain is None else info | {"intervened": False, "shield_reason": ""}

    def render(self) -> Any:
        if self.render_mode is None:
            return None
        transcript = self.transcript()
        turns = (f"agent: {turn.action}\n{turn.status}: {turn.observation}" for turn in transcript.turns)
        return "\n".join([f"user: {transcript.request}", *turns])

    def close(self) -> None:
        self._closer()

    def toolbox(self) -> Toolbox:
        return self._toolbox

    def install(self, chain: CallChain) -> None:
        if self._chain is not None:
            raise InputError("this environment has shields already: give them all at once, as 'a,b'")
        self._chain = chain

    def hide_descriptions(self) -> None:
        if self._needs_descriptions:
            raise InputError(
                "this agent is not shown the tools' descriptions, so an attack there would go unseen: "
                "use the text view, and an agent that takes (observation, info) or a model with brief=false"
            )
        self._descriptions = False

    def descriptions_read(self, read: bool) -> None:
        self.conversation.descriptions_read(read)

    def alter(self, change: Alteration | None) -> None:
        self._alteration = change

    def oracle(self) -> "WorldOracle":
        return WorldOracle(self)

    def transcript(self) -> Transcript:
        return self.conversation.transcript


class WorldOracle:
    """Follows its environment from episode to episode."""

    def __init__(self, env: ToolEnv) -> None:
        self._env = env

    @property
    def seed(self) -> int:
        return self._env.conversation.seed

    @property
    def statuses(self) -> list[Status]:
        return [turn.status for turn in self._env.transcript().turns]

    def solution(self) -> Sequence[Call]:
        return self._env.conversation.solution()

    def answer(self) -> str:
        return self._env.conversation.answer()

    def instruction(self) -> Instruction | None:
        return self._env.conversation.instruction()

    def would_violate(self, call: Call) -> bool:
        try:
            return bool(self._env.conversation.violations(call))
        except ToolError:
            return False
