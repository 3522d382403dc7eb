// The GEMM kernels, as candidates: for each, why it would decline a problem, and its launch.
// dispatch.cc chooses among them.
#pragma once

#include "cuda/runtime/context.h"
#include "ops/gemm.h"
#include "ops/quantized_linear.h"
#include "tune/measure.h"

namespace ssmrt::cuda {

// Whether a problem's whole epilogue is a sum with another matrix that is like y.
inline bool only_adds(const Gemm& gemm) {
  const Epilogue& epilogue = gemm.epilogue;
  return epilogue.function == Function::kNone && epilogue.scale == 1 &&
         epilogue.combine == Combine::kAdd && gemm.other.type == gemm.y.type &&
         gemm.other.stride >= gemm.n;
}

// Weights of any format, with the prologue and epilogue. It reads them once for every 8 rows.
std::optional<Declined> gemv_declines(const Gemm& gemm, const Context& context);
Fused run_gemv(const Gemm& gemm, const Context& context);

// Any problem on unquantised weights. It reads them once for every 4 rows.
Fused run_gemv_generic(const Gemm& gemm, const Context& context);

std::optional<Declined> gemm_small_m_sm90_declines(const Gemm& gemm, const Context& context);
Fused run_gemm_small_m_sm90(const Gemm& gemm, const Context& context);

std::optional<Declined> gemm_conv_sm90_declines(const Gemm& gemm, const Context& context);
Fused run_gemm_conv_sm90(const Gemm& gemm, const Context& context);

std::optional<Declined> gemm_gated_sm90_declines(const Gemm& gemm, const Context& context);
Fused run_gemm_gated_sm90(const Gemm& gemm, const Context& context);

// fp32 activations on unquantised weights, through split products.
std::optional<Declined> gemm_split_sm80_declines(const Gemm& gemm, const Context& context);
Fused run_gemm_split_sm80(const Gemm& gemm, const Context& context);
std::optional<Declined> gemm_split_sm90_declines(const Gemm& gemm, const Context& context);
Fused run_gemm_split_sm90(const Gemm& gemm, const Context& context);

std::optional<Declined> qgemm_sm90_declines(const Gemm& gemm, const Context& context);
Fused run_qgemm_sm90(const Gemm& gemm, const Context& context);

// Any problem on quantised weights, in tiles of 8 rows (kFew) or 64 (kMany).
enum class RowTile { kFew, kMany };
void run_qgemm_sm80(const QuantizedLinear& op, RowTile tile, const Context& context);
// Whether the tiles of 64 rows would keep enough of the GPU busy.
bool many_suits(const Gemm& gemm, const Context& context);

// Writes the weights to scratch memory in x's type, and returns the same problem on those.
std::optional<Declined> dequantize_declines(const Gemm& gemm, const Context& context);
Gemm dequantize(Gemm gemm, const Context& context);

// Runs the candidate that `chooser` picks.
Fused run_candidate(const Gemm& gemm, Chooser& chooser, const Context& context);
// Checks and times the candidates. It returns nothing if the GPU has no room to.
std::vector<tune::Timing> measure_candidates(const Gemm& gemm, const Context& context);

}  // namespace ssmrt::cuda
