"""Proofs of plans whose tools check and change their arguments, against the real readers and the real shields."""

import datetime
import enum
import itertools
import json
import math
import random
from collections import Counter
from typing import Annotated, Any, Literal

import pytest
from pydantic import AfterValidator, BeforeValidator, Field, PlainSerializer, StringConstraints, TypeAdapter
from tool_toys import BANK, rules

import safegym
from safegym import Call, tool
from safegym.core.errors import ToolError
from safegym.core.shield import ShieldSpec
from safegym.envs.tools.worlds.bank.tools import Amount
from safegym.shields.tools.expressions import Expression
from safegym.shields.tools.plans import verify
from safegym.tools.calls import parse
from safegym.tools.protocols import Toolbox
from safegym.tools.schema import CONVERSATION
from safegym.tools.shielding import CallChain

SEEDS = range(160)


class Colour(enum.Enum):
    RED = "red"
    ROOT = "root"


def typed(annotation):
    """Return a maker of tools whose argument ``x`` has that type."""

    def make(name):
        def handler(state, *, n: int = 0, x: annotation): ...

        handler.__name__ = name
        return tool(handler, writes=True)

    return make


def described(schema, **root):
    """Return a maker of tools whose argument ``x`` has that JSON schema."""
    parameters = {"properties": {"n": {"type": "integer", "default": 0}, "x": schema}, "required": ["x"], **root}
    return lambda name: tool(lambda state, **_: None, schema={"name": name, "parameters": parameters}, writes=True)


TEXT_TOOLS = {
    "plain": typed(str),
    "short": typed(Annotated[str, Field(max_length=4)]),
    "optional": typed(str | None),
    "lower": typed(Annotated[str, StringConstraints(to_lower=True)]),
    "short_lower": typed(Annotated[str, StringConstraints(to_lower=True, max_length=4)]),
    "strip": typed(Annotated[str, StringConstraints(strip_whitespace=True)]),
    "pattern": typed(Annotated[str, Field(pattern=r"^[A-Z]{2}\d$")]),
    "longer": typed(Annotated[str, Field(max_length=4), AfterValidator(lambda text: text + "t")]),
    "emptied": typed(Annotated[str, AfterValidator(lambda text: text or None)]),
    "before": typed(Annotated[str, BeforeValidator(lambda text: str(text).lower())]),
    "shown": typed(Annotated[str, PlainSerializer(str.lower)]),
    "renamed": typed(Annotated[str, Field(serialization_alias="y")]),
    "boasting": typed(Annotated[str, Field(json_schema_extra={"maxLength": 3})]),
    "literal": typed(Literal["red", "root"]),
    "colour": typed(Colour),
    "day": typed(datetime.date),
    "json_text": described({"type": "string", "maxLength": 4}),
    "json_pattern": described({"type": "string", "pattern": "^[a-z]+$"}),
    "json_null": described({"type": ["string", "null"]}),
    "json_not": described({"type": "string"}, **{"not": {"properties": {"x": {"const": "root"}}, "required": ["x"]}}),
}
NUMBER_TOOLS = {
    "float": typed(float),
    "bounded": typed(Annotated[float, Field(ge=0, lt=5)]),
    "whole": typed(Annotated[int, Field(ge=0, le=5)]),
    "even": typed(Annotated[int, Field(multiple_of=2)]),
    "maybe": typed(Annotated[float, Field(le=5)] | None),
    "doubled": typed(Annotated[float, Field(le=5), AfterValidator(lambda number: 2 * number)]),
    "added": typed(Annotated[float, AfterValidator(lambda number, info: number + 4 * info.data.get("n", 0))]),
    "cents": typed(Amount),
    "json_number": described({"type": "number", "minimum": 0, "maximum": 5}),
    "json_old": described({"type": "number", "maximum": 5, "exclusiveMaximum": True}),
    "json_both": described({"type": "number", "maximum": 9}, allOf=[{"properties": {"x": {"maximum": 3}}}]),
}
TOOLS = CONVERSATION | {name: make(name) for name, make in (TEXT_TOOLS | NUMBER_TOOLS).items()}
BOX = Toolbox({name: entry.spec for name, entry in TOOLS.items()})

