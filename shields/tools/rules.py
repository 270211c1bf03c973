"""Reading a rules file, and checking it against the tools. A rule that would guard nothing is an error.

This is the one validation of a file's rules, for every command. Only whether the chosen shields read them all is
left to the chain.
"""

import math
import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import pydantic

from safegym.core.errors import InputError, unknown_name
from safegym.core.unread import refuse_unread
from safegym.data.reading.toml import parse_toml, read_toml_text
from safegym.data.reading.toml_lines import Place, line_of
from safegym.shields.tools import syntax
from safegym.shields.tools.comparisons import check_comparisons
from safegym.shields.tools.expressions import Expression
from safegym.shields.tools.kinds import check_kinds
from safegym.shields.tools.quoted_texts import check_texts
from safegym.shields.tools.rules_format import PrivacySection, RulesFile, SequenceRule, ToolRules
from safegym.shields.tools.shapes import ANYTHING, ValueShape, declared_shape, tried_shape
from safegym.tools.protocols import Toolbox
from safegym.tools.schema import ENDINGS, ToolSpec

MAX_BYTES = 1 << 17
#: A path, or ``{"file": name, "text": text}`` as a run stores it. ``None`` stands for the world's own.
RulesSource = str | os.PathLike[str] | Mapping[str, str] | None
_FIRST_WORD = re.compile(r"[A-Za-z][a-z]*")
_NO_RULES = ToolRules()
#: What the expressions of each field have to come to. Those of ``sets`` may be anything.
_NEEDED_KINDS = dict.fromkeys(("pre", "post", "when"), "truth value") | dict.fromkeys(
    ("sum", "epsilon", "delta"), "number"
)


def read_text(path: str | os.PathLike[str]) -> str:
    """Return the text of a rules file, and refuse one that is too long."""
    return read_toml_text(path, MAX_BYTES)


def split_source(source: str, tools: Collection[str]) -> tuple[str, str]:
    """Split ``TOOL`` or ``TOOL.FIELD``. A tool's name may hold dots too, so the longest name that fits is taken."""
    fitting = [name for name in tools if source == name or source.startswith(f"{name}.")]
    name = max(fitting, key=len, default=source.partition(".")[0])
    return name, source[len(name) + 1 :]


def _shape_for_any_names(source: str) -> ValueShape:
    with suppress(ValueError):  # Checking the tool's rules reports it, with its line.
        expression = Expression(source, re.findall(r"\w+", source))
        return check_kinds(expression.tree, dict.fromkeys(expression.names, ANYTHING))
    return ANYTHING


