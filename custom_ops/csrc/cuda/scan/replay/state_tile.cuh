// The part of a head's state that one thread of a replay kernel keeps in registers.
#pragma once

#include "core/ring.h"
#include "cuda/arch/warp_reduce.cuh"

namespace ssmrt::cuda::replay {

// A warp stages each of the ring's entries, and each new token.
inline constexpr int kWarps = kRingTokens;

__device__ __forceinline__ RingCursor cursor_of(const Ring& ring, int sequence) {
  const int4 words = __ldg(reinterpret_cast<const int4*>(ring.cursors) + sequence);
  return reinterpret_cast<const RingCursor&>(words);
}

// One part of a field of a cursor's ring. Finding an entry takes three instructions.
class Entries {
 public:
  __device__ __forceinline__ Entries(const Ring& ring, const RingCursor& cursor, RingField field,
                                     int part, int column = 0)
      : rows_(ring.memory + cursor.slot * ring.slot_floats +
              (field.start + part * kRingEntries * field.width + column)),
        first_(cursor.first),
        width_(field.width) {
    asm("" : "+l"(rows_));  // or the compiler would work it out again for every entry
    __builtin_assume(__isGlobal(rows_));
  }
  __device__ __forceinline__ float* operator[](int number) const {
    return rows_ + (first_ + number) % kRingEntries * width_;
  }

 private:
  float* rows_;
  unsigned first_, width_;
};

// This warp's number, in a way that lets the compiler see that its lanes agree.
__device__ __forceinline__ int warp_of_block() {
  return __shfl_sync(kFullMask, threadIdx.x / 32, 0);
}

// A warp starts to copy `count` floats to shared memory, followed by zeros up to kRoom. `from` may
// be null for all zeros.
template <int kRoom>
__device__ __forceinline__ void fetch_floats(float* to, const float* from, int count) {
#pragma unroll
  for (int i = threadIdx.x % 32, pass = 0; pass < (kRoom + 31) / 32; i += 32, ++pass) {
    if (kRoom % 32 && i >= kRoom) break;
    if (!from || i >= count) {
      to[i] = 0;
    } else {
      asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared_address(to + i)),
                   "l"(from + i)
                   : "memory");
    }
  }
}

// The same for a row of the state's width, which is whole vectors of 16 bytes.
template <int kRoom>
__device__ __forceinline__ void fetch_key(float* to, const float* from, int count) {
#pragma unroll
  for (int i = 4 * (threadIdx.x % 32), pass = 0; pass < kRoom / 128; i += 128, ++pass) {
    cp_async(shared_address(to + i), from + min(i, count - 4), i < count);
  }
}

template <int kRoom>
__device__ __forceinline__ void store_key(float* to, const float* from, int count) {
#pragma unroll
  for (int i = 4 * (threadIdx.x % 32), pass = 0; pass < kRoom / 128; i += 128, ++pass) {
    if (i < count)
      __stwb(reinterpret_cast<float4*>(to + i), *reinterpret_cast<const float4*>(from + i));
  }
}

// kRows rows by eight columns. kLanes threads lie across the columns, each with two runs of four.
// Whatever lies outside the state is zero.
template <int kLanes, int kThreadRows = 4, class Stored = float>
class StateTile {
 public:
  static constexpr int kRows = kThreadRows, kColumns = 8 * kLanes, kWarpRows = kRows * 32 / kLanes;
  static constexpr int kBlockRows = kWarps * kWarpRows;

  // The block has `rows` rows of `width` elements.
  __device__ __forceinline__ StateTile(int rows, int width) : rows_(rows), width_(width) {}