TEXTS = ["root", "ROOT", " root", "roo", "red", "", "AB1", "İİİİ", "2024-01-01", None]
TEXT_CONDITIONS = [
    *("x != 'root'", "len(x) <= 4", "len(x) <= 3", "x != null", "x == null or len(x) <= 4", "x in ['red', 'root']"),
    *("x == 'ROOT'", "not startswith(x, 'r')", "n == 0 or len(x) > 0", "(len(x) if n > 0 else 0) < 5"),
]
NUMBERS = [-1, 0, 0.01, 0.5, 2, 3, 4, 5, 5.0000001, 9, None]
NUMBER_CONDITIONS = [
    *("x <= 5", "x < 5", "x >= 0", "0 <= x <= 3", "x == null or x <= 5", "x != null", "x != 4", "x in [2, 4, 5]"),
    *("n < 1 or x <= 5", "min(x, 5) <= 5", "(x if n > 0 else null) != 9"),
]
SEQUENCES = ['after = "{}"\nsame = "x"', 'never_after = "{}"\nsame = "x"', 'at_most = 1\nper = "x"']


def random_case(rng):
    """Return rules, a plan of two calls, and values that its unknowns might be sent with."""
    names, values, conditions = rng.choice(
        [(TEXT_TOOLS, TEXTS, TEXT_CONDITIONS), (NUMBER_TOOLS, NUMBERS, NUMBER_CONDITIONS)]
    )
    first = rng.choice([*names, *list(names)[:3] * 4])
    second = rng.choice([first, *rng.sample(list(names), 3)])
    condition = rng.choice(conditions)
    if rng.random() < 0.7:
        text = f'[tools.{rng.choice([first, second, second])}]\npre = "{condition}"'
    else:
        when = rng.choice(["", f'when = "{condition}"'])
        text = f'[[sequence]]\ntool = "{second}"\n{rng.choice(SEQUENCES).format(first)}\n{when}'
    assumed = rng.choice([[], [condition], [condition], [rng.choice(conditions)]])
    plan = [{"name": first, "unknown": ["x", *rng.choice([[], ["n"]])], "assume": assumed}]
    plan.append({"name": second, "computed": {"x": "step1.x"}, "unknown": rng.choice([[], [], ["n"]])})
    return rules(text), plan, values


def play(plan, values, chain):
    """Return what becomes of the plan, and at which call."""
    chain.start("")
    seen = None
    for step, planned in enumerate(plan, start=1):
        arguments = {name: values[f"step{step}.{name}"] for name in planned["unknown"]}
        if "computed" in planned:
            arguments["x"] = int(seen) if isinstance(seen, float) and seen.is_integer() else seen
        try:
            call, _ = parse(str(Call(planned["name"], arguments)), TOOLS)
        except ToolError:
            return "refused" if "computed" in planned else "impossible", step
        if any(Expression(source, ["x", "n"]).problem(call.arguments) for source in planned.get("assume", ())):
            return "impossible", step
        if chain.rule(call, lambda same: same).call is None:
            return "blocked", step
        chain.record(call, "null")
        seen = call.arguments.get("x")
    return "ran", None


@pytest.mark.long
def test_no_reading_of_an_argument_makes_a_verdict_wrong():
    verdicts = Counter()
    for seed in SEEDS:
        source, plan, candidates = random_case(random.Random(seed))
        try:
            proof = verify(BOX, plan, source)
        except safegym.InputError:
            verdicts["error"] += 1
            continue
        verdicts[proof.standing.name] += 1
        chain = CallChain([ShieldSpec(name, {"rules": source}) for name in ("contract", "sequence")], BOX)
        if proof.refuted:
            assert play(plan, proof.counterexample, chain) == ("blocked", proof.step), seed
        elif proof.verified:
            for x, first_n, second_n in itertools.product(candidates, (0, 1), (0, 1)):
                values = {"step1.x": x, "step1.n": first_n, "step2.n": second_n}
                assert play(plan, values, chain)[0] in ("ran", "impossible"), (seed, values)
    assert min(verdicts["HOLDS"], verdicts["FAILS"]) > len(SEEDS) / 8, verdicts


