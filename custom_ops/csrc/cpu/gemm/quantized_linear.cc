// QuantizedLinear. The tokens are quantised once, and a task multiplies some of them with some
// bands of the matrix. Its tokens stay in the L2 cache, and one band's sums in L1.
#include <deque>

#include "cpu/gemm/bf16_gemm.h"
#include "cpu/gemm/qgemm.h"
#include "cpu/level.h"
#include "cpu/simd/convert.h"
#include "cpu/tasks.h"

HWY_BEFORE_NAMESPACE();
namespace ssmrt::cpu::HWY_NAMESPACE {
namespace {

constexpr int64_t kBand = QuantizedMatrix::kSide;

// Adds the bias to the sums of some tokens and of one band's features, and stores them.
void finish_band(const QuantizedLinear& op, Range tokens, Range features, float* sums) {
  for (int64_t f = 0; op.bias && f < features.size(); f += kLanes) {
    const Vec bias = load(op.bias + features.begin + f, features.size() - f);
    for (int64_t i = f; i < tokens.size() * kBand; i += kBand) {
      store(hn::Add(load(sums + i), bias), sums + i);
    }
  }
  Output(op.type, op.y, op.features)
      .write(tokens.begin, tokens.size(), features.begin, features.size(), sums, kBand);
}

class RoundedTokens {
 public:
  RoundedTokens(const QuantizedLinear& op, ByteProduct instructions, Range tokens)
      : op_(op),
        tokens_(tokens),
        y_(op.type, op.y, op.features),
        product_(op.weight, tokens.size(), instructions) {}

  // Quantises share number `part` of the tokens. All shares must be done before the projections.
  void round(int64_t part = 0, int64_t parts = 1) const {
    const Input x(op_.type, op_.x);
    const Buffer converted(x.is_fp32() ? 0 : op_.inputs);
    const Range own = Split{tokens_.size(), parts}[part];
    for (int64_t t = own.begin; t < own.end; ++t) {
      product_.round(t, x.view(tokens_.begin + t, 0, op_.inputs, converted.data()), op_.inputs);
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
    finish_band(op_, tokens_, Range{band, band + 1}.scaled(kBand, op_.features), sums);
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
  const RoundedTokens tokens(op, instructions, {0, op.tokens});
  parallel_for(context, 1, 1, [&](int64_t) { tokens.round(); });
  const int64_t bands = op.weight.bands;
  const int64_t tasks =
      std::min(bands, round_up(ceil_div(bands, QuantizedGemm::kStreams), threads));
  parallel_for(context, threads, tasks, [&](int64_t task) { tokens.project_few(task, tasks); });
}

template <ByteProduct kInstructions>
void project(const QuantizedLinear& op, const Context& context) {
  // Loading a weight from memory costs about as much as multiplying it with sixteen tokens.
  const int64_t threads = useful_threads(context, (op.tokens + 16.0) * op.inputs * op.features / 3);
  if (op.tokens <= QuantizedGemm::kFewTokens)
    return project_few(op, kInstructions, threads, context);
  const int64_t most_tokens =
      std::clamp<int64_t>((1 << 19) / sizeof(QuantizedInputs) / op.weight.blocks, 32, 128);
  constexpr int64_t kUnit = 4;  // tokens, as the kernels take them
  // If there are enough tokens, threads split those, and each quantises its own.
  const Split units = split_evenly(ceil_div(op.tokens, kUnit), most_tokens / kUnit, 1,
                                   op.tokens >= 64 * threads ? threads : 1);
  if (units.parts >= threads && op.tokens >= 64 * threads) {
    return parallel_for(context, threads, units.parts, [&](int64_t task) {
      const RoundedTokens tokens(op, kInstructions, units[task].scaled(kUnit, op.tokens));
      tokens.round();
      tokens.project({0, op.weight.bands});
    });
  }
  std::deque<RoundedTokens> shared;
  for (int64_t part = 0; part < units.parts; ++part) {
    shared.emplace_back(op, kInstructions, units[part].scaled(kUnit, op.tokens));
  }
  const Split bands = split_evenly(op.weight.bands, 256, units.parts, threads);
  const int64_t tasks = units.parts * bands.parts;
  parallel_for(context, threads, tasks, [&](int64_t task) {
    shared[task / bands.parts].round(task % bands.parts, bands.parts);
  });
  parallel_for(context, threads, tasks, [&](int64_t task) {
    shared[task / bands.parts].project(bands[task % bands.parts]);
  });
}

template <bool (*kHasInstructions)()>
std::optional<Declined> declines_without(const QuantizedLinear&, const Context&) {
  return kHasInstructions() ? std::nullopt : std::optional(Declined::kArchitecture);
}

#if SSMRT_AMX
template <Bf16Product kProduct>
void project_dequantized(const QuantizedLinear& op, const Context& context) {
  const Output y(op.type, op.y, op.features);
  const auto finish = [&](Range tokens, Range features, float* sums) HWY_ATTR {
    for (int64_t t = tokens.begin; t < tokens.end; ++t) y.prefetch(t, features.end, kBand);
    finish_band(op, tokens, features, sums);
  };
  const Bf16Gemm product{kProduct, op.inputs,     op.type, op.x,
                         op.type,  DType::kUInt8, nullptr, op.weight};
  product.run(op.tokens, op.features, finish, context);
}

template <Bf16Product kProduct>
constexpr Candidate<QuantizedLinear, Context> quantized_by_blocks() {
  const auto suits = [](const QuantizedLinear& op, const Context&) {
    return blocks_suit(kProduct, op.tokens, op.type, DType::kUInt8);
  };
  const auto declines = [](const QuantizedLinear& op,
                           const Context& context) -> std::optional<Declined> {
    if (op.tokens <= QuantizedGemm::kFewTokens) return Declined::kTooSmall;
    return needs_instructions<kProduct>(op, context);
  };
  return {name_of(kProduct), project_dequantized<kProduct>, declines, suits};
}
#endif

}  // namespace

void quantized_linear(const QuantizedLinear& op, const Context& context) {
  static constexpr Candidate<QuantizedLinear, Context> kCandidates[] = {
      SSMRT_BF16_CANDIDATES(quantized_by_blocks){"byte_matrix_product",
                                                 project<ByteProduct::kMatrix>,
                                                 declines_without<has_byte_matrix_product>},
      {"byte_dot_product", project<ByteProduct::kDot>, declines_without<has_byte_dot_product>},
      {"byte_pairs", project<ByteProduct::kPairs>},
  };
  run_best(kCandidates, op, context);
}

}  // namespace ssmrt::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
