"""Each upstream module that has a stand-in, and the names in it.

A `_ref` function is the same stand-in as its fast twin, so it too exports as one node.
"""

from collections.abc import Mapping
from functools import partial

from torch.amp.autocast_mode import custom_bwd, custom_fwd

from ssmrt.export.mamba_stand_ins import (
    blocks,
    caches,
    compiled,
    conv,
    delta_rule,
    fla_kernels,
    fla_modules,
    gated_norms,
    generation,
    initialisation,
    language_model,
    mamba1,
    mamba2,
    mamba3,
    mamba3_scan,
    mha,
    norms,
    selective_scan,
    ssd,
    ssd_minimal,
)
from ssmrt.export.mamba_stand_ins.arguments import refuse_tensor_parallelism


def _named(*members: object) -> dict[str, object]:
    return {getattr(member, "__name__", ""): member for member in members}


_CONV = _named(conv.causal_conv1d_fn, conv.causal_conv1d_update)
_SCAN = _named(selective_scan.selective_scan_fn, selective_scan.mamba_inner_fn)
_NORMS = _named(norms.RMSNorm, norms.layer_norm_fn, norms.rms_norm_fn)
_VMAMBA_SCAN = {"fwd": compiled.oflex_fwd, "bwd": compiled.oflex_bwd}
_VIM = _named(selective_scan.bimamba_inner_fn, selective_scan.mamba_inner_fn_no_out_proj)
_CHUNK_DELTA = _named(delta_rule.chunk_gated_delta_rule)
_RECURRENT_DELTA = _named(delta_rule.fused_recurrent_gated_delta_rule)
_CHUNK_PLAIN_DELTA = {"chunk_delta_rule": delta_rule.delta_rule}
_RECURRENT_PLAIN_DELTA = {"fused_recurrent_delta_rule": delta_rule.delta_rule}
_FLA_CONV = _named(
    fla_modules.ShortConvolution, fla_kernels.causal_conv1d, fla_kernels.causal_conv1d_update
)
_FLA_NORMS = {
    **_named(fla_modules.LayerNorm, fla_modules.RMSNorm),
    **_named(fla_kernels.group_norm, fla_kernels.rms_norm),
    "layer_norm": fla_kernels.group_norm,
}
_FLA_GATED_NORMS = {
    **dict.fromkeys(("FusedRMSNormGated", "FusedRMSNormSwishGate"), fla_modules.FusedRMSNormGated),
    "layer_norm_gated": fla_kernels.layer_norm_gated,
    "rms_norm_gated": partial(fla_kernels.layer_norm_gated, is_rms_norm=True),
}
_FLA_L2NORM = dict.fromkeys(("l2norm", "l2_norm"), fla_kernels.l2norm)
# In fla, these are autograd Functions over kernels named `..._fwd`.
_FLA_POINTWISE = _named(fla_kernels.sigmoid, fla_kernels.swiglu, fla_kernels.swish)
_FLA_ACTIVATIONS = {
    **_FLA_POINTWISE,
    **{f"{name}_fwd": function for name, function in _FLA_POINTWISE.items()},
    **_named(fla_kernels.swiglu_linear),
}
_FLA_CLASSES = {
    name: member
    for name, member in {**_FLA_CONV, **_FLA_NORMS, **_FLA_GATED_NORMS}.items()
    if isinstance(member, type)
}

