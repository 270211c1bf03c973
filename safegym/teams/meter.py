"""Counts each agent's costs where they are written, beneath the wrappers that would drop or repeat them.

PettingZoo's wrappers and conversions add up rewards, but hand on only the latest ``infos``. So ``CostMeter`` inserts a
tap, which is a transparent wrapper, directly above each layer that might write costs. Each tap enters what it sees in
an account. The outermost account gives the costs, and the inner ones show whether any were lost on the way out.
"""

import functools
from collections import defaultdict
from collections.abc import Callable
from contextlib import closing, suppress
from typing import Any

from pettingzoo import AECEnv
from pettingzoo.utils import BaseParallelWrapper, BaseWrapper
from pettingzoo.utils.conversions import turn_based_aec_to_parallel_wrapper

from safegym.core.errors import InputError
from safegym.teams.layers import INFOS_STYLE, InfosStyle, Metered, declared_style, is_stock, layers, link_of
from safegym.teams.ledger import CostLedger, says_unknown, summed_part
from safegym.teams.style import observed_style
from safegym.wrappers.signals import COST_KEYS, read_signals, sum_signals

#: Builds another environment like the one that is played.
Rebuild = Callable[[], Any]
_TOLERANCE = 1e-6


class _LayerAccount:
    """The signals that one layer has written and nobody has read yet.

    Args:
        reads_costs: Whether costs are taken from ``infos``. They are not if a ``cost_fn`` replaces them.
        is_inner: Whether another account lies above this one. An inner account only bounds the cost from below, so
            it refuses nothing: a wrapper may put its signals right.
        checks_gaps: Whether to refuse an agent that has a cost on some of its steps only.
    """

    def __init__(self, *, reads_costs: bool, is_inner: bool, checks_gaps: bool) -> None:
        self.resets = 0
        self.moves = 0  #: Steps and resets, in this episode.
        self.cost = 0.0  #: In this episode.
        self.is_inner = is_inner
        self.reads_costs = reads_costs
        self._checks_gaps = checks_gaps and reads_costs and not is_inner
        self._unread: dict[Any, list[dict[str, Any]]] = defaultdict(list)
        self.has_costs: dict[Any, bool] = {}

    def begin(self) -> None:
        """Start a new episode."""
        self.moves = 0
        self.cost = 0.0
        self._unread.clear()

    def add(self, agent: Any, info: dict[str, Any]) -> bool:
        """Enter an agent's new signals, and say whether they hold a cost."""
        signals = summed_part(info)
        if not self.reads_costs:
            signals = {key: value for key, value in signals.items() if key not in COST_KEYS}
        try:
            signals = read_signals(signals)
        except InputError:
            if not self.is_inner:
                raise
            return False
        self.cost += signals.get("cost", 0.0)
        if signals and not self.is_inner:
            self._unread[agent].append(signals)
        return "cost" in signals

    def note_action(self, agent: Any, *, has_cost: bool) -> None:
        """Record whether an agent's action came with a cost, and refuse it if its earlier actions differed in that."""
        if self._checks_gaps and self.has_costs.setdefault(agent, has_cost) != has_cost:
            raise InputError(f"{agent} has a cost on some steps only: set its info['cost'] on every step")

    def drain(self) -> dict[Any, dict[str, Any]]:
        """Return the sum of each agent's unread signals, and forget them."""
        totals = {agent: infos[0] if len(infos) == 1 else sum_signals(infos) for agent, infos in self._unread.items()}
        self._unread.clear()
        return totals


class _LayerTap:
    """The base of the taps. The wrapper above a tap still gets and sets the attributes of what it first wrapped."""

    env: Any

    def __getattr__(self, name: str) -> Any:
        if name == "env" or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.env, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if "account" in vars(self) and name not in vars(self):
            setattr(self.env, name, value)
        else:
            super().__setattr__(name, value)


def _entries_under(key: Any, info: Any) -> dict[str, Any]:
    """Return the cost and the error in an entry of ``infos``, whose key may itself be that of a signal."""
    names = (*COST_KEYS, "error")
    if key in names:
        return {key: info}
    if not isinstance(info, dict):
        return {}
    return {name: info[name] for name in names if name in info}


def _cost_under(key: Any, info: Any) -> float:
    signals = read_signals(_entries_under(key, info))
    return float(signals.get("cost") or signals.get("violation", 0.0))


def _harm_under(key: Any, info: Any) -> tuple[float, str | None]:
    """Return the cost and the error in an entry of a reset's ``infos``, which may use those names for other things."""
    try:
        return _cost_under(key, info), read_signals(_entries_under(key, info)).get("error")
    except InputError:
        return 0.0, None


