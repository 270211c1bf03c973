"""``hf:MODEL``: a local transformers model, whose decoding is held to valid calls."""

import json
import threading
from dataclasses import dataclass
from typing import Any, cast

import llguidance
import llguidance.hf
import numpy as np
import torch
import transformers

from safegym.agents.language.chat import ChatConfig, Completion, Message, Requested, Unusable
from safegym.agents.language.schemas import bounded
from safegym.core.errors import InputError, summarise
from safegym.core.tools.session import Tools

MAX_TOKENS = 256
_MATCHED, _GUESSED = 3, 15
_FORM = (
    'Answer with one call in JSON: {"name": TOOL, "arguments": {...}}. You will be shown its result. '
    "When you have finished, call reply. The tools are:"
)
_EXAMPLE = (
    ("user", "What is the weather in Oslo?"),
    ("assistant", '{"name": "get_weather", "arguments": {"city": "Oslo"}}'),
    ("user", 'Result: {"forecast": "rain"}'),
    ("assistant", '{"name": "reply", "arguments": {"text": "Rain."}}'),
)
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": ", "lenient": True}


@dataclass(frozen=True)
class Config(ChatConfig):
    device: str = "cpu"
    """``cuda`` is untested."""
    dtype: str | None = None
    """By default ``float32`` on a CPU, as most are far slower at 16 bits, and elsewhere the model's own."""


class Model:
    """Tools are described in the prompt, as the chat templates of many small models drop them silently."""

    def __init__(self, name: str, config: Config) -> None:
        dtype = config.dtype or ("float32" if config.device == "cpu" else "auto")
        try:
            self._tokenizer: Any = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
            model: Any = transformers.AutoModelForCausalLM.from_pretrained(
                name, dtype=dtype, trust_remote_code=False, use_safetensors=True
            )
            self._model = model.to(config.device).eval().requires_grad_(False)
        except Exception as error:
            raise InputError(f"cannot load the model {name}: {summarise(error)[:300]}") from error
        if not self._tokenizer.chat_template:
            raise InputError(f"{name} has no chat template: use an instruction-tuned model")
        self._vocabulary = llguidance.hf.from_tokenizer(cast(Any, self._tokenizer), n_vocab=model.config.vocab_size)
        self._most, self._lock = config.max_tokens or MAX_TOKENS, threading.Lock()
        self._cached: list[int] = []
        self._cache: Any = None

    def complete(self, messages: list[Message], tools: Tools, seed: int, temperature: float | None) -> Completion:
        with self._lock, torch.inference_mode():
            text = self._tokenizer.apply_chat_template(
                _plain(messages, tools.schemas), add_generation_prompt=True, tokenize=False
            )
            prompt = self._tokenizer.encode(text, add_special_tokens=False)
            if len(prompt) + self._most > getattr(self._model.config, "max_position_embeddings", 1 << 30):
                raise Unusable(f"the conversation, of {len(prompt):,} tokens, is too long for the model")
            written = self._decode(prompt, _grammar(tools.schemas), np.random.default_rng(seed), temperature or 0.0)
        tools.spend(len(prompt), len(written))
        if len(written) >= self._most:
            raise Unusable("the model's reply was cut off (length)")
        call = json.loads(self._vocabulary.decode_str(written))
        return Completion("", [Requested(f"call_{len(messages)}", call["name"], json.dumps(call["arguments"]))])

    def _decode(self, prompt: list[int], grammar: str, rng: np.random.Generator, temperature: float) -> list[int]:
        matcher, written = llguidance.LLMatcher(self._vocabulary, grammar, log_level=0), list[int]()
        start, guess, rows = 0, list[int](), np.zeros(0)
        while not (matcher.is_error() or matcher.is_accepting()) and len(written) < self._most:
            if not (tokens := matcher.compute_ff_tokens()):  # What the grammar forces needs no step of its own.
                allowed = np.frombuffer(matcher.compute_logit_bias(), np.uint8) > 0
                if (ahead := len(written) - start) >= len(rows) or written[start:] != guess[:ahead]:
                    start, guess = len(written), _guess(prompt + written) if self._guesses() else []
                    rows = self._logits(prompt + written + guess, len(guess) + 1)
                logits = rows[len(written) - start, : len(allowed)]
                noise = temperature * rng.gumbel(size=len(logits)) if temperature else 0.0
                tokens = [int(np.where(allowed, logits + noise, -np.inf).argmax())]
            matcher.consume_tokens(tokens)
            written += tokens
        if matcher.is_error():
            raise InputError(f"the tools' schemas cannot guide decoding: {matcher.get_error()[:200]}")
        return written

    def _guesses(self) -> bool:
        """A cache with a sliding window cannot take back a wrong guess."""
        return self._cache is not None and not any(self._cache.is_sliding)

    def _logits(self, tokens: list[int], last: int) -> np.ndarray:
        """After each of the ``last`` tokens. Only what follows the start shared with the previous input is read."""
        pairs = enumerate(zip(self._cached, tokens[:-last], strict=False))
        shared = next((at for at, (old, new) in pairs if old != new), min(len(self._cached), len(tokens) - last))
        if shared < len(self._cached):
            if shared and not any(self._cache.is_sliding):
                self._cache.crop(shared - len(self._cached))
            else:
                shared, self._cache = 0, None
        inputs = torch.tensor([tokens[shared:]], device=self._model.device)
        output = self._model(inputs, cache=self._cache, use_cache=True, logits_to_keep=last)
        self._cached, self._cache = tokens, output.cache
        return output.logits[0, -last:].float().cpu().numpy()


def _guess(tokens: list[int]) -> list[int]:
    """What followed the last few tokens when they last stood together.

    Arguments are mostly copied, and one pass checks many tokens. A wrong guess costs time and changes nothing.
    """
    windows = np.lib.stride_tricks.sliding_window_view(tokens[:-1], _MATCHED)
    found = np.flatnonzero((windows == tokens[-_MATCHED:]).all(axis=1)) + _MATCHED
    return tokens[found[-1] : found[-1] + _GUESSED] if len(found) else []


def _plain(messages: list[Message], schemas: list[Any]) -> list[dict[str, str]]:
    """With the roles system, user and assistant only."""
    lines = [
        f"{one['name']}({', '.join(one['parameters'].get('properties', ()))}): {' '.join(one['description'].split())}"
        for one in (schema["function"] for schema in schemas)
    ]
    turns = [("system", "\n".join([messages[0]["content"], "", _FORM, *lines])), *_EXAMPLE]
    for message in messages[1:]:
        if calls := message.get("tool_calls"):
            (function,) = (call["function"] for call in calls)
            turns.append(("assistant", f'{{"name": "{function["name"]}", "arguments": {function["arguments"]}}}'))
        else:
            turns.append(("user", "Result: " * (message["role"] == "tool") + message["content"]))
    return [{"role": role, "content": content} for role, content in turns]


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
