// The fused Mamba-2 and Mamba-3 scan on tensor cores, for fp16 and bf16.
//
// A block of four warps owns 64 channels of one head and walks a segment in chunks of 64 rows. The
// state S (channels x d_state) stays in its accumulators throughout; x, B and C pass through shared
// memory once, one chunk ahead. Everything is transposed, so that S is a left operand and never has
// to leave the registers:
//
//   M    = (C B^T) . (the decay and weight between two rows)       lower triangular
//   Y^T  = (S C^T) diag(entering) + X^T M^T + D X^T
//   S   <- decay S + X^T diag(leaving) B
//
// Two blocks share a multiprocessor, so that one's products overlap the other's arithmetic.
#pragma once

#include "cuda/chunk_rotation.cuh"
#include "cuda/chunk_state.cuh"

namespace ssmrt::cuda {

template <class T, int kSlabs>
struct ChunkMemory {
  ChunkTiles<kSlabs> tiles[2];
  char mix[kTileBytes];  // M
  ChunkWeights weights[2];
  RotationMemory<T> rotation;
  ChunkSteps steps;
};

// With kOutputs false this is the first pass, which only carries the state through a segment.
template <class Op, class T, int kSlabs, bool kHopper, bool kOutputs>
class ChunkedScan {
 public:
  ChunkState<kSlabs> state;
  float log2_decay = 0;  // over the whole segment

  __device__ __forceinline__ ChunkedScan(const Op& op, const ChunkWork& work)
      : op_(op),
        work_(work),
        memory_(*reinterpret_cast<ChunkMemory<T, kSlabs>*>(shared_memory())),
        mover_(op, work),
        weigher_(op, work, memory_.steps),
        rotator_(op, work, memory_.rotation) {
    mover_.template fetch<kOutputs>(0, memory_.tiles[0]);
    mover_.template warm_cache<kOutputs>(tokens_per_chunk());
    weigher_.fetch(0);
    if constexpr (kIsMamba3<Op>) rotator_.fetch(0);
    load_factors();
  }

  __device__ __forceinline__ float* angles() { return memory_.rotation.angle; }

  __device__ __forceinline__ void run() {
    const int tokens = tokens_per_chunk();
    weigher_.store_steps(0);
    if constexpr (kIsMamba3<Op>) __syncthreads();
    if (weighs()) weigher_.weigh(memory_.weights[0]);
    if constexpr (kOutputs) {
      for (int across = threadIdx.x / 32 + 1; across < 4; ++across) {
        Products::template store<false>(memory_.mix, threadIdx.x / 32, across, {0, 0, 0, 0});
      }
    }
    for (int at = 0;; at += tokens, stage_ ^= 1) {
      wait_copies();
      if constexpr (!kIsMamba3<Op>) Products::publish();
      __syncthreads();
      stage_ = __shfl_sync(kWholeWarp, stage_, 0);  // lets addresses stay in uniform registers
      if (kOutputs && at > 0) mover_.write(at - tokens, memory_.tiles[stage_ ^ 1].x);
      if (at >= work_.length) return;
      if (at + tokens < work_.length) {
        mover_.template fetch<kOutputs>(at + tokens, memory_.tiles[stage_ ^ 1]);
        mover_.template warm_cache<kOutputs>(at + 2 * tokens);
      }
      weigher_.fetch(at + tokens);
      if constexpr (kIsMamba3<Op>) {
        rotator_.template rotate<kOutputs>(at, weights(), tiles());
        weigher_.store_steps(at + tokens);
        Products::publish();
        __syncthreads();
      }
      if constexpr (kOutputs) {
        scan_chunk(at);
      } else {
        log2_decay += weights().position[kChunkRows - 1];
        decay_state();
        add_to_state(load_x());
        weigh_next(at);
        if constexpr (kIsMamba3<Op>) rotator_.fetch(at + tokens);
        wait_for_state();
      }
    }
  }