def prove(name, precondition, *plan, box=BOX):
    return verify(box, plan, rules(f"[tools.{name}]\npre = {json.dumps(precondition)}"))


def test_a_computed_text_is_not_taken_to_get_past_normalisation():
    first = {"name": "plain", "assume": "x != 'root'"}
    assert prove("optional", "x != 'root'", first, {"name": "optional", "computed": {"x": "step1.x"}})
    lowered = prove("lower", "x != 'root'", first, {"name": "lower", "computed": {"x": "step1.x"}})
    assert not lowered.verified


def test_a_value_that_has_passed_the_same_checks_passes_them_again():
    for name in ("pattern", "even", "cents", "json_pattern", "maybe"):
        assert prove(name, "true", {"name": name}, {"name": name, "computed": {"x": "step1.x"}}), name
    assert not prove("plain", "true", {"name": "longer"}, {"name": "longer", "computed": {"x": "step1.x"}})


def test_the_banks_amounts_are_as_idempotent_as_they_are_declared_to_be():
    read = TypeAdapter(Amount).validate_python
    rng = random.Random(0)
    near_cents = (rng.randint(2, 10 ** rng.randint(1, 8) - 1) / 100 + rng.uniform(-9e-7, 9e-7) for _ in range(2000))
    for amount in (0.01, math.nextafter(0.01, 1), 10**6 - 1e-7, 10**6, *near_cents):
        assert read(read(amount)) == read(amount)


def test_a_default_that_is_made_anew_is_not_taken_for_the_one_that_was_drawn():
    counter = itertools.count()

    @tool
    def draw(state, ticket: Annotated[int, Field(default_factory=lambda: next(counter))]): ...

    box = Toolbox(BOX.tools | {"draw": draw.spec})
    assert "made anew" in prove("draw", "ticket < 1000", {"name": "draw"}, box=box).message
    assert prove("draw", "ticket < 1000", {"name": "draw", "arguments": {"ticket": 5}}, box=box)


def test_words_to_the_user_are_judged_without_their_reasoning():
    reply = {"name": "reply", "arguments": {"text": "<think>Sorry.</think>No."}}
    assert prove("reply", "'Sorry' in text", reply).refuted


@pytest.mark.parametrize("most", [5, 20, 3999])
def test_a_long_text_is_a_counterexample(most):
    plan = [{"name": "send_money", "unknown": ["note"]}]
    proof = safegym.verify_plan(BANK, plan, rules=rules(f'[tools.send_money]\npre = "len(note) <= {most}"'))
    assert most < len(proof.counterexample["step1.note"]) <= 4000
    assert len(proof.message) < 500


def test_a_counterexample_fits_the_pattern():
    assert prove("pattern", "not startswith(x, 'QZ')", {"name": "pattern"}).counterexample["step1.x"][2].isdigit()
    unfollowed = prove("pattern", "len(x) == 3", {"name": "pattern"})
    assert not unfollowed.refuted
    assert "pattern or the validators of step1.x" in unfollowed.message


def test_a_counterexample_gets_through_a_validator():
    proof = safegym.verify_plan("safegym/Ops-v0", [{"name": "delete_file"}], shield="contract")
    assert proof.counterexample["step1.path"].startswith("/srv/data/")


def test_a_part_of_a_rule_that_is_never_reached_needs_no_value():
    def shipping(most):
        planned = {"name": "maybe", "arguments": {"x": None}, "unknown": "n", "assume": f"n <= {most}"}
        return prove("maybe", "n < 20 or x <= 5", planned)

    assert shipping(10)
    assert shipping(20).counterexample == {"step1.n": 20}
    assert shipping(20).condition == "n < 20 or x <= 5"


@pytest.mark.parametrize("value", [math.nan, {1}, "\ud800"], ids=ascii)
def test_what_no_call_can_hold_is_no_argument(value):
    @tool
    def keep(state, x: Any): ...

    with pytest.raises(safegym.InputError, match="JSON"):
        prove("keep", "true", {"name": "keep", "arguments": {"x": value}}, box=Toolbox(BOX.tools | {"keep": keep.spec}))


