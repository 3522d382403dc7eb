#include "ops/attention.h"

#include <limits>

#include "core/binder.h"

namespace ssmrt {
namespace {

Attention::Broadcast broadcast(const Binder& in, const char* name, const Shape& scores) {
  if (!in.has(name)) return {};
  const Shape& shape = in.shape(name, 4);
  int64_t strides[4], elements = 1;
  for (int axis = 3; axis >= 0; --axis) {
    in.require(shape[axis] == 1 || shape[axis] == scores[axis], name, " of shape ", shape,
               " does not broadcast to ", scores);
    strides[axis] = shape[axis] == 1 ? 0 : elements;
    elements *= shape[axis];
  }
  return {in.data<void>(name, shape), strides[0], strides[1], strides[2], strides[3]};
}

}  // namespace

const Schema& Attention::schema() {
  static const Schema kSchema = {
      "Attention",
      {{"q", Holds::kActivations},
       {"k", Holds::kActivations},
       {"v", Holds::kActivations},
       {"mask", Holds::kBool, Presence::kOptional},
       {"bias", Holds::kActivations, Presence::kOptional},
       {"offsets", Holds::kIndices, Presence::kOptional}},
      {OutputPort::unplanned("y", Holds::kActivations)},
      {{"scale", std::numeric_limits<float>::quiet_NaN()},
       {"causal", int64_t{0}},
       {"align_end", int64_t{1}},
       {"window", int64_t{0}}},
  };
  return kSchema;
}

Attention Attention::bind(Binder& in) {
  Attention op{};
  op.type = in.type();
  op.heads = AttentionHeads::bind(in);
  op.causal = in.flag("causal");
  op.align_end = in.flag("align_end");
  const bool packed = in.has("offsets");
  in.require(!packed || !(in.has("mask") || in.has("bias")), "packed input takes no mask or bias");
  const Shape queries = in.token_axes("q", 2);
  const Shape keys = packed ? queries : Shape{queries[0], in.token_axes("k", 2)[1]};

  op.q = in.rows("q", queries, {op.heads.count, op.heads.head_dim});
  op.k = in.rows("k", keys, {op.heads.kv_count, op.heads.head_dim});
  op.v = in.rows("v", keys, {op.heads.kv_count, op.heads.value_dim});
  op.queries = in.sequences(queries);
  op.keys = packed ? op.queries : in.sequences(keys);
  const Shape scores{op.queries.count, op.heads.count, op.queries.max_length, op.keys.max_length};
  op.mask = broadcast(in, "mask", scores);
  op.bias = broadcast(in, "bias", scores);

  op.y = in.output(0, queries + Shape{op.heads.count, op.heads.value_dim});
  return op;
}

Bucket Attention::bucket() const {
  return heads.bucket(type)
      .flag("causal", causal)
      .flag("masked", mask.data || bias.data)
      .rounded(queries)
      .rounded("keys", keys.max_length);
}

}  // namespace ssmrt
