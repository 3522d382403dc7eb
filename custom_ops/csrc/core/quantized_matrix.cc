#include "core/quantized_matrix.h"

#include "core/binder.h"

namespace ssmrt {

QuantizedMatrix QuantizedMatrix::bind(const Binder& in, const char* name, int64_t matrices,
                                      int64_t outputs, int64_t inputs) {
  QuantizedMatrix matrix = of(outputs, inputs, 4);
  if (in.last_sizes(name, 1)[0] != matrix.tile_bytes()) matrix.bits = 8;
  const Shape shape{matrix.bands, matrix.blocks, matrix.tile_bytes()};
  matrix.data = in.data<uint8_t>(name, matrices ? Shape{matrices} + shape : shape);
  return matrix;
}

}  // namespace ssmrt
