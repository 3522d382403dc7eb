// A fused linear layer on a few tokens, for 16-bit and quantised weights. Memory bounds it, and for
// small matrices the time from one kernel to the next.
//
// A block works out the norm for itself, and then takes one unit of features after another, its
// warps sharing the steps of each. Every warp keeps a ring of steps in flight, which it fills while
// the kernel before this one is still running.
#include <algorithm>
#include <cstdlib>

#include "cuda/overlap.cuh"
#include "cuda/provider/kernels.h"
#include "cuda/provider/layer_ends.cuh"
#include "cuda/provider/weight_streams.cuh"

namespace ssmrt::cuda {
namespace {

constexpr int kMostWarps = 16, kStages = 6, kMostTokens = 8;
constexpr int kChunk = 32 * 8;  // inputs that a warp stages at once

int knob(const char* name, int fallback) {
  const char* value = std::getenv(name);
  return value ? std::atoi(value) : fallback;
}

struct StreamPlan {
  int tokens;                                   // of a block
  int across;                                   // blocks across the features
  int units, steps, chunks;                     // the last two in a row of inputs
  int stages;                                   // in a warp's ring
  int first_channel;                            // the feature at which the convolution starts
  int inputs_at, shares_at, squares_at, bytes;  // in shared memory, which starts with the rings

  SSMRT_INLINE int pitch() const { return chunks * kChunk + 32; }  // of the staged inputs
};

template <class Stream>
class WeightRing {
 public:
  __device__ __forceinline__ WeightRing(const Linear& layer, const StreamPlan& plan)
      : stream(layer),
        plan_(plan),
        stages_(shared_memory() + threadIdx.x / 32 * plan.stages * Stream::kStageBytes),
        unit_(blockIdx.x % plan.across),
        step_(threadIdx.x / 32) {
    if (step_ >= plan.steps) unit_ = plan.units;
    stream.seek(unit_);
#pragma unroll 1
    for (int i = 0; i < kStages; ++i) refill();
  }

  __device__ __forceinline__ const char* oldest() const {
    wait_copies<kStages - 1>();
    return stages_ + slot_ * Stream::kStageBytes;
  }

  // Starts the next step's copy over the oldest.
  __device__ __forceinline__ void refill() {
    if (unit_ < plan_.units) {
      stream.fetch(stages_ + slot_ * Stream::kStageBytes, step_);
      if ((step_ += blockDim.x / 32) >= plan_.steps) {
        step_ = threadIdx.x / 32;
        stream.seek(unit_ += plan_.across);
      }
    }
    commit_copies();
    slot_ = slot_ + 1 < kStages ? slot_ + 1 : 0;
  }

  Stream stream;

 private:
  const StreamPlan& plan_;
  char* stages_;
  int unit_, step_, slot_ = 0;
};

// The block's tokens in shared memory, as (part, token, input).
template <class T>
class StagedInputs {
 public:
  using Staged = linear::Narrow<T>;

  __device__ __forceinline__ StagedInputs(const Linear& layer, const StreamPlan& plan)
      : first(blockIdx.x / plan.across * plan.tokens),
        count(min(plan.tokens, static_cast<int>(layer.rows) - first)),
        layer_(layer),
        plan_(plan) {}

  // The norm's divisor waits for the sums, but fp16 lacks the range for that.
  __device__ __forceinline__ void stage() const {
#pragma unroll 1
    for (int pass = 0; pass <= (kIsHalf<T> && layer_.norm.present); ++pass) {
#pragma unroll 1
      for (int chunk = threadIdx.x / 32; chunk < count * plan_.chunks; chunk += blockDim.x / 32) {
        stage_chunk(chunk, pass);
      }
      __syncthreads();
    }
  }

  __device__ __forceinline__ float remaining_factor(int token) const {
    return kIsHalf<T> ? 1.0f : factor(token);
  }
  __device__ __forceinline__ Staged* row(int token) const {
    return reinterpret_cast<Staged*>(shared_memory() + plan_.inputs_at) + token * plan_.pitch();
  }
  __device__ __forceinline__ int parts_apart() const { return plan_.tokens * plan_.pitch(); }

