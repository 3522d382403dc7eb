// The Conv of a quantised filter, on QuantizedLinear's integer kernel. A task rounds the patches of
// some pixels to 8 bits, with a scale for each 32 values, and multiplies them with some bands.
//
// The packed filter is a QuantizedMatrix and then a power of two for each output. That keeps the
// tiles' fp16 scales in range, whatever layer scale was folded into the weights.
#include <cmath>
#include <cstring>

#include "core/floats.h"
#include "cpu/gemm/qgemm.h"
#include "cpu/module/conv.h"
#include "cpu/module/layer_norm.h"
#include "cpu/module/patches.h"
#include "cpu/simd/convert.h"

HWY_BEFORE_NAMESPACE();
namespace ssmrt::cpu::HWY_NAMESPACE {
namespace {

constexpr int64_t kBand = QuantizedMatrix::kSide;

int64_t depth_of(const Filter& filter) {
  return filter.rows.taps * filter.columns.taps * filter.inputs;
}

QuantizedMatrix matrix_of(const Filter& filter, const void* packed) {
  QuantizedMatrix matrix = QuantizedMatrix::of(filter.outputs, depth_of(filter), 8);
  matrix.data = static_cast<const uint8_t*>(packed);
  return matrix;
}

int64_t bytes_of(const QuantizedMatrix& matrix) {
  return matrix.bands * matrix.blocks * matrix.tile_bytes();
}

// NaN if any is.
float largest_magnitude(const float* values, int64_t count) {
  const hn::RebindToSigned<Tag> integers;
  auto largest = hn::Zero(integers);
  for (int64_t i = 0; i < count; i += kLanes) {
    largest = hn::Max(largest, hn::BitCast(integers, hn::Abs(load(values + i, count - i))));
  }
  return hwy::BitCastScalar<float>(hn::ReduceMax(integers, largest));
}

// Stores up to 32 weights, in units of `factor`, as one output of a tile.
void round_weights(const float* weights, int64_t count, float factor, int64_t output, char* tile) {
  float step = largest_magnitude(weights, count) / 127 / factor;
  uint16_t bits;
  downcast(&step, 0, 1, 1, DType::kFloat16, &bits, 0);
  std::memcpy(tile + output * sizeof bits, &bits, sizeof bits);
  step = upcast_bits(bits, DType::kFloat16) * factor;
  const Vec inverse = splat(step > 0 ? 1 / step : 0);
  const hn::Rebind<int8_t, Tag> bytes;
  int8_t integers[kBand] = {};
  for (int64_t i = 0; i < count; i += kLanes) {
    const auto rounded = hn::NearestInt(hn::Mul(load(weights + i, count - i), inverse));
    hn::StoreU(hn::DemoteTo(bytes, rounded), bytes, integers + i);
  }
  for (int64_t group = 0; group < kBand / 4; ++group) {
    std::memcpy(tile + QuantizedMatrix::kScaleBytes + 4 * (group * kBand + output),
                integers + 4 * group, 4);
  }
}

void multiply_bytes(const ConvProblem& problem, const QuantizedMatrix& matrix, Range pixels,
                    Range bands) {
  const Conv& op = problem.op;
  const int64_t depth = depth_of(op.filter), count = pixels.size();
  const QuantizedGemm product(matrix, count, ByteProduct::kDot);
  constexpr int64_t kRowsCopied = 8;
  const Patches patches(op, {0, op.filter.inputs}, {0, depth});
  const Tile copied(Patches::are_in_place(op) ? 0 : kRowsCopied, depth + kLanes);
  for (int64_t first = 0; first < count; first += kRowsCopied) {
    const int64_t rows = std::min(kRowsCopied, count - first), pixel = pixels.begin + first;
    const Matrix x = patches.read({pixel, pixel + rows}, copied[0], copied.pitch());
    for (int64_t r = 0; r < rows; ++r) product.round(first + r, x.data + r * x.pitch, depth);
  }

  const float* factors = reinterpret_cast<const float*>(matrix.data + bytes_of(matrix));
  const auto channels_of = [&](int64_t band) {
    return Range{band, band + 1}.scaled(kBand, op.filter.outputs);
  };
  const int64_t share = ceil_div(count, matrix.blocks);
  product.multiply(
      bands,
      [&](int64_t band, int64_t block) HWY_ATTR {
        const int64_t first = pixels.begin + block * share;
        problem.prefetch({first, std::min(pixels.end, first + share)}, channels_of(band));
      },
      [&](int64_t band, float* sums) HWY_ATTR {
        const Range channels = channels_of(band);
        for (int64_t c = channels.begin; c < channels.end; c += kLanes) {
          const Vec factor = load(factors + c), bias = load_or(op.bias, c, channels.end - c, 0);
          float* sum = sums + (c - channels.begin);
          for (int64_t i = 0; i < count; ++i, sum += kBand)
            store(hn::MulAdd(load(sum), factor, bias), sum);
        }
        problem.finish(sums, kBand, pixels, channels);
      });
}

}  // namespace

std::vector<char> pack_bytes(const Filter& filter) {
  const QuantizedMatrix matrix = matrix_of(filter, nullptr);
  const int64_t depth = depth_of(filter);
  std::vector<char> bytes(bytes_of(matrix) + matrix.bands * kBand * sizeof(float));
  for (int64_t output = 0; output < filter.outputs; ++output) {
    const float* weights = filter.weight + output * depth;
    const float largest = largest_magnitude(weights, depth);
    const float factor = std::isnormal(largest) ? std::ldexp(1.0f, std::ilogb(largest) - 14) : 1;
    std::memcpy(&bytes[bytes_of(matrix) + output * sizeof factor], &factor, sizeof factor);
    for (int64_t block = 0; block < matrix.blocks; ++block) {
      round_weights(weights + block * kBand, std::min(kBand, depth - block * kBand), factor,
                    output % kBand,
                    &bytes[(output / kBand * matrix.blocks + block) * matrix.tile_bytes()]);
    }
  }
  return bytes;
}

bool convolve_bytes(const ConvProblem& problem, const Context& context) {
  const QuantizedMatrix matrix = matrix_of(problem.filter, problem.op.packed);
  const int64_t pixels = problem.pixels;
  const int64_t threads = useful_threads(context, (pixels + 16.0) * bytes_of(matrix) / 3);
  // A task's rounded patches stay in the L2 cache. Tasks that share pixels each round them again,
  // so threads split the pixels if there are enough.
  const int64_t most =
      std::clamp<int64_t>((1 << 19) / sizeof(QuantizedInputs) / matrix.blocks, 32, 128);
  const int64_t sharers = std::clamp<int64_t>(pixels / 24, 1, threads);
  const Split fours =
      split_evenly(ceil_div(pixels, 4), most / 4, 1, threads / ceil_div(threads, sharers));
  const Split bands = split_evenly(matrix.bands, matrix.bands, fours.parts, threads);
  const LayerNorm* norm = bands.parts == 1 ? problem.norm : nullptr;
  parallel_for(context, threads, fours.parts * bands.parts, [&](int64_t task) {
    const Range own = fours[task / bands.parts].scaled(4, pixels);
    multiply_bytes(problem, matrix, own, bands[task % bands.parts]);
    if (norm) normalise_rows(*norm, own);
  });
  return norm != nullptr;
}

}  // namespace ssmrt::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
