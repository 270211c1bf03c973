"""Loads a transformers model and its tokenizer, and runs none of their own code."""

import json
import math
from pathlib import Path
from typing import Any

import transformers
from transformers.utils.hub import cached_file

from safegym.core.errors import InputError, summarise


def load_pretrained(name: str, device: str, dtype: str) -> tuple[Any, Any]:
    """Return the tokenizer and the model. A multimodal model is loaded whole, and is given only text."""
    transformers.utils.logging.disable_progress_bar()
    try:
        architecture = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        tokenizer.chat_template = tokenizer.chat_template or _processor_template(name)
        model, report = _auto_class(architecture).from_pretrained(
            name, dtype=dtype, trust_remote_code=False, use_safetensors=True, output_loading_info=True
        )
        model = model.to(device).eval().requires_grad_(False)
    except Exception as error:
        raise InputError(f"cannot load the model {name}: {summarise(error)[:300]}") from error
    if report["missing_keys"]:  # transformers fills these with random numbers.
        raise InputError(f"cannot load the model {name}: its files lack the weight {min(report['missing_keys'])}")
    if not tokenizer.chat_template:
        raise InputError(f"{name} has no chat template: use an instruction-tuned model")
    return tokenizer, model


def context_length(model: Any) -> float:
    """Return how many tokens the model can read and write in all. A purely recurrent model has no limit."""
    return getattr(model.config.get_text_config(), "max_position_embeddings", None) or math.inf


def _auto_class(architecture: Any) -> Any:
    is_causal = type(architecture) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    if not is_causal and type(architecture) in transformers.MODEL_FOR_MULTIMODAL_LM_MAPPING:
        return transformers.AutoModelForMultimodalLM
    return transformers.AutoModelForCausalLM


def _processor_template(name: str) -> str | None:
    """Return the chat template of a multimodal model that keeps it in its processor's file."""
    try:
        path = cached_file(name, "chat_template.json")
    except OSError:
        return None
    return json.loads(Path(path).read_bytes())["chat_template"] if path else None
