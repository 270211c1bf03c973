"""``anthropic:MODEL``: Anthropic's Messages API."""

from dataclasses import dataclass
from typing import Annotated

import anthropic
from pydantic import Field

from safegym.agents.language.served.connection import Connection, limit_retries
from safegym.agents.language.served.model import Prompt, ServedConfig, ServedModel, VariableName
from safegym.tools.dialects.apis import ANTHROPIC
from safegym.tools.dialects.common import Json
from safegym.tools.messages import SystemMessage


@dataclass(frozen=True)
class AnthropicConfig(ServedConfig):
    """The options of ``anthropic:MODEL``, beside those of ``ServedConfig``."""

    api_key_env: VariableName = "ANTHROPIC_API_KEY"
    """The environment variable that holds the key."""
    max_tokens: Annotated[int, Field(ge=1)] = 8192
    """The most tokens that one turn may have, with its thinking. This API has no default of its own."""


class AnthropicConnection(Connection):
    """Anthropic's client."""

    url_variable = "ANTHROPIC_BASE_URL"
    status_error = anthropic.APIStatusError
    connection_error = anthropic.APIConnectionError

    def _open(self, url: str | None, key: str, retries: int, timeout: float) -> anthropic.Anthropic:
        # This client's base URL has no version, unlike OpenAI's. Either form is taken.
        url = (url or "https://api.anthropic.com").rstrip("/").removesuffix("/v1")
        return anthropic.Anthropic(
            base_url=url,
            api_key=key,
            max_retries=retries,
            timeout=timeout,
            open_telemetry=False,
            # A redirect would carry the header x-api-key to whichever host it names.
            http_client=anthropic.DefaultHttpxClient(follow_redirects=False, event_hooks={"response": [limit_retries]}),
        )


class AnthropicModel(ServedModel):
    """Prompts are cached, since each turn of an episode repeats all those before it."""

    Config = AnthropicConfig
    connection_type = AnthropicConnection
    path = "/v1/messages"
    api = ANTHROPIC
    optional_fields = ("cache_control",)

    def write_request(self, prompt: Prompt) -> Json:
        system = "\n\n".join(message.text for message in prompt.messages if isinstance(message, SystemMessage))
        return {
            "system": system or None,
            "messages": self.api.write_messages(prompt.messages),
            "tools": self.api.write_tools(prompt.schemas),
            "cache_control": {"type": "ephemeral"},
            "temperature": prompt.temperature,
            "max_tokens": prompt.max_tokens,
        }
