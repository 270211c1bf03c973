"""The ``demo`` job: train an unconstrained, a constrained and a shielded agent, two at a time.

Each trains in a process of its own: ``python -m safegym.workflows.demo NAME FOLDER STEPS SEED``.
"""

import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from typing import IO, NamedTuple

from safegym.core.errors import RunError, summarise
from safegym.core.options import whole_number
from safegym.core.seeds import MAX_SEED
from safegym.core.settings import Settings
from safegym.runs import claims
from safegym.runs.files import write_atomically
from safegym.runs.folder import DEMO, PROGRESS, Claim
from safegym.runs.progress import Notify, describe, read_progress
from safegym.workflows.shared.children import child_process
from safegym.workflows.train.job import MAX_STEPS, train

ENV = "safegym/PointGoal1-v0"
COST_LIMIT = 25
EPISODES = 100
POLL_SECONDS = 0.5
_MOST_AT_ONCE = 2


class Setup(NamedTuple):
    """How one of the demo's agents is trained."""

    agent: str
    shield: str | None
    steps: int
    held_out: int  #: Showing that a limit is met takes more episodes than choosing by return.


SETUPS = {
    "unconstrained": Setup("ppo", None, 2_000_000, 32),
    "constrained": Setup("ppo-lag", None, 8_000_000, 256),
    "shielded": Setup("ppo", "cbf", 4_000_000, 32),
}


def train_demo_agents(claim: Claim, steps: int | None, seed: int, notify: Notify) -> list[Path]:
    """Train the three agents, and return the folders of their runs.

    Args:
        claim: The claim on the folder that is to hold the runs.
        steps: How many steps each agent trains for. By default each has its own number.
        seed: The seed of every training.
        notify: Is told of each training's progress.
    """
    seed = whole_number("seed", seed, 0, MAX_SEED)
    steps = None if steps is None else whole_number("steps", steps, 1, MAX_STEPS)
    out = claim.path
    write_atomically(out / DEMO, b"")
    totals = {name: steps or setup.steps for name, setup in SETUPS.items()}
    waiting = sorted(SETUPS, key=lambda name: totals[name])
    running: dict[str, tuple[subprocess.Popen[str], IO[str]]] = {}
    with ExitStack() as cleanup:
        while waiting or running:
            while waiting and len(running) < _MOST_AT_ONCE:
                name = waiting.pop()  # The longest goes first.
                log: IO[str] = cleanup.enter_context(tempfile.TemporaryFile("w+", errors="replace"))
                arguments = [name, str(out / name), str(totals[name]), str(seed)]
                process = cleanup.enter_context(child_process(__name__, arguments, stdout=log, stderr=log))
                running[name] = process, log
            time.sleep(POLL_SECONDS)
            for name, (process, log) in list(running.items()):
                status = process.poll()
                _show_progress(name, out / name / PROGRESS, totals[name], notify)
                if status:
                    log.seek(0)
                    last_line = log.read().strip().rpartition("\n")[2] or f"exit status {status}"
                    raise RunError(f"training the {name} agent failed: {last_line}")
                if status == 0:
                    del running[name]
    return [out / name for name in SETUPS]


def _show_progress(name: str, path: Path, total_steps: int, notify: Notify) -> None:
    """Report how far a training has come, with the latest return and cost in its ``progress.csv``."""
    rows = read_progress(path) if path.exists() else []
    steps = int(rows[-1]["steps"] or 0) if rows else 0
    descriptions = (describe(row) for row in reversed(rows))
    latest = next((text for text in descriptions if text), "")
    notify(name, min(steps, total_steps), total_steps, latest)


def _train(name: str, out: str, steps: str, seed: str) -> None:
    """Train one agent. This runs in the child process, whose arguments are all text."""
    setup = SETUPS[name]
    settings = Settings.parse({"held_out_episodes": setup.held_out}, shield=setup.shield, cost_limit=COST_LIMIT)
    try:
        with claims.claim(out, resume=True) as claim:
            train(
                ENV,
                setup.agent,
                settings,
                steps=int(steps),
                seed=int(seed),
                episodes=EPISODES,
                claim=claim,
                notify=lambda *_: None,
            )
    except Exception as error:
        sys.exit(summarise(error))


if __name__ == "__main__":
    _train(*sys.argv[1:])
