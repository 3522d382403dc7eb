"""The checkpoints of `benchmarks.shapes` as fp32 files for llama.cpp. Needs `gguf`."""

import json

import gguf
import numpy as np
import torch
from safetensors.numpy import load_file

_MIXER_NAMES = {
    "in_proj.weight": "ssm_in.weight",
    "out_proj.weight": "ssm_out.weight",
    "conv1d.weight": "ssm_conv1d.weight",
    "conv1d.bias": "ssm_conv1d.bias",
    "x_proj.weight": "ssm_x.weight",
    "dt_proj.weight": "ssm_dt.weight",
    "dt_proj.bias": "ssm_dt.bias",
    "dt_bias": "ssm_dt.bias",
    "A_log": "ssm_a",
    "D": "ssm_d",
    "norm.weight": "ssm_norm.weight",
}


def _stored(name, tensor, second_generation):
    if name == "A_log":
        tensor = -np.exp(tensor)
    if name == "conv1d.weight":
        return tensor[:, 0]
    if second_generation and name in ("A_log", "D"):
        return tensor[:, None]
    return tensor[None] if name == "norm.weight" else tensor


def _mamba(checkpoint, config, path):
    """A Mamba, or a Mamba-2 with one group."""
    loaded = torch.load(checkpoint / "pytorch_model.bin", weights_only=True, mmap=True)
    weights = {name.removeprefix("backbone."): tensor.numpy() for name, tensor in loaded.items()}
    mixer = {name: weights.get(f"layers.0.mixer.{name}") for name in _MIXER_NAMES}
    second = config["ssm_cfg"]["layer"] == "Mamba2"
    inner, (channels, _, width) = mixer["out_proj.weight"].shape[1], mixer["conv1d.weight"].shape
    steps = len(mixer["D"]) if second else mixer["dt_proj.weight"].shape[1]
    settings = {
        "vocab_size": len(weights["embedding.weight"]),
        "context_length": 1 << 20,
        "embedding_length": config["d_model"],
        "block_count": config["n_layer"],
        "feed_forward_length": 0,
        "attention.head_count": steps if second else 0,
        "ssm.conv_kernel": width,
        "ssm.inner_size": inner,
        "ssm.state_size": (channels - inner) // 2 if second else mixer["A_log"].shape[1],
        "ssm.time_step_rank": steps,
    } | ({"ssm.group_count": 1} if second else {})

    architecture = "mamba2" if second else "mamba"
    file = gguf.GGUFWriter(path, architecture)
    for key, value in settings.items():
        file.add_uint32(f"{architecture}.{key}", value)
    file.add_layer_norm_rms_eps(1e-5)
    file.add_tensor("token_embd.weight", weights["embedding.weight"])
    file.add_tensor("output_norm.weight", weights["norm_f.weight"])
    for layer in range(config["n_layer"]):
        file.add_tensor(f"blk.{layer}.attn_norm.weight", weights[f"layers.{layer}.norm.weight"])
        for ours, theirs in _MIXER_NAMES.items():
            if mixer[ours] is not None:
                tensor = _stored(ours, weights[f"layers.{layer}.mixer.{ours}"], second)
                file.add_tensor(f"blk.{layer}.{theirs}", np.ascontiguousarray(tensor))
    return file


def _with_attention(architecture, config, head_dim, path):
    file = gguf.GGUFWriter(path, architecture)
    file.add_vocab_size(config["vocab_size"])
    file.add_context_length(config["max_position_embeddings"])
    file.add_embedding_length(config["hidden_size"])
    file.add_block_count(config["num_hidden_layers"])
    file.add_feed_forward_length(config["intermediate_size"])
    file.add_head_count(config["num_attention_heads"])
    file.add_key_length(head_dim)
    file.add_value_length(head_dim)
    file.add_rope_freq_base(config["rope_parameters"]["rope_theta"])
    return file


def _add_weights(file, architecture, weights):
    names = gguf.get_tensor_name_map(architecture, n_blocks=len(weights))
    for name, weight in weights.items():
        stored = names.get_name(name, try_suffixes=(".weight", ".bias"))
        file.add_tensor(stored, weight.squeeze())


def _qwen(checkpoint, config, path):
    """With as many value heads as key heads, which llama.cpp would otherwise reorder."""
    config = config["text_config"]
    heads, size = config["linear_num_value_heads"], config["linear_value_head_dim"]
    rotary = config["rope_parameters"]
    file = _with_attention("qwen35", config, config["head_dim"], path)
    file.add_head_count_kv(config["num_key_value_heads"])
    file.add_layer_norm_rms_eps(config["rms_norm_eps"])
    file.add_rope_dimension_count(int(config["head_dim"] * rotary["partial_rotary_factor"]))
    file.add_rope_dimension_sections([*rotary["mrope_section"], 0])
    file.add_ssm_conv_kernel(config["linear_conv_kernel_dim"])
    file.add_ssm_state_size(size)
    file.add_ssm_group_count(heads)
    file.add_ssm_time_step_rank(heads)
    file.add_ssm_inner_size(heads * size)
    weights = {}
    for name, weight in load_file(checkpoint / "model.safetensors").items():
        if name.endswith("A_log"):
            weight = -np.exp(weight)
        elif name.endswith("norm.weight") and "linear_attn" not in name:
            weight = weight + 1
        weights[name.replace("language_model.", "").replace("dt_bias", "dt_proj.bias")] = weight
    _add_weights(file, gguf.MODEL_ARCH.QWEN35, weights)
    return file


def _lfm2(checkpoint, config, path):
    head_dim = config["hidden_size"] // config["num_attention_heads"]
    file = _with_attention("lfm2", config, head_dim, path)
    kv_heads = config["num_key_value_heads"]
    file.add_head_count_kv([0 if kind == "conv" else kv_heads for kind in config["layer_types"]])
    file.add_layer_norm_rms_eps(config["norm_eps"])
    file.add_shortconv_l_cache(config["conv_L_cache"])
    _add_weights(file, gguf.MODEL_ARCH.LFM2, load_file(checkpoint / "model.safetensors"))
    return file


def write_gguf(checkpoint, path):
    config = json.loads((checkpoint / "config.json").read_text())
    convert = {None: _mamba, "qwen3_5": _qwen, "lfm2": _lfm2}[config.get("model_type")]
    file = convert(checkpoint, config, path)
    file.add_tokenizer_model("none")
    file.write_header_to_file()
    file.write_kv_data_to_file()
    file.write_tensors_to_file()
    file.close()
