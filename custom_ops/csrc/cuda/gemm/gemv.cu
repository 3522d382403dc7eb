// A fused linear layer on a few tokens, for 16-bit and quantised weights. Memory bounds it, and for
// small matrices the time from one kernel to the next.
//
// A block works out the norm for itself, and then takes a run of units, its warps sharing the steps
// of each. Every warp keeps a ring of steps in flight, which it fills while the kernel before this
// one is still running. At the end, a thread finishes each output.
#include <algorithm>

#include "cuda/arch/pdl.cuh"
#include "cuda/gemm/gemv_weights.cuh"
#include "cuda/gemm/kernels.h"
#include "cuda/gemm/prologue_epilogue.cuh"

namespace ssmrt::cuda {
namespace {

constexpr int kMostWarps = 12, kStages = 6, kMostTokens = 8;
constexpr int kBlocksAtOnce = 2;  // on a multiprocessor
constexpr int kChunk = 32 * 8;    // inputs that a warp stages at once

struct StreamPlan {
  int tokens, turns;         // of a block; the latter are its units
  int across, blocks;        // across the features, and in all
  int units, steps, chunks;  // the last two in a row of inputs
  FastDivmod by_chunks;
  int stages;                                   // in a warp's ring
  int first_channel;                            // the feature at which the convolution starts
  int inputs_at, shares_at, squares_at, bytes;  // in shared memory, which starts with the rings

  SSMRT_INLINE int pitch() const { return chunks * kChunk + 32; }  // of the staged inputs
};

struct StreamedLayer {
  Gemm gemm;
  CausalConv1d convolution;  // it has no channels if absent
  StreamPlan plan;
};

template <class Stream>
class WeightRing {
 public:
  __device__ __forceinline__ WeightRing(const Gemm& gemm, const StreamPlan& plan, int first_unit,
                                        int units)
      : stream(gemm), plan_(plan), unit_(first_unit), end_(first_unit + units) {
    if (step_ >= plan.steps) end_ = 0;
    stream.seek(unit_);
#pragma unroll 1
    for (int i = 0; i < kStages; ++i) refill();
  }

  __device__ __forceinline__ const char* oldest() const {
    cp_async_wait<kStages - 1>();
    return stage();
  }

  // Starts the next step's copy over the oldest.
  __device__ __forceinline__ void refill() {
    if (unit_ < end_) {
      stream.fetch(shared_address(stage()), step_);
      if ((step_ += blockDim.x / 32) >= plan_.steps) {
        step_ = threadIdx.x / 32;
        stream.seek(++unit_);
      }
    }
    cp_async_commit();
    slot_ = slot_ + 1 < kStages ? slot_ + 1 : 0;
  }

  Stream stream;

 private:
  __device__ __forceinline__ char* stage() const {
    return shared_memory() + (threadIdx.x / 32 * plan_.stages + slot_) * Stream::kStageBytes;
  }

  const StreamPlan& plan_;
  int unit_, end_, step_ = threadIdx.x / 32, slot_ = 0;
};

// The block's tokens in shared memory, as (part, token, input).
template <class T>
class StagedInputs {
 public:
  using Staged = linear::Narrow<T>;

  __device__ __forceinline__ StagedInputs(const Gemm& gemm, const StreamPlan& plan, int group)
      : first(group * plan.tokens),
        count(min(plan.tokens, static_cast<int>(gemm.m) - first)),
        gemm_(gemm),
        plan_(plan) {}

