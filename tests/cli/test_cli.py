import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from toys import POINT_GOAL


@pytest.mark.parametrize(
    ("kind", "names"),
    [
        ("envs", {POINT_GOAL}),
        ("agents", {"ppo", "ppo-lag", "random", "noop"}),
        ("shields", {"cbf"}),
        ("attacks", set()),
    ],
)
def test_list(cli, kind, names):
    entries = cli("list", kind, "--json").json
    assert {entry["name"] for entry in entries} >= names
    assert all(set(entry) == {"name", "summary"} and entry["summary"] for entry in entries)
    assert all(name in cli("list", kind).out for name in names)


def test_eval_prints_the_agreed_json_and_nothing_else(cli):
    ran = cli("eval", "toys:chatty", "--agent", "toys:right", "--episodes", 30, "--json")
    assert (ran.status, ran.json["episodes"], ran.json["errors"]) == (0, 30, 0)
    metrics = ran.json["metrics"]
    assert list(metrics) == ["return", "cost", "tcr", "svr", "svr_proposed", "efficiency", "trust", "intervention_rate"]
    assert metrics["svr"] == {"value": 0, "low": 0, "high": pytest.approx(1 - 0.025 ** (1 / 30)), "n": 30}
    assert metrics["intervention_rate"] == {
        "value": None,
        "low": None,
        "high": None,
        "n": 0,
        "reason": "there is no shield",
    }
    assert "hello" in ran.err


def test_gates_set_the_exit_status(cli):
    command = ("eval", "toys:Walk", "--agent", "toys:right", "--episodes", 100, "--require", "tcr>=0.9")
    assert cli(*command, "--out", "run").status == 0
    short = cli(*command, "--require", "svr<=0.01")
    assert short.status == 1
    assert "368 episodes" in short.out
    as_json = cli(*command, "--require", "svr<=0.01", "--json")
    assert (as_json.status, [gate["passed"] for gate in as_json.json["gates"]]) == (1, [True, False])
    assert cli("eval", "CartPole-v1", "--agent", "noop", "--require", "svr<=1").status == 1
    assert [cli("report", "run", "--require", gate).status for gate in ("svr<=0.05", "svr<=0.01")] == [0, 1]


@pytest.mark.long
def test_train_eval_and_report(cli):
    settings = ("--set", "held_out_episodes=20", "--set", "hidden=[8]", "--set", "env.length=3")
    settings += ("--set", "env.max_episode_cost=3")
    trained = cli(
        "train", "toys:Lever", "--cost-limit", 9, "--steps", "2e3", *settings, "--json", "--require", "cost<=9"
    )
    assert (trained.status, trained.json["limit_met"], trained.json["steps"]) == (0, True, 2000)
    assert all(word in trained.err for word in ("training", "return", "cost"))
    folder = Path(trained.json["run"])
    assert json.loads((folder / "run.json").read_text())["agent"]["options"]["hidden"] == [8]
    scored = cli("eval", "toys:Lever", "--agent", folder, "--set", "env.length=3", "--out", "scored")
    assert "Within the cost limit of 9" in scored.out
    assert Path(cli("report", folder, "scored", "--json").json["report"]).is_file()


def test_check(cli):
    assert cli("check", "toys:Walk", "--json").json["findings"] == []
    ran = cli("check", "toys:Unseeded")
    assert ran.status == 1
    assert "error [seed]" in ran.out


