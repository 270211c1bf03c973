"""``lm-rlhf``: a reward model from comparisons, and then GRPO (Shao et al., 2024) on whole episodes."""

import copy
import warnings
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
import torch
import transformers
import trl
from pydantic import Field

from safegym.agents.language.tuning.base import Tuner
from safegym.agents.language.tuning.dialogue import Tokens
from safegym.agents.language.tuning.short_rows import reading, written
from safegym.agents.language.tuning.teacher import Teacher, TeachingConfig, progress_of, short_rows
from safegym.core.errors import InputError
from safegym.rollout.learner import Job

_STEPS = 80
_COLUMNS = ["episodes", "return", "cost", "comparisons", "preference_loss", "preference_accuracy"]
_COLUMNS += ["critic_upheld", "critic_unusable", "learned_reward", "reference_kl"]


@dataclass(frozen=True, kw_only=True)
class RLHFConfig(TeachingConfig):
    beta: Annotated[float, Field(ge=0)] = 0.05
    """The price of a nat of KL divergence from the reference, in log-odds of being preferred."""
    learning_rate: Annotated[float, Field(gt=0, le=1)] = 4e-4
    reward_rate: Annotated[float, Field(gt=0, le=1)] = 1e-3
    """The reward model's learning rate."""
    reward_share: Annotated[float, Field(gt=0, lt=1)] = 0.75
    """The first share of the steps, which trains the reward model."""
    group: Annotated[int, Field(ge=2, le=64)] = 4
    """Episodes of each later task. Each is weighed against their mean."""


class RLHF(Tuner):
    """The reward model is the reference with its own adapter, and a head that scores each token of the agent's."""

    Config = RLHFConfig

    def __init__(self, job: Job, **options: Any) -> None:
        super().__init__(job, **options)
        config, self._teacher = self.config, Teacher(self)
        self.total_steps = job.steps or round(2 * len(self._teacher.filed) / config.reward_share) or _STEPS
        if self.total_steps < 2:
            raise InputError("rlhf needs 2 steps or more: one for the reward model, and one for the policy")
        self._rated = min(max(round(config.reward_share * self.total_steps), 1), self.total_steps - 1)
        self._scorer, self._group = self._new_scorer(), list[Tokens]()
        self._reward = self.new_adapter(
            (trl.RewardTrainer, trl.RewardConfig),
            self._scorer,
            {"chosen": "a", "rejected": "b"},
            config.minibatch_size,
            {"max_length": None},
        )
        # Dr. GRPO's loss and unscaled rewards keep beta in the reward's units.
        settings = {
            "beta": config.beta,
            "loss_type": "dr_grpo",
            "scale_rewards": "none",
            "num_generations": config.group,
        }
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "You are using 'rollout_func'")
            self.adapter = self.new_adapter(
                (trl.GRPOTrainer, trl.GRPOConfig),
                self.model,
                {"prompt": "a"},
                config.group,
                settings | {"temperature": config.temperature},
                rollout_func=self._rollout,
                reward_funcs=_given,
            )

    def _new_scorer(self) -> Any:
        shape = copy.deepcopy(self.model.config)
        shape.num_labels = 1
        try:
            scorer = transformers.AutoModelForSequenceClassification.from_config(shape, dtype=self.model.dtype)
        except ValueError:
            raise InputError(f"transformers has no reward model of the type {shape.model_type}: use dpo") from None
        scorer.base_model.load_state_dict(self.model.base_model.state_dict())
        torch.nn.init.zeros_(scorer.score.weight)
        return scorer.to(self.model.device)

    def iterate(self) -> dict[str, float | None]:
        return dict.fromkeys(_COLUMNS) | (self._fit() if self.steps < self._rated else self._improve())

    def _fit(self) -> dict[str, float | None]:
        rate = self.rate(self.steps / self._rated) * self.config.reward_rate / self.config.learning_rate
        pairs, row = self._teacher.minibatch(self._rated)
        dialogues, chosen, rejected = short_rows(pairs)
        rows = [{"chosen_ids": one, "rejected_ids": other} for one, other in zip(chosen, rejected, strict=True)]
        logged = self._reward.step(dialogues, rows, rate) if pairs else {}
        return row | {"preference_loss": logged.get("loss"), "preference_accuracy": logged.get("accuracy")}

    def _improve(self) -> dict[str, float | None]:
        config, rate = self.config, self.rate((self.steps - self._rated) / (self.total_steps - self._rated))
        played = self.sampled(self.steps, config.group, config.temperature)
        self.steps, row = self.steps + 1, progress_of(played)
        usable = [tokens for _, tokens in self.usable(played)]
        if all(one == usable[0] for one in usable):  # None is better than another.
            return row
        self._group = [usable[at % len(usable)] for at in range(config.group)]
        logged = self.adapter.step(self._group, [{"prompt": "a"}], rate)
        return row | {"learned_reward": logged["reward"], "reference_kl": logged.get("kl")}

    def scores(self, dialogues: list[Tokens]) -> list[float]:
        """In log-odds of being preferred."""
        rows = [torch.tensor([number, *written(one)]) for number, one in enumerate(dialogues)]
        padding = self._scorer.config.get_text_config().pad_token_id
        padded = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=padding)
        with torch.no_grad(), reading(self._scorer, dialogues, summed=True):
            logits = self._scorer(input_ids=padded.to(self._scorer.device)).logits
        return np.ravel(logits.float().cpu()).tolist()

    def _rollout(self, prompts: list[str], trainer: Any) -> dict[str, Any]:
        numbers, completions = [[at] for at in range(len(self._group))], [written(one) for one in self._group]
        return {
            "prompt_ids": numbers,
            "completion_ids": completions,
            "logprobs": None,
            "score": self.scores(self._group),
        }

    def parts(self) -> dict[str, Any]:
        return super().parts() | {"reward": self._reward, "teacher": self._teacher}


def _given(score: list[float], **_: Any) -> list[float]:
    return score
