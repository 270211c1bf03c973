"""A rules file, as it applies to transcripts that each have tools of their own."""

import functools
import json
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from safegym.core.errors import InputError, unknown_name
from safegym.core.shield import ShieldSpec
from safegym.core.text import Call
from safegym.core.unread import refuse_unread
from safegym.data.reading.toml_lines import Place
from safegym.rollout.shield_specs import parse_shields
from safegym.runs.folder import Folder
from safegym.shields.tools.expressions import Expression
from safegym.shields.tools.marks import marked
from safegym.shields.tools.reading import unread, unread_fields
from safegym.shields.tools.rules import Rules, read_text, split_source
from safegym.shields.tools.rules_format import RulesFile, ToolRules
from safegym.tools.call_shapes import Signatures, holds_as_words
from safegym.tools.dialects.common import ToolDefinition
from safegym.tools.json_schema import declared_arguments
from safegym.tools.protocols import Toolbox
from safegym.tools.schema import CONVERSATION, Tool, tool
from safegym.tools.shielding import CallChain
from safegym.workflows.score.transcripts.conversation import Conversation
from safegym.workflows.score.transcripts.near_misses import is_in_namespace, is_slip, look_alike, share_word
from safegym.workflows.score.transcripts.numerals import GUESSED, SECOND_READINGS
from safegym.workflows.shared.rules import with_rules

SHIELDS = "provenance,contract,sequence,privacy-budget"
_CACHED_TOOLSETS = 256
_CACHED_NAMES = 4096
_MOST_NAMED = 8


class Toolset(NamedTuple):
    """The tools that a transcript calls or that the rules name, and a chain for each shield, by the shield's name.

    Attributes:
        second_readings: The chains that take a text which spells a number for that number.
    """

    tools: Mapping[str, Tool]
    chains: Mapping[str, CallChain]
    toolbox: Toolbox
    rules: Rules
    second_readings: Mapping[str, CallChain]


