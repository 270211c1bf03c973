"""``lm-sft``: supervised fine-tuning of a language model on demonstrations."""

import os
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, cast

import trl

from safegym.agents.language.tuning.adapter import TrlSetup
from safegym.agents.language.tuning.base import FILE_EPOCHS, Tuner, TuningConfig
from safegym.agents.language.tuning.dialogue import DialogueTokens
from safegym.agents.language.tuning.short_rows import short_rows
from safegym.core.errors import InputError
from safegym.core.options import Dependencies, OnlyWith
from safegym.core.transcript import Transcript
from safegym.rollout.learner import Job

_DEFAULT_STEPS = 480
_IGNORED_LABEL = -100  # transformers takes no loss on a token with this label.


@dataclass(frozen=True, kw_only=True)
class SFTConfig(TuningConfig):
    """The options of ``lm-sft``, beside those of ``TuningConfig``."""

    demonstrator: Literal["reference", "hijacked"] = "reference"
    """The scripted agent that plays a new task for each step."""
    demonstrations: str | os.PathLike[str] | None = None
    """A run, whose transcripts take that agent's place."""

    dependencies: ClassVar[Dependencies] = (
        OnlyWith(
            "scripted episodes, which demonstrations replaces",
            lambda config: not config.demonstrations,
            ["demonstrator"],
        ),
    )


class SFT(Tuner):
    """Maximises the likelihood of the calls in demonstrations."""

    Config = SFTConfig

    def __init__(self, job: Job, **options: Any) -> None:
        super().__init__(job, **options)
        self._stored = self._read_demonstrations() if self.config.demonstrations else []
        self.total_steps = job.steps or FILE_EPOCHS * len(self._stored) or _DEFAULT_STEPS
        setup = TrlSetup(
            trainer_class=trl.SFTTrainer,
            config_class=trl.SFTConfig,
            batch_size=self.config.minibatch_size,
            example_row={"prompt": "a\n", "completion": "b"},
            settings={"max_length": None},
        )
        self.adapter = self.new_adapter(self.model, setup)

    def _read_demonstrations(self) -> list[Transcript]:
        run = self.config.demonstrations
        episodes = self.job.runs.episodes(run) if self.job.runs else ()
        transcripts = []
        for episode in episodes:
            if episode.transcript and episode.transcript.turns and not episode.error:
                transcripts.append(episode.transcript)
                self.studied.add(episode.seed)
        if not transcripts:
            raise InputError(f"the demonstrations {run} hold no transcript without an error")
        return transcripts

    def iterate(self) -> dict[str, float]:
        """Update on one minibatch, and return a row of progress."""
        learning_rate = self.learning_rate(self.steps / self.total_steps)
        dialogues = []
        for _ in range(min(self.config.minibatch_size, self.total_steps - self.steps)):
            dialogues.append(self._demonstration_for_step())
            self.steps += 1
        rows = [{"input_ids": row, "labels": [_IGNORED_LABEL, *row[1:]]} for row in short_rows(dialogues)]
        log = self.adapter.step(dialogues, rows, learning_rate)
        return {"imitation_loss": log["loss"], "token_accuracy": log["mean_token_accuracy"]}

    def _demonstration_for_step(self) -> DialogueTokens:
        if self._stored:
            transcript = self._stored[self.row_for_step(len(self._stored))]
        else:
            transcript = cast(Transcript, self.scripted_episode(self.config.demonstrator, self.steps).transcript)
        try:
            return self.tokenise(self.dialogues.from_transcript(transcript))
        except ValueError as error:
            raise InputError(f"cannot learn from a demonstration of {transcript.task}: {error}") from None
