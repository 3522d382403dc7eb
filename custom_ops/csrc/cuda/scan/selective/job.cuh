// How the prefill kernels of the selective scan divide a call among their blocks.
//
// A block takes a slice of a group's channels through one segment of a sequence. If the groups are
// directions to be summed, it takes them one after another, and adds each to y.
//
// Split sequences take two passes. In the first, the block of segment i scans segment i - 1 from
// zero and saves that as partial state i. Number 0 is a copy of the initial state, which the last
// segment may overwrite before the first has started. The second pass folds those into the state
// that enters each segment, and writes y.
#pragma once

#include "cuda/arch/fast_divmod.cuh"
#include "cuda/arch/pdl.cuh"
#include "cuda/scan/segments.cuh"
#include "ops/directional_scan.h"

namespace ssmrt::cuda::selective {

struct Plan {
  Segmentation segments;
  FastDivmod rows, columns;  // the lengths of a walk's lines
  FastDivmod slices;         // blocks across a group
  // (partials, channels, d_state): what a segment adds to the state, and what it keeps of it.
  float *partial_states = nullptr, *partial_decays = nullptr;
};

// Keeps a value in its register. The compiler would otherwise work it out again in every loop.
__device__ __forceinline__ void keep(int& value) { asm("" : "+r"(value)); }
__device__ __forceinline__ void keep(const char*& address) { asm("" : "+l"(address)); }

// One direction of one segment.
class Job {
 public:
  __device__ __forceinline__ Job(const DirectionalScan& op, const Plan& plan,
                                 const Segment& segment, int slice, int group, bool has_outputs)
      : slice(slice), group(group), op_(op), plan_(plan), segment_(segment) {
    const int length = op.sequences.length(segment.sequence);
    const Walk walk = op.directions.walk(group, op.sequences.begin(segment.sequence), length);
    first_ = walk.first;
    step_ = walk.step;
    jump_ = walk.jump;
    line_ = op.directions.order(group) & Directions::kByColumns ? plan.rows : plan.columns;
    const int stop = (segment.index + has_outputs) * plan.segments.length;
    begin = max(stop - plan.segments.length, 0);
    end = min(stop, length);
    const bool is_last = !op.is_summed || group + 1 == op.groups;
    flags_ = (op.is_summed && group > 0) + 2 * (op.z.data && is_last);
    keep(flags_);
  }

  // Positions past the end repeat the last token.
  __device__ __forceinline__ int token(int position) const {
    position = min(position, end - 1);
    return first_ + position * step_ + line_.quotient(position) * jump_;
  }

  // Channel `within` of the group, among those of all groups. Those past the last repeat it.
  __device__ __forceinline__ int channel(int within) const {
    return group * static_cast<int>(op_.width) + min(within, static_cast<int>(op_.width) - 1);
  }

  __device__ __forceinline__ bool adds_to_y() const { return flags_ & 1; }
  __device__ __forceinline__ bool is_gated() const { return flags_ & 2; }

  // These take elements of the (channels, d_state) state, from `at` on. S starts as zeros.
  template <int kCount>
  __device__ __forceinline__ void load_state(int at, bool has_outputs, float (&S)[kCount]) const {
    if (has_outputs && segment_.count > 1) {
#pragma unroll 2
      for (int back = segment_.index; back >= 0; --back) {
        float added[kCount], decay[kCount];
        load_floats(plan_.partial_states + partial(back) + at, added);
        load_floats(plan_.partial_decays + partial(back) + at, decay);
#pragma unroll
        for (int e = 0; e < kCount; ++e) S[e] = fmaf(decay[e], S[e], added[e]);
      }
    } else if (segment_.index == 0) {
      const float* before = op_.state.before(op_.sequences, segment_.sequence);
      if (before) load_floats(before + at, S);
    }
  }

  template <int kCount>
  __device__ __forceinline__ void store_state(int at, const float (&S)[kCount]) const {
    if (!op_.state.out || segment_.index + 1 < segment_.count) return;
    store_floats(op_.state.after(op_.sequences, segment_.sequence) + at, S);
  }

  template <int kCount>
  __device__ __forceinline__ void store_partial(int at, const float (&S)[kCount],
                                                const float (&decay)[kCount]) const {
    store_floats(plan_.partial_states + partial(0) + at, S);
    store_floats(plan_.partial_decays + partial(0) + at, decay);
  }

  const int slice, group;
  int begin, end;  // positions along the walk

 private:
  __device__ __forceinline__ int64_t partial(int back) const {
    return (segment_.partial - back) * op_.channels * op_.d_state;
  }

