// One task's view of an attention problem: its queries, the keys they see, and where results go.
#pragma once

#include <cmath>
#include <cstring>

#include "cpu/attention/flash.h"

HWY_BEFORE_NAMESPACE();
namespace ssmrt::cpu::HWY_NAMESPACE {

inline constexpr int64_t kKeyBlock = 64;  // divides the usual page

// The heads that share a key/value head count as further queries: query i is head i % group of
// the sequence's token i / group.
struct AttentionTask {
  const AttentionProblem* problem;
  int64_t sequence, kv_head;
  Range queries, keys;
  // Set for split-KV, where other tasks take other keys of these queries. For each query it
  // receives the weighted values, the maximum score and the sum of the weights.
  float* partial;

  int64_t group() const { return problem->heads.count / problem->heads.kv_count; }
  int64_t head(int64_t query) const { return kv_head * group() + query % group(); }
  const AttendedSequence& span() const { return problem->sequences[sequence]; }
  bool has_addends() const { return problem->mask.data || problem->bias.data; }

  // The keys that causality and the window leave to a query; `end` may be below `begin`.
  Range visible(int64_t query) const {
    const int64_t position = span().position + query / group(), window = problem->heads.window;
    return {window ? std::max(keys.begin, position + 1 - window) : keys.begin,
            problem->causal ? std::min(keys.end, position + 1) : keys.end};
  }
  Range visible_to_any(Range some) const {
    return {visible(some.begin).begin, visible(some.end - 1).end};
  }

  // Times the softmax's scale.
  void read_queries(Range some, const Tile& to) const {
    const int64_t size = problem->heads.head_dim, heads = group();
    if (heads == 1) {
      problem->q.read(span().first_query + some.begin, some.size(), kv_head * size, size, to);
    }
    for (int64_t i = 0; i < some.size(); ++i) {
      const int64_t query = some.begin + i;
      if (heads > 1)
        problem->q.read(span().first_query + query / heads, head(query) * size, size, to[i]);
      scale(to[i], size, problem->heads.scale, to[i]);
    }
  }

  // A block of `from`, which is k or v, with rows padded to whole vectors. Without `copy`, the
  // result may point into `from`.
  Matrix read_keys(const Input& from, int64_t size, Range block, bool copy, const Tile& to) const {
    const int32_t* pages = span().pages;
    const int64_t page_size = problem->page_size;
    for (int64_t key = block.begin, end; key < block.end; key = end) {
      end = pages ? std::min(block.end, (key / page_size + 1) * page_size) : block.end;
      const int64_t row = pages ? paged_row(pages, page_size, problem->heads.kv_count, kv_head, key)
                                : span().first_key + key;
      const int64_t column = pages ? 0 : kv_head * size;
      if (!copy && end - key == block.size() && from.is_fp32() && size % kLanes == 0) {
        return {from.view(row, column, size, nullptr), from.stride()};
      }
      from.read(row, end - key, column, size, to[key - block.begin], to.pitch());
    }
    return {to[0], to.pitch()};
  }

  // The hardware prefetcher follows the rows of a page, but not rows with other heads between them.
  void prefetch_keys(Range some) const {
    if (span().pages) return;
    const int64_t head_dim = problem->heads.head_dim, value_dim = problem->heads.value_dim;
    for (int64_t key = some.begin; key < some.end; ++key) {
      problem->k.prefetch(span().first_key + key, kv_head * head_dim, head_dim);
      problem->v.prefetch(span().first_key + key, kv_head * value_dim, value_dim);
    }
  }

  int64_t offset(const Attention::Broadcast& of, int64_t query, Range block) const {
    return sequence * of.batch_stride + head(query) * of.head_stride +
           query / group() * of.query_stride + block.begin * of.key_stride;
  }

  // What a query adds to its scores of a block of keys: the bias, or -inf where the mask hides one.
  void read_addends(int64_t query, Range block, float* to) const {
    const Attention::Broadcast &bias = problem->bias, &mask = problem->mask;
    const int64_t count = block.size();
    if (bias.data)
      Input(problem->type, bias.data, 0)
          .read(0, offset(bias, query, block), bias.key_stride ? count : 1, to);
    if (!bias.data || !bias.key_stride) fill(to, count, bias.data ? to[0] : 0.0f);
    if (!mask.data) return;

    const uint8_t* sees = static_cast<const uint8_t*>(mask.data) + offset(mask, query, block);
    if (!mask.key_stride) return *sees ? void() : fill(to, count, -INFINITY);
    const hn::RebindToSigned<Tag> integers;
    for (int64_t j = 0; j < count; j += kLanes) {
      const auto bytes =
          hn::LoadN(hn::Rebind<uint8_t, Tag>(), sees + j, static_cast<size_t>(count - j));
      const auto hidden = hn::Eq(hn::PromoteTo(integers, bytes), hn::Zero(integers));
      store(hn::IfThenElse(hn::RebindMask(kTag, hidden), splat(-INFINITY), load(to + j)), to + j);
    }
  }

  // Whether these queries all add the same to their scores, as they do under a padding mask.
  bool have_same_addends(Range some, Range block) const {
    const auto is_same = [&](const Attention::Broadcast& of, int64_t size) {
      if (!of.data) return true;
      if (group() > 1 && of.head_stride) return false;
      if (!of.query_stride) return true;
      const int64_t first = some.begin / group(), last = (some.end - 1) / group();
      const char* row = static_cast<const char*>(of.data) + offset(of, some.begin, block) * size;
      const int64_t bytes = (of.key_stride ? block.size() : 1) * size;
      for (int64_t token = 1; token <= last - first; ++token) {
        if (std::memcmp(row, row + token * of.query_stride * size, bytes)) return false;
      }
      return true;
    };
    return is_same(problem->mask, 1) && is_same(problem->bias, size_of(problem->type));
  }

  // Takes a query's weighted values, which it may overwrite.
  void finish(int64_t query, float* values, float greatest, float sum) const {
    const int64_t size = problem->heads.value_dim;
    if (partial) {
      float* to = std::copy_n(values, size, partial + (query - queries.begin) * (size + 2));
      to[0] = greatest;
      to[1] = sum;
      return;
    }
    sum == 0 ? fill(values, size, 0.0f) : scale(values, size, 1.0f / sum, values);
    problem->y.write(span().first_query + query / group(), head(query) * size, size, values);
  }
};

}  // namespace ssmrt::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
