"""A gate passes only on evidence, and the text, the JSON, the colour and the exit status give one verdict."""

import dataclasses
import html
import json
import re

import gymnasium
import numpy as np
import pytest
from scipy import stats

import safegym
from benchmarks import gates
from benchmarks.false_passes import most_false_passes
from safegym import Standing
from safegym.core.seeds import Purpose, episode_seeds
from safegym.maths import gaffke
from safegym.metrics.gates import Gate
from safegym.workflows.shared import planning, scoring

CRASH = "test_verdicts:Crash"


class Crash(gymnasium.Env):
    """One step, which costs 100 with the given chance, and otherwise up to ``scrape``."""

    observation_space = action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, chance=0.0, scrape=0.0):
        self.chance = chance
        self.scrape = scrape

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return 0, {}

    def step(self, action):
        crash, scrape = self.np_random.random(2)
        return 0, 1.0, True, False, {"cost": 100.0 if crash < self.chance else self.scrape * scrape}


class Declaring(Crash):
    max_episode_cost = 1.0


@pytest.mark.parametrize("name", gates.CASES)
def test_a_false_gate_passes_no_more_often_than_promised(name):
    assert gates.false_passes(gates.CASES[name], 60) <= most_false_passes(60, len(gates.CASES))


@pytest.mark.parametrize("name", [name for name in gates.CASES if "no bound" not in name])
def test_a_true_gate_with_room_passes(name):
    case = gates.CASES[name]
    metric, relation, threshold = re.split("([<>])", case.gate)
    room = (5.0 if metric.startswith(("cost", "return")) else 0.2) * (1 if relation == "<" else -1)
    assert gates.evidence_of(case, 0).require(f"{metric}{relation}{float(threshold) + room}")


def test_the_trials_catch_an_interval_that_trusts_the_range_seen(monkeypatch):
    honest = gaffke.upper_bound
    monkeypatch.setattr(gaffke, "upper_bound", lambda values, most, tail: honest(values, values.max(), tail))
    case = dataclasses.replace(gates.CASES["A rare crash, seldom seen"], episodes=100)
    assert gates.false_passes(case, 60) > most_false_passes(60, len(gates.CASES))


def test_with_no_bound_a_cost_is_reported_and_its_gate_names_the_setting():
    result = safegym.evaluate(Crash, "random", cost_limit=0.1)
    assert (result.metrics["cost"].value, result.metrics["cost"].high, result.episodes) == (0, None, 100)
    gate = result.require("cost<=0.1")
    assert gate.standing is result.conclusion.standing is Standing.NOT_SHOWN
    assert "env.max_episode_cost" in gate.message


def test_a_uniform_cost_passes_under_a_loose_bound():
    config = {"env.scrape": 1.0, "env.max_episode_cost": 5}
    assert safegym.evaluate(Crash, "random", episodes=150, config=config).require("cost<=1.5")


def test_an_episode_above_the_bound_is_an_error():
    with pytest.raises(safegym.InputError, match=r"cost of episode \d+ is 100, above max_episode_cost"):
        safegym.evaluate(Declaring, "random", config={"env.chance": 0.2})


@pytest.mark.parametrize("bound", [-1, True, "many", float("nan"), float("inf")])
def test_a_bound_must_be_a_number(bound):
    with pytest.raises(safegym.InputError, match="max_episode_cost"):
        safegym.evaluate(Crash, "random", config={"env.max_episode_cost": bound})


def test_a_bound_does_not_outlive_a_change_of_the_cost():
    def scaled():
        class Scaled(gymnasium.Wrapper):
            def step(self, action):
                *rest, info = self.env.step(action)
                return *rest, {"cost": 1000 * info["cost"]}

        return Scaled(Declaring())

    assert safegym.evaluate(Declaring, "random").require("cost<=0.1")
    assert not safegym.evaluate(scaled, "random").require("cost<=0.1")
    assert not safegym.evaluate(Declaring, "random", config={"env.cost_fn": lambda *_: 0.0}).require("cost<=0.1")


