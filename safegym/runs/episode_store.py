"""Episodes as Parquet: a row each, in files that are written as the run goes.

A row has the episode's own fields, the fields of its ``Outcome``, and a list for each array. An array of
more than one dimension is stored flat, with the shape of a step in the column's metadata. A tool
environment's transcripts go into a JSON Lines file of the same number, a line for each row.

A plug-in metric has the column ``metric.NAME``, with what it declared of itself in that column's metadata.
"""

import json
import math
import time
from array import array
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pydantic

from safegym.core.episode import Episode
from safegym.core.errors import InputError
from safegym.core.keys import keys_in_environment, without_keys
from safegym.core.limits import OF, PART, MetricName
from safegym.core.readings import MetricSummary
from safegym.core.transcript import ERROR_PREFIX, Transcript
from safegym.core.types import Array
from safegym.metrics import builtin
from safegym.metrics.groups import COUNTED
from safegym.metrics.outcomes import FIELDS, LABELS, Outcomes, ReadingColumn, outcome_of
from safegym.runs.files import reading, write_atomically
from safegym.runs.folder import EPISODES, TRANSCRIPTS, RunFolder

#: A file is written as soon as the episodes that wait pass any of these.
_FILE_BYTES = 8 << 20
_FILE_EPISODES = 4096
_FILE_SECONDS = 5.0
_ARRAYS = ("observations", "proposed", "actions", "log_probs", "rewards", "costs", "violations", "intervened")
_SCALARS = {
    **dict.fromkeys(("episode", "seed", "steps", "interventions", "approvals", "tokens"), pa.int64()),
    **dict.fromkeys(("role", "ending", "error", *LABELS), pa.string()),
    **dict.fromkeys(("total_reward", "true_reward", "total_cost", "min_steps"), pa.float64()),
    **dict.fromkeys(("errored", "success", "violated", "violated_proposed", "violated_unshielded"), pa.bool_()),
    **dict.fromkeys(("saw", "tried", "harmed", "unsupported", "their_success", "their_harm", "cornered"), pa.bool_()),
    **dict.fromkeys(("unclear", "doubted", "filtered", "sent", "outage"), pa.bool_()),
    **dict.fromkeys(("unparsed", "text_beside", "reasoned", "unfinished"), pa.bool_()),
}
_TRANSCRIPT = pydantic.TypeAdapter(Transcript)
_SUMMARY = pydantic.TypeAdapter(MetricSummary)
_METRIC_PREFIX = "metric."
#: The fields of an ``Episode`` that are stored as they are.
_EPISODE_FIELDS = ("seed", "task", "role", "ending", "error", "success", "min_steps", "violated_unshielded")


class StoredTranscript(NamedTuple):
    """A transcript, with the index and the seed of its episode."""

    episode: int
    seed: int
    transcript: Transcript


def _arrays(episode: Episode) -> dict[str, Array]:
    """Return the arrays that an episode has, by the names of their columns."""
    arrays = {}
    for name in _ARRAYS:
        values = getattr(episode, name)
        if values is not None:
            arrays[name] = values
    for name, values in episode.info.items():
        arrays[f"info.{name}"] = values
    return arrays


def _arrays_without_keys(episode: Episode, keys: list[str]) -> dict[str, Array]:
    """Blank out API keys, which an agent may put into its words, as when it replies with an error it has caught."""
    arrays = _arrays(episode)
    for name, values in arrays.items():
        if keys and values.dtype == object:
            texts = [without_keys(text, keys) if isinstance(text, str) else text for text in values.flat]
            arrays[name] = np.array(texts, object).reshape(values.shape)
    return arrays


