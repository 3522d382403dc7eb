#include "ops/mamba3_scan.h"

#include "core/binder.h"

namespace ssmrt {

const Schema& Mamba3Scan::schema() {
  static const Schema kSchema = {
      "Mamba3Scan",
      {{"x", Holds::kActivations},
       {"dt", Holds::kActivations},
       {"A", Holds::kActivations},
       {"trap", Holds::kActivations},
       {"angles", Holds::kActivations},
       {"B", Holds::kActivations},
       {"C", Holds::kActivations},
       {"B_bias", Holds::kFloat32},
       {"C_bias", Holds::kFloat32},
       {"D", Holds::kFloat32, Presence::kOptional},
       {"z", Holds::kActivations, Presence::kOptional},
       {"dt_bias", Holds::kFloat32, Presence::kOptional},
       {"mimo_x", Holds::kFloat32, Presence::kOptional},
       {"mimo_z", Holds::kFloat32, Presence::kOptional},
       {"mimo_o", Holds::kFloat32, Presence::kOptional},
       {"norm_weight", Holds::kFloat32, Presence::kOptional},
       {"angle_state", Holds::kFloat32, Presence::kOptional},
       {"state", Holds::kFloat32, Presence::kOptional},
       {"k_state", Holds::kFloat32, Presence::kOptional},
       {"x_state", Holds::kFloat32, Presence::kOptional},
       {"offsets", Holds::kIndices, Presence::kOptional},
       {"slots", Holds::kIndices, Presence::kOptional},
       {"past_lengths", Holds::kIndices, Presence::kOptional}},
      {OutputPort::shaped_like("y", Holds::kActivations, "x"),
       OutputPort::updating("new_angle_state", Holds::kFloat32, "angle_state"),
       OutputPort::updating("new_state", Holds::kFloat32, "state"),
       OutputPort::updating("new_k_state", Holds::kFloat32, "k_state"),
       OutputPort::updating("new_x_state", Holds::kFloat32, "x_state")},
      {{"decay", std::string("heavy_tail")},
       {"A_floor", 1e-4f},
       {"interleaved", int64_t{1}},
       {"eps", 1e-5f}},
  };
  return kSchema;
}

Mamba3Scan Mamba3Scan::bind(Binder& in) {
  Mamba3Scan op{};
  op.type = in.type();
  const Shape tokens = in.token_axes("x", 2);
  const Shape head = in.last_sizes("x", 2), group = in.last_sizes("B", 3);
  const Shape angles(in.shape("angles", tokens.rank() + 2).end() - 2, 2);
  op.heads = head[0];
  op.head_dim = head[1];
  op.rank = group[0];
  op.groups = group[1];
  op.d_state = group[2];
  op.pairs = angles[1];
  op.angles_per_head = angles[0] != 1;
  in.require(op.heads % op.groups == 0, op.groups, " groups do not divide ", op.heads, " heads");
  in.require(op.pairs <= op.d_state / 2, op.pairs, " angles are too many for a state of ",
             op.d_state);
  op.decay = static_cast<Decay>(in.choice("decay", {"heavy_tail", "softplus", "none"}));
  op.interleaved = in.flag("interleaved");
  op.A_floor = in.real("A_floor");
  op.eps = in.real("eps");

  op.x = in.rows("x", tokens, head);
  op.z = in.rows("z", tokens, head);
  op.dt = in.rows("dt", tokens, {op.heads});
  op.A = in.rows("A", tokens, {op.heads});
  op.trap = in.rows("trap", tokens, {op.heads});
  op.angles = in.rows("angles", tokens, {op.angles_per_head ? op.heads : 1, op.pairs});
  op.B = in.rows("B", tokens, group);
  op.C = in.rows("C", tokens, group);
  op.B_bias = in.data<float>("B_bias", {op.heads, op.rank, op.d_state});
  op.C_bias = in.data<float>("C_bias", {op.heads, op.rank, op.d_state});
  op.D = in.data<float>("D", {op.heads});
  op.dt_bias = in.data<float>("dt_bias", {op.heads});
  op.mimo_x = in.data<float>("mimo_x", {op.heads, op.rank, op.head_dim});
  op.mimo_z = in.data<float>("mimo_z", {op.heads, op.rank, op.head_dim});
  op.mimo_o = in.data<float>("mimo_o", {op.heads, op.rank, op.head_dim});
  op.norm_weight = in.data<float>("norm_weight", head);
  op.sequences = in.sequences(tokens);

  for (const char* name : {"angle_state", "k_state", "x_state"}) {
    in.require(in.has(name) == in.has("state"), "state and ", name, " must be given together");
  }
  op.angle_state = in.state("angle_state", 1, op.sequences, {op.heads, op.pairs});
  op.state = in.state("state", 2, op.sequences, head + Shape{op.d_state});
  op.k_state = in.state("k_state", 3, op.sequences, {op.rank, op.heads, op.d_state});
  op.x_state = in.state("x_state", 4, op.sequences, head);
  op.y = in.output(0, tokens + head);
  return op;
}

Bucket Mamba3Scan::bucket() const {
  return Bucket(type)
      .exact("heads", heads)
      .exact("head_dim", head_dim)
      .exact("groups", groups)
      .exact("d_state", d_state)
      .exact("rank", rank)
      .rounded(sequences);
}

}  // namespace ssmrt