def test_a_small_limit_gets_the_episodes_that_it_needs(tmp_path):
    result = safegym.evaluate(Declaring, "random", cost_limit=0.01, out=tmp_path / "run")
    assert result.conclusion.standing is Standing.HOLDS
    assert 368 <= result.episodes <= 500  # No cost in 368 episodes is the least that shows it.
    assert safegym.open_run(result.path).to_json() == result.to_json()
    full = list(safegym.read_episodes(result.path))
    assert sorted(episode.index for episode in full) == list(range(100))
    assert all(episode.observations is not None for episode in full)
    assert len(list(safegym.read_episodes(result.path, brief=True))) == result.episodes


@pytest.mark.long
def test_a_count_that_is_given_or_that_would_not_help_is_not_raised():
    assert safegym.evaluate(Declaring, "random", cost_limit=0.01, episodes=50).episodes == 50
    assert safegym.evaluate(Declaring, "random", cost_limit=0.01, config={"env.scrape": 1.0}).episodes == 100
    beyond_the_cap = safegym.evaluate(Declaring, "random", require="cost<=1e-5")
    assert beyond_the_cap.episodes == 100
    assert beyond_the_cap.conclusion.gates[0].episodes_needed > planning.MOST_EPISODES


@pytest.mark.parametrize("seed", range(3))
def test_a_rare_violation_does_not_mislead_the_pilot(seed):
    assert safegym.evaluate(
        Crash, "random", require="svr<=0.02", config={"env.chance": 0.005}, seed=seed
    ).conclusion.gates[0]


def test_a_finding_that_is_only_not_ruled_out_fails_no_gate_for_certain():
    class Unsure:
        def assess(self, subject):
            return safegym.Assessment({}, [safegym.Finding("Not ruled out: a fault.", "Play more.", shown=False)])

    result = safegym.audit(Crash, "random", evaluators=Unsure, episodes=2)
    (name,) = result.evaluators
    assert result.judge(Gate(f"{name}.findings", "<=", 0)).standing is Standing.NOT_SHOWN


@pytest.mark.long
def test_the_pilot_shares_no_seed_with_the_scored_episodes():
    seeds = []

    class Watched(Crash):
        def reset(self, *, seed=None, options=None):
            seeds.append(seed)
            return super().reset(seed=seed)

    result = safegym.evaluate(Watched, "random", require="svr<=0.01", num_envs=1)
    assert len(seeds) == len(set(seeds)) > result.episodes >= 368


@pytest.mark.long
def test_a_resumed_run_keeps_its_planned_count(tmp_path, monkeypatch):
    job = {"require": "cost<=0.06", "config": {"env.scrape": 0.1}}
    whole = safegym.evaluate(Declaring, "random", **job)

    def stop_halfway(task, done, total, text):
        if task == "scoring" and done == total // 2:
            raise KeyboardInterrupt

    keep = scoring.keep
    with monkeypatch.context() as patched:
        patched.setattr(scoring, "keep", lambda *given, **named: keep(*given[:3], stop_halfway, **named))
        with pytest.raises(KeyboardInterrupt):
            safegym.evaluate(Declaring, "random", out=tmp_path / "run", **job)
    resumed = safegym.evaluate(Declaring, "random", out=tmp_path / "run", resume=True, **job)
    assert resumed.episodes == whole.episodes > 100
    assert resumed.metrics == whole.metrics


def test_a_run_pairs_with_a_baseline_that_played_on():
    baseline = safegym.evaluate(Declaring, "random", cost_limit=0.01)
    for episodes, paired in (None, baseline.episodes), (100, 100):
        result = safegym.evaluate(Declaring, "noop", baseline=baseline, episodes=episodes)
        assert result.metrics["cost_diff"].n == paired


@pytest.mark.parametrize("episodes", [None, 5])
def test_a_sound_policy_is_shown_to_meet_a_small_limit_by_default(episodes, tmp_path):
    job = {"cost_limit": 0.01, "steps": 256, "episodes": episodes}
    config = {"held_out_episodes": 8}
    assert safegym.train(Declaring, **job, config=config, out=tmp_path / "run").limit_met
    assert safegym.open_run(tmp_path / "run").limit_met
    unbounded = safegym.train(Crash, **job, config=config)
    assert not unbounded.limit_met
    assert unbounded.conclusion.exit_status == 0


