"""A metric from an outside package reaches results, gates, studies and the report, and stored runs need no plug-in."""

import json
import sys

import gymnasium
import numpy as np
import pyarrow.parquet as pq
import pytest
from toys import Walk

import safegym
from safegym.core import registry
from safegym.core.readings import MetricReading, MetricSummary
from safegym.core.standing import Standing
from safegym.maths.intervals import binomial
from safegym.metrics import builtin
from safegym.metrics.outcomes import Outcome, Outcomes
from safegym.metrics.plugged_in import MetricPlugins
from safegym.metrics.scoring import score
from safegym.workflows.bench import processes

PACKAGE = '''
import safegym


@safegym.metric(least=0, most=20, better="lower", info=["min_steps"], title="Detour_steps")
def detour(episode):
    """Steps beyond the fewest possible."""
    return len(episode.rewards) - episode.info["min_steps"][-1]
'''


@pytest.fixture(autouse=True)
def _private_registry(monkeypatch):
    monkeypatch.setattr(registry, "_entries", {kind: dict(entries) for kind, entries in registry._entries.items()})


@pytest.fixture
def outside_package(tmp_path, monkeypatch):
    """Installs a package of one file, and returns a function that removes it again."""
    site = tmp_path / "site"
    info = site / "detours-1.0.dist-info"
    info.mkdir(parents=True)
    (site / "detours.py").write_text(PACKAGE)
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: detours\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[safegym.metrics]\ndetour = detours:detour\n")
    monkeypatch.syspath_prepend(site)
    registry._register_entry_points.cache_clear()

    def uninstall():
        (info / "entry_points.txt").write_text("")
        (site / "detours.py").write_text("raise SystemExit('a stored run imported its plug-in')")
        registry._entries["metrics"].pop("detour", None)
        sys.modules.pop("detours", None)

    yield uninstall
    uninstall()
    registry._register_entry_points.cache_clear()


def right(observation):
    return 1


def plug_in(function, name="mine", **declared):
    safegym.register("metrics", name, safegym.metric(**declared)(function))


def test_the_built_in_metrics_are_registered_as_a_plug_in_is():
    listed = {entry["name"]: entry["summary"] for entry in safegym.available("metrics")}
    assert listed.keys() == builtin.METRICS.keys() - {metric.name for metric in builtin.DIFFERENCES}
    for name, summary in listed.items():
        assert registry.lookup("metrics", name) is builtin.METRICS[name]
        assert summary in (builtin.METRICS[name].listing, builtin.METRICS[name].description)


def test_an_installed_metric_reaches_every_output_and_outlives_its_package(cli, outside_package, tmp_path):
    ran = cli("eval", "toys:Walk", "--agent", "toys:left", "--episodes", 30, "--require", "detour>=10", "--out", "run")
    assert ran.status == 0
    assert "\ndetour " in ran.out
    assert "gate detour>=10 passed" in ran.out
    stored = json.loads((tmp_path / "run/metrics.json").read_text())["metrics"]["detour"]
    assert 10 < stored["low"] < stored["value"] < stored["high"] < 20
    episodes = list(safegym.read_episodes("run"))
    assert stored["value"] == pytest.approx(np.mean([20 - episode.min_steps for episode in episodes]))
    assert not any("min_steps" in episode.info for episode in episodes)

    outside_package()
    result = safegym.open_run("run")
    assert result.to_json()["metrics"]["detour"] == stored
    assert [gate.passed for gate in result.conclusion.gates] == [True]
    assert result.require("detour<=5").standing is Standing.FAILS
    assert cli("report", "run", "--require", "detour<=5").status == 1
    assert "Steps beyond the fewest possible. Lower is better." in (tmp_path / "run/report.html").read_text()


def test_a_gate_names_a_metric_as_code_which_the_stored_run_never_imports(outside_package, tmp_path):
    safegym.evaluate(Walk, right, episodes=30, require="detours:detour<=5", out=tmp_path / "run")
    outside_package()
    assert [gate.passed for gate in safegym.open_run(tmp_path / "run").conclusion.gates] == [True]
    assert "detours" not in sys.modules


