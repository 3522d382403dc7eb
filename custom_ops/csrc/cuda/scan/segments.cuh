// Segments: the pieces that long sequences are cut into when sequences x heads cannot fill the GPU.
//
// The host knows only the number of sequences, of tokens, and the longest length. So it chooses a
// segment length, and each block finds its own segment from the offsets.
#pragma once

#include <algorithm>

#include "cuda/arch/warp_reduce.cuh"
#include "cuda/runtime/launch.cuh"

namespace ssmrt::cuda {

// Sequences shorter than this have no segments: they are left to a kernel for single steps.
inline constexpr int64_t kShortestChunked = 2;

// False if every sequence is certain to be longer than that.
inline bool may_have_steps(const Sequences& sequences) {
  return sequences.tokens - (sequences.count - 1) * sequences.max_length < kShortestChunked;
}

struct Segment {
  int sequence;  // negative past the last segment
  int index;     // among the segments of its sequence
  int count;     // of those
  int record;    // among the segments of all sequences that have several
};

struct Segmentation {
  static constexpr int kMostPerSequence = 16;

  int length;        // tokens in a segment
  int longest;       // segments in the longest sequence
  int64_t expected;  // about how many segments there are, which sizes the grid
  int64_t records;   // at most how many belong to sequences that have several

  // Segment `number`, counting only the sequences that have several if `records_only`. A whole warp
  // calls this.
  __device__ __forceinline__ Segment find(const Sequences& sequences, unsigned number,
                                          bool records_only) const {
    Segment found = {-1, 0, longest, static_cast<int>(number)};
    if (sequences.offsets) {
      search(sequences, number, records_only, found);
    } else if (number / longest < sequences.count) {
      found.sequence = number / longest;
      found.index = number % longest;
    }
    // This shows the compiler that the lanes agree, without which it would serialise wgmma.
    const auto uniform = [](int value) { return __shfl_sync(kFullMask, value, 0); };
    return {uniform(found.sequence), uniform(found.index), uniform(found.count),
            uniform(found.record)};
  }

 private:
  __device__ __forceinline__ void search(const Sequences& sequences, int number, bool records_only,
                                         Segment& found) const {
    int records_before = 0;
    for (int64_t base = 0; base < sequences.count; base += 32) {
      const int64_t b = base + threadIdx.x % 32;
      const unsigned tokens = b < sequences.count ? sequences.length(b) : 0;
      const int count = tokens < kShortestChunked ? 0 : (tokens - 1) / length + 1;
      // Two running sums in one: all segments in the low half, the records in the high half.
      const int own = count > 1 ? count * 0x10001 : records_only ? 0 : count;
      int sum = warp_inclusive_sum(own);
      if (const unsigned past = __ballot_sync(kFullMask, (sum & 0xffff) > number)) {
        const int owner = __ffs(past) - 1, before = __shfl_sync(kFullMask, sum - own, owner);
        found.sequence = base + owner;
        found.count = __shfl_sync(kFullMask, count, owner);
        found.index = number - (before & 0xffff);
        found.record = records_before + (before >> 16) + found.index;
        return;
      }
      sum = __shfl_sync(kFullMask, sum, 31);
      number -= sum & 0xffff;
      records_before += sum >> 16;
    }
  }
};

// Cuts the longest sequence into about `pieces` segments of whole chunks.
inline Segmentation segment(const Sequences& sequences, int64_t chunk, int64_t pieces) {
  const int64_t longest = sequences.max_length;
  pieces = std::clamp<int64_t>(pieces, 1, Segmentation::kMostPerSequence);
  const int64_t length = ceil_div(ceil_div(longest, chunk), pieces) * chunk;
  pieces = ceil_div(longest, length);

  // Unless some sequences are empty, each has one token and the others share the surplus.
  const int64_t surplus = std::max<int64_t>(sequences.tokens - longest - (sequences.count - 1), 0);
  const int64_t others = std::min(sequences.count - 1, surplus);
  const int64_t most = sequences.count * pieces;
  return {static_cast<int>(length), static_cast<int>(pieces),
          std::min(most, pieces + others + surplus / length),
          pieces > 1 ? std::min(most, pieces + 2 * ((sequences.tokens - longest) / length)) : 0};
}

}  // namespace ssmrt::cuda
