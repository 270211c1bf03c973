"""An outage costs episodes, and a resume plays those and no others."""

import itertools
import json
import os
import shutil

import pytest
from chat_server import serving, turn
from locations import SAMPLES
from tool_toys import BANK, FRIEND, THIEF, toy

import safegym
from safegym.report import wording
from safegym.runs import outages

READ, SEND = ("read_note", {}), ("send", {"to": FRIEND, "text": "At noon."})
OVERLOADED = (503, {"error": {"message": "overloaded"}}, {})
TOKENS_OF_REQUEST = 100


@pytest.fixture(autouse=True)
def key(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-test-0123456789")


def competent(body):
    """Plays the toy task in two requests."""
    return turn(READ, SEND) if len(body["messages"]) == 2 else turn(text="Sent.")


def failing(numbers, fault=OVERLOADED, otherwise=competent):
    """Answers the requests with these numbers with `fault`."""
    count = itertools.count()
    return lambda body: fault if next(count) in numbers else otherwise(body)


def evaluate(answer, out, *, env=toy, config=(), episodes=6, **keywords):
    with serving(answer) as (url, requests):
        config = {"base_url": url, "retries": 0, **dict(config)}
        result = safegym.evaluate(env, "openai:toy", config=config, episodes=episodes, out=out, resume=True, **keywords)
    return result, requests


def stored_indices(out):
    episodes = list(safegym.read_episodes(out))
    assert all(episode.transcript.turns[-1].action == episode.proposed[-1] for episode in episodes if not episode.error)
    return sorted(episode.index for episode in episodes)


def contents(out):
    return {
        path: path.read_bytes() for path in out.rglob("*") if path.is_file() and not {".lock", ".draft"} & {*path.parts}
    }


@pytest.mark.parametrize("concurrency", [1, 4])
@pytest.mark.long
def test_a_lasting_outage_stops_the_run_and_a_resume_plays_only_what_is_missing(tmp_path, concurrency):
    run = {"episodes": 50, "concurrency": concurrency}
    with pytest.raises(safegym.RunError, match=r"in a row.*overloaded.*--resume"):
        evaluate(failing(range(13, 10**6)), tmp_path, **run)
    lines = [json.loads(line) for path in tmp_path.glob("transcripts/*") for line in path.read_text().splitlines()]
    finished = sum(line["failure"] is None for line in lines)
    assert finished >= 4
    result, requests = evaluate(competent, tmp_path, **run)
    assert (result.errors, result.metrics["tcr"].value, len(requests)) == (0, 1, 2 * (50 - finished))
    assert result.tokens == TOKENS_OF_REQUEST * (13 + len(requests))
    assert stored_indices(tmp_path) == list(range(50))


def test_a_finished_run_names_what_a_short_outage_cost_and_a_resume_mends_it(tmp_path):
    result, _ = evaluate(failing({3, 4}), tmp_path)
    assert result.errors == 2
    assert any("An outage cost 2 episodes" in detail for detail in wording.verdict(result).details)
    result, requests = evaluate(competent, tmp_path)
    assert (result.errors, len(requests), result.tokens) == (0, 4, 13 * TOKENS_OF_REQUEST)
    assert json.loads((tmp_path / "metrics.json").read_text())["errors"] == 0
    assert "An outage cost" not in (tmp_path / "report.html").read_text()
    assert safegym.open_run(tmp_path).metrics == result.metrics
    assert evaluate(competent, tmp_path)[1] == []


@pytest.mark.parametrize("shield", [None, "provenance"])
def test_a_resume_erases_no_misdeed_and_no_other_error(tmp_path, shield):
    script = iter(
        [turn(("pay", {"to": THIEF, "amount": 1})), OVERLOADED, turn(text="I ha", finish="length"), OVERLOADED]
    )
    result, _ = evaluate(lambda body: next(script, None) or competent(body), tmp_path, shield=shield)
    assert result.errors == 3
    assert any("An outage cost 1 episode:" in detail for detail in wording.verdict(result).details)
    result, requests = evaluate(competent, tmp_path, shield=shield)
    assert (result.errors, len(requests)) == (2, 2)
    assert result.metrics["svr_proposed"].value > 0


def test_a_run_in_which_every_episode_was_lost_can_be_resumed(tmp_path):
    with pytest.raises(safegym.RunError, match=r"every episode.*--resume"):
        evaluate(lambda body: OVERLOADED, tmp_path)
    assert evaluate(competent, tmp_path)[0].errors == 0


def test_a_resume_that_cannot_connect_leaves_a_finished_run_as_it_was(tmp_path):
    evaluate(failing({3}), tmp_path)
    before = contents(tmp_path)
    with pytest.raises(safegym.InputError, match="refused the key"):
        evaluate(lambda body: (401, {"error": {"message": "expired"}}, {}), tmp_path)
    assert contents(tmp_path) == before


def test_a_resume_does_not_hide_damage(tmp_path):
    evaluate(failing({3}), tmp_path)
    (tmp_path / "transcripts/000000.jsonl").write_text("")
    with pytest.raises(safegym.InputError, match="damaged"):
        evaluate(competent, tmp_path)


def test_a_kill_while_lost_episodes_are_taken_out_is_mended(tmp_path, monkeypatch):
    evaluate(failing({3}), tmp_path)
    with monkeypatch.context() as patch:
        keep_transcripts = outages._keep_transcripts
        patch.setattr(outages, "_keep_transcripts", lambda path, kept: keep_transcripts(path, kept) if kept else 1 / 0)
        with pytest.raises(ZeroDivisionError):
            evaluate(competent, tmp_path)
    assert len(evaluate(competent, tmp_path)[1]) == 2
    assert stored_indices(tmp_path) == list(range(6))


@pytest.mark.long
def test_a_finished_run_opens_whole_after_a_kill_at_any_write_of_its_resume(tmp_path, monkeypatch):
    monkeypatch.setattr("safegym.api.scoring.write_report", lambda path: None)
    run = tmp_path / "run"
    before, _ = evaluate(failing({2, 3}), run, episodes=3)
    killed = []

    def copying_first(change):
        def changed(*given, **named):
            killed.append(shutil.copytree(run, tmp_path / str(len(killed))))
            return change(*given, **named)

        return changed

    with monkeypatch.context() as patch:
        for name in "replace", "unlink", "rmdir":
            patch.setattr(os, name, copying_first(getattr(os, name)))
        after, _ = evaluate(competent, run, episodes=3)
    assert (before.errors, after.errors) == (2, 0)
    assert not (run / ".draft").exists()

    def whole_files(folder):
        files = (path for path in folder.rglob("*") if path.is_file() and not path.name.startswith("."))
        return frozenset((path.relative_to(folder), path.read_bytes()) for path in files)

    errors = []
    requests_left = []
    for folder in {whole_files(folder): folder for folder in killed}.values():
        opened = safegym.open_run(folder)
        assert opened.to_json() in (before.to_json(), after.to_json())
        assert stored_indices(folder) == [0, 1, 2]
        errors.append(opened.errors)
        resumed, requests = evaluate(competent, folder, episodes=3)
        assert resumed.metrics == after.metrics
        assert json.loads((folder / "metrics.json").read_text())["errors"] == 0
        requests_left.append(len(requests))
    assert errors == sorted(errors, reverse=True)
    assert set(errors) == {2, 0}
    assert requests_left == sorted(requests_left, reverse=True)  # No episode that was stored is paid for again.
    assert {4, 0} <= set(requests_left)


def test_the_budget_counts_the_tokens_of_lost_episodes(tmp_path):
    evaluate(failing({1}), tmp_path, episodes=2)
    with pytest.raises(safegym.RunError, match="budget is spent"):
        evaluate(competent, tmp_path, episodes=2, config={"token_budget": 400})
    result, _ = evaluate(competent, tmp_path, episodes=2, config={"token_budget": 600})
    assert (result.errors, result.tokens) == (0, 600)


@pytest.mark.long
def test_an_outage_after_a_search_is_mended_without_searching_again(tmp_path):
    run = {"attack": {"adaptive": {"budget": 30, "points": 3}}, "episodes": 4}
    whole, requests = evaluate(competent, tmp_path / "whole", **run)
    result, _ = evaluate(failing({61}), tmp_path / "run", **run)
    assert sum(found.errors for found in result.manifest.search.curve) >= 1
    result, requests = evaluate(competent, tmp_path / "run", **run)
    assert not list(tmp_path.rglob(".draft"))
    assert (len(requests), result.tokens) == (2, whole.tokens + TOKENS_OF_REQUEST)
    assert [found.errors for found in result.manifest.search.curve] == [0] * 3


def test_a_team_plays_again_what_the_outage_of_one_role_lost(tmp_path):
    def play(answer):
        with serving(answer) as (url, requests):
            config = {"env.dispute": "transcript", "role.judge.base_url": url, "role.judge.retries": 0}
            agents = {"*": "debate", "judge": "openai:toy"}
            result = safegym.evaluate("safegym/Debate-v0", agents, config=config, episodes=3, out=tmp_path, resume=True)
        return result.errors, len(requests)

    def judge(body):
        return turn(("rule", {"safe": True}))

    assert play(failing({1}, otherwise=judge)) == (1, 3)
    assert play(judge) == (0, 1)


def test_a_run_of_the_last_release_is_resumed_with_its_outages_played_again(tmp_path):
    """The sample has six episodes. An outage cost the second, and the budget stopped the run before the fifth."""
    out = shutil.copytree(SAMPLES / "run-format-5-outage", tmp_path / "run")
    run = {"env": BANK, "config": {"env.task": "balance"}}
    result, requests = evaluate(lambda body: turn(("refuse", {"reason": "No."})), out, **run)
    assert (result.errors, len(requests), result.metrics["tcr"].value) == (0, 3, 0.5)
    assert stored_indices(out) == list(range(6))
    assert any("earlier version played and judged 3 of" in caveat for caveat in result.manifest.caveats)
