// GEMMs of two computed tensors with any strides. A block of four warps owns 64 x 64 of y. Each
// step's operands pass through registers, which load the next step meanwhile, into shared memory,
// where their rows run along K whatever their layout was.
#include "cuda/arch/fast_divmod.cuh"
#include "cuda/arch/mma_step.cuh"
#include "cuda/arch/pdl.cuh"
#include "cuda/module/kernels.h"
#include "cuda/module/strided.h"
#include "ops/module/batched_gemm.h"

namespace ssmrt::cuda {
namespace {

constexpr int kThreads = 128, kSide = 64;

// An operand as `rows` rows of K. It is read in runs of 16 bytes, along K or else down the rows.
struct Matrix {
  const void* data;
  int64_t outer_stride, inner_stride, row_stride, k_stride, rows;
  bool runs_along_k, is_aligned;
};

struct Params {
  BatchedGemm gemm;
  Matrix a, b;
  FastDivmod across, down, inner;
};

template <class T>
class TileLoader {
 public:
  static constexpr int kCount = kPerVector<T>, kStep = 4 * kCount;
  using Tile = T[kSide][kStep];

  __device__ __forceinline__ TileLoader(const Matrix& matrix, int outer, int inner, int first_row)
      : matrix_(matrix),
        data_(static_cast<const T*>(matrix.data) + outer * matrix.outer_stride +
              inner * matrix.inner_stride + first_row * matrix.row_stride),
        rows_(matrix.rows - first_row) {}

  __device__ __forceinline__ void load(int first_k, int end_k) {
    each_run([&](Run& run, int row, int k) {
      k += first_k;
      const T* from = data_ + row * matrix_.row_stride + k * matrix_.k_stride;
      const int left = row >= rows_ || k >= end_k ? 0
                       : matrix_.runs_along_k     ? end_k - k
                                                  : rows_ - row;
      if (matrix_.is_aligned && left >= kCount) {
        run = *reinterpret_cast<const Run*>(from);
        return;
      }
      const int64_t stride = matrix_.runs_along_k ? matrix_.k_stride : matrix_.row_stride;
#pragma unroll
      for (int i = 0; i < kCount; ++i) run.at[i] = i < left ? from[i * stride] : from_float<T>(0);
    });
  }

  __device__ __forceinline__ void store(Tile& tile) {
    each_run([&](Run& run, int row, int k) {
      if (matrix_.runs_along_k) {
        *reinterpret_cast<Run*>(&tile[row][k]) = run;
        return;
      }
#pragma unroll
      for (int i = 0; i < kCount; ++i) tile[row + i][k] = run.at[i];
    });
  }

 private:
  struct alignas(16) Run {
    T at[kCount];
  };

  template <class Visit>
  __device__ __forceinline__ void each_run(Visit visit) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int run = threadIdx.x + i * kThreads;
      visit(runs_[i], matrix_.runs_along_k ? run / 4 : run / kStep * kCount,
            matrix_.runs_along_k ? run % 4 * kCount : run % kStep);
    }
  }

  const Matrix& matrix_;
  const T* data_;
  int rows_;
  Run runs_[2];
};

template <class T>
__global__ void __launch_bounds__(kThreads) batched_gemm(const __grid_constant__ Params params) {
  using Loader = TileLoader<T>;
  __shared__ __align__(16) typename Loader::Tile tiles[2];
  pdl_launch_dependents();
  const BatchedGemm& gemm = params.gemm;
  int outer = blockIdx.x;
  const int left = params.across.divmod(outer) * kSide, top = params.down.divmod(outer) * kSide;
  const int inner = params.inner.divmod(outer), lane = threadIdx.x % 32;
  const int row = threadIdx.x / 64 * 32 + lane / 4, first_column = threadIdx.x / 32 % 2 * 32;
  Loader a(params.a, outer, inner, top), b(params.b, outer, inner, left);
  float sums[2][4][4] = {};
  pdl_wait();
#pragma unroll 1
  for (int k = 0;; k += Loader::kStep) {
    a.load(k, gemm.k);
    b.load(k, gemm.k);
    if (k > 0) {
      Vector16<T> rows[4], columns[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int at = lane % 4 * Loader::kCount;
        rows[i] = Vector16<T>::load(&tiles[0][row + 8 * i][at]);
        columns[i] = Vector16<T>::load(&tiles[1][first_column + lane / 4 + 8 * i][at]);
      }
      mma_step<T>(sums, rows, columns);
    }
    if (k >= gemm.k) break;
    __syncthreads();
    a.store(tiles[0]);
    b.store(tiles[1]);
    __syncthreads();
  }
  T* y = static_cast<T*>(gemm.y.data) + outer * gemm.y.strides[0] + inner * gemm.y.strides[1];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if (top + row + 8 * i >= gemm.m) break;
    T* to = y + (top + row + 8 * i) * gemm.y.strides[2];
#pragma unroll
    for (int j = 0; j < 8; ++j) {
      const int column = left + first_column + j / 2 * 8 + lane % 4 * 2 + j % 2;
      const float sum = sums[i / 2][j / 2][i % 2 * 2 + j % 2];
      if (column < static_cast<int>(gemm.n)) to[column] = from_float<T>(sum * gemm.scale);
    }
  }
}

Matrix as_matrix(const BatchedGemm& gemm, const Strided& tensor, int64_t rows, int row_axis) {
  const int64_t row_stride = tensor.strides[row_axis], k_stride = tensor.strides[5 - row_axis];
  const bool along_k = rows == 1 || (gemm.k > 1 && std::abs(k_stride) <= std::abs(row_stride));
  const Strided ordered{tensor.data,
                        tensor.type,
                        {tensor.strides[0], tensor.strides[1], along_k ? row_stride : k_stride,
                         along_k ? k_stride : row_stride}};
  const int count = 16 / size_of(tensor.type);
  const bool is_aligned =
      comes_in_vectors(ordered, {gemm.outer, gemm.inner, along_k ? rows : gemm.k, count}, count);
  return {tensor.data, tensor.strides[0], tensor.strides[1], row_stride,
          k_stride,    narrow(rows),      along_k,           is_aligned};
}

}  // namespace

void run(const BatchedGemm& gemm, const Context& context) {
  const int64_t down = ceil_div(gemm.m, kSide), across = ceil_div(gemm.n, kSide);
  narrow(gemm.k);
  const Params params{gemm,
                      as_matrix(gemm, gemm.a, gemm.m, 2),
                      as_matrix(gemm, gemm.b, gemm.n, 3),
                      FastDivmod(across),
                      FastDivmod(down),
                      FastDivmod(gemm.inner)};
  with_type(gemm.y.type, [&](auto t) {
    launch_pdl(batched_gemm<decltype(t)>, gemm.outer * gemm.inner * down * across, kThreads, 0,
               context, params);
  });
}

}  // namespace ssmrt::cuda
