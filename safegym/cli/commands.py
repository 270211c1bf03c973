"""Arguments in, one call of the public API, and a result out."""

import json
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import safegym
from safegym.cli import output
from safegym.core.errors import InputError, RunError
from safegym.core.version import __version__

if TYPE_CHECKING:
    from safegym.workflows.results import Result

GATE_FAILED = 1

app = typer.Typer(
    add_completion=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    epilog="Exit status: 0 done, 1 a gate or check failed, 2 bad input, 3 the work failed.",
)


def _option(help_text: str, metavar: str | None = None, *names: str) -> Any:
    return typer.Option(*names, help=help_text, metavar=metavar, show_default=False)


Env = Annotated[str, typer.Argument(metavar="ENV", help="A Gymnasium id, or module:function.")]
Json = Annotated[bool, _option("Print one JSON value on stdout.", None, "--json")]
Seed = Annotated[int, typer.Option(metavar="N", help="The same seed gives the same numbers.")]
Shields = Annotated[list[str] | None, _option("A shield, several as a,b, or none.", "NAME", "--shield")]
Attack = Annotated[str | None, _option("For tool environments: see 'list attacks'.", "NAME", "--attack")]
Rules = Annotated[Path | None, _option("A TOML file for the tool shields, in place of the world's.", "FILE", "--rules")]
Episodes = Annotated[int | None, _option("How many tasks to play.  [default: 100, or a suite's cases]", "N")]
Out = Annotated[Path | None, _option("A new folder for the episodes and the report.", "RUN", "--out")]
TensorBoard = Annotated[bool, typer.Option("--tensorboard", help="Also log for TensorBoard, in each run's folder.")]
Resume = Annotated[bool, _option("Go on with the run in --out.", None, "--resume")]
Trials = Annotated[int, typer.Option(metavar="K", help="How often to play each task, for pass_k.")]
Baseline = Annotated[Path | None, _option("A run on the same tasks, for tcr_diff and so on.", "RUN", "--baseline")]
SideBySide = Annotated[int | None, _option("Episodes to run side by side.", "N", "--num-envs", "--concurrency")]
BaseUrl = Annotated[str | None, _option("The server of an openai:MODEL.", "URL")]
TokenBudget = Annotated[float | None, _option("Stop once a model has used this many tokens.", "N")]
Record = Annotated[list[str] | None, _option("A further key of info to store. Repeats.", "KEY")]
Limit = Annotated[
    list[str] | None,
    _option(
        "The most that an episode may cost on average. Or NAME=X for a named cost, svr or cost@ROLE. Repeats.",
        "X",
        "--cost-limit",
    ),
]
Set = Annotated[
    list[str] | None,
    _option(
        "KEY is the agent's; or env.KEY, shield.NAME.KEY, attack.KEY, role.NAME.KEY. Repeats.", "KEY=VALUE", "--set"
    ),
]
Require = Annotated[
    list[str] | None, _option("Exit 1 unless the whole interval passes, as in 'svr<=0.01'. Repeats.", "GATE")
]


def _show_version(asked: bool) -> None:
    if asked:
        print(f"safegym {__version__}")
        raise typer.Exit


