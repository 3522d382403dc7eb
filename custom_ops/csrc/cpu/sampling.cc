// Sampling on the CPU. A task samples one token, in vector passes over a row of logits. It gives
// what the GPU's algorithm in ops/sampling.h gives, but finds the top-k and top-p thresholds by
// radix selection among the few weights that can matter.
#include <numeric>
#include <vector>

#include "cpu/simd/math.h"
#include "cpu/tasks.h"

HWY_BEFORE_NAMESPACE();
namespace ssmrt::cpu::HWY_NAMESPACE {
namespace {

// The first `count` lanes, and `others` in the rest.
HWY_INLINE Vec load_padded(float others, const float* from, int64_t count) {
  if (HWY_LIKELY(count >= kLanes)) return load(from);
  return hn::LoadNOr(splat(others), kTag, from, static_cast<size_t>(count));
}

// Infinite if any value is a NaN.
float largest_value(const float* values, int64_t count) {
  Vec largest = splat(-INFINITY);
  auto has_nan = hn::MaskFalse(kTag);
  for (int64_t i = 0; i < count; i += kLanes) {
    const Vec next = load_padded(-INFINITY, values + i, count - i);
    largest = hn::Max(largest, next);
    has_nan = hn::Or(has_nan, hn::IsNaN(next));
  }
  return hn::AllFalse(kTag, has_nan) ? hn::ReduceMax(kTag, largest) : INFINITY;
}

// A NaN counts as infinite, and of equal values the first wins.
Ranked largest_logit(const float* logits, int32_t count) {
  Ranked best{-INFINITY, 0};
  for (int32_t first = 0; first < count; first += kSampleBlock) {
    const float value = largest_value(logits + first, std::min(kSampleBlock, count - first));
    if (value > best.value) best = {value, first};
  }
  while (std::isfinite(best.value) && logits[best.index] != best.value) ++best.index;
  return best;
}

void adjust_logits(const Sampling& op, const SampleRequest& request, const float* logits,
                   float* to) {
  std::copy_n(logits, op.token_count, to);
  for (int32_t i = 0; i < request.edits.count; ++i) {
    const LogitEdit& edit = op[request.edits][i];
    to[edit.token] = request.penalised(logits[edit.token] + edit.bias, edit.count);
  }
  // `to` has whole blocks. Most of a mask's bytes allow all of their tokens, or none.
  for (int32_t byte = 0; byte < request.allowed.count; ++byte, to += 8) {
    const uint8_t bits = op[request.allowed][byte];
    if (bits == 0) {
      std::fill_n(to, 8, -INFINITY);
    } else if (bits != 0xff) {
      for (int i = 0; i < 8; ++i) to[i] = bits >> i & 1 ? to[i] : -INFINITY;
    }
  }
}

// exp((logit - largest) / temperature), or 0 where that is negligible, for `padded` >= `count`.
void weigh_logits(const float* logits, int32_t count, int64_t padded, float largest,
                  float temperature, float* weights) {
  int64_t i = 0;
  for (; i < count; i += kLanes) {
    const Vec below = hn::Sub(load_padded(-INFINITY, logits + i, count - i), splat(largest));
    const Vec exponent =
        hn::Mul(hn::Max(below, splat(kLowestExponent * temperature)), splat(1 / temperature));
    const auto counts = hn::Ge(exponent, splat(kLowestExponent + 1));
    store(hn::IfThenElseZero(counts, exp(exponent)), weights + i);
  }
  fill(weights + i, padded - i, 0);
}

// The sum of the weights in one block that are at least `least`.
float block_weight(const float* weights, float least) {
  Vec sum = zeros();
  for (int64_t i = 0; i < kSampleBlock; i += kLanes) {
    const Vec next = load(weights + i);
    sum = hn::Add(sum, hn::IfThenElseZero(hn::Ge(next, splat(least)), next));
  }
  return sum_lanes(sum);
}

// Copies the weights that are at least `least`, and returns their number.
int64_t keep_weights(const float* weights, int64_t padded, float least, float* kept) {
  int64_t count = 0;
  for (int64_t i = 0; i < padded; i += kLanes) {
    if (hn::AllFalse(kTag, hn::Ge(load(weights + i), splat(least)))) continue;
    for (int64_t lane = i; lane < i + kLanes; ++lane) {
      kept[count] = weights[lane];
      count += weights[lane] >= least;
    }
  }
  return count;
}

// The greatest weight for which the weights that are at least as great reach `wanted`, in number or
// in sum. Weights up to 1 are ordered as their 30 bits are, and a pass settles ten of those. It
// overwrites `weights`.
float select_threshold(float* weights, int64_t count, double wanted, bool by_number) {
  constexpr uint32_t kBins = 1024;
  uint32_t threshold = 0;
  for (int shift = 20; shift >= 0; shift -= 10) {
    const auto bin_of = [shift](float weight) {
      return hwy::BitCastScalar<uint32_t>(weight) >> shift & (kBins - 1);
    };
    double totals[kBins] = {};
    for (int64_t i = 0; i < count; ++i) totals[bin_of(weights[i])] += by_number ? 1 : weights[i];
    uint32_t bin = kBins - 1;
    for (; bin > 0 && !(totals[bin] > 0 && totals[bin] >= wanted); --bin) wanted -= totals[bin];
    threshold |= bin << shift;
    int64_t kept = 0;
    for (int64_t i = 0; i < count; ++i) {
      const float weight = weights[kept] = weights[i];
      kept += bin_of(weight) == bin;
    }
    count = kept;
  }
  return hwy::BitCastScalar<float>(threshold);
}

// The least weight that top-k and top-p keep.
float least_kept_weight(const SampleRequest& request, const float* weights, int64_t padded) {
  if (request.top_k == 0 && request.top_p >= 1) return 0;
  const Buffer candidates(padded);
  float least = 0;
  double total = 0;
  if (request.top_k > 0) {
    // At least k weights are as great as the k-th greatest of the groups' maxima.
    constexpr int64_t kGroup = 64;
    const int64_t groups = padded / kGroup;
    for (int64_t g = 0; g < groups; ++g)
      candidates[g] = largest_value(weights + g * kGroup, kGroup);
    least = select_threshold(candidates.data(), groups, request.top_k, true);
    const int64_t count = keep_weights(weights, padded, least, candidates.data());
    least = select_threshold(candidates.data(), count, request.top_k, true);
  } else {
    for (int64_t i = 0; i < padded; i += kSampleBlock) total += block_weight(weights + i, 0);
  }
  if (request.top_p >= 1) return least;
  // The weights under this floor add up to less than what top-p drops.
  const float floor = std::max<float>(least, (1 - request.top_p) * total / padded);
  const int64_t count = keep_weights(weights, padded, std::min(floor, 1.0f), candidates.data());
  if (request.top_k > 0) {  // a weight that ties with the k-th adds nothing more
    total = std::accumulate(candidates.data(), candidates.data() + count, 0.0) -
            static_cast<double>(count - request.top_k) * least;
  }
  return std::max(least, select_threshold(candidates.data(), count, request.top_p * total, false));
}

int32_t choose_token(const Sampling& op, const SampleRequest& request, const float* logits,
                     Ranked best, float* scratch) {
  if (request.adjusts()) {
    adjust_logits(op, request, logits, scratch);
    best = largest_logit(logits = scratch, op.token_count);
    if (!std::isfinite(best.value)) return SSMRT_NO_TOKEN_ALLOWED;
  }
  if (request.temperature == 0) return best.index;
  const int64_t padded = int64_t{op.blocks()} * kSampleBlock;
  weigh_logits(logits, op.token_count, padded, best.value, request.temperature, scratch);
  const float least = std::max(least_kept_weight(request, scratch, padded), request.min_p);
  Ranked block, token;
  for (int32_t b = 0; b < op.blocks(); ++b) {
    const float weight = block_weight(scratch + b * kSampleBlock, least);
    const Ranked next{request.race_score(weight, kSampleBlock + b), b};
    if (next.beats(block)) block = next;
  }
  const int32_t first = block.index * kSampleBlock;
  for (int32_t i = 0; i < kSampleBlock; ++i) {
    const float weight = scratch[first + i];
    const Ranked next{request.race_score(weight >= least ? weight : 0, i), i};
    if (next.beats(token)) token = next;
  }
  return first + token.index;
}

void report_logprobs(const Sampling& op, const SampleRequest& request, const float* logits,
                     float largest, float* scratch, SsmrtSample& sample) {
  const int64_t padded = int64_t{op.blocks()} * kSampleBlock;
  weigh_logits(logits, op.token_count, padded, largest, 1, scratch);
  double total = 0;
  for (int64_t i = 0; i < padded; i += kSampleBlock) total += block_weight(scratch + i, 0);
  const double log_total = largest + std::log(total);
  const auto logprob_of = [&](int32_t token) {
    return SsmrtLogprob{token, static_cast<float>(logits[token] - log_total)};
  };
  sample.logprobs[0] = logprob_of(sample.token);
  if (request.logprobs == 0) return;
  std::vector<Ranked> leaders;  // best first
  for (int32_t token = 0; token < op.token_count; ++token) {
    const bool is_full = static_cast<int32_t>(leaders.size()) == request.logprobs;
    if (is_full && logits[token] <= leaders.back().value) continue;
    if (is_full) leaders.pop_back();
    auto place = leaders.end();
    while (place != leaders.begin() && logits[token] > place[-1].value) --place;
    leaders.insert(place, {logits[token], token});
  }
  for (size_t i = 0; i < leaders.size(); ++i) sample.logprobs[1 + i] = logprob_of(leaders[i].index);
}

}  // namespace

void sample(const Sampling& op, const Context& context) {
  const double operations = 4.0 * op.count * op.token_count;
  parallel_for(context, useful_threads(context, operations), op.count,
               [&](int64_t number) HWY_ATTR {
                 const SampleRequest& request = op.request(static_cast<int>(number));
                 const float* const logits = op.logits + request.row * op.stride;
                 float* const scratch = op.scratch + number * op.blocks() * kSampleBlock;
                 SsmrtSample& result = op.samples[request.sample];
                 const Ranked best = largest_logit(logits, op.token_count);
                 op.set_token(request, std::isfinite(best.value)
                                           ? choose_token(op, request, logits, best, scratch)
                                           : SSMRT_LOGITS_NOT_FINITE);
                 if (result.token >= 0 && request.logprobs >= 0) {
                   report_logprobs(op, request, logits, best.value, scratch, result);
                 }
               });
}

}  // namespace ssmrt::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
