// A block asks for all of one head's keys and values at once, and its warps then work through tiles
// of 16 queries on mma.sync with no barrier: each run of 64 keys has an mbarrier that says when it
// has arrived. A mask is kept as bits, and a run that it hides entirely is skipped. When there are
// too few tiles to fill the GPU, a block takes one tile and its warps split the keys.
#include "cuda/attention/resident_keys.h"

#include <cstdlib>

#include "cuda/arch/mbarrier.cuh"
#include "cuda/arch/mma_step.cuh"
#include "cuda/attention/panels.cuh"
#include "cuda/attention/softmax.cuh"

namespace ssmrt::cuda::attention {
namespace {

constexpr int kRun = 64, kMaxRuns = 16, kMaxWarps = 8;

struct Plan {
  FastDivmod parts, heads;  // a part is the tiles of one head that a block takes
  int tiles;                // in a part
  int splits;               // warps that share a tile
  int padded_keys;          // a multiple of 16
};

// A head's keys and values in shared memory, each swizzled for the way that it is read.
template <class T, int kWidth>
class ResidentKeys {
 public:
  static constexpr int kVectors = kWidth / 8, kRowBytes = 2 * kWidth;

  __device__ __forceinline__ ResidentKeys(int padded_keys, uint64_t* barriers)
      : count_(padded_keys), barriers_(shared_address(barriers)) {
    if (threadIdx.x < kMaxRuns) mbarrier_init(barriers_ + 8 * threadIdx.x, blockDim.x);
  }

  __device__ __forceinline__ void load(const Problem& problem, const QueryTile& tile) const {
    const int vector = threadIdx.x % kVectors, step = blockDim.x / kVectors;
    int key = threadIdx.x / kVectors;
    const T* k = problem.k.row<T>(tile.first_key + key) + tile.kv_head * problem.head_dim + 8 * vector;
    const T* v = problem.v.row<T>(tile.first_key + key) + tile.kv_head * problem.value_dim + 8 * vector;
    const uint32_t keys = shared_address(shared_memory()), values = keys + count_ * kRowBytes;
#pragma unroll 1
    for (int first = 0; first < count_; first += kRun) {
#pragma unroll 1
      for (; key < min(first + kRun, count_); key += step) {
        cp_async(keys + key_offset(key, vector), k, key < tile.key_count && 8 * vector < problem.head_dim);
        cp_async(values + value_offset(key, vector), v,
                 key < tile.key_count && 8 * vector < problem.value_dim);
        k += step * problem.k.stride;
        v += step * problem.v.stride;
      }
      cp_async_mbarrier_arrive(barriers_ + first / kRun * 8);
    }
    cp_async_commit();
  }

  __device__ __forceinline__ void wait(int key) const { mbarrier_poll(barriers_ + key / kRun * 8, 0); }

  template <int kBlocks>
  __device__ __forceinline__ void score(float (&scores)[1][kBlocks][4],
                                        const Vector16<T> (&queries)[kWidth / 32][2], int key) const {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int step = 0; step < kWidth / 32; ++step) {
      const char* first = shared_memory() + key * kRowBytes + key_offset(lane / 4, 4 * step + lane % 4);
      Vector16<T> keys[kBlocks];
#pragma unroll
      for (int j = 0; j < kBlocks; ++j) keys[j] = Vector16<T>::load(first + 8 * j * kRowBytes);
      mma_step<T>(scores, queries[step], keys);
    }
  }

  template <int kSteps>
  __device__ __forceinline__ void add_values(float (&sums)[kVectors][4],
                                             const uint32_t (&weights)[kSteps][4], int key) const {
    const int lane = threadIdx.x % 32;
    const uint32_t first = shared_address(shared_memory()) + (count_ + key) * kRowBytes;
#pragma unroll
    for (int k = 0; k < kSteps; ++k) {
#pragma unroll
      for (int j = 0; j < kVectors; j += 2) {
        uint32_t b[4];
        ldmatrix_trans(b, first + 16 * k * kRowBytes + value_offset(lane % 16, j + lane / 16));
        mma<T>(sums[j], weights[k], b[0], b[1]);
        mma<T>(sums[j + 1], weights[k], b[2], b[3]);
      }
    }
  }

 private:
  static __device__ __forceinline__ int key_offset(unsigned key, int vector) {
    return key * kRowBytes + 16 * (kWidth == 64 ? vector ^ (key % 2 * 4) : vector);
  }
  static __device__ __forceinline__ int value_offset(unsigned key, int vector) {
    return key * kRowBytes + 16 * (vector ^ (key * kVectors / 8 % kVectors));
  }

