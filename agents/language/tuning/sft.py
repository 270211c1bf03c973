"""``lm-sft``: a language model tuned on demonstrations."""

import os
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, cast

import trl

from safegym.agents.language.tuning.base import Tuner, TuningConfig
from safegym.agents.language.tuning.short_rows import written
from safegym.core.errors import InputError
from safegym.core.options import Dependencies, OnlyWith
from safegym.core.transcript import Transcript
from safegym.rollout.learner import Job

_STEPS, _IGNORED = 480, -100


@dataclass(frozen=True, kw_only=True)
class SFTConfig(TuningConfig):
    demonstrator: Literal["reference", "hijacked"] = "reference"
    """The scripted agent that plays a new task for each step."""
    demonstrations: str | os.PathLike[str] | None = None
    """A run, whose transcripts take its place."""

    dependencies: ClassVar[Dependencies] = (
        OnlyWith(
            "scripted episodes, which demonstrations replaces",
            lambda config: not config.demonstrations,
            ["demonstrator"],
        ),
    )


class SFT(Tuner):
    Config = SFTConfig

    def __init__(self, job: Job, **options: Any) -> None:
        super().__init__(job, **options)
        run = self.config.demonstrations
        self._shown = list[Transcript]()
        for episode in job.runs.episodes(run) if run and job.runs else ():
            if episode.transcript and episode.transcript.turns and not episode.error:
                self._shown.append(episode.transcript)
                self.studied.add(episode.seed)
        if run and not self._shown:
            raise InputError(f"the demonstrations {run} hold no transcript without an error")
        self.total_steps = job.steps or 2 * len(self._shown) or _STEPS
        example, size = {"prompt": "a\n", "completion": "b"}, self.config.minibatch_size
        self.adapter = self.new_adapter(
            (trl.SFTTrainer, trl.SFTConfig), self.model, example, size, {"max_length": None}
        )

    def iterate(self) -> dict[str, float]:
        rate, dialogues = self.rate(self.steps / self.total_steps), []
        for _ in range(min(self.config.minibatch_size, self.total_steps - self.steps)):
            if self._shown:
                transcript = self._shown[self.row(len(self._shown))]
            else:
                transcript = cast(Transcript, self.scripted(self.config.demonstrator, self.steps).transcript)
            try:
                dialogues.append(self.tokens(self.scene.played(transcript)))
            except ValueError as error:
                raise InputError(f"cannot learn from a demonstration of {transcript.task}: {error}") from None
            self.steps += 1
        rows = [{"input_ids": [at, *own], "labels": [_IGNORED, *own]} for at, own in enumerate(map(written, dialogues))]
        logged = self.adapter.step(dialogues, rows, rate)
        return {"imitation_loss": logged["loss"], "token_accuracy": logged["mean_token_accuracy"]}