  const int first, count;

 private:
  __device__ __forceinline__ float* squares() const {
    return reinterpret_cast<float*>(shared_memory() + plan_.squares_at);
  }

  __device__ __forceinline__ float factor(int token) const {
    float sum = 0;
#pragma unroll 4
    for (int i = 0; i < plan_.chunks; ++i) sum += squares()[token * plan_.chunks + i];
    return norm_factor(layer_, sum);
  }

  __device__ __forceinline__ void stage_chunk(int chunk, bool divides) const {
    const int token = chunk / plan_.chunks;
    const int at = (chunk - token * plan_.chunks) * kChunk + threadIdx.x % 32 * 8;
    float values[8] = {}, sum = 0;
    if (at < layer_.inputs) {
      InputPiece<T, 8> piece;
      piece.load(layer_, first + token, at);
      sum = piece.use(layer_, first + token, at, blockIdx.x % plan_.across == 0, values);
    }
    if (divides) {
      const float divisor = factor(token);
#pragma unroll
      for (float& value : values) value *= divisor;
    }
    const auto head = Vector<Staged, 8>::narrow(values);
    head.store(row(token) + at);
    if constexpr (sizeof(T) == 4) {
      float kept[8];
      head.widen(kept);
#pragma unroll
      for (int i = 0; i < 8; ++i) values[i] -= kept[i];
      store_floats(row(token) + parts_apart() + at, values);
    }
    sum = warp_sum(sum);
    if (!divides && threadIdx.x % 32 == 0) squares()[chunk] = sum;
  }

