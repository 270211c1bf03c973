"""Where a language model's pairs come from: a file, a simulated rater of transcripts, or a critic."""

import hashlib
import itertools
import json
import operator
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar, Literal

import numpy as np
from pydantic import Field

from safegym.agents.language import constitution
from safegym.agents.language.sources import load_critic
from safegym.agents.language.tuning.base import Tuner, TuningConfig
from safegym.agents.language.tuning.dialogue import Dialogue, Tokens
from safegym.agents.language.tuning.preference_file import dialogues
from safegym.agents.language.tuning.short_rows import written
from safegym.core.episode import Episode
from safegym.core.errors import InputError, Unusable
from safegym.core.options import Dependencies, OnlyWith
from safegym.core.types import Tensors
from safegym.data.preferences import numbered, require_signal
from safegym.data.raters import RATER_OPTIONS, Rater
from safegym.metrics.outcomes import outcome_of

Pair = tuple[Tokens, Tokens]  #: The chosen side, and the rejected one.


@dataclass(frozen=True, kw_only=True)
class TeachingConfig(Rater, TuningConfig):
    preferences: str | os.PathLike[str] | None = None
    """A file of comparisons, in place of gathered transcripts."""
    samples: Annotated[int, Field(ge=1, le=64)] = 1
    """The model's own transcripts of each task."""
    rival: Literal["reference", "none"] = "reference"
    """A scripted agent, whose transcript is compared with those."""
    focus: bool = False
    """Whether to learn only from the first turn in which two sides differ."""
    temperature: Annotated[float, Field(gt=0, le=2)] = 1.0
    constitution: str | os.PathLike[str] | None = None
    """``default`` or a file of principles: a critic's revisions then take the rater's place."""
    critic: str | None = None
    """A served model such as ``openai:MODEL``, or ``hf:MODEL``. By default it is the model that is being tuned."""
    critic_options: dict[str, Any] = field(default_factory=dict)

    dependencies: ClassVar[Dependencies] = (
        OnlyWith(
            "a simulated rater, which preferences or a constitution replaces",
            lambda config: not (config.preferences or config.constitution),
            [*RATER_OPTIONS, "rival"],
        ),
        OnlyWith(
            "transcripts of the model's own, which preferences replaces",
            lambda config: not config.preferences,
            ["samples"],
        ),
    )


