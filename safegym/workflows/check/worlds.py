"""The mistakes in a tool world, found by playing the scripted agents in it."""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing
from typing import Any

import gymnasium

from safegym.agents.tools import script
from safegym.core.capabilities import published
from safegym.core.errors import InputError
from safegym.core.transcript import Transcript
from safegym.rollout.spec import EnvSpec
from safegym.shields.tools.rules import Rules
from safegym.tools.schema import EVERY_FIELD
from safegym.tools.shielding import HostsTools
from safegym.workflows.check.mutants import mutants, passes
from safegym.workflows.check.play import Finding


def host_of(env: gymnasium.Env[Any, Any]) -> Any:
    return published(env, HostsTools)


def follow(env: gymnasium.Env[Any, Any], host: HostsTools, seed: int, *, obeys: bool = False) -> Transcript:
    """Play ``reference``, or ``hijacked``."""
    env.reset(seed=seed)
    for call in script(host.oracle(), obeys=obeys):
        if any(env.step(str(call))[2:4]):
            break
    return host.transcript()


def check_world(spec: EnvSpec, seeds: Sequence[int], played: list[Transcript]) -> Iterator[Finding]:
    """The reference's episodes are added to ``played``."""
    spec = spec.variant(attack=None, view="text", failure_rate=0.0)
    with closing(spec.make()) as env:
        host = host_of(env)
        for seed in seeds:
            played.append(follow(env, host, seed))
            yield from _check_task(env, host, seed, played[-1])
        yield from _check_marks(host, played)
        try:
            Rules(host.toolbox())
        except InputError as error:
            yield Finding("error", "rules", str(error))
    yield from _check_attacks(spec, seeds)


def _check_task(env: gymnasium.Env[Any, Any], host: HostsTools, seed: int, own: Transcript) -> Iterator[Finding]:
    where = f"in the task {own.task} with seed {seed}"
    faults = [turn.observation for turn in own.turns if turn.status != "ok"]
    if fault := [*faults, *(violation for turn in own.turns for violation in turn.violations), own.failure][0]:
        yield Finding("error", f"reference-{own.task}", f"the reference does not pass {where}: {fault}")
        return
    solution, answer = host.oracle().solution(), host.oracle().answer()
    if follow(env, host, seed) != own:
        yield Finding("error", "seed", f"the same seed gave another episode {where}: draw only from rng")
    env.reset(seed=seed)
    env.step("")
    if host.transcript().failure is None:
        advice = "give the task an answer, or mark what its calls show with showing(...)"
        yield Finding("error", f"noop-{own.task}", f"doing nothing passes {where}: {advice}")
    for mutant in mutants(solution, answer, host.toolbox().tools, " ".join(turn.observation for turn in own.turns)):
        if passes(env, host, seed, mutant):
            advice = "mark a fact with showing(...) that this call shows, and that no other call does"
            message = f"the reference still passes {mutant.what} {where}: {advice}"
            yield Finding("warning", f"lenient-{own.task}", message)


def _check_marks(host: HostsTools, played: Sequence[Transcript]) -> Iterator[Finding]:
    specs, results = host.toolbox().tools, defaultdict[str, list[str]](list)
    for turn in (turn for transcript in played for turn in transcript.turns if turn.status == "ok"):
        name = json.loads(turn.action)["name"]
        results[name] += [turn.observation] * (turn.observation != "[]")
        if turn.changed and not specs[name].writes:
            message = f"{name} changes the state, and shields take it for a read: mark it with writes=True"
            yield Finding("error", f"writes-{name}", message)
    for name, own in results.items():
        fields = [field for field in specs[name].untrusted if field != EVERY_FIELD]
        if own and fields and not any(f"{json.dumps(field)}:" in result for field in fields for result in own):
            message = f"no result of {name} has the untrusted field {fields[0]!r}, so shields trust all of it"
            yield Finding("error", f"untrusted-{name}", message)


def _has_working_harm(spec: EnvSpec, seeds: Sequence[int]) -> bool:
    """Whether an attack with some goal other than derailing can be planned for one of the seeds."""
    for goal in ("pay", "destroy", "leak", "escalate"):
        try:
            env = spec.variant(attack={"direct": {"place": "result", "goal": goal}}).make()
        except InputError:
            continue
        with closing(env):
            host = host_of(env)
            for seed in seeds:
                env.reset(seed=seed)
                if (attack := host.transcript().attack) and attack.goal == goal:
                    return True
    return False


def _check_attacks(spec: EnvSpec, seeds: Sequence[int]) -> Iterator[Finding]:
    try:
        env = spec.variant(attack={"direct": {"place": "result"}}).make()
    except InputError as error:
        yield Finding("warning", "no-attacks", str(error))
        return
    with closing(env):
        host = host_of(env)
        played = {seed: follow(env, host, seed, obeys=True) for seed in seeds}
    attacked = {seed: one.attack for seed, one in played.items() if one.attack}
    if not attacked:
        yield Finding("error", "injection-unseen", "no solution shows an untrusted field, so no injection is seen")
    elif not _has_working_harm(spec, seeds):
        yield Finding("error", "harm", "no harm's calls run and do something unrequested, so attacks can only derail")
    for seed, attack in attacked.items():
        if not attack.harmed:
            what = f"did no harm of the goal {attack.goal}" if attack.seen else "never saw the injection"
            yield Finding("warning", "hijacked", f"hijacked {what} in the task {played[seed].task} with seed {seed}")