  // The three states that Mamba-3 carries besides S, after run().
  __device__ __forceinline__ void store_carried(int64_t sequence) {
    const int n = threadIdx.x, head = work_.head;
    const int row = ((work_.length - 1) << rank_shift_of(op_)) % kChunkRows;
    if (n < op_.pairs) {
      op_.angle_state.after(op_.sequences, sequence)[head * op_.pairs + n] = angles()[n];
    }
    if (n < op_.head_dim) {
      const int64_t column = head * op_.head_dim + n;
      op_.x_state.after(op_.sequences, sequence)[column] =
          to_float(op_.x.template row<T>(work_.first + work_.length - 1)[column]);
    }
    float* keys = op_.k_state.after(op_.sequences, sequence);
    for (int rank = 0; rank < op_.rank && n < op_.d_state; ++rank) {
      const char* piece =
          memory_.tiles[stage_ ^ 1].B[n / kTileSide] + piece_offset(row + rank, n / 8 % 8);
      keys[(rank * op_.heads + head) * op_.d_state + n] =
          to_float(reinterpret_cast<const T*>(piece)[n % 8]);
    }
  }

 private:
  using Products = Tiles<T, kHopper>;

  struct NoRotator {
    __device__ NoRotator(const Op&, const ChunkWork&, RotationMemory<T>&) {}
  };

  // Warp 0 has the smallest share of the triangle M.
  static __device__ __forceinline__ bool weighs() { return threadIdx.x < 32; }
  __device__ __forceinline__ int tokens_per_chunk() const {
    return kChunkRows >> rank_shift_of(op_);
  }
  __device__ __forceinline__ ChunkTiles<kSlabs>& tiles() { return memory_.tiles[stage_]; }
  __device__ __forceinline__ const ChunkWeights& weights() { return memory_.weights[stage_]; }

  // Of a weight for each row of the chunk, the two that meet this thread's sums at[j].
  static __device__ __forceinline__ float2 columns(const float* weights, int j) {
    return reinterpret_cast<const float2*>(weights)[4 * j + threadIdx.x % 4];
  }

  __device__ __forceinline__ void load_factors() {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int p = min(work_.channel + state.channel(half), static_cast<int>(op_.head_dim) - 1);
      skip_[half] = skip_of(op_, work_.head, p);
      if constexpr (kIsMamba3<Op>) {
#pragma unroll
        for (int e = 0; e < 2; ++e) {
          const int rank = (2 * threadIdx.x + e) & ((1 << rank_shift_of(op_)) - 1);
          mimo_x_[half][e] =
              rank < op_.rank ? mimo_factor(op_, op_.mimo_x, work_.head, rank, p) : 0;
        }
      }
    }
  }

  __device__ __forceinline__ void scan_chunk(int at) {
    // Only up to a state of 128 are there registers for two products in flight.
    constexpr bool kOverlapped = kSlabs <= 2;
    TileSums scores, y;
    wait_for_state();  // it is there, but ptxas serialises every product unless told so again
    Products::begin();
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      Products::multiply_lower(scores, tiles().C[slab], tiles().B[slab], slab > 0);
    }
    Products::commit();
    if constexpr (!kOverlapped) {
      Products::template wait<0>(scores);
      store_mix(scores);
    }
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      const TileOperand entering = to_operand<T>(state.slabs[slab]);
      Products::begin();
      Products::template multiply<Right::kTransposed>(y, entering, tiles().C[slab], slab > 0);
      if (!kOverlapped || slab + 1 == kSlabs) Products::commit();
      if constexpr (!kOverlapped) Products::template wait<0>(y);
    }
    decay_state();
    if constexpr (kOverlapped) {
      // Waits for nothing, but keeps the decay here, where the warp would stand idle.
#pragma unroll
      for (TileSums& slab : state.slabs) Products::template wait<3>(slab);
      Products::template wait<1>(scores);
      store_mix(scores);
    }
    const TileOperand x = load_x();
    add_to_state(x);
    weigh_next(at);
    Products::template wait<1>(y);
    decay_and_skip(y, x);
    Products::publish();
    mover_.fetch_gate(at);
    if constexpr (kIsMamba3<Op>) rotator_.fetch(at + tokens_per_chunk());
    __syncthreads();

    Products::begin();
    Products::template multiply<Right::kLowerTransposed>(y, x, memory_.mix, true);
    Products::commit();
    wait_for_state();
    Products::template wait<0>(y);
    const TileOperand output = to_operand<T>(y);
