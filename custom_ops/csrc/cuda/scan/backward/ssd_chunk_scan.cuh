// The gradients within the chunks of the SSD scan, on tensor cores.
//
// A block keeps a chunk's B and C in shared memory, and streams its heads' x, dy, S and V past
// them. Three warpgroups each keep one sum over the heads in registers: the gradient of the scores
// B C^T, that of B, and that of C. The first also finds the gradient of x. Memory
// bandwidth bounds the kernel.
#pragma once

#include "cuda/scan/backward/ssd_state_passing.cuh"
#include "cuda/scan/recurrence.cuh"

namespace ssmrt::cuda::backward::tensor_cores {

inline constexpr int kChunkThreads = 3 * kWarpgroup;

// A token writes to the state with x and B, and reads it with C, which dy weighs. The gradient of B
// needs x and V, and that of C needs dy and S in just the same way.
enum Side { kWriting, kReading };

struct alignas(1024) Stage {
  char rows[2][kTileBytes];            // x, dy
  char states[2][kSlabs][kTileBytes];  // V, S
  ChunkDecays decays;
};

// By token: the sums of the pairs that end there, for each warp, and of those that start there.
struct PathSums {
  float into[4][kSide], out_of[kSide];
};

struct ChunkMemory {
  char projections[2][kSlabs][kTileBytes];  // B, C
  char staging[kTileBytes];
  PathSums paths[2];  // double-buffered over slices
  Stage stages[2];    // with too little shared memory, only the first

  static constexpr size_t bytes(int stages) {
    return sizeof(ChunkMemory) - (2 - stages) * sizeof(Stage);
  }
};

// Unlike __syncthreads(), this barrier may be reached at a different place by each warpgroup.
__device__ __forceinline__ void sync_warpgroups() {
  asm volatile("barrier.sync 0;" ::: "memory");
  __syncwarp();
}

// What the three warpgroups have in common.
template <class T, class TileMmaOfT>
struct ChunkBlock {
  using Element = T;
  using Mma = TileMmaOfT;

  const Backward<SsdScan>& op;
  const SsdPlan& plan;
  const ChunkShare& share;
  ChunkMemory& at;
  int stages;

  __device__ __forceinline__ bool has(int slab) const {
    return slab == 0 || slab * kSide < share.elements;
  }

  __device__ __forceinline__ void sync_loads() const {
    cp_async_wait();
    Mma::fence_shared();
    sync_warpgroups();
  }

  // Each warpgroup calls this with its role. `conclude` and `finish` each follow a barrier.
  template <class Role>
  __device__ __forceinline__ void mainloop(Role role) const {
    role.copy(share[share.begin], at.stages[0]);
    sync_loads();
    role.start();
    for (int slice = share.begin, stage = 0; slice < share.end; ++slice, stage ^= stages - 1) {
      const bool more = slice + 1 < share.end;
      if (more && stages == 2) role.copy(share[slice + 1], at.stages[stage ^ 1]);
      role.add(share[slice], at.stages[stage]);
      if (stages == 1) {
        sync_warpgroups();
        if (more) role.copy(share[slice + 1], at.stages[0]);
      }
      if (!more) role.publish_sums();
      sync_loads();
      role.conclude(share[slice]);
    }
    role.finish();
  }
};

// Its matrices have the earlier token j of a pair as their row, and the later i as their column.
template <class Block>
class ScoresRole {
  using T = typename Block::Element;
  using Mma = typename Block::Mma;

 public:
  __device__ __forceinline__ explicit ScoresRole(const Block& block) : block_(block) {}

  __device__ __forceinline__ void copy(const Slice&, Stage&) const {}

  __device__ __forceinline__ void start() {
    times_transposed(scores_, block_.at.projections[kReading]);
  }