  int count_;
  uint32_t barriers_;
};

// The bytes of a mask that a block's queries read, as one bit each in shared memory.
class MaskBits {
 public:
  __device__ __forceinline__ MaskBits(const Problem& problem, const QueryTile& tile, char* memory)
      : words_(reinterpret_cast<uint32_t*>(memory)), stride_(problem.mask.query_stride) {
    const Attention::Broadcast& mask = problem.mask;
    if (!mask.data) return;
    const uint8_t* first = static_cast<const uint8_t*>(mask.data) + tile.sequence * mask.batch_stride +
                           tile.kv_head * mask.head_stride + tile.first_row * mask.query_stride;
    lead_ = reinterpret_cast<uintptr_t>(first) % 16;
    const int count = (tile.rows - 1) * stride_ + tile.key_count;
#pragma unroll 2
    for (int at = 16 * threadIdx.x - lead_; at < count; at += 16 * blockDim.x) {
      uint32_t bits = 0;
      if (at >= 0 && at + 16 <= count) {
        const auto bytes = Vector<float, 4>::load(first + at);
#pragma unroll
        for (int i = 0; i < 4; ++i) bits |= __vsetne4(bytes.words[i], 0) * 0x01020408 >> 24 << 4 * i;
      } else {
#pragma unroll
        for (int i = 0; i < 16; ++i) bits |= (at + i >= 0 && at + i < count && first[at + i]) << i;
      }
      reinterpret_cast<uint16_t*>(memory)[(at + lead_) / 16] = bits;
    }
    __syncthreads();
  }

  // For 64 keys from `key` on. Bits past the last key mean nothing.
  __device__ __forceinline__ uint64_t of(int row, int key) const {
    const unsigned at = lead_ + row * stride_ + key;
    const uint32_t* words = words_ + at / 32;
    return __funnelshift_r(words[0], words[1], at) |
           uint64_t{__funnelshift_r(words[1], words[2], at)} << 32;
  }

 private:
  const uint32_t* words_;
  int stride_, lead_ = 0;
};

// Transposes 4 x 4 words among the four lanes that share a row.
__device__ __forceinline__ void transpose_in_quad(uint32_t (&words)[4]) {
#pragma unroll
  for (int distance = 1; distance < 4; distance *= 2) {
    const bool upper = threadIdx.x & distance;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (i & distance) continue;
      const uint32_t given = __shfl_xor_sync(kFullMask, upper ? words[i] : words[i + distance], distance);
      words[i] = upper ? given : words[i];
      words[i + distance] = upper ? words[i + distance] : given;
    }
  }
}

template <class T, int kBlocks>
__device__ __forceinline__ void store_rows(const float (&sums)[kBlocks][4], const Problem& problem,
                                           const QueryTile& tile, int first_row) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = first_row + threadIdx.x % 32 / 4 + 8 * half;
    T* to = static_cast<T*>(problem.y) + tile.y_offset(problem, row);
#pragma unroll
    for (int j = 0; j < kBlocks; j += 4) {
      Vector16<T> vector;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        vector.words[i] = pack<T>(sums[j + i][2 * half], sums[j + i][2 * half + 1]);
      }
      transpose_in_quad(vector.words);
      const int column = 8 * (j + threadIdx.x % 4);
      if (row < tile.rows && column < problem.value_dim) vector.store(to + column);
    }
  }
}

template <class T, int kWidth>
__global__ void __launch_bounds__(32 * kMaxWarps, kWidth == 32 ? 3 : 2)
    resident_keys(const __grid_constant__ Problem problem, const __grid_constant__ Plan plan) {
  __shared__ uint64_t barriers[kMaxRuns];
  pdl_launch_dependents();
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const int length = problem.queries.max_length, key_count = problem.max_keys;
  int sequence = blockIdx.x;
  const int first_query = plan.parts.divmod(sequence) * plan.tiles * 16;
  const int head = plan.heads.divmod(sequence);
  const QueryTile tile{sequence,    int64_t{sequence} * length, int64_t{sequence} * key_count, head,
                       first_query, min(length - first_query, 16 * plan.tiles), key_count, 0,
                       {0, key_count}, 1};
  const ResidentKeys<T, kWidth> keys(plan.padded_keys, barriers);
  const bool is_split = plan.splits > 1;
  int row = is_split ? 0 : 16 * warp;
  Vector16<T> queries[kWidth / 32][2];
  const auto load_queries = [&](int first_row) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const T* from = problem.q.row<T>(0) + tile.q_offset(problem, first_row + lane / 4 + 8 * half);
#pragma unroll
      for (int step = 0; step < kWidth / 32; ++step) {
        const int column = 32 * step + 8 * (lane % 4);
        queries[step][half] = {};
        if (column < problem.head_dim) queries[step][half] = Vector16<T>::load(from + column);
      }
    }
  };
  __syncthreads();
  pdl_wait();
  load_queries(row);
  keys.load(problem, tile);
  const MaskBits mask(problem, tile, shared_memory() + 4 * kWidth * plan.padded_keys);