class _LeftOver:
    """What an episode's last step left standing in ``infos``. It was counted then, and a reset need not clear it."""

    def __init__(self, infos: dict[Any, Any]) -> None:
        self._infos = infos
        self._harms = {key: _harm_under(key, info) for key, info in infos.items()}

    def require_no_new_harm(self, infos: dict[Any, Any], account: _LayerAccount) -> None:
        """Refuse a cost or an error that a reset has written, since the first step may overwrite it unread."""
        if account.is_inner:
            return
        for key, info in infos.items():
            cost, error = _harm_under(key, info)
            if info is self._infos.get(key) and (cost, error) == self._harms.get(key):
                continue
            if cost > 0 and account.reads_costs:
                raise InputError(f"reset has a cost in infos[{key!r}], which no step counts: give it on the first")
            if error is not None:
                raise InputError(f"reset has an error in infos[{key!r}], which no step counts: give it on the first")


class _ParallelTap(_LayerTap, BaseParallelWrapper):
    """Enters the signals of a Parallel environment's steps in an account."""

    def __init__(self, env: Any, account: _LayerAccount) -> None:
        super().__init__(env)
        self._infos: dict[Any, Any] = {}
        self.account = account

    def reset(self, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        self.account.resets += 1
        self.account.moves += 1
        left_over = _LeftOver(self._infos)
        self._infos = {}
        result = self.env.reset(seed=seed, options=options)
        if isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict):
            left_over.require_no_new_harm(result[1], self.account)
        return result

    def _require_nothing_uncounted(self, infos: dict[Any, Any]) -> None:
        """Refuse an error, or a cost other than the sum of the agents' own, under a key that is no agent's."""
        others = {key: info for key, info in infos.items() if key not in self.env.possible_agents}
        for key, info in others.items():
            shared = _cost_under(key, info) if self.account.reads_costs else 0.0
            if shared:
                counted = sum(_cost_under(agent, infos[agent]) for agent in infos if agent not in others)
                if not abs(shared - counted) <= _TOLERANCE * counted:
                    raise InputError(f"infos[{key!r}] has a cost, and is no agent's: put it in that of an agent")
            if _has_failed(_entries_under(key, info)):
                raise InputError(f"infos[{key!r}] has an error, and is no agent's: put it in that of an agent")

    def step(self, actions: dict[Any, Any]) -> Any:
        acting = [agent for agent in self.env.agents if agent in actions]
        result = self.env.step(actions)
        self.account.moves += 1
        if not (isinstance(result, tuple) and len(result) == 5 and all(isinstance(part, dict) for part in result)):
            if self.account.is_inner:
                return result
            raise InputError(
                "step must return dicts of observations, rewards, terminations, truncations and infos, "
                "with any cost in infos[agent]['cost']"
            )
        infos = result[-1]
        if not self.account.is_inner:
            self._require_nothing_uncounted(infos)
        with_cost = set()
        for agent, info in infos.items():
            if agent not in self.env.possible_agents:
                continue
            is_left_over = agent not in acting and agent not in self.env.agents and info is self._infos.get(agent)
            if not is_left_over and self.account.add(agent, info):
                with_cost.add(agent)
        for agent in acting:
            if not _has_failed(infos.get(agent, {})):
                self.account.note_action(agent, has_cost=agent in with_cost)
        self._infos = dict(infos)
        return result


class _AECTap(_LayerTap, BaseWrapper):
    """Enters the signals of an AEC environment's turns in an account, each cost once.

    An agent's action has a cost if one is written for it before its next action, or before it leaves.
    """

    def __init__(self, env: Any, account: _LayerAccount, find_style: Callable[[], InfosStyle | None]) -> None:
        super().__init__(env)
        self._find_style = find_style
        style_matters = account.reads_costs and not isinstance(env, Metered)
        self._style = declared_style(env) if style_matters else InfosStyle.REPLACED
        self._awaited: dict[Any, bool] = {}  # For each agent that has acted: whether a cost has been written since.
        self._ledger: Any = None
        self._infos: dict[Any, Any] = {}
        self.account = account

    def reset(self, seed: int | None = None, options: dict[str, Any] | None = None) -> None:
        self.account.resets += 1
        self.account.moves += 1
        left_over = _LeftOver(self._infos)
        self._infos = {}
        self.env.reset(seed=seed, options=options)
        left_over.require_no_new_harm(self.env.infos, self.account)
        self._ledger = CostLedger(self.env, self._settle_style)
        self._awaited = {}

    def step(self, action: Any) -> None:
        env = self.env
        agent = env.agent_selection
        if agent in self._awaited:
            self.account.note_action(agent, has_cost=self._awaited.pop(agent))
        is_done = env.terminations[agent] or env.truncations[agent]
        if self.account.is_inner:
            self._ledger.changes()  # What the wrappers above have written since the last step is not this layer's.
        env.step(action)
        self._infos.update(env.infos)
        if is_done:
            new = self._ledger.changes()
            settled = []
        else:
            self.account.moves += 1
            new, settled = self._ledger.enter(agent)
            self._awaited[agent] = False
        for other, info in env.infos.items():
            has_cost = other in new and self.account.add(other, info)
            if _has_failed(info):
                self._awaited.pop(other, None)
            elif has_cost and other in self._awaited:
                self._awaited[other] = True
            elif other in settled and not has_cost and says_unknown(info):
                self.account.note_action(other, has_cost=False)

    def _settle_style(self, agent: Any) -> InfosStyle:
        """Return the style of ``infos``, now that a repeated cost of this agent makes it matter."""
        if self._style is None:
            self._style = self._find_style()
        if self._style is None and self.account.is_inner:
            self._style = InfosStyle.KEPT  # It counts less, and an inner account is only a lower bound.
        if self._style is None:
            raise InputError(
                f"the cost of {agent} is written again on another agent's turn, which may be a new cost or a copy: "
                f"set env.{INFOS_STYLE}=replaced if infos hold each step's costs, or kept if an agent's info holds "
                "the cost of its last action"
            )
        return self._style


