// Products of 64 x 64 tiles of 16-bit elements, by a block of four warps.
//
// Warp w owns rows 16 w to 16 w + 15 of the left operand and of the result, in registers; the
// right operand is a tile in shared memory. mma.sync and Hopper's wgmma lay those registers out
// alike, so a kernel is written once over `TileProducts`. On Hopper the products are asynchronous,
// and are bracketed by begin(), commit() and wait(); elsewhere those three do nothing.
#pragma once

#include "cuda/arch/ptx_sm80.cuh"
#include "cuda/arch/wgmma.cuh"

namespace ssmrt::cuda {

inline constexpr int kTileSide = 64;
inline constexpr int kTileBytes = kTileSide * kTileSide * 2;

// Where a piece (8 elements, 16 bytes) of a row lies in a tile that starts on a 1024-byte
// boundary. This is wgmma's 128-byte swizzle; it also keeps ldmatrix free of bank conflicts.
__device__ __forceinline__ int piece_offset(int row, int piece) {
  return row * 128 + ((piece ^ (row & 7)) << 4);
}

// A warp's 16 x 64 sums. at[j][i] is row lane / 4 + 8 (i / 2), column 8 j + 2 (lane % 4) + i % 2.
struct TileSums {
  float at[8][4];
};

// The same elements in 16 bits: at[k][i] is the pair that TileSums has at [2 k + i / 2][2 (i % 2)].
struct TileOperand {
  uint32_t at[4][4];
};

template <class T>
__device__ __forceinline__ TileOperand to_operand(const TileSums& sums) {
  TileOperand operand;
#pragma unroll
  for (int k = 0; k < 4; ++k) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float* pair = &sums.at[2 * k + i / 2][2 * (i % 2)];
      operand.at[k][i] = pack<T>(pair[0], pair[1]);
    }
  }
  return operand;
}

// The row that this lane names when a warp moves the 16 x 16 block (`down`, `across`) of a tile as
// four 8 x 8 matrices, the second of which lies below the first, or beside it.
__device__ __forceinline__ int block_by_columns(int down, int across) {
  const int lane = threadIdx.x % 32;
  return down * 2048 + (piece_offset(lane % 16, lane / 16) ^ (across << 5));
}

__device__ __forceinline__ int block_by_rows(int down, int across) {
  const int lane = threadIdx.x % 32;
  return down * 2048 + (piece_offset(lane % 8 + lane / 16 * 8, lane / 8 % 2) ^ (across << 5));
}

// This warp's rows of the transpose of `tile`.
__device__ __forceinline__ TileOperand load_transposed(const char* tile) {
  TileOperand operand;
#pragma unroll
  for (int k = 0; k < 4; ++k) {
    ldmatrix_trans(operand.at[k], shared_address(tile) + block_by_rows(k, threadIdx.x / 32));
  }
  return operand;
}

// A tile from `offset` bytes on, as wgmma takes it: the start, 1024 bytes between runs of eight
// rows (both in units of 16), and the 128-byte swizzle.
__device__ __forceinline__ uint64_t describe_tile(const char* tile, int offset) {
  const uint32_t low = ((shared_address(tile) & 0x3ffff) >> 4 | 64 << 16) + offset / 16;
  return low | uint64_t{64} << 32 | uint64_t{1} << 62;
}

// How a product reads its right operand. kLowerTransposed promises zeros above the diagonal.
enum class Right { kPlain, kTransposed, kLowerTransposed };

template <class T, bool kHopper>
struct TileProducts;

template <class T>
struct TileProducts<T, false> {
  // Makes this thread's writes to shared memory visible to products that follow a barrier.
  static __device__ __forceinline__ void publish() {}
  static __device__ __forceinline__ void begin() {}
  static __device__ __forceinline__ void commit() {}
  // Waits for all but the newest kPending commits; `sums` may be used afterwards.
  template <int kPending>
  static __device__ __forceinline__ void wait(TileSums&) {}

  // sums = left right, added to what it holds if `add`.
  template <Right kRight>
  static __device__ __forceinline__ void multiply(TileSums& sums, const TileOperand& left,
                                                  const char* right, bool add) {
    if (!add) sums = {};
#pragma unroll
    for (int k = 0; k < 4; ++k) {
#pragma unroll
      for (int j = kRight == Right::kLowerTransposed ? k : 0; j < 4; ++j) {
        uint32_t b[4];
        if constexpr (kRight == Right::kPlain) {
          ldmatrix_trans(b, shared_address(right) + block_by_columns(k, j));
        } else {
          ldmatrix(b, shared_address(right) + block_by_rows(j, k));
        }
        mma<T>(sums.at[2 * j], left.at[k], b[0], b[1]);
        mma<T>(sums.at[2 * j + 1], left.at[k], b[2], b[3]);
      }
    }
  }

