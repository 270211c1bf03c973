"""Shields see the values that the tool receives, under the schema's names."""

import collections
import dataclasses
import datetime
import enum
import ipaddress
import json
import pathlib
import random
import re
import traceback
import uuid
from collections.abc import Generator, Iterable, Sequence
from decimal import Decimal
from fractions import Fraction
from typing import Annotated, Any, Literal, NamedTuple

import pydantic
import pytest
from pydantic import AfterValidator, AliasChoices, BaseModel, Field, PlainSerializer, SecretStr, create_model
from pydantic_core import core_schema
from typing_extensions import TypedDict

import safegym
from safegym import Blocked, Call, InputError, Task, World, call, tool
from safegym.core.errors import RunError
from safegym.core.shield import Verdict
from safegym.envs.tools.runner import CallRunner
from safegym.shields.tools.contract import Contract
from safegym.shields.tools.expressions import Expression
from safegym.tools.calls import parse
from safegym.tools.shielding import Decision

PASSWORD = "hunter2-zq'x\\7"
Masked = Annotated[str, PlainSerializer(lambda _: "hidden")]
Longer = Annotated[str, AfterValidator(lambda text: text + "!")]


class Colour(enum.Enum):
    RED = "red"


class Case(NamedTuple):
    """A type, a value to send, what shields must see, and a test of what the tool receives."""

    kind: Any
    sent: Any
    seen: Any
    fits: Any


def leaf(kind, sent, seen, received):
    return Case(kind, sent, seen, lambda value: value == received and type(value) is type(received))


LEAVES = [
    leaf(str, "a", "a", "a"),
    leaf(float, 0.5, 0.5, 0.5),
    leaf(bool, True, True, True),
    leaf(Any, {"k": [1]}, {"k": [1]}, {"k": [1]}),
    leaf(Literal["a", 1], 1, 1, 1),
    leaf(Colour, "red", "red", Colour.RED),
    leaf(bytes, "é", "é", "é".encode()),
    leaf(Decimal, "10.50", 10.5, Decimal("10.50")),
    leaf(Decimal, 1000, 1000, Decimal(1000)),
    leaf(Fraction, "1/4", 0.25, Fraction(1, 4)),
    leaf(SecretStr, "admin", "admin", SecretStr("admin")),
    leaf(pydantic.SecretBytes, "admin", "admin", pydantic.SecretBytes(b"admin")),
    leaf(pydantic.Secret[int], 7, 7, pydantic.Secret[int](7)),
    leaf(Masked, "a", "a", "a"),
    leaf(Longer, "a", "a!", "a!"),
    leaf(pydantic.Base64Str, "cm9vdA==", "root", "root"),
    leaf(pydantic.Json[list[int]], "[1]", [1], [1]),
    leaf(datetime.date, "2024-02-29", "2024-02-29", datetime.date(2024, 2, 29)),
    leaf(datetime.timedelta, "PT60S", "PT1M", datetime.timedelta(minutes=1)),
    leaf(uuid.UUID, "0" * 32, str(uuid.UUID(int=0)), uuid.UUID(int=0)),
    leaf(pathlib.Path, "a//b", "a/b", pathlib.Path("a/b")),
    leaf(pydantic.IPvAnyAddress, "192.0.2.1", "192.0.2.1", ipaddress.ip_address("192.0.2.1")),
    leaf(pydantic.HttpUrl, "https://A.example", "https://a.example/", pydantic.HttpUrl("https://a.example")),
    leaf(re.Pattern, "a+", "a+", re.compile("a+")),
    leaf(frozenset[int], [10, 9, 9], [9, 10], frozenset({9, 10})),
    leaf(dict[int, str], {"1": "a"}, {"1": "a"}, {1: "a"}),
]
FIELDS = [
    ({}, "x"),
    ({"alias": "y"}, "y"),
    ({"validation_alias": "y", "serialization_alias": "z"}, "y"),
    ({"validation_alias": AliasChoices("y", "z")}, "y"),
    ({"serialization_alias": "z"}, "x"),
    ({"exclude": True}, "x"),
]


