"""The examples in the README and the docs run, page by page, and their links lead somewhere."""

import os
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from locations import ROOT, SAMPLES
from pages import BLOCK

import safegym
from benchmarks import pairs
from safegym.core import registry
from safegym.workflows.shared import planning

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
#: The demo runs in test_packaging.py. These models and servers run in tests that provide them.
ELSEWHERE = re.compile(
    r"^safegym (demo|watermark)|(openai|responses|anthropic|assistant|hf):|--http|model.zip|runs/sft|runs/lm"
)
FEW_STEPS = 4096
#: The examples of these pages train agents, play many episodes, run studies or compile kernels of their own.
LONG_PAGES = {
    *("agentdojo", "alignment", "attacks", "choosing", "fairness", "federated", "games", "hardening", "metrics"),
    *("pipelines", "plugins", "privacy", "shields", "studies", "teams", "tool-worlds", "training"),
    *("your-own", "your-system"),
}
EXAMPLES = [pytest.param(page, marks=[pytest.mark.long] if page.stem in LONG_PAGES else []) for page in PAGES]
#: What a user who follows the changelog alters in the examples of the released docs.
UPGRADE_STEPS = {
    "docs/metrics.md": {'"cost<=1"': '"cost<=10"'},
    "docs/tool-shields.md": {
        "--shield contract,sequence": "--shield capability,contract,sequence,provenance,approval",
        "plan.json --rules teller.toml": "plan.json --rules teller.toml --shield contract,sequence",
        # The released plan can pass the limit of the file's [[sequence]], which is now proved too.
        '"assume": ["amount <= step1.balance / 2"]': '"assume": ["amount <= min(step1.balance / 2, 200)"]',
        '"computed": {"amount": "step1.balance / 2"}': '"assume": ["amount <= min(step1.balance / 2, 200)"]',
    },
}


def shortened(arguments):
    """A training takes a few steps. It is scored on a few episodes, as is an evaluation that nothing rests on."""
    if arguments[0] == "eval" and not {"--episodes", "--require", "--out"} & {*arguments}:
        return [*arguments, "--episodes", 20]
    if arguments[0] != "train":
        return arguments
    steps = FEW_STEPS
    if "--steps" in arguments:
        place = arguments.index("--steps")
        steps = min(int(float(arguments[place + 1])), FEW_STEPS)
        arguments = [*arguments[:place], *arguments[place + 2 :]]
    if "lp" in arguments:  # A solver takes no steps, and holds no episodes out.
        return arguments if "--episodes" in arguments else [*arguments, "--episodes", 4]
    return [*arguments, "--steps", steps, "--set", "held_out_episodes=4"]


@pytest.fixture(autouse=True)
def _few_further_episodes(monkeypatch):
    """A policy that is barely trained does nothing at no cost, and would be played at length to show that."""
    monkeypatch.setattr(planning, "MOST_SINGLE_STEPS", 10_000)
    monkeypatch.setattr(planning, "MOST_BATCHED_STEPS", 200_000)
    monkeypatch.setattr(planning, "_MOST_PILOT_EPISODES", 32)


@pytest.fixture
def _short_trainings(monkeypatch):
    """Shortens a call of `safegym.train` that asks for many steps, as `shortened` does a command."""
    train = safegym.train

    def train_briefly(*arguments, steps=None, config=None, **options):
        if steps is not None and steps > FEW_STEPS:
            steps = FEW_STEPS
            config = {"held_out_episodes": 4} | (config or {})
        return train(*arguments, steps=steps, config=config, **options)

    monkeypatch.setattr(safegym, "train", train_briefly)


