// GEMV for decode: up to 8 rows of x at a time, on weights of any format, with the prologue
// and epilogue fused. Memory bandwidth bounds it, and for small matrices the launch latency.
//
// Each block computes the norm for itself and stages x in shared memory. It then takes several
// units of N (gemv_weights.cuh), and its warps divide the K steps of each. Every warp has its own
// ring of cp.async stages, which it fills under PDL while the previous kernel still runs. At the
// end, one thread adds up the warps' partial sums for each output and applies the epilogue.
#include <algorithm>

#include "cuda/arch/pdl.cuh"
#include "cuda/conv/causal_steps.cuh"
#include "cuda/gemm/gemv_weights.cuh"
#include "cuda/gemm/kernels.h"
#include "cuda/gemm/prologue_epilogue.cuh"

namespace ssmrt::cuda {
namespace {

constexpr int kMaxWarps = 12, kStages = 6, kMaxTokens = 8;
constexpr int kBlocksAtOnce = 2;  // on an SM
constexpr int kChunk = 32 * 8;    // inputs that a warp stages at once

struct Plan {
  int tokens, block_units;   // of a block
  int across, blocks;        // along N, and in all
  int units, steps, chunks;  // along N, and twice along K
  FastDivmod by_chunks;
  int stages;                                     // in a warp's ring
  int first_channel;                              // the feature at which the convolution starts
  int inputs_at, partials_at, squares_at, bytes;  // in shared memory, which starts with the rings
  int pitch;                                      // of the staged inputs
};

struct Params {
  Gemm gemm;
  CausalConv1d convolution;  // it has no channels if absent
  Plan plan;
  Ring ring;  // the convolution's; without one, each of its sequences has one token
};

// The thread that finishes a feature of a token also convolves it.
template <class T>
__device__ __forceinline__ void load_convolution(const Params& params, int token, int feature,
                                                 CausalSteps<T, 1>& steps) {
  const CausalConv1d& op = params.convolution;
  const Ring& ring = params.ring;
  const int channel = feature - params.plan.first_channel;
  if (channel < 0 || channel >= op.channels) return;
  RingCursor cursor;
  if (!ring.cursors) {
    const int slot = op.sequences.slot(token);
    cursor = {slot, token, 1, 0, 0, 1, !op.state.before(op.sequences, token)};
  }
#pragma unroll 1
  for (int b = ring.max_length == 1 ? token : 0;
       b < ring.count && cursor.token + cursor.length <= token; ++b) {
    cursor = ring.cursors[b];
  }
  if (token < cursor.token + cursor.length) steps.load(cursor, channel, token - cursor.token);
}

template <class Weights>
class WeightRing {
 public:
  __device__ __forceinline__ WeightRing(const Gemm& gemm, const Plan& plan, int first_unit,
                                        int units)
      : weights(gemm), plan_(plan), unit_(first_unit), end_(first_unit + units) {
    if (step_ >= plan.steps) end_ = 0;
    weights.seek(unit_);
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
      weights.fetch(shared_address(stage()), step_);
      if ((step_ += blockDim.x / 32) >= plan_.steps) {
        step_ = threadIdx.x / 32;
        weights.seek(++unit_);
      }
    }
    cp_async_commit();
    slot_ = slot_ + 1 < kStages ? slot_ + 1 : 0;
  }

  Weights weights;

 private:
  __device__ __forceinline__ char* stage() const {
    return shared_memory() + (threadIdx.x / 32 * plan_.stages + slot_) * Weights::kStageBytes;
  }

  const Plan& plan_;
  int unit_, end_, step_ = threadIdx.x / 32, slot_ = 0;
};

// The block's tokens in shared memory, as (part, token, input). An fp32 input that is staged in 16
// bits has two parts.
template <class T, class Staged>
class StagedInputs {
 public:
  __device__ __forceinline__ StagedInputs(const Gemm& gemm, const Plan& plan, int group)
      : first(group * plan.tokens),
        count(min(plan.tokens, static_cast<int>(gemm.m) - first)),
        gemm_(gemm),
        plan_(plan) {}

