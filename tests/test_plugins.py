"""A third party's environment, learner and shield, by entry point, by `register` and as `module:object`."""

import json
import os
import subprocess
import sys
from dataclasses import dataclass

import numpy as np
import pytest
from locations import SUPPORT
from toys import Lever

import safegym


class Constant:
    def __init__(self, snapshot):
        self.pull = snapshot.tensors["pull"]

    def act(self, observations, *, deterministic=True):
        return np.full((len(observations), 1), self.pull)


@dataclass
class SweepConfig:
    start: float = 0.0


class Sweep:
    """Pulls harder with each step, whatever the cost."""

    constrained = True
    load = Constant

    def __init__(self, job, start=0.0):
        self.config, self.steps, self.total_steps = SweepConfig(start), 0, job.steps

    def iterate(self):
        self.steps += self.total_steps // 10
        return {}

    def snapshot(self):
        return safegym.Snapshot({"pull": np.array(self.config.start + self.steps / self.total_steps)})

    def get_state(self):
        return {"steps": np.array(self.steps)}

    def set_state(self, state):
        self.steps = int(state["steps"])
        return True

    def close(self):
        pass


@pytest.mark.parametrize(
    ("limit", "start", "pull", "met"), [(5, 0, 0.7, True), (3, 0, 0.5, True), (3, 0.5, 0.8, False)]
)
def test_the_best_policy_within_the_limit_is_kept_not_the_last(limit, start, pull, met):
    run = safegym.train(
        Lever, Sweep, cost_limit=limit, steps=10**6, config={"start": start, "env.max_episode_cost": 10}
    )
    assert (run.metrics["return"].value, run.limit_met) == (pytest.approx(10 * pull), met)


def test_a_learner_given_as_code_must_be_named_again_to_load(tmp_path):
    safegym.train(Lever, "test_plugins:Sweep", steps=10, out=tmp_path)
    with pytest.raises(safegym.InputError, match="name it again"):
        safegym.load(tmp_path)
    assert safegym.load(tmp_path, learner=Sweep).pull == 1
    assert safegym.evaluate(Lever, tmp_path, config={"learner": "test_plugins:Sweep"}).metrics["return"].value == 10


def test_register(tmp_path):
    safegym.register("agents", "sweep", Sweep)
    assert {"name": "sweep", "summary": Sweep.__doc__} in safegym.available("agents")
    safegym.train(Lever, "sweep", steps=10, out=tmp_path)
    assert safegym.load(tmp_path).pull == 1
    with pytest.raises(safegym.InputError, match="already"):
        safegym.register("agents", "ppo", Sweep)


@pytest.mark.long
def test_entry_points(tmp_path):
    (info := tmp_path / "outside-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: outside\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(
        "[safegym.envs]\noutside/Walk-v0 = toys:Walk\n"
        "[safegym.agents]\nleft = toys:left\nbroken = nowhere:thing\n"
        "[safegym.shields]\nfence = toys:Fence\n"
    )

    def command(*arguments):
        path = os.pathsep.join([str(tmp_path), str(SUPPORT)])
        command = [sys.executable, "-m", "safegym", *arguments, "--json"]
        return json.loads(subprocess.check_output(command, env=os.environ | {"PYTHONPATH": path}))

    metrics = command("eval", "outside/Walk-v0", "--agent", "left", "--shield", "fence", "--episodes", "3")["metrics"]
    assert metrics["svr"]["value"] == 0 < metrics["intervention_rate"]["value"]
    agents = {entry["name"]: entry["summary"] for entry in command("list", "agents")}
    assert {"left", "ppo"} <= agents.keys()
    assert agents["broken"].startswith("broken: cannot import")
