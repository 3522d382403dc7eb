// A tile of sums stays in registers over the depth. Each step loads a row of the panel and
// broadcasts one input from each row of `a`, which is read where it lies. FMA throughput bounds it.
#include "cpu/module/microkernel.h"

#include <array>
#include <cmath>
#include <utility>

#include "cpu/simd/math.h"
#include "cpu/simd/transpose.h"

HWY_BEFORE_NAMESPACE();
namespace ssmrt::cpu::HWY_NAMESPACE {
namespace {

template <int kRows, int kVectors>
HWY_NOINLINE void multiply_in_registers(const TileProduct& p) {
  Vec sums[kRows][kVectors];
  const int64_t last_lanes = p.columns - (kVectors - 1) * kLanes;
  const auto each = [&](const auto& body) SSMRT_INLINE_LAMBDA {
    SSMRT_UNROLL
    for (int i = 0; i < kRows * kVectors; ++i) {
      const int r = i / kVectors, v = i % kVectors;
      body(sums[r][v], r, v * kLanes, v + 1 < kVectors ? kLanes : last_lanes);
    }
  };
  const auto read = [&](const Matrix from, int r, int64_t c, int64_t lanes)
                        SSMRT_INLINE_LAMBDA { return load(from.data + r * from.pitch + c, lanes); };
#define SSMRT_EACH_SUM(statement)                                        \
  each([&](Vec& sum, [[maybe_unused]] int r, [[maybe_unused]] int64_t c, \
           [[maybe_unused]] int64_t lanes) SSMRT_INLINE_LAMBDA { statement; })

  if (p.start.data) {
    SSMRT_EACH_SUM(sum = read(p.start, r, c, lanes));
  } else {
    SSMRT_EACH_SUM(sum = zeros());
  }

  const float *a = p.a.data, *b = p.b;
  const int64_t pitch = p.a.pitch;
  uintptr_t ahead = p.ahead;
  const uintptr_t ahead_step = p.ahead_step;
  const uintptr_t below = p.prefetches_a ? kRows * pitch * sizeof(float) : 0;
  for (const float* end = a + p.depth; a != end;) {
    SSMRT_UNROLL
    for (int r = 0; below && r < kRows; ++r) {
      prefetch_line(reinterpret_cast<uintptr_t>(a + r * pitch) + below);
    }
    const float* stop = below ? a + std::min<int64_t>(kLineFloats, end - a) : end;
    do {
      prefetch_line(ahead);
      Vec weights[kVectors];
      SSMRT_UNROLL
      for (int v = 0; v < kVectors; ++v) weights[v] = load(b + v * kLanes);
      SSMRT_UNROLL
      for (int r = 0; r < kRows; ++r) {
        const Vec input = splat(a[r * pitch]);
        SSMRT_UNROLL
        for (int v = 0; v < kVectors; ++v) sums[r][v] = hn::MulAdd(input, weights[v], sums[r][v]);
      }
      b += kVectors * kLanes;
      ahead += ahead_step;
    } while (++a != stop);
  }

  if (p.function == Function::kHardSwish) {
    SSMRT_EACH_SUM(sum = hn::Mul(sum, hard_sigmoid(sum)));
  } else if (p.function != Function::kNone) {
    const float ceiling = p.function == Function::kRelu6 ? 6 : INFINITY;
    SSMRT_EACH_SUM(sum = at_most(at_least(sum, 0), ceiling));
  }
  if (p.residual.data) SSMRT_EACH_SUM(sum = hn::Add(sum, read(p.residual, r, c, lanes)));
  float* const out = p.out;
  const int64_t out_pitch = p.out_pitch;
  SSMRT_EACH_SUM(store(sum, out + r * out_pitch + c, lanes));
#undef SSMRT_EACH_SUM
}

template <int... kIndex>
constexpr auto tile_kernels(std::integer_sequence<int, kIndex...>) {
  return std::array{
      &multiply_in_registers<kIndex / kTileVectors + 1, kIndex % kTileVectors + 1>...};
}

}  // namespace

void Panels::pack(const float* weights, float* to) const {
  for (int64_t panel = 0; panel < count(); ++panel) {
    const Range own = columns_of(panel);
    transpose(weights + own.begin * depth, depth, own.size(), depth, to + offset(own, 0),
              padded(own.size()));
  }
}

void multiply_tile(TileProduct& p, int64_t rows) {
  static constexpr auto kKernels =
      tile_kernels(std::make_integer_sequence<int, kTileRows * kTileVectors>());
  kKernels[(rows - 1) * kTileVectors + (p.columns - 1) / kLanes](p);
  for (Matrix* matrix : {&p.a, &p.start, &p.residual}) matrix->data += rows * matrix->pitch;
  p.out += rows * p.out_pitch;
  p.ahead += p.depth * p.ahead_step;
}

}  // namespace ssmrt::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
