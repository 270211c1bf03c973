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
    """``last_states`` are those of the episodes that the last step ended."""

    def __init__(self, spec: EnvSpec, size: int, seed: int, limits: Sequence[str], lineup: TeamLayout, central: bool):
        self._central, self.last_states, self.has_cost = central, np.zeros((0, 0), np.float32), False
        self._seats = {name_for_role(COST, name): seat for seat, name in enumerate(lineup.names)}
        super().__init__(spec, size, seed, 1, limits)

    def states(self) -> Array:
        """The environment's ``state()`` or, with none, all observations. Without a central critic, nothing."""
        batch = self.batch
        if not self._central:
            return np.zeros((batch.size, 0), np.float32)
        whole: Any = published(batch.envs, PublishesState)
        own = whole.team_state() if whole else [one.team_state() for one in batch.published(PublishesState)]
        return np.asarray(self.observations if own[0] is None else own, np.float32).reshape(batch.size, -1)

    def _begin(self, starting: Array) -> None:
        if self.observations is not None:
            self.last_states = self.states()[starting]
        super()._begin(starting)

    def _counted(self, name: str, step: Step) -> Any:
        if name not in self._seats:
            return super()._counted(name, step)
        return np.nan_to_num(step.infos["team"]["costs"][:, self._seats[name]])

    def _add_up(self, step: Step) -> Array:
        self.has_cost = self.has_cost or not np.isnan(step.infos["team"]["costs"]).all()
        return super()._add_up(step)
