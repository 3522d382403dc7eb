// Attention on many short sequences, on wgmma. A block is one warpgroup. It loads all of one head's
// keys and values into shared memory, and then works through tiles of 64 queries with no barrier.
// The softmax bounds it, and the several blocks on an SM overlap that with each other's MMAs and
// loads. Keys are padded only to a multiple of 32, and a mask is kept as bits.
#include "cuda/arch/mma_step.cuh"
#include "cuda/attention/panels.cuh"
#include "cuda/attention/short_sequences.h"
#include "cuda/attention/softmax.cuh"

namespace ssmrt::cuda::attention {
namespace {

constexpr int kRows = 64, kKeyStep = 32;

struct Plan {
  FastDivmod parts, heads;  // a part is the tiles of one head that a block takes
  int tiles;                // in a part
  int padded_keys;
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

constexpr int kRun = 128;  // the keys of one step of the softmax

// The bytes of a mask that a block's queries read, as one bit each in shared memory.
class MaskBits {
 public:
  __device__ __forceinline__ MaskBits(const Problem& problem, const QueryTile& tile, char* memory)
      : words_(reinterpret_cast<uint32_t*>(memory)), stride_(problem.mask.query_stride) {
    const Attention::Broadcast& mask = problem.mask;
    if (!mask.data) return;
    const uint8_t* first = static_cast<const uint8_t*>(mask.data) +
                           tile.sequence * mask.batch_stride + tile.kv_head * mask.head_stride +
                           tile.first_row * mask.query_stride;
    lead_ = reinterpret_cast<uintptr_t>(first) % 16;
    const int count = (tile.rows - 1) * stride_ + tile.key_count;
    // The first and the last 16 bytes may lie partly outside the mask, so they go byte by byte.
    const int last = (lead_ + count - 1) / 16;
    uint16_t* bits = reinterpret_cast<uint16_t*>(memory);
    const int edge = threadIdx.x / 16 % 2 * last, at = 16 * edge + threadIdx.x % 16 - lead_;
    const bool is_shown = at >= 0 && at < count && first[at];
#pragma unroll 1
    for (int start = 1 + threadIdx.x; start < last; start += 128 * kAhead) {
      Vector<float, 4> bytes[kAhead];
#pragma unroll
      for (int j = 0; j < kAhead; ++j) {
        bytes[j] = Vector<float, 4>::load(first - lead_ + 16 * min(start + 128 * j, last - 1));
      }
#pragma unroll
      for (int j = 0; j < kAhead; ++j) {
        uint32_t all = 0;
#pragma unroll
        for (int i = 0; i < 4; ++i)
          all |= __vsetne4(bytes[j].words[i], 0) * 0x01020408 >> 24 << 4 * i;
        if (start + 128 * j < last) bits[start + 128 * j] = all;
      }
    }
    const uint32_t edges = __ballot_sync(kFullMask, is_shown);
    if (threadIdx.x == 0) bits[last] = edges >> 16, bits[0] = edges;
  }

  // Sets the hidden scores of this thread's two rows to minus infinity, for the keys from `key` on.
  template <int kBlocks>
  __device__ __forceinline__ void apply(float (&scores)[kBlocks][4], const int (&rows)[2],
                                        int key) const {
#pragma unroll
    for (int first = 0; first < kBlocks; first += 4) {
      uint32_t shown[2];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const unsigned at = lead_ + rows[half] * stride_ + key;
        const uint32_t* words = words_ + at / 32 + first / 4;
        shown[half] = __funnelshift_r(words[0], words[1], at);
      }
      if (__all_sync(kFullMask, (shown[0] & shown[1]) == ~0u)) continue;
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        const uint32_t own = shown[i % 4 / 2] >> 2 * (threadIdx.x % 4);
        if (!(own & 1u << (i / 4 * 8 + i % 2))) scores[first + i / 4][i % 4] = -INFINITY;
      }
    }
  }

 private:
  static constexpr int kAhead = 8;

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
      const uint32_t given =
          __shfl_xor_sync(kFullMask, upper ? words[i] : words[i + distance], distance);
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

// Starts copying the keys and the values from `first` to `end`, as swizzled rows of 128 bytes.
template <class T, int kWidth>
__device__ __forceinline__ void load_keys(const Problem& problem, const QueryTile& tile,
                                          int padded_keys, int first, int end) {
  constexpr int kLanes = kWidth / 8, kPass = 128 / kLanes;
  const int vector = threadIdx.x % kLanes, own = first + threadIdx.x / kLanes;
  const T* k =
      problem.k.row<T>(tile.first_key + own) + tile.kv_head * problem.head_dim + 8 * vector;
  const T* v =
      problem.v.row<T>(tile.first_key + own) + tile.kv_head * problem.value_dim + 8 * vector;
  uint32_t to = shared_address(shared_memory()) + swizzle_offset(own, vector);
#pragma unroll 2
  for (int key = own; key < end; key += kPass, to += kPass * 128) {
    cp_async(to, k, key < tile.key_count && 8 * vector < problem.head_dim);
    cp_async(to + padded_keys * 128, v, key < tile.key_count && 8 * vector < problem.value_dim);
    k += kPass * problem.k.stride;
    v += kPass * problem.v.stride;
  }
  cp_async_commit();
}

template <class T, int kSteps>
__device__ __forceinline__ void load_query_fragments(uint32_t (&queries)[kSteps][4],
                                                     const Problem& problem, const QueryTile& tile,
                                                     int first_row) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const T* row =
        problem.q.row<T>(0) + tile.q_offset(problem, first_row + threadIdx.x % 32 / 4 + 8 * half);
#pragma unroll
    for (int j = 0; j < 2 * kSteps; ++j) {
      const auto* pairs = reinterpret_cast<const uint32_t*>(row) + threadIdx.x % 4;
      queries[j / 2][j % 2 * 2 + half] = 8 * j < problem.head_dim ? pairs[4 * j] : 0;
    }
  }
}

