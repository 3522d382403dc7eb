#include "ops/ssd_scan.h"

#include <cmath>

#include "core/binder.h"

namespace ssmrt {

const Schema& SsdScan::schema() {
  static const Schema kSchema = {
      "SSDScan",
      {{"x", Holds::kActivations},
       {"dt", Holds::kActivations},
       {"A", Holds::kFloat32},
       {"B", Holds::kActivations},
       {"C", Holds::kActivations},
       {"D", Holds::kFloat32, Presence::kOptional},
       {"z", Holds::kActivations, Presence::kOptional},
       {"dt_bias", Holds::kFloat32, Presence::kOptional},
       {"state", Holds::kState, Presence::kOptional},
       {"offsets", Holds::kIndices, Presence::kOptional},
       {"slots", Holds::kIndices, Presence::kOptional},
       {"past_lengths", Holds::kIndices, Presence::kOptional}},
      {OutputPort::shaped_like("y", Holds::kActivations, "x"),
       OutputPort::updating("new_state", Holds::kState, "state")},
      {{"dt_softplus", int64_t{1}},
       {"dt_min", 0.0f},
       {"dt_max", INFINITY},
       {"reverse", int64_t{0}}},
  };
  return kSchema;
}

SsdScan SsdScan::bind(Binder& in) {
  SsdScan op{};
  op.type = in.type();
  const Shape tokens = in.token_axes("x", 2);
  const Shape head = in.last_sizes("x", 2), group = in.last_sizes("B", 2);
  op.heads = head[0];
  op.head_dim = head[1];
  op.groups = group[0];
  op.d_state = group[1];
  in.require(op.heads % op.groups == 0, op.groups, " groups do not divide ", op.heads, " heads");
  op.dt_softplus = in.flag("dt_softplus");
  op.reverse = in.flag("reverse");
  op.dt_min = in.real("dt_min");
  op.dt_max = in.real("dt_max");
  in.require(op.dt_min <= op.dt_max, "dt_min must not exceed dt_max");

  op.x = in.rows("x", tokens, head);
  op.z = in.rows("z", tokens, head);
  op.dt = in.rows("dt", tokens, {op.heads});
  op.B = in.rows("B", tokens, group);
  op.C = in.rows("C", tokens, group);
  op.A = in.data<float>("A", {op.heads});
  op.D_per_channel = in.shape("D").rank() == 2;
  op.D = in.data<float>("D", op.D_per_channel ? head : Shape{op.heads});
  op.dt_bias = in.data<float>("dt_bias", {op.heads});
  op.sequences = in.sequences(tokens);

  op.state = in.state("state", 1, op.sequences, head + Shape{op.d_state});
  op.y = in.output(0, tokens + head);
  return op;
}

Bucket SsdScan::bucket() const {
  return Bucket(type)
      .exact("heads", heads)
      .exact("head_dim", head_dim)
      .exact("groups", groups)
      .exact("d_state", d_state)
      .flag("reverse", reverse)
      .flag("bf16_state", state.type == DType::kBFloat16)
      .rounded(sequences);
}

}  // namespace ssmrt