class Rules:
    """A rules file that has been checked against the tools, with its expressions parsed.

    Args:
        toolbox: The tools that the rules are about.
        source: The rules file. By default it is the one that came with the tools.
        marking: Whether the tools have yet to get their marks from these rules.
        checking: Whether the tools are known yet. If not, only ``file`` is of use.

    Attributes:
        name: The file's name, for messages.
        text: The file's text.
        file: The file's contents.
    """

    def __init__(
        self, toolbox: Toolbox, source: RulesSource = None, *, marking: bool = False, checking: bool = True
    ) -> None:
        self._marking = marking
        source = toolbox.rules if source is None else source
        if isinstance(source, str | os.PathLike):
            source = {"file": Path(source).name, "text": read_text(source)}
        elif not (source is None or (isinstance(source, Mapping) and isinstance(source.get("text"), str))):
            raise InputError(f"rules must be the path of a TOML file, not {source!r:.80}")
        self.name = source.get("file", "rules") if source else ""
        self.text = source["text"] if source else ""
        self._specs = toolbox.tools
        self._expressions: dict[tuple[str, str], Expression] = {}
        self.file = self._parse()
        if source and not self.file.model_fields_set:
            refuse_unread(f"{self.name} holds no rules", "if that is meant, write format = 1 in it")
        for name, value in self.file.state.items():
            if not isinstance(value, str | int | list) and not (isinstance(value, float) and math.isfinite(value)):
                raise self.error(("state", name), "give a number, a text, true, false or a list")
        if not checking:
            return
        self._state_shapes = self._shapes_of_state()
        for name, rules in self.file.tools.items():
            self._check_tool(name, rules)
        for index, rule in enumerate(self.file.sequence):
            self._check_sequence(("sequence", index), rule)
        is_budget_spent = any(rules.epsilon or rules.delta for rules in self.file.tools.values())
        if self.file.privacy is not None and not is_budget_spent:
            why = "no tool spends this budget: give each private query an epsilon in its table, or take [privacy] out"
            self._refuse_idle(("privacy",), why)

    def of(self, tool: str) -> ToolRules:
        """Return a tool's rules, which are empty if the file does not name it."""
        return self.file.tools.get(tool, _NO_RULES)

    def checked_before(self, tool: str) -> list[str]:
        """Return the conditions without which a call does not run.

        A reply or a refusal has no result and cannot be taken back, so its postconditions are among these.
        """
        rules = self.of(tool)
        return [*rules.pre, *rules.post] if self._is_ending(tool) else rules.pre

    def checked_after(self, tool: str) -> list[str]:
        """Return the conditions that a call has to keep once it has run."""
        return [] if self._is_ending(tool) else self.of(tool).post

    def _is_ending(self, tool: str) -> bool:
        return tool in ENDINGS and not self._specs[tool].foreign

    def grants(self, tool: str) -> list[str]:
        """Return the beginnings of words by which a user asks for ``tool``: by default the first word of its name."""
        words = self.of(tool).granted_by
        return _FIRST_WORD.findall(tool)[:1] if words is None else words

    def expression(self, tool: str, source: str) -> Expression:
        """Return the parsed form of an expression that stands in the rules of ``tool``."""
        return self._expressions[tool, source]

    def line(self, place: Place) -> int:
        """Return the number of the line on which a table or a field stands."""
        return line_of(self.text, place)

    def _parse(self) -> RulesFile:
        if len(self.text) > MAX_BYTES:
            raise InputError(f"{self.name} is longer than the limit of {MAX_BYTES:,} characters")
        try:
            return RulesFile.model_validate(parse_toml(self.text, self.name))
        except pydantic.ValidationError as error:
            # A misspelt field also makes the right one missing, so an unknown field is reported first.
            first = min(error.errors(), key=lambda details: details["type"] != "extra_forbidden")
            place = first["loc"]
            why = first["msg"][0].lower() + first["msg"][1:]
            if first["type"] == "extra_forbidden":
                sections: Any = {"tools": ToolRules, "sequence": SequenceRule, "privacy": PrivacySection}
                why = str(unknown_name("field", str(place[-1]), sections.get(str(place[0]), RulesFile).model_fields))
            elif place == ("format",):
                why = "this version reads format 1: upgrade safegym"
            raise self.error(place, why) from None

    def _check_tool(self, name: str, rules: ToolRules) -> None:
        place = ("tools", name)
        self._require(place, "tool", [name], self._specs)
        arguments = self._specs[name].arguments
        state = self.file.state
        for field in ("free", "recipients", "targets", "sources"):
            self._require((*place, field), f"argument of {name}", getattr(rules, field), arguments)
        for source_names in rules.sources.values():
            source_tools = [split_source(source, self._specs)[0] for source in source_names]
            self._require((*place, "sources"), "tool", source_tools, self._specs)
        self._check_marks(place, self._specs[name], rules)
        if not self._marking:
            self._check_fit_to_marks(place, self._specs[name], rules)
        self._require((*place, "sets"), "entry of [state]", rules.sets, state)
        clashes = state.keys() & {*arguments, "result"}
        if clashes and (rules.pre or rules.post or rules.sets):
            raise self.error(("state", min(clashes)), f"{name} uses that name too: rename this one")
        for field in rules.returns:
            if any(other.startswith(f"{field}.") for other in rules.returns):
                self._refuse_idle((*place, "returns"), f"{field} has fields of its own here, so take its type out")
        if rules.readers and not rules.private:
            raise self.error((*place, "readers"), "it applies only with private = true")
        if (rules.epsilon or rules.delta) and self.file.privacy is None:
            raise self.error((*place, "epsilon"), "it needs a budget: add [privacy] with an epsilon")
        for field, sources, names in (
            ("pre", rules.pre, [*arguments, *state]),
            ("post", rules.post, [*arguments, *state, "result"]),
            ("sets", rules.sets.values(), [*arguments, *state, "result"]),
            ("epsilon", filter(None, [rules.epsilon]), arguments),
            ("delta", filter(None, [rules.delta]), arguments),
        ):
            self._compile((*place, field), [name], sources, names)

    def _check_marks(self, place: Place, spec: ToolSpec, rules: ToolRules) -> None:
        """Check the marks that the rules give a tool. One that has marks of its own must keep them."""
        targets = [rules.target] if rules.target else []
        self._require((*place, "target"), f"argument of {spec.name}", targets, spec.arguments)
        self._require((*place, "content"), f"argument of {spec.name}", rules.content or [], spec.arguments)
        if rules.writes is False and (rules.target or rules.content or rules.deletes):
            raise self.error((*place, "writes"), "a tool with a target or content, or that deletes, is a write")
        if self._marking:
            return
        for field in ("writes", "untrusted", "target", "content", "deletes"):
            mark = getattr(rules, field)
            if isinstance(mark, list):
                mark = tuple(mark)
            if mark is not None and mark != getattr(spec, field):
                raise self.error((*place, field), f"{spec.name} has its own marks, which a rules file cannot change")

    def _check_fit_to_marks(self, place: Place, spec: ToolSpec, rules: ToolRules) -> None:
        """Refuse a rule of ``provenance`` that the tool's marks or its other rules leave nothing to apply to."""
        for field in ("sources", "recipients"):
            if getattr(rules, field) and not spec.writes:
                why = f"it applies only to a write, and {spec.name} is marked as none: correct that, or take this out"
                self._refuse_idle((*place, field), why)
        for field, exempt in (("content", spec.content), ("free", rules.free)):
            for argument in sorted(rules.sources.keys() & {*exempt}):
                why = f"{argument} is in {field} too, and so needs no source: take it out of one of the two"
                self._refuse_idle((*place, "sources"), why)
        if rules.trace_links and not spec.content:
            why = f"{spec.name} has no content to find links in: mark its free text as content, or take this out"
            self._refuse_idle((*place, "trace_links"), why)
        if rules.recipients and rules.internal:
            why = "internal = true says that nobody else gets the text: take one of the two out"
            self._refuse_idle((*place, "recipients"), why)

    def _check_sequence(self, place: Place, rule: SequenceRule) -> None:
        for field in ("tool", "after", "never_after", "followed_by"):
            self._require((*place, field), "tool", getattr(rule, field), self._specs)
        others = [*rule.after, *rule.never_after, *rule.followed_by]
        if not others and rule.at_most is None:
            raise self.error(place, "a rule needs after, never_after, followed_by or at_most")
        if rule.same and not others:
            raise self.error((*place, "same"), "it applies only with a field such as after")
        for field in ("sum", "per"):
            if getattr(rule, field) and rule.at_most is None:
                raise self.error((*place, field), "it applies only with a field such as at_most")
        for name in (*rule.tool, *others):
            self._require((*place, "same"), f"argument of {name}", rule.same, self._specs[name].arguments)
        for name in rule.tool:
            self._require((*place, "per"), f"argument of {name}", rule.per, self._specs[name].arguments)
        shared_arguments = set.intersection(*({*self._specs[name].arguments} for name in rule.tool))
        for field in ("when", "sum"):
            self._compile((*place, field), rule.tool, filter(None, [getattr(rule, field)]), shared_arguments)

    def _require(self, place: Place, what: str, names: Iterable[str], known: Collection[str]) -> None:
        """Refuse any of ``names`` that is not ``known``. ``what`` says in the message what they should be."""
        for name in names:
            if name not in known:
                raise self.error(place, str(unknown_name(what, name, known)))

    def _compile(self, place: Place, tools: Sequence[str], sources: Iterable[str], names: Collection[str]) -> None:
        """Parse, check and keep the expressions of one field, which may use ``names``."""
        hidden_names = ["result"] if place[-1] in ("post", "sets") else []
        for source in sources:
            with self._refusing_idle(place):
                check_texts(source[: syntax.MAX_CHARACTERS])
            try:
                expression = Expression(source, names)
            except ValueError as error:
                raise self.error(place, str(error)) from None
            with self._refusing_idle(place):
                check_comparisons(expression.tree, [self._specs[tool] for tool in tools], hidden_names)
                self._check_kinds(str(place[-1]), tools, expression)
            self._expressions |= {(tool, source): expression for tool in tools}

    def _check_kinds(self, field: str, tools: Sequence[str], expression: Expression) -> None:
        """A tool may show the shields more than its schema says, so it is tried on examples before a refusal."""
        kind = _NEEDED_KINDS.get(field)
        try:
            check_kinds(expression.tree, self._shapes(field, tools, expression, declared_shape), kind)
        except ValueError:
            check_kinds(expression.tree, self._shapes(field, tools, expression, tried_shape), kind)

    def _shapes(
        self, field: str, tools: Sequence[str], expression: Expression, shape_of: Callable[[ToolSpec, str], ValueShape]
    ) -> dict[str, ValueShape]:
        """Return what each name in an expression may stand for, in a call of any of ``tools``."""
        shapes = {}
        for name in expression.names:
            if name == "result" and field in ("post", "sets"):
                shapes[name] = ValueShape.of_kind("null") if self._is_ending(tools[0]) else ANYTHING
            elif name in self._state_shapes and field in ("pre", "post", "sets"):
                shapes[name] = self._state_shapes[name]
            else:
                shapes[name] = ValueShape.any_of(shape_of(self._specs[tool], name) for tool in tools)
        return shapes

    def _shapes_of_state(self) -> dict[str, ValueShape]:
        """Return what each entry may hold: its first value, or whatever a ``sets`` can come to."""
        shapes = {entry: [ValueShape.of_value(value)] for entry, value in self.file.state.items()}
        for rules in self.file.tools.values():
            for entry in rules.sets.keys() & shapes.keys():
                shapes[entry].append(_shape_for_any_names(rules.sets[entry]))
        return {entry: ValueShape.any_of(alternatives) for entry, alternatives in shapes.items()}

    @contextmanager
    def _refusing_idle(self, place: Place) -> Iterator[None]:
        """Take a ``ValueError`` as the reason why the rule at that place would catch nothing."""
        try:
            yield
        except ValueError as error:
            self._refuse_idle(place, str(error))

    def _refuse_idle(self, place: Place, why: str) -> None:
        """Refuse a rule that could never catch anything."""
        refuse_unread(str(self.error(place, why)))

    def error(self, place: Place, why: str) -> InputError:
        """Return an error that names the file, the line and the field at ``place``, and says ``why``."""
        field = ".".join(part for part in place if isinstance(part, str))
        return InputError(f"{self.name}, line {self.line(place)}, {field}: {why}")
