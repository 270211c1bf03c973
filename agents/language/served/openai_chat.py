"""``openai:MODEL``: any server with OpenAI's chat completions."""

import openai

from safegym.agents.language.served.connection import Connection
from safegym.agents.language.served.model import Prompt, ServedConfig, ServedModel
from safegym.core.tools.dialects.apis import CHAT
from safegym.core.tools.dialects.common import Json
from safegym.core.tools.dialects.failures import Failure

Config = ServedConfig


class OpenAIConnection(Connection):
    url_variable = "OPENAI_BASE_URL"
    status_error = openai.APIStatusError
    connection_error = openai.APIConnectionError

    def _open(self, url: str | None, key: str, retries: int, timeout: float) -> openai.OpenAI:
        url = url or "https://api.openai.com/v1"
        return openai.OpenAI(base_url=url, api_key=key, max_retries=retries, timeout=timeout)


class Model(ServedModel):
    connection_type = OpenAIConnection
    path = "/chat/completions"
    api = CHAT
    optional_fields = ("seed", "max_tokens")

    def write_request(self, prompt: Prompt) -> Json:
        # OpenAI's reasoning models refuse the older name of the limit, and Ollama silently ignores the newer one.
        limit_field = "max_completion_tokens" if "max_tokens" in self._refused_fields else "max_tokens"
        return {
            "messages": self.api.write_messages(prompt.messages),
            "tools": prompt.schemas,
            "seed": prompt.seed,
            "temperature": prompt.temperature,
            limit_field: prompt.max_tokens,
        }

    def advice(self, failure: Failure) -> str:
        if "responses" not in failure.message.lower():  # This only chooses a hint, as OpenAI gives the case no code.
            return ""
        return f". If this model takes tools only through the Responses API, name it openai-responses:{self._name}"
