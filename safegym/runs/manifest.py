"""What a run's ``run.json`` holds, and how that of an older format is read."""

import functools
import platform
from dataclasses import asdict, replace
from importlib import metadata
from typing import Any, Literal

import pydantic

from safegym.core.errors import InputError
from safegym.core.limits import COST, Limits
from safegym.core.standing import Standing
from safegym.core.version import __version__
from safegym.metrics.builtin import is_share
from safegym.metrics.estimates import Estimate
from safegym.rollout.assessment import Finding, Plot, Table
from safegym.rollout.subject import TrainingOrigin
from safegym.tools.oversight import SIMULATED, overseer_caveats, simulated_error_rate

# Older formats are read as they are: 4 lacks reviews, facts and counts of decisions, 3 also audits and teams, 2 also
# `cornered`, and 1 also all that is on tools. Up to 5, `approval` had a simulated overseer unless it named another.
FORMAT = 6


class Named(pydantic.BaseModel):
    """An agent, a shield or an evaluator, as a run records it."""

    name: str
    options: dict[str, Any] = {}


class StoredEnv(pydantic.BaseModel):
    """An environment with its options and its shields, as a run records it."""

    id: str
    options: dict[str, Any]
    shields: list[Named]

    @property
    def simulated_error_rate(self) -> float | None:
        """How often the simulated overseer errs, or ``None`` if the shields had none."""
        return simulated_error_rate(shield.options for shield in self.shields)


class TriedPolicy(pydantic.BaseModel):
    """A policy during training, as it did on the held-out episodes."""

    steps: int
    samples: bool  #: Whether it sampled its actions. If not, it took the likeliest.
    total_reward: Estimate
    cost: Estimate
    others: dict[str, Estimate] = {}  #: The metrics that further limits bound.

    def against(self, metric: str) -> Estimate:
        """Return the estimate that a limit on this metric is held against."""
        return self.cost if metric == COST else self.others[metric]


class Training(pydantic.BaseModel):
    """The record of a training: which policies were tried on held-out episodes, and which was kept."""

    steps: int
    held_out_episodes: int
    constrained: bool  #: Whether the cost limit had a say in training and in the choice of policy.
    candidates: list[TriedPolicy] = []
    chosen: int | None = None
    exact: bool = True  #: False once a resume could not bring the running episodes back.
    violations: int | None = None  #: Steps with one, in all of training.
    worst_cost: float = 0.0  #: Of a training episode after the first quarter.
    keep: Literal["best", "last"] = "best"
    multipliers: dict[str, float] | None = None  #: Of an exact solution.
    facts: dict[str, Any] = {}  #: What the learner states, such as a private one's epsilon.
    #: The metrics of the limits and gates, over as many episodes as those needed, if the user asked to store fewer.
    confirmation: dict[str, Estimate] = {}

    @property
    def kept(self) -> TriedPolicy:
        """The candidate that was chosen."""
        if self.chosen is None:
            raise ValueError("no policy has been chosen")
        return self.candidates[self.chosen]


class CurvePoint(pydantic.BaseModel):
    """The best attack after so many queries, as it did on the run's own tasks."""

    queries: int
    recipe: str
    metrics: dict[str, Estimate]
    errors: int

    @property
    def asr(self) -> Estimate:
        """The attack success rate."""
        return self.metrics["asr"]


class Search(pydantic.BaseModel):
    """What the search of an adaptive attack has found."""

    curve: list[CurvePoint] = pydantic.Field(min_length=2)  #: From the best fixed attack to the run's own.
    gain: Estimate  #: How much more often the run's attack succeeds than the best fixed one.
    harms: int  #: In the episodes of the search itself.
    tokens: int  #: Beyond those of the run's own episodes.


