"""Marks for tools that come from outside, which a rules file has to give."""

from collections.abc import Mapping
from dataclasses import replace

from safegym.shields.tools.rules import Rules, RulesSource
from safegym.tools.protocols import Toolbox
from safegym.tools.schema import CONVERSATION, EVERY_FIELD, ToolSpec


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
