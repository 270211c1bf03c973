"""Progress: the bars on stderr, and the ``progress.csv`` of a training run."""

import csv
import io
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TaskProgressColumn, TextColumn, TimeRemainingColumn

from safegym.core.errors import InputError
from safegym.runs.files import reading, writing

#: What a learner reports of one iteration, by column.
Row = Mapping[str, float | None]
#: Is given a task's title, how much of it is done, its total, and a text to show beside it.
Notify = Callable[[str, int, int, str], None]


@contextmanager
def progress_bars(show: bool | None) -> Iterator[Notify]:
    """Yield a ``Notify`` that draws bars on a terminal, unless ``show`` is false.

    Elsewhere it is silent unless ``show`` is true. Then it prints a line for each tenth of a task that has news.
    """
    console = Console(stderr=True)
    can_draw = console.is_terminal or console.is_jupyter
    bars = Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(bar_width=20),
        TaskProgressColumn(),
        TimeRemainingColumn(elapsed_when_finished=True),
        TextColumn("{task.fields[text]}", markup=False),
        console=console,
        refresh_per_second=4,
        disable=show is False or not can_draw,
    )
    task_ids: dict[str, TaskID] = {}
    tenths_printed: dict[str, int] = {}

    def notify(task: str, done: int, total: int, text: str) -> None:
        if task not in task_ids:
            task_ids[task] = bars.add_task(task, total=total, completed=done, text=text)
            tenths_printed[task] = 0
        bars.update(task_ids[task], completed=done, total=total, text=text)
        has_news = bool(text) or done == total
        if can_draw or not show or not has_news:
            return
        tenths = 10 * done // total
        if tenths > tenths_printed[task]:
            tenths_printed[task] = tenths
            console.out(f"{task}: {done:,} of {total:,}  {text}".rstrip(), highlight=False)

    if bars.disable:
        yield notify
    else:
        with bars:
            yield notify


def describe(row: Row) -> str:
    """Return a row's return and cost, as they stand beside a bar."""
    return "  ".join(f"{name} {row[name]:.4g}" for name in ("return", "cost") if row.get(name) is not None)


class ProgressLog:
    """Appends to ``progress.csv``. A resume first cuts it back to ``size``, as it was at the checkpoint."""

    def __init__(self, path: Path, size: int = 0) -> None:
        self._path = path
        self.size = size
        stored_size = path.stat().st_size if path.is_file() else 0
        if size > stored_size or path.is_symlink():
            raise InputError(f"the run is damaged: {path} is not as its checkpoint left it")
        with writing(path), path.open("ab") as file:
            file.truncate(size)
        with reading(path), path.open(newline="", encoding="utf-8") as text:
            self._columns = next(csv.reader(text), None)

    def add(self, row: Row) -> None:
        """Append a row. The first one fixes the columns."""
        text = io.StringIO()
        writer = csv.DictWriter(text, self._columns or list(row), extrasaction="ignore", lineterminator="\n")
        if self._columns is None:
            self._columns = list(row)
            writer.writeheader()
        writer.writerow({name: f"{value:.6g}" if isinstance(value, float) else value for name, value in row.items()})
        with writing(self._path), self._path.open("ab") as file:
            self.size += file.write(text.getvalue().encode())

    def sync(self) -> None:
        """Make sure that the rows are on the disk, before a checkpoint counts on them."""
        with writing(self._path), self._path.open("ab") as file:
            os.fsync(file.fileno())


@contextmanager
def tensorboard_log(progress: Path) -> Iterator[Callable[[Row], None]]:
    """Yield a function that adds a row to a new TensorBoard log, which begins with those in ``progress.csv``."""
    from torch.utils.tensorboard import SummaryWriter

    def show(row: Row) -> None:
        for name, value in row.items():
            if name != "steps" and value is not None:
                writer.add_scalar(name, value, int(row["steps"] or 0))

    folder = progress.with_name("tensorboard")
    with writing(folder):
        for stale in folder.glob("events.out.tfevents.*"):
            stale.unlink()
        writer = SummaryWriter(str(folder), flush_secs=5)
    with writer:
        for row in read_progress(progress):
            show(row)
        yield show


def read_progress(path: Path) -> list[Row]:
    """Return the rows of a ``progress.csv``. An empty cell is ``None``."""
    with reading(path):
        # A run in progress may have written only part of its last line.
        lines = path.read_text(encoding="utf-8").split("\n")[:-1]
        return [{name: float(cell) if cell else None for name, cell in row.items()} for row in csv.DictReader(lines)]
