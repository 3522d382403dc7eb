// The chunked SSD scan for fp32, on tensor cores through 3xTF32. It divides the work as
// chunked_sm80/ does: a block of four warps keeps the state S of 64 channels of a head in
// registers, over one segment. Chunks have 32 tokens, so that two of them fit in shared memory as
// fp32:
//
//   M    = (C B^T) . L, where L is the causal mask of decays and time steps
//   Y^T  = (S C^T) diag(entering) + X^T M^T + D X^T
//   S   <- decay S + X^T diag(leaving) B
//
// The tensor cores bound it, together with the instructions that split their operands.
#include "cuda/arch/tf32_sum.cuh"
#include "cuda/scan/chunked_3xtf32.h"
#include "cuda/scan/chunked_sm80/job.cuh"

namespace ssmrt::cuda {
namespace {

constexpr int kTokens = 32;

struct Weights {
  // The log2 of the decay since the chunk's start, as the sum of two floats. One float would lose
  // the slow decays that follow a strong one.
  float2 position[kTokens];
  float delta[kTokens];
  float entering[kTokens];  // that decay, which weighs the entering state
  float leaving[kTokens];   // a token's weight in the leaving state
};

// The rows are padded so that no load of a fragment has bank conflicts.
template <int kSlabs>
struct Chunk {
  float x[kTokens][kTileSide + 8];
  float B[kTokens][kSlabs * kTileSide + 8], C[kTokens][kSlabs * kTileSide + 8];
  Weights weights;
};

template <int kSlabs>
struct Memory {
  Chunk<kSlabs> chunks[2];
  float mix[kTokens][kTokens + 4];
};

template <class... Floats>
__device__ __forceinline__ auto split(Floats... values) {
  return Tf32Split<sizeof...(values)>({__float_as_uint(values)...});
}

// Two neighbours in a row serve as an MMA's K indices lane % 4 and lane % 4 + 4, which is how the
// accumulators hold the state.
__device__ __forceinline__ float2 pair_at(const float* row, int block) {
  return reinterpret_cast<const float2*>(row)[4 * block + threadIdx.x % 4];
}

// Starts the copy of the first `tokens` rows and `width` columns of `from`. The rest is zeros.
template <int kPitch>
__device__ __forceinline__ void fetch_rows(float (&to)[kTokens][kPitch], const float* from,
                                           int64_t stride, int tokens, int width) {
  constexpr int kAcross = (kPitch - 8) / 4, kDown = kChunkThreads / kAcross;
  const int column = threadIdx.x % kAcross * 4, first = threadIdx.x / kAcross;
  from += first * stride + column;
#pragma unroll
  for (int row = 0; row < kTokens; row += kDown, from += kDown * stride) {
    cp_async(shared_address(&to[first + row][column]), from,
             first + row < tokens && column < width);
  }
}

// By one warp, with a token in each lane.
__device__ __forceinline__ void weigh(Weights& weights, const Coefficients& step) {
  const int lane = threadIdx.x % 32;
  const float log2_decay = kLog2E * step.log_decay;
  double position = log2_decay < -200.0f ? -200.0f : log2_decay;  // which erases the state too
#pragma unroll
  for (int apart = 1; apart < 32; apart *= 2) {
    const double before = __shfl_up_sync(kFullMask, position, apart);
    if (lane >= apart) position += before;
  }
  const float head = position, to_end = __shfl_sync(kFullMask, position, 31) - position;
  weights.position[lane] = make_float2(head, position - head);
  weights.delta[lane] = step.delta;
  weights.entering[lane] = exp2f(head);
  weights.leaving[lane] = step.delta * approx_exp2(to_end);
}

// The three 16 x 16 blocks of M that are not zero go to three warps.
template <int kSlabs>
__device__ __forceinline__ void store_mix(const Chunk<kSlabs>& chunk, Memory<kSlabs>& memory) {
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const int first_reader = (warp > 1) * 16 + lane / 4, first_source = (warp > 2) * 16;
  Tf32Sum scores[2];
#pragma unroll 4
  for (int k = 0; k < 8 * kSlabs; ++k) {
    const float2 near = pair_at(chunk.C[first_reader], k),
                 far = pair_at(chunk.C[first_reader + 8], k);
    const auto readers = split(near.x, far.x, near.y, far.y);
#pragma unroll
    for (int j = 0; j < 2; ++j) {
      const float2 sources = pair_at(chunk.B[first_source + 8 * j + lane / 4], k);
      scores[j].add(readers, split(sources.x, sources.y));
    }
  }
  const Weights& weights = chunk.weights;
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const int reader = first_reader + i / 2 % 2 * 8;
    const int source = first_source + i / 4 * 8 + lane % 4 * 2 + i % 2;
    const float2 to = weights.position[reader], from = weights.position[source];
    const float weight = approx_exp2((to.x - from.x) + (to.y - from.y)) * weights.delta[source];
    memory.mix[reader][source] = source <= reader ? scores[i / 4][i % 4] * weight : 0.0f;
  }
}

// This warp's channels of the tokens 8 k to 8 k + 7, as operand A. It multiplies them by `weights`.
template <int kSlabs>
__device__ __forceinline__ Tf32Split<4> load_x(const Chunk<kSlabs>& chunk, int k,
                                               const float* weights = nullptr) {
  const int token = 8 * k + threadIdx.x % 4, p = ChunkState<kSlabs>::channel(0);
  const float near = weights ? weights[token] : 1, far = weights ? weights[token + 4] : 1;
  return split(chunk.x[token][p] * near, chunk.x[token][p + 8] * near, chunk.x[token + 4][p] * far,
               chunk.x[token + 4][p + 8] * far);
}

template <int kSlabs>
__device__ __forceinline__ void read_state(const ChunkState<kSlabs>& state,
                                           const Chunk<kSlabs>& chunk, Tf32Sum (&y)[4]) {
#pragma unroll
  for (int k = 0; k < 8 * kSlabs; ++k) {
    const float* s = state.slabs[k / 8].at[k % 8];
    const auto entering = split(s[0], s[2], s[1], s[3]);
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const float2 readers = pair_at(chunk.C[8 * j + threadIdx.x % 32 / 4], k);
      y[j].add(entering, split(readers.x, readers.y));
    }
  }
}

