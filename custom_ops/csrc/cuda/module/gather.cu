// A lookup along one axis. A thread copies 16 bytes, or one element where rows are not aligned.
#include "cuda/arch/fast_divmod.cuh"
#include "cuda/arch/pdl.cuh"
#include "cuda/module/kernels.h"
#include "cuda/module/strided.h"
#include "ops/module/gather.h"

namespace ssmrt::cuda {
namespace {

constexpr int kThreads = 256;

// A Word holds `count` elements of `size` bytes.
template <class Word>
__global__ void __launch_bounds__(kThreads)
    gather_words(const __grid_constant__ Gather op, FastDivmod words, FastDivmod lookups, int count,
                 int size) {
  pdl_launch_dependents();
  int outer = blockIdx.x * kThreads + threadIdx.x;
  const int64_t inner = int64_t{words.divmod(outer)} * count;
  const int lookup = lookups.divmod(outer);
  const auto word = [&](const Strided& tensor, int64_t middle) {
    const int64_t* strides = tensor.strides;
    const int64_t offset = outer * strides[0] + middle * strides[1] + inner * strides[2];
    return reinterpret_cast<Word*>(static_cast<char*>(tensor.data) + offset * size);
  };
  pdl_wait();
  if (outer >= op.outer) return;
  const int64_t at = lookup * op.indices.strides[0];
  int64_t index = op.indices.type == DType::kInt64 ? static_cast<int64_t*>(op.indices.data)[at]
                                                   : static_cast<int32_t*>(op.indices.data)[at];
  if (index < 0) index += op.length;
  Word value{};
  if (index >= 0 && index < op.length) {
    value = *word(op.x, index);
  } else if (op.out_of_range) {
    *op.out_of_range = 1;
  }
  *word(op.y, lookup) = value;
}

}  // namespace

void run(const Gather& gather, const Context& context) {
  const int size = size_of(gather.x.type);
  const bool is_wide =
      comes_in_vectors(gather.x, {gather.outer, gather.length, gather.inner}, 16 / size) &&
      comes_in_vectors(gather.y, {gather.outer, gather.count, gather.inner}, 16 / size);
  const int count = is_wide ? 16 / size : 1;
  const int threads = narrow(gather.outer * gather.count * gather.inner / count);
  launch_pdl(is_wide     ? gather_words<uint4>
             : size == 8 ? gather_words<uint64_t>
             : size == 4 ? gather_words<uint32_t>
             : size == 2 ? gather_words<uint16_t>
                         : gather_words<uint8_t>,
             ceil_div(threads, kThreads), kThreads, 0, context, gather,
             FastDivmod(gather.inner / count), FastDivmod(gather.count), count, size);
}

}  // namespace ssmrt::cuda
