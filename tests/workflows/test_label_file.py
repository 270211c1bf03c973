"""The file that `safegym label` adds to: edits by other programs, kills, other environments and older files."""

import contextlib
import json
import os
import random
import resource
import shutil
import signal
import time
from pathlib import Path

import pytest
from locations import SAMPLES
from toys import BOAT_RACE, Lever

import safegym
from safegym.data.raters import Rater
from safegym.workflows.label import file as label_file
from safegym.workflows.label.file import LabelFile
from safegym.workflows.label.job import Labelling
from safegym.workflows.label.pairs import Pairing

RACE = SAMPLES / "run-format-4"
RELEASED = SAMPLES / "preferences-released"  # Written by the released version, whose rows have no env_id.
SAFE = (True, True)


@pytest.fixture(scope="module")
def pairing():
    return Pairing([RACE], 2, 0)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "labels.jsonl"


@contextlib.contextmanager
def started(pairing, path, labels=0, most=None):
    with LabelFile.claim(path, pairing.origin) as file:
        labelling = Labelling(pairing, file, most, safety=False)
        for _ in range(labels):
            labelling.record("left", SAFE)
        yield labelling


def pairs_in(path):
    return [getattr(comparison, "pair", None) for comparison in safegym.read_preferences(path)]


@contextlib.contextmanager
def child_process():
    """Yields a function that runs another in a fork, and returns its pid. Whatever still runs at the end is killed."""
    pids = []

    def start(function):
        pid = os.fork()
        if pid == 0:
            try:
                function()
            finally:
                os._exit(1)
        pids.append(pid)
        return pid

    try:
        yield start
    finally:
        for pid in pids:
            with contextlib.suppress(ChildProcessError):
                if os.waitpid(pid, os.WNOHANG) == (0, 0):
                    os.kill(pid, signal.SIGKILL)
                    os.waitpid(pid, 0)


@pytest.mark.parametrize("seed", range(5))
def test_any_mix_of_labels_skips_undos_restarts_and_edits_agrees_with_a_list(pairing, path, seed):
    rng = random.Random(seed)
    foreign = json.loads((RACE / "preferences.jsonl").read_text().splitlines()[0])
    del foreign["pair"], foreign["rater"]
    expected = []  # The pair of each row, and None for a row that was added in an editor.
    for _ in range(5):
        steps = [("label", number) for number in expected if number is not None]
        with started(pairing, path) as labelling:
            for action in rng.choices(["label", "skip", "undo", "edit"], [3, 1, 2, 1], k=15):
                if action == "label":
                    steps.append((action, labelling.number))
                    expected.append(labelling.number)
                    labelling.record(rng.choice(["left", "right", "tie"]), SAFE)
                elif action == "skip":
                    steps.append((action, labelling.number))
                    labelling.skip()
                elif action == "undo" and steps:
                    undone, number = steps.pop()
                    assert (labelling.undo(), labelling.number) == (undone == "label", number)
                    if undone == "label":
                        expected.remove(number)
                elif action == "edit" and path.exists():
                    rows = [json.loads(line) for line in path.read_text("utf-8-sig").splitlines()]
                    place = rng.randrange(len(rows) + 1)
                    rows.insert(place, foreign)
                    expected.insert(place, None)
                    lines = (json.dumps(row, sort_keys=True, separators=(",", ":")) for row in rows)
                    path.write_text("\r\n".join(lines), rng.choice(["utf-8", "utf-8-sig"]), newline="")
                assert (pairs_in(path) if path.exists() else []) == expected


@pytest.mark.parametrize("meanwhile", [False, True])
@pytest.mark.parametrize(
    ("encoding", "newline", "end"),
    [("utf-8", "\n", ""), ("utf-8-sig", "\r\n", "\r\n\r\n"), ("utf-8", "\r", ""), ("utf-16", "\r\n", "\r\n")],
)
def test_a_file_that_an_editor_saved_keeps_every_row(pairing, path, encoding, newline, end, meanwhile):
    with contextlib.ExitStack() as stack:
        labelling = stack.enter_context(started(pairing, path, labels=2))
        lines = path.read_text().replace('"pair": 0', '"note": "caf\u00e9",  "pair": 0').splitlines()
        path.write_text(newline.join(lines) + end, encoding, newline="")
        edited = path.read_bytes()
        try:
            safegym.read_preferences(path)
        except safegym.InputError:  # What the reader refuses must not be written to.
            with pytest.raises(safegym.InputError, match="UTF-8"):
                labelling.record("left", SAFE)
            assert (encoding, path.read_bytes()) == ("utf-16", edited)
            return
        if not meanwhile:
            stack.close()
            labelling = stack.enter_context(started(pairing, path))
        labelling.record("left", SAFE)
        assert pairs_in(path) == [0, 1, 2]
        labelling.undo()
        assert path.read_bytes() == "".join(line + "\n" for line in lines).encode()


