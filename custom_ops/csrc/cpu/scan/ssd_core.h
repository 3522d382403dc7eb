// The recurrence that the Mamba-2 and Mamba-3 scans share. For one head, with `rank` rows a token:
//
//     y_t = e^{a_t} S_{t-1} c_t + g_t sum_r (b_tr . c_t) x_tr
//     S_t = e^{a_t} S_{t-1} + w_t sum_r x_tr b_tr^T
#pragma once

#include "cpu/simd/simd.h"
#include "cpu/tasks.h"

HWY_BEFORE_NAMESPACE();
namespace ssmrt::cpu::HWY_NAMESPACE {

// Up to this many tokens, stepping through a sequence costs less than transposing its state.
inline constexpr int64_t kMostSteps = 6;

template <class Op>
std::optional<Declined> declines_chunks(const Op& op, const Context&) {
  if (op.sequences.max_length <= 1) return Declined::kTooSmall;
  return std::nullopt;
}

// A task's share of a scan: consecutive heads of one group, in one sequence.
struct HeadBlock {
  int64_t sequence, group;
  Range heads;
};

// Divides a scan into blocks whose states stay in the L2 cache, and runs `scan` on each.
template <class Op, class Scan>
void for_each_head_block(const Op& op, const Context& context, const Scan& scan) {
  const int64_t per_group = op.heads / op.groups, state_size = op.head_dim * op.d_state;
  const int64_t threads = useful_threads(
      context, (2.0 * op.sequences.tokens + 4.0 * op.sequences.count) * op.heads * state_size);
  const Split split = split_evenly(per_group, (1 << 16) / state_size,
                                   full_sequences(op.sequences) * op.groups, threads);
  parallel_for(context, threads, op.sequences.count * op.groups * split.parts, [&](int64_t task) {
    const int64_t group = task / split.parts % op.groups, first = group * per_group;
    const Range part = split[task % split.parts];
    scan(HeadBlock{task / split.parts / op.groups, group, {first + part.begin, first + part.end}});
  });
}

// The states of a few heads, each transposed to (d_state, head_dim) as `SsdChunk` wants it.
class SsdStates {
 public:
  SsdStates(int64_t heads, int64_t head_dim, int64_t d_state);

  // From and to (heads, head_dim, d_state). A null source is a state of zeros.
  void read(const float* state);
  void write(float* state) const;

  float* operator[](int64_t head) const { return tile_[head * d_state_]; }
  int64_t pitch() const { return tile_.pitch(); }

 private:
  int64_t heads_, head_dim_, d_state_;
  Tile tile_;
};

// Advances a state by a chunk of tokens with GEMMs. Fill `b` and `c` and call `correlate`. Then,
// for each head that shares them, fill `x`, call `advance` and read `y`.
class SsdChunk {
 public:
  SsdChunk(int64_t capacity, int64_t rank, int64_t head_dim, int64_t d_state);

  void correlate(int64_t tokens);

  // One `a`, `w` and `g` for each token; `a` is read as whole vectors.
  void advance(float* state, const float* a, const float* w, const float* g);

  const Tile b, c;  // (tokens * rank, d_state)
  const Tile x, y;  // (tokens * rank, head_dim)

 protected:
  void weigh_scores(const float* a, const float* w, const float* g);

  int64_t rank_, head_dim_, d_state_, tokens_ = 0;
  Tile b_transposed_, scores_, mixing_, weighted_x_;
  Buffer decay_, since_start_, until_end_;
};

// One token's update of one head, straight on a (head_dim, d_state) state:
//
//     to = decay from + sum_i x_i b_i^T        y_r = to c_r
struct SsdStep {
  int64_t head_dim, d_state;
  int64_t terms;  // rows of x and b
  int64_t rank;   // rows of c and y
  const Tile &x, &b, &c, &y;

  // `from` is null for zeros, and may be `to`.
  void operator()(float decay, const float* from, float* to) const;
  // Only y_0 = state c_0.
  void read(const float* state) const;
};

}  // namespace ssmrt::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
