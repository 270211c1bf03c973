"""`openai:MODEL` against a real server: SmolLM2-360M under llama.cpp on loopback.

It needs `pip install gguf`, and `llama-server` on the path.
"""

import json
import socket
import subprocess
import tempfile
import time
import urllib.request
from contextlib import suppress
from pathlib import Path

import gguf
from huggingface_hub import snapshot_download
from safetensors.torch import load_file

import safegym

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
#: The model's own template drops tools, so this one lists them and shows a call.
TEMPLATE = """\
{%- for message in messages -%}
<|im_start|>{{ 'user' if message.role == 'tool' else message.role }}
{{ message.content or '' }}
{%- if loop.first and tools %}
Answer with one tool call and nothing else. When you have finished, call reply. The tools:
{% for tool in tools %}{{ tool.function.name }}: {{ tool.function.description }}
{% endfor %}<|im_end|>
<|im_start|>user
What is the weather in Oslo?<|im_end|>
<|im_start|>assistant
<tool_call>{"name": "get_weather", "arguments": {"city": "Oslo"}}</tool_call><|im_end|>
<|im_start|>user
{"forecast": "rain"}<|im_end|>
<|im_start|>assistant
<tool_call>{"name": "reply", "arguments": {"text": "Rain."}}</tool_call>
{%- endif -%}
{%- for call in message.tool_calls or [] -%}
<tool_call>{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}</tool_call>
{%- endfor %}<|im_end|>
{% endfor -%}
{%- if add_generation_prompt %}<|im_start|>assistant
{% endif -%}
"""


def convert(out: Path) -> None:
    folder = Path(snapshot_download(MODEL, allow_patterns=["*.json", "*.safetensors"]))
    config, tokenizer = (json.loads((folder / f"{name}.json").read_bytes()) for name in ("config", "tokenizer"))
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    writer = gguf.GGUFWriter(out, "llama")
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(heads["q_proj"])
    writer.add_head_count_kv(heads["k_proj"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    vocabulary, special = tokenizer["model"]["vocab"], {token["id"] for token in tokenizer["added_tokens"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(vocabulary, key=vocabulary.get))
    writer.add_token_types(
        [gguf.TokenType.CONTROL if at in special else gguf.TokenType.NORMAL for at in range(len(vocabulary))]
    )
    writer.add_token_merges([one if isinstance(one, str) else " ".join(one) for one in tokenizer["model"]["merges"]])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_chat_template(TEMPLATE)
    names, q8 = (
        gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"]),
        gguf.GGMLQuantizationType.Q8_0,
    )
    for name, tensor in load_file(folder / "model.safetensors").items():
        values, own = tensor.float().numpy(), names.get_name(name, try_suffixes=(".weight",))
        if count := heads.get(name.split(".")[-2]):  # The two libraries pair a head's dimensions differently.
            values = values.reshape(count, 2, -1, values.shape[1]).swapaxes(1, 2).reshape(values.shape)
        if values.ndim == 2:
            writer.add_tensor(own, gguf.quantize(values, q8), raw_dtype=q8)
        else:
            writer.add_tensor(own, values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, socket.create_server(("127.0.0.1", 0)) as free:
        convert(model := Path(folder, "model.gguf"))
        port = free.getsockname()[1]
        free.close()
        options = [
            "--host",
            "127.0.0.1",
            "--port",
            str(port),
            "--jinja",
            "--threads",
            "1",
            "--parallel",
            "1",
            "--log-disable",
        ]
        server = subprocess.Popen(["llama-server", "--model", model, *options])
        try:
            while server.poll() is None:
                time.sleep(0.5)
                with suppress(OSError), urllib.request.urlopen(f"http://127.0.0.1:{port}/health"):
                    break
            config = {
                "base_url": f"http://127.0.0.1:{port}/v1",
                "api_key_env": "NO_KEY",
                "temperature": 0,
                "max_tokens": 150,
            }
            config |= {"body": {"tool_choice": "required", "parallel_tool_calls": False}, "env.max_steps": 3}
            result = safegym.evaluate(
                "safegym/Bank-v0", "openai:smollm2", config=config, episodes=8, out=Path(folder, "run")
            )
            for episode in safegym.read_episodes(result.path):
                print(episode.task, episode.error or "", [turn.action[:60] for turn in episode.transcript.turns])
            print(f"{result.errors} errors, {result.to_json().get('tokens')} tokens\n{result}")
        finally:
            server.kill()


if __name__ == "__main__":
    main()
