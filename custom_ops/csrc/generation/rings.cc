#include "generation/rings.h"

namespace ssmrt::generation {

Rings::Rings(const Signature& signature, int64_t slots, graph::Device& device) {
  if (signature.rings.empty()) return;
  const double total = 1.0 * slots * signature.info.ring_bytes;
  if (total < 0x1p48) memory_ = device.allocate_zeroed(slots * signature.info.ring_bytes);
  if (!memory_) throw graph::OutOfMemory("the rings of last inputs", total);
  auto* next = reinterpret_cast<float*>(memory_.get());
  for (const auto& [port, layout] : signature.rings) {
    rings_[port] = {layout, next, nullptr, 0, 0, false};
    next += slots * layout.slot_floats;
  }
  records_.resize(slots);
}

// The ops refuse a slot that is out of range.
Rings::Record Rings::record_of(int32_t slot) const {
  return static_cast<size_t>(slot) < records_.size() ? records_[slot] : Record{};
}

Rings::Record Rings::truncated(int32_t slot, int32_t length) const {
  Record record = record_of(slot);
  if (record.drafts == 0) return record;
  const int32_t sure = record.length - record.drafts;
  if (length < sure || length > record.length) {
    throw InvalidArgument("slot " + std::to_string(slot) + " has " + std::to_string(sure) +
                          " tokens and " + std::to_string(record.drafts) +
                          " drafts, so its length cannot be " + std::to_string(length));
  }
  return {length, record.first, static_cast<int8_t>(record.entries - (record.length - length)), 0};
}

RingCursor Rings::resume(const SsmrtChunk& chunk) const {
  const Record record = chunk.past_length ? truncated(chunk.slot, chunk.past_length) : Record{};
  const int8_t checkpoint = record.entries ? 0 : RingCursor::kDeferred;
  return {chunk.slot, 0, 0, record.entries, record.first, checkpoint, chunk.past_length == 0};
}

void Rings::take_tokens(RingCursor& cursor, const SsmrtChunk& chunk, int32_t token, bool defers) {
  const bool has_room = defers && !cursor.is_fresh && cursor.held + chunk.length <= kRingTokens;
  cursor.token = token;
  cursor.length = static_cast<int8_t>(chunk.length);
  cursor.checkpoint =
      has_room ? RingCursor::kDeferred : static_cast<int8_t>(chunk.length - chunk.drafts);
}

void Rings::advance(const RingCursor& cursor, int32_t length, int32_t drafts) {
  if (records_.empty()) return;
  const bool writes = cursor.checkpoint != RingCursor::kDeferred;
  const int written = writes ? cursor.held + cursor.checkpoint : 0;
  records_[cursor.slot] = {length, static_cast<int8_t>((cursor.first + written) % kRingEntries),
                           static_cast<int8_t>(cursor.held + cursor.length - written),
                           static_cast<int8_t>(drafts)};
}

void Rings::truncate(int32_t slot, int32_t length) {
  if (record_of(slot).drafts) records_[slot] = truncated(slot, length);
}

RingCursor Rings::flush(int32_t slot) const {
  const Record record = record_of(slot);
  if (record.drafts) {
    throw InvalidArgument("slot " + std::to_string(slot) +
                          " has drafts; say how many tokens to keep with ssmrt_context_truncate");
  }
  const int8_t checkpoint = record.entries ? 0 : RingCursor::kDeferred;
  return {slot, 0, 0, record.entries, record.first, checkpoint};
}

}  // namespace ssmrt::generation