  // The norm's divisor is normally applied to the finished sums. fp16 lacks the range for inputs
  // that are not yet divided, so it takes a second pass that divides them here.
  __device__ __forceinline__ void stage(bool keeps_sum) const {
    const int warps = blockDim.x / 32, end = count * plan_.chunks;
#pragma unroll 1
    for (int pass = 0; pass <= (kIsHalf<T> && gemm_.norm.present); ++pass) {
#pragma unroll 1
      for (int chunk = threadIdx.x / 32; chunk < end; chunk += warps) {
        stage_chunk(chunk, pass, keeps_sum);
      }
      __syncthreads();
    }
  }

  __device__ __forceinline__ float remaining_factor(int token) const {
    return kIsHalf<T> ? 1.0f : factor(token);
  }
  __device__ __forceinline__ Staged* row(int token) const {
    return reinterpret_cast<Staged*>(shared_memory() + plan_.inputs_at) + token * plan_.pitch;
  }
  __device__ __forceinline__ int parts_apart() const { return plan_.tokens * plan_.pitch; }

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

  // A chunk's token, and this lane's first input in it.
  __device__ __forceinline__ int2 place_of(int chunk) const {
    const int token = plan_.by_chunks.quotient(chunk);
    return make_int2(token, (chunk - token * plan_.chunks) * kChunk + threadIdx.x % 32 * 8);
  }