  const Linear& layer_;
  const StreamPlan& plan_;
};

template <class Stream>
__global__ void __launch_bounds__(32 * kMostWarps, 2)
    stream_layer(const __grid_constant__ Linear layer, const __grid_constant__ CausalConv1d conv,
                 const __grid_constant__ StreamPlan plan) {
  using T = typename Stream::Element;
  constexpr int kRows = 16 * Stream::kRuns;
  let_next_start();
  WeightRing<Stream> ring(layer, plan);
  const StagedInputs<T> inputs(layer, plan);
  for (int at = 32 * threadIdx.x; layer.norm.weight && at < layer.inputs; at += 32 * blockDim.x) {
    prefetch_to_l2(layer.norm.weight + at);
  }

  // The first threads each finish one row of a unit for one token.
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, warps = blockDim.x / 32;
  const int own_token = threadIdx.x / kRows, own_row = threadIdx.x % kRows;
  const int unit_features = Stream::unit_features(layer), token = inputs.first + own_token;
  const bool has_row = own_token < inputs.count && own_row < unit_features;
  OutputElement<T> output;
  ConvolutionStep<T> convolution(conv, has_row ? token : inputs.first);
  const auto prepare = [&](int unit) {
    const int feature = unit * unit_features + own_row;
    if (!has_row || feature >= layer.features) return -1;
    output.load_biases(layer, feature);
    convolution.load(feature - plan.first_channel);
    return feature;
  };
  int unit = blockIdx.x % plan.across, feature = prepare(unit);

  wait_for_previous();
  inputs.stage();
  const float factor = has_row ? inputs.remaining_factor(own_token) : 0;
  const auto* x = inputs.row(min(lane / 4, inputs.count - 1));
  for (int turn = 0; unit < plan.units; turn ^= 1, feature = prepare(unit += plan.across)) {
    if (feature >= 0) output.load_other(layer, token, feature);
    float sums[Stream::kRuns][4] = {};
#pragma unroll 1
    for (int step = warp; step < plan.steps; step += warps) {
      ring.stream.add(sums, ring.oldest(), x + step * Stream::kStepInputs, inputs.parts_apart());
      ring.refill();
    }

    const int apart = plan.tokens * kRows;  // (turn, warp, token, row)
    float* shares =
        reinterpret_cast<float*>(shared_memory() + plan.shares_at) + turn * warps * apart;
#pragma unroll
    for (int i = 0; i < 4 * Stream::kRuns; ++i) {
      const int column = 2 * (lane % 4) + i % 2;
      if (column >= inputs.count) continue;
      shares[warp * apart + column * kRows + Stream::row(i / 4, i / 2 % 2)] = sums[i / 4][i % 4];
    }
    __syncthreads();
    if (feature < 0) continue;
    float product = 0, second = 0;
#pragma unroll 4
    for (int other = 0; other < warps; ++other) {
      product += shares[other * apart + threadIdx.x];
      if (layer.second.weight) second += shares[other * apart + threadIdx.x + 8];
    }
    convolution.store(output.store(layer, token, feature, product * factor, second * factor));
  }
}

template <class Stream>
StreamPlan plan_stream(const Linear& layer, int tokens, int warps, const Device& device) {
  StreamPlan plan{tokens};
  plan.units = ceil_div(layer.features, Stream::unit_features(layer));
  plan.steps = ceil_div(layer.inputs, Stream::kStepInputs);
  plan.chunks = ceil_div(layer.inputs, kChunk);
  const int turns = ceil_div(plan.units, device.multiprocessors * knob("K_BLOCKS", 10) / 10);
  plan.across = ceil_div(plan.units, turns);
  plan.stages = std::min<int64_t>(kStages, turns * ceil_div(plan.steps, warps));
  plan.inputs_at = warps * plan.stages * Stream::kStageBytes;
  plan.shares_at = plan.inputs_at + tokens * plan.pitch() * sizeof(typename Stream::Element);
  plan.squares_at = plan.shares_at + 2 * warps * tokens * 16 * Stream::kRuns * sizeof(float);
  plan.bytes = plan.squares_at + tokens * plan.chunks * sizeof(float);
  return plan;
}

template <class Stream>
bool run_stream(const Linear& layer, const CausalConv1d* convolution, const Context& context) {
  using T = typename Stream::Element;
  const Device& device = context.device();
  int tokens = std::min<int64_t>(layer.rows, kMostTokens), warps = knob("K_WARPS", 12);
  StreamPlan plan;
  while ((plan = plan_stream<Stream>(layer, tokens, warps, device)).bytes > device.shared_memory) {
    if (tokens > 1) {
      tokens = (tokens + 1) / 2;
    } else if ((warps /= 2) == 0) {
      return false;
    }
  }
  if (convolution) {
    plan.first_channel = convolution->x.row<T>(0) - static_cast<const T*>(layer.y.data);
  }
  launch_early(stream_layer<Stream>, plan.across * ceil_div(layer.rows, tokens), 32 * warps,
               plan.bytes, context, layer, convolution ? *convolution : CausalConv1d{}, plan);
  return true;
}

}  // namespace

bool run_streamed(const Linear& layer, const CausalConv1d* convolution, const Context& context) {
  const InputNorm& norm = layer.norm;
  const int piece = 16 / size_of(layer.x.type);
  if (layer.inputs % 8 || layer.inputs > 1 << 16 || layer.features > 1 << 30 ||
      layer.rows > 1 << 30 || !rows_start_at(piece, layer.x) || !rows_start_at(piece, norm.gate) ||
      !aligned(16, layer.projection.weight, layer.second.weight, layer.tiles.data, norm.weight,
               norm.residual, norm.sum)) {
    return false;
  }
  if (convolution &&
      (convolution->width > ConvolutionStep<float>::kTaps || convolution->type != layer.x.type ||
       convolution->sequences.count != layer.rows || convolution->sequences.max_length != 1)) {
    return false;
  }
  bool ran = false;
  with_type(layer.x.type, [&](auto type) {
    using T = decltype(type);
    if (layer.tiles.data) {
      ran = (layer.tiles.bits == 4 ? run_stream<TileStream<T, 4>>
                                   : run_stream<TileStream<T, 8>>)(layer, convolution, context);
    } else if constexpr (sizeof(T) == 2) {
      ran = run_stream<DenseStream<T>>(layer, convolution, context);
    }
  });
  return ran;
}

}  // namespace ssmrt::cuda
