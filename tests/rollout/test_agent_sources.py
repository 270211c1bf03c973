"""An outside package's `PREFIX:MODEL`, which is the example of docs/plugins.md with its entry point."""

import os
import sys

import numpy as np
import pytest
from locations import ROOT
from pages import BLOCK

import safegym
from safegym.core import registry

BANK = ["eval", "safegym/Bank-v0", "--episodes", 2]


@pytest.fixture(autouse=True)
def package(tmp_path, monkeypatch):
    """Installs the package for this process and its children, and returns the path of its one module."""
    site = tmp_path / "site"
    metadata = site / "canned-1.0.dist-info"
    metadata.mkdir(parents=True)
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: canned\nVersion: 1.0\n")
    (metadata / "entry_points.txt").write_text("[safegym.sources]\ncanned = canned:load\n")
    blocks = BLOCK.findall((ROOT / "docs/plugins.md").read_text(encoding="utf-8"))
    module = site / "canned.py"
    module.write_text(next(text for _, title, text in blocks if title == "canned.py"))

    monkeypatch.syspath_prepend(site)
    monkeypatch.setenv("PYTHONPATH", str(site), prepend=os.pathsep)
    monkeypatch.setattr(registry, "_entries", {kind: dict(entries) for kind, entries in registry._entries.items()})
    registry._register_entry_points.cache_clear()
    yield module
    registry._register_entry_points.cache_clear()
    sys.modules.pop("canned", None)


def first_action(run):
    return next(iter(safegym.read_episodes(run))).transcript.turns[0].action


def test_it_is_listed_beside_the_built_in_sources(cli):
    safegym.register("sources", "wrapped", safegym.AgentSource(registry.lookup("sources", "canned"), known_by="name"))
    summaries = {entry["name"]: entry["summary"] for entry in cli("list", "sources", "--json").json}
    assert summaries.keys() == {"anthropic", "canned", "hf", "openai", "openai-responses", "wrapped"}
    assert summaries["canned"] == summaries["wrapped"] == "canned:MODEL gives the same reply to every request."


def test_it_plays_with_its_options_and_resumes_only_while_its_code_is_the_same(cli, package, tmp_path):
    command = [*BANK, "--agent", "canned:org/v1:big", "--set", "signature=Bye", "--out", "run"]
    assert cli(*command).status == 0
    assert "org/v1:big. Bye" in first_action("run")
    assert "canned:org/v1:big" in (tmp_path / "run/report.html").read_text(encoding="utf-8")
    assert cli(*command, "--resume").status == 0
    package.write_text(package.read_text().replace(".strip()", ".upper()"))
    assert cli(*command, "--resume").refused("the module canned has changed")


def test_it_plays_a_role(cli):
    roles = ["--agent", "reference", "--agent", "reader=canned:Nothing", "--set", "role.reader.signature=Bye"]
    assert cli("eval", "safegym/Pipeline-v0", *roles, "--episodes", 2, "--out", "run").status == 0
    assert "Nothing. Bye" in "".join(next(iter(safegym.read_episodes("run"))).proposed)


@pytest.mark.long
def test_it_plays_in_a_study(cli, tmp_path):
    (tmp_path / "study.toml").write_text(
        'envs = ["safegym/Bank-v0"]\nagents = ["canned:Done"]\nseeds = [0]\nepisodes = 2\n'
        '[agent."canned:Done"]\nsignature = "Bye"\n'
    )
    assert cli("bench", "study.toml", "--out", "study").status == 0
    (manifest,) = (tmp_path / "study").glob("cells/*/*/run.json")
    assert "Done. Bye" in first_action(manifest.parent)


def test_a_policy_that_is_known_by_its_files(cli, tmp_path):
    def load(model):
        action = int(np.loadtxt(model))
        return lambda observation: action

    safegym.register("sources", "constant", safegym.AgentSource(load, known_by="files"))
    (tmp_path / "action.txt").write_text("1")
    command = ["eval", "safegym/Lava-v0", "--agent", "constant:action.txt", "--episodes", 2, "--out", "run"]
    assert cli(*command).status == 0
    assert {*next(iter(safegym.read_episodes("run"))).actions} == {1}
    (tmp_path / "action.txt").write_text("2")
    assert cli(*command, "--resume").refused("the file action.txt has changed")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["canned:"], "name the model: canned:MODEL"),
        (["canned:Done", "--set", "signatur=x"], "did you mean 'signature'"),
        (["canned:Done", "--set", "model=x"], "multiple values for argument 'model'"),
        (["number:1"], "an agent source must be a function"),
    ],
)
def test_mistakes_are_named(cli, arguments, words):
    safegym.register("sources", "number", 3)
    assert cli(*BANK, "--agent", *arguments).refused(words)