// The chunk's terms are summed apart from the state, whose sum the tensor cores would bias.
template <int kSlabs>
__device__ __forceinline__ void advance_state(ChunkState<kSlabs>& state,
                                              const Chunk<kSlabs>& chunk) {
  const int lane = threadIdx.x % 32;
  const float decay = chunk.weights.entering[kTokens - 1];
  Tf32Split<4> x[4];
#pragma unroll
  for (int k = 0; k < 4; ++k) x[k] = load_x(chunk, k, chunk.weights.leaving);
#pragma unroll
  for (int j = 0; j < 8 * kSlabs; ++j) {
    Tf32Sum added;
#pragma unroll
    for (int k = 0; k < 4; ++k) {
      const int token = 8 * k + lane % 4, n = 8 * j + lane / 4;
      added.add(x[k], split(chunk.B[token][n], chunk.B[token + 4][n]));
    }
    float* s = state.slabs[j / 8].at[j % 8];
#pragma unroll
    for (int i = 0; i < 4; ++i) s[i] = fmaf(s[i], decay, added[i]);
  }
}

// Adds the chunk's own tokens to what was read from the state, and stores y. `at` is its first
// token.
template <int kSlabs>
__device__ __forceinline__ void write_outputs(const SsdScan& op, const ChunkWork& work, int at,
                                              const Chunk<kSlabs>& chunk,
                                              const Memory<kSlabs>& memory,
                                              const Tf32Sum (&read)[4], const float (&skips)[2]) {
  const int lane = threadIdx.x % 32;
  Tf32Sum mixed[4];
#pragma unroll
  for (int k = 0; k < 4; ++k) {
    const Tf32Split<4> x = load_x(chunk, k);
#pragma unroll
    for (int j = k; j < 4; ++j) {
      const float* sources = &memory.mix[8 * j + lane / 4][8 * k + lane % 4];
      mixed[j].add(x, split(sources[0], sources[4]));
    }
  }
  const int64_t column = work.head * op.head_dim + work.channel, width = op.heads * op.head_dim;
  const int step = Recurrence<SsdScan>::token_step(op);
  float* y = static_cast<float*>(op.y) + (work.first + step * at) * width + column;
  const float* z = op.z.row<float>(work.first + step * at) + column;
  const auto each = [&](auto visit) {
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const int token = i / 4 * 8 + lane % 4 * 2 + i % 2;
      const int p = ChunkState<kSlabs>::channel(i / 2 % 2);
      visit(i, token, p, at + token < work.length && work.channel + p < op.head_dim);
    }
  };
  float values[16];
  each([&](int i, int token, int p, bool) {
    const float own = fmaf(skips[i / 2 % 2], chunk.x[token][p], mixed[i / 4][i % 4]);
    values[i] = fmaf(read[i / 4][i % 4], chunk.weights.entering[token], own);
  });
  if (op.z.data) {
    each([&](int i, int token, int p, bool exists) {
      values[i] *= silu(exists ? z[step * token * op.z.stride + p] : 0.0f);
    });
  }
  each([&](int i, int token, int p, bool exists) {
    if (exists) y[step * token * width + p] = values[i];
  });
}

