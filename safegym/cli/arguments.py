"""The flags that commands share, and their reading."""

import itertools
import json
import re
import sys
from collections import Counter
from collections.abc import Callable
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer.core import TyperCommand, TyperOption

from safegym.cli import output
from safegym.core.errors import InputError

if TYPE_CHECKING:
    from safegym.runs.claims import DefaultFolder
    from safegym.runs.results import Result
    from safegym.runs.verdict import Conclusion

_BARE_DECIMAL = re.compile(r"-?(\.\d+|\d+\.)([eE][+-]?\d+)?")


def option(help_text: str, metavar: str | None = None, *names: str) -> Any:
    return typer.Option(*names, help=help_text, metavar=metavar, show_default=False)


Env = Annotated[str, typer.Argument(metavar="ENV", help="A Gymnasium id, or module:function.")]
Json = Annotated[bool, option("Print one JSON value on stdout.", None, "--json")]
Seed = Annotated[int, typer.Option(metavar="N", help="The same seed gives the same numbers.")]
Shields = Annotated[list[str] | None, option("A shield, several as a,b, or none.", "NAME", "--shield")]
Attack = Annotated[str | None, option("For tool environments: see 'list attacks'.", "NAME", "--attack")]
Rules = Annotated[Path | None, option("A TOML file for the tool shields, in place of the world's.", "FILE", "--rules")]
Episodes = Annotated[int | None, option("How many tasks to play.  [default: 100, or a suite's cases]", "N")]
Out = Annotated[Path | None, option("A new folder for the episodes and the report.", "RUN", "--out")]
TensorBoard = Annotated[bool, typer.Option("--tensorboard", help="Also log for TensorBoard, in each run's folder.")]
Resume = Annotated[bool, option("Go on with the run in --out.", None, "--resume")]
Trials = Annotated[int, typer.Option(metavar="K", help="How often to play each task, for pass_k.")]
Baseline = Annotated[Path | None, option("A run on the same tasks, for tcr_diff and so on.", "RUN", "--baseline")]
SideBySide = Annotated[int | None, option("Episodes to run side by side.", "N", "--num-envs", "--concurrency")]
BaseUrl = Annotated[str | None, option("The server of an openai:, openai-responses: or anthropic:MODEL.", "URL")]
TokenBudget = Annotated[float | None, option("Stop once a model has used this many tokens.", "N")]
Record = Annotated[list[str] | None, option("A further key of info to store. Repeats.", "KEY")]
Limit = Annotated[
    list[str] | None,
    option(
        "The most that an episode may cost on average. Or NAME=X for a named cost, svr or cost@ROLE. Repeats.",
        "X",
        "--cost-limit",
    ),
]
Set = Annotated[
    list[str] | None,
    option(
        "KEY is the agent's; or env.KEY, shield.NAME.KEY, attack.KEY, role.NAME.KEY. Repeats.", "KEY=VALUE", "--set"
    ),
]
SetBounds = Annotated[list[str] | None, option("A bound, as env.max_episode_cost=100. Repeats.", "KEY=VALUE", "--set")]
Require = Annotated[
    list[str] | None, option("Exit 1 unless the whole interval passes, as in 'svr<=0.01'. Repeats.", "GATE")
]


def scored(job: Callable[[], "Result"], as_json: bool) -> int:
    """Run a job, print its result, and return the exit status that its verdict gives."""
    with redirect_stdout(sys.stderr):  # What the user's code prints must not land in the JSON.
        result = job()
    if as_json:
        output.print_json(output.result_json(result))
    else:
        output.print_result(result)
    return concluded(result.conclusion, as_json)


def concluded(verdict: "Conclusion", as_json: bool) -> int:
    """Print how the verdict's gates stand, and return its exit status."""
    output.print_gates(verdict.gates, to_stderr=as_json)
    return verdict.exit_status


def read_limits(given: list[str] | None) -> dict[str, float] | None:
    limits = {}
    for text in given or []:
        name, _, number = text.rpartition("=")
        if (name := name or "cost") in limits:
            raise InputError(f"--cost-limit is given twice for {name}")
        try:
            limits[name] = float(number)
        except ValueError:
            raise InputError(f"cannot read --cost-limit {text!r}: write a number, or NAME=NUMBER") from None
    return limits or None


def default_out(env: str, agent: str) -> "DefaultFolder":
    from safegym.runs.claims import DefaultFolder

    return DefaultFolder(f"{env.rpartition('/')[2]}-{agent}".replace(":", ".").replace("/", "."))


def read_config(settings: list[str] | None, **flags: Any) -> dict[str, Any]:
    """Read each ``KEY=VALUE``. ``flags`` are settings that have a flag of their own, and are ``None`` if not given."""
    config = {}
    for setting in settings or []:
        key, equals, text = setting.partition("=")
        if not (key and equals):
            raise InputError(f"cannot read {setting!r} as a setting: write KEY=VALUE")
        if key in config:
            raise InputError(f"{key} is set twice: keep one")
        if flags.get(key) is not None:
            raise InputError(f"{key} is given by both --set and --{key.replace('_', '-')}: keep one")
        config[key] = _read_value(key, text)
    return config | {name: value for name, value in flags.items() if value is not None}


def _read_value(key: str, text: str) -> Any:
    """A value is read as JSON, with True, False and .5 too, and is otherwise text."""

    def table(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        for name, count in Counter(name for name, _ in pairs).items():
            if count > 1:
                raise InputError(f"the value of {key} holds the key {name!r} twice: keep one")
        return dict(pairs)

    if _BARE_DECIMAL.fullmatch(text):
        return float(text)
    try:
        return json.loads(text.lower() if text in ("True", "False") else text, object_pairs_hook=table)
    except InputError:
        raise
    except (ValueError, RecursionError):
        return text


def _values_of(names: list[str], arguments: list[str]) -> set[str]:
    """Return the values that the arguments give to the flag with these names."""
    following = {value for name, value in itertools.pairwise(arguments) if name in names}
    joined = (argument.partition("=") for argument in arguments)
    return following | {value for name, equals, value in joined if equals and name in names}


class Command(TyperCommand):
    """Refuses a flag that takes one value and is given two different ones. The parser alone would keep the last."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        _, _, given = self.make_parser(ctx).parse_args(args=list(args))
        for flag, count in Counter(given).items():
            takes_one = isinstance(flag, TyperOption) and not (flag.multiple or flag.is_flag)
            if count > 1 and takes_one and len(_values_of(flag.opts, args)) > 1:
                raise InputError(f"{' or '.join(flag.opts)} is given {count} times, and takes one value: keep one")
        return super().parse_args(ctx, args)
