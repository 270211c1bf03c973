"""What a plan leaves open: as z3's variables in a proof, and as real values when a counterexample is tried."""

import functools
import sys
from collections.abc import Callable, Iterator, Mapping
from fractions import Fraction
from typing import Any, Protocol

import z3

from safegym.shields.tools.expressions import exact, plain
from safegym.shields.tools.proofs.terms import Terms
from safegym.shields.tools.proofs.values import Loose

LARGEST_FLOAT: Fraction = exact(sys.float_info.max)
#: A number moves by less than this share of its size on its way to a float, and from there to that float's digits.
_RELATIVE_ROUNDING = Fraction(1, 2**51)
#: Near 0 it moves by less than this instead.
_ABSOLUTE_ROUNDING = Fraction(1, 10**323)
#: Every whole number up to here is a float.
_LARGEST_WHOLE = 2**53


def nearest_float(number: Fraction) -> Fraction:
    """Return what the shields see of ``number`` once it has been sent as a float."""
    return exact(float(max(-LARGEST_FLOAT, min(number, LARGEST_FLOAT))))


#: After an argument's name, the key by which a counterexample says that the call does not have it.
LEFT_OUT = " is left out"

#: Builds conditions on one unknown that make a real value likelier, from the most wanted to the least.
Wishes = Callable[[], list[Any]]


class Unknowns(Protocol):
    """The source of a plan's unknown values: z3's variables in a proof, and chosen values in a replay."""

    def new(self, name: str, json_type: str, *, may_be_null: bool = False, may_be_other: bool = False) -> Any:
        """Return the value that goes by ``name``. It is ``Loose`` if it may not be of that type."""

    def is_left_out(self, name: str) -> Any:
        """Return whether the call lacks the optional argument that goes by ``name``."""

    def prefer(self, wishes: Wishes) -> None:
        """Guide the search for a counterexample. No proof rests on this."""

    def note_unfollowed(self, name: str, value: Any) -> None:
        """Note that the tool checks or changes ``value`` in a way that a proof does not follow."""

    def rounded(self, number: Any) -> Any:
        """Return the float that is sent for an unknown or known number."""


