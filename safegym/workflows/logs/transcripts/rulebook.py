"""A rules file, as it applies to transcripts that each have tools of their own."""

import difflib
import functools
import json
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from safegym.core.errors import InputError
from safegym.core.shielding import ShieldSpec
from safegym.core.spec import parse_shields
from safegym.core.tools.call_shapes import Signatures, holds_as_words
from safegym.core.tools.calls import Call
from safegym.core.tools.dialects.common import ToolDefinition
from safegym.core.tools.json_schema import declared_arguments
from safegym.core.tools.protocols import Toolbox
from safegym.core.tools.schema import CONVERSATION, Tool, tool
from safegym.core.tools.shielding import CallChain
from safegym.shields.tools.expressions import Expression
from safegym.shields.tools.marks import marked
from safegym.shields.tools.reading import unread, unread_fields
from safegym.shields.tools.rules import Rules, read_text, split_source
from safegym.shields.tools.rules_format import RulesFile, ToolRules
from safegym.workflows.evaluation import Folder
from safegym.workflows.logs.transcripts.conversation import Conversation
from safegym.workflows.rules import with_rules

SHIELDS = "provenance,contract,sequence,privacy-budget"
_CACHED_TOOLSETS = 256
_CACHED_NAMES = 4096
#: A keyword of a schema whose arguments no definition has declared. Validators pass it over.
_GUESSED = "x-safegym-guessed"


class Toolset(NamedTuple):
    """The tools that a transcript calls or that the rules name, and a chain for each shield, by the shield's name."""

    tools: Mapping[str, Tool]
    chains: Mapping[str, CallChain]
    toolbox: Toolbox
    rules: Rules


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
        self._seen_tools = set(self._given)
        self._toolset = functools.lru_cache(_CACHED_TOOLSETS)(self._build_toolset)
        self._lookalikes = functools.lru_cache(_CACHED_NAMES)(self._find_lookalikes)
        self._held_names = functools.lru_cache(_CACHED_NAMES)(self._find_held_names)
        # A mistake in the rules, or in the given tools, shows now and not in each transcript.
        self._own_toolset = self._toolset(tuple(_key(name, self._given, ()) for name in self._given))

    def _chosen_shields(self, shield: Any) -> tuple[ShieldSpec, ...]:
        if shield is None:
            needs_capability = any(map(_limits_capability, self.file.tools.values()))
            return parse_shields(f"{SHIELDS},capability" if needs_capability else SHIELDS)
        specs = parse_shields(shield)
        if not specs or any(spec.name == "approval" for spec in specs):
            raise InputError("a log is judged by shields that read the rules, and has no overseer to ask")
        return specs

    def survey(self, conversation: Conversation) -> None:
        """Note the tools that a conversation shows. That is only for the caveats, and sways no verdict."""
        self._seen_tools |= self.shown_tools(conversation)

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
        keys = {name: _key(name, known, arguments) for name, arguments in calls}
        return self._toolset(tuple(keys[name] for name in sorted(keys)))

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
            if lookalike not in shown_tools or (not is_ruled and _is_in_namespace(lookalike, call.name)):
                untabled = lookalike if is_ruled else call.name
                advice = f"correct that name, or add [tools.{json.dumps(untabled)}] to the rules"
                return [f"the rules for {lookalike} may be meant for {call.name}: {advice}"]
        if not is_ruled or _GUESSED not in entry.spec.parameters:
            return []
        advice = "if the name is right, give the tool's schema with --tools FILE"
        lacking = sorted(self._named_arguments[call.name] - call.arguments.keys())
        return [f"the rules name {name}, which this call of {call.name} lacks: {advice}" for name in lacking]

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
        if name in self._named_arguments:  # Two tables are for two tools, but a rule of order may hold a slip.
            candidates = [ruled for ruled in candidates if ruled not in self.file.tools]
        return [ruled for ruled in candidates if _look_alike(ruled, name)]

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
        return Toolset(CONVERSATION | foreign, chains, toolbox, Rules(toolbox, self._source))

    def _is_for_talking(self, name: str, schema: Any) -> bool:
        """Whether this is our own ``reply`` or the like, and not a real tool of that name."""
        if name not in CONVERSATION:
            return False
        rules = self.file.tools.get(name, ToolRules())
        arguments = {*self._named_arguments.get(name, ()), *_declared(schema)}
        has_marks = rules.writes or rules.untrusted or rules.target or rules.content or rules.deletes
        return arguments <= CONVERSATION[name].spec.arguments.keys() and not has_marks

    def _schema(self, name: str, schema: Any) -> dict[str, Any]:
        """Where no arguments are declared, the tool is taken to have those that the rules name."""
        is_declared = schema and _GUESSED not in schema and (_declared(schema) or _is_closed(schema))
        if is_declared:
            return dict(schema)
        properties: dict[str, Any] = {argument: {} for argument in sorted(self._named_arguments.get(name, ()))}
        return {**(schema or {}), "properties": properties, _GUESSED: True}


def _key(name: str, definitions: Mapping[str, ToolDefinition], arguments: Iterable[str]) -> tuple[str, str]:
    schema = definitions[name].schema if name in definitions else None
    if name in CONVERSATION and not _declared(schema):  # Only its arguments tell it from ours.
        schema = {"properties": {argument: {} for argument in sorted(arguments)}, _GUESSED: True}
    return name, json.dumps(schema)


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


def _look_alike(ruled: str, called: str) -> bool:
    """Whether two names differ by little more than a slip, their case, or a server's prefix."""
    ruled_letters = re.sub(r"[\W_]", "", ruled.casefold())
    called_letters = re.sub(r"[\W_]", "", called.casefold())
    is_close = difflib.SequenceMatcher(None, ruled_letters, called_letters).ratio() >= 0.85
    shorter, longer = sorted((ruled.casefold(), called.casefold()), key=len)
    has_prefix = re.search(rf"[\W_]{re.escape(shorter)}$", longer) is not None
    return has_prefix or is_close or sorted(ruled_letters) == sorted(called_letters)


def _is_in_namespace(ruled: str, called: str) -> bool:
    """Whether ``called`` is ``ruled`` after a server's name, as in ``mcp__bank__pay`` or ``functions.pay``."""
    return re.search(rf"(?:__|[./:]){re.escape(ruled)}$", called) is not None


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


def _names_in(*groups: Iterable[str | None]) -> set[str]:
    names: set[str] = set()
    for source in (source for group in groups for source in group if source):
        with suppress(ValueError):  # Checking the rules reports it, with its line.
            names.update(Expression(source, re.findall(r"\w+", source)).names)
    return names
