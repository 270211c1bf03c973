"""Tuning a language model on tool transcripts, with trl and LoRA."""

from safegym.core.options import require_extra

require_extra("llm", "trl", "a tuned language model")
