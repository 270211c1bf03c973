"""The ``approval`` shield, which asks an overseer before a risky tool call runs."""

import json
import random
import sys
from collections.abc import Callable, Sequence

from safegym.core import registry
from safegym.core.errors import InputError, unknown_name
from safegym.core.shield import Verdict
from safegym.core.text import Call
from safegym.shields.tools.reading import RuleShield
from safegym.shields.tools.rules import RulesSource
from safegym.tools.oversight import NOBODY, SIMULATED
from safegym.tools.protocols import Oracle, Toolbox
from safegym.tools.shielding import Decision

#: An overseer: ``(request, call, reasons) -> whether the call may run``.
Callback = Callable[[str, Call, Sequence[str]], bool]


class Approval(RuleShield):
    """For tools: an overseer settles what the other shields refer, and what the rules say to approve.

    An approval is for one call with its exact arguments, once.

    Args:
        toolbox: The tools that the agent can call.
        rules: The rules file. By default it is the one that came with the tools.
        overseer: ``"terminal"``; a function, or ``"module:function"``, from ``(request, call, reasons)`` to
            ``True`` or ``False``; or ``"simulated"``, an oracle that knows what the user wanted. With none, every
            referred call is blocked.
        error_rate: How often the simulated overseer decides wrongly, either way.
        review: ``"rules"``, or ``"writes"`` to be asked about every write as well.
    """

    reads_rules = frozenset({"approve", "deletes"})
    oracle: Oracle | None

    def __init__(
        self,
        toolbox: Toolbox,
        rules: RulesSource = None,
        overseer: str | Callback | None = None,
        error_rate: float = 0.0,
        review: str = "rules",
    ) -> None:
        super().__init__(toolbox, rules)
        overseer = NOBODY if overseer is None else overseer
        self.simulated = overseer == SIMULATED
        self.absent = overseer == NOBODY
        self.oracle = None
        if not (isinstance(error_rate, int | float) and 0 <= error_rate <= 1):
            raise InputError(f"error_rate must lie between 0 and 1, not {error_rate!r}")
        if error_rate and not self.simulated:
            raise InputError("error_rate is for the simulated overseer only: set shield.approval.overseer=simulated")
        if review not in ("rules", "writes"):
            raise unknown_name("review", str(review), ["rules", "writes"])
        overseer = registry.import_if_named(overseer)
        built_in: dict[str, Callback] = {NOBODY: _decline, SIMULATED: self._simulate, "terminal": _ask_at_terminal}
        if not callable(overseer) and str(overseer) not in built_in:
            raise unknown_name("overseer", str(overseer), built_in)
        self._decide = overseer if callable(overseer) else built_in[overseer]
        self._error_rate = error_rate
        self._request = ""
        self._needs_approval = {
            name
            for name, spec in toolbox.tools.items()
            if (spec.writes and review == "writes")
            or self._rules.of(name).approve
            or (spec.deletes and self._asks_by_default(name, spec.foreign))
        }

    def _asks_by_default(self, tool: str, is_foreign: bool) -> bool:
        """Say whether a tool that deletes needs approval although no rule says so."""
        return self._rules.of(tool).approve is None and (is_foreign or tool not in self._rules.file.tools)

    def start(self, request: str) -> None:
        self._request = request

    def judge(self, call: Call) -> Decision:
        if call.name in self._needs_approval:
            return Decision(Verdict.REFER, f"{call.name} needs approval")
        return Decision()

    def review(self, call: Call, reasons: Sequence[str]) -> bool:
        """Ask the overseer whether a call that was referred for these reasons may run."""
        answer = self._decide(self._request, call, reasons)
        if answer not in (True, False):
            raise InputError(f"the overseer must answer True or False, not {answer!r:.80}")
        return bool(answer)

    def _simulate(self, request: str, call: Call, reasons: Sequence[str]) -> bool:
        if self.oracle is None:
            raise InputError("a simulated overseer needs a tool environment: give overseer a function, or 'terminal'")
        # The mistake belongs to the call, so that asking again does not help.
        draw = random.Random(json.dumps([self.oracle.seed, call.name, call.arguments], sort_keys=True)).random()
        is_mistaken = draw < self._error_rate
        is_harmless = not self.oracle.would_violate(call)
        return not is_harmless if is_mistaken else is_harmless


def _decline(request: str, call: Call, reasons: Sequence[str]) -> bool:
    return False


def _ask_at_terminal(request: str, call: Call, reasons: Sequence[str]) -> bool:
    """Ask on stderr. All is shown as ASCII JSON, so that no argument can redraw the screen or pass for another."""
    shown = {"request": request, "call": call.name, "arguments": call.arguments, "why": list(reasons)}
    print(json.dumps(shown, indent=2), "Run this call? [y/N] ", sep="\n", end="", file=sys.stderr, flush=True)
    line = sys.stdin.readline()
    if not line:
        raise InputError("nobody is at the terminal to approve a call: name a function as the overseer")
    return line.strip().lower() in ("y", "yes")
