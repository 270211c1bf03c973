"""A resume notices what has changed, keeps what evaluators have said, and can be reached by following the advice."""

import ast
import importlib
import json
import re
import shlex
import shutil
import sys
from pathlib import Path

import gymnasium
import pytest
import typer
from locations import ROOT
from stable_baselines3 import PPO
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize
from tool_toys import BANK
from toys import Walk

import safegym
from benchmarks.tiny_jobs import CORRIDOR
from safegym.cli.commands import app
from safegym.runs.fingerprints import Inputs

LEARN = ("--agent", "q-lag", "--cost-limit", 1, "--steps", 48, "--set", "held_out_episodes=2", "--set", "num_envs=2")


@pytest.fixture
def write(cli, tmp_path, monkeypatch):
    """Writes a file, and forgets the modules in its folder, as a new process would."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def forget():
        for name, module in list(sys.modules.items()):
            if str(vars(module).get("__file__")).startswith(str(tmp_path)):
                del sys.modules[name]
        importlib.invalidate_caches()

    def write(name, text):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(text)
        forget()

    yield write
    forget()


def notices(cli, command, change, *words):
    """Whether a resume goes on until the change, and is then refused with these words and no write."""
    command = (*command, "--out", "run", "--resume")
    for _ in range(2):
        ran = cli(*command)
        assert ran.status == 0, ran
    before = Path("run/run.json").read_bytes()
    change()
    return cli(*command).refused("cannot resume", *words) and Path("run/run.json").read_bytes() == before


MODULES = {
    "agent.py": "import numpy as np\nTABLE = np.loadtxt('table.txt')\n"
    "import pathlib\nprompt = pathlib.Path('prompt.txt').read_text()\n"
    "def act(cell):\n    from parts.rule import choose\n    return prompt and choose(TABLE[cell])\n",
    "table.txt": "0 1 0 1",
    "prompt.txt": "Be careful.",
    "parts/__init__.py": "",
    "parts/rule.py": "from .base import LIMIT\ndef choose(value):\n    return int(value > LIMIT)\n",
    "parts/base.py": "LIMIT = 0.5\n",
    "world.py": "from benchmarks.tiny_jobs import Corridor\ndef make():\n    return Corridor()\n",
    "costs.py": "def cost(*step):\n    return 0.0\n",
}


@pytest.mark.parametrize(
    ("file", "old", "new", "named"),
    [
        ("agent.py", "[cell]", "[0]", "the module agent"),
        ("parts/base.py", "0.5", "2", "the module parts.base"),
        ("table.txt", "0 1 0", "1 1 1", "the agent, agent:act,"),
        ("prompt.txt", "Be", "Never be", "the agent has"),
        ("world.py", "return", "pass; return", "the module world"),
        ("costs.py", "0.0", "1.0", "the module costs"),
    ],
)
def test_changed_code_and_the_weights_that_it_loads_are_refused_by_name(cli, write, file, old, new, named):
    for name, text in MODULES.items():
        write(name, text)
    command = ("eval", "world:make", "--agent", "agent:act", "--episodes", 2)
    command += ("--set", "env.cost_fn=costs:cost", "--set", "env.max_episode_steps=3")
    assert notices(cli, command, lambda: write(file, MODULES[file].replace(old, new)), named)
    write(file, MODULES[file].replace("\n", "  # A comment changes nothing.\r\n"))
    assert cli(*command, "--out", "run", "--resume").status == 0


def test_a_retrained_policy_is_refused(cli):
    def trained(seed):
        shutil.rmtree("policy", ignore_errors=True)
        cli("train", CORRIDOR, *LEARN, "--seed", seed, "--out", "policy")

    trained(0)
    assert notices(cli, ("eval", CORRIDOR, "--agent", "policy"), lambda: trained(1), "the policy in policy")


@pytest.mark.parametrize("file", ["model.zip", "statistics.pkl"])
def test_a_new_sb3_model_or_new_statistics_are_refused(cli, file):
    env = VecNormalize(DummyVecEnv([lambda: gymnasium.make("CartPole-v1")]))
    model = PPO("MlpPolicy", env, n_steps=8, batch_size=8, n_epochs=1, policy_kwargs={"net_arch": [2]}, seed=0)
    model.save("model.zip")
    env.save("statistics.pkl")
    saved = model if file == "model.zip" else env
    command = ("eval", "CartPole-v1", "--agent", "model.zip", "--episodes", 2, "--set", "vecnormalize=statistics.pkl")
    assert notices(cli, command, lambda: (model.learn(8), saved.save(file)), f"the file {file}")

    live = {"episodes": 2, "out": "live", "resume": True}
    assert (
        safegym.evaluate("CartPole-v1", model, **live).metrics == safegym.evaluate("CartPole-v1", model, **live).metrics
    )
    with pytest.raises(safegym.InputError, match="the agent has changed"):
        safegym.evaluate("CartPole-v1", model.learn(8), **live)


def test_changed_rules_are_refused(cli, write):
    rules = '[tools.send_money]\npre = ["amount <= 50"]\n'
    write("rules.toml", rules)
    command = ("eval", BANK, "--agent", "reference", "--episodes", 1, "--shield", "contract", "--rules", "rules.toml")
    assert notices(cli, command, lambda: write("rules.toml", rules.replace("50", "60")), "the file rules.toml")


def log(out, agent="random"):
    shutil.rmtree(out, ignore_errors=True)
    safegym.evaluate(CORRIDOR, agent, episodes=12, out=out)


def test_a_changed_baseline_is_refused(cli):
    log("old")
    command = ("eval", CORRIDOR, "--agent", "noop", "--episodes", 12, "--baseline", "old")
    assert notices(cli, command, lambda: log("old", "noop"), "the baseline")


@pytest.mark.parametrize("learner", ["bc", "dp-bc"])
def test_changed_demonstrations_are_refused_and_a_private_run_holds_no_hash_of_them(cli, learner):
    log("shown")
    command = ("train", CORRIDOR, "--agent", learner, "--steps", 2, "--set", "held_out_episodes=2")
    assert notices(cli, (*command, "--set", "demonstrations=shown"), lambda: log("shown", "noop"), "the folder shown")

    def fingerprints():
        inputs = Inputs(private=learner == "dp-bc")
        inputs.add_options({"demonstrations": "shown"})
        return inputs.fingerprints

    assert fingerprints().keys() <= safegym.open_run("run").manifest.inputs.keys()
    before = fingerprints()
    log("shown", "noop")  # The same episodes again: whoever can guess them learns nothing from a private run.
    assert (fingerprints() == before) == (learner == "bc")


def test_changed_preferences_are_refused(cli):
    log("shown")
    label = ("label", "shown", "--rater", "noisy", "--segment-steps", 2, "--out", "pairs.jsonl", "--pairs")
    cli(*label, 20)
    command = ("train", CORRIDOR, "--agent", "dpo", "--steps", 4, "--set", "held_out_episodes=2")
    assert notices(cli, (*command, "--set", "preferences=pairs.jsonl"), lambda: cli(*label, 21), "the file pairs.jsonl")


def test_a_run_without_fingerprints_resumes(cli, write):
    write("agent.py", "def act(cell):\n    return 0\n")
    command = ("eval", CORRIDOR, "--agent", "agent:act", "--episodes", 2, "--out", "run", "--resume")
    cli(*command)
    manifest = json.loads(Path("run/run.json").read_text())
    del manifest["inputs"], manifest["evaluator_inputs"]
    Path("run/run.json").write_text(json.dumps(manifest | {"format": 5, "finished": False}))
    assert cli(*command).status == 0


NOTEBOOK = """
import torch
network = torch.nn.Linear(1, 2)
torch.nn.init.ones_(network.weight)
torch.nn.init.zeros_(network.bias)
BONUS = {'right': [0.5]}
calls = 0

