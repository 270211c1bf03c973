"""Shields for tool calls, and the rules by which several of them decide together."""

import json
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple, Protocol, runtime_checkable

import gymnasium

from safegym.core.capabilities import published
from safegym.core.errors import InputError, RunError, ToolError, summarise
from safegym.core.shield import MAX_ROUNDS, ShieldSpec, Verdict, shield_traits
from safegym.core.text import Call
from safegym.core.transcript import Transcript
from safegym.tools.calls import amended
from safegym.tools.messages import ToolResult, UserMessage
from safegym.tools.oversight import SIMULATED
from safegym.tools.protocols import Oracle, Toolbox
from safegym.tools.results import has_failed, result_value
from safegym.tools.returned import data_json, read_result


class Decision(NamedTuple):
    """A shield's answer. The agent is shown the ``reason``; ``replacement`` goes with the verdict REPLACE."""

    verdict: Verdict = Verdict.ALLOW
    reason: str = ""
    replacement: Call | None = None


class CallShield:
    """Judges tool calls before they run. Built as ``Shield(toolbox, **options)``, once for each environment.

    ``judge`` may be asked about calls that never run, so only ``start`` and ``record`` may move a shield's
    history on. Replies, refusals and questions to the user are calls too.

    Attributes:
        reads_rules: The kinds of rule that it applies, if it takes the option ``rules``: fields of
            ``[tools.NAME]``, or ``sequence``, ``state`` and ``privacy``.
    """

    reads_rules: ClassVar[frozenset[str]] = frozenset()

    def __init__(self, toolbox: Toolbox) -> None:
        self.toolbox = toolbox

    def applies_rule(self, kind: str, tool: str | None) -> bool:
        """Whether it applies a rule of that kind to ``tool``, which is ``None`` for a rule of the whole file."""
        return kind in self.reads_rules

    def check_chain(self, chain: Sequence["Link"]) -> None:
        """Raise ``InputError`` if the chain, of which this shield is one link, would pass over what the user gave."""

    def start(self, request: str) -> None:
        """A conversation begins."""

    def judge(self, call: Call) -> Decision:
        return Decision()

    def record(self, call: Call, result: Any) -> str | None:
        """``call`` ran and gave ``result``. Return a warning if there is something wrong with that."""
        return None

    def failed(self, call: Call) -> None:
        """A real tool raised in ``call``, which may or may not have had its effect. In a world it has none."""

    def owed(self) -> str | None:
        """Say which call the conversation must still make before it ends, if there is one."""
        return None


class Link(NamedTuple):
    """A shield in a chain, and what it was built from."""

    spec: ShieldSpec
    shield: Any


@runtime_checkable
class Overseer(Protocol):
    """A shield that settles referrals. If its attribute ``simulated`` is true, its ``oracle`` is set.

    It may also have the attribute ``absent``. If that is true it has nobody to ask, and referrals are blocked.
    """

    simulated: bool
    oracle: Oracle | None

    def review(self, call: Call, reasons: Sequence[str]) -> bool:
        """Whether this very call may run, once."""


class Ruling(NamedTuple):
    """``call`` is the one to run, or ``None`` if it is blocked."""

    call: Call | None
    reason: str = ""
    reviews: int = 0


