// Gather copies bytes, a line of the inner axis at a time.
#include "ops/module/gather.h"

#include <atomic>
#include <cstring>

#include "cpu/module/plane.h"
#include "cpu/tasks.h"

HWY_BEFORE_NAMESPACE();
namespace ssmrt::cpu::HWY_NAMESPACE {
namespace {

// Returns whether every index was in range.
template <class Element>
bool gather_lines(const Gather& op, Range lines) {
  const int64_t *from = op.x.strides, *to = op.y.strides;
  bool are_in_range = true;
  for (int64_t line = lines.begin, outer = line / op.count, i = line % op.count; line < lines.end;
       ++line) {
    const int64_t at = i * op.indices.strides[0];
    int64_t index = op.indices.type == DType::kInt64
                        ? static_cast<const int64_t*>(op.indices.data)[at]
                        : static_cast<const int32_t*>(op.indices.data)[at];
    if (index < 0) index += op.length;
    Element* y = static_cast<Element*>(op.y.data) + outer * to[0] + i * to[1];
    if (index < 0 || index >= op.length) {
      are_in_range = false;
      for (int64_t j = 0; j < op.inner; ++j) y[j * to[2]] = 0;
    } else {
      const Element* x = static_cast<const Element*>(op.x.data) + outer * from[0] + index * from[1];
      if (from[2] == 1 && to[2] == 1 && op.inner > 4) {
        std::memcpy(y, x, op.inner * sizeof(Element));
      } else {
        for (int64_t j = 0; j < op.inner; ++j) y[j * to[2]] = x[j * from[2]];
      }
    }
    if (++i == op.count) i = 0, ++outer;
  }
  return are_in_range;
}

}  // namespace

void gather(const Gather& op, const Context& context) {
  const int64_t lines = op.outer * op.count, size = size_of(op.x.type);
  if (lines == 0) return;
  const auto copy = size == 1   ? gather_lines<uint8_t>
                    : size == 2 ? gather_lines<uint16_t>
                    : size == 4 ? gather_lines<uint32_t>
                                : gather_lines<uint64_t>;
  const int64_t threads = useful_threads(context, 8.0 * lines * (op.inner + 8));
  const Split split = split_evenly(lines, lines, 1, threads);
  std::atomic<bool> has_failed{false};
  parallel_for(context, threads, split.parts, [&](int64_t task) {
    if (!copy(op, split[task])) has_failed = true;
  });
  if (has_failed) *op.out_of_range = 1;
}

}  // namespace ssmrt::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
