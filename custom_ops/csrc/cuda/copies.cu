// A row of thread blocks makes one copy, in the widest words that its addresses allow. The list
// travels as the kernel's parameter, so the host need not keep it.
#include <algorithm>

#include "cuda/runtime/launch.cuh"
#include "ops/copies.h"

namespace ssmrt::cuda {
namespace {

constexpr int kThreads = 256, kWordsInFlight = 4, kMostBlocksEach = 512;

struct CopyList {
  static constexpr int kCapacity = 160;  // within the 4 KB that a kernel's parameters may have
  Copy copies[kCapacity];
};

template <class Word>
__device__ void copy_words(const Copy& copy) {
  Word* const __restrict__ to = static_cast<Word*>(copy.to);
  const Word* const __restrict__ from = static_cast<const Word*>(copy.from);
  const int64_t count = copy.bytes / sizeof(Word), stride = int64_t{gridDim.x} * kThreads;
  for (int64_t first = blockIdx.x * kThreads + threadIdx.x; first < count;
       first += kWordsInFlight * stride) {
    Word words[kWordsInFlight];
#pragma unroll
    for (int i = 0; i < kWordsInFlight; ++i) {
      if (first + i * stride < count) words[i] = from[first + i * stride];
    }
#pragma unroll
    for (int i = 0; i < kWordsInFlight; ++i) {
      if (first + i * stride < count) to[first + i * stride] = words[i];
    }
  }
}

__global__ void __launch_bounds__(kThreads) copy_all(const __grid_constant__ CopyList list) {
  const Copy copy = list.copies[blockIdx.y];
  const uintptr_t bits =
      reinterpret_cast<uintptr_t>(copy.to) | reinterpret_cast<uintptr_t>(copy.from) | copy.bytes;
  if (bits % sizeof(uint4) == 0) {
    copy_words<uint4>(copy);
  } else if (bits % sizeof(uint32_t) == 0) {
    copy_words<uint32_t>(copy);
  } else {
    copy_words<uint8_t>(copy);
  }
}

}  // namespace

void run(const std::vector<Copy>& copies, const Context& context) {
  for (size_t first = 0; first < copies.size(); first += CopyList::kCapacity) {
    const size_t count = std::min<size_t>(copies.size() - first, CopyList::kCapacity);
    CopyList list{};
    int64_t longest = 1;
    for (size_t i = 0; i < count; ++i) {
      list.copies[i] = copies[first + i];
      longest = std::max(longest, list.copies[i].bytes);
    }
    const int64_t blocks = ceil_div(longest, kThreads * kWordsInFlight * sizeof(uint4));
    launch(copy_all, dim3(std::min<int64_t>(blocks, kMostBlocksEach), count), kThreads, 0, context,
           list);
  }
}

}  // namespace ssmrt::cuda
