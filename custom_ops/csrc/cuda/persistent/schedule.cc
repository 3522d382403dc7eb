#include "cuda/persistent/schedule.h"

#include <algorithm>
#include <map>

namespace ssmrt::cuda::persistent {
namespace {

constexpr int kLargestSlot = 8192, kSmallestSlot = 4096;

int64_t divided(int64_t a, int64_t b) { return (a + b - 1) / b; }
int64_t rounded(int64_t a, int64_t b) { return divided(a, b) * b; }

}  // namespace

Instruction& Schedule::add(Kind kind) {
  // A constant is loaded where the step has got to, and so is not kept for long.
  const int level = kind == Kind::kLoad && !nodes_.empty() ? nodes_.back().level : 0;
  return nodes_.emplace_back(Node{Instruction(kind), level, false, {}, {}}).instruction;
}

void Schedule::reads(Words& field, const Slice& slice) {
  Node& node = nodes_.back();
  node.reads.push_back({&field, slice});
  node.level = std::max(node.level, level(slice));
}

void Schedule::writes(Words& field, const Slice& slice) {
  nodes_.back().writes.push_back({&field, slice});
  Value& value = values_[slice.value];
  value.writers.push_back(&nodes_.back());
  // Only a GEMV can leave a result unposted.
  value.is_read = value.space == Space::kMailbox && nodes_.back().instruction.kind != Kind::kGemv;
}

Slice Schedule::new_value(Space space, int64_t width) {
  values_.push_back({space, width});
  return {static_cast<int>(values_.size()) - 1, 0, width};
}

Slice Schedule::writes_new(Words& field, Space space, int64_t width) {
  const Slice slice = new_value(space, width);
  writes(field, slice);
  return slice;
}

int Schedule::level(const Slice& slice) const {
  return values_[slice.value].writers[0]->level + (space(slice) == Space::kMailbox);
}

void Schedule::hurry() { hurry(nodes_.back(), nodes_.back().level - 1); }

void Schedule::hurry(Node& node, int from_level) {
  if (node.level < from_level || node.is_urgent) return;
  node.is_urgent = true;
  for (const Use& use : node.reads) {
    for (Node* writer : values_[use.slice.value].writers) hurry(*writer, from_level);
  }
}

// Marks the values that are read, and leaves out each Map whose result is not.
std::vector<Schedule::Node*> Schedule::needed_nodes() {
  std::vector<Node*> needed;
  for (auto node = nodes_.rbegin(); node != nodes_.rend(); ++node) {
    const bool is_map = node->instruction.kind == Kind::kMap;
    if (is_map && !values_[node->writes[0].slice.value].is_read) continue;
    for (const Use& use : node->reads) values_[use.slice.value].is_read = true;
    needed.push_back(&*node);
  }
  return {needed.rbegin(), needed.rend()};
}

// A norm of one group that only GEMVs read leaves its divisor to them, which saves it a barrier and
// a second pass.
void Schedule::defer_divisors(const std::vector<Node*>& nodes) {
  std::map<int, std::vector<Node*>> readers;
  for (Node* node : nodes) {
    for (const Use& use : node->reads) readers[use.slice.value].push_back(node);
  }
  const auto is_gemv = [](const Node* node) { return node->instruction.kind == Kind::kGemv; };
  for (Node* node : nodes) {
    if (node->instruction.kind != Kind::kNorm || node->instruction.norm.groups > 1) continue;
    const Slice shares = node->writes[0].slice, y = node->writes[1].slice;
    const std::vector<Node*>& own = readers[y.value];
    if (!std::all_of(own.begin(), own.end(), is_gemv)) continue;
    node->instruction.norm.divides = false;
    for (Node* gemv : own) gemv->reads.push_back({&gemv->instruction.gemv.squares, shares});
  }
}

bool Schedule::divide_into_tiles(Node& node, int slot_bytes) {
  if (node.instruction.kind == Kind::kGemv) {
    Gemv& op = node.instruction.gemv;
    const int size = size_of(op.weight_type), quads = op.choices * op.halves * op.quads.value;
    // A small layer is cut finer than the slots require, so that more warps share it.
    const int64_t pieces = std::max<int64_t>(divided(op.k * size, slot_bytes / kTileRows),
                                             std::min(kConsumerWarps / quads, op.k * size / 1024));
    op.piece_size = rounded(divided(op.k, pieces), 256 / size);
    op.pieces = Divisor::of(divided(op.k, op.piece_size));
    op.tiles = quads * op.pieces.value;
    values_[node.writes.back().slice.value].width = kTileRows * op.tiles;
  }
  if (node.instruction.kind == Kind::kAttend || node.instruction.kind == Kind::kMerge) {
    Attention& op = node.instruction.attention;
    op.tile_tokens = 16;
    while (op.tile_tokens && (op.page_size % op.tile_tokens ||
                              2 * op.tile_tokens * op.head_dim * size_of(op.type) > slot_bytes)) {
      op.tile_tokens /= 2;
    }
    return op.tile_tokens > 0;
  }
  return true;
}

// Places the widest values first, each at the lowest offset that is free for its whole life.
int64_t Schedule::allocate_shared(const std::vector<Node*>& order) {
  struct Life {
    Value* value;
    size_t first, last;
  };
  std::map<int, Life> by_value;
  for (size_t at = 0; at < order.size(); ++at) {
    for (const auto* uses : {&order[at]->writes, &order[at]->reads}) {
      for (const Use& use : *uses) {
        Value& value = values_[use.slice.value];
        if (value.space != Space::kShared) continue;
        by_value.try_emplace(use.slice.value, Life{&value, at, at}).first->second.last = at;
      }
    }
  }
  std::vector<Life> lives;
  for (const auto& entry : by_value) lives.push_back(entry.second);
  std::stable_sort(lives.begin(), lives.end(),
                   [](const Life& a, const Life& b) { return a.value->width > b.value->width; });

  std::multimap<int64_t, Life> placed;  // by offset
  int64_t most = 0;
  for (const Life& life : lives) {
    int64_t offset = 0;
    for (const auto& [start, other] : placed) {
      if (other.last < life.first || life.last < other.first) continue;
      if (offset + life.value->width <= start) break;
      offset = std::max(offset, rounded(start + other.value->width, 4));
    }
    placed.emplace(life.value->offset = offset, life);
    most = std::max(most, offset + life.value->width);
  }
  return most;
}

Program Schedule::encode(const std::vector<Node*>& order) {
  Program program{};
  for (Value& value : values_) {
    if (value.space != Space::kMailbox || !value.is_read) continue;
    value.offset = program.mailbox_words;
    program.mailbox_words += rounded(value.width, 32);
  }
  std::map<const Node*, int> numbers;
  for (Node* node : order) {
    for (const auto* uses : {&node->writes, &node->reads}) {
      for (const auto& [field, slice] : *uses) {
        const Value& value = values_[slice.value];
        const bool is_needed = value.space == Space::kShared || value.is_read;
        *field = {is_needed ? value.space : Space::kAbsent,
                  static_cast<int>(value.offset + slice.offset)};
        if (field == &node->instruction.gemv.routes && node->instruction.kind == Kind::kGemv) {
          node->instruction.gemv.routed_by = numbers.at(value.writers[0]);
        }
      }
    }
    if (node->instruction.kind == Kind::kGemv && !program.instructions.empty()) {
      Instruction& last = program.instructions.back();
      last.feeds_gemv = last.kind == Kind::kMap || last.kind == Kind::kNorm;
    }
    numbers[node] = static_cast<int>(program.instructions.size());
    program.instructions.push_back(node->instruction);
  }
  return program;
}

// Instructions run in the order of their levels, so that independent branches of a layer wait for
// the mailbox together and not in turn. But a router and its routing come before the rest, such as
// a shared expert, which then runs while the chosen experts' weights are on their way.
std::pair<int, int> Schedule::Node::rank() const {
  if (instruction.kind == Kind::kRoute) return {level - 1, 0};
  return {level, !is_urgent};
}

std::optional<Program> Schedule::finish(int shared_memory) {
  std::vector<Node*> order = needed_nodes();
  defer_divisors(order);
  std::stable_sort(order.begin(), order.end(),
                   [](const Node* a, const Node* b) { return a->rank() < b->rank(); });
  for (int slot_bytes = kLargestSlot; slot_bytes >= kSmallestSlot; slot_bytes -= 1024) {
    for (Node* node : order) {
      if (!divide_into_tiles(*node, slot_bytes)) return std::nullopt;
    }
    const int64_t ring_at = rounded(sizeof(Control) + sizeof(float) * allocate_shared(order), 128);
    if (ring_at + kSlots * slot_bytes > shared_memory) continue;
    Program program = encode(order);
    if (program.mailbox_words > INT32_MAX) return std::nullopt;
    program.ring_at = ring_at;
    program.slot_bytes = slot_bytes;
    return program;
  }
  return std::nullopt;
}

}  // namespace ssmrt::cuda::persistent
