// The rule "int8_layers": an 8-bit QuantizedLinear becomes a layer, which has epilogues and takes
// many tokens faster. The layer is marked as quantised, so that a device may pack it in 8 bits.
#include <cstring>

#include "compiler/module/evaluate.h"
#include "compiler/module/layer.h"
#include "compiler/module/rewrites.h"
#include "core/floats.h"
#include "core/quantized_matrix.h"

namespace ssmrt::module {
namespace {

// A larger matrix is bound by reading its weights, which the op's own kernels do best.
constexpr int64_t kMostWeights = 1 << 22;

// custom_ops/core/quant_layout.py defines the tiles.
void dequantize(const QuantizedMatrix& matrix, int64_t outputs, int64_t inputs, float* weights) {
  constexpr int64_t kSide = QuantizedMatrix::kSide;
  for (int64_t output = 0; output < outputs; ++output) {
    const int64_t row = output % kSide;
    for (int64_t first = 0; first < inputs; first += kSide) {
      const uint8_t* const tile = matrix.tile(output / kSide, first / kSide);
      uint16_t bits;
      std::memcpy(&bits, tile + 2 * row, sizeof bits);
      const float scale = upcast_bits(bits, DType::kFloat16);
      const uint8_t* const integers = tile + QuantizedMatrix::kScaleBytes + 4 * row;
      for (int64_t at = 0; at < std::min(kSide, inputs - first); ++at) {
        *weights++ = scale * static_cast<int8_t>(integers[at / 4 * 4 * kSide + at % 4]);
      }
    }
  }
}

}  // namespace

bool lower_int8_layer(Graph& graph, Node& node) {
  if (node.type != "QuantizedLinear" || node.outputs.size() != 1) return false;
  const View tiles = graph.constant(node, 1), bias = graph.constant(node, 2);
  const Value& x = graph.input(node, 0);
  const int64_t outputs = node.integer("features", 0);
  const int64_t inputs = x.shape && !x.shape->empty() ? x.shape->back() : 0;
  if (!tiles || !is_real(x.type) || outputs < 1 || inputs < 1 || outputs > kMostWeights / inputs ||
      (node.has(2) && bias.shape != Ints{outputs})) {
    return false;
  }
  QuantizedMatrix matrix = QuantizedMatrix::of(outputs, inputs, 8);
  if (tiles.type != DType::kUInt8 || !tiles.is_contiguous() ||
      tiles.shape != Ints{matrix.bands, matrix.blocks, matrix.tile_bytes()}) {
    return false;
  }
  matrix.data = reinterpret_cast<uint8_t*>(graph.constants[tiles].host.get()) + tiles.offset;
  const View weight = Builder(graph.constants, INT64_MAX).known(DType::kFloat32, {outputs, inputs});
  dequantize(matrix, outputs, inputs, reinterpret_cast<float*>(graph.constants[weight].host.get()));

  node.layer = linear_layer(weight, x.type, true);
  if (bias) node.layer->parts[0].bias = read_reals(graph.constants, bias);
  graph.replace(node, "", "MatMul", {node.inputs[0]});
  return true;
}

}  // namespace ssmrt::module
