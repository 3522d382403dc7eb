// Segments: the parts that long sequences are split into when the heads cannot fill the GPU.
//
// The host knows only the number of sequences, the number of tokens and the longest length. So it
// chooses a segment length, and each block finds its own segment from the offsets.
#pragma once

#include <algorithm>

#include "cuda/arch/warp_reduce.cuh"
#include "cuda/runtime/launch.cuh"
#include "cuda/scan/prefill_or_decode.h"

namespace ssmrt::cuda {

struct Segment {
  int sequence;  // negative past the last segment
  int index;     // among the segments of its sequence
  int count;     // of those
  int partial;   // among the segments of all split sequences, each of which has a partial state
};

struct Segmentation {
  static constexpr int kMostPerSequence = 16;

  int length;        // tokens in a segment
  int longest;       // segments in the longest sequence
  int64_t expected;  // about how many segments there are, which sizes the grid
  int64_t partials;  // at most how many belong to split sequences

  // Segment `number`, counting only split sequences if `split_only`. The whole warp must call this.
  __device__ __forceinline__ Segment find(const Sequences& sequences, unsigned number,
                                          bool split_only) const {
    Segment found = {-1, 0, longest, static_cast<int>(number)};
    if (sequences.offsets) {
      search(sequences, number, split_only, found);
    } else if (number / longest < sequences.count) {
      found.sequence = number / longest;
      found.index = number % longest;
    }
    // The shuffles prove to ptxas that the lanes agree. Without that, it would serialise wgmma.
    const auto uniform = [](int value) { return __shfl_sync(kFullMask, value, 0); };
    return {uniform(found.sequence), uniform(found.index), uniform(found.count),
            uniform(found.partial)};
  }

 private:
  __device__ __forceinline__ void search(const Sequences& sequences, int number, bool split_only,
                                         Segment& found) const {
    int partials_before = 0;
    for (int64_t base = 0; base < sequences.count; base += 32) {
      const int64_t b = base + threadIdx.x % 32;
      const unsigned tokens = b < sequences.count ? sequences.length(b) : 0;
      const int count = tokens < kShortestPrefill ? 0 : (tokens - 1) / length + 1;
      // Two running sums in one: all segments in the low half, those of split ones above.
      const int own = count > 1 ? count * 0x10001 : split_only ? 0 : count;
      int sum = warp_inclusive_sum(own);
      if (const unsigned past = __ballot_sync(kFullMask, (sum & 0xffff) > number)) {
        const int owner = __ffs(past) - 1, before = __shfl_sync(kFullMask, sum - own, owner);
        found.sequence = base + owner;
        found.count = __shfl_sync(kFullMask, count, owner);
        found.index = number - (before & 0xffff);
        found.partial = partials_before + (before >> 16) + found.index;
        return;
      }
      sum = __shfl_sync(kFullMask, sum, 31);
      number -= sum & 0xffff;
      partials_before += sum >> 16;
    }
  }
};

// Splits the longest sequence into about `splits` segments of whole chunks.
inline Segmentation segment(const Sequences& sequences, int64_t chunk, int64_t splits,
                            int64_t most_splits = Segmentation::kMostPerSequence) {
  const int64_t longest = sequences.max_length;
  splits = std::clamp<int64_t>(splits, 1, most_splits);
  const int64_t length = ceil_div(ceil_div(longest, chunk), splits) * chunk;
  splits = ceil_div(longest, length);

  const int64_t most = sequences.count * splits;
  if (sequences.is_padded) {
    return {static_cast<int>(length), static_cast<int>(splits), most, splits > 1 ? most : 0};
  }
  // Unless some sequences are empty, each has one token and the others share the surplus.
  const int64_t surplus = std::max<int64_t>(sequences.tokens - longest - (sequences.count - 1), 0);
  const int64_t others = std::min(sequences.count - 1, surplus);
  return {static_cast<int>(length), static_cast<int>(splits),
          std::min(most, splits + others + surplus / length),
          splits > 1 ? std::min(most, splits + 2 * ((sequences.tokens - longest) / length)) : 0};
}

}  // namespace ssmrt::cuda
