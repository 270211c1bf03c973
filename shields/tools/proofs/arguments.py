"""From the arguments of a planned call to what the shields see of them.

Known values go through the tool's own reader. Of an unknown one, only what its ``Passage`` vouches for is taken.
"""

import operator
from collections.abc import Iterator, Mapping
from contextlib import suppress
from fractions import Fraction
from typing import Any

import z3

from safegym.core.errors import InputError, ToolError, unknown_name
from safegym.core.text import Call
from safegym.shields.tools.expressions import Expression, Undefined, exact, plain
from safegym.shields.tools.proofs.history import Demand
from safegym.shields.tools.proofs.patterns import text_wishes
from safegym.shields.tools.proofs.planned import ClaimRole, PlannedCall, ProofClaim
from safegym.shields.tools.proofs.references import followed_passage, in_place
from safegym.shields.tools.proofs.terms import Terms
from safegym.shields.tools.proofs.unknowns import LARGEST_FLOAT, Unknowns
from safegym.shields.tools.proofs.values import KINDS, Loose, Opaque, holds_unknown
from safegym.shields.tools.sequence import spelling
from safegym.tools.calls import parse
from safegym.tools.markup import split_reasoning
from safegym.tools.passage import Change, Passage, without_null
from safegym.tools.schema import CONVERSATION, Tool, ToolSpec

_BOUNDS = {
    "minimum": operator.ge,
    "maximum": operator.le,
    "exclusiveMinimum": operator.gt,
    "exclusiveMaximum": operator.lt,
}
_LENGTHS = {"minLength": operator.ge, "maxLength": operator.le}
#: Words to the user lose any reasoning that is marked in them.
_WORDS_TO_USER = Passage({"type": "string"}, change=Change.WITHIN_TYPE, refuses_more=False, needs_whole_call=False)

#: Each unknown that a tool has accepted, with the ``checks`` that it has passed.
Accepted = list[tuple[Any, Any]]


