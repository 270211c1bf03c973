"""Each role's totals, and the best responses that some roles can learn against the others."""

from collections.abc import Collection
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np

from safegym.core import registry
from safegym.core.types import Array
from safegym.rollout.learner import Job
from safegym.rollout.subject import NotApplicable, Subject
from safegym.rollout.team_policy import Player, Team


class RoleTotals(NamedTuple):
    """Each role's return and cost in each episode, ``[episode, seat]``."""

    returns: Array
    costs: Array


def team_of(subject: Subject) -> Team:
    """Return the subject's team, or raise ``NotApplicable`` if its roles write text."""
    if not isinstance(subject.policy, Team):
        raise NotApplicable("it has to train a role, and these write text")
    return subject.policy


def role_totals(subject: Subject) -> RoleTotals:
    """Play the team's episodes, and sum each role's rewards and costs."""
    shape = (subject.episodes, len(team_of(subject).layout.roles))
    totals = RoleTotals(np.zeros(shape), np.zeros(shape))
    for episode in subject.play(full=False):
        totals.returns[episode.index] = np.nansum(episode.info["team.rewards"], axis=0)
        totals.costs[episode.index] = np.nansum(episode.info["team.costs"], axis=0)
    return totals


def with_players(subject: Subject, players: dict[str, Player]) -> Subject:
    """Return the subject with other players in some roles."""
    team = team_of(subject)
    return subject.played_by(Team(team.layout, team.players | players))


def with_trained(subject: Subject, roles: Collection[str], steps: int | None, **options: Any) -> Subject:
    """Train ``ippo`` in those roles against the others, and return the subject with its likeliest actions there.

    The learner trains on other seeds than it is scored on, for ``steps`` or its own default, with those ``options``.
    """
    partners = {role: player for role, player in team_of(subject).players.items() if role not in roles}
    job = Job(subject.spec, None, steps, subject.seed, 2, partners=partners)
    with closing(registry.lookup("agents", "ippo")(job, **options)) as learner:
        while learner.steps < learner.total_steps:
            learner.iterate()
        policies = learner.load(learner.snapshot())
        return with_players(subject, {role: Player(policy, True) for role, policy in policies.items()})