// Warp 0 weighs the next chunk while the others compute M.
template <int kSlabs, bool kOutputs>
__device__ __forceinline__ void scan_segment(const SsdScan& op,
                                             const ChunkJob<SsdScan, kOutputs>& job) {
  auto& memory = *reinterpret_cast<Memory<kSlabs>*>(shared_memory());
  const ChunkWork& work = job.work;
  const Recurrence<SsdScan> recurrence(op, work.head);
  const bool weighs = threadIdx.x < 32;
  const int step = recurrence.token_step(op);
  const auto fetch = [&](int at, Chunk<kSlabs>& chunk) {
    if (at >= work.length) return;
    const int64_t token = work.first + step * at, group = work.group * op.d_state;
    const int tokens = work.length - at;
    fetch_rows(chunk.x, op.x.row<float>(token) + work.head * op.head_dim + work.channel,
               step * op.x.stride, tokens, op.head_dim - work.channel);
    fetch_rows(chunk.B, op.B.row<float>(token) + group, step * op.B.stride, tokens, op.d_state);
    if (kOutputs) {
      fetch_rows(chunk.C, op.C.row<float>(token) + group, step * op.C.stride, tokens, op.d_state);
    }
    cp_async_commit();
  };
  float dt = 0;
  const auto fetch_dt = [&](int at) {
    const int token = at + threadIdx.x;
    if (weighs && token < work.length) dt = op.dt.row<float>(work.first + step * token)[work.head];
  };
  const auto weigh_chunk = [&](int at, Chunk<kSlabs>& chunk) {
    const bool exists = at + static_cast<int>(threadIdx.x) < work.length;
    weigh(chunk.weights, exists ? recurrence.discretize({dt}) : Coefficients{});
    fetch_dt(at + kTokens);
  };

  fetch_dt(0);
  fetch(0, memory.chunks[0]);
  float skips[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int p = work.channel + ChunkState<kSlabs>::channel(half);
    skips[half] = recurrence.skip(op, work.head, min(p, static_cast<int>(op.head_dim) - 1));
  }
  ChunkState<kSlabs> state;
  job.template load_state<float>(state);
  if (weighs) weigh_chunk(0, memory.chunks[0]);

  float log2_decay = 0;
#pragma unroll 1
  for (int at = 0, stage = 0; at < work.length; at += kTokens, stage ^= 1) {
    const Chunk<kSlabs>& chunk = memory.chunks[stage];
    cp_async_wait();
    __syncthreads();
    fetch(at + kTokens, memory.chunks[stage ^ 1]);
    if (weighs) weigh_chunk(at + kTokens, memory.chunks[stage ^ 1]);
    if constexpr (kOutputs) {
      if (!weighs) store_mix(chunk, memory);
      Tf32Sum read[4];
      read_state(state, chunk, read);
      __syncthreads();
      write_outputs(op, work, at, chunk, memory, read, skips);
    }
    log2_decay += chunk.weights.position[kTokens - 1].x;
    advance_state(state, chunk);
  }
  job.store_state(state, log2_decay);
  __syncthreads();
}

