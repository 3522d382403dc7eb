// One GEMM problem: a linear layer with whatever the compiler has fused into it. Kernels accumulate
// in fp32.
#pragma once

#include "core/arguments.h"
#include "core/quantized_matrix.h"
#include "ops/causal_conv1d.h"
#include "ops/pointwise.h"
#include "ops/rms_norm.h"

namespace ssmrt {

// A matrix of the layer's `weight_type()`, and an optional bias of the type of the layer's input.
struct Projection {
  const void* weight = nullptr;  // (n, k)
  const void* bias = nullptr;    // (n)
};

// The prologue: RMSNorm over whole rows, of (x + residual) * silu(gate).
struct InputNorm {
  bool present = false;
  float eps = 0;
  const float* weight = nullptr;    // optional: (k)
  const float* residual = nullptr;  // optional: (m, k)
  float* sum = nullptr;             // with a residual: x + residual
  Operand gate;                     // optional, of x's type
};

// y = epilogue(projection(norm(x)), other), where a second projection may take the place of
// `other`.
struct Gemm {
  int64_t m, n, k;      // tokens, output features and input features
  Operand x, other, y;  // (m, k), and twice (m, n)
  InputNorm norm;
  Projection projection, second;
  Epilogue epilogue;
  QuantizedMatrix
      quantized{};  // if it has data, in place of the projection's weight; the bias is then fp32
  // Under fp32 activations, the weights of both projections may be stored in this 16-bit type.
  DType narrow_weights = DType::kAbsent;

  // Optional parts, which a kernel may fuse. They point into host memory.
  const CausalConv1d* convolution = nullptr;  // of some columns of y, which then need not be stored
  const Gemm* tail = nullptr;         // a quantised layer's unquantised features, on the same x
  const Pointwise* gating = nullptr;  // of one half of y by the other, so y need not be stored
  const Ring* ring = nullptr;  // the convolution's, which then has all of its sequences (ring.h)

  SSMRT_INLINE DType weight_type() const {
    return narrow_weights == DType::kAbsent ? x.type : narrow_weights;
  }

  // The column of y at which the convolution's input starts.
  int64_t first_channel() const {
    const auto* first = static_cast<const char*>(convolution->x.data);
    return (first - static_cast<const char*>(y.data)) / size_of(y.type);
  }

  SSMRT_INLINE RmsNorm norm_into(void* normalised) const {
    RmsNorm op{};
    op.type = x.type;
    op.tokens = m;
    op.width = op.group_size = k;
    op.x = {x.data, x.stride};
    op.gate = {norm.gate.data, norm.gate.stride};
    op.weight = norm.weight;
    op.residual = norm.residual;
    op.sum = norm.sum;
    op.y = normalised;
    op.eps = norm.eps;
    return op;
  }

  // Whether it is only x W^T + bias on unquantised weights, as cuBLAS computes.
  bool is_plain() const {
    const bool storable = y.type == x.type || (y.type == DType::kFloat32 && !projection.bias);
    return storable && !quantized.data && !norm.present && epilogue.is_identity();
  }
};

// Which of a problem's optional parts the kernel has computed. Its caller runs the others.
struct Fused {
  bool convolution = false, tail = false, gating = false;
};

}  // namespace ssmrt