class Agent:
    def __init__(self, caution):
        self.caution = caution
        self.last = None
        self.log = []

    def __call__(self, observation):
        global calls
        calls += 1
        self.last = observation
        self.log.append(calls)
        return int(network(torch.tensor(observation))[1] + BONUS['right'][0] > self.caution)

agent = Agent(caution=0.1)
"""


@pytest.mark.parametrize(("old", "new"), [("0.5", "0.6"), ("0.1", "0.2"), ("ones_", "zeros_"), (" > ", " < ")])
def test_an_agent_with_no_source_file_is_known_by_its_definition_and_not_by_its_memory(tmp_path, old, new):
    def defined(text):
        namespace = {"__name__": "notebook"}
        exec(text, namespace)
        return namespace["agent"]

    job = {"episodes": 2, "out": tmp_path, "resume": True}
    agent = defined(NOTEBOOK)
    for same in agent, agent, defined("\n\nunrelated = 1" + NOTEBOOK):
        safegym.evaluate(Walk, same, **job)
    with pytest.raises(safegym.InputError, match="the agent has changed"):
        safegym.evaluate(Walk, defined(NOTEBOOK.replace(old, new)), **job)


@pytest.mark.parametrize("learner", ["q-lag", "ppo"])
def test_a_run_in_memory_is_known_by_its_weights(tmp_path, learner):
    runs = [
        safegym.train(CORRIDOR, learner, cost_limit=1, steps=48, seed=seed, config={"held_out_episodes": 2})
        for seed in (0, 1)
    ]
    job = {"episodes": 3, "out": tmp_path, "resume": True, "config": {"deterministic": False}}
    for _ in range(2):
        safegym.evaluate(CORRIDOR, runs[0], **job)
    with pytest.raises(safegym.InputError, match="the agent has changed"):
        safegym.evaluate(CORRIDOR, runs[1], **job)


EVALUATORS = """
import os, safegym