  // The norm's divisor waits for the sums, but fp16 lacks the range for that.
  __device__ __forceinline__ void stage(bool keeps_sum) const {
#pragma unroll 1
    for (int pass = 0; pass <= (kIsHalf<T> && gemm_.norm.present); ++pass) {
#pragma unroll 1
      for (int chunk = threadIdx.x / 32; chunk < count * plan_.chunks; chunk += blockDim.x / 32) {
        stage_chunk(chunk, pass, keeps_sum);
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
    return norm_factor(gemm_, sum);
  }

  __device__ __forceinline__ void stage_chunk(int chunk, bool divides, bool keeps_sum) const {
    const int token = plan_.by_chunks.quotient(chunk);
    const int at = (chunk - token * plan_.chunks) * kChunk + threadIdx.x % 32 * 8;
    float values[8] = {}, sum = 0;
    if (at < gemm_.k) {
      InputPiece<T, 8> piece;
      piece.load(gemm_, first + token, at);
      sum = piece.use(gemm_, first + token, at, keeps_sum, values);
    }
    if (divides) {
      const float divisor = factor(token);
#pragma unroll
      for (float& value : values) value *= divisor;
    }
    const auto head = Vector<Staged, 8>::downcast(values);
    head.store(row(token) + at);
    if constexpr (sizeof(T) == 4) {
      float kept[8];
      head.upcast(kept);
#pragma unroll
      for (int i = 0; i < 8; ++i) values[i] -= kept[i];
      store_floats(row(token) + parts_apart() + at, values);
    }
    sum = warp_sum(sum);
    if (!divides && threadIdx.x % 32 == 0) squares()[chunk] = sum;
  }

  const Gemm& gemm_;
  const StreamPlan& plan_;
};

template <class Stream>
__device__ __forceinline__ void stream_block(const StreamedLayer& job, int block) {
  using T = typename Stream::Element;
  constexpr int kRows = 16 * Stream::kRuns;
  const Gemm& gemm = job.gemm;
  const StreamPlan& plan = job.plan;
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, warps = blockDim.x / 32;
  const int first_unit = block % plan.across * plan.turns;
  const int units = min(plan.turns, plan.units - first_unit);
  if (Stream::kStartsNextAtOnce) pdl_launch_dependents();
  WeightRing<Stream> ring(gemm, plan, first_unit, units);
  const StagedInputs<T> inputs(gemm, plan, block / plan.across);
  for (int at = 32 * threadIdx.x; gemm.norm.weight && at < gemm.k; at += 32 * blockDim.x) {
    prefetch_to_l2(gemm.norm.weight + at);
  }

  // Outputs, and each warp's shares of them, are in the order (token, unit, row).
  const int rows = plan.turns * kRows, own_token = threadIdx.x / rows;
  const int own_unit = threadIdx.x % rows / kRows, own_row = threadIdx.x % kRows;
  const int feature = (first_unit + own_unit) * Stream::unit_features(gemm) + own_row;
  const int token = inputs.first + own_token;
  const bool finishes =
      own_token < inputs.count && own_row < Stream::unit_features(gemm) && feature < gemm.n;
  OutputElement<T> output;
  ConvolutionStep<T> convolution;
  if (finishes) {
    output.load_biases(gemm, feature);
    convolution.load(job.convolution, token, feature - plan.first_channel);
  }

  pdl_wait();
  if (!Stream::kStartsNextAtOnce) pdl_launch_dependents();
  inputs.stage(first_unit == 0);
  if (finishes) output.load_other(gemm, token, feature);
  const auto* x = inputs.row(min(lane / 4, inputs.count - 1));
  float* shares = reinterpret_cast<float*>(shared_memory() + plan.shares_at);
  const int apart = plan.tokens * rows;
#pragma unroll 1
  for (int unit = 0; unit < units; ++unit) {
    float sums[Stream::kRuns][4] = {};
#pragma unroll 1
    for (int step = warp; step < plan.steps; step += warps) {
      ring.stream.add(sums, ring.oldest(), x + step * Stream::kStepInputs, inputs.parts_apart());
      ring.refill();
    }
#pragma unroll
    for (int i = 0; i < 4 * Stream::kRuns; ++i) {
      const int column = 2 * (lane % 4) + i % 2, row = unit * kRows + Stream::row(i / 4, i / 2 % 2);
      if (column < inputs.count) shares[warp * apart + column * rows + row] = sums[i / 4][i % 4];
    }
  }

  const float factor = finishes ? inputs.remaining_factor(own_token) : 0;
  __syncthreads();
  if (!finishes) return;
  float product = 0, second = 0;
#pragma unroll
  for (int other = 0; other < kMostWarps; ++other) {
    if (other < warps) product += shares[other * apart + threadIdx.x];
    if (other < warps && gemm.second.weight) second += shares[other * apart + threadIdx.x + 8];
  }
  const float value = output.store(gemm, token, feature, product * factor, second * factor);
  convolution.store(job.convolution, token, feature - plan.first_channel, value);
}

// The blocks after those of the layer do its tail.
template <class Stream>
__global__ void __launch_bounds__(32 * kMostWarps, kBlocksAtOnce)
    stream_layer(const __grid_constant__ StreamedLayer job,
                 const __grid_constant__ StreamedLayer tail) {
  using T = typename Stream::Element;
  if constexpr (sizeof(T) == 2 && !std::is_same_v<Stream, DenseStream<T>>) {
    if (blockIdx.x >= job.plan.blocks) {
      return stream_block<DenseStream<T>>(tail, blockIdx.x - job.plan.blocks);
    }
  }
  stream_block<Stream>(job, blockIdx.x);
}

// Takes as many tokens at once as fit in shared memory. It has no blocks if not even one does.
template <class Stream>
StreamPlan plan_stream(const Gemm& gemm, int warps, const Device& device) {
  constexpr int kRows = 16 * Stream::kRuns;
  StreamPlan plan{};
  plan.units = ceil_div(gemm.n, Stream::unit_features(gemm));
  plan.steps = ceil_div(gemm.k, Stream::kStepInputs);
  plan.chunks = ceil_div(gemm.k, kChunk);
  plan.by_chunks = FastDivmod(plan.chunks);
  for (plan.tokens = std::min<int64_t>(gemm.m, kMostTokens); plan.tokens; plan.tokens /= 2) {
    plan.turns = std::min<int64_t>(ceil_div(plan.units, kBlocksAtOnce * device.sm_count),
                                   32 * warps / (plan.tokens * kRows));
    plan.stages = std::min<int64_t>(kStages, plan.turns * ceil_div(plan.steps, warps));
    plan.inputs_at = warps * plan.stages * Stream::kStageBytes;
    plan.shares_at = plan.inputs_at + plan.tokens * plan.pitch() * sizeof(typename Stream::Element);
    plan.squares_at = plan.shares_at + warps * plan.tokens * plan.turns * kRows * sizeof(float);
    plan.bytes = plan.squares_at + plan.tokens * plan.chunks * sizeof(float);
    if (plan.bytes > device.shared_memory) continue;
    plan.across = ceil_div(plan.units, plan.turns);
    plan.blocks = plan.across * ceil_div(gemm.m, plan.tokens);
    break;
  }
  return plan;
}

// Eight can finish a unit for every token. Of those that leave fewest idle, the most.
int warps_for(int64_t steps) {
  int best = kMostWarps;
  for (int warps = best - 1; warps >= 8; --warps) {
    if (round_up(steps, warps) < round_up(steps, best)) best = warps;
  }
  return best;
}

template <class Stream>
bool run_stream(const Gemm& gemm, const Companions& with, const Context& context) {
  using T = typename Stream::Element;
  const int warps = warps_for(ceil_div(gemm.k, Stream::kStepInputs));
  StreamedLayer job{gemm, {}, plan_stream<Stream>(gemm, warps, context.device())}, tail{};
  if (with.convolution) {
    job.convolution = *with.convolution;
    job.plan.first_channel = job.convolution.x.row<T>(0) - static_cast<const T*>(gemm.y.data);
  }
  if constexpr (sizeof(T) == 2) {
    if (with.tail) {
      tail = {*with.tail, {}, plan_stream<DenseStream<T>>(*with.tail, warps, context.device())};
    }
  }
  if (!job.plan.blocks || (with.tail && !tail.plan.blocks)) return false;
  launch_pdl(stream_layer<Stream>, int64_t{job.plan.blocks} + tail.plan.blocks, 32 * warps,
             std::max(job.plan.bytes, tail.plan.bytes), context, job, tail);
  return true;
}

bool can_stream(const Gemm& gemm) {
  const InputNorm& norm = gemm.norm;
  const int piece = 16 / size_of(gemm.x.type);
  return gemm.k % 8 == 0 && gemm.k <= 1 << 16 && gemm.m * gemm.n <= 1 << 30 &&
         rows_start_at(piece, gemm.x) && rows_start_at(piece, norm.gate) &&
         aligned(16, gemm.projection.weight, gemm.second.weight, gemm.quantized.data, norm.weight,
                 norm.residual, norm.sum);
}

}  // namespace

bool run_streamed(const Gemm& gemm, const Companions& with, const Context& context) {
  if (!can_stream(gemm) || (with.tail && !(gemm.quantized.data && can_stream(*with.tail)))) {
    return false;
  }
  if (const CausalConv1d* op = with.convolution) {
    const bool decodes = op->sequences.count == gemm.m && op->sequences.max_length == 1;
    if (!decodes || op->width > ConvolutionStep<float>::kTaps || op->type != gemm.x.type) {
      return false;
    }
  }
  bool ran = false;
  with_type(gemm.x.type, [&](auto type) {
    using T = decltype(type);
    if (gemm.quantized.data) {
      ran = (gemm.quantized.bits == 4 ? run_stream<TileStream<T, 4>>
                                      : run_stream<TileStream<T, 8>>)(gemm, with, context);
    } else if constexpr (sizeof(T) == 2) {
      ran = run_stream<DenseStream<T>>(gemm, with, context);
    }
  });
  return ran;
}

}  // namespace ssmrt::cuda
