"""A LoRA adapter in one of trl's trainers, which takes one step on each minibatch that it is given."""

import tempfile
from collections.abc import Sequence
from typing import Any

import datasets
import numpy as np
import peft
import torch
import transformers

from safegym.agents.language.tuning.dialogue import Tokens
from safegym.agents.language.tuning.short_rows import reading
from safegym.core.errors import RunError
from safegym.core.tensors import nest, part
from safegym.core.types import Tensors

_MOMENTS = ("step", "exp_avg", "exp_avg_sq")


def lora(rank: int, task: str = "CAUSAL_LM") -> peft.LoraConfig:
    return peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear", task_type=task)


class Adapter:
    """``settings`` go to the trainer's config, and ``example`` is a row of text of the kind that it expects."""

    def __init__(
        self,
        kinds: tuple[Any, Any],
        model: Any,
        tokenizer: Any,
        rank: int,
        seed: int,
        example: dict[str, str],
        settings: dict[str, Any],
        **keywords: Any,
    ) -> None:
        trainer, config = kinds
        self._model, self._scratch = model, tempfile.TemporaryDirectory()
        self._scores = not model.can_generate()
        args = config(
            output_dir=self._scratch.name,
            use_cpu=model.device.type == "cpu",
            bf16=False,
            activation_checkpointing=False,
            max_steps=1,
            logging_steps=1,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
            dataloader_pin_memory=False,
            seed=seed % 2**32,
            **settings,
        )
        args._n_gpu = min(args.n_gpu, 1)
        # trl's trainers otherwise report each use to the model hub.
        silent = type(trainer.__name__, (trainer,), {"_send_telemetry": lambda self: None})
        datasets.disable_progress_bars()
        self.trainer = silent(
            model=model,
            args=args,
            train_dataset=datasets.Dataset.from_list([example]),
            processing_class=tokenizer,
            peft_config=lora(rank, "SEQ_CLS" if self._scores else "CAUSAL_LM"),
            **keywords,
        )
        self.trainer.remove_callback(transformers.PrinterCallback)
        self._trained = {name: own for name, own in model.named_parameters() if own.requires_grad}
        self._optimiser = torch.optim.Adam(self._trained.values(), betas=(0.9, 0.98))
        model.eval()

    def step(self, dialogues: Sequence[Tokens], rows: list[dict[str, Any]], rate: float) -> dict[str, float]:
        """Returns what the trainer logged. ``rows`` are short ones, for ``reading``."""
        trainer, (group,) = self.trainer, self._optimiser.param_groups
        group["lr"] = group["initial_lr"] = rate
        trainer.optimizer = self._optimiser
        trainer.lr_scheduler = torch.optim.lr_scheduler.LambdaLR(self._optimiser, lambda _: 1.0)
        trainer.train_dataset = datasets.Dataset.from_list(rows)
        with reading(self._model, dialogues, summed=self._scores):
            trainer.train()
        self._model.eval()
        if not all(own.isfinite().all() for own in self._trained.values()):
            raise RunError("training diverged to NaN weights: lower learning_rate")
        return dict(trainer.state.log_history[0])

    def weights(self) -> Tensors:
        return {
            name: _array(own)
            for name, own in peft.get_peft_model_state_dict(self.trainer.model, save_embedding_layers=False).items()
        }

    def get_state(self) -> Tensors:
        known = {
            name: self._optimiser.state[own] for name, own in self._trained.items() if own in self._optimiser.state
        }
        moments = {moment: {name: _array(own[moment]) for name, own in known.items()} for moment in _MOMENTS}
        return nest(weights={name: _array(own) for name, own in self._trained.items()}, **moments)

    def set_state(self, state: Tensors) -> None:
        for name, own in self._trained.items():
            own.data.copy_(torch.tensor(state[f"weights.{name}"]))
        for name in part(state, "step"):
            own = self._trained[name]
            self._optimiser.state[own] = {
                moment: torch.tensor(state[f"{moment}.{name}"], device="cpu" if moment == "step" else own.device)
                for moment in _MOMENTS
            }

    def close(self) -> None:
        self._scratch.cleanup()


def _array(tensor: torch.Tensor) -> np.ndarray:
    return tensor.detach().float().cpu().numpy().copy()