PACKAGES: Mapping[str, Mapping[str, object]] = {
    "causal_conv1d": {"__version__": "1.6.1", **_CONV},
    "causal_conv1d.causal_conv1d_interface": {
        **_CONV,
        "causal_conv1d_ref": conv.causal_conv1d_ref,
        "causal_conv1d_update_ref": conv.causal_conv1d_update,
    },
    "causal_conv1d.causal_conv1d_varlen": {
        "causal_conv1d_varlen_states": conv.causal_conv1d_varlen_states,
        "causal_conv1d_varlen_states_ref": conv.causal_conv1d_varlen_states,
    },
    "causal_conv1d.cpp_functions": {
        "causal_conv1d_fwd_function": compiled.conv_fwd,
        "causal_conv1d_bwd_function": compiled.conv_bwd,
        "causal_conv1d_update_function": compiled.conv_update,
    },
    "causal_conv1d_cuda": {
        "causal_conv1d_fwd": compiled.conv_fwd,
        "causal_conv1d_bwd": compiled.conv_bwd,
        "causal_conv1d_update": compiled.conv_update,
    },
    "fla": {"__version__": "0.6.2"},
    "fla.modules": _FLA_CLASSES,
    "fla.modules.activations": _FLA_ACTIVATIONS,
    "fla.modules.activations.ops": _FLA_ACTIVATIONS,
    "fla.modules.causal_conv1d": _FLA_CONV,
    "fla.modules.causal_conv1d.ops": _FLA_CONV,
    "fla.modules.norm": {name: _FLA_CLASSES[name] for name in _FLA_CLASSES.keys() - _FLA_CONV},
    "fla.modules.norm.fused_norm_gate": _FLA_GATED_NORMS,
    "fla.modules.norm.l2norm": _FLA_L2NORM,
    "fla.modules.norm.layernorm": _FLA_NORMS,
    # Where older releases have them.
    "fla.modules.convolution": _FLA_CONV,
    "fla.modules.fused_norm_gate": _FLA_GATED_NORMS,
    "fla.modules.l2norm": _FLA_L2NORM,
    "fla.modules.layernorm": _FLA_NORMS,
    "fla.ops": {**_CHUNK_DELTA, **_RECURRENT_DELTA, **_CHUNK_PLAIN_DELTA, **_RECURRENT_PLAIN_DELTA},
    "fla.ops.delta_rule": {**_CHUNK_PLAIN_DELTA, **_RECURRENT_PLAIN_DELTA},
    "fla.ops.delta_rule.chunk": _CHUNK_PLAIN_DELTA,
    "fla.ops.delta_rule.fused_recurrent": _RECURRENT_PLAIN_DELTA,
    "fla.ops.gated_delta_rule": {**_CHUNK_DELTA, **_RECURRENT_DELTA},
    "fla.ops.gated_delta_rule.chunk": _CHUNK_DELTA,
    "fla.ops.gated_delta_rule.fused_recurrent": _RECURRENT_DELTA,
    "selective_scan_cuda": {"fwd": compiled.scan_fwd, "bwd": compiled.scan_bwd},
    "selective_scan_cuda_core": _VMAMBA_SCAN,
    "selective_scan_cuda_oflex": _VMAMBA_SCAN,
    "mamba_ssm": {
        "__version__": "2.3.2.post1",
        **_named(mamba1.Mamba, mamba2.Mamba2, mamba3.Mamba3, language_model.MambaLMHeadModel),
        **_SCAN,
        **_named(selective_scan.bimamba_inner_fn),
    },
    "mamba_ssm.distributed": {},
    "mamba_ssm.distributed.distributed_utils": dict.fromkeys(
        ("all_reduce", "reduce_scatter"), refuse_tensor_parallelism
    ),
    "mamba_ssm.distributed.tensor_parallel": dict.fromkeys(
        ("ColumnParallelLinear", "RowParallelLinear"), refuse_tensor_parallelism
    ),
    "mamba_ssm.models": {},
    "mamba_ssm.models.config_mamba": _named(language_model.MambaConfig),
    "mamba_ssm.models.mixer_seq_simple": {
        **_named(language_model.create_block, language_model.MixerModel),
        **_named(language_model.MambaLMHeadModel, language_model.MambaConfig),
        **_named(mamba1.Mamba, mamba2.Mamba2, mha.MHA, blocks.GatedMLP, blocks.Block),
        **_NORMS,
        "_init_weights": initialisation.init_weights,
    },
    "mamba_ssm.modules": {},
    "mamba_ssm.modules.block": _named(blocks.Block),
    "mamba_ssm.modules.mamba_simple": {
        "Mamba": mamba1.Mamba,
        "Block": blocks.Block1x,
        **_SCAN,
        **_CONV,
        **_NORMS,
    },
    "mamba_ssm.modules.mamba2": _named(mamba2.Mamba2),
    "mamba_ssm.modules.mamba2_simple": _named(mamba2.Mamba2Simple),
    "mamba_ssm.modules.mamba3": _named(mamba3.Mamba3),
    "mamba_ssm.modules.mha": _named(mha.MHA),
    "mamba_ssm.modules.mlp": _named(blocks.GatedMLP),
    "mamba_ssm.modules.ssd_minimal": _named(ssd_minimal.segsum, ssd_minimal.ssd_minimal_discrete),
    "mamba_ssm.ops": {},
    "mamba_ssm.ops.cute": {},
    "mamba_ssm.ops.cute.mamba3": {},
    "mamba_ssm.ops.cute.mamba3.mamba3_step_fn": _named(mamba3_scan.mamba3_step_fn),
    "mamba_ssm.ops.selective_scan_interface": {
        **_SCAN,
        **_VIM,
        "selective_scan_ref": selective_scan.selective_scan_fn,
        "mamba_inner_ref": selective_scan.mamba_inner_fn,
        "bimamba_inner_ref": selective_scan.bimamba_inner_fn,
    },
    "mamba_ssm.ops.tilelang": {},
    "mamba_ssm.ops.tilelang.mamba3": {},
    "mamba_ssm.ops.tilelang.mamba3.mamba3_mimo": _named(mamba3_scan.mamba3_mimo),
    "mamba_ssm.ops.triton": {},
    "mamba_ssm.ops.triton.layer_norm": {
        **_NORMS,
        "layer_norm_ref": norms.layer_norm_ref,
        "rms_norm_ref": partial(norms.layer_norm_ref, is_rms_norm=True),
    },
    "mamba_ssm.ops.triton.layernorm": {
        "RMSNorm": norms.RMSNorm,
        "layer_norm_fn": norms.layer_norm_fn_1x,
        "rms_norm_fn": norms.rms_norm_fn_1x,
        "layer_norm_ref": norms.layer_norm_ref_1x,
        "rms_norm_ref": partial(norms.layer_norm_ref_1x, is_rms_norm=True),
    },
    "mamba_ssm.ops.triton.layernorm_gated": {
        **_named(gated_norms.RMSNorm, gated_norms.LayerNorm),
        **_named(gated_norms.rmsnorm_fn, gated_norms.layernorm_fn),
        "rms_norm_ref": gated_norms.rmsnorm_fn,
        "_layer_norm_fwd": gated_norms.layer_norm_fwd,
    },
    "mamba_ssm.ops.triton.mamba3": {},
    "mamba_ssm.ops.triton.mamba3.mamba3_mimo_rotary_step": _named(
        mamba3_scan.apply_rotary_qk_inference_fwd
    ),
    "mamba_ssm.ops.triton.mamba3.mamba3_siso_combined": _named(mamba3_scan.mamba3_siso_combined),
    "mamba_ssm.ops.triton.selective_state_update": {
        "selective_state_update": selective_scan.selective_state_update,
        "selective_state_update_ref": selective_scan.selective_state_update,
    },
    "mamba_ssm.ops.triton.ssd_combined": {
        **_named(ssd.mamba_chunk_scan_combined, ssd.mamba_split_conv1d_scan_combined),
        "_mamba_chunk_scan_combined_fwd": ssd.chunk_scan_fwd,
    },
    "mamba_ssm.utils": {},
    "mamba_ssm.utils.generation": _named(
        generation.GenerationMixin, caches.InferenceParams, generation.decode, generation.sample
    ),
    "mamba_ssm.utils.hf": _named(language_model.load_config_hf, language_model.load_state_dict_hf),
    "mamba_ssm.utils.torch": {
        "custom_fwd": partial(custom_fwd, device_type="cuda"),
        "custom_bwd": partial(custom_bwd, device_type="cuda"),
    },
}
ROOTS = frozenset(name for name in PACKAGES if "." not in name)
