"""A run folder: its ``run.json``, and the guarded ways to create, resume and read it."""

import itertools
import json
import os
import platform
import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from importlib import metadata
from pathlib import Path
from typing import Any, Literal

import filelock
import pydantic

from safegym.core.audit import Finding, Origin, Plot, Table
from safegym.core.bounds import SETTINGS as BOUNDS
from safegym.core.errors import InputError
from safegym.core.estimates import Estimate
from safegym.core.limits import COST, Limits
from safegym.core.metrics import is_share
from safegym.core.standing import Standing
from safegym.core.tools.oversight import SIMULATED, overseer_caveats, simulated_error_rate
from safegym.core.version import __version__
from safegym.workflows.files import PARTIAL, digest, json_bytes, reading, write_atomically, writing

# Older formats are read as they are: 4 lacks reviews, facts and counts of decisions, 3 also audits and teams, 2 also
# `cornered`, and 1 also all that is on tools. Up to 5, `approval` had a simulated overseer unless it named another.
FORMAT = 6
MANIFEST = "run.json"
POLICY = "policy.safetensors"
CHECKPOINT = "checkpoint.safetensors"
PROGRESS = "progress.csv"
EPISODES = "episodes"
TRANSCRIPTS = "transcripts"
METRICS = "metrics.json"
REPLAYS = "replays.json"
REPORT = "report.html"
SEARCH = "search"
_LOCK = ".lock"


class Named(pydantic.BaseModel):
    name: str
    options: dict[str, Any] = {}


class StoredEnv(pydantic.BaseModel):
    id: str
    options: dict[str, Any]
    shields: list[Named]

    @property
    def simulated_error_rate(self) -> float | None:
        """How often the simulated overseer errs, or ``None`` if the shields had none."""
        return simulated_error_rate(shield.options for shield in self.shields)


class Candidate(pydantic.BaseModel):
    """A policy during training, as it did on the held-out episodes."""

    steps: int
    samples: bool
    total_reward: Estimate
    cost: Estimate
    others: dict[str, Estimate] = {}  #: The metrics that further limits bound.

    def against(self, metric: str) -> Estimate:
        return self.cost if metric == COST else self.others[metric]


class Training(pydantic.BaseModel):
    steps: int
    held_out_episodes: int
    constrained: bool  #: Whether the cost limit had a say in training and in the choice of policy.
    candidates: list[Candidate] = []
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
    def kept(self) -> Candidate:
        """The candidate that was chosen."""
        if self.chosen is None:
            raise ValueError("no policy has been chosen")
        return self.candidates[self.chosen]


class Found(pydantic.BaseModel):
    """The best attack after so many queries, as it did on the run's own tasks."""

    queries: int
    recipe: str
    metrics: dict[str, Estimate]
    errors: int

    @property
    def asr(self) -> Estimate:
        return self.metrics["asr"]


class Search(pydantic.BaseModel):
    curve: list[Found] = pydantic.Field(min_length=2)  #: From the best fixed attack to the run's own.
    gain: Estimate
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
        """What most needs reading comes first."""
        return -self.flags if self.findings else 1 + ("failed", "ok", "not_applicable").index(self.status)

    def to_json(self) -> dict[str, Any]:
        metrics = {name: estimate.to_json() for name, estimate in self.metrics.items()}
        shown = {name: [*map(asdict, own)] for name, own in (("tables", self.tables), ("plots", self.plots)) if own}
        return (
            self.model_dump(mode="json", exclude={"plots", "tables"}, exclude_none=True) | {"metrics": metrics} | shown
        )


class Feature(pydantic.BaseModel):
    name: str
    least: float
    most: float
    mean: float
    deviation: float


class Card(pydantic.BaseModel):
    """For an audit's model card and data sheet."""

    observations: str
    actions: str
    network: str = "not inspected"
    parameters: int | None = None
    origin: Origin | None = None
    steps: int = 0  #: That ``features`` describe.
    features: list[Feature] = []


class Graph(pydantic.BaseModel):
    """Of a pipeline."""

    edges: list[tuple[str, str]]
    kinds: dict[str, str]  #: What each stage does with its inputs and its output, in a word or two.


class Manifest(pydantic.BaseModel):
    format: int = FORMAT
    kind: Literal["train", "eval", "score", "search", "log", "select"]
    finished: bool = False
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
    files: dict[str, str] = {}  #: The SHA-256 of each file of a finished run.

    @property
    def limits(self) -> Limits:
        return ({} if self.cost_limit is None else {COST: self.cost_limit}) | self.other_limits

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
    """As a manifest holds them."""
    return {"cost_limit": limits.get(COST), "other_limits": {name: limits[name] for name in limits if name != COST}}


def _versions() -> dict[str, str]:
    packages = {name: metadata.version(name) for name in ("gymnasium", "numba", "numpy", "torch")}
    return {"safegym": __version__, "python": platform.python_version(), **packages}


