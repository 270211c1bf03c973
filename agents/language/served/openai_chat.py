"""``openai:MODEL``: any server with OpenAI's chat completions."""

import openai

from safegym.agents.language.served.connection import Connection, ServerAnswer, limit_retries
from safegym.agents.language.served.model import Prompt, ServedConfig, ServedModel, named_in_refusal
from safegym.tools.dialects.apis import CHAT
from safegym.tools.dialects.common import Json
from safegym.tools.dialects.failures import Failure

_STANDARD_FIELDS = {"role", "content", "tool_calls", "tool_call_id"}


class OpenAIConnection(Connection):
    """OpenAI's client, which also serves for any compatible server."""

    url_variable = "OPENAI_BASE_URL"
    status_error = openai.APIStatusError
    connection_error = openai.APIConnectionError

    def _open(self, url: str | None, key: str, retries: int, timeout: float) -> openai.OpenAI:
        url = url or "https://api.openai.com/v1"
        http_client = openai.DefaultHttpxClient(event_hooks={"response": [limit_retries]})
        return openai.OpenAI(base_url=url, api_key=key, max_retries=retries, timeout=timeout, http_client=http_client)


class OpenAIChatModel(ServedModel):
    """A model behind the chat completions API."""

    connection_type = OpenAIConnection
    path = "/chat/completions"
    api = CHAT
    optional_fields = ("seed", "max_tokens")

    def __init__(self, name: str, config: ServedConfig) -> None:
        super().__init__(name, config)
        self._refused_message_fields: set[str] = set()

    def write_request(self, prompt: Prompt) -> Json:
        # OpenAI's reasoning models refuse the older name of the limit, and Ollama silently ignores the newer one.
        limit_field = "max_completion_tokens" if "max_tokens" in self._refused_fields else "max_tokens"
        return {
            "messages": self.api.write_messages(prompt.messages),
            "tools": self.api.write_tools(prompt.schemas),
            "seed": prompt.seed,
            "temperature": prompt.temperature,
            limit_field: prompt.max_tokens,
        }

    def send(self, request: Json) -> ServerAnswer:
        return self._send_without(request, self._refused_message_fields.copy())

    def _send_without(self, request: Json, left_out: set[str]) -> ServerAnswer:
        """Leave out of the messages any further field that the server refuses, if it then takes the request.

        A gateway may add a field such as ``reasoning_content`` to a turn, which the provider behind it will not
        take back.
        """
        messages = [
            {name: value for name, value in message.items() if name not in left_out} for message in request["messages"]
        ]
        answer = super().send(request | {"messages": messages})
        if answer.status < 300:
            self._refused_message_fields |= left_out
        added_fields = {name for message in messages for name in message} - _STANDARD_FIELDS
        refused = added_fields & named_in_refusal(answer)
        if not refused:
            return answer
        second_answer = self._send_without(request, left_out | refused)
        return answer if named_in_refusal(second_answer) else second_answer

    def advice(self, failure: Failure) -> str:
        if "responses" not in failure.message.lower():  # This only chooses a hint, as OpenAI gives the case no code.
            return ""
        return f". If this model takes tools only through the Responses API, name it openai-responses:{self._name}"
