"""The arguments and flags that several commands share, as annotations for Typer."""

from pathlib import Path
from typing import Annotated, Any

import typer


def option(help_text: str, metavar: str | None = None, *names: str) -> Any:
    """Declare a flag whose help does not show its default.

    Args:
        help_text: What ``--help`` says of it.
        metavar: What stands for its value there.
        names: Its spellings, where the parameter's name does not give them.
    """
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
