// One block's segment of the chunked scan: where it lies, and the states that enter and leave it.
//
// A whole sequence takes one pass. A split one takes two: the first saves each segment's partial
// state, and the second folds those into the state that enters each segment, and writes y.
#pragma once

#include "cuda/scan/chunked_sm80/epilogue.cuh"
#include "cuda/scan/chunked_sm80/gemms.cuh"
#include "cuda/scan/chunked_sm80/rotary.cuh"

namespace ssmrt::cuda {

struct ChunkedPlan {
  Segmentation segments;
  int slices;  // blocks across a head
  void* partial_states = nullptr;
  float* partial_angles = nullptr;
};

template <class T, int kSlabs>
struct ChunkMemory {
  // One buffer of a state of 256 fits a card with 100 KB, and two blocks then fit a larger one.
  static constexpr int kBuffers = kSlabs <= 2 ? 2 : 1;

  ChunkTiles<kSlabs> tiles[kBuffers];
  char mix[kTileBytes];
  ChunkWeights weights[2];
  RotaryMemory<T> rotation;
  OutputFactors factors;
  ChunkCoefficients steps;

  __device__ __forceinline__ ChunkTiles<kSlabs>& tiles_of(int stage) {
    return tiles[stage % kBuffers];
  }

  static __device__ __forceinline__ ChunkMemory& shared() {
    return *reinterpret_cast<ChunkMemory*>(shared_memory());
  }
};

// kOutputs is false in the first pass. There the block of segment i scans segment i - 1 from zero,
// and saves it as partial state i. Number 0 is a copy of the initial state, which the last segment
// may overwrite before the first has started.
template <class Op, bool kOutputs>
class ChunkJob {
 public:
  ChunkWork work;

  // Calls visit(job) for each job of this block. All its warps must call this.
  template <class Visit>
  static __device__ __forceinline__ void each(const Op& op, const ChunkedPlan& plan, Visit visit) {
    const unsigned width = op.heads * plan.slices;
    for (unsigned number = blockIdx.x / width;; number += gridDim.x / width) {
      const Segment segment = plan.segments.find(op.sequences, number, !kOutputs);
      if (segment.sequence < 0) return;
      visit(ChunkJob(op, plan, segment, blockIdx.x % width));
    }
  }

  __device__ __forceinline__ int sequence() const { return segment_.sequence; }
  __device__ __forceinline__ bool ends_sequence() const {
    return kOutputs && segment_.index + 1 == segment_.count;
  }

  template <class T, int kSlabs>
  __device__ __forceinline__ void load_state(ChunkState<kSlabs>& state) const {
    if (kOutputs && segment_.count > 1) {
      float weight = 1;
      for (int i = 0; i <= segment_.index; ++i) {
        state.add(partial<kSlabs>(i), weight);
        weight *= partial<kSlabs>(i).decay;
      }
    } else if (!back()) {
      state.load(op_, work, sequence());
      if constexpr (Recurrence<Op>::kTrapezoid) {
        state.template add_previous_token<T>(op_, work, sequence());
      }
    }
  }

  template <int kSlabs>
  __device__ __forceinline__ void store_state(ChunkState<kSlabs>& state,
                                              float log2_decay = 0) const {
    if constexpr (!kOutputs) state.save(partial<kSlabs>(0), approx_exp2(log2_decay));
    if (ends_sequence()) state.store(op_, work, sequence());
  }

  __device__ __forceinline__ void load_angles(float* angles) const {
    const int j = chunk_thread();
    if (j >= op_.pairs) return;
    float angle = 0;
    if (segment_.count > 1) {
      for (int i = segment_.index; i >= back(); --i) {
        angle = wrap_angle(angle + plan_.partial_angles[partial_number(i) * op_.pairs + j]);
      }
    } else if (const float* before = op_.angle_state.before(op_.sequences, sequence())) {
      angle = before[work.head * op_.pairs + j];
    }
    angles[j] = angle;
  }

 private:
  __device__ __forceinline__ ChunkJob(const Op& op, const ChunkedPlan& plan, const Segment& segment,
                                      int column)
      : op_(op), plan_(plan), segment_(segment), column_(column) {
    const int skipped = (segment.index - back()) * plan.segments.length;
    work.head = column / plan.slices;
    work.group = work.head / (static_cast<int>(op.heads) / static_cast<int>(op.groups));
    work.channel = column % plan.slices * kTileSide;
    work.first = token_at(op, segment.sequence, skipped);
    work.rest = __shfl_sync(kFullMask, int(op.sequences.length(segment.sequence)), 0) - skipped;
    work.length = kOutputs || back() ? min(work.rest, plan.segments.length) : 0;
  }

  // 1 if this block scans the segment before its own.
  __device__ __forceinline__ int back() const { return !kOutputs && segment_.index > 0; }

  // The partial state of the segment that lies `before` segments back.
  __device__ __forceinline__ int partial_number(int before) const {
    return (segment_.partial - before) * static_cast<int>(op_.heads) * plan_.slices + column_;
  }

  template <int kSlabs>
  __device__ __forceinline__ PartialState<kSlabs>& partial(int before) const {
    return static_cast<PartialState<kSlabs>*>(plan_.partial_states)[partial_number(before)];
  }

  const Op& op_;
  const ChunkedPlan& plan_;
  Segment segment_;
  int column_;
};

struct NoRotary {
  template <class... Arguments>
  __device__ NoRotary(const Arguments&...) {}
};

template <class Op, class T>
using RotaryOf = std::conditional_t<Recurrence<Op>::kRotary, ChunkRotary<T>, NoRotary>;

}  // namespace ssmrt::cuda
