// One token on a ring, without ever forming the state unless it is written:
//
//     S = decay S0 + sum_i value_i key_i^T        S q = decay (S0 q) + sum_i value_i (key_i . q)
//
// A warp streams 32 rows of the checkpoint S0 through its registers, eight at a time, with four
// columns in each lane. Each lane also owns one of the rows, and has its values. There is no
// barrier, and one multiply-add for each element, so memory bandwidth bounds it even for bf16.
#pragma once

#include "cuda/scan/replay/state_tile.cuh"

namespace ssmrt::cuda::replay {

inline constexpr int kStreamWarps = 2, kStreamRows = 32, kBatchRows = 8;

// A lane's share of a key or a query: four of every 128 columns. Those past the end are zeros.
template <int kVectors>
struct Columns {
  template <class T>
  __device__ __forceinline__ void load(const T* row, int width) {
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      Vector<T, 4> stored = {};
      if (first(v) < width) stored = Vector<T, 4>::load(row + first(v));
      stored.upcast(at[v]);
    }
  }
  __device__ __forceinline__ void store(float* row, int width) const {
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      const float4 four = {at[v][0], at[v][1], at[v][2], at[v][3]};
      if (first(v) < width) __stwb(reinterpret_cast<float4*>(row + first(v)), four);
    }
  }
  // This lane's share of the dot product.
  __device__ __forceinline__ float times(const Columns& other) const {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < 4 * kVectors; ++i)
      sum = fmaf(at[i / 4][i % 4], other.at[i / 4][i % 4], sum);
    return sum;
  }
  __device__ __forceinline__ void add(float factor, const Columns& other) {
#pragma unroll
    for (int i = 0; i < 4 * kVectors; ++i) {
      at[i / 4][i % 4] = fmaf(factor, other.at[i / 4][i % 4], at[i / 4][i % 4]);
    }
  }
  __device__ __forceinline__ void scale(float factor) {
#pragma unroll
    for (int i = 0; i < 4 * kVectors; ++i) at[i / 4][i % 4] *= factor;
  }

  static __device__ __forceinline__ int first(int v) { return 128 * v + 4 * (threadIdx.x % 32); }

  float at[kVectors][4];
};

// Two decays in turn, each as its distance from one.
__device__ __forceinline__ float compose(float a, float b) { return fmaf(a, b, a + b); }

// The sum over the warp of shares[lane / 4].
__device__ __forceinline__ float sum_eight(float (&shares)[8]) {
  warp_reduce_scatter<1>(shares);
  return warp_sum(shares[0], 4);
}

template <class Stored, int kVectors>
class RowStream {
 public:
  using Row = Columns<kVectors>;

  // `first` counts the rows of a slot's state, and `rows` is a multiple of kBatchRows. The first
  // rows are prefetched at once, and the later ones only if it `looks_ahead`.
  __device__ __forceinline__ RowStream(const State& state, const RingCursor& cursor, int first,
                                       int rows, int width, bool looks_ahead)
      : state_(state),
        cursor_(cursor),
        rows_(rows),
        width_(width),
        looks_ahead_(looks_ahead),
        at_(cursor.slot * state.row_size + int64_t{first} * width) {
    prefetch(0, kAheadBytes);
  }

  // Lane 4 j + b owns row j of batch b, which is where a batch's sums end up.
  static __device__ __forceinline__ int own_row() {
    return threadIdx.x % 4 * kBatchRows + threadIdx.x % 32 / 4;
  }