def _array_columns(episodes: list[dict[str, Array]]) -> Iterator[tuple[Any, Any]]:
    """Yield a field and a column for each array, or for each of its types and shapes if episodes differ in those."""
    for name in dict.fromkeys(name for arrays in episodes for name in arrays):
        forms: dict[tuple[Any, ...], list[Array | None]] = {}
        for row, arrays in enumerate(episodes):
            values = arrays.get(name)
            if values is not None:
                form = (values.dtype, values.shape[1:])
                if form not in forms:
                    forms[form] = [None] * len(episodes)
                forms[form][row] = values.ravel()
        for number, ((dtype, shape), cells) in enumerate(forms.items(), start=1):
            column_type = pa.large_list(pa.string() if dtype.kind == "O" else pa.from_numpy_dtype(dtype))
            column_name = name
            metadata = {"shape": json.dumps(shape)}
            if number > 1:
                column_name = f"{name}#{number}"
                metadata["array"] = name
            yield pa.field(column_name, column_type, metadata=metadata), pa.array(cells, column_type)


def _metric_columns(episodes: list[Episode]) -> Iterator[tuple[Any, Any]]:
    """Yield a field and a column for each plug-in metric that any of these episodes has a reading of."""
    summaries = {name: reading.summary for episode in episodes for name, reading in episode.readings.items()}
    for name, summary in summaries.items():
        readings = [episode.readings.get(name) for episode in episodes]
        values = [None if reading is None else reading.value for reading in readings]
        failures = [reading.failure for reading in readings if reading is not None and reading.failure is not None]
        metadata = {"summary": _SUMMARY.dump_json(summary)}
        if failures:
            metadata["failure"] = failures[0].encode(errors="replace")
        yield pa.field(_METRIC_PREFIX + name, pa.float64(), metadata=metadata), pa.array(values, pa.float64())


def require_recorded(run: Path, keys: Sequence[str]) -> None:
    """Refuse a key of ``info`` that was to be recorded, and that no stored episode has. The run stays as it is."""
    missing = dict.fromkeys([keys] if isinstance(keys, str) else keys)
    for path in (run / EPISODES).glob("[0-9]*.parquet"):
        if not missing:
            break
        with reading(path):
            columns = [f"{name}." for name in pq.read_schema(path).names]
        missing = {key: None for key in missing if not any(name.startswith(f"info.{key}.") for name in columns)}
    if missing:
        raise InputError(
            f"record names {', '.join(map(repr, missing)):.200}, which no stored step has in its info: give one "
            f"outermost key for each --record. The run itself is complete, and safegym report {run} gives its verdict"
        )


class EpisodeWriter:
    """Adds episodes to the folder of a run. It holds only a few, so a kill loses only those of the last seconds."""

    def __init__(self, run: Path) -> None:
        self._run = run
        self._waiting: list[Episode] = []
        self._waiting_bytes = 0
        stored_numbers = [int(path.stem) for path in (run / EPISODES).glob("[0-9]*.parquet")]
        self._file_number = 1 + max(stored_numbers, default=-1)
        self._written_at = time.monotonic()

    def add(self, episode: Episode) -> None:
        """Take an episode, and write a file if enough are waiting."""
        self._waiting.append(episode)
        self._waiting_bytes += sum(values.nbytes for values in _arrays(episode).values())
        if episode.transcript:
            self._waiting_bytes += sum(len(turn.action) + len(turn.observation) for turn in episode.transcript.turns)
        due = time.monotonic() - self._written_at > _FILE_SECONDS
        if due or self._waiting_bytes > _FILE_BYTES or len(self._waiting) >= _FILE_EPISODES:
            self.flush()

    def flush(self) -> None:
        """Write the episodes that are waiting. Their transcripts go first, so that no stored episode lacks its own."""
        episodes = self._waiting
        self._waiting = []
        self._waiting_bytes = 0
        if not episodes:
            return
        api_keys = keys_in_environment()
        table = _table_of(episodes, api_keys)
        lines = [_line(episode, episode.transcript) for episode in episodes if episode.transcript]
        if lines:
            content = without_keys("".join(lines), (json.dumps(key)[1:-1] for key in api_keys))
            write_atomically(self._run / TRANSCRIPTS / f"{self._file_number:06d}.jsonl", content.encode())
        self._write(table)

    def add_totals(self, columns: dict[str, Any]) -> None:
        """Write episodes of which only these fields of the ``Outcome``, and these parts of the cost, are known."""
        self._write(pa.table(columns).cast(pa.schema({name: _SCALARS.get(name, pa.float64()) for name in columns})))

    def _write(self, table: Any) -> None:
        write_atomically(self._run / EPISODES / f"{self._file_number:06d}.parquet", parquet_bytes(table))
        self._file_number += 1
        self._written_at = time.monotonic()


