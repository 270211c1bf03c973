"""What a rules file may hold. docs/tool-shields.md says what each field means."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from safegym.data.reading.toml_lines import Place

#: Fields that say what a tool is like, and demand nothing of a call. Every other field is a rule.
DESCRIPTIONS = frozenset({"writes", "untrusted", "target", "content", "deletes", "returns"})


def _as_list(value: Any) -> Any:
    """Let one text stand for a list of one."""
    return [value] if isinstance(value, str) else value


def _as_formula(value: Any) -> Any:
    """Let a TOML number or boolean stand for the expression that spells it."""
    return str(value).lower() if isinstance(value, int | float) else value


Text = Annotated[str, Field(min_length=1)]
Names = Annotated[list[Text], BeforeValidator(_as_list)]
Formula = Annotated[Text, BeforeValidator(_as_formula)]


class Section(BaseModel):
    """A table of a rules file. It refuses unknown fields, and converts no value to another type."""

    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)


class ToolRules(Section):
    """The table ``[tools.NAME]``. Its fields are grouped by the shield that reads them."""

    # The marks of a tool that has none of its own
    writes: bool | None = None
    untrusted: Names | None = None
    target: Text | None = None
    content: Names | None = None
    deletes: bool | None = None
    # capability
    granted_by: Names | None = None
    targets: Names = []
    # contract
    pre: Names = []
    post: Names = []
    sets: dict[str, Formula] = {}
    returns: dict[str, Literal["number", "integer", "string", "boolean"]] = {}
    # provenance
    free: Names = []
    sources: dict[str, Names] = {}
    trace_links: bool = False
    private: bool = False
    confidential: bool = False
    readers: Text | None = None
    recipients: Names = []
    internal: bool = False
    # approval
    approve: bool | None = None
    # privacy-budget
    epsilon: Formula | None = None
    delta: Formula | None = None


class SequenceRule(Section):
    """One ``[[sequence]]``: a rule of order, or a budget, for the calls of some tools."""

    tool: Annotated[Names, Field(min_length=1)]
    when: Text | None = None
    after: Names = []
    never_after: Names = []
    followed_by: Names = []
    same: Names = []
    at_most: Annotated[float, Field(ge=0)] | None = None
    sum: Text | None = None
    per: Names = []


class PrivacySection(Section):
    """The table ``[privacy]``: the epsilon and the delta that one conversation may spend."""

    epsilon: Annotated[float, Field(ge=0)]
    delta: Annotated[float, Field(ge=0, lt=1)] = 0.0


class FileRule(NamedTuple):
    """One rule in a file. Its ``kind`` is a field of ``[tools.NAME]``, or ``sequence``, ``state`` or ``privacy``."""

    kind: str
    tool: str | None
    place: Place

    @property
    def name(self) -> str:
        """The rule as a message names it."""
        if self.tool is not None:
            return f"tools.{self.tool}.{self.kind}"
        return "[[sequence]]" if self.kind == "sequence" else f"[{self.kind}]"


class RulesFile(Section):
    """A whole rules file, with its types checked. ``Rules`` checks it against the tools."""

    format: Literal[1] = 1
    tools: dict[str, ToolRules] = {}
    state: dict[str, Any] = {}
    sequence: list[SequenceRule] = []
    privacy: PrivacySection | None = None

    def rules(self) -> Iterator[FileRule]:
        """Yield every rule that a shield has to apply."""
        if self.state:
            yield FileRule("state", None, ("state",))
        for tool, tool_rules in self.tools.items():
            for kind in tool_rules.model_dump(exclude_defaults=True, exclude=set(DESCRIPTIONS)):
                if getattr(tool_rules, kind) is not False:  # With no shield, approve = false holds anyway.
                    yield FileRule(kind, tool, ("tools", tool, kind))
            if tool_rules.deletes and tool_rules.approve is None:  # That mark then asks for approval.
                yield FileRule("deletes", tool, ("tools", tool, "deletes"))
        for index in range(len(self.sequence)):
            yield FileRule("sequence", None, ("sequence", index))
        if self.privacy is not None:
            yield FileRule("privacy", None, ("privacy",))
