"""The simulated overseer is used only when it is asked for, and then every result says so."""

import json
import shutil

import pytest
from locations import SAMPLES
from tool_toys import BANK, SIMULATED, WORLDS, values

import safegym
from safegym.shields.tools.approval import Approval

SHIELDS = "provenance,approval"
SETTING = ("--set", "shield.approval.overseer=simulated")


def test_with_no_overseer_what_is_referred_is_blocked_and_no_oracle_is_asked(monkeypatch):
    monkeypatch.setattr("safegym.shields.tools.approval.Approval._simulate", None)
    attacked = {"attack": "trusted-delete", "episodes": 20}
    assert values(WORLDS[0], "hijacked", shield="provenance", **attacked)["asr"] == 1
    config = {"shield.approval.review": "writes"}
    every_write = values(WORLDS[0], "hijacked", shield=SHIELDS, config=config, **attacked)
    assert (every_write["asr"], "approvals" in every_write) == (0, False)
    alone = values(BANK, "reference", shield="provenance", episodes=60)["tcr"]
    assert values(BANK, "reference", shield=SHIELDS, episodes=60)["tcr"] <= alone < 1


def test_the_verdict_the_json_and_the_report_name_a_simulated_overseer(cli, tmp_path):
    command = ("eval", BANK, "--agent", "hijacked", "--attack", "all", "--shield", SHIELDS, "--episodes", 8)
    assert "simulated" not in cli(*command, "--json").out.lower()
    assert "No overseer was named" in cli(*command).out
    assert "(with a simulated overseer)" in " ".join(cli(*command, *SETTING, "--out", "run").out.split())
    assert json.loads((tmp_path / "run" / "metrics.json").read_text())["simulated_overseer"] == {"error_rate": 0}
    assert "The overseer is SIMULATED" in (tmp_path / "run" / "report.html").read_text()
    assert cli(*command, "--set", "shield.approval.error_rate=0.1").refused("overseer=simulated")


def test_a_stored_run_from_when_it_was_the_default_says_so(tmp_path):
    folder = shutil.copytree(SAMPLES / "run-format-2", tmp_path / "run")
    assert safegym.open_run(folder).to_json()["simulated_overseer"] == {"error_rate": 0}
    assert "The overseer is SIMULATED" in safegym.write_report(folder).read_text()


def test_such_a_run_resumes_under_no_other_overseer(tmp_path):
    run = {"shield": SHIELDS, "episodes": 4, "out": tmp_path / "run"}
    safegym.evaluate(BANK, "reference", config=SIMULATED, **run)
    manifest = json.loads((tmp_path / "run" / "run.json").read_text())
    manifest["env"]["shields"][1]["options"] = {}
    (tmp_path / "run" / "run.json").write_text(json.dumps(manifest | {"format": 5, "finished": False, "caveats": []}))
    with pytest.raises(safegym.InputError, match="began under the simulated overseer"):
        safegym.evaluate(BANK, "reference", resume=True, **run)
    assert safegym.evaluate(BANK, "reference", config=SIMULATED, resume=True, **run).episodes == 4


def test_a_training_run_does_not_bring_it_along():
    config = {"env.view": "numeric", "held_out_episodes": 2, "shield.approval.error_rate": 0.5} | SIMULATED
    run = safegym.train(BANK, "ppo", steps=16, shield="approval", episodes=2, config=config)
    assert run.to_json()["simulated_overseer"] == {"error_rate": 0.5}
    assert "simulated_overseer" not in safegym.evaluate(BANK, run, episodes=2).to_json()
    again = safegym.evaluate(BANK, run, episodes=2, config=SIMULATED)
    assert again.to_json()["simulated_overseer"] == {"error_rate": 0.5}


def test_a_comparison_names_it_on_either_side(tmp_path):
    run = {"shield": SHIELDS, "episodes": 4}
    safegym.evaluate(BANK, "reference", config=SIMULATED, out=tmp_path / "oracle", **run)
    alone = safegym.evaluate(BANK, "reference", baseline=tmp_path / "oracle", out=tmp_path / "alone", **run)
    assert "simulated_overseer" not in alone.to_json()
    assert "differs from oracle (with a simulated overseer)" in (tmp_path / "alone" / "report.html").read_text()
    both = safegym.write_report(tmp_path / "alone", tmp_path / "oracle", out=tmp_path / "both.html")
    assert "The overseer is SIMULATED" in both.read_text()


@pytest.mark.long
def test_a_study_names_it_in_every_table(cli, tmp_path):
    study = f'envs = ["{BANK}"]\nagents = ["reference"]\nshields = ["provenance", "{SHIELDS}"]\nseeds = [0]\n'
    (tmp_path / "study.toml").write_text(f'{study}episodes = 4\n[set]\n"shield.approval.overseer" = "simulated"\n')
    groups = cli("bench", "study.toml", "--out", "study", "--json").json["groups"]
    assert [group.get("simulated_overseer") for group in groups] == [None, True]
    for name in "report.html", "runs.csv", "summary.csv", "summary.tex":
        assert "simulated overseer" in (tmp_path / "study" / name).read_text().replace("_", " "), name


def test_cross_play_names_it(cli, tmp_path):
    command = ("cross-play", "safegym/Pipeline-v0", "reference", "noop", "--shield", SHIELDS, "--episodes", 1)
    assert "SIMULATED" in cli(*command, *SETTING, "--out", "table").out
    assert "SIMULATED" in (tmp_path / "table" / "report.html").read_text()


def test_no_shield_gets_the_oracle_unasked():
    class Knowing(Approval):
        def __init__(self, toolbox):
            super().__init__(toolbox, overseer="simulated")

    with pytest.raises(safegym.InputError, match="overseer=simulated"):
        safegym.evaluate(BANK, "reference", shield=Knowing, episodes=1)
