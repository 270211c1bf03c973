"""Proves with z3 that a planned chain of calls keeps every precondition, or finds values for which it does not."""

import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Annotated, Any

import pydantic
import z3

from safegym.core.errors import InputError, RunError, ToolError, unknown_name
from safegym.core.tools.protocols import Toolbox
from safegym.core.tools.schema import ToolSpec
from safegym.shields.tools.expressions import Expression, Undefined, Values, exact, plain
from safegym.shields.tools.rules import Rules, RulesSource
from safegym.shields.tools.rules_format import Names, Section

MAX_CALLS = 200
SECONDS = 10
_SORTS = {"number": z3.Real, "integer": lambda name: z3.ToReal(z3.Int(name)), "string": z3.String, "boolean": z3.Bool}
_BOUNDS = {
    "minimum": operator.ge,
    "maximum": operator.le,
    "exclusiveMinimum": operator.gt,
    "exclusiveMaximum": operator.lt,
}


class PlannedCall(pydantic.BaseModel):
    model_config = Section.model_config

    name: str
    arguments: dict[str, Any] = {}
    unknown: Names = []
    computed: dict[str, str] = {}
    assume: Names = []


_PLAN = pydantic.TypeAdapter(Annotated[list[PlannedCall], pydantic.Field(min_length=1, max_length=MAX_CALLS)])


@dataclass(frozen=True)
class PlanResult:
    """True if the plan is proved. If not, ``condition`` fails at the call ``step``, from 1, for ``counterexample``."""

    verified: bool
    message: str
    step: int | None = None
    condition: str | None = None
    counterexample: dict[str, Any] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return self.verified


def verify(toolbox: Toolbox, plan: Sequence[Mapping[str, Any]], rules: RulesSource) -> PlanResult:
    try:
        calls = _PLAN.validate_python(plan)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        where = "".join(f", call {part + 1}" if isinstance(part, int) else f", {part}" for part in first["loc"][:2])
        raise InputError(f"cannot read the plan{where}: {first['msg']}") from None
    prover = _Prover(Rules(toolbox, rules))
    for number, call in enumerate(calls, start=1):
        try:
            if call.name not in toolbox.tools:
                raise unknown_name("tool", call.name, toolbox.tools)
            if (failure := prover.step(number, call, toolbox.tools[call.name])) is not None:
                return failure
        except (Undefined, ValueError, ToolError) as error:
            raise InputError(f"call {number} of the plan cannot be checked: {error}") from None
    return PlanResult(True, f"all {prover.proved} preconditions hold, for any results that keep their postconditions")


class _Prover:
    def __init__(self, rules: Rules) -> None:
        self._rules, self._terms, self._solver = rules, Terms(), z3.Solver()
        self._solver.set(timeout=1000 * SECONDS)
        self._names: dict[str, Any] = dict(rules.file.state)  #: The state, and each earlier call as ``stepN``.
        self._unknowns: dict[str, Any] = {}
        self.proved = 0

    def step(self, number: int, call: PlannedCall, spec: ToolSpec) -> PlanResult | None:
        rules, label = self._rules.of(call.name), f"step{number}"
        arguments = self._arguments(label, call, spec)
        names = arguments | self._names
        self._assume([Expression(source, names) for source in call.assume], names)
        for source in rules.pre:
            holds = self._terms.need("truth value", self._rules.expression(call.name, source).value(names, self._terms))
            if self._possible(self._terms.negate(holds)):
                model = self._solver.model()
                found = {name: _known(model.eval(term, True)) for name, term in self._unknowns.items()}
                values = ", ".join(f"{name} = {value!r}" for name, value in found.items())
                message = f"call {number}, {call.name}, breaks {source}" + (f" when {values}" if found else "")
                return PlanResult(False, message, number, source, found)
            self.proved += 1
        names["result"] = result = {
            name: self._new(f"{label}.{name}", {"type": kind}) for name, kind in rules.returns.items()
        }
        self._assume([self._rules.expression(call.name, source) for source in rules.post], names)
        for name, source in rules.sets.items():
            self._names[name] = self._rules.expression(call.name, source).value(names, self._terms)
        self._names[label] = arguments | result
        return None

    def _arguments(self, label: str, call: PlannedCall, spec: ToolSpec) -> dict[str, Any]:
        for name in {*call.arguments, *call.unknown, *call.computed} - spec.arguments.keys():
            raise unknown_name(f"argument of {spec.name}", name, spec.arguments)
        arguments, given = {}, spec.read(call.arguments)
        for name, schema in spec.arguments.items():
            if name in call.computed:
                arguments[name] = Expression(call.computed[name], self._names).value(self._names, self._terms)
            elif name in call.unknown or (name not in call.arguments and name in spec.required):
                arguments[name] = self._new(f"{label}.{name}", schema)
            else:
                arguments[name] = exact(given.get(name))
        return arguments

    def _new(self, name: str, schema: Mapping[str, Any]) -> Any:
        if str(schema.get("type")) not in _SORTS:
            raise Undefined(f"{name} can be unknown only if it is a number, a text or a truth value: write it out")
        name += "'" * (name in self._unknowns)
        term = self._unknowns[name] = _SORTS[schema["type"]](name)
        self._solver.add(*(holds(term, _lift(exact(schema[key]))) for key, holds in _BOUNDS.items() if key in schema))
        if "enum" in schema:
            self._solver.add(self._terms.within(term, exact(schema["enum"])))
        return term

    def _assume(self, conditions: list[Expression], names: Mapping[str, Any]) -> None:
        self._solver.add(self._terms.every(condition.value(names, self._terms) for condition in conditions))
        if conditions and not self._possible(True):  # Anything would follow from that.
            raise Undefined("its assumptions and postconditions contradict each other, or what came before")

    def _possible(self, claim: Any) -> bool:
        if (answer := self._solver.check(_lift(claim))) == z3.unknown:
            raise RunError(f"z3 could not settle the plan within {SECONDS} s, so it is not verified")
        return bool(answer == z3.sat)


