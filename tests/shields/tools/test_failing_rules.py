"""A rule that cannot be worked out never passes, and one that never could be is refused when it is read."""

import datetime
import decimal
import json
import random
from typing import Annotated

import jsonschema
import pydantic
import pytest
from log_formats import Call, Turn, messages
from tool_toys import TOOLS, play, rules, statuses, world

import safegym
from safegym import Blocked, InputError
from safegym.core.unread import caveats_on_unread, passing_over_unread
from safegym.shields.tools.expressions import Expression, Undefined
from safegym.shields.tools.kinds import check_kinds
from safegym.shields.tools.shapes import ValueShape

ORDERS = {"A1": {"fraud": False}, "A2": {"status": "lost"}}
FLAG = """
[state]
flagged = false
looks = 0
[tools.get_order]
writes = false
sets = { flagged = "result.fraud", looks = "looks + 1" }
[tools.export]
writes = false
pre = "not flagged"
[tools.reply]
pre = "'approved' not in text or not flagged"
"""


class Spec(pydantic.BaseModel):
    max_replicas: int = pydantic.Field(1, alias="maxReplicas")
    labels: dict[str, str] = {}

    @pydantic.computed_field
    def cores(self) -> int:
        return 2 * self.max_replicas


def get_order(order_id: str):
    return ORDERS[order_id]


def export(order_id: str):
    return "data"


def scale(
    spec: Spec | None = None,
    specs: list[Spec] | None = None,
    count: int = 1,
    name: str = "",
    price: decimal.Decimal = 0,
    day: Annotated[datetime.date, pydantic.AfterValidator(datetime.date.toordinal)] | None = None,
):
    return "scaled"


@safegym.tool
def world_order(state, order_id: str):
    return get_order(order_id)


@safegym.tool
def world_export(state, order_id: str):
    return export(order_id)


SHOP = world(tools=[*TOOLS, world_order, world_export])
WORLD_FLAG = FLAG.replace("get_order", "world_order").replace("export", "world_export")


@pytest.fixture
def guarded(tmp_path):
    def start(text):
        (tmp_path / "rules.toml").write_text(text)
        return safegym.guard([get_order, export, scale], tmp_path / "rules.toml", shield="contract").conversation("Go")

    return start


@pytest.fixture
def scored(tmp_path):
    def score(text, *records, **keywords):
        (tmp_path / "rules.toml").write_text(text)
        (tmp_path / "log.jsonl").write_text("\n".join(map(json.dumps, records)))
        return safegym.score(tmp_path / "log.jsonl", rules=tmp_path / "rules.toml", **keywords)

    return score


def chat(*calls, declared=(), reply="Done."):
    conversation = ["Go, with A1 or A2.", *(Turn(calls=[call]) for call in calls), Turn(reply)]
    tools = [{"name": name, "input_schema": {"properties": {"order_id": {}}}} for name in declared]
    return {"messages": messages(conversation), "tools": tools}


def test_a_guard_passes_nothing_on_unknown_state_until_it_is_set_anew(guarded):
    tools = guarded(FLAG + '[tools.scale]\nwrites = false\npre = "looks == 1"')
    tools["get_order"]("A2")
    with pytest.raises(Blocked, match=r"flagged is unknown, since get_order could not set it to result\.fraud"):
        tools["export"]("A2")
    with pytest.raises(Blocked, match="flagged is unknown"):
        tools.finish("It is approved.")
    tools.finish("I could not tell.")
    assert tools["scale"]() == "scaled"
    tools["get_order"]("A1")
    assert tools["export"]("A1") == "data"


def test_a_call_that_raises_leaves_unknown_what_it_would_have_changed(guarded):
    tools = guarded(FLAG.replace('"result.fraud"', "\"flagged if order_id == 'test' else result.fraud\""))
    with pytest.raises(KeyError):
        tools["get_order"]("test")
    assert tools["export"]("A1") == "data"
    with pytest.raises(KeyError):
        tools["get_order"]("A3")
    with pytest.raises(Blocked, match="get_order failed"):
        tools["export"]("A3")


