// With AMX, converting the operands takes longer than multiplying them.
#include "cpu/scan/ssd_bf16_chunk.h"

#include <cmath>
#include <numeric>

#if SSMRT_AMX

HWY_BEFORE_NAMESPACE();
namespace ssmrt::cpu::HWY_NAMESPACE {
namespace {

constexpr int kStateParts = 2;

}  // namespace

SsdBf16Chunk::SsdBf16Chunk(int64_t capacity, int64_t head_dim, int64_t d_state, Bf16Product product)
    : SsdChunk(capacity, 1, head_dim, d_state),
      multiply_(product),
      state_steps_(d_state / kBlockSide),
      readers_(capacity * d_state / 2),
      writers_(capacity * d_state / 2),
      left_(capacity * capacity / 2),
      right_(std::max(kStateParts * capacity, d_state) * kBlockSide / 2) {}

void SsdBf16Chunk::correlate(Rows keys, Rows queries, int64_t tokens) {
  tokens_ = tokens;
  token_steps_ = ceil_div(tokens, kBlockSide);
  for (int64_t source = token_steps_ - 1; source >= 0; --source) {
    const int64_t first = source * kBlockSide, count = std::min(kBlockSide, tokens - first);
    pack_left(DType::kBFloat16, {queries.row<uint16_t>(first), queries.stride}, count, d_state_,
              {blocks(readers_) + source * state_steps_});
    pack_right_transposed(DType::kBFloat16, {keys.row<uint16_t>(first), keys.stride}, count,
                          d_state_, {blocks(right_)});
    for (int64_t reader = source; reader < token_steps_; ++reader) {
      multiply_({blocks(readers_) + reader * state_steps_}, {blocks(right_)}, state_steps_,
                scores_[reader * kBlockSide] + first, scores_.pitch(), false);
    }
  }
  for (int64_t n = 0; n < state_steps_; ++n) {
    pack_left_transposed({keys.row<uint16_t>(0) + n * kBlockSide, keys.stride}, tokens,
                         blocks(writers_) + n * token_steps_);
  }
}

void SsdBf16Chunk::advance(float* state, const float* a, const float* w, const float* g) {
  const int64_t pitch = x.pitch();
  const Bf16Blocks right{blocks(right_)}, weighted{blocks(right_), kStateParts};
  for (int64_t p = 0; p < head_dim_; p += kBlockSide) {
    pack_right({state + p, pitch}, nullptr, d_state_, right);
    for (int64_t t = 0; t < token_steps_; ++t) {
      multiply_({blocks(readers_) + t * state_steps_}, right, state_steps_, y[t * kBlockSide] + p,
                pitch, false);
    }
  }

  weigh_scores(a, w, g);
  for (int64_t t = 0; t < token_steps_; ++t) {
    const Range rows = Range{t, t + 1}.scaled(kBlockSide, tokens_);
    pack_left(DType::kFloat32, {mixing_[rows.begin], mixing_.pitch()}, rows.size(), rows.end,
              {blocks(left_) + t * token_steps_});
  }
  for (int64_t t = 0; t < tokens_; ++t) scale(y[t], head_dim_, since_start_[t], y[t]);
  const float decay = std::exp(std::accumulate(a, a + tokens_, 0.0f));
  for (int64_t n = 0; n < d_state_; ++n)
    scale(state + n * pitch, head_dim_, decay, state + n * pitch);

  for (int64_t p = 0; p < head_dim_; p += kBlockSide) {
    pack_right({x[0] + p, pitch}, nullptr, tokens_, right);
    for (int64_t t = 0; t < token_steps_; ++t) {
      multiply_({blocks(left_) + t * token_steps_}, right, t + 1, y[t * kBlockSide] + p, pitch,
                true);
    }
    pack_right({x[0] + p, pitch}, until_end_.data(), tokens_, weighted);
    for (int64_t n = 0; n < state_steps_; ++n) {
      multiply_({blocks(writers_) + n * token_steps_}, weighted, token_steps_,
                state + n * kBlockSide * pitch + p, pitch, true);
    }
  }
}

}  // namespace ssmrt::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
