"""The ``safegym`` command."""

import functools
import os
import sys
import traceback
from collections.abc import Sequence
from typing import NoReturn

import typer

from safegym.cli.commands import app
from safegym.core.errors import InputError, Interrupted, RunError, summarise
from safegym.core.standing import FAILED
from safegym.workflows.shared.collector import collect_less_often

# Exit statuses. Those that a verdict gives are in safegym.core.standing.
BAD_INPUT = 2
INTERRUPTED = 130
BROKEN_PIPE = 141

_build_command = functools.cache(typer.main.get_command)


def run(arguments: Sequence[str]) -> int:
    """Run a command, and return its exit status.

    An error is printed as one line on stderr. With ``SAFEGYM_DEBUG=1`` its traceback is shown too.

    Args:
        arguments: The command line after ``safegym``. With none, the help is shown.
    """
    try:
        return _invoke(arguments)
    except Interrupted as interruption:
        return _fail(str(interruption), INTERRUPTED)
    except KeyboardInterrupt:
        return _fail("interrupted", INTERRUPTED)


def _invoke(arguments: Sequence[str]) -> int:
    command = _build_command(app)
    try:
        with command.make_context("safegym", list(arguments) or ["--help"]) as context:
            return int(command.invoke(context) or 0)
    except typer.Exit as early_exit:  # As after --help.
        return early_exit.exit_code
    except typer.TyperException as error:
        message = " ".join(error.format_message().split())
        return _fail(f"{message} (see --help)", BAD_INPUT)
    except BrokenPipeError:  # Whoever was reading, such as `head`, has had enough.
        return BROKEN_PIPE
    except InputError as error:
        return _fail(summarise(error), BAD_INPUT)
    except RunError as error:
        return _fail(summarise(error), FAILED)
    except SystemExit as error:  # Its status is no verdict.
        return _fail(f"the code that was run called sys.exit({error.code!r}) before the work was done", FAILED)
    except Exception as error:
        return _fail(f"{summarise(error)} (SAFEGYM_DEBUG=1 shows where)", FAILED)


def _fail(message: str, status: int) -> int:
    if os.environ.get("SAFEGYM_DEBUG"):
        traceback.print_exc()
    print(f"safegym: {message}", file=sys.stderr)
    return status


def main() -> NoReturn:
    """Run the command line of this process, and exit with its status."""
    collect_less_often()
    sys.path.append(os.getcwd())  # For module:function. Last, so that a stray file shadows no library.
    sys.exit(run(sys.argv[1:]))
