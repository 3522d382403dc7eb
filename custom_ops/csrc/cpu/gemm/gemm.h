// A single-threaded GEMM on unquantised weights, stored with a row for each output.
#pragma once

#include "cpu/simd/convert.h"
#include "cpu/tasks.h"

HWY_BEFORE_NAMESPACE();
namespace ssmrt::cpu::HWY_NAMESPACE {

class DenseGemm {
 public:
  // With more tokens or outputs, the inputs and the sums would not fit the L2 cache.
  static constexpr int64_t kMostTokens = kLanes > 8 ? 128 : 64, kMostOutputs = 384;

  DenseGemm(DType weight_type, int64_t depth, int64_t most_tokens, int64_t most_outputs);

  // Sets the inputs, (tokens, depth), which must last until the next call.
  void take(Matrix in, int64_t tokens);
  // out (tokens, outputs) = in * weights[outputs]^T.
  void project(const void* weights, Range outputs, const Tile& out) const;

 private:
  Matrix block(const Input& weights, int64_t row, int64_t rows, int64_t column,
               int64_t count) const;
  void along_tokens(const Input& weights, Range outputs, const Tile& out) const;

  const DType weight_type_;
  const int64_t depth_;
  const Buffer converted_;
  const Buffer panels_;  // for each kPanel tokens, (depth, kPanel)
  const Tile sums_;      // (outputs, tokens)
  Matrix in_{};
  int64_t tokens_ = 0;
};

}  // namespace ssmrt::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
