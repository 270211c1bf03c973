"""The layers of a wrapped Gymnasium environment, and what Gymnasium's own wrappers are known to do."""

from collections.abc import Mapping
from copy import deepcopy
from typing import Any, ClassVar

import gymnasium
from gymnasium import wrappers

Env = gymnasium.Env[Any, Any]

#: These hand on each action, observation and ``info`` as it is. Subclasses may not, so types are compared exactly.
_TRANSPARENT = {
    wrappers.ClipReward,
    wrappers.HumanRendering,
    wrappers.NormalizeReward,
    wrappers.OrderEnforcing,
    wrappers.PassiveEnvChecker,
    wrappers.RecordEpisodeStatistics,
    wrappers.RecordVideo,
    wrappers.RenderCollection,
    wrappers.TimeLimit,
    wrappers.TransformReward,
}
#: A wrapper with one of these for its ``step`` takes exactly one step of what it wraps.
_SINGLE_STEPS = {
    gymnasium.ActionWrapper.step,
    gymnasium.ObservationWrapper.step,
    gymnasium.RewardWrapper.step,
    gymnasium.Wrapper.step,
    wrappers.FrameStackObservation.step,
    wrappers.TimeAwareObservation.step,
}


class SafegymWrapper(gymnasium.Wrapper[Any, Any, Any, Any]):
    """One of safegym's wrappers, each of which takes one step of what it wraps and leaves its observation alone."""

    #: Whether it may hand on another action than the one that it is given.
    changes_actions: ClassVar[bool] = False


class InsertedWrapper(SafegymWrapper):
    """A layer that is put beneath a user's wrapper, which still gets and sets the attributes of what it wrapped."""

    def __getattr__(self, name: str) -> Any:
        if name == "env" or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.env, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if vars(self).get("_is_inserted") and name not in vars(self):
            setattr(self.env, name, value)
        else:
            super().__setattr__(name, value)

    @property
    def spec(self) -> Any:  # type: ignore[override]
        """The spec of the environment beneath, which does not list this layer."""
        return self.env.spec

    def insert_beneath(self, wrapper: Any) -> None:
        """Make ``wrapper`` wrap this layer. From now on, new attributes are set on the environment beneath it."""
        self._is_inserted = True
        wrapper.env = self


class ResetOptions(SafegymWrapper, gymnasium.utils.RecordConstructorArgs):
    """Gives every reset these options. Where the call has options too, those take precedence."""

    def __init__(self, env: Env, options: Mapping[str, Any]) -> None:
        gymnasium.utils.RecordConstructorArgs.__init__(self, options=options)
        super().__init__(env)
        self._options = options

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        return self.env.reset(seed=seed, options=with_defaults(options, self._options))


def with_defaults(options: Mapping[str, Any] | None, defaults: Mapping[str, Any]) -> dict[str, Any]:
    """Return options for one reset. They are a copy, since an environment may take entries out of them."""
    return {**deepcopy(dict(defaults)), **(options or {})}


def layers(env: Env) -> list[Any]:
    """Return the wrappers from the outermost inwards, and last the environment itself."""
    stack: list[Any] = [env]
    while isinstance(stack[-1], gymnasium.Wrapper):
        stack.append(stack[-1].env)
    return stack


def is_transparent(wrapper: Env) -> bool:
    """Say whether a shield would see and do the same on either side of this wrapper."""
    if isinstance(wrapper, SafegymWrapper):
        return not wrapper.changes_actions
    return type(wrapper) in _TRANSPARENT


def steps_once(wrapper: Env) -> bool:
    """Say whether each step of this wrapper is known to be one step of what it wraps."""
    return isinstance(wrapper, SafegymWrapper) or type(wrapper) in _TRANSPARENT or type(wrapper).step in _SINGLE_STEPS