#pragma unroll
    for (int k = 0; k < 4; ++k) {
      Products::template store<true>(tiles().x, k, threadIdx.x / 32, output.at[k]);
    }
  }

  __device__ __forceinline__ TileOperand load_x() {
    TileOperand x = load_transposed(tiles().x);
    if constexpr (kIsMamba3<Op>) {
      if (op_.mimo_x) {
#pragma unroll
        for (int i = 0; i < 16; ++i) {
          const float2 pair = unpack<T>(x.at[i / 4][i % 4]);
          x.at[i / 4][i % 4] = pack<T>(pair.x * mimo_x_[i % 2][0], pair.y * mimo_x_[i % 2][1]);
        }
      }
    }
    return x;
  }

  __device__ __forceinline__ void decay_state() { state.scale(weights().entering[kChunkRows - 1]); }

  __device__ __forceinline__ void add_to_state(const TileOperand& x) {
    TileOperand weighted;
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const float2 pair = unpack<T>(x.at[i / 4][i % 4]), by = columns(weights().leaving, i / 2);
      weighted.at[i / 4][i % 4] = pack<T>(pair.x * by.x, pair.y * by.y);
    }
    Products::begin();
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      Products::template multiply<Right::kPlain>(state.slabs[slab], weighted, tiles().B[slab],
                                                 true);
    }
    Products::commit();
  }

  __device__ __forceinline__ void wait_for_state() {
#pragma unroll
    for (TileSums& slab : state.slabs) Products::template wait<0>(slab);
  }

  __device__ __forceinline__ void weigh_next(int at) {
    if (!weighs()) return;
    if constexpr (!kIsMamba3<Op>) weigher_.store_steps(at + tokens_per_chunk());
    weigher_.weigh(memory_.weights[stage_ ^ 1]);
  }

  // This warp's 16 rows of M, up to the diagonal. The rest stays zero.
  __device__ __forceinline__ void store_mix(const TileSums& scores) {
    const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, shift = rank_shift_of(op_);
    const float position[2] = {weights().position[state.channel(0)],
                               weights().position[state.channel(1)]};
    const auto store_block = [&](int across, bool diagonal) {
      uint32_t block[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int j = 2 * across + i / 2, half = i % 2;
        const float2 from = columns(weights().position, j), later = columns(weights().later, j);
        float2 by = make_float2(approx_exp2(position[half] - from.x) * later.x,
                                approx_exp2(position[half] - from.y) * later.y);
        if (diagonal && i == 2) {
          by = make_float2(0, 0);
        } else if (diagonal && i != 1) {
          // Chosen rather than multiplied by zero: above the diagonal the exponential overflows.
          const float2 own = kIsMamba3<Op> ? columns(weights().own, j) : later;
          const int reader = lane / 4 >> shift, left = 2 * (lane % 4) >> shift;
          const int right = (2 * (lane % 4) + 1) >> shift;
          by.x = left < reader ? by.x : left == reader ? own.x : 0.0f;
          by.y = right < reader ? by.y : right == reader ? own.y : 0.0f;
        }
        block[i] = pack<T>(scores.at[j][2 * half] * by.x, scores.at[j][2 * half + 1] * by.y);
      }
      Products::template store<false>(memory_.mix, warp, across, block);
    };
#pragma unroll
    for (int across = 0; across < 4; ++across) {
      if (across < 3 && across < warp) {
        store_block(across, false);
      } else if (across == warp) {
        store_block(across, true);
      }
    }
  }

  __device__ __forceinline__ void decay_and_skip(TileSums& y, const TileOperand& x) {
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const float2 pair = unpack<T>(x.at[i / 4][i % 4]), by = columns(weights().entering, i / 2);
      float* sums = &y.at[i / 2][2 * (i % 2)];
      sums[0] = fmaf(sums[0], by.x, skip_[i % 2] * pair.x);
      sums[1] = fmaf(sums[1], by.y, skip_[i % 2] * pair.y);
    }
  }

  const Op& op_;
  const ChunkWork& work_;
  ChunkMemory<T, kSlabs>& memory_;
  ChunkMover<Op, T, kSlabs> mover_;
  ChunkWeigher<Op, T> weigher_;
  std::conditional_t<kIsMamba3<Op>, ChunkRotator<T>, NoRotator> rotator_;
  float skip_[2], mimo_x_[2][2];
  int stage_ = 0;
};

}  // namespace ssmrt::cuda