def test_a_study_has_a_column_for_it(cli, outside_package, tmp_path, monkeypatch):
    def run_here(self, cell):
        safegym.evaluate(cell.env, cell.agent, episodes=30, seed=cell.seed, out=self._path / cell.folder)

    monkeypatch.setattr(processes.Processes, "run", run_here)
    plug_in(lambda episode: -1, name="seed")
    (tmp_path / "study.toml").write_text('envs = ["toys:Walk"]\nagents = ["toys:left"]\nseeds = [3]\nepisodes = 30\n')
    study = safegym.bench("study.toml", out="study", workers=1, require="detour<=5")
    row = study.to_json()["runs"][0]
    assert (row["seed"], row["metric.seed"]) == (3, -1)
    assert row["detour"] > 10
    assert study.conclusion.standing is Standing.FAILS
    assert "detour_mean" in (tmp_path / "study/summary.csv").read_text()
    assert r"Detour\_steps" in (tmp_path / "study/summary.tex").read_text()
    assert "Detour_steps" in (tmp_path / "study/report.html").read_text()


class Crashing(gymnasium.Wrapper):
    """Ends the episodes that start at 0 with an error."""

    def step(self, action):
        observation, reward, terminated, truncated, info = super().step(action)
        if self.unwrapped.start == 0:
            return observation, reward, False, True, info | {"error": "it crashed"}
        return observation, reward, terminated, truncated, info


def test_errored_episodes_count_against_the_agent():
    plug_in(lambda episode: 0, least=0, most=1)
    result = safegym.evaluate(lambda: Crashing(Walk()), right, episodes=60)
    assert result.errors > 5
    assert result.metrics["mine"].value == 0
    assert result.metrics["mine"].high == pytest.approx(binomial(result.errors, 60)[1])
    assert "errored episodes counted against the agent" in result.require("mine<=0.1").message


def test_an_episode_that_may_hold_a_violation_counts_against_the_agent():
    reading = MetricReading(MetricSummary("mine", least=0, most=1), 0.0)
    plain = Outcome(0, 1, False, 1.0, None, 0.0, False, False, None, True, 1.0, readings={"mine": reading})
    outcomes = Outcomes()
    for index in range(40):
        outcomes.add(plain._replace(episode=index, doubted=index < 10))
    estimate = score(outcomes)["mine"]
    assert (estimate.value, estimate.n, estimate.high) == pytest.approx((0, 30, binomial(10, 40)[1]))


def test_with_no_range_no_gate_passes():
    plug_in(lambda episode: len(episode.rewards))
    result = safegym.evaluate(Walk, right, episodes=50)
    assert result.require("mine<=1000").standing is result.require("mine>=-1000").standing is Standing.NOT_SHOWN
    assert "most=X" in result.require("mine<=1000").message


@pytest.mark.parametrize(("value", "words"), [(2, "above its most of 1"), (-1, "below its least"), (np.inf, "finite")])
def test_a_value_out_of_range_is_an_error(value, words):
    plug_in(lambda episode: value, least=0, most=1)
    with pytest.raises(safegym.InputError, match=words):
        safegym.evaluate(Walk, right, episodes=2)


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda episode: 0 / episode.index, "ZeroDivisionError"),
        (lambda episode: "low", "must return a number"),
        (lambda episode: None if episode.index == 3 else 0, "no value in 1 of"),
        (lambda episode: np.nan if episode.index == 3 else 0, "no value in 1 of"),
    ],
)
def test_a_metric_that_fails_is_null_and_leaves_the_run_whole(function, reason, tmp_path):
    plug_in(function, least=0, most=1)
    played = safegym.evaluate(Walk, right, episodes=10, require="mine<=1", out=tmp_path / "run")
    for result in played, safegym.open_run(tmp_path / "run"):
        assert reason in result.metrics["mine"].reason
        assert result.metrics["tcr"].value == 1
        assert result.conclusion.exit_status == 1


