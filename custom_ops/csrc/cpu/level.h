// The kernels as built for one instruction set.
#pragma once

#include "cpu/kernels.h"

namespace ssmrt::cpu {

template <class Op>
using Kernel = void (*)(const Op& op, const Context& context);

struct Level {
  Kernel<Attention> attention;
  Kernel<CachedAttention> cached_attention;
  Kernel<CausalConv1d> causal_conv1d;
  Kernel<DepthwiseConv> depthwise_conv;
  Kernel<Gemm> linear;
  Kernel<Mamba3Scan> mamba3_scan;
  Kernel<Moe> moe;
  Kernel<Pointwise> pointwise;
  Kernel<QuantizedEmbedding> quantized_embedding;
  Kernel<QuantizedLinear> quantized_linear;
  Kernel<RmsNorm> rms_norm;
  Kernel<SelectiveScan> selective_scan;
  Kernel<SsdScan> ssd_scan;
  Kernel<Backward<SelectiveScan>> selective_scan_backward;
  Kernel<Backward<SsdScan>> ssd_scan_backward;
};

// Each is defined by one build of level.cc; the last two exist only on x86-64.
extern const Level kBaselineLevel, kAvx2Level, kAvx512Level;

// Whether the processor has VNNI, or Arm's dot product, at the width of the level in use.
bool has_byte_dot_product();

}  // namespace ssmrt::cpu
