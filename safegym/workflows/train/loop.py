"""The loop of a training: iterate the learner, log its progress, try its policy, and checkpoint."""

import time
from collections.abc import Callable
from contextlib import nullcontext

from safegym.core.errors import RunError
from safegym.core.policy import Snapshot
from safegym.core.tensors import nest, part
from safegym.rollout.learner import Learner
from safegym.runs.best_policy import Selector
from safegym.runs.files import read_snapshot, reading, write_snapshot
from safegym.runs.folder import CHECKPOINT, PROGRESS, RunFolder
from safegym.runs.manifest import Training
from safegym.runs.progress import Notify, ProgressLog, Row, describe, tensorboard_log

#: The least time between two checkpoints.
CHECKPOINT_SECONDS = 5.0
#: That time grows in proportion for a checkpoint that takes longer than this to write, as with a replay buffer.
_QUICK_WRITE_SECONDS = 0.1
#: The costs of this first share of the steps say little of the policies that will be tried.
_WARM_UP_SHARE = 0.25


class TrainingLoop:
    """Iterates a learner to its end, from the folder's checkpoint if it has one.

    Args:
        learner: The learner, as it was built.
        selector: Tries the learner's policy on held-out episodes, and keeps the best.
        folder: Where the checkpoints and the progress go, if the run is stored.
    """

    def __init__(self, learner: Learner, selector: Selector, folder: RunFolder | None) -> None:
        self._learner = learner
        self._selector = selector
        self._folder = folder
        self._log: ProgressLog | None = None
        if folder:
            progress_bytes = self._restore(folder)
            self._log = ProgressLog(folder.path / PROGRESS, progress_bytes)

    def run(self, notify: Notify, tensorboard: bool) -> None:
        """Train until the learner has taken all its steps. With ``tensorboard`` the progress also goes there."""
        folder = self._folder
        with tensorboard_log(folder.path / PROGRESS) if folder and tensorboard else nullcontext() as add_to_board:
            self._iterate(notify, add_to_board)

    def _iterate(self, notify: Notify, add_to_board: Callable[[Row], None] | None) -> None:
        learner = self._learner
        status = ""
        episodes_in_status = 0.0
        checkpoint_due = time.monotonic() + CHECKPOINT_SECONDS
        while learner.steps < learner.total_steps:
            steps_before = learner.steps
            row = learner.iterate()
            if learner.steps <= steps_before:
                raise RunError("the learner's iterate did not raise its count of steps")
            self._record_costs(row)
            if self._log:
                self._log.add({"steps": learner.steps, **row})
            if add_to_board:
                add_to_board({"steps": learner.steps, **row})

            episodes_ended = row.get("episodes") or 0
            if episodes_ended >= episodes_in_status / 2:  # The last iteration may end only a few.
                status = describe(row) or status
                episodes_in_status = episodes_ended
            notify("training", learner.steps, learner.total_steps, status)
            self._selector.consider(learner, steps_before)

            now = time.monotonic()
            if now > checkpoint_due or learner.steps >= learner.total_steps:
                self._save()
                slowness = max(1.0, (time.monotonic() - now) / _QUICK_WRITE_SECONDS)
                checkpoint_due = time.monotonic() + CHECKPOINT_SECONDS * slowness

    def _record_costs(self, row: Row) -> None:
        """Add an iteration's violations and its costliest episode to the record of the training."""
        training = self._selector.training
        violations = row.get("violations")
        if violations is not None:
            training.violations = (training.violations or 0) + int(violations)
        worst_cost = row.get("worst_cost") or 0.0
        self._selector.require_within_bound(worst_cost)
        if self._learner.steps > _WARM_UP_SHARE * self._learner.total_steps:
            training.worst_cost = max(training.worst_cost, worst_cost)

    def _save(self) -> None:
        if self._folder is None or self._log is None:
            return
        self._log.sync()
        selector = self._selector
        best = selector.best
        description = {
            "training": selector.training.model_dump(mode="json"),
            "held_out_steps": selector.held_out_steps,
            "progress_bytes": self._log.size,
            "best": best.description if best else None,
        }
        tensors = nest(learner=self._learner.get_state(), best=best.tensors if best else {})
        write_snapshot(self._folder.path / CHECKPOINT, Snapshot(tensors, description))

    def _restore(self, folder: RunFolder) -> int:
        """Go back to the checkpoint, and return the size that ``progress.csv`` had then."""
        path = folder.path / CHECKPOINT
        selector = self._selector
        if not path.exists():
            return 0
        checkpoint = read_snapshot(path)
        description = checkpoint.description
        with reading(path):
            selector.training = Training.model_validate(description["training"])
            selector.held_out_steps = description["held_out_steps"]
            if description["best"] is not None:
                selector.best = Snapshot(part(checkpoint.tensors, "best"), description["best"])
            is_exact = self._learner.set_state(part(checkpoint.tensors, "learner"))
        if not is_exact and self._learner.steps < self._learner.total_steps:
            selector.training.exact = False
        return int(description["progress_bytes"])
