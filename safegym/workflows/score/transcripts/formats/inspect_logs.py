"""The log files of Inspect AI, which ``inspect_ai`` itself opens."""

import json
import re
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from safegym.core.errors import InputError, summarise
from safegym.core.options import require_extra
from safegym.data.reading.documents import read_json
from safegym.data.reading.text import open_text
from safegym.tools.dialects.common import Json
from safegym.workflows.score.transcripts.conversation import Conversation
from safegym.workflows.score.transcripts.formats.inspect_messages import read_sample

MAX_JSON_BYTES = 256 << 20  # A .json log is read whole, and so is each sample of an archive.
_HEAD_CHARACTERS = 4096
_HEAD = re.compile(r'\W*"version":\s*\d+,\s*"status":\s*"\w+",\s*"eval":')
#: What the judge needs of a sample. The inputs of its model events repeat its messages many times over.
_FIELDS: Any = {
    **dict.fromkeys(("id", "epoch", "messages", "output", "scores", "error", "limit"), True),
    "events": {"__all__": {"event", "tools", "id", "function", "arguments", "result", "error", "output", "type"}},
}
_MEMBER = re.compile(r"samples/(.*)_epoch_(\d+)\.json", re.DOTALL)
_Key = tuple[str, int]


def is_log(path: Path) -> bool:
    """Whether Inspect wrote the file, going by its suffix or by how its JSON begins."""
    if path.suffix.lower() != ".json":
        return path.suffix.lower() == ".eval"
    with open_text(path) as file:
        return _HEAD.match(file.read(_HEAD_CHARACTERS)) is not None


def read(path: Path) -> Iterator[Conversation]:
    """Yield each sample. One that the evaluation was to have, and that the log lacks, is unreadable."""
    require_extra("logs", "inspect_ai", "reading Inspect's logs")
    with ExitStack() as files:
        try:
            header, samples = _open_archive(path, files) if path.suffix.lower() == ".eval" else _open_json(path)
        except Exception as error:  # A damaged file makes the library raise errors of many kinds.
            raise InputError(f"cannot read {path} as a log of Inspect AI: {summarise(error):.200}") from None
        epochs = range(1, (header.config.epochs or 1) + 1)
        missing = {(str(sample_id), epoch): None for sample_id in header.dataset.sample_ids or () for epoch in epochs}
        for key, load in samples:
            missing.pop(key, None)
            try:
                sample = load()
            except Exception as error:
                yield Conversation(_where(key), unreadable=f"Inspect cannot read it ({summarise(error):.200})")
            else:
                yield read_sample(sample, _where(key))
    for key in missing:
        yield Conversation(_where(key), unreadable="the evaluation was to have it, and the log lacks it")


def _where(key: _Key) -> str:
    return f"sample {key[0]:.80}, epoch {key[1]}"


def _open_archive(path: Path, files: ExitStack) -> tuple[Any, list[tuple[_Key, Any]]]:
    """Return the evaluation's description, and for each sample a function that loads it.

    The archive is opened here, once. The library would read its whole index again for each sample.
    """
    from inspect_ai.log import read_eval_log  # This also lets ``zipfile`` read Zstandard.

    location = path.resolve()  # So that the library takes no part of a name for a URL.
    header = read_eval_log(location, header_only=True, format="eval").eval
    archive = files.enter_context(zipfile.ZipFile(location))

    def load(name: str) -> Json:
        if archive.getinfo(name).file_size > MAX_JSON_BYTES:
            raise ValueError(f"it is larger than {MAX_JSON_BYTES >> 20} MB")
        return _resolved(json.loads(archive.read(name)))

    names = dict.fromkeys(archive.namelist())  # A sample that was logged again has its name twice.
    members = filter(None, map(_MEMBER.fullmatch, names))
    return header, [((member[1], int(member[2])), partial(load, member[0])) for member in members]


def _open_json(path: Path) -> tuple[Any, list[tuple[_Key, Any]]]:
    """Each sample is checked by itself, as the library's own reader gives up on the whole file for one."""
    from inspect_ai.log import EvalSpec

    if path.stat().st_size > MAX_JSON_BYTES:
        raise InputError(f"it is larger than {MAX_JSON_BYTES >> 20} MB: use inspect log convert --to eval")
    log = read_json(path, MAX_JSON_BYTES)
    samples = log.get("samples") or ()
    loaders = [((str(fields["id"]), fields["epoch"]), partial(_resolved, fields)) for fields in samples]
    return EvalSpec.model_validate(log["eval"]), loaders


def _resolved(fields: Any) -> Json:
    """Return what the judge needs of a stored sample, with the texts that Inspect keeps apart put back."""
    from inspect_ai.log import EvalSample, resolve_sample_attachments

    sample = resolve_sample_attachments(EvalSample.model_validate(fields), "core")
    return sample.model_dump(mode="json", include=_FIELDS, exclude_none=True)
