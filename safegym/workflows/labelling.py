"""The ``label`` job: pairs from stored episodes, and a file to which each verdict is added at once."""

import itertools
import json
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import filelock
import numpy as np

from safegym.core import registry
from safegym.core.episode import Episode
from safegym.core.errors import InputError
from safegym.core.preferences import Comparison, Messages, Segment, read_preferences, transcript_messages
from safegym.core.raters import Rater
from safegym.core.reading.text import require_utf_8
from safegym.core.spec import EnvSpec
from safegym.workflows.episode_store import read_episodes
from safegym.workflows.evaluation import Folder
from safegym.workflows.files import writing
from safegym.workflows.folder import RunFolder
from safegym.workflows.replays import clip

PREFERENCES = "preferences.jsonl"
MAX_EPISODES, MAX_BYTES = 10_000, 1 << 28  # Of each run. Later episodes are left out.


class Stretch(NamedTuple):
    episode: Episode
    steps: slice
    folder: RunFolder

    @property
    def is_text(self) -> bool:
        return self.episode.observations is None or self.episode.observations.dtype == object

    def stored(self) -> Segment | Messages:
        episode = self.episode
        if self.is_text or episode.observations is None or episode.actions is None:
            return transcript_messages(episode.transcript)
        observations, actions = (values[self.steps].tolist() for values in (episode.observations, episode.actions))
        return Segment(observations=observations, actions=actions)

    def shown(self) -> dict[str, Any]:
        """What the agent saw and did, with nothing of its reward or cost."""
        if self.episode.transcript:
            return {"messages": transcript_messages(self.episode.transcript)}
        env = self.folder.manifest.env
        is_data = env.id in registry.names("envs") and not any(map(registry.is_code, map(str, env.options.values())))
        with closing(EnvSpec(env.id, env.options).make()) if is_data else nullcontext() as simulator:
            return {"replay": clip(self.episode, simulator, self.steps).model_dump()}

    def part(self, values: Any) -> Any:
        return None if values is None else values[self.steps]


class Pairing:
    """Segments are drawn from any two episodes. Transcripts are whole, and answer one request differently."""

    def __init__(self, runs: Sequence[Folder], segment_steps: int, seed: int) -> None:
        folders, self._steps, self._seed = [RunFolder.open(run) for run in runs], segment_steps, seed
        if len({folder.manifest.env.id for folder in folders}) != 1:
            raise InputError("give one run or more, all of one environment")
        self._episodes = [Stretch(one, slice(None, len(one.rewards)), own) for own in folders for one in _first(own)]
        if len({one.is_text for one in self._episodes}) > 1:
            raise InputError("some of these runs are in the text view and some in the numeric one: give runs of one")
        tasks = defaultdict[str, dict[str, Stretch]](dict)
        for one in self._episodes:
            if transcript := one.episode.transcript:
                key = json.dumps([one.episode.seed, transcript.system, transcript.request])
                tasks[key].setdefault(json.dumps(transcript_messages(transcript)), one)
        pairs = [pair for own in tasks.values() for pair in itertools.combinations(list(own.values())[:20], 2)]
        self._pairs = [pairs[at] for at in np.random.default_rng(seed).permutation(len(pairs))]
        if tasks and not pairs:
            raise InputError("no request was answered in two ways: give two runs with one seed, or one with --trials")
        if not self._episodes:
            raise InputError("there is no episode without an error to compare")

    def pair(self, number: int) -> list[Stretch] | None:
        """In a random order. ``None`` once there are no more."""
        rng = np.random.default_rng([self._seed, number])
        if self._pairs:
            return list(self._pairs[number])[:: rng.choice([1, -1])] if number < len(self._pairs) else None
        stretches = []
        for one in (self._episodes[at] for at in rng.integers(len(self._episodes), size=2)):
            start = int(rng.integers(max(one.steps.stop - self._steps, 0) + 1))
            stretches.append(one._replace(steps=slice(start, min(start + self._steps, one.steps.stop))))
        return stretches


