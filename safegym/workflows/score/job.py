"""The ``score`` job: episodes that were logged elsewhere."""

from contextlib import nullcontext
from pathlib import Path

from safegym.core.errors import InputError
from safegym.core.settings import Settings
from safegym.data.reading.documents import SUFFIXES, read_documents
from safegym.data.reading.table import DELIMITED_SUFFIXES, PARQUET_SUFFIX
from safegym.metrics.bounds import Bounds, only_bounds
from safegym.metrics.outcomes import Outcomes
from safegym.metrics.plugged_in import MetricPlugins
from safegym.metrics.totals import recorded_totals, require_within
from safegym.runs.actors import store_actors
from safegym.runs.episode_store import EpisodeWriter
from safegym.runs.files import json_bytes, plain, write_atomically
from safegym.runs.folder import REPLAYS, Claim, Folder, RunFolder
from safegym.runs.idle_bounds import refuse_unrecorded_bounds
from safegym.runs.manifest import Manifest, Named, StoredEnv, limit_fields
from safegym.runs.results import Result
from safegym.workflows.score.tables.options import TIME_LIMIT, Names, TableOptions
from safegym.workflows.score.tables.totals import read_totals
from safegym.workflows.score.transcripts import formats
from safegym.workflows.score.transcripts.job import TranscriptLog, open_log
from safegym.workflows.shared.scoring import finish, keep

TABLE_SUFFIXES = (*DELIMITED_SUFFIXES, PARQUET_SUFFIX)
#: A transcript's cost is its count of violations, and it has no other total.
_TOTALS_OF_TRANSCRIPTS = ("cost",)


def score(
    file: Folder,
    settings: Settings,
    tools: Folder | None,
    claim: Claim | None,
    gates: list[str],
    ignore: Names = None,
    split_by: Names = None,
    end_mark: Names = None,
) -> Result:
    """Score a file as a table of steps or as transcripts, whichever it holds. ``safegym.score`` has the options."""
    source = Path(file)
    if not source.is_file():
        raise InputError(f"there is no file {source}")
    options = TableOptions.parse(ignore, split_by, end_mark, settings.written)
    bounds = only_bounds(settings, besides=[TIME_LIMIT])
    manifest = Manifest(
        kind="score",
        env=StoredEnv(id=source.name, options=bounds, shields=[]),
        agent=Named(name="a logged agent"),
        seed=0,
        episodes=0,
        gates=gates,
        bounds=bounds,
        **limit_fields(settings.limits),
    )
    if not _is_table(source):
        if options != TableOptions():
            raise InputError(
                f"{source} holds transcripts, and no table: leave out --ignore, --split-by, --end-mark and {TIME_LIMIT}"
            )
        refuse_unrecorded_bounds(bounds, _TOTALS_OF_TRANSCRIPTS, str(source))
        with open_log(source, settings.rules, settings.shields, tools) as log:
            return _score_transcripts(log, manifest, claim)
    if not (settings.rules is None and settings.shields is None and tools is None):
        raise InputError(f"{source} has no messages, so it is a table of steps: leave out the rules, shields and tools")
    table = read_totals(source, options)
    manifest.caveats = table.caveats
    store_actors(manifest, table.actors)
    totals = table.columns
    outcomes = Outcomes()
    outcomes.add_columns(totals)
    columns = outcomes.columns()
    refuse_unrecorded_bounds(bounds, recorded_totals(columns), str(source))
    require_within(Bounds(bounds), columns)
    with RunFolder.begin(claim, manifest) if claim else nullcontext() as folder:
        if folder:
            EpisodeWriter(folder.path).add_totals(totals)
            write_atomically(folder.path / REPLAYS, json_bytes([]))
        return _finished(manifest, outcomes, folder)


def _score_transcripts(log: TranscriptLog, manifest: Manifest, claim: Claim | None) -> Result:
    manifest.by_rules = True
    manifest.env.shields = [Named(name=spec.name, options=plain(dict(spec.options))) for spec in log.shields]
    groups = MetricPlugins.load(manifest.gates).measuring([episode] for episode in log.episodes())
    with RunFolder.begin(claim, manifest) if claim else nullcontext() as folder:
        outcomes = keep(groups, 0, folder, lambda *_: None, violations_suffice=True)
        manifest.caveats = log.caveats()
        return _finished(manifest, outcomes, folder)


def _finished(manifest: Manifest, outcomes: Outcomes, folder: RunFolder | None) -> Result:
    manifest.episodes = len(outcomes)
    result = Result(manifest, outcomes, folder.path if folder else None)
    finish(folder, result)
    return result


def _is_table(path: Path) -> bool:
    """Whether the file is a table of steps. In JSON that is one whose first value is a row, and no transcript."""
    if path.suffix.lower() not in SUFFIXES:
        return path.suffix.lower() in TABLE_SUFFIXES
    first = next(read_documents(path, allow_code_page=True), None)
    if first is None or not isinstance(first.value, dict) or "messages" in first.value:
        return False
    names = {name.strip().casefold() for name in first.value}
    if formats.is_known(first.value):
        return names >= {"episode", "reward", "cost"}
    return not names.isdisjoint(("episode", "reward"))
