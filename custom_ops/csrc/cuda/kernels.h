// The CUDA kernels' entry points. Arguments arrive validated, with at least one output element, and
// the context's device is current. A kernel only enqueues work, and throws if a launch fails.
#pragma once

#include "cuda/runtime/context.h"
#include "ops/attention.h"
#include "ops/batch_upload.h"
#include "ops/cached_attention.h"
#include "ops/causal_conv1d.h"
#include "ops/depthwise_conv.h"
#include "ops/mamba3_scan.h"
#include "ops/moe.h"
#include "ops/pointwise.h"
#include "ops/quantized_embedding.h"
#include "ops/quantized_linear.h"
#include "ops/rms_norm.h"
#include "ops/sampling.h"
#include "ops/selective_scan.h"
#include "ops/ssd_scan.h"

namespace ssmrt::cuda {

void run(const Attention& op, const Context& context);
void run(const CachedAttention& op, const Context& context);
void run(const CausalConv1d& op, const Context& context);
void run(const DepthwiseConv& op, const Context& context);
void run(const Mamba3Scan& op, const Context& context);
void run(const Moe& op, const Context& context);
void run(const QuantizedEmbedding& op, const Context& context);
void run(const QuantizedLinear& op, const Context& context);
void run(const RmsNorm& op, const Context& context);
void run(const SelectiveScan& op, const Context& context);
void run(const SsdScan& op, const Context& context);
// The same on a pool that really holds bf16. False, with nothing run, unless the pipeline suits.
bool run_pipelined_on_bf16(const SsdScan& op, const Context& context);
// For a packed call with slots, in place on a pool of bf16. `offsets` is the host's copy.
void run_on_bf16_state(const SsdScan& op, const int32_t* offsets, Context& context);

// The kernels that only compiled graphs use.
void run(const Pointwise& map, const Context& context);
void run(const BatchUpload& upload, const Context& context);
void run(const Sampling& sampling, const Context& context);

}  // namespace ssmrt::cuda
