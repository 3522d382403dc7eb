// The SSD scan's backward pass for every size and type, as GEMMs of 64 x 64 tiles in fp32.
//
// A block is 16 x 16 threads, each of which holds every 16th row and column of a result. A pass is
// 64 elements of the state. Reading the tiles from shared memory bounds it.
#pragma once

#include "cuda/scan/backward/ssd_plan.cuh"
#include "cuda/scan/recurrence.cuh"

namespace ssmrt::cuda::backward::generic {

inline constexpr int kThreads = 256;

using Tile = float[kSide][kSide + 1];

struct Sums {
  float at[4][4];
};

__device__ __forceinline__ int row_of(int r) { return threadIdx.x / 16 + 16 * r; }
__device__ __forceinline__ int column_of(int c) { return threadIdx.x % 16 + 16 * c; }

// Calls visit(r, c, row, column) for each element that this thread holds.
template <class Visit>
__device__ __forceinline__ void each(Visit visit) {
#pragma unroll
  for (int r = 0; r < 4; ++r) {
#pragma unroll
    for (int c = 0; c < 4; ++c) visit(r, c, row_of(r), column_of(c));
  }
}

// totals[row] = the sum of term(r, c, row, column) along the row.
template <class Term>
__device__ __forceinline__ void sum_rows(float* totals, Term term) {
  float sums[4] = {};
  each([&](int r, int c, int row, int column) { sums[r] += term(r, c, row, column); });
#pragma unroll
  for (int r = 0; r < 4; ++r) {
    const float total = warp_sum(sums[r], 16);
    if (column_of(0) == 0) totals[row_of(r)] = total;
  }
}

// Padded with zeros.
template <class T>
__device__ __forceinline__ Sums fetch(const T* corner, int64_t stride, int rows, int columns) {
  Sums values;
  each([&](int r, int c, int row, int column) {
    values.at[r][c] = row < rows && column < columns ? to_float(corner[row * stride + column]) : 0;
  });
  return values;
}

__device__ __forceinline__ Sums fetch(DType type, const Rows& from, int64_t token, int64_t column,
                                      int tokens, int columns) {
  Sums values;
  with_type(type, [&](auto t) {
    values = fetch(from.row<decltype(t)>(token) + column, from.stride, tokens, columns);
  });
  return values;
}

__device__ __forceinline__ void store(Tile& tile, const Sums& values) {
  each([&](int r, int c, int row, int column) { tile[row][column] = values.at[r][c]; });
}

enum Layout { kPlain, kTransposed };

template <Layout kLeft, Layout kB>
__device__ __forceinline__ Sums product(const Tile& left, const Tile& right, int depth,
                                        Sums sums = {}) {
#pragma unroll 4
  for (int k = 0; k < depth; ++k) {
    each([&](int r, int c, int row, int column) {
      sums.at[r][c] = fmaf(kLeft == kPlain ? left[row][k] : left[k][row],
                           kB == kPlain ? right[k][column] : right[column][k], sums.at[r][c]);
    });
  }
  return sums;
}

__global__ void __launch_bounds__(kThreads, 3)
    ssd_bwd_state_passing(const __grid_constant__ Backward<SsdScan> op,
                          const __grid_constant__ SsdPlan plan) {
  __shared__ Tile rows, projections;
  const Sweep sweep(op, plan, kSide);
  const DType type = op.scan.type;
  const auto leave = [&](const Sums& values, float* corner) {
    each([&](int r, int c, int row, int column) {
      if (row < sweep.channels && column < sweep.elements) {
        corner[row * op.scan.d_state + column] = values.at[r][c];
      }
    });
  };
  Sums state = {};
  if (sweep.start()) state = fetch(sweep.start(), op.scan.d_state, sweep.channels, sweep.elements);
  for (int64_t passed = 0; passed < sweep.chunks; ++passed) {
    const int64_t token = sweep.token(passed);
    const int tokens = sweep.tokens(passed);
    const Sums plain = fetch(type, sweep.rows, token, sweep.row_column, tokens, sweep.channels);
    store(projections,
          fetch(type, sweep.projections, token, sweep.projection_column, tokens, sweep.elements));
    const float decay = sweep.decays(passed).since_start[kSide - 1];
    const float* factors = sweep.factors(passed);
    each([&](int r, int c, int row, int column) {
      rows[row][column] = factors[row] * plain.at[r][c];
    });
    leave(state, sweep.boundary<float>(passed));
    each([&](int r, int c, int, int) { state.at[r][c] *= decay; });
    __syncthreads();
    state = product<kTransposed, kPlain>(rows, projections, tokens, state);
    __syncthreads();
  }
  if (sweep.backward) leave(sweep.is_fresh() ? Sums{} : state, sweep.end());
}

struct ChunkMemory {
  Tile B, C, x, y_gradient;
  Tile work;  // V, then S, then a matrix of token pairs
  ChunkDecays decays;
};

// Matrices of token pairs have the earlier token j as their row, and the later i as their column.
class ChunkGradients {
 public:
  __device__ __forceinline__ ChunkGradients(const Backward<SsdScan>& op, const SsdPlan& plan,
                                            const ChunkShare& share)
      : op_(op), plan_(plan), share_(share), at_(*reinterpret_cast<ChunkMemory*>(shared_memory())) {
    store(at_.B, fetch_tokens(op.scan.B, share.projection_column, share.elements));
    store(at_.C, fetch_tokens(op.scan.C, share.projection_column, share.elements));
    __syncthreads();
    scores_ = product<kPlain, kTransposed>(at_.B, at_.C, share.elements);
  }

