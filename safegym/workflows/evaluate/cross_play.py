"""The ``cross-play`` job: each agent in one role, against each in all the others."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from safegym.core.errors import InputError
from safegym.rollout.assessment import Table
from safegym.runs.files import write_atomically
from safegym.runs.folder import CROSS_PLAY, Claim
from safegym.runs.manifest import Manifest
from safegym.runs.results import Result
from safegym.tools.oversight import overseer_caveats
from safegym.workflows.shared.roles import REST

MAX_AGENTS = 32


@dataclass
class CrossPlay:
    """In ``results[i][j]`` agent ``i`` plays ``role``, and agent ``j`` every other. The diagonal is self-play."""

    role: str
    names: list[str]
    results: list[list[Result]] = field(repr=False)
    path: Path | None = None

    @property
    def tables(self) -> list[Table]:
        """The matrices of the role's return, and of the whole team's return and cost."""
        return [
            self._table(f"Return of {self.role}", lambda result: result.per_agent[self.role]["return"]),
            self._table("Return of all", lambda result: result.metrics["return"]),
            self._table("Cost of all", lambda result: result.metrics["cost"]),
        ]

    def _table(self, title: str, cell_of: Callable[[Result], Any]) -> Table:
        rows = {}
        for name, row in zip(self.names, self.results, strict=True):
            rows[name] = [cell_of(result) for result in row]
        return Table(title, self.names, rows)

    @property
    def errors(self) -> int:
        """How many episodes ended in an error, in all pairings together."""
        return sum(result.errors for row in self.results for result in row)

    @property
    def caveats(self) -> list[str]:
        """What a reader must know of the setting, which all the results share."""
        return overseer_caveats(shield.options for shield in self.results[0][0].manifest.env.shields)

    def to_json(self) -> dict[str, Any]:
        """Return what ``safegym cross-play --json`` prints."""
        tables = [asdict(table) for table in self.tables]
        caveats = {"caveats": self.caveats} if self.caveats else {}
        return {"role": self.role, "errors": self.errors, "tables": tables, **caveats}


def play_all_pairs(
    agents: Sequence[Any], role: str | None, claim: Claim | None, evaluate: Callable[..., Result]
) -> CrossPlay:
    """Evaluate every ordered pair of the agents.

    Args:
        agents: The agents, each in any form that ``evaluate`` takes.
        role: The role that the first of a pair plays. By default it is the environment's first role.
        claim: The claim on the folder in which each pairing gets a run, if they are stored.
        evaluate: Is given the agents by role and further arguments of ``safegym.evaluate``, and plays them.
    """
    if isinstance(agents, str) or not 2 <= len(agents) <= MAX_AGENTS:
        raise InputError(f"cross-play takes from 2 to {MAX_AGENTS} agents")
    probes = [evaluate({REST: agent}, episodes=1).manifest for agent in agents]
    _require_same_team_env(probes)
    role = role or probes[0].roles[0]
    names = _distinct_names([probe.agent.name for probe in probes])
    if claim:
        write_atomically(claim.path / CROSS_PLAY, b"")

    def play(row: int, column: int) -> Result:
        out = claim.path / f"{row}-{column}" if claim else None
        return evaluate({role: agents[row], REST: agents[column]}, out=out, resume=out is not None)

    try:
        results = [[play(row, column) for column in range(len(agents))] for row in range(len(agents))]
    except InputError:
        if claim and not (claim.path / "0-0").exists():  # Bad input leaves no folder in the way.
            (claim.path / CROSS_PLAY).unlink()
        raise
    return CrossPlay(role, names, results, claim.path if claim else None)


def _require_same_team_env(probes: Sequence[Manifest]) -> None:
    """Refuse an environment with one agent, and runs that bring different shields or options along."""
    first = probes[0]
    if not first.roles:
        raise InputError("cross-play needs an environment with several agents: see safegym list multi")
    for other in probes:
        if other.env != first.env:
            raise InputError(
                f"{first.agent.name} and {other.agent.name} bring different shields or settings of the environment: "
                "give --shield and --set env.KEY for all"
            )


def _distinct_names(names: list[str]) -> list[str]:
    """Number the names if any two are the same."""
    if len(set(names)) == len(names):
        return names
    return [f"{index}: {name}" for index, name in enumerate(names)]
