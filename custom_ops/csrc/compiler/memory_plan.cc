#include "compiler/memory_plan.h"

#include <cmath>

namespace ssmrt::graph {
namespace {

struct Lifetime {
  size_t buffer;
  int first, last;  // steps
  int64_t bytes, offset;
};

std::vector<Lifetime> lifetimes_of(const Program& program, const std::vector<int64_t>& rows) {
  const std::vector<Uses> uses = find_uses(program);
  std::vector<Lifetime> lifetimes;
  for (size_t index = 0; index < uses.size(); ++index) {
    const Buffer& buffer = program.buffers[index];
    const auto& [readers, writers] = uses[index];
    if (buffer.place != Place::kArena || writers.empty()) continue;
    const double bytes = 1.0 * rows[buffer.counted_by] * buffer.width * size_of(buffer.type);
    if (bytes > 0x1p48) throw OutOfMemory("a step's activations", bytes);
    lifetimes.push_back({index, writers.front(),
                         std::max(writers.back(), readers.empty() ? 0 : readers.back()),
                         aligned_size(static_cast<int64_t>(bytes)), 0});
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
Layout plan_arena(const Program& program, const std::vector<int64_t>& rows) {
  std::vector<Lifetime> waiting = lifetimes_of(program, rows);
  std::sort(waiting.begin(), waiting.end(), [](const Lifetime& a, const Lifetime& b) {
    return a.bytes != b.bytes ? a.bytes > b.bytes : a.buffer < b.buffer;
  });
  Layout layout{std::vector<int64_t>(program.buffers.size()), 0};
  std::vector<Lifetime> placed;  // by offset
  for (Lifetime& next : waiting) {
    for (const Lifetime& other : placed) {
      if (other.last < next.first || next.last < other.first) continue;
      if (next.offset + next.bytes <= other.offset) break;
      next.offset = std::max(next.offset, other.offset + other.bytes);
    }
    const auto lies_above = [&](const Lifetime& other) { return other.offset > next.offset; };
    placed.insert(std::find_if(placed.begin(), placed.end(), lies_above), next);
    layout.offsets[next.buffer] = next.offset;
    layout.bytes = std::max(layout.bytes, next.offset + next.bytes);
  }
  return layout;
}

}  // namespace ssmrt::graph
