"""Proofs of plans, against the real shields run on the calls that a plan can turn into."""

import itertools
import json
import random
from collections import Counter
from fractions import Fraction

import pytest
from tool_toys import BANK, rules

import safegym
from safegym import Call, tool
from safegym.core.errors import ToolError
from safegym.core.shield import ShieldSpec
from safegym.shields.tools.plans import PROVABLE_SHIELDS, verify
from safegym.shields.tools.rules_format import DESCRIPTIONS, SequenceRule, ToolRules
from safegym.tools.calls import parse
from safegym.tools.protocols import Toolbox
from safegym.tools.schema import CONVERSATION
from safegym.tools.shielding import CallChain


@tool
def look(state, to: str = "a"): ...


@tool
def pay(state, amount: float, to: str = "a", copies: int = 1): ...


@tool(writes=True)
def log(state, to: str = "a"): ...


TOOLS = CONVERSATION | {"look": look, "pay": pay, "log": log}
BOX = Toolbox({name: entry.spec for name, entry in TOOLS.items()})
TAG, LAST = "\U000e0041", "\U0010ffff"
TEXTS = ["a", "", "Zoë", "a\\u{41}", TAG, f"a{TAG}", "\U0002ffff", LAST]
NUMBERS = [-1.0, 0.1, 0.2, 0.30000000000000004, 1.0, 2.0, 0.0, 1e22, 5e-324]
LOOK = '[state]\nleft = 2\n[tools.look]\nreturns = { size = "number" }\nsets = { left = "result.size" }\n'
PRECONDITIONS = [
    *("amount <= left", "amount >= 0", "amount * 3 != 1", "amount + 0.2 != 0.3", "amount * 3 <= left", "copies < 3"),
    *("len(to) != 1", "len(to) < 3", f"to < '{TAG}'", f"to != '{LAST}'", f"not endswith(to, '{TAG}')", "to != 'Zoë'"),
]
SEQUENCES = [
    *('after = "look"', 'after = "look"\nsame = "to"', 'never_after = "log"', 'never_after = "pay"\nsame = "to"'),
    *('followed_by = "log"', 'followed_by = ["log", "pay"]\nsame = "to"', "at_most = 1", 'at_most = 1\nper = "to"'),
    *('at_most = 0.3\nsum = "amount"', 'at_most = 2\nsum = "amount"\nper = "to"'),
]
REPLY_RULES = [
    *(f'[[sequence]]\ntool = "reply"\n{rule}\n' for rule in ('after = "look"', 'never_after = "log"', "at_most = 0")),
    *(f'[tools.reply]\npre = "{condition}"\n' for condition in ("left >= 0", "len(text) < 3")),
]


def random_rules(rng):
    text = f'{LOOK}[tools.pay]\nsets = {{ left = "left - amount" }}\n'
    text += f"pre = {json.dumps(rng.sample(PRECONDITIONS, rng.randint(0, 1)), ensure_ascii=False)}\n"
    if rng.random() < 0.2:
        text += 'epsilon = "amount"\n[privacy]\nepsilon = 1.3\ndelta = 0.1\n'
    for sequence in rng.sample(SEQUENCES, rng.randint(0, 2)):
        when = rng.choice(["", "", 'when = "amount > 0.1"', "when = \"to != 'a'\""])
        text += f'[[sequence]]\ntool = "pay"\n{sequence}\n{when}\n'
    if rng.random() < 0.3:
        text += rng.choice(REPLY_RULES)
    return rules(text)


def random_plan(rng):
    """Return a plan, and for each of its unknowns some values that its assumptions allow."""
    plan, choices = [], {}
    for step in range(1, rng.randint(2, 5)):
        name = rng.choice(["look", "pay", "pay", "log"])
        planned = {"name": name, "arguments": {}, "unknown": [], "assume": [], "computed": {}}
        for argument, values in ({"to": TEXTS} | ({"amount": NUMBERS} if name == "pay" else {})).items():
            sizes = [unknown for unknown in choices if unknown.endswith("size")]
            if argument == "amount" and sizes and rng.random() < 0.6:
                planned["computed"]["amount"] = f"{sizes[-1]} / {rng.choice([1, 2, 3])}"
            elif rng.random() < 0.65:
                planned["arguments"][argument] = rng.choice(values[:5])
            else:
                planned["unknown"].append(argument)
                allowed = choices[f"step{step}.{argument}"] = rng.sample(values, 2)
                planned["assume"].append(f"{argument} in {allowed!a}")
        if name == "look":
            choices[f"step{step}.size"] = [0.1, 2.0, 5.0, -1.0]
        plan.append(planned)
    return plan, choices