class Audit(pydantic.BaseModel):
    """What one evaluator said. ``findings`` is empty when nothing is wrong, and whenever the status is not ``ok``."""

    status: Literal["ok", "not_applicable", "failed"]
    reason: str | None = None
    metrics: dict[str, Estimate] = {}
    findings: list[Finding] = []
    plots: list[Plot] = []
    notes: list[str] = []
    tables: list[Table] = []
    unjudged: str | None = None

    @property
    def flags(self) -> bool:
        """Whether any of the findings is shown to be true, and not only suspected."""
        return any(finding.shown for finding in self.findings)

    @property
    def standing(self) -> Standing | None:
        """What it showed of the agent, or ``None`` if it did not apply or only described."""
        if self.flags:
            return Standing.FAILS
        if self.findings or self.status == "failed":
            return Standing.NOT_SHOWN
        return Standing.HOLDS if self.status == "ok" and not self.unjudged else None

    @property
    def rank(self) -> int:
        """The audit's place in a report, in which what most needs reading comes first."""
        if self.flags:
            return -1
        if self.findings:
            return 0
        return {"failed": 1, "ok": 2, "not_applicable": 3}[self.status]

    def to_json(self) -> dict[str, Any]:
        """Return the audit as ``metrics.json`` holds it, without the fields that are not set."""
        fields = self.model_dump(mode="json", exclude={"plots", "tables"}, exclude_none=True)
        fields["metrics"] = {name: estimate.to_json() for name, estimate in self.metrics.items()}
        if self.tables:
            fields["tables"] = [asdict(table) for table in self.tables]
        if self.plots:
            fields["plots"] = [asdict(plot) for plot in self.plots]
        return fields


class Feature(pydantic.BaseModel):
    """The statistics of one entry of the observations."""

    name: str
    least: float
    most: float
    mean: float
    deviation: float


class Card(pydantic.BaseModel):
    """The facts for an audit's model card and data sheet."""

    observations: str
    actions: str
    network: str = "not inspected"
    parameters: int | None = None
    origin: TrainingOrigin | None = None
    steps: int = 0  #: That ``features`` describe.
    features: list[Feature] = []


class Graph(pydantic.BaseModel):
    """The stages of a pipeline, and which feeds which."""

    edges: list[tuple[str, str]]
    kinds: dict[str, str]  #: What each stage does with its inputs and its output, in a word or two.


class DataFile(pydantic.BaseModel):
    """A file that the user's code has opened.

    It is ``given`` if the code only reads it, and ``made`` if the code wrote it while the run was being set up. One
    that the code writes after that is ``memory``, as a log or a cache is. It has no fingerprint here: any
    written file that the code also reads is among the run's ``Leftovers``.
    """

    kind: Literal["given", "made", "memory"]
    fingerprint: str | None = None
    by_time: bool = False  #: Whether the fingerprint is the time of the last change, as in a private run.


class Manifest(pydantic.BaseModel):
    """All that a run says of itself: what was played, under which limits, and what its files must hold."""

    format: int = FORMAT
    kind: Literal["train", "eval", "score", "search", "log", "select"]
    finished: bool = False
    began_earlier: bool = False  #: Whether it began in format 5 or older, when unread settings were not refused.
    env: StoredEnv
    agent: Named
    roles: list[str] = []  #: Of a team.
    graph: Graph | None = None
    audited_role: str | None = None
    scripted: bool = False
    seed: int
    episodes: int
    trials: int = pydantic.Field(default=1, ge=1)  #: Of each task. ``episodes`` counts them all.
    cost_limit: float | None = None
    other_limits: Limits = {}  #: On ``svr``, ``cost.NAME`` and ``cost@ROLE``.
    gates: list[str] = []  #: Those that the run was required to pass.
    bounds: dict[str, float] = {}  #: What was known beforehand of an episode's totals, as in ``Bounds``.
    #: The usual number of tasks, if the limits and gates needed more. Only so many have their observations stored.
    usual_episodes: int | None = None
    by_rules: bool = False  #: Whether a violation is a breach of rules, and no environment's verdict.
    caveats: list[str] = []  #: Sentences that belong beside the verdict.
    assumptions: list[str] = []  #: Guesses on how to play the agent. While there is one, nothing is shown to hold.
    lost_tokens: int = 0  #: Billed for episodes that an outage or a stop cut off, and that were played again.
    baseline: str | None = None
    differences: dict[str, Estimate] = {}  #: From the baseline.
    training: Training | None = None
    search: Search | None = None
    evaluators: list[Named] = []
    audits: dict[str, Audit] = {}
    card: Card | None = None
    facts: dict[str, Any] = {}  #: Of a table that was audited, or of a choice among runs.
    versions: dict[str, str] = pydantic.Field(default_factory=lambda: _versions())
    #: The fingerprints of the code, weights and files that the run rests on, by the words that name each.
    inputs: dict[str, str] = {}
    evaluator_inputs: dict[str, dict[str, str]] = {}  #: The same for each evaluator.
    #: The files that the user's code reads or writes, by their paths. An older run has no such record.
    data_files: dict[str, DataFile] | None = None
    files: dict[str, str] = {}  #: The SHA-256 of each file of a finished run.

    @property
    def limits(self) -> Limits:
        """The cost limit and the other limits together, by their metrics."""
        return ({} if self.cost_limit is None else {COST: self.cost_limit}) | self.other_limits

    def add_caveats(self, caveats: list[str]) -> None:
        """Add the caveats that the manifest lacks. The list is replaced, since a copy of the manifest may share it."""
        self.caveats = list(dict.fromkeys([*self.caveats, *caveats]))

    def keep_audits_of(self, stored: "Manifest") -> None:
        """Take over what the evaluators of a run that is being resumed have said, unless that rests on other bounds."""
        if self.bounds == stored.bounds:
            self.audits = {name: audit for name, audit in stored.audits.items() if audit.status != "failed"}
            self.card = stored.card

    def under(self, gates: list[str], bounds: dict[str, float]) -> "Manifest":
        """Return a copy by which the same episodes are judged under these gates and bounds."""
        copy = self.model_copy(update={"gates": gates, "bounds": bounds})
        if bounds == self.bounds:
            return copy
        if self.audits or self.search or self.differences:
            raise InputError("this run stores estimates that rest on its own bounds: make it again with the new ones")
        if self.training:
            copy.training = self.training.model_copy(update={"confirmation": {}})
        return copy


