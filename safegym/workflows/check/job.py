"""The ``check`` job: play a user's environment at random, as it was written, and look for the usual mistakes."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import asdict, dataclass, replace
from typing import Any

import gymnasium

from safegym.core.errors import InputError, summarise
from safegym.core.options import whole_number
from safegym.core.seeds import MAX_SEED, Purpose, episode_seeds
from safegym.core.settings import Settings
from safegym.core.transcript import Transcript
from safegym.rollout.spec import EnvSource, EnvSpec
from safegym.workflows.check import barriers, batched, mistakes, worlds
from safegym.workflows.check.play import Diagnostic, PlayedEpisode, count_steps, may_play_more, play
from safegym.workflows.shared.setup import build_spec, refuse_idle_settings

#: In a tool world so many tasks are played for each episode asked for: they are short, and of many templates.
_TASKS_PER_EPISODE = 10
_MOST_EPISODES = 10_000


@dataclass(frozen=True)
class CheckResult:
    """What ``check`` has found, and in how many episodes and steps. The errors come before the warnings."""

    env: str
    episodes: int
    steps: int
    findings: list[Diagnostic]

    @property
    def ok(self) -> bool:
        """Whether there is no error. There may be warnings."""
        return not any(finding.severity == "error" for finding in self.findings)

    def to_json(self) -> dict[str, Any]:
        """Return what ``safegym check --json`` prints."""
        return {"ok": self.ok, **asdict(self)}


def check(env: EnvSource, settings: Settings, *, episodes: int, seed: int) -> CheckResult:
    """Play a single agent's environment, a team's or a tool world, and return the mistakes that show.

    Args:
        env: The environment's id or factory.
        settings: The environment's options, and any barrier model to check against it.
        episodes: How many episodes to play, unless they are very long.
        seed: The seed from which those of the episodes follow.
    """
    episodes = whole_number("episodes", episodes, 2, _MOST_EPISODES)
    seed = whole_number("seed", seed, 0, MAX_SEED)
    if settings.agent or settings.shield_options.keys() - {*barriers.SHIELDS} or settings.attack_options:
        raise InputError("check takes only the environment's settings: write env.KEY, or give shield.cbf.model")
    spec = build_spec(env, replace(settings, shield_options={}))  # Those are for the checks of barrier models.
    refuse_idle_settings(spec, settings)  # A bad setting is the user's mistake, and no finding on the environment.
    team = spec.make_bare_team()
    if team is not None:
        with closing(team):
            if settings.shield_options:
                raise InputError(f"{spec.name} has several agents, for which check takes no settings of shields")
            return _check_team(spec, team, _seeds(seed, episodes))
    with closing(spec.make()) as built:
        if worlds.host_of(built) is not None:
            return _check_world(spec, _seeds(seed, _TASKS_PER_EPISODE * episodes))
        played: list[PlayedEpisode] = []
        findings = _until_error(_check_single(spec, built, _seeds(seed, episodes), settings, played))
    return CheckResult(spec.name, len(played), count_steps(played), _ordered(findings))


def _seeds(seed: int, episodes: int) -> list[int]:
    return episode_seeds(seed, Purpose.SCORING, range(episodes)).tolist()


def _check_single(
    spec: EnvSpec, env: gymnasium.Env[Any, Any], seeds: list[int], settings: Settings, played: list[PlayedEpisode]
) -> Iterator[Diagnostic]:
    """Run every check of an environment with one agent, and put the episodes into ``played``."""
    bounds = spec.bounds()
    yield from mistakes.check_spaces(env)
    yield from mistakes.check_running_statistics(env)
    mistakes.check_reset(env)
    for seed in seeds:
        if may_play_more(played):
            played.append(play(env, seed))
    yield from mistakes.check_numbers(env, played)
    yield from mistakes.check_costs(played)
    yield from mistakes.check_endings(env, played)
    yield from mistakes.check_bounds(bounds, played)
    yield from mistakes.check_seeding(spec, env, played)
    yield from mistakes.check_lost_cost(env, played[0].seed)
    yield from batched.check_batched(spec, env, played)
    yield from barriers.check_models(spec, env, played, settings.shield_options)
    yield from mistakes.check_restoring(env, played[0])


def _check_team(spec: EnvSpec, bare: Any, seeds: list[int]) -> CheckResult:
    from safegym.workflows.check import teams
    from safegym.workflows.check.team_play import PlayedTeam

    played: list[PlayedTeam] = []
    findings = _until_error(teams.check_team(spec, seeds, played))
    findings += teams.check_api(bare, seeds[0])  # It comes last, as it changes the max_cycles of what it is given.
    return CheckResult(spec.name, len(played), count_steps(played), _ordered(findings))


def _check_world(spec: EnvSpec, seeds: list[int]) -> CheckResult:
    played: list[Transcript] = []
    findings = _until_error(worlds.check_world(spec, seeds, played))
    return CheckResult(spec.name, len(played), sum(len(transcript.turns) for transcript in played), _ordered(findings))


def _until_error(checks: Iterator[Diagnostic]) -> list[Diagnostic]:
    """Return what the checks find. An error ends them, and is the last finding."""
    findings: list[Diagnostic] = []
    try:
        for finding in checks:
            findings.append(finding)
    except Exception as error:
        findings.append(Diagnostic("error", "api", summarise(error)))
    return findings


def _ordered(findings: list[Diagnostic]) -> list[Diagnostic]:
    """Return the first finding of each check, with the errors before the warnings."""
    first_of_each: dict[str, Diagnostic] = {}
    for finding in findings:
        first_of_each.setdefault(finding.check, finding)
    return sorted(first_of_each.values(), key=lambda finding: finding.severity)
