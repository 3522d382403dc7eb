// GEMMs of 64 x 64 tiles of 16-bit elements, by four warps.
//
// Warp w holds rows 16 w to 16 w + 15 of A and of the accumulator in registers, and B is a tile in
// shared memory. mma.sync and wgmma lay those registers out alike, so a kernel is written once over
// `TileMma`. wgmma is asynchronous, so GEMMs stand between fence() and commit(), and wait() comes
// before their results are read. With mma.sync those three do nothing.
#pragma once

#include "cuda/arch/ptx_sm80.cuh"
#include "cuda/arch/wgmma.cuh"

namespace ssmrt::cuda {

inline constexpr int kTileSide = 64;
inline constexpr int kTileBytes = kTileSide * kTileSide * 2;

// The byte offset of a row's `vector`th 16 bytes, in a tile that starts on a 1024-byte boundary.
// This is the 128-byte swizzle of wgmma and TMA. It also keeps ldmatrix free of bank conflicts.
__device__ __forceinline__ int swizzle_offset(int row, int vector) {
  return row * 128 + ((vector ^ (row & 7)) << 4);
}

// A warp's 16 x 64: at[j][i] is row lane / 4 + 8 (i / 2), column 8 j + 2 (lane % 4) + i % 2.
struct Accumulator {
  float at[8][4];
};

// A warp's 16 x 64 of A. at[k][i] packs the pair at Accumulator::at[2 k + i / 2][2 (i % 2)].
struct FragmentA {
  uint32_t at[4][4];
};

template <class T>
__device__ __forceinline__ FragmentA to_fragment(const Accumulator& sums) {
  FragmentA fragment;
#pragma unroll
  for (int k = 0; k < 4; ++k) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float* pair = &sums.at[2 * k + i / 2][2 * (i % 2)];
      fragment.at[k][i] = pack<T>(pair[0], pair[1]);
    }
  }
  return fragment;
}

// This lane's byte offset for ldmatrix or stmatrix on the 16 x 16 block (`down`, `across`) of a
// tile. The block's four 8 x 8 matrices are taken in column-major or in row-major order.
__device__ __forceinline__ int ldmatrix_col_major(int down, int across) {
  const int lane = threadIdx.x % 32;
  return down * 2048 + (swizzle_offset(lane % 16, lane / 16) ^ (across << 5));
}

__device__ __forceinline__ int ldmatrix_row_major(int down, int across) {
  const int lane = threadIdx.x % 32;
  return down * 2048 + (swizzle_offset(lane % 8 + lane / 16 * 8, lane / 8 % 2) ^ (across << 5));
}

// Rows 16 `down` to 16 `down` + 15 of a tile, or of its transpose.
template <bool kTransposed = false>
__device__ __forceinline__ FragmentA load_fragment(const char* tile, int down) {
  FragmentA fragment;
#pragma unroll
  for (int k = 0; k < 4; ++k) {
    if constexpr (kTransposed) {
      ldmatrix_trans(fragment.at[k], shared_address(tile) + ldmatrix_row_major(k, down));
    } else {
      ldmatrix(fragment.at[k], shared_address(tile) + ldmatrix_col_major(down, k));
    }
  }
  return fragment;
}

template <class Mma>
__device__ __forceinline__ void store_fragment(char* tile, int down, const FragmentA& fragment) {
#pragma unroll
  for (int k = 0; k < 4; ++k) Mma::template store<false>(tile, down, k, fragment.at[k]);
}

// wgmma's descriptor of a tile, from `offset` bytes on. The mask drops the block's rank in its
// cluster from the address.
__device__ __forceinline__ uint64_t tile_descriptor(const char* tile, int offset) {
  return wgmma_descriptor<1024>(shared_address(tile) & 0x3ffff, offset);
}

// Whether B is the tile or its transpose. kLowerTransposed promises zeros above the diagonal.
enum class OperandB { kPlain, kTransposed, kLowerTransposed };

template <class T, bool kWgmma>
struct TileMma;

template <class T>
struct TileMma<T, false> {
  // Makes this thread's writes to shared memory visible to GEMMs that follow a barrier.
  static __device__ __forceinline__ void fence_shared() {}
  static __device__ __forceinline__ void fence() {}
  static __device__ __forceinline__ void commit() {}
  // Waits for all but the newest kPending commits; `sums` may be used afterwards.
  template <int kPending>
  static __device__ __forceinline__ void wait(Accumulator&) {}

