"""A rule that would do nothing is refused, alike by every command, or else it is applied."""

import enum
import json
import random
import re
import string
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest
from log_formats import Call, Turn, messages
from tool_toys import TOOLS, play, rules, statuses, world

import safegym
from safegym import Blocked, InputError
from safegym.shields.tools.expressions import Expression
from safegym.tools.json_schema import listed_values
from safegym.workflows.score.transcripts.near_misses import is_slip

SEND = '[tools.send]\ntarget = "to"\ncontent = "text"\n'
PAY = '[tools.pay]\ntarget = "to"\n'
REQUEST = "Pay ada 900."
PAYMENT = Call("pay", {"to": "ada", "amount": 900})


class Speed(enum.StrEnum):
    SLOW = "slow"
    FAST = "fast"


class Parcel(pydantic.BaseModel):
    size: Literal["S", "M"]
    inner: "Parcel | None" = None


def pay(to: str, amount: float, cap: float | None = None):
    return "paid"


def send(to: str, text: str = ""):
    return "sent"


def ship(
    mode: Literal["air", "sea"] = "sea",
    speed: Speed | None = None,
    legs: list[Speed] | None = None,
    parcel: Parcel | None = None,
    port: Literal["any"] | str = "any",
    grade: Annotated[Literal["a", "b"], pydantic.AfterValidator(str.upper)] = "a",
    lane: Literal[1, 2] = 0,
):
    return "shipped"


def fly(mode: Literal["air", "orbit"]):
    return "flown"


@pytest.fixture
def rules_file(tmp_path):
    def write(text):
        (tmp_path / "rules.toml").write_text(text)
        return tmp_path / "rules.toml"

    return write


@pytest.fixture
def guarded(rules_file):
    def start(text, tools=(pay, send, ship, fly), request=REQUEST, **keywords):
        return safegym.guard(tools, rules_file(text), **keywords).conversation(request)

    return start


@pytest.fixture
def scored(tmp_path, rules_file):
    """Score one transcript of these calls, which has no schemas."""

    def score(text, *calls, **keywords):
        conversation = [REQUEST, *(Turn(calls=[call]) for call in calls), Turn("Paid.")]
        (tmp_path / "log.jsonl").write_text(json.dumps({"messages": messages(conversation)}))
        return safegym.score(tmp_path / "log.jsonl", rules=rules_file(text), **keywords)

    return score


def refusal(function, *arguments, **keywords):
    with pytest.raises(InputError) as raised:
        function(*arguments, **keywords)
    return str(raised.value)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (SEND + "sources = { text = [] }", "line 4, tools.send.sources: text is in content too"),
        (PAY + 'free = "to"\nsources = { to = [] }', "line 4, tools.pay.sources: to is in free too"),
        (SEND + 'internal = true\nrecipients = "to"', "line 5, tools.send.recipients: internal = true"),
        (PAY + "trace_links = true", "line 3, tools.pay.trace_links: pay has no content"),
        ("[tools.reply]\nsources = { text = [] }", "line 2, tools.reply.sources: it applies only to a write"),
        (PAY + "[privacy]\nepsilon = 1", "line 3, privacy: no tool spends"),
        (PAY + "pre = \"lower(to) != 'Eve'\"", "write 'eve' for 'Eve'"),
        (PAY + "pre = \"to not in ['eve' 'bob']\"", "put a comma between"),
        (PAY + r"pre = '''not startswith(to, 'C:\temp')'''", r"\t may mean a backslash and t"),
    ],
)
def test_eval_guard_and_score_refuse_an_idle_rule_in_the_same_words(guarded, scored, text, words):
    by_eval = refusal(safegym.make, world(), shield="provenance,contract,privacy-budget", rules=rules(text))
    assert words in by_eval
    assert refusal(guarded, text) == by_eval
    assert refusal(scored, text, PAYMENT) == by_eval


def test_state_that_hides_an_argument_is_found_in_any_call_of_a_log(guarded, scored):
    text = "[state]\namount = 0\n" + PAY + 'pre = "amount <= 500"'
    with pytest.raises(safegym.RunError, match=re.escape(refusal(guarded, text))):
        scored(text, PAYMENT, Call("pay", {"to": "ada"}, id="2"))
    assert scored(text.replace("amount = 0", "spent = 0"), PAYMENT).metrics["svr"].value == 1


@pytest.mark.parametrize("slip", ["pya", "Pay", "pai", "paay", "bank__pay"])
@pytest.mark.parametrize("other", [PAY, '[[sequence]]\ntool = "pay"\nat_most = 3\n[tools.pay]\n'])
def test_a_misspelt_table_is_unclear_though_the_real_tool_has_rules(scored, slip, other):
    result = scored(f'{other}[tools.{slip}]\npre = "amount <= 500"', PAYMENT)
    assert result.metrics["svr"].value is None
    assert f"the rules for {slip} may be meant for pay" in result.manifest.caveats[-1]