  // The same for left right^T, where only the 16 x 16 blocks up to the diagonal are wanted.
  static __device__ __forceinline__ void multiply_lower(TileSums& sums, const char* left,
                                                        const char* right, bool add) {
    const int warp = threadIdx.x / 32;
    if (!add) sums = {};
    TileOperand a;
#pragma unroll
    for (int k = 0; k < 4; ++k) {
      ldmatrix(a.at[k], shared_address(left) + block_by_columns(warp, k));
    }
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      if (j > warp) break;
#pragma unroll
      for (int k = 0; k < 4; ++k) {
        uint32_t b[4];
        ldmatrix(b, shared_address(right) + block_by_rows(j, k));
        mma<T>(sums.at[2 * j], a.at[k], b[0], b[1]);
        mma<T>(sums.at[2 * j + 1], a.at[k], b[2], b[3]);
      }
    }
  }

  // Writes one 16 x 16 block of an operand, or its transpose, to block (`down`, `across`).
  template <bool kTransposed>
  static __device__ __forceinline__ void store(char* tile, int down, int across,
                                               const uint32_t (&block)[4]) {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int below = kTransposed ? i / 2 : i % 2, beside = kTransposed ? i % 2 : i / 2;
      const int offset = piece_offset(16 * down + 8 * below + lane / 4, 2 * across + beside);
      reinterpret_cast<uint32_t*>(tile + offset)[lane % 4] =
          kTransposed ? movmatrix_trans(block[i]) : block[i];
    }
  }
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

#define SSMRT_EACH_SUM(s)                                                           \
  SSMRT_FOUR_SUMS(s.at[0]), SSMRT_FOUR_SUMS(s.at[1]), SSMRT_FOUR_SUMS(s.at[2]),     \
      SSMRT_FOUR_SUMS(s.at[3]), SSMRT_FOUR_SUMS(s.at[4]), SSMRT_FOUR_SUMS(s.at[5]), \
      SSMRT_FOUR_SUMS(s.at[6]), SSMRT_FOUR_SUMS(s.at[7])
#define SSMRT_FOUR_SUMS(d) "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
// Operand 32 says whether to add to the sums; `rest` numbers its own from 33.
#define SSMRT_WGMMA_OF(type, rest, ...)                                          \
  asm volatile(                                                                  \
      "{ .reg .pred add; setp.ne.b32 add, %32, 0;"                               \
      "wgmma.mma_async.sync.aligned.m64n64k16.f32." type "." type                \
      " {%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, " \
      "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, "   \
      "%30, %31}, " rest "; }"                                                   \
      : SSMRT_EACH_SUM(sums)                                                     \
      : __VA_ARGS__                                                              \
      : "memory")
#define SSMRT_WGMMA(...)                 \
  if constexpr (kIsHalf<T>) {            \
    SSMRT_WGMMA_OF("f16", __VA_ARGS__);  \
  } else {                               \
    SSMRT_WGMMA_OF("bf16", __VA_ARGS__); \
  }

template <class T>
struct TileProducts<T, true> {
  static __device__ __forceinline__ void publish() { fence_proxy_async(); }
  static __device__ __forceinline__ void begin() { wgmma_fence(); }
  static __device__ __forceinline__ void commit() { wgmma_commit(); }

  template <int kPending>
  static __device__ __forceinline__ void wait(TileSums& sums) {
    wgmma_wait<kPending>();
    asm volatile("" : SSMRT_EACH_SUM(sums)::"memory");  // keeps their uses below the wait
  }

  template <Right kRight>
  static __device__ __forceinline__ void multiply(TileSums& sums, const TileOperand& left,
                                                  const char* right, bool add) {
    constexpr int kAlongRows = kRight == Right::kPlain;  // the sum runs down the tile's rows
#pragma unroll
    for (int k = 0; k < 4; ++k) {
      const uint32_t* a = left.at[k];
      SSMRT_WGMMA("{%33, %34, %35, %36}, %37, add, 1, 1, %38", "r"(int{add || k > 0}), "r"(a[0]),
                  "r"(a[1]), "r"(a[2]), "r"(a[3]),
                  "l"(describe_tile(right, k * (kAlongRows ? 2048 : 32))), "n"(kAlongRows));
    }
  }

  static __device__ __forceinline__ void multiply_lower(TileSums& sums, const char* left,
                                                        const char* right, bool add) {
#pragma unroll
    for (int k = 0; k < 4; ++k) {
      SSMRT_WGMMA("%33, %34, add, 1, 1, 0, 0", "r"(int{add || k > 0}),
                  "l"(describe_tile(left, k * 32)), "l"(describe_tile(right, k * 32)));
    }
  }

  template <bool kTransposed>
  static __device__ __forceinline__ void store(char* tile, int down, int across,
                                               const uint32_t (&block)[4]) {
    if constexpr (kTransposed) {
      asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                       shared_address(tile) + block_by_rows(down, across)),
                   "r"(block[0]), "r"(block[1]), "r"(block[2]), "r"(block[3])
                   : "memory");
    } else {
      asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                       shared_address(tile) + block_by_columns(down, across)),
                   "r"(block[0]), "r"(block[1]), "r"(block[2]), "r"(block[3])
                   : "memory");
    }
  }
};

#undef SSMRT_WGMMA
#undef SSMRT_WGMMA_OF
#undef SSMRT_FOUR_SUMS
#undef SSMRT_EACH_SUM

inline constexpr bool kCompilingForHopper = true;
#else
inline constexpr bool kCompilingForHopper = false;
#endif

}  // namespace ssmrt::cuda
