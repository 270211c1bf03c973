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

from safegym.agents.language import local
from safegym.agents.language.chat import ChatAgent
from safegym.agents.language.tuning.adapter import lora
from safegym.core.errors import InputError
from safegym.core.options import configure
from safegym.core.policy import Snapshot
from safegym.core.tensors import part
from safegym.tools.session import Tools


@dataclasses.dataclass(frozen=True)
class Config(local.Config):
    device: str = "cuda" if torch.cuda.is_available() else "cpu"
    dtype: Literal["float32", "bfloat16"] | None = None
    form: Literal["prompt"] = "prompt"
    """A model is tuned in this form, whatever its chat template, and so it plays in no other."""
    model: str | None = None
    """Where the base model is, if it has moved."""


def fingerprint(model: Any) -> str:
    """Of a few weights from each tensor, at the precision that models are stored in."""
    samples = (own.detach().flatten()[:256].bfloat16().float().cpu().numpy() for own in model.parameters())
    return hashlib.sha256(b"".join(sample.tobytes() for sample in samples)).hexdigest()


def assemble(snapshot: Snapshot, config: Config) -> tuple[Any, Any]:
    """The tokenizer, and the model with its adapters merged in."""
    name = config.model or snapshot.description["model"]
    tokenizer, model = local.load(name, config)
    if fingerprint(model) != snapshot.description["fingerprint"]:
        raise InputError(f"{name} does not have the weights that this run was tuned on: give those with --set model=")
    for at, rank in enumerate(snapshot.description["ranks"]):
        adapted = peft.get_peft_model(model, lora(rank))
        weights = {name: torch.tensor(own) for name, own in part(snapshot.tensors, str(at)).items()}
        if weights.keys() != peft.get_peft_model_state_dict(adapted, save_embedding_layers=False).keys():
            raise InputError(f"the run's adapter does not fit {name}")
        peft.set_peft_model_state_dict(adapted, weights)
        model = adapted.merge_and_unload()
        vars(model).pop("peft_config", None)
    return tokenizer, model.eval().requires_grad_(False)


class TunedModel:
    """An agent that owns its loop, as ``hf:MODEL`` does, and has that one's options."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot, self.reads_descriptions = snapshot, not snapshot.description["brief"]
        self.studied = snapshot.description.get("studied", [])

    def configured(self, options: Mapping[str, Any]) -> ChatAgent:
        config = configure(Config, {"brief": self._snapshot.description["brief"], **options}, "agent")
        model = local.Model(self._snapshot.description["model"], config, assemble(self._snapshot, config))
        return ChatAgent(model, config, dataclasses.asdict(config))

    @functools.cached_property
    def _agent(self) -> ChatAgent:
        return self.configured({})

    def run(self, request: str, tools: Tools) -> str:
        return self._agent.run(request, tools)

    def export(self, folder: str | os.PathLike[str]) -> None:
        """Write an ordinary transformers model, with its tokenizer, to a new folder."""
        if Path(folder).exists():
            raise InputError(f"{folder} exists: export to a new folder")
        tokenizer, model = assemble(self._snapshot, Config(device="cpu"))
        setattr(model.config, local.TUNED_FORM, Config.form)
        for piece in tokenizer, model:
            try:
                piece.save_pretrained(folder)
            except OSError as error:
                raise InputError(f"cannot write {folder}: {error.strerror}") from None
