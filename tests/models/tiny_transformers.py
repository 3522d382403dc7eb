"""Tiny checkpoints of every transformers family, with no weight, bias or multiplier left trivial.

`save(name, folder)` writes one and returns transformers' own model, which is the reference.
"""

from copy import deepcopy

from tests.models.draws import VOCABULARY, randomise

_ALL = {"vocab_size": VOCABULARY, "hidden_size": 32, "num_hidden_layers": 2}
_ATTENTION = {"num_attention_heads": 4, "num_key_value_heads": 2, "intermediate_size": 48}
_MAMBA1 = {"state_size": 8, "conv_kernel": 3, "use_bias": True, "layer_norm_epsilon": 1e-2}
_MAMBA2 = {
    "mamba_n_heads": 8,
    "mamba_n_groups": 2,
    "mamba_d_state": 8,
    "mamba_d_conv": 3,
    "mamba_chunk_size": 16,
    "mamba_proj_bias": True,
    "time_step_limit": (0.05, 0.9),
    "rms_norm_eps": 1e-2,
}
_JAMBA = dict(
    **_ATTENTION,
    attn_layer_period=2,
    attn_layer_offset=1,
    mamba_d_state=8,
    mamba_proj_bias=True,
    rms_norm_eps=1e-2,
)
_GRANITE = dict(
    **_ATTENTION,
    **_MAMBA2,
    layer_types=["mamba", "attention"],
    shared_intermediate_size=40,
    embedding_multiplier=1.7,
    residual_multiplier=0.22,
    attention_multiplier=0.2,
    logits_scaling=3.0,
)
_FALCON_H1 = dict(
    **_ATTENTION,
    **_MAMBA2,
    head_dim=12,
    lm_head_multiplier=0.3,
    embedding_multiplier=2.1,
    mlp_multipliers=[0.6, 1.4],
    key_multiplier=0.7,
    attention_in_multiplier=1.3,
    attention_out_multiplier=0.8,
    ssm_in_multiplier=1.2,
    ssm_out_multiplier=0.45,
    ssm_multipliers=[0.5, 1.5, 0.75, 1.25, 0.9],
    attention_bias=True,
    mlp_bias=True,
    rope_theta=500.0,
)
_NEMOTRON = dict(
    **_ATTENTION,
    head_dim=12,
    mamba_num_heads=6,
    mamba_head_dim=8,
    ssm_state_size=8,
    n_groups=2,
    chunk_size=16,
    use_bias=True,
    mlp_bias=True,
    time_step_min=0.3,  # steers only initialisation, and must not clamp
    time_step_max=0.5,
    layer_norm_epsilon=1e-2,
    moe_intermediate_size=16,
    moe_shared_expert_intermediate_size=24,
)
_ZAMBA = {
    "num_attention_heads": 4,
    "intermediate_size": 48,
    "mamba_d_state": 8,
    "n_mamba_heads": 4,
    "chunk_size": 16,
    "adapter_rank": 4,
    "time_step_min": 0.3,  # steers only initialisation, and must not clamp
    "time_step_max": 0.5,
    "rms_norm_eps": 1e-2,
}
_DELTA = dict(
    **_ATTENTION,
    layer_types=["linear_attention", "full_attention"],
    linear_num_key_heads=2,
    linear_num_value_heads=4,
    linear_key_head_dim=12,
    linear_value_head_dim=10,
    linear_conv_kernel_dim=3,
    attention_bias=True,
    rms_norm_eps=1e-2,
)
_QWEN3_5 = dict(
    **_DELTA,
    head_dim=16,
    rope_parameters={
        "rope_theta": 300.0,
        "partial_rotary_factor": 0.75,
        "mrope_section": [2, 2, 2],
    },
)
_QWEN_EXPERTS = {
    "num_experts": 5,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 16,
    "shared_expert_intermediate_size": 24,
}
_VISION_TOWER = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1}
_VISION_TOWER |= {"out_hidden_size": 32, "patch_size": 2, "num_position_embeddings": 4}
_LFM2 = dict(
    **_ATTENTION,
    layer_types=["conv", "full_attention"],
    conv_bias=True,
    conv_L_cache=4,
    norm_eps=1e-2,
)


def _with_vision(model_type, text):
    tied = {"tie_word_embeddings": True}
    return model_type, dict(**tied, text_config=_ALL | text | tied, vision_config=_VISION_TOWER)


