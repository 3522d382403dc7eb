#include "ops/moe.h"

#include "core/binder.h"

namespace ssmrt {
namespace {

Schema make_schema(const char* type, Holds weights) {
  return {
      type,
      {{"x", Holds::kActivations},
       {"router_logits", Holds::kFloat32},
       {"w_in", weights},
       {"w_out", weights},
       {"score_bias", Holds::kFloat32, Presence::kOptional}},
      {OutputPort::shaped_like("y", Holds::kActivations, "x")},
      {{"top_k", int64_t{1}},
       {"scoring", std::string("softmax")},
       {"normalize", int64_t{0}},
       {"scale", 1.0f},
       {"groups", int64_t{1}},
       {"top_groups", int64_t{1}},
       {"activation", std::string("silu")}},
  };
}

// Everything but the experts' weights and the output.
Moe bind_routing(const Binder& in) {
  Moe op{};
  op.type = op.weight_type = in.type();
  op.width = in.last_sizes("x", 1)[0];
  const Shape whole = in.shape("x"), tokens(whole.begin(), whole.rank() - 1);
  op.tokens = tokens.elements();
  op.experts = in.last_sizes("router_logits", 1)[0];
  in.require(op.experts <= Moe::kMaxExperts, "there may be at most ", Moe::kMaxExperts,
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
  op.score_bias = in.data<float>("score_bias", {op.experts});
  return op;
}

}  // namespace

const Schema& Moe::schema() {
  static const Schema kSchema = make_schema("MoE", Holds::kWeights);
  return kSchema;
}

const Schema& QuantizedMoe::schema() {
  static const Schema kSchema = make_schema("QuantizedMoE", Holds::kBytes);
  return kSchema;
}

Moe Moe::bind(Binder& in) {
  Moe op = bind_routing(in);
  op.weight_type = in.type("w_in");
  in.require(in.type("w_out") == op.weight_type, "w_in and w_out must have the same type");
  op.hidden = in.last_sizes("w_out", 3)[2];
  op.gated = in.shape("w_in", 3)[1] != op.hidden;
  op.w_in = in.data<void>("w_in", {op.experts, op.gated ? 2 * op.hidden : op.hidden, op.width});
  op.w_out = in.data<void>("w_out", {op.experts, op.width, op.hidden});
  op.y = in.output(0, in.shape("x"));
  return op;
}

QuantizedMoe QuantizedMoe::bind(Binder& in) {
  QuantizedMoe op{bind_routing(in)};
  in.require(op.width % QuantizedMatrix::kSide == 0, "the width must be a multiple of 32, but is ",
             op.width);
  op.quantized = true;
  op.hidden = in.last_sizes("w_out", 4)[2] * QuantizedMatrix::kSide;
  op.gated = in.shape("w_in", 4)[1] * QuantizedMatrix::kSide != op.hidden;
  op.quantized_in =
      QuantizedMatrix::bind(in, "w_in", op.experts, op.gated ? 2 * op.hidden : op.hidden, op.width);
  op.quantized_out = QuantizedMatrix::bind(in, "w_out", op.experts, op.width, op.hidden);
  in.require(op.quantized_in.bits == op.quantized_out.bits,
             "w_in and w_out must have the same bits");
  op.y = in.output(0, in.shape("x"));
  return op;
}

Bucket Moe::bucket() const {
  Bucket key(type);
  key.exact("width", width)
      .exact("hidden", hidden)
      .exact("experts", experts)
      .exact("top_k", top_k)
      .flag("gated", gated);
  if (quantized) key.exact("bits", quantized_in.bits);
  key.weights(weight_type, type);
  return key.rounded("tokens", tokens);
}

}  // namespace ssmrt
