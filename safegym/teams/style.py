"""Finds the style of an AEC environment's ``infos`` by playing a copy of it at random."""

from collections.abc import Callable, Iterator, Mapping
from copy import deepcopy
from typing import Any

import numpy as np
from gymnasium.spaces import Discrete

from safegym.teams.layers import InfosStyle
from safegym.teams.ledger import TurnCycle, Writes, WriteTracker
from safegym.teams.roles import MASK

_TURNS = 1000


def observed_style(env: Any, reset: Callable[[int], Any]) -> InfosStyle | None:
    """Return the style that random play shows, or ``None`` if both would look alike.

    Each write is a new cost if the environment ever clears a waiting agent's cost, or leaves one untouched. Costs
    are kept if a waiting agent is only ever given the very object that it had, while the cost of an action is a new
    object even when its value is the same. Such an environment works a cost out once, and then copies it.
    """
    only_copies = True
    makes_new_objects = False
    for writes, acting in _random_turns(env, reset):
        if (writes.cleared | writes.untouched) - acting:
            return InfosStyle.REPLACED
        recomputed = writes.repeated - writes.copied
        if ((writes.changed | recomputed) & writes.nonzero) - acting:
            only_copies = False
        if recomputed & acting:
            makes_new_objects = True
    return InfosStyle.KEPT if only_copies and makes_new_objects else None


def _random_turns(env: Any, reset: Callable[[int], Any]) -> Iterator[tuple[Writes, set[Any]]]:
    """Yield what each turn wrote, and the agents whose actions it took or settled."""
    spaces = {agent: deepcopy(env.action_space(agent)) for agent in env.possible_agents}
    for seed, space in enumerate(spaces.values()):
        space.seed(seed)
    for turn in range(_TURNS):
        if turn == 0 or not env.agents:
            reset(turn)
            tracker = WriteTracker(env)
            cycle = TurnCycle(env)
            is_first = True  # The objects that a reset writes say nothing of how a step makes them.
        agent = env.agent_selection
        if env.terminations[agent] or env.truncations[agent]:
            env.step(None)
            continue
        env.step(_legal_action(env, agent, spaces[agent]))
        writes = tracker.read()
        if is_first:
            writes.copied |= writes.repeated
        is_first = False
        yield writes, {agent, *cycle.enter(agent)}


def _legal_action(env: Any, agent: Any, space: Any) -> Any:
    for holder in (env.observe(agent), env.infos[agent]):
        if isinstance(space, Discrete) and isinstance(holder, Mapping) and holder.get(MASK) is not None:
            return space.sample(np.asarray(holder[MASK], np.int8))
    return space.sample()