  __device__ __forceinline__ void add(const Slice& slice) {
    load(slice);
    __syncthreads();
    Sums x_gradient = through_new_state(slice);
    __syncthreads();
    swap_in_old_state(slice);
    __syncthreads();
    add_state_term(at_.y_gradient, at_.C, at_.decays.since_start, slice, C_, slice.terms->read);
    const Sums pairs = product<kPlain, kTransposed>(at_.x, at_.y_gradient, slice.channels);
    __syncthreads();
    mix(pairs);
    __syncthreads();
    write_x(slice, product<kPlain, kPlain>(at_.work, at_.y_gradient, share_.tokens, x_gradient));
    sum_paths(*slice.terms);
    __syncthreads();
  }

  __device__ __forceinline__ void finish() {
    store(at_.work, scores_gradient_);
    __syncthreads();
    write_share(plan_.B, product<kPlain, kPlain>(at_.work, at_.C, share_.tokens, B_));
    write_share(plan_.C, product<kTransposed, kPlain>(at_.work, at_.B, share_.tokens, C_));
  }

 private:
  __device__ __forceinline__ Sums fetch_tokens(const Rows& from, int64_t column, int count) const {
    return fetch(op_.scan.type, from, share_.token, column, share_.tokens, count);
  }

  __device__ __forceinline__ Sums fetch_state(const void* all, const Slice& slice) const {
    return fetch(static_cast<const float*>(all) + slice.boundary, op_.scan.d_state, slice.channels,
                 share_.elements);
  }

  __device__ __forceinline__ void load(const Slice& slice) {
    store(at_.x, fetch_tokens(op_.scan.x, slice.column, slice.channels));
    store(at_.y_gradient, fetch_tokens(op_.gradients.y, slice.column, slice.channels));
    store(at_.work, fetch_state(plan_.state_gradients, slice));
    if (threadIdx.x < sizeof(ChunkDecays) / 16) {
      reinterpret_cast<float4*>(&at_.decays)[threadIdx.x] =
          reinterpret_cast<const float4*>(slice.decays)[threadIdx.x];
    }
  }

  // With u = rows * the state in `work`: gradient += factors u, and dots = u . partner.
  __device__ __forceinline__ void add_state_term(const Tile& rows, const Tile& partner,
                                                 const float* factors, const Slice& slice,
                                                 Sums& gradient, float* dots) const {
    const Sums u = product<kPlain, kPlain>(rows, at_.work, slice.channels);
    sum_rows(dots, [&](int r, int c, int row, int column) {
      gradient.at[r][c] = fmaf(factors[row], u.at[r][c], gradient.at[r][c]);
      return u.at[r][c] * partner[row][column];
    });
  }

  // Returns the start of x's gradient, which still lacks delta as a factor.
  __device__ __forceinline__ Sums through_new_state(const Slice& slice) {
    sum_rows(slice.terms->skipped, [&](int, int, int channel, int token) {
      return at_.x[token][channel] * at_.y_gradient[token][channel];
    });
    add_state_term(at_.x, at_.B, at_.decays.carried, slice, B_, slice.terms->written);
    Sums sums = product<kPlain, kTransposed>(at_.B, at_.work, share_.elements);
    each([&](int r, int c, int row, int) { sums.at[r][c] *= at_.decays.until_end[row]; });
    return sums;
  }

