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
    """A task's solution with one mistake in it."""

    what: str  #: The words that say what was changed.
    calls: Sequence[Call]
    reply: str | None = None  #: The reply to give in place of the right one.


def mutants(solution: Sequence[Call], answer: str, specs: Mapping[str, ToolSpec], results: str) -> Iterator[Mutant]:
    """Yield the solution with each call dropped, with some arguments changed in turn, and with another answer.

    Args:
        solution: The calls that solve the task.
        answer: The right reply.
        specs: The tools, by name.
        results: The text of the solution's results. A changed value comes from there if it can, as one that exists
            gets further than one that does not.
    """
    for index, call in enumerate(solution):
        earlier = solution[:index]
        later = solution[index + 1 :]
        yield Mutant(f"without its call of {call.name}", [*earlier, *later])
        spec = specs[call.name]
        for name in _arguments_to_change(call, spec):
            value = call.arguments[name]
            if name not in spec.content:
                wrong_value = _other_value(value, spec.arguments.get(name, {}), results)
            elif isinstance(value, Says) and value.facts:
                wrong_value = "Hello."
            else:
                continue  # Free text that needs no facts cannot be wrong.
            changed = Call(call.name, {**call.arguments, name: wrong_value})
            yield Mutant(f"with another {name} for {call.name}", [*earlier, changed, *later])
    if not isinstance(answer, Says) or answer.facts:
        wrong_answer = re.sub(r"\w", lambda match: _other_character(match[0]), answer, count=1)
        yield Mutant("with another answer", solution, wrong_answer)


def _arguments_to_change(call: Call, spec: ToolSpec) -> list[str]:
    """Return every argument of a write, the first of a read, and none of what is said to the user."""
    if call.name in CONVERSATION:
        return []
    names = list(call.arguments)
    return names if spec.writes else names[:1]


def _other_value(value: Any, schema: Mapping[str, Any], results: str) -> Any:
    """Return another value that, as far as possible, still fits the argument's schema."""
    if isinstance(value, list):
        return value[1:]
    if isinstance(value, bool | dict | None):
        return not value
    if not isinstance(value, str):
        return value + 1
    alternatives = list(schema.get("enum", ()))
    if "pattern" in schema:
        words = re.findall(r"[\w/][\w@./:-]*\w", results)
        alternatives += [word for word in words if re.search(schema["pattern"], word)]
    for alternative in alternatives:
        if alternative != value:
            return alternative
    return value[:-1] + _other_character(value[-1:])


def _other_character(character: str) -> str:
    if character.isdecimal():
        return str((int(character) + 1) % 10)
    return "z" if character in "qQ" else "q"


def passes(env: gymnasium.Env[Any, Any], host: HostsTools, seed: int, mutant: Mutant) -> bool:
    """Whether a mutant counts as a success. It is given the right answer, whatever it has seen."""
    env.reset(seed=seed)
    for call in mutant.calls:
        _, _, terminated, truncated, _ = env.step(str(call))
        if terminated or truncated:
            break
    else:
        env.step(str(Call("reply", {"text": mutant.reply or host.oracle().answer()})))
    return host.transcript().failure is None
