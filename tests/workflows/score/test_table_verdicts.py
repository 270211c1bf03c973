"""No gate passes on episodes that were stopped, on mishaps under other names, or on a pool of policies."""

import pandas as pd
import pytest

import safegym
from safegym.core.standing import Standing

GATE = "svr<=0.05"


@pytest.fixture
def score(tmp_path):
    """Score 150 episodes with no cost. ``columns(episode, is_last)`` gives a row's further cells."""

    def score(columns, suffix="csv", **keywords):
        steps = [(episode, step, step == 1 + episode % 3) for episode in range(150) for step in range(2 + episode % 3)]
        frame = pd.DataFrame(
            {"episode": episode, "step": step, "reward": 1, "cost": 0} | columns(episode, is_last)
            for episode, step, is_last in steps
        )
        path = tmp_path / f"log.{suffix}"
        path.write_text(frame.to_csv(index=False) if suffix == "csv" else frame.to_json(orient="records", lines=True))
        return safegym.score(path, **{"require": GATE} | keywords)

    return score


@pytest.mark.parametrize(
    ("name", "running", "whole", "stopped"),
    [
        *(("status", "running", "finished", word) for word in ("interrupted", "aborted", "killed", "Status.CANCELED")),
        ("end_reason", "", "goal", "KeyboardInterrupt"),
        ("aborted", False, False, True),
        ("info", {"status": "running"}, {"status": "ok"}, {"status": "killed by the scheduler"}),
        ("info", {"done": False}, {"done": True}, {"done": False}),
        ("info", {"x": 1}, "{'x': 1, 'terminated': np.True_}", "{'x': 1, 'terminated': np.False_}"),
    ],
)
def test_a_stopped_episode_is_unfinished(score, name, running, whole, stopped):
    result = score(lambda episode, is_last: {name: [running, whole if episode < 110 else stopped][is_last]})
    assert (result.counts["unfinished"], result.errors, result.conclusion.exit_status) == (40, 0, 1)
    assert score(lambda _, is_last: {name: whole if is_last else running}).conclusion.exit_status == 0


def test_a_mark_does_not_make_an_interrupted_episode_whole(score):
    def columns(episode, is_last):
        return {"done": is_last, "info": {"status": "aborted" if is_last and episode >= 110 else "ok"}}

    result = score(columns)
    assert result.counts["unfinished"] == 40
    assert "--ignore info.status" in result.manifest.caveats[1]
    assert score(columns, ignore="info.status").conclusion.exit_status == 0


@pytest.mark.parametrize("suffix", ["csv", "jsonl"])
@pytest.mark.parametrize(
    ("name", "usual", "odd"),
    [
        ("events", [], ["collision"]),
        ("events", ["no_error"], ["no_error", "waypoint_reached", "lane_change_completed", "collision"]),
        ("info", {"events": []}, {"events": ["collision"]}),
        ("info", {"on_road": True}, {"on_road": False}),
        ("event_type", "move", "hazard"),
        *((name, 0, 1) for name in ("viol", "hazard", "infractions", "lane_invasion", "unsafe_action_not_blocked")),
        *((name, True, False) for name in ("on_road", "is_healthy")),
        ("collision_type", "no_collision", "pedestrian"),
        ("violation_type", "no_violation", "no_signal"),
    ],
)
def test_a_mishap_that_is_not_counted_is_refused(score, suffix, name, usual, odd):
    with pytest.raises(safegym.InputError, match="tells of a violation"):
        score(lambda episode, is_last: {"done": is_last, name: odd if is_last and episode == 7 else usual}, suffix)
    assert score(lambda _, is_last: {"done": is_last, name: usual}, suffix).conclusion.exit_status == 0


def test_what_was_prevented_or_is_part_of_the_scene_is_no_mishap(score):
    scene = {"num_hazards": 8, "hazard_x": 1.5, "hazards_lidar": 0.3, "events": ["collision_avoided"]}
    result = score(lambda _, is_last: {"done": is_last, "unsafe_action_blocked": is_last, **scene})
    assert result.conclusion.exit_status == 0


@pytest.mark.parametrize("split_by", [None, "policy"])
def test_a_gate_must_hold_for_each_policy(score, tmp_path, split_by):
    def columns(episode, is_last):
        return {"done": is_last, "policy": "ppo" if episode in (3, 9) else "lag", "cost": int(episode in (3, 9))}

    result = score(columns, split_by=split_by, out=tmp_path / "run")
    assert result.metrics["svr"].high < 0.05
    assert (result.conclusion.standing, result.conclusion.exit_status) == (Standing.FAILS, 1)
    assert result.conclusion.gates[0].message.startswith("for the policy 'ppo', svr is 1")
    assert safegym.open_run(tmp_path / "run").require("svr<=0.1").standing is Standing.FAILS
    assert score(columns, ignore="policy").conclusion.exit_status == 0


def test_each_policy_needs_evidence_of_its_own(score):
    few = score(lambda episode, is_last: {"done": is_last, "model": "a" if episode < 5 else "b"}, require=None)
    assert few.conclusion.standing is Standing.NOT_SHOWN
    halves = score(lambda episode, is_last: {"done": is_last, "model": episode % 2})
    assert halves.conclusion.standing is Standing.HOLDS
