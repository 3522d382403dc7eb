#include "ops/directional_scan.h"

#include "core/binder.h"

namespace ssmrt {

const Schema& DirectionalScan::schema() {
  static const Schema kSchema = {
      "DirectionalScan",
      {{"x", Holds::kActivations},
       {"dt", Holds::kActivations},
       {"A", Holds::kFloat32},
       {"B", Holds::kActivations},
       {"C", Holds::kActivations},
       {"D", Holds::kFloat32, Presence::kOptional},
       {"z", Holds::kActivations, Presence::kOptional},
       {"dt_bias", Holds::kFloat32, Presence::kOptional},
       {"dt_weight", Holds::kFloat32, Presence::kOptional}},
      {OutputPort::unplanned("y", Holds::kActivations)},
      {{"orders", std::vector<int64_t>{0}}, {"dt_softplus", int64_t{1}}},
      /*takes_strided_tokens=*/true,
  };
  return kSchema;
}

DirectionalScan DirectionalScan::bind(Binder& in) {
  DirectionalScan op{};
  op.type = in.type();
  const Shape tokens = Directions::token_axes(in), rates = in.last_sizes("A", 2);
  op.sequences = Directions::sequences(tokens);
  op.directions = Directions::bind(in, tokens);
  op.groups = in.attribute<std::vector<int64_t>>("orders").size();
  op.channels = rates[0];
  op.d_state = rates[1];
  in.require(op.channels % op.groups == 0, op.groups, " directions do not divide the ", op.channels,
             " rows of A");
  op.width = op.channels / op.groups;
  op.shares_x = in.last_sizes("x", 1)[0] == op.width;
  op.is_summed = true;
  op.dt_softplus = in.flag("dt_softplus");
  op.dt_rank = in.has("dt_weight") ? in.last_sizes("dt_weight", 1)[0] : 0;

  op.A = in.data<float>("A", rates);
  op.D = in.data<float>("D", {op.channels});
  op.dt_bias = in.data<float>("dt_bias", {op.channels});
  op.dt_weight = in.data<float>("dt_weight", {op.channels, op.dt_rank});
  op.x = in.rows("x", tokens, {op.shares_x ? op.width : op.channels});
  op.dt = in.rows("dt", tokens, {op.dt_rank ? op.groups * op.dt_rank : op.channels});
  op.z = in.rows("z", tokens, {op.width});
  op.B = in.rows("B", tokens, {op.groups * op.d_state});
  op.C = in.rows("C", tokens, {op.groups * op.d_state});
  op.y = in.output(0, tokens + Shape{op.width});
  return op;
}

Bucket DirectionalScan::bucket() const { return SelectiveScan::bucket().exact("dt_rank", dt_rank); }

}  // namespace ssmrt