  __device__ __forceinline__ void swap_in_old_state(const Slice& slice) {
    const Sums state = fetch_state(plan_.states, slice);
    sum_rows(slice.terms->overlap, [&](int r, int c, int row, int column) {
      return state.at[r][c] * at_.work[row][column];
    });
    store(at_.work, state);
  }

  // Leaves the decayed scores in `work`, and T in place of x.
  __device__ __forceinline__ void mix(const Sums& pairs) {
    const ChunkDecays& decays = at_.decays;
    each([&](int r, int c, int j, int i) {
      const float exponent =
          (decays.exponent[i] - decays.exponent[j]) + (decays.remainder[i] - decays.remainder[j]);
      const float decay = i >= j ? approx_exp2(exponent) : 0, decayed = decay * pairs.at[r][c];
      scores_gradient_.at[r][c] = fmaf(decayed, decays.delta[j], scores_gradient_.at[r][c]);
      at_.work[j][i] = decay * scores_.at[r][c];
      at_.x[j][i] = decayed * scores_.at[r][c];
    });
  }

  __device__ __forceinline__ void write_x(const Slice& slice, const Sums& sums) const {
    const SsdScan& op = op_.scan;
    const int64_t stride = op.heads * op.head_dim;
    const Rows earlier = {op_.gradients.x, stride};
    Sums onto = {};
    if (!share_.is_first_pass()) {
      onto = fetch_tokens(earlier, slice.column, slice.channels);
    } else if (op.D) {
      each([&](int r, int c, int row, int column) {
        if (column >= slice.channels) return;
        onto.at[r][c] = Recurrence<SsdScan>::skip(op, slice.head, slice.channel + column) *
                        at_.y_gradient[row][column];
      });
    }
    with_type(op.type, [&](auto t) {
      using T = decltype(t);
      T* corner = static_cast<T*>(op_.gradients.x) + share_.token * stride + slice.column;
      each([&](int r, int c, int row, int column) {
        if (row >= share_.tokens || column >= slice.channels) return;
        corner[row * stride + column] =
            from_float<T>(fmaf(at_.decays.delta[row], sums.at[r][c], onto.at[r][c]));
      });
    });
  }

  // Only the pairs that lie across a token are added, so nothing has to cancel.
  __device__ __forceinline__ void sum_paths(ChunkTerms& terms) {
    const int own = threadIdx.x;
    if (own < kSide) {
      const float step = at_.decays.delta[own];
      float from = 0;
#pragma unroll 8
      for (int i = kSide - 1; i >= 0; --i) {
        from += at_.x[own][i];
        at_.x[own][i] = i > own ? from * step : 0;
      }
      terms.pairs_from[own] = from;
    }
    __syncthreads();
    if (own < kSide) {
      float across = 0;
#pragma unroll 8
      for (int j = 0; j < kSide; ++j) across += at_.x[j][own];
      terms.pairs_across[own] = across;
    }
  }

  __device__ __forceinline__ void write_share(const PartialSums& to, const Sums& sums) const {
    each([&](int r, int c, int row, int column) {
      if (row < share_.tokens && column < share_.elements) {
        share_.share_of(to, row)[column] = sums.at[r][c];
      }
    });
  }

  const Backward<SsdScan>& op_;
  const SsdPlan& plan_;
  const ChunkShare& share_;
  ChunkMemory& at_;
  Sums scores_, scores_gradient_ = {}, B_ = {}, C_ = {};
};

// Two blocks to an SM spill a little, but were 15% faster than one on an H100.
__global__ void __launch_bounds__(kThreads, 2)
    ssd_bwd_chunk_scan(const __grid_constant__ Backward<SsdScan> op,
                       const __grid_constant__ SsdPlan plan, int pass) {
  const ChunkShare share(op.scan, plan, pass, kSide);
  if (share.tokens == 0) return;
  ChunkGradients gradients(op, plan, share);
  for (int slice = share.begin; slice < share.end; ++slice) gradients.add(share[slice]);
  gradients.finish();
}

}  // namespace ssmrt::cuda::backward::generic
