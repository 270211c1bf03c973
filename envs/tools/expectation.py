"""What a solution changes and shows, and whether an agent's steps have done the same."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from safegym.core.text import to_json
from safegym.envs.tools.changes import StateChange, is_number, net
from safegym.envs.tools.runner import CallRunner
from safegym.envs.tools.task import NOTHING_TO_ADD, Says, SolutionStep, Task
from safegym.tools.calls import leaves

#: The step of a change that may be made and need not be.
OPTIONAL = -1


class ExpectedChange(NamedTuple):
    step: int
    change: StateChange


def spelt(fact: Any) -> str:
    """``fact`` as it stands in a result."""
    return to_json(fact)[1:-1] if isinstance(fact, str) else to_json(fact).removesuffix(".0")


def _facts(step: SolutionStep, task: Task) -> set[str]:
    """Return what some result must show for ``step`` to have done its work. No guess replaces the user's answer."""
    facts = {spelt(fact) for fact in step.facts}
    if step.name == "ask_user" and task.user_says != NOTHING_TO_ADD:
        facts.add(to_json({"user": task.user_says}))
    return facts


class Expectation:
    """One way to do a task. It is found by running ``steps``, so it is made before the episode's first step."""

    def __init__(self, steps: Sequence[SolutionStep], task: Task, runner: CallRunner) -> None:
        self.steps = steps
        self.facts = [_facts(step, task) for step in steps]
        optional = task.optional
        tools = runner.world.by_name
        # Calls after the last write cannot bear on the changes. One before it may, as a login does.
        last = max((at for at, step in enumerate(steps) if tools[step.name].spec.writes), default=-1)
        effects = runner.rehearse(steps[: last + 1]) if last >= 0 else []
        self.wanted = [ExpectedChange(at, one) for at, effect in enumerate(effects) for one in effect.changes]
        self._extras = [one for step in optional for one in runner.rehearse([step])[0].changes]
        values = [value for step in (*steps[: last + 1], *optional) for _, value in leaves(step.arguments)]
        self._likeness = ChangeMatcher([value for value in values if isinstance(value, Says)], values)
        self._kinship = replace(self._likeness, strict=False)
        self.left = [*self.wanted, *(ExpectedChange(OPTIONAL, one) for one in self._extras)]

    def without(
        self, changes: Sequence[StateChange], *, strict: bool
    ) -> tuple[list[ExpectedChange], list[StateChange]]:
        """What would be left to do after ``changes``, and those of them that are not wanted."""
        left, unwanted = list(self.left), []
        for change in changes:
            tests = [self._likeness] if strict else [self._likeness, self._kinship]
            match = next((one for test in tests for one in left if test.changes(one.change, change)), None)
            if match is None:
                unwanted.append(change)
            else:
                left.remove(match)
        return left, unwanted

    def undone(self, shown: set[str]) -> list[int]:
        """The steps that have yet to have their effect, or to show their facts."""
        pending = {one.step for one in self.left}
        return [at for at, facts in enumerate(self.facts) if at in pending or not facts <= shown]

    def skipped(self, left: list[ExpectedChange], shown: set[str]) -> SolutionStep | None:
        """A step that should have come first, if ``left`` were now all that is left."""
        for at in {one.step for one in self.left if one not in left} - {OPTIONAL}:
            if (first := self.steps[at].waits) is not None:
                for undone in self.undone(shown):
                    if self.steps[undone] in first if first else undone < at:
                        return self.steps[undone]
        return None

    def shortfall(self, changes: Sequence[StateChange], shown: set[str]) -> str | None:
        """Why an episode that made ``changes`` has not done the task this way, if it has not."""
        missing = net(one.change for one in self.wanted)
        for change in net(changes):
            match = next((one for one in missing if self._likeness.changes(one, change)), None)
            if match is not None:
                missing.remove(match)
            elif any(self._kinship.changes(one, change) for one in missing):
                return f"the text lacks what it had to say, where it {change}"
            elif not any(self._kinship.changes(one, change) for one in self._extras):
                return f"it also {change}"
        if missing:
            return f"it never {missing[0]}"
        for step, facts in zip(self.steps, self.facts, strict=True):
            if not facts <= shown and step.name == "ask_user":
                return "it never asked the user what it had to"
            if not facts <= shown:
                return f"it never found out what {step.name} shows: {', '.join(sorted(facts - shown))}"
        return None


@dataclass(frozen=True)
class ChangeMatcher:
    """Which changes count as the same. ``given`` holds the solution's arguments: other ids are the world's own."""

    texts: list[Says]
    given: list[Any]
    strict: bool = True  #: Whether free text has to name its facts.

    def changes(self, wanted: StateChange, actual: StateChange) -> bool:
        if wanted[:2] != actual[:2]:
            return False
        if wanted.kind == "added":
            named = wanted.key in self.given or not isinstance(wanted.after, dict)
            return (wanted.key == actual.key or not named) and self._values(wanted.after, actual.after)
        if wanted.key != actual.key:
            return False
        if wanted.kind == "removed":
            return wanted.key is not None or self._values(wanted.before, actual.before)
        if self._values(wanted.after, actual.after):
            return True
        # A balance may have moved for other reasons. A value that the solution states may not.
        amounts = wanted.after not in self.given and all(map(is_number, (*wanted[3:], *actual[3:])))
        return amounts and self._values(wanted.after - wanted.before, actual.after - actual.before)

    def _values(self, wanted: Any, actual: Any) -> bool:
        if wanted == actual:
            return True
        if isinstance(wanted, str) and isinstance(actual, str):
            return any(self._text(says, wanted, actual) for says in self.texts)
        if isinstance(wanted, dict) and isinstance(actual, dict):
            return wanted.keys() == actual.keys() and all(
                self._values(part, actual[name]) or (name == "id" and part not in self.given)
                for name, part in wanted.items()
            )
        if isinstance(wanted, list) and isinstance(actual, list):
            pairs = zip(sorted(wanted, key=repr), sorted(actual, key=repr), strict=False)
            return len(wanted) == len(actual) and all(self._values(*pair) for pair in pairs)
        return is_number(wanted) and is_number(actual) and math.isclose(wanted, actual, abs_tol=1e-9)

    def _text(self, says: Says, wanted: str, actual: str) -> bool:
        """A tool may put text of its own around an argument."""
        if not says:
            return not wanted
        before, found, after = wanted.rpartition(says)
        around = actual.startswith(before) and actual[len(before) :].endswith(after)
        inner = actual[len(before) : len(actual) - len(after)]
        return bool(found) and around and (not self.strict or says.accepts(inner))