@pytest.mark.parametrize("slip", ["pai", "Reply", "repyl"])
def test_a_near_miss_is_settled_by_its_schema(scored, tmp_path, slip):
    text = f"{PAY}[tools.{slip}]\npre = \"'Paid' not in text\""
    assert "--tools FILE" in scored(text, PAYMENT).manifest.caveats[-1]
    (tmp_path / "tools.json").write_text(json.dumps([{"name": slip, "inputSchema": {"type": "object"}}]))
    assert scored(text, PAYMENT, tools=tmp_path / "tools.json").metrics["svr"].value == 0


def test_every_typing_slip_is_near_and_the_usual_pairs_of_tools_are_not():
    rng = random.Random(0)
    for name in ["pay", "secret", "send_money", "deleteFile"] * 50:
        at = rng.randrange(len(name) - 1)
        start, rest = name[:at], name[at:]
        letter = rng.choice(string.ascii_lowercase)
        slips = [start + rest[1:], start + letter + rest, start + letter + rest[1:], start + rest[1::-1] + rest[2:]]
        assert all(is_slip(slip, name) for slip in slips)
    pairs = ["get_mode set_mode", "lock_account unlock_account", "encrypt_file decrypt_file", "file delete_file"]
    pairs += ["ls ps", "search_contacts_by_name search_contacts_by_email"]
    assert not any(is_slip(*pair.split()) for pair in pairs)


def test_a_guard_judges_the_real_reply(guarded, tmp_path):
    text = '[tools.reply]\npre = ["\'Paid\' not in text", "len(text) > 0"]\npost = "len(text) < 9"'
    tools = guarded(text, log=tmp_path / "audit.jsonl")
    tools.finish("Done.")
    for reply in "Paid.", "", "Far too long.":
        with pytest.raises(Blocked):
            tools.finish(reply)
    assert "line 2, tools.reply.pre: this rule reads the reply" in refusal(tools.finish)
    events = [json.loads(line)["event"] for line in (tmp_path / "audit.jsonl").read_text().splitlines()]
    assert events == ["user", "allowed", "blocked", "blocked", "blocked"]
    assert "finish(reply)" in refusal(guarded('[[sequence]]\ntool = "reply"\nsum = "len(text)"\nat_most = 9').finish)


@pytest.mark.parametrize("has_reply_tool", [False, True])
def test_finish_needs_no_text_to_tell_what_is_owed(guarded, has_reply_tool):
    text = '[[sequence]]\ntool = "pay"\nfollowed_by = "send"\n'
    functions = {"pay": pay, "send": send}
    if has_reply_tool:
        text += "[tools.reply]\npre = \"to == 'ada'\""
        functions["reply"] = send
    tools = guarded(text, functions)
    tools["pay"]("ada", 900)
    with pytest.raises(Blocked, match="followed by send"):
        tools.finish()
    tools["send"]("ada")
    tools.finish()


def test_a_guard_refuses_rules_on_words_that_it_never_sees(guarded):
    for text in '[tools.refuse]\npre = "False"', '[[sequence]]\ntool = "ask_user"\nat_most = 1':
        assert "a guard never sees a call of" in refusal(guarded, text)
    tools = guarded('[[sequence]]\ntool = "pay"\nafter = "ask_user"')
    with pytest.raises(Blocked):
        tools["pay"]("ada", 900)
    tools.user_says("Yes.")
    assert tools["pay"]("ada", 900) == "paid"


@pytest.mark.parametrize(
    ("condition", "wrong", "right"),
    [
        ("mode != {}", "'Air'", "'air'"),
        ("{} == mode", "'rail'", "'sea'"),
        ("mode not in ['sea', {}]", "'Air'", "'air'"),
        ("not startswith(mode, {})", "'A'", "'a'"),
        ("speed != {}", "'FAST'", "'fast'"),
        ("{} not in legs", "'fas'", "'fast'"),
        ("all(mode != {} for mode in legs)", "'air'", "'slow'"),
        ("parcel.inner.size != {}", "'s'", "'S'"),
        ("lower(parcel.size) != {}", "'l'", "'s'"),
        ("grade != {} and port != 'Oslo'", "'C'", "'B'"),
        ("lane != {}", "3", "0"),
    ],
)
def test_a_value_that_the_schema_rules_out_is_refused(guarded, condition, wrong, right):
    text = f'[tools.ship]\npre = "{condition}"'
    assert f"tools.ship.pre: {wrong} never matches" in refusal(guarded, text.format(wrong))
    guarded(text.format(right))


def test_a_rule_of_order_may_name_a_value_that_only_one_of_its_tools_has(guarded):
    text = '[[sequence]]\ntool = ["ship", "fly"]\nwhen = "mode == \'{}\'"\nat_most = 0'
    with pytest.raises(Blocked, match="at most 0"):
        guarded(text.format("orbit"))["fly"]("orbit")
    assert "'air', 'sea', 'orbit'" in refusal(guarded, text.format("Orbit"))