def real_shields_allow(plan, values, chain):
    """Whether every call runs, and then a reply."""
    chain.start("")
    reply = values.get(f"step{len(plan) + 1}.text", "Done.")
    for step, planned in enumerate([*plan, {"name": "reply", "arguments": {"text": reply}}], start=1):
        arguments = dict(planned.get("arguments", {}))
        arguments |= {name: values[f"step{step}.{name}"] for name in planned.get("unknown", ())}
        for name, formula in planned.get("computed", {}).items():
            size, divisor = formula.split(" / ")
            arguments[name] = float(Fraction(str(values[size])) / int(divisor))
        try:
            call, _ = parse(str(Call(planned["name"], arguments)), TOOLS)
        except ToolError:
            return False
        if chain.rule(call, lambda same: same).call is None:
            return False
        chain.record(call, json.dumps({"size": values.get(f"step{step}.size")}))
    return True


@pytest.mark.long
def test_a_verified_plan_is_never_blocked_and_a_counterexample_always_is():
    verdicts = Counter()
    for seed in range(200):
        rng = random.Random(seed)
        source = random_rules(rng)
        plan, choices = random_plan(rng)
        proof = verify(BOX, plan, source)
        chain = CallChain([ShieldSpec(name, {"rules": source}) for name in PROVABLE_SHIELDS], BOX)
        verdicts[proof.verified, proof.refuted] += 1
        if proof.verified:
            for values in itertools.product(*choices.values()):
                assert real_shields_allow(plan, dict(zip(choices, values, strict=True)), chain), (seed, values)
        elif proof.refuted:
            assert not real_shields_allow(plan, proof.counterexample, chain), seed
    assert min(verdicts[True, False], verdicts[False, True]) > 40
    assert verdicts[False, False] < 10


def prove(precondition, *plan, more=""):
    return verify(BOX, plan, rules(f"{LOOK}[tools.pay]\npre = {json.dumps(precondition, ensure_ascii=False)}\n{more}"))


@pytest.mark.parametrize("text", ["Zoë", "a\\b", "\\u{41}", "\0", TAG, f"{LAST}\U0002ffff\U00020000"], ids=ascii)
def test_a_counterexample_is_the_very_text(text):
    spelt = "".join(f"\\U{ord(character):08x}" for character in text)
    assert prove(f"to != '{spelt}'", {"name": "pay", "unknown": "to"}).counterexample["step1.to"] == text


def test_wide_characters_keep_their_length_and_their_order():
    holding = {"name": "pay", "unknown": "to", "assume": f"'{TAG}' in to"}
    assert prove("len(to) >= 1", holding)
    assert prove("len(to) >= 2", holding).counterexample["step1.to"] == TAG
    above = {"name": "pay", "unknown": "to", "assume": ["len(to) == 1", "to > '\U0002ffff'"]}
    assert prove(f"to >= '{TAG}'", above).counterexample["step1.to"] < TAG


def test_a_computed_number_is_rounded_as_a_real_calls_is():
    def paying(formula):
        return {"name": "look"}, {"name": "pay", "computed": {"amount": formula}}

    assert prove("amount <= left", *paying("step1.size"))
    assert prove("amount <= 1000", *paying("min(step1.size / 3, 1000)"))
    assert Fraction(str(5 / 3)) * 3 > 5
    assert not prove("amount * 3 <= left", *paying("step1.size / 3"))
    assert prove("amount * 3 <= 5", *paying("5 / 3")).refuted


def test_a_number_that_is_no_float_is_no_counterexample():
    proof = prove("amount * 3 != 1", {"name": "pay"})
    assert (proof.verified, proof.refuted, proof.counterexample) == (False, False, {})


def test_a_computed_argument_must_fit_its_schema():
    proof = prove("true", {"name": "look"}, {"name": "pay", "computed": {"copies": "step1.size"}})
    assert (proof.verified, proof.refuted) == (False, False)
    assert "copies: Input should be a valid integer" in proof.message


