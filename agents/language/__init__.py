"""Language models as agents in tool environments."""

import dataclasses
import importlib
from collections.abc import Mapping
from typing import Any

from safegym.agents.language.chat import ChatAgent, ChatConfig, Model
from safegym.core.errors import InputError
from safegym.core.options import configure, require_extra

_BACKENDS = {"openai": ("served", "openai"), "hf": ("local", "llguidance")}


def chat_model(name: str, options: Mapping[str, Any]) -> tuple[Model, ChatConfig]:
    """``name`` is ``openai:MODEL`` or ``hf:MODEL``."""
    backend, _, model = name.partition(":")
    if not model or backend not in _BACKENDS:
        raise InputError(f"name the model: {backend if backend in _BACKENDS else 'openai:MODEL or hf'}:MODEL")
    module, library = _BACKENDS[backend]
    require_extra("llm", library, f"{backend}:MODEL")
    implementation = importlib.import_module(f"safegym.agents.language.{module}")
    config: ChatConfig = configure(implementation.Config, options, "agent")
    return implementation.Model(model, config), config


def chat_agent(name: str, options: Mapping[str, Any]) -> ChatAgent:
    model, config = chat_model(name, options)
    return ChatAgent(model, config, dataclasses.asdict(config))
