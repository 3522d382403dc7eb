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
  const Buffer converted(x.is_fp32() ? 0 : op.inputs), sums(count * kBand);
  const TileProduct product(op.weight, count, instructions);
  for (int64_t t = 0; t < count; ++t) {
    product.round(t, x.view(tokens.begin + t, 0, op.inputs, converted.data()), op.inputs);
  }

  const int64_t rows_per_block = ceil_div(count, op.weight.blocks);
  for (int64_t band = bands.begin; band < bands.end; ++band) {
    const int64_t first = band * kBand, features = std::min(kBand, op.features - first);
    for (int64_t f = 0; f < kBand; f += kLanes) {
      const Vec bias = f < features ? load_or(op.bias, first + f, features - f, 0.0f) : zeros();
      for (int64_t t = 0; t < count; ++t) store(bias, &sums[t * kBand + f]);
    }
    for (int64_t block = 0, t = 0; block < op.weight.blocks; ++block) {
      // A band's outputs lie far apart, so they are fetched while it is computed.
      for (const int64_t end = std::min(count, t + rows_per_block); t < end; ++t) {
        y.prefetch(tokens.begin + t, first, features);
      }
      product.add(band, block, sums.data());
    }
    y.write(tokens.begin, count, first, features, sums.data(), kBand);
  }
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