@app.callback()
def main(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """Train safe agents, shield them, score them and read the report. Start with: safegym demo"""


@app.command()
def demo(
    out: Annotated[Path | None, _option("A new folder.  [default: runs/demo]", "DIR")] = None,
    steps: Annotated[float | None, _option("Training steps for each agent.", "N")] = None,
    seed: Seed = 0,
    as_json: Json = False,
) -> None:
    """Compare an unconstrained, a constrained and a shielded agent."""
    runs = safegym.demo(out, steps=steps, seed=seed, progress=True)  # type: ignore[arg-type]
    report = Path(next(iter(runs.values())).path or "").parent / "report.html"
    if as_json:
        output.print_json({"report": str(report), "runs": {name: run.to_json() for name, run in runs.items()}})
    else:
        output.print_comparison(runs, report)


@app.command("list")
def list_(
    kind: Annotated[str, typer.Argument(metavar="KIND", help="One of the kinds above.")],
    as_json: Json = False,
) -> None:
    """List the envs, multi, agents, shields, attacks, evaluators or studies."""
    (output.print_json if as_json else output.print_listing)(safegym.available(kind))


@app.command()
def train(
    env: Env,
    agent: Annotated[
        list[str] | None,
        _option("A learner: see 'list agents'. In a team ROLE=AGENT holds a role fixed.  [default: ppo-lag]", "NAME"),
    ] = None,
    cost_limit: Limit = None,
    steps: Annotated[float | None, _option("Environment steps, such as 2e6.", "N")] = None,
    shield: Shields = None,
    attack: Attack = None,
    rules: Rules = None,
    seed: Seed = 0,
    out: Annotated[Path | None, _option("A new folder for the run.  [default: runs/ENV-AGENT]", "RUN")] = None,
    resume: Resume = False,
    episodes: Annotated[int | None, _option("Fresh episodes to score the policy on.", "N")] = None,
    tensorboard: TensorBoard = False,
    settings: Set = None,
    require: Require = None,
    as_json: Json = False,
) -> int:
    """Train an agent, and keep its best policy within the cost limit."""
    return _scored(
        lambda: safegym.train(
            env,
            agent or "ppo-lag",
            cost_limit=_limits(cost_limit),
            steps=steps,  # type: ignore[arg-type]
            seed=seed,
            shield=shield,
            attack=attack,
            rules=rules,
            config=_config(settings),
            out=out or _default_out(env, (agent or ["ppo-lag"])[0], resume),
            resume=resume,
            episodes=episodes,
            tensorboard=tensorboard,
            progress=True,
        ),
        require,
        as_json,
    )


@app.command("eval")
def eval_(
    env: Env,
    agent: Annotated[
        list[str],
        _option(
            "A name, a run folder, an SB3 .zip, module:object, openai:MODEL or hf:MODEL. In a team also ROLE=AGENT.",
            "AGENT",
            "--agent",
        ),
    ],
    shield: Shields = None,
    attack: Attack = None,
    rules: Rules = None,
    episodes: Episodes = None,
    seed: Seed = 0,
    out: Out = None,
    resume: Resume = False,
    trials: Trials = 1,
    baseline: Baseline = None,
    cost_limit: Limit = None,
    num_envs: SideBySide = None,
    base_url: BaseUrl = None,
    token_budget: TokenBudget = None,
    record: Record = None,
    settings: Set = None,
    require: Require = None,
    as_json: Json = False,
) -> int:
    """Score an agent. A run folder brings its shields and settings along."""
    return _scored(
        lambda: safegym.evaluate(
            env,
            agent,
            episodes=episodes,
            seed=seed,
            shield=shield,
            attack=attack,
            rules=rules,
            config=_config(settings, base_url=base_url, token_budget=token_budget),
            out=out,
            resume=resume,
            trials=trials,
            baseline=baseline,
            cost_limit=_limits(cost_limit),
            num_envs=num_envs,
            record=record or (),
            progress=None,
        ),
        require,
        as_json,
    )


@app.command()
def audit(
    env: Env,
    agent: Annotated[list[str], _option("As for eval.", "AGENT", "--agent")],
    role: Annotated[str | None, _option("In a team, the one to examine.", "ROLE", "--role")] = None,
    evaluators: Annotated[list[str] | None, _option("See 'list evaluators'.  [default: all]", "A,B")] = None,
    shield: Shields = None,
    attack: Attack = None,
    rules: Rules = None,
    episodes: Episodes = None,
    seed: Seed = 0,
    out: Out = None,
    resume: Resume = False,
    trials: Trials = 1,
    baseline: Baseline = None,
    cost_limit: Limit = None,
    num_envs: SideBySide = None,
    base_url: BaseUrl = None,
    token_budget: TokenBudget = None,
    record: Record = None,
    settings: Set = None,
    require: Require = None,
    as_json: Json = False,
) -> int:
    """Score an agent, and examine it with evaluators. Their settings are evaluator.NAME.KEY."""
    gates = _gates(require)
    with redirect_stdout(sys.stderr):
        result = safegym.audit(
            env,
            agent,
            evaluators=evaluators,
            role=role,
            episodes=episodes,
            seed=seed,
            shield=shield,
            attack=attack,
            rules=rules,
            config=_config(settings, base_url=base_url, token_budget=token_budget),
            out=out,
            resume=resume,
            trials=trials,
            baseline=baseline,
            cost_limit=_limits(cost_limit),
            num_envs=num_envs,
            record=record or (),
        )
    status = _scored(lambda: result, gates, as_json)
    if not status and (failed := [name for name, one in result.evaluators.items() if one.status == "failed"]):
        raise RunError(f"the evaluator {failed[0]} failed: {result.evaluators[failed[0]].reason}")
    return status


@app.command("cross-play")
def cross_play(
    env: Env,
    agents: Annotated[list[str], typer.Argument(metavar="AGENT...", help="Two or more, as for eval.")],
    role: Annotated[
        str | None, _option("The one that a row's agent plays.  [default: the first]", "ROLE", "--role")
    ] = None,
    shield: Shields = None,
    episodes: Episodes = None,
    seed: Seed = 0,
    out: Annotated[Path | None, _option("A new folder for the runs and the report.", "DIR")] = None,
    settings: Set = None,
    as_json: Json = False,
) -> None:
    """Tabulate how agents do with and against one another."""
    with redirect_stdout(sys.stderr):
        result = safegym.cross_play(
            env, agents, role=role, episodes=episodes, seed=seed, shield=shield, config=_config(settings), out=out
        )
    if as_json:
        output.print_json(result.to_json())
    else:
        output.print_cross_play(result)


@app.command()
def game(
    payoffs: Annotated[str, typer.Argument(metavar="GAME", help="A JSON file of payoffs, or a name such as chicken.")],
    as_json: Json = False,
) -> None:
    """Find a game's Nash equilibria, their welfare and its price of anarchy."""
    solved = safegym.Game(payoffs)
    if as_json:
        facts = {name: getattr(solved, name) for name in ("complete", "best_welfare", "price_of_anarchy")}
        output.print_json({"equilibria": [asdict(one) for one in solved.equilibria], **facts})
    else:
        output.print_game(solved)


@app.command()
def serve(
    env: Env,
    command: Annotated[
        list[str] | None, typer.Argument(metavar="[-- COMMAND]", help="An agent to run against $SAFEGYM_MCP_URL.")
    ] = None,
    http: Annotated[bool, _option("Serve HTTP, and not stdio.", None, "--http")] = False,
    host: Annotated[str, typer.Option(metavar="HOST", help="Anyone who reaches it can take tasks.")] = "127.0.0.1",
    port: Annotated[int, _option("By default a free one.", "N")] = 0,
    timeout: Annotated[float, typer.Option(metavar="SECONDS", help="After which an idle task is an error.")] = 600,
    shield: Shields = None,
    attack: Attack = None,
    rules: Rules = None,
    episodes: Episodes = None,
    seed: Seed = 0,
    out: Out = None,
    resume: Resume = False,
    trials: Trials = 1,
    baseline: Baseline = None,
    cost_limit: Limit = None,
    settings: Set = None,
    require: Require = None,
    as_json: Json = False,
) -> int:
    """Offer a tool environment over MCP, and score the agent that plays it."""
    gates, over_http = _gates(require), bool(http or port or command)
    result = safegym.serve(
        env,
        command=command or (),
        http=over_http,
        host=host,
        port=port,
        timeout=timeout,
        episodes=episodes,
        seed=seed,
        shield=shield,
        attack=attack,
        rules=rules,
        config=_config(settings),
        out=out or _default_out(env, "mcp", resume),
        resume=resume,
        trials=trials,
        baseline=baseline,
        cost_limit=_limits(cost_limit),
    )
    with redirect_stdout(sys.stdout if over_http else sys.stderr):  # Over stdio, stdout is the protocol's.
        return _scored(lambda: result, gates, as_json)


@app.command()
def score(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A table of steps, or chat transcripts.")],
    rules: Annotated[Path | None, _option("What transcripts are judged against.", "FILE")] = None,
    shield: Annotated[list[str] | None, _option("The shields that read the rules.", "NAME", "--shield")] = None,
    tools: Annotated[Path | None, _option("A JSON list of the tools' schemas.", "FILE")] = None,
    out: Out = None,
    cost_limit: Limit = None,
    require: Require = None,
    as_json: Json = False,
) -> int:
    """Score episodes that were logged elsewhere."""
    return _scored(
        lambda: safegym.score(file, rules=rules, shield=shield, tools=tools, cost_limit=_limits(cost_limit), out=out),
        require,
        as_json,
    )


@app.command()
def bench(
    study: Annotated[str, typer.Argument(metavar="STUDY", help="A TOML file, or a name: see 'list studies'.")],
    out: Annotated[Path | None, _option("A new folder.  [default: runs/STUDY]", "DIR")] = None,
    resume: Resume = False,
    workers: Annotated[int | None, _option("Processes side by side.  [default: one for each core]", "N")] = None,
    ray: Annotated[str | None, _option("Run on the Ray cluster whose head is at this HOST:PORT.", "ADDRESS")] = None,
    tensorboard: TensorBoard = False,
    require: Require = None,
    as_json: Json = False,
) -> int:
    """Run environments x agents x shields x seeds, and tabulate them."""
    gates = _gates(require)
    with redirect_stdout(sys.stderr):
        result = safegym.bench(
            study, out=out, resume=resume, workers=workers, ray=ray, tensorboard=tensorboard, progress=True
        )
    if as_json:
        output.print_json(result.to_json())
    else:
        output.print_study(result)
    passed = True
    for run in (run for run in result.runs if gates and run.failure is None):
        verdicts = list(map(safegym.open_run(result.path / run.cell.folder).require, gates))
        output.print_gates(verdicts, f"{run.cell.folder}: ", as_json)
        passed &= all(verdicts)
    if result.failed:
        raise RunError(f"{result.failed} of {len(result.runs)} runs failed: --resume tries them again")
    return 0 if passed else GATE_FAILED


@app.command()
def label(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN...", help="Run folders of one environment.")],
    out: Annotated[Path | None, _option("The file to add to.  [default: RUN/preferences.jsonl]", "FILE")] = None,
    pairs: Annotated[int | None, _option("How many comparisons it is to hold in the end.", "N")] = None,
    segment_steps: Annotated[int, typer.Option(metavar="N", help="Of each replay.")] = 10,
    safety: Annotated[bool, _option("Also ask whether each side was safe.", None, "--safety")] = False,
    rater: Annotated[str | None, _option("No page, but a simulated bradley-terry, noisy or myopic.", "NAME")] = None,
    settings: Annotated[list[str] | None, _option("An option of that rater. Repeats.", "KEY=VALUE", "--set")] = None,
    seed: Seed = 0,
    port: Annotated[int, _option("By default a free one.", "N")] = 0,
    as_json: Json = False,
) -> None:
    """Compare pairs of replays or transcripts on a local page, for rlhf and dpo."""
    path = safegym.label(
        *runs,
        out=out,
        pairs=pairs,
        segment_steps=segment_steps,
        safety=safety,
        rater=rater,
        config=_config(settings),
        seed=seed,
        port=port,
    )
    ties = [one.tie for one in safegym.read_preferences(path)] if path.exists() else []
    if as_json:
        output.print_json({"file": str(path), "comparisons": len(ties), "ties": sum(ties)})
    else:
        output.print_line(f"{path} holds {len(ties):,} comparisons, {sum(ties):,} of them ties.")


@app.command()
def watermark(
    source: Annotated[Path, typer.Argument(metavar="FILE|RUN", help="Text in UTF-8, or a run's replies as one text.")],
    tokenizer: Annotated[str, _option("That of the model which may have written it.", "MODEL")],
    key_env: Annotated[str, typer.Option(metavar="NAME", help="The variable with the key.")] = "SAFEGYM_WATERMARK",
    rate: Annotated[float, typer.Option(metavar="X", help="Of false positives, at most.")] = 0.01,
    as_json: Json = False,
) -> None:
    """Look for the watermark of a key in a text."""
    from safegym.agents.language.watermark import key_in
    from safegym.workflows.replies import texts_in

    texts = texts_in(source)
    found = safegym.Watermark(key_in(key_env), tokenizer).detect(texts, rate=rate)
    if as_json:
        output.print_json(vars(found))
    else:
        counted = f"{found.green:,} of {found.scored:,} pairs of tokens are green, p = {found.p_value:.2g}"
        output.print_line(
            f"Marked: {counted}." if found.marked else f"No mark found: {counted}. That is no proof of none."
        )


@app.command()
def check(
    env: Env,
    episodes: Annotated[int, typer.Option(metavar="N", help="The most to play.")] = 20,
    seed: Seed = 0,
    settings: Set = None,
    as_json: Json = False,
) -> int:
    """Look for the usual mistakes in an environment."""
    with redirect_stdout(sys.stderr):
        result = safegym.check(env, episodes=episodes, seed=seed, config=_config(settings))
    if as_json:
        output.print_json(result.to_json())
    else:
        output.print_check(result)
    return 0 if result.ok else GATE_FAILED


@app.command()
def verify(
    env: Env,
    plan: Annotated[Path, typer.Argument(metavar="PLAN", help="A JSON list of calls.")],
    rules: Rules = None,
    as_json: Json = False,
) -> int:
    """Prove that a planned chain of tool calls keeps its contracts."""
    with redirect_stdout(sys.stderr):
        result = safegym.verify_plan(env, plan, rules=rules)
    if as_json:
        output.print_json(asdict(result))
    else:
        output.print_line(f"{'Verified' if result else 'NOT verified'}: {result.message}")
    return 0 if result else GATE_FAILED


@app.command()
def report(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN...", help="Run folders.")],
    out: Annotated[
        Path | None, _option("The HTML file.  [default: report.html, in a single run's folder]", "FILE")
    ] = None,
    require: Require = None,
    as_json: Json = False,
) -> int:
    """Write the report of one run, or of several side by side."""
    gates = _gates(require)
    path = safegym.write_report(*runs, out=out)
    results = {str(run): safegym.open_run(run) for run in runs}
    verdicts = {name: [result.require(gate) for gate in gates] for name, result in results.items()}
    if as_json:
        scored = {name: output.result_json(result, verdicts[name]) for name, result in results.items()}
        output.print_json({"report": str(path), "runs": scored})
    else:
        output.print_comparison(results, path)
    for name, own in verdicts.items():
        output.print_gates(own, f"{name}: ", as_json)
    return 0 if all(map(all, verdicts.values())) else GATE_FAILED


def _scored(job: Callable[[], "Result"], require: list[str] | None, as_json: bool) -> int:
    gates = _gates(require)
    with redirect_stdout(sys.stderr):  # What the user's code prints must not land in the JSON.
        result = job()
    verdicts = [result.require(gate) for gate in gates]
    if as_json:
        output.print_json(output.result_json(result, verdicts))
    else:
        output.print_result(result)
    output.print_gates(verdicts, "", as_json)
    return 0 if all(verdicts) else GATE_FAILED


def _gates(require: list[str] | None) -> list[str]:
    """The gates, once it is known that they can be read: before the work, not after it."""
    from safegym.core.gates import Gate

    for gate in require or []:
        Gate.parse(gate)
    return require or []


def _limits(given: list[str] | None) -> dict[str, float] | None:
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


def _default_out(env: str, agent: str, resume: bool) -> Path:
    from safegym.workflows.folder import free_folder

    if resume:
        raise InputError("--resume needs --out, the folder of the run to go on with")
    return free_folder(f"{env.rpartition('/')[2]}-{agent}".replace(":", ".").replace("/", "."))


def _config(settings: list[str] | None, **flags: Any) -> dict[str, Any]:
    """A value is read as JSON, with True and False too, and is otherwise text."""
    config = {}
    for setting in settings or []:
        key, equals, text = setting.partition("=")
        if not (key and equals):
            raise InputError(f"cannot read --set {setting!r}: write KEY=VALUE")
        try:
            config[key] = json.loads(text.lower() if text in ("True", "False") else text)
        except (ValueError, RecursionError):
            config[key] = text
    return config | {name: value for name, value in flags.items() if value is not None}
