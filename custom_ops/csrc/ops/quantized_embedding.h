// Rows of a quantised matrix. The definition is the reference in quantized_embedding.py.
#pragma once

#include "core/arguments.h"
#include "core/quantized_matrix.h"

namespace ssmrt {

struct QuantizedEmbedding {
  static const Schema& schema();
  static QuantizedEmbedding bind(Binder& in);
  Bucket bucket() const;

  int64_t tokens, width;  // the width need not be whole tiles
  QuantizedMatrix weight;
  const int32_t* ids;  // (tokens)
  float* y;            // (tokens, width)
};

}  // namespace ssmrt