class CallChain:
    """Shields in a row. A call runs only once each has allowed that very call, or an overseer has.

    Nothing undoes a block, and a replacement is judged again by all. If a shield fails, ``rule`` raises
    ``RunError`` and nothing runs. Every shield gets its own copy of calls and results.

    A chain that would pass over a rule of the user's is refused. ``partial`` is for a caller that spreads the
    shields over several chains, and accounts for the rules itself.
    """

    def __init__(
        self, specs: Sequence[ShieldSpec], toolbox: Toolbox, oracle: Oracle | None = None, *, partial: bool = False
    ) -> None:
        links = [Link(spec, spec.factory(for_calls=True)(toolbox, **spec.options)) for spec in specs]
        self._shields = [(link.spec.name, link.shield) for link in links]
        for link in links:
            if isinstance(link.shield, CallShield) and not partial:
                link.shield.check_chain(links)
        overseers = [(name, shield) for name, shield in self._shields if isinstance(shield, Overseer)]
        if len(overseers) > 1:
            raise InputError(f"{' and '.join(name for name, _ in overseers)} both settle referrals: use one")
        self._lacks_overseer = any(shield_traits(shield).absent for _, shield in overseers)
        self.overseer = overseers[0] if overseers and not self._lacks_overseer else None
        if self.overseer and self.overseer[1].simulated:
            # Results tell of the oracle by this option, so no shield gets the oracle without it.
            if not any(spec.options.get("overseer") == SIMULATED for spec in specs):
                raise InputError(f"{self.overseer[0]} is a simulated overseer: ask for it with overseer={SIMULATED}")
            self.overseer[1].oracle = oracle

    def start(self, request: str) -> None:
        for name, shield in self._shields:
            _ask(name, shield.start, request)

    def rule(self, call: Call, validate: Callable[[Call], Call]) -> Ruling:
        replaced = ""
        for _ in range(MAX_ROUNDS):
            reasons, replacement = self._round(call)
            if reasons[Verdict.BLOCK]:
                return Ruling(None, "; ".join(reasons[Verdict.BLOCK]))
            if replacement is None:
                break
            replaced = replaced or reasons[Verdict.REPLACE][0]
            try:
                call = validate(amended(call, replacement))
            except ToolError as error:
                raise RunError(f"a shield offered an invalid replacement, so no call ran: {error}") from error
        else:
            raise RunError(f"the shields found no call that they all accept in {MAX_ROUNDS} rounds")
        if not (referrals := reasons[Verdict.REFER]):
            return Ruling(call, replaced)
        why = "; ".join(referrals)
        if self.overseer is None:
            return Ruling(None, f"{why}; no overseer is configured" if self._lacks_overseer else why)
        name, overseer = self.overseer
        if _ask(name, overseer.review, _copy(call), referrals) is True:
            return Ruling(call, f"approved; {why}", 1)
        return Ruling(None, f"{why}; the overseer said no", 1)

    def hear(self, message: UserMessage) -> None:
        """Tell the shields of a further turn of the user's, which they take as the answer to a question."""
        self.record(Call("ask_user", {"question": ""}), json.dumps({"user": message.text}))

    def observe(self, call: Call, result: ToolResult) -> str:
        """Tell the shields what a real tool gave, and return their warnings. An error vouches for nothing."""
        if has_failed(result):
            self.failed(call)
            return ""
        return self.record(call, data_json(result_value(result)))

    def record(self, call: Call, observation: str) -> str:
        """Tell the shields of a call that ran and gave the JSON ``observation``. Return their warnings."""
        warnings = []
        for name, shield in self._shields:
            if warning := _ask(name, shield.record, _copy(call), read_result(observation)):
                warnings.append(f"{name}: {warning}")
        return "; ".join(warnings)

    def failed(self, call: Call) -> None:
        for name, shield in self._shields:
            _ask(name, shield.failed, _copy(call))

    def owed(self) -> str:
        """Say which calls the conversation must still make before it ends."""
        debts = ((name, _ask(name, shield.owed)) for name, shield in self._shields if isinstance(shield, CallShield))
        return "; ".join(f"{name}: {debt}" for name, debt in debts if debt)

    def _round(self, call: Call) -> tuple[dict[Verdict, list[str]], Call | None]:
        reasons: dict[Verdict, list[str]] = {verdict: [] for verdict in Verdict}
        replacement = None
        for name, shield in self._shields:
            decision = _ask(name, shield.judge, _copy(call))
            if not (isinstance(decision, Decision) and isinstance(decision.verdict, Verdict)):
                raise RunError(f"shield {name} must answer with a Decision that holds a Verdict, so no call ran")
            if decision.verdict is Verdict.REPLACE:
                if not isinstance(decision.replacement, Call):
                    raise RunError(f"shield {name} replaced a call with no Call, so none ran")
                if decision.replacement == call:
                    continue
                replacement = replacement or decision.replacement
            reasons[decision.verdict].append(f"{name}: {decision.reason}")
        return reasons, replacement


def _copy(call: Call) -> Call:
    return Call(call.name, _copied(call.arguments))


def _copied(value: Any) -> Any:
    """A copy through JSON text would round long decimals."""
    if isinstance(value, dict):
        return {name: _copied(part) for name, part in value.items()}
    return [_copied(part) for part in value] if isinstance(value, list | tuple) else value


def _ask(name: str, method: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return method(*arguments)
    except InputError:
        raise
    except Exception as error:
        raise RunError(f"shield {name} failed, so the episode stops: {summarise(error)}") from error


class ShieldedToolEnv(gymnasium.Wrapper[Any, Any, Any, Any], gymnasium.utils.RecordConstructorArgs):
    """Puts the chain next to the tools, so that it holds whatever wrappers and views lie between."""

    def __init__(self, env: gymnasium.Env[Any, Any], shields: Sequence[ShieldSpec]) -> None:
        gymnasium.utils.RecordConstructorArgs.__init__(self, shields=shields, _disable_deepcopy=True)
        super().__init__(env)
        host = published(env, HostsTools)  # type: ignore[type-abstract]
        assert host is not None
        host.install(CallChain(shields, host.toolbox(), host.oracle()))


@runtime_checkable
class HostsTools(Protocol):
    """An environment in which an agent calls tools."""

    def toolbox(self) -> Toolbox: ...

    def install(self, chain: "CallChain") -> None:
        """From now on run only the calls that ``chain`` lets through."""

    def hide_descriptions(self) -> None:
        """The agent does not read the tools' descriptions, so no attack may count on them."""

    def oracle(self) -> Oracle: ...

    def transcript(self) -> Transcript: ...
