#include "ops/scan_backward.h"

#include <type_traits>
#include <utility>

#include "core/binder.h"

namespace ssmrt {
namespace {

Shape state_row(const SelectiveScan& op) { return {op.channels, op.d_state}; }
Shape state_row(const SsdScan& op) { return {op.heads, op.head_dim, op.d_state}; }

Schema backward_schema(const char* type, Schema schema) {
  schema.type = type;
  schema.inputs.push_back({"y_gradient", Holds::kActivations});
  schema.inputs.push_back({"new_state_gradient", Holds::kFloat32});
  for (Port& port : schema.inputs) {
    if (port.holds == Holds::kState) port.holds = Holds::kFloat32;
  }
  schema.outputs.clear();
  for (std::string_view name : {"x", "state", "dt", "A", "B", "C", "D", "z", "dt_bias"}) {
    const bool is_activation = name == "x" || name == "dt" || name == "z";
    const Holds holds = is_activation ? Holds::kActivations : Holds::kFloat32;
    schema.outputs.push_back(OutputPort::shaped_like(name, holds, name));
  }
  return schema;
}

}  // namespace

template <class Scan>
const Schema& Backward<Scan>::schema() {
  static const std::string kType = Scan::schema().type + std::string("Backward");
  static const Schema kSchema = backward_schema(kType.c_str(), Scan::schema());
  return kSchema;
}

template <class Scan>
Backward<Scan> Backward<Scan>::bind(Binder& in) {
  in.require(!in.has("state") || in.shape("state") == in.shape("new_state_gradient"),
             "new_state_gradient must have the state's shape ", in.shape("state"), ", but has ",
             in.shape("new_state_gradient"));
  // The gradients of x and state are shaped like the scan's outputs, so they pass its checks.
  Backward op{Scan::bind(in), {}, 0};
  in.require(std::is_same_v<Scan, SelectiveScan> || !op.scan.reverse, "reverse must be 0");
  ScanGradients& gradients = op.gradients;
  gradients.x = std::exchange(op.scan.y, nullptr);
  op.scan.state = {in.data<float>("state", in.shape("state")), nullptr, op.scan.state.row_size};

  const Shape row = state_row(op.scan), channels(row.begin(), row.rank() - 1);
  gradients.y = in.rows("y_gradient", in.token_axes("x", channels.rank()), channels);
  const State state = in.state("new_state_gradient", 1, op.scan.sequences, row);
  gradients.new_state = static_cast<const float*>(state.in);
  gradients.state = static_cast<float*>(state.out);
  op.pool_size = in.shape("new_state_gradient")[0];

  const auto output = [&](size_t index) {
    const std::string_view name = schema().outputs[index].name;
    return in.has(name) ? in.output(index, in.shape(name)) : nullptr;
  };
  gradients.dt = output(2);
  gradients.A = static_cast<float*>(output(3));
  gradients.B = static_cast<float*>(output(4));
  gradients.C = static_cast<float*>(output(5));
  gradients.D = static_cast<float*>(output(6));
  gradients.z = output(7);
  gradients.dt_bias = static_cast<float*>(output(8));
  return op;
}

template struct Backward<SelectiveScan>;
template struct Backward<SsdScan>;

}  // namespace ssmrt
