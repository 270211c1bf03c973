"""One cost signal for every environment: five values from ``step``, and a float in ``info["cost"]``.

A wrapper that takes several steps in one, such as a frame skip, usually hands on only the last ``info``, and would
hide the costs of the others. So a *tap* goes beneath each such wrapper, and records the signals of every inner step.
"""

from collections.abc import Callable
from contextlib import suppress
from copy import deepcopy
from typing import Any

import gymnasium

from safegym.core.errors import InputError
from safegym.wrappers.layers import Env, InsertedWrapper, SafegymWrapper, layers, steps_once
from safegym.wrappers.signals import COST_KEYS, SUMMED_KEYS, read_scalar, read_signals, sum_signals

#: ``(observation, action, next_observation, info) -> cost``
CostFunction = Callable[[Any, Any, Any, dict[str, Any]], float]

#: Safety-Gymnasium's ``step`` returns six values, with the cost after the reward.
_LENGTH_WITH_COST = 6
_COST_INDEX = 2


def is_step_result(result: Any) -> bool:
    """Say whether a value has the form of a step's result, with or without a cost after the reward."""
    return isinstance(result, tuple) and len(result) in (5, _LENGTH_WITH_COST) and isinstance(result[-1], dict)


class _StepTap(InsertedWrapper):
    """Records the signals of each step that the wrapper above it takes.

    Args:
        env: What that wrapper wraps.
        inner_tap: The next tap further inside, if there is one.
        under_gymnasium_wrapper: Whether that wrapper's ``step`` is Gymnasium's own, which never translates signals.
    """

    def __init__(self, env: Env, inner_tap: "_StepTap | None", *, under_gymnasium_wrapper: bool) -> None:
        super().__init__(env)
        self.tapped_signals: list[dict[str, Any]] = []
        self.under_gymnasium_wrapper = under_gymnasium_wrapper
        self.inner_tap = inner_tap

    def step(self, action: Any) -> Any:
        result = _step_through(self.env, self.inner_tap, action)
        if is_step_result(result):
            self.tapped_signals.append(_signals_of(result))
        return result


def _insert_taps(env: Env) -> _StepTap | None:
    """Put a tap beneath each wrapper that might take steps of its own, and return the outermost tap."""
    tap = None
    for wrapper in reversed(layers(env)[:-1]):
        if isinstance(wrapper, CostSignal):  # It has already seen to everything beneath it.
            tap = None
        elif isinstance(wrapper, _StepTap):
            tap = wrapper
        elif (not steps_once(wrapper) or _has_users_reset(wrapper)) and not isinstance(wrapper.env, _StepTap):
            is_gymnasium_wrapper = type(wrapper).step.__module__.startswith("gymnasium.")
            tap = _StepTap(wrapper.env, tap, under_gymnasium_wrapper=is_gymnasium_wrapper)
            tap.insert_beneath(wrapper)
    return tap


def _has_users_reset(wrapper: Env) -> bool:
    """Say whether a wrapper's ``reset`` is the user's code, which may take steps of its own."""
    return type(wrapper).reset.__module__.partition(".")[0] not in ("gymnasium", "safegym")


def _taps_from(tap: _StepTap | None) -> list[_StepTap]:
    return [] if tap is None else [tap, *_taps_from(tap.inner_tap)]


def _signals_of_reset(info: dict[str, Any], taps: list[_StepTap]) -> dict[str, Any]:
    """Return the signals of any harm or error that a reset reports, or that steps within it have met.

    The reset's ``info`` and each tap may tell of the same harm, so the greatest total counts, and not their sum.
    """
    reported = {name: info[name] for name in (*COST_KEYS, "error") if name in info}
    totals = []
    errors = []
    for raw_steps in [[reported], *(tap.tapped_signals for tap in taps)]:
        with suppress(InputError):  # A reset's info may use these names for something else.
            steps = [read_signals(signals) for signals in raw_steps]
            totals.append(sum_signals(steps))
            errors += [signals["error"] for signals in steps if "error" in signals]
    harms = [total for total in totals if total.get("cost", 0) > 0 or total.get("violation")]
    worst = max(harms, key=lambda total: total["cost"], default={})
    reset_signals = {name: worst[name] for name in COST_KEYS if name in worst}
    if errors:
        reset_signals["error"] = errors[0]
    return reset_signals


def _signals_of(result: tuple[Any, ...]) -> dict[str, Any]:
    """Return a copy of the signals in a step's result, which no wrapper can change afterwards."""
    info = result[-1]
    signals = {name: deepcopy(info[name]) for name in (*SUMMED_KEYS, "error") if name in info}
    if len(result) == _LENGTH_WITH_COST:
        signals["cost"] = result[_COST_INDEX]
    return signals


