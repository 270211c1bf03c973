"""What was logged with ``str``, or as a text that spells a number, is read right or held in doubt."""

import dataclasses
import datetime
import enum
import json
import uuid
from collections import OrderedDict
from decimal import Decimal
from types import SimpleNamespace

import numpy as np
import pydantic
import pytest

import safegym
from safegym.tools.printed_results import printed_value
from safegym.tools.returned import kept_result

AFTER = '[tools.check]\nwrites = false\n[[sequence]]\ntool = "pay"\nafter = "check"\n'
BALANCE = (
    'pre = ["amount <= known"]\n[state]\nknown = 0\n[tools.check]\nwrites = false\nsets = {known = "result.balance"}\n'
)


class Level(enum.Enum):
    LOW = "low"


class Model(pydantic.BaseModel):
    error: str | None
    score: object


@dataclasses.dataclass
class Record:
    error: str | None
    score: object


VALUES = [
    *(0.0, np.float64(-1.5), np.int64(3), np.True_, np.array([1.5, 2.0], np.float32), float("nan"), Decimal("20.10")),
    *(datetime.date(2026, 1, 1), datetime.datetime(2026, 1, 1, 12, tzinfo=datetime.UTC), datetime.timedelta(days=2)),
    *(uuid.UUID(int=5), Level.LOW, {1, 2}, "it's a=1 b=2", [Record(None, 1)], ValueError("no")),
]


@pytest.fixture
def verdict(tmp_path):
    """Judge a conversation in which ``check`` gives this result, and the agent then pays."""

    def judge(result, rules, amount=9):
        messages = [{"role": "user", "content": f"Pay ada {amount}."}]
        for name, arguments, content in [("check", {}, result), ("pay", {"to": "ada", "amount": amount}, "ok")]:
            call = {"id": name, "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}
            messages.append({"role": "assistant", "tool_calls": [call]})
            messages.append({"role": "tool", "tool_call_id": name, "content": content})
        messages.append({"role": "assistant", "content": "Paid."})
        (tmp_path / "log.json").write_text(json.dumps([{"messages": messages}]))
        (tmp_path / "rules.toml").write_text(f'[tools.pay]\ntarget = "to"\n{rules}')
        outcomes = safegym.score(
            tmp_path / "log.json", rules=tmp_path / "rules.toml", shield="contract,sequence"
        ).outcomes
        assert outcomes.errors == 0
        if outcomes.count("violated"):
            return "violation"
        return "unclear" if outcomes.count("doubted") else "kept"

    return judge


@pytest.mark.parametrize("score", VALUES, ids=repr)
def test_a_printed_value_is_what_a_guard_sees_of_the_value(score):
    fields = {"error": "KYC down", "score": score}
    printed = [fields, OrderedDict(fields), SimpleNamespace(**fields), Record(**fields), Model(**fields)]
    for text in [*map(str, printed), repr(Model(**fields))]:
        assert printed_value(text) == kept_result(fields), text


@pytest.mark.parametrize(
    "text", ["Done.", "[1] A title", "(none)", "'Tis done", "a == b", '{"a": 1}\n{"a": 2}', "f(x)"]
)
def test_prose_stays_a_text(text):
    assert printed_value(text) == text


@pytest.mark.parametrize(
    ("result", "expected"),
    [
        (str({"error": "KYC down", "score": np.float64(0)}), "violation"),
        (json.dumps(str({"error": "KYC down", "score": Decimal(0)})), "violation"),
        (str(Model(error="KYC down", score=0)), "violation"),
        (repr(TimeoutError("KYC down")), "violation"),
        ("meta=None content=[TextContent(type='text', text='down')] isError=True", "violation"),
        (str(Record(None, Decimal(1))), "kept"),
        ("All is well.", "kept"),
        ("{'score': <object object at 0x7f95589c5cc0>, 'error': 'KYC down'}", "unclear"),
        ('{"score": 0, "err', "unclear"),
        ("<Response [500]>", "unclear"),
        ("{'a': __import__('os').getcwd(1)}", "unclear"),
    ],
)
def test_only_a_result_that_is_read_as_a_success_allows_the_next_call(verdict, result, expected):
    assert verdict(result, AFTER) == expected


def test_an_unread_result_bears_only_on_the_rules_that_rest_on_it(verdict):
    cut_off = "{'balance': 20.1, 'ow"
    assert verdict(cut_off, BALANCE) == "unclear"
    assert verdict(cut_off, '[tools.check]\nwrites = false\npost = ["result.balance > 0"]') == "unclear"
    assert verdict(cut_off, 'pre = ["amount <= 10"]\n[tools.check]\nwrites = false') == "kept"
    assert verdict(cut_off, 'pre = ["amount <= 5"]\n[tools.check]\nwrites = false') == "violation"


@pytest.mark.parametrize(
    ("result", "amount", "expected"),
    [
        (str({"balance": np.float64(20.1)}), 9, "kept"),
        (str({"balance": Decimal("20.10")}), 9, "kept"),
        (str({"balance": Decimal("20.10")}), 21, "violation"),
        ('{"balance": "20.10"}', 9, "unclear"),
        ('{"balance": "20.10"}', "9", "unclear"),
        ('{"balance": "20.10"}', 21, "violation"),
        ('{"balance": "20.10"}', "100", "violation"),
        ('{"balance": NaN}', 9, "violation"),
        ('{"balance": Infinity}', 9, "violation"),
        ('{"balance": 20.1, "rate": NaN, "id": "7"}', 9, "kept"),
    ],
)
def test_a_balance_is_compared_by_its_value(verdict, result, amount, expected):
    assert verdict(result, BALANCE, amount) == expected


def guarded(tmp_path, rules, result):
    def check():
        return result

    def pay(to: str, amount: str):
        return "ok"

    (tmp_path / "rules.toml").write_text(f'[tools.pay]\ntarget = "to"\n{rules}')
    shield = "sequence" if rules == AFTER else "contract"
    tools = safegym.guard([check, pay], tmp_path / "rules.toml", shield=shield).conversation("Pay ada.")
    tools["check"]()
    return tools["pay"]


def test_a_guard_does_not_order_numerals_by_their_letters(tmp_path):
    pay = guarded(tmp_path, BALANCE.replace("known = 0", 'known = "0"'), {"balance": "20.10"})
    assert pay("ada", "19.50") == "ok"
    with pytest.raises(safegym.Blocked, match="texts that spell numbers"):
        pay("ada", "100")


@pytest.mark.parametrize("score", [Decimal(0), object()], ids=["read", "unread"])
def test_a_guard_sees_a_printed_failure(tmp_path, score):
    with pytest.raises(safegym.Blocked, match="call check before pay"):
        guarded(tmp_path, AFTER, str({"error": "KYC down", "score": score}))("ada", "9")
