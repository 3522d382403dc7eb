#include "ops/moe.h"

#include "ops/binder.h"

namespace ssmrt {

const Schema& Moe::schema() {
  static const Schema kSchema = {
      "MoE",
      {{"x", Holds::kActivations},
       {"router_logits", Holds::kFloat32},
       {"w_in", Holds::kActivations},
       {"w_out", Holds::kActivations},
       {"score_bias", Holds::kFloat32, Presence::kOptional}},
      {{"y", Holds::kActivations}},
      {{"top_k", int64_t{1}},
       {"scoring", std::string("softmax")},
       {"normalize", int64_t{0}},
       {"scale", 1.0f},
       {"groups", int64_t{1}},
       {"top_groups", int64_t{1}},
       {"activation", std::string("silu")}},
  };
  return kSchema;
}

Moe Moe::bind(Binder& in) {
  Moe op{};
  op.type = in.type();
  op.width = in.last_sizes("x", 1)[0];
  const Shape whole = in.shape("x"), tokens(whole.begin(), whole.rank() - 1);
  const Shape w_out = in.last_sizes("w_out", 3);
  op.tokens = tokens.elements();
  op.experts = w_out[0];
  op.hidden = w_out[2];
  op.gated = in.shape("w_in", 3)[1] != op.hidden;
  in.require(op.experts <= kMaxExperts, "there may be at most ", kMaxExperts,
             " experts, but there are ", op.experts);
  op.groups = in.integer("groups", 1, op.experts);
  in.require(op.experts % op.groups == 0, op.groups, " groups do not divide ", op.experts,
             " experts");
  op.top_groups = in.integer("top_groups", 1, op.groups);
  op.top_k = in.integer("top_k", 1, op.experts / op.groups * op.top_groups);
  op.sigmoid = in.choice("scoring", {"softmax", "sigmoid"}) == 1;
  op.normalize = in.flag("normalize");
  op.scale = in.real("scale");
  op.activation = in.activation();

  op.x = in.data<void>("x", whole);
  op.router_logits = in.data<float>("router_logits", tokens + Shape{op.experts});
  op.w_in = in.data<void>("w_in", {op.experts, op.gated ? 2 * op.hidden : op.hidden, op.width});
  op.w_out = in.data<void>("w_out", {op.experts, op.width, op.hidden});
  op.score_bias = in.data<float>("score_bias", {op.experts});

  op.y = in.output(0, whole);
  return op;
}

}  // namespace ssmrt
