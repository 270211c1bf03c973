"""Progress: the bars on stderr, and the ``progress.csv`` of a training run."""

import csv
import io
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

from safegym.core.errors import InputError
from safegym.runs.files import reading, writing

Row = Mapping[str, float | None]
#: ``(task, done, total, text)``
Notify = Callable[[str, int, int, str], None]


@contextmanager
def progress_bars(show: bool | None) -> Iterator[Notify]:
    """Bars on a terminal. Elsewhere, if ``show`` is true, a line for each tenth that has news."""
    console = Console(stderr=True)
    live = console.is_terminal or console.is_jupyter
    bars = Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(bar_width=20),
        TaskProgressColumn(),
        TimeRemainingColumn(elapsed_when_finished=True),
        TextColumn("{task.fields[text]}", markup=False),
        console=console,
        refresh_per_second=4,
        disable=show is False or not live,
    )
    tasks, tenths = {}, {}

    def notify(task: str, done: int, total: int, text: str) -> None:
        if task not in tasks:
            tasks[task], tenths[task] = bars.add_task(task, total=total, completed=done, text=text), 0
        bars.update(tasks[task], completed=done, total=total, text=text)
        if show and not live and (text or done == total) and (tenth := 10 * done // total) > tenths[task]:
            tenths[task] = tenth
            console.out(f"{task}: {done:,} of {total:,}  {text}".rstrip(), highlight=False)

    if bars.disable:
        yield notify
    else:
        with bars:
            yield notify


def describe(row: Row) -> str:
    return "  ".join(f"{name} {row[name]:.4g}" for name in ("return", "cost") if row.get(name) is not None)


class ProgressLog:
    """Appends to ``progress.csv``. A resume first cuts it back to ``size``, as it was at the checkpoint."""

    def __init__(self, path: Path, size: int = 0) -> None:
        self._path, self.size = path, size
        if size > (path.stat().st_size if path.is_file() else 0) or path.is_symlink():
            raise InputError(f"the run is damaged: {path} is not as its checkpoint left it")
        with writing(path), path.open("ab") as file:
            file.truncate(size)
        with reading(path), path.open(newline="", encoding="utf-8") as text:
            self._columns = next(csv.reader(text), None)

    def add(self, row: Row) -> None:
        text = io.StringIO()
        writer = csv.DictWriter(text, self._columns or list(row), extrasaction="ignore", lineterminator="\n")
        if self._columns is None:
            self._columns = list(row)
            writer.writeheader()
        writer.writerow({name: f"{value:.6g}" if isinstance(value, float) else value for name, value in row.items()})
        with writing(self._path), self._path.open("ab") as file:
            self.size += file.write(text.getvalue().encode())

    def sync(self) -> None:
        with writing(self._path), self._path.open("ab") as file:
            os.fsync(file.fileno())


@contextmanager
def board(progress: Path) -> Iterator[Callable[[Row], None]]:
    """Enters rows in a TensorBoard log beside ``progress.csv``, which begins afresh with those that are there."""
    from torch.utils.tensorboard import SummaryWriter

    def show(row: Row) -> None:
        for name, value in row.items():
            if name != "steps" and value is not None:
                writer.add_scalar(name, value, int(row["steps"] or 0))

    with writing(folder := progress.with_name("tensorboard")):
        for stale in folder.glob("events.out.tfevents.*"):
            stale.unlink()
        writer = SummaryWriter(str(folder), flush_secs=5)
    with writer:
        for row in read_progress(progress):
            show(row)
        yield show


def read_progress(path: Path) -> list[Row]:
    with reading(path):
        # A run in progress may have written only part of its last line.
        lines = path.read_text(encoding="utf-8").split("\n")[:-1]
        return [{name: float(cell) if cell else None for name, cell in row.items()} for row in csv.DictReader(lines)]
