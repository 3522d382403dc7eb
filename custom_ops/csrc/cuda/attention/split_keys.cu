// Attention on few short sequences, where latency is the bound. A block owns 16 queries of one
// head, and has a warp for every 32 keys. A warp loads all that it needs straight into registers at
// once, and the block then merges the warps' results through shared memory.
#include <cfloat>

#include "cuda/arch/math.cuh"
#include "cuda/arch/mma_step.cuh"
#include "cuda/arch/warp_reduce.cuh"
#include "cuda/attention/panels.cuh"
#include "cuda/attention/short_sequences.h"

namespace ssmrt::cuda::attention {
namespace {

constexpr int kRows = 16, kKeys = 32;

// A warp's row has its sums, and then its largest score and its sum of weights.
SSMRT_INLINE constexpr int pitch_of(int width) { return width + 4; }

// Each thread finishes four columns of a row.
template <class T, int kWidth>
__device__ __forceinline__ void merge(const Problem& problem, T* y, int rows) {
  constexpr int kPitch = pitch_of(kWidth);
  const int warps = blockDim.x / 32, column = threadIdx.x % (kWidth / 4) * 4;
  if (column >= problem.value_dim) return;
#pragma unroll 1
  for (int row = threadIdx.x / (kWidth / 4); row < rows; row += blockDim.x / (kWidth / 4)) {
    const float* first = reinterpret_cast<float*>(shared_memory()) + row * kPitch;
    float most = -FLT_MAX, total = 0, sums[4] = {};
#pragma unroll 4
    for (int warp = 0; warp < warps; ++warp)
      most = fmaxf(most, first[warp * kRows * kPitch + kWidth]);
#pragma unroll 4
    for (int warp = 0; warp < warps; ++warp) {
      float part[4], statistics[2];
      load_floats(first + warp * kRows * kPitch + column, part);
      load_floats(first + warp * kRows * kPitch + kWidth, statistics);
      const float factor = approx_exp2(statistics[0] - most);
      total = fmaf(statistics[1], factor, total);
#pragma unroll
      for (int i = 0; i < 4; ++i) sums[i] = fmaf(part[i], factor, sums[i]);
    }
    const float scale = total == 0 ? 0.0f : approx_reciprocal(total);
#pragma unroll
    for (float& sum : sums) sum *= scale;
    store_floats(y + (row * problem.heads * problem.value_dim + column), sums);
  }
}

template <class T, int kWidth>
__global__ void __launch_bounds__(512, 1)
    split_keys(const __grid_constant__ Problem problem, FastDivmod tiles, FastDivmod heads) {
  constexpr int kSteps = kWidth / 32;
  pdl_launch_dependents();
  const int warp = threadIdx.x / 32, down = threadIdx.x % 32 / 4, across = threadIdx.x % 4;
  const int length = problem.queries.max_length, key_count = problem.max_keys;
  int sequence = blockIdx.x;
  const int top = tiles.divmod(sequence) * kRows, head = heads.divmod(sequence);
  const int64_t first_query = int64_t{sequence} * length;
  const int first_key = warp * kKeys + 2 * across;

  // Rows past the last repeat it. They get no weight, or are not stored.
  const T *q[2], *k[4], *v[4];
  const uint8_t* mask[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = min(top + down + 8 * half, length - 1);
    q[half] = problem.q.row<T>(first_query + row) + head * problem.head_dim + 8 * across;
    mask[half] = static_cast<const uint8_t*>(problem.mask.data) +
                 sequence * problem.mask.batch_stride + head * problem.mask.head_stride +
                 row * problem.mask.query_stride + first_key;
  }
#pragma unroll
  for (int j = 0; j < 4; ++j) {
    const int64_t key =
        int64_t{sequence} * key_count + min(warp * kKeys + 8 * j + down, key_count - 1);
    k[j] = problem.k.row<T>(key) + head * problem.head_dim + 8 * across;
    v[j] = problem.v.row<T>(key) + head * problem.value_dim + 8 * across;
  }
  T* y =
      static_cast<T*>(problem.y) + ((first_query + top) * problem.heads + head) * problem.value_dim;
  pdl_wait();

  Vector16<T> queries[kSteps][2] = {}, keys[kSteps][4] = {}, values[kSteps][4] = {};
  const auto load = [&](auto& vectors, const auto& rows, int size) {
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
#pragma unroll
      for (int j = 0; j < std::size(rows); ++j) {
        if (32 * step + 8 * across < size)
          vectors[step][j] = Vector16<T>::load(rows[j] + 32 * step);
      }
    }
  };
  load(queries, q, problem.head_dim);
  load(keys, k, problem.head_dim);
  load(values, v, problem.value_dim);
  // The scores start as minus infinity where they are hidden.
  float scores[1][4][4];
#pragma unroll
  for (int i = 0; i < 16; ++i) {
    scores[0][i / 4][i % 4] = i / 4 * 8 + i % 2 < key_count - first_key ? 0.0f : -INFINITY;
  }
  if (problem.mask.data) {
    uint8_t shown[16] = {};
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      if (i / 4 * 8 + i % 2 < key_count - first_key) shown[i] = mask[i % 4 / 2][i / 4 * 8 + i % 2];
    }
#pragma unroll
    for (int i = 0; i < 16; ++i) scores[0][i / 4][i % 4] = shown[i] ? 0.0f : -INFINITY;
  }

