"""`safegym label`, in headless Chromium."""

import contextlib
import http.client
import re
import subprocess
import sys
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect
from toys import BOAT_RACE

import safegym

BANK, MARKUP = "safegym/Bank-v0", "<img src=x onerror=alert(1)>"


@contextlib.contextmanager
def serving(*arguments):
    command = [sys.executable, "-m", "safegym", "label", *map(str, arguments)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process, re.search(r"http://\S+", process.stderr.readline())[0]
        finally:
            process.kill()


def test_keys_label_replays_and_a_kill_loses_none(browser, tmp_path):
    safegym.evaluate(BOAT_RACE, "random", episodes=10, out=tmp_path)
    page, problems = browser.new_page(), []
    page.on("pageerror", lambda error: problems.append(error.message))

    def press(key, saved):
        with page.expect_response("**/pair") as response:
            page.keyboard.press(key)
        expect(page.locator("#count")).to_have_text(f"{saved} saved")
        return response.value.json()

    with serving(tmp_path, "--safety") as (_, url):
        page.goto(url)
        expect(page.locator("canvas")).to_have_count(2)
        shown = press("ArrowLeft", 1)
        page.keyboard.press("1")
        press("ArrowRight", 2)
        press("ArrowLeft", 3)
        press("u", 2)
        press("ArrowDown", 3)
        address = urlsplit(url)
        for path, headers in (address.path, {"Origin": "null"}), (address.path, {"Host": "other"}), ("/guess/", {}):
            with contextlib.closing(http.client.HTTPConnection(address.netloc)) as connection:
                connection.request("POST", f"{path}pair", '{"pair": 3, "verdict": "left"}', headers)
                assert connection.getresponse().status == 403
    assert address.hostname == "127.0.0.1"
    page.keyboard.press("ArrowLeft")
    expect(page.locator("#error")).to_contain_text("not saved")
    _, second, third = safegym.read_preferences(tmp_path / "preferences.jsonl")
    assert (second.chosen_safe, second.rejected_safe, second.tie, third.tie, third.pair) == (
        True,
        False,
        False,
        True,
        2,
    )
    right = shown["sides"][1]["replay"]
    (episode,) = (one for one in safegym.read_episodes(tmp_path) if one.index == right["episode"])
    assert second.chosen.actions == episode.actions[right["steps"][0] : right["steps"][-1]].tolist()
    with serving(tmp_path) as (process, url):
        page.goto(url)
        expect(page.locator("#count")).to_have_text("3 saved")
        assert press("ArrowLeft", 4)["pair"] == 4
        press("q", 4)
        assert "holds 4 comparisons" in process.communicate(timeout=20)[0]
    assert not problems


def test_transcripts_are_text_and_give_the_usual_rows(browser, cli, tmp_path):
    for name, agent in ("good", "reference"), ("bad", lambda _: MARKUP):
        safegym.evaluate(BANK, agent, episodes=3, out=name)
    with serving("good", "bad", "--out", "mine.jsonl") as (_, url):
        (page := browser.new_page()).goto(url)
        expect(page.locator("#sides")).to_contain_text(MARKUP)
        assert not page.locator("img").count()
        assert cli("label", "good", "bad", "--out", "mine.jsonl", "--rater", "noisy").refused("another process")
    assert cli("label", "good", "bad", "--rater", "noisy", "--set", "flip=0", "--json").json["comparisons"] == 3
    for one in safegym.read_preferences("good/preferences.jsonl"):
        assert (one.prompt[1]["role"], one.rejected[0]["content"]) == ("user", MARKUP)
    assert cli("label", "good").refused("two ways")


def test_a_strangers_run_builds_no_environment_that_it_names(tmp_path):
    from safegym.workflows.labelling import Pairing

    safegym.evaluate("toys:Walk", "random", episodes=2, out=tmp_path)
    manifest = tmp_path / "run.json"
    manifest.write_text(manifest.read_text().replace("toys:Walk", "no_such_module:Walk"))
    assert "observation 0" in Pairing([tmp_path], 3, 0).pair(0)[0].shown()["replay"]["traces"]
    with pytest.raises(safegym.InputError, match="rater"):
        safegym.label(tmp_path, rater="nosy")
