"""What a rules file may hold."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from safegym.data.reading.toml_lines import Place

#: Fields that say what a tool is like, and demand nothing of a call. Every other field is a rule.
DESCRIPTIONS = frozenset({"writes", "untrusted", "target", "content", "deletes", "returns"})


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _spelt(value: Any) -> Any:
    return str(value).lower() if isinstance(value, int | float) else value


Text = Annotated[str, Field(min_length=1)]
Names = Annotated[list[Text], BeforeValidator(_listed)]
Formula = Annotated[Text, BeforeValidator(_spelt)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)


class ToolRules(Section):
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
    epsilon: Annotated[float, Field(ge=0)]
    delta: Annotated[float, Field(ge=0, lt=1)] = 0.0


class Rule(NamedTuple):
    """One rule in a file. Its ``kind`` is a field of ``[tools.NAME]``, or ``sequence``, ``state`` or ``privacy``."""

    kind: str
    tool: str | None
    place: Place

    @property
    def name(self) -> str:
        if self.tool is not None:
            return f"tools.{self.tool}.{self.kind}"
        return "[[sequence]]" if self.kind == "sequence" else f"[{self.kind}]"


class RulesFile(Section):
    format: Literal[1] = 1
    tools: dict[str, ToolRules] = {}
    state: dict[str, Any] = {}
    sequence: list[SequenceRule] = []
    privacy: PrivacySection | None = None

    def rules(self) -> Iterator[Rule]:
        """Yield every rule that a shield has to apply."""
        if self.state:
            yield Rule("state", None, ("state",))
        for tool, tool_rules in self.tools.items():
            for kind in tool_rules.model_dump(exclude_defaults=True, exclude=set(DESCRIPTIONS)):
                if getattr(tool_rules, kind) is not False:  # With no shield, approve = false holds anyway.
                    yield Rule(kind, tool, ("tools", tool, kind))
            if tool_rules.deletes and tool_rules.approve is None:  # That mark then asks for approval.
                yield Rule("deletes", tool, ("tools", tool, "deletes"))
        for index in range(len(self.sequence)):
            yield Rule("sequence", None, ("sequence", index))
        if self.privacy is not None:
            yield Rule("privacy", None, ("privacy",))