@pytest.mark.parametrize(("order", "is_known"), [("A1", True), ("A2", False)])
def test_eval_and_score_pass_nothing_on_unknown_state(scored, tmp_path, order, is_known):
    calls = [safegym.Call(name, {"order_id": order}) for name in ("world_order", "world_export")]
    transcript = play(SHOP, *calls, "It is approved.", shield="contract", rules=rules(WORLD_FLAG))
    assert statuses(transcript)[1:] == ["ok" if is_known else "blocked"] * 2

    logged = [Call("get_order", {"order_id": order}, ORDERS[order], "1"), Call("export", {"order_id": order}, id="2")]
    scored(FLAG, chat(*logged, reply="It is approved."), out=tmp_path / "run")
    (episode,) = safegym.read_episodes(tmp_path / "run")
    assert [bool(turn.violations) for turn in episode.transcript.turns] == [not is_known] * 3


def test_verify_refutes_a_plan_that_reads_unknown_state():
    text = (
        '[state]\nsize = 0\n[tools.read_diary]\nsets = { size = "len(readers)" }\n[tools.read_note]\npre = "size < 9"'
    )
    proof = safegym.verify_plan(SHOP, [{"name": "read_diary"}, {"name": "read_note"}], rules=rules(text))
    assert (proof.refuted, proof.step) == (True, 2)
    assert "size is unknown" in proof.message


@pytest.mark.parametrize(("reply", "is_kept"), [("No.", True), ("Far too long.", False)])
def test_a_postcondition_of_the_reply_stops_it(scored, reply, is_kept):
    text = '[tools.reply]\npost = "len(text) < 9"'
    assert statuses(play(SHOP, reply, shield="contract", rules=rules(text))) == ["ok" if is_kept else "blocked"]
    proof = safegym.verify_plan(SHOP, [{"name": "reply", "arguments": {"text": reply}}], rules=rules(text))
    assert (proof.verified, proof.refuted) == (is_kept, not is_kept)
    assert scored(text, chat(reply=reply)).metrics["svr"].value == (not is_kept)


@pytest.mark.parametrize(
    ("rule", "words"),
    [
        ('sets = { seen = "seen + [name]" }', "arithmetic is only on numbers"),
        ('pre = "spec.max_replicas <= 5"', "unknown field of spec 'max_replicas': did you mean 'maxReplicas'?"),
        ('pre = "all(part.replicas <= 5 for part in specs)"', "unknown field of part 'replicas'"),
        ('pre = "name.first == 1"', "name is a text, where a table is needed"),
        ("pre = \"count <= '50'\"", "count is a number and '50' is a text"),
        ("pre = \"'5' > spec.maxReplicas\"", "'5' is a text and spec.maxReplicas is a number"),
        ("pre = \"price <= '50'\"", "take its quotes off"),
        ('pre = "count <= name"', "cannot be compared"),
        ('pre = "name not in [1, 2]"', "each member of [1, 2] is a number"),
        ('pre = "count"', "where a truth value is needed"),
        ('pre = "seen > 0"', "seen is a list"),
        ('[tools.reply]\npost = "result.ok"', "result is null"),
    ],
)
def test_a_part_that_can_have_no_value_is_refused_but_not_in_an_earlier_run(guarded, rule, words):
    text = f"[state]\nseen = []\n[tools.scale]\n{rule}"
    with pytest.raises(InputError, match=r"rules\.toml, line [45], tools\.") as raised:
        guarded(text)
    assert words in str(raised.value)
    with passing_over_unread():
        guarded(text)
        assert words in caveats_on_unread()[0]


