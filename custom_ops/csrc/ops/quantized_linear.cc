#include "ops/quantized_linear.h"

#include "core/binder.h"

namespace ssmrt {

const Schema& QuantizedLinear::schema() {
  static const Schema kSchema = {
      "QuantizedLinear",
      {{"x", Holds::kActivations},
       {"weight", Holds::kBytes},
       {"bias", Holds::kFloat32, Presence::kOptional}},
      {OutputPort::shaped_like("y", Holds::kActivations, "x", "features")},
      {{"features", int64_t{0}}},
      /*takes_strided_tokens=*/true,
  };
  return kSchema;
}

QuantizedLinear QuantizedLinear::bind(Binder& in) {
  QuantizedLinear op{};
  op.type = in.type();
  op.inputs = in.last_sizes("x", 1)[0];
  op.features = in.integer("features", 1, INT32_MAX);
  const Shape tokens(in.shape("x").begin(), in.shape("x").rank() - 1);
  op.tokens = tokens.elements();

  op.x = in.rows("x", tokens, {op.inputs});
  op.weight = QuantizedMatrix::bind(in, "weight", 0, op.features, op.inputs);
  op.bias = in.data<float>("bias", {op.features});

  op.y = in.output(0, tokens + Shape{op.features});
  return op;
}

Bucket QuantizedLinear::bucket() const {
  return Bucket(type)
      .exact("bits", weight.bits)
      .exact("inputs", inputs)
      .exact("features", features)
      .rounded("tokens", tokens);
}

}  // namespace ssmrt