  // sums = left right, added to what it holds if `add`.
  template <OperandB kB>
  static __device__ __forceinline__ void gemm(Accumulator& sums, const FragmentA& left,
                                              const char* right, bool add) {
    if (!add) sums = {};
#pragma unroll
    for (int k = 0; k < 4; ++k) {
#pragma unroll
      for (int j = kB == OperandB::kLowerTransposed ? k : 0; j < 4; ++j) {
        uint32_t b[4];
        if constexpr (kB == OperandB::kPlain) {
          ldmatrix_trans(b, shared_address(right) + ldmatrix_col_major(k, j));
        } else {
          ldmatrix(b, shared_address(right) + ldmatrix_row_major(j, k));
        }
        mma<T>(sums.at[2 * j], left.at[k], b[0], b[1]);
        mma<T>(sums.at[2 * j + 1], left.at[k], b[2], b[3]);
      }
    }
  }

  // The same for left right^T, where only the 16 x 16 blocks up to the diagonal are wanted.
  static __device__ __forceinline__ void gemm_lower(Accumulator& sums, const char* left,
                                                    const char* right, bool add) {
    const int warp = threadIdx.x / 32;
    if (!add) sums = {};
    const FragmentA a = load_fragment(left, warp);
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      if (j > warp) break;
#pragma unroll
      for (int k = 0; k < 4; ++k) {
        uint32_t b[4];
        ldmatrix(b, shared_address(right) + ldmatrix_row_major(j, k));
        mma<T>(sums.at[2 * j], a.at[k], b[0], b[1]);
        mma<T>(sums.at[2 * j + 1], a.at[k], b[2], b[3]);
      }
    }
  }

  // Writes one 16 x 16 block of a fragment, or its transpose, to block (`down`, `across`).
  template <bool kTransposed>
  static __device__ __forceinline__ void store(char* tile, int down, int across,
                                               const uint32_t (&block)[4]) {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int below = kTransposed ? i / 2 : i % 2, beside = kTransposed ? i % 2 : i / 2;
      const int offset = swizzle_offset(16 * down + 8 * below + lane / 4, 2 * across + beside);
      reinterpret_cast<uint32_t*>(tile + offset)[lane % 4] =
          kTransposed ? movmatrix_trans(block[i]) : block[i];
    }
  }
};

// Starts and commits sums += left right^T, where `left` is a tile and `right` has 8 kBlocks rows.
template <class T, int kBlocks>
__device__ __forceinline__ void wgmma_tile(float (&sums)[kBlocks][4], const char* left,
                                           const char* right) {
  wgmma_fence();
#pragma unroll
  for (int k = 0; k < 4; ++k) {
    wgmma<T, false>(sums, tile_descriptor(left, 32 * k), tile_descriptor(right, 32 * k), true);
  }
  wgmma_commit();
}

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

template <class T>
struct TileMma<T, true> {
  static __device__ __forceinline__ void fence_shared() { fence_proxy_async(); }
  static __device__ __forceinline__ void fence() { wgmma_fence(); }
  static __device__ __forceinline__ void commit() { wgmma_commit(); }

  template <int kPending>
  static __device__ __forceinline__ void wait(Accumulator& sums) {
    wgmma_wait<kPending>(sums.at);
  }

  template <OperandB kB>
  static __device__ __forceinline__ void gemm(Accumulator& sums, const FragmentA& left,
                                              const char* right, bool add) {
    constexpr bool kNMajor = kB == OperandB::kPlain;
#pragma unroll
    for (int k = 0; k < 4; ++k) {
      wgmma<T, kNMajor>(sums.at, left.at[k], tile_descriptor(right, k * (kNMajor ? 2048 : 32)),
                        add || k > 0);
    }
  }

  static __device__ __forceinline__ void gemm_lower(Accumulator& sums, const char* left,
                                                    const char* right, bool add) {
#pragma unroll
    for (int k = 0; k < 4; ++k) {
      wgmma<T, false>(sums.at, tile_descriptor(left, k * 32), tile_descriptor(right, k * 32),
                      add || k > 0);
    }
  }

  template <bool kTransposed>
  static __device__ __forceinline__ void store(char* tile, int down, int across,
                                               const uint32_t (&block)[4]) {
    if constexpr (kTransposed) {
      asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                       shared_address(tile) + ldmatrix_row_major(down, across)),
                   "r"(block[0]), "r"(block[1]), "r"(block[2]), "r"(block[3])
                   : "memory");
    } else {
      asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                       shared_address(tile) + ldmatrix_col_major(down, across)),
                   "r"(block[0]), "r"(block[1]), "r"(block[2]), "r"(block[3])
                   : "memory");
    }
  }
};

inline constexpr bool kCompilingForSm90 = true;
#else
inline constexpr bool kCompilingForSm90 = false;
#endif

}  // namespace ssmrt::cuda