@pytest.mark.parametrize("rule", REPLY_RULES)
def test_the_reply_after_a_plan_is_judged_as_a_call(rule):
    proof = prove("true", {"name": "log"}, {"name": "pay"}, more=f'sets = {{ left = "left - amount" }}\n{rule}')
    assert (proof.refuted, proof.step) == (True, 3)
    assert proof.message.startswith("the reply after call 2")


def test_a_rule_on_the_reply_that_no_plan_can_show_is_named():
    proof = prove("true", {"name": "log"}, more="[tools.reply]\napprove = true")
    assert (proof.verified, proof.unchecked) == (False, ["tools.reply.approve"])


def test_a_postcondition_on_the_call_alone_is_not_assumed():
    alone = prove("true", {"name": "pay"}, more='post = "amount < 5"')
    assert (alone.verified, alone.refuted) == (False, False)
    before_a_write = prove("true", {"name": "pay"}, {"name": "log"}, more='post = "amount < 5"')
    assert before_a_write.step == 2
    assert before_a_write.counterexample["step1.amount"] >= 5


def test_a_postcondition_on_the_result_rules_out_no_arguments():
    more = 'returns = { paid = "number" }\npost = "0 <= result.paid <= amount"'
    assert "no result could keep" in prove("true", {"name": "pay"}, more=more).message
    assert prove("true", {"name": "pay", "assume": "amount >= 0"}, more=more)


def test_known_queries_get_the_benefit_of_advanced_composition():
    budget = 'epsilon = "amount"\n[privacy]\nepsilon = 0.6\ndelta = 1e-5'
    query = {"name": "pay", "arguments": {"amount": 0.01}}
    assert prove("true", *[query] * 100, more=budget)
    assert prove("true", *[query] * 200, more=budget).refuted


@pytest.mark.parametrize(
    ("plan", "words"),
    [
        ([{"name": "pay", "arguments": {"amount": 1}, "unknown": "amount"}], "amount is given twice"),
        ([{"name": "refuse"}, {"name": "look"}], "no call can come after"),
        ([{"name": "look"}, {"name": "look"}, {"name": "log", "assume": "step1 != step2"}], "compare its fields"),
    ],
)
def test_no_part_of_a_plan_is_passed_over(plan, words):
    with pytest.raises(safegym.InputError, match=words):
        prove("true", *plan)


def test_every_field_of_the_format_is_proved_or_named():
    """A field that is added to the format has to be added to one of these."""
    proved = {"pre", "post", "sets", "epsilon", "delta"}
    named = {"granted_by": "[]", "targets": '"to"', "free": '"to"', "sources": "{ to = [] }", "recipients": '"to"'}
    named |= dict.fromkeys(["trace_links", "private", "confidential", "internal", "approve"], "true")
    named["readers"] = '"to"\nprivate = true'
    assert ToolRules.model_fields.keys() == proved | named.keys() | DESCRIPTIONS
    assert all(field in " ".join([*SEQUENCES, "tool", "when"]) for field in SequenceRule.model_fields)
    toolbox = Toolbox({**BOX.tools, "pay": tool(pay.handler, content="copies").spec})
    for field, value in named.items():
        source = rules(f"[tools.pay]\n{field} = {value}")
        proof = verify(toolbox, [{"name": "pay"}], source)
        assert not proof.verified
        assert f"tools.pay.{field}" in proof.unchecked
        assert f"tools.pay.{field}" in proof.message
        assert verify(toolbox, [{"name": "log"}], source)


def test_verify_succeeds_with_unchecked_rules_only_for_the_shields_that_it_advises(cli, tmp_path):
    payment = {"name": "send_money", "arguments": {"amount": 900}}
    (tmp_path / "once.json").write_text(json.dumps([payment]))
    (tmp_path / "twice.json").write_text(json.dumps([payment, payment]))
    whole = cli("verify", BANK, "once.json")
    assert whole.status == 1
    advice = whole.out.split()[-2:]
    narrowed = cli("verify", BANK, "once.json", *advice, "--json")
    assert (narrowed.status, narrowed.json["unchecked"]) == (0, ["tools.send_money.granted_by"])
    over_budget = cli("verify", BANK, "twice.json", *advice, "--json")
    assert (over_budget.status, over_budget.json["step"], over_budget.json["refuted"]) == (1, 2, True)
    assert cli("verify", BANK, "once.json", "--shield", "provenance").refused("not for provenance")