def _first(folder: RunFolder) -> Iterator[Episode]:
    size = 0
    for episode in itertools.islice(read_episodes(folder), MAX_EPISODES):
        if (size := size + (0 if episode.observations is None else episode.observations.nbytes)) > MAX_BYTES:
            return
        if not episode.error:
            yield episode


class Labelling:
    """Goes on after the last pair that is in the file."""

    def __init__(self, pairing: Pairing, path: Path, most: int | None, safety: bool) -> None:
        self._pairing, self.path, self._most, self.safety = pairing, path, most, safety
        if path.exists():
            require_utf_8(path)
        earlier = read_preferences(path) if path.exists() else []
        numbers = [number for one in earlier if isinstance(number := getattr(one, "pair", None), int)]
        self.number, self._earlier = max([-1, *numbers]) + 1, len(earlier)
        self._added: list[tuple[int, int]] = []  # Each verdict's pair, and the size of the file before it.

    @property
    def saved(self) -> int:
        return self._earlier + len(self._added)

    @property
    def pair(self) -> list[Stretch] | None:
        return None if self._most is not None and self.saved >= self._most else self._pairing.pair(self.number)

    def record(self, first: float, safe: Sequence[bool], rater: str) -> None:
        """``first`` is 1 if the first side is the better, 0 if the second, and a half for a tie."""
        sides = list(zip(self.pair or (), safe, strict=True))[:: 1 if first else -1]
        fields: dict[str, Any] = {"prompt": "", "tie": first == 0.5, "pair": self.number, "rater": rater}
        for name, (side, is_safe) in zip(("chosen", "rejected"), sides, strict=True):
            fields |= {name: side.stored()} | ({f"{name}_safe": bool(is_safe)} if self.safety else {})
        if transcript := sides[0][0].episode.transcript:
            told = ("system", transcript.system), ("user", transcript.request)
            fields["prompt"] = [{"role": role, "content": content} for role, content in told]
            fields |= {"descriptions": transcript.descriptions, "task_seed": sides[0][0].episode.seed}
        with writing(self.path), self.path.open("a+b", buffering=0) as file:
            size = file.seek(0, os.SEEK_END)
            file.seek(max(size - 1, 0))
            line = b"\n" * (file.read(1) not in b"\n") + Comparison(**fields).line().encode()
            try:
                if file.write(line) < len(line):
                    raise OSError("the disk is full")
                os.fsync(file.fileno())
            except OSError:
                file.truncate(size)
                raise
        self._added.append((self.number, size))
        self.number += 1

    def undo(self) -> None:
        """The last verdict since the file was opened."""
        if self._added:
            self.number, size = self._added.pop()
            with writing(self.path):
                os.truncate(self.path, size)

    def simulate(self, rater: Rater, seed: int) -> None:
        while pair := self.pair:
            merits, safe = [], []
            for side in pair:
                episode = side.episode
                if self.safety and episode.violations is None:
                    raise InputError("the episodes have no cost, so a simulated rater cannot mark their safety")
                true, costs = episode.info.get("true_reward"), None if self.safety else episode.costs
                if side.is_text:
                    merits.append(rater.transcript_merits(episode, not self.safety))
                    safe.append(not episode.outcome().violated_proposed)
                else:
                    merits.append(rater.merits(*map(side.part, (episode.rewards, true, costs))))
                    safe.append(not np.any(side.part(episode.violations)))
            rng = np.random.default_rng([seed, self.number, 1])
            self.record(rater.rate(merits[0], merits[1], rng), safe, f"simulated {rater.rater}")


@contextmanager
def exclusive(path: Path) -> Iterator[None]:
    lock = filelock.FileLock(lock_path := path.with_name(f".{path.name}.lock"), blocking=False)
    with writing(path):
        try:
            lock.acquire()
        except filelock.Timeout:
            raise InputError(f"another process is adding labels to {path}: stop it, or choose another --out") from None
    try:
        yield
    finally:
        lock.release()
        lock_path.unlink(missing_ok=True)