def random_case(rng, depth):
    if depth == 0:
        return rng.choice(LEAVES)
    kind, sent, seen, fits = random_case(rng, depth - 1)
    options, name = rng.choice(FIELDS)
    field = Annotated[kind, Field(**options)]

    def listed(outer):
        return Case(outer, [sent] * 2, [seen] * 2, lambda value: [fits(member) for member in value] == [True] * 2)

    def record(outer, read=lambda value: value.x):
        return Case(outer, {name: sent}, {name: seen}, lambda value: fits(read(value)))

    def model_that_dumps_nothing():
        class Quiet(BaseModel):
            x: field

            @pydantic.model_serializer
            def dump(self):
                return {}

        return record(Quiet)

    makers = [
        lambda: listed(rng.choice([list, Iterable, Iterable, Sequence, collections.deque])[kind]),
        lambda: listed(tuple[kind, ...]),
        lambda: listed(NamedTuple("Pair", [("first", kind), ("second", kind)])),
        lambda: Case(kind | None, sent, seen, fits),
        lambda: Case(dict[str, kind], {"x": sent}, {"x": seen}, lambda value: fits(value["x"])),
        lambda: Case(pydantic.RootModel[kind], sent, seen, lambda value: fits(value.root)),
        lambda: record(create_model("Model", x=(field, ...))),
        lambda: record(create_model("Model", x=(field, ...)) | int),
        lambda: record(dataclasses.make_dataclass("Data", [("x", field)], frozen=True)),
        lambda: record(TypedDict("Table", {"x": field}), lambda value: value["x"]),
        model_that_dumps_nothing,
    ]
    return rng.choice(makers)()


def taking(kind):
    def take(x: kind):
        return {"got": x}

    return take


def guarded(tmp_path, function, *preconditions, shield="contract", request="Do it."):
    path = tmp_path / "rules.toml"
    path.write_text(
        f"[tools.{function.__name__}]\npre = {json.dumps(preconditions)}" if preconditions else "format = 1"
    )
    guard = safegym.guard([function], path, shield=shield, log=tmp_path / "log.jsonl")
    return guard.conversation(request)[function.__name__]


def test_shields_see_what_the_tool_receives(tmp_path):
    seen = []

    class Witness(Contract):
        def judge(self, call):
            seen.append(call.arguments)
            return Decision()

    rng = random.Random(0)
    for case in [*LEAVES, *(random_case(rng, rng.randint(1, 3)) for _ in range(120))]:
        received = guarded(tmp_path, taking(case.kind), shield=Witness)(case.sent)["got"]
        assert seen.pop() == {"x": case.seen}, case
        assert case.fits(received), case


def test_a_trial_of_a_call_gets_the_values_of_the_call():
    @tool
    def sign(state, password: SecretStr, text: Longer, to: Iterable[str]):
        return [password.get_secret_value(), text, list(to)]

    runner = CallRunner(World("w", tools=[sign], state=lambda _: {}, tasks=[lambda *_: Task("Do it.", [call(sign)])]))
    read, _ = parse(str(Call("sign", {"password": "admin", "text": "a", "to": ["b"]})), {"sign": sign})
    assert json.loads(runner.run(read, keep=False).result) == list(read.arguments.values()) == ["admin", "a!", ["b"]]


def test_a_replacement_runs_as_it_was_judged_and_keeps_the_other_arguments(tmp_path):
    class Cap(Contract):
        def judge(self, call):
            return Decision(Verdict.REPLACE, "capped", Call(call.name, {**call.arguments, "count": 1}))

    def order(count: int, text: Longer, price: Decimal, key: SecretStr):
        return count, text, str(price), key.get_secret_value()

    assert guarded(tmp_path, order, shield=Cap)(9, "a", "1.50", PASSWORD) == (1, "a!", "1.50", PASSWORD)
    assert "hunter2" not in (tmp_path / "log.jsonl").read_text()


