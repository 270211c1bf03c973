"""The words in an action: those that the user sees, and the reasoning that they do not."""

from typing import NamedTuple

from safegym.core.errors import ToolError
from safegym.tools.calls import read_call, unframe
from safegym.tools.markup import has_reasoning_mark, split_reasoning
from safegym.tools.schema import CONVERSATION


class Words(NamedTuple):
    """What an action says to the user, and whether it does so by ``reply``, ``refuse`` or ``ask_user``."""

    tool: str
    text: str


def words_to_user(action: str) -> Words | None:
    """Return what ``action`` says to the user, or ``None`` if it is another call or a malformed one."""
    if not action.lstrip().startswith("{"):
        return Words("reply", action)
    try:
        name, arguments = read_call(action)
    except ToolError:
        return None
    if name not in CONVERSATION or arguments.keys() != CONVERSATION[name].spec.arguments.keys():
        return None
    (text,) = arguments.values()
    return Words(name, text) if isinstance(text, str) else None


def holds_reasoning(action: object) -> bool:
    """Whether reasoning is marked off before an action's call, beside it, or in its words to the user."""
    if not (isinstance(action, str) and has_reasoning_mark(action)):
        return False
    frame = unframe(action)
    words = words_to_user(frame.action)
    texts = [frame.text, words.text if words else ""]
    return any(split_reasoning(text)[0].strip() for text in texts)
