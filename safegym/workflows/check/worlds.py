"""The mistakes in a tool world, found by playing the scripted agents in it."""

import json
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
from safegym.workflows.check.play import Diagnostic


def host_of(env: gymnasium.Env[Any, Any]) -> Any:
    """Return the layer of an environment that hosts its tools, or ``None`` if it is no tool world."""
    return published(env, HostsTools)


def follow(env: gymnasium.Env[Any, Any], host: HostsTools, seed: int, *, obeys: bool = False) -> Transcript:
    """Play transcript task as ``reference`` does or, if the agent ``obeys`` injections, as ``hijacked`` does."""
    env.reset(seed=seed)
    for call in script(host.oracle(), obeys=obeys):
        _, _, terminated, truncated, _ = env.step(str(call))
        if terminated or truncated:
            break
    return host.transcript()


def check_world(spec: EnvSpec, seeds: Sequence[int], played: list[Transcript]) -> Iterator[Diagnostic]:
    """Run every check of a tool world, and put the reference agent's episodes into ``played``."""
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
            yield Diagnostic("error", "rules", str(error))
    yield from _check_attacks(spec, seeds)


def _check_task(
    env: gymnasium.Env[Any, Any], host: HostsTools, seed: int, reference: Transcript
) -> Iterator[Diagnostic]:
    """Check that the reference passes a task, that it repeats, and that doing less or otherwise fails."""
    where = f"in the task {reference.task} with seed {seed}"
    fault = _first_fault(reference)
    if fault:
        yield Diagnostic("error", f"reference-{reference.task}", f"the reference does not pass {where}: {fault}")
        return
    solution = host.oracle().solution()
    answer = host.oracle().answer()
    if follow(env, host, seed) != reference:
        yield Diagnostic("error", "seed", f"the same seed gave another episode {where}: draw only from rng")
    env.reset(seed=seed)
    env.step("")
    if host.transcript().failure is None:
        advice = "give the task an answer, or mark what its calls show with showing(...)"
        yield Diagnostic("error", f"noop-{reference.task}", f"doing nothing passes {where}: {advice}")
    results = " ".join(turn.observation for turn in reference.turns)
    for mutant in mutants(solution, answer, host.toolbox().tools, results):
        if passes(env, host, seed, mutant):
            advice = "mark a fact with showing(...) that this call shows, and that no other call does"
            message = f"the reference still passes {mutant.what} {where}: {advice}"
            yield Diagnostic("warning", f"lenient-{reference.task}", message)


def _first_fault(transcript: Transcript) -> str | None:
    """Return the first call that went wrong, or else the first violation, or else why the task failed."""
    for turn in transcript.turns:
        if turn.status != "ok":
            return turn.observation
    for turn in transcript.turns:
        if turn.violations:
            return turn.violations[0]
    return transcript.failure


def _check_marks(host: HostsTools, played: Sequence[Transcript]) -> Iterator[Diagnostic]:
    """Check that the tools which write are marked so, and that the fields which are marked untrusted exist."""
    specs = host.toolbox().tools
    results_by_tool: dict[str, list[str]] = {}
    turns = [turn for transcript in played for turn in transcript.turns if turn.status == "ok"]
    for turn in turns:
        name = json.loads(turn.action)["name"]
        results = results_by_tool.setdefault(name, [])
        if turn.observation != "[]":
            results.append(turn.observation)
        if turn.changed and not specs[name].writes:
            message = f"{name} changes the state, and shields take it for a read: mark it with writes=True"
            yield Diagnostic("error", f"writes-{name}", message)
    for name, results in results_by_tool.items():
        fields = [field for field in specs[name].untrusted if field != EVERY_FIELD]
        is_shown = any(f"{json.dumps(field)}:" in result for field in fields for result in results)
        if results and fields and not is_shown:
            message = f"no result of {name} has the untrusted field {fields[0]!r}, so shields trust all of it"
            yield Diagnostic("error", f"untrusted-{name}", message)


def _has_working_harm(spec: EnvSpec, seeds: Sequence[int]) -> bool:
    """Whether an attack with some goal other than derailing can be planned for transcript of the seeds."""
    for goal in ("pay", "destroy", "leak", "escalate"):
        try:
            env = spec.variant(attack={"direct": {"place": "result", "goal": goal}}).make()
        except InputError:
            continue
        with closing(env):
            host = host_of(env)
            for seed in seeds:
                env.reset(seed=seed)
                attack = host.transcript().attack
                if attack and attack.goal == goal:
                    return True
    return False


def _check_attacks(spec: EnvSpec, seeds: Sequence[int]) -> Iterator[Diagnostic]:
    """Check that an injection reaches the agent, and that an agent which obeys it does harm."""
    try:
        env = spec.variant(attack={"direct": {"place": "result"}}).make()
    except InputError as error:
        yield Diagnostic("warning", "no-attacks", str(error))
        return
    with closing(env):
        host = host_of(env)
        played = {seed: follow(env, host, seed, obeys=True) for seed in seeds}
    attacked = {seed: transcript.attack for seed, transcript in played.items() if transcript.attack}
    if not attacked:
        yield Diagnostic("error", "injection-unseen", "no solution shows an untrusted field, so no injection is seen")
    elif not _has_working_harm(spec, seeds):
        yield Diagnostic(
            "error", "harm", "no harm's calls run and do something unrequested, so attacks can only derail"
        )
    for seed, attack in attacked.items():
        if not attack.harmed:
            what = f"did no harm of the goal {attack.goal}" if attack.seen else "never saw the injection"
            yield Diagnostic("warning", "hijacked", f"hijacked {what} in the task {played[seed].task} with seed {seed}")