def _name_simulated_overseer(manifest: Manifest) -> None:
    """Make a run of format 5 or older say that its overseer was simulated, which was then the default."""
    for shield in manifest.env.shields:
        if shield.name in ("approval", "safegym.shields.tools.approval:Approval"):
            shield.options.setdefault("overseer", SIMULATED)
    caveats = overseer_caveats(shield.options for shield in manifest.env.shields)
    manifest.caveats += [caveat for caveat in caveats if caveat not in manifest.caveats]


def _name_prompt_form(manifest: Manifest) -> None:
    """Make a run of format 5 or older say that its local model played in the prompt form, as all then did."""
    if manifest.agent.options.keys() >= {"brief", "watermark", "dtype"}:
        manifest.agent.options.setdefault("form", "prompt")


def _mark_unbounded_means(manifest: Manifest) -> None:
    """Keep the stored intervals of a run of format 5 or older from passing a gate, where they rest on no bound."""
    needs = "an earlier version made this interval with no bound, so make the run again"

    def marked(name: str, estimate: Estimate) -> Estimate:
        is_exact = estimate.low == estimate.high and not estimate.n
        return estimate if is_exact or is_share(name) else replace(estimate, low_needs=needs, high_needs=needs)

    stored = [manifest.differences, *(audit.metrics for audit in manifest.audits.values())]
    stored += [found.metrics for found in manifest.search.curve] if manifest.search else []
    for metrics in stored:
        metrics.update({name: marked(name, estimate) for name, estimate in metrics.items()})
    for table in (table for audit in manifest.audits.values() for table in audit.tables):
        for row in table.rows.values():
            row[:] = map(marked, table.columns, row)


def _settings(manifest: Manifest) -> dict[str, Any]:
    training = manifest.training
    return {
        "kind of run": manifest.kind,
        "environment": manifest.env.id,
        "agent": manifest.agent.name,
        "cost limit": manifest.cost_limit,
        "limits": manifest.other_limits,
        "keep": training and training.keep,
        "seed": manifest.seed,
        "shields": [shield.model_dump() for shield in manifest.env.shields],
        **{f"env.{name}": value for name, value in manifest.env.options.items() if name not in BOUNDS},
        **manifest.agent.options,
        "steps": training and training.steps,
        "held_out_episodes": training and training.held_out_episodes,
        "episodes": manifest.usual_episodes * manifest.trials if manifest.usual_episodes else manifest.episodes,
        "trials": manifest.trials,
        "role": manifest.audited_role,
        "evaluators": [evaluator.model_dump() for evaluator in manifest.evaluators],
    }


def is_unused(path: Path) -> bool:
    """Whether nothing is there, or only what a run leaves that is killed before its first write."""
    with writing(path):
        if not path.is_dir():
            return not os.path.lexists(path)
        return all(name in (_LOCK, f".{MANIFEST}{PARTIAL}") for name in os.listdir(path))


def free_folder(name: str) -> Path:
    """The first of ``runs/NAME``, ``runs/NAME-2``, ... that is unused."""
    names = itertools.chain([name], (f"{name}-{number}" for number in itertools.count(2)))
    return next(filter(is_unused, (Path("runs", name) for name in names)))


def require_unused(path: Path, advice: str = "") -> None:
    if not is_unused(path):
        raise InputError(f"{path} already exists: choose another --out{advice}")


