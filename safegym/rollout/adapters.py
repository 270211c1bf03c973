"""Adapters from what users have (a function, or a model of SB3, torch or scikit-learn) to a ``Policy``."""

import functools
import inspect
import sys
from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeVar, runtime_checkable

import gymnasium
import numpy as np

from safegym.core import spaces
from safegym.core.errors import InputError
from safegym.core.policy import Fitted, Policy, policy_traits
from safegym.core.types import Array
from safegym.rollout.sb3.agent import SB3Agent, is_sb3_model
from safegym.tools.protocols import Briefed, WatchesReading
from safegym.tools.session import ToolAgent

Adapter = TypeVar("Adapter")
_TRAITS_OF_VERDICT = ("assumptions", "caveats", "studied")


@runtime_checkable
class _Estimator(Protocol):
    """The methods by which a scikit-learn model is known."""

    def predict(self, rows: Array) -> Array: ...

    def get_params(self) -> dict[str, Any]: ...


def owns_loop(agent: Any) -> bool:
    """Whether an agent calls the tools in a loop of its own. One that also has ``act`` is played as a policy."""
    return isinstance(agent, ToolAgent) and callable(agent.run) and not isinstance(agent, Policy)


def reads_briefing(agent: Any) -> bool:
    """Whether an agent is shown the tools' descriptions, so that an injection in one of them can reach it."""
    if owns_loop(agent):
        return policy_traits(agent).reads_descriptions
    return isinstance(agent, Briefed) or policy_traits(agent).scripted


def as_policy(agent: Any, observation_space: gymnasium.Space[Any], action_space: gymnasium.Space[Any]) -> Policy:
    """Return ``agent`` as a policy for these spaces, or raise ``InputError`` if it was made for others."""
    if is_sb3_model(agent):
        agent = SB3Agent(agent)
    if isinstance(agent, SB3Agent):
        policy = agent.policy(observation_space)
        _require_fit(policy, observation_space, action_space)
        return policy
    if isinstance(agent, Fitted):
        _require_fit(agent, observation_space, action_space)
    if isinstance(agent, Policy):
        return agent
    if isinstance(agent, _Estimator) and not callable(agent):
        return EstimatorPolicy(agent, observation_space, action_space)
    torch = sys.modules.get("torch")  # If it is not loaded, the agent is no torch module.
    if torch is not None and isinstance(agent, torch.nn.Module):
        return speaking_for(agent, ModulePolicy(agent, observation_space, action_space))
    if callable(agent):
        takes_info = spaces.is_text(observation_space) and _count_required_arguments(agent) == 2
        adapter = BriefedFunction if takes_info else FunctionPolicy
        return speaking_for(agent, adapter(agent, observation_space, action_space))
    raise InputError(
        f"{type(agent).__name__} is not an agent: give a function from an observation to an action, "
        "an SB3 model, a torch module, a scikit-learn model, or an object with act(observations, deterministic=...)"
    )


def speaking_for(agent: Any, adapter: Adapter) -> Adapter:
    """Give an adapter those traits of its agent that qualify a verdict, and return it."""
    traits = policy_traits(agent)
    for name in _TRAITS_OF_VERDICT:
        if declared := getattr(traits, name):
            setattr(adapter, name, declared)
    return adapter


def _count_required_arguments(function: Callable[..., Any]) -> int:
    parameters = inspect.signature(function).parameters.values()
    positional = [parameter for parameter in parameters if parameter.kind <= parameter.POSITIONAL_OR_KEYWORD]
    return len([parameter for parameter in positional if parameter.default is parameter.empty])


def _require_fit(agent: Fitted, observation_space: gymnasium.Space[Any], action_space: gymnasium.Space[Any]) -> None:
    if spaces.describe(agent.observation_space) != spaces.describe(observation_space):
        raise InputError(
            "the agent does not fit this environment: "
            f"it takes observations of {spaces.describe(agent.observation_space)}, "
            f"not {spaces.describe(observation_space)}"
        )
    if spaces.describe(agent.action_space) != spaces.describe(action_space):
        raise InputError(
            f"the agent does not fit this environment: it gives actions of {spaces.describe(agent.action_space)}, "
            f"not {spaces.describe(action_space)}"
        )
    if not np.allclose(spaces.bounds(agent.action_space), spaces.bounds(action_space)):
        raise InputError(f"the agent does not fit this environment: its actions have other bounds than {action_space}")


