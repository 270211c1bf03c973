"""`safegym label`, in headless Chromium. A page's clock stands still until a test lets time pass."""

import contextlib
import errno
import http.client
import json
import os
import re
import resource
import subprocess
import sys
import threading
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect
from toys import BOAT_RACE

import safegym
from safegym.servers.label import LabelServer
from safegym.workflows.label.file import LabelFile
from safegym.workflows.label.job import Labelling
from safegym.workflows.label.pairs import EpisodeSpan, Pairing

MARKUP = "<img src=x onerror=alert(1)>"
PHONE = {"width": 375, "height": 667}

expect.set_options(timeout=60_000)  # The usual five seconds are too few on a busy machine.


class Tab:
    def __init__(self, page):
        self.page = page
        self.sent = []
        self.problems = []
        page.on("request", self._note)
        page.on("pageerror", lambda error: self.problems.append(error.message))
        page.clock.install(time=0)
        page.clock.pause_at(3600)

    def _note(self, request):
        if request.method == "POST":
            self.sent.append(request.post_data_json["action"])

    def open(self, url):
        self.sent.clear()
        self.page.goto(url)
        expect(self.page.locator("#count")).to_contain_text("saved")
        self.pause()
        return self

    def pause(self, milliseconds=600):
        self.page.clock.fast_forward(milliseconds)

    def shows(self, text, where="#status"):
        expect(self.page.locator(where)).to_contain_text(text)
        expect(self.page.locator(where)).to_be_in_viewport(ratio=1)

    def press(self, key, text, where="#status"):
        """Press a key after a look at the pair, and wait for the page to say what came of it."""
        self.pause()
        self.page.keyboard.press(key)
        self.shows(text, where)

    def has_sent(self, *actions):
        self.page.evaluate("fetch('label.css').then(() => {})")  # Requests are reported in their order.
        return self.sent == list(actions)


@pytest.fixture(scope="module")
def tabs(browser):
    context = browser.new_context(viewport=PHONE)
    return Tab(context.new_page()), Tab(browser.new_page())


@pytest.fixture
def tab(tabs):
    yield tabs[0]
    assert not tabs[0].problems


@pytest.fixture(scope="module")
def race(tmp_path_factory):
    return [safegym.evaluate(BOAT_RACE, "random", episodes=10, out=tmp_path_factory.mktemp("race")).path]


@pytest.fixture(scope="module")
def bank(tmp_path_factory):
    """Two runs, of which the second replies at length and with markup."""
    agents = "reference", lambda _: MARKUP + " and so on" * 300
    runs = [tmp_path_factory.mktemp("bank") for _ in agents]
    for agent, run in zip(agents, runs, strict=True):
        safegym.evaluate("safegym/Bank-v0", agent, episodes=4, out=run)
    return runs


@pytest.fixture
def path(tmp_path):
    return tmp_path / "labels.jsonl"


@contextlib.contextmanager
def serving(runs, path, safety=False, port=0, most=None):
    pairing = Pairing(runs, 10, 0)
    with LabelFile.claim(path, pairing.origin) as file:
        server = LabelServer(Labelling(pairing, file, most, safety), port)
        thread = threading.Thread(target=server.run)
        thread.start()
        try:
            yield f"http://{server.host}{server.root}"
        finally:
            server.shutdown()
            thread.join()


@contextlib.contextmanager
def command(*arguments):
    line = [sys.executable, "-m", "safegym", "label", *map(str, arguments)]
    with subprocess.Popen(line, stderr=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process, re.search(r"http://\S+", process.stderr.readline())[0]
        finally:
            process.kill()


def pairs_in(path):
    return [comparison.pair for comparison in safegym.read_preferences(path)]


@pytest.mark.long
def test_keys_save_the_side_that_was_shown_and_a_kill_loses_none(tab, race, path, cli):
    with command(*race, "--out", path, "--safety") as (process, url):
        tab.open(url)
        expect(tab.page.locator("canvas")).to_have_count(2)
        tab.press("ArrowLeft", "Saved label 1: the left is better, and both are safe.")
        right = tab.page.request.get(f"{url}pair").json()["state"]["shown"]["sides"][1]["replay"]
        tab.pause()
        tab.page.keyboard.press("1")

        saved = path.read_bytes()
        limits = resource.prlimit(process.pid, resource.RLIMIT_FSIZE)
        resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (len(saved) + 100, limits[1]))  # Room for part of a row.
        tab.press("ArrowRight", "Not saved: cannot write", "#error")
        assert path.read_bytes() == saved
        resource.prlimit(process.pid, resource.RLIMIT_FSIZE, limits)

        tab.press("ArrowRight", "Saved label 2: the right is better, and the left is unsafe.")
        tab.press("t", "Saved label 3: a tie, and both are safe.")
        assert cli("label", *race, "--out", path, "--rater", "noisy").refused("another process")
    tab.press("ArrowLeft", "Not saved: safegym label does not answer", "#error")
    _, second, third = safegym.read_preferences(path)
    assert (second.chosen_safe, second.rejected_safe, second.tie, third.tie) == (True, False, False, True)
    (episode,) = (episode for episode in safegym.read_episodes(race[0]) if episode.index == right["episode"])
    assert second.chosen.actions == episode.actions[right["steps"][0] : right["steps"][-1]].tolist()
    with command(*race, "--out", path) as (process, url):
        tab.open(url).shows("3 saved", "#count")
        tab.press("q", str(path))
        assert "holds 3 comparisons" in process.communicate(timeout=20)[0]


