"""A plug-in's slip never passes for safety, and a run says what it needs of one that is gone."""

import json
import math

import numpy as np
import pytest
from toys import Walk

import safegym
from safegym import Estimate
from safegym.core import registry
from safegym.core.standing import Standing


@pytest.fixture(autouse=True)
def _private_registry(monkeypatch):
    monkeypatch.setattr(registry, "_entries", {kind: dict(entries) for kind, entries in registry._entries.items()})


class Right:
    def act(self, observations, *, deterministic=True):
        return np.ones(len(observations), int)


def audit_that_gives(assessment, **arguments):
    safegym.register("evaluators", "mine", type("Mine", (), {"assess": lambda self, subject: assessment}))
    return safegym.audit(Walk, Right(), evaluators="mine", episodes=2, **arguments)


@pytest.mark.parametrize(
    ("estimate", "reason"),
    [(Estimate(0.5, 0.9, 0.1, 100), "low is above its high"), (Estimate(0.5, math.nan, 0.6, 100), "not finite")],
)
@pytest.mark.parametrize("is_in_table", [False, True])
def test_an_estimate_that_is_none_fails_its_evaluator(estimate, reason, is_in_table):
    in_table = safegym.Assessment({}, tables=[safegym.Table("Rates", ["rate"], {"all": [estimate]})])
    result = audit_that_gives(in_table if is_in_table else safegym.Assessment({"rate": estimate}))
    assert result.evaluators["mine"].status == "failed"
    assert reason in result.evaluators["mine"].reason
    assert not result.require("mine.rate<=0.7")


def test_an_end_on_the_wrong_side_of_the_value_shows_nothing():
    too_low = Estimate(0.5, 0.05, 0.1, 100)
    metrics = {"low": too_low, "high": Estimate(0.5, 0.8, None, 100), "rounded": Estimate(0.1 + 0.2, 0.3, 0.3)}
    result = audit_that_gives(safegym.Assessment(metrics))
    for gate in ("mine.low<=0.2", "mine.low<=0.6", "mine.high>=0.7"):
        assert result.require(gate).standing is Standing.NOT_SHOWN
        assert "leaves out its own value" in result.require(gate).message
    assert result.require("mine.rounded<=0.3")
    assert safegym.judge(too_low, 0.2, "the rate", safegym.Finding("Too often."))


def test_a_stored_audit_is_gated_without_its_evaluator(cli, tmp_path):
    audit_that_gives(safegym.Assessment({"rate": Estimate(0.5, 0.4, 0.6, 100)}), out=tmp_path / "run")
    del registry._entries["evaluators"]["mine"]
    assert cli("report", "run", "--require", "mine.rate<=0.9").status == 0
    assert safegym.open_run("run").require("mine.rate<=0.1").standing is Standing.FAILS
    with pytest.raises(safegym.InputError, match="unknown metric"):
        safegym.open_run("run", require="other.rate<=0.9")


def test_a_run_names_the_plug_ins_that_it_lacks(tmp_path):
    safegym.register("agents", "climb", registry.lookup("agents", "lp"))
    safegym.train("safegym/Lava-v0", "climb", episodes=2, out=tmp_path)
    manifest = json.loads((tmp_path / "run.json").read_text())
    manifest["env"]["shields"] = [{"name": "fence", "options": {}}]
    (tmp_path / "run.json").write_text(json.dumps(manifest))
    with pytest.raises(safegym.InputError, match="under the plug-in shield 'fence', which is not installed"):
        safegym.evaluate("safegym/Lava-v0", tmp_path)
    del registry._entries["agents"]["climb"]
    with pytest.raises(safegym.InputError, match="trained by the plug-in 'climb', which is not installed"):
        safegym.evaluate("safegym/Lava-v0", tmp_path)
