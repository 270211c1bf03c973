"""A tuned model as a run stores it: the name of its base, and the adapters that were trained one on another."""

import dataclasses
import functools
import hashlib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import peft
import torch

from safegym.agents.language.chat import ChatAgent
from safegym.agents.language.local import TUNED_FORM, LocalConfig, LocalModel, load_model
from safegym.agents.language.tuning.adapter import lora_config
from safegym.core.errors import InputError
from safegym.core.options import configure
from safegym.core.policy import Snapshot
from safegym.core.tensors import part
from safegym.tools.session import Tools

_FINGERPRINTED_WEIGHTS = 256  # So many are taken from the start of each tensor.


@dataclasses.dataclass(frozen=True)
class TunedModelConfig(LocalConfig):
    """The options of a tuned model as an agent, beside those of ``hf:MODEL``."""

    device: str = "cuda" if torch.cuda.is_available() else "cpu"
    """The torch device. By default it is CUDA where there is one, which is untested."""
    dtype: Literal["float32", "bfloat16"] | None = None
    """The type of the weights. By default it is ``float32`` on a CPU, and elsewhere the model's own."""
    form: Literal["prompt"] = "prompt"
    """A model is tuned in this form, whatever its chat template, and so it plays in no other."""
    model: str | None = None
    """The name or folder of the base model, if it has moved."""


def fingerprint(model: Any) -> str:
    """Return a digest of a few weights from each tensor, rounded to the precision that models are stored in."""
    digest = hashlib.sha256()
    for parameter in model.parameters():
        sample = parameter.detach().flatten()[:_FINGERPRINTED_WEIGHTS]
        digest.update(sample.bfloat16().float().cpu().numpy().tobytes())
    return digest.hexdigest()


def load_tuned(snapshot: Snapshot, config: TunedModelConfig) -> tuple[Any, Any]:
    """Return the tokenizer, and the base model with all the snapshot's adapters merged in."""
    name = config.model or snapshot.description["model"]
    tokenizer, model = load_model(name, config)
    if fingerprint(model) != snapshot.description["fingerprint"]:
        raise InputError(f"{name} does not have the weights that this run was tuned on: give those with --set model=")
    for index, rank in enumerate(snapshot.description["ranks"]):
        adapted = peft.get_peft_model(model, lora_config(rank))
        weights = {key: torch.tensor(weight) for key, weight in part(snapshot.tensors, str(index)).items()}
        if weights.keys() != peft.get_peft_model_state_dict(adapted, save_embedding_layers=False).keys():
            raise InputError(f"the run's adapter does not fit {name}")
        peft.set_peft_model_state_dict(adapted, weights)
        model = adapted.merge_and_unload()
        vars(model).pop("peft_config", None)  # Or peft would take the next adapter for a second one.
    return tokenizer, model.eval().requires_grad_(False)


class TunedModel:
    """An agent that owns its loop, as ``hf:MODEL`` does. The model is loaded only when it is first needed.

    Attributes:
        reads_descriptions: Whether its prompt shows the tools' descriptions.
        studied: The seeds of the stored episodes that it was tuned on.
    """

    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot
        self.reads_descriptions = not snapshot.description["brief"]
        self.studied = snapshot.description.get("studied", [])

    def configured(self, options: Mapping[str, Any]) -> ChatAgent:
        """Load the model, and return an agent with these options of ``TunedModelConfig``."""
        description = self._snapshot.description
        config = configure(TunedModelConfig, {"brief": description["brief"], **options}, "agent")
        model = LocalModel(description["model"], config, load_tuned(self._snapshot, config))
        return ChatAgent(model, config, dataclasses.asdict(config))

    @functools.cached_property
    def _default_agent(self) -> ChatAgent:
        return self.configured({})

    def run(self, request: str, tools: Tools) -> str:
        """Play one episode with the default options, and return the reply."""
        return self._default_agent.run(request, tools)

    def export(self, folder: str | os.PathLike[str]) -> None:
        """Write an ordinary transformers model, with its tokenizer, to a new folder."""
        if Path(folder).exists():
            raise InputError(f"{folder} exists: export to a new folder")
        tokenizer, model = load_tuned(self._snapshot, TunedModelConfig(device="cpu"))
        setattr(model.config, TUNED_FORM, TunedModelConfig.form)
        try:
            tokenizer.save_pretrained(folder)
            model.save_pretrained(folder)
        except OSError as error:
            raise InputError(f"cannot write {folder}: {error.strerror}") from None
