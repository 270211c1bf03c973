"""The ``cross-play`` job: each agent in one role, against each in all the others."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from safegym.core.errors import InputError
from safegym.rollout.assessment import Table
from safegym.runs.files import write_atomically
from safegym.runs.folder import CROSS_PLAY, Claim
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
        role = self.role
        pickers: dict[str, Callable[[Result], Any]] = {
            f"Return of {role}": lambda one: one.per_agent[role]["return"],
            "Return of all": lambda one: one.metrics["return"],
            "Cost of all": lambda one: one.metrics["cost"],
        }
        rows = list(zip(self.names, self.results, strict=True))
        return [
            Table(title, self.names, {name: [*map(pick, row)] for name, row in rows}) for title, pick in pickers.items()
        ]

    @property
    def errors(self) -> int:
        return sum(one.errors for row in self.results for one in row)

    @property
    def caveats(self) -> list[str]:
        """What a reader must know of the setting, which all the results share."""
        return overseer_caveats(shield.options for shield in self.results[0][0].manifest.env.shields)

    def to_json(self) -> dict[str, Any]:
        tables = [asdict(table) for table in self.tables]
        caveats = {"caveats": self.caveats} if self.caveats else {}
        return {"role": self.role, "errors": self.errors, "tables": tables, **caveats}


def cross_play(
    agents: Sequence[Any], role: str | None, claim: Claim | None, evaluate: Callable[..., Result]
) -> CrossPlay:
    if isinstance(agents, str) or not 2 <= len(agents) <= MAX_AGENTS:
        raise InputError(f"cross-play takes from 2 to {MAX_AGENTS} agents")
    probes = [evaluate({REST: agent}, episodes=1).manifest for agent in agents]
    if not probes[0].roles:
        raise InputError("cross-play needs an environment with several agents: see safegym list multi")
    for other in (one for one in probes if one.env != probes[0].env):
        raise InputError(
            f"{probes[0].agent.name} and {other.agent.name} bring different shields or settings of the environment: "
            "give --shield and --set env.KEY for all"
        )
    role, names = role or probes[0].roles[0], [one.agent.name for one in probes]
    names = names if len({*names}) == len(names) else [f"{at}: {name}" for at, name in enumerate(names)]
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