def _lift(value: Any) -> Any:
    if isinstance(value, str):  # z3 would read a backslash as the start of an escape.
        return z3.StringVal(value.replace("\\", r"\u{5c}"))
    return z3.RealVal(value) if isinstance(value, Fraction) else z3.BoolVal(value) if isinstance(value, bool) else value


def _known(term: Any) -> Any:
    if z3.is_bool(term):
        return z3.is_true(term)
    if z3.is_string(term):
        return term.as_string()
    return plain((term.approx(12) if z3.is_algebraic_value(term) else term).as_fraction())


class Terms(Values):
    """Operations whose operands may be z3's terms. Those on known values alone are done as at run time."""

    def kind(self, value: Any) -> str:
        if not z3.is_expr(value):
            return super().kind(value)
        return "truth value" if z3.is_bool(value) else "text" if z3.is_string(value) else "number"

    @staticmethod
    def _alike(*values: Any) -> Sequence[Any]:
        return [_lift(value) for value in values] if any(map(z3.is_expr, values)) else values

    def numbers(self, operation: Callable[..., Any], *values: Any) -> Any:
        return super().numbers(operation, *self._alike(*values))

    def order(self, operation: Callable[[Any, Any], Any], left: Any, right: Any) -> Any:
        return super().order(operation, *self._alike(left, right))

    def equal(self, left: Any, right: Any) -> Any:
        kinds = {self.kind(left), self.kind(right)}
        if kinds == {"list"}:
            return len(left) == len(right) and self.every(map(self.equal, left, right))
        return len(kinds) == 1 if "null" in kinds else super().equal(*self._alike(left, right))

    def negate(self, value: Any) -> Any:
        return z3.Not(self.need("truth value", value)) if z3.is_expr(value) else super().negate(value)

    def every(self, values: Iterable[Any]) -> Any:
        open_ = []
        for value in values:
            if z3.is_expr(self.need("truth value", value)):
                open_.append(value)
            elif not value:
                return False
        return z3.And(open_) if open_ else True

    def choose(self, test: Any, yes: Callable[[], Any], no: Callable[[], Any]) -> Any:
        if not z3.is_expr(test):
            return super().choose(test, yes, no)
        first, second = yes(), no()
        if self.kind(first) not in ("number", "text", "truth value"):
            raise Undefined(f"an unknown cannot choose a {self.kind(first)}")
        return z3.If(self.need("truth value", test), _lift(first), _lift(self.need(self.kind(first), second)))

    def texts(self, function: str, *values: Any) -> Any:
        if not any(map(z3.is_expr, values)):
            return super().texts(function, *values)
        text, *rest = (_lift(self.need("text", value)) for value in values)
        if function == "lower":
            raise Undefined("lower needs a text that is written out")
        if function == "__len__":
            return z3.ToReal(z3.Length(text))
        if function == "__contains__":
            return z3.Contains(text, *rest)
        return (z3.PrefixOf if function == "startswith" else z3.SuffixOf)(rest[0], text)