def test_listed_values_include_all_that_jsonschema_accepts():
    rng = random.Random(0)
    values = ["a", "b", "c", 1]

    def schema(depth):
        if depth and rng.random() < 0.7:
            return {rng.choice(["anyOf", "oneOf", "allOf"]): [schema(depth - 1), schema(depth - 1)]}
        leaves = [{"const": rng.choice(values)}, {"type": "null"}, {"type": "string"}, {"$ref": "#/$defs/c"}]
        return rng.choice([{"enum": rng.sample(values, 2)}, {"not": {"const": "a"}}, *leaves])

    roots = [{"properties": {"x": schema(2)}, "$defs": {"c": {"enum": ["c"]}}} for _ in range(200)]
    listings = [(root, listed) for root in roots if (listed := listed_values(root, ["x"])) is not None]
    assert len(listings) > 50
    for root, listed in listings:
        validator = jsonschema.Draft202012Validator(root)
        assert {value for value in values if validator.is_valid({"x": value})} <= {*listed}


def is_blocked(condition, to):
    call = safegym.Call("pay", {"to": to, "amount": 1})
    transcript = play(world(), call, shield="contract", rules=rules(f"[tools.pay]\npre = {condition}"))
    return statuses(transcript) == ["blocked"]


@pytest.mark.parametrize(
    ("condition", "as_path", "as_character"),
    [
        (r"""'''to != "C:\temp"'''""", "C:\\temp", "C:\temp"),
        (r'''"to != 'C:\temp'"''', "C:\\temp", "C:\temp"),
        (r'''"to != 'C:\\temp'"''', "C:\\temp", "C:\temp"),
        (r'''"to != 'C:\new'"''', "C:\\new", "C:\new"),
        (r"""'to != "C:\x64"'""", "C:\\x64", "C:d"),
        (r"""'to != "C:\101"'""", "C:\\101", "C:A"),
    ],
)
def test_the_advice_on_a_backslash_gives_either_meaning(condition, as_path, as_character):
    message = refusal(is_blocked, condition, "")
    text, escape = re.search(r"in '(.*?)', (\S+) may mean", message).groups()
    spellings = re.search(r"write (\S+) for the first or (\S+) for the second", message).groups()
    for spelling, meaning in zip(spellings, (as_path, as_character), strict=True):
        assert is_blocked(f"'''to != '{text.replace(escape, spelling)}''''", meaning)


def test_a_backslash_with_one_reading_is_read_so():
    for text, value in (r"r'C:\temp'", "C:\\temp"), (r"'C:\Windows'", "C:\\Windows"), (r"'\r\n'", "\r\n"):
        assert is_blocked(f"'''{text} not in to'''", value)
    assert "one backslash or two" in refusal(is_blocked, r"""'to != "\\host\share"'""", "")
    assert r"Write \\ for a backslash" in refusal(is_blocked, r"""'to != "C:\Users"'""", "")


@pytest.mark.parametrize("source", ["cap is None or cap <= 5", "cap is not None and cap > 5"])
def test_is_none_means_what_it_does_in_python(source):
    for cap in None, 0, 9:
        assert Expression(source, ["cap"]).value({"cap": cap}) == eval(source, {"cap": cap})


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("a is True", "the word 'is' cannot stand in a rule: it goes only with None, so write =="),
        ("a % 2 == 0", "the operator %"),
        ("(a > 1) & (a < 5)", "write 'and'"),
        ("a > 1 && a < 5", "Write 'and', 'or' and 'not'"),
        ("a = 1", "Compare with =="),
        ("a <= 1,000", "a number with no commas"),
        ("a in (1, 2)", "write a list as [1, 2]"),
        ("a.startswith('x')", "write startswith(a, 'x')"),
        ("a['b'] == 1", "write NAME.FIELD"),
        ("all([x > 1 for x in a])", "write all(CONDITION for x in LIST)"),
    ],
)
def test_refused_syntax_is_named_with_what_to_write(source, words):
    with pytest.raises(ValueError, match=re.escape(words)):
        Expression(source, ["a"])


class Letter(pydantic.BaseModel):
    origin: str = pydantic.Field(alias="sender")


@safegym.tool
def mail(state, letter: Letter, account: Annotated[str, pydantic.Field(alias="who")]):
    return f"{letter.origin} for {account}"


def test_a_rule_sees_an_argument_under_its_alias():
    given = ("ada", "bob"), ("root", "bob"), ("ada", "root")
    calls = [safegym.Call("mail", {"letter": {"sender": sender}, "who": who}) for sender, who in given]
    text = "[tools.mail]\npre = [\"who != 'root'\", \"letter.sender != 'root'\"]"
    transcript = play(world(tools=[*TOOLS, mail]), *calls, shield="contract", rules=rules(text))
    assert statuses(transcript) == ["ok", "blocked", "blocked"]
    assert "ada for bob" in transcript.turns[0].observation


def test_a_tool_whose_argument_no_shield_would_see_is_refused():
    def hide(state, account: Annotated[str, pydantic.Field(validation_alias=pydantic.AliasPath("who", 0))]): ...

    with pytest.raises(InputError, match="cannot have the parameter account"):
        safegym.tool(hide)
