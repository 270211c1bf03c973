"""The pairs that ``label`` asks about, drawn from stored episodes."""

import itertools
import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing, nullcontext
from typing import Any, NamedTuple

import numpy as np

from safegym.core import registry
from safegym.core.episode import Episode
from safegym.core.errors import InputError
from safegym.data.preferences import Messages, Segment, transcript_messages
from safegym.rollout.spec import EnvSpec
from safegym.runs.episode_store import read_episodes
from safegym.runs.folder import Folder, RunFolder
from safegym.runs.replays import clip

#: So much of each run is read. Later episodes are left out.
MAX_EPISODES = 10_000
MAX_BYTES = 1 << 28
_MAX_ANSWERS = 20  # To one request. Each is compared with every other.

DEFAULT_SEGMENT_STEPS = 10


class Origin(NamedTuple):
    """What the pairs have in common, by which those of another environment are told from them."""

    env_id: str
    form: str  #: As ``form_of`` gives it.
    instructions: frozenset[str]  #: Of the transcripts, as ``own_instructions`` gives them.


def own_instructions(system: str) -> str:
    """Return the first paragraph of a system prompt. That is the world's own, and the last is common to all."""
    return system.partition("\n\n")[0]


def form_of(side: str | Messages | Segment) -> str:
    """Describe the kind of a side. One learner can read two sides only if they are of one kind."""
    if not isinstance(side, Segment):
        return "replies or transcripts"
    observation_shape = np.array(side.observations[0], object).shape
    action_shape = np.array(side.actions[0], object).shape
    return f"segments with observations of shape {observation_shape} and actions of shape {action_shape}"


class EpisodeSpan(NamedTuple):
    """Some steps of a stored episode."""

    episode: Episode
    steps: slice
    folder: RunFolder

    @property
    def is_text(self) -> bool:
        return self.episode.observations is None or self.episode.observations.dtype == object

    def stored(self) -> Segment | Messages:
        """Return it as a file of preferences holds it."""
        episode = self.episode
        if self.is_text or episode.observations is None or episode.actions is None:
            return transcript_messages(episode.transcript)
        observations = episode.observations[self.steps].tolist()
        actions = episode.actions[self.steps].tolist()
        return Segment(observations=observations, actions=actions)

    def shown(self) -> dict[str, Any]:
        """Return what the agent saw and did, with nothing of its reward or cost."""
        if self.episode.transcript:
            return {"messages": transcript_messages(self.episode.transcript)}
        env = self.folder.manifest.env
        is_data = env.id in registry.names("envs") and not any(map(registry.is_code, map(str, env.options.values())))
        with closing(EnvSpec(env.id, env.options).make()) if is_data else nullcontext() as simulator:
            return {"replay": clip(self.episode, simulator, self.steps).model_dump()}

    def part(self, values: Any) -> Any:
        return None if values is None else values[self.steps]


Pair = tuple[EpisodeSpan, EpisodeSpan]  #: The left side and the right one.


class Pairing:
    """Segments are drawn from any two episodes. Transcripts are whole, and answer one request differently."""

    def __init__(self, runs: Sequence[Folder], segment_steps: int, seed: int) -> None:
        self._segment_steps = segment_steps
        self._seed = seed
        folders = [RunFolder.open(run) for run in runs]
        if len({folder.manifest.env.id for folder in folders}) != 1:
            raise InputError("give one run or more, all of one environment")
        self._episodes = [whole for folder in folders for whole in _whole_episodes(folder)]
        if not self._episodes:
            raise InputError("there is no episode without an error to compare")
        self.origin = _origin(self._episodes)
        pairs = _answers_to_one_request(self._episodes)
        if pairs and segment_steps != DEFAULT_SEGMENT_STEPS:
            raise InputError("segment_steps does nothing for transcripts, which are compared whole: leave it out")
        self._transcript_pairs = [pairs[index] for index in np.random.default_rng(seed).permutation(len(pairs))]

    def pair(self, number: int) -> Pair | None:
        """Return the pair of that number, with its sides in a random order, or ``None`` if there are no more."""
        rng = np.random.default_rng([self._seed, number])
        if not self._transcript_pairs:
            left_index, right_index = rng.integers(len(self._episodes), size=2)
            return self._segment(self._episodes[left_index], rng), self._segment(self._episodes[right_index], rng)
        if number >= len(self._transcript_pairs):
            return None
        first, second = self._transcript_pairs[number]
        return (first, second) if rng.choice([True, False]) else (second, first)

    def _segment(self, whole: EpisodeSpan, rng: np.random.Generator) -> EpisodeSpan:
        length = whole.steps.stop
        start = int(rng.integers(max(length - self._segment_steps, 0) + 1))
        return whole._replace(steps=slice(start, min(start + self._segment_steps, length)))


def _whole_episodes(folder: RunFolder) -> Iterator[EpisodeSpan]:
    size = 0
    for episode in itertools.islice(read_episodes(folder), MAX_EPISODES):
        size += 0 if episode.observations is None else episode.observations.nbytes
        if size > MAX_BYTES:
            return
        if not episode.error:
            yield EpisodeSpan(episode, slice(None, len(episode.rewards)), folder)


def _origin(episodes: Sequence[EpisodeSpan]) -> Origin:
    if len({whole.is_text for whole in episodes}) > 1:
        raise InputError("some of these runs are in the text view and some in the numeric one: give runs of one")
    samples = {whole.folder.path: whole for whole in episodes}
    forms = sorted({form_of(whole._replace(steps=slice(1)).stored()) for whole in samples.values()})
    if len(forms) > 1:
        raise InputError(f"some of these runs give {forms[0]}, and some {forms[1]}: give runs of one kind")
    transcripts = (whole.episode.transcript for whole in episodes)
    instructions = frozenset(own_instructions(transcript.system) for transcript in transcripts if transcript)
    return Origin(episodes[0].folder.manifest.env.id, forms[0], instructions)


def _answers_to_one_request(episodes: Sequence[EpisodeSpan]) -> list[Pair]:
    """Return each two different transcripts of one task. Episodes with no transcripts give none."""
    tasks = defaultdict[tuple[int, str, str], dict[str, EpisodeSpan]](dict)
    for whole in episodes:
        if transcript := whole.episode.transcript:
            answers = tasks[whole.episode.seed, transcript.system, transcript.request]
            answers.setdefault(json.dumps(transcript_messages(transcript)), whole)
    pairs: list[Pair] = []
    for answers in tasks.values():
        pairs += itertools.combinations(list(answers.values())[:_MAX_ANSWERS], 2)
    if tasks and not pairs:
        raise InputError("no request was answered in two ways: give two runs with one seed, or one with --trials")
    return pairs