  __device__ __forceinline__ void stage_chunk(int chunk, bool divides, bool keeps_sum) const {
    const auto [token, at] = place_of(chunk);
    float values[8] = {}, sum = 0;
    if (at < gemm_.k) {
      PrologueInput<T, 8> input;
      input.load(gemm_, first + token, at);
      sum = input.use(gemm_, first + token, at, keeps_sum, values);
    }
    if (divides) {
      const float divisor = factor(token);
#pragma unroll
      for (float& value : values) value *= divisor;
    }
    const auto head = Vector<Staged, 8>::downcast(values);
    head.store(row(token) + at);
    if constexpr (sizeof(T) > sizeof(Staged)) {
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
  const Plan& plan_;
};

template <class Weights>
__device__ __forceinline__ void gemv_block(const Params& params, int block) {
  using T = typename Weights::Element;
  constexpr int kRows = 16 * Weights::kRuns;
  const Gemm& gemm = params.gemm;
  const Plan& plan = params.plan;
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, warps = blockDim.x / 32;
  const int first_unit = block % plan.across * plan.block_units;
  const int units = min(plan.block_units, plan.units - first_unit);
  if (Weights::kLaunchesDependentsEarly) pdl_launch_dependents();
  WeightRing<Weights> ring(gemm, plan, first_unit, units);
  const StagedInputs<T, typename Weights::Staged> inputs(gemm, plan, block / plan.across);
  for (int at = 32 * threadIdx.x; gemm.norm.weight && at < gemm.k; at += 32 * blockDim.x) {
    prefetch_to_l2(gemm.norm.weight + at);
  }

  // Outputs, and each warp's shares of them, are in the order (token, unit, row).
  const int rows = plan.block_units * kRows, own_token = threadIdx.x / rows;
  const int own_unit = threadIdx.x % rows / kRows, own_row = threadIdx.x % kRows;
  const int feature = (first_unit + own_unit) * Weights::unit_features(gemm) + own_row;
  const int token = inputs.first + own_token;
  const bool finishes =
      own_token < inputs.count && own_row < Weights::unit_features(gemm) && feature < gemm.n;
  OutputElement<T> output;
  CausalSteps<T, 1> convolution(params.convolution, params.ring);
  if (finishes) {
    output.load_biases(gemm, feature);
    load_convolution(params, token, feature, convolution);
  }

  pdl_wait();
  if (!Weights::kLaunchesDependentsEarly) pdl_launch_dependents();
  inputs.stage(first_unit == 0);
  if (finishes) output.load_other(gemm, token, feature);
  const auto* x = inputs.row(min(lane / 4, inputs.count - 1));
  float* partials = reinterpret_cast<float*>(shared_memory() + plan.partials_at);
  const int apart = plan.tokens * rows;
#pragma unroll 1
  for (int unit = 0; unit < units; ++unit) {
    float sums[Weights::kRuns][4] = {};
#pragma unroll 1
    for (int step = warp; step < plan.steps; step += warps) {
      ring.weights.add(sums, ring.oldest(), x + step * Weights::kStepInputs, inputs.parts_apart());
      ring.refill();
    }
#pragma unroll
    for (int i = 0; i < 4 * Weights::kRuns; ++i) {
      const int column = 2 * (lane % 4) + i % 2,
                row = unit * kRows + Weights::row(i / 4, i / 2 % 2);
      if (column < inputs.count) partials[warp * apart + column * rows + row] = sums[i / 4][i % 4];
    }
  }

  const float factor = finishes ? inputs.remaining_factor(own_token) : 0;
  __syncthreads();
  float value = 0;
  if (finishes) {
    float product = 0, second = 0;
#pragma unroll
    for (int other = 0; other < kMaxWarps; ++other) {
      if (other < warps) product += partials[other * apart + threadIdx.x];
      if (other < warps && gemm.second.weight) second += partials[other * apart + threadIdx.x + 8];
    }
    // The convolution takes it rounded, as its own kernels would read it.
    value = to_float(
        from_float<T>(output.store(gemm, token, feature, product * factor, second * factor)));
  }
  const int t = token - convolution.cursor.token;
  if (params.ring.max_length > 1) {  // a sequence's earlier tokens are in other threads
    if (finishes) partials[threadIdx.x] = value;
    __syncthreads();
    if (convolution.cursor.is_idle()) return;
    convolution.fill_window(t, [&](int earlier) {
      return partials[static_cast<int>(threadIdx.x) - (t - earlier) * rows];
    });
  }
  if (!convolution.cursor.is_idle()) convolution.step(t, {value});
}

// The blocks after those of the main problem compute its tail.
template <class Weights>
__global__ void __launch_bounds__(32 * kMaxWarps, kBlocksAtOnce)
    gemv(const __grid_constant__ Params params, const __grid_constant__ Params tail) {
  using T = typename Weights::Element;
  if constexpr (sizeof(T) == 2 && !std::is_same_v<Weights, DenseWeights<T>>) {
    if (blockIdx.x >= params.plan.blocks) {
      return gemv_block<DenseWeights<T>>(tail, blockIdx.x - params.plan.blocks);
    }
  }
  gemv_block<Weights>(params, blockIdx.x);
}

// A block takes as many rows of x as fit in shared memory. If none fits, the plan has no blocks.
template <class Weights>
Plan make_plan(const Gemm& gemm, int warps, const Device& device) {
  constexpr int kRows = 16 * Weights::kRuns;
  Plan plan{};
  plan.units = ceil_div(gemm.n, Weights::unit_features(gemm));
  plan.steps = ceil_div(gemm.k, Weights::kStepInputs);
  plan.chunks = ceil_div(gemm.k, kChunk);
  plan.pitch = plan.chunks * kChunk + Weights::kPadding;
  plan.by_chunks = FastDivmod(plan.chunks);
  for (plan.tokens = std::min<int64_t>(gemm.m, kMaxTokens); plan.tokens; plan.tokens /= 2) {
    plan.block_units = std::min<int64_t>(ceil_div(plan.units, kBlocksAtOnce * device.sm_count),
                                         32 * warps / (plan.tokens * kRows));
    plan.stages = std::min<int64_t>(kStages, plan.block_units * ceil_div(plan.steps, warps));
    plan.inputs_at = warps * plan.stages * Weights::kStageBytes;
    plan.partials_at =
        plan.inputs_at + plan.tokens * plan.pitch * sizeof(typename Weights::Element);
    plan.squares_at =
        plan.partials_at + warps * plan.tokens * plan.block_units * kRows * sizeof(float);
    plan.bytes = plan.squares_at + plan.tokens * plan.chunks * sizeof(float);
    if (plan.bytes > device.shared_memory) continue;
    plan.across = ceil_div(plan.units, plan.block_units);
    plan.blocks = plan.across * ceil_div(gemm.m, plan.tokens);
    break;
  }
  return plan;
}

// Picks the number of warps that divides the K steps most evenly, and the larger on a tie. It takes
// at least 8 to have a thread for each output of a unit.
template <class Weights>
int warps_for(const Gemm& gemm) {
  const int64_t steps = ceil_div(gemm.k, Weights::kStepInputs);
  int best = kMaxWarps;
  for (int warps = best - 1; warps >= 8; --warps) {
    if (round_up(steps, warps) < round_up(steps, best)) best = warps;
  }
  return best;
}

// Whether every block has all the tokens of its sequences.
bool has_whole_sequences(const Gemm& gemm, const Plan& plan) {
  const Sequences sequences = gemm.ring ? Sequences{gemm.ring->count, gemm.m, gemm.ring->max_length}
                                        : gemm.convolution->sequences;
  if (sequences.max_length == 1) return sequences.count == gemm.m;
  return gemm.ring && gemm.m <= plan.tokens;
}

template <class Weights>
Fused launch_gemv(const Gemm& gemm, const Context& context) {
  using T = typename Weights::Element;
  const int warps = warps_for<Weights>(gemm);
  Params params{gemm, {}, make_plan<Weights>(gemm, warps, context.device())}, tail{};
  const CausalConv1d* op = gemm.convolution;
  const bool convolves = op && op->width <= kMostStepTaps && op->type == gemm.x.type &&
                         has_whole_sequences(gemm, params.plan);
  if (convolves) {
    if (gemm.ring) params.ring = *gemm.ring;
    params.convolution = *op;
    params.plan.first_channel = gemm.first_channel();
  }
  if constexpr (sizeof(T) == 2) {
    if (gemm.tail && !gemv_declines(*gemm.tail, context)) {
      tail = {*gemm.tail, {}, make_plan<DenseWeights<T>>(*gemm.tail, warps, context.device())};
      if (!tail.plan.blocks) tail = {};
    }
  }
  launch_pdl(gemv<Weights>, int64_t{params.plan.blocks} + tail.plan.blocks, 32 * warps,
             std::max(params.plan.bytes, tail.plan.bytes), context, params, tail);
  return {convolves, tail.plan.blocks > 0};
}

// Calls `use` with a null pointer to the class that reads the problem's weights.
template <class Use>
void with_weights(const Gemm& gemm, const Use& use) {
  if (!gemm.quantized.data && gemm.x.type == DType::kFloat32) {
    return with_type(gemm.weight_type(), [&](auto type) {
      use(static_cast<DenseWeights<float, decltype(type)>*>(nullptr));
    });
  }
  if (!gemm.quantized.data) {
    return with_16_bit_type(
        gemm.x.type, [&](auto type) { use(static_cast<DenseWeights<decltype(type)>*>(nullptr)); });
  }
  with_type(gemm.x.type, [&](auto type) {
    if (gemm.quantized.bits == 4)
      return use(static_cast<QuantizedWeights<decltype(type), 4>*>(nullptr));
    use(static_cast<QuantizedWeights<decltype(type), 8>*>(nullptr));
  });
}

}  // namespace

std::optional<Declined> gemv_declines(const Gemm& gemm, const Context& context) {
  if (gemm.k == 0 || gemm.k % 8) return Declined::kShape;
  if (gemm.k > 1 << 16 || gemm.m * gemm.n > 1 << 30) return Declined::kTooLarge;
  const InputNorm& norm = gemm.norm;
  const int vector = 16 / size_of(gemm.x.type);
  if (!rows_start_at(vector, gemm.x) || !rows_start_at(vector, norm.gate) ||
      !aligned(16, gemm.projection.weight, gemm.second.weight, gemm.quantized.data, norm.weight,
               norm.residual, norm.sum)) {
    return Declined::kAlignment;
  }
  bool fits = false;
  with_weights(gemm, [&](auto* weights) {
    using Weights = std::remove_pointer_t<decltype(weights)>;
    fits = make_plan<Weights>(gemm, warps_for<Weights>(gemm), context.device()).blocks > 0;
  });
  return fits ? std::nullopt : std::optional(Declined::kTooLarge);
}

Fused run_gemv(const Gemm& gemm, const Context& context) {
  Fused fused;
  with_weights(gemm, [&](auto* weights) {
    fused = launch_gemv<std::remove_pointer_t<decltype(weights)>>(gemm, context);
  });
  return fused;
}

}  // namespace ssmrt::cuda
