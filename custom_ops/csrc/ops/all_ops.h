// The one list of ops. The registry and each device's entry points are generated from it, so an op
// that lacks its schema, bucket or a kernel does not build.
#pragma once

#include "ops/attention.h"
#include "ops/cached_attention.h"
#include "ops/causal_conv1d.h"
#include "ops/depthwise_conv.h"
#include "ops/directional_conv1d.h"
#include "ops/directional_scan.h"
#include "ops/gated_delta_rule.h"
#include "ops/mamba3_scan.h"
#include "ops/moe.h"
#include "ops/quantized_embedding.h"
#include "ops/quantized_linear.h"
#include "ops/rms_norm.h"
#include "ops/selective_scan.h"
#include "ops/ssd_scan.h"

// X(arguments, name of the CPU kernel). The arguments are a struct with schema(), bind() and
// bucket().
#define SSMRT_OPS(X)                         \
  X(Attention, attention)                    \
  X(CachedAttention, cached_attention)       \
  X(CausalConv1d, causal_conv1d)             \
  X(DepthwiseConv, depthwise_conv)           \
  X(DirectionalConv1d, directional_conv1d)   \
  X(DirectionalScan, directional_scan)       \
  X(GatedDeltaRule, gated_delta_rule)        \
  X(Mamba3Scan, mamba3_scan)                 \
  X(Moe, moe)                                \
  X(QuantizedEmbedding, quantized_embedding) \
  X(QuantizedLinear, quantized_linear)       \
  X(RmsNorm, rms_norm)                       \
  X(SelectiveScan, selective_scan)           \
  X(SsdScan, ssd_scan)

// Ops that only add a signature. Each derives from an op above, and runs on that op's kernels.
#define SSMRT_DERIVED_OPS(X) X(QuantizedMoe, moe)
