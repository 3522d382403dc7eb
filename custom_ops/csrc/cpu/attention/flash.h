// Attention with an online softmax, for contiguous keys and values or a paged KV cache.
#pragma once

#include <vector>

#include "cpu/simd/convert.h"
#include "cpu/tasks.h"

HWY_BEFORE_NAMESPACE();
namespace ssmrt::cpu::HWY_NAMESPACE {

struct AttendedSequence {
  int64_t first_query, queries;  // rows of q and y
  int64_t keys;
  int64_t position;      // of the first query, among the keys
  int64_t first_key;     // a row of k and v, without pages
  const int32_t* pages;  // null: the keys are consecutive rows
};

struct AttentionProblem {
  DType type;
  AttentionHeads heads;
  // With pages, a row of k or v is one head of one token. y may be q.
  Input q, k, v;
  Output y;
  Attention::Broadcast mask, bias;
  bool causal;
  int64_t page_size;
  std::vector<AttendedSequence> sequences;
};

// The row of the KV cache that holds one head of the token at `position`.
HWY_INLINE int64_t paged_row(const int32_t* pages, int64_t page_size, int64_t kv_heads,
                             int64_t kv_head, int64_t position) {
  return (pages[position / page_size] * kv_heads + kv_head) * page_size + position % page_size;
}

void attend(const AttentionProblem& problem, const Context& context);

}  // namespace ssmrt::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