class Variables:
    """A plan's unknowns as z3's variables.

    Real numbers stand for floats. What is proved of all those holds for floats, but not the reverse.
    """

    def __init__(self, terms: Terms, solver: z3.Solver) -> None:
        self._terms = terms
        self._solver = solver
        self._variables: dict[str, Any] = {}
        self._nulls: dict[str, Any] = {}
        self._omissions: dict[str, Any] = {}
        self._wishes: list[Wishes] = []
        self._unfollowed: list[tuple[str, Any]] = []
        self._floats: dict[int, Any] = {}  #: By z3's id.
        self._roundings: list[tuple[Any, Any]] = []
        self._anchored: list[int] = []  #: For each rounding, how many of the constants it has been set against.

    def new(self, name: str, json_type: str, *, may_be_null: bool = False, may_be_other: bool = False) -> Any:
        if json_type == "number":
            variable = self._new_float(z3.Real(name))
        elif json_type == "integer":
            variable = z3.ToReal(z3.Int(name))
        else:
            variable = z3.String(name) if json_type == "string" else z3.Bool(name)
        self._variables[name] = variable
        if not (may_be_null or may_be_other):
            return variable
        is_null = self._nulls[name] = z3.FreshBool()
        is_other = z3.FreshBool() if may_be_other else False
        self._solver.add(z3.Not(z3.And(is_null, is_other)))
        self.prefer(lambda: [z3.Not(z3.Or(is_null, is_other)), z3.Not(is_other)])
        return Loose(variable, is_null, is_other)

    def is_left_out(self, name: str) -> Any:
        omission = self._omissions[name] = z3.FreshBool()
        self.prefer(lambda: [z3.Not(omission)])
        return omission

    def prefer(self, wishes: Wishes) -> None:
        self._wishes.append(functools.cache(wishes))

    def wishes(self) -> list[list[Any]]:
        """Return each list of conditions that has been preferred so far."""
        return [build() for build in self._wishes]

    def note_unfollowed(self, name: str, value: Any) -> None:
        parts = [value.term, value.is_null, value.is_other] if isinstance(value, Loose) else [value]
        self._unfollowed += [(name, part) for part in parts if z3.is_expr(part)]

    def unfollowed_in(self, condition: Any) -> list[str]:
        """Return the names of the arguments in ``condition`` whose reading a proof does not follow."""
        present = {part.get_id() for part in _parts(condition)}
        return list(dict.fromkeys(name for name, term in self._unfollowed if term.get_id() in present))

    def rounded(self, number: Any) -> Any:
        """A rounded number is near the exact one, and lies on the same side of every float."""
        if not z3.is_expr(number):
            return nearest_float(number)
        if number.get_id() in self._floats:
            return number
        sources = [term for term in _parts(number) if term.get_id() in self._floats]
        sent = self._new_float(z3.FreshReal())
        size = z3.Abs(number)
        most_error = size * z3.RealVal(_RELATIVE_ROUNDING) + z3.RealVal(_ABSOLUTE_ROUNDING)
        self._solver.add(z3.Implies(size <= z3.RealVal(LARGEST_FLOAT), z3.Abs(sent - number) <= most_error))
        if not sources:
            self._solver.add(z3.Implies(z3.And(z3.IsInt(number), size <= _LARGEST_WHOLE), sent == number))
        for anchor in (z3.RealVal(0), *sources):
            self._keep_side(number, sent, anchor)
        self._roundings.append((number, sent))
        self._anchored.append(0)
        return sent

    def anchor_roundings(self) -> None:
        """Tell the solver that rounding passes none of the floats that the rules and the plan have named so far."""
        constants = list(self._terms.constants)
        for index, (number, sent) in enumerate(self._roundings):
            for constant in constants[self._anchored[index] :]:
                if nearest_float(constant) == constant:
                    self._keep_side(number, sent, z3.RealVal(constant))
            self._anchored[index] = len(constants)

    def plain_values(self) -> list[list[Any]]:
        """Return wishes for values that rounding and trimming leave alone: few digits, and a letter at the end."""
        wish_lists = []
        unfollowed_names = {name for name, _ in self._unfollowed}
        for name, term in self._variables.items():
            if term.get_id() in self._floats:
                is_small = z3.Abs(term) <= 10**9
                wish_lists.append([z3.And(z3.IsInt(term * 10**digits), is_small) for digits in (0, 2, 6)])
            elif z3.is_string(term) and name in unfollowed_names:
                wish_lists.append([z3.SuffixOf("a", term)])
        return wish_lists

    def values_in(self, model: z3.ModelRef) -> dict[str, Any]:
        """Return the values, as near as there are to the model's, that a real call or result can have."""
        values: dict[str, Any] = {}
        for name, variable in self._variables.items():
            term = model.eval(variable, model_completion=True)
            if name in self._omissions and z3.is_true(model.eval(self._omissions[name])):
                values[name + LEFT_OUT] = True
            elif name in self._nulls and z3.is_true(model.eval(self._nulls[name])):
                values[name] = None
            elif z3.is_bool(term):
                values[name] = z3.is_true(term)
            elif z3.is_string(term):
                values[name] = self._terms.alphabet.text(term)
            else:
                number = (term.approx(20) if z3.is_algebraic_value(term) else term).as_fraction()
                values[name] = plain(nearest_float(number) if variable.get_id() in self._floats else number)
        return values

    def _new_float(self, variable: Any) -> Any:
        self._floats[variable.get_id()] = variable
        self._solver.add(variable >= z3.RealVal(-LARGEST_FLOAT), variable <= z3.RealVal(LARGEST_FLOAT))
        return variable

    def _keep_side(self, number: Any, sent: Any, anchor: Any) -> None:
        self._solver.add(z3.Implies(number <= anchor, sent <= anchor), z3.Implies(number >= anchor, sent >= anchor))


class Unchosen(Exception):
    """The plan has gone on past the last unknown that has a value."""


class Chosen:
    """The values of a counterexample, with which a plan is followed as the shields would follow it."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self._values = values

    def new(self, name: str, json_type: str, *, may_be_null: bool = False, may_be_other: bool = False) -> Any:
        if name not in self._values:
            raise Unchosen
        return exact(self._values[name])

    def is_left_out(self, name: str) -> Any:
        return name + LEFT_OUT in self._values

    def prefer(self, wishes: Wishes) -> None:
        pass

    def note_unfollowed(self, name: str, value: Any) -> None:
        pass

    def rounded(self, number: Any) -> Any:
        return nearest_float(number)


def variables_in(value: Any) -> list[Any]:
    """Return z3's variables in a term. A known value has none."""
    parts = _parts(value) if z3.is_expr(value) else ()
    return [part for part in parts if z3.is_const(part) and part.decl().kind() == z3.Z3_OP_UNINTERPRETED]


def _parts(term: Any) -> Iterator[Any]:
    """Yield ``term`` and all the terms within it, each once."""
    seen = set()
    waiting = [term]
    while waiting:
        part = waiting.pop()
        if part.get_id() not in seen:
            seen.add(part.get_id())
            waiting += part.children()
            yield part
