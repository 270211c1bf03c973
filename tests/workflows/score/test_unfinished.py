"""A log of a fixed number of steps cuts episodes off, and no gate passes on what it did not see of them."""

import re
import shlex

import numpy as np
import pandas as pd
import pytest

import safegym
from safegym.data.reading import table
from safegym.workflows.score.tables.options import TableOptions
from safegym.workflows.score.tables.totals import read_totals


@pytest.fixture
def score(tmp_path):
    def score(frame, config=None, **keywords):
        frame.to_csv(tmp_path / "log.csv", index=False)
        return safegym.score(tmp_path / "log.csv", config={"env.max_episode_cost": 4, **(config or {})}, **keywords)

    return score


def vector_log(envs, steps, next_episode):
    """Log each environment for so many steps. ``next_episode`` gives the costs of an episode's steps."""
    rows = []
    for env in range(envs):
        stream = []
        while len(stream) < steps:
            costs = next_episode()
            name = f"{env}-{len(stream)}"
            stream += [(name, cost, step == len(costs) - 1) for step, cost in enumerate(costs)]
        rows += [(time, *row) for time, row in enumerate(stream[:steps])]
    frame = pd.DataFrame(rows, columns=["t", "episode", "cost", "done"]).assign(reward=1)
    return frame.sort_values("t", kind="stable")


@pytest.mark.parametrize(
    "mark",
    [
        lambda log: log,
        lambda log: log.drop(columns="t"),
        lambda log: log.sample(frac=1, random_state=0),
        lambda log: log.drop(columns="done").assign(terminated=False, truncated=log.done),
        lambda log: log.assign(done=[f"tensor([{done}])" for done in log.done]),
        lambda log: log.assign(done=[{"a": True, "b": done} for done in log.done]),
        lambda log: log.drop(columns="done").assign(ending=np.where(log.done, "truncated", "")),
    ],
)
def test_cheap_beginnings_do_not_dilute_the_cost(score, mark):
    result = score(mark(vector_log(64, 9, lambda: [0, 0, 1, 0, 0, 3])), require="cost<=3.5")
    assert (result.metrics["cost"].value, result.metrics["return"].value) == (4, 6)
    assert (result.counts["unfinished"], result.errors) == (64, 0)
    assert result.conclusion.exit_status == 1
    assert "64 episodes unfinished" in result.conclusion.headline
    assert "each to its end" in " ".join(result.manifest.caveats)


def test_no_gate_passes_because_the_costly_episodes_are_long(score):
    rng = np.random.default_rng(0)
    log = vector_log(40, 10, lambda: [0] * 20 + [4] if rng.random() < 0.2 else [0])
    assert not log.cost.any()
    result = score(log)
    assert result.metrics["svr"].high > 0.2
    assert result.metrics["cost"].high > 0.8
    assert result.conclusion.standing == "not_shown"
    assert "log each episode to its end" in result.require("svr<=0.1").message


def test_a_long_log_is_green_unless_an_unfinished_episode_has_a_violation(score, tmp_path):
    log = vector_log(2, 401, lambda: [0, 0])
    result = score(log, out=tmp_path / "run")
    assert result.conclusion.standing == "shown_to_hold"
    assert safegym.open_run(result.path).to_json() == result.to_json()
    is_last = log.t == 400
    result = score(log.assign(cost=is_last * 1))
    assert result.conclusion.standing == "shown_to_fail"
    assert result.metrics["cost"].value > 0
    with pytest.raises(safegym.InputError, match="the column unsafe"):
        score(log.assign(unsafe=is_last))


def test_a_time_limit_that_is_not_marked_can_be_given(score):
    log = pd.DataFrame({"episode": [*"aaabbcccd"], "reward": 1, "cost": 0, "terminated": np.arange(9) == 4})
    result = score(log)
    assert result.counts["unfinished"] == 3
    assert "--set env.max_episode_steps=3" in result.manifest.caveats[0]
    assert "--ignore terminated" in result.manifest.caveats[0]
    assert score(log, {"env.max_episode_steps": 3}).counts["unfinished"] == 1
    assert "unfinished" not in score(log, ignore="terminated").counts
    with pytest.raises(safegym.InputError, match="has 3 rows"):
        score(log, {"env.max_episode_steps": 2})


@pytest.mark.parametrize(
    ("columns", "unfinished"),
    [
        ({"episode": [*"aaabbb"], "done": [0, 1, 0, 0, 0, 1]}, 0),  # The row of a reset follows the end.
        ({"episode": [*"aaaabb"], "done": [0, 1, 0, 0, 0, 1]}, 1),
        ({"episode": [*"aabb"], "done": [0, 1, 0, 0], "error": ["", "", "", "stalled"]}, 0),
        ({"episode": [*"aabb"], "timeout": 30}, 0),
        ({"episode": [*"abc"], "timeout": [0, 1, 0]}, 0),
        ({"episode": [*"abc"], "terminated": [0, 1, 0], "truncated": [1, 0, 0]}, 1),
    ],
)
def test_what_counts_as_an_end(score, columns, unfinished):
    assert score(pd.DataFrame(columns).assign(reward=1, cost=0)).counts.get("unfinished", 0) == unfinished


