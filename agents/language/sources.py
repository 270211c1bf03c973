"""The agent sources for chat models. Each imports its provider's library only when a model is loaded."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from safegym.agents.language.chat import ChatAgent, ChatConfig, ChatModel
from safegym.core import registry
from safegym.core.errors import InputError
from safegym.core.options import configure, require_extra
from safegym.rollout.agent_sources import AgentSource, has_source, sourced_model


@dataclass(frozen=True)
class ChatBackend:
    """Loads the chat models of one provider.

    Attributes:
        prefix: The prefix under which it is registered, for messages.
        model_class: ``module:Class`` within this package. The class is built from a name and one of its ``Config``.
        library: A library that the module needs.
        critic_defaults: The options that make a model answer with a valid call, as a critic must.
    """

    prefix: str
    model_class: str
    library: str
    critic_defaults: Mapping[str, Any] = field(default_factory=dict)

    def __call__(self, model_name: str, /, **options: Any) -> ChatAgent:
        """Return an agent that plays tool episodes with the model."""
        model, config = self.load_model(model_name, options)
        return ChatAgent(model, config, dataclasses.asdict(config))

    def load_model(self, model_name: str, options: Mapping[str, Any]) -> tuple[ChatModel, ChatConfig]:
        """Return the bare model, and its options once they have been checked."""
        require_extra("llm", self.library, f"{self.prefix}:MODEL")
        model_class = registry.import_object(f"safegym.agents.language.{self.model_class}")
        config: ChatConfig = configure(model_class.Config, options, "agent")
        return model_class(model_name, config), config


OPENAI = AgentSource(ChatBackend("openai", "served.openai_chat:OpenAIChatModel", "openai"), known_by="name")
OPENAI_RESPONSES = AgentSource(
    ChatBackend("openai-responses", "served.openai_responses:OpenAIResponsesModel", "openai"), known_by="name"
)
ANTHROPIC = AgentSource(
    ChatBackend("anthropic", "served.anthropic_messages:AnthropicModel", "anthropic"), known_by="name"
)
HUGGING_FACE = AgentSource(ChatBackend("hf", "local:LocalModel", "llguidance", {"form": "prompt"}), known_by="files")


def load_critic(name: str, options: Mapping[str, Any]) -> ChatModel:
    """Return the bare chat model that ``name`` gives as ``PREFIX:MODEL``, set up to answer with valid calls."""
    if has_source(name):
        sourced = sourced_model(name)
        backend = sourced.source.load
        if isinstance(backend, ChatBackend):
            model, _ = backend.load_model(sourced.model, {**backend.critic_defaults, **options})
            return model
    raise InputError("name the model: " + " or ".join(f"{prefix}:MODEL" for prefix in _chat_prefixes()))


def _chat_prefixes() -> list[str]:
    """Return the prefixes of the sources above. Those of other packages give agents, and no bare models."""
    prefixes = registry.names("sources")
    return [prefix for prefix in prefixes if str(registry.target_of("sources", prefix)).startswith(f"{__name__}:")]
