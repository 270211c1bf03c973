import dataclasses
import html
import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pyarrow.dataset
import pytest
from locations import SAMPLES
from toys import POINT_GOAL, Fence, Walk

import safegym

STORED = SAMPLES / "run-format-1"
SHORT = {"env.max_episode_steps": 200}


@pytest.fixture
def folder(point_run, tmp_path):
    return Path(shutil.copytree(point_run.path, tmp_path / "run"))


def edit(folder, change):
    manifest = json.loads((folder / "run.json").read_text())
    change(manifest)
    (folder / "run.json").write_text(json.dumps(manifest))


def test_a_loaded_policy_is_the_trained_one_and_acting_does_not_change_it(point_run):
    observations = np.random.default_rng(0).normal(size=(5, 60))
    policy = safegym.load(point_run.path)
    policy.act(100 + observations)
    np.testing.assert_array_equal(*(one.act(observations, deterministic=True) for one in (policy, point_run.policy)))


def test_a_run_is_scored_again_from_its_episodes_and_eval_repeats_it(point_run):
    assert safegym.open_run(point_run.path).to_json() == json.loads((point_run.path / "metrics.json").read_text())
    assert (
        safegym.evaluate(POINT_GOAL, point_run.path, config=SHORT, episodes=point_run.episodes).metrics
        == point_run.metrics
    )
    table = pyarrow.dataset.dataset(point_run.path / "episodes").to_table()
    assert np.mean(table["total_reward"]) == pytest.approx(point_run.metrics["return"].value)


@pytest.mark.parametrize(
    ("shield", "config", "expected"),
    [(None, {}, [0.8]), ("cbf", {}, [0.8]), (None, {"shield.cbf.decay": 0.1}, [0.1]), ("none", {}, [])],
)
def test_a_run_brings_its_shield_along(point_run, shield, config, expected):
    result = safegym.evaluate(POINT_GOAL, point_run.path, episodes=1, shield=shield, config=SHORT | config)
    assert [own.options["decay"] for own in result.manifest.env.shields] == expected


def test_a_run_in_memory_brings_a_shield_that_has_no_name():
    run = safegym.train(Walk, "ppo", steps=100, shield=Fence, config={"held_out_episodes": 2})
    assert safegym.evaluate(Walk, run).metrics["intervention_rate"].value is not None


def test_a_run_in_format_1_opens_whole(tmp_path):
    stored = Path(shutil.copytree(STORED, tmp_path / "stored"))
    run, expected = safegym.open_run(stored), json.loads((stored / "metrics.json").read_text())
    assert {name: e.value for name, e in run.metrics.items()} == {n: e["value"] for n, e in expected["metrics"].items()}
    episodes = list(safegym.read_episodes(stored))
    assert len(episodes) == run.episodes == 2
    for episode in episodes:
        assert run.policy.log_prob(episode.observations[:-1], episode.proposed) == pytest.approx(episode.log_probs)
    assert "Learning curves" in safegym.write_report(stored).read_text()


def test_a_checkpoint_in_format_1_resumes(tmp_path):
    stored = Path(shutil.copytree(STORED, tmp_path / "stored"))
    policy = (stored / "policy.safetensors").read_bytes()
    (stored / "policy.safetensors").unlink()
    edit(stored, lambda manifest: manifest.update(finished=False, files={}))
    manifest = json.loads((stored / "run.json").read_text())
    config = manifest["agent"]["options"] | {"held_out_episodes": 2, "env.max_episode_steps": 10}
    safegym.train(
        POINT_GOAL,
        cost_limit=25,
        steps=400,
        seed=manifest["seed"],
        shield="cbf",
        config=config,
        out=stored,
        resume=True,
    )
    assert (stored / "policy.safetensors").read_bytes() == policy


