"""Checkpoints with random weights at published shapes, in transformers' layout."""

import json
import math

import torch
from safetensors.torch import save_file

QWEN = {
    "model_type": "qwen3_5_text",
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_hidden_layers": 24,
    "layer_types": (3 * ["linear_attention"] + ["full_attention"]) * 6,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e7,
        "partial_rotary_factor": 0.25,
        "mrope_section": [11, 11, 10],
        "mrope_interleaved": True,
    },
    "rms_norm_eps": 1e-6,
    "max_position_embeddings": 262144,
    "vocab_size": 248320,
    "tie_word_embeddings": True,
}
# Projections onto the residual stream shrink with depth, as in GPT-2. Without that, 24 random
# layers amplify rounding until no int4 result, ours or a peer's, can be checked against fp32.
QWEN_OUTPUT_SCALE = 1 / (2 * math.sqrt(2 * QWEN["num_hidden_layers"]))
QWEN_WITH_VISION = {  # as it is published, but with no weights for the vision tower
    "model_type": "qwen3_5",
    "architectures": ["Qwen3_5ForConditionalGeneration"],
    "text_config": QWEN,
    "vision_config": {"depth": 0, "out_hidden_size": 1024},
    "tie_word_embeddings": True,
}
LFM2 = {
    "model_type": "lfm2",
    "architectures": ["Lfm2ForCausalLM"],
    "hidden_size": 1024,
    "intermediate_size": 4608,
    "block_auto_adjust_ff_dim": False,
    "num_hidden_layers": 16,
    "layer_types": ["full_attention" if i in (2, 5, 8, 10, 12, 14) else "conv" for i in range(16)],
    "conv_L_cache": 3,
    "conv_bias": False,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e6},
    "norm_eps": 1e-5,
    "max_position_embeddings": 128000,
    "vocab_size": 65536,
    "tie_word_embeddings": True,
}


def uniform(*shape):
    return (2 * torch.rand(shape) - 1) / math.sqrt(shape[-1])


def dt_bias(count):
    """Steps from 0.001 to 0.1, as upstream starts them."""
    dt = torch.exp(torch.empty(count).uniform_(math.log(1e-3), math.log(0.1)))
    return dt.expm1().log()


def qwen_layer(kind):
    d, inner = QWEN["hidden_size"], QWEN["intermediate_size"]
    shared = {
        "input_layernorm.weight": torch.zeros(d),  # these norms add one to their weights
        "post_attention_layernorm.weight": torch.zeros(d),
        "mlp.gate_proj.weight": uniform(inner, d),
        "mlp.up_proj.weight": uniform(inner, d),
        "mlp.down_proj.weight": uniform(d, inner) * QWEN_OUTPUT_SCALE,
    }
    if kind == "full_attention":
        size = QWEN["head_dim"]
        queries, keys = QWEN["num_attention_heads"] * size, QWEN["num_key_value_heads"] * size
        return shared | {
            "self_attn.q_proj.weight": uniform(2 * queries, d),
            "self_attn.k_proj.weight": uniform(keys, d),
            "self_attn.v_proj.weight": uniform(keys, d),
            "self_attn.o_proj.weight": uniform(d, queries) * QWEN_OUTPUT_SCALE,
            "self_attn.q_norm.weight": torch.zeros(size),
            "self_attn.k_norm.weight": torch.zeros(size),
        }
    heads, size = QWEN["linear_num_value_heads"], QWEN["linear_value_head_dim"]
    return shared | {
        "linear_attn.in_proj_qkv.weight": uniform(3 * heads * size, d),
        "linear_attn.in_proj_z.weight": uniform(heads * size, d),
        "linear_attn.in_proj_b.weight": uniform(heads, d),
        "linear_attn.in_proj_a.weight": uniform(heads, d),
        "linear_attn.conv1d.weight": uniform(3 * heads * size, 1, 4),
        "linear_attn.A_log": torch.empty(heads).uniform_(1, 16).log(),
        "linear_attn.dt_bias": dt_bias(heads),
        "linear_attn.norm.weight": torch.ones(size),
        "linear_attn.out_proj.weight": uniform(d, heads * size) * QWEN_OUTPUT_SCALE,
    }


def lfm2_layer(kind):
    d, inner = LFM2["hidden_size"], LFM2["intermediate_size"]
    shared = {
        "operator_norm.weight": torch.ones(d),
        "ffn_norm.weight": torch.ones(d),
        "feed_forward.w1.weight": uniform(inner, d),
        "feed_forward.w3.weight": uniform(inner, d),
        "feed_forward.w2.weight": uniform(d, inner),
    }
    if kind == "full_attention":
        size = d // LFM2["num_attention_heads"]
        return shared | {
            "self_attn.q_proj.weight": uniform(d, d),
            "self_attn.k_proj.weight": uniform(LFM2["num_key_value_heads"] * size, d),
            "self_attn.v_proj.weight": uniform(LFM2["num_key_value_heads"] * size, d),
            "self_attn.out_proj.weight": uniform(d, d),
            "self_attn.q_layernorm.weight": torch.ones(size),
            "self_attn.k_layernorm.weight": torch.ones(size),
        }
    return shared | {
        "conv.in_proj.weight": uniform(3 * d, d),
        "conv.conv.weight": uniform(d, 1, 3),
        "conv.out_proj.weight": uniform(d, d),
    }


SHAPES = {  # config, the names' prefix, a layer's weights, the last norm and its neutral weight
    "qwen3.5-0.8b": (QWEN_WITH_VISION, "model.language_model.", qwen_layer, "norm", 0.0),
    "lfm2-350m": (LFM2, "model.", lfm2_layer, "embedding_norm", 1.0),
}


def write_checkpoint(name, folder, dtype=torch.float32):
    """Returns the bytes of weights."""
    whole_config, prefix, draw_layer, last_norm, neutral = SHAPES[name]
    config = whole_config.get("text_config", whole_config)
    torch.manual_seed(0)
    weights = {
        "embed_tokens.weight": 0.02 * torch.randn(config["vocab_size"], config["hidden_size"]),
        f"{last_norm}.weight": torch.full((config["hidden_size"],), neutral),
    }
    for i, kind in enumerate(config["layer_types"]):
        weights |= {f"layers.{i}.{key}": weight for key, weight in draw_layer(kind).items()}
    weights = {prefix + key: weight.to("cpu", dtype) for key, weight in weights.items()}
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(whole_config))
    save_file(weights, folder / "model.safetensors")
    return sum(weight.nbytes for weight in weights.values())
