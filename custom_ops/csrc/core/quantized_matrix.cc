#include "core/quantized_matrix.h"

#include "core/binder.h"

namespace ssmrt {

QuantizedMatrix QuantizedMatrix::bind(const Binder& in, const char* name, int64_t matrices,
                                      int64_t outputs, int64_t inputs) {
  QuantizedMatrix tiles = of(outputs, inputs, 4);
  if (in.last_sizes(name, 1)[0] != tiles.tile_bytes()) tiles.bits = 8;
  const Shape matrix{tiles.bands, tiles.blocks, tiles.tile_bytes()};
  tiles.data = in.data<uint8_t>(name, matrices ? Shape{matrices} + matrix : matrix);
  return tiles;
}

}  // namespace ssmrt