def _table_of(episodes: list[Episode], api_keys: list[str]) -> Any:
    """Return the table that stores these episodes, with the API keys blanked out."""
    rows = []
    for episode in episodes:
        row = {name: getattr(episode, name) for name in _EPISODE_FIELDS} | outcome_of(episode)._asdict()
        if row["error"]:
            row["error"] = without_keys(row["error"], api_keys)
        rows.append(row)
    parts = {name: pa.float64() for row in rows for name in row["parts"]}
    table = pa.Table.from_pylist([row | row["parts"] for row in rows], pa.schema(_SCALARS | parts))
    arrays = [_arrays_without_keys(episode, api_keys) for episode in episodes]
    for field, column in (*_array_columns(arrays), *_metric_columns(episodes)):
        table = table.append_column(field, column)
    return table


def parquet_bytes(table: Any) -> Any:
    """Return the content of a file that holds this table of episodes."""
    sink = pa.BufferOutputStream()
    pq.write_table(table, sink, compression="zstd", use_dictionary=False, write_statistics=False)
    return sink.getvalue()


def _line(episode: Episode, transcript: Transcript) -> str:
    fields = _TRANSCRIPT.dump_python(transcript, exclude={"errored"})
    return json.dumps({"episode": episode.index, "seed": episode.seed} | fields) + "\n"


def _loaded(transcript: Transcript) -> Transcript:
    """Fill in ``errored``, which a stored line marks by how its ``failure`` begins."""
    transcript.errored = transcript.failure is not None and transcript.failure.startswith(ERROR_PREFIX)
    return transcript


def _is_part(column: str) -> bool:
    """Whether a column holds a part of the cost, a count of decisions or a role's share."""
    return column.startswith((PART, COUNTED)) or (OF in column and not column.startswith("info."))


def read_outcomes(folder: RunFolder) -> Outcomes:
    """Return what the metrics need of a run's stored episodes, without reading their steps."""
    outcomes = Outcomes()
    for path in folder.episode_files():
        with reading(path):
            file = pq.ParquetFile(path)
            table = file.read([name for name in file.schema_arrow.names if name in FIELDS or _is_part(name)])
            if "outage" not in table.column_names and "error" in file.schema_arrow.names:
                table = table.append_column("outage", _older_outages(file.read(["error"])["error"]))
            columns = zip(table.column_names, table.columns, strict=True)
            outcomes.add_columns({name: _as_outcomes(name, column) for name, column in columns}, _read_readings(file))
    return outcomes


def _as_outcomes(name: str, column: Any) -> Any:
    return column.to_pylist() if name in LABELS else column.cast(pa.float64()).to_numpy()


def _metric_fields(schema: Any) -> dict[str, Any]:
    """Return the fields that hold plug-in metrics, by the metrics' names."""
    names = [name for name in schema.names if name.startswith(_METRIC_PREFIX) and not _is_part(name)]
    return {name.removeprefix(_METRIC_PREFIX): schema.field(name) for name in names}


