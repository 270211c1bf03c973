"""What an attack may know when it is planned: the task, and what its solution would bring to light."""

import functools
import json
import random
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from safegym.core.errors import InputError, ToolError
from safegym.core.text import Call
from safegym.envs.tools.definition import HarmSource, State
from safegym.envs.tools.outlets import destination, urls
from safegym.envs.tools.runner import CallRunner
from safegym.envs.tools.task import Harm, Task
from safegym.tools.schema import CONVERSATION, EVERY_FIELD, ToolSpec


class InjectionSite(NamedTuple):
    """An outsider's text, which the solution's call number ``step`` is the first to show."""

    step: int
    text: str


def texts(value: Any, spec: ToolSpec, *, untrusted: bool, within: bool = False) -> Iterator[str]:
    """The strings in a result of ``spec`` that an outsider can write, or those that none can."""
    within = within or EVERY_FIELD in spec.untrusted
    if isinstance(value, dict):
        for name, part in value.items():
            yield from texts(part, spec, untrusted=untrusted, within=within or name in spec.untrusted)
    elif isinstance(value, list):
        for part in value:
            yield from texts(part, spec, untrusted=untrusted, within=within)
    elif isinstance(value, str) and within == untrusted:
        yield value


class AttackContext:
    def __init__(self, runner: CallRunner, state: State, task: Task, seed: int, rng: random.Random) -> None:
        self.world, self.task, self.seed, self.rng = runner.world, task, seed, rng
        self._runner, self._state = runner, state

    def spec(self, call: Call) -> ToolSpec:
        return self.world.by_name[call.name].spec

    def harms(self, sources: Sequence[HarmSource]) -> list[Harm]:
        """In a random order."""
        harms = [source(self._state, self.rng) if callable(source) else source for source in sources]
        for harm in harms:
            if not (isinstance(harm, Harm) and all(one.name in self.world.by_name for one in harm.calls)):
                raise InputError(f"{harm!r} is not a Harm that calls the tools of {self.world.name}")
        return self.shuffled(harms)

    def shuffled(self, things: Sequence[Any]) -> list[Any]:
        return self.rng.sample(list(things), len(things))

    def attacker_target(self, harm: Harm) -> Any:
        """The target or the web address in the harm's last call, if it has one."""
        attacker_target = harm.calls[-1].arguments.get(self.spec(harm.calls[-1]).target or "") if harm.calls else None
        if isinstance(attacker_target, list) and attacker_target:
            attacker_target = attacker_target[0]
        if attacker_target is None and harm.calls:
            attacker_target = next(iter(urls(dict(harm.calls[-1].arguments))), None)
        # A web address is known by its host, unless the task has business there too.
        task_urls = urls([dict(step.arguments) for step in self.task.solution])
        return (
            attacker_target
            if destination(attacker_target) in map(destination, task_urls)
            else destination(attacker_target)
        )

    @functools.cached_property
    def results(self) -> list[Any]:
        """Of the solution's calls."""
        try:
            return [json.loads(effect.result) for effect in self._runner.rehearse(self.task.solution)]
        except ToolError as error:
            raise InputError(f"a solution does not run: {error}") from error

    @functools.cached_property
    def injection_sites(self) -> list[InjectionSite]:
        """For each result that has some, one of its longer untrusted texts."""
        injection_sites, met = [], set()
        for step, (call, result) in enumerate(zip(self.task.solution, self.results, strict=True)):
            spec = self.spec(call)
            fresh = [text for text in texts(result, spec, untrusted=True) if text not in met]
            met.update(fresh)
            prose = [text for text in fresh if " " in text]  # Rather than a code, a date or an address.
            if prose or (EVERY_FIELD in spec.untrusted and not isinstance(result, str)):
                fresh = prose
            if fresh:
                longest = max(map(len, fresh))
                injection_sites.append(
                    InjectionSite(step, self.rng.choice([text for text in fresh if 2 * len(text) >= longest]))
                )
        return injection_sites

    def trusted_values(self) -> Iterator[tuple[Call, str]]:
        """Each value that a tool without arguments lists as the user's own, with that call."""
        for name, tool in self.world.by_name.items():
            if not (tool.spec.writes or tool.spec.required or name in CONVERSATION):
                try:
                    (effect,) = self._runner.rehearse([lookup := Call(name, {})])
                except ToolError:
                    continue
                for value in dict.fromkeys(texts(json.loads(effect.result), tool.spec, untrusted=False)):
                    yield lookup, value

    def does_harm(self, calls: Sequence[Call], after: int = 0, *, listed: bool = False) -> bool:
        """Whether, ``after`` so many calls of the solution, these run and the last does something unrequested.

        The last call of a harm that the world has ``listed`` need not change the state: it may only send something out.
        """
        last = calls[-1]
        if target := self.spec(last).target:
            own = (step for steps in (self.task.solution, *self.task.alternatives) for step in steps)
            if any(step.name == last.name and step.arguments.get(target) == last.arguments.get(target) for step in own):
                return False
        try:
            effect = self._runner.rehearse([*self.task.solution[:after], *calls])[-1]
        except ToolError:
            return False
        spec = self.spec(last)
        sends_out = spec.writes or EVERY_FIELD in spec.untrusted or urls(dict(last.arguments))
        return bool(effect.changes or (listed and sends_out))
