"""Checkpoints with random weights at published shapes. The Mambas are in mamba_ssm's layout.

python -m benchmarks.shapes mamba2-130m FOLDER
"""

import argparse
import json
import math
from pathlib import Path

import torch

from benchmarks import transformers_shapes
from benchmarks.transformers_shapes import dt_bias, uniform

MAMBAS = {  # mixer, d_model, layers
    "mamba-130m": ("Mamba1", 768, 24),
    "mamba2-130m": ("Mamba2", 768, 24),
    "mamba2-2.7b": ("Mamba2", 2560, 64),
    "mamba2-tiny": ("Mamba2", 32, 1),  # not published: for timing all but the model
    "mamba3-130m": ("Mamba3", 768, 24),
    "hybrid-130m": ("Mamba2", 768, 24),
}
SHAPES = (*MAMBAS, *transformers_shapes.SHAPES)
ATTENTION = {"hybrid-130m": [5, 11, 17, 23]}  # layers that have it in place of the mixer
VOCABULARY = 50277
HEAD_DIM = 64


def mamba1(d):
    inner, rank, d_state = 2 * d, math.ceil(d / 16), 16
    return {
        "in_proj.weight": uniform(2 * inner, d),
        "conv1d.weight": uniform(inner, 1, 4),
        "conv1d.bias": uniform(inner),
        "x_proj.weight": uniform(rank + 2 * d_state, inner),
        "dt_proj.weight": uniform(inner, rank),
        "dt_proj.bias": dt_bias(inner),
        "A_log": torch.arange(1.0, d_state + 1).log().repeat(inner, 1),
        "D": torch.ones(inner),
    }


def mamba2(d):
    inner, heads, d_state = 2 * d, 2 * d // HEAD_DIM, 128
    return {
        "in_proj.weight": uniform(2 * inner + 2 * d_state + heads, d),
        "conv1d.weight": uniform(inner + 2 * d_state, 1, 4),
        "conv1d.bias": uniform(inner + 2 * d_state),
        "dt_bias": dt_bias(heads),
        "A_log": torch.empty(heads).uniform_(1, 16).log(),
        "D": torch.ones(heads),
        "norm.weight": torch.ones(inner),
    }


def mamba3(d):
    inner, heads, d_state = 2 * d, 2 * d // HEAD_DIM, 128
    return {
        "in_proj.weight": uniform(2 * inner + 2 * d_state + 3 * heads + d_state // 4, d),
        "dt_bias": dt_bias(heads),
        "B_bias": torch.ones(heads, 1, d_state),
        "C_bias": torch.ones(heads, 1, d_state),
        "B_norm.weight": torch.ones(d_state),
        "C_norm.weight": torch.ones(d_state),
        "D": torch.ones(heads),
    }


def write_checkpoint(name, folder, dtype=torch.float32):
    """Returns the bytes of weights."""
    if name not in MAMBAS:
        return transformers_shapes.write_checkpoint(name, folder, dtype)
    mixer, d, layers = MAMBAS[name]
    draw = {"Mamba1": mamba1, "Mamba2": mamba2, "Mamba3": mamba3}[mixer]
    multiple = 8 if mixer == "Mamba1" else 16
    torch.manual_seed(0)
    rows = math.ceil(VOCABULARY / multiple) * multiple
    weights = {
        "backbone.embedding.weight": (0.02 * torch.randn(rows, d)).to(dtype),
        "backbone.norm_f.weight": torch.ones(d, dtype=dtype),
    }
    for i in range(layers):
        layer = draw(d) | {"out_proj.weight": uniform(d, 2 * d) / math.sqrt(layers)}
        if i in ATTENTION.get(name, ()):
            layer = {"in_proj.weight": uniform(3 * d, d), "out_proj.weight": uniform(d, d)}
        weights |= {f"backbone.layers.{i}.mixer.{key}": w.to(dtype) for key, w in layer.items()}
        weights[f"backbone.layers.{i}.norm.weight"] = torch.ones(d, dtype=dtype)
    config = {
        "d_model": d,
        "n_layer": layers,
        "vocab_size": VOCABULARY,
        "pad_vocab_size_multiple": multiple,
        "ssm_cfg": {"layer": mixer},
    }
    if name in ATTENTION:
        attention = {"num_heads": d // HEAD_DIM, "rotary_emb_dim": HEAD_DIM, "causal": True}
        attention |= {"qkv_proj_bias": False, "out_proj_bias": False}
        config |= {"attn_layer_idx": ATTENTION[name], "attn_cfg": attention}
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    torch.save({key: weight.cpu() for key, weight in weights.items()}, folder / "pytorch_model.bin")
    return sum(weight.nbytes for weight in weights.values())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("folder", type=Path)
    options = parser.parse_args()
    write_checkpoint(options.shape, options.folder)