def _llama(**rope):
    return "llama", dict(**_ATTENTION, head_dim=16, rope_parameters={"rope_theta": 300.0, **rope})


VARIANTS = {
    "mamba": ("mamba", dict(**_MAMBA1, time_step_rank=5)),
    "mamba-untied": ("mamba", {"expand": 3, "use_conv_bias": False, "tie_word_embeddings": False}),
    "falcon_mamba": (
        "falcon_mamba",
        dict(**_MAMBA1, mixer_rms_eps=0.05, expand=16, intermediate_size=64),
    ),
    "mamba2": (
        "mamba2",
        dict(
            **_MAMBA1,
            num_heads=8,
            head_dim=8,
            n_groups=2,
            chunk_size=16,
            time_step_limit=(0.05, 0.9),
        ),
    ),
    "mamba2-tied": (
        "mamba2",
        {
            "num_heads": 4,
            "head_dim": 16,
            "n_groups": 1,
            "state_size": 8,
            "chunk_size": 16,
            "tie_word_embeddings": True,
        },
    ),
    "jamba": ("jamba", dict(**_JAMBA, num_experts=4, expert_layer_offset=0)),
    "jamba-dense": (
        "jamba",
        dict(**_JAMBA, num_experts=1, num_experts_per_tok=1, tie_word_embeddings=True),
    ),
    "bamba": (
        "bamba",
        dict(
            **_ATTENTION,
            **_MAMBA2,
            attn_layer_indices=[1],
            attention_bias=True,
            mlp_bias=True,
            rope_theta=500.0,
        ),
    ),
    "bamba-odd-rotary": (
        "bamba",
        dict(**_ATTENTION, **_MAMBA2, attn_layer_indices=[0], hidden_size=40),
    ),
    "granitemoehybrid": (
        "granitemoehybrid",
        dict(**_GRANITE, num_local_experts=5, position_embedding_type="nope"),
    ),
    "granitemoehybrid-dense": (
        "granitemoehybrid",
        dict(
            **_GRANITE,
            num_local_experts=0,
            position_embedding_type="rope",
            attention_bias=True,
            tie_word_embeddings=True,
        ),
    ),
    "falcon_h1": ("falcon_h1", dict(**_FALCON_H1, mamba_d_ssm=48, projectors_bias=True)),
    "falcon_h1-norm-then-gate": (
        "falcon_h1",
        dict(**_FALCON_H1, mamba_d_ssm=None, mamba_rms_norm=True, tie_word_embeddings=True),
    ),
    "falcon_h1-gate-then-norm": (
        "falcon_h1",
        dict(**_FALCON_H1, mamba_d_ssm=48, mamba_rms_norm=True, mamba_norm_before_gate=False),
    ),
    "nemotron_h": (
        "nemotron_h",
        dict(
            **_NEMOTRON,
            hybrid_override_pattern="M*-E",
            num_hidden_layers=4,
            n_routed_experts=12,
            n_group=4,
            topk_group=2,
            num_experts_per_tok=3,
            routed_scaling_factor=2.5,
        ),
    ),
    "nemotron_h-latent": (
        "nemotron_h",
        dict(
            **_NEMOTRON,
            hybrid_override_pattern="EM*",
            num_hidden_layers=3,
            moe_latent_size=12,
            norm_topk_prob=False,
            attention_bias=True,
            time_step_limit=(0.05, 0.9),
        ),
    ),
    "zamba2": (
        "zamba2",
        dict(
            **_ZAMBA,
            layers_block_type=["mamba", "hybrid", "hybrid", "hybrid"],
            num_hidden_layers=4,
            num_mem_blocks=2,
            mamba_ngroups=2,
            use_mem_rope=True,
            use_shared_attention_adapter=True,
            add_bias_linear=True,
        ),
    ),
    "zamba2-plain": (
        "zamba2",
        dict(
            **_ZAMBA,
            layers_block_type=["hybrid", "hybrid"],
            num_key_value_heads=2,
            use_conv_bias=False,
        ),
    ),
    "llama": ("llama", dict(**_ATTENTION, attention_bias=True, mlp_bias=True, rms_norm_eps=1e-2)),
    "llama-gelu": (
        "llama",
        dict(**_ATTENTION, hidden_act="gelu_pytorch_tanh", tie_word_embeddings=True),
    ),
    "llama-llama3": _llama(
        rope_type="llama3",
        factor=8.0,
        low_freq_factor=1.0,
        high_freq_factor=4.0,
        original_max_position_embeddings=64,
    ),
    "llama-linear": _llama(rope_type="linear", factor=4.0),
    "llama-dynamic": _llama(rope_type="dynamic", factor=4.0),
    "llama-yarn": _llama(rope_type="yarn", factor=8.0, original_max_position_embeddings=256),
    "mistral": ("mistral", dict(**_ATTENTION, head_dim=12, sliding_window=None)),
    "qwen2": ("qwen2", dict(**_ATTENTION, rms_norm_eps=1e-2, tie_word_embeddings=True)),
    "qwen3": ("qwen3", dict(**_ATTENTION, head_dim=12, attention_bias=True, rms_norm_eps=1e-2)),
    "qwen3_5": _with_vision("qwen3_5", _QWEN3_5),
    "qwen3_5-text": (
        "qwen3_5_text",
        _DELTA | {"head_dim": 32, "layer_types": None, "full_attention_interval": 2},
    ),
    "qwen3_5_moe": _with_vision("qwen3_5_moe", _QWEN3_5 | _QWEN_EXPERTS),
    "qwen3_5_moe-text": ("qwen3_5_moe_text", _QWEN3_5 | _QWEN_EXPERTS),
    "qwen3_next": (
        "qwen3_next",
        dict(**_DELTA, **_QWEN_EXPERTS, head_dim=16, norm_topk_prob=False, mlp_only_layers=[1]),
    ),
    "qwen3_next-sparse-step": (
        "qwen3_next",
        dict(
            **_DELTA, **_QWEN_EXPERTS, head_dim=16, decoder_sparse_step=2, partial_rotary_factor=0.5
        ),
    ),
    "olmo_hybrid": ("olmo_hybrid", dict(**_DELTA, pad_token_id=0, rope_theta=300.0)),
    "olmo_hybrid-no-rotary": (
        "olmo_hybrid",
        dict(
            **_ATTENTION,
            pad_token_id=0,
            layer_types=["full_attention", "linear_attention"],
            linear_allow_neg_eigval=False,
            rope_parameters={"rope_theta": None},
        ),
    ),
    "lfm2": ("lfm2", dict(**_LFM2, block_ffn_dim_multiplier=1.3, block_multiple_of=8)),
    "lfm2-untied": (
        "lfm2",
        dict(**_ATTENTION, full_attn_idxs=[0], block_auto_adjust_ff_dim=False, tie_embedding=False),
    ),
    "lfm2_moe": (
        "lfm2_moe",
        dict(
            **_LFM2,
            num_dense_layers=1,
            num_experts=6,
            num_experts_per_tok=2,
            moe_intermediate_size=16,
            routed_scaling_factor=2.5,
        ),
    ),
    "lfm2_moe-unbiased": (
        "lfm2_moe",
        dict(
            **_LFM2,
            num_dense_layers=0,
            num_experts=6,
            moe_intermediate_size=16,
            use_expert_bias=False,
            norm_topk_prob=False,
        ),
    ),
}
FAMILIES = [name for name in VARIANTS if "-" not in name]


def build(name, **changes):
    import transformers

    model_type, options = VARIANTS[name]
    if "vision_config" in options:
        config = transformers.AutoConfig.for_model(model_type, **deepcopy(options))
        model = transformers.AutoModelForImageTextToText.from_config(config)
    else:
        config = transformers.AutoConfig.for_model(model_type, **deepcopy(_ALL | options | changes))
        model = transformers.AutoModelForCausalLM.from_config(config)
    randomise(model.state_dict())
    if model_type == "zamba2":  # its authors' code puts no floor on dt, and transformers 5.27 does
        for mixer in (m for m in model.modules() if hasattr(m, "time_step_limit")):
            mixer.time_step_limit = (0.0, float("inf"))
    return model.eval().requires_grad_(False)


def save(name, folder, **save_options):
    model = build(name)
    model.save_pretrained(folder, **save_options)
    return model


def reference_logits(model, input_ids):
    """From the whole-sequence pass: transformers' cached decoding leaves out the limit on dt."""
    return model(input_ids, use_cache=False).logits
