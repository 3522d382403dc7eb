#include "ops/directional_conv1d.h"

#include "core/binder.h"

namespace ssmrt {

const Schema& DirectionalConv1d::schema() {
  static const Schema kSchema = {
      "DirectionalConv1d",
      {{"x", Holds::kActivations},
       {"weight", Holds::kFloat32},
       {"bias", Holds::kFloat32, Presence::kOptional}},
      {OutputPort::unplanned("y", Holds::kActivations)},
      {{"orders", std::vector<int64_t>{0}}, {"activation", std::string("none")}},
      /*takes_strided_tokens=*/true,
  };
  return kSchema;
}

DirectionalConv1d DirectionalConv1d::bind(Binder& in) {
  DirectionalConv1d op{};
  op.type = in.type();
  const Shape tokens = Directions::token_axes(in);
  op.sequences = Directions::sequences(tokens);
  op.directions = Directions::bind(in, tokens);
  op.count = in.attribute<std::vector<int64_t>>("orders").size();
  op.channels = in.last_sizes("x", 1)[0];
  op.width = in.last_sizes("weight", 1)[0];
  op.silu = in.choice("activation", {"none", "silu"}) == 1;

  const int64_t filters = op.count * op.channels;
  op.x = in.rows("x", tokens, {op.channels});
  op.weight = in.data<float>("weight", {filters, op.width});
  op.bias = in.data<float>("bias", {filters});
  op.y = in.output(0, tokens + Shape{filters});
  return op;
}

Bucket DirectionalConv1d::bucket() const {
  return Bucket(type)
      .exact("directions", count)
      .exact("channels", channels)
      .exact("width", width)
      .rounded(sequences);
}

}  // namespace ssmrt
