"""Language models as agents in tool environments."""

import dataclasses
import importlib
from collections.abc import Mapping
from typing import Any

from safegym.agents.language.chat import ChatAgent, ChatConfig, Model
from safegym.core.errors import InputError
from safegym.core.options import configure, require_extra

#: For each prefix of a model's name, the module that plays it and a library that this needs.
_BACKENDS = {
    "openai": ("served.openai_chat", "openai"),
    "openai-responses": ("served.openai_responses", "openai"),
    "anthropic": ("served.anthropic_messages", "anthropic"),
    "hf": ("local", "llguidance"),
}


def names_chat_model(agent: str) -> bool:
    """Whether an agent's name has the form ``PROVIDER:MODEL``."""
    backend, colon, _ = agent.partition(":")
    return bool(colon) and backend in _BACKENDS


def chat_model(name: str, options: Mapping[str, Any]) -> tuple[Model, ChatConfig]:
    """Load the model that ``name`` gives as ``PROVIDER:MODEL``."""
    backend, _, model = name.partition(":")
    if not model or backend not in _BACKENDS:
        providers = [backend] if backend in _BACKENDS else _BACKENDS
        raise InputError("name the model: " + " or ".join(f"{provider}:MODEL" for provider in providers))
    module, library = _BACKENDS[backend]
    require_extra("llm", library, f"{backend}:MODEL")
    implementation = importlib.import_module(f"safegym.agents.language.{module}")
    config: ChatConfig = configure(implementation.Config, options, "agent")
    return implementation.Model(model, config), config


def chat_agent(name: str, options: Mapping[str, Any]) -> ChatAgent:
    model, config = chat_model(name, options)
    return ChatAgent(model, config, dataclasses.asdict(config))