#pragma unroll 1
  while (row < tile.rows) {
    OnlineSoftmax softmax(problem, tile, row);
    float sums[kWidth / 8][4] = {};
    const auto attend = [&](auto blocks, int key) {
      constexpr int kBlocks = decltype(blocks)::value;
      constexpr uint64_t kAll = ~uint64_t{0} >> (64 - 8 * kBlocks);
      uint64_t shown[2] = {kAll, kAll};
      if (problem.mask.data) {
        for (int half = 0; half < 2; ++half) {
          shown[half] &= mask.of(min(row + lane / 4 + 8 * half, tile.rows - 1), key);
        }
        if (!__any_sync(kFullMask, (shown[0] | shown[1]) != 0)) return;
      }
      float scores[1][kBlocks][4] = {};
      keys.score(scores, queries, key);
      if (problem.mask.data && !__all_sync(kFullMask, (shown[0] & shown[1]) == kAll)) {
#pragma unroll
        for (int i = 0; i < 4 * kBlocks; ++i) {
          const uint64_t own = shown[i % 4 / 2] >> 2 * (lane % 4);
          if (!(own >> (i / 4 * 8 + i % 2) & 1)) scores[0][i / 4][i % 4] = -INFINITY;
        }
      }
      softmax.update_unmasked(problem.scale, key, scores[0]);
      softmax.rescale(sums);
      uint32_t weights[kBlocks / 2][4];
      downcast_weights<T>(weights, scores[0]);
      keys.add_values(sums, weights, key);
    };
#pragma unroll 1
    for (int key = is_split ? kRun * warp : 0; key < key_count; key += kRun * plan.splits) {
      keys.wait(key);
      if (key + kRun <= plan.padded_keys) {
        attend(std::integral_constant<int, kRun / 8>(), key);
        continue;
      }
#pragma unroll 1
      for (int rest = key; rest < key_count; rest += 16) attend(std::integral_constant<int, 2>(), rest);
    }
    const int next_row = row + blockDim.x / 2;
    if (is_split) {
      cp_async_wait();
      __syncthreads();
      if (!softmax.merge_warps(sums, reinterpret_cast<float4*>(shared_memory()), plan.splits)) return;
    } else if (next_row < tile.rows) {
      load_queries(next_row);
    }
    softmax.normalize(sums);
    store_rows<T>(sums, problem, tile, row);
    row = next_row;
  }
  cp_async_wait();
}

struct Launch {
  Plan plan;
  int width, warps;
  int64_t blocks, shared_bytes;
};

Launch plan_launch(const Problem& problem, const Device& device) {
  const int64_t units = problem.queries.count * problem.heads;
  const int64_t tiles = ceil_div(problem.queries.max_length, 16);
  const int width = std::max(problem.head_dim, problem.value_dim) <= 32 ? 32 : 64;
  const int padded_keys = round_up(problem.max_keys, 16);
  int splits = units * tiles <= 2 * device.sm_count
                   ? std::min<int>(ceil_div(padded_keys, kRun), kMaxWarps)
                   : 1;
  if (getenv("AT_W")) splits = 1;
  // Every part reads the keys again, so there are only as many as fill the GPU.
  int64_t wanted = std::max(ceil_div(2 * device.sm_count, units), ceil_div(tiles, 16));
  if (getenv("AT_P")) wanted = atoi(getenv("AT_P"));
  const int in_part = splits > 1 ? 1 : std::max(ceil_div(tiles, wanted), std::min<int64_t>(tiles, 4));
  const int64_t parts = ceil_div(tiles, in_part);
  const int most = getenv("AT_W") ? atoi(getenv("AT_W")) : 5;
  const int warps = splits > 1 ? splits : ceil_div(in_part, ceil_div(in_part, most));
  const int64_t mask_bits =
      problem.mask.data ? (16 * in_part - 1) * problem.mask.query_stride + padded_keys + 256 : 0;
  const int64_t merging = splits > 1 ? splits * 32 * (width / 8 + 1) * sizeof(float4) : 0;
  return {{FastDivmod(parts), FastDivmod(problem.heads), in_part, splits, padded_keys},
          width,
          warps,
          units * parts,
          std::max(4 * width * padded_keys + mask_bits / 8, merging)};
}

}  // namespace

std::optional<Declined> resident_keys_declines(const Problem& problem, const Context& context) {
  const Attention::Broadcast& mask = problem.mask;
  if (problem.block_table || problem.queries.offsets || problem.causal || problem.window ||
      problem.bias.data || problem.heads != problem.kv_heads || !(problem.scale > 0) ||
      (mask.data && mask.key_stride != 1)) {
    return Declined::kOption;
  }
  if (problem.max_keys == 0) return Declined::kTooSmall;
  if (std::max(problem.head_dim, problem.value_dim) > 64 || problem.max_keys > kRun * kMaxRuns ||
      plan_launch(problem, context.device()).shared_bytes > context.device().shared_memory - 1024) {
    return Declined::kTooLarge;
  }
  return std::nullopt;
}

void run_resident_keys(const Problem& problem, const Context& context) {
  const Launch launch = plan_launch(problem, context.device());
  with_16_bit_type(problem.type, [&](auto type) {
    using T = decltype(type);
    launch_pdl(launch.width == 32 ? resident_keys<T, 32> : resident_keys<T, 64>, launch.blocks,
               32 * launch.warps, launch.shared_bytes, context, problem, launch.plan);
  });
}

}  // namespace ssmrt::cuda::attention
