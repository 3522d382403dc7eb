// The sequential part of the chunked delta rule. A block owns 64 rows of one head's state.
//
// The consumer warpgroup keeps them in registers, and computes every GEMM transposed, so that the
// state and the corrected values are always the A operand and never go through shared memory. The
// producer warpgroup loads the chunks ahead with cp.async, and stores y, which the consumer leaves
// in the place of v. The consumer's chain of dependent GEMMs bounds one long sequence, and memory
// bandwidth a batch.
#pragma once

#include "cuda/arch/mbarrier.cuh"
#include "cuda/arch/warp_reduce.cuh"
#include "cuda/scan/delta/chunk.cuh"
#include "cuda/scan/prefill_or_decode.h"

namespace ssmrt::cuda::delta {

inline constexpr int kMostStages = 3;

struct alignas(1024) Stage {
  char q[kPanels][kTileBytes], k[kPanels][kTileBytes];
  char v[kTileBytes], T[2][kTileBytes], M[kTileBytes];
  Scales scales;
  uint64_t full, empty;  // mbarriers
};

// One thread's place in the ring of stages.
class StageRing {
 public:
  __device__ __forceinline__ explicit StageRing(int stages) : stages_(stages) {}

  __device__ __forceinline__ Stage& stage() const {
    return reinterpret_cast<Stage*>(shared_memory())[index_];
  }
  __device__ __forceinline__ uint32_t full() const { return shared_address(&stage().full); }
  __device__ __forceinline__ uint32_t empty() const { return shared_address(&stage().empty); }
  __device__ __forceinline__ int parity() const { return parity_; }
  __device__ __forceinline__ void advance() {
    if (++index_ == stages_) index_ = 0, parity_ ^= 1;
  }

 private:
  int stages_, index_ = 0, parity_ = 0;
};

struct ScanJob {
  int64_t sequence;
  int head, first_row;
  int first_output, chunks;  // it runs this many chunks, and has outputs from that one on
  bool is_last;
};

template <bool kWgmma>
__device__ __forceinline__ void wait_for(uint32_t barrier, int parity) {
  if constexpr (kWgmma) {
    mbarrier_wait(barrier, parity);
  } else {
    mbarrier_poll(barrier, parity);
  }
}

// Each warp copies 16 rows. The zeros above the diagonal need writing only once for each stage.
__device__ __forceinline__ void load_triangle(char* tile, const Triangle& from, bool with_zeros) {
  const int warp = threadIdx.x % 128 / 32, lane = threadIdx.x % 32;
#pragma unroll
  for (int j = 0; j < 4; ++j) {
    if (j > warp && !with_zeros) break;
    const auto* block = reinterpret_cast<const uint4*>(from.blocks[Triangle::index(warp, j)]);
    cp_async(shared_address(tile) + ldmatrix_col_major(warp, j), block + lane, j <= warp);
  }
}

// The inverse of load_tile(). Each thread stores the vectors that it loads there.
__device__ __forceinline__ void store_tile(const char* tile, uint16_t* to, int64_t stride,
                                           int tokens, int columns) {
  const int row = threadIdx.x % 128 / 8, vector = threadIdx.x % 8;
  to += row * stride + 8 * vector;
#pragma unroll
  for (int i = 0; i < kChunk; i += 16, to += 16 * stride) {
    const uint4 values = *reinterpret_cast<const uint4*>(tile + swizzle_offset(row + i, vector));
    if (row + i < tokens && 8 * vector < columns) *reinterpret_cast<uint4*>(to) = values;
  }
}

template <bool kWgmma>
__device__ __forceinline__ void produce(const GatedDeltaRule& op, const ChunkedPlan& plan,
                                        const ScanJob& job) {
  const int64_t begin = op.sequences.begin(job.sequence), width = op.heads * op.value_dim;
  const int64_t column = job.head * op.value_dim + job.first_row;
  const int length = op.sequences.length(job.sequence), columns = op.value_dim - job.first_row;
  const SolvedChunk* solved =
      plan.solved + first_chunk(op.sequences, job.sequence) * op.heads + job.head;
  StageRing ring(plan.stages);
  for (int chunk = 0; chunk < job.chunks + plan.stages; ++chunk, solved += op.heads) {
    Stage& stage = ring.stage();
    if (chunk >= plan.stages) wait_for<kWgmma>(ring.empty(), ring.parity() ^ 1);
    if (const int done = (chunk - plan.stages) * kChunk; done >= job.first_output * kChunk) {
      store_tile(stage.v, static_cast<uint16_t*>(op.y) + (begin + done) * width + column, width,
                 length - done, columns);
    }
    if (const int done = chunk * kChunk; chunk < job.chunks) {
      load_panels(stage.k, op, op.k, begin + done, length - done, job.head);
      load_tile(stage.v, op.v, begin + done, length - done, column, columns);
      load_triangle(stage.T[0], solved->T[0], chunk < plan.stages);
      if (plan.parts == 2) load_triangle(stage.T[1], solved->T[1], chunk < plan.stages);
      if (chunk >= job.first_output) {
        load_panels(stage.q, op, op.q, begin + done, length - done, job.head);
        load_triangle(stage.M, solved->M, chunk < job.first_output + plan.stages);
      }
      if (const unsigned at = 16 * (threadIdx.x % 128); at < sizeof(Scales)) {
        cp_async(shared_address(&stage.scales) + at,
                 reinterpret_cast<const char*>(&solved->scales) + at);
      }
      cp_async_mbarrier_arrive(ring.full());
    }
    ring.advance();
  }
}

// Calls visit(two elements of the state, their offset in its slot), for those that exist.
template <class Visit>
__device__ __forceinline__ void each_state_pair(Accumulator (&S)[kPanels], const GatedDeltaRule& op,
                                                const ScanJob& job, Visit visit) {
  const int key_dim = op.key_dim;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = job.first_row + threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4 + 8 * half;
    const int64_t start = (job.head * op.value_dim + row) * key_dim + 2 * (threadIdx.x % 4);
#pragma unroll
    for (int j = 0; j < 8 * kPanels; ++j) {
      if (row < op.value_dim && 8 * j < key_dim)
        visit(&S[j / 8].at[j % 8][2 * half], start + 8 * j);
    }
  }
}

