"""A LoRA adapter in one of trl's trainers, which takes one step on each minibatch that it is given."""

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import datasets
import numpy as np
import peft
import torch
import transformers

from safegym.agents.language.tuning.dialogue import DialogueTokens
from safegym.agents.language.tuning.short_rows import reading_short_rows
from safegym.core.errors import RunError
from safegym.core.tensors import nest, part
from safegym.core.types import Tensors

_ADAM_BETAS = (0.9, 0.98)
_ADAM_STATE = ("step", "exp_avg", "exp_avg_sq")  # What torch's Adam keeps for each parameter.


def lora_config(rank: int, task: str = "CAUSAL_LM") -> peft.LoraConfig:
    """Return the shape of our adapters, which cover all linear layers."""
    return peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear", task_type=task)


@dataclass(frozen=True, kw_only=True)
class TrlSetup:
    """How to build one of trl's trainers.

    Attributes:
        trainer_class: The trainer, such as ``trl.DPOTrainer``.
        config_class: Its config, such as ``trl.DPOConfig``.
        batch_size: The most rows in one step.
        example_row: A row of text of the kind that the trainer expects. It is needed to build one, and is not learned.
        settings: Further arguments of the config.
        trainer_arguments: Further arguments of the trainer.
    """

    trainer_class: Any
    config_class: Any
    batch_size: int
    example_row: dict[str, str]
    settings: dict[str, Any]
    trainer_arguments: dict[str, Any] = field(default_factory=dict)


class LoraAdapter:
    """Adds an adapter to ``model`` in place, and trains it. trl computes the loss, and the optimiser is kept here."""

    def __init__(self, setup: TrlSetup, model: Any, tokenizer: Any, rank: int, seed: int) -> None:
        self._model = model
        self._is_reward_model = not model.can_generate()
        self._output_folder = tempfile.TemporaryDirectory()
        args = setup.config_class(
            output_dir=self._output_folder.name,
            use_cpu=model.device.type == "cpu",
            bf16=False,
            activation_checkpointing=False,
            per_device_train_batch_size=setup.batch_size,
            max_steps=1,
            logging_steps=1,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
            dataloader_pin_memory=False,
            seed=seed % 2**32,
            **setup.settings,
        )
        args._n_gpu = min(args.n_gpu, 1)
        datasets.disable_progress_bars()
        self.trainer = _without_telemetry(setup.trainer_class)(
            model=model,
            args=args,
            train_dataset=datasets.Dataset.from_list([setup.example_row]),
            processing_class=tokenizer,
            peft_config=lora_config(rank, "SEQ_CLS" if self._is_reward_model else "CAUSAL_LM"),
            **setup.trainer_arguments,
        )
        self.trainer.remove_callback(transformers.PrinterCallback)
        self._parameters = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
        self._optimiser = torch.optim.Adam(self._parameters.values(), betas=_ADAM_BETAS)
        model.eval()

    def step(
        self, dialogues: Sequence[DialogueTokens], rows: list[dict[str, Any]], learning_rate: float
    ) -> dict[str, float]:
        """Take one step of Adam on ``rows``, which hold ``short_rows`` of the dialogues, and return trl's log."""
        (group,) = self._optimiser.param_groups
        group["lr"] = group["initial_lr"] = learning_rate
        self.trainer.optimizer = self._optimiser
        self.trainer.lr_scheduler = torch.optim.lr_scheduler.LambdaLR(self._optimiser, lambda _: 1.0)
        self.trainer.train_dataset = datasets.Dataset.from_list(rows)
        with reading_short_rows(self._model, dialogues, summed=self._is_reward_model):
            self.trainer.train()
        self._model.eval()
        if not all(parameter.isfinite().all() for parameter in self._parameters.values()):
            raise RunError("training diverged to NaN weights: lower learning_rate")
        return dict(self.trainer.state.log_history[0])

    def weights(self) -> Tensors:
        """Return the adapter's weights under peft's names, as a run stores them."""
        weights = peft.get_peft_model_state_dict(self.trainer.model, save_embedding_layers=False)
        return {name: _to_array(weight) for name, weight in weights.items()}

    def get_state(self) -> Tensors:
        """Return the weights, and Adam's state for those that have had a step."""
        weights = {}
        adam: dict[str, Tensors] = {key: {} for key in _ADAM_STATE}
        for name, parameter in self._parameters.items():
            weights[name] = _to_array(parameter)
            if parameter in self._optimiser.state:
                for key in _ADAM_STATE:
                    adam[key][name] = _to_array(self._optimiser.state[parameter][key])
        return nest(weights=weights, **adam)

    def set_state(self, state: Tensors) -> None:
        """Restore what ``get_state`` returned."""
        for name, parameter in self._parameters.items():
            parameter.data.copy_(torch.tensor(state[f"weights.{name}"]))
        for name in part(state, "step"):
            parameter = self._parameters[name]
            for key in _ADAM_STATE:
                device = "cpu" if key == "step" else parameter.device
                self._optimiser.state[parameter][key] = torch.tensor(state[f"{key}.{name}"], device=device)

    def close(self) -> None:
        """Remove the trainer's temporary folder."""
        self._output_folder.cleanup()


def _without_telemetry(trainer_class: Any) -> Any:
    """Return a subclass that does not report each use to the model hub, as trl's trainers otherwise do."""
    return type(trainer_class.__name__, (trainer_class,), {"_send_telemetry": lambda self: None})


def _to_array(tensor: torch.Tensor) -> np.ndarray:
    return tensor.detach().float().cpu().numpy().copy()
