// The short sequences of a step, for an op that has a ring (core/ring.h).
#pragma once

#include <functional>
#include <optional>

#include "core/bucket.h"
#include "core/call.h"
#include "core/ring.h"
#include "ops/causal_conv1d.h"
#include "ops/gated_delta_rule.h"
#include "ops/mamba3_scan.h"
#include "ops/selective_scan.h"
#include "ops/ssd_scan.h"

namespace ssmrt {

// The ring's cursors take the place of `op.sequences`.
template <class Op>
struct Replay {
  Op op;
  Ring ring;

  // Only their sizes, for dividing the work.
  Sequences sequences() const {
    return {ring.count, int64_t{ring.count} * ring.max_length, ring.max_length};
  }
  Bucket bucket() const {
    Op sized = op;
    sized.sequences = sequences();
    return sized.bucket().flag("ring", true);
  }
};

#define SSMRT_RING_OPS(X) \
  X(CausalConv1d) X(GatedDeltaRule) X(Mamba3Scan) X(SelectiveScan) X(SsdScan)

template <class Op>
inline constexpr bool kHasRing = false;
#define SSMRT_HAS_RING(Op) \
  template <>              \
  inline constexpr bool kHasRing<Op> = true;
SSMRT_RING_OPS(SSMRT_HAS_RING)
#undef SSMRT_HAS_RING

// The gates of a Mamba-3 entry are three coefficients, and from here on its angles.
inline constexpr int kMamba3Angles = 4;

// The largest states that a GPU's replay kernels take.
inline constexpr int kMostReplayState = 256;
inline constexpr int kMostMamba3State = 128, kMostMamba3HeadDim = 64, kMostMamba3Rank = 4;

// The ring of a node of this type, whose input `name` has `row_shape(name)` for each token. There
// is none if the op has no replay kernel for those sizes.
std::optional<RingLayout> ring_layout(std::string_view op_type,
                                      const std::function<Shape(const char* name)>& row_shape,
                                      bool is_on_gpu);

}  // namespace ssmrt