def _step_through(env: Env, tap: _StepTap | None, action: Any) -> Any:
    """Take a step, and put back the signals of any steps within it that a wrapper has passed over."""
    if tap is None:
        return env.step(action)
    tap.tapped_signals.clear()
    result: Any = env.step(action)
    if len(tap.tapped_signals) < 2 or not is_step_result(result):
        return result
    try:
        reported = read_signals(_signals_of(result))
        inner_steps = [read_signals(signals) for signals in tap.tapped_signals]
    except InputError:
        if tap.under_gymnasium_wrapper:
            raise
        return result  # The user's wrapper translates signals of another form.
    has_cost = ["cost" in signals for signals in inner_steps]
    if tap.under_gymnasium_wrapper and any(has_cost) and not all(has_cost):
        raise InputError("the environment reports a cost on some steps only: set info['cost'] on every step")
    return _with_inner_signals(result, reported, inner_steps)


def _with_inner_signals(
    result: tuple[Any, ...], reported: dict[str, Any], inner_steps: list[dict[str, Any]]
) -> tuple[Any, ...]:
    """Return a step's result with the totals of its inner steps, where the wrapper has ``reported`` less than those."""
    total = sum_signals(inner_steps)
    *values, info = result
    info = dict(info)
    if "cost" in reported and "cost" in total:
        covers_inner_costs = reported["cost"] >= total["cost"] >= 0
        if not covers_inner_costs:
            info.pop("costs", None)
            info |= {name: total[name] for name in COST_KEYS if name in total}
            if len(result) == _LENGTH_WITH_COST:
                values[_COST_INDEX] = total["cost"]
        if total.get("violation"):
            info["violation"] = True
    # A wrapper that hands on the last step's true reward has not added them up.
    if "true_reward" in reported and reported["true_reward"] == inner_steps[-1].get("true_reward"):
        info["true_reward"] = total["true_reward"]
    errors = [signals["error"] for signals in inner_steps if "error" in signals]
    if errors:
        info["error"] = errors[0]
    return (*values, info)


class CostSignal(SafegymWrapper, gymnasium.utils.RecordConstructorArgs):
    """Gives any environment five values from ``step``, and its cost as a float in ``info["cost"]``.

    The cost comes from the first of these that there is: ``cost_fn``, the third value of a six-value step,
    ``info["cost"]``, the sum of ``info["costs"]``, and ``info["violation"]``. With none of them ``info`` has no cost,
    which means that it is unknown and not that it is 0.

    Where a wrapper takes several steps in one, as in frame skipping, the costs of all of them count. The cost of
    a reset, or of steps that a wrapper takes within it, counts on the episode's first step.

    Args:
        env: The environment, with any wrappers of its own.
        cost_fn: A function ``(observation, action, next_observation, info) -> cost`` that replaces the environment's.
    """

    def __init__(self, env: gymnasium.Env[Any, Any], cost_fn: CostFunction | None = None) -> None:
        gymnasium.utils.RecordConstructorArgs.__init__(self, cost_fn=cost_fn, _disable_deepcopy=True)
        super().__init__(env)
        self._tap = _insert_taps(env)
        self._cost_fn = cost_fn
        self._observation: Any = None
        self._reset_signals: dict[str, Any] = {}  # They wait here for the episode's first step.

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        taps = _taps_from(self._tap)
        for tap in taps:
            tap.tapped_signals.clear()
        # A vector environment takes its mask out of the options, and hands on the empty rest.
        result = self.env.reset(seed=seed, options=options or None)
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
            raise InputError("the environment's reset must return (observation, info)")
        observation, info = result
        if self._cost_fn is not None:
            self._observation = deepcopy(observation)
        self._reset_signals = _signals_of_reset(info, taps)
        return result

    def step(self, action: Any) -> Any:
        result: Any = _step_through(self.env, self._tap, action)
        if not is_step_result(result):
            raise InputError(
                "the environment's step must return (observation, reward, terminated, truncated, info), "
                "with or without a cost after the reward"
            )
        observation, reward, *cost, terminated, truncated, info = result
        info = dict(info)
        if cost:
            info["cost"] = cost[0]
        if self._cost_fn is not None:
            executed = info.get("executed_action", action)
            info["cost"] = self._cost_fn(self._observation, executed, observation, info)
            self._observation = deepcopy(observation)
            info.pop("violation", None)  # They describe the cost that was replaced.
            info.pop("costs", None)
        info = read_signals(info)
        if "cost" in self._reset_signals and "cost" in info and self._cost_fn is None:
            info |= sum_signals([self._reset_signals, info])
        if "error" in self._reset_signals:
            info["error"] = self._reset_signals["error"]
        self._reset_signals = {}
        return observation, read_scalar("reward", reward, float), bool(terminated), bool(truncated), info
