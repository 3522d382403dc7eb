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

// Loads and stores the vectors of a row, of which the last may be partial.
template <int kVectors>
class RowAccess {
 public:
  explicit RowAccess(int64_t columns) : lanes_(columns - (kVectors - 1) * kLanes) {}

  HWY_INLINE Vec read(const float* row, int v) const {
    if (v + 1 < kVectors) return load(row + v * kLanes);
    if constexpr (kMasksAreFree) return hn::MaskedLoad(mask_, kTag, row + v * kLanes);
    return load(row + v * kLanes, lanes_);
  }
  HWY_INLINE void write(Vec value, float* row, int v) const {
    if (v + 1 < kVectors) return store(value, row + v * kLanes);
    if constexpr (kMasksAreFree) return hn::BlendedStore(value, mask_, kTag, row + v * kLanes);
    store(value, row + v * kLanes, lanes_);
  }

 private:
  static constexpr bool kMasksAreFree = HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3;
  const int64_t lanes_;
  const hn::Mask<Tag> mask_ = hn::FirstN(kTag, lanes_);
};

// Memory bandwidth bounds a single row, and a core reads four streams faster than one. This adds
// the first steps of the depth, and returns how many.
template <int kVectors>
HWY_INLINE int64_t add_streams(const float* a, const float* b, int64_t depth,
                               Vec (&sums)[kVectors]) {
  constexpr int kStreams = 4;
  const int64_t apart = depth / kStreams;
  Vec parts[kStreams * kVectors];
  SSMRT_UNROLL
  for (int i = 0; i < kStreams * kVectors; ++i) parts[i] = zeros();
  for (int64_t k = 0; k < apart; ++k) {
    SSMRT_UNROLL
    for (int i = 0; i < kStreams * kVectors; ++i) {
      const int64_t at = k + i / kVectors * apart;
      parts[i] =
          hn::MulAdd(splat(a[at]), load(b + (at * kVectors + i % kVectors) * kLanes), parts[i]);
    }
  }
  SSMRT_UNROLL
  for (int i = 0; i < kStreams * kVectors; ++i)
    sums[i % kVectors] = hn::Add(sums[i % kVectors], parts[i]);
  return kStreams * apart;
}

template <int kRows, int kVectors>
HWY_INLINE void add_products(TileProduct& p, Vec (&sums)[kRows][kVectors]) {
  const int64_t pitch = p.a.pitch;
  int64_t done = 0;
  if constexpr (kRows == 1) done = add_streams(p.a.data, p.b, p.depth, sums[0]);
  const float *a = p.a.data + done, *b = p.b + done * kVectors * kLanes, *end = p.a.data + p.depth;
  uintptr_t ahead = p.ahead;
  const uintptr_t ahead_step = p.ahead_step;
  while (a != end) {
    const float* stop = end;
    if (p.prefetches_a) {
      stop = a + std::min<int64_t>(kLineFloats, end - a);
      SSMRT_UNROLL
      for (int r = 0; r < kRows; ++r) {
        prefetch_line(reinterpret_cast<uintptr_t>(a + r * pitch) + kRows * pitch * sizeof(float));
      }
    }
    do {
      prefetch_line(ahead);
      const auto weights = load<kVectors>(b);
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
  p.a.data += kRows * pitch;
  p.ahead = ahead;
}

// Calls body(sum, row of `matrix`, vector) for each sum, and advances the matrix past the tile.
template <int kRows, int kVectors, class Pointer, class Body>
HWY_INLINE void along_rows(Vec (&sums)[kRows][kVectors], Pointer& matrix, int64_t pitch,
                           const Body& body) {
  Pointer row = matrix;
  SSMRT_UNROLL
  for (int r = 0; r < kRows; ++r, row += pitch) {
    SSMRT_UNROLL
    for (int v = 0; v < kVectors; ++v) body(sums[r][v], row, v);
  }
  matrix = row;
}

template <int kRows, int kVectors>
HWY_NOINLINE void multiply_in_registers(TileProduct& p, int64_t tiles) {
  const RowAccess<kVectors> access(p.columns);
  for (; tiles > 0; --tiles) {
    Vec sums[kRows][kVectors];
    const auto map = [&](const auto& function) SSMRT_INLINE_LAMBDA {
      SSMRT_UNROLL
      for (int i = 0; i < kRows * kVectors; ++i) function(sums[i / kVectors][i % kVectors]);
    };
    if (p.start.data) {
      along_rows(sums, p.start.data, p.start.pitch,
                 [&](Vec& sum, const float* row, int v)
                     SSMRT_INLINE_LAMBDA { sum = access.read(row, v); });
    } else {
      map([](Vec& sum) SSMRT_INLINE_LAMBDA { sum = zeros(); });
    }
    add_products(p, sums);
    if (p.function == Function::kHardSwish) {
      map([](Vec& sum) SSMRT_INLINE_LAMBDA { sum = hn::Mul(sum, hard_sigmoid(sum)); });
    } else if (p.function != Function::kNone) {
      const float ceiling = p.function == Function::kRelu6 ? 6 : INFINITY;
      map([&](Vec& sum) SSMRT_INLINE_LAMBDA { sum = at_most(at_least(sum, 0), ceiling); });
    }
    if (p.residual.data) {
      along_rows(sums, p.residual.data, p.residual.pitch,
                 [&](Vec& sum, const float* row, int v)
                     SSMRT_INLINE_LAMBDA { sum = hn::Add(sum, access.read(row, v)); });
    }
    along_rows(sums, p.out, p.out_pitch,
               [&](Vec& sum, float* row, int v) SSMRT_INLINE_LAMBDA { access.write(sum, row, v); });
  }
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

void multiply_tiles(TileProduct& product, int64_t rows) {
  static constexpr auto kKernels =
      tile_kernels(std::make_integer_sequence<int, kTileRows * kTileVectors>());
  while (rows > 0) {
    const int64_t height = tile_height(rows);
    const int64_t tiles = height < kTileRows ? 1 : std::max<int64_t>((rows + 1) / kTileRows - 1, 1);
    kKernels[(height - 1) * kTileVectors + (product.columns - 1) / kLanes](product, tiles);
    rows -= tiles * height;
  }
}

}  // namespace ssmrt::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