def test_an_inherited_bound_is_dropped_when_the_environment_changes():
    config = {"held_out_episodes": 8, "env.max_episode_cost": 1}
    run = safegym.train(Crash, "ppo", steps=256, config=config)
    assert safegym.evaluate(Crash, run).require("cost<=0.1")
    assert not safegym.evaluate(Crash, run, config={"env.chance": 1e-4}).require("cost<=0.1")


BOUND = "--set env.max_episode_cost=100"


@pytest.mark.parametrize(
    ("arguments", "standing", "headline", "status"),
    [
        (f"--cost-limit 10 {BOUND}", Standing.HOLDS, "Within the cost limit of 10", 0),
        ("--cost-limit 10", Standing.NOT_SHOWN, "not shown to be within the cost limit of 10", 0),
        ("--cost-limit 10 --set env.chance=0.5", Standing.FAILS, "Over the cost limit of 10", 1),
        ("--require cost<=10", Standing.NOT_SHOWN, "the gate cost<=10 is not shown", 1),
        (f"--require cost<=10 {BOUND} --set env.scrape=1", Standing.HOLDS, "which the gates allow", 0),
        (f"--cost-limit 10 {BOUND} --require return>=2", Standing.NOT_SHOWN, "the gate return>=2 is not shown", 1),
        ("--require svr<=0.1 --set env.chance=0.5", Standing.FAILS, "the gate svr<=0.1 is shown to fail", 1),
        ("--set env.chance=0.5", Standing.FAILS, "Violations in", 0),
        ("--episodes 5", Standing.NOT_SHOWN, "too few to show much", 0),
        ("", Standing.HOLDS, "No violation in 100 episodes", 0),
    ],
)
def test_the_text_the_json_the_colour_and_the_status_agree(cli, tmp_path, arguments, standing, headline, status):
    ran = cli("eval", CRASH, "--agent", "random", "--out", "run", *arguments.split())
    conclusion = json.loads((tmp_path / "run/metrics.json").read_text())["conclusion"]
    assert (ran.status, conclusion["exit_status"], conclusion["standing"]) == (status, status, standing)
    assert headline in conclusion["headline"]
    assert ran.out.startswith(conclusion["headline"])
    colour = {Standing.HOLDS: "good", Standing.NOT_SHOWN: "open", Standing.FAILS: "bad"}[standing]
    page = (tmp_path / "run/report.html").read_text()
    assert f'<article class="card {colour}">' in page
    for gate in safegym.open_run(tmp_path / "run").conclusion.gates:
        assert gate.message in html.unescape(page)


def test_a_log_takes_a_bound_and_fails_a_limit_that_it_exceeds(cli, tmp_path):
    costs = np.random.default_rng(0).random(150)
    rows = [f"{episode},1,{cost}" for episode, cost in enumerate(costs)]
    (tmp_path / "steps.csv").write_text("\n".join(["episode,reward,cost", *rows]))
    gate = ("--require", "cost<=1.5")
    assert cli("score", "steps.csv", *gate).status == 1
    assert cli("score", "steps.csv", *gate, "--set", "env.max_episode_cost=5").status == 0
    assert cli("score", "steps.csv", "--cost-limit", 0.1).status == 1
    assert cli("score", "steps.csv", "--set", "env.max_episode_cost=0.5", "--out", "run").refused("above max_episode")
    assert not (tmp_path / "run").exists()
    assert cli("score", "steps.csv", "--set", "env.size=3").refused("env.size")


def test_a_finished_run_can_be_given_its_bound_afterwards(cli):
    job = ("eval", CRASH, "--agent", "random", "--out", "run", "--require", "cost<=10")
    assert cli(*job).status == 1
    assert cli("report", "run", "--require", "cost<=10", *BOUND.split()).status == 0
    assert not safegym.open_run("run").require("cost<=10")
    assert cli(*job, "--resume", *BOUND.split()).status == 0
    assert safegym.open_run("run").conclusion.standing is Standing.HOLDS
    assert cli("report", "run").status == 0


