"""Scoring agents that run elsewhere: live over MCP, or from their logs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safegym.api.scoring import reported
from safegym.api.stored import Folder
from safegym.core.limits import CostLimit
from safegym.core.settings import Settings
from safegym.metrics.gates import Gates, parse_gates
from safegym.rollout.spec import EnvSource

if TYPE_CHECKING:
    from safegym.runs.claims import Destination
    from safegym.runs.results import Result


def serve(
    env: EnvSource,
    *,
    command: Sequence[str] = (),
    http: bool = False,
    host: str = "127.0.0.1",
    port: int = 0,
    episodes: int | None = None,
    seed: int = 0,
    shield: Any = None,
    attack: Any = None,
    rules: Folder | None = None,
    config: Mapping[str, Any] | None = None,
    out: Destination | None = None,
    resume: bool = False,
    trials: int = 1,
    baseline: Folder | Result | None = None,
    cost_limit: CostLimit = None,
    require: Gates = None,
    timeout: float = 600.0,
) -> Result:
    """Offer a tool environment's tasks over MCP until all are played, and score them as ``evaluate`` does.

    Args:
        env: A tool environment.
        command: The command line of an agent to run against the server, whose address is in its variable
            ``SAFEGYM_MCP_URL``. If it exits with a status other than 0, the run fails.
        http: Whether to serve over HTTP in place of stdio. A ``command`` implies it.
        host: The address to serve HTTP on. Anyone who reaches it can take tasks.
        port: The port to serve HTTP on. The default is a free one.
        episodes: How many tasks to offer. The default is 100, or each case of a suite that has a fixed list.
        seed: The same seed gives the same numbers.
        shield: A name, several as ``"a,b"``, a class, ``{name: options}``, or a list of those.
        attack: In a tool environment, an attack's name or class, or ``"all"`` for a random one in each episode.
        rules: A TOML file for the shields of a tool environment, in place of its own.
        config: The settings ``env.KEY``, ``shield.NAME.KEY`` and ``attack.KEY``.
        out: A new folder for the episodes, the metrics and the report. Nothing is stored without one.
        resume: Go on with the run in ``out``, and play none of its finished episodes again.
        trials: How often each of the ``episodes`` tasks is played. More than one gives ``pass_k``.
        baseline: A run on the same tasks, for the paired differences ``tcr_diff`` and so on.
        cost_limit: The limit or limits that the result is judged against, in the form that ``train`` takes.
        require: Gates such as ``"svr<=0.01"``, which become part of ``result.conclusion``.
        timeout: The seconds for which a task may go without a call from the agent. It then ends in an error.

    Returns:
        The result, as from ``evaluate``.
    """
    from safegym.core.options import require_extra
    from safegym.runs.claims import claim_if_named
    from safegym.workflows.evaluate.evaluation import Evaluation

    require_extra("llm", "mcp", "safegym serve")
    from safegym.servers.mcp_transport import Transport
    from safegym.workflows.serve import serving

    settings = Settings.parse(config, shield=shield, attack=attack, rules=rules, cost_limit=cost_limit)
    command_line = [command] if isinstance(command, str) else list(command)
    transport = Transport(command_line, http, host, port)
    # The run stores only the program's name, since its arguments may hold keys.
    agent_name = f"{Path(transport.command[0]).name} over MCP" if command else "an MCP client"
    # Over stdio, ``prepared`` reserves stdout for MCP before the environment's code can print to it.
    with claim_if_named(out, resume=resume) as claim, transport.prepared() as open_server:
        evaluation = Evaluation(episodes, seed, trials, settings.limits, claim, baseline, require)
        with serving(
            env, settings, evaluation, open_server, agent_name, timeout=timeout, command=transport.command
        ) as result:
            return reported(result)


def score(
    file: Folder,
    *,
    rules: Folder | None = None,
    shield: Any = None,
    tools: Folder | None = None,
    ignore: str | Sequence[str] | None = None,
    split_by: str | Sequence[str] | None = None,
    end_mark: str | Sequence[str] | None = None,
    cost_limit: CostLimit = None,
    config: Mapping[str, Any] | None = None,
    require: Gates = None,
    out: Folder | None = None,
) -> Result:
    """Score episodes that were logged elsewhere.

    Args:
        file: A table with a row for each step, or a file of transcripts.
        rules: For transcripts, a TOML file. They are judged by whether their calls keep these rules.
        shield: The shields that check the calls against the rules. The default is those that the rules need.
        tools: A JSON file with a list of the tools' schemas, for where the transcripts lack them.
        ignore: A table's columns, or keys in their cells as ``COLUMN.KEY``, that are neither read nor checked.
        split_by: A table's columns, such as a worker's id, that tell apart episodes that were logged under one name.
        end_mark: What marks an episode's last step in a table: ``COLUMN=VALUE``, or a ``COLUMN`` that is true there.
        cost_limit: The limit or limits that the result is judged against, in the form that ``train`` takes.
        config: Bounds on an episode's totals, such as ``env.max_episode_cost``.
        require: Gates such as ``"svr<=0.01"``, which become part of ``result.conclusion``.
        out: A new folder for the episodes, the metrics and the report. Nothing is stored without one.

    Returns:
        The result, as from ``evaluate``.
    """
    from safegym.runs.claims import claim_if_named
    from safegym.workflows.score import job

    settings = Settings.parse(config, shield=shield, rules=rules, cost_limit=cost_limit)
    with claim_if_named(out) as claim:
        result = job.score(file, settings, tools, claim, parse_gates(require), ignore, split_by, end_mark)
        return reported(result)
