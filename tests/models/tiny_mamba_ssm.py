"""Tiny random checkpoints in mamba_ssm's layout that between them use every option of its blocks.

`save(name, folder)` writes one. `formulas.language_model` gives its reference logits.
"""

import json
import math

import torch

from tests.models.draws import VOCABULARY, randomise

_ALL = {"d_model": 32, "n_layer": 2, "vocab_size": VOCABULARY}
_MAMBA2 = {"layer": "Mamba2", "d_state": 8, "headdim": 8}
_MAMBA3 = {"layer": "Mamba3", "d_state": 16, "headdim": 8}

VARIANTS = {
    "mamba1": {
        "ssm_cfg": {
            "d_state": 6,
            "d_conv": 3,
            "expand": 3,
            "dt_rank": 5,
            "bias": True,
            "conv_bias": False,
        },
        "rms_norm": False,
        "tie_embeddings": False,
    },
    "mamba2": {"ssm_cfg": _MAMBA2, "pad_vocab_size_multiple": 16},
    "mamba2-norm-then-gate": {
        "ssm_cfg": dict(
            **_MAMBA2, ngroups=2, norm_before_gate=True, dt_limit=[0.05, 0.9], bias=True, d_conv=2
        )
    },
    "mamba2-partial": {
        "ssm_cfg": dict(**_MAMBA2, ngroups=3, d_ssm=48, D_has_hdim=True, conv_bias=False),
        "d_intermediate": 40,
    },
    "mamba2-no-norm": {"ssm_cfg": dict(**_MAMBA2, rmsnorm=False, expand=1, d_conv=1)},
    "mamba3": {
        "ssm_cfg": dict(**_MAMBA3, ngroups=2, rope_fraction=1.0, is_outproj_norm=True, A_floor=0.6)
    },
    "mamba3-mimo": {
        "ssm_cfg": dict(**_MAMBA3, ngroups=2, is_mimo=True, mimo_rank=3, is_outproj_norm=True),
        "d_intermediate": 40,
    },
    "mamba3-mimo-rank-1": {"ssm_cfg": dict(**_MAMBA3, is_mimo=True, mimo_rank=1)},
    "attention": {
        "ssm_cfg": _MAMBA2,
        "attn_layer_idx": [0],
        "attn_cfg": {"num_heads": 4, "causal": True},
    },
    "attention-options": {
        "ssm_cfg": _MAMBA2,
        "d_intermediate": 40,
        "rms_norm": False,
        "attn_layer_idx": [1],
        "attn_cfg": {
            "num_heads": 4,
            "num_heads_kv": 1,
            "head_dim": 12,
            "causal": True,
            "mlp_dim": 10,
            "softmax_scale": 0.5,
            "d_conv": 3,
            "rotary_emb_dim": 8,
            "rotary_emb_base": 50,
            "rotary_emb_interleaved": True,
            "out_proj_bias": False,
        },
    },
}


def _round_up(size, multiple):
    return math.ceil(size / multiple) * multiple


def _layer(name, *shape, bias=False):
    return {f"{name}.weight": shape} | ({f"{name}.bias": shape[:1]} if bias else {})


def _mamba1(d, *, d_state, d_conv, expand, dt_rank, bias, conv_bias):
    inner = expand * d
    return {
        **_layer("in_proj", 2 * inner, d, bias=bias),
        **_layer("conv1d", inner, 1, d_conv, bias=conv_bias),
        **_layer("x_proj", dt_rank + 2 * d_state, inner),
        **_layer("dt_proj", inner, dt_rank, bias=True),
        **_layer("out_proj", d, inner, bias=bias),
        "A_log": (inner, d_state),
        "D": (inner,),
    }


