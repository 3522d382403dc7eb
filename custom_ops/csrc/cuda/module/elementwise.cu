// Elementwise chains. A thread loads a few neighbouring elements of every input, and then
// interprets the instructions once for all of them. Memory bandwidth bounds the kernel. A copy that
// changes the contiguous axis goes through shared memory instead.
#include "cuda/arch/fast_divmod.cuh"
#include "cuda/arch/pdl.cuh"
#include "cuda/module/access.cuh"
#include "cuda/module/functions.cuh"
#include "cuda/module/kernels.h"
#include "ops/module/elementwise.h"

namespace ssmrt::cuda {
namespace {

constexpr int kThreads = 256, kMaxInputs = Elementwise::kMaxInputs;

// Splits a thread's or a block's number into an index on each axis.
struct Grid {
  FastDivmod sizes[kMaxAxes];
  int count = 1;

  void set(int axis, int64_t size) {
    sizes[axis] = FastDivmod(size);
    count *= size;
  }
};

// Calls visit(T{}) with the type in which a tensor of any DType is stored.
template <class Visit>
__device__ __forceinline__ void with_any_type(DType type, Visit visit) {
  if (type == DType::kInt64) return visit(int64_t{});
  if (type == DType::kInt32) return visit(int32_t{});
  if (type == DType::kBool || type == DType::kUInt8) return visit(uint8_t{});
  with_type(type, visit);
}

template <class Value>
__device__ __noinline__ Value read_any(const void* data, DType type, int64_t index) {
  Value value;
  with_any_type(type, [&](auto t) {
    const auto stored = static_cast<const decltype(t)*>(data)[index];
    if constexpr (std::is_integral_v<decltype(t)>) {
      value = stored;
    } else {
      value = to_float(stored);
    }
  });
  return value;
}

template <class Value>
__device__ __forceinline__ void write_any(const Strided& tensor, int64_t index, Value value) {
  if (tensor.type == DType::kBool) value = value != 0;
  with_any_type(tensor.type, [&](auto t) {
    using T = decltype(t);
    if constexpr (std::is_integral_v<T>) {
      static_cast<T*>(tensor.data)[index] = static_cast<int64_t>(value);
    } else {
      static_cast<T*>(tensor.data)[index] = from_float<T>(value);
    }
  });
}

// One element of an input that may have any type.
template <class Value>
struct Scalar {
  static constexpr int kCount = 1;
  Value value;

  __device__ __forceinline__ void load(const Strided& tensor, int64_t index, int64_t) {
    value = read_any<Value>(tensor.data, tensor.type, index);
  }
  __device__ __forceinline__ void upcast(DType, int64_t, Value (&values)[1]) const {
    values[0] = value;
  }
};

// Up to 16 bytes of a floating input whose stride is 1 or 0. Eight elements are always 16-bit.
template <int kElements>
struct Run {
  static constexpr int kCount = kElements;
  Stored<kCount> stored;
  Stored<1> repeated;