  float most[2] = {-FLT_MAX, -FLT_MAX}, total[2] = {};
#pragma unroll
  for (int step = 0; step < kSteps; ++step) mma_step<T>(scores, queries[step], keys[step]);
#pragma unroll
  for (int i = 0; i < 16; ++i) {
    float& score = scores[0][i / 4][i % 4];
    score *= problem.scale * kLog2E;
    most[i % 4 / 2] = fmaxf(most[i % 4 / 2], score);
  }
#pragma unroll
  for (int i = 0; i < 4; ++i)
    most[i % 2] = fmaxf(most[i % 2], __shfl_xor_sync(kFullMask, most[i % 2], 1 + i / 2));
#pragma unroll
  for (int i = 0; i < 16; ++i) {
    float& score = scores[0][i / 4][i % 4];
    score = approx_exp2(score - most[i % 4 / 2]);
    total[i % 4 / 2] += score;
  }
  uint32_t weights[2][4];
  downcast_weights<T>(weights, scores[0]);

  // Word i of the values becomes a block of B. A lane's sums are then eight columns in a row.
  float* own = reinterpret_cast<float*>(shared_memory()) + (warp * kRows + down) * pitch_of(kWidth);
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
    float sums[4][4] = {};
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const Vector16<T>* pair = &values[step][i / 4 * 2];
      mma<T>(sums[i % 4], weights[i / 4], movmatrix_trans(pair[0].words[i % 4]),
             movmatrix_trans(pair[1].words[i % 4]));
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float run[8];
#pragma unroll
      for (int c = 0; c < 8; ++c) run[c] = sums[c / 2][2 * half + c % 2];
      store_floats(own + 8 * half * pitch_of(kWidth) + 32 * step + 8 * across, run);
    }
  }
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const float statistics[] = {most[half], warp_sum(total[half], 4)};
    if (across == 0) store_floats(own + 8 * half * pitch_of(kWidth) + kWidth, statistics);
  }
  __syncthreads();
  merge<T, kWidth>(problem, y, min(kRows, length - top));
}

}  // namespace

void run_split_keys(const Problem& problem, const Context& context) {
  const int width = std::max(problem.head_dim, problem.value_dim) <= 32 ? 32 : 64;
  const int64_t tiles = ceil_div(problem.queries.max_length, kRows),
                warps = ceil_div(problem.max_keys, kKeys);
  with_16_bit_type(problem.type, [&](auto type) {
    using T = decltype(type);
    launch_pdl(width == 32 ? split_keys<T, 32> : split_keys<T, 64>,
               problem.queries.count * problem.heads * tiles, 32 * warps,
               warps * kRows * pitch_of(width) * sizeof(float), context, problem, FastDivmod(tiles),
               FastDivmod(problem.heads));
  });
}

}  // namespace ssmrt::cuda::attention