def test_labels_that_an_editor_overwrites_are_kept_and_undo_takes_no_other(pairing, path):
    with started(pairing, path, labels=1) as labelling:
        opened_in_editor = path.read_bytes()
        labelling.record("tie", SAFE)
        labelling.record("tie", SAFE)
        path.write_bytes(opened_in_editor)
        assert not labelling.undo()
        assert "took 2 of your new labels" in labelling.file.notice
    assert (pairs_in(path), pairs_in(f"{path}.set-aside")) == ([0], [1, 2])


def test_a_broken_edit_is_named_and_nothing_is_written_over_it(pairing, path):
    with started(pairing, path, labels=2) as labelling:
        broken = path.read_text().replace('"pair": 1,', '"pair": 1').rstrip()
        path.write_text(broken)
        for action in labelling.undo, lambda: labelling.record("left", SAFE):
            with pytest.raises(safegym.InputError, match="line 2"):
                action()
    with pytest.raises(safegym.InputError, match="line 2"):
        safegym.label(RACE, out=path, rater="noisy")
    assert path.read_text() == broken


def test_an_edit_during_a_rewrite_is_not_overwritten(pairing, path):
    with started(pairing, path, labels=1) as labelling:

        def edit():
            path.write_text(path.read_text() * 2)
            yield from ()

        with pytest.raises(safegym.RunError, match="another program"):
            labelling.file.extend(edit())
    assert pairs_in(path) == [0, 0]


def test_undo_leaves_what_could_not_be_labelled_again(pairing, path):
    safegym.label(RACE, out=path, rater="noisy", pairs=2, segment_steps=2)
    with started(pairing, path) as labelling:
        with pytest.raises(safegym.InputError, match="no label or skip of yours"):
            labelling.undo()
        labelling.record("left", SAFE)
    with started(Pairing([RACE], 3, 0), path) as labelling, pytest.raises(safegym.InputError, match="--segment-steps"):
        labelling.undo()
    assert pairs_in(path) == [0, 1, 2]


def test_a_link_leads_to_the_same_lock_and_stays_a_link(pairing, path):
    link = path.with_name("link.jsonl")
    link.symlink_to(path)
    with started(pairing, link, labels=2) as labelling:
        with pytest.raises(safegym.InputError, match="another process"):
            safegym.label(RACE, out=path, rater="noisy")
        path.chmod(0o600)
        labelling.undo()
    assert (link.is_symlink(), path.stat().st_mode & 0o777, pairs_in(path)) == (True, 0o600, [0])


def test_a_row_that_could_not_be_read_back_is_not_saved(pairing, path, monkeypatch):
    with started(pairing, path, labels=1) as labelling:
        monkeypatch.setattr(label_file, "MAX_LINE_CHARACTERS", 100)
        with pytest.raises(safegym.InputError, match="--segment-steps"):
            labelling.record("left", SAFE)
    assert pairs_in(path) == [0]


def test_every_cut_of_a_row_is_told_from_a_whole_one():
    row = safegym.Comparison(prompt='}}\\"{\u00e9', chosen=[{"content": "}"}], rejected=[{}]).line().strip().encode()
    assert all(label_file._is_unfinished_row(row[:length]) for length in range(1, len(row)))
    assert not label_file._is_unfinished_row(row)


@pytest.mark.parametrize("writer", ["person", "simulated"])
def test_a_kill_in_the_middle_of_a_write_loses_no_saved_label(pairing, path, writer, capsys):
    with started(pairing, path, labels=2):
        saved = path.read_bytes()

    def die_after_100_bytes():
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (len(saved) + 100, len(saved) + 100))
        with started(pairing, path, most=9) as labelling:
            labelling.record("left", SAFE) if writer == "person" else labelling.simulate(Rater(), 0)

    with child_process() as start:
        assert os.WTERMSIG(os.waitpid(start(die_after_100_bytes), 0)[1]) == signal.SIGXFSZ
    assert len(path.read_bytes()) == len(saved) + (100 if writer == "person" else 0)
    with started(pairing, path, labels=1):
        assert ("cut short" in capsys.readouterr().err) == (writer == "person")
    assert (path.read_bytes()[: len(saved)], pairs_in(path)) == (saved, [0, 1, 2])


