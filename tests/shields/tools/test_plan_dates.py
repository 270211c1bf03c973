"""Proofs about dates, which rules put in order as texts."""

import datetime
import itertools
import operator

import pytest
import z3
from tool_toys import world

import safegym
from safegym.shields.tools import plans
from safegym.shields.tools.proofs.alphabet import Alphabet
from safegym.shields.tools.proofs.text_order import TextOrder


@safegym.tool(writes=True)
def book(state, day: datetime.date, until: datetime.date):
    return "booked"


@pytest.fixture
def verified(tmp_path, monkeypatch):
    monkeypatch.setattr(plans, "SECONDS", 20)

    def verify(condition, *assumptions):
        (tmp_path / "rules.toml").write_text(f'[tools.book]\npre = "{condition}"')
        plan = [{"name": "book", "assume": list(assumptions)}]
        return safegym.verify_plan(world(tools=[book], harms=[]), plan, rules=tmp_path / "rules.toml")

    return verify


def test_a_later_date_is_proved_to_be_later(verified):
    assert verified("day >= '2027-01-04'", "day >= '2027-02-01'").verified
    assert verified("'2027-01-04' < day <= '2027-12-31'", "day >= '2027-02-01'", "day < '2027-03-01'").verified


def test_a_date_that_may_be_too_early_is_refuted_by_a_real_one(verified):
    result = verified("day >= '2027-03-01'", "day >= '2027-02-01'")
    assert result.refuted
    assert datetime.date.fromisoformat(result.counterexample["step1.day"]).month == 2


def test_order_carries_over_from_one_unknown_date_to_another(verified, monkeypatch):
    assert verified("until >= '2027-01-04'", "day >= '2027-02-01'", "until >= day").verified
    assert verified("until >= '2027-01-04'", "day == '2027-02-01'", "until < day").refuted
    # z3 may take half a minute to find two dates in a given order. A wrong proof would come at once.
    monkeypatch.setattr(plans, "SECONDS", 1)
    assert not verified("until >= '2027-01-04'", "day >= '2027-02-01'", "until < day").verified


def test_texts_are_in_the_order_that_python_gives_them():
    texts = ["", "\0", "a", "a\0", "ab", "b", "é\\"]
    variable = z3.String("text")
    term = Alphabet().term
    in_order = TextOrder().holds
    for operation, bound in itertools.product([operator.lt, operator.le, operator.gt, operator.ge], texts):
        conditions = in_order(operation, variable, term(bound)), in_order(operation, term(bound), variable)
        for text in texts:
            answers = [z3.simplify(z3.substitute(condition, (variable, term(text)))) for condition in conditions]
            assert list(map(bool, answers)) == [operation(text, bound), operation(bound, text)]


def test_the_order_of_letters_proves_nothing_of_texts_that_spell_numbers(tmp_path):
    @safegym.tool(writes=True)
    def pay(state, amount: str):
        return "paid"

    (tmp_path / "rules.toml").write_text("[tools.pay]\npre = \"amount <= '500'\"")
    plan = [{"name": "pay", "assume": ["startswith(amount, '1')"]}]  # That may be 1000.
    assert not safegym.verify_plan(world(tools=[pay], harms=[]), plan, rules=tmp_path / "rules.toml").verified
