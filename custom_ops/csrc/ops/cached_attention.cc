#include "ops/cached_attention.h"

#include <limits>

#include "core/binder.h"

namespace ssmrt {
namespace {

// Checks the pages that each sequence will use, and returns the longest context.
int64_t check_block_table(const Binder& in, const CachedAttention& op, int64_t pages) {
  const int64_t count = op.sequences.count;
  const int32_t* offsets = in.data<int32_t>("offsets", {count + 1});
  const int32_t* past_lengths = in.data<int32_t>("past_lengths", {count});
  const int32_t* table = in.data<int32_t>("block_table", {count, op.table_width});
  // Sequences may share a page only if none of them writes it.
  enum Use : uint8_t { kUnused, kRead, kWritten };
  std::vector<Use> uses(pages, kUnused);
  int64_t max_context = 0;
  for (int64_t b = 0; b < count; ++b) {
    const int64_t context = int64_t{past_lengths[b]} + offsets[b + 1] - offsets[b];
    const int64_t used = (context + op.page_size - 1) / op.page_size;
    in.require(context <= INT32_MAX, "a context of ", context, " tokens is too long");
    in.require(used <= op.table_width, "sequence ", b, " needs ", used, " pages for its ", context,
               " tokens, but block_table has room for ", op.table_width);
    const int64_t first_written = context > past_lengths[b] ? past_lengths[b] / op.page_size : used;
    for (int64_t i = 0; i < used; ++i) {
      const int32_t page = table[b * op.table_width + i];
      in.require(page >= 0 && page < pages, "page ", page, " is outside the pool of ", pages);
      const Use use = i < first_written ? kRead : kWritten;
      in.require(uses[page] == kUnused || (uses[page] == kRead && use == kRead), "page ", page,
                 " is written, so block_table may list it only once");
      uses[page] = use;
    }
    max_context = std::max(max_context, context);
  }
  return max_context;
}

}  // namespace

const Schema& CachedAttention::schema() {
  static const Schema kSchema = {
      "CachedAttention",
      {{"q", Holds::kActivations},
       {"k", Holds::kActivations},
       {"v", Holds::kActivations},
       {"key_pool", Holds::kActivations},
       {"value_pool", Holds::kActivations},
       {"offsets", Holds::kIndices},
       {"past_lengths", Holds::kIndices},
       {"block_table", Holds::kIndices},
       {"frequencies", Holds::kFloat32, Presence::kOptional}},
      {OutputPort::shaped_like("y", Holds::kActivations, "q"),
       OutputPort::updating("new_key_pool", Holds::kActivations, "key_pool"),
       OutputPort::updating("new_value_pool", Holds::kActivations, "value_pool")},
      {{"scale", std::numeric_limits<float>::quiet_NaN()},
       {"window", int64_t{0}},
       {"interleaved", int64_t{0}},
       {"rotary_scale", 1.0f}},
  };
  return kSchema;
}

CachedAttention CachedAttention::bind(Binder& in) {
  CachedAttention op{};
  op.type = in.type();
  op.heads = AttentionHeads::bind(in);
  op.interleaved = in.flag("interleaved");
  op.rotary_scale = in.real("rotary_scale");
  const Shape tokens = in.token_axes("q", 2);
  const int64_t pages = in.shape("key_pool", 4)[0];
  op.page_size = in.last_sizes("key_pool", 2)[0];
  op.table_width = in.shape("block_table", 2)[1];
  op.pairs = in.has("frequencies") ? in.shape("frequencies", 1)[0] : 0;
  in.require(op.pairs <= op.heads.head_dim / 2, op.pairs,
             " frequencies are too many for a head of ", op.heads.head_dim);

  op.q = in.rows("q", tokens, {op.heads.count, op.heads.head_dim});
  op.k = in.rows("k", tokens, {op.heads.kv_count, op.heads.head_dim});
  op.v = in.rows("v", tokens, {op.heads.kv_count, op.heads.head_dim});
  op.frequencies = in.data<float>("frequencies", {op.pairs});
  op.sequences = in.sequences(tokens);
  const Shape pool{pages, op.heads.kv_count, op.page_size, op.heads.head_dim};
  for (const char* name : {"key_pool", "value_pool"}) in.data<void>(name, pool);
  op.max_context = check_block_table(in, op, pages);
  if (in.may_be_replayed()) op.max_context = op.table_width * op.page_size;
  op.block_table = in.upload("block_table");

  op.key_pool = in.updated("key_pool", 1, pool);
  op.value_pool = in.updated("value_pool", 2, pool);
  op.y = in.output(0, in.shape("q"));
  return op;
}

Bucket CachedAttention::bucket() const {
  return heads.bucket(type)
      .exact("page", page_size)
      .rounded(sequences)
      .rounded("context", max_context);
}

}  // namespace ssmrt
