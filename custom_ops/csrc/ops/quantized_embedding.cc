#include "ops/quantized_embedding.h"

#include "core/binder.h"

namespace ssmrt {

const Schema& QuantizedEmbedding::schema() {
  static const Schema kSchema = {
      "QuantizedEmbedding",
      {{"weight", Holds::kBytes}, {"ids", Holds::kIndices}},
      {OutputPort::shaped_like("y", Holds::kFloat32, "ids", "width")},
      {{"rows", int64_t{0}}, {"width", int64_t{0}}},
  };
  return kSchema;
}

QuantizedEmbedding QuantizedEmbedding::bind(Binder& in) {
  QuantizedEmbedding op{};
  const int64_t rows = in.integer("rows", 1, INT32_MAX);
  op.width = in.integer("width", 1, INT32_MAX);
  op.tokens = in.shape("ids").elements();
  op.weight = QuantizedMatrix::bind(in, "weight", 0, rows, op.width);
  const int32_t* ids = in.data<int32_t>("ids", in.shape("ids"));
  for (int64_t t = 0; t < op.tokens; ++t) {
    in.require(ids[t] >= 0 && ids[t] < rows, "id ", ids[t], " is outside the ", rows, " rows");
  }
  op.ids = in.upload("ids");

  op.y = static_cast<float*>(in.output(0, in.shape("ids") + Shape{op.width}));
  return op;
}

Bucket QuantizedEmbedding::bucket() const {
  return Bucket(DType::kFloat32)
      .exact("bits", weight.bits)
      .exact("width", width)
      .rounded("tokens", tokens);
}

}  // namespace ssmrt
