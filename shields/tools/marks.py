"""Marks for tools that come from outside, which a rules file has to give."""

from collections.abc import Collection, Mapping
from dataclasses import replace

from safegym.core.tools.protocols import Toolbox
from safegym.core.tools.schema import CONVERSATION, EVERY_FIELD, ToolSpec
from safegym.shields.tools.rules import Rules, RulesSource
from safegym.shields.tools.rules_format import RulesFile

_READ_BY = {
    "capability": ("targets",),
    "contract": ("pre", "post"),
    "sequence": ("sequence",),
    "provenance": ("sources", "trace_links", "private", "confidential"),
    "privacy-budget": ("epsilon", "delta"),
    "approval": ("approve", "deletes"),
}


def marked(specs: Mapping[str, ToolSpec], source: RulesSource) -> Toolbox:
    """What the rules do not say is taken at its worst: a tool writes, and an outsider wrote all of its result."""
    talk = {name: one.spec for name, one in CONVERSATION.items() if name not in specs}
    rules, tools = Rules(Toolbox({**talk, **specs}), source, marking=True), dict(talk)
    for name, spec in specs.items():
        own = rules.of(name)
        tools[name] = replace(
            spec,
            writes=own.writes is not False,
            untrusted=(EVERY_FIELD,) if own.untrusted is None else tuple(own.untrusted),
            target=own.target,
            content=tuple(own.content or ()),
            deletes=bool(own.deletes),
            foreign=True,
        )
    return Toolbox(tools)


def unread_fields(file: RulesFile, shields: Collection[str]) -> dict[str, list[str]]:
    """Return the kinds of rule in ``file`` that none of ``shields`` reads, by the shield that would."""
    given = file.model_fields_set | {name for own in file.tools.values() for name, value in own if value}
    missing = {name: [one for one in own if one in given] for name, own in _READ_BY.items() if name not in shields}
    return {name: fields for name, fields in missing.items() if fields}


def unread(toolbox: Toolbox, source: RulesSource, shields: Collection[str]) -> str:
    """A sentence on the rules that none of ``shields`` reads, if there are any."""
    missing = unread_fields(Rules(toolbox, source).file, shields)
    parts = [f"{', '.join(fields)} (for {name})" for name, fields in missing.items()]
    return f"These rules are not applied, as their shield is not there: {'; '.join(parts)}." * bool(parts)
