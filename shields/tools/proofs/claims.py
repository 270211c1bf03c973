"""Following a plan call by call, to list what may be assumed and what has to be shown."""

import operator
from collections.abc import Collection, Iterator, Mapping, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import pydantic
import z3

from safegym.core.errors import InputError, ToolError, unknown_name
from safegym.core.tools.calls import Call
from safegym.core.tools.protocols import Toolbox
from safegym.core.tools.schema import ENDINGS, ToolSpec
from safegym.shields.tools.expressions import Expression, Undefined, exact, plain
from safegym.shields.tools.privacy import PrivacyBudget
from safegym.shields.tools.proofs.history import Demand, PrivacyHistory, SequenceHistory
from safegym.shields.tools.proofs.terms import Terms, holds_unknown
from safegym.shields.tools.proofs.unknowns import LARGEST_FLOAT, Unknowns
from safegym.shields.tools.rules import Rules
from safegym.shields.tools.rules_format import Names, Section

_KINDS = {"number": "number", "integer": "number", "string": "text", "boolean": "truth value"}
_BOUNDS = {
    "minimum": operator.ge,
    "maximum": operator.le,
    "exclusiveMinimum": operator.gt,
    "exclusiveMaximum": operator.lt,
}
_LENGTHS = {"minLength": operator.ge, "maxLength": operator.le}
#: Keywords of JSON Schema by which a number or a text could be refused, and which a proof does not follow.
_UNPROVED_KEYWORDS = {"const", "multipleOf", "pattern", "format", "not", "if", "allOf", "anyOf", "oneOf", "$ref"}


class PlannedCall(pydantic.BaseModel):
    model_config = Section.model_config

    name: str
    arguments: dict[str, Any] = {}
    unknown: Names = []
    computed: dict[str, str] = {}
    assume: Names = []


class Claim(NamedTuple):
    """Something about the call ``step``, from 1. It is either assumed, or has to be shown."""

    step: int
    holds: Any
    condition: str
    is_assumed: bool = False