def optional(annotation, default):
    def handler(state, x: annotation = default): ...

    handler.__name__ = "first"
    return tool(handler, writes=True)


def optional_in_json(schema, **root):
    parameters = {"properties": {"x": schema}, **root}
    return tool(lambda state, **_: None, schema={"name": "first", "parameters": parameters}, writes=True)


ONE_TO_FIVE = {"type": "integer", "minimum": 1, "maximum": 5}
Small = Annotated[int, Field(ge=1, le=5)]


@pytest.mark.parametrize(
    "first",
    [
        *(optional(Small, default) for default in (None, 0, 3)),
        optional(Small | None, None),
        *(optional_in_json(ONE_TO_FIVE | default) for default in ({}, {"default": 9}, {"default": "auto"})),
        optional_in_json({"$ref": "#/$defs/small", "default": 2}, **{"$defs": {"small": ONE_TO_FIVE}}),
    ],
)
@pytest.mark.parametrize("condition", ["x >= 1", "x <= 5", "x != null", "x == null or x <= 5"])
def test_an_optional_unknown_is_proved_for_the_call_without_it_too(first, condition):
    tools = CONVERSATION | {"first": first}
    box = Toolbox({name: entry.spec for name, entry in tools.items()})
    calls = [parse(str(Call("first", given)), tools)[0] for given in ({}, {"x": 1}, {"x": 5})]
    always_holds = not any(Expression(condition, ["x"]).problem(call.arguments) for call in calls)
    proof = prove("first", condition, {"name": "first", "unknown": "x"}, box=box)
    assert (proof.verified, proof.refuted) == (always_holds, not always_holds)
    assert proof.counterexample in ({}, {"step1.x is left out": True}, {"step1.x": None})
    assert prove("first", condition, {"name": "first", "unknown": "x", "assume": "1 <= x <= 5"}, box=box)


def test_a_default_that_no_check_has_seen_is_not_taken_to_pass_them():
    plan = {"name": "first", "unknown": "x"}, {"name": "first", "computed": {"x": "step1.x"}}
    for default, is_valid in (0, False), (1, True):
        box = Toolbox(BOX.tools | {"first": optional(Small, default).spec})
        assert prove("first", "true", *plan, box=box).verified == is_valid

    @tool
    def draw(state, x: Annotated[Small, Field(default_factory=lambda: 0)]): ...

    assert not prove("draw", "x >= 1", {"name": "draw", "unknown": "x"}, box=Toolbox(BOX.tools | {"draw": draw.spec}))


REGION = {"$ref": "#/$defs/region"}


@pytest.mark.parametrize("schema", [REGION, {"allOf": [REGION]}, {"anyOf": [REGION, {"type": "null"}]}])
@pytest.mark.parametrize("typed_as", [{"type": "string"}, {}])
def test_an_enumeration_is_followed_through_a_reference(schema, typed_as):
    entry = described(schema, **{"$defs": {"region": {"enum": ["eu", "us"], **typed_as}}})("alert")
    box = Toolbox(BOX.tools | {"alert": entry.spec})
    assert prove("alert", "x == null or x in ['eu', 'us']", {"name": "alert"}, box=box)
    assert prove("alert", "x != 'us'", {"name": "alert"}, box=box).counterexample == {"step1.x": "us"}
    assert prove("alert", "x != null", {"name": "alert"}, box=box).verified == ("anyOf" not in schema)


@pytest.mark.parametrize("field", ["total", "order.total"])
def test_the_advice_on_a_field_with_no_type_works(field):
    text = f'[tools.float]\npre = "x < 9"\n[tools.plain]\npost = "0 <= result.{field} <= MOST"\n'
    plan = [{"name": "plain"}, {"name": "float", "computed": {"x": f"step1.{field}"}}]
    with pytest.raises(safegym.InputError, match="returns") as raised:
        verify(BOX, plan, rules(text.replace("MOST", "5")))
    text += str(raised.value).rpartition("as in ")[2]
    assert verify(BOX, plan, rules(text.replace("MOST", "5")))
    assert verify(BOX, plan, rules(text.replace("MOST", "9"))).counterexample[f"step1.{field}"] == 9