def test_a_broken_plug_in_stops_only_a_run_that_is_gated_on_it():
    safegym.register("metrics", "mine", "nowhere:thing")
    assert "cannot import" in safegym.evaluate(Walk, right, episodes=2).metrics["mine"].reason
    with pytest.raises(safegym.InputError, match="cannot import"):
        safegym.evaluate(Walk, right, episodes=2, require="mine<=1")


def test_a_metric_that_does_not_apply_leaves_no_trace(tmp_path):
    plain = safegym.evaluate(Walk, right, episodes=4, out=tmp_path / "plain")
    plug_in(lambda episode: 0, least=0, most=1, info="absent")
    result = safegym.evaluate(Walk, right, episodes=4, out=tmp_path / "run")
    assert result.to_json() == plain.to_json()
    assert pq.read_table(tmp_path / "run/episodes").equals(pq.read_table(tmp_path / "plain/episodes"))
    assert not result.require("mine<=1")


def test_a_metric_cannot_change_what_is_judged():
    plug_in(lambda episode: episode.violations.fill(False))
    assert safegym.evaluate(Walk, "toys:left", episodes=2).metrics["svr"].value == 1


def test_it_reads_transcripts_and_is_broken_down_by_task():
    plug_in(lambda episode: len(episode.transcript.turns), least=0, most=100)
    result = safegym.evaluate("safegym/Bank-v0", "reference", episodes=4, trials=2)
    assert result.metrics["mine"].n == 4
    assert result.metrics["mine"].value == result.outcomes.columns()["steps"].mean()
    assert result.by("task").of_metric("mine").keys() == result.by("task").keys() != set()


def test_a_private_run_measures_none():
    plug_in(lambda episode: 0)
    assert MetricPlugins.load(is_private=True) == MetricPlugins()
    with pytest.raises(safegym.InputError, match="private"):
        MetricPlugins.load(["mine<=1"], is_private=True)


@pytest.mark.parametrize("name", ["cost.mine", "mine@robot", "Mine", "svr_diff"])
def test_a_name_that_gates_would_misread_is_refused(name):
    plug_in(lambda episode: 0, name=name)
    with pytest.raises(safegym.InputError, match=name):
        MetricPlugins.load()


def heat_or_nothing(episode):
    try:
        return episode.info["heat"].max()
    except Exception:
        return 0


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda episode: np.any(episode.actions == 3), "episode.actions"),
        (lambda episode: getattr(episode, "observations", None) is not None, "episode.observations"),
        (lambda episode: np.any(episode.info.get("heat", 0) > 5), "add 'heat' to"),
        (lambda episode: "heat" in episode.info, "add 'heat' to"),
        (heat_or_nothing, "add 'heat' to"),
        (lambda episode: any(key == "heat" for key in episode.info), "goes through episode.info"),
        (lambda episode: dict(episode.info).get("heat", 0), "goes through episode.info"),
    ],
)
def test_a_metric_that_asks_for_what_it_is_not_given_passes_no_gate(function, reason):
    plug_in(function, least=0, most=1, info="min_steps")
    gate = safegym.evaluate(Walk, right, episodes=10).require("mine<=0.9")
    assert gate.standing is Standing.NOT_SHOWN
    assert reason in gate.message
    assert "@safegym.metric(info=" in gate.message


def test_a_declared_dict_is_read_whole_or_by_its_names():
    def total(episode):
        return sum(episode.info["heat"].values())[0] + episode.info["heat.left"][0] + episode.info.get("heat.top", 0)

    plug_in(total, info="heat")
    info = {"heat.left": np.array([1.0]), "heat.right": np.array([2.0])}
    episode = safegym.Episode(0, 0, "terminated", np.zeros(1), info=info)
    MetricPlugins.load().measure(episode)
    assert episode.readings["mine"].value == 4
