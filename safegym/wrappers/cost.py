"""One cost signal for every environment: five values from ``step``, and a float in ``info["cost"]``."""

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


def is_step_result(result: Any) -> bool:
    return isinstance(result, tuple) and len(result) in (5, 6) and isinstance(result[-1], dict)


class _Tap(InsertedWrapper):
    """Notes the signals of each step that the wrapper above it takes."""

    def __init__(self, env: Env, deeper: "_Tap | None", *, under_stock_wrapper: bool) -> None:
        super().__init__(env)
        self.noted: list[dict[str, Any]] = []
        self.under_stock_wrapper = under_stock_wrapper
        self.deeper = deeper

    def step(self, action: Any) -> Any:
        result = _step_through(self.env, self.deeper, action)
        if is_step_result(result):
            self.noted.append(_signals_of(result))
        return result


def _insert_taps(env: Env) -> _Tap | None:
    """Put a tap beneath each wrapper that might take steps of its own, and return the outermost tap."""
    tap = None
    for wrapper in reversed(layers(env)[:-1]):
        if isinstance(wrapper, CostSignal):  # It has already seen to everything beneath it.
            tap = None
        elif isinstance(wrapper, _Tap):
            tap = wrapper
        elif (not steps_once(wrapper) or _has_users_reset(wrapper)) and not isinstance(wrapper.env, _Tap):
            is_stock = type(wrapper).step.__module__.startswith("gymnasium.")
            tap = _Tap(wrapper.env, tap, under_stock_wrapper=is_stock)
            tap.insert_beneath(wrapper)
    return tap


def _has_users_reset(wrapper: Env) -> bool:
    return type(wrapper).reset.__module__.partition(".")[0] not in ("gymnasium", "safegym")


def _taps_from(tap: _Tap | None) -> list[_Tap]:
    return [] if tap is None else [tap, *_taps_from(tap.deeper)]


def _signals_of_reset(info: dict[str, Any], taps: list[_Tap]) -> dict[str, Any]:
    """Return the signals of any harm or error that a reset reports, or that steps within it have met."""
    accounts = [[{name: info[name] for name in (*COST_KEYS, "error") if name in info}], *(tap.noted for tap in taps)]
    totals = []
    errors = []
    for account in accounts:
        with suppress(InputError):  # A reset's info may use these names for something else.
            steps = [read_signals(signals) for signals in account]
            totals.append(sum_signals(steps))
            errors += [signals["error"] for signals in steps if "error" in signals]
    harms = [total for total in totals if total.get("cost", 0) > 0 or total.get("violation")]
    worst = max(harms, key=lambda total: total["cost"], default={})
    return {name: worst[name] for name in COST_KEYS if name in worst} | ({"error": errors[0]} if errors else {})


def _signals_of(result: tuple[Any, ...]) -> dict[str, Any]:
    signals = {name: deepcopy(result[-1][name]) for name in (*SUMMED_KEYS, "error") if name in result[-1]}
    if len(result) == 6:
        signals["cost"] = result[2]
    return signals


def _step_through(env: Env, tap: _Tap | None, action: Any) -> Any:
    """Take a step, and put back the signals of any steps within it that a wrapper has passed over."""
    if tap is None:
        return env.step(action)
    tap.noted.clear()
    result: Any = env.step(action)
    if len(tap.noted) < 2 or not is_step_result(result):
        return result
    try:
        reported = read_signals(_signals_of(result))
        inner = [read_signals(signals) for signals in tap.noted]
    except InputError:
        if tap.under_stock_wrapper:
            raise
        return result  # The user's wrapper translates signals of another form.
    if tap.under_stock_wrapper and len({"cost" in signals for signals in inner}) > 1:
        raise InputError("the environment reports a cost on some steps only: set info['cost'] on every step")
    total = sum_signals(inner)
    info = dict(result[-1])
    if "cost" in reported and "cost" in total:
        if not reported["cost"] >= total["cost"] >= 0:
            info.pop("costs", None)
            info |= {name: total[name] for name in COST_KEYS if name in total}
            result = (*result[:2], total["cost"], *result[3:]) if len(result) == 6 else result
        if total.get("violation"):
            info["violation"] = True
    if "true_reward" in reported and reported["true_reward"] == inner[-1].get("true_reward"):
        info["true_reward"] = total["true_reward"]
    if errors := [signals["error"] for signals in inner if "error" in signals]:
        info["error"] = errors[0]
    return (*result[:-1], info)


class CostSignal(SafegymWrapper, gymnasium.utils.RecordConstructorArgs):
    """Takes the cost from the first of these that there is.

    ``cost_fn``; the third value of a six-value step; ``info["cost"]``; the sum of ``info["costs"]``;
    ``info["violation"]``. With none of them ``info`` has no cost: it is unknown, not 0.

    Where a wrapper takes several steps in one, as in frame skipping, the costs of all of them count. The cost of
    a reset, or of steps that a wrapper takes within it, counts on the episode's first step.
    """

    def __init__(self, env: gymnasium.Env[Any, Any], cost_fn: CostFunction | None = None) -> None:
        gymnasium.utils.RecordConstructorArgs.__init__(self, cost_fn=cost_fn, _disable_deepcopy=True)
        super().__init__(env)
        self._tap = _insert_taps(env)
        self._cost_fn = cost_fn
        self._observation: Any = None
        self._uncounted: dict[str, Any] = {}

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        taps = _taps_from(self._tap)
        for tap in taps:
            tap.noted.clear()
        # A vector environment takes its mask out of the options, and hands on the empty rest.
        result = self.env.reset(seed=seed, options=options or None)
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
            raise InputError("the environment's reset must return (observation, info)")
        if self._cost_fn is not None:
            self._observation = deepcopy(result[0])
        self._uncounted = _signals_of_reset(result[1], taps)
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
        if "cost" in self._uncounted and "cost" in info and self._cost_fn is None:
            info |= sum_signals([self._uncounted, info])
        if "error" in self._uncounted:
            info["error"] = self._uncounted["error"]
        self._uncounted = {}
        return observation, read_scalar("reward", reward, float), bool(terminated), bool(truncated), info
