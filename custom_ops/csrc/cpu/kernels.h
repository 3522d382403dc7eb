// The CPU kernels' entry points. Arguments arrive validated, with at least one output element.
#pragma once

#include <cstddef>

#include "ops/attention.h"
#include "ops/cached_attention.h"
#include "ops/causal_conv1d.h"
#include "ops/depthwise_conv.h"
#include "ops/gemm.h"
#include "ops/mamba3_scan.h"
#include "ops/moe.h"
#include "ops/quantized_embedding.h"
#include "ops/quantized_linear.h"
#include "ops/rms_norm.h"
#include "ops/scan_backward.h"
#include "ops/selective_scan.h"
#include "ops/ssd_scan.h"
#include "tune/candidate.h"

namespace ssmrt::cpu {

// The host's thread pool.
struct Context {
  // Runs task(data, 0) to task(data, count - 1), on the calling thread too, and returns when all
  // have ended. If a task throws, the exception is rethrown here.
  void (*parallel_for)(const void* pool, size_t count, void (*task)(void* data, size_t index),
                       void* data);
  const void* pool;
  int threads;  // the pool's size as far as the host tells it: a hint for dividing the work
  Chooser* chooser = nullptr;  // for run_best; the registry sets it
};

// The instruction set whose kernels run: "scalar", "avx2", "avx512" or "neon".
const char* simd_level();

void run(const Attention& op, const Context& context);
void run(const CachedAttention& op, const Context& context);
void run(const CausalConv1d& op, const Context& context);
void run(const DepthwiseConv& op, const Context& context);
void run(const Gemm& gemm, const Context& context);
void run(const Mamba3Scan& op, const Context& context);
void run(const Moe& op, const Context& context);
void run(const Pointwise& map, const Context& context);
void run(const QuantizedEmbedding& op, const Context& context);
void run(const QuantizedLinear& op, const Context& context);
void run(const RmsNorm& op, const Context& context);
void run(const SelectiveScan& op, const Context& context);
void run(const SsdScan& op, const Context& context);
void run(const Backward<SelectiveScan>& op, const Context& context);
void run(const Backward<SsdScan>& op, const Context& context);

}  // namespace ssmrt::cpu
