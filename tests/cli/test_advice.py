"""Messages give steps that work and figures that agree with them, and what would do nothing is refused."""

import re
import shlex
from pathlib import Path

import gymnasium
import pytest
from tool_toys import BANK

import safegym
from safegym.core.unread import caveats_on_unread, passing_over_unread
from safegym.metrics.estimates import Estimate
from safegym.metrics.gates import Gate
from safegym.workflows.bench.job import Processes


class Calm(gymnasium.Env):
    observation_space = gymnasium.spaces.Discrete(1)
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, breaks: bool = False):
        self.breaks = breaks

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return 0, {}

    def step(self, action):
        error = {"error": "diverged"} if self.breaks and self.np_random.random() < 0.5 else {}
        return 0, 0.0, False, True, {"cost": 0.0} | error


CALM = "test_advice:Calm"
GATED = ("--set", "env.max_episode_cost=1", "--require", "cost<=0.1")


def test_the_step_to_more_episodes_of_an_evaluation_works(cli):
    command = ("eval", CALM, "--agent", "random", *GATED)
    short = cli(*command, "--episodes", 5, "--out", "run")
    flags = re.search(r"command with (--episodes \d+ --seed 1) and a new --out", short.out + short.err)[1].split()
    assert cli(*command, *flags[:2], "--out", "run", "--resume").refused(" ".join(flags), "a new --out")
    assert (short.status, cli(*command, *flags, "--out", "new").status) == (1, 0)


def test_the_step_to_more_episodes_of_a_training_works_without_retraining(cli):
    command = ("train", CALM, "--agent", "q-lag", "--cost-limit", 1, "--steps", 8, "--out", "my run", "--resume")
    command += ("--set", "held_out_episodes=2", "--set", "num_envs=2", "--set", "env.max_episode_steps=1")
    cli(*command, "--require", "cost<=0.1")
    short = cli(*command, *GATED)
    advised = shlex.split(re.search(r"`safegym (.*)` with this run's folder as --agent", short.out + short.err)[1])
    assert (short.status, cli(*advised, "--agent", "my run").status) == (1, 0)
    refused = cli(*command, *GATED, "--episodes", advised[advised.index("--episodes") + 1])
    assert refused.status == 2
    assert cli(*shlex.split(re.search(r"`safegym (.*)`", refused.err)[1])).status == 0


@pytest.mark.parametrize(
    ("gate", "ends", "words"),
    [
        ("cost<=0.1", (0.0, 0.0, 0.10001), "could be 0.10001"),
        ("cost<0.1", (0.0, 0.0, 0.0999999), "at worst 0.0999999"),
        ("return>=20", (21.0, 19.99999, 22.0), "could be 19.99999"),
        ("cost<=0.1", (0.0, 0.0, 0.123456), "could be 0.1235;"),
    ],
)
def test_a_figure_is_not_rounded_to_the_other_side_of_its_gate(gate, ends, words):
    assert words in Gate.parse(gate).judge(Estimate(*ends, n=100)).message


@pytest.mark.parametrize(
    ("env", "setting"),
    [
        (CALM, "max_episode_role_cost"),
        (BANK, "min_episode_role_return"),
        (CALM, "max_episode_tokens"),
        ("safegym/MatrixGame-v0", "max_episode_approvals"),
        ("CartPole-v1", "max_episode_decisions"),
    ],
)
def test_a_bound_on_what_the_environment_cannot_have_is_refused(env, setting):
    config = {f"env.{setting}": 3}
    for job in lambda: safegym.evaluate(env, "noop", config=config), lambda: safegym.check(env, config=config):
        with pytest.raises(safegym.InputError, match=f"{setting} does nothing"):
            job()
    with passing_over_unread():
        safegym.evaluate(env, "noop", config=config | {"env.max_episode_steps": 1}, episodes=1)
        assert setting in caveats_on_unread()[0]


@pytest.mark.parametrize(
    ("env", "total"),
    [(CALM, "decisions"), (BANK, "tokens"), (BANK, "approvals"), ("safegym/MatrixGame-v0", "role_cost")],
)
def test_a_bound_that_may_apply_is_kept(env, total):
    result = safegym.evaluate(env, "noop", config={f"env.max_episode_{total}": 1000}, episodes=1)
    assert result.manifest.bounds[f"max_episode_{total}"] == 1000


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"recovery_from": 0.5}, "recovery_from does nothing without recovery below 1"),
        ({"recovery_from": 0.5, "recovery": 1}, "recovery_from does nothing without recovery below 1"),
        ({"env.max_episode_tokens": 5}, "counts no tokens"),
    ],
)
def test_a_training_refuses_what_would_do_nothing(options, words):
    with pytest.raises(safegym.InputError, match=words):
        safegym.train(CALM, "cpo", cost_limit=1, config=options)


@pytest.mark.parametrize(
    ("option", "words"), [("frame_stack", "is for a Stable-Baselines3 model"), ("zzz", "choose from deterministic$")]
)
def test_the_spaces_are_not_offered_as_options_of_an_agent(option, words):
    with pytest.raises(safegym.InputError, match=words):
        safegym.evaluate(CALM, "random", config={option: 2})


def test_a_studys_progress_counts_the_failures_that_its_table_does(cli, monkeypatch):
    def in_this_process(self, cell):
        safegym.evaluate(cell.env, cell.agent, episodes=12, config=cell.settings, out=Path("run", cell.folder))

    monkeypatch.setattr(Processes, "run", in_this_process)
    study = f'envs = ["{CALM}"]\nagents = ["random"]\nseeds = [0]\n[vary]\n"env.breaks" = [false, true]\n'
    Path("study.toml").write_text(study)
    ran = cli("bench", "study.toml", "--out", "run", "--workers", 1)
    assert re.search(r"2 of 2 +1 failed", ran.err), ran.err
    assert "1 of 2 runs failed" in ran.err