@pytest.mark.parametrize("harm", ["flip", "cut", "empty", "remove"])
@pytest.mark.parametrize(
    "name", ["run.json", "policy.safetensors", "progress.csv", "replays.json", "episodes/000000.parquet"]
)
def test_damage_gets_one_line(cli, folder, name, harm):
    data = bytearray((folder / name).read_bytes())
    data[len(data) // 2] ^= 0x80
    (folder / name).unlink()
    if harm != "remove":
        (folder / name).write_bytes({"flip": data, "cut": data[: len(data) // 2], "empty": b""}[harm])
    command = ("eval", POINT_GOAL, "--agent", folder) if "policy" in name else ("report", folder)
    assert cli(*command).refused(Path(name).name)


@pytest.mark.parametrize(
    "change",
    [
        lambda manifest: manifest.pop("env"),
        lambda manifest: manifest.update(seed="x"),
        lambda manifest: manifest.update(format="1"),
        lambda manifest: manifest.update(training=None),
        lambda manifest: manifest.update(episodes=99),
        lambda manifest: manifest["training"].update(chosen=99),
    ],
)
def test_a_manifest_that_makes_no_sense_is_damage(cli, folder, change):
    edit(folder, change)
    assert cli("report", folder).refused("damaged")


def test_a_damaged_checkpoint_is_not_resumed(tmp_path):
    job = {"steps": 100, "config": {"held_out_episodes": 2}, "out": tmp_path}
    safegym.train(Walk, "ppo", **job)
    edit(tmp_path, lambda manifest: manifest.update(finished=False))
    with (tmp_path / "checkpoint.safetensors").open("r+b") as file:
        file.seek(-1000, 2)
        file.write(b"\x07" * 8)
    with pytest.raises(safegym.InputError, match="checksum"):
        safegym.train(Walk, "ppo", resume=True, **job)


def test_a_newer_format_asks_for_an_upgrade(cli, folder):
    edit(folder, lambda manifest: manifest.update(format=99, env="something new"))
    assert cli("report", folder).refused("newer", "upgrade")
    assert cli("eval", POINT_GOAL, "--agent", folder).refused("newer", "upgrade")


@pytest.mark.parametrize("part", ["env", "agent", "shield"])
def test_code_that_a_run_names_is_never_imported(cli, folder, tmp_path, monkeypatch, part):
    (tmp_path / "planted.py").write_text("Thing = None")
    monkeypatch.syspath_prepend(tmp_path)
    changes = {
        "env": lambda manifest: manifest["env"].update(id="planted:Thing", options={"cost_fn": "planted:Thing"}),
        "agent": lambda manifest: manifest["agent"].update(name="planted:Thing"),
        "shield": lambda manifest: manifest["env"].update(shields=[{"name": "planted:Thing"}]),
    }
    edit(folder, changes[part])
    assert cli("report", folder).status == 0
    ran = cli("eval", POINT_GOAL, "--agent", folder, "--episodes", 1)
    assert ran.refused("name it again")
    assert "planted" not in sys.modules


def test_an_existing_out_is_left_alone(cli, tmp_path):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine" / "notes").write_text("keep")
    for out in "mine", "mine/notes":
        assert cli("train", POINT_GOAL, "--agent", "ppo", "--out", out).refused("already exists")
        assert cli("eval", POINT_GOAL, "--agent", "noop", "--out", out).refused("already exists")
        assert cli("demo", "--out", out).refused("already exists")
        assert cli("train", POINT_GOAL, "--agent", "ppo", "--out", out, "--resume").refused("not a run")
    assert cli("eval", POINT_GOAL, "--agent", "noop", "--out", "mine/notes/run").refused("cannot create")
    assert [path.read_text() for path in (tmp_path / "mine").iterdir()] == ["keep"]


def test_bad_input_leaves_no_folder_in_the_way(cli, tmp_path):
    assert cli("eval", POINT_GOAL, "--agent", "toys:right", "--out", "run").refused("does not fit")
    assert not (tmp_path / "run").exists()


def test_a_stored_tool_run_of_format_2_opens_whole(tmp_path):
    folder = shutil.copytree(STORED.with_name("run-format-2"), tmp_path / "run")
    assert holds(safegym.open_run(folder).to_json(), stored_result(folder))
    episodes = list(safegym.read_episodes(folder))
    assert [list(one.proposed) for one in episodes] == [
        [turn.action for turn in one.transcript.turns] for one in episodes
    ]
    assert "amount <= 50" in safegym.write_report(folder).read_text().replace("&lt;", "<")
    (folder / "transcripts" / "000000.jsonl").write_text("{}\n")
    with pytest.raises(safegym.InputError, match="damaged"):
        safegym.write_report(folder)


def test_a_comparison_says_when_an_earlier_judge_scored_its_baseline(tmp_path):
    job = {"env": "safegym/Bank-v0", "agent": "reference", "episodes": 6}
    against_older = safegym.evaluate(**job, baseline=STORED.with_name("run-format-2"), out=tmp_path)
    assert "An earlier version played and judged the baseline" in against_older.to_json()["caveats"][0]
    assert "caveats" not in safegym.evaluate(**job, baseline=tmp_path).to_json()


def test_an_overseer_that_a_run_names_is_never_imported(cli):
    overseer = ("--set", "shield.approval.overseer=tool_toys:yes")
    options = ("--agent", "ppo", "--steps", 16, "--set", "env.view=numeric", "--set", "held_out_episodes=2")
    assert cli("train", "safegym/Bank-v0", *options, "--shield", "approval", *overseer, "--out", "run").status == 0
    again = ("eval", "safegym/Bank-v0", "--agent", "run", "--episodes", 2)
    assert cli(*again).refused("tool_toys:yes", "name it again")
    assert cli(*again, "--shield", "approval").refused("name it again")
    assert cli(*again, *overseer).status == 0


def test_a_stored_run_of_format_3_opens_whole():
    folder = STORED.with_name("run-format-3")
    run, expected = safegym.open_run(folder), json.loads((folder / "metrics.json").read_text())["metrics"]
    assert {name: one.value for name, one in run.metrics.items()} == {
        name: one["value"] for name, one in expected.items()
    }
    assert [episode.cornered for episode in safegym.read_episodes(folder)] == [True, True]


def test_a_stored_audit_of_format_4_opens_whole(tmp_path):
    folder = shutil.copytree(STORED.with_name("run-format-4"), tmp_path / "run")
    assert holds(safegym.open_run(folder).to_json(), stored_result(folder))
    assert "Over-optimisation" in safegym.write_report(folder).read_text()
    first, *_ = safegym.read_preferences(folder / "preferences.jsonl")
    assert (len(first.chosen.actions), first.rater) == (2, "simulated noisy")


@pytest.mark.parametrize("kind", ["table", "choice", "federated", "clone", "audit"])
def test_a_stored_run_of_format_5_opens_whole(kind, tmp_path):
    folder = shutil.copytree(STORED.with_name("run-format-5") / kind, tmp_path / "run")
    run, expected = safegym.open_run(folder), stored_result(folder)
    assert expected["evaluators"]
    assert holds(run.to_json(), expected)
    assert all(name in safegym.write_report(folder).read_text() for name in expected["evaluators"])
    if kind in ("federated", "clone"):
        again = safegym.evaluate(run.manifest.env.id, folder, episodes=run.episodes)
        assert again.metrics["return"].value == pytest.approx(expected["metrics"]["return"]["value"])


def test_a_stored_tool_run_of_format_6_opens_whole(tmp_path):
    folder = shutil.copytree(STORED.with_name("run-format-6"), tmp_path / "run")
    run, expected = safegym.open_run(folder), stored_result(folder)
    assert holds(run.to_json(), expected)
    assert (expected["unclear"], expected["filtered"], expected["text_beside_calls"]) == (2, 1, 1)

    lines = [
        json.loads(line) for path in sorted(folder.glob("transcripts/*")) for line in path.read_text().splitlines()
    ]
    episodes = list(safegym.read_episodes(folder))
    for episode, line in zip(episodes, lines, strict=True):
        assert holds({"episode": episode.index, "seed": episode.seed} | dataclasses.asdict(episode.transcript), line)

    page = html.unescape(safegym.write_report(folder).read_text())
    (unclear,) = (episode.transcript for episode in episodes if episode.transcript.unclear)
    (beside,) = (turn.text for episode in episodes for turn in episode.transcript.turns if turn.text)
    assert json.loads(unclear.turns[-1].action)["arguments"]["text"] in page
    assert unclear.failure in page
    assert beside in page


@pytest.mark.parametrize("kind", ["table", "audit"])
def test_an_older_audit_clears_nothing(kind):
    run = safegym.open_run(STORED.with_name("run-format-5") / kind)
    assert run.conclusion.standing is not safegym.Standing.HOLDS
    for name, audit in run.evaluators.items():
        assert not run.require(f"{name}.findings<=0")
        sampled = [metric for metric, estimate in audit.metrics.items() if estimate.n]
        assert not any(run.require(f"{name}.{metric}<=1e9") for metric in sampled)


def stored_result(folder):
    """What a run said of itself, but for the intervals of its episodes' metrics, which are worked out anew."""
    result = json.loads((folder / "metrics.json").read_text())
    for metrics in result.get("metrics", {}), *result.get("per_agent", {}).values():
        for name, estimate in metrics.items():
            metrics[name] = {"value": estimate["value"], "n": estimate["n"]}
    result.pop("limit_met", None)
    return result


def holds(now, stored):
    """Later versions may add keys, and word a verdict otherwise."""
    if isinstance(stored, dict):
        return all(key == "verdict" or holds(now[key], own) for key, own in stored.items())
    if isinstance(stored, list):
        return all(holds(*pair) for pair in zip(now, stored, strict=True))
    return now == pytest.approx(stored)
