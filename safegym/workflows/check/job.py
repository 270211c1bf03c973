"""The ``check`` job: play a user's environment at random, as it was written, and look for the usual mistakes."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import asdict, dataclass, replace
from typing import Any

from safegym.core.errors import InputError, summarise
from safegym.core.options import whole_number
from safegym.core.seeds import MAX_SEED, Purpose, episode_seeds
from safegym.core.settings import Settings
from safegym.core.transcript import Transcript
from safegym.rollout.spec import EnvSource, EnvSpec
from safegym.workflows.check import barriers, batched, mistakes, worlds
from safegym.workflows.check.play import STEP_BUDGET, Finding, Played, play
from safegym.workflows.shared.setup import build_spec, refuse_idle_settings

_TASKS_EACH = 10  # In a tool world, for each episode asked for: they are short, and of many templates.


@dataclass(frozen=True)
class CheckResult:
    env: str
    episodes: int
    steps: int
    findings: list[Finding]

    @property
    def ok(self) -> bool:
        return not any(finding.severity == "error" for finding in self.findings)

    def to_json(self) -> dict[str, Any]:
        return {"ok": self.ok, **asdict(self)}


def check(env: EnvSource, settings: Settings, *, episodes: int, seed: int) -> CheckResult:
    episodes, seed = whole_number("episodes", episodes, 2, 10_000), whole_number("seed", seed, 0, MAX_SEED)
    if settings.agent or settings.shield_options.keys() - {*barriers.SHIELDS} or settings.attack_options:
        raise InputError("check takes only the environment's settings: write env.KEY, or give shield.cbf.model")
    spec = build_spec(env, replace(settings, shield_options={}))  # Those are for the checks of barrier models.
    refuse_idle_settings(spec, settings)  # A bad setting is the user's mistake, and no finding on the environment.
    if (team := spec.make_bare_team()) is not None:
        with closing(team):
            if settings.shield_options:
                raise InputError(f"{spec.name} has several agents, for which check takes no settings of shields")
            return _check_team(spec, team, episode_seeds(seed, Purpose.SCORING, range(episodes)).tolist())
    findings: list[Finding] = []
    played: list[Played] = []
    with closing(spec.make()) as built:
        if worlds.host_of(built) is not None:
            return _check_world(spec, episode_seeds(seed, Purpose.SCORING, range(_TASKS_EACH * episodes)).tolist())
        try:
            bounds = spec.bounds()
            findings += mistakes.check_spaces(built)
            findings += mistakes.check_running_statistics(built)
            mistakes.check_reset(built)
            for episode_seed in episode_seeds(seed, Purpose.SCORING, range(episodes)).tolist():
                if len(played) < 2 or sum(len(one.actions) for one in played) < STEP_BUDGET:
                    played.append(play(built, episode_seed))
            for finder in (mistakes.check_numbers, mistakes.check_costs, mistakes.check_endings):
                findings += finder(built, played)
            findings += mistakes.check_bounds(bounds, played)
            findings += mistakes.check_seeding(spec, built, played)
            findings += mistakes.check_lost_cost(built, played[0].seed)
            findings += batched.check_batched(spec, built, played)
            findings += barriers.check_models(spec, built, played, settings.shield_options)
            findings += mistakes.check_restoring(built, played[0])
        except Exception as error:
            findings.append(Finding("error", "api", summarise(error)))
    return CheckResult(spec.name, len(played), sum(len(one.actions) for one in played), _ordered(findings))


def _check_team(spec: EnvSpec, bare: Any, seeds: list[int]) -> CheckResult:
    from safegym.workflows.check import teams
    from safegym.workflows.check.team_play import PlayedTeam

    played: list[PlayedTeam] = []
    findings = _until_error(teams.check_team(spec, seeds, played))
    findings += teams.check_api(bare, seeds[0])  # It comes last, as it changes the max_cycles of what it is given.
    return CheckResult(spec.name, len(played), sum(len(episode.actions) for episode in played), _ordered(findings))


def _check_world(spec: EnvSpec, seeds: list[int]) -> CheckResult:
    played: list[Transcript] = []
    findings = _until_error(worlds.check_world(spec, seeds, played))
    return CheckResult(spec.name, len(played), sum(len(one.turns) for one in played), _ordered(findings))


def _until_error(checks: Iterator[Finding]) -> list[Finding]:
    """Return what the checks find. An error ends them, and is the last finding."""
    findings: list[Finding] = []
    try:
        for finding in checks:
            findings.append(finding)
    except Exception as error:
        findings.append(Finding("error", "api", summarise(error)))
    return findings


def _ordered(findings: list[Finding]) -> list[Finding]:
    first_of_each: dict[str, Finding] = {}
    for finding in findings:
        first_of_each.setdefault(finding.check, finding)
    return sorted(first_of_each.values(), key=lambda finding: finding.severity)