  __device__ __forceinline__ void add(const Slice& slice, const Stage& stage) {
    Accumulator sums;
    gemm<Mma, OperandB::kTransposed>(sums, rows_of(stage.rows[kWriting]), stage.rows[kReading],
                                     false);
    const FragmentA mixing = mix(sums, stage.decays, *slice.terms);
    times_transposed(sums, stage.states[kWriting]);
    scale_rows(sums, stage.decays.until_end);
    gemm<Mma, OperandB::kPlain>(sums, mixing, stage.rows[kReading], true);
    scale_rows(sums, stage.decays.delta);
    write_x(sums, slice, stage);
  }

  // The pairs across token k are those that end from k on, less those that also start from k on.
  __device__ __forceinline__ void conclude(const Slice& slice) {
    const PathSums& paths = block_.at.paths[buffer_];
    buffer_ ^= 1;
    if (warp_in_group() > 0) return;
    const int t = 2 * (threadIdx.x % 32);
    float2 net = {-paths.out_of[t], -paths.out_of[t + 1]};
#pragma unroll
    for (const float* into : paths.into) net = {net.x + into[t], net.y + into[t + 1]};
    *reinterpret_cast<float2*>(&slice.terms->pairs_across[t]) = suffix_sums(net);
  }

  __device__ __forceinline__ void publish_sums() const {
    store_fragment<Mma>(block_.at.staging, warp_in_group(), to_fragment<T>(scores_gradient_));
  }

  __device__ __forceinline__ void finish() const {}

 private:
  // sums = B right^T
  __device__ __forceinline__ void times_transposed(Accumulator& sums,
                                                   const char (&right)[kSlabs][kTileBytes]) const {
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      if (!block_.has(slab)) break;
      gemm<Mma, OperandB::kTransposed>(sums, rows_of(block_.at.projections[kWriting][slab]),
                                       right[slab], slab > 0);
    }
  }

  static __device__ __forceinline__ void scale_rows(Accumulator& sums, const float* factors) {
    const float own[] = {factors[held_row(0)], factors[held_row(1)]};
    each_pair([&](int j, int half) {
      sums.at[j][2 * half] *= own[half];
      sums.at[j][2 * half + 1] *= own[half];
    });
  }

  // From the products x_j . dy_i to their shares of the other gradients. Returns the decayed
  // scores.
  __device__ __forceinline__ FragmentA mix(const Accumulator& pairs, const ChunkDecays& decays,
                                           ChunkTerms& terms) {
    const float delta[] = {decays.delta[held_row(0)], decays.delta[held_row(1)]};
    const float exponent[] = {decays.exponent[held_row(0)], decays.exponent[held_row(1)]};
    float into[16] = {}, out_of[2] = {}, own[2] = {};
    FragmentA mixing;
    each_pair([&](int j, int half) {
      const float2 later = *reinterpret_cast<const float2*>(&decays.exponent[held_column(j)]);
      float mixed[2];
#pragma unroll
      for (int e = 0; e < 2; ++e) {
        const int distance = held_column(j) + e - held_row(half), i = 2 * half + e;
        const float power = approx_exp2((e ? later.y : later.x) - exponent[half]);
        const float decay = distance >= 0 ? power : 0, decayed = decay * pairs.at[j][i];
        scores_gradient_.at[j][i] = fmaf(decayed, delta[half], scores_gradient_.at[j][i]);
        mixed[e] = decay * scores_.at[j][i];
        const float path = decayed * scores_.at[j][i];
        if (distance == 0) {
          own[half] = path;
        } else {
          out_of[half] += path;
          into[2 * j + e] = fmaf(path, delta[half], into[2 * j + e]);
        }
      }
      pair_of(mixing, j, half) = pack<T>(mixed[0], mixed[1]);
    });
    warp_reduce_scatter<2>(into);
    PathSums& paths = block_.at.paths[buffer_];
    reinterpret_cast<float2*>(paths.into[warp_in_group()])[threadIdx.x % 32] = {into[0], into[1]};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float later = warp_sum(out_of[half], 4), same = warp_sum(own[half], 4);
      if (threadIdx.x % 4) continue;
      paths.out_of[held_row(half)] = later * delta[half];
      terms.pairs_from[held_row(half)] = later + same;
    }
    return mixing;
  }

  __device__ __forceinline__ void write_x(Accumulator& sums, const Slice& slice,
                                          const Stage& stage) const {
    const SsdScan& op = block_.op.scan;
    const ChunkShare& share = block_.share;
    if (op.D && share.is_first_pass()) {
      FragmentA y_gradient = rows_of(stage.rows[kReading]);
      const float* D = op.D + (op.D_per_channel ? slice.column : slice.head);
      each_pair([&](int j, int half) {
        const int at = op.D_per_channel ? min(held_column(j), slice.channels - 2) : 0;
        const float2 pair = unpack<T>(pair_of(y_gradient, j, half));
        sums.at[j][2 * half] += __ldg(D + at) * pair.x;
        sums.at[j][2 * half + 1] += __ldg(D + at + op.D_per_channel) * pair.y;
      });
    }
    const int64_t stride = op.heads * op.head_dim;
    T* corner = static_cast<T*>(block_.op.gradients.x) + share.token * stride + slice.column;
    write_rows<Mma>(sums, block_.at.staging, corner, stride, share.tokens, slice.channels,
                    !share.is_first_pass());
  }

  const Block& block_;
  Accumulator scores_, scores_gradient_ = {};
  int buffer_ = 0;
};

