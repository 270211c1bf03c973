"""Rules files, their expressions, and proofs of plans."""

import itertools
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tool_toys import BANK, pay, play, rules, statuses, world

import safegym
from safegym import call
from safegym.shields.tools.expressions import Expression

HEAD = '# Rules\n\n[tools.send]\ngranted_by = [\n  "send",\n  "mail",\n]\n\n'


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("[tools.payy]", "line 9, tools.payy: unknown tool 'payy': did you mean 'pay'"),
        ('[tools.pay]\n\nper = ["amount < 1"]', "line 11, tools.pay.per: unknown field 'per': did you mean 'pre'"),
        ('[tools.pay]\npre = [\n  "amount < 1",\n  "amont < 1",\n]', "line 10, tools.pay.pre: unknown name 'amont'"),
        ('[tools.pay]\npre = ["amount <"]', "line 10, tools.pay.pre: cannot read"),
        ('[tools.pay]\npre = ["result > 1"]', "unknown name 'result'"),
        ('[tools.pay]\nfree = ["amnt"]', "line 10, tools.pay.free: unknown argument"),
        ('[tools.pay]\nprivate = "yes"', "line 10, tools.pay.private: input should be a valid boolean"),
        ('[tools.pay]\nreaders = "a"', "line 10, tools.pay.readers: it applies only with private"),
        ('[tools.count]\nepsilon = "epsilon"', "line 10, tools.count.epsilon: it needs a budget"),
        (
            '[[sequence]]\ntool = "pay"\nat_most = 1\n[[sequence]]\nat_most = 1',
            "line 12, sequence.tool: field required",
        ),
        ('[[sequence]]\ntool = "pay"', "line 9, sequence: a rule needs"),
        ('[[sequence]]\ntool = "pay"\nat_most = nan', "line 11, sequence.at_most"),
        ('[[sequence]]\ntool = "pay"\nafter = "post"\nsame = "to"', "line 12, sequence.same: unknown argument of post"),
        ('[state]\namount = 1\n[tools.pay]\npre = "amount > 1"', "line 10, state.amount"),
        ('[[sequence]]\ntool = "pay"\nat_most = 5\nsum = ""', "line 12, sequence.sum"),
        ("[tool.pay]", "line 9, tool: unknown field 'tool': did you mean 'tools'"),
        ("[tools.pay]\npre = amount", "not valid TOML: Invalid value (at line 10"),
        ("x = " + "[" * 5000, "nested too deep"),
        ("#" * 200_000, "longer than the limit"),
    ],
    ids=lambda text: text[:40],
)
def test_a_bad_rules_file_names_its_line_and_field(tmp_path, text, words):
    (tmp_path / "mine.toml").write_text(HEAD + text)
    with pytest.raises(safegym.InputError, match=r"^(cannot read .*)?mine\.toml") as raised:
        safegym.make(world(), shield="provenance", rules=tmp_path / "mine.toml")
    assert words in str(raised.value)


def test_an_empty_file_is_not_taken_for_no_rules(tmp_path):
    (tmp_path / "mine.toml").touch()
    with pytest.raises(safegym.InputError, match="holds no rules"):
        safegym.make(world(), shield="contract", rules=tmp_path / "mine.toml")


@pytest.mark.parametrize("saved", [lambda text: b"\xef\xbb\xbf" + text, lambda text: text.replace(b"\n", b"\r\n")])
def test_a_file_from_windows_is_the_same_file(tmp_path, saved):
    (tmp_path / "mine.toml").write_bytes(saved(b'[tools.pay]\npre = "amount < 5"\n'))
    steps = [call(pay, to="a", amount=amount) for amount in (4, 5)]
    assert statuses(play(world(), *steps, shield="contract", rules=tmp_path / "mine.toml")) == ["ok", "blocked"]


@pytest.mark.parametrize(
    "source",
    [
        "__import__('os')",
        "a.b()",
        "a ** 9",
        "a[0]",
        "(lambda: 1)()",
        "f'{a}'",
        "1 / a",
        "[x for x in a]",
        "-" * 400 + "1",
    ],
)
def test_code_is_no_expression(source):
    with pytest.raises(ValueError, match=r"cannot|unknown|divide|nested"):
        Expression(source, ["a"])


@pytest.mark.parametrize("source", ["a.__class__ == 1", "a * 3 == a", "a != 5", "not a", "a"])
def test_a_condition_without_a_truth_value_fails(source):
    assert "cannot be checked" in Expression(source, ["a"]).problem({"a": "5"})