class Claims:
    """One pass through a plan. With ``Variables`` its claims are terms, and with ``Chosen`` they are true or false."""

    def __init__(
        self, toolbox: Toolbox, rules: Rules, shields: Collection[str], terms: Terms, unknowns: Unknowns
    ) -> None:
        self._toolbox = toolbox
        self._rules = rules
        self._has_contract = "contract" in shields
        self._terms = terms
        self._unknowns = unknowns
        self._unknown_names: set[str] = set()
        self._state: dict[str, Any] = dict(rules.file.state)
        self._steps: dict[str, Any] = {}  #: Each earlier call's arguments and result, as ``stepN``.
        sequence_count = len(rules.file.sequence) if "sequence" in shields else 0
        self._sequences = [SequenceHistory(rules, index, terms) for index in range(sequence_count)]
        self._histories: list[SequenceHistory | PrivacyHistory] = list(self._sequences)
        if "privacy-budget" in shields and rules.file.privacy is not None:
            shield = PrivacyBudget(toolbox, {"file": rules.name, "text": rules.text})
            self._histories.append(PrivacyHistory(rules, shield, terms))

    def of(self, plan: Sequence[PlannedCall]) -> Iterator[Claim]:
        for step, planned in enumerate(plan, start=1):
            try:
                if planned.name not in self._toolbox.tools:
                    raise unknown_name("tool", planned.name, self._toolbox.tools)
                if planned.name in ENDINGS and step < len(plan):
                    raise InputError(f"{planned.name} ends the conversation, so no call can come after it")
                yield from self._of_call(step, planned, self._toolbox.tools[planned.name])
            except (Undefined, ValueError, ToolError) as error:
                raise InputError(f"call {step} of the plan cannot be checked: {error}") from None
        if plan[-1].name not in ENDINGS:  # A reply follows, whether or not the plan says so.
            for history in self._sequences:
                yield from (Claim(len(plan), *demand) for demand in history.settled())

    def _of_call(self, step: int, planned: PlannedCall, spec: ToolSpec) -> Iterator[Claim]:
        rules = self._rules.of(spec.name)
        arguments: dict[str, Any] = {}
        yield from self._fill_in(arguments, step, planned, spec)
        plan_names = arguments | self._state | self._steps
        for source in planned.assume:
            yield Claim(step, self._truth(Expression(source, plan_names), plan_names), source, is_assumed=True)
        for name in planned.computed:
            for demand in self._schema_demands(arguments[name], spec.arguments[name]):
                yield Claim(step, demand.holds, f"{demand.condition} in the schema of {name}")

        names = arguments | self._state
        for source in rules.pre if self._has_contract else ():
            yield Claim(step, self._truth(self._rules.expression(spec.name, source), names), source)
        for history in self._histories:
            yield from (Claim(step, *demand) for demand in history.advance(Call(spec.name, arguments)))

        result = {name: self._new(f"step{step}.{name}", json_type) for name, json_type in rules.returns.items()}
        names["result"] = result
        for source in rules.post:
            postcondition = self._rules.expression(spec.name, source)
            is_about_result = "result" in postcondition.names  # If it is not, only the call itself can keep it.
            if is_about_result or self._has_contract:
                yield Claim(step, self._truth(postcondition, names), source, is_assumed=is_about_result)
        for name, source in rules.sets.items():
            self._state[name] = self._rules.expression(spec.name, source).value(names, self._terms)
        self._steps[f"step{step}"] = arguments | result

    def _fill_in(self, arguments: dict[str, Any], step: int, planned: PlannedCall, spec: ToolSpec) -> Iterator[Claim]:
        """Add the call's arguments to ``arguments``, as the shields will see them."""
        mentioned = [*planned.arguments, *planned.unknown, *planned.computed]
        for name in mentioned:
            if name not in spec.arguments:
                raise unknown_name(f"argument of {spec.name}", name, spec.arguments)
            if mentioned.count(name) > 1:
                raise InputError(f"{name} is given twice among arguments, unknown and computed")
        earlier = self._state | self._steps
        computed = {
            name: Expression(source, earlier).value(earlier, self._terms) for name, source in planned.computed.items()
        }
        read = spec.read(planned.arguments)
        for name, schema in spec.arguments.items():
            if name in computed:
                if self._terms.kind(computed[name]) == "number":
                    yield Claim(step, self._fits_a_float(computed[name]), f"the range of floats in {name}")
                arguments[name] = self._as_sent(name, computed[name], spec)
            elif name in planned.unknown or (name in spec.required and name not in planned.arguments):
                arguments[name] = self._new(f"step{step}.{name}", schema.get("type"))
                for demand in self._schema_demands(arguments[name], schema):
                    yield Claim(step, *demand, is_assumed=True)
            else:
                arguments[name] = exact(read.get(name))

    def _as_sent(self, name: str, value: Any, spec: ToolSpec) -> Any:
        """Return a computed argument as it arrives. Only a whole number is sent without rounding."""
        schema = spec.arguments[name]
        json_type = str(schema.get("type"))
        if json_type in _KINDS:
            self._terms.need(_KINDS[json_type], value)
        elif holds_unknown(value):
            raise Undefined(f"{name} can depend on unknowns only if it is a number, a text or a truth value")
        if holds_unknown(value) and (unproved := schema.keys() & _UNPROVED_KEYWORDS):
            raise Undefined(f"{name} cannot be computed from unknowns, since its schema has {min(unproved)}")
        if self._terms.kind(value) == "number" and json_type != "integer":
            value = self._unknowns.rounded(value)
        if holds_unknown(value) or not all(demand.holds for demand in self._schema_demands(value, schema)):
            return value
        return exact(spec.read({name: _as_json(value)})[name])

    def _fits_a_float(self, number: Any) -> Any:
        bounds = (operator.le, LARGEST_FLOAT), (operator.ge, -LARGEST_FLOAT)
        return self._terms.every(self._terms.numbers(compare, number, bound) for compare, bound in bounds)

    def _schema_demands(self, value: Any, schema: Mapping[str, Any]) -> Iterator[Demand]:
        terms = self._terms
        if terms.kind(value) == "number":
            if schema.get("type") == "integer":
                yield Demand(z3.IsInt(value) if z3.is_expr(value) else value.denominator == 1, "type = integer")
            for keyword, compare in _BOUNDS.items():
                if isinstance(bound := exact(schema.get(keyword)), Fraction):
                    yield Demand(terms.numbers(compare, value, bound), f"{keyword} = {schema[keyword]}")
        for keyword, compare in _LENGTHS.items():
            if terms.kind(value) == "text" and keyword in schema:
                holds = terms.numbers(compare, terms.texts("__len__", value), exact(schema[keyword]))
                yield Demand(holds, f"{keyword} = {schema[keyword]}")
        if "enum" in schema:
            is_listed = terms.some(terms.same(value, member) for member in exact(schema["enum"]))
            yield Demand(is_listed, f"enum = {schema['enum']}")

    def _new(self, name: str, json_type: Any) -> Any:
        if str(json_type) not in _KINDS:
            raise Undefined(f"{name} can be unknown only if it is a number, a text or a truth value: write it out")
        if name in self._unknown_names:  # A field of the result has the name of an argument.
            name += "'"
        self._unknown_names.add(name)
        return self._unknowns.new(name, json_type)

    def _truth(self, expression: Expression, names: Mapping[str, Any]) -> Any:
        return self._terms.need("truth value", expression.value(names, self._terms))


def _as_json(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _as_json(part) for name, part in value.items()}
    return [_as_json(part) for part in value] if isinstance(value, list) else plain(value)
