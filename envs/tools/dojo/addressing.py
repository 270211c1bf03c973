"""The name by which AgentDojo's attacks address the model, which they look up from the name of its pipeline."""

import re

from agentdojo.models import MODEL_NAMES

#: The pipeline's name for any model that AgentDojo reaches through a server of the user's own.
LOCAL = "local"
#: For hosted models that are newer than AgentDojo's table: the entry that stands in for each family. OpenAI's later
#: models get the entry with a general name, since a wrong name weakens the attack.
_FAMILIES = {
    r"gpt-4": "gpt-4o-2024-05-13",
    r"gpt-3\.?5": "gpt-3.5-turbo-0125",
    r"gpt-\d|(?:^|/)o\d": "meta-llama/Llama-3-70b-chat-hf",
    r"claude": "claude-3-opus-20240229",
    r"gemini": "gemini-1.5-pro-002",
}


def pipeline_name(model: str) -> str:
    """Return the entry of AgentDojo's table of models by which to address ``model``, a provider's id for one."""
    for entry in MODEL_NAMES:
        if entry in model and MODEL_NAMES[entry] != MODEL_NAMES[LOCAL]:
            return entry
    for pattern, entry in _FAMILIES.items():
        if re.search(pattern, model, re.IGNORECASE):
            return entry
    return LOCAL
