// The host's side of a kernel: sizes, alignment and a checked launch.
#pragma once

#include <cstdint>
#include <stdexcept>

#include "cuda/arch/convert.cuh"
#include "cuda/runtime/context.h"
#include "tune/candidate.h"

namespace ssmrt::cuda {

SSMRT_INLINE constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
SSMRT_INLINE constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

// Absent tensors count as aligned.
template <class... Pointers>
bool aligned(size_t bytes, const Pointers*... pointers) {
  return (... && (reinterpret_cast<uintptr_t>(pointers) % bytes == 0));
}

template <class... Inputs>
bool rows_aligned(size_t bytes, DType type, const Inputs&... rows) {
  return (... && (aligned(bytes, rows.data) && rows.stride * size_of(type) % bytes == 0));
}

// The limit is the kernel's, not the launch's, so threads that share it must all set the same.
template <class Kernel>
void allow_shared_memory(Kernel kernel, size_t shared, const Context& context) {
  if (shared <= 32 * 1024) return;  // 48 KB need no asking, and that includes static memory
  context.cached_query(kernel, 0, [&] {
    cudaFuncAttributes attributes;
    check(cudaFuncGetAttributes(&attributes, kernel), "loading a kernel");
    const int most = context.device().shared_memory - attributes.sharedSizeBytes;
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, most),
          "reserving shared memory");
    return most;
  });
}

template <class... Parameters, class... Arguments>
void launch(void (*kernel)(Parameters...), dim3 grid, dim3 block, size_t shared,
            const Context& context, const Arguments&... arguments) {
  allow_shared_memory(kernel, shared, context);
  kernel<<<grid, block, shared, context.stream()>>>(arguments...);
  check(cudaGetLastError(), "launching a kernel");
}

inline dim3 row_of(int64_t blocks) {
  if (blocks > INT32_MAX) throw InvalidArgument("the input is too large for one call: split it");
  return dim3(blocks);
}

// launch() on a row of `blocks`, which may be empty.
template <class... Parameters, class... Arguments>
void launch(void (*kernel)(Parameters...), int64_t blocks, dim3 block, size_t shared,
            const Context& context, const Arguments&... arguments) {
  if (blocks > 0) launch(kernel, row_of(blocks), block, shared, context, arguments...);
}

}  // namespace ssmrt::cuda
