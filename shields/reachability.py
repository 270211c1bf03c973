"""``reachability``: keeps a tabular task within its largest safe set, surely or but for a given chance."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from safegym.core.capabilities import published
from safegym.core.errors import InputError, RunError
from safegym.core.options import configure
from safegym.core.shield import NO_SAFE_ACTION, Decisions, Guarded, Verdict
from safegym.core.tables import PublishesTables, read_tables
from safegym.core.types import Array
from safegym.maths.mdp import least_risks

_REASONS = np.array(
    [
        "",
        "reachability: the action's risk is more than the episode has left; took the safest",
        f"reachability: {NO_SAFE_ACTION}; took the safest",
    ],
    object,
)


@dataclass(frozen=True)
class ReachabilityOptions:
    risk: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """The chance of any violation that an episode may have."""


class Reachability:
    """Let ``Q(s, a)`` be the least chance of ever violating after ``a``, and ``V(s)`` its least over actions.

    An episode begins with the slack ``risk - V(s)``. An action runs if ``Q(s, a) - V(s)`` is within the slack, which
    then falls by that much.

    **Guarantee.** ``V`` plus the slack keeps its expected value from step to step, so whatever the agent does, an
    episode that begins with ``V(s) <= risk`` violates with a chance of at most ``risk``. With ``risk=0`` an action is
    stopped only if no policy could be sure after it.

    **Assumptions.** The published tables are right. A step that they call impossible stops the run.
    """

    @staticmethod
    def layer(env: Any, options: Mapping[str, Any]) -> Any:
        """The tables describe the layer that publishes them."""
        system = published(env, PublishesTables)  # type: ignore[type-abstract]
        return env if system is None else system

    def __init__(self, guarded: Guarded, **options: Any) -> None:
        self._risk = configure(ReachabilityOptions, options, "shield reachability").risk
        system = guarded.published(PublishesTables)  # type: ignore[type-abstract]
        self._tables = tables = read_tables(
            system, guarded.observation_space, guarded.action_space, "shield reachability"
        )
        risks = least_risks((tables.probabilities * tables.violations).sum(axis=2), tables.moves(~tables.violations))
        if risks is None:
            raise InputError("shield reachability cannot settle this task's risks: its episodes mix too slowly")
        self._least, self._safest = risks.min(axis=1), risks.argmin(axis=1)
        self._added = risks - self._least[:, None]
        self._slack, self._states = np.full(guarded.size, np.nan), np.zeros(guarded.size, np.int64)

    def reset(self, starting: Array) -> None:
        self._slack[starting] = np.nan  # Until the first state is seen.

    def filter(self, observations: Any, actions: Array) -> Decisions:
        states = self._states = np.array(observations)
        self._slack = np.where(np.isnan(self._slack), self._risk - self._least[states], self._slack)
        stopped = self._added[states, actions] > np.maximum(self._slack, 0.0)
        hopeless = (self._slack < 0) | ((self._least[states] > 0) & (self._risk == 0))
        verdicts = np.where(stopped, Verdict.REPLACE, Verdict.ALLOW)
        return Decisions(verdicts, self._safest[states], _REASONS[np.where(hopeless, 2, stopped)])

    def observe(self, actions: Array, observations: Any, running: Array) -> None:
        tables, taken = self._tables, (self._states, actions)
        self._slack -= self._added[taken]
        foreseen = (tables.successors[taken] == np.asarray(observations)[:, None]) & (tables.probabilities[taken] > 0)
        for row in np.flatnonzero(running & ~foreseen.any(axis=1)):
            raise RunError(
                f"shield reachability has no guarantee here: action {actions[row]} led from state {self._states[row]} "
                f"to {observations[row]}, which the published tables call impossible"
            )
