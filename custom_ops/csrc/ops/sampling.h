// Sampling a token from a row of logits. The definition is runtime/engine/sampling/reference.py.
//
// A token is chosen by an exponential race, the Gumbel-max trick: first among blocks of 256 tokens,
// then within the winning block. That takes a few hundred random numbers. Unlike a search of the
// cumulative sum, its winner almost never changes with the rounding that batching brings.
#pragma once

#include <cmath>
#include <cstring>

#include "core/arguments.h"
#include "include/ssmrt/ssmrt.h"

namespace ssmrt {

inline constexpr int kSampleBlock = 256;
// Below this the exponential is nearly denormal, and no sample could tell it from zero.
inline constexpr float kLowestExponent = -80;

// The output function of SplitMix64.
SSMRT_INLINE uint64_t mix_bits(uint64_t z) {
  z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9;
  z = (z ^ z >> 27) * 0x94d049bb133111eb;
  return z ^ z >> 31;
}

// How often a token is in the reply, and in the top bit whether it is in the prompt.
using TokenCount = uint32_t;
inline constexpr TokenCount kInPrompt = TokenCount{1} << 31;

// What one token's logit needs beyond the device's counts.
struct LogitEdit {
  int32_t token;
  float bias;
  TokenCount count;
};

// An array behind all the requests, so many bytes from the first of them.
template <class Element>
struct Payload {
  int32_t offset, count;
};

struct alignas(16) SampleRequest {
  uint64_t random_key;
  int32_t sample, row;  // its place in the batch, and its row of the logits
  float temperature;    // 0 is greedy
  float top_p, min_p;
  float repetition, presence, frequency;
  int32_t top_k;     // 0 keeps all
  int32_t logprobs;  // how many of the likeliest tokens to report; -1 for no logprobs at all
  Payload<LogitEdit> edits;  // at most one for a token
  Payload<uint8_t> allowed;  // a bit for each token
  int32_t counts_row;        // -1 if the edits have all of its history
  // Tokens to add to that row before any request samples. The row starts again if none is
  // `counted`.
  Payload<int32_t> uncounted;
  int32_t counted, prompt_length;

  SSMRT_INLINE bool adjusts() const { return edits.count || allowed.count || counts_row >= 0; }
  SSMRT_INLINE float penalised(float logit, TokenCount count) const {
    if (count) logit = logit > 0 ? logit / repetition : logit * repetition;
    const TokenCount in_reply = count & ~kInPrompt;
    return in_reply ? logit - (presence + frequency * static_cast<float>(in_reply)) : logit;
  }
  // The weight over the exponential random number `index`. The highest score wins the race.
  SSMRT_INLINE float race_score(float weight, int index) const {
    if (weight == 0) return 0;
    const uint64_t bits = mix_bits(random_key + (index + uint64_t{1}) * 0x9e3779b97f4a7c15);
    return static_cast<float>(weight / -log(((bits >> 12) + 0.5) * 0x1p-52));
  }
};

struct Sampling {
  int32_t count, token_count;
  const char* requests;  // and then their payloads
  const float* logits;
  int64_t stride;
  float* scratch;     // a row of whole blocks for each request
  int32_t* next_ids;  // by sample, for the next step: a valid id even after a failure
  SsmrtSample* samples;
  TokenCount* counts;  // (slots, token_count), for penalties; only a GPU has them
  bool updates_counts;

  SSMRT_INLINE int blocks() const { return (token_count + kSampleBlock - 1) / kSampleBlock; }
  SSMRT_INLINE const SampleRequest& request(int number) const {
    return reinterpret_cast<const SampleRequest*>(requests)[number];
  }
  template <class Element>
  SSMRT_INLINE const Element* operator[](const Payload<Element>& payload) const {
    return payload.count ? reinterpret_cast<const Element*>(requests + payload.offset) : nullptr;
  }
  SSMRT_INLINE TokenCount* counts_of(const SampleRequest& request) const {
    return request.counts_row < 0 ? nullptr : counts + int64_t{request.counts_row} * token_count;
  }
  SSMRT_INLINE void set_token(const SampleRequest& request, int32_t token) const {
    samples[request.sample].token = token;
    next_ids[request.sample] = token < 0 ? 0 : token;
  }
};

// Ordered by value, and then by the lower index.
struct Ranked {
  float value = -INFINITY;
  int32_t index = INT32_MAX;

