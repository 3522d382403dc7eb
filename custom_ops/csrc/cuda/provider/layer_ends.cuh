// What a fused linear layer does around its product: the norm before, and the formula and a
// convolution after.
#pragma once

#include "cuda/provider/formula.cuh"
#include "ops/causal_conv1d.h"

namespace ssmrt::cuda {

// kCount elements of a token's input. Loading is apart from using, so that several can be in
// flight.
template <class T, int kCount>
class InputPiece {
 public:
  __device__ __forceinline__ void load(const Linear& layer, int64_t token, int64_t at) {
    const InputNorm& norm = layer.norm;
    load_floats(element<T>(layer.x, token, at), x_);
    if (norm.residual) load_floats(norm.residual + token * layer.inputs + at, residual_);
    if (norm.gate.data) load_floats(element<T>(norm.gate, token, at), gate_);
    if (norm.weight) load_floats(norm.weight + at, weight_);
  }

  // All of the norm but its divisor. Returns the sum of squares.
  __device__ __forceinline__ float use(const Linear& layer, int64_t token, int64_t at,
                                       bool keeps_sum, float (&values)[kCount]) const {
    const InputNorm& norm = layer.norm;
#pragma unroll
    for (int i = 0; i < kCount; ++i) values[i] = norm.residual ? x_[i] + residual_[i] : x_[i];
    if (norm.residual && keeps_sum) store_floats(norm.sum + token * layer.inputs + at, values);
    float squares = 0;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (norm.gate.data) values[i] *= silu(gate_[i]);
      squares = fmaf(values[i], values[i], squares);
      if (norm.weight) values[i] *= weight_[i];
    }
    return squares;
  }

 private:
  float x_[kCount], residual_[kCount], gate_[kCount], weight_[kCount];
};

__device__ __forceinline__ float norm_factor(const Linear& layer, float squares) {
  return layer.norm.present ? rsqrtf(squares / layer.inputs + layer.norm.eps) : 1.0f;
}

// One element of the output. Its operands are loaded well before its product is known.
template <class T>
class OutputElement {
 public:
  __device__ __forceinline__ void load_biases(const Linear& layer, int64_t feature) {
    const auto bias_of = [&](const Projection& projection) {
      if (!projection.bias) return 0.0f;
      return layer.tiles.data ? static_cast<const float*>(projection.bias)[feature]
                              : to_float(static_cast<const T*>(projection.bias)[feature]);
    };
    biases_[0] = bias_of(layer.projection);
    biases_[1] = bias_of(layer.second);
  }

  __device__ __forceinline__ void load_other(const Linear& layer, int64_t token, int64_t feature) {
    read(layer.other, token, feature, other_);
  }

  __device__ __forceinline__ float store(const Linear& layer, int64_t token, int64_t feature,
                                         float product, float second_product) const {
    const float other = layer.second.weight ? second_product + biases_[1] : other_[0];
    const float value = evaluate(layer.formula, product + biases_[0], other);
    write(layer.y, token, feature, {value});
    return value;
  }

 private:
  float biases_[2], other_[1] = {};
};

// One channel of a convolution, for a sequence of one token. Taps are padded with zeros in front.
template <class T>
class ConvolutionStep {
 public:
  static constexpr int kTaps = 4;

  __device__ __forceinline__ ConvolutionStep(const CausalConv1d& op, int64_t sequence)
      : op_(op), sequence_(sequence) {
    if (!op.y) return;
    before_ = op.state.before(op.sequences, sequence);
    after_ = op.state.after(op.sequences, sequence);
  }

  // Channels that the convolution lacks are ignored.
  __device__ __forceinline__ void load(int channel) {
    channel_ = channel < op_.channels ? channel : -1;
    if (channel_ < 0) return;
    bias_ = op_.bias ? op_.bias[channel] : 0;
#pragma unroll
    for (int i = 0; i < kTaps; ++i) {
      const int tap = i - (kTaps - static_cast<int>(op_.width));
      weights_[i] = tap >= 0 ? op_.weight[channel * op_.width + tap] : 0;
      if (i < kTaps - 1) seen_[i] = tap >= 0 && before_ ? before_[tap * op_.channels + channel] : 0;
    }
  }

  __device__ __forceinline__ void store(float x) {
    if (channel_ < 0) return;
    seen_[kTaps - 1] = to_float(from_float<T>(x));  // as a prompt's kernel would have read it
    float y = bias_;
#pragma unroll
    for (int i = 0; i < kTaps; ++i) {
      y = fmaf(weights_[i], seen_[i], y);
      const int row = i - 1 - (kTaps - static_cast<int>(op_.width));
      if (row >= 0) after_[row * op_.channels + channel_] = seen_[i];
    }
    static_cast<T*>(op_.y)[sequence_ * op_.channels + channel_] =
        from_float<T>(op_.silu ? silu(y) : y);
  }

 private:
  const CausalConv1d& op_;
  int64_t sequence_;
  const float* before_ = nullptr;
  float* after_ = nullptr;
  int channel_ = -1;
  float bias_, weights_[kTaps], seen_[kTaps];
};

}  // namespace ssmrt::cuda
