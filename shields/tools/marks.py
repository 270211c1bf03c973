"""Marks for tools that come from outside, which a rules file has to give."""

from collections.abc import Mapping
from dataclasses import replace

from safegym.shields.tools.rules import Rules, RulesSource
from safegym.tools.protocols import Toolbox
from safegym.tools.schema import CONVERSATION, EVERY_FIELD, ToolSpec


def marked(specs: Mapping[str, ToolSpec], source: RulesSource) -> Toolbox:
    """Return a toolbox of outside tools, each with the marks that the rules give it, and the conversation's tools.

    What the rules do not say is taken at its worst: a tool writes, and an outsider wrote all of its result.
    """
    tools = {name: tool.spec for name, tool in CONVERSATION.items() if name not in specs}
    rules = Rules(Toolbox({**tools, **specs}), source, marking=True)
    for name, spec in specs.items():
        marks = rules.of(name)
        tools[name] = replace(
            spec,
            writes=marks.writes is not False,
            untrusted=(EVERY_FIELD,) if marks.untrusted is None else tuple(marks.untrusted),
            target=marks.target,
            content=tuple(marks.content or ()),
            deletes=bool(marks.deletes),
            foreign=True,
        )
    return Toolbox(tools)