  SSMRT_INLINE bool beats(const Ranked& other) const {
    return (value > other.value) | ((value == other.value) & (index < other.index));
  }
};

// The GPU's algorithms are for a team of threads: a thread block, or one thread on the mock GPU. A
// team has rank(), size(), sync(), the atomic add() and set_bits(), and the reductions sum(floats)
// and best(Ranked), which imply sync().
template <class Team>
SSMRT_INLINE void update_counts(const Sampling& all, int number, const Team& team) {
  const SampleRequest& request = all.request(number);
  if (request.uncounted.count == 0) return;
  TokenCount* const counts = all.counts_of(request);
  if (request.counted == 0) {
    for (int i = team.rank(); i < all.token_count; i += team.size()) counts[i] = 0;
    team.sync();
  }
  for (int i = team.rank(); i < request.uncounted.count; i += team.size()) {
    const int32_t token = all[request.uncounted][i];
    if (token < 0 || token >= all.token_count) continue;  // a prompt may hold padding ids
    request.counted + i < request.prompt_length ? team.set_bits(counts + token, kInPrompt)
                                                : team.add(counts + token, 1);
  }
}

template <class Team>
class Sampler {
 public:
  // `request` is request `number`, or a copy that is quicker to read.
  SSMRT_INLINE Sampler(const Sampling& all, int number, const SampleRequest& request,
                       const Team& team)
      : all_(all),
        team_(team),
        count_(all.token_count),
        request_(request),
        logits_(all.logits + request_.row * all.stride),
        scratch_(all.scratch + int64_t{number} * all.blocks() * kSampleBlock) {}

  SSMRT_INLINE void run() const {
    const Ranked best = largest(logits_);
    const int32_t token = is_finite(best.value) ? choose(best) : SSMRT_LOGITS_NOT_FINITE;
    if (token >= 0 && request_.logprobs >= 0) report(token, best);
    if (team_.rank() == 0) all_.set_token(request_, token);
  }

 private:
  struct alignas(16) Four {
    float at[4];
  };

  static SSMRT_INLINE bool is_finite(float u) { return fabsf(u) < INFINITY; }

  // The best of rank(0) to rank(count - 1).
  template <class Rank>
  SSMRT_INLINE Ranked best_of(int count, const Rank& rank) const {
    Ranked best;
    each(count, [&](int i) {
      const Ranked next{rank(i), i};
      const bool wins = next.beats(best);
      best = {wins ? next.value : best.value, wins ? i : best.index};
    });
    return team_.best(best);
  }

  template <class Visit>
  SSMRT_INLINE void each(int count, const Visit& visit) const {
#ifdef __CUDA_ARCH__
#pragma unroll 10
#endif
    for (int i = team_.rank(); i < count; i += team_.size()) visit(i);
  }

  // A NaN counts as infinite. This is all of a greedy sample's work, so it reads four values at a
  // time and finds the best group first.
  SSMRT_INLINE Ranked largest(const float* values) const {
    const auto value_at = [&](int i) { return values[i] == values[i] ? values[i] : INFINITY; };
    if (count_ % 4 || reinterpret_cast<uintptr_t>(values) % sizeof(Four)) {
      return best_of(count_, value_at);
    }
    Ranked best = best_of(count_ / 4, [&](int group) {
      const Four four = reinterpret_cast<const Four*>(values)[group];
      float most = -INFINITY;
      for (float u : four.at) most = fmaxf(most, u == u ? u : INFINITY);
      return most;
    });
    for (best.index *= 4; value_at(best.index) != best.value;) ++best.index;
    return best;
  }

  SSMRT_INLINE int32_t choose(Ranked best) const {
    const bool is_greedy = request_.temperature == 0;
    const float* logits = logits_;
    if (request_.adjusts()) {
      adjust();
      best = largest(logits = scratch_);
      if (!is_finite(best.value)) return SSMRT_NO_TOKEN_ALLOWED;
    }
    if (is_greedy) return best.index;
    team_.sync();  // largest() may still be reading the scratch
    const float temperature = request_.temperature, inverse = 1 / temperature;
    each(all_.blocks() * kSampleBlock, [&](int i) {
      const float below = i < count_ ? logits[i] - best.value : -INFINITY;
      const float exponent = fmaxf(below, kLowestExponent * temperature) * inverse;
      scratch_[i] = exponent >= kLowestExponent + 1 ? expf(exponent) : 0;
    });
    team_.sync();
    return pick(fmaxf(cut(), request_.min_p));
  }

