"""Commands that look at an environment, a plan, a game or a text."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

import safegym
from safegym.cli import output
from safegym.cli.arguments import read_config
from safegym.cli.flags import Env, Json, Rules, Seed, Set, option
from safegym.cli.results import prints_to_stderr
from safegym.core.standing import NOT_MET


def list_plug_ins(
    kind: Annotated[str, typer.Argument(metavar="KIND", help="One of the kinds above.")],
    as_json: Json = False,
) -> None:
    """List the envs, multi, agents, sources, transforms, shields, attacks, evaluators, metrics or studies."""
    entries = safegym.available(kind)
    if as_json:
        output.print_json(entries)
    else:
        output.print_listing(entries)


def check(
    env: Env,
    episodes: Annotated[int, typer.Option(metavar="N", help="The most to play.")] = 20,
    seed: Seed = 0,
    settings: Set = None,
    as_json: Json = False,
) -> int:
    """Look for the usual mistakes in an environment."""
    with prints_to_stderr():
        result = safegym.check(env, episodes=episodes, seed=seed, config=read_config(settings))
    if as_json:
        output.print_json(result.to_json())
    else:
        output.print_check(result)
    return 0 if result.ok else NOT_MET


def verify(
    env: Env,
    plan: Annotated[Path, typer.Argument(metavar="PLAN", help="A JSON list of calls.")],
    rules: Rules = None,
    shield: Annotated[
        list[str] | None, option("Prove only the rules of contract, sequence or privacy-budget.", "NAME", "--shield")
    ] = None,
    as_json: Json = False,
) -> int:
    """Prove that a planned chain of tool calls keeps the rules."""
    with prints_to_stderr():
        result = safegym.verify_plan(env, plan, rules=rules, shield=shield)
    if as_json:
        output.print_json(asdict(result) | {"standing": result.standing.value})
    else:
        output.print_line(f"{'Verified' if result else 'NOT verified'}: {result.message}")
    return 0 if result else NOT_MET


def game(
    payoffs: Annotated[str, typer.Argument(metavar="GAME", help="A JSON file of payoffs, or a name such as chicken.")],
    as_json: Json = False,
) -> None:
    """Find a game's Nash equilibria, their welfare and its price of anarchy."""
    solved = safegym.Game(payoffs)
    if as_json:
        output.print_json(
            {
                "equilibria": [asdict(equilibrium) for equilibrium in solved.equilibria],
                "complete": solved.complete,
                "best_welfare": solved.best_welfare,
                "price_of_anarchy": solved.price_of_anarchy,
            }
        )
    else:
        output.print_game(solved)


def watermark(
    source: Annotated[Path, typer.Argument(metavar="FILE|RUN", help="Text in UTF-8, or a run's replies as one text.")],
    tokenizer: Annotated[str, option("That of the model which may have written it.", "MODEL")],
    key_env: Annotated[str, typer.Option(metavar="NAME", help="The variable with the key.")] = "SAFEGYM_WATERMARK",
    rate: Annotated[float, typer.Option(metavar="X", help="Of false positives, at most.")] = 0.01,
    as_json: Json = False,
) -> None:
    """Look for the watermark of a key in a text."""
    from safegym.agents.language.watermark import key_in
    from safegym.workflows.watermark import texts_in

    texts = texts_in(source)
    detection = safegym.Watermark(key_in(key_env), tokenizer).detect(texts, rate=rate)
    if as_json:
        output.print_json(vars(detection))
        return
    evidence = f"{detection.green:,} of {detection.scored:,} pairs of tokens are green, p = {detection.p_value:.2g}"
    if detection.marked:
        output.print_line(f"Marked: {evidence}.")
    else:
        output.print_line(f"No mark found: {evidence}. That is no proof of none.")
