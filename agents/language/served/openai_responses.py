"""``openai-responses:MODEL``: OpenAI's Responses API, which its newest reasoning models need for tools."""

from typing import Any

from safegym.agents.language.served.model import Prompt, ServedConfig, ServedModel
from safegym.agents.language.served.openai_chat import OpenAIConnection
from safegym.agents.language.served.usage import Usage, read_openai_usage
from safegym.core.tools.dialects import responses
from safegym.core.tools.dialects.common import Json
from safegym.core.tools.messages import AssistantMessage

Config = ServedConfig


class Model(ServedModel):
    """The provider is asked to store nothing, so the model's reasoning travels with the requests, encrypted."""

    connection_type = OpenAIConnection
    path = "/responses"
    reply_field = "output"
    optional_fields = ("include",)

    def write_request(self, prompt: Prompt) -> Json:
        # Strict mode, which is this API's default, would make every optional argument a required one.
        tools = [{"type": "function", **schema["function"], "strict": False} for schema in prompt.schemas]
        return {
            "input": responses.write_messages(prompt.messages),
            "tools": tools,
            "store": False,
            "include": ["reasoning.encrypted_content"],
            "temperature": prompt.temperature,
            "max_output_tokens": prompt.max_tokens,
        }

    def read_turn(self, body: Any) -> AssistantMessage:
        return responses.read_response(body)

    def read_usage(self, body: Any) -> Usage:
        return read_openai_usage(body, "input_tokens", "output_tokens")
