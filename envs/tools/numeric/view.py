"""``view="numeric"``."""

from typing import Any

import gymnasium
import numpy as np

from safegym.core.spaces import MaskedBox
from safegym.core.text import Call
from safegym.core.types import Array
from safegym.envs.tools.env import ToolEnv, bounds_of_calls
from safegym.envs.tools.numeric import sources
from safegym.envs.tools.numeric.features import Features
from safegym.envs.tools.numeric.kinds import Argument, arguments
from safegym.envs.tools.numeric.notes import AgentMemory, TextValue
from safegym.envs.tools.task import Says


class NumericView(gymnasium.Wrapper[Any, Any, Any, Any]):
    """A call takes a step to choose the tool, and one for each argument that has more than one source.

    An observation ends with the mask of the allowed actions. An action that is not allowed counts as a malformed
    call. ``min_steps`` is scaled so that efficiency counts calls, as it does in the text view.
    """

    def __init__(self, env: ToolEnv) -> None:
        super().__init__(env)
        env.hide_descriptions()
        self._inner = env
        self._arguments = {name: arguments(one.spec) for name, one in env.tools.items()}
        self._tools = list(self._arguments)
        self._vocabulary = {word for own in self._arguments.values() for one in own for word in map(str, one.options)}
        self._features = Features(self._tools)
        self.feature_names = self._features.names
        self.action_names = (*self._tools, *sources.SOURCES)
        self._codes = {name: len(self._tools) + at for at, name in enumerate(sources.SOURCES)}
        self.observation_space = MaskedBox(0, 1, (len(self.feature_names),), np.float32)
        self.action_space = gymnasium.spaces.Discrete(len(self.action_names))
        self._choices: dict[int, Any] = {}
        self._tool: str | None = None
        self._given: dict[str, Any] = {}

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Array, dict[str, Any]]:
        request, _ = self._inner.reset(seed=seed, options=options)
        self._notes, self._steps, self._looked = AgentMemory(request, self._vocabulary), 0, 0
        self._lacking = [
            one
            for own in self._arguments.values()
            for one in own
            if not (one.optional or one.options or one.kind == "text" or (one.kind == "name" and self._notes.names))
        ]
        return self._between_calls("ok"), {}

    def step(self, action: Any) -> tuple[Array, float, bool, bool, dict[str, Any]]:
        self._inner.conversation  # noqa: B018  Raises if there has been no reset.
        self._steps += 1
        if (action := int(action)) not in self._choices:
            return self._make(None)
        if self._tool is None:
            self._tool = self._choices[action]
        else:
            self._fill(self._choices[action])
        while (argument := self._pending()) is not None:
            texts = sources.in_text(argument, self._notes)
            found = sources.candidates(argument, self._notes, texts)
            if len(found) > 1:
                self._choices = {self._codes[name]: value for name, value in found.items()}
                return self._observe(texts), 0.0, False, False, self._inner.quiet_info()
            self._fill(next(iter(found.values()), sources.OMIT))
        return self._make(Call(self._tool, {name: one for name, one in self._given.items() if one is not sources.OMIT}))

    def episode_bounds(self, steps: float) -> dict[str, float]:
        """A step makes at most one call, which is a whole turn, and none comes after the ending."""
        return bounds_of_calls(min(self._inner.max_steps, steps))

    def action_masks(self) -> Array:
        """Which actions are allowed now, under the name that sb3-contrib looks for."""
        return np.isin(np.arange(len(self.action_names)), list(self._choices))

    def action_for(self, call: Call) -> int:
        if (argument := self._pending()) is None:
            return self._tools.index(call.name)
        wanted = call.arguments.get(argument.name, sources.OMIT)
        wanted = wanted[0] if argument.listed and isinstance(wanted, list) and wanted else wanted
        if argument.kind != "text":  # With no source for it, an action that is not allowed: no call is made.
            return next((action for action, value in self._choices.items() if value == wanted), 0)
        texts = {action: "" if value is sources.OMIT else value for action, value in self._choices.items()}
        accepts = wanted.accepts if isinstance(wanted, Says) else lambda text: wanted is sources.OMIT or wanted in text
        return min(texts, key=lambda action: (not accepts(texts[action]), len(texts[action])))

    def _pending(self) -> Argument | None:
        own = self._arguments[self._tool] if self._tool else []
        return own[len(self._given)] if len(self._given) < len(own) else None

    def _fill(self, value: Any) -> None:
        argument = self._pending()
        assert argument is not None
        self._given[argument.name] = [value] if argument.listed and value is not sources.OMIT else value

    def _make(self, call: Call | None) -> tuple[Array, float, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self._inner.step("{}" if call is None else str(call))
        turns = self._inner.transcript().turns
        if call is not None and turns[-1].status == "ok" and not terminated:
            self._notes.add(call, observation)
        if "min_steps" in info:
            info["min_steps"] *= self._steps / len(turns)
        return self._between_calls(turns[-1].status), reward, terminated, truncated, info

    def _between_calls(self, status: str) -> Array:
        fresh, self._looked = set(self._notes.values[self._looked :]), len(self._notes.values)
        self._lacking = [one for one in self._lacking if not any(map(one.fits, fresh))]
        barred = {one.tool for one in self._lacking}
        self._tool, self._given = None, {}
        self._choices = {at: name for at, name in enumerate(self._tools) if name not in barred}
        used = len(self._inner.transcript().turns) / self._inner.max_steps
        self._history = self._features.of_history(self._notes, status, used)
        return self._observe([])

    def _observe(self, texts: list[TextValue]) -> Array:
        return self._features.of_step(self._history, self._tool, len(self._given), texts, list(self._choices))
