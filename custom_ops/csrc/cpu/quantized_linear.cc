// A task rounds a run of tokens once and takes them through some bands of the matrix. The rounded
// tokens stay in the second-level cache, and one band's sums in the first.
#include "cpu/level.h"
#include "cpu/rows.h"
#include "cpu/tasks.h"
#include "cpu/tile_product.h"

HWY_BEFORE_NAMESPACE();
namespace ssmrt::cpu::HWY_NAMESPACE {
namespace {

void project_bands(const QuantizedLinear& op, ByteProduct instructions, Range tokens, Range bands) {
  constexpr int64_t kBand = Tiles::kSide;
  const int64_t count = tokens.size();
  const Input x(op.type, op.x);
  const Output y(op.type, op.y, op.features);
  const Buffer converted(x.is_fp32() ? 0 : op.inputs);
  const TileProduct product(op.weight, count, instructions);
  for (int64_t t = 0; t < count; ++t) {
    product.round(t, x.view(tokens.begin + t, 0, op.inputs, converted.data()), op.inputs);
  }

  const auto features_of = [&](int64_t band) {
    return std::min(kBand, op.features - band * kBand);
  };
  // A band's outputs lie far apart, so they are fetched while it is computed.
  const int64_t share = count > 1 ? ceil_div(count, op.weight.blocks) : 0;
  const auto fetch_outputs = [&](int64_t band, int64_t block) SSMRT_INLINE_LAMBDA {
    for (int64_t t = block * share; t < std::min(count, (block + 1) * share); ++t) {
      y.prefetch(tokens.begin + t, band * kBand, features_of(band));
    }
  };
  product.multiply(bands, fetch_outputs, [&](int64_t band, float* sums) HWY_ATTR {
    const int64_t first = band * kBand, features = features_of(band);
    for (int64_t f = 0; op.bias && f < features; f += kLanes) {
      const Vec bias = load(op.bias + first + f, features - f);
      for (int64_t i = f; i < count * kBand; i += kBand)
        store(hn::Add(load(sums + i), bias), sums + i);
    }
    y.write(tokens.begin, count, first, features, sums, kBand);
  });
}

template <ByteProduct kInstructions>
void project(const QuantizedLinear& op, const Context& context) {
  // Reading a weight costs about as much as sixteen tokens' use of it.
  const int64_t threads = useful_threads(context, (op.tokens + 16.0) * op.inputs * op.features / 3);
  const int64_t most_tokens =
      std::clamp<int64_t>((1 << 19) / sizeof(RoundedRun) / op.weight.blocks, 32, 128);
  // Tasks that share tokens each round them, so threads divide the tokens if there are enough.
  const Split fours = split_evenly(ceil_div(op.tokens, 4), most_tokens / 4, 1,
                                   op.tokens >= 64 * threads ? threads : 1);
  const Split bands = split_evenly(op.weight.bands, 256, fours.parts, threads);
  parallel_for(context, threads, fours.parts * bands.parts, [&](int64_t task) {
    project_bands(op, kInstructions, fours[task / bands.parts].scaled(4, op.tokens),
                  bands[task % bands.parts]);
  });
}

std::optional<Declined> declines_dot_product(const QuantizedLinear&, const Context&) {
  if (!has_byte_dot_product()) return Declined::kArchitecture;
  return std::nullopt;
}

}  // namespace

void quantized_linear(const QuantizedLinear& op, const Context& context) {
  static constexpr Candidate<QuantizedLinear, Context> kCandidates[] = {
      {"byte_dot_product", project<ByteProduct::kDot>, declines_dot_product},
      {"byte_pairs", project<ByteProduct::kPairs>},
  };
  run_best(kCandidates, op, context);
}

}  // namespace ssmrt::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
