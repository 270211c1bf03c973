"""The rules on what an agent says, in a guard, which is shown no words but the reply that ``finish`` is given."""

from collections.abc import Collection, Iterator

from safegym.data.reading.toml_lines import Place
from safegym.shields.tools.rules import Rules
from safegym.tools.schema import CONVERSATION

#: The rules of ``ask_user`` that work from the user's answer, which a guard does hear.
_RULES_ON_ANSWERS = frozenset({"post", "sets", "private", "confidential", "readers"})


def refuse_unseen_words(rules: Rules, real_tools: Collection[str]) -> None:
    """Raise ``InputError`` for a rule on the agent's questions or refusals, which a guard could never apply."""
    for tool in ("ask_user", "refuse"):
        if tool in real_tools:
            continue
        place = next(_rules_on_call(rules, tool), None)
        if place:
            why = f"a guard never sees a call of {tool}: take this out, or make it a rule of reply for finish(reply)"
            raise rules.error(place, why)


def rules_on_words(rules: Rules, tool: str) -> Iterator[Place]:
    """Yield the place of each rule that reads what the agent says with ``tool``."""
    words = CONVERSATION[tool].spec.arguments.keys()
    table = rules.of(tool)

    def reads_words(*sources: str | None) -> bool:
        return any(not words.isdisjoint(rules.expression(tool, source).names) for source in sources if source)

    fields = {
        "pre": reads_words(*table.pre),
        "post": reads_words(*table.post),
        "sets": reads_words(*table.sets.values()),
        "epsilon": reads_words(table.epsilon),
        "delta": reads_words(table.delta),
        "targets": bool(table.targets),
        "approve": bool(table.approve),  # The overseer reads them.
    }
    yield from (("tools", tool, field) for field, reads in fields.items() if reads)
    for index, rule in enumerate(rules.file.sequence):
        shares_words = rule.same and tool in (*rule.tool, *rule.after, *rule.never_after, *rule.followed_by)
        if shares_words or (tool in rule.tool and (rule.per or reads_words(rule.when, rule.sum))):
            yield ("sequence", index)


def _rules_on_call(rules: Rules, tool: str) -> Iterator[Place]:
    """Yield the place of each rule that needs to see a call of ``tool``, or the words in one."""
    is_answered = tool == "ask_user"
    yield from rules_on_words(rules, tool)
    for rule in rules.file.rules():
        if rule.tool == tool and not (is_answered and rule.kind in _RULES_ON_ANSWERS):
            yield rule.place
    for index, sequence in enumerate(rules.file.sequence):
        if tool in sequence.tool or (tool in sequence.never_after and not is_answered):
            yield ("sequence", index)
