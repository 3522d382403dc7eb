// A GEMM on bf16 blocks, for activations and weights of any type.
#pragma once

#include <functional>

#include "cpu/gemm/bf16_blocks.h"

#if SSMRT_AMX

HWY_BEFORE_NAMESPACE();
namespace ssmrt::cpu::HWY_NAMESPACE {

// x (tokens, depth) * weights (features, depth)^T. Quantised weights are rounded to bf16, and so are
// the inputs that meet them, which is finer than the 8 bits of the other quantised kernels.
struct Bf16Gemm {
  // Gets the sums of up to 32 tokens and 32 features, in rows of 32, and may change them.
  using Finish = std::function<void(Range tokens, Range features, float* sums)>;

  Bf16Product product;
  int64_t depth;
  DType x_type;
  Rows x;
  int x_parts;
  DType weight_type;
  const void* weights;  // null if they are quantised
  QuantizedMatrix quantized;

  // On this thread. Quantised features must start at a band.
  void run(Range tokens, Range features, const Finish& finish) const;
  // On the context's threads.
  void run(int64_t tokens, int64_t features, const Finish& finish, const Context& context) const;

 private:
  int weight_parts() const { return weights ? parts_of(weight_type) : 1; }
  void pack_weights(Range features, Range inputs, Bf16Blocks to) const;
  Upcoming weights_at(Range features, int64_t input) const;
};

// Whether blocks beat the kernels on fp32 or bytes. Quantised weights have the type kUInt8. The more
// work it is to pack the weights, the more tokens must share it.
inline bool blocks_suit(Bf16Product product, int64_t tokens, DType x_type, DType weight_type) {
  if (product == Bf16Product::kAmx) {
    return tokens > (weight_type == DType::kBFloat16 ? 8 : weight_type == DType::kUInt8 ? 24 : 48);
  }
  return product == Bf16Product::kDot && tokens > 24 && x_type == DType::kBFloat16 &&
         weight_type == DType::kBFloat16;
}

}  // namespace ssmrt::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