// The formulas of chunk.cuh, transposed. The elementwise work stands where a GEMM that does not
// depend on it is running.
template <class T, class Mma, int kParts, bool kOutputs>
__device__ __forceinline__ void advance(Accumulator (&S)[kPanels], Stage& stage) {
  const int warp = threadIdx.x / 32;
  Accumulator u, y;
  FragmentA state[kPanels];
#pragma unroll
  for (int p = 0; p < kPanels; ++p) {
    state[p] = to_fragment<T>(S[p]);
    fence_registers(state[p].at);
  }
  const auto start_reading = [&](Accumulator& sums, const char (&with)[kPanels][kTileBytes]) {
    Mma::fence();
#pragma unroll
    for (int p = 0; p < kPanels; ++p) {
      Mma::template gemm<OperandB::kTransposed>(sums, state[p], with[p], p > 0);
    }
    Mma::commit();
  };
  start_reading(u, stage.k);
  const FragmentA v = load_fragment<true>(stage.v, warp);
  const Columns recall(stage.scales.recall);
  Accumulator errors = to_accumulator<T>(v);
  const float decay = stage.scales.decay;
  Mma::template wait<0>(u);
#pragma unroll
  for (Accumulator& panel : S) each_element([&](int j, int i) { panel.at[j][i] *= decay; });
  if constexpr (kOutputs) start_reading(y, stage.q);
  each_element([&](int j, int i) { errors.at[j][i] -= recall(j, i) * u.at[j][i]; });
  FragmentA operand = to_fragment<T>(errors);
  fence_registers(operand.at);
  Mma::fence();
#pragma unroll
  for (int part = 0; part < kParts; ++part) {
    Mma::template gemm<OperandB::kLowerTransposed>(u, operand, stage.T[part], part > 0);
  }
  Mma::commit();

  const Columns to_end(stage.scales.to_end);
  if constexpr (kOutputs) {
    const Columns read(stage.scales.read);
    Mma::template wait<1>(y);
    each_element([&](int j, int i) { y.at[j][i] *= read(j, i); });
  }
  Mma::template wait<0>(u);
  if constexpr (kOutputs) {
    FragmentA corrected = to_fragment<T>(u);
    fence_registers(corrected.at);
    fence_registers(y.at);
    Mma::fence();
    Mma::template gemm<OperandB::kLowerTransposed>(y, corrected, stage.M, true);
    Mma::commit();
  }

  each_element([&](int j, int i) { u.at[j][i] *= to_end(j, i); });
  operand = to_fragment<T>(u);
  fence_registers(operand.at);
#pragma unroll
  for (Accumulator& panel : S) fence_registers(panel.at);
  Mma::fence();
#pragma unroll
  for (int p = 0; p < kPanels; ++p) {
    Mma::template gemm<OperandB::kPlain>(S[p], operand, stage.k[p], true);
  }
  Mma::commit();

  if constexpr (kOutputs) {
    Mma::template wait<1>(y);
    const FragmentA output = to_fragment<T>(y);
#pragma unroll
    for (int j = 0; j < 4; ++j) Mma::template store<true>(stage.v, j, warp, output.at[j]);
  }
#pragma unroll
  for (Accumulator& panel : S) Mma::template wait<0>(panel);
}