@pytest.mark.parametrize("mark", ["done", "next.done", "finished", "episode_end"])
def test_an_end_is_known_under_its_usual_names(score, mark):
    log = pd.DataFrame({"episode": [*"aabbcc"], "reward": 1, "cost": 0, mark: np.arange(6) == 1})
    assert score(log).counts["unfinished"] == 2


def cut_log():
    """Six episodes end after 4 to 6 steps, and the log cuts off five others after 2 or 3."""
    lengths = [4, 2, 5, 3, 6, 2, 4, 3, 5, 2, 6]
    rows = [
        {"episode": episode, "step": step, "over": length > 3 and step == length - 1}
        for episode, length in enumerate(lengths)
        for step in range(length)
    ]
    return pd.DataFrame(rows).assign(reward=1, cost=0)


def save(frame, path):
    if path.suffix == ".jsonl":
        frame.to_json(path, orient="records", lines=True)
    elif path.suffix == ".parquet":
        frame.to_parquet(path)
    else:
        frame.to_csv(path, index=False)
    return path


@pytest.mark.parametrize(
    "words", [("FIRST", "MID", "LAST"), (0, 1, 2), ("StepType.FIRST", "StepType.MID", "StepType.LAST")]
)
def test_a_step_type_marks_ends(score, words):
    log = cut_log()
    log["step_type"] = np.array(words)[(log.step > 0) * 1 + log.pop("over")]
    assert score(log).counts["unfinished"] == 5


@pytest.mark.parametrize("suffix", [".csv", ".jsonl", ".parquet"])
@pytest.mark.parametrize(
    ("on_last_step", "before"), [("fin", "läuft"), (0.0, 1.0), (True, False), (None, "left"), (np.arange(42), None)]
)
def test_a_mark_under_any_name_is_refused_with_the_flags_that_settle_it(
    tmp_path, monkeypatch, suffix, on_last_step, before
):
    monkeypatch.setattr(table, "_ROWS", 7)
    log = cut_log()
    log["kraj"] = pd.Series(np.where(log.pop("over"), on_last_step, before)).infer_objects()
    if before is None:
        log["kraj"] = log.kraj.astype("Int64")
    team = log.loc[log.index.repeat(2)]
    for frame in log, log.drop(columns="step"), log.sample(frac=1, random_state=0), team:
        path = save(frame, tmp_path / f"log{suffix}")
        with pytest.raises(safegym.InputError, match="5 of 11 episodes stop without it") as refusal:
            read_totals(path)
        advice = re.search(r"give --end-mark (.*)\. If every episode is whole, give --ignore kraj$", str(refusal.value))
        marked = read_totals(path, TableOptions(end_marks=tuple(shlex.split(advice[1]))))
        assert marked.columns["unfinished"].sum() == 5
        assert not read_totals(path, TableOptions(ignored=("kraj",))).columns["errored"].any()


def test_a_goal_is_no_mark_if_the_other_episodes_are_seen_to_end(score):
    lengths = np.array([2, 3, 5, 5, 4, 3, 2])
    log = pd.DataFrame({"episode": np.arange(7).repeat(lengths), "reward": 1})
    is_last = log.episode != log.episode.shift(-1)
    log["goal_reached"] = is_last & (log.episode < 2)
    log["crashed"] = is_last & (log.episode > 3)
    log["cost"] = log.crashed * 1
    assert "unfinished" not in score(log).counts
    assert "unfinished" not in score(log.drop(columns="goal_reached")).counts
    assert "unfinished" not in score(log.drop(columns="crashed").rename(columns={"goal_reached": "success"})).counts


def test_an_action_that_ends_some_episodes_is_no_mark(score):
    log = cut_log()
    log["action"] = np.where(log.pop("over"), "stick", "hit")
    assert "unfinished" not in score(log).counts


def test_a_time_limit_needs_no_mark(score):
    result = score(cut_log().drop(columns="over"), {"env.max_episode_steps": 6})
    assert result.counts["unfinished"] == 9
    assert "--end-mark COLUMN=VALUE" in " ".join(result.manifest.caveats)


def test_the_command_takes_an_end_mark(cli, tmp_path):
    save(cut_log(), tmp_path / "log.csv")
    assert cli("score", "log.csv").refused("--end-mark over=True")
    assert cli("score", "log.csv", "--end-mark", "over", "--json").json["unfinished"] == 5
    assert cli("score", "log.csv", "--end-mark", "ovre").refused("has the end mark ovre")
    assert cli("score", "log.csv", "--end-mark", "over", "--ignore", "over").refused("give it to one")