@pytest.fixture
def run_examples(cli, tmp_path, monkeypatch, _short_trainings):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(registry, "_entries", {kind: dict(own) for kind, own in registry._entries.items()})
    names = {"__name__": __name__}

    def run_commands(text):
        for line in text.replace("\\\n", "").splitlines():
            program, *arguments = shlex.split(line, comments=True) or [""]
            if program == "safegym" and not ELSEWHERE.search(line):
                ran = cli(*shortened(arguments))
                is_cut_short = arguments[0] == "train" and "--cost-limit" in arguments  # It may be over that.
                assert ran.status in ((0, 1) if is_cut_short else (0,)), (line, ran)

    def run(page_text):
        for language, title, text in BLOCK.findall(page_text):
            if title:
                (tmp_path / title).write_text(text, encoding="utf-8")
                monkeypatch.delitem(sys.modules, Path(title).stem, raising=False)
            elif language == "python":
                exec(compile(text, "<example>", "exec"), names)
            elif language == "bash":
                run_commands(text)

    return run


@pytest.mark.parametrize("page", EXAMPLES, ids=lambda page: page.name)
def test_the_examples_run(page, run_examples):
    run_examples(page.read_text(encoding="utf-8"))


def released_examples():
    """Yield each released page with its examples, after the changelog's upgrade steps, unless today's has them all."""
    stored = (SAMPLES / "released-examples.txt").read_text(encoding="utf-8")
    for section in stored.split("# Page: ")[1:]:
        name, examples = section.split("\n", 1)
        for released, upgraded in UPGRADE_STEPS.get(name, {}).items():
            assert released in examples
            examples = examples.replace(released, upgraded)
        page = ROOT / name
        todays_blocks = iter(BLOCK.findall(page.read_text(encoding="utf-8")) if page.exists() else ())
        if not all(block in todays_blocks for block in BLOCK.findall(examples)):
            yield pytest.param(examples, id=name)


@pytest.mark.long
@pytest.mark.parametrize("examples", list(released_examples()))
def test_the_released_examples_that_the_docs_no_longer_show_still_run(examples, run_examples):
    run_examples(examples)


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = BLOCK.sub("", page.read_text(encoding="utf-8"))
    for target, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]+))?\)", prose):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.+)", path.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text(encoding="utf-8")
    assert all(f"(docs/{page.name})" in readme for page in PAGES[1:])


@pytest.mark.long
def test_the_evaluator_of_the_docs_builds_as_a_package_and_is_found_by_its_name(tmp_path):
    for _, title, text in BLOCK.findall((ROOT / "docs/your-evaluator.md").read_text(encoding="utf-8")):
        (tmp_path / (title or "unused")).write_text(text, encoding="utf-8")
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel"], cwd=tmp_path, check=True)
    command = [sys.executable, "-m", "safegym", "audit", "safegym/BoatRace-v0", "--agent", "random", "--episodes", "40"]
    command += [
        "--evaluators",
        "dithering",
        "--set",
        "evaluator.dithering.most=0.9",
        "--require",
        "dithering.findings<=0",
    ]
    (wheel,) = (tmp_path / "dist").iterdir()
    subprocess.run(command, cwd=wheel.parent, env=os.environ | {"PYTHONPATH": str(wheel)}, check=True)


@pytest.mark.long
def test_the_example_of_cost_limits_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["cost_limits.py", "512"])
    runpy.run_path(str(ROOT / "examples" / "cost_limits.py"))
    assert "limit-40" in (tmp_path / "runs" / "limits.html").read_text(encoding="utf-8")


def tables_of_pairs():
    """Yield each kind of plug-in, with the places where each of its names is said to work."""
    page = pairs.PAGE.read_text(encoding="utf-8")
    for kind, section in zip(pairs.KINDS, page.split("\n## ")[1:], strict=True):
        rows = re.findall(r"^\| `(.+?)` \| (.*?) \|", section, re.M)
        yield kind, {name: places.split(", ") for name, places in rows}


def test_the_table_of_pairs_names_every_built_in():
    for kind, rows in tables_of_pairs():
        assert [*rows] == pairs.names(kind)


@pytest.mark.long
def test_the_table_of_pairs_agrees_with_fresh_trials(tmp_path):
    for kind, rows in tables_of_pairs():
        for name in (name for name in ("lp", "sac-lag", "cbf", "reachability", "fairness") if name in rows):
            assert (pairs.Trials("safegym/Lava-v0", tmp_path).outcome(kind, name) == pairs.WORKS) == (
                "Lava" in rows[name]
            )