  static __device__ __forceinline__ DType possible(DType type) {
    return kCount == 8 && type != DType::kFloat16 ? DType::kBFloat16 : type;
  }
  __device__ __forceinline__ void load(const Strided& tensor, int64_t index, int64_t stride) {
    if (stride) {
      stored.load(tensor.data, possible(tensor.type), index);
    } else {
      repeated.load(tensor.data, possible(tensor.type), index);
    }
  }
  __device__ __forceinline__ void upcast(DType type, int64_t stride,
                                         float (&values)[kCount]) const {
    if (stride) return stored.upcast(possible(type), values);
    float one[1];
    repeated.upcast(possible(type), one);
#pragma unroll
    for (float& value : values) value = one[0];
  }
};

// The opcodes that are rare or long, kept out of line.
__device__ __noinline__ float apply_rare(Opcode opcode, float v, float w) {
  // clang-format off
  switch (opcode) {
    case Opcode::kAbs: return fabsf(v);
    case Opcode::kCeil: return ceilf(v);
    case Opcode::kCos: return cosf(v);
    case Opcode::kErf: return erff(v);
    case Opcode::kExp: return expf(v);
    case Opcode::kFloor: return floorf(v);
    case Opcode::kIsNan: return v != v;
    case Opcode::kLog: return logf(v);
    case Opcode::kRound: return rintf(v);
    case Opcode::kSign: return v > 0 ? 1.0f : v < 0 ? -1.0f : v;
    case Opcode::kSin: return sinf(v);
    case Opcode::kSoftplus: return v != v ? v : softplus(v);
    case Opcode::kSqrt: return sqrtf(v);
    case Opcode::kTanh: return tanhf(v);
    case Opcode::kDivide: return v / w;
    case Opcode::kPower: return w == 2 ? v * v : powf(v, w);
    case Opcode::kMin: return min_or_nan(v, w);
    case Opcode::kMax: return max_or_nan(v, w);
    case Opcode::kEqual: return v == w;
    case Opcode::kLess: return v < w;
    case Opcode::kLessOrEqual: return v <= w;
    case Opcode::kAnd: return v != 0 && w != 0;
    case Opcode::kOr: return v != 0 || w != 0;
    default: return v;
  }
  // clang-format on
}

__device__ __forceinline__ int64_t integer_power(int64_t base, int64_t exponent) {
  if (exponent < 0) return base == 1 || base == -1 ? (exponent % 2 ? base : 1) : 0;
  uint64_t result = 1;
  for (uint64_t factor = base; exponent; exponent /= 2, factor *= factor) {
    if (exponent % 2) result *= factor;
  }
  return result;
}

__device__ __forceinline__ int64_t apply_rare(Opcode opcode, int64_t v, int64_t w) {
  // clang-format off
  switch (opcode) {
    case Opcode::kAbs: return v < 0 ? -v : v;
    case Opcode::kIsNan: return 0;
    case Opcode::kSign: return (v > 0) - (v < 0);
    case Opcode::kDivide: return w ? v / w : 0;
    case Opcode::kPower: return integer_power(v, w);
    case Opcode::kMin: return min(v, w);
    case Opcode::kMax: return max(v, w);
    case Opcode::kEqual: return v == w;
    case Opcode::kLess: return v < w;
    case Opcode::kLessOrEqual: return v <= w;
    case Opcode::kAnd: return v && w;
    case Opcode::kOr: return v || w;
    default: return v;
  }
  // clang-format on
}

template <class Value, class Loaded>
__global__ void __launch_bounds__(kThreads)
    elementwise(const __grid_constant__ Elementwise map, const __grid_constant__ Grid grid) {
  constexpr int kCount = Loaded::kCount;
  pdl_launch_dependents();
  int index = blockIdx.x * kThreads + threadIdx.x;
  const bool is_inside = index < grid.count;
  const int last = map.rank - 1;
  int64_t offsets[kMaxInputs] = {}, y_offset = 0;
#pragma unroll 1
  for (int axis = last; axis >= 0; --axis) {
    const int at = grid.sizes[axis].divmod(index) * (axis == last ? kCount : 1);
    y_offset += at * map.y.strides[axis];
#pragma unroll
    for (int i = 0; i < kMaxInputs; ++i) {
      if (i == map.input_count) break;
      offsets[i] += at * map.inputs[i].strides[axis];
    }
  }
  pdl_wait();
  if (!is_inside) return;
  Loaded loaded[kMaxInputs] = {};
#pragma unroll
  for (int i = 0; i < kMaxInputs; ++i) {
    if (i == map.input_count) break;
    loaded[i].load(map.inputs[i], offsets[i], map.inputs[i].strides[last]);
  }
  const auto fetch = [&](int input, Value(&values)[kCount]) {
    Loaded chosen = loaded[0];
#pragma unroll
    for (int i = 1; i < kMaxInputs; ++i) {
      if (i == input) chosen = loaded[i];
    }
    chosen.upcast(map.inputs[input].type, map.inputs[input].strides[last], values);
  };
  const auto each = [](auto visit) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) visit(i);
  };

  Value v[kCount] = {}, saved[kCount] = {};
  if (map.input_count) loaded[0].upcast(map.inputs[0].type, map.inputs[0].strides[last], v);
#pragma unroll 1
  for (int step = 0; step < map.instruction_count; ++step) {
    const Instruction& instruction = map.instructions[step];
    const Opcode opcode = instruction.opcode;
    if (opcode == Opcode::kFunction) {
      if constexpr (std::is_same_v<Value, float>) {
        activate(instruction.function, v);
      } else if (instruction.function == Function::kRelu) {
        v[0] = max(v[0], Value{0});
      }
      continue;
    }
    Value w[kCount];
    if (instruction.operand >= 0) {
      fetch(instruction.operand, w);
    } else {
      const Value constant = instruction.constant;
      each([&](int i) { w[i] = instruction.operand == Instruction::kSaved ? saved[i] : constant; });
    }
    if (instruction.swapped && opcode >= Opcode::kLoad) {
      each([&](int i) {
        const Value before = v[i];
        v[i] = w[i];
        w[i] = before;
      });
    }
    if (opcode == Opcode::kAdd) {
      each([&](int i) { v[i] += w[i]; });
    } else if (opcode == Opcode::kMultiply) {
      each([&](int i) { v[i] *= w[i]; });
    } else if (opcode == Opcode::kSubtract) {
      each([&](int i) { v[i] -= w[i]; });
    } else if (opcode == Opcode::kLoad) {
      each([&](int i) { v[i] = w[i]; });
    } else if (opcode == Opcode::kSave) {
      each([&](int i) { saved[i] = v[i]; });
    } else if (opcode == Opcode::kSelect) {
      Value condition[kCount];
      fetch(instruction.condition, condition);
      each([&](int i) { v[i] = condition[i] != 0 ? v[i] : w[i]; });
    } else {
      each([&](int i) { v[i] = apply_rare(opcode, v[i], w[i]); });
    }
  }
  if constexpr (kCount == 1) {
    write_any(map.y, y_offset, v[0]);
  } else {
    write(map.y, y_offset, v);
  }
}