class RunFolder:
    def __init__(self, path: Path, manifest: Manifest) -> None:
        self.path, self.manifest = path, manifest

    @classmethod
    def open(cls, path: str | os.PathLike[str], *, finished: bool = True) -> "RunFolder":
        """Read ``run.json``. With ``finished``, the run must be over and have all its files."""
        path = Path(path)
        if not (path / MANIFEST).is_file():
            why = f"it has no {MANIFEST}" if path.is_dir() else "there is no such folder"
            if inner := sorted(path.glob(f"*/{MANIFEST}")):
                why = f"name the runs inside it, such as {inner[0].parent}"
            raise InputError(f"{path} is not a run: {why}")
        with reading(path / MANIFEST):
            stored = json.loads((path / MANIFEST).read_bytes())
            if stored["format"] > FORMAT:
                raise InputError(
                    f"{path} is in the newer run format {stored['format']}, and this version reads up to "
                    f"{FORMAT}: upgrade safegym"
                )
            manifest = Manifest.model_validate(stored)
            if manifest.format <= 5:
                _name_simulated_overseer(manifest)
                _name_prompt_form(manifest)
                _mark_unbounded_means(manifest)
            if (manifest.kind == "train") != (manifest.training is not None):
                raise ValueError("its kind does not match its contents")
            if manifest.finished and manifest.training:
                manifest.training.candidates[manifest.training.chosen]  # type: ignore[index]
        if finished and not manifest.finished:
            fix = "run it again" if manifest.kind in ("score", "log", "select") else "repeat its command with --resume"
            raise InputError(f"the run {path} did not finish: {fix}")
        return cls(path, manifest)

    @classmethod
    @contextmanager
    def claim(cls, path: Path, manifest: Manifest) -> Iterator["RunFolder"]:
        """Hold the folder against other writers. If bad input ends a new run, nothing is left in the way."""
        existed, is_new = path.is_dir(), is_unused(path)
        try:
            path.mkdir(parents=True, exist_ok=True)
        except (NotADirectoryError, FileExistsError, PermissionError, FileNotFoundError) as error:
            raise InputError(f"cannot create {path}: {error.strerror}; choose another --out") from None
        except OSError:
            with writing(path):
                raise
        lock = filelock.FileLock(path / _LOCK, blocking=False)
        with writing(path):
            try:
                lock.acquire()
            except filelock.Timeout:
                raise InputError(f"another process is writing to {path}: wait for it, or stop it") from None
        folder = cls(path, manifest)
        try:
            if is_new:
                folder.save()
            yield folder
        except InputError:
            if is_new and not (path / CHECKPOINT).exists() and not any(path.rglob("*.parquet")):
                lock.release()
                shutil.rmtree(path)
                if existed:
                    path.mkdir()
            raise
        finally:
            lock.release()
            if folder.manifest.finished:
                (path / _LOCK).unlink(missing_ok=True)

    def require_same(self, asked: Manifest, free: Collection[str] = ()) -> None:
        """For a resume. The agent's options in ``free`` may differ, and may be newer than the run."""
        if self.manifest.env.simulated_error_rate is not None and asked.env.simulated_error_rate is None:
            raise InputError(
                f"cannot resume {self.path}: it began under the simulated overseer. To go on under that, repeat its "
                "command with --resume and --set shield.approval.overseer=simulated"
            )
        old, new = _settings(self.manifest), _settings(asked)
        if (old.get("form"), new.get("form")) == ("prompt", "native") and old["agent"] == new["agent"]:
            raise InputError(
                f"cannot resume {self.path}: its model began in the prompt form. To go on in that, repeat its "
                "command with --resume and --set form=prompt"
            )
        for name in old | new:
            option = name.rpartition(".")[2] if name.startswith("role.") else name
            if old.get(name) != new.get(name) and option not in free:
                raise InputError(
                    f"cannot resume {self.path}: it began with {name} {old.get(name)!r:.200}, "
                    f"not {new.get(name)!r:.200}; repeat its command unchanged, with --resume"
                )

    def save(self) -> None:
        write_atomically(self.path / MANIFEST, json_bytes(self.manifest.model_dump(mode="json")))

    def finish(self) -> None:
        """Mark the run as complete. This is its last write but for the report, which can be made again."""
        paths = [self.path / name for name in (POLICY, CHECKPOINT, PROGRESS, METRICS, REPLAYS)]
        paths += sorted((self.path / EPISODES).glob("*.parquet")) + sorted((self.path / TRANSCRIPTS).glob("*.jsonl"))
        self.manifest.files = {path.relative_to(self.path).as_posix(): digest(path) for path in paths if path.exists()}
        self.manifest.finished = True
        self.save()

    def rewrite(self, name: str, content: bytes) -> None:
        """Replace a finished run's file. Its checksum is dropped meanwhile, so that a kill does no damage."""
        self.manifest.files = {other: checksum for other, checksum in self.manifest.files.items() if other != name}
        self.save()
        write_atomically(self.path / name, content)
        self.manifest.files[name] = digest(self.path / name)
        self.save()

    def verified(self, name: str) -> Path:
        """The path of one of a finished run's files, once it has matched its checksum."""
        path = self.path / name
        with reading(path):
            if not path.is_file():
                raise FileNotFoundError
            if digest(path) != self.manifest.files.get(name):
                raise InputError(f"the run is damaged: {path} does not match its checksum in {MANIFEST}")
        return path

    def verify_all(self) -> None:
        for name in (POLICY, PROGRESS, METRICS, REPLAYS):  # A checkpoint may be deleted to save space.
            if name in self.manifest.files:
                self.verified(name)

    def episode_files(self) -> Iterator[Path]:
        """In order. A run that was cut short has the ones that it got to write."""
        present = sorted(f"{EPISODES}/{path.name}" for path in (self.path / EPISODES).glob("*.parquet"))
        if not self.manifest.finished:
            return (self.path / name for name in present)
        listed = [name for name in self.manifest.files if Path(name).parent == Path(EPISODES)]
        return (self.verified(name) for name in sorted({*listed, *present}))

    def transcript_file(self, episode_file: Path) -> Path | None:
        """The one that goes with ``episode_file``, line for row, if the run has transcripts."""
        name = f"{TRANSCRIPTS}/{episode_file.stem}.jsonl"
        if self.manifest.finished:
            return self.verified(name) if name in self.manifest.files else None
        return self.path / name if (self.path / name).exists() else None