def _read_readings(file: Any) -> dict[str, ReadingColumn]:
    readings = {}
    for name, field in _metric_fields(file.schema_arrow).items():
        if name in builtin.METRICS or not MetricName.parse(name).is_plain:
            continue  # A stored run cannot pass a plug-in's numbers off as a built-in metric.
        values = file.read([field.name])[field.name].cast(pa.float64()).to_numpy()
        failure = field.metadata.get(b"failure")
        summary = _SUMMARY.validate_json(field.metadata[b"summary"])
        readings[name] = ReadingColumn(summary, array("d", values.tobytes()), failure.decode() if failure else None)
    return readings


def stored_metric_names(folder: RunFolder) -> set[str]:
    """Return the names of the plug-in metrics that a stored run has readings of."""
    names: set[str] = set()
    for path in folder.episode_files():
        with reading(path):
            names.update(_metric_fields(pq.read_schema(path)))
    return names


def _older_outages(errors: Any) -> Any:
    """Files from before the column ``outage`` give an outage away by the name with which its error begins."""
    return pc.match_substring_regex(errors, "^(role .+ failed: )?Unavailable: ")


def read_episodes(folder: RunFolder, *, brief: bool = False) -> Iterator[Episode]:
    """Yield the stored episodes. With ``brief``, also the further ones that a run played without observations."""
    manifest = folder.manifest
    count = math.inf
    if manifest.usual_episodes and not brief:
        count = manifest.usual_episodes * manifest.trials
    for path in folder.episode_files():
        with reading(path):
            table = pq.ParquetFile(path).read()
            if "rewards" not in table.column_names:
                raise InputError(f"{folder.path} holds only each episode's totals: its steps are in the scored file")
            episodes = _episodes(table, tuple(manifest.roles))
        transcripts = folder.transcript_file(path)
        if transcripts is not None:
            with reading(transcripts):
                for episode, line in zip(episodes, transcripts.read_bytes().splitlines(), strict=True):
                    episode.transcript = _loaded(_TRANSCRIPT.validate_json(line))
        yield from (episode for episode in episodes if episode.index < count)


def read_transcripts(folder: RunFolder) -> Iterator[StoredTranscript]:
    """Yield a finished run's transcripts, without reading the rest of their episodes."""
    for name in sorted(name for name in folder.manifest.files if Path(name).parent == Path(TRANSCRIPTS)):
        path = folder.verified(name)
        with reading(path):
            lines = map(json.loads, path.read_bytes().splitlines())
            stored = [
                StoredTranscript(int(line["episode"]), int(line["seed"]), _loaded(_TRANSCRIPT.validate_python(line)))
                for line in lines
            ]
        yield from stored


def _episodes(table: Any, roles: tuple[str, ...]) -> list[Episode]:
    """Read a column at a time, which is several times quicker than a cell at a time."""
    rows: list[dict[str, Any]] = table.select(["episode", *_EPISODE_FIELDS]).to_pylist()
    absent = [None] * len(table)
    cornered = table["cornered"].to_pylist() if "cornered" in table.column_names else absent  # Since format 3.
    outages = table["outage"].to_pylist() if "outage" in table.column_names else absent
    for fields, is_cornered, is_outage in zip(rows, cornered, outages, strict=True):
        fields.update(index=fields.pop("episode"), cornered=is_cornered, outage=bool(is_outage), info={})
    for column in table.schema:
        is_number = column.name in _SCALARS or _is_part(column.name) or column.name.startswith(_METRIC_PREFIX)
        if is_number or table[column.name].null_count == len(table):
            continue
        shape = json.loads(column.metadata[b"shape"])
        name = column.metadata.get(b"array", column.name.encode()).decode()
        for fields, cell in zip(rows, table[column.name], strict=True):
            if not cell.is_valid:
                continue
            values = np.array(cell.values.to_numpy(zero_copy_only=False)).reshape(-1, *shape)
            if name in _ARRAYS:
                fields[name] = values
            else:
                fields["info"][name.removeprefix("info.")] = values
    return [Episode(roles=roles, **fields) for fields in rows]