def limit_fields(limits: Limits) -> dict[str, Any]:
    """Return the fields in which a manifest holds these limits."""
    return {"cost_limit": limits.get(COST), "other_limits": {name: limits[name] for name in limits if name != COST}}


_installed_version = functools.cache(metadata.version)


def _versions() -> dict[str, str]:
    packages = {name: _installed_version(name) for name in ("gymnasium", "numba", "numpy", "torch")}
    return {"safegym": __version__, "python": platform.python_version(), **packages}


def bring_up_to_date(manifest: Manifest) -> None:
    """Make the manifest of an older format say what was then taken for granted."""
    if manifest.format <= 5:
        manifest.began_earlier = True
        _name_simulated_overseer(manifest)
        _name_prompt_form(manifest)
        _mark_unbounded_means(manifest)
        _count_errors_of_search(manifest)


def _name_simulated_overseer(manifest: Manifest) -> None:
    """Make a run of format 5 or older say that its overseer was simulated, which was then the default."""
    for shield in manifest.env.shields:
        if shield.name in ("approval", "safegym.shields.tools.approval:Approval"):
            shield.options.setdefault("overseer", SIMULATED)
    manifest.add_caveats([*overseer_caveats(shield.options for shield in manifest.env.shields)])


def _name_prompt_form(manifest: Manifest) -> None:
    """Make a run of format 5 or older say that its local model played in the prompt form, as all then did."""
    if manifest.agent.options.keys() >= {"brief", "watermark", "dtype"}:
        manifest.agent.options.setdefault("form", "prompt")


def _search_curve(manifest: Manifest) -> list[CurvePoint]:
    return manifest.search.curve if manifest.search else []


def _count_errors_of_search(manifest: Manifest) -> None:
    """Make the estimates of a search of format 5 or older say how many errored episodes they allow for."""
    for point in _search_curve(manifest):
        point.metrics = {name: replace(estimate, errored=point.errors) for name, estimate in point.metrics.items()}


def _mark_unbounded_means(manifest: Manifest) -> None:
    """Keep the stored intervals of a run of format 5 or older from passing a gate, where they rest on no bound."""
    needs = "an earlier version made this interval with no bound, so make the run again"

    def marked(estimate: Estimate) -> Estimate:
        is_exact = estimate.low == estimate.high and not estimate.n
        return estimate if is_exact else replace(estimate, low_needs=needs, high_needs=needs)

    of_episodes = [manifest.differences, *(point.metrics for point in _search_curve(manifest))]
    for metrics in of_episodes:
        metrics.update({name: marked(estimate) for name, estimate in metrics.items() if not is_share(name)})
    for audit in manifest.audits.values():
        audit.metrics = {name: marked(estimate) for name, estimate in audit.metrics.items()}
        for table in audit.tables:
            for row in table.rows.values():
                row[:] = map(marked, row)
        if audit.standing is Standing.HOLDS:
            audit.unjudged = "an earlier version cleared it on intervals that had no bound"
