// Running sequences together, step by step, until each has reached its goal.
#pragma once

#include "generation/reply.h"

namespace ssmrt::generation {

struct Job {
  Sequence* sequence;
  // Without a reply or logits, the goal is the state before the last token.
  std::optional<Reply> reply{};
  bool wants_logits = false;  // which go to the sequence
};

// The sequences are distinct, not empty, and of one pool, whose lock the caller holds.
void run_jobs(std::vector<Job>& jobs);

}  // namespace ssmrt::generation
