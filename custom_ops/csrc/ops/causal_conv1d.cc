#include "ops/causal_conv1d.h"

#include "core/binder.h"

namespace ssmrt {

const Schema& CausalConv1d::schema() {
  static const Schema kSchema = {
      "CausalConv1d",
      {{"x", Holds::kActivations},
       {"weight", Holds::kFloat32},
       {"bias", Holds::kFloat32, Presence::kOptional},
       {"state", Holds::kFloat32, Presence::kOptional},
       {"offsets", Holds::kIndices, Presence::kOptional},
       {"slots", Holds::kIndices, Presence::kOptional},
       {"past_lengths", Holds::kIndices, Presence::kOptional}},
      {OutputPort::shaped_like("y", Holds::kActivations, "x"),
       OutputPort::updating("new_state", Holds::kFloat32, "state")},
      {{"activation", std::string("none")}},
  };
  return kSchema;
}

CausalConv1d CausalConv1d::bind(Binder& in) {
  CausalConv1d op{};
  op.type = in.type();
  const Shape tokens = in.token_axes("x", 1);
  op.channels = in.last_sizes("x", 1)[0];
  op.width = in.last_sizes("weight", 1)[0];
  op.silu = in.choice("activation", {"none", "silu"}) == 1;

  op.x = in.rows("x", tokens, {op.channels});
  op.weight = in.data<float>("weight", {op.channels, op.width});
  op.bias = in.data<float>("bias", {op.channels});
  op.sequences = in.sequences(tokens);

  op.state = in.state("state", 1, op.sequences, {op.width - 1, op.channels});
  op.y = in.output(0, in.shape("x"));
  return op;
}

Bucket CausalConv1d::bucket() const {
  return Bucket(type).exact("channels", channels).exact("width", width).rounded(sequences);
}

}  // namespace ssmrt
