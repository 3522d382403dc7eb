#include "graph/host_kernels.h"

#include <vector>

#include "cpu/tasks.h"
#include "graph/floats.h"

namespace ssmrt::graph {
namespace {

constexpr int64_t kTaskRows = 32;  // share one reading of the weights

float sigmoid(float u) { return 1 / (1 + std::exp(-u)); }

float evaluate(Function function, float u) {
  const float positive = u < 0 ? 0 : u;
  switch (function) {
    case Function::kSigmoid:
      return sigmoid(u);
    case Function::kSilu:
      return u * sigmoid(u);
    case Function::kRelu:
      return positive;
    case Function::kRelu2:
      return positive * positive;
    case Function::kGelu:
      return 0.5f * u * std::erfc(-0.70710678f * u);
    case Function::kGeluTanh:
      return u * sigmoid(1.59576912f * u * (1 + 0.044715f * u * u));
    default:
      return u;
  }
}

float evaluate(const Formula& formula, float u, float other) {
  u = evaluate(formula.function, u) * formula.scale;
  return formula.combine == Combine::kNone  ? u
         : formula.combine == Combine::kAdd ? u + other
                                            : u * other;
}

float read(const Operand& matrix, int64_t row, int64_t column) {
  return matrix.data ? read_float(matrix.type, matrix.data, row * matrix.stride + column) : 0;
}

void write(const Operand& matrix, int64_t row, int64_t column, float value) {
  write_float(matrix.type, matrix.data, row * matrix.stride + column, value);
}

// Separate sums, so that the compiler may use vectors.
float dot(const float* a, const float* b, int64_t count) {
  constexpr int kSums = 16;
  float sums[kSums] = {}, total = 0;
  int64_t i = 0;
  for (; i + kSums <= count; i += kSums) {
    for (int lane = 0; lane < kSums; ++lane) sums[lane] += a[i + lane] * b[i + lane];
  }
  for (; i < count; ++i) total += a[i] * b[i];
  for (float sum : sums) total += sum;
  return total;
}

void read_input(const Linear& layer, int64_t row, bool keeps_sum, float* to) {
  const InputNorm& norm = layer.norm;
  for (int64_t i = 0; i < layer.inputs; ++i) {
    to[i] = read(layer.x, row, i);
    if (norm.residual) to[i] += norm.residual[row * layer.inputs + i];
    if (norm.sum && keeps_sum) norm.sum[row * layer.inputs + i] = to[i];
    if (norm.gate.data) to[i] *= evaluate(Function::kSilu, read(norm.gate, row, i));
  }
  if (!norm.present) return;
  const float factor = 1 / std::sqrt(dot(to, to, layer.inputs) / layer.inputs + norm.eps);
  for (int64_t i = 0; i < layer.inputs; ++i)
    to[i] *= norm.weight ? factor * norm.weight[i] : factor;
}

// One feature's weights in fp32.
class Feature {
 public:
  Feature(const Linear& layer, const Projection& projection)
      : type_(layer.x.type), size_(layer.inputs), projection_(projection), widened_(size_) {}

  void select(int64_t feature) {
    bias_ = projection_.bias ? read_float(type_, projection_.bias, feature) : 0;
    if (type_ == DType::kFloat32) {
      weights_ = static_cast<const float*>(projection_.weight) + feature * size_;
      return;
    }
    const uint16_t* bits = static_cast<const uint16_t*>(projection_.weight) + feature * size_;
    const auto widen = [&](auto convert) {
      std::transform(bits, bits + size_, &widened_[0], convert);
    };
    type_ == DType::kFloat16 ? widen([](uint16_t u) { return from_fp16(u); })
                             : widen([](uint16_t u) { return from_bf16(u); });
    weights_ = widened_.data();
  }

  float operator()(const float* input) const { return dot(input, weights_, size_) + bias_; }

 private:
  DType type_;
  int64_t size_;
  Projection projection_;
  std::vector<float> widened_;
  const float* weights_ = nullptr;
  float bias_ = 0;
};

void project(const Linear& layer, cpu::Range rows, cpu::Range features) {
  std::vector<float> inputs(rows.size() * layer.inputs);
  const auto input = [&](int64_t row) { return &inputs[(row - rows.begin) * layer.inputs]; };
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    read_input(layer, row, features.begin == 0, input(row));
  }
  Feature first(layer, layer.projection), second(layer, layer.second);
  for (int64_t feature = features.begin; feature < features.end; ++feature) {
    first.select(feature);
    if (layer.second.weight) second.select(feature);
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      const float other =
          layer.second.weight ? second(input(row)) : read(layer.other, row, feature);
      write(layer.y, row, feature, evaluate(layer.formula, first(input(row)), other));
    }
  }
}

}  // namespace

void run_on_host(const Linear& layer, const cpu::Context& context) {
  const int64_t threads = useful_threads(context, 4.0 * layer.rows * layer.inputs * layer.features);
  const cpu::Split rows = cpu::split_evenly(layer.rows, kTaskRows, 1, 1);
  const cpu::Split features =
      cpu::split_evenly(layer.features, layer.features, rows.parts, threads);
  cpu::parallel_for(context, threads, rows.parts * features.parts, [&](int64_t task) {
    project(layer, rows[task / features.parts], features[task % features.parts]);
  });
}

void run_on_host(const Pointwise& map, const cpu::Context& context) {
  const int64_t threads = useful_threads(context, 64.0 * map.rows * map.width);
  const cpu::Split rows = cpu::split_evenly(map.rows, map.rows, 1, threads);
  cpu::parallel_for(context, threads, rows.parts, [&](int64_t task) {
    for (int64_t row = rows[task].begin; row < rows[task].end; ++row) {
      const int64_t source = map.x_rows ? map.x_rows[row] : row;
      for (int64_t i = 0; i < map.width; ++i) {
        write(map.y, row, i,
              evaluate(map.formula, read(map.x, source, i), read(map.other, row, i)));
      }
    }
  });
}

}  // namespace ssmrt::graph