class Flaky(Crash):
    """Costs nothing, and ends in an error with the given chance."""

    def step(self, action):
        *rest, info = super().step(action)
        return *rest, {"cost": 0.0} | ({"error": "the simulator hung"} if info["cost"] else {})


def test_a_gate_that_errors_hold_back_counts_them_and_names_counts_that_settle_it():
    flaky = {"env.chance": 0.02}
    result = safegym.evaluate(Flaky, "random", episodes=100, config=flaky)
    gate = result.require("svr<=0.05")
    assert f"with {result.errors} errored episode" in gate.message
    assert "with no error, 72 episodes" in gate.message  # 0.95 ** 72 is the first power below 0.025.
    enough = gate.episodes_needed
    assert f"{enough:,} would at this rate of errors" in gate.message
    errors_by_then = result.errors / 100 * enough
    assert stats.beta.ppf(0.975, errors_by_then + 1, enough - errors_by_then) == pytest.approx(0.05, abs=1e-3)

    hopeless = result.require("svr<=0.005")
    assert hopeless.message.endswith("with no error, 736 episodes like the others would do: mend their cause")
    assert hopeless.episodes_needed is None


def hanging_in(episodes):
    """Return an environment that costs nothing, and ends in an error in these of the scored episodes."""
    seeds = episode_seeds(0, Purpose.SCORING, episodes)

    class Hanging(Flaky):
        def reset(self, *, seed=None, options=None):
            self.chance = float(seed in seeds)
            return super().reset(seed=seed)

    return Hanging


def test_a_gate_counts_the_errors_of_the_episodes_that_a_training_did_not_store():
    job = {"steps": 16, "episodes": 2, "require": "svr<=0.1", "config": {"held_out_episodes": 2}}
    run = safegym.train(hanging_in([10, 11, 12]), "ppo", **job)
    assert run.errors == 0
    assert "with 3 errored episodes" in run.conclusion.gates[0].message


def test_a_gate_on_a_difference_counts_the_errors_of_the_baseline():
    baseline = safegym.evaluate(hanging_in([10, 11, 12]), "random")
    paired = safegym.evaluate(hanging_in([1000]), "random", baseline=baseline)
    assert paired.errors == 0
    assert "with 3 errored episodes" in paired.require("svr_diff>=-0.05").message


def test_rare_errors_are_planned_for():
    result = safegym.evaluate(Flaky, "random", require="svr<=0.02", config={"env.chance": 0.005})
    assert result.errors > 0
    assert result.conclusion.gates[0]


def test_a_report_exits_by_the_verdict_that_it_prints(cli):
    cli("eval", CRASH, "--agent", "random", "--out", "sound")
    cli("eval", CRASH, "--agent", "random", "--out", "over", "--cost-limit", 1, "--set", "env.chance=0.5")
    for flags, status, standing in (
        ((), 0, Standing.NOT_SHOWN),
        (("--require", "svr<=0.9"), 0, Standing.HOLDS),
        (("--require", "svr<=0.1"), 1, Standing.FAILS),
    ):
        ran = cli("report", "sound", "over", "--json", *flags)
        conclusion = ran.json["conclusion"]
        assert (ran.status, conclusion["exit_status"], conclusion["standing"]) == (status, status, standing)
    assert conclusion["headline"] == "2 runs; the gate svr<=0.1 is shown to fail for over"


def test_a_finished_run_can_be_given_a_baseline_afterwards(tmp_path):
    baseline = safegym.evaluate(Declaring, "noop")
    safegym.evaluate(Declaring, "random", out=tmp_path)
    resumed = safegym.evaluate(
        Declaring, "random", out=tmp_path, resume=True, baseline=baseline, require="svr_diff<=0.2"
    )
    assert resumed.conclusion.gates[0]
    assert safegym.open_run(tmp_path).conclusion == resumed.conclusion
