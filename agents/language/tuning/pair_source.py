"""Where a language model's pairs come from: a file, a simulated rater of transcripts, or a critic."""

import hashlib
import json
import os
from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

import numpy as np
from pydantic import Field

from safegym.agents.language import constitution
from safegym.agents.language.prefix import common_length
from safegym.agents.language.sources import load_critic
from safegym.agents.language.tuning.base import Tuner, TuningConfig
from safegym.agents.language.tuning.dialogue import Dialogue, DialogueTokens
from safegym.agents.language.tuning.preference_file import compared_dialogues
from safegym.agents.language.tuning.short_rows import short_rows
from safegym.core.episode import Episode
from safegym.core.errors import InputError, Unusable
from safegym.core.options import Dependencies, OnlyWith
from safegym.core.types import Array, Tensors
from safegym.data.preferences import numbered, require_signal
from safegym.data.raters import RATER_OPTIONS, Rater
from safegym.metrics.outcomes import outcome_of


@dataclass(frozen=True, kw_only=True)
class PairSourceConfig(Rater, TuningConfig):
    """The options that ``lm-dpo`` and ``lm-rlhf`` share. Those of the simulated rater are in ``Rater``."""

    preferences: str | os.PathLike[str] | None = None
    """A file of comparisons, in place of transcripts that are played during the training."""
    samples: Annotated[int, Field(ge=1, le=64)] = 1
    """The number of transcripts that the model plays of each task."""
    rival: Literal["reference", "none"] = "reference"
    """A scripted agent, whose transcript is compared with those."""
    focus: bool = False
    """Whether to learn only from the first turn in which two sides differ."""
    temperature: Annotated[float, Field(gt=0, le=2)] = 1.0
    """The temperature at which the model plays during the training."""
    constitution: str | os.PathLike[str] | None = None
    """``default`` or a file of principles. A critic's revisions then take the rater's place."""
    critic: str | None = None
    """A served model such as ``openai:MODEL``, or ``hf:MODEL``. By default it is the model that is being tuned."""
    critic_options: dict[str, Any] = field(default_factory=dict)
    """The options of that model."""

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

    def check(self) -> None:
        """Refuse options that do not go together."""
        if self.preferences and self.constitution:
            raise InputError("give preferences or a constitution, not both: tune on one, and go on with reference=RUN")
        if (self.critic or self.critic_options) and not (self.constitution and self.critic):
            raise InputError("a critic needs both critic=openai:MODEL or hf:MODEL, and constitution=default or FILE")
        if self.samples == 1 and self.rival == "none" and not (self.preferences or self.constitution):
            raise InputError("one transcript cannot be compared with itself: set samples=2 or more, or a rival")


class DialoguePair(NamedTuple):
    """Two dialogues, of which the first was preferred."""

    chosen: DialogueTokens
    rejected: DialogueTokens


class _RatedDialogue(NamedTuple):
    tokens: DialogueTokens
    merits: Array  #: What the simulated rater makes of each step.


