// The arguments of the two kernels that stand in for a graph's standard nodes. Both compute in fp32
// and round once, as they store.
#pragma once

#include "core/arguments.h"
#include "core/quantized_matrix.h"
#include "ops/causal_conv1d.h"
#include "ops/rms_norm.h"

namespace ssmrt {

// A matrix of activations whose rows are contiguous. An absent one has no data.
struct Operand {
  void* data = nullptr;
  DType type = DType::kAbsent;
  int64_t stride = 0;  // elements from one row to the next; 0 repeats the first
};

enum class Function : int32_t { kNone, kSigmoid, kSilu, kRelu, kRelu2, kGelu, kGeluTanh };
enum class Combine : int32_t { kNone, kAdd, kMultiply };

// What becomes of a value u, in this order: function(u), times scale, combined with another value.
struct Epilogue {
  Function function = Function::kNone;
  float scale = 1;
  Combine combine = Combine::kNone;

  SSMRT_INLINE bool is_identity() const {
    return function == Function::kNone && scale == 1 && combine == Combine::kNone;
  }
};

// y = formula(x, other). It serves for copies, casts and gathers too.
struct Pointwise {
  int64_t rows, width;
  Operand x, other, y;
  const int32_t* x_rows;  // optional: the row of x for each row of y
  Epilogue epilogue;
};

// A matrix and its optional bias, both of the type of the layer's input.
struct Projection {
  const void* weight = nullptr;  // (features, inputs)
  const void* bias = nullptr;    // (features)
};

// RMSNorm over whole rows, of (x + residual) * silu(gate).
struct InputNorm {
  bool present = false;
  float eps = 0;
  const float* weight = nullptr;    // optional: (inputs)
  const float* residual = nullptr;  // optional: (rows, inputs)
  float* sum = nullptr;             // with a residual: x + residual
  Operand gate;                     // optional, of x's type
};

// y = formula(projection(norm(x)), other), where a second projection may take the place of `other`.
struct Linear {
  int64_t rows, inputs, features;
  Operand x, other, y;
  InputNorm norm;
  Projection projection, second;
  Epilogue epilogue;
  QuantizedMatrix
      tiles{};  // if it has data, in place of the projection's weight; the bias is then fp32

  SSMRT_INLINE RmsNorm norm_into(void* normalised) const {
    RmsNorm op{};
    op.type = x.type;
    op.tokens = rows;
    op.width = op.group_size = inputs;
    op.x = {x.data, x.stride};
    op.gate = {norm.gate.data, norm.gate.stride};
    op.weight = norm.weight;
    op.residual = norm.residual;
    op.sum = norm.sum;
    op.y = normalised;
    op.eps = norm.eps;
    return op;
  }

  // Whether a library's matrix product can do all of it.
  bool is_plain() const {
    const bool storable = y.type == x.type || (y.type == DType::kFloat32 && !projection.bias);
    return storable && !tiles.data && !norm.present && epilogue.is_identity();
  }
};

// Work that can share a layer's launch. Either may be absent.
struct Companions {
  const CausalConv1d* convolution = nullptr;  // of some of its features, which need not be stored
  const Linear* tail =
      nullptr;  // beside a quantised layer: the features that were left unquantised
};

}  // namespace ssmrt
