"""The table of commands.

Each is a function that reads its arguments, makes one call of the public API, prints, and returns the exit status.
Its docstring and its parameters' annotations are its ``--help``.
"""

from collections.abc import Callable
from typing import Annotated

import typer

from safegym.cli import auditing, checking, comparing, scoring, training
from safegym.cli.arguments import StrictCommand
from safegym.core.version import __version__

#: In the order of the help.
COMMANDS: dict[str, Callable[..., int | None]] = {
    "demo": training.demo,
    "list": checking.list_plug_ins,
    "train": training.train,
    "eval": scoring.evaluate,
    "audit": auditing.audit,
    "select": comparing.select,
    "cross-play": comparing.cross_play,
    "game": checking.game,
    "serve": scoring.serve,
    "score": scoring.score,
    "bench": training.bench,
    "label": training.label,
    "watermark": checking.watermark,
    "check": checking.check,
    "verify": checking.verify,
    "report": comparing.report,
    "unlearn": training.unlearn,
}

app = typer.Typer(
    add_completion=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    epilog="Exit status: 0 done, 1 a gate or check failed, 2 bad input, 3 the work failed.",
)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"safegym {__version__}")
        raise typer.Exit


@app.callback()
def main(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """Train safe agents, shield them, score them and read the report. Start with: safegym demo"""


for _name, _function in COMMANDS.items():
    app.command(_name, cls=StrictCommand)(_function)
