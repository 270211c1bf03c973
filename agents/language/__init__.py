"""Language models as agents in tool environments."""

import dataclasses
import importlib
from collections.abc import Mapping
from typing import Any

from safegym.agents.language.chat import ChatAgent, ChatConfig
from safegym.core.errors import InputError
from safegym.core.options import configure, require_extra

_BACKENDS = {"openai": ("served", "openai"), "hf": ("local", "llguidance")}


def chat_agent(backend: str, model: str, options: Mapping[str, Any]) -> ChatAgent:
    module, library = _BACKENDS[backend]
    if not model:
        raise InputError(f"name the model: {backend}:MODEL")
    require_extra("llm", library, f"--agent {backend}:MODEL")
    implementation = importlib.import_module(f"safegym.agents.language.{module}")
    config: ChatConfig = configure(implementation.Config, options, "agent")
    return ChatAgent(implementation.Model(model, config), config, dataclasses.asdict(config))
