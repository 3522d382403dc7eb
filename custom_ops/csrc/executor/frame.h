// One run of a program, with all sizes and addresses known.
#pragma once

#include <vector>

#include "compiler/memory_plan.h"
#include "core/packing.h"
#include "executor/device.h"
#include "executor/weights.h"

namespace ssmrt::graph {

struct Frame {
  const Program& program;
  const Weights& weights;
  const Layout& layout;
  char* arena;
  const std::vector<Tensor>& inputs;  // with the index inputs replaced by their copies in `indices`
  const std::vector<void*>& outputs;
  const Mirror& indices;
  bool may_be_replayed;
  size_t step_count;  // the steps after these are skipped
  const Packing* packing = nullptr;
  const RingCursor* cursors = nullptr;  // the packing's, on the device

  // Throws InvalidArgument if a step would refuse its indices, or read outside a table.
  void check(const Step& step, const std::vector<SourceTensor>& declared) const;
  void enqueue(const Step& step, Queue& queue) const;

  int64_t rows(const View& view) const { return inputs[program[view].counted_by].shape[0]; }
  // Null if the view is absent.
  void* address(const View& view) const;
  Tensor tensor(const View& view) const;
  Operand operand(const View& view) const;
  // Absent unless the run has a packing and the op has slots.
  std::optional<Ring> ring(const OpStep& step) const;
};

}  // namespace ssmrt::graph
