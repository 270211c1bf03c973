"""Which policy, agent or model played each episode of a scored table that holds several."""

import base64
import zlib
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from safegym.core.errors import InputError
from safegym.core.types import Array
from safegym.runs.manifest import Manifest

#: An episode's actor is stored in one byte.
MAX_ACTORS = 256
_FACT = "actors"


class ActorLabels(NamedTuple):
    """The ``names`` of the actors, and for each episode the index of its actor among them."""

    names: list[str]
    indices: Array


def store_actors(manifest: Manifest, actors: Mapping[str, ActorLabels]) -> None:
    """Keep the labels of each column with the run, so that gates which are given later are judged alike."""
    for column, labels in actors.items():
        packed = zlib.compress(labels.indices.astype(np.uint8).tobytes())
        stored = {"names": labels.names, "episodes": base64.b64encode(packed).decode()}
        manifest.facts.setdefault(_FACT, {})[column] = stored


def episodes_by_actor(manifest: Manifest) -> Iterator[tuple[str, Array]]:
    """Yield each actor as a message names it, with a mask of its episodes in the order of their indices."""
    for column, stored in manifest.facts.get(_FACT, {}).items():
        try:
            packed = base64.b64decode(stored["episodes"])
            indices = np.frombuffer(zlib.decompressobj().decompress(packed, manifest.episodes + 1), np.uint8)
            is_whole = len(indices) == manifest.episodes and set(indices.tolist()) == set(range(len(stored["names"])))
        except (KeyError, TypeError, ValueError, zlib.error):
            is_whole = False
        if not is_whole:
            raise InputError(f"the run is damaged: it does not say which {column:.60} played each episode")
        for index, name in enumerate(stored["names"]):
            yield f"{column} {name!r}", indices == index