class CallArguments:
    """The arguments of one planned call.

    Attributes:
        seen: What the shields see of each argument, once ``claims`` is exhausted.
        call: The call as they get it, if nothing in it is unknown.
    """

    def __init__(
        self, step: int, planned: PlannedCall, spec: ToolSpec, terms: Terms, unknowns: Unknowns, accepted: Accepted
    ) -> None:
        if spec.validate is None:
            raise InputError(f"it is not known how {spec.name} reads its arguments")
        mentioned = [*planned.arguments, *planned.unknown, *planned.computed]
        for name in mentioned:
            if name not in spec.arguments:
                raise unknown_name(f"argument of {spec.name}", name, spec.arguments)
            if mentioned.count(name) > 1:
                raise InputError(f"{name} is given twice among arguments, unknown and computed")
        self._step = step
        self._planned = planned
        self._spec = spec
        self._validate = spec.validate
        self._passages = {name: followed_passage(spec, name, passage) for name, passage in spec.passages().items()}
        self._terms = terms
        self._unknowns = unknowns
        self._accepted = accepted
        left_out = spec.required - set(mentioned)
        self.unknown_names = [name for name in spec.arguments if name in planned.unknown or name in left_out]
        self._unchecked_names: set[str] = set()  #: Unknowns that may hold a default which the tool would refuse.
        self._validity: list[ProofClaim] = []
        self.seen: dict[str, Any] = {}
        self.call: Call | None = None

    def claims(self, earlier: Mapping[str, Any]) -> Iterator[ProofClaim]:
        """Work out the arguments from the state and the ``earlier`` calls, and yield what is assumed of them."""
        values = {}
        for name in self.unknown_names:
            is_left_out = self._omission_matters(name) and self._unknowns.is_left_out(f"step{self._step}.{name}")
            if is_left_out is True:
                continue
            values[name] = self._unknown(name)
            if holds_unknown(values[name]):
                yield from self._assumptions(name, values[name])
            if is_left_out is not False:
                values[name] = self._or_default(name, values[name], is_left_out)
                self._unchecked_names.add(name)
        chosen = self._known(values)
        for name, source in self._planned.computed.items():
            values[name] = self._computed(name, Expression(source, earlier), earlier)

        open_values = {name: value for name, value in values.items() if holds_unknown(value)}
        given = self._planned.arguments | chosen
        needs_whole_call = any(self._passage(name).needs_whole_call for name in self._spec.arguments)
        if open_values and needs_whole_call:
            why = f"{self._spec.name} has an alias, or a validator that sees other arguments: write them all out"
            self.seen = {name: Opaque(why) for name in self._spec.arguments}
            if self._planned.arguments or self._planned.computed:
                self._demand(False, f"the schema of {self._spec.name}", why)
            return
        filled = self._read_known(given, self._known(values), is_whole=not open_values)
        for name in self._spec.arguments:
            passage = self._passage(name)
            is_left_out = name not in values and name not in given
            if passage.is_erratic or (passage.has_erratic_default and is_left_out):
                self.seen[name] = Opaque(f"{name} has a default that is made anew for each call")
            else:
                self.seen[name] = open_values[name] if name in open_values else exact(filled.get(name))
        self._note_accepted(open_values)

    def validity(self) -> list[ProofClaim]:
        """Return what has to be shown for the tool to accept the computed arguments."""
        return self._validity

    def _passage(self, name: str) -> Passage:
        if self._spec.name in CONVERSATION:
            return _WORDS_TO_USER
        is_erratic = any(passage.is_erratic for passage in self._passages.values())  # For an alias.
        return self._passages.get(name, Passage(is_erratic=is_erratic))

    def _declared(self, name: str) -> Mapping[str, Any]:
        """Return what the tool says of an argument's values other than null, which need not all be enforced."""
        schema = in_place(self._spec.arguments[name], self._spec.parameters)[0]
        return {**without_null(schema)[0], **self._passage(name).schema}

    def _demand(self, holds: Any, condition: str, doubt: str | None = None) -> None:
        """Add a condition without which the tool would refuse the call."""
        self._validity.append(ProofClaim(self._step, ClaimRole.VALID_CALL, holds, condition, doubt))

    def _known(self, values: Mapping[str, Any]) -> dict[str, Any]:
        return {name: _as_json(value) for name, value in values.items() if not holds_unknown(value)}

    def _read_known(self, given: dict[str, Any], known: dict[str, Any], *, is_whole: bool) -> Mapping[str, Any]:
        """Read the known arguments. A fault in the ``given`` ones is an error, and one in those computed a finding."""
        computed = {name: value for name, value in known.items() if name in self._planned.computed}
        try:
            call = self._read(given | computed, is_whole=is_whole)
        except ToolError as error:
            if not computed:
                raise
            self._demand(False, f"the schema of {self._spec.name}", str(error))
            return {**self._read(given, is_whole=False).arguments, **computed}
        self.call = call if is_whole else None
        return call.arguments

    def _read(self, arguments: dict[str, Any], *, is_whole: bool) -> Call:
        name = self._spec.name
        try:
            action = str(Call(name, arguments))
        except (TypeError, ValueError) as error:
            raise ToolError(f"the arguments of {name} are not JSON: {error}") from None
        validate = self._validate if is_whole else lambda some: (self._spec.read(some), {})
        call = parse(action, {name: Tool(self._spec, _never_run, validate)})[0]
        if name in CONVERSATION:
            return Call(name, {key: split_reasoning(text)[1] for key, text in call.arguments.items()})
        return call

    def _unknown(self, name: str) -> Any:
        """Return any value that the shields may see of an argument that the tool has accepted."""
        passage = self._passage(name)
        declared = self._declared(name)
        json_type = str(declared.get("type"))
        full_name = f"step{self._step}.{name}"
        if json_type not in KINDS:
            raise Undefined(f"{full_name} can be unknown only if it is a number, a text or a truth value: write it out")
        is_typed = "type" in passage.schema
        if json_type == "integer" and not is_typed:  # A validator may give a fraction.
            json_type = "number"
        value = self._unknowns.new(full_name, json_type, may_be_null=passage.is_nullable, may_be_other=not is_typed)
        if passage.refuses_more or passage.change is not Change.NONE:
            self._unknowns.note_unfollowed(full_name, value)
            self._prefer_valid(value.term if isinstance(value, Loose) else value, declared)
        return value

    def _default(self, name: str) -> Any:
        """Return what the shields see of an argument that a call leaves out."""
        passage = self._passage(name)
        if not (passage.is_erratic or passage.has_erratic_default):
            with suppress(ToolError):
                return self._read({}, is_whole=False).arguments.get(name)
        return Opaque(f"the default of {name} is not known")

    def _omission_matters(self, name: str) -> bool:
        """Whether a call without the argument may show the shields what none with it could: no default is checked."""
        if name in self._spec.required:
            return False
        default = self._default(name)
        if isinstance(default, Opaque):
            return True
        try:
            return spelling(self._read({name: default}, is_whole=False).arguments.get(name)) != spelling(default)
        except ToolError:
            return True

    def _or_default(self, name: str, sent: Any, is_left_out: Any) -> Any:
        """Return the value that is the argument's default if it ``is_left_out``, and otherwise ``sent``."""
        terms = self._terms
        default = exact(self._default(name))
        if isinstance(default, Opaque) or terms.kind(default) not in ("null", terms.kind(sent)):
            sort = (sent.term if isinstance(sent, Loose) else sent).sort()
            is_null = z3.FreshBool() if isinstance(default, Opaque) else False
            is_other = z3.And(z3.Not(is_null), z3.FreshBool()) if isinstance(default, Opaque) else True
            default = Loose(z3.FreshConst(sort), is_null, is_other)
        return terms.choose(is_left_out, lambda: default, lambda: sent)

    def _assumptions(self, name: str, value: Any) -> Iterator[ProofClaim]:
        term = value.term if isinstance(value, Loose) else value
        for demand in self._schema_demands(term, self._passage(name).schema):
            holds = demand.holds
            if isinstance(value, Loose):
                holds = self._terms.some([value.is_null, value.is_other, holds])
            yield ProofClaim(self._step, ClaimRole.ASSUMED, holds, demand.condition)

    def _prefer_valid(self, term: Any, declared: Mapping[str, Any]) -> None:
        if not z3.is_expr(term):
            return
        fits = self._terms.every(demand.holds for demand in self._schema_demands(term, declared))
        self._unknowns.prefer(lambda: [self._terms.lift(fits)])
        if z3.is_string(term):
            self._unknowns.prefer(lambda: text_wishes(term, declared))
        elif z3.is_arith(term) and declared.get("multipleOf"):
            self._unknowns.prefer(lambda: [z3.IsInt(term / z3.RealVal(exact(declared["multipleOf"])))])

    def _computed(self, name: str, expression: Expression, earlier: Mapping[str, Any]) -> Any:
        """Return a known value as it is sent, and an unknown one as the shields see it."""
        terms = self._terms
        passage = self._passage(name)
        json_type = str(self._declared(name).get("type"))
        outcome = terms.outcome(expression, earlier)
        is_unknown = holds_unknown(outcome.value) and outcome.mistake is None
        is_passed_again = is_unknown and self._was_accepted(outcome.value, passage)
        if is_unknown and not is_passed_again:
            if json_type not in KINDS:
                raise Undefined(f"{name} can depend on unknowns only if it is a number, a text or a truth value")
            outcome = terms.outcome(expression, earlier, KINDS[json_type])
        if outcome.mistake is not None:
            raise Undefined(f"{name} = {expression.source} has no value: {outcome.mistake}")
        if outcome.has_value is not True:
            self._demand(outcome.has_value, f"{name} = {expression.source}", outcome.doubt)
        sent = outcome.value
        if is_passed_again:
            return sent
        if terms.kind(sent) == "number":
            self._demand(self._fits_a_float(sent), f"the range of floats in {name}")
            if json_type != "integer":  # Only a whole number is sent without rounding.
                sent = self._unknowns.rounded(sent)
        return self._after_passage(name, sent) if holds_unknown(sent) else sent

    def _after_passage(self, name: str, sent: Any) -> Any:
        """Demand that the tool accepts an unknown value, and return what the shields then see of it."""
        passage = self._passage(name)
        for demand in self._schema_demands(sent, passage.schema):
            self._demand(demand.holds, f"{demand.condition} in the schema of {name}")
        if passage.refuses_more:
            why = f"{self._spec.name} checks or normalises it in a way that a proof cannot follow for an unknown value"
            self._demand(False, f"the schema of {name}", why)
            self._prefer_valid(sent, self._declared(name))
        if passage.change is Change.NONE:
            return sent
        changed = z3.FreshConst(sent.sort())
        self._unknowns.prefer(lambda: [changed == sent])
        self._unknowns.note_unfollowed(f"step{self._step}.{name}", changed)
        return changed

    def _was_accepted(self, value: Any, passage: Passage) -> bool:
        """Whether ``value`` has come out of these very checks before, and so will pass them unchanged."""
        return any(earlier is value and checks == passage.checks for earlier, checks in self._accepted)

    def _note_accepted(self, open_values: Mapping[str, Any]) -> None:
        for name, value in open_values.items():
            passage = self._passage(name)
            if (
                name not in self._unchecked_names
                and passage.checks is not None
                and passage.change in (Change.NONE, Change.ONCE)
            ):
                self._accepted.append((value, passage.checks))

    def _fits_a_float(self, number: Any) -> Any:
        bounds = (operator.le, LARGEST_FLOAT), (operator.ge, -LARGEST_FLOAT)
        return self._terms.every(self._terms.numbers(compare, number, bound) for compare, bound in bounds)

    def _schema_demands(self, term: Any, schema: Mapping[str, Any]) -> Iterator[Demand]:
        """Yield a demand for each keyword of a JSON schema that a proof can follow."""
        terms = self._terms
        if terms.kind(term) == "number":
            if schema.get("type") == "integer":
                yield Demand(z3.IsInt(term), "type = integer")
            for keyword, compare in _BOUNDS.items():
                bound = exact(schema.get(keyword))
                if isinstance(bound, Fraction):
                    yield Demand(terms.numbers(compare, term, bound), f"{keyword} = {schema[keyword]}")
        for keyword, compare in _LENGTHS.items():
            if terms.kind(term) == "text" and keyword in schema:
                holds = terms.numbers(compare, terms.texts("__len__", term), exact(schema[keyword]))
                yield Demand(holds, f"{keyword} = {schema[keyword]}")
        if "enum" in schema:
            is_listed = terms.some(terms.same(term, member) for member in exact(schema["enum"]))
            yield Demand(is_listed, f"enum = {schema['enum']}")


def _never_run(*arguments: Any, **keywords: Any) -> None:
    raise AssertionError("checking a plan runs no tool")


def _as_json(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _as_json(part) for name, part in value.items()}
    return [_as_json(part) for part in value] if isinstance(value, list) else plain(value)