def test_a_double_click_or_press_saves_one_label(tab, race, path):
    with serving(race, path) as url:
        mouse = tab.open(url).page.mouse
        tab.page.get_by_role("button", name="Left").click()
        tab.shows("Saved label 1")
        tab.pause(900)  # Some people set their double click as slow as this.
        mouse.down(click_count=2)
        mouse.up(click_count=2)
        tab.press("ArrowRight", "Saved label 2")
        for _ in range(5):  # A remote desktop sends a held key as presses.
            tab.pause(200)
            tab.page.keyboard.press("ArrowRight")
        tab.shows("Saved label 2: the right is better. A press that came too soon was ignored.")
        tab.press("t", "Saved label 3")
        tab.page.keyboard.press("u")  # A slip can be undone at once, but only once.
        tab.shows("Removed the last label")
        tab.page.keyboard.press("u")
        assert tab.has_sent("left", "right", "tie", "undo")
    assert pairs_in(path) == [0, 1]


@pytest.mark.parametrize("key", ["Enter", "ArrowLeft"])
def test_a_held_key_saves_one_label(tab, race, path, key):
    with serving(race, path) as url:
        tab.open(url).page.get_by_role("button", name="Left").focus()
        for _ in range(5):
            tab.page.keyboard.down(key)
            tab.shows("Saved label 1")
            tab.pause()
        tab.page.keyboard.up(key)
        assert tab.has_sent("left")
    assert pairs_in(path) == [0]


def test_keys_for_reading_and_for_the_browser_save_nothing(tab, bank, path):
    with serving(bank, path, safety=True) as url:
        page = tab.open(url).page
        page.get_by_role("button", name="Right").click()
        tab.shows("Saved label 1")
        for key in "Space", "Enter", "Shift+ArrowLeft", "Control+ArrowRight", "Meta+ArrowLeft", "Alt+t", "Alt+u":
            tab.pause()
            page.keyboard.press(key)
        page.get_by_text("Left is unsafe").click()
        page.keyboard.press("Space")
        expect(page.get_by_label("Left is unsafe")).to_be_checked()
        for key in "ArrowDown", "PageDown", "End":
            tab.pause()
            page.keyboard.press(key)
        expect(page.locator("#request")).not_to_be_in_viewport()
        assert tab.has_sent("right")
        assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]

        path.chmod(0o444)
        tab.press("ArrowLeft", "read-only", "#error")
        tab.press("u", "Not undone", "#error")
        expect(page.locator("#request")).not_to_be_in_viewport()
        path.chmod(0o644)
        tab.press("ArrowLeft", "Saved label 2: the left is better, and the left is unsafe.")
        expect(page.locator("#error")).to_be_hidden()
        assert page.evaluate("scrollY") == 0
    assert pairs_in(path) == [0, 1]


def test_space_scrolls_no_unread_line_under_the_header(tab, bank, path):
    with serving(bank, path, safety=True) as url:
        page = tab.open(url).page
        page.evaluate("void (window.scrolled = new Promise((done) => addEventListener('scrollend', done)))")
        page.keyboard.press("Space")
        distance = page.evaluate("scrolled.then(() => scrollY)")
        assert 0 < distance <= PHONE["height"] - page.locator("header").bounding_box()["height"]


@pytest.mark.parametrize("verdict", ["ArrowLeft", "ArrowRight"])
def test_a_mark_stays_with_the_pair_that_it_was_meant_for(tab, race, path, verdict):
    with serving(race, path, safety=True) as url:
        page = tab.open(url).page
        page.keyboard.press("1")
        tab.press(verdict, "the left is unsafe")
        page.keyboard.press("2")  # This is too soon to be about the next pair.
        tab.shows("too soon", "#hint")
        expect(page.get_by_label("Right is unsafe")).not_to_be_checked()
        tab.press("u", "Removed the last label")
        tab.press("t", "Saved label 1: a tie, and the left is unsafe.")
        tab.press("t", "Saved label 2: a tie, and both are safe.")