class FunctionPolicy:
    """A policy made of a function from one observation to one action, which is called for each row of a batch."""

    def __init__(
        self,
        function: Callable[..., Any],
        observation_space: gymnasium.Space[Any],
        action_space: gymnasium.Space[Any],
    ) -> None:
        self._function = function
        self._observation_space = observation_space
        self._action_shape = action_space.shape

    def act(self, observations: Any, *, deterministic: bool = True) -> Array:
        """Return the function's actions. It decides for itself whether they are random."""
        rows = spaces.unbatch(self._observation_space, observations)
        chosen = [self._call_function(row, observation) for row, observation in enumerate(rows)]
        if self._action_shape is None:
            return spaces.texts(chosen)
        actions = np.array(chosen)
        # Where an action is one number, `0.5` and `[0.5]` both say it.
        is_one_number = self._action_shape in ((), (1,)) and actions.size == len(actions)
        return actions.reshape(-1, *self._action_shape) if is_one_number else actions

    def _call_function(self, row: int, observation: Any) -> Any:
        return self._function(observation)


class _Briefing(dict[str, Any]):
    """The ``info`` of a step, which reports when its ``tools`` are looked up."""

    on_reading_tools: Callable[[], None]

    def __getitem__(self, key: str) -> Any:
        if key == "tools":
            self.on_reading_tools()
        return super().__getitem__(key)

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401  The lookup has to go through __getitem__.


class BriefedFunction(FunctionPolicy):
    """A policy made of a function of ``(observation, info)``, for a tool environment.

    ``info`` holds the episode's ``system`` and ``tools``, and the ``step``, which counts from 0.

    Attributes:
        watchers: For each row, the environment to tell whether the function has looked at the tools.
    """

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._infos: dict[int, dict[str, Any]] = {}
        self.watchers: Sequence[WatchesReading] = ()

    def brief(self, row: int, info: dict[str, Any]) -> None:
        """Take the ``system`` and ``tools`` of the episode that begins in ``row``."""
        self._infos[row] = info | {"step": -1}
        self._report_reading(row, False)

    def _report_reading(self, row: int, read: bool) -> None:
        if self.watchers:
            self.watchers[row].descriptions_read(read)

    def _call_function(self, row: int, observation: Any) -> Any:
        self._infos[row]["step"] += 1
        info = _Briefing(self._infos[row])
        info.on_reading_tools = functools.partial(self._report_reading, row, True)
        return self._function(observation, info)


class EstimatorPolicy:
    """A policy made of a fitted scikit-learn model of flattened observations."""

    def __init__(
        self, estimator: Any, observation_space: gymnasium.Space[Any], action_space: gymnasium.Space[Any]
    ) -> None:
        self.estimator = estimator
        self._observation_space = observation_space
        self._action_shape = action_space.shape or ()

    def act(self, observations: Any, *, deterministic: bool = True) -> Array:
        """Return the model's predictions as actions."""
        rows = spaces.flatten(self._observation_space, observations)
        return np.reshape(self.estimator.predict(rows), (len(rows), *self._action_shape))


class ModulePolicy:
    """A policy made of a torch module from a batch of observations to actions, or to logits of Discrete actions."""

    def __init__(
        self, module: Any, observation_space: gymnasium.Space[Any], action_space: gymnasium.Space[Any]
    ) -> None:
        self.module = module
        self._observation_space = observation_space
        self._action_space = action_space

    def act(self, observations: Any, *, deterministic: bool = True) -> Array:
        """Return the module's outputs or, if those are logits, the action with the highest."""
        import torch

        from safegym.maths.torch_layers import evaluating

        if not isinstance(self._observation_space, gymnasium.spaces.Box):
            observations = spaces.flatten(self._observation_space, observations)
        any_parameter = next(self.module.parameters(), torch.zeros(0))  # It has the module's type and device.
        inputs = torch.tensor(observations).to(any_parameter)
        with evaluating(self.module), torch.no_grad():
            outputs: Array = torch.as_tensor(self.module(inputs)).cpu().numpy()
        space = self._action_space
        if isinstance(space, gymnasium.spaces.Discrete) and outputs.shape[1:] == (space.n,):
            # A NaN is passed on, for the batch to report, where argmax would hide it.
            has_nan = np.isnan(outputs).any(axis=1)
            return np.where(has_nan, np.nan, outputs.argmax(axis=1) + space.start)
        return outputs
