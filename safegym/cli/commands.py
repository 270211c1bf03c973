"""The commands, in the order of the help. Each reads its arguments, makes one call of the public API, and prints."""

from typing import Annotated

import typer

from safegym.cli import checking, scoring, training
from safegym.cli.arguments import Command
from safegym.core.version import __version__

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


for _command in (
    *(training.demo, checking.list_, training.train, scoring.eval_, scoring.audit, scoring.select, scoring.cross_play),
    *(checking.game, scoring.serve, scoring.score, training.bench, training.label, checking.watermark),
    *(checking.check, checking.verify, scoring.report, training.unlearn),
):
    app.command(_command.__name__.rstrip("_").replace("_", "-"), cls=Command)(_command)
