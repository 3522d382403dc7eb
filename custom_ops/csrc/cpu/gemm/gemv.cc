// The outputs are divided into four streams of rows, which a core reads faster than one. A pass
// multiplies a row of each stream by as many tokens as the registers hold, and upcasts the weights
// on the way. Memory bandwidth bounds it, so every pass prefetches its share of what comes next.
#include "cpu/gemm/gemv.h"

#include <array>
#include <utility>

HWY_BEFORE_NAMESPACE();
namespace ssmrt::cpu::HWY_NAMESPACE {
namespace {

constexpr int kRowStreams = 4;
constexpr int kTokensInPass = kRegisters == 32 ? 5 : 3;

struct GemvPass {
  Matrix in;
  int64_t depth;
  const void* rows[kRowStreams];
  // It prefetches from this many bytes past the start of each row, and advances with each vector.
  int64_t ahead, advance;
};

template <class W, int kTokens>
void run_gemv_pass(const GemvPass& pass, float (*results)[kRowStreams]) {
  Vec sums[kTokens][kRowStreams];
  const W* rows[kRowStreams];
  SSMRT_UNROLL
  for (int i = 0; i < kTokens * kRowStreams; ++i) sums[i / kRowStreams][i % kRowStreams] = zeros();
  SSMRT_UNROLL
  for (int r = 0; r < kRowStreams; ++r) rows[r] = static_cast<const W*>(pass.rows[r]);
  int64_t ahead = pass.ahead;
  for_each_vector(pass.depth, [&](int64_t k, int64_t lanes) SSMRT_INLINE_LAMBDA {
    Vec inputs[kTokens];
    SSMRT_UNROLL
    for (int t = 0; t < kTokens; ++t) inputs[t] = load(pass.in.data + t * pass.in.pitch + k, lanes);
    SSMRT_UNROLL
    for (int r = 0; r < kRowStreams; ++r) {
      prefetch_line(reinterpret_cast<uintptr_t>(rows[r]) + ahead);
      const Vec weights = load_upcast(rows[r] + k, lanes);
      SSMRT_UNROLL
      for (int t = 0; t < kTokens; ++t) sums[t][r] = hn::MulAdd(inputs[t], weights, sums[t][r]);
    }
    ahead += pass.advance;
  });
  SSMRT_UNROLL
  for (int t = 0; t < kTokens; ++t) store_lane_sums(sums[t], results[t], kRowStreams);
}

// Entry i takes i + 1 tokens.
template <class W, int... kIndex>
constexpr auto gemv_passes(std::integer_sequence<int, kIndex...>) {
  return std::array{&run_gemv_pass<W, kIndex + 1>...};
}

template <class W>
constexpr auto kGemvPasses = gemv_passes<W>(std::make_integer_sequence<int, kTokensInPass>());

}  // namespace

void gemv(Matrix in, int64_t tokens, int64_t depth, DType weight_type, const void* weights,
          Range outputs, const Tile& out) {
  constexpr int64_t kAhead = 2048;
  const auto& run_pass = weight_type == DType::kFloat32   ? kGemvPasses<float>
                         : weight_type == DType::kFloat16 ? kGemvPasses<hwy::float16_t>
                                                          : kGemvPasses<hwy::bfloat16_t>;
  const Input matrix(weight_type, weights, depth);
  const int64_t size = size_of(weight_type), apart = ceil_div(outputs.size(), kRowStreams);
  const int64_t passes = ceil_div(tokens, kTokensInPass), together = ceil_div(tokens, passes);
  const int64_t share = depth * size / passes;  // of a row's bytes, for a pass to prefetch
  GemvPass pass{in, depth, {}, 0, ceil_div(kLanes * size, passes)};
  for (int64_t first = 0; first < apart; ++first) {
    for (int r = 0; r < kRowStreams; ++r) {  // a stream that has ended repeats the last row
      pass.rows[r] =
          matrix.address(std::min(outputs.begin + first + r * apart, outputs.end - 1), 0);
    }
    float sums[kMostGemvTokens][kRowStreams];
    pass.ahead = kAhead + (passes - 1) * share;
    for (int64_t t = 0; t < tokens; t += together, pass.ahead += share) {
      pass.in.data = in.data + t * in.pitch;
      run_pass[std::min(together, tokens - t) - 1](pass, sums + t);
    }
    for (int64_t t = 0; t < tokens; ++t) {
      for (int64_t r = 0, o = first; o < outputs.size(); o += apart) out[t][o] = sums[t][r++];
    }
  }
}

}  // namespace ssmrt::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
