// The part of a Moe's arguments that decides which experts a token takes.
#pragma once

#include "ops/moe.h"

namespace ssmrt::cuda::moe {

struct Router {
  static Router of(const Moe& op) {
    return {op.score_bias,
            static_cast<int>(op.experts),
            static_cast<int>(op.top_k),
            static_cast<int>(op.groups),
            static_cast<int>(op.top_groups),
            op.scale,
            op.sigmoid,
            op.normalize};
  }

  // The shared memory that routing one token needs: scores, ranks and the groups' strengths.
  SSMRT_INLINE int scratch_words() const { return 2 * experts + groups; }

  const float* score_bias;
  int experts, top_k, groups, top_groups;
  float scale;
  bool sigmoid, normalize;
};

}  // namespace ssmrt::cuda::moe