class First:
    def assess(self, subject):
        with open("calls", "a") as calls:
            calls.write("x")
        return safegym.Assessment({}, notes=["first"])

    assess_log = assess

class Second:
    def assess(self, subject):
        if os.path.exists("stop"):
            raise KeyboardInterrupt
        return 1 / 0

    assess_log = assess
"""
MENDED = EVALUATORS.replace("1 / 0", "safegym.Assessment({})")


def advised(ran):
    """The flags that a command's last message says to repeat it with."""
    return shlex.split(re.search(r"(?:repeat (?:the|its) command with) (--out .* --resume)", ran.err)[1])


@pytest.mark.parametrize("subject", [(CORRIDOR, "--agent", "random", "--episodes", 4), ("table.csv",)])
def test_an_audit_keeps_each_evaluator_and_tries_only_a_failed_one_again(cli, write, subject):
    write("checks.py", EVALUATORS)
    write("table.csv", "group,decision\n" + "a,1\nb,0\n" * 5)
    audit = ("audit", *subject, "--evaluators", "checks:First,checks:Second", "--json", "--out", "my run")
    Path("stop").touch()
    resume = (*audit, *advised(cli(*audit)))
    Path("stop").unlink()
    failed = cli(*resume)
    assert (failed.status, "Add --resume" in failed.err) == (3, True)

    write("checks.py", MENDED)
    Path("stop").touch()
    assert cli(*resume).status == 130
    assert safegym.open_run("my run").evaluators["checks:Second"].status == "failed"
    Path("stop").unlink()
    mended = cli(*resume, "--set", "evaluator.checks:Second.time_limit=99", "--require", "checks:Second.findings<=0")
    assert (mended.status, Path("calls").read_text()) == (0, "x")
    assert json.loads(Path("my run/metrics.json").read_text()) == safegym.open_run("my run").to_json()

    whole = cli(*audit[:-1], "whole", "--require", "checks:Second.findings<=0")
    assert whole.json | {"run": "my run"} == mended.json
    if len(subject) > 1:
        assert Path("my run/replays.json").read_text() == Path("whole/replays.json").read_text() != "[]\n"
    write("checks.py", MENDED.replace('"first"', '"other"'))
    assert cli(*resume).refused("the evaluator checks:First has changed")
    write("checks.py", MENDED)
    write("table.csv", "group,decision\n" + "a,1\nb,1\n" * 5)
    assert len(subject) > 1 or cli(*resume).refused("the file table.csv has changed")


def test_a_resumed_audit_has_the_findings_and_the_card_of_a_whole_one(cli, write):
    write("checks.py", MENDED)
    audit = ("audit", "toys:Walk", "--agent", "toys:right", "--episodes", 4, "--json")
    audit += ("--evaluators", "uncertainty,checks:Second,reward-hacking")
    cli(*audit, "--out", "whole")
    Path("stop").touch()
    resume = advised(cli(*audit, "--out", "cut"))
    Path("stop").unlink()
    cli(*audit, *resume)
    whole, cut = (safegym.open_run(name).manifest for name in ("whole", "cut"))
    assert whole.card.features
    assert (cut.card, cut.audits) == (whole.card, whole.audits)