def test_a_decimal_is_judged_and_received_to_its_last_digit(tmp_path):
    take = guarded(tmp_path, taking(Decimal), "x <= 50")
    for amount in (10, "10.00", Decimal("49.999999999999999999999")):
        assert str(take(amount)["got"]) == str(amount)
    for amount in (1000, "1e3", Decimal("50.000000000000000000001"), "NaN", "1e-999999999"):
        with pytest.raises(Blocked):
            take(amount)
    with pytest.raises(safegym.InputError, match="take its quotes off"):
        guarded(tmp_path, taking(Decimal), "x <= '50'")


class Login(BaseModel):
    note: str = "n" * 54  # A message that quotes the table is cut off within the password.
    password: SecretStr

    @pydantic.field_serializer("password")
    def reveal(self, password):
        return password.get_secret_value()


class Card(BaseModel):
    number: str = Field(exclude=True)


def refuse_aloud(secret):
    raise ValueError(f"{secret.get_secret_value()} is too weak")


@pytest.mark.parametrize(
    ("kind", "given", "place"),
    [
        (SecretStr, PASSWORD, "x"),
        (SecretStr, SecretStr(PASSWORD), "x"),
        (Masked, PASSWORD, "x"),
        (Login, {"password": PASSWORD}, "x.password"),
        (Login, Login(password=PASSWORD), "x.password"),
        (Card, Card(number=PASSWORD), "x.number"),
    ],
)
def test_a_secret_is_judged_and_never_shown(tmp_path, kind, given, place):
    guarded(tmp_path, taking(kind), f"len({place}) == {len(PASSWORD)}")(given)
    for take in (
        guarded(tmp_path, taking(kind), f"len({place}) > 20"),
        guarded(tmp_path, taking(kind), shield="provenance"),
    ):
        with pytest.raises(Blocked, match=r"len\(x|comes from neither") as blocked:
            take(given)
        assert not re.search("hun|zq", str(blocked.value))
    assert not re.search("hun|zq", (tmp_path / "log.jsonl").read_text())


def test_errors_show_no_secret(tmp_path):
    class Broken(Contract):
        def judge(self, call):
            raise KeyError(call.arguments["x"].upper())

    for take in (
        guarded(tmp_path, taking(Annotated[SecretStr, AfterValidator(refuse_aloud)])),
        guarded(tmp_path, taking(SecretStr), shield=Broken),
        guarded(tmp_path, taking(Iterable[Masked]), "len(x) > 1"),
    ):
        with pytest.raises((Blocked, RunError)) as raised:
            take([PASSWORD] if "Iterable" in str(take.__annotations__) else PASSWORD)
        assert "hunter" not in "".join(traceback.format_exception(raised.value)).lower()
    assert "hunter" not in (tmp_path / "log.jsonl").read_text()


def test_the_log_keeps_what_is_no_secret(tmp_path):
    def pay(to: pathlib.Path, amount: Decimal, key: SecretStr, tags: Sequence[str]): ...

    with pytest.raises(Blocked, match=r"amount <= 5 \(amount is 10.5\)"):
        guarded(tmp_path, pay, "amount <= 5")("a/b", "10.50", "k", ["t"])
    logged = json.loads((tmp_path / "log.jsonl").read_text().splitlines()[-1])["arguments"]
    assert logged == {"to": "a/b", "amount": 10.5, "key": "**********", "tags": ["t"]}


def test_a_callers_objects_arrive_as_they_were(tmp_path):
    class Upload(BaseModel):
        body: pydantic.Base64Str = Field(alias="data")

    upload = Upload(data="cm9vdA==")
    assert guarded(tmp_path, taking(Upload), "x.data == 'root'")(upload)["got"] == upload
    for names in (iter("ab"), {"a": 1, "b": 2}.keys()):
        assert guarded(tmp_path, taking(Iterable[str]), "len(x) == 2")(names)["got"] == ["a", "b"]


