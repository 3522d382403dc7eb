#include "compiler/memory_plan.h"

#include <cmath>

namespace ssmrt::graph {
namespace {

std::vector<Lifetime> lifetimes_of(const Program& program, const std::vector<int64_t>& rows) {
  const std::vector<Uses> uses = find_uses(program);
  std::vector<Lifetime> lifetimes;
  for (size_t index = 0; index < uses.size(); ++index) {
    const Buffer& buffer = program.buffers[index];
    const auto& [readers, writers] = uses[index];
    if (buffer.place != Place::kArena || writers.empty()) continue;
    const double bytes = 1.0 * rows[buffer.counted_by] * buffer.width * size_of(buffer.type);
    lifetimes.push_back({index, writers.front(),
                         std::max(writers.back(), readers.empty() ? 0 : readers.back()), bytes});
  }
  return lifetimes;
}

}  // namespace

OutOfMemory::OutOfMemory(const std::string& purpose, double bytes)
    : std::runtime_error("cannot allocate memory for " + purpose + " (" +
                         std::to_string(std::llround(std::ceil(std::min(bytes, 0x1p80) / 0x1p20))) +
                         " MiB); free some, or run fewer tokens or a smaller model") {}

int64_t bucket_of(int64_t count) {
  int64_t bucket = 1;
  while (bucket < count) bucket *= 2;
  return bucket;
}

// The largest buffers go first, each into the lowest gap among those that live at the same time.
Layout plan_arena(std::vector<Lifetime> lifetimes, size_t buffer_count) {
  std::sort(lifetimes.begin(), lifetimes.end(), [](const Lifetime& a, const Lifetime& b) {
    return a.bytes != b.bytes ? a.bytes > b.bytes : a.buffer < b.buffer;
  });
  struct Placed {
    int first, last;
    int64_t begin, end;  // in bytes
  };
  Layout layout{std::vector<int64_t>(buffer_count), 0};
  std::vector<Placed> placed;  // by offset
  for (const Lifetime& next : lifetimes) {
    if (next.bytes + layout.bytes > 0x1p48) throw OutOfMemory("a step's activations", next.bytes);
    const int64_t bytes = aligned_size(static_cast<int64_t>(next.bytes));
    int64_t offset = 0;
    for (const Placed& other : placed) {
      if (other.last < next.first || next.last < other.first) continue;
      if (offset + bytes <= other.begin) break;
      offset = std::max(offset, other.end);
    }
    const auto lies_above = [](int64_t own, const Placed& other) { return other.begin > own; };
    placed.insert(std::upper_bound(placed.begin(), placed.end(), offset, lies_above),
                  {next.first, next.last, offset, offset + bytes});
    layout.offsets[next.buffer] = offset;
    layout.bytes = std::max(layout.bytes, offset + bytes);
  }
  return layout;
}

Layout plan_arena(const Program& program, const std::vector<int64_t>& rows) {
  return plan_arena(lifetimes_of(program, rows), program.buffers.size());
}

}  // namespace ssmrt::graph