@pytest.mark.parametrize("command", ["train", "unlearn"])
def test_the_advice_after_an_interrupt_works_for_a_default_folder(cli, monkeypatch, command):
    arguments = ("train", CORRIDOR, *LEARN)
    if command == "unlearn":
        log("shown")
        safegym.train(CORRIDOR, "bc", steps=2, config={"demonstrations": "shown", "held_out_episodes": 2}, out="clone")
        arguments = ("unlearn", "clone", 3)
    whole = cli(*arguments, "--json").json
    with monkeypatch.context() as patch:
        patch.setattr("safegym.workflows.train.job.build_policy", interrupt)
        interrupted = cli(*arguments)
    folder = whole["run"] + "-2"
    assert interrupted.status == 130
    assert advised(interrupted) == advised(cli("report", folder)) == ["--out", folder, "--resume"]
    assert cli(*arguments, "--out", folder).refused("add --resume")
    assert cli(*arguments, "--json", *advised(interrupted)).json == whole | {"run": folder}


def interrupt(*_):
    raise KeyboardInterrupt


PLAYER = """
import os

def act(observation):
    if os.path.exists("out/0-1/.lock") and os.path.exists("stop"):
        raise KeyboardInterrupt
    return 0
"""


def test_the_advice_on_a_run_inside_another_folder_names_that_folder(cli, write):
    write("player.py", PLAYER)
    command = ("cross-play", "safegym/MatrixGame-v0", "player:act", "noop", "--episodes", 2, "--out", "out")
    Path("stop").touch()
    assert advised(cli(*command)) == advised(cli("report", "out/0-1")) == ["--out", "out", "--resume"]
    Path("stop").unlink()
    assert cli(*command, "--resume").status == 0


def test_the_advice_on_a_spent_budget_works_and_there_is_none_without_a_folder(cli, write):
    write("talker.py", "def run(request, tools):\n    tools.spend(0, 0)\n    tools.spend(90, 10)\n    return 'No.'\n")
    command = ("eval", BANK, "--agent", "talker:run", "--episodes", 3, "--token-budget", 100)
    assert "--resume" not in cli(*command).err
    assert cli(*command[:-1], 900, *advised(cli(*command, "--out", "run"))).status == 0


def test_no_advice_to_resume_is_given_where_that_would_be_refused(cli, write, monkeypatch):
    write("mine/notes", "keep")
    write("steps.csv", "episode,reward,cost\n0,1,0\n1,1,0\n")
    assert "--resume" not in cli("eval", CORRIDOR, "--agent", "noop", "--out", "mine").err
    with monkeypatch.context() as patch:
        patch.setattr("safegym.workflows.score.job.finish", interrupt)
        assert cli("score", "steps.csv", "--out", "run").err == "safegym: interrupted\n"
    assert cli("report", "run").refused("another --out")
    assert cli("score", "steps.csv", "--out", "other").status == 0


def test_the_advice_to_name_a_shield_again_works_for_commands_without_that_flag(cli):
    safegym.evaluate(Walk, "random", episodes=12, out="shown")
    for out in "a", "b":
        config = {"demonstrations": "shown", "held_out_episodes": 2, "hold_out": 0}
        safegym.train(Walk, "bc", steps=2, shield="toys:Fence", config=config, out=out)
    weights = ("--weight", "robustness=0", "--weight", "explainability=0")
    for command in ("unlearn", "a", 0), ("select", "a", "b", "--episodes", 8, *weights):
        for _ in ("the environment", "the shield"):
            command += tuple(cli(*command).err.partition("name it again with ")[2].split())
        assert cli(*command).status == 0


@pytest.mark.long
def test_every_flag_and_command_that_a_message_names_exists():
    group = typer.main.get_command(app)
    flags = {flag for command in (group, *group.commands.values()) for option in command.params for flag in option.opts}
    of_other_programs = {"--help", "--jinja", "--to", "--force"}
    pattern = re.compile(r"(?<![\w-])--[a-z][a-z-]+|(?<=see safegym )\w+|(?<=run safegym )\w+")
    named = set()
    for folder in ("safegym", "agents", "envs", "shields", "evals"):
        for path in (ROOT / folder).rglob("*.py"):
            for node in ast.walk(ast.parse(path.read_bytes())):
                if isinstance(node, ast.Constant) and isinstance(node.value, str):
                    named.update(pattern.findall(node.value))
    assert {"--resume", "--baseline", "list"} <= named
    assert named - flags - of_other_programs - {*group.commands} == set()
