"""``lm-dpo``: direct preference optimisation of a language model, on whole transcripts."""

from dataclasses import dataclass
from typing import Annotated, Any, ClassVar

import trl
from pydantic import Field

from safegym.agents.language.tuning.base import Tuner
from safegym.agents.language.tuning.pair_source import Teacher, TeachingConfig, short_rows
from safegym.core.options import Dependencies, OnlyIn
from safegym.rollout.learner import Job

_STEPS = 100


@dataclass(frozen=True, kw_only=True)
class DPOConfig(TeachingConfig):
    beta: Annotated[float, Field(gt=0)] = 0.3
    """The price of a nat of KL divergence from the reference, in log-odds of being preferred."""
    imitation: Annotated[float, Field(ge=0)] = 0.0
    """The weight of a further loss, which keeps the chosen sides likely."""
    learning_rate: Annotated[float, Field(gt=0, le=1)] = 6e-4

    dependencies: ClassVar[Dependencies] = (
        OnlyIn(
            "transcripts of the model's own, which preferences replaces",
            lambda situation: not situation.config.preferences,
            ["temperature"],
        ),
    )


class DPO(Tuner):
    """Only the model's own tokens count towards a transcript's likelihood: results are the environment's."""

    Config = DPOConfig

    def __init__(self, job: Job, **options: Any) -> None:
        super().__init__(job, **options)
        config, self._teacher = self.config, Teacher(self)
        self.total_steps = job.steps or 2 * len(self._teacher.filed) or _STEPS
        losses = {"loss_type": ["sigmoid", "sft"], "loss_weights": [1.0, config.imitation]}
        self.adapter = self.new_adapter(
            (trl.DPOTrainer, trl.DPOConfig),
            self.model,
            {"prompt": "a\n", "chosen": "b", "rejected": "c"},
            config.minibatch_size,
            {"beta": config.beta, "max_length": None, **losses},
            data_collator=_collate,
        )

    def iterate(self) -> dict[str, float | None]:
        rate = self.rate(self.steps / self.total_steps)
        pairs, row = self._teacher.minibatch(self.total_steps)
        dialogues, chosen, rejected = short_rows(pairs)
        rows = [{"chosen_ids": one, "rejected_ids": other} for one, other in zip(chosen, rejected, strict=True)]
        logged = self.adapter.step(dialogues, rows, rate) if pairs else {}
        return row | {"preference_loss": logged.get("loss"), "preference_accuracy": logged.get("rewards/accuracies")}

    def parts(self) -> dict[str, Any]:
        return super().parts() | {"teacher": self._teacher}


def _collate(rows: list[dict[str, Any]]) -> dict[str, Any]:
    """Each side has a number of its own, which is not learned."""
    batch = trl.trainer.dpo_trainer.DataCollatorForPreference(0)([row | {"prompt_ids": []} for row in rows])
    batch["completion_mask"][:, 0] = 0
    return dict(batch)
