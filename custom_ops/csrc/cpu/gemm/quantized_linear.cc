// QuantizedLinear. A task quantises some tokens once, and multiplies them with some bands of the
// matrix. The quantised tokens stay in the L2 cache, and one band's sums in L1.
#include "cpu/gemm/qgemm.h"
#include "cpu/level.h"
#include "cpu/simd/convert.h"
#include "cpu/tasks.h"

HWY_BEFORE_NAMESPACE();
namespace ssmrt::cpu::HWY_NAMESPACE {
namespace {

constexpr int64_t kBand = QuantizedMatrix::kSide;

class RoundedTokens {
 public:
  RoundedTokens(const QuantizedLinear& op, ByteProduct instructions, Range tokens)
      : op_(op),
        tokens_(tokens),
        y_(op.type, op.y, op.features),
        product_(op.weight, tokens.size(), instructions) {
    const Input x(op.type, op.x);
    const Buffer converted(x.is_fp32() ? 0 : op.inputs);
    for (int64_t t = 0; t < tokens.size(); ++t) {
      product_.round(t, x.view(tokens.begin + t, 0, op.inputs, converted.data()), op.inputs);
    }
  }

  void project(Range bands) const {
    // A band's outputs are far apart in memory, so they are prefetched while it is computed.
    const int64_t count = tokens_.size(), share = ceil_div(count, op_.weight.blocks);
    const auto fetch_outputs = [&](int64_t band, int64_t block) SSMRT_INLINE_LAMBDA {
      for (int64_t t = block * share; t < std::min(count, (block + 1) * share); ++t) {
        y_.prefetch(tokens_.begin + t, band * kBand, features_of(band));
      }
    };
    product_.multiply(bands, fetch_outputs,
                      [&](int64_t band, float* sums) HWY_ATTR { finish(band, sums); });
  }

  void project_few(int64_t first, int64_t apart) const {
    product_.multiply_few({first, op_.weight.bands}, apart,
                          [&](int64_t band, float* sums) HWY_ATTR { finish(band, sums); });
  }

 private:
  int64_t features_of(int64_t band) const { return std::min(kBand, op_.features - band * kBand); }

  void finish(int64_t band, float* sums) const {
    const int64_t first = band * kBand, features = features_of(band), count = tokens_.size();
    for (int64_t f = 0; op_.bias && f < features; f += kLanes) {
      const Vec bias = load(op_.bias + first + f, features - f);
      for (int64_t i = f; i < count * kBand; i += kBand)
        store(hn::Add(load(sums + i), bias), sums + i);
    }
    y_.write(tokens_.begin, count, first, features, sums, kBand);
  }

  const QuantizedLinear& op_;
  const Range tokens_;
  const Output y_;
  const QuantizedGemm product_;
};

// All tasks share one quantised copy of the tokens. Tasks can therefore be small, which lets a
// faster core take more of them. Consecutive tasks read consecutive weights.
void project_few(const QuantizedLinear& op, ByteProduct instructions, int64_t threads,
                 const Context& context) {
  std::optional<RoundedTokens> tokens;
  parallel_for(context, 1, 1,
               [&](int64_t) { tokens.emplace(op, instructions, Range{0, op.tokens}); });
  const int64_t bands = op.weight.bands;
  const int64_t tasks =
      std::min(bands, round_up(ceil_div(bands, QuantizedGemm::kStreams), threads));
  parallel_for(context, threads, tasks, [&](int64_t task) { tokens->project_few(task, tasks); });
}

template <ByteProduct kInstructions>
void project(const QuantizedLinear& op, const Context& context) {
  // Loading a weight from memory costs about as much as multiplying it with sixteen tokens.
  const int64_t threads = useful_threads(context, (op.tokens + 16.0) * op.inputs * op.features / 3);
  if (op.tokens <= QuantizedGemm::kFewTokens)
    return project_few(op, kInstructions, threads, context);
  const int64_t most_tokens =
      std::clamp<int64_t>((1 << 19) / sizeof(QuantizedInputs) / op.weight.blocks, 32, 128);
  // Tasks that share tokens each quantise them again, so threads split the tokens if there are
  // enough.
  const Split fours = split_evenly(ceil_div(op.tokens, 4), most_tokens / 4, 1,
                                   op.tokens >= 64 * threads ? threads : 1);
  const Split bands = split_evenly(op.weight.bands, 256, fours.parts, threads);
  parallel_for(context, threads, fours.parts * bands.parts, [&](int64_t task) {
    RoundedTokens(op, kInstructions, fours[task / bands.parts].scaled(4, op.tokens))
        .project(bands[task % bands.parts]);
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
