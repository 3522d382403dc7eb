// Drawing a token from a row of logits. The definition is Sampler in runtime/engine/sampler.py,
// which also writes the requests.
//
// The algorithm is written once for a team of threads: a block on a GPU, one thread elsewhere. A
// team has rank(), size(), sync(), and sum(floats) and best(Ranked), whose results all its threads
// get and which imply sync().
#pragma once

#include <cmath>
#include <cstring>

#include "core/arguments.h"

namespace ssmrt {

inline constexpr int kSampleBlock = 256, kMostTopLogprobs = 100;
inline constexpr int32_t kLogitsNotFinite = -1, kNoTokenAllowed = -2;

struct LogitEdit {
  int32_t token, is_repeat;
  float bias, penalty;
};

// It is followed by its clocks (none if greedy), its edits, and a byte for each token if masked.
struct SampleRequest {
  float temperature;  // 0 is greedy
  float top_p, min_p, repetition;
  int32_t top_k;
  int32_t logprobs;  // how many of the likeliest tokens to report; -1 for no logprobs at all
  int32_t edits, is_masked;
};

struct Logprob {
  int32_t token;
  float value;
};

struct Sampling {
  struct Entry {
    int32_t row, request;  // the latter in bytes from `entries`
  };

  int32_t count, token_count;
  const Entry* entries;
  const float* logits;
  int64_t stride;
  float* scratch;     // a row of whole blocks for each draw
  int32_t* next_ids;  // valid ids in any case, for the next step
  int32_t* tokens;    // or one of the two failures above
  Logprob* logprobs;  // 1 + kMostTopLogprobs for each draw: the token drawn, then the likeliest

  SSMRT_INLINE int blocks() const { return (token_count + kSampleBlock - 1) / kSampleBlock; }
};

// Ordered by value, and then by the lower index.
struct Ranked {
  float value = -INFINITY;
  int32_t index = INT32_MAX;

  SSMRT_INLINE bool beats(const Ranked& other) const {
    return (value > other.value) | ((value == other.value) & (index < other.index));
  }
};

template <class Team>
class Sampler {
 public:
  SSMRT_INLINE Sampler(const Sampling& all, int number, const Team& team)
      : all_(all),
        team_(team),
        number_(number),
        count_(all.token_count),
        given_(reinterpret_cast<const char*>(all.entries) + all.entries[number].request),
        request_(*reinterpret_cast<const SampleRequest*>(given_)),
        logits_(all.logits + all.entries[number].row * all.stride),
        scratch_(all.scratch + int64_t{number} * all.blocks() * kSampleBlock) {}

  SSMRT_INLINE void run() const {
    const Ranked best = largest(logits_);
    const int32_t token = is_finite(best.value) ? choose(best) : kLogitsNotFinite;
    if (token >= 0 && request_.logprobs >= 0) report(token, best);
    if (team_.rank() > 0) return;
    all_.tokens[number_] = token;
    all_.next_ids[number_] = token < 0 ? 0 : token;
  }

 private:
  static constexpr float kLowestExponent = -80;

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

  // A NaN counts as infinite.
  SSMRT_INLINE Ranked largest(const float* values) const {
    return best_of(count_, [&](int i) { return values[i] == values[i] ? values[i] : INFINITY; });
  }

  SSMRT_INLINE int32_t choose(Ranked best) const {
    const bool is_greedy = request_.temperature == 0;
    const auto* clocks = reinterpret_cast<const double*>(given_ + sizeof(SampleRequest));
    const float* logits = logits_;
    if (request_.edits || request_.is_masked) {
      adjust(reinterpret_cast<const LogitEdit*>(clocks +
                                                (is_greedy ? 0 : all_.blocks() + kSampleBlock)));
      best = largest(logits = scratch_);
      if (!is_finite(best.value)) return kNoTokenAllowed;
    }
    if (is_greedy) return best.index;
    const float temperature = request_.temperature, inverse = 1 / temperature;
    each(all_.blocks() * kSampleBlock, [&](int i) {
      const float below = i < count_ ? logits[i] - best.value : -INFINITY;
      const float exponent = fmaxf(below, kLowestExponent * temperature) * inverse;
      scratch_[i] = exponent >= kLowestExponent + 1 ? expf(exponent) : 0;
    });
    team_.sync();
    return pick(fmaxf(cut(), request_.min_p), clocks);
  }

  SSMRT_INLINE void adjust(const LogitEdit* edits) const {
    const auto* forbidden = reinterpret_cast<const uint8_t*>(edits + request_.edits);
    each(count_,
         [&](int i) { scratch_[i] = request_.is_masked && forbidden[i] ? -INFINITY : logits_[i]; });
    team_.sync();
    for (int i = team_.rank(); i < request_.edits; i += team_.size()) {
      const LogitEdit edit = edits[i];
      float u = scratch_[edit.token] + edit.bias;
      if (edit.is_repeat) u = u > 0 ? u / request_.repetition : u * request_.repetition;
      scratch_[edit.token] = u - edit.penalty;
    }
    team_.sync();
  }

  // The greatest weight, up to 1, for which the worth of all weights as great reaches `wanted`.
  // Positive floats are ordered as their bits are, and a pass settles three of those.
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
    const bool has_top_k = request_.top_k > 0 && request_.top_k < count_;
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
  SSMRT_INLINE int32_t pick(float cut, const double* clocks) const {
    const auto speed = [](float weight, double clock) {
      return static_cast<float>(weight / clock);
    };
    const Ranked block = best_of(all_.blocks(), [&](int b) {
      struct alignas(16) Four {
        float weights[4];
      };
      const Four* fours = reinterpret_cast<const Four*>(scratch_ + b * kSampleBlock);
      float sums[4] = {};
      for (int i = 0; i < kSampleBlock / 4; ++i) {
        const Four four = fours[i];
        for (int e = 0; e < 4; ++e) sums[e] += four.weights[e] >= cut ? four.weights[e] : 0;
      }
      return speed(sums[0] + sums[1] + sums[2] + sums[3], clocks[kSampleBlock + b]);
    });
    const int first = block.index * kSampleBlock;
    const auto race = [&](int i) {
      return scratch_[first + i] >= cut ? speed(scratch_[first + i], clocks[i]) : 0;
    };
    return first + best_of(kSampleBlock, race).index;
  }

  SSMRT_INLINE void report(int32_t token, Ranked leader) const {
    float total[1] = {};
    each(count_,
         [&](int i) { total[0] += expf(fmaxf(logits_[i] - leader.value, kLowestExponent)); });
    team_.sum(total);
    const float log_total = leader.value + logf(total[0]);
    Logprob* found = all_.logprobs + number_ * (1 + kMostTopLogprobs);
    if (team_.rank() == 0) found[0] = {token, logits_[token] - log_total};
    for (int place = 0; place < request_.logprobs && place < count_; ++place) {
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
  int number_, count_;
  const char* given_;
  SampleRequest request_;
  const float* logits_;
  float* scratch_;
};

}  // namespace ssmrt