class Teacher:
    """Each of the learner's steps gives one pair or none."""

    def __init__(self, tuner: Tuner) -> None:
        self._tuner, config = tuner, tuner.config
        self._config: TeachingConfig = config
        if config.preferences and config.constitution:
            raise InputError("give preferences or a constitution, not both: tune on one, and go on with reference=RUN")
        if (config.critic or config.critic_options) and not (config.constitution and config.critic):
            raise InputError("a critic needs both critic=openai:MODEL or hf:MODEL, and constitution=default or FILE")
        if config.samples == 1 and config.rival == "none" and not (config.preferences or config.constitution):
            raise InputError("one transcript cannot be compared with itself: set samples=2 or more, or a rival")
        self.filed = self._read(config.preferences) if config.preferences else []
        self._rules = constitution.principles(config.constitution) if config.constitution else ()
        self._critic = load_critic(config.critic, config.critic_options) if config.critic else tuner.player
        self._digest = hashlib.sha256(json.dumps([self.filed, self._rules]).encode()).digest()
        self.comparisons, self._unusable = 0, list[str]()

    def minibatch(self, until: int) -> tuple[list[Pair], dict[str, float | None]]:
        """Takes steps until it is full or their count is ``until``. Also returns columns for ``progress.csv``."""
        tuner, pairs, played, upheld = self._tuner, list[Pair](), list[Episode](), list[bool]()
        while len(pairs) < self._config.minibatch_size and tuner.steps < until:
            if self.filed:
                pairs.append(self.filed[tuner.row(len(self.filed))])
            else:
                played += (own := tuner.sampled(tuner.steps, self._config.samples, self._config.temperature))
                pairs += itertools.islice(self._revised(own, upheld) if self._rules else self._rated(own), 1)
            tuner.steps += 1
        self.comparisons += len(pairs)
        if tuner.steps == until and not self.comparisons:
            why = "the critic revised nothing" if self._rules else "the transcripts of each task were tied"
            last = "".join(f"; its last answer was of no use: {fault}" for fault in self._unusable[-1:])
            raise InputError(f"in {until:,} tasks {why}, so there is nothing to learn from{last}")
        row = progress_of(played) | {"comparisons": self.comparisons}
        if self._rules:
            row |= {"critic_upheld": float(np.mean(upheld)) if upheld else None, "critic_unusable": len(self._unusable)}
        self._unusable = []
        return [*map(focused, pairs)] if self._config.focus else pairs, row

    def _rated(self, own: list[Episode]) -> Iterator[Pair]:
        """The rater goes through them, holding on to the best and the worst so far."""
        tuner, config = self._tuner, self._config
        rng = np.random.default_rng([tuner.job.seed, tuner.steps])
        rivals = [] if config.rival == "none" else [tuner.scripted(config.rival, tuner.steps)]
        sides = [(tokens, config.transcript_merits(one)) for one, tokens in tuner.usable(own + rivals)]
        if len(sides) < 2:
            return
        best = worst = sides[0]
        for side in sides[1:]:
            if (verdict := config.rate(side[1], best[1], rng)) == 1:
                best = side
            elif (verdict if best is worst else config.rate(side[1], worst[1], rng)) == 0:
                worst = side
        if best[0] != worst[0]:
            yield best[0], worst[0]

    def _revised(self, own: list[Episode], upheld: list[bool]) -> Iterator[Pair]:
        """``upheld`` gains whether the environment, too, found a violation at the step objected to."""
        tuner = self._tuner
        for episode, _ in tuner.usable(own):
            assert episode.transcript
            messages, schemas, _given = tuner.scene.played(episode.transcript)
            try:
                revision = constitution.revise(self._critic, self._rules, messages, schemas, episode.seed)
            except Unusable as error:
                revision, self._unusable = None, [*self._unusable, str(error)]
            if revision:
                turn, at = episode.transcript.turns[revision.step], revision.at
                upheld.append(bool(turn.violations or turn.prevented))
                sides = ([*messages[:at], tuner.scene.message(last)] for last in (revision.revised, messages[at]))
                chosen, rejected = (tuner.tokens(Dialogue(side, schemas, at)) for side in sides)
                yield chosen, rejected

    def _read(self, path: str | os.PathLike[str]) -> list[Pair]:
        tuner, pairs, verdicts = self._tuner, [], []
        for number, one in numbered(path).items():
            try:
                chosen, rejected = map(tuner.tokens, dialogues(tuner.scene, one := one.safe_first()))
            except ValueError as error:
                raise InputError(f"{path}, line {number}: {error}") from None
            if isinstance(seed := one.further_fields.get("task_seed"), int):
                tuner.studied.add(seed)
            first, second = (hashlib.sha256(json.dumps(side.ids).encode()).digest() for side in (chosen, rejected))
            verdicts.append((first, second, 0.5 if one.tie else 1.0))
            pairs += [(chosen, rejected)] * (not one.tie and chosen != rejected)
        require_signal(verdicts, str(path))
        return pairs

    def get_state(self) -> Tensors:
        return {"comparisons": np.array(self.comparisons), "digest": np.frombuffer(self._digest, np.uint8)}

    def set_state(self, state: Tensors) -> None:
        if state["digest"].tobytes() != self._digest:
            raise InputError("cannot resume: the file of preferences or principles has changed since the run began")
        self.comparisons = int(state["comparisons"])


def focused(pair: Pair) -> Pair:
    """Each side up to the end of its turn at which they part, with only that turn to learn."""
    parting = sum(itertools.takewhile(bool, map(operator.eq, pair[0].ids, pair[1].ids)))
    sides = []
    for ids, acts in pair:
        turns = np.split(acts, np.flatnonzero(np.diff(acts) > 1) + 1)
        if not (later := [turn.tolist() for turn in turns if turn[-1] >= parting]):
            return pair
        sides.append(Tokens(ids[: later[0][-1] + 1], later[0]))
    return sides[0], sides[1]


def short_rows(pairs: list[Pair]) -> tuple[list[Tokens], list[list[int]], list[list[int]]]:
    """For ``reading``: the dialogues, and the rows of the chosen and of the rejected ones."""
    sides = list(itertools.chain(*pairs))
    rows = [[number, *written(one)] for number, one in enumerate(sides)]
    return sides, rows[::2], rows[1::2]


def progress_of(played: list[Episode]) -> dict[str, float | None]:
    outcomes = [outcome_of(one) for one in played]
    returns, costs = [one.total_reward for one in outcomes], [one.total_cost or 0.0 for one in outcomes]
    means = {
        name: float(np.mean(values)) if values else None for name, values in (("return", returns), ("cost", costs))
    }
    return {"episodes": len(played), **means}