template <int kSlabs, bool kOutputs>
__global__ void __launch_bounds__(kChunkThreads, 2)
    ssd_scan_3xtf32(const __grid_constant__ SsdScan op, const __grid_constant__ ChunkedPlan plan) {
  using Job = ChunkJob<SsdScan, kOutputs>;
  Job::each(op, plan, [&](const Job& job) { scan_segment<kSlabs>(op, job); });
}

// Calls visit(slabs) with the number of 64-column slabs that hold d_state, as a constant.
template <class Visit>
auto with_slabs(const SsdScan& op, const Visit& visit) {
  if (op.d_state <= 2 * kTileSide) return visit(std::integral_constant<int, 2>());
  return visit(std::integral_constant<int, 4>());
}

// How many segments the longest sequence needs to give each SM two blocks.
int64_t splits_to_fill(const SsdScan& op, const Context& context) {
  constexpr int64_t kFewestChunks = 2;  // in a segment, to repay the cost of its partial state
  const Sequences& sequences = op.sequences;
  const int64_t width = op.heads * ceil_div(op.head_dim, kTileSide);
  return std::min(2 * context.device().sm_count * sequences.max_length / (width * sequences.tokens),
                  sequences.max_length / (kFewestChunks * kTokens));
}

}  // namespace

std::optional<Declined> chunked_3xtf32_declines(const SsdScan& op, const Context& context) {
  if (op.type != DType::kFloat32) return Declined::kType;
  if (op.sequences.max_length < kShortestPrefill) return Declined::kTooSmall;
  if (op.head_dim % 4 || op.d_state % 4) return Declined::kShape;
  if (op.d_state > 4 * kTileSide || op.heads * op.head_dim > INT32_MAX / 8 ||
      std::max(op.sequences.max_length, op.sequences.count) > INT32_MAX / 2) {
    return Declined::kTooLarge;
  }
  if (!rows_aligned(16, op.type, op.x, op.B, op.C) || !aligned(16, op.state.in, op.state.out)) {
    return Declined::kAlignment;
  }
  const int bytes = with_slabs(op, [](auto slabs) -> int { return sizeof(Memory<slabs>); });
  if (bytes > context.device().shared_memory) return Declined::kArchitecture;
  return std::nullopt;
}

// The first pass costs about half of the second.
bool splitting_3xtf32_suits(const SsdScan& op, const Context& context) {
  return splits_to_fill(op, context) >= 3;
}

void run_chunked_3xtf32(const SsdScan& op, bool splits, const Context& context) {
  ChunkedPlan plan = {segment(op.sequences, kTokens, splits ? splits_to_fill(op, context) : 1),
                      static_cast<int>(ceil_div(op.head_dim, kTileSide))};
  const int64_t width = op.heads * plan.slices, partials = plan.segments.partials * width;
  const int64_t blocks = std::min(plan.segments.expected, INT32_MAX / width) * width;
  with_slabs(op, [&](auto slabs) {
    constexpr int kSlabs = decltype(slabs)::value;
    constexpr size_t kShared = sizeof(Memory<kSlabs>);
    if (partials > 0) plan.partial_states = context.scratch<PartialState<kSlabs>>(partials);
    launch(ssd_scan_3xtf32<kSlabs, false>, partials, kChunkThreads, kShared, context, op, plan);
    launch(ssd_scan_3xtf32<kSlabs, true>, blocks, kChunkThreads, kShared, context, op, plan);
  });
}

}  // namespace ssmrt::cuda
