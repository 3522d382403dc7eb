#include "ops/gated_delta_rule.h"

#include <cmath>
#include <limits>

#include "core/binder.h"

namespace ssmrt {

const Schema& GatedDeltaRule::schema() {
  static const Schema kSchema = {
      "GatedDeltaRule",
      {{"q", Holds::kActivations},
       {"k", Holds::kActivations},
       {"v", Holds::kActivations},
       {"g", Holds::kActivations},
       {"beta", Holds::kActivations},
       {"A", Holds::kFloat32, Presence::kOptional},
       {"dt_bias", Holds::kFloat32, Presence::kOptional},
       {"state", Holds::kFloat32, Presence::kOptional},
       {"offsets", Holds::kIndices, Presence::kOptional},
       {"slots", Holds::kIndices, Presence::kOptional},
       {"past_lengths", Holds::kIndices, Presence::kOptional}},
      {OutputPort::shaped_like("y", Holds::kActivations, "v"),
       OutputPort::updating("new_state", Holds::kFloat32, "state")},
      {{"scale", std::numeric_limits<float>::quiet_NaN()},
       {"normalize", int64_t{1}},
       {"beta_sigmoid", int64_t{0}},
       {"beta_scale", 1.0f}},
  };
  return kSchema;
}

GatedDeltaRule GatedDeltaRule::bind(Binder& in) {
  GatedDeltaRule op{};
  op.type = in.type();
  const Shape tokens = in.token_axes("q", 2);
  const Shape key = in.last_sizes("q", 2), value = in.last_sizes("v", 2);
  op.key_heads = key[0];
  op.key_dim = key[1];
  op.heads = value[0];
  op.value_dim = value[1];
  in.require(op.heads % op.key_heads == 0, op.key_heads, " key heads do not divide ", op.heads,
             " heads");
  // The schema's default of NaN stands for a scale that was not given.
  const float scale = in.attribute<float>("scale");
  op.scale = std::isnan(scale) ? 1 / std::sqrt(static_cast<float>(op.key_dim)) : scale;
  op.normalize = in.flag("normalize");
  op.beta_sigmoid = in.flag("beta_sigmoid");
  op.beta_scale = in.real("beta_scale");

  op.q = in.rows("q", tokens, key);
  op.k = in.rows("k", tokens, key);
  op.v = in.rows("v", tokens, value);
  op.g_per_channel = in.shape("g").rank() == in.shape("q").rank();
  const Shape gate = op.g_per_channel ? Shape{op.heads, op.key_dim} : Shape{op.heads};
  op.g = in.rows("g", tokens, gate);
  op.beta = in.rows("beta", tokens, {op.heads});
  in.require(in.has("A") || !in.has("dt_bias"), "dt_bias needs A");
  op.A = in.data<float>("A", {op.heads});
  op.dt_bias = in.data<float>("dt_bias", gate);
  op.sequences = in.sequences(tokens);

  op.state = in.state("state", 1, op.sequences, value + Shape{op.key_dim});
  op.y = in.output(0, tokens + value);
  return op;
}

Bucket GatedDeltaRule::bucket() const {
  return Bucket(type)
      .exact("heads", heads)
      .exact("value_dim", value_dim)
      .exact("key_heads", key_heads)
      .exact("key_dim", key_dim)
      .flag("g_per_channel", g_per_channel)
      .rounded(sequences);
}

}  // namespace ssmrt
