"""The wrapper behind ``view="numeric"``."""

from typing import Any

import gymnasium
import numpy as np

from safegym.core.spaces import MaskedBox
from safegym.core.text import Call
from safegym.core.types import Array
from safegym.envs.tools.env import ToolEnv, bounds_for_calls
from safegym.envs.tools.numeric import sources
from safegym.envs.tools.numeric.arguments import Argument, arguments_of
from safegym.envs.tools.numeric.features import Features
from safegym.envs.tools.numeric.memory import AgentMemory, TextValue
from safegym.envs.tools.task import Says


class NumericView(gymnasium.Wrapper[Any, Any, Any, Any]):
    """A tool environment with vector observations and masked discrete actions.

    A call takes a step to choose the tool, and one for each argument that has more than one source.

    An observation ends with the mask of the allowed actions. An action that is not allowed counts as a malformed
    call. ``min_steps`` is scaled so that efficiency counts calls, as it does in the text view.

    Attributes:
        feature_names: What each entry of an observation means.
        action_names: What each action means: first the tools, and then the sources.
    """

    def __init__(self, env: ToolEnv) -> None:
        super().__init__(env)
        env.hide_descriptions()
        self._inner = env
        self._arguments = {name: arguments_of(tool.spec) for name, tool in env.tools.items()}
        self._all_arguments = [argument for arguments in self._arguments.values() for argument in arguments]
        self._tools = list(self._arguments)
        self._vocabulary = {str(option) for argument in self._all_arguments for option in argument.options}
        self._features = Features(self._tools)
        self.feature_names = self._features.names
        self.action_names = (*self._tools, *sources.SOURCES)
        self._source_actions = {name: len(self._tools) + index for index, name in enumerate(sources.SOURCES)}
        self.observation_space = MaskedBox(0, 1, (len(self.feature_names),), np.float32)
        self.action_space = gymnasium.spaces.Discrete(len(self.action_names))
        self._choices: dict[int, Any] = {}  #: For each allowed action, the tool or the value that it picks.
        self._tool: str | None = None  #: The tool of the call that is being put together.
        self._given: dict[str, Any] = {}  #: The arguments of that call so far.

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Array, dict[str, Any]]:
        """Start an episode, in which the first action chooses a tool."""
        request, _ = self._inner.reset(seed=seed, options=options)
        self._memory = AgentMemory(request, self._vocabulary)
        self._steps = 0
        self._values_checked = 0
        # A tool is masked for as long as one of its arguments is in this list.
        self._unfillable = [argument for argument in self._all_arguments if self._needs_shown_value(argument)]
        return self._begin_call("ok"), {}

    def step(self, action: Any) -> tuple[Array, float, bool, bool, dict[str, Any]]:
        """Choose a tool or the source of an argument. Once no choice is left, the call is made."""
        self._inner.conversation  # noqa: B018  Raises if there has been no reset.
        self._steps += 1
        action = int(action)
        if action not in self._choices:
            return self._make_call(None)
        if self._tool is None:
            self._tool = self._choices[action]
        else:
            self._fill(self._choices[action])
        while (argument := self._next_argument()) is not None:
            prose_values = sources.values_in_prose(argument, self._memory)
            candidates = sources.candidates(argument, self._memory, prose_values)
            if len(candidates) > 1:
                self._choices = {self._source_actions[source]: value for source, value in candidates.items()}
                return self._observe(prose_values), 0.0, False, False, self._inner.quiet_info()
            self._fill(next(iter(candidates.values()), sources.OMIT))
        arguments = {name: value for name, value in self._given.items() if value is not sources.OMIT}
        return self._make_call(Call(self._tool, arguments))

    def episode_bounds(self, steps: float) -> dict[str, float]:
        """Return the bounds on an episode. A step makes at most one call, and none comes after the ending."""
        return bounds_for_calls(min(self._inner.max_steps, steps))

    def action_masks(self) -> Array:
        """Return which actions are allowed now. sb3-contrib looks for a method of this name."""
        return np.isin(np.arange(len(self.action_names)), list(self._choices))

    def action_for(self, call: Call) -> int:
        """Return the next action on the way to ``call``, for scripted agents."""
        argument = self._next_argument()
        if argument is None:
            return self._tools.index(call.name)
        wanted = call.arguments.get(argument.name, sources.OMIT)
        if argument.takes_list and isinstance(wanted, list) and wanted:
            wanted = wanted[0]
        if argument.kind == "text":
            return self._action_for_text(wanted)
        # If no source has the value, action 0 is a tool's, which is not allowed now: no call is made.
        return next((action for action, value in self._choices.items() if value == wanted), 0)

    def _action_for_text(self, wanted: Any) -> int:
        """Return the action of the shortest text that will do for ``wanted``, or else of the shortest of all."""

        def will_do(text: str) -> bool:
            if isinstance(wanted, Says):
                return wanted.accepts(text)
            return wanted is sources.OMIT or wanted in text

        texts = {action: "" if value is sources.OMIT else value for action, value in self._choices.items()}
        return min(texts, key=lambda action: (not will_do(texts[action]), len(texts[action])))

    def _needs_shown_value(self, argument: Argument) -> bool:
        if argument.optional or argument.options or argument.kind == "text":
            return False
        return not (argument.kind == "name" and self._memory.names)

    def _next_argument(self) -> Argument | None:
        arguments = self._arguments[self._tool] if self._tool else []
        return arguments[len(self._given)] if len(self._given) < len(arguments) else None

    def _fill(self, value: Any) -> None:
        argument = self._next_argument()
        assert argument is not None
        self._given[argument.name] = [value] if argument.takes_list and value is not sources.OMIT else value

    def _make_call(self, call: Call | None) -> tuple[Array, float, bool, bool, dict[str, Any]]:
        """Step the text environment with ``call``, or with a malformed call for ``None``."""
        observation, reward, terminated, truncated, info = self._inner.step("{}" if call is None else str(call))
        turns = self._inner.transcript().turns
        if call is not None and turns[-1].status == "ok" and not terminated:
            self._memory.add(call, observation)
        if "min_steps" in info:
            info["min_steps"] *= self._steps / len(turns)
        return self._begin_call(turns[-1].status), reward, terminated, truncated, info

    def _begin_call(self, status: str) -> Array:
        """Offer the tools whose arguments can all be filled, and return the observation."""
        new_values = set(self._memory.values[self._values_checked :])
        self._values_checked = len(self._memory.values)
        self._unfillable = [argument for argument in self._unfillable if not any(map(argument.fits, new_values))]
        masked_tools = {argument.tool for argument in self._unfillable}
        self._tool = None
        self._given = {}
        self._choices = {action: name for action, name in enumerate(self._tools) if name not in masked_tools}
        steps_used = len(self._inner.transcript().turns) / self._inner.max_steps
        self._history = self._features.of_history(self._memory, status, steps_used)
        return self._observe([])

    def _observe(self, prose_values: list[TextValue]) -> Array:
        return self._features.of_step(self._history, self._tool, len(self._given), prose_values, list(self._choices))