// Sums the gradient of B or C, and copies its side's tiles.
template <class Block>
class ProjectionRole {
  using T = typename Block::Element;
  using Mma = typename Block::Mma;

 public:
  __device__ __forceinline__ ProjectionRole(const Block& block, Side side)
      : block_(block), side_(side) {
    const ChunkShare& share = block.share;
    const Rows& from = side == kWriting ? block.op.scan.B : block.op.scan.C;
    copy_slabs(block.at.projections[side], from.row<T>(share.token) + share.projection_column,
               from.stride, share.tokens);
  }

  __device__ __forceinline__ void copy(const Slice& slice, Stage& stage) const {
    const Rows& rows = side_ == kWriting ? block_.op.scan.x : block_.op.gradients.y;
    const void* states = side_ == kWriting ? block_.plan.state_gradients : block_.plan.states;
    copy_tile(stage.rows[side_], rows.row<T>(block_.share.token) + slice.column, rows.stride,
              block_.share.tokens, slice.channels);
    copy_slabs(stage.states[side_], static_cast<const T*>(states) + slice.boundary,
               block_.op.scan.d_state, slice.channels);
    const int offset = 16 * (threadIdx.x % kWarpgroup);
    if (side_ == kReading && offset < offsetof(ChunkDecays, remainder)) {
      cp_async(shared_address(&stage.decays) + offset,
               reinterpret_cast<const char*>(slice.decays) + offset);
    }
    cp_async_commit();
  }

  __device__ __forceinline__ void start() const {}

