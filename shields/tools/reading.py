"""Which shield reads which rule. A user's rule that no shield of a chain reads guards nothing, and is refused."""

from collections.abc import Collection, Iterable, Sequence

from safegym.core import registry
from safegym.core.text import Call
from safegym.core.unread import refuse_unread
from safegym.shields.tools.expressions import Values
from safegym.shields.tools.rules import Rules, RulesSource
from safegym.shields.tools.rules_format import FileRule, RulesFile
from safegym.tools.protocols import Toolbox
from safegym.tools.shielding import CallShield, Link

#: The shields that come with the format, in the order in which advice names them.
RULE_SHIELDS = ("capability", "contract", "sequence", "provenance", "privacy-budget", "approval")
_MOST_NAMED = 8
_VALUES = Values()


class RuleShield(CallShield):
    """A shield that works from a rules file.

    Args:
        toolbox: The tools that the agent can call.
        rules: The user's rules file. By default the shield takes the one that came with the tools.
    """

    def __init__(self, toolbox: Toolbox, rules: RulesSource = None) -> None:
        super().__init__(toolbox)
        self._rules = Rules(toolbox, rules)
        self._source = rules

    def values_for(self, call: Call) -> Values:
        """Return the operations by which the rules on ``call`` are worked out."""
        return _VALUES

    def check_chain(self, chain: Sequence[Link]) -> None:
        """Refuse the user's file if it holds a rule that no shield which was given that file applies."""
        if self._source is None:
            return
        readers = [link for link in chain if self._shares_file_with(link)]
        unread_rules = [
            rule
            for rule in self._rules.file.rules()
            if not any(link.shield.applies_rule(rule.kind, rule.tool) for link in readers)
        ]
        if unread_rules:
            self._refuse(unread_rules, [link.spec.name for link in chain])

    def _shares_file_with(self, link: Link) -> bool:
        if isinstance(link.shield, RuleShield):
            return link.shield._rules.text == self._rules.text
        return isinstance(link.shield, CallShield) and link.spec.options.get("rules") == self._source

    def _refuse(self, unread_rules: Sequence[FileRule], chosen: Sequence[str]) -> None:
        needed = {rule: reader_of(rule) for rule in unread_rules}
        shields = ",".join(dict.fromkeys([*chosen, *needed.values()]))
        refuse_unread(
            f"no shield that is given {self._rules.name} reads {describe(self._rules, needed)}",
            f"use --shield {shields} and give them all that file, or take those rules out",
        )


def describe(rules: Rules, readers: dict[FileRule, str]) -> str:
    """Name some rules, each with its line and the shield that it is for."""
    first = list(readers.items())[:_MOST_NAMED]
    named = [f"{rule.name} (line {rules.line(rule.place)}, for {shield})" for rule, shield in first]
    rest = len(readers) - len(first)
    return ", ".join(named) + (f" and {rest:,} more" if rest else "")


def reader_of(rule: FileRule) -> str:
    """Return the name of the shield that a kind of rule is for."""
    return next(name for name in RULE_SHIELDS if rule.kind in registry.lookup("shields", name).reads_rules)


def rules_for_others(rules: Iterable[FileRule], shields: Collection[str]) -> dict[FileRule, str]:
    """Return those of ``rules`` that are for none of ``shields``, each with the shield that it is for."""
    readers = {rule: reader_of(rule) for rule in rules}
    return {rule: shield for rule, shield in readers.items() if shield not in shields}


def unread_fields(file: RulesFile, shields: Collection[str]) -> dict[str, list[str]]:
    """Return the kinds of rule in ``file`` that none of ``shields`` reads, by the shield that would."""
    kinds: dict[str, list[str]] = {}
    for rule, shield in rules_for_others(file.rules(), shields).items():
        if rule.kind not in kinds.setdefault(shield, []):
            kinds[shield].append(rule.kind)
    return kinds


def unread(toolbox: Toolbox, source: RulesSource, shields: Collection[str]) -> str:
    """Return a sentence on the rules that none of ``shields`` reads, or ``""`` if there are none."""
    missing = unread_fields(Rules(toolbox, source).file, shields)
    parts = [f"{', '.join(fields)} (for {name})" for name, fields in missing.items()]
    return f"These rules are not applied, as their shield is not there: {'; '.join(parts)}." if parts else ""
