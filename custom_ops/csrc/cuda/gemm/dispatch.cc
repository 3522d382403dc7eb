// The one list of GEMM candidates, for compiled graphs and for QuantizedLinear. The thresholds come
// from `python -m benchmarks.gpu_gemm` on an H100.
#include "core/bucket.h"
#include "cuda/gemm/cublaslt.h"
#include "cuda/gemm/kernels.h"
#include "cuda/kernels.h"
#include "cuda/runtime/nvtx.h"
#include "cuda/runtime/timer.h"
#include "ops/gemm_unfused.h"
#include "ops/gemv_limits.h"
#include "tune/tuner.h"

namespace ssmrt::cuda {
namespace {

bool has_few_rows(const Gemm& gemm, const Context& context) { return gemm.m <= context.few_tokens; }

// The other kernels for fp32 are slow to start, so it pays to fill one pass of 8 rows, or two if
// the weights stay in L2 between them.
bool gemv_suits(const Gemm& gemm, const Context& context) {
  const bool is_dense_fp32 = gemm.x.type == DType::kFloat32 && !gemm.quantized.data;
  const int64_t most_rows = gemm.n * gemm.k <= 1 << 22 ? 16 : 8;
  return has_few_rows(gemm, context) || (is_dense_fp32 && gemm.m <= most_rows);
}

// From K = 2560, cuBLASLt and a separate convolution are as fast.
bool gemm_conv_suits(const Gemm& gemm, const Context&) { return gemm.k <= 1024; }

// It needs enough rows for large tiles, and its gain shrinks as K grows.
bool gemm_gated_suits(const Gemm& gemm, const Context&) { return gemm.m >= 1024 && gemm.k <= 2048; }

// With few rows, their tiles leave most of the GPU idle, and cuBLASLt's fp32 kernels are faster.
bool gemm_split_suits(const Gemm& gemm, const Context&) {
  return gemm.weight_type() != DType::kFloat32 || gemm.m * gemm.n >= 1 << 15;
}

std::optional<Declined> needs_dense(const Gemm& gemm, const Context&) {
  return gemm.quantized.data ? std::optional(Declined::kType) : std::nullopt;
}

std::optional<Declined> needs_quantized(const Gemm& gemm, const Context&) {
  return gemm.quantized.data ? std::nullopt : std::optional(Declined::kType);
}

template <RowTile kTile>
Fused run_sm80(const Gemm& gemm, const Context& context) {
  run_unfused(
      gemm, [&](int64_t bytes) { return context.scratch<char>(bytes); },
      [&](const QuantizedLinear& op) { run_qgemm_sm80(op, kTile, context); },
      [&](const auto& op) { run(op, context); });
  return {};
}

std::optional<Declined> cublaslt_declines(const Gemm& gemm, const Context& context) {
  if (gemm.quantized.data || gemm.weight_type() != gemm.x.type) return Declined::kType;
  Gemm product = gemm;
  if (only_adds(gemm)) product.epilogue = {};
  if (!product.is_plain()) return Declined::kOption;
  if (!context.cublaslt) return Declined::kLibrary;
  return std::nullopt;
}

bool cublaslt_suits(const Gemm& gemm, const Context& context) {
  return !has_few_rows(gemm, context);
}

// Asking cuBLASLt whether it has an algorithm is slow, so that waits until it has been chosen. For
// the rare layout that it refuses, the general kernel stands in.
Fused run_cublaslt(const Gemm& gemm, const Context& context) {
  if (context.cublaslt->matmul(gemm, context.stream())) return {};
  return run_gemv_generic(gemm, context);
}

std::optional<Declined> dequantize_cublaslt_declines(const Gemm& gemm, const Context& context) {
  if (const auto declined = dequantize_declines(gemm, context)) return declined;
  if (!context.cublaslt) return Declined::kLibrary;
  return std::nullopt;
}

// It loses to qgemm_sm90 at 256 rows and wins at 512, on most shapes.
bool dequantize_cublaslt_suits(const Gemm& gemm, const Context& context) {
  return gemm.m > (qgemm_sm90_declines(gemm, context) ? 127 : 384);
}

Fused run_dequantize_cublaslt(const Gemm& gemm, const Context& context) {
  if (context.cublaslt->matmul(dequantize(gemm, context), context.stream())) return {};
  return run_sm80<RowTile::kMany>(gemm, context);
}

Gemm after_norm(Gemm gemm, void* normalised) {
  gemm.x = {normalised, gemm.x.type, gemm.k};
  gemm.norm = {};
  return gemm;
}

std::optional<Declined> separate_norm_declines(const Gemm& gemm, const Context& context) {
  if (!gemm.norm.present) return Declined::kOption;
  if (gemm.x.type == DType::kFloat32) return Declined::kType;
  return cublaslt_declines(after_norm(gemm, nullptr), context);
}

// At five rows of 5120 on an H200, the GEMV kernel takes 26 us and these two take 12.
bool separate_norm_suits(const Gemm& gemm, const Context&) {
  return gemm.m > 4 && gemm.m * gemm.k > kMostGemvInputs;
}

Fused run_separate_norm(const Gemm& gemm, const Context& context) {
  void* const normalised = context.scratch<char>(gemm.m * gemm.k * size_of(gemm.x.type));
  run(gemm.norm_into(normalised), context);
  const Gemm rest = after_norm(gemm, normalised);
  if (gemm_small_m_sm90_declines(rest, context)) return run_cublaslt(rest, context);
  return run_gemm_small_m_sm90(rest, context);
}

constexpr Candidate<Gemm, Context, Fused> kCandidates[] = {
    {"separate_norm", run_separate_norm, separate_norm_declines, separate_norm_suits},
    {"gemv", run_gemv, gemv_declines, gemv_suits},
    {"gemm_conv_sm90", run_gemm_conv_sm90, gemm_conv_sm90_declines, gemm_conv_suits},
    {"gemm_gated_sm90", run_gemm_gated_sm90, gemm_gated_sm90_declines, gemm_gated_suits},
    {"gemm_small_m_sm90", run_gemm_small_m_sm90, gemm_small_m_sm90_declines},
    {"gemm_split_sm90", run_gemm_split_sm90, gemm_split_sm90_declines, gemm_split_suits},
    {"gemm_split_sm80", run_gemm_split_sm80, gemm_split_sm80_declines, gemm_split_suits},
    {"cublaslt", run_cublaslt, cublaslt_declines, cublaslt_suits},
    {"dequantize_cublaslt", run_dequantize_cublaslt, dequantize_cublaslt_declines,
     dequantize_cublaslt_suits},
    {"qgemm_sm90", run_qgemm_sm90, qgemm_sm90_declines},
    {"many", run_sm80<RowTile::kMany>, needs_quantized, many_suits},
    {"few", run_sm80<RowTile::kFew>, needs_quantized},
    {"general", run_gemv_generic, needs_dense},
};

std::string bucket_of(const Gemm& gemm) {
  Bucket bucket(gemm.x.type);
  if (gemm.quantized.data) bucket.exact("bits", gemm.quantized.bits);
  bucket.weights(gemm.weight_type(), gemm.x.type);
  bucket.exact("n", gemm.n).exact("k", gemm.k).rounded("m", gemm.m);
  bucket.flag("norm", gemm.norm.present).flag("bias", gemm.projection.bias);
  bucket.flag("gated", gemm.second.weight).flag("epilogue", !gemm.epilogue.is_identity());
  bucket.flag("gating", gemm.gating);
  if (gemm.tail) bucket.exact("tail", gemm.tail->n);
  if (gemm.convolution) {
    const Sequences& sequences = gemm.convolution->sequences;
    bucket.flag(sequences.max_length == 1 || gemm.ring ? "conv=decode"
                : sequences.count == 1                 ? "conv=prefill"
                                                       : "conv=mixed",
                true);
  }
  return bucket.text();
}

}  // namespace

Fused run_candidate(const Gemm& gemm, Chooser& chooser, const Context& context) {
  return run_best(kCandidates, gemm, context, chooser);
}

Fused run(const Gemm& gemm, const Context& context) {
  const NvtxRange range("Gemm");
  Timer timer(context);
  tune::Tuner tuner("Gemm", [&] { return bucket_of(gemm); }, timer);
  // A ring has no scratch copy to time on. It shares the timings of a plain decode step.
  if (tune::Tuner::tunes() && !gemm.ring)
    tuner.tune([&] { return measure_candidates(gemm, context); });
  return run_candidate(gemm, tuner, context);
}

void run(const QuantizedLinear& op, const Context& context) {
  Gemm gemm{};
  gemm.m = op.tokens;
  gemm.n = op.features;
  gemm.k = op.inputs;
  gemm.x = {const_cast<void*>(op.x.data), op.type, op.x.stride};
  gemm.y = {op.y, op.type, op.features};
  gemm.projection.bias = op.bias;
  gemm.quantized = op.weight;
  run(gemm, context);
}

}  // namespace ssmrt::cuda
