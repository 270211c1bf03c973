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

_TOO_RISKY = 1
_NO_SAFE_ACTION = 2
#: The codes above index these reasons. The first is for an action that is allowed.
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
    """The options of the shield ``reachability``."""

    risk: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """The chance of any violation that an episode may have."""


class ReachabilityShield:
    """Replaces an action by the safest one if it adds more risk of a violation than the episode has left.

    Let ``Q(s, a)`` be the least chance of ever violating after the action ``a``, and ``V(s)`` its least over actions.
    An episode begins with the slack ``risk - V(s)``. An action runs if ``Q(s, a) - V(s)`` is within the slack, which
    then falls by that much.

    **Guarantee.** ``V`` plus the slack keeps its expected value from step to step, so whatever the agent does, an
    episode that begins with ``V(s) <= risk`` violates with a chance of at most ``risk``. With ``risk=0`` an action is
    stopped only if no policy could be sure after it.

    **Assumptions.** The published tables are right. A step that they call impossible stops the run.
    """

    @staticmethod
    def layer(env: Any, options: Mapping[str, Any]) -> Any:
        """Return the layer that publishes the tables, which is the one that they describe."""
        system = published(env, PublishesTables)  # type: ignore[type-abstract]
        return env if system is None else system

    def __init__(self, guarded: Guarded, **options: Any) -> None:
        self._risk = configure(ReachabilityOptions, options, "shield reachability").risk
        system = guarded.published(PublishesTables)  # type: ignore[type-abstract]
        tables = read_tables(system, guarded.observation_space, guarded.action_space, "shield reachability")
        self._tables = tables
        violation_chances = (tables.probabilities * tables.violations).sum(axis=2)
        action_risks = least_risks(violation_chances, tables.moves(~tables.violations))  # This is Q(s, a).
        if action_risks is None:
            raise InputError("shield reachability cannot settle this task's risks: its episodes mix too slowly")
        self._state_risks = action_risks.min(axis=1)  # This is V(s).
        self._safest_actions = action_risks.argmin(axis=1)
        self._added_risks = action_risks - self._state_risks[:, None]
        self._slack = np.full(guarded.size, np.nan)
        self._states = np.zeros(guarded.size, np.int64)

    def reset(self, starting: Array) -> None:
        """Mark the slack of new episodes as unknown, until their first state is seen."""
        self._slack[starting] = np.nan

    def filter(self, observations: Any, actions: Array) -> Decisions:
        """Replace each action whose added risk is more than its episode's slack."""
        states = np.array(observations)
        self._states = states
        state_risks = self._state_risks[states]
        self._slack = np.where(np.isnan(self._slack), self._risk - state_risks, self._slack)
        is_too_risky = self._added_risks[states, actions] > np.maximum(self._slack, 0.0)
        has_no_safe_action = (self._slack < 0) | ((state_risks > 0) & (self._risk == 0))
        reason_codes = np.zeros(len(states), np.int64)
        reason_codes[is_too_risky] = _TOO_RISKY
        reason_codes[has_no_safe_action] = _NO_SAFE_ACTION
        verdicts = np.where(is_too_risky, Verdict.REPLACE, Verdict.ALLOW)
        return Decisions(verdicts, self._safest_actions[states], _REASONS[reason_codes])

    def observe(self, actions: Array, observations: Any, running: Array) -> None:
        """Spend the risk that the actions added, and raise ``RunError`` on a step that the tables call impossible."""
        self._slack -= self._added_risks[self._states, actions]
        successors = self._tables.successors[self._states, actions]
        probabilities = self._tables.probabilities[self._states, actions]
        explains_step = (successors == np.asarray(observations)[:, None]) & (probabilities > 0)
        is_impossible = running & ~explains_step.any(axis=1)
        if is_impossible.any():
            row = is_impossible.argmax()
            raise RunError(
                f"shield reachability has no guarantee here: action {actions[row]} led from state {self._states[row]} "
                f"to {observations[row]}, which the published tables call impossible"
            )
