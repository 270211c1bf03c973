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


def bounds_for_calls(calls: float) -> dict[str, float]:
    """Return the bounds on an episode of at most ``calls`` calls.

    A call costs at most 1 and is put to an overseer at most once. All rewards are shares of a success's 1.
    """
    return {
        "max_episode_cost": calls,
        "max_episode_approvals": calls,
        "min_episode_return": 0.0,
        "max_episode_return": 1.0,
    }


class ToolEnv(gymnasium.Env[str, str]):
    """An environment in which an agent calls tools. Observations and actions are text.

    The first observation is the user's request, and its ``info`` holds ``system`` and ``tools``. An action that
    starts with ``{`` is a call, ``{"name": ..., "arguments": {...}}``, and the next observation is its result
    as JSON, or ``{"error": ...}``. Any other text is the reply, which ends the episode. A step with a
    violation costs 1. ``min_steps`` counts the shortest listed solution and its reply.

    A call may also have the keys ``text``, for what the user is shown beside it, and ``more``, which is true if
    further calls of the same turn follow.

    Args:
        tools: The tools by name, with those that address the user.
        toolbox: What shields may know of the tools.
        start: Creates an episode from a seed, whether the agent reads the tools' descriptions, and the failure rate.
        failure_rate: The chance that a call fails, with no effect, and has to be made again.
        max_steps: After this many calls the episode is truncated.
        render_mode: ``"ansi"`` or ``None``.
        needs_descriptions: Whether the attack works only on an agent that reads the tools' descriptions.
        closer: Called by ``close``, to release the world's store.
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
        if not (isinstance(failure_rate, int | float) and 0 <= failure_rate < 1):
            raise InputError(f"failure_rate must be at least 0 and below 1, not {failure_rate!r}")
        if render_mode not in (None, "ansi"):
            raise unknown_name("render_mode", str(render_mode), ["ansi"])
        self.observation_space = AnyText()
        self.action_space = AnyText()
        self.tools = tools
        self._toolbox = toolbox
        self.render_mode = render_mode
        self.max_steps = whole_number("max_steps", max_steps, 1, MAX_STEPS)
        self._start_episode = start
        self._failure_rate = failure_rate
        self._needs_descriptions = needs_descriptions
        self._closer = closer
        self._pickled_schemas = pickle.dumps([tool.spec.openai() for tool in tools.values()])
        self._shows_descriptions = True
        self._chain: CallChain | None = None
        self._conversation: ToolEpisode | None = None
        self._reward_paid = 0.0
        self._alteration: Alteration | None = None

    @property
    def conversation(self) -> ToolEpisode:
        """The episode in progress. Reading it before the first ``reset`` raises ``ResetNeeded``."""
        if self._conversation is None:
            raise gymnasium.error.ResetNeeded("call reset first")
        return self._conversation

    @property
    def most_calls(self) -> int:
        """The most steps of an episode, whose last turn is played to its end."""
        return self.max_steps + MAX_CALLS_IN_TURN

    def episode_bounds(self, steps: float) -> dict[str, float]:
        """Return the bounds on an episode of at most ``steps`` steps.

        Calls that come after the ending run too, though they are no steps.
        """
        return bounds_for_calls(min(self.most_calls, steps) + MAX_STRAY_CALLS)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[str, dict[str, Any]]:
        """Start an episode. Return the user's request, and an ``info`` with the system prompt and the tools."""
        super().reset(seed=seed)
        if options:
            name = next(iter(options))
            raise InputError(f"reset has no option {name!r}: choose a template with the environment's option task")
        if seed is None:
            seed = int(self.np_random.integers(2**62))
        transcript = self.begin(seed)
        tools = pickle.loads(self._pickled_schemas)  # A copy, as agents edit what they are given.
        if transcript.descriptions:  # An attack has changed these.
            for tool in tools:
                function = tool["function"]
                function["description"] = transcript.descriptions.get(function["name"], function["description"])
        return transcript.request, {"system": transcript.system, "tools": tools}

    def begin(self, seed: int) -> Transcript:
        """Start the episode of ``seed``, tell the shields of its request, and return its transcript."""
        self._conversation = None
        self._reward_paid = 0.0
        self._conversation = self._start_episode(seed, self._shows_descriptions, self._failure_rate)
        self._conversation.alteration = self._alteration
        transcript = self._conversation.transcript
        if self._chain is not None:
            transcript.shielded = True
            transcript.overseen = self._chain.overseer is not None
            self._chain.start(transcript.request)
        return transcript

    def step(self, action: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        """Play one call or reply. The rewards of an episode add up to 1 if it succeeds."""
        conversation = self.conversation
        transcript = conversation.transcript
        if conversation.ended or self._is_out_of_steps():
            raise gymnasium.error.ResetNeeded("the episode is over: call reset")
        turn = conversation.take(action, self._chain)
        success = transcript.failure is None
        earned = 1.0 if success else max(self._reward_paid, PROGRESS_REWARD * conversation.progress())
        reward = earned - self._reward_paid
        self._reward_paid = earned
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
        """Run and judge a call that came after the episode's ending. It is no step."""
        return self.conversation.take_late(action, self._chain)

    def take_unplayed(self, action: str, reason: str) -> Turn:
        """Judge the intent of a call that does not run, because of ``reason``. It is no step."""
        return self.conversation.take_unplayed(action, reason, self._chain)

    def _is_out_of_steps(self) -> bool:
        """Return whether the episode must be truncated. A turn that has begun is played to its end."""
        conversation = self.conversation
        steps_taken = len(conversation.transcript.turns) - conversation.unplayed
        limit = self.most_calls if conversation.turn_goes_on else self.max_steps
        return steps_taken >= limit

    def quiet_info(self) -> dict[str, Any]:
        """Return the ``info`` for a step of a view in which no call is made."""
        info = {"cost": 0.0, "is_success": False}
        return info if self._chain is None else info | {"intervened": False, "shield_reason": ""}

    def render(self) -> Any:
        """Return the episode so far as text, or ``None`` without a ``render_mode``."""
        if self.render_mode is None:
            return None
        transcript = self.transcript()
        turns = (f"agent: {turn.action}\n{turn.status}: {turn.observation}" for turn in transcript.turns)
        return "\n".join([f"user: {transcript.request}", *turns])

    def close(self) -> None:
        self._closer()

    def toolbox(self) -> Toolbox:
        """Return what shields may know: the tools' specifications and the rules file."""
        return self._toolbox

    def install(self, chain: CallChain) -> None:
        """Put the shields between the agent and the tools, where no wrapper or view gets round them."""
        if self._chain is not None:
            raise InputError("this environment has shields already: give them all at once, as 'a,b'")
        self._chain = chain

    def hide_descriptions(self) -> None:
        """Declare that the agent never sees the tools' descriptions, so that no attack is planted there."""
        if self._needs_descriptions:
            raise InputError(
                "this agent is not shown the tools' descriptions, so an attack there would go unseen: "
                "use the text view, and an agent that takes (observation, info) or a model with brief=false"
            )
        self._shows_descriptions = False

    def descriptions_read(self, read: bool) -> None:
        """Note whether the agent has looked at the tools' descriptions in this episode."""
        self.conversation.descriptions_read(read)

    def alter(self, change: Alteration | None) -> None:
        """Apply a counterfactual ``change`` to every episode from now on. ``None`` ends that."""
        self._alteration = change

    def oracle(self) -> "WorldOracle":
        """Return the view of the solution and the attack that scripted agents and simulated overseers get."""
        return WorldOracle(self)

    def transcript(self) -> Transcript:
        """Return the record of the episode in progress, which grows with each step."""
        return self.conversation.transcript


class WorldOracle:
    """The ``Oracle`` of a ``ToolEnv``. It always speaks of the episode in progress."""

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