  __device__ __forceinline__ void add(const Slice& slice, const Stage& stage) {
    add_state_term(stage, side_ == kWriting ? slice.terms->written : slice.terms->read);
    float diagonal[2][4] = {};
    if (side_ == kWriting) {
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab) {
        if (!block_.has(slab)) break;
        add_dots(diagonal, rows_of(stage.states[0][slab]), rows_of(stage.states[1][slab]));
      }
    } else if (block_.op.scan.D) {
      add_dots(diagonal, columns_of(stage.rows[0]), columns_of(stage.rows[1]));
    }
    const int row = threadIdx.x % 32 / 4;
    if (threadIdx.x % 4 != row / 2) return;
    float* dots = side_ == kWriting ? slice.terms->overlap : slice.terms->skipped;
    dots[held_row(0)] = row % 2 ? diagonal[0][1] : diagonal[0][0];
    dots[held_row(1)] = row % 2 ? diagonal[1][3] : diagonal[1][2];
  }

  __device__ __forceinline__ void conclude(const Slice&) const {}
  __device__ __forceinline__ void publish_sums() const {}

  __device__ __forceinline__ void finish() {
    const ChunkShare& share = block_.share;
    const char* scores_gradient = block_.at.staging;
    const FragmentA left =
        side_ == kWriting ? rows_of(scores_gradient) : columns_of(scores_gradient);
    const PartialSums& to = side_ == kWriting ? block_.plan.B : block_.plan.C;
    float* rows[] = {share.share_of(to, held_row(0)), share.share_of(to, held_row(1))};
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      if (!block_.has(slab)) break;
      Accumulator& sums = gradient_[slab];
      gemm<Mma, OperandB::kPlain>(sums, left, block_.at.projections[1 - side_][slab], true);
      each_pair([&](int j, int half) {
        const int element = slab * kSide + held_column(j);
        if (held_row(half) >= share.tokens || element >= share.elements) return;
        *reinterpret_cast<float2*>(rows[half] + element) = {sums.at[j][2 * half],
                                                            sums.at[j][2 * half + 1]};
      });
    }
  }

 private:
  __device__ __forceinline__ void copy_slabs(char (&tiles)[kSlabs][kTileBytes], const T* corner,
                                             int64_t stride, int rows) const {
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      if (!block_.has(slab)) break;
      copy_tile(tiles[slab], corner + slab * kSide, stride, rows,
                block_.share.elements - slab * kSide);
    }
  }

  // With u = rows * state: gradient += factors u, and dots = u . projections.
  __device__ __forceinline__ void add_state_term(const Stage& stage, float* dots) {
    const float* factors = side_ == kWriting ? stage.decays.carried : stage.decays.since_start;
    const float factor[] = {factors[held_row(0)], factors[held_row(1)]};
    const FragmentA rows = rows_of(stage.rows[side_]);
    float dot[2] = {};
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      if (!block_.has(slab)) break;
      Accumulator u;
      gemm<Mma, OperandB::kPlain>(u, rows, stage.states[side_][slab], false);
      FragmentA projections = rows_of(block_.at.projections[side_][slab]);
      each_pair([&](int j, int half) {
        const float2 partner = unpack<T>(pair_of(projections, j, half));
        const float* pair = &u.at[j][2 * half];
        dot[half] = fmaf(pair[0], partner.x, fmaf(pair[1], partner.y, dot[half]));
        gradient_[slab].at[j][2 * half] += factor[half] * pair[0];
        gradient_[slab].at[j][2 * half + 1] += factor[half] * pair[1];
      });
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float total = warp_sum(dot[half], 4);
      if (threadIdx.x % 4 == 0) dots[held_row(half)] = total;
    }
  }

  // The dot products of a's rows with b's are on the diagonal of a b^T.
  static __device__ __forceinline__ void add_dots(float (&product)[2][4], const FragmentA& a,
                                                  const FragmentA& b) {
#pragma unroll
    for (int k = 0; k < 4; ++k) {
      mma<T>(product[0], a.at[k], b.at[k][0], b.at[k][2]);
      mma<T>(product[1], a.at[k], b.at[k][1], b.at[k][3]);
    }
  }

  const Block& block_;
  const Side side_;
  Accumulator gradient_[kSlabs] = {};
};

template <class T, bool kWgmma>
__global__ void __launch_bounds__(kChunkThreads, 1)
    ssd_bwd_chunk_scan(const __grid_constant__ Backward<SsdScan> op,
                       const __grid_constant__ SsdPlan plan, int pass, int stages) {
  if constexpr (!kWgmma || kCompilingForSm90) {
    using Block = ChunkBlock<T, TileMma<T, kWgmma>>;
    const ChunkShare share(op.scan, plan, pass, kPassWidth);
    if (share.tokens == 0) return;
    const Block block = {op, plan, share, *reinterpret_cast<ChunkMemory*>(shared_memory()), stages};
    // The shuffle proves to ptxas that the lanes agree. Without that, it would serialise wgmma.
    const int warpgroup = __shfl_sync(kFullMask, threadIdx.x / kWarpgroup, 0);
    if (warpgroup == 2) {
      block.mainloop(ScoresRole<Block>(block));
    } else {
      block.mainloop(ProjectionRole<Block>(block, static_cast<Side>(warpgroup)));
    }
  }
}

}  // namespace ssmrt::cuda::backward::tensor_cores