  const DirectionalScan& op_;
  const Plan& plan_;
  const Segment segment_;
  unsigned first_, step_, jump_;  // their products wrap around
  FastDivmod line_;
  int flags_;
};

// Calls visit(job) for each job of this block. All its warps must call this.
template <class Visit>
__device__ __forceinline__ void each_job(const DirectionalScan& op, const Plan& plan,
                                         bool has_outputs, Visit visit) {
  pdl_launch_dependents();
  int first = blockIdx.x;
  const int slice = plan.slices.divmod(first), end = op.is_summed ? op.groups : first + 1;
  for (unsigned number = blockIdx.y;; number += gridDim.y) {
    const Segment segment = plan.segments.find(op.sequences, number, !has_outputs);
    if (segment.sequence < 0) break;
#pragma unroll 1
    for (int group = first; group < end; ++group) {
      visit(Job(op, plan, segment, slice, group, has_outputs));
    }
  }
  pdl_wait();
}

// A lane's place in the rows of a per-token tensor.
template <class T, bool kKept = false>
class Column {
 public:
  __device__ __forceinline__ Column(const Rows& rows, int column)
      : first_(static_cast<const char*>(rows.data) + column * unsigned{sizeof(T)}),
        bytes_(static_cast<unsigned>(rows.stride) * unsigned{sizeof(T)}) {
    if constexpr (kKept) keep(first_);
  }

  __device__ __forceinline__ T* operator[](unsigned token) const {
    return reinterpret_cast<T*>(const_cast<char*>(first_ + uint64_t{token} * bytes_));
  }

 private:
  const char* first_;
  unsigned bytes_;
};

// What both prefill kernels need of a call.
inline std::optional<Declined> prefill_declines(const DirectionalScan& op) {
  if (op.sequences.max_length < kShortestPrefill) return Declined::kTooSmall;
  const int64_t widest = std::max({op.channels * std::max(op.d_state, op.dt_rank), op.x.stride,
                                   op.dt.stride, op.z.stride, op.B.stride, op.C.stride});
  if (std::max(widest, op.sequences.tokens) > INT32_MAX / 8) return Declined::kTooLarge;
  if (op.width * size_of(op.type) % 16) return Declined::kShape;
  if (!rows_aligned(16, op.type, op.x, op.z, op.dt_rank ? Rows{} : op.dt) || !aligned(16, op.y) ||
      !aligned(8, op.A, op.dt_weight, op.state.in, op.state.out)) {
    return Declined::kAlignment;
  }
  return std::nullopt;
}

// How many warps' worth of work there is at once, if one takes `channels` of a whole sequence.
inline int64_t independent_warps(const DirectionalScan& op, int channels) {
  return op.sequences.tokens / op.sequences.max_length * (op.is_summed ? 1 : op.groups) *
         ceil_div(op.width, channels);
}

// With PDL only if each SM gets one block. A kernel that starts early finds the SM's memory divided
// as the kernel before wanted it. That left room for one block in four, and Vim 3.7 times slower.
template <class Kernel, class... Arguments>
void launch_scan(Kernel kernel, dim3 grid, dim3 block, size_t shared, const Context& context,
                 const Arguments&... arguments) {
  if (int64_t{grid.x} * grid.y > context.device().sm_count) {
    return launch(kernel, grid, block, shared, context, arguments...);
  }
  launch_pdl(kernel, grid, block, shared, context, arguments...);
}

// Calls launch(plan, grid, has_outputs) for each pass. A block takes `channels`, in rounds of
// `round` tokens. Only groups that are not summed can be split.
template <class Launch>
void for_each_pass(const DirectionalScan& op, int channels, int round, int64_t splits,
                   const Context& context, Launch launch) {
  constexpr int64_t kMostSplits = 64, kMostRowsOfBlocks = 65535;
  const int64_t slices = ceil_div(op.width, channels), length = op.sequences.max_length;
  Plan plan = {segment(op.sequences, round, splits, kMostSplits), FastDivmod(op.directions.rows),
               FastDivmod(length / op.directions.rows), FastDivmod(slices)};
  const auto grid = [&](int64_t segments) {
    return dim3(slices * (op.is_summed ? 1 : op.groups), std::min(segments, kMostRowsOfBlocks));
  };
  if (plan.segments.partials > 0) {
    const int64_t size = plan.segments.partials * op.channels * op.d_state;
    plan.partial_states = context.scratch<float>(size);
    plan.partial_decays = context.scratch<float>(size);
    launch(plan, grid(plan.segments.partials), false);
  }
  launch(plan, grid(plan.segments.expected), true);
}

}  // namespace ssmrt::cuda::selective