template <class T, bool kWgmma, int kParts>
__device__ __forceinline__ void consume(const GatedDeltaRule& op, const ChunkedPlan& plan,
                                        const ScanJob& job) {
  using Mma = TileMma<T, kWgmma>;
  Accumulator S[kPanels] = {};
  if (const float* before = op.state.before(op.sequences, job.sequence)) {
    if (plan.initial_states) before = plan.initial_states + job.sequence * op.state.row_size;
    each_state_pair(S, op, job, [&](float* pair, int64_t at) {
      const float2 stored = *reinterpret_cast<const float2*>(before + at);
      pair[0] = stored.x, pair[1] = stored.y;
    });
  }
  StageRing ring(plan.stages);
  const auto run = [&](int chunks, auto with_outputs) {
    for (; chunks > 0; --chunks, ring.advance()) {
      wait_for<kWgmma>(ring.full(), ring.parity());
      Mma::fence_shared();
      advance<T, Mma, kParts, decltype(with_outputs)::value>(S, ring.stage());
      __syncwarp();
      if (threadIdx.x % 32 == 0) mbarrier_arrive(ring.empty());
    }
  };
  run(job.first_output, std::false_type());
  run(job.chunks - job.first_output, std::true_type());
  if (!job.is_last) return;
  float* after = op.state.after(op.sequences, job.sequence);
  each_state_pair(S, op, job, [&](const float* pair, int64_t at) {
    *reinterpret_cast<float2*>(after + at) = {pair[0], pair[1]};
  });
}

// There is a block for each sequence, head, slice of 64 rows and split.
__device__ __forceinline__ ScanJob find_job(const GatedDeltaRule& op, const ChunkedPlan& plan) {
  const unsigned split = blockIdx.x % plan.splits, slice = blockIdx.x / plan.splits;
  const unsigned head = slice / plan.slices, heads = op.heads;
  // The shuffle proves to ptxas that the lanes agree. Without that, it would serialise wgmma.
  const int length = __shfl_sync(kFullMask, op.sequences.length(head / heads), 0);
  const int chunks = length < kShortestPrefill ? 0 : (length + kChunk - 1) / kChunk;
  const auto bound = [&](unsigned i) {
    return i < plan.splits ? min(chunks, __float2int_rn(chunks * plan.bounds[i])) : chunks;
  };
  return {head / heads,
          static_cast<int>(head % heads),
          static_cast<int>(slice % plan.slices) * kTileSide,
          bound(split),
          bound(split + 1),
          bound(split + 1) == chunks};
}

template <class T, bool kWgmma, int kParts>
__global__ void __launch_bounds__(256, 1) delta_scan(const __grid_constant__ GatedDeltaRule op,
                                                     const __grid_constant__ ChunkedPlan plan) {
  if constexpr (!kWgmma || kCompilingForSm90) {
    const ScanJob job = find_job(op, plan);
    const bool is_consumer = __shfl_sync(kFullMask, threadIdx.x < 128, 0);
    if (job.first_output == job.chunks) return;
    if (threadIdx.x == 0) {
      for (StageRing ring(plan.stages); ring.parity() == 0; ring.advance()) {
        mbarrier_init(ring.full(), 128);
        mbarrier_init(ring.empty(), 4);
      }
    }
    __syncthreads();
    is_consumer ? consume<T, kWgmma, kParts>(op, plan, job) : produce<kWgmma>(op, plan, job);
  }
}

}  // namespace ssmrt::cuda::delta