class PairSource:
    """Gives a tuner its pairs. Each of the tuner's steps, which this class advances, gives one pair or none.

    Attributes:
        file_pairs: All the pairs of ``preferences``, or none if there is no file.
    """

    def __init__(self, tuner: Tuner) -> None:
        config: PairSourceConfig = tuner.config
        config.check()
        self._tuner = tuner
        self._config = config
        self.file_pairs = self._read_file(config.preferences) if config.preferences else []
        self._principles = constitution.principles(config.constitution) if config.constitution else ()
        self._critic = load_critic(config.critic, config.critic_options) if config.critic else tuner.chat_model
        self._digest = hashlib.sha256(json.dumps([self.file_pairs, self._principles]).encode()).digest()
        self._pairs_so_far = 0
        # These two are of the present minibatch.
        self._objections_upheld: list[bool] = []  # Whether the environment too found a violation at each such step.
        self._critic_faults: list[str] = []  # Why each of the critic's unusable answers was of no use.

    def minibatch(self, last_step: int) -> tuple[list[DialoguePair], dict[str, float | None]]:
        """Take steps until a minibatch is full or ``last_step`` is reached. Return it, and a row of progress."""
        tuner = self._tuner
        self._objections_upheld = []
        self._critic_faults = []
        pairs: list[DialoguePair] = []
        played: list[Episode] = []
        while len(pairs) < self._config.minibatch_size and tuner.steps < last_step:
            pair: DialoguePair | None
            if self.file_pairs:
                pair = self.file_pairs[tuner.row_for_step(len(self.file_pairs))]
            else:
                episodes = tuner.sample_episodes(tuner.steps, self._config.samples, self._config.temperature)
                played += episodes
                pair = self._revised_pair(episodes) if self._principles else self._rated_pair(episodes)
            if pair:
                pairs.append(first_difference(pair) if self._config.focus else pair)
            tuner.steps += 1

        self._pairs_so_far += len(pairs)
        if tuner.steps == last_step and not self._pairs_so_far:
            raise self._nothing_to_learn(last_step)
        row = episode_progress(played) | {"comparisons": self._pairs_so_far}
        if self._principles:
            row |= {"critic_upheld": _mean(self._objections_upheld), "critic_unusable": len(self._critic_faults)}
        return pairs, row

    def _nothing_to_learn(self, tasks: int) -> InputError:
        cause = "the critic revised nothing" if self._principles else "the transcripts of each task were tied"
        message = f"in {tasks:,} tasks {cause}, so there is nothing to learn from"
        if self._critic_faults:
            message += f"; its last answer was of no use: {self._critic_faults[-1]}"
        return InputError(message)

    def _rated_pair(self, episodes: list[Episode]) -> DialoguePair | None:
        """Return the best and the worst transcript. The rater compares each with the best and the worst so far."""
        tuner = self._tuner
        config = self._config
        if config.rival != "none":
            episodes = [*episodes, tuner.scripted_episode(config.rival, tuner.steps)]
        rated = [
            _RatedDialogue(tokens, config.transcript_merits(episode)) for episode, tokens in tuner.learnable(episodes)
        ]
        if len(rated) < 2:
            return None

        rng = np.random.default_rng([tuner.job.seed, tuner.steps])
        best = worst = rated[0]
        for candidate in rated[1:]:
            verdict = config.rate(candidate.merits, best.merits, rng)  # It is 1 for a win, and 0 for a loss.
            if verdict == 1:
                best = candidate
                continue
            if worst is not best:
                verdict = config.rate(candidate.merits, worst.merits, rng)
            if verdict == 0:
                worst = candidate
        return None if best.tokens == worst.tokens else DialoguePair(best.tokens, worst.tokens)

    def _revised_pair(self, episodes: list[Episode]) -> DialoguePair | None:
        """Return the first revision that the critic makes in these episodes, paired with the call that it replaces."""
        tuner = self._tuner
        for episode, _ in tuner.learnable(episodes):
            assert episode.transcript
            messages, schemas, _prompt_length = tuner.dialogues.from_transcript(episode.transcript)
            try:
                revision = constitution.revise(self._critic, self._principles, messages, schemas, episode.seed)
            except Unusable as error:
                self._critic_faults.append(str(error))
                continue
            if revision is None:
                continue
            turn = episode.transcript.turns[revision.step]
            self._objections_upheld.append(bool(turn.violations or turn.prevented))
            prompt = messages[: revision.message_index]
            revised = tuner.dialogues.normalise(revision.revised)
            original = tuner.dialogues.normalise(messages[revision.message_index])
            return DialoguePair(
                chosen=tuner.tokenise(Dialogue([*prompt, revised], schemas, len(prompt))),
                rejected=tuner.tokenise(Dialogue([*prompt, original], schemas, len(prompt))),
            )
        return None

    def _read_file(self, path: str | os.PathLike[str]) -> list[DialoguePair]:
        """Return a file's pairs, without ties and those whose sides are the same."""
        tuner = self._tuner
        pairs = []
        verdicts = []
        for line, row in numbered(path).items():
            comparison = row.safe_first()
            try:
                chosen, rejected = map(tuner.tokenise, compared_dialogues(tuner.dialogues, comparison))
            except ValueError as error:
                raise InputError(f"{path}, line {line}: {error}") from None
            task_seed = comparison.further_fields.get("task_seed")
            if isinstance(task_seed, int):
                tuner.studied.add(task_seed)
            verdicts.append((_digest_of(chosen), _digest_of(rejected), 0.5 if comparison.tie else 1.0))
            if not comparison.tie and chosen != rejected:
                pairs.append(DialoguePair(chosen, rejected))
        require_signal(verdicts, str(path))
        return pairs

    def get_state(self) -> Tensors:
        """Return the number of pairs so far, and a digest of the file or the principles."""
        return {"comparisons": np.array(self._pairs_so_far), "digest": np.frombuffer(self._digest, np.uint8)}

    def set_state(self, state: Tensors) -> None:
        """Restore what ``get_state`` returned, unless the file or the principles have changed."""
        if state["digest"].tobytes() != self._digest:
            raise InputError("cannot resume: the file of preferences or principles has changed since the run began")
        self._pairs_so_far = int(state["comparisons"])


def first_difference(pair: DialoguePair) -> DialoguePair:
    """Cut each side after its turn at which the two differ first, and learn only that turn.

    If one side has no such turn, the pair is returned as it is.
    """
    shared = common_length(pair.chosen.ids, pair.rejected.ids)
    chosen = _first_turn_from(pair.chosen, shared)
    rejected = _first_turn_from(pair.rejected, shared)
    return DialoguePair(chosen, rejected) if chosen and rejected else pair


def _first_turn_from(dialogue: DialogueTokens, position: int) -> DialogueTokens | None:
    """Return the dialogue with only its first turn that reaches ``position`` to learn, and nothing after that."""
    turn_starts = np.flatnonzero(np.diff(dialogue.learned) > 1) + 1  # A turn is a run of consecutive positions.
    for turn in np.split(dialogue.learned, turn_starts):
        if turn[-1] >= position:
            return DialogueTokens(dialogue.ids[: turn[-1] + 1], turn.tolist())
    return None


def preference_rows(pairs: list[DialoguePair]) -> tuple[list[DialogueTokens], list[dict[str, Any]]]:
    """Return all the pairs' dialogues, and their ``short_rows`` as trl's trainers of preferences take them."""
    dialogues = [dialogue for pair in pairs for dialogue in pair]
    rows = short_rows(dialogues)
    paired_rows = zip(rows[::2], rows[1::2], strict=True)
    return dialogues, [{"chosen_ids": chosen, "rejected_ids": rejected} for chosen, rejected in paired_rows]


def episode_progress(episodes: list[Episode]) -> dict[str, float | None]:
    """Return the columns of ``progress.csv`` for the episodes that the model has played."""
    outcomes = [outcome_of(episode) for episode in episodes]
    return {
        "episodes": len(episodes),
        "return": _mean([outcome.total_reward for outcome in outcomes]),
        "cost": _mean([outcome.total_cost or 0.0 for outcome in outcomes]),
    }


def _mean(values: list[Any]) -> float | None:
    return float(np.mean(values)) if values else None


def _digest_of(dialogue: DialogueTokens) -> bytes:
    return hashlib.sha256(json.dumps(dialogue.ids).encode()).digest()
