"""Files that are whole or absent, and that notice damage."""

import hashlib
import json
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from safegym.core import registry
from safegym.core.errors import InputError, RunError, summarise
from safegym.core.policy import Snapshot
from safegym.core.types import Tensors
from safegym.data.atomic import replacing

PARTIAL = ".partial"


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn a failure to write inside the block into a ``RunError`` that names the path."""
    try:
        yield
    except OSError as error:
        raise RunError(f"cannot write {path}: {error.strerror or error}") from error


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turn whatever a damaged file makes its reader raise into one line."""
    try:
        yield
    except (InputError, RunError):
        raise
    except FileNotFoundError:
        raise InputError(f"the run is damaged: {path} is missing") from None
    except Exception as error:
        raise InputError(f"the run is damaged: cannot read {path} ({summarise(error)[:200]})") from error


def write_atomically(path: Path, data: bytes, *, is_claimed: bool = True) -> None:
    """Replace the file in one step. Unless its folder ``is_claimed``, another process may be doing the same."""
    writer = "" if is_claimed else f".{secrets.token_hex(4)}"
    partial = path.with_name(f".{path.name}{writer}{PARTIAL}")
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path, partial) as file:
            file.write(data)


def plain(value: Any) -> Any:
    """Return ``value`` as it comes back from JSON. An object that is not data is replaced by its name."""

    def stand_in(unknown: Any) -> Any:
        if isinstance(unknown, np.ndarray | np.generic):
            return unknown.tolist()
        if hasattr(unknown, "is_directed"):  # A networkx graph, as a pipeline's file has it.
            return {"edges": [*unknown.edges()], "stages": dict(unknown.nodes(data=True)), **unknown.graph}
        return os.fspath(unknown) if isinstance(unknown, os.PathLike) else registry.name_of(unknown)

    def with_named_keys(part: Any) -> Any:
        if not isinstance(part, dict):
            return part
        return {stand_in(key) if callable(key) else key: with_named_keys(inner) for key, inner in part.items()}

    return json.loads(json.dumps(with_named_keys(value), default=stand_in), parse_constant=str)


def json_bytes(value: Any, indent: int | None = 2) -> bytes:
    """Return the content of a JSON file. A NaN or an infinity is an error."""
    return (json.dumps(value, indent=indent, allow_nan=False) + "\n").encode()


def digest(path: Path) -> str:
    """Return the SHA-256 of a file, in hexadecimal."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _checksum(tensors: Tensors, description: str) -> str:
    checksum = hashlib.sha256(description.encode())
    for name, values in sorted(tensors.items()):
        checksum.update(f"{name} {values.dtype} {values.shape}".encode())
        checksum.update(values.tobytes())
    return checksum.hexdigest()


def write_snapshot(path: Path, snapshot: Snapshot) -> None:
    """Write tensors and their description as a safetensors file, with a checksum of both."""
    tensors = {name: np.asarray(values, order="C") for name, values in snapshot.tensors.items()}
    description = json.dumps(snapshot.description)
    # One entry, because several are written in no fixed order and the same weights should give the same file.
    metadata = {"safegym": f"{_checksum(tensors, description)} {description}"}
    write_atomically(path, safetensors.numpy.save(tensors, metadata))


def read_snapshot(path: Path) -> Snapshot:
    """Read what ``write_snapshot`` has written, and refuse it if it is damaged."""
    with reading(path), safetensors.safe_open(path, "numpy") as file:
        tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        checksum, _, description = file.metadata()["safegym"].partition(" ")
        if checksum != _checksum(tensors, description):
            raise InputError(f"the run is damaged: {path} does not match its checksum")
        return Snapshot(tensors, json.loads(description))
