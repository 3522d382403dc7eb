// What the kernels of the SSD scan's backward pass hand to each other.
//
// Tokens are cut into chunks of 64, a head's channels into slices of 64, and d_state into passes.
// Slices and passes are independent scans, whose shares of a gradient add up.
#pragma once

#include "cuda/scan/backward/chunks.cuh"
#include "cuda/scan/backward/sums.cuh"

namespace ssmrt::cuda::backward {

inline constexpr int kSide = 64;
using SsdChunks = Chunks<kSide>;

// For each token of one chunk and head. Tokens past the end have a delta of zero.
struct alignas(16) ChunkDecays {
  float delta[kSide];
  float since_start[kSide];  // the decay from the chunk's start through the token
  float until_end[kSide];    // from after the token to the chunk's end
  float carried[kSide];      // that times delta
  float exponent[kSide];     // log2 of since_start
  float remainder[kSide];    // the rounding error of that
};

// For one chunk, slice and pass, the terms of the gradients of dt, A, D and dt_bias. S is the
// state that enters the chunk, V the gradient of the one that leaves it, dy that of y, and
// T_ij = (dy_i . x_j) (C_i . B_j) times the decay from token j to token i.
struct alignas(16) ChunkTerms {
  float pairs_from[kSide];    // by token j: T_ij summed over i >= j
  float pairs_across[kSide];  // by token k: T_ij delta_j summed over j < k <= i
  float written[kSide];       // by token: x V B
  float read[kSide];          // by token: dy S C
  float overlap[kSide];       // by channel: S . V
  float skipped[kSide];       // by channel: x . dy
};

struct SsdPlan {
  int64_t slices, passes;
  int64_t parts;                   // the blocks that share the heads of a chunk and group
  ChunkDecays* decays;             // (chunks, heads)
  ChunkTerms* terms;               // (chunks, heads, slices, passes)
  void *states, *state_gradients;  // S and V: (chunks, heads, head_dim, d_state)
  PartialSums B, C;                // a copy for each part
};

SSMRT_INLINE int clipped(int64_t rest) { return rest < kSide ? rest : kSide; }

// A block that carries a slice and pass of S forward through a sequence, or of V backward, and
// leaves it at every chunk. Both move by  state <- decay state + (factors rows)^T projections.
class Sweep {
 public:
  static int64_t blocks(const SsdScan& op, const SsdPlan& plan) {
    return 2 * op.sequences.count * op.heads * plan.slices * plan.passes;
  }

  __device__ __forceinline__ Sweep(const Backward<SsdScan>& op, const SsdPlan& plan, int pass_width)
      : op_(op), plan_(plan) {
    const SsdScan& scan = op.scan;
    Coordinates block{blockIdx.x};
    const int64_t element = block.next(plan.passes) * pass_width;
    const int64_t channel = block.next(plan.slices) * kSide;
    head_ = block.next(scan.heads);
    backward = block.next(2);
    sequence_ = block.rest;
    begin_ = scan.sequences.begin(sequence_);
    length_ = scan.sequences.length(sequence_);
    first_ = SsdChunks{scan.sequences}.first_of(sequence_);
    chunks = ceil_div(length_, kSide);
    channels = clipped(scan.head_dim - channel);
    elements = min(scan.d_state - element, int64_t{pass_width});
    rows = backward ? op.gradients.y : scan.x;
    projections = backward ? scan.C : scan.B;
    row_column = head_ * scan.head_dim + channel;
    projection_column = head_ / (scan.heads / scan.groups) * scan.d_state + element;
    corner_ = row_column * scan.d_state + element;
  }

  // These take the number of chunks that the sweep has passed.
  __device__ __forceinline__ int64_t token(int64_t passed) const {
    return begin_ + chunk(passed) * kSide;
  }
  __device__ __forceinline__ int tokens(int64_t passed) const {
    return clipped(length_ - chunk(passed) * kSide);
  }
  __device__ __forceinline__ const ChunkDecays& decays(int64_t passed) const {
    return plan_.decays[(first_ + chunk(passed)) * op_.scan.heads + head_];
  }
  __device__ __forceinline__ const float* factors(int64_t passed) const {
    return backward ? decays(passed).since_start : decays(passed).carried;
  }
  template <class T>
  __device__ __forceinline__ T* boundary(int64_t passed) const {
    return static_cast<T*>(backward ? plan_.state_gradients : plan_.states) +
           (first_ + chunk(passed)) * op_.scan.state.row_size + corner_;
  }