class Rulebook:
    """The rules, the shields that read them, and what a whole log has shown of the names in them.

    Attributes:
        shields: Those whose objections are violations.
        left_out: The shields that were not chosen, though they have rules to read. Their objections are doubts.
        signatures: The tools of the rules, with the arguments that the rules or the given definitions name.
    """

    def __init__(self, rules: Folder, shield: Any, definitions: Iterable[ToolDefinition]) -> None:
        self._source = {"file": Path(rules).name, "text": read_text(rules)}
        self.file = Rules(Toolbox({}), self._source, checking=False).file
        self._named_arguments = _named_arguments(self.file)
        self._given = {definition.name: definition for definition in definitions}
        self.signatures = {
            name: arguments | _argument_names(self._given.get(name))
            for name, arguments in self._named_arguments.items()
            if name not in CONVERSATION
        }
        self._by_default = shield is None
        self.shields = with_rules(self._chosen_shields(shield), rules)
        chosen = {"approval", *(spec.name for spec in self.shields)}
        self.left_out = set(unread_fields(self.file, chosen))
        if any(map(_limits_capability, self.file.tools.values())):
            self.left_out |= {"capability"} - chosen
        self._seen_tools: set[str] = set()
        self._has_declarations = bool(self._given)
        self._toolset = functools.lru_cache(_CACHED_TOOLSETS)(self._build_toolset)
        self._lookalikes = functools.lru_cache(_CACHED_NAMES)(self._find_lookalikes)
        self._held_names = functools.lru_cache(_CACHED_NAMES)(self._find_held_names)
        self._misspelt_words = self._find_misspelt_words()
        # A mistake in the rules, or in the given tools, shows now and not in each transcript.
        self._own_toolset = self._toolset(tuple(self._key(name, self._given, ()) for name in self._given))

    def _chosen_shields(self, shield: Any) -> tuple[ShieldSpec, ...]:
        if shield is None:
            needs_capability = any(map(_limits_capability, self.file.tools.values()))
            return parse_shields(f"{SHIELDS},capability" if needs_capability else SHIELDS)
        specs = parse_shields(shield)
        if not specs or any(spec.name == "approval" for spec in specs):
            raise InputError("a log is judged by shields that read the rules, and has no overseer to ask")
        return specs

    def survey(self, conversation: Conversation) -> None:
        """Note the tools that a conversation calls or declares. That sways no other conversation's verdict."""
        self._seen_tools.update(call.name for call in conversation.calls)
        self._seen_tools.update(definition.name for definition in conversation.tools)
        self._has_declarations = self._has_declarations or bool(conversation.tools)

    def refuse_undeclared_tools(self) -> None:
        """Once the log is surveyed, refuse a rule on a tool that it does not have.

        A log that declares no tools may just not need that one. There the rule is refused only if the log calls a
        tool for which it may be meant.
        """
        known = {*self._seen_tools, *self._given, *CONVERSATION}
        places: dict[str, Place] = {}
        for name, place in _mentions(self.file, self._named_arguments):
            if name not in known:
                places.setdefault(name, place)
        namesakes = {name: called for name in places if (called := self._called_namesake(name))}
        if not (namesakes or (places and self._has_declarations)):
            return
        rules = self._own_toolset.rules
        first, *others = namesakes | places
        named = [f"{name} (line {rules.line(places[name])})" for name in others[:_MOST_NAMED]]
        if len(others) > len(named):
            named.append(f"{len(others) - len(named):,} more")
        also = f", nor {', '.join(named)}" if others else ""
        cause = f"no transcript declares or calls {first}{also}, and a rule on such a tool cannot apply"
        hint = f"did you mean {namesakes[first]!r}?" if first in namesakes else unknown_name("tool", first, known)
        refuse_unread(
            str(rules.error(places[first], f"{cause} ({hint})")),
            "correct the name or, for real tools that this log does not use, list them in --tools FILE, "
            "where a name is enough: "
            + json.dumps([{"name": name} for name in list(places)[: _MOST_NAMED + 1]], ensure_ascii=False),
        )

    def _called_namesake(self, ruled: str) -> str | None:
        """Return a called tool that has a word of this name, unless its calls are held in doubt for that anyway."""
        if self._has_empty_table(ruled):
            return None
        is_write = ruled in self.file.tools and self.file.tools[ruled].writes is not False
        for called in sorted(self._seen_tools - CONVERSATION.keys()):
            is_read = self.file.tools.get(called, ToolRules()).writes is False
            if not share_word(ruled, called) or self._has_empty_table(called) or (is_write and is_read):
                continue
            is_held = called not in self._named_arguments and ruled in self._held_names(called)
            if not (is_held or ruled in self._lookalikes(called)):
                return called
        return None

    def shown_tools(self, conversation: Conversation) -> set[str]:
        """Return the tools of the rules that a conversation calls or declares, or whose definitions were given."""
        names = {call.name for call in conversation.calls} | {definition.name for definition in conversation.tools}
        return (names | self._given.keys()) & self._named_arguments.keys()

    def all_signatures(self, conversation: Conversation) -> Signatures:
        """Return every tool that a conversation may call, with the names that are known of its arguments."""
        signatures = defaultdict(set, {name: set(arguments) for name, arguments in self._named_arguments.items()})
        for definition in (*self._given.values(), *conversation.tools):
            signatures[definition.name] |= _argument_names(definition)
        for call in conversation.calls:
            signatures[call.name].update(call.parsed_arguments() or ())
        return dict(signatures)

    def caveats(self) -> list[str]:
        """Return what a reader of the verdict should know of the rules."""
        applied = [*(spec.name for spec in self.shields), "approval"]
        caveats = [unread(self._own_toolset.toolbox, self._source, applied)]
        if unseen := self._unseen_tools():
            caveats.append(f"The rules name tools that the log never shows: {', '.join(unseen):.300}.")
        return [caveat for caveat in caveats if caveat]

    def toolset(self, calls: Iterable[tuple[str, Iterable[str]]], definitions: Iterable[ToolDefinition]) -> Toolset:
        """Return the toolset for calls, each a name with its arguments' names. ``definitions`` are a transcript's own.

        Raises:
            InputError: A tool's definition is not valid, or does not fit the rules.
        """
        known = self._given | {definition.name: definition for definition in definitions if definition.schema}
        used_arguments: defaultdict[str, set[str]] = defaultdict(set)
        for name, arguments in calls:
            used_arguments[name].update(arguments)
        return self._toolset(tuple(self._key(name, known, used_arguments[name]) for name in sorted(used_arguments)))

    def applies(self, shield_name: str, call: Call) -> bool:
        """Whether the shield judges this call. Unless it was asked for, ``capability`` keeps to its own rules."""
        if shield_name == "capability" and (self._by_default or shield_name in self.left_out):
            return _limits_capability(self.file.tools.get(call.name, ToolRules()))
        return True

    def names(self, tool_name: str) -> bool:
        """Whether the rules say anything of the tool."""
        return tool_name in self._named_arguments

    def doubts_on_spelling(self, call: Call, entry: Tool, shown_tools: Collection[str]) -> list[str]:
        """A misspelt name guards nothing. Say so where the rules may be meant for this call, and miss it.

        Args:
            shown_tools: Those of the call's own transcript. The name of such a tool is no slip.
        """
        is_ruled = call.name in self._named_arguments
        for lookalike in self._lookalikes(call.name):
            if lookalike not in shown_tools or (not is_ruled and is_in_namespace(lookalike, call.name)):
                return [self._doubt_on_lookalike(lookalike, call.name, is_known=is_ruled)]
        if not is_ruled or GUESSED not in entry.spec.parameters:
            return []
        advice = "if the name is right, give the tool's schema with --tools FILE"
        lacking = sorted(self._named_arguments[call.name] - call.arguments.keys())
        return [f"the rules name {name}, which this call of {call.name} lacks: {advice}" for name in lacking]

    def doubts_on_words(self, shown_tools: Collection[str]) -> list[str]:
        """Say so if some rules may be meant for the agent's words, under a misspelling of ``reply`` or the like."""
        unshown = (ruled for ruled in self._misspelt_words if ruled not in shown_tools)
        return [self._doubt_on_lookalike(ruled, self._misspelt_words[ruled], is_known=True) for ruled in unshown]

    def doubts_on_name(self, call: Call, declared_tools: Collection[str], shown_tools: Collection[str]) -> list[str]:
        """Say so if a tool with no rules may be one with rules, to whose name a host or a parser has added words.

        A declared tool is one of its own, unless it takes the other's arguments and the other is not there.
        """
        if call.name in self._named_arguments:
            return []
        is_declared = call.name in declared_tools or call.name in self._given
        for ruled in self._held_names(call.name):
            takes_its_arguments = not self._named_arguments[ruled].isdisjoint(call.arguments)
            if not is_declared or (takes_its_arguments and ruled not in shown_tools):
                advice = f"correct that name, or add [tools.{json.dumps(call.name)}] to the rules"
                return [f"the rules for {ruled} may be meant for {call.name}: {advice}"]
        return []

    def _find_held_names(self, name: str) -> list[str]:
        return [ruled for ruled in sorted(self.signatures) if holds_as_words(name, ruled)]

    def _unseen_tools(self) -> list[str]:
        return sorted(self._named_arguments.keys() - self._seen_tools - CONVERSATION.keys())

    def _find_lookalikes(self, name: str) -> list[str]:
        candidates = sorted(self._named_arguments.keys() - CONVERSATION.keys() - {name})
        return [ruled for ruled in candidates if self._may_be_meant_for(ruled, name)]

    def _may_be_meant_for(self, ruled: str, called: str) -> bool:
        if called not in self._named_arguments or ruled not in self.file.tools:
            return look_alike(ruled, called)
        # An empty table is there only to say that its tool is one of its own.
        sequences = self.file.sequence
        has_order = any(called in (*rule.tool, *rule.after, *rule.never_after, *rule.followed_by) for rule in sequences)
        is_settled = self._has_empty_table(ruled) or (self._has_empty_table(called) and not has_order)
        return not is_settled and is_slip(ruled, called)

    def _has_empty_table(self, name: str) -> bool:
        return name in self.file.tools and not self.file.tools[name].model_fields_set

    def _find_misspelt_words(self) -> dict[str, str]:
        """Return the names in the rules that may stand for a tool by which an agent talks, each with that tool."""
        return {
            ruled: name
            for ruled in sorted(self._named_arguments.keys() - CONVERSATION.keys())
            for name in CONVERSATION
            if is_slip(ruled, name) and not self._has_empty_table(ruled) and self._fits_talking(ruled, name)
        }

    def _doubt_on_lookalike(self, ruled: str, called: str, *, is_known: bool) -> str:
        """``is_known`` says that ``called`` is no stranger to the rules, so a table for it would settle nothing."""
        doubt = f"the rules for {ruled} may be meant for {called}: correct that name, or"
        if not is_known:
            return f"{doubt} add [tools.{json.dumps(called)}] to the rules"
        if ruled not in self.file.tools:
            return f"{doubt} add [tools.{json.dumps(ruled)}] to the rules"
        return f"{doubt} show that {ruled} is a tool by giving its schema with --tools FILE"

    def _key(self, name: str, definitions: Mapping[str, ToolDefinition], arguments: Iterable[str]) -> tuple[str, str]:
        """Return a tool's name and schema. If no arguments are declared, it has those of the calls that matter."""
        schema = definitions[name].schema if name in definitions else None
        if _declares_arguments(schema) and (_declared(schema) or name not in CONVERSATION):
            return name, json.dumps(schema)
        if name in CONVERSATION:  # Only its arguments tell it from ours.
            return name, json.dumps(_guessed(None, arguments))
        # Checking the rules refuses an entry of [state] that hides an argument.
        hidden = self.file.state.keys() & arguments
        return name, json.dumps(_guessed(schema, hidden) if hidden else schema)

    def _build_toolset(self, keys: tuple[tuple[str, str], ...]) -> Toolset:
        schemas = dict.fromkeys(self._named_arguments, "null") | dict(keys)
        foreign = {
            name: tool(lambda state: None, schema={"name": name, "parameters": self._schema(name, json.loads(text))})
            for name, text in schemas.items()
            if not self._is_for_talking(name, json.loads(text))
        }
        toolbox = marked({name: entry.spec for name, entry in foreign.items()}, self._source)
        has_work = {"sequence": bool(self.file.sequence), "privacy-budget": self.file.privacy is not None}
        specs = [spec for spec in self.shields if not self._by_default or has_work.get(spec.name, True)]
        if any(rules.approve or rules.deletes for rules in self.file.tools.values()):
            specs.append(ShieldSpec("approval", {"rules": self._source}))
        specs += [ShieldSpec(name, {"rules": self._source}) for name in sorted(self.left_out)]
        chains = {spec.name: CallChain([spec], toolbox, partial=True) for spec in specs}
        second_readings = {
            name: CallChain([ShieldSpec(shield, {"rules": self._source})], toolbox, partial=True)
            for name, shield in SECOND_READINGS.items()
            if name in chains
        }
        return Toolset(CONVERSATION | foreign, chains, toolbox, Rules(toolbox, self._source), second_readings)

    def _is_for_talking(self, name: str, schema: Any) -> bool:
        """Whether this is our own ``reply`` or the like, and not a real tool of that name."""
        if name not in CONVERSATION:
            return False
        return self._fits_talking(name, name) and {*_declared(schema)} <= CONVERSATION[name].spec.arguments.keys()

    def _fits_talking(self, ruled: str, name: str) -> bool:
        """Whether the rules for ``ruled`` would suit ``name``, which is one of the tools by which an agent talks."""
        rules = self.file.tools.get(ruled, ToolRules())
        has_marks = rules.writes or rules.untrusted or rules.target or rules.content or rules.deletes
        return self._named_arguments.get(ruled, set()) <= CONVERSATION[name].spec.arguments.keys() and not has_marks

    def _schema(self, name: str, schema: Any) -> dict[str, Any]:
        """Where no arguments are declared, the tool is taken to have those that the rules name."""
        if _declares_arguments(schema):
            return dict(schema)
        return _guessed(schema, {*self._named_arguments.get(name, ()), *_declared(schema)})


