"""The ops of the `ai.ssmrt` domain, as PyTorch functions."""

from ssmrt.custom_ops.core.op import DOMAIN, OPS, VERSION, Op, references_only
from ssmrt.custom_ops.ops.attention import attention
from ssmrt.custom_ops.ops.cached_attention import cached_attention, rotary_embedding
from ssmrt.custom_ops.ops.causal_conv1d import causal_conv1d
from ssmrt.custom_ops.ops.depthwise_conv import depthwise_conv
from ssmrt.custom_ops.ops.directional_conv1d import directional_conv1d
from ssmrt.custom_ops.ops.directional_scan import directional_scan
from ssmrt.custom_ops.ops.gated_delta_rule import gated_delta_rule
from ssmrt.custom_ops.ops.mamba3_scan import mamba3_scan
from ssmrt.custom_ops.ops.moe import moe
from ssmrt.custom_ops.ops.quantized_embedding import quantized_embedding
from ssmrt.custom_ops.ops.quantized_linear import quantized_linear
from ssmrt.custom_ops.ops.quantized_moe import quantized_moe
from ssmrt.custom_ops.ops.rms_norm import rms_norm
from ssmrt.custom_ops.ops.selective_scan import selective_scan
from ssmrt.custom_ops.ops.ssd_scan import ssd_scan

__all__ = [
    "DOMAIN",
    "OPS",
    "VERSION",
    "Op",
    "attention",
    "cached_attention",
    "causal_conv1d",
    "depthwise_conv",
    "directional_conv1d",
    "directional_scan",
    "gated_delta_rule",
    "mamba3_scan",
    "moe",
    "quantized_embedding",
    "quantized_linear",
    "quantized_moe",
    "references_only",
    "rms_norm",
    "rotary_embedding",
    "selective_scan",
    "ssd_scan",
]
