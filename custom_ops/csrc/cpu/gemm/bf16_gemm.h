// A GEMM on bf16 blocks, for activations and weights of any type.
#pragma once

#include <functional>

#include "cpu/gemm/bf16_blocks.h"

#if SSMRT_AMX

HWY_BEFORE_NAMESPACE();
namespace ssmrt::cpu::HWY_NAMESPACE {

// x (tokens, depth) * weights (features, depth)^T, to the precision of `activations`.
//
// Quantised weights are dequantised, and keep 8 bits under bf16 activations and 16 under others.
// The inputs that meet them are rounded to bf16, which is finer than the other quantised kernels'
// 8-bit integers. AMX's int8 products are no faster than VNNI here, as each must be scaled after 32
// inputs.
struct Bf16Gemm {
  // Gets the sums of up to 32 tokens and 32 features, in rows of 32, and may change them.
  using Finish = std::function<void(Range tokens, Range features, float* sums)>;

  Bf16Product product;
  int64_t depth;
  DType x_type;
  Rows x;
  DType activations;  // x_type, unless x is a copy in fp32
  DType weight_type;
  const void* weights;  // null if they are quantised
  QuantizedMatrix quantized;

  // On this thread. It takes up to 512 tokens, and quantised features must start at a band.
  void run(Range tokens, Range features, const Finish& finish) const;
  // On the context's threads.
  void run(int64_t tokens, int64_t features, const Finish& finish, const Context& context) const;

 private:
  int x_parts() const { return weights ? parts_of(activations) : 1; }
  int weight_parts() const {
    return weights ? parts_of(weight_type) : std::min(parts_of(activations), 2);
  }
  int64_t longest_run(int64_t token_blocks) const;  // in steps of K
  void pack_weights(Range features, Range inputs, Bf16Blocks to) const;
  Upcoming weights_at(Range features, int64_t input) const;
};

// Whether blocks beat the kernels on fp32 or bytes. Quantised weights have the type kUInt8. The
// more work it is to pack the weights, the more tokens must share it. With five or six products of
// parts, AMX gains up to 2x on one core, but nothing when all the cores use it.
inline bool blocks_suit(Bf16Product product, int64_t tokens, DType x_type, DType weight_type) {
  if (product == Bf16Product::kAmx) {
    if (weight_type == DType::kBFloat16) return tokens > 8;
    return tokens > 64 && (weight_type == DType::kUInt8 || x_type == DType::kFloat16);
  }
  return product == Bf16Product::kDot && bf16_dot_product_beats_fma() && tokens > 24 &&
         x_type == DType::kBFloat16 && weight_type == DType::kBFloat16;
}

}  // namespace ssmrt::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
