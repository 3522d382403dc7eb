#include "ops/rms_norm.h"

#include "core/binder.h"

namespace ssmrt {

const Schema& RmsNorm::schema() {
  static const Schema kSchema = {
      "RMSNorm",
      {{"x", Holds::kActivations},
       {"weight", Holds::kFloat32, Presence::kOptional},
       {"bias", Holds::kFloat32, Presence::kOptional},
       {"residual", Holds::kFloat32, Presence::kOptional},
       {"gate", Holds::kActivations, Presence::kOptional}},
      {OutputPort::shaped_like("y", Holds::kActivations, "x"),
       OutputPort::shaped_like("sum", Holds::kFloat32, "residual", nullptr, Presence::kOptional)},
      {{"eps", 1e-5f},
       {"group_size", int64_t{0}},
       {"norm_before_gate", int64_t{0}},
       {"subtract_mean", int64_t{0}}},
      /*takes_strided_tokens=*/true,
  };
  return kSchema;
}

RmsNorm RmsNorm::bind(Binder& in) {
  RmsNorm op{};
  op.type = in.type();
  const Shape width = in.last_sizes("x", 1), whole = in.shape("x");
  const Shape tokens(whole.begin(), whole.rank() - 1);
  op.tokens = tokens.elements();
  op.width = width[0];
  const int64_t group_size = in.integer("group_size", 0, op.width);
  op.group_size = group_size ? group_size : op.width;
  in.require(op.width % op.group_size == 0, "group_size ", op.group_size,
             " does not divide the width ", op.width);
  op.norm_before_gate = in.flag("norm_before_gate");
  op.subtract_mean = in.flag("subtract_mean");
  op.eps = in.real("eps");

  op.x = in.rows("x", tokens, width);
  op.gate = in.rows("gate", tokens, width);
  op.weight = in.data<float>("weight", width);
  op.bias = in.data<float>("bias", width);
  op.residual = in.data<float>("residual", whole);

  op.y = in.output(0, whole);
  if (in.has("residual")) op.sum = static_cast<float*>(in.output(1, whole));
  return op;
}

Bucket RmsNorm::bucket() const {
  return Bucket(type)
      .exact("width", width)
      .exact("group_size", group_size)
      .flag("residual", residual)
      .flag("gate", gate.data)
      .rounded("tokens", tokens);
}

}  // namespace ssmrt
