"""Writes a Granite model that has only attention layers as an 8-bit GGUF file. It needs `pip install gguf`."""

import json
from pathlib import Path
from typing import Any

import gguf
import torch
from huggingface_hub import snapshot_download
from safetensors.torch import load_file


def convert(model: str, path: Path) -> None:
    folder = Path(snapshot_download(model, allow_patterns=["*.json", "*.jinja", "model.safetensors"]))
    config = json.loads((folder / "config.json").read_bytes())
    unfinished = path.with_suffix(".part")
    writer = gguf.GGUFWriter(unfinished, "granite")
    _add_architecture(writer, config)
    _add_tokenizer(writer, json.loads((folder / "tokenizer.json").read_bytes()))
    writer.add_chat_template((folder / "chat_template.jinja").read_text(encoding="utf-8"))
    _add_weights(writer, config, load_file(folder / "model.safetensors"))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    unfinished.replace(path)


def _add_architecture(writer: gguf.GGUFWriter, config: dict[str, Any]) -> None:
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["shared_intermediate_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_attention_scale(config["attention_multiplier"])
    writer.add_embedding_scale(config["embedding_multiplier"])
    writer.add_residual_scale(config["residual_multiplier"])
    writer.add_logit_scale(config["logits_scaling"])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])


def _add_tokenizer(writer: gguf.GGUFWriter, tokenizer: dict[str, Any]) -> None:
    vocabulary = dict(tokenizer["model"]["vocab"])
    added_types = {}
    for token in tokenizer["added_tokens"]:
        vocabulary[token["content"]] = token["id"]
        added_types[token["id"]] = gguf.TokenType.CONTROL if token["special"] else gguf.TokenType.USER_DEFINED
    merges = tokenizer["model"]["merges"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("dbrx")
    writer.add_add_bos_token(False)
    writer.add_token_list(sorted(vocabulary, key=vocabulary.get))
    writer.add_token_types([added_types.get(token, gguf.TokenType.NORMAL) for token in range(len(vocabulary))])
    writer.add_token_merges([merge if isinstance(merge, str) else " ".join(merge) for merge in merges])


def _add_weights(writer: gguf.GGUFWriter, config: dict[str, Any], weights: dict[str, torch.Tensor]) -> None:
    gguf_names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.GRANITE, config["num_hidden_layers"])
    rotated_heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    eight_bits = gguf.GGMLQuantizationType.Q8_0
    for name, tensor in _with_split_mlps(weights).items():
        values = tensor.float().numpy()
        gguf_name = gguf_names.get_name(name, try_suffixes=(".weight",))
        heads = rotated_heads.get(name.split(".")[-2])
        if heads:  # The two libraries pair a head's dimensions differently.
            values = values.reshape(heads, 2, -1, values.shape[1]).swapaxes(1, 2).reshape(values.shape)
        if values.ndim == 2:
            writer.add_tensor(gguf_name, gguf.quantize(values, eight_bits), raw_dtype=eight_bits)
        else:
            writer.add_tensor(gguf_name, values)


def _with_split_mlps(weights: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Granite stores the gate and up projections as one matrix, and llama.cpp reads them as two."""
    split = {}
    for name, tensor in weights.items():
        if "shared_mlp.input_linear" in name:
            gate, up = tensor.chunk(2)
            split[name.replace("shared_mlp.input_linear", "mlp.gate_proj")] = gate
            split[name.replace("shared_mlp.input_linear", "mlp.up_proj")] = up
        else:
            split[name.replace("shared_mlp.output_linear", "mlp.down_proj")] = tensor
    return split