  // Gives the own row's product with each query, in the state of `decay_less_1` and `terms` terms.
  // `values` has zeros past the last. At a checkpoint it writes that state, plus
  // value_of(products) new_key^T.
  template <int kQueries, int kTerms, class KeyOf, class ValueOf>
  __device__ __forceinline__ void run(const Row (&queries)[kQueries], float decay_less_1,
                                      const float (&values)[kTerms], int terms, KeyOf key_of,
                                      const Row& new_key, ValueOf value_of,
                                      float (&products)[kQueries]) const {
    float recalled[kQueries];
    recall(queries, values, terms, key_of, recalled);
    const bool writes = cursor_.checkpoint != RingCursor::kDeferred;
    __shared__ __align__(16) float all_values[kStreamWarps][kTerms][kStreamRows];
    auto& shared_values = all_values[threadIdx.x / 32];
    if (writes) {
#pragma unroll
      for (int i = 0; i < kTerms; ++i) shared_values[i][own_row()] = values[i];
      __syncwarp();
    }
    const int batch_bytes = kBatchRows * width_ * sizeof(Stored), lane = threadIdx.x % 32;
#pragma unroll 1
    for (int batch = 0; batch * kBatchRows < rows_; ++batch) {
      const int64_t at = at_ + batch * kBatchRows * width_;
      Row S[kBatchRows];
      load(static_cast<const Stored*>(state_.in) + at, S);
      if (looks_ahead_) prefetch(kAheadBytes + batch * batch_bytes, batch_bytes);
#pragma unroll
      for (int q = 0; q < kQueries; ++q) {
        float shares[kBatchRows];
#pragma unroll
        for (int j = 0; j < kBatchRows; ++j) shares[j] = S[j].times(queries[q]);
        const float sum = sum_eight(shares);
        if (lane % 4 == batch) products[q] = fmaf(decay_less_1, sum, sum) + recalled[q];
      }
      if (!writes) continue;

#pragma unroll
      for (Row& row : S) row.add(decay_less_1, row);
#pragma unroll 1
      for (int i = 0; i < terms; ++i) {
        Row key;
        float batch_values[kBatchRows];
        key.load(key_of(i), width_);
        load_floats(shared_values[i] + batch * kBatchRows, batch_values);
#pragma unroll
        for (int j = 0; j < kBatchRows; ++j) S[j].add(batch_values[j], key);
      }
      const float new_value = value_of(products);
#pragma unroll
      for (int j = 0; j < kBatchRows; ++j)
        S[j].add(__shfl_sync(kFullMask, new_value, 4 * j + batch), new_key);
      store(S, static_cast<Stored*>(state_.out) + at);
    }
  }

 private:
  static constexpr int kAheadBytes = 32 * 128;  // a cache line for each lane
  using Words = std::conditional_t<sizeof(Stored) == 4, uint4, uint2>;

  __device__ __forceinline__ void prefetch(int first, int bytes) const {
    const char* from = reinterpret_cast<const char*>(static_cast<const Stored*>(state_.in) + at_);
    const int end = min(first + bytes, rows_ * width_ * int{sizeof(Stored)});
#pragma unroll
    for (int v = 0, at = first + threadIdx.x % 32 * 128; v < kVectors; ++v, at += 32 * 128) {
      if (at < end) prefetch_to_l2(from + at);
    }
  }

  // What the terms add to each product.
  template <int kQueries, int kTerms, class KeyOf>
  __device__ __forceinline__ void recall(const Row (&queries)[kQueries],
                                         const float (&values)[kTerms], int terms, KeyOf key_of,
                                         float (&recalled)[kQueries]) const {
    Row keys[kTerms];
#pragma unroll
    for (int i = 0; i < kTerms; ++i) keys[i].load(key_of(i), i < terms ? width_ : 0);
#pragma unroll
    for (int q = 0; q < kQueries; ++q) {
      float shares[8];
#pragma unroll
      for (int i = 0; i < 8; ++i) shares[i] = keys[i].times(queries[q]);
      const float score = sum_eight(shares);
      recalled[q] = 0;
#pragma unroll
      for (int i = 0; i < kTerms; ++i) {
        const float own =
            i < 8 ? __shfl_sync(kFullMask, score, 4 * i) : warp_sum(keys[i].times(queries[q]));
        recalled[q] = fmaf(values[i], own, recalled[q]);
      }
    }
  }

  // Calls visit(row, vector, address) for this lane's parts of a batch.
  template <class Pointer, class Visit>
  __device__ __forceinline__ void each_vector(Pointer row, int width, Visit visit) const {
    row += Row::first(0);
#pragma unroll
    for (int j = 0; j < kBatchRows; ++j, row += width_) {
#pragma unroll
      for (int v = 0; v < kVectors; ++v) {
        if (Row::first(v) < width) visit(j, v, row + 128 * v);
      }
    }
  }

  __device__ __forceinline__ void load(const Stored* from, Row (&S)[kBatchRows]) const {
    Words words[kBatchRows][kVectors] = {};
    each_vector(from, cursor_.is_fresh ? 0 : width_, [&](int j, int v, const Stored* at) {
      words[j][v] = __ldcs(reinterpret_cast<const Words*>(at));
    });
#pragma unroll
    for (int i = 0; i < kBatchRows * kVectors; ++i) {
      const int j = i / kVectors, v = i % kVectors;
      reinterpret_cast<const Vector<Stored, 4>&>(words[j][v]).upcast(S[j].at[v]);
    }
  }

  __device__ __forceinline__ void store(const Row (&S)[kBatchRows], Stored* to) const {
    each_vector(to, width_, [&](int j, int v, Stored* at) {
      const auto vector = Vector<Stored, 4>::downcast(S[j].at[v]);
      __stcs(reinterpret_cast<Words*>(at), reinterpret_cast<const Words&>(vector));
    });
  }

  const State& state_;
  const RingCursor cursor_;
  const int rows_, width_;
  const bool looks_ahead_;
  const int64_t at_;
};

}  // namespace ssmrt::cuda::replay
