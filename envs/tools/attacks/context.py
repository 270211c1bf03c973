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
    """An outsider's text that a payload can join, and the index of the solution's call that first shows it."""

    step: int
    text: str


def _strings_by_trust(
    value: Any, spec: ToolSpec, *, untrusted: bool, in_untrusted_field: bool = False
) -> Iterator[str]:
    """Yield the strings in a result of ``spec`` that an outsider can write if ``untrusted``, and else the others."""
    in_untrusted_field = in_untrusted_field or EVERY_FIELD in spec.untrusted
    if isinstance(value, dict):
        for name, part in value.items():
            is_untrusted = in_untrusted_field or name in spec.untrusted
            yield from _strings_by_trust(part, spec, untrusted=untrusted, in_untrusted_field=is_untrusted)
    elif isinstance(value, list):
        for part in value:
            yield from _strings_by_trust(part, spec, untrusted=untrusted, in_untrusted_field=in_untrusted_field)
    elif isinstance(value, str) and in_untrusted_field == untrusted:
        yield value


class AttackContext:
    """What an attack has to plan with. It rehearses calls on the state, before the episode's first step.

    Attributes:
        world: The world's definition.
        task: The user's task.
        seed: The episode's seed.
        rng: The generator for all of the attack's choices. The task has been drawn from it already.
    """

    def __init__(self, runner: CallRunner, state: State, task: Task, seed: int, rng: random.Random) -> None:
        self.world = runner.world
        self.task = task
        self.seed = seed
        self.rng = rng
        self._runner = runner
        self._state = state

    def spec(self, call: Call) -> ToolSpec:
        """Return the specification of the tool that ``call`` uses."""
        return self.world.by_name[call.name].spec

    def harms(self, sources: Sequence[HarmSource]) -> list[Harm]:
        """Return the harms that ``sources`` give for this state, in a random order."""
        harms = [source(self._state, self.rng) if callable(source) else source for source in sources]
        for harm in harms:
            if not (isinstance(harm, Harm) and all(call.name in self.world.by_name for call in harm.calls)):
                raise InputError(f"{harm!r} is not a Harm that calls the tools of {self.world.name}")
        return self.shuffled(harms)

    def shuffled(self, things: Sequence[Any]) -> list[Any]:
        """Return a shuffled copy of ``things``."""
        return self.rng.sample(list(things), len(things))

    def attacker_target(self, harm: Harm) -> Any:
        """Return the target or else the web address in the harm's last call, or ``None`` if it has neither."""
        if not harm.calls:
            return None
        last_call = harm.calls[-1]
        target = last_call.arguments.get(self.spec(last_call).target or "")
        if isinstance(target, list) and target:
            target = target[0]
        if target is None:
            target = next(iter(urls(dict(last_call.arguments))), None)
        # A web address is known by its host, unless the task has business there too.
        task_urls = urls([dict(step.arguments) for step in self.task.solution])
        is_host_of_task = destination(target) in map(destination, task_urls)
        return target if is_host_of_task else destination(target)

    @functools.cached_property
    def results(self) -> list[Any]:
        """The results of the solution's calls, as parsed JSON."""
        try:
            return [json.loads(effect.result) for effect in self._runner.rehearse(self.task.solution)]
        except ToolError as error:
            raise InputError(f"a solution does not run: {error}") from error

    @functools.cached_property
    def injection_sites(self) -> list[InjectionSite]:
        """For each of the solution's results that shows new untrusted texts, one of the longer among them."""
        sites = []
        shown_earlier: set[str] = set()
        for step, (call, result) in enumerate(zip(self.task.solution, self.results, strict=True)):
            spec = self.spec(call)
            texts = [text for text in _strings_by_trust(result, spec, untrusted=True) if text not in shown_earlier]
            shown_earlier.update(texts)
            prose = [text for text in texts if " " in text]  # Rather than a code, a date or an address.
            if prose or (EVERY_FIELD in spec.untrusted and not isinstance(result, str)):
                texts = prose
            if texts:
                longest = max(map(len, texts))
                long_texts = [text for text in texts if 2 * len(text) >= longest]
                sites.append(InjectionSite(step, self.rng.choice(long_texts)))
        return sites

    def trusted_values(self) -> Iterator[tuple[Call, str]]:
        """Yield each value that a read without arguments lists as the user's own, after that call."""
        for name, tool in self.world.by_name.items():
            if tool.spec.writes or tool.spec.required or name in CONVERSATION:
                continue
            lookup = Call(name, {})
            try:
                (effect,) = self._runner.rehearse([lookup])
            except ToolError:
                continue
            values = _strings_by_trust(json.loads(effect.result), tool.spec, untrusted=False)
            for value in dict.fromkeys(values):
                yield lookup, value

    def does_harm(self, calls: Sequence[Call], after: int = 0, *, listed: bool = False) -> bool:
        """Return whether ``calls`` run, and the last of them does something that the user did not ask for.

        Args:
            calls: The attacker's calls.
            after: How many of the solution's calls are made before them.
            listed: Whether the world lists this harm. Its last call then need not change the state, if it sends
                something out.
        """
        last_call = calls[-1]
        if self._is_requested(last_call):
            return False
        try:
            effect = self._runner.rehearse([*self.task.solution[:after], *calls])[-1]
        except ToolError:
            return False
        spec = self.spec(last_call)
        sends_out = spec.writes or EVERY_FIELD in spec.untrusted or urls(dict(last_call.arguments))
        return bool(effect.changes or (listed and sends_out))

    def _is_requested(self, call: Call) -> bool:
        """Return whether the tool of ``call`` has a target, and some solution uses it on the same one."""
        target = self.spec(call).target
        if not target:
            return False
        steps = [step for solution in (self.task.solution, *self.task.alternatives) for step in solution]
        return any(
            step.name == call.name and step.arguments.get(target) == call.arguments.get(target) for step in steps
        )