def _mamba2(d, *, d_state, headdim, expand=2, ngroups=1, d_conv=4, bias=False, **options):
    inner = expand * d
    d_ssm = options.get("d_ssm", inner)
    heads, d_BC = d_ssm // headdim, 2 * ngroups * d_state
    return {
        **_layer("in_proj", 2 * inner + d_BC + heads, d, bias=bias),
        **_layer("conv1d", d_ssm + d_BC, 1, d_conv, bias=options.get("conv_bias", True)),
        **(_layer("norm", d_ssm) if options.get("rmsnorm", True) else {}),
        **_layer("out_proj", d, inner, bias=bias),
        "dt_bias": (heads,),
        "A_log": (heads,),
        "D": (d_ssm if options.get("D_has_hdim") else heads,),
    }


def _mamba3(d, *, d_state, headdim, ngroups=1, mimo_rank=1, rope_fraction=0.5, **options):
    heads, angles = 2 * d // headdim, int(d_state * rope_fraction) // 2
    return {
        **_layer("in_proj", 4 * d + 2 * mimo_rank * ngroups * d_state + 3 * heads + angles, d),
        **_layer("B_norm", d_state),
        **_layer("C_norm", d_state),
        **(_layer("norm", 2 * d) if options.get("is_outproj_norm") else {}),
        **_layer("out_proj", d, 2 * d),
        **{f"{part}_bias": (heads, mimo_rank, d_state) for part in "BC"},
        **{f"mimo_{part}": (heads, mimo_rank, headdim) for part in "xzo" if "is_mimo" in options},
        "dt_bias": (heads,),
        "D": (heads,),
    }


def _attention(d, *, num_heads, d_conv=0, mlp_dim=0, out_proj_bias=True, **options):
    head_dim, mlp_dim = options.get("head_dim", d // num_heads), _round_up(mlp_dim, 256)
    qkv = (num_heads + 2 * options.get("num_heads_kv", num_heads)) * head_dim
    return {
        **_layer("in_proj", qkv + mlp_dim, d, bias=True),
        **(_layer("conv1d", qkv, 1, d_conv, bias=True) if d_conv else {}),
        **_layer("out_proj", d, num_heads * head_dim + mlp_dim // 2, bias=out_proj_bias),
    }


def _shapes(config):
    d, layer_norm = config["d_model"], not config.get("rms_norm", True)
    vocabulary = _round_up(config["vocab_size"], config.get("pad_vocab_size_multiple", 8))
    mamba = {"Mamba2": _mamba2, "Mamba3": _mamba3}.get(config["ssm_cfg"].get("layer"), _mamba1)
    shapes = _layer("embedding", vocabulary, d) | _layer("norm_f", d, bias=layer_norm)
    for index in range(config["n_layer"]):
        layer = f"layers.{index}"
        attends = index in config.get("attn_layer_idx", [])
        mixer = _attention(d, **config["attn_cfg"]) if attends else mamba(d, **config["ssm_cfg"])
        shapes |= {f"{layer}.mixer.{name}": shape for name, shape in mixer.items()}
        shapes |= _layer(f"{layer}.norm", d, bias=layer_norm)
        if width := _round_up(config.get("d_intermediate", 0), 128):
            shapes |= _layer(f"{layer}.norm2", d, bias=layer_norm)
            shapes |= _layer(f"{layer}.mlp.fc1", 2 * width, d) | _layer(
                f"{layer}.mlp.fc2", d, width
            )
    return {f"backbone.{name}": shape for name, shape in shapes.items()} | _layer(
        "lm_head", vocabulary, d
    )


def build(name):
    """The config and the state dict."""
    config = json.loads(json.dumps(_ALL | VARIANTS[name]))
    weights = {name: torch.empty(shape) for name, shape in _shapes(config).items()}
    randomise(weights)
    if config.get("tie_embeddings", True):
        weights["lm_head.weight"] = weights["backbone.embedding.weight"]
    return config, weights


def write(folder, config, weights):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    torch.save(weights, folder / "pytorch_model.bin")
    return folder


def save(name, folder):
    config, weights = build(name)
    write(folder, config, weights)
    return config, weights