#endif

template <class T, int kWidth>
__global__ void __launch_bounds__(128, 3)
    resident_keys_sm90(const __grid_constant__ Problem problem, const __grid_constant__ Plan plan) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  pdl_launch_dependents();
  const int length = problem.queries.max_length, key_count = problem.max_keys;
  int sequence = blockIdx.x;
  const int first_query = plan.parts.divmod(sequence) * plan.tiles * kRows;
  const int head = plan.heads.divmod(sequence), own_rows = threadIdx.x / 32 * 16;
  const QueryTile tile{sequence,
                       int64_t{sequence} * length,
                       int64_t{sequence} * key_count,
                       head,
                       first_query,
                       min(length - first_query, kRows * plan.tiles),
                       key_count,
                       0,
                       {0, key_count},
                       1};
  const uint32_t keys = shared_address(shared_memory()), values = keys + plan.padded_keys * 128;
  uint32_t queries[kWidth / 16][4];
  pdl_wait();
  load_keys<T, kWidth>(problem, tile, plan.padded_keys, 0, min(plan.padded_keys, kRun));
  load_query_fragments<T>(queries, problem, tile, own_rows);
  load_keys<T, kWidth>(problem, tile, plan.padded_keys, kRun, plan.padded_keys);
  const MaskBits mask(problem, tile, shared_memory() + 256 * plan.padded_keys);

#pragma unroll 1
  for (int top = 0; top < tile.rows; top += kRows) {
    const int row = top + own_rows + threadIdx.x % 32 / 4;
    OnlineSoftmax softmax(problem, tile, top + own_rows);
    float sums[kWidth / 8][4] = {};
    const auto attend = [&](auto count, int key) {
      constexpr int kKeys = decltype(count)::value;
      float scores[kKeys / 8][4];
      fence_registers(queries);
      fence_registers(scores);
      wgmma_fence();
#pragma unroll
      for (int k = 0; k < kWidth / 16; ++k) {
        wgmma<T, false>(scores, queries[k], wgmma_descriptor<1024>(keys + key * 128, 32 * k),
                        k > 0);
      }
      wgmma_commit();
      wgmma_wait<0>();
      fence_registers(scores);
      fence_registers(queries);
      if (key + kKeys == plan.padded_keys && top + kRows < tile.rows) {
        load_query_fragments<T>(queries, problem, tile, top + kRows + own_rows);
      }
      if (problem.mask.data)
        mask.apply(scores, {min(row, tile.rows - 1), min(row + 8, tile.rows - 1)}, key);
      softmax.update_unmasked(problem.scale, key, scores);
      if (key > 0) softmax.rescale(sums);
      uint32_t weights[kKeys / 16][4];
      downcast_weights<T>(weights, scores);
      fence_registers(weights);
      fence_registers(sums);
      wgmma_fence();
#pragma unroll
      for (int k = 0; k < kKeys / 16; ++k) {
        wgmma<T, true>(sums, weights[k], wgmma_descriptor<1024>(values + key * 128, 2048 * k),
                       true);
      }
      wgmma_commit();
      wgmma_wait<0>();
      fence_registers(sums);
      fence_registers(weights);
    };
#pragma unroll 1
    for (int key = 0; key < plan.padded_keys; key += kRun) {
      if (top == 0 && key <= kRun) {
        key == 0 ? cp_async_wait<1>() : cp_async_wait<0>();
        fence_proxy_async();
        __syncthreads();
      }
      const int left = plan.padded_keys - key;
      if (left >= 128) {
        attend(std::integral_constant<int, 128>(), key);
      } else if (left == 96) {
        attend(std::integral_constant<int, 96>(), key);
      } else {
#pragma unroll 1
        for (int rest = key; rest < plan.padded_keys; rest += 32)
          attend(std::integral_constant<int, 32>(), rest);
      }
    }
    softmax.normalize(sums);
    store_rows<T>(sums, problem, tile, top + own_rows);
  }
#endif
}

}  // namespace

void run_resident_keys_sm90(const Problem& problem, const Context& context) {
  const int64_t units = problem.queries.count * problem.heads;
  const int64_t tiles = ceil_div(problem.queries.max_length, kRows);
  const int padded_keys = round_up(problem.max_keys, kKeyStep);
  // Every part reads the keys again, so there are only as many as fill the GPU.
  const int64_t wanted =
      std::max(ceil_div(5 * context.device().sm_count / 2, units), ceil_div(tiles, 8));
  const int in_part = ceil_div(tiles, wanted);
  const int64_t parts = ceil_div(tiles, in_part);
  const int64_t mask_bits =
      problem.mask.data ? (kRows * in_part - 1) * problem.mask.query_stride + padded_keys + 256 : 0;
  const bool is_narrow = std::max(problem.head_dim, problem.value_dim) <= 32;
  with_16_bit_type(problem.type, [&](auto type) {
    using T = decltype(type);
    launch_pdl(is_narrow ? resident_keys_sm90<T, 32> : resident_keys_sm90<T, 64>, units * parts,
               128, 256 * padded_keys + mask_bits / 8, context, problem,
               Plan{FastDivmod(parts), FastDivmod(problem.heads), in_part, padded_keys});
  });
}

}  // namespace ssmrt::cuda::attention
