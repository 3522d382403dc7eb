// Translates the kernel calls of a step of one token into the persistent kernel's instructions.
#pragma once

#include <map>

#include "core/call.h"
#include "cuda/persistent/schedule.h"
#include "ops/cached_attention.h"
#include "ops/gemm.h"
#include "ops/ssd_scan.h"
#include "tune/candidate.h"

namespace ssmrt::cuda::persistent {

// The planner throws this at the first call that it cannot translate.
struct Refusal {
  Declined reason;
};

class Planner {
 public:
  // What calls write to the arena stays inside the kernel. Anything else is an output, and is
  // stored.
  Planner(int blocks, const char* arena, int64_t arena_bytes)
      : blocks_(blocks), arena_(arena), arena_bytes_(arena_bytes) {}

  void add(const Schema& schema, Call& call, const Mirror& indices);
  void add(const Pointwise& map);
  Fused add(const Gemm& gemm);

  Program finish(int shared_memory);

 private:
  struct Written {
    Slice slice;
    DType type;
  };

  void add(const RmsNorm& op);
  void add(const SsdScan& op);
  void add(const CachedAttention& op);
  void add(const Moe& op);
  Slice add_map(Slice x, std::optional<Slice> other, const Epilogue& epilogue);
  Slice add_copy(Slice x, std::optional<Slice> other, const Epilogue& epilogue);
  Slice add_norm(const RmsNorm& op);
  Slice add_gemv(const Gemv& whole, const Slice& x, const std::optional<Slice>& routes);
  void add_convolution(Gemv& gemv, const Gemm& gemm);
  void note_sequence(const Sequences& sequences);

  // The vector that a call reads at `data`: an earlier result, or else a tensor that it loads.
  Slice find(const void* data, DType type, int64_t width);
  Slice load(const Operand& tensor, const int32_t* row, int64_t width);
  Slice in_fours(const Slice& slice) const;
  Slice in_mailbox(const Slice& slice) const;
  Slice in_shared(const Slice& slice);
  // Notes that a call's result at `data` is `slice`, and stores it if it is an output.
  void define(void* data, DType type, const Slice& slice, bool is_stored = false);
  bool is_in_arena(const void* data) const;

  int blocks_;
  const char* arena_;
  int64_t arena_bytes_;
  Schedule schedule_;
  std::map<const char*, Written> written_;       // by address
  std::map<int, std::pair<Slice, Slice>> sums_;  // the operands of each value that is a sum
  std::optional<Sequences> sequence_;
  int64_t gemvs_ = 0, reread_bytes_ = 0;
};

}  // namespace ssmrt::cuda::persistent