  SSMRT_INLINE void adjust() const {
    const uint8_t* const __restrict__ allowed = all_[request_.allowed];
    const TokenCount* const __restrict__ counts = all_.counts_of(request_);
    const float* const __restrict__ logits = logits_;
    float* const __restrict__ adjusted = scratch_;
    const auto adjust_one = [&](int token, float bias, TokenCount more) {
      const TokenCount count = counts ? counts[token] : 0;
      const float logit = request_.penalised(logits[token] + bias,
                                             (count | (more & kInPrompt)) + (more & ~kInPrompt));
      adjusted[token] = !allowed || allowed[token / 8] >> token % 8 & 1 ? logit : -INFINITY;
    };
    each(count_, [&](int token) { adjust_one(token, 0, 0); });
    team_.sync();
    for (int i = team_.rank(); i < request_.edits.count; i += team_.size()) {
      const LogitEdit edit = all_[request_.edits][i];
      adjust_one(edit.token, edit.bias, edit.count);
    }
    team_.sync();
  }

  // The greatest weight, up to 1, for which `worth` summed over all weights at least as great
  // reaches `wanted`. Positive floats are ordered as their bits are, and a pass settles three of
  // those.
  template <class Worth>
  SSMRT_INLINE float threshold(float wanted, const Worth& worth) const {
    const auto as_float = [](uint32_t bits) {
      float value;
      memcpy(&value, &bits, sizeof value);
      return value;
    };
    uint32_t bits = 0;
    for (int shift = 27; shift >= 0; shift -= 3) {
      float sums[7] = {};
      each(count_, [&](int i) {
        const float weight = scratch_[i], share = worth(weight);
        for (int k = 0; k < 7; ++k) {
          if (weight >= as_float(bits + ((k + 1) << shift))) sums[k] += share;
        }
      });
      team_.sum(sums);
      for (float sum : sums) bits += (sum > 0 && sum >= wanted) << shift;
    }
    return as_float(bits);
  }

  // The least weight that top-k and top-p keep.
  SSMRT_INLINE float cut() const {
    const bool has_top_k = request_.top_k > 0;
    const float least = has_top_k ? threshold(request_.top_k, [](float) { return 1.0f; }) : 0;
    if (request_.top_p >= 1) return least;
    float above[2] = {};  // their sum, and how many
    each(count_, [&](int i) {
      if (scratch_[i] > least) above[0] += scratch_[i], above[1] += 1;
    });
    team_.sum(above);
    const float total = above[0] + (has_top_k ? (request_.top_k - above[1]) * least : 0);
    return fmaxf(least, threshold(request_.top_p * total, [](float weight) { return weight; }));
  }

  // A race among the blocks, and then among the tokens of the winner.
  SSMRT_INLINE int32_t pick(float cut) const {
    const Ranked block = best_of(all_.blocks(), [&](int b) {
      const Four* fours = reinterpret_cast<const Four*>(scratch_ + b * kSampleBlock);
      float sums[4] = {};
      for (int i = 0; i < kSampleBlock / 4; ++i) {
        const Four four = fours[i];
        for (int e = 0; e < 4; ++e) sums[e] += four.at[e] >= cut ? four.at[e] : 0;
      }
      return request_.race_score(sums[0] + sums[1] + sums[2] + sums[3], kSampleBlock + b);
    });
    const int first = block.index * kSampleBlock;
    const auto race = [&](int i) {
      return request_.race_score(scratch_[first + i] >= cut ? scratch_[first + i] : 0, i);
    };
    return first + best_of(kSampleBlock, race).index;
  }

  SSMRT_INLINE void report(int32_t token, Ranked leader) const {
    float total[1] = {};
    each(count_,
         [&](int i) { total[0] += expf(fmaxf(logits_[i] - leader.value, kLowestExponent)); });
    team_.sum(total);
    const float log_total = leader.value + logf(total[0]);
    SsmrtLogprob* found = all_.samples[request_.sample].logprobs;
    if (team_.rank() == 0) found[0] = {token, logits_[token] - log_total};
    for (int place = 0; place < request_.logprobs; ++place) {
      if (place > 0) {
        const Ranked last = leader;  // a NaN beats nothing
        leader =
            best_of(count_, [&](int i) { return last.beats({logits_[i], i}) ? logits_[i] : NAN; });
      }
      if (team_.rank() == 0) found[1 + place] = {leader.index, leader.value - log_total};
    }
  }

  const Sampling& all_;
  const Team& team_;
  int count_;
  const SampleRequest& request_;
  const float* logits_;
  float* scratch_;
};

}  // namespace ssmrt