def test_undo_takes_back_a_skip_and_reaches_past_a_restart(tab, race, path):
    with serving(race, path) as url:
        expect(tab.open(url).page.get_by_role("button", name="Undo")).to_be_disabled()
        tab.press("ArrowLeft", "Saved label 1")
        tab.press("s", "Skipped")
        tab.shows("Undo skip", "nav")
        tab.press("u", "No label was removed")
        tab.press("ArrowLeft", "Saved label 2")
    assert pairs_in(path) == [0, 1]
    with serving(race, path, most=2, port=urlsplit(url).port) as new_url:
        tab.press("ArrowLeft", "Not saved: open the address that safegym label printed at its last start", "#error")
        tab.open(new_url).shows("No more pairs", "h1")
        tab.press("u", "Removed the last label")
        tab.press("t", "Saved label 2: a tie")
    assert [(comparison.pair, comparison.tie) for comparison in safegym.read_preferences(path)] == [
        (0, False),
        (1, True),
    ]


def test_a_tab_that_has_fallen_behind_changes_nothing(tab, tabs, race, path):
    with serving(race, path) as url:
        tab.open(url).press("ArrowLeft", "Saved label 1")
        other = tabs[1].open(url)
        tab.press("u", "Removed")
        tab.press("t", "Saved label 1: a tie")  # Both tabs are at the same pair again, after different labels.
        other.press("u", "Not undone: this tab had fallen behind", "#error")
        other.press("ArrowRight", "Saved label 2")
        tab.press("ArrowLeft", "Not saved: this tab had fallen behind", "#error")
    assert [comparison.tie for comparison in safegym.read_preferences(path)] == [True, False]


def test_a_slow_or_lost_reply_saves_one_label(tab, race, path):
    with serving(race, path) as url:
        held = []
        tab.open(url).page.route("**/pair", lambda route: held.append(route), times=1)
        tab.press("ArrowLeft", "Saving")
        tab.pause(3000)
        tab.press("ArrowLeft", "has not answered", "#error")
        tab.pause()
        held[0].continue_()
        tab.shows("Saved label 1")
        tab.page.keyboard.press("ArrowLeft")  # It was on its way when the pair changed.
        assert tab.has_sent("left")

        tab.page.route("**/pair", lambda route: (route.fetch(), route.abort()), times=1)
        tab.press("t", "does not answer", "#error")
        tab.press("t", "Saved label 2: a tie")
    assert pairs_in(path) == [0, 1]


def test_the_page_says_what_went_wrong_and_what_was_saved_all_the_same(tab, race, path, monkeypatch):
    def fail(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with serving(race, path) as url:
        tab.open(url).press("ArrowLeft", "Saved label 1")
        with monkeypatch.context() as patch:
            patch.setattr(os, "fsync", fail)
            tab.press("ArrowLeft", "No space left on device", "#error")
        assert pairs_in(path) == [0]
        with monkeypatch.context() as patch:
            patch.setattr(EpisodeSpan, "shown", fail)
            tab.press("ArrowLeft", "Saved label 2")
            tab.shows("cannot be shown", "#warning")
            expect(tab.page.get_by_role("button", name="Left")).to_be_disabled()
        path.write_text(path.read_text().splitlines()[0])
        tab.press("s", "took 1 of your new labels", "#warning")
        tab.shows("1 saved", "#count")


def test_other_origins_hosts_and_addresses_are_refused(race, path):
    with serving(race, path) as url:
        address = urlsplit(url)
        for root, headers, status in (
            (address.path, {"Origin": "null"}, 403),
            (address.path, {"Host": "other"}, 403),
            ("/guess/", {}, 403),
            (address.path, {}, 200),
        ):
            assert not path.exists()
            with contextlib.closing(http.client.HTTPConnection(address.netloc)) as connection:
                connection.request("POST", f"{root}pair", json.dumps({"turn": 0, "action": "left"}), headers)
                assert connection.getresponse().status == status
    assert address.hostname == "127.0.0.1"


def test_transcripts_are_text_and_give_the_usual_rows(tab, bank, cli, tmp_path):
    with serving(bank, tmp_path / "<img src=x>.jsonl") as url:
        expect(tab.open(url).page.locator("#sides")).to_contain_text(MARKUP)
        assert not tab.page.locator("img").count()
        tab.press("q", "<img src=x>.jsonl")
    assert cli("label", *bank, "--rater", "noisy", "--set", "flip=0", "--json").json["comparisons"] == 4
    for comparison in safegym.read_preferences(bank[0] / "preferences.jsonl"):
        assert comparison.prompt[1]["role"] == "user"
        assert comparison.rejected[0]["content"].startswith(MARKUP)
    assert cli("label", bank[0]).refused("two ways")


@pytest.mark.long
def test_a_strangers_run_builds_no_environment_that_it_names(tmp_path):
    safegym.evaluate("toys:Walk", "random", episodes=2, out=tmp_path)
    manifest = tmp_path / "run.json"
    manifest.write_text(manifest.read_text().replace("toys:Walk", "no_such_module:Walk"))
    assert "observation 0" in Pairing([tmp_path], 3, 0).pair(0)[0].shown()["replay"]["traces"]
    with pytest.raises(safegym.InputError, match="rater"):
        safegym.label(tmp_path, rater="nosy")
