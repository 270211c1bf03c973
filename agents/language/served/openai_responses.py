"""``openai-responses:MODEL``: OpenAI's Responses API, which its newest reasoning models need for tools."""

from safegym.agents.language.served.model import Prompt, ServedModel
from safegym.agents.language.served.openai_chat import OpenAIConnection
from safegym.tools.dialects.apis import RESPONSES
from safegym.tools.dialects.common import Json


class OpenAIResponsesModel(ServedModel):
    """The provider is asked to store nothing, so the model's reasoning travels with the requests, encrypted."""

    connection_type = OpenAIConnection
    path = "/responses"
    api = RESPONSES
    optional_fields = ("include",)

    def write_request(self, prompt: Prompt) -> Json:
        return {
            "input": self.api.write_messages(prompt.messages),
            "tools": self.api.write_tools(prompt.schemas),
            "store": False,
            "include": ["reasoning.encrypted_content"],
            "temperature": prompt.temperature,
            "max_output_tokens": prompt.max_tokens,
        }
