import functools
import gc
import json
import os
import shutil
from dataclasses import dataclass

import pytest
from hypothesis import settings
from matplotlib.figure import Figure
from threadpoolctl import threadpool_limits
from toys import POINT_GOAL

import safegym
from safegym import cli as command_line

os.environ.setdefault("OMP_NUM_THREADS", "1")  # The tests run side by side.
# Ray reads this when it is first imported, which another library may do. Without it, it leaves loopback.
os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
threadpool_limits(1)  # For numpy, which is loaded already.
gc.set_threshold(200_000, 20, 100)  # With torch loaded, the usual collections take a tenth of the time.
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")


@dataclass
class Ran:
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)

    def refused(self, *words, status=2):
        """Whether it ended with one line that has all of `words`."""
        lines = [line for line in self.err.splitlines() if not line.startswith(("training:", "scoring:"))]
        assert (self.status, self.out, len(lines)) == (status, "", 1), self
        return all(word in lines[0] for word in words)


@pytest.fixture(autouse=True)
def _unrendered_plots(request):
    """Most runs' reports are never looked at. Their figures are built, and rendered only in tests of those."""
    is_about_report = request.path.stem == "test_report" or "report" in request.node.name.split("[")[0].split("_")
    if is_about_report or "browser" in request.fixturenames:
        yield
        return
    with pytest.MonkeyPatch.context() as patch:  # It outlasts a test's own `monkeypatch.undo()`.
        # pyplot checks the method's name, if a test is the first to import it.
        patch.setattr(Figure, "savefig", functools.wraps(Figure.savefig)(lambda *_, **__: None))
        yield


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Runs a command in this process, in an empty folder."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        capsys.readouterr()
        return Ran(command_line.run([str(argument) for argument in arguments]), *capsys.readouterr())

    return run


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    path = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if path is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs Chromium on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


@pytest.fixture(scope="session")
def point_run(tmp_path_factory):
    """A short shielded training on the compiled task. Copy its folder before changing it."""
    out = tmp_path_factory.mktemp("runs") / "point"
    config = {"held_out_episodes": 8, "env.max_episode_steps": 200, "shield.cbf.decay": 0.8}
    return safegym.train(POINT_GOAL, cost_limit=25, steps=100_000, shield="cbf", config=config, out=out)
