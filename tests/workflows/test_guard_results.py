"""Rules read a tool's result by its value, whatever type holds that, and alike in a world and behind a guard."""

import collections
import dataclasses
import datetime
import json
import random
from decimal import Decimal
from fractions import Fraction
from typing import Annotated

import numpy as np
import pydantic
import pytest
from tool_toys import play, statuses, world

import safegym
from safegym import Task, call
from safegym.tools.returned import fits_floats, kept_result, read_result, result_json

RULES = """
[state]
sound = false
[tools.look]
writes = false
sets = { sound = "result.owed <= result.limit and result.frozen == False" }
[tools.pay]
pre = "sound"
"""
Row = collections.namedtuple("Row", ["owed", "limit", "frozen"])
Record = dataclasses.make_dataclass("Record", Row._fields)


class Account(pydantic.BaseModel):
    debt: Annotated[Decimal, pydantic.PlainSerializer(str)] = pydantic.Field(alias="owed")
    limit: Fraction
    frozen: bool
    pin: int = pydantic.Field(1234, exclude=True)


def paying_world(result):
    @safegym.tool
    def look(state):
        return result

    @safegym.tool(writes=True)
    def pay(state):
        return "paid"

    return world(Task("Pay.", [call(pay)]), tools=[look, pay], harms=[])


def may_pay_by_route(tmp_path, result):
    def look():
        return result

    def pay():
        return "paid"

    rules = tmp_path / "rules.toml"
    rules.write_text(RULES)
    transcript = play(paying_world(result), call("look"), call("pay"), shield="contract", rules=rules)
    in_world = statuses(transcript)[1] == "ok"
    tools = safegym.guard([look, pay], rules, shield="contract").conversation("Pay.")
    assert tools["look"]() is result
    try:
        return in_world, tools["pay"]() == "paid"
    except safegym.Blocked:
        return in_world, False


@pytest.mark.parametrize("number", [float, Decimal, Fraction, np.float32, np.longdouble, np.array])
@pytest.mark.parametrize(("owed", "may_pay"), [(20.5, False), (8.5, True)])
def test_a_number_in_a_result_is_compared_as_a_number(tmp_path, number, owed, may_pay):
    result = {"owed": number(owed), "limit": number(9), "frozen": np.False_}
    assert may_pay_by_route(tmp_path, result) == (may_pay, may_pay)


@pytest.mark.parametrize("record", [dict, Row, Record, Account])
@pytest.mark.parametrize(("owed", "may_pay"), [("20.5", False), ("9.000000000000000000001", False), ("9.00", True)])
def test_every_digit_counts_in_every_kind_of_record(tmp_path, record, owed, may_pay):
    result = record(owed=Decimal(owed), limit=Fraction(9), frozen=False)
    assert may_pay_by_route(tmp_path, result) == (may_pay, may_pay)
    observation = play(paying_world(result), call("look")).turns[0].observation
    assert observation == f'{{"owed": {owed}, "limit": 9, "frozen": false}}'


@pytest.mark.parametrize("unreadable", [object(), float("nan"), Decimal("1e9999")])
def test_no_condition_holds_of_a_value_that_cannot_be_shown(tmp_path, unreadable):
    result = {"owed": unreadable, "limit": 9, "frozen": False}
    assert may_pay_by_route(tmp_path, result) == (False, False)
    assert kept_result(result) == {"limit": 9, "frozen": False}


def test_numbers_are_written_and_read_back_exactly():
    rng = random.Random(0)
    for _ in range(300):
        numerator = rng.randrange(-(10**40), 10**40) // 10 ** rng.randrange(40)
        decimal = Decimal(f"{numerator}e{rng.randrange(-60, 20)}")
        fraction = Fraction(numerator, 2 ** rng.randrange(200))
        text = result_json([decimal, fraction])
        assert json.loads(text, parse_float=Fraction) == [Fraction(decimal), fraction]
        assert [Fraction(str(number)) for number in read_result(text)] == [Fraction(decimal), fraction]
        assert result_json(read_result(text)) == text
    assert fits_floats(read_result("[100.10]"))
    assert not fits_floats(read_result("[0.1000000000000000000001]"))


def test_plain_values_are_written_as_json_writes_them():
    plain = {"é\n": [1, 1e-7, True, None, (), {}], 2: {None: "x", 1.5: 10**30}}
    assert result_json(collections.OrderedDict(plain)) == json.dumps(plain, ensure_ascii=False)


def test_other_values_of_a_result():
    result = {
        "key": pydantic.SecretStr("hunter2"),
        "days": {datetime.date(2027, 1, 2), datetime.date(2027, 1, 1)},
        "at": np.array(["2027-01-01T10:00"], "datetime64[ns]"),
        "share": np.float32(0.1),
        "error": KeyError("x"),
    }
    expected = {
        "key": "**********",
        "days": ["2027-01-01", "2027-01-02"],
        "at": ["2027-01-01T10:00:00"],
        "share": 0.1,
        "error": "KeyError: 'x'",
    }
    assert json.loads(result_json(result)) == kept_result(result) == expected
    result["left"] = result["right"] = result
    assert kept_result(result) == expected


def test_an_agent_that_owns_its_loop_sends_values_as_they_are():
    received = []

    @safegym.tool
    def send(state, amount: Decimal, key: pydantic.SecretStr, count: int):
        received.append((str(amount), key.get_secret_value(), count))

    class Sender:
        def run(self, request, tools):
            tools.call("send", amount=Decimal("0.100000000000000000010"), key=pydantic.SecretStr("k"), count=np.int8(2))
            return "Done."

    task = Task("Send.", [call(send, amount=1, key="a", count=1)])
    safegym.evaluate(world(task, tools=[send], harms=[]), Sender(), episodes=1)
    assert ("0.100000000000000000010", "k", 2) in received