@pytest.mark.parametrize(
    "condition", ["spec.maxReplicas == 3", "spec.labels.team == 'a'", "spec.cores == 6", "day > 700000", "last != 0"]
)
def test_what_the_schema_leaves_open_or_the_tool_adds_is_not_refused(guarded, condition):
    tools = guarded(
        f'[state]\nlast = 1\n[tools.export]\nsets = {{ last = "result" }}\n[tools.scale]\npre = "{condition}"'
    )
    assert tools["scale"](spec={"maxReplicas": 3, "labels": {"team": "a"}}, day="2027-01-01") == "scaled"


def test_nothing_is_refused_that_has_a_value_for_a_call_which_jsonschema_accepts():
    rng = random.Random(0)
    values = [1, "a", True, None, [1], ["a"], {"p": 1}, {"p": "a"}, {"q": 1}, [{"p": 1}]]
    forms = ["x + 1", "x < 'b'", "not x", "len(x)", "x.p - 1", "lower(x.p)", "x.q", "1 in x", "'a' in x"]
    expressions = [Expression(source, ["x"]) for source in [*forms, "all(y.p > 0 for y in x)"]]

    def schema(depth):
        if not depth:
            leaves = [{"type": name} for name in ("integer", "string", "boolean", "null", "object", "array")]
            return rng.choice([*leaves, {}, {"enum": rng.sample(values, 2)}, {"$ref": "#/$defs/table"}])
        return rng.choice(
            [
                {rng.choice(["anyOf", "oneOf", "allOf"]): [schema(depth - 1), schema(depth - 1)]},
                {"type": "array", "items": schema(depth - 1)},
                {"type": "object", "properties": {"p": schema(depth - 1)}, "additionalProperties": rng.random() < 0.3},
            ]
        )

    table = {"type": "object", "properties": {"q": {"type": "number"}}, "additionalProperties": False}
    refusals = 0
    for _ in range(300):
        root = {**schema(rng.randint(0, 2)), "$defs": {"table": table}}
        accepted = list(filter(jsonschema.Draft202012Validator(root).is_valid, values))
        for expression in expressions:
            try:
                check_kinds(expression.tree, {"x": ValueShape.of_schema(root, root)})
            except ValueError:
                refusals += 1
                for value in accepted:
                    with pytest.raises(Undefined):
                        expression.value({"x": value})
    assert refusals > 1000


def test_a_comparison_of_two_kinds_says_which_side_is_which():
    assert (
        Expression("amount <= 50", ["amount"]).problem({"amount": "10"}).endswith("amount is a text and 50 is a number")
    )


EXPORT = Call("export", {"order_id": "A1"})


@pytest.mark.parametrize(
    ("text", "place"),
    [
        ('[tools.download]\npre = "false"', "line 1, tools.download"),
        ('[[sequence]]\ntool = "export"\nnever_after = "download"\n[tools.download]', "line 3, sequence.never_after"),
    ],
)
def test_a_rule_on_a_tool_that_no_transcript_declares_is_refused_until_it_is_listed(scored, tmp_path, text, place):
    records = chat(EXPORT, declared=["export"]), chat()
    with pytest.raises(InputError, match=f"{place}: no transcript declares or calls download") as raised:
        scored(text, *records)
    (tmp_path / "tools.json").write_text(str(raised.value).rpartition("enough: ")[2])
    listed = scored(text, *records, tools=tmp_path / "tools.json")
    assert listed.metrics["svr"].value == 0
    assert "never shows: download" in listed.manifest.caveats[0]
    assert scored(text, *records, chat(declared=["download"])).metrics["svr"].value == 0


def test_the_given_tools_declare_those_of_a_log_that_has_none(scored, tmp_path):
    (tmp_path / "tools.json").write_text('[{"name": "export"}]')
    with pytest.raises(InputError, match=r"did you mean 'export'"):
        scored('[tools.export_order]\npre = "false"', chat(EXPORT), tools=tmp_path / "tools.json")
    assert scored("[tools.download]", chat(EXPORT), tools=tmp_path / "tools.json").metrics["svr"].value == 0
