#include "cpu/moe/routing.h"

#include <cmath>
#include <numeric>

namespace ssmrt::cpu {
namespace {

// Moves the `count` candidates of the highest rank to the front. Of equals the lowest index wins.
void keep_best(std::vector<int64_t>& candidates, int64_t count, const std::vector<float>& ranks) {
  std::partial_sort(
      candidates.begin(), candidates.begin() + count, candidates.end(),
      [&](int64_t a, int64_t b) { return ranks[a] > ranks[b] || (ranks[a] == ranks[b] && a < b); });
  candidates.resize(count);
}

// NaN has no order. Ranking it first lets it reach the output, as in PyTorch.
float ordered(float rank) { return std::isnan(rank) ? INFINITY : rank; }

class Router {
 public:
  explicit Router(const Moe& op)
      : op_(op), scores_(op.experts), ranks_(op.experts), strengths_(op.groups) {}

  void choose(int64_t token, Assignment* chosen) {
    score(op_.router_logits + token * op_.experts);
    list_experts_of_best_groups();
    keep_best(experts_, op_.top_k, ranks_);
    float total = 0;
    for (int64_t expert : experts_) total += scores_[expert];
    const float factor = op_.normalize ? op_.scale / (total + 1e-20f) : op_.scale;
    for (int64_t expert : experts_) *chosen++ = {expert, token, scores_[expert] * factor};
  }

 private:
  void score(const float* logits) {
    const float greatest = *std::max_element(logits, logits + op_.experts);
    for (int64_t e = 0; e < op_.experts; ++e) {
      scores_[e] = op_.sigmoid ? 1 / (1 + std::exp(-logits[e])) : std::exp(logits[e] - greatest);
    }
    const float total = op_.sigmoid ? 1 : std::accumulate(scores_.begin(), scores_.end(), 0.0f);
    for (int64_t e = 0; e < op_.experts; ++e) {
      scores_[e] /= total;
      ranks_[e] = ordered(op_.score_bias ? scores_[e] + op_.score_bias[e] : scores_[e]);
    }
  }

  void list_experts_of_best_groups() {
    const int64_t size = op_.experts / op_.groups;
    groups_.resize(op_.groups);
    std::iota(groups_.begin(), groups_.end(), 0);
    if (op_.top_groups < op_.groups) {
      for (int64_t group = 0; group < op_.groups; ++group) {
        float best[2] = {0, 0};
        const auto first = ranks_.begin() + group * size;
        std::partial_sort_copy(first, first + size, best, best + 2,
                               [](float a, float b) { return a > b; });
        strengths_[group] = ordered(best[0] + best[1]);
      }
      keep_best(groups_, op_.top_groups, strengths_);
    }
    experts_.clear();
    for (int64_t group : groups_) {
      for (int64_t i = 0; i < size; ++i) experts_.push_back(group * size + i);
    }
  }

  const Moe& op_;
  std::vector<float> scores_, ranks_, strengths_;
  std::vector<int64_t> groups_, experts_;
};

}  // namespace

std::vector<Assignment> route(const Moe& op, Range tokens, const Context& context) {
  std::vector<Assignment> by_token(tokens.size() * op.top_k);
  const int64_t threads = useful_threads(context, 500.0 * tokens.size() * op.experts);
  const Split split = split_evenly(tokens.size(), tokens.size(), 1, threads);
  parallel_for(context, threads, split.parts, [&](int64_t task) {
    Router router(op);
    for (int64_t t = split[task].begin; t < split[task].end; ++t) {
      router.choose(tokens.begin + t, &by_token[t * op.top_k]);
    }
  });

  std::vector<int64_t> next(op.experts + 1);
  for (const Assignment& assignment : by_token) ++next[assignment.expert + 1];
  std::partial_sum(next.begin(), next.end(), next.begin());
  std::vector<Assignment> by_expert(by_token.size());
  for (const Assignment& assignment : by_token) by_expert[next[assignment.expert]++] = assignment;
  return by_expert;
}

}  // namespace ssmrt::cpu
