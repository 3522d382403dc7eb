// With AMX, converting the operands takes longer than multiplying them.
#include "cpu/scan/ssd_bf16_chunk.h"

#include <cmath>
#include <numeric>

#include "cpu/simd/transpose.h"

#if SSMRT_AMX

HWY_BEFORE_NAMESPACE();
namespace ssmrt::cpu::HWY_NAMESPACE {
namespace {

constexpr int kStateParts = 2;

// Packs up to 32 of a tile's `rows`, from number `first` on.
void pack_rows_left(const Tile& tile, int64_t first, int64_t rows, int64_t depth, Bf16Block* to) {
  pack_left(DType::kFloat32, {tile[first], tile.pitch()}, std::min(kBlockSide, rows - first), depth,
            {to});
}

}  // namespace

SsdBf16Chunk::SsdBf16Chunk(int64_t capacity, int64_t head_dim, int64_t d_state, Bf16Product product)
    : SsdChunk(capacity, 1, head_dim, d_state),
      multiply_(product),
      state_steps_(d_state / kBlockSide),
      readers_(capacity * d_state / 2),
      writers_(capacity * d_state / 2),
      left_(capacity * capacity / 2),
      right_(std::max(kStateParts * capacity, d_state) * kBlockSide / 2) {}

void SsdBf16Chunk::correlate(int64_t tokens) {
  tokens_ = tokens;
  token_steps_ = ceil_div(tokens, kBlockSide);
  for (int64_t source = token_steps_ - 1; source >= 0; --source) {
    const int64_t first = source * kBlockSide;
    pack_rows_left(c, first, tokens, d_state_, blocks(readers_) + source * state_steps_);
    pack_right_transposed(DType::kFloat32, {b[first], b.pitch()},
                          std::min(kBlockSide, tokens - first), d_state_, {blocks(right_)});
    for (int64_t reader = source; reader < token_steps_; ++reader) {
      multiply_({blocks(readers_) + reader * state_steps_}, {blocks(right_)}, state_steps_,
                scores_[reader * kBlockSide] + first, scores_.pitch(), false);
    }
  }
  transpose_padded(b[0], b.pitch(), tokens, d_state_, b_transposed_[0], b_transposed_.pitch());
  for (int64_t n = 0; n < state_steps_; ++n) {
    pack_rows_left(b_transposed_, n * kBlockSide, d_state_, tokens,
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
    pack_rows_left(mixing_, t * kBlockSide, tokens_, std::min(tokens_, (t + 1) * kBlockSide),
                   blocks(left_) + t * token_steps_);
  }
  for (int64_t t = 0; t < tokens_; ++t) scale(y[t], head_dim_, since_start_[t], y[t]);
  const float decay = std::exp(std::accumulate(a, a + tokens_, 0.0f));
  for (int64_t n = 0; n < d_state_; ++n) scale(state + n * pitch, head_dim_, decay, state + n * pitch);

  for (int64_t p = 0; p < head_dim_; p += kBlockSide) {
    pack_right({x[0] + p, pitch}, nullptr, tokens_, right);
    for (int64_t t = 0; t < token_steps_; ++t) {
      multiply_({blocks(left_) + t * token_steps_}, right, t + 1, y[t * kBlockSide] + p, pitch, true);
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
