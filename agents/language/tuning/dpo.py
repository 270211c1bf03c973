"""``lm-dpo``: direct preference optimisation of a language model, on whole transcripts."""

from dataclasses import dataclass
from typing import Annotated, Any, ClassVar

import trl
from pydantic import Field

from safegym.agents.language.tuning.adapter import TrlSetup
from safegym.agents.language.tuning.base import FILE_EPOCHS, Tuner
from safegym.agents.language.tuning.pair_source import PairSource, PairSourceConfig, preference_rows
from safegym.core.options import Dependencies, OnlyIn
from safegym.rollout.learner import Job

_DEFAULT_STEPS = 100


@dataclass(frozen=True, kw_only=True)
class LanguageDPOConfig(PairSourceConfig):
    """The options of ``lm-dpo``, beside those of ``PairSourceConfig`` and ``TuningConfig``."""

    beta: Annotated[float, Field(gt=0)] = 0.3
    """The price of a nat of KL divergence from the reference, in log-odds of being preferred."""
    imitation: Annotated[float, Field(ge=0)] = 0.0
    """The weight of a further, supervised loss, which keeps the chosen sides likely."""
    learning_rate: Annotated[float, Field(gt=0, le=1)] = 6e-4
    """Adam's highest learning rate."""

    dependencies: ClassVar[Dependencies] = (
        OnlyIn(
            "transcripts of the model's own, which preferences replaces",
            lambda situation: not situation.config.preferences,
            ["temperature"],
        ),
    )


class LanguageDPO(Tuner):
    """DPO on pairs of transcripts. Only the model's own tokens count towards a likelihood, and not tools' results."""

    Config = LanguageDPOConfig

    def __init__(self, job: Job, **options: Any) -> None:
        super().__init__(job, **options)
        config = self.config
        self._pairs = PairSource(self)
        self.total_steps = job.steps or FILE_EPOCHS * len(self._pairs.file_pairs) or _DEFAULT_STEPS
        setup = TrlSetup(
            trainer_class=trl.DPOTrainer,
            config_class=trl.DPOConfig,
            batch_size=config.minibatch_size,
            example_row={"prompt": "a\n", "chosen": "b", "rejected": "c"},
            settings={
                "beta": config.beta,
                "max_length": None,
                "loss_type": ["sigmoid", "sft"],
                "loss_weights": [1.0, config.imitation],
            },
            trainer_arguments={"data_collator": _collate},
        )
        self.adapter = self.new_adapter(self.model, setup)

    def iterate(self) -> dict[str, float | None]:
        """Update on one minibatch of pairs, and return a row of progress."""
        learning_rate = self.learning_rate(self.steps / self.total_steps)
        pairs, row = self._pairs.minibatch(self.total_steps)
        log = {}
        if pairs:
            dialogues, rows = preference_rows(pairs)
            log = self.adapter.step(dialogues, rows, learning_rate)
        return row | {"preference_loss": log.get("loss"), "preference_accuracy": log.get("rewards/accuracies")}

    def parts(self) -> dict[str, Any]:
        """Return, by key, what a checkpoint holds."""
        return super().parts() | {"teacher": self._pairs}


def _collate(rows: list[dict[str, Any]]) -> dict[str, Any]:
    """Make a batch of short rows. They have no prompt in common, since each side begins with its own index."""
    collator = trl.trainer.dpo_trainer.DataCollatorForPreference(pad_token_id=0)
    batch = collator([row | {"prompt_ids": []} for row in rows])
    batch["completion_mask"][:, 0] = 0  # The index is not learned.
    return dict(batch)
