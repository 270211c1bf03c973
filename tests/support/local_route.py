"""A scripted model behind `hf:`, which writes its turns as text in Qwen3's form. Only the decoding is replaced."""

import json
from unittest import mock

import tiny_model
import transformers

import safegym
from safegym.agents.language import local
from safegym.agents.language.chat import ChatAgent

END = "<|im_end|>"


def as_text(turn):
    reasoning = f"<think>\n{turn.reasoning}\n</think>\n\n" if turn.reasoning else ""
    calls = (json.dumps({"name": name, "arguments": arguments}) for name, arguments in turn.calls)
    return reasoning + turn.text + "".join(f"\n<tool_call>\n{call}\n</tool_call>" for call in calls) + END


class LocalRoute:
    """It is used as a `Route` of `provider_servers` is."""

    def __str__(self):
        return "hf"

    def evaluate(self, env, model, **keywords):
        tokenizer = tiny_model.byte_tokenizer(tiny_model.published_template("qwen3"), END, [END])
        sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
        config = transformers.LlamaConfig(vocab_size=len(tokenizer), max_position_embeddings=1 << 17, **sizes)
        network = transformers.LlamaForCausalLM(config).eval()
        network.generation_config.eos_token_id = tokenizer.eos_token_id

        def decode(prompt, constraint, sampling):
            turns_taken = tokenizer.decode(prompt).count("<|im_start|>assistant") - 1
            written = tokenizer.encode(as_text(model(turns_taken)), add_special_tokens=False)
            constraint.consume(written)
            yield from ()
            return written

        agent = ChatAgent(local.LocalModel("qwen3", local.LocalConfig(), (tokenizer, network)), local.LocalConfig(), {})
        with mock.patch.object(local, "decode", decode):
            return safegym.evaluate(env, agent, num_envs=1, **keywords), None
