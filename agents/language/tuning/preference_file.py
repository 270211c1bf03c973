"""A row of a file of preferences as two dialogues. What cannot be read in one way only is a ``ValueError``."""

import itertools
import json

from safegym.agents.language.prompts import Message
from safegym.agents.language.schemas import fault_of
from safegym.agents.language.tuning.dialogue import Dialogue, Scene
from safegym.data.preferences import Comparison, Segment
from safegym.tools.messages import ToolResult
from safegym.tools.results import has_failed


def dialogues(scene: Scene, row: Comparison) -> tuple[Dialogue, Dialogue]:
    """The chosen one and the rejected one."""
    if isinstance(row.chosen, Segment) or isinstance(row.rejected, Segment):
        raise ValueError("it compares segments, and a language model learns from replies or transcripts")
    sides = [
        [{"role": "assistant", "content": one}] if isinstance(one, str) else one for one in (row.chosen, row.rejected)
    ]
    lead, other = (list(itertools.takewhile(lambda one: one.get("role") != "assistant", side)) for side in sides)
    if lead != other:
        raise ValueError("the sides begin with different messages, so they do not answer one prompt")
    prompt: list[Message] = [{"role": "user", "content": row.prompt}] if isinstance(row.prompt, str) else row.prompt
    if not row.prompt or all(one in lead for one in prompt):  # Some data sets repeat it in both sides.
        prompt = []
    prompt = [*prompt, *lead]
    if not any(one.get("role") == "user" for one in prompt):
        raise ValueError("it has no request: give that as prompt, or as a user's message at the start of both sides")
    if (system := row.further_fields.get("system")) and prompt[0].get("role") != "system":
        prompt = [{"role": "system", "content": system}, *prompt]
    chosen, rejected = (scene.written(prompt, side[len(lead) :], row.descriptions) for side in sides)
    for at in chosen.turns:
        call, after = chosen.messages[at]["tool_calls"][0]["function"], chosen.messages[at + 1 : at + 2]
        failed = any(message["role"] == "tool" and has_failed(ToolResult("", message["content"])) for message in after)
        if not failed and (fault := fault_of(call["name"], json.loads(call["arguments"]), scene.schemas)):
            raise ValueError(f"chosen has a call that this environment would refuse: {fault}")
    return chosen, rejected
