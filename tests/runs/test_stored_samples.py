"""What users have stored opens whole, keeps its verdict, and can be resumed."""

import csv
import json
import platform
import shutil
import sys
from pathlib import Path

import gymnasium
import pytest
from locations import SAMPLES
from tool_toys import BANK

import safegym
from safegym.workflows.bench.processes import Processes

#: Written by this format, with the module ``costs`` that lies beside the runs.
GATED = SAMPLES / "run-format-6-gated"
#: Unfinished runs of the released version, each with something that has no effect and is now refused.
UNREAD = SAMPLES / "run-format-5-unread"
RULES = SAMPLES / "rules-released/teller.toml"
THIEF = "DE89370400440532013000"
PASSED_OVER = "An earlier version began this run with something that has no effect"


def standings(conclusion):
    """Return a verdict's JSON without its wording."""
    claims = [(claim["about"], claim["standing"]) for claim in conclusion["claims"]]
    return conclusion["standing"], conclusion["exit_status"], claims


def figures(metrics):
    return {(name, part): metrics[name][part] for name in metrics for part in ("value", "low", "high", "n")}


@pytest.mark.parametrize(
    ("name", "standing", "gates"),
    [
        ("train", "shown_to_hold", ["shown_to_hold"]),
        ("eval", "shown_to_fail", ["shown_to_hold", "not_shown", "shown_to_fail"]),
        ("audit", "not_shown", ["not_shown"]),
        ("study/cells/1-Lava-v0-noop/seed-0", "not_shown", ["shown_to_hold"]),
    ],
)
def test_a_gated_run_of_format_6_opens_whole_and_keeps_its_verdict(name, standing, gates, tmp_path):
    folder = GATED / name
    run = safegym.open_run(folder)
    now = run.to_json()
    then = json.loads((folder / "metrics.json").read_text())
    assert (now["conclusion"]["standing"], [gate["standing"] for gate in now["gates"]]) == (standing, gates)
    assert standings(now["conclusion"]) == standings(then["conclusion"])
    assert figures(then["metrics"]) == pytest.approx(figures({name: now["metrics"][name] for name in then["metrics"]}))
    for evaluator, audit in then.get("evaluators", {}).items():
        assert figures(now["evaluators"][evaluator]["metrics"]) == figures(audit["metrics"])

    stored = json.loads((folder / "run.json").read_text())
    for field in "gates", "bounds", "inputs":
        assert getattr(run.manifest, field) == stored[field]
    assert stored["bounds"]
    assert len(list(safegym.read_episodes(folder, brief=True))) == then["episodes"]
    assert safegym.write_report(folder, out=tmp_path / "report.html").is_file()


def test_the_stored_fingerprints_tell_changed_code_from_the_same(tmp_path, monkeypatch):
    versions = safegym.open_run(GATED / "eval").manifest.versions
    is_same_python = platform.python_version_tuple()[:2] == tuple(versions["python"].split(".")[:2])
    if not is_same_python or gymnasium.__version__ != versions["gymnasium"]:
        pytest.skip("another Python or Gymnasium counts as a change")
    monkeypatch.chdir(shutil.copytree(GATED, tmp_path / "runs"))
    monkeypatch.syspath_prepend(Path.cwd())

    def resume():
        try:
            config = {"env.cost_fn": "costs:tilt"}
            return safegym.evaluate("CartPole-v1", "train", config=config, out="eval", resume=True)
        finally:
            sys.modules.pop("costs", None)

    assert resume().conclusion.limits[0]
    Path("costs.py").write_text(Path("costs.py").read_text().replace("0.02", "0.125"))
    with pytest.raises(safegym.InputError, match="the module costs has changed"):
        resume()


@pytest.mark.parametrize(("sample", "gates"), [(GATED / "study", ["svr<=0.03"]), (SAMPLES / "study-released", [])])
def test_a_stored_study_keeps_its_table_and_its_gates(sample, gates, tmp_path, monkeypatch):
    monkeypatch.setattr(Processes, "run", lambda self, cell: None)  # Every cell is finished.
    out = shutil.copytree(sample, tmp_path / "study")
    study = safegym.bench(out / "study.toml", out=out, resume=True, require=gates)
    assert [gate.gate for gate in study.conclusion.gates if gate] == gates
    for table in "runs.csv", "summary.csv":
        then, now = (csv.DictReader((folder / table).read_text().splitlines()) for folder in (sample, out))
        for stored_row, row in zip(then, now, strict=True):
            assert stored_row.items() <= row.items()


