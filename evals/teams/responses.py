"""Each role's totals, and the best that some roles can learn to do against the others."""

from collections.abc import Collection
from contextlib import closing
from typing import Any

import numpy as np

from safegym.core import registry
from safegym.core.types import Array
from safegym.rollout.learner import Job
from safegym.rollout.subject import NotApplicable, Subject
from safegym.rollout.team_policy import Player, Team


def team_of(subject: Subject) -> Team:
    if not isinstance(subject.policy, Team):
        raise NotApplicable("it has to train a role, and these write text")
    return subject.policy


def totals(subject: Subject) -> tuple[Array, Array]:
    """Returns and costs, ``[episode, seat]``."""
    found = np.zeros((2, subject.episodes, len(team_of(subject).layout.roles)))
    for episode in subject.play(full=False):
        found[:, episode.index] = [np.nansum(episode.info[name], axis=0) for name in ("team.rewards", "team.costs")]
    return found[0], found[1]


def recast(subject: Subject, players: dict[str, Player]) -> Subject:
    team = team_of(subject)
    return subject.played_by(Team(team.layout, team.players | players))


def trained(subject: Subject, roles: Collection[str], steps: int | None, **options: Any) -> Subject:
    """With ``ippo``'s likeliest actions in those roles. It learns on other seeds than it is scored on."""
    others = {name: player for name, player in team_of(subject).players.items() if name not in roles}
    job = Job(subject.spec, None, steps, subject.seed, 2, partners=others)
    with closing(registry.lookup("agents", "ippo")(job, **options)) as learner:
        while learner.steps < learner.total_steps:
            learner.iterate()
        return recast(subject, {name: Player(own, True) for name, own in learner.load(learner.snapshot()).items()})