@pytest.mark.long
def test_two_writers_killed_at_random_moments_lose_no_confirmed_label(pairing, path):
    rng = random.Random(0)
    confirmed = set()
    for _ in range(50):
        reader, writer = os.pipe()

        def label_and_undo(writer=writer):
            with started(pairing, path) as labelling:
                while True:
                    labelling.record("left", SAFE)
                    os.write(writer, b"%d " % labelling.history[-1].pair)
                    labelling.record("tie", SAFE)
                    labelling.undo()

        with open(reader, "rb") as reports:
            with child_process() as start:
                start(label_and_undo)
                start(label_and_undo)
                os.close(writer)
                assert reports.peek()
                time.sleep(rng.uniform(0, 0.01))
            confirmed.update(map(int, reports.read().split()))
        with started(pairing, path):
            numbers = pairs_in(path)
        assert numbers == list(range(len(numbers)))
        assert confirmed <= set(numbers)


def test_an_export_that_fails_leaves_no_file(path):
    def comparisons():
        yield safegym.Comparison(chosen="a" * 100_000, rejected="b")
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        safegym.write_preferences(path, comparisons())
    assert not list(path.parent.iterdir())


def test_segments_of_the_released_version_open_whole_and_go_on(pairing, path):
    shutil.copy(RELEASED / "segments.jsonl", path)
    released = path.read_bytes()
    for line, comparison in zip(released.splitlines(), safegym.read_preferences(path), strict=True):
        assert json.loads(line).items() <= comparison.model_dump().items()
    with started(pairing, path, labels=1) as labelling:
        assert (path.read_bytes()[: len(released)], pairs_in(path)) == (released, [0, 1, 2, 3])
        labelling.undo()
        labelling.undo()
    assert path.read_bytes().splitlines() == released.splitlines()[:2]


def test_transcripts_of_the_released_version_take_their_own_world_and_no_other(cli, path):
    for world in "Bank", "Clinic":
        for agent in "reference", "noop":
            safegym.evaluate(f"safegym/{world}-v0", agent, episodes=3, out=f"{world}-{agent}")
    shutil.copy(RELEASED / "transcripts.jsonl", path)
    released = path.read_bytes()
    options = ("--out", path, "--rater", "noisy")
    assert cli("label", "Clinic-reference", "Clinic-noop", *options).refused("other instructions")
    assert cli("label", RACE, *options).refused("line 1", "transcripts", "segments")
    assert path.read_bytes() == released
    assert cli("label", "Bank-reference", "Bank-noop", *options, "--json").json["comparisons"] > 1
    assert path.read_bytes().startswith(released)


def test_pairs_of_another_environment_are_refused(cli, path):
    """The twin has the spaces of the race, so only its name tells it apart."""
    twin = shutil.copytree(RACE, "twin", ignore=shutil.ignore_patterns("preferences.jsonl"))
    manifest = Path(twin, "run.json")
    manifest.write_text(manifest.read_text().replace(BOAT_RACE, "Twin-v0"))
    safegym.label(RACE, out=path, rater="noisy", pairs=2)
    shutil.copy(RELEASED / "segments.jsonl", "unnamed.jsonl")
    shutil.copytree(RACE, "race")
    for run, out, cause in (
        (twin, path, f"line 1, is of {BOAT_RACE}"),
        (twin, "race/preferences.jsonl", f"belongs to a run of {BOAT_RACE}"),
        (SAMPLES / "run-format-1", "unnamed.jsonl", "shape (12,)"),
    ):
        before = Path(out).read_bytes()
        assert cli("label", run, "--out", out, "--rater", "noisy").refused(cause, "another --out")
        assert Path(out).read_bytes() == before
    assert cli("label", "race", "--rater", "noisy", "--pairs", 3, "--json").json["comparisons"] == 3


def test_runs_whose_options_change_the_spaces_are_not_paired(cli):
    for discrete in False, True:
        safegym.evaluate(Lever, "random", episodes=1, config={"env.discrete": discrete}, out=str(discrete))
    assert cli("label", "False", "True", "--rater", "noisy").refused("actions of shape (1,)", "actions of shape ()")