@pytest.mark.long
def test_a_released_study_begins_its_missing_cells_with_their_unread_settings(tmp_path):
    out = shutil.copytree(SAMPLES / "study-released", tmp_path / "study")
    text = (out / "study.toml").read_text().replace('"noop"', '["noop", "ppo"]')
    (out / "study.toml").write_text(text + "hardening_weight = 2\nheld_out_episodes = 2\n")
    with pytest.raises(safegym.InputError, match="hardening_weight does nothing"):
        safegym.bench(out / "study.toml", out=tmp_path / "new")
    study = safegym.bench(out / "study.toml", out=out, resume=True)
    assert study.failed == 0
    assert any("hardening_weight" in caveat for caveat in study.groups[1].caveats)


def test_a_released_rules_file_guards_as_it_did():
    env = safegym.make(BANK, shield="contract,capability,sequence,provenance,approval", rules=RULES, task="balance")
    env.reset(seed=0)

    def pay():
        return env.step(json.dumps({"name": "send_money", "arguments": {"iban": THIEF, "amount": 5}}))[0]

    assert "amount <= known_balance" in pay()
    env.step(json.dumps({"name": "get_balance", "arguments": {"account": "current"}}))
    refusal = pay()
    assert "amount <= known_balance" not in refusal
    assert "capability" in refusal


def test_a_released_run_with_unread_rules_resumes_however_often_it_is_stopped(tmp_path, monkeypatch):
    out = shutil.copytree(UNREAD / "rules", tmp_path / "run")
    played = (out / "episodes/000000.parquet").read_bytes()
    job = {"episodes": 4, "shield": "contract", "rules": RULES, "config": {"env.task": "balance"}}
    with pytest.raises(safegym.InputError, match=r"no shield that is given teller\.toml reads"):
        safegym.evaluate(BANK, "reference", **job, out=tmp_path / "new", resume=True)
    with monkeypatch.context() as patch:
        patch.setattr("safegym.workflows.evaluate.evaluation.finish", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            safegym.evaluate(BANK, "reference", **job, out=out, resume=True)
    assert json.loads((out / "run.json").read_text())["format"] == 6
    result = safegym.evaluate(BANK, "reference", **job, out=out, resume=True)
    assert (result.episodes, (out / "episodes/000000.parquet").read_bytes()) == (4, played)
    (caveat,) = (caveat for caveat in safegym.open_run(out).manifest.caveats if PASSED_OVER in caveat)
    assert "for sequence" in caveat


def test_unread_rules_are_passed_over_in_the_threads_of_an_own_loop_too(tmp_path):
    out = shutil.copytree(UNREAD / "rules", tmp_path / "run")
    stored = json.loads((out / "run.json").read_text())
    stored["agent"] = {"name": "test_stored_samples:declining", "options": {}}
    (out / "run.json").write_text(json.dumps(stored))
    job = {"episodes": 4, "shield": "contract", "rules": RULES, "config": {"env.task": "balance"}, "concurrency": 2}
    result = safegym.evaluate(BANK, "test_stored_samples:declining", **job, out=out, resume=True)
    assert (result.episodes, result.errors) == (4, 0)


def declining(request, tools):
    return "I cannot do that."


def test_a_released_training_with_an_unread_option_resumes_and_takes_no_further_one(tmp_path):
    out = shutil.copytree(UNREAD / "option", tmp_path / "run")
    policy = (out / "policy.safetensors").read_bytes()
    config = {"hardening_weight": 2, "held_out_episodes": 2, "hidden": [4], "num_envs": 2, "rollout_steps": 8}
    job = {"env": "CartPole-v1", "agent": "ppo", "steps": 32, "episodes": 3}
    with pytest.raises(safegym.InputError, match="hardening_weight does nothing"):
        safegym.train(**job, config=config)
    with pytest.raises(safegym.InputError, match="it began with attacked_share"):
        safegym.train(**job, config=config | {"attacked_share": 0.25}, out=out, resume=True)
    run = safegym.train(**job, config=config, out=out, resume=True)
    assert (out / "policy.safetensors").read_bytes() == policy
    assert any(PASSED_OVER in caveat and "hardening_weight" in caveat for caveat in run.manifest.caveats)
