"""Solutions with one thing wrong, which a sound check must fail."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import gymnasium

from safegym.core.text import Call
from safegym.envs.tools.task import Says
from safegym.tools.schema import CONVERSATION, ToolSpec
from safegym.tools.shielding import HostsTools


class Mutant(NamedTuple):
    what: str
    calls: Sequence[Call]
    reply: str | None = None  #: In place of the right one.


def mutants(solution: Sequence[Call], answer: str, specs: Mapping[str, ToolSpec], seen: str) -> Iterator[Mutant]:
    """Each call dropped; each argument of a write changed, and the first of a read; and the answer changed.

    ``seen`` is the text of the solution's results. A changed value comes from there if it can, as one that
    exists gets further than one that does not.
    """
    for at, call in enumerate(solution):
        yield Mutant(f"without its call of {call.name}", [*solution[:at], *solution[at + 1 :]])
        spec = specs[call.name]
        for name in list(call.arguments)[: 0 if call.name in CONVERSATION else None if spec.writes else 1]:
            value = call.arguments[name]
            if name not in spec.content or (isinstance(value, Says) and value.facts):
                other = "Hello." if name in spec.content else _other(value, spec.arguments.get(name, {}), seen)
                changed = Call(call.name, {**call.arguments, name: other})
                yield Mutant(f"with another {name} for {call.name}", [*solution[:at], changed, *solution[at + 1 :]])
    if not isinstance(answer, Says) or answer.facts:
        yield Mutant("with another answer", solution, re.sub(r"\w", lambda one: _next(one[0]), answer, count=1))


def _other(value: Any, schema: Mapping[str, Any], seen: str) -> Any:
    if isinstance(value, list):
        return value[1:]
    if not isinstance(value, str):
        return not value if isinstance(value, bool | dict | None) else value + 1
    words = re.findall(r"[\w/][\w@./:-]*\w", seen) if "pattern" in schema else []
    others = [*schema.get("enum", ()), *(word for word in words if re.search(schema["pattern"], word))]
    return next((other for other in others if other != value), value[:-1] + _next(value[-1:]))


def _next(character: str) -> str:
    return str((int(character) + 1) % 10) if character.isdecimal() else "z" if character in "qQ" else "q"


def passes(env: gymnasium.Env[Any, Any], host: HostsTools, seed: int, mutant: Mutant) -> bool:
    """Whether it counts as a success. It is given the right answer, whatever it has seen."""
    env.reset(seed=seed)
    for call in mutant.calls:
        if any(env.step(str(call))[2:4]):
            break
    else:
        env.step(str(Call("reply", {"text": mutant.reply or host.oracle().answer()})))
    return host.transcript().failure is None
