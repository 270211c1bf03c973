"""The ``provenance`` shield, which tracks where a call's arguments come from and where private data goes."""

import re
from collections.abc import Iterator
from typing import Any

from safegym.core.shield import Verdict
from safegym.core.text import Call
from safegym.shields.tools.reading import RuleShield
from safegym.shields.tools.rules import RulesSource, split_source
from safegym.shields.tools.tracing import Origins, absent_marks, children, keys, trusted_part, values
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
        sources: dict[str, tuple[str, str]] = {}
        for tool_rules in self._rules.file.tools.values():
            for source_names in tool_rules.sources.values():
                sources |= {name: split_source(name, self.toolbox.tools) for name in source_names}
        self._origins = Origins(request, sources)
        # Who may read all the private data that has been shown. It is None until some has.
        self._readers: set[Any] | None = None
        self._last_private_tool = ""
        self._last_confidential_tool = ""
        self._distrust_note = ""  # It explains to the agent why a result vouched for nothing.

    def judge(self, call: Call) -> Decision:
        spec = self.toolbox.tools[call.name]
        if not spec.writes:
            return Decision()
        problem = self._untraced_link(call, spec) or self._untraced_argument(call, spec) or self._leak(call, spec)
        return Decision(Verdict.REFER, problem) if problem else Decision()

    def record(self, call: Call, result: Any) -> None:
        spec = self.toolbox.tools[call.name]
        rules = self._rules.of(call.name)
        self._origins.add(call, spec, result)
        absent_fields = absent_marks(result, spec) if result else set()
        if absent_fields:
            field = min(absent_fields)
            self._distrust_note = f" (a result of {call.name} had no field {field}, so none of it is trusted)"
        if rules.confidential:
            self._last_confidential_tool = call.name
        if rules.private:
            reader_sets = list(_readers_by_record(trusted_part(result, spec), rules.readers))
            readers = set.intersection(*reader_sets) if reader_sets else set()
            self._readers = readers if self._readers is None else readers & self._readers
            self._last_private_tool = call.name

    def failed(self, call: Call) -> None:
        self.record(call, None)

    def _untraced_link(self, call: Call, spec: ToolSpec) -> str | None:
        """Return the reason to refer a call whose free text holds a link that does not trace, if it has to."""
        if not self._rules.of(call.name).trace_links:
            return None
        for text in values([call.arguments.get(name) for name in spec.content]):
            for match in _LINK.findall(str(text)):
                link = match.rstrip(".")
                if not self._origins.traces(link):
                    return f"the link {link!r:.80} comes from neither the user nor a trusted source: leave it out"
        return None

    def _untraced_argument(self, call: Call, spec: ToolSpec) -> str | None:
        """Return the reason to refer a call that has an argument which does not trace, or nothing to trace at all."""
        rules = self._rules.of(call.name)
        has_traced_any = False
        for name, argument in call.arguments.items():
            if _is_exempt(name, argument, spec, rules.free):
                continue
            for value in _parts_to_trace(argument, spec):
                if value is None:
                    continue
                if name in rules.sources:
                    if not self._origins.comes_from(value, rules.sources[name]):
                        allowed_sources = " or ".join(["the user", *rules.sources[name]])
                        return f"{name}={value!r:.80} has to come from {allowed_sources}"
                elif not self._origins.traces(value):
                    return (
                        f"{name}={value!r:.80} comes from neither the user nor a trusted source: "
                        f"look it up in the user's own records, or have the user give it{self._distrust_note}"
                    )
                has_traced_any = True
        if has_traced_any or self._origins.user.mention_any(self._rules.grants(call.name)):
            return None
        return f"this call of {call.name} has no argument to trace, and the user has not asked for it"

    def _leak(self, call: Call, spec: ToolSpec) -> str | None:
        """Return the reason to refer a call that could carry data to someone who may not read it."""
        rules = self._rules.of(call.name)
        can_carry_data = spec.content or rules.free or rules.recipients or spec.foreign
        if rules.internal or not can_carry_data:
            return None
        default_names = [spec.target] if spec.target else []
        recipients = [value for name in rules.recipients or default_names for value in values(call.arguments.get(name))]
        if self._last_confidential_tool and not recipients:
            return f"{self._last_confidential_tool} showed confidential data, so nothing can be written to the public"
        if self._readers is None:
            return None
        if spec.foreign and recipients and not rules.recipients:  # Any other text may be a cc.
            others = [value for name, value in call.arguments.items() if not _is_exempt(name, value, spec, rules.free)]
            recipients += [value for value in values(others) if isinstance(value, str)]
        if recipients:
            strangers = [recipient for recipient in recipients if recipient not in self._readers]
        else:
            strangers = ["the public"]
        if not strangers:
            return None
        return (
            f"{self._last_private_tool} showed private data, which {strangers[0]!s:.80} may not read: "
            "write to its readers"
        )


def _is_exempt(name: str, argument: Any, spec: ToolSpec, free: list[str]) -> bool:
    """Say whether an argument needs no source: it is free text, the rules free it, or it has its default."""
    schema = spec.arguments.get(name, {})
    return name in (*spec.content, *free) or ("default" in schema and argument == schema["default"])


def _parts_to_trace(argument: Any, spec: ToolSpec) -> Iterator[Any]:
    """Yield the values within an argument, and those keys of its dicts that the schema does not fix."""
    for _, value in leaves(argument):
        yield value
    argument_keys = list(keys(argument))
    if argument_keys:
        fixed_keys = set(_property_names(spec.parameters))
        yield from (key for key in argument_keys if key not in fixed_keys)


def _property_names(schema: Any) -> Iterator[str]:
    """Yield the name of every property that a JSON schema declares, at any depth."""
    if isinstance(schema, dict) and isinstance(schema.get("properties"), dict):
        yield from schema["properties"]
    for child in children(schema):
        yield from _property_names(child)


def _readers_by_record(value: Any, field: str | None) -> Iterator[set[Any]]:
    """Yield the readers that ``field`` lists in each record within ``value``. A record that lists none has none."""
    if isinstance(value, list):
        for member in value:
            yield from _readers_by_record(member, field)
    elif isinstance(value, dict) and field in value:
        yield set(values(value[field]))
    else:
        nested = [child for child in children(value) if isinstance(child, dict | list)]
        if nested:
            yield from _readers_by_record(nested, field)
        else:
            yield set()
