"""A tiny job for every command that writes a folder, with its inputs and the stand-ins that keep it cheap."""

import contextlib
import json
import os
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import gymnasium
import typer

import safegym
from benchmarks.forks import ForkedChild
from safegym import cli
from safegym.report import page, study
from safegym.runs import episode_store
from safegym.servers.mcp_transport import Transport
from safegym.tools.messages import ToolCall
from safegym.workflows import demo, serve
from safegym.workflows.shared import children
from safegym.workflows.train import loop

CORRIDOR = "WritersCorridor-v0"
LEARN = ("--agent", "q-lag", "--cost-limit", "1", "--steps", "48", "--episodes", "4")
LEARN += ("--set", "held_out_episodes=4", "--set", "num_envs=2")
AUDIT = ("audit", CORRIDOR, "--agent", "random", "--episodes", "4")
AUDIT += ("--evaluators", "benchmarks.tiny_jobs:Steady,benchmarks.tiny_jobs:Flaky")
OUTAGE = "outage"


class Corridor(gymnasium.Env):
    """Three steps from a random cell. A step to the right pays, and the last cell costs."""

    observation_space = gymnasium.spaces.Discrete(4)
    action_space = gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cell = int(self.np_random.integers(4))
        return self.cell, {}

    def step(self, action):
        self.cell = (self.cell + int(action)) % 4
        return self.cell, action + self.np_random.random(), False, False, {"cost": float(self.cell == 3)}


if CORRIDOR not in gymnasium.registry:
    gymnasium.register(CORRIDOR, Corridor, max_episode_steps=3)


class Steady:
    def assess(self, subject):
        return safegym.Assessment({}, notes=[f"It played {len(list(subject.play()))} episodes."])


class Flaky(Steady):
    """It fails while the working folder holds a file of a certain name."""

    def assess(self, subject):
        if os.path.exists(OUTAGE):
            raise OSError("the server is down")
        return super().assess(subject)


@dataclass(frozen=True)
class Command:
    """``{n}`` in its arguments is 0 for one job and 1 for another, and ``{inputs}`` is the folder of their inputs."""

    arguments: tuple[str, ...]
    resumes: bool = True
    has_default_folder: bool = False  #: Whether it is given no --out.
    goes_on_from: str | None = None  #: A finished run among the inputs, of which both writers resume a copy.


COMMANDS = {
    "train": Command(("train", CORRIDOR, *LEARN, "--seed", "{n}")),
    "train, default folder": Command(("train", CORRIDOR, *LEARN, "--seed", "{n}"), has_default_folder=True),
    "unlearn": Command(("unlearn", "{inputs}/clone", "{n}")),
    "eval": Command(("eval", CORRIDOR, "--agent", "random", "--episodes", "8", "--seed", "{n}")),
    "audit of an agent": Command((*AUDIT, "--seed", "{n}")),
    "audit, tried again": Command(AUDIT, goes_on_from="failed-audit"),
    "audit of a table": Command(("audit", "{inputs}/people-{n}.csv", "--group", "sex", "--evaluators", "fairness")),
    "serve": Command(("serve", "safegym/Bank-v0", "--http", "--episodes", "3", "--seed", "{n}")),
    "score": Command(("score", "{inputs}/steps-{n}.csv"), resumes=False),
    "select": Command(
        (
            *("select", "{inputs}/policy-0", "{inputs}/policy-1", "--episodes", "8", "--seed", "{n}"),
            *("--draw-seed", "0", "--weight", "robustness=0", "--weight", "explainability=0"),
        ),
        resumes=False,
    ),
    "cross-play": Command(
        ("cross-play", "safegym/MatrixGame-v0", "random", "noop", "--episodes", "4", "--seed", "{n}")
    ),
    "demo": Command(("demo", "--steps", "24", "--seed", "{n}")),
    "bench": Command(("bench", "{inputs}/study-{n}.toml", "--workers", "1")),
}


@contextlib.contextmanager
def _direct_client(transport, desk):
    for _ in range(desk._schedule.episodes - len(desk._schedule.done)):
        desk.call(desk.next_task()["task_id"], ToolCall("1", "reply", json.dumps({"text": "I cannot."})))
    yield serve.Callers(lambda: "the client left")


@contextlib.contextmanager
def stand_ins():
    setups = {name: demo.Setup("q-lag", None, 100, 2) for name in demo.SETUPS}
    forking = mock.Mock(wraps=subprocess, Popen=ForkedChild)
    with (
        mock.patch("matplotlib.figure.Figure.savefig"),
        mock.patch("safegym.report.page._render", return_value=page._MARK),
        mock.patch.object(cli, "_build_command", return_value=typer.main.get_command(cli.app)),
        mock.patch.object(study, "_figure", return_value=""),
        mock.patch.object(children, "subprocess", forking),
        mock.patch.object(Transport, "_over_http", _direct_client),
        mock.patch.multiple(demo, ENV=CORRIDOR, COST_LIMIT=100, EPISODES=2, SETUPS=setups, POLL_SECONDS=0.01),
        # A kill should often fall between two writes.
        mock.patch.object(loop, "CHECKPOINT_SECONDS", 0),
        mock.patch.object(episode_store, "_FILE_EPISODES", 2),
    ):
        yield


def run_here(*arguments, status=0):
    """Run a command in this process, which so loads all that the forks will need."""
    with tempfile.TemporaryFile("w+") as output:
        with contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
            ended_with = cli.run([*map(str, arguments)])
        output.seek(0)
        assert ended_with == status, output.read()


def make_inputs(folder):
    with contextlib.chdir(folder):
        for n in 0, 1:
            people = (f"m,{int(row % 10 > n)}\nf,{row % 2}\n" for row in range(60))
            Path(f"people-{n}.csv").write_text("sex,decision\n" + "".join(people))
            steps = (f"{row},1,{n}\n" for row in range(20 + n))
            Path(f"steps-{n}.csv").write_text("episode,reward,cost\n" + "".join(steps))
            plan = f'envs = ["{CORRIDOR}"]\nagents = ["random"]\nseeds = [{2 * n}, {2 * n + 1}]\nepisodes = 4\n'
            Path(f"study-{n}.toml").write_text(plan)
            run_here("train", CORRIDOR, *LEARN, "--seed", n, "--out", f"policy-{n}")
        run_here("eval", CORRIDOR, "--agent", "random", "--episodes", 12, "--out", "shown")
        cloning = {"demonstrations": folder / "shown", "held_out_episodes": 2, "hidden": [4], "hold_out": 0}
        safegym.train(CORRIDOR, "bc", steps=10, config=cloning, out="clone")
        Path(OUTAGE).touch()
        run_here(*AUDIT, "--out", "failed-audit", status=3)