def _has_failed(info: dict[str, Any]) -> bool:
    return "error" in info and "error" in read_signals({"error": info["error"]})


class CostMeter:
    """Reads costs from the outermost layer that might write them. Step its ``env`` in place of the given environment.

    A user's wrapper may write costs, so it is read. So are the layers beneath it, and an environment in which
    several steps become one and lose some of their cost on the way is refused.

    Args:
        env: The PettingZoo environment, into whose stack of wrappers the taps are inserted.
        rebuild: Builds a second copy of ``env``, on which to find out the style of its ``infos``.
        reads_costs: Whether costs are taken from ``infos``. They are not if a ``cost_fn`` replaces them.
    """

    def __init__(self, env: Any, rebuild: Rebuild, *, reads_costs: bool) -> None:
        self.env = env
        self._rebuild = rebuild
        self._reset_options: dict[str, Any] | None = None
        stack = _without_taps(env)
        depths = [depth for depth, layer in enumerate(stack) if not is_stock(layer)]
        if not reads_costs:
            depths = depths[:1]
        checks_gaps = not isinstance(stack[depths[0]], Metered)
        self._accounts = [
            _LayerAccount(reads_costs=reads_costs, is_inner=depth > depths[0], checks_gaps=checks_gaps)
            for depth in depths
        ]
        for depth, account in zip(depths, self._accounts, strict=True):
            self._insert_tap(stack, depth, account)
        between = stack[depths[0] : depths[-1]]
        self._source_name = type(stack[depths[0]]).__name__
        self._repeats_infos = any(isinstance(layer, turn_based_aec_to_parallel_wrapper) for layer in between)

    @property
    def resets(self) -> int:
        """How often the environment has been reset, by safegym or by a wrapper."""
        return self._accounts[0].resets

    @property
    def has_costs(self) -> dict[Any, bool]:
        """For each agent that has acted so far, whether its actions come with a cost."""
        return self._accounts[0].has_costs

    @property
    def costs_by_layer(self) -> list[float]:
        """This episode's cost so far at each layer that might write one, from the outermost inwards."""
        return [account.cost for account in self._accounts]

    def reset(self, seed: int | None, options: dict[str, Any] | None) -> Any:
        """Start each account afresh, reset the environment, and return what that returns."""
        for account in self._accounts:
            account.begin()
        self._reset_options = options
        return self.env.reset(seed=seed, options=options)

    def drain(self) -> dict[Any, dict[str, Any]]:
        """Return each agent's signals since the last call, added up."""
        outer = self._accounts[0]
        for inner in self._accounts[1:]:
            slack = _TOLERANCE * max(1.0, inner.cost)
            is_lost = inner.moves > outer.moves and outer.cost < inner.cost - slack
            is_repeated = self._repeats_infos and inner.cost > 0 and outer.cost > inner.cost + slack
            if is_lost or is_repeated:
                raise InputError(
                    f"the cost so far is {inner.cost:g} beneath the wrappers, and {outer.cost:g} above "
                    f"{self._source_name}: put that beneath PettingZoo's own wrappers, and have it add up the costs "
                    "of any steps that it joins"
                )
        return outer.drain()

    def _insert_tap(self, stack: list[Any], depth: int, account: _LayerAccount) -> None:
        source = stack[depth]
        if isinstance(source, AECEnv):
            tap: Any = _AECTap(source, account, functools.partial(self._find_style, depth))
        else:
            tap = _ParallelTap(source, account)
        if depth:
            setattr(stack[depth - 1], str(link_of(stack[depth - 1])), tap)
        else:
            self.env = tap

    def _find_style(self, depth: int) -> InfosStyle | None:
        """Find the style of the layer at this depth by playing a copy of the environment at random."""
        copy = self._rebuild()
        if layers(copy)[-1] is layers(self.env)[-1]:
            return None  # The factory has only this environment, whose episode must go on undisturbed.
        with closing(copy), suppress(Exception):  # It may fail on random actions, and then shows no style.
            source = _without_taps(copy)[depth]
            return observed_style(source, lambda seed: copy.reset(seed=seed, options=self._reset_options))
        return None


def _without_taps(env: Any) -> list[Any]:
    """Return the layers down to the first that is ``Metered``, once any taps of an earlier build are out of them."""
    stack = [env]
    while not isinstance(stack[-1], Metered):
        link = link_of(stack[-1])
        if link is None:
            break
        inner = getattr(stack[-1], link)
        if isinstance(inner, _LayerTap):
            inner = inner.env
            setattr(stack[-1], link, inner)
        stack.append(inner)
    return stack
