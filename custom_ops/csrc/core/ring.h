// State replay: a ring of each slot's last inputs, which its recurrent state does not include yet.
//
// The state in the pool is a checkpoint, and the true state is the checkpoint advanced by the ring.
// A decode step then only reads the pool, and writes it once in several tokens. A drafted token
// stays in the ring until it is accepted, so it is undone by forgetting its entry.
#pragma once

#include "core/arguments.h"

namespace ssmrt {

// The most new tokens of a sequence in a step on the ring, and the most entries that it resumes
// from.
inline constexpr int kRingTokens = 8;
// So a step never overwrites an entry that it reads.
inline constexpr int kRingEntries = 2 * kRingTokens;

// One sequence's part in a step. Its entries count from the oldest: 0 to held - 1 are in the ring,
// and new token t is entry held + t. The new tokens after the checkpoint go into the ring.
// A checkpoint always includes at least one entry.
struct alignas(16) RingCursor {
  static constexpr int8_t kDeferred = -1;

  int32_t slot = 0;
  int32_t token = 0;  // the first of its new tokens, among all of the step's
  int8_t length = 0;  // of those
  int8_t held = 0;
  int8_t first = 0;               // where entry 0 lies in the ring
  int8_t checkpoint = kDeferred;  // the state is written after this many of the new tokens
  int32_t is_fresh = 0;           // the state starts as zeros, whatever its row holds

  SSMRT_INLINE bool is_idle() const { return length == 0 && checkpoint == kDeferred; }
  SSMRT_INLINE bool keeps(int new_token) const { return new_token >= checkpoint; }
  // Whether the state is written after new token t. The newest entry of the ring is t = -1.
  SSMRT_INLINE bool writes_after(int t) const { return t + 1 == checkpoint && t >= -1; }

  // As State::before and State::after.
  template <typename T = float>
  SSMRT_INLINE const T* before(const State& state) const {
    return is_fresh ? nullptr : static_cast<const T*>(state.in) + slot * state.row_size;
  }
  template <typename T = float>
  SSMRT_INLINE T* after(const State& state) const {
    return static_cast<T*>(state.out) + slot * state.row_size;
  }
};

// A part of a slot's ring, of the shape (parts, kRingEntries, width). It starts at a multiple of
// 16 bytes.
struct RingField {
  int32_t start, width;
};

// What the fields hold is up to an op's GPU kernels, and ops/replay.cc gives their sizes. The CPU
// keeps a token's inputs in the same room.
struct RingLayout {
  RingField keys, values, gates;
  int64_t slot_floats;
};

// One op's rings in one step, in the memory of the device that runs it.
struct Ring : RingLayout {
  float* memory;
  const RingCursor* cursors;
  int32_t count, max_length;  // of the cursors, and an upper bound of their lengths
  // Whether it writes the state of sequences that the op's other kernels then prefill.
  bool precedes_prefill;

  SSMRT_INLINE float* entry(const RingCursor& cursor, RingField field, int64_t part,
                            int number) const {
    const int row =
        static_cast<int>(part) * kRingEntries + ((cursor.first + number) & (kRingEntries - 1));
    return memory + cursor.slot * slot_floats + (field.start + row * field.width);
  }
};

}  // namespace ssmrt
