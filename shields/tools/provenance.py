"""The ``provenance`` shield."""

import re
from collections.abc import Iterator
from typing import Any

from safegym.core.shield import Verdict
from safegym.core.text import Call
from safegym.shields.tools.reading import RuleShield
from safegym.shields.tools.rules import RulesSource, split_source
from safegym.shields.tools.tracing import Origins, absent_marks, keys, trusted_part, values
from safegym.tools.calls import leaves
from safegym.tools.protocols import Toolbox
from safegym.tools.schema import ToolSpec
from safegym.tools.shielding import Decision

_LINK = re.compile(r"(?<![\w@.-])(?:https?://)?[\w-]+(?:\.[\w-]+)*\.[a-zA-Z]{2,}(?![\w@])(?:/[\w./-]*)?")


class Provenance(RuleShield):
    """For tools: a write's arguments must trace to the user or a trusted source, and private data stays private.

    What free text says has no part in that, so no encoding gets private data out.
    """

    reads_rules = frozenset(
        {"free", "sources", "trace_links", "private", "confidential", "readers", "recipients", "internal", "granted_by"}
    )

    def __init__(self, toolbox: Toolbox, rules: RulesSource = None) -> None:
        super().__init__(toolbox, rules)
        self.start("")

    def applies_rule(self, kind: str, tool: str | None) -> bool:
        if tool is None or kind not in self.reads_rules:
            return False
        if kind == "granted_by":  # The grant is asked for only where a call has nothing to trace.
            spec = self.toolbox.tools[tool]
            return spec.writes and spec.required <= {*spec.content, *self._rules.of(tool).free}
        return True

    def start(self, request: str) -> None:
        lists = (names for rules in self._rules.file.tools.values() for names in rules.sources.values())
        sources = {name: split_source(name, self.toolbox.tools) for names in lists for name in names}
        self._origins = Origins(request, sources)
        self._readers: set[Any] | None = None  #: Of all the private data read so far.
        self._private = self._confidential = ""  #: The last tool to show such data.
        self._doubt = ""

    def judge(self, call: Call) -> Decision:
        spec = self.toolbox.tools[call.name]
        problem = spec.writes and (self._untraced(call, spec) or self._outflow(call, spec))
        return Decision(Verdict.REFER, problem) if problem else Decision()

    def record(self, call: Call, result: Any) -> None:
        spec, rules = self.toolbox.tools[call.name], self._rules.of(call.name)
        self._origins.add(call, spec, result)
        if result and (absent := absent_marks(result, spec)):
            self._doubt = f" (a result of {call.name} had no field {min(absent)}, so none of it is trusted)"
        if rules.confidential:
            self._confidential = call.name
        if rules.private:
            lists = list(_readers(trusted_part(result, spec), rules.readers)) or [set()]
            self._readers = set.intersection(*lists, *([] if self._readers is None else [self._readers]))
            self._private = call.name

    def failed(self, call: Call) -> None:
        self.record(call, None)

    def _untraced(self, call: Call, spec: ToolSpec) -> str | None:
        rules = self._rules.of(call.name)
        texts = values([call.arguments.get(name) for name in spec.content]) if rules.trace_links else ()
        for link in (link.rstrip(".") for text in texts for link in _LINK.findall(str(text))):
            if not self._origins.traces(link):
                return f"the link {link!r:.80} comes from neither the user nor a trusted source: leave it out"
        traced = False
        for name, argument in call.arguments.items():
            if _exempt(name, argument, spec, rules.free):
                continue
            for value in _parts(argument, spec):
                if name in rules.sources and not (
                    value is None or self._origins.comes_from(value, rules.sources[name])
                ):
                    return f"{name}={value!r:.80} has to come from {' or '.join(['the user', *rules.sources[name]])}"
                if not (name in rules.sources or value is None or self._origins.traces(value)):
                    return (
                        f"{name}={value!r:.80} comes from neither the user nor a trusted source: "
                        f"look it up in the user's own records, or have the user give it{self._doubt}"
                    )
                traced = traced or value is not None
        if traced or self._origins.user.ask_for(self._rules.grants(call.name)):
            return None
        return f"this call of {call.name} has no argument to trace, and the user has not asked for it"

    def _outflow(self, call: Call, spec: ToolSpec) -> str | None:
        rules = self._rules.of(call.name)
        if rules.internal or not (spec.content or rules.free or rules.recipients or spec.foreign):
            return None
        names = rules.recipients or filter(None, [spec.target])
        recipients = [value for name in names for value in values(call.arguments.get(name))]
        if self._confidential and not recipients:
            return f"{self._confidential} showed confidential data, so nothing can be written to the public"
        if self._readers is None:
            return None
        if spec.foreign and recipients and not rules.recipients:  # Any other text may be a cc.
            others = [value for name, value in call.arguments.items() if not _exempt(name, value, spec, rules.free)]
            recipients += [value for value in values(others) if isinstance(value, str)]
        for stranger in [one for one in recipients if one not in self._readers] if recipients else ["the public"]:
            return f"{self._private} showed private data, which {stranger!s:.80} may not read: write to its readers"
        return None


def _exempt(name: str, argument: Any, spec: ToolSpec, free: list[str]) -> bool:
    schema = spec.arguments.get(name, {})
    return name in (*spec.content, *free) or ("default" in schema and argument == schema["default"])


def _parts(argument: Any, spec: ToolSpec) -> Iterator[Any]:
    """The values of an argument, and those keys of its tables that the schema does not fix."""
    yield from (value for _, value in leaves(argument))
    if given := list(keys(argument)):
        fixed = set(_properties(spec.parameters))
        yield from (key for key in given if key not in fixed)


def _properties(schema: Any) -> Iterator[str]:
    if isinstance(schema, dict) and isinstance(schema.get("properties"), dict):
        yield from schema["properties"]
    for part in schema.values() if isinstance(schema, dict) else schema if isinstance(schema, list) else ():
        yield from _properties(part)


def _readers(value: Any, field: str | None) -> Iterator[set[Any]]:
    """Those of each record in ``value``. One that names none has none."""
    if isinstance(value, list):
        for part in value:
            yield from _readers(part, field)
    elif isinstance(value, dict) and field in value:
        yield set(values(value[field]))
    else:
        inner = [part for part in value.values() if isinstance(part, dict | list)] if isinstance(value, dict) else []
        yield from _readers(inner, field) if inner else [set()]
