"""How a command ends: it prints its result, as text or as JSON, and returns an exit status."""

import sys
from contextlib import AbstractContextManager, redirect_stdout
from typing import TYPE_CHECKING

from safegym.cli import output

if TYPE_CHECKING:
    from safegym.runs.results import Result
    from safegym.runs.verdict import Conclusion


def prints_to_stderr() -> AbstractContextManager[object]:
    """Send what is printed in the block to stderr, so that a user's ``print`` cannot land in the JSON."""
    return redirect_stdout(sys.stderr)


def show_result(result: "Result", as_json: bool) -> int:
    """Print a result and how its gates stand, and return the exit status that its verdict gives."""
    if as_json:
        output.print_json(output.result_json(result))
    else:
        output.print_result(result)
    return show_verdict(result.conclusion, as_json)


def show_verdict(verdict: "Conclusion", as_json: bool) -> int:
    """Print how a verdict's gates stand, on stderr if stdout holds JSON, and return its exit status."""
    output.print_gates(verdict.gates, to_stderr=as_json)
    return verdict.exit_status