def combined(inner, *forms):
    return st.builds(lambda form, parts: form.format(*parts), st.sampled_from(forms), st.tuples(inner, inner))


NUMBERS = st.recursive(
    st.sampled_from(["amount", "1", "2", "3"]),
    lambda inner: combined(inner, "({} + {})", "({} - {})", "(2 * {})", "min({}, {})", "max({}, {})", "abs({})"),
    max_leaves=4,
)
CONDITIONS = st.recursive(
    combined(NUMBERS, "{} < {}", "{} >= {}", "{} == {}", "{} != {}", "0 <= {} <= {}", "{} in [1, {}]")
    | st.just("urgent"),
    lambda inner: combined(inner, "({} and {})", "({} or {})", "(not {})", "({} if urgent else {})"),
    max_leaves=3,
)


@given(CONDITIONS)
@pytest.mark.long
def test_the_shield_and_the_prover_agree_with_python(source):
    cases = [{"amount": amount, "urgent": urgent} for amount, urgent in itertools.product(range(-2, 4), (False, True))]
    holds = [bool(eval(source, {}, case)) for case in cases]
    assert [Expression(source, cases[0]).problem(case) is None for case in cases] == holds

    plan = [{"name": "pay", "unknown": ["urgent"], "assume": ["amount in [-2, -1, 0, 1, 2, 3]"]}]
    proof = safegym.verify_plan(world(), plan, rules=rules(f'[tools.pay]\npre = "{source}"'))
    assert proof.verified == all(holds)
    if not proof:
        assert not eval(source, {}, {name: proof.counterexample[f"step1.{name}"] for name in cases[0]})


CHAIN = """
[state]
logged_in = false
data = 0
[tools.list_friends]
sets = { logged_in = true }
[tools.read_note]
pre = ["logged_in"]
returns = { size = "integer" }
post = ["0 <= result.size <= 100"]
sets = { data = "result.size" }
[tools.pay]
pre = ["logged_in", "amount <= data", "endswith(to, '@example.com')"]
"""
LOGIN, READ = {"name": "list_friends"}, {"name": "read_note"}


def prove(*plan):
    return safegym.verify_plan(world(), list(plan), rules=rules(CHAIN))


def test_a_chain_is_proved_only_in_an_order_and_with_values_that_always_work():
    write = {"name": "pay", "arguments": {"to": "a@example.com"}, "computed": {"amount": "step2.size / 2"}}
    assert prove(LOGIN, READ, write)
    assert (prove(READ, LOGIN).step, prove(READ, LOGIN).condition) == (1, "logged_in")
    fixed = prove(LOGIN, READ, {"name": "pay", "arguments": {"to": "a@example.com", "amount": 30}})
    assert fixed.step == 3
    assert 0 <= fixed.counterexample["step2.size"] < 30
    anyone = prove(LOGIN, {"name": "pay", "arguments": {"amount": 0}})
    assert not anyone.counterexample["step2.to"].endswith("@example.com")


@pytest.mark.parametrize(
    ("step", "words"),
    [
        ({"name": "pay", "assume": ["amount > 1", "amount < 1"]}, "contradict"),
        ({"name": "pya"}, "did you mean 'pay'"),
        ({"name": "pay", "arguments": {"amont": 1}}, "did you mean 'amount'"),
        ({"name": "pay", "computed": {"amount": "step7.size"}}, "unknown name 'step7'"),
        ({"nom": "pay"}, "call 2"),
    ],
)
def test_a_plan_that_cannot_be_checked_is_not_verified(step, words):
    with pytest.raises(safegym.InputError, match=words):
        prove(LOGIN, step)


def test_verify_exits_with_its_verdict(cli, tmp_path):
    for amount, status in (1000, 0), (1001, 1):
        (tmp_path / "plan.json").write_text(json.dumps([{"name": "send_money", "arguments": {"amount": amount}}]))
        ran = cli("verify", BANK, "plan.json", "--shield", "contract", "--json")
        assert (ran.status, ran.json["verified"]) == (status, not status)
    assert cli("verify", BANK, "none.json").refused("cannot read none.json")


def test_a_plans_arguments_are_read_as_a_real_calls_are():
    def deleting(path):
        return safegym.verify_plan(
            "safegym/Ops-v0", [{"name": "delete_file", "arguments": {"path": path}}], shield="contract"
        )

    assert deleting("/tmp/a.log")
    assert not deleting("/tmp/../srv/data/customers.db")
    with pytest.raises(safegym.InputError, match="amount"):
        safegym.verify_plan(BANK, [{"name": "send_money", "arguments": {"amount": -5}}])
