// A chunk of the SSD scan whose GEMMs run on bf16 blocks.
#pragma once

#include "cpu/gemm/bf16_blocks.h"
#include "cpu/scan/ssd_core.h"

#if SSMRT_AMX

HWY_BEFORE_NAMESPACE();
namespace ssmrt::cpu::HWY_NAMESPACE {

// It is used as SsdChunk is, with a rank of 1 and sizes that are whole blocks. The
// operands of y are rounded to bf16, as y itself will be, but what is added to the state
// keeps 16 bits.
class SsdBf16Chunk : public SsdChunk {
 public:
  SsdBf16Chunk(int64_t capacity, int64_t head_dim, int64_t d_state, Bf16Product product);

  // It takes the rows of b and c where they lie, and leaves those two tiles unused.
  void correlate(Rows keys, Rows queries, int64_t tokens);
  void advance(float* state, const float* a, const float* w, const float* g);

 private:
  Bf16Block* blocks(const Buffer& memory) const {
    return reinterpret_cast<Bf16Block*>(memory.data());
  }

  const Bf16Multiplier multiply_;
  const int64_t state_steps_;
  int64_t token_steps_ = 0;
  const Buffer readers_, writers_;  // c and b^T as left operands, which all heads share
  const Buffer left_, right_;
};

}  // namespace ssmrt::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