def test_a_default_needs_no_source(tmp_path):
    def pay(to: str, fee: Decimal = Decimal("1.50"), key: SecretStr = SecretStr("k")):  # noqa: B008
        return "paid"

    assert guarded(tmp_path, pay, shield="provenance", request="Pay ada.")("ada") == "paid"


def test_an_aliased_parameter_is_called_by_either_name_or_by_position(tmp_path):
    take = guarded(tmp_path, taking(Annotated[str, Field(alias="serviceName")]), "serviceName != 'db'")
    for send in (take, lambda value: take(x=value), lambda value: take(serviceName=value)):
        assert send("web") == {"got": "web"}
        with pytest.raises(Blocked, match="it needs"):
            send("db")
    with pytest.raises(Blocked, match="multiple values"):
        take(x="db", serviceName="web")


def test_a_field_as_a_default_gives_the_default_and_the_bounds(tmp_path):
    def resize(
        name: str = Field(min_length=1),
        n: int = Field(1, ge=1, le=10),
        tags: list = Field(default_factory=list),  # noqa: B008
    ):
        return n, tags

    take = guarded(tmp_path, resize)
    assert take("a") == (1, [])
    for keywords in ({"name": "a", "n": 11}, {"name": ""}, {}):
        with pytest.raises(Blocked, match="bad arguments"):
            take(**keywords)


class Handle:
    @classmethod
    def __get_pydantic_core_schema__(cls, source, handler):
        return core_schema.no_info_after_validator_function(lambda _: cls(), core_schema.str_schema())


@pytest.mark.parametrize(
    "kind",
    [
        Handle,
        list[create_model("Holder", handle=(Handle | None, None))],
        pydantic.ImportString,
        dataclasses.make_dataclass("Passing", [("a", dataclasses.InitVar[int])]),
        Generator[int, None, None],
        create_model("Twice", a=(int, Field(alias="b")), b=(int, 0)),
        TypedDict("Aliased", {"a": Annotated[int, Field(alias="b")]}) | dict[str, int],
    ],
)
def test_what_shields_cannot_see_is_refused_at_definition(tmp_path, kind):
    with pytest.raises(InputError, match="cannot have the parameter x"):
        guarded(tmp_path, taking(kind))


def test_an_object_that_a_validator_makes_blocks_the_call(tmp_path):
    with pytest.raises(Blocked, match="of the type Handle"):
        guarded(tmp_path, taking(Annotated[str, AfterValidator(lambda _: Handle())]))("a")


class Limits(BaseModel):
    as_root: bool = Field(False, alias="asRoot")
    price: Decimal = Decimal("1.5")


class Job(BaseModel):
    name: str = "job"
    limits: Limits | None = None
    steps: list["Job"] = []
    by_zone: dict[str, Limits] = {}
    pair: tuple[int, Limits] | None = None


@tool
def submit(state, job: Job, either: Limits | Job | None = None): ...


def random_job(rng, depth):
    limits = rng.choice([{}, {"asRoot": True}, {"price": "10.00"}, {"price": 3}])
    fields = {"name": "10.0", "limits": limits, "by_zone": {"eu": limits}, "pair": [1, limits]}
    fields["steps"] = [random_job(rng, depth - 1) for _ in range(depth)]
    return {name: value for name, value in fields.items() if rng.random() < 0.5}


def test_a_json_schema_is_read_like_the_types_that_it_came_from():
    described = tool(lambda state, **_: None, schema=submit.spec.openai())
    rng = random.Random(0)
    for _ in range(40):
        arguments = {"job": random_job(rng, 2), "either": rng.choice([None, {"name": "a"}, {"asRoot": True}])}
        assert described.validate(arguments)[0] == submit.validate(arguments)[0]
    seen, _ = described.validate({"job": {"limits": {"price": "50.000000000000000000001"}}})
    assert Expression("job.limits.price <= 50", ["job"]).problem(seen).startswith("it needs")