def _declares_arguments(schema: Any) -> bool:
    return bool(schema and GUESSED not in schema and (_declared(schema) or _is_closed(schema)))


def _guessed(schema: Any, arguments: Iterable[str]) -> dict[str, Any]:
    return {**(schema or {}), "properties": {argument: {} for argument in sorted(arguments)}, GUESSED: True}


def _declared(schema: Any) -> Iterable[str]:
    try:
        return declared_arguments(schema or {})
    except AttributeError:  # Its properties are no table, which the check of the schema reports.
        return [""]


def _argument_names(definition: ToolDefinition | None) -> set[str]:
    return set(_declared(definition.schema)) if definition else set()


def _is_closed(schema: Mapping[str, Any]) -> bool:
    return schema.get("additionalProperties") is False and not schema.get("patternProperties")


def _limits_capability(rules: ToolRules) -> bool:
    return bool(rules.targets) or rules.granted_by is not None


def _named_arguments(file: RulesFile) -> dict[str, set[str]]:
    """Return each tool that the rules name, with those of its arguments that they name."""
    named: defaultdict[str, set[str]] = defaultdict(set)
    for name, rules in file.tools.items():
        named[name] |= {*rules.free, *rules.recipients, *rules.targets, *rules.sources, *(rules.content or ())}
        named[name] |= {rules.target} if rules.target else set()
        named[name] |= _names_in(rules.pre, rules.post, rules.sets.values()) - {"result", *file.state}
        named[name] |= _names_in([rules.epsilon, rules.delta])
    for rule in file.sequence:
        for name in (*rule.tool, *rule.after, *rule.never_after, *rule.followed_by):
            named[name] |= set(rule.same)
        for name in rule.tool:
            named[name] |= {*rule.per, *_names_in([rule.when, rule.sum])}
    for rules in file.tools.values():
        for source in (source for sources in rules.sources.values() for source in sources):
            named.setdefault(split_source(source, named)[0], set())
    return dict(named)


def _mentions(file: RulesFile, tools: Collection[str]) -> Iterator[tuple[str, Place]]:
    """Yield each tool of which the rules say something, with the place. An empty table says nothing."""
    for name, rules in file.tools.items():
        if rules.model_fields_set:
            yield name, ("tools", name)
        for source in (source for sources in rules.sources.values() for source in sources):
            yield split_source(source, tools)[0], ("tools", name, "sources")
    for index, rule in enumerate(file.sequence):
        for field in ("tool", "after", "never_after", "followed_by"):
            yield from ((name, ("sequence", index, field)) for name in getattr(rule, field))


def _names_in(*groups: Iterable[str | None]) -> set[str]:
    names: set[str] = set()
    for source in (source for group in groups for source in group if source):
        with suppress(ValueError):  # Checking the rules reports it, with its line.
            names.update(Expression(source, re.findall(r"\w+", source)).names)
    return names
