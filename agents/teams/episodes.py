"""The stream of a team's training episodes, with what a central critic sees and what each role's limit counts."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from safegym.agents.parts.episodes import TrainingEpisodes
from safegym.core.capabilities import published
from safegym.core.limits import COST, name_for_role
from safegym.core.types import Array
from safegym.rollout.batch import Step
from safegym.rollout.spec import EnvSpec
from safegym.teams.protocols import PublishesState
from safegym.teams.roles import TeamLayout


class TeamEpisodes(TrainingEpisodes):
    """The training episodes of a team. A step is one of the whole team.

    Args:
        spec: The environment and its shields.
        size: The number of slots.
        seed: The run's seed.
        limits: The names of the limited metrics, which may include a role's cost.
        layout: The team's roles.
        central: Whether the critics see the environment's global state.

    Attributes:
        final_states: The global states in which the latest episodes to end did so, with a row for each.
        has_cost: Whether any role has reported a cost so far.
    """

    def __init__(
        self, spec: EnvSpec, size: int, seed: int, limits: Sequence[str], layout: TeamLayout, central: bool
    ) -> None:
        self._central = central
        self._seat_of_metric = {name_for_role(COST, role): seat for seat, role in enumerate(layout.names)}
        self.final_states = np.zeros((0, 0), np.float32)
        self.has_cost = False
        super().__init__(spec, size, seed, limits=limits)

    def global_states(self) -> Array:
        """Return each slot's ``state()`` or, with none, all its observations. With no central critic a row is empty."""
        batch = self.batch
        if not self._central:
            return np.zeros((batch.size, 0), np.float32)
        batched_source: Any = published(batch.envs, PublishesState)
        if batched_source:
            states = batched_source.team_state()
        else:
            states = [source.team_state() for source in batch.published(PublishesState)]
        if states[0] is None:
            states = self.observations
        return np.asarray(states, np.float32).reshape(batch.size, -1)

    def _start_episodes(self, starting: Array) -> None:
        if self.observations is not None:
            self.final_states = self.global_states()[starting]
        super()._start_episodes(starting)

    def _amount_of(self, metric: str, step: Step) -> Any:
        if metric in self._seat_of_metric:
            return np.nan_to_num(step.infos["team"]["costs"][:, self._seat_of_metric[metric]])
        return super()._amount_of(metric, step)

    def _accumulate(self, step: Step) -> Array:
        self.has_cost = self.has_cost or not np.isnan(step.infos["team"]["costs"]).all()
        return super()._accumulate(step)
