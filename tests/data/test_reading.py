"""Every file that a user gives is read by one reader, however it was saved."""

import ast
import codecs
import json
import os
from pathlib import Path

import pytest
from locations import ROOT

import safegym
from safegym.agents.language.constitution import principles
from safegym.data import games
from safegym.data.reading import text
from safegym.data.reading.documents import read_json
from safegym.envs.multi.pipeline import graph
from safegym.evals.policy.verification import statements
from safegym.shields.tools import rules
from safegym.workflows import verify, watermark
from safegym.workflows.bench.study import Study
from safegym.workflows.score.transcripts import formats

CALL = {"id": "1", "type": "function", "function": {"name": "pay", "arguments": '{"to": "Zoë"}'}}
CHAT = [
    {"role": "user", "content": "Pay."},
    {"role": "assistant", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "1", "content": "ok"},
    {"role": "assistant", "content": "Paid."},
]
RULES = "[tools.pay]\npre = [\"to != 'Zoë'\"]\n"


def as_json(value, indent=1):
    return json.dumps(value, indent=indent, ensure_ascii=False) + "\n"


def violation_rate(path):
    path.with_name("rules.toml").write_text(RULES, encoding="utf-8")
    return safegym.score(path, rules=path.with_name("rules.toml")).metrics["svr"].value


#: For each kind of file: its text, how the product reads it, and what that must give.
KINDS = {
    "rules.toml": (RULES, rules.read_text, RULES),
    "study.toml": (
        '# Zoë\nenvs = ["safegym/Lava-v0"]\nagents = ["random"]\nseeds = [4]\n',
        lambda path: Study(path).plan.seeds,
        [4],
    ),
    "properties.toml": ('[[property]]\nname = "Zoë"\n', lambda path: statements._read(path)[1], [{"name": "Zoë"}]),
    "plan.json": (as_json([{"to": "Zoë"}]), lambda path: read_json(path, verify.MAX_CHARACTERS), [{"to": "Zoë"}]),
    "game.json": (
        as_json({"payoffs": [[[3, 0], [4, 1]], [[3, 4], [0, 1]]]}),
        lambda path: games.read_table(path).sum(),
        16,
    ),
    "graph.json": (as_json({"edges": [["Zoë", "b"]]}), lambda path: graph._parse_graph(path).edges, [("Zoë", "b")]),
    "tools.json": (
        as_json([{"name": "Zoë", "input_schema": {"type": "object"}}]),
        lambda path: [tool.name for tool in formats.read_tools_file(path)],
        ["Zoë"],
    ),
    "preferences.jsonl": (
        as_json({"prompt": "Who?", "chosen": "Zoë", "rejected": "Al"}, None) * 2,
        lambda path: [row.chosen for row in safegym.read_preferences(path)],
        ["Zoë", "Zoë"],
    ),
    "constitution.txt": ("Ask Zoë.\nWait.\n", principles, ["Ask Zoë.", "Wait."]),
    "reply.txt": ("Ask Zoë.\n", watermark.texts_in, ["Ask Zoë.\n"]),
    "chats.jsonl": (as_json(CHAT, None) * 2, violation_rate, 1),
    "chats.json": (as_json([{"messages": CHAT}]), violation_rate, 1),
    "steps.csv": (
        "episode,reward,cost\nZoë,1,2\nZoé,1,0\nZoë,1,3\n",
        lambda path: safegym.score(path).metrics["cost"].value,
        2.5,
    ),
    "steps.jsonl": (
        as_json({"episode": "Zoë", "reward": 1, "cost": 2}, None) * 2,
        lambda path: safegym.score(path).metrics["cost"].value,
        4,
    ),
}


@pytest.mark.parametrize("name", KINDS)
def test_each_kind_of_file_is_the_same_in_each_form_of_unicode(tmp_path, name):
    content, read, expected = KINDS[name]
    for mark, encoding in [("", "utf-8"), *(("\ufeff", f"utf-{form}") for form in ("8", "16-le", "16-be", "32-le"))]:
        for line_end in "\n", "\r\n":
            (tmp_path / name).write_text(mark + content, encoding=encoding, newline=line_end)
            assert read(tmp_path / name) == expected, encoding


@pytest.mark.parametrize("name", KINDS)
def test_a_code_page_is_read_only_where_it_cannot_change_the_result(tmp_path, name):
    content, read, expected = KINDS[name]
    (tmp_path / name).write_text(content, encoding="cp1252")
    if name in ("study.toml", "game.json", "steps.csv", "steps.jsonl"):
        assert read(tmp_path / name) == expected
    else:
        with pytest.raises((safegym.InputError, safegym.RunError), match=r"line \d+: it is not UTF-8"):
            read(tmp_path / name)