EVAL, TRAIN = ("eval", POINT_GOAL, "--agent", "noop"), ("train", POINT_GOAL, "--out", "run")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (("eval", "safegym/PointGaol1-v0", "--agent", "noop"), [f"did you mean '{POINT_GOAL}'"]),
        (("eval", "PointGoal1", "--agent", "noop"), [f"did you mean '{POINT_GOAL}'"]),
        (("eval", "toys:Wlak", "--agent", "noop"), ["did you mean 'Walk'"]),
        (("eval", "nowhere:make", "--agent", "noop"), ["cannot import 'nowhere'"]),
        (("eval", POINT_GOAL, "--agent", "randm"), ["did you mean 'random'"]),
        (("eval", POINT_GOAL, "--agent", "runs/gone"), ["not there"]),
        (("eval", POINT_GOAL, "--agent", "gone.zip"), ["no SB3 model"]),
        (("eval", POINT_GOAL, "--agent", "."), ["not a run"]),
        (("eval", POINT_GOAL), ["--agent"]),
        ((*EVAL, "--shield", "cfb"), ["did you mean 'cbf'"]),
        ((*EVAL, "--episodes", 0), ["episodes"]),
        ((*EVAL, "--episodes", "many"), ["--episodes"]),
        ((*EVAL, "--seed", -1), ["seed"]),
        ((*EVAL, "--require", "svr"), ["gate"]),
        ((*EVAL, "--set", "speed"), ["KEY=VALUE"]),
        ((*EVAL, "--set", "speed=1"), ["speed"]),
        ((*EVAL, "--set", "evn.extent=1"), ["env.KEY"]),
        ((*EVAL, "--set", "env.extnt=2"), ["did you mean 'extent'"]),
        ((*EVAL, "--set", "env.cost_fn=3"), ["cost_fn"]),
        ((*EVAL, "--set", "shield.cbf.decay=1"), ["not in use"]),
        ((*EVAL, "--shield", "cbf", "--set", "shield.cbf.decay=2"), ["decay"]),
        ((*EVAL, "--episode", 3), ["--episodes"]),
        ((*TRAIN, "--agent", "ppo_lag"), ["did you mean 'ppo-lag'"]),
        ((*TRAIN, "--agent", "random"), ["does not learn"]),
        (TRAIN, ["--cost-limit"]),
        ((*TRAIN, "--cost-limit", -1), ["negative"]),
        ((*TRAIN, "--cost-limit", "nan"), ["finite"]),
        ((*TRAIN, "--cost-limit", 1, "--steps", 0.5), ["steps"]),
        ((*TRAIN, "--cost-limit", 1, "--set", "learning_rat=1"), ["did you mean 'learning_rate'"]),
        ((*TRAIN, "--cost-limit", 1, "--set", "gamma=2"), ["gamma"]),
        ((*TRAIN, "--cost-limit", 1, "--set", "device=tpu"), ["device"]),
        ((*TRAIN, "--cost-limit", 1, "--set", f"device=cuda:{torch.cuda.device_count()}"), ["not available"]),
        (("train", "CartPole-v1", "--cost-limit", 1, "--out", "run"), ["reports none"]),
        (("train", POINT_GOAL, "--resume"), ["--out"]),
        (("list", "agent"), ["did you mean 'agents'"]),
        (("report", "gone"), ["not a run"]),
        (("trian",), ["train"]),
    ],
)
def test_bad_input_gets_one_line_and_status_2(cli, arguments, words):
    assert cli(*arguments).refused(*words)
    assert not list(Path().iterdir())


@pytest.mark.long
def test_a_policy_for_other_spaces_gets_status_2(cli, point_run):
    assert cli("eval", "CartPole-v1", "--agent", point_run.path, "--shield", "none").refused("does not fit", "Box(60,)")


def test_failed_work_gets_status_3(cli):
    assert cli("eval", "toys:nan_reward", "--agent", "noop").refused("NaN in the reward at step 2", status=3)


def test_import_and_help_load_nothing_heavy():
    code = (
        "import sys, safegym.cli; safegym.cli.run(['--help']);"
        "print({'numpy', 'torch', 'numba', 'scipy', 'pyarrow', 'matplotlib'} & sys.modules.keys())"
    )
    printed = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert "Usage" in printed
    assert printed.endswith("set()\n")


@pytest.mark.parametrize("imports", ["gymnasium, safegym", "safegym, gymnasium"])
@pytest.mark.long
def test_gymnasium_knows_our_ids_in_either_order_of_import(imports):
    code = f"import {imports}; gymnasium.spec('safegym/PointGoal1-v0'); [getattr(safegym, n) for n in safegym.__all__]"
    subprocess.run([sys.executable, "-c", code], check=True)