  // Only starts the loads, so that more can follow. `from` is the block's first row.
  __device__ __forceinline__ void fetch(const Stored* from, bool is_fresh) {
    each_run(from, [&](float (&run)[4], bool exists, const Stored* at) {
      Words words = {};
      if (exists && !is_fresh) words = __ldcs(reinterpret_cast<const Words*>(at));
      memcpy(run, &words, sizeof words);
    });
  }
  // Until this, the registers hold the elements as stored.
  __device__ __forceinline__ void unpack() {
#pragma unroll
    for (int i = 0; sizeof(Stored) < 4 && i < 2 * kRows; ++i) {
      Vector<Stored, 4> vector;
      memcpy(&vector, S_[i / 2][i % 2], sizeof vector);
      vector.upcast(S_[i / 2][i % 2]);
    }
  }
  __device__ __forceinline__ void store(Stored* to) {
    asm volatile("" : "+l"(to));  // or all its addresses would be kept in registers, or spilled
    __builtin_assume(__isGlobal(to));
    each_run(to, [&](float (&run)[4], bool exists, Stored* at) {
      const auto vector = Vector<Stored, 4>::downcast(run);
      if (exists) __stcs(reinterpret_cast<Words*>(at), reinterpret_cast<const Words&>(vector));
    });
  }

  // Both take the decay less one, which keeps the rate of a slow decay.
  __device__ __forceinline__ void decay(float by) {
    each_element([&](float& s, int, int, int) { s = fmaf(by, s, s); });
  }
  __device__ __forceinline__ void decay(const float* by_column) {
    const Row by(by_column);
    each_element([&](float& s, int, int half, int e) { s = fmaf(by.runs[half][e], s, s); });
  }

  // S += values key^T
  __device__ __forceinline__ void add(const float (&values)[kRows], const float* key) {
    const Row k(key);
    each_element(
        [&](float& s, int r, int half, int e) { s = fmaf(values[r], k.runs[half][e], s); });
  }

  // The product of `query` and the row own_row().
  __device__ __forceinline__ float read(const float* query) {
    const Row q(query);
    float sums[kRows] = {};
    each_element(
        [&](float& s, int r, int half, int e) { sums[r] = fmaf(s, q.runs[half][e], sums[r]); });
    if constexpr (kRows > 1) warp_reduce_scatter<1, kLanes / 2>(sums);
    return warp_sum(sums[0], kLanes / kRows);
  }

  // Gives the thread the `own` of each of its rows.
  static __device__ __forceinline__ void share(float own, float (&values)[kRows]) {
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      values[r] = kRows == 1 ? own : __shfl_sync(kFullMask, own, r * kLanes / kRows, kLanes);
    }
  }

  static __device__ __forceinline__ int first_row() { return threadIdx.x / kLanes * kRows; }
  static __device__ __forceinline__ int own_row() { return threadIdx.x / (kLanes / kRows); }
  // True in one thread for each row.
  __device__ __forceinline__ bool writes_own_row() const {
    return threadIdx.x % (kLanes / kRows) == 0 && own_row() < rows_;
  }

 private:
  using Words = std::conditional_t<sizeof(Stored) == 4, uint4, uint2>;

  static __device__ __forceinline__ int column(int half) {
    return 4 * (half * kLanes + threadIdx.x % kLanes);
  }

  // This thread's columns of a row in shared memory.
  struct Row {
    __device__ __forceinline__ explicit Row(const float* row) {
      load_floats(row + column(0), runs[0]);
      load_floats(row + column(1), runs[1]);
    }
    float runs[2][4];
  };

  template <class Pointer, class Visit>
  __device__ __forceinline__ void each_run(Pointer row, Visit visit) {
    row += first_row() * width_ + column(0);
    const int rows = rows_ - first_row();
#pragma unroll
    for (int r = 0; r < kRows; ++r, row += width_) {
      visit(S_[r][0], r < rows && column(0) < width_, row);
      visit(S_[r][1], r < rows && column(1) < width_, row + 4 * kLanes);
    }
  }

  template <class Visit>
  __device__ __forceinline__ void each_element(Visit visit) {
#pragma unroll
    for (int i = 0; i < 8 * kRows; ++i) {
      const int r = i % kRows, half = i / kRows / 4, e = i / kRows % 4;
      visit(S_[r][half][e], r, half, e);
    }
  }

  const int rows_, width_;
  float S_[kRows][2][4];
};

}  // namespace ssmrt::cuda::replay