constexpr int kSide = 32;

// A block copies a square: x is contiguous along `axis`, and y along the last axis.
__global__ void __launch_bounds__(kThreads) transpose(const __grid_constant__ Elementwise map,
                                                      const __grid_constant__ Grid grid, int axis) {
  constexpr int kRows = kThreads / kSide;
  __shared__ float square[kSide][kSide + 1];
  pdl_launch_dependents();
  const Strided &x = map.inputs[0], &y = map.y;
  const int last = map.rank - 1, lane = threadIdx.x % kSide, first = threadIdx.x / kSide;
  int index = blockIdx.x, along_x = 0, along_y = 0;
  int64_t from = 0, to = 0;
#pragma unroll 1
  for (int i = last; i >= 0; --i) {
    const int at = grid.sizes[i].divmod(index) * (i == last || i == axis ? kSide : 1);
    from += at * x.strides[i];
    to += at * y.strides[i];
    if (i == axis) along_x = map.sizes[i] - at;
    if (i == last) along_y = map.sizes[i] - at;
  }
  pdl_wait();
  Stored<1> stored[kSide / kRows];
#pragma unroll
  for (int i = 0; i < kSide / kRows; ++i) {
    const int row = first + i * kRows;
    if (row < along_y && lane < along_x) {
      stored[i].load(x.data, x.type, from + row * x.strides[last] + lane * x.strides[axis]);
    }
  }
  float value[1];
#pragma unroll
  for (int i = 0; i < kSide / kRows; ++i) {
    stored[i].upcast(x.type, value);
    square[first + i * kRows][lane] = value[0];
  }
  __syncthreads();
  for (int row = first; row < min(along_x, kSide) && lane < along_y; row += kRows) {
    value[0] = square[lane][row];
    write(y, to + row * y.strides[axis] + lane * y.strides[last], value);
  }
}

// The axis along which a copy's input is contiguous, if the transposing kernel suits it.
std::optional<int> transposed_axis(const Elementwise& map) {
  const Strided& x = map.inputs[0];
  const int last = map.rank - 1;
  if (map.instruction_count || !is_floating(x.type) || !is_floating(map.y.type)) return {};
  if (std::abs(x.strides[last]) <= 1 || map.sizes[last] < 8) return {};
  for (int axis = 0; axis < last; ++axis) {
    if (std::abs(x.strides[axis]) == 1 && map.sizes[axis] >= 8) return axis;
  }
  return {};
}

bool comes_in_runs(const Elementwise& map, int count) {
  const auto fits = [&](const Strided& tensor, bool may_repeat) {
    return is_floating(tensor.type) && count * size_of(tensor.type) <= 16 &&
           ((may_repeat && tensor.strides[map.rank - 1] == 0) ||
            comes_in_vectors(tensor, map.sizes, map.rank, count));
  };
  return !map.is_integer && fits(map.y, false) &&
         std::all_of(map.inputs, map.inputs + map.input_count,
                     [&](const Strided& input) { return fits(input, true); });
}

// The kernels count in 32 bits, so a larger tensor goes in halves.
void run_halves(Elementwise map, const Context& context) {
  const int axis = std::max_element(map.sizes, map.sizes + map.rank) - map.sizes;
  const int64_t whole = map.sizes[axis], half = whole / 2;
  map.sizes[axis] = half;
  run(map, context);
  map.sizes[axis] = whole - half;
  map.y = advanced(map.y, half * map.y.strides[axis]);
  for (int i = 0; i < map.input_count; ++i) {
    map.inputs[i] = advanced(map.inputs[i], half * map.inputs[i].strides[axis]);
  }
  run(map, context);
}

}  // namespace

void run(const Elementwise& map, const Context& context) {
  if (Shape(map.sizes, map.rank).elements() > 1 << 30) return run_halves(map, context);
  const int last = map.rank - 1;
  Grid grid;
  if (const std::optional<int> axis = transposed_axis(map)) {
    for (int i = 0; i <= last; ++i) {
      grid.set(i, ceil_div(map.sizes[i], i == last || i == *axis ? kSide : 1));
    }
    return launch_pdl(transpose, grid.count, kThreads, 0, context, map, grid, *axis);
  }
  const int count = comes_in_runs(map, 8) ? 8 : comes_in_runs(map, 4) ? 4 : 1;
  for (int i = 0; i <= last; ++i) grid.set(i, map.sizes[i] / (i == last ? count : 1));
  launch_pdl(count == 8       ? elementwise<float, Run<8>>
             : count == 4     ? elementwise<float, Run<4>>
             : map.is_integer ? elementwise<int64_t, Scalar<int64_t>>
                              : elementwise<float, Scalar<float>>,
             ceil_div(grid.count, kThreads), kThreads, 0, context, map, grid);
}

}  // namespace ssmrt::cuda