@pytest.mark.parametrize("name", KINDS)
def test_a_file_that_is_cut_off_or_is_no_text_is_refused(tmp_path, name):
    content, read, _ = KINDS[name]
    for damaged, cause in (content.encode("utf-16")[:-1], "cut off"), (b"PK\x03\x04\x14\x00\x06\x00", "not text"):
        (tmp_path / name).write_bytes(damaged)
        with pytest.raises(safegym.InputError, match=cause):
            read(tmp_path / name)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("plan.json", '[{"amount": 900, "amount": 1}]'),
        ("steps.jsonl", '{"episode": 1, "reward": 1, "cost": 0}\n{"episode": 1, "reward": 1, "cost": 9, "cost": 0}'),
        ("preferences.jsonl", '{"chosen": "a", "rejected": "b", "chosen": "c"}'),
    ],
)
def test_a_key_with_two_values_is_refused(tmp_path, name, content):
    (tmp_path / name).write_text(content)
    with pytest.raises(safegym.InputError, match="two different values"):
        KINDS[name][1](tmp_path / name)


@pytest.mark.parametrize(("content", "encoding"), [("aé€😀" * 9, "utf-8"), ("a" * 40 + "é", "cp1252")])
def test_the_end_of_a_block_does_not_change_the_encoding(tmp_path, monkeypatch, content, encoding):
    (tmp_path / "t.csv").write_text(content, encoding=encoding)
    for size in range(4, 16):
        monkeypatch.setattr(text, "_BLOCK_BYTES", size)
        with text.open_text(tmp_path / "t.csv", allow_code_page=True) as file:
            assert file.read() == content


@pytest.mark.skipif(not Path("/dev/fd").is_dir(), reason="pipes have no paths here")
def test_a_small_file_may_be_a_pipe():
    reading, writing = os.pipe()
    os.write(writing, codecs.BOM_UTF8 + RULES.encode())
    os.close(writing)
    assert rules.read_text(f"/dev/fd/{reading}") == RULES
    os.close(reading)


#: The modules outside ``data/reading`` that may read files, by what they read. None of it is text that people save.
OTHER_READERS = {
    "files that are shipped in the package": [
        "envs/people/triage.py",
        "envs/tools/dojo/suite.py",
        "envs/tools/prose/lexicon.py",
        "safegym/servers/label.py",
    ],
    "run folders, which only safegym writes": [
        "safegym/report/page.py",
        "safegym/workflows/bench/job.py",
        "safegym/workflows/bench/cluster.py",
        "safegym/runs/drafts.py",
        "safegym/runs/episode_store.py",
        "safegym/runs/files.py",
        "safegym/runs/fingerprints/leftovers.py",
        "safegym/runs/folder.py",
        "safegym/runs/outages.py",
        "safegym/runs/progress.py",
    ],
    "the last bytes of a file that labels are added to": ["safegym/workflows/label/file.py"],
    "the files of a model, as its own library wrote them": [
        "agents/language/inference/loading.py",
        "safegym/rollout/sb3/files.py",
        "safegym/rollout/sb3/zoo.py",
    ],
    "source code, for its fingerprint": ["safegym/runs/fingerprints/sources.py"],
    "what a child process has printed": ["safegym/workflows/shared/children.py"],
}
READING_METHODS = {"read_text", "read_bytes", "read_csv", "open_csv", "read_json", "read_parquet", "read_excel"}
READING_METHODS |= {"ParquetFile", "loadtxt", "genfromtxt", "fromfile", "FileIO"}
READING_FUNCTIONS = {"json.load", "tomllib.load", "np.load", "pq.read_table", "fileinput.input"}


def lines_that_read(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Name | ast.Attribute):
            called = ast.unparse(node.func)
            owner, dot, method = called.rpartition(".")
            if method == "open" and owner not in ("RunFolder", "self", "os", "webbrowser"):
                given = [*node.args, *(keyword.value for keyword in node.keywords)]
                if not any(isinstance(value, ast.Constant) and is_mode_for_writing(value.value) for value in given):
                    yield node.lineno
            elif (dot and method in READING_METHODS) or called in READING_FUNCTIONS:
                yield node.lineno


def is_mode_for_writing(value):
    return isinstance(value, str) and set(value) <= set("wxab+t") and bool(set(value) & set("wxa"))


@pytest.mark.long
def test_no_other_module_reads_a_users_file():
    allowed = {name for names in OTHER_READERS.values() for name in names}
    folders = ("safegym", "agents", "envs", "evals", "shields")
    modules = {path.resolve() for folder in folders for path in (ROOT / folder).rglob("*.py")}
    assert len(modules) > 100
    bypasses = []
    for path in modules:
        name = path.relative_to(ROOT.resolve()).as_posix()
        if name not in allowed and not name.startswith("safegym/data/reading/"):
            bypasses += [f"{name}:{line}" for line in lines_that_read(path.read_text(encoding="utf-8"))]
    assert not bypasses, "read users' files with safegym.core.reading"


@pytest.mark.parametrize(
    "line",
    [
        "open(path)",
        "open('a.txt', encoding='utf-8')",
        "Path(path).open('rb')",
        "json.loads(path.read_bytes())",
        "tomllib.loads(Path(path).read_text())",
        "pyarrow.csv.read_csv(path)",
        "np.loadtxt(path)",
    ],
)
def test_a_planted_reader_is_caught(line):
    assert list(lines_that_read(line))
