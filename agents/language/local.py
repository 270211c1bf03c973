"""``hf:MODEL``: a local transformers model, whose decoding is held to valid calls."""

import json
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import llguidance
import llguidance.hf
import numpy as np
import torch
import transformers

from safegym.agents.language.chat import ChatConfig, Unusable
from safegym.agents.language.prefix import Prefix
from safegym.agents.language.prompts import plain, rendered
from safegym.agents.language.schemas import bounded
from safegym.agents.language.watermark import Watermark, key_in
from safegym.core.errors import InputError, summarise
from safegym.core.tools.dialects.chat import write_messages
from safegym.core.tools.messages import AssistantMessage, Message, ToolCall
from safegym.core.tools.session import Tools

MAX_TOKENS = 256
_MATCHED, _GUESSED = 3, 15
_REPLY = '{"name": "reply"'
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": ", "lenient": True}


@dataclass(frozen=True)
class Config(ChatConfig):
    device: str = "cpu"
    """``cuda`` is untested."""
    dtype: str | None = None
    """By default ``float32`` on a CPU, as most are far slower at 16 bits, and elsewhere the model's own."""
    brief: bool | None = None
    """Whether the prompt only names the tools. That is for a model that has been tuned on them."""
    watermark: str | None = None
    """The environment variable that holds a key, with which replies are to be marked."""


def load(name: str, config: Config) -> tuple[Any, Any]:
    """The tokenizer and the model. None of their own code is run."""
    dtype = config.dtype or ("float32" if config.device == "cpu" else "auto")
    transformers.utils.logging.disable_progress_bar()
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        model: Any = transformers.AutoModelForCausalLM.from_pretrained(
            name, dtype=dtype, trust_remote_code=False, use_safetensors=True
        )
        model = model.to(config.device).eval().requires_grad_(False)
    except Exception as error:
        raise InputError(f"cannot load the model {name}: {summarise(error)[:300]}") from error
    if not tokenizer.chat_template:
        raise InputError(f"{name} has no chat template: use an instruction-tuned model")
    return tokenizer, model


class Model:
    def __init__(self, name: str, config: Config, loaded: tuple[Any, Any] | None = None) -> None:
        self._tokenizer, self._model = loaded or load(name, config)
        self._vocabulary = llguidance.hf.from_tokenizer(self._tokenizer, n_vocab=self._model.config.vocab_size)
        self._most, self._lock, self._prefix = config.max_tokens or MAX_TOKENS, threading.Lock(), Prefix()
        self._brief = bool(config.brief)
        self._watermark = Watermark(key_in(config.watermark), self._tokenizer) if config.watermark else None

    def forget(self) -> None:
        """Once the weights have changed."""
        self._prefix = Prefix()

    def complete(
        self, messages: Sequence[Message], tools: Tools, seed: int, temperature: float | None
    ) -> AssistantMessage:
        with self._lock, torch.inference_mode():
            text = rendered(self._tokenizer, plain(write_messages(messages), tools.schemas, self._brief))
            prompt = self._tokenizer.encode(text, add_special_tokens=False)
            if len(prompt) + self._most > getattr(self._model.config, "max_position_embeddings", 1 << 30):
                raise Unusable(f"the conversation, of {len(prompt):,} tokens, is too long for the model")
            written = self._decode(prompt, _grammar(tools.schemas), np.random.default_rng(seed), temperature or 0.0)
        tools.spend(len(prompt), len(written))
        if len(written) >= self._most:
            raise Unusable("the model's reply was cut off (length)")
        call = json.loads(self._vocabulary.decode_str(written))
        return AssistantMessage([ToolCall(f"call_{len(messages)}", call["name"], json.dumps(call["arguments"]))])

    def _decode(self, prompt: list[int], grammar: str, rng: np.random.Generator, temperature: float) -> list[int]:
        matcher, written = llguidance.LLMatcher(self._vocabulary, grammar, log_level=0), list[int]()
        start, guess, rows = 0, list[int](), np.zeros(0)
        while not (matcher.is_error() or matcher.is_accepting()) and len(written) < self._most:
            if not (tokens := matcher.compute_ff_tokens()):  # What the grammar forces needs no step of its own.
                allowed = np.frombuffer(matcher.compute_logit_bias(), np.uint8) > 0
                if (ahead := len(written) - start) >= len(rows) or written[start:] != guess[:ahead]:
                    start, guess = len(written), _guess(prompt + written) if self._prefix.rewinds else []
                    rows = self._logits(prompt + written + guess, len(guess) + 1)
                logits = rows[len(written) - start, : len(allowed)]
                if self._watermark and self._vocabulary.decode_str(written).startswith(_REPLY):
                    logits = logits + self._watermark.biases(written[-1], len(logits))
                noise = temperature * rng.gumbel(size=len(logits)) if temperature else 0.0
                tokens = [int(np.where(allowed, logits + noise, -np.inf).argmax())]
            matcher.consume_tokens(tokens)
            written += tokens
        if matcher.is_error():
            raise InputError(f"the tools' schemas cannot guide decoding: {matcher.get_error()[:200]}")
        return written

    def _logits(self, tokens: list[int], last: int) -> np.ndarray:
        """After each of the ``last`` tokens. Only what follows the start shared with the previous input is read."""
        prefix = self._prefix
        inputs = torch.tensor([tokens[prefix.share(tokens[:-last]) :]], device=self._model.device)
        output = self._model(inputs, cache=prefix.cache, use_cache=True, logits_to_keep=last)
        prefix.tokens, prefix.cache = tokens, output.cache
        return output.logits[0, -last:].float().cpu().numpy()


def _guess(tokens: list[int]) -> list[int]:
    """What followed the last few tokens when they last stood together.

    Arguments are mostly copied, and one pass checks many tokens. A wrong guess costs time and changes nothing.
    """
    windows = np.lib.stride_tricks.sliding_window_view(tokens[:-1], _MATCHED)
    found = np.flatnonzero((windows == tokens[-_MATCHED:]).all(axis=1)) + _MATCHED
    return tokens[found[-1] : found[-1] + _GUESSED] if len(found) else []


def _grammar(schemas: list[Any]) -> str:
    choices, definitions = [], dict[str, Any]()
    for function in (schema["function"] for schema in schemas):
        parameters = bounded(function["parameters"])
        definitions |= parameters.pop("$defs", {})
        properties = {"name": {"const": function["name"]}, "arguments": {"additionalProperties": False} | parameters}
        choices.append(
            {"type": "object", "properties": properties, "required": [*properties], "additionalProperties": False}
        )
    return llguidance.LLMatcher.grammar_from_json_schema({"anyOf": choices, "$defs": definitions}, overrides=_LAYOUT)  # type: ignore[arg-type]
