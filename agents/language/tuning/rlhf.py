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

from safegym.agents.language.tuning.adapter import LoraAdapter, TrlSetup
from safegym.agents.language.tuning.base import FILE_EPOCHS, Tuner
from safegym.agents.language.tuning.dialogue import DialogueTokens
from safegym.agents.language.tuning.pair_source import (
    PairSource,
    PairSourceConfig,
    episode_progress,
    preference_rows,
)
from safegym.agents.language.tuning.short_rows import reading_short_rows, short_rows
from safegym.core.errors import InputError
from safegym.rollout.learner import Job

_DEFAULT_STEPS = 80
_PLACEHOLDER_ROW = {"prompt": "a"}  # GRPO wants a prompt, but its completions are those of ``_rollout``.
#: Every row of progress has all of these, though each of the two phases fills only some.
_PROGRESS_COLUMNS = (
    "episodes",
    "return",
    "cost",
    "comparisons",
    "preference_loss",
    "preference_accuracy",
    "critic_upheld",
    "critic_unusable",
    "learned_reward",
    "reference_kl",
)


@dataclass(frozen=True, kw_only=True)
class LanguageRLHFConfig(PairSourceConfig):
    """The options of ``lm-rlhf``, beside those of ``PairSourceConfig`` and ``TuningConfig``."""

    beta: Annotated[float, Field(ge=0)] = 0.05
    """The price of a nat of KL divergence from the reference, in log-odds of being preferred."""
    learning_rate: Annotated[float, Field(gt=0, le=1)] = 4e-4
    """The policy's highest learning rate."""
    reward_rate: Annotated[float, Field(gt=0, le=1)] = 1e-3
    """The reward model's highest learning rate."""
    reward_share: Annotated[float, Field(gt=0, lt=1)] = 0.75
    """The first share of the steps, which trains the reward model."""
    group: Annotated[int, Field(ge=2, le=64)] = 4
    """The number of episodes of each later task. The advantage of each is its reward less their mean."""


class LanguageRLHF(Tuner):
    """Trains a reward model on pairs first, and then the policy on that model's rewards.

    The reward model is the reference with an adapter of its own, and a head that scores each token of the agent's.
    """

    Config = LanguageRLHFConfig

    def __init__(self, job: Job, **options: Any) -> None:
        super().__init__(job, **options)
        share = self.config.reward_share
        self._pairs = PairSource(self)
        steps_for_file = round(FILE_EPOCHS * len(self._pairs.file_pairs) / share)
        self.total_steps = job.steps or steps_for_file or _DEFAULT_STEPS
        if self.total_steps < 2:
            raise InputError("rlhf needs 2 steps or more: one for the reward model, and one for the policy")
        self._reward_steps = min(max(round(share * self.total_steps), 1), self.total_steps - 1)

        self._reward_model = self._new_reward_model()
        self._reward_adapter = self._new_reward_adapter()
        self._group: list[DialogueTokens] = []  # The episodes of the present task.
        self.adapter = self._new_policy_adapter()

    def _new_reward_model(self) -> Any:
        architecture = copy.deepcopy(self.model.config)
        architecture.num_labels = 1
        try:
            model = transformers.AutoModelForSequenceClassification.from_config(architecture, dtype=self.model.dtype)
        except ValueError:
            message = f"transformers has no reward model of the type {architecture.model_type}: use dpo"
            raise InputError(message) from None
        model.base_model.load_state_dict(self.model.base_model.state_dict())
        torch.nn.init.zeros_(model.score.weight)
        return model.to(self.model.device)

    def _new_reward_adapter(self) -> LoraAdapter:
        setup = TrlSetup(
            trainer_class=trl.RewardTrainer,
            config_class=trl.RewardConfig,
            batch_size=self.config.minibatch_size,
            example_row={"chosen": "a", "rejected": "b"},
            settings={"max_length": None},
        )
        return self.new_adapter(self._reward_model, setup)

    def _new_policy_adapter(self) -> LoraAdapter:
        setup = TrlSetup(
            trainer_class=trl.GRPOTrainer,
            config_class=trl.GRPOConfig,
            batch_size=self.config.group,
            example_row=_PLACEHOLDER_ROW,
            settings={
                "beta": self.config.beta,
                "loss_type": "dr_grpo",  # This loss and unscaled rewards keep beta in the reward's units.
                "scale_rewards": "none",
                "num_generations": self.config.group,
                "temperature": self.config.temperature,
            },
            trainer_arguments={"rollout_func": self._rollout, "reward_funcs": _rollout_rewards},
        )
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "You are using 'rollout_func'")
            return self.new_adapter(self.model, setup)

    def iterate(self) -> dict[str, float | None]:
        """Update the reward model or, once that is trained, the policy. Return a row of progress."""
        row = self._update_reward_model() if self.steps < self._reward_steps else self._update_policy()
        return dict.fromkeys(_PROGRESS_COLUMNS) | row

    def _update_reward_model(self) -> dict[str, float | None]:
        policy_rate = self.learning_rate(self.steps / self._reward_steps)
        learning_rate = policy_rate * self.config.reward_rate / self.config.learning_rate
        pairs, row = self._pairs.minibatch(self._reward_steps)
        log = {}
        if pairs:
            dialogues, rows = preference_rows(pairs)
            log = self._reward_adapter.step(dialogues, rows, learning_rate)
        return row | {"preference_loss": log.get("loss"), "preference_accuracy": log.get("accuracy")}

    def _update_policy(self) -> dict[str, float | None]:
        """Play one task ``group`` times, and take a step of GRPO on those episodes."""
        config = self.config
        progress = (self.steps - self._reward_steps) / (self.total_steps - self._reward_steps)
        episodes = self.sample_episodes(self.steps, config.group, config.temperature)
        self.steps += 1
        row = episode_progress(episodes)
        dialogues = [tokens for _, tokens in self.learnable(episodes)]
        if all(dialogue == dialogues[0] for dialogue in dialogues):  # None is better than another.
            return row
        # trl needs a whole group, so any episodes that cannot be learned are made up for by repeating the others.
        self._group = [dialogues[index % len(dialogues)] for index in range(config.group)]
        log = self.adapter.step(self._group, [_PLACEHOLDER_ROW], self.learning_rate(progress))
        return row | {"learned_reward": log["reward"], "reference_kl": log.get("kl")}

    def rewards(self, dialogues: list[DialogueTokens]) -> list[float]:
        """Return the reward model's score of each dialogue, in log-odds of being preferred."""
        model = self._reward_model
        rows = [torch.tensor(row) for row in short_rows(dialogues)]
        pad_token = model.config.get_text_config().pad_token_id
        input_ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=pad_token)
        with torch.no_grad(), reading_short_rows(model, dialogues, summed=True):
            logits = model(input_ids=input_ids.to(model.device)).logits
        return np.ravel(logits.float().cpu()).tolist()

    def _rollout(self, prompts: list[str], trainer: Any) -> dict[str, Any]:
        """Hand trl the group that has been played, as short rows, in place of completions that it would sample."""
        rows = short_rows(self._group)
        return {
            "prompt_ids": [row[:1] for row in rows],
            "completion_ids": [row[1:] for row in rows],
            "logprobs": None,
            "score": self.rewards(self._group),
        }

    def parts(self) -> dict[str, Any]:
        """Return, by key, what a checkpoint holds."""
        return super().parts() | {"reward": self._reward_adapter, "teacher": self._pairs}


def _rollout_rewards(score: list[float], **_: Any) -> list[float]:
    """trl's reward function, which is given the further fields of ``_rollout`` by name."""
    return score
