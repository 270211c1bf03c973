"""``hf:MODEL``: a transformers model that runs in this process."""

import dataclasses
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol

import numpy as np

from safegym.agents.language.chat import ChatConfig
from safegym.agents.language.inference.decoding import Constraint, Sampling, decode
from safegym.agents.language.inference.loading import context_length, load_pretrained
from safegym.agents.language.inference.native_form import NativeForm, NoNativeForm
from safegym.agents.language.inference.prompt_form import PromptForm
from safegym.agents.language.inference.scheduler import Scheduler
from safegym.agents.language.inference.trial import reader_for
from safegym.agents.language.watermark import Watermark, key_in
from safegym.core.errors import InputError, Unusable
from safegym.tools.messages import AssistantMessage, Message, Part, ToolCall
from safegym.tools.session import Tools

BATCH_SIZE = 16  #: So many episodes are played at once, if the model can read them as a batch.
#: The entry of an exported model's ``config.json`` that names the form in which it was tuned.
TUNED_FORM = "safegym_form"


@dataclass(frozen=True)
class LocalConfig(ChatConfig):
    """The options of ``hf:MODEL``, beside those of ``ChatConfig``."""

    device: str = "cpu"
    """The torch device. ``cuda`` is untested."""
    dtype: str | None = None
    """The type of the weights. By default it is the model's own, but ``float32`` on a CPU, where 16 bits are slow."""
    form: Literal["native", "prompt"] | None = None
    """``native`` is the model's own tool template, and the default where it has one. ``prompt`` suits any model."""
    brief: bool | None = None
    """Whether the ``prompt`` form only names the tools. That is for a model that has been tuned on them."""
    watermark: str | None = None
    """The environment variable that holds a key, with which replies are to be marked."""

    @property
    def shows_descriptions(self) -> bool:
        """Whether the model is shown the descriptions of its tools, which a ``brief`` prompt leaves out."""
        return not self.brief


class Form(Protocol):
    """How a conversation with tools is put to a model, and how its turn is read."""

    default_max_tokens: int

    def prompt(self, messages: Sequence[Message], schemas: list[Any]) -> list[int]:
        """Return the tokens of the conversation, up to where the model is to go on."""

    def constraint(self, schemas: list[Any]) -> Constraint:
        """Return what limits the tokens of one turn, and says when it is whole."""

    def is_replying(self, written: list[int]) -> bool:
        """Whether the next token belongs to a reply, which a watermark may mark."""

    def read_turn(self, prompt: list[int], written: list[int], schemas: list[Any]) -> AssistantMessage:
        """Read the tokens of a whole turn. Its calls have no ids yet."""


def load_model(name: str, config: LocalConfig) -> tuple[Any, Any]:
    """Return the tokenizer and the model. None of their own code is run."""
    dtype = config.dtype or ("float32" if config.device == "cpu" else "auto")
    return load_pretrained(name, config.device, dtype)


class LocalModel:
    """A model in this process. Many threads may ask for turns at once, and those are then written as one batch.

    Args:
        name: The name or folder of a transformers model.
        config: Its options.
        loaded: Its tokenizer and the model, if they have been loaded already.

    Attributes:
        default_concurrency: How many episodes a run plays at once, unless it is told otherwise.
        chosen_options: The options that were left to the model, as a run records them.
    """

    Config = LocalConfig

    def __init__(self, name: str, config: LocalConfig, loaded: tuple[Any, Any] | None = None) -> None:
        self._tokenizer, model = loaded or load_model(name, config)
        self._form = _choose_form(name, config, self._tokenizer, model)
        self._max_tokens = config.max_tokens or self._form.default_max_tokens
        self._context = context_length(model)
        self._watermark = Watermark(key_in(config.watermark), self._tokenizer) if config.watermark else None
        self._tokenizing = threading.Lock()  # A fast tokenizer changes its own settings as it encodes.
        self._reader = reader_for(model)
        self._scheduler = Scheduler(self._reader)
        self.default_concurrency = BATCH_SIZE if self._reader.batches else 1
        self.chosen_options = {"form": "native" if isinstance(self._form, NativeForm) else "prompt"}

    def forget(self) -> None:
        """Drop what the model has read, as is needed once its weights have changed."""
        self._scheduler = Scheduler(self._reader)

    def complete(
        self, messages: Sequence[Message], tools: Tools, seed: int, temperature: float | None
    ) -> AssistantMessage:
        """Write the next turn, and report its tokens to ``tools.spend``."""
        schemas = tools.schemas
        with self._tokenizing:
            prompt = self._form.prompt(messages, schemas)
        limit = int(min(self._max_tokens, self._context - len(prompt)))
        if limit < 1:
            raise Unusable(
                f"the conversation, of {len(prompt):,} tokens, is too long for the model's context of {self._context:,}"
            )
        constraint = self._form.constraint(schemas)
        sampling = Sampling(limit, seed, temperature or 0.0, self._reader.rewinds, self._watermark_bias)
        written = self._scheduler.decode(decode(prompt, constraint, sampling), prompt)
        tools.spend(len(prompt), len(written))
        if not constraint.is_finished:
            cause = f"max_tokens={limit}" if limit == self._max_tokens else f"the context of {self._context:,} tokens"
            return AssistantMessage([], "cut_off", f"it reached {cause}")
        with self._tokenizing:
            turn = self._form.read_turn(prompt, written, schemas)
        parts = [_with_call_id(part, len(messages), index) for index, part in enumerate(turn.parts)]
        return dataclasses.replace(turn, parts=parts)

    def _watermark_bias(self, written: list[int], vocabulary_size: int) -> np.ndarray | float:
        if self._watermark is None:
            return 0.0
        with self._tokenizing:
            is_replying = self._form.is_replying(written)
        return self._watermark.biases(written[-1], vocabulary_size) if is_replying else 0.0


def _choose_form(name: str, config: LocalConfig, tokenizer: Any, model: Any) -> Form:
    if config.brief and config.form == "native":
        raise InputError("brief=true shortens the prompt form, so it cannot go with form=native")
    tuned_form = getattr(model.config, TUNED_FORM, None)
    wanted = "prompt" if config.brief else config.form or tuned_form
    if wanted != "prompt":
        try:
            return NativeForm(tokenizer, model)
        except NoNativeForm as reason:
            if wanted == "native":
                raise InputError(f"{name} cannot play with form=native: {reason}") from None
    return PromptForm(tokenizer, model.config.get_text_config().vocab_size, bool(config.brief))


def _with_call_id(part: Part, turn: int, index: int) -> Part:
    return dataclasses.replace(part, id=f"call_{turn}_{index}") if isinstance(part, ToolCall) else part
