#include "ops/selective_scan.h"

#include "core/binder.h"

namespace ssmrt {

const Schema& SelectiveScan::schema() {
  static const Schema kSchema = {
      "SelectiveScan",
      {{"x", Holds::kActivations},
       {"dt", Holds::kActivations},
       {"A", Holds::kFloat32},
       {"B", Holds::kActivations},
       {"C", Holds::kActivations},
       {"D", Holds::kFloat32, Presence::kOptional},
       {"z", Holds::kActivations, Presence::kOptional},
       {"dt_bias", Holds::kFloat32, Presence::kOptional},
       {"state", Holds::kFloat32, Presence::kOptional},
       {"offsets", Holds::kIndices, Presence::kOptional},
       {"slots", Holds::kIndices, Presence::kOptional},
       {"past_lengths", Holds::kIndices, Presence::kOptional}},
      {OutputPort::shaped_like("y", Holds::kActivations, "x"),
       OutputPort::updating("new_state", Holds::kFloat32, "state")},
      {{"dt_softplus", int64_t{1}}, {"reverse", int64_t{0}}},
  };
  return kSchema;
}

SelectiveScan SelectiveScan::bind(Binder& in) {
  SelectiveScan op{};
  op.type = in.type();
  const Shape tokens = in.token_axes("x", 1);
  const Shape channels = in.last_sizes("x", 1), group = in.last_sizes("B", 2);
  op.channels = channels[0];
  op.groups = group[0];
  op.d_state = group[1];
  in.require(op.channels % op.groups == 0, op.groups, " groups do not divide ", op.channels,
             " channels");
  op.dt_softplus = in.flag("dt_softplus");
  op.reverse = in.flag("reverse");

  op.x = in.rows("x", tokens, channels);
  op.dt = in.rows("dt", tokens, channels);
  op.z = in.rows("z", tokens, channels);
  op.B = in.rows("B", tokens, group);
  op.C = in.rows("C", tokens, group);
  op.A = in.data<float>("A", {op.channels, op.d_state});
  op.D = in.data<float>("D", channels);
  op.dt_bias = in.data<float>("dt_bias", channels);
  op.sequences = in.sequences(tokens);

  op.state = in.state("state", 1, op.sequences, {op.channels, op.d_state});
  op.y = in.output(0, tokens + channels);
  return op;
}

Bucket SelectiveScan::bucket() const {
  return Bucket(type)
      .exact("channels", channels)
      .exact("groups", groups)
      .exact("d_state", d_state)
      .rounded(sequences);
}

}  // namespace ssmrt