  // The corner of what the sweep starts from; null for zeros.
  __device__ __forceinline__ const float* start() const {
    const float* from = backward ? op_.gradients.new_state + row() : before();
    return from ? from + corner_ : nullptr;
  }
  // The corner of the initial state's gradient, where a backward sweep ends.
  __device__ __forceinline__ float* end() const { return op_.gradients.state + row() + corner_; }
  // Whether the sequence starts from zeros, in which case that gradient is zero.
  __device__ __forceinline__ bool is_fresh() const { return !before(); }

  bool backward;
  int channels, elements;
  int64_t chunks;
  Rows rows, projections;
  int64_t row_column, projection_column;

 private:
  __device__ __forceinline__ int64_t chunk(int64_t passed) const {
    return backward ? chunks - 1 - passed : passed;
  }
  __device__ __forceinline__ int64_t row() const {
    return op_.scan.sequences.slot(sequence_) * op_.scan.state.row_size;
  }
  __device__ __forceinline__ const float* before() const {
    return op_.scan.state.before(op_.scan.sequences, sequence_);
  }

  const Backward<SsdScan>& op_;
  const SsdPlan& plan_;
  int64_t sequence_, head_, begin_, length_, first_, corner_;
};

// One slice of one head, in one chunk and pass.
struct Slice {
  int head, channel, channels;
  int64_t column;    // in a row of x
  int64_t boundary;  // in the states and their gradients
  const ChunkDecays* decays;
  ChunkTerms* terms;
};

// A block that differentiates one chunk and pass for some slices of one group, one after another,
// so that it can sum their gradients of B and C in registers.
class ChunkShare {
 public:
  static int64_t blocks(const SsdScan& op, const SsdPlan& plan) {
    return SsdChunks{op.sequences}.numbers() * op.groups * plan.parts;
  }

  __device__ __forceinline__ ChunkShare(const SsdScan& op, const SsdPlan& plan, int pass,
                                        int pass_width)
      : op_(op), plan_(plan), pass_(pass), element_(pass * pass_width) {
    Coordinates block{blockIdx.x};
    part_ = block.next(plan.parts);
    const int64_t group = block.next(op.groups), per_group = op.heads / op.groups * plan.slices;
    number_ = block.rest;
    const Chunk chunk = SsdChunks{op.sequences}[number_];
    token = op.sequences.begin(chunk.sequence) + chunk.skipped;
    tokens = chunk.tokens;
    elements = min(op.d_state - element_, int64_t{pass_width});
    projection_column = group * op.d_state + element_;
    begin = group * per_group + part_ * per_group / plan.parts;
    end = group * per_group + (part_ + 1) * per_group / plan.parts;
  }

  __device__ __forceinline__ Slice operator[](unsigned slice) const {
    const unsigned slices = plan_.slices;
    const int head = slice / slices, channel = slice % slices * kSide;
    const int64_t column = head * op_.head_dim + channel, heads_before = number_ * op_.heads;
    return {head,
            channel,
            clipped(op_.head_dim - channel),
            column,
            number_ * op_.state.row_size + column * op_.d_state + element_,
            plan_.decays + heads_before + head,
            plan_.terms + (heads_before * slices + slice) * plan_.passes + pass_};
  }

  // Where this block's share of the gradient of B or C goes, for one token of the chunk.
  __device__ __forceinline__ float* share_of(const PartialSums& sums, int row) const {
    return sums[part_] + (token + row) * op_.groups * op_.d_state + projection_column;
  }

  // Later passes add to the gradient of x that this one writes.
  __device__ __forceinline__ bool is_first_pass() const { return pass_ == 0; }

  int64_t token, projection_column;
  int tokens, elements;
  int begin, end;  // among the slices of all heads

 private:
  const SsdScan& op_;
  const SsdPlan& plan_;
  int pass_, element_, part_, number_;
};

}  // namespace ssmrt::cuda::backward
