// Programmatic dependent launch (PDL): on Hopper, a kernel starts while the one before it runs.
//
// Such a kernel calls pdl_launch_dependents(), may read what no earlier kernel of the step writes,
// such as weights, and then calls pdl_wait(). Every block must wait, and write nothing before that.
#pragma once

#include "cuda/runtime/launch.cuh"

namespace ssmrt::cuda {

__device__ __forceinline__ void pdl_launch_dependents() {
#if __CUDA_ARCH__ >= 900
  cudaTriggerProgrammaticLaunchCompletion();
#endif
}

__device__ __forceinline__ void pdl_wait() {
#if __CUDA_ARCH__ >= 900
  cudaGridDependencySynchronize();
#endif
}

// launch() with PDL, on Hopper only, in clusters of `cluster` blocks. 0 means no clusters.
template <class... Parameters, class... Arguments>
void launch_pdl_clusters(void (*kernel)(Parameters...), dim3 grid, unsigned cluster, dim3 block,
                         size_t shared, const Context& context, const Arguments&... arguments) {
  allow_shared_memory(kernel, shared, context);
  cudaLaunchAttribute attributes[2] = {};
  attributes[0].id = cudaLaunchAttributeProgrammaticStreamSerialization;
  attributes[0].val.programmaticStreamSerializationAllowed = context.overlaps;
  attributes[1].id = cudaLaunchAttributeClusterDimension;
  attributes[1].val.clusterDim = {cluster, 1, 1};
  const cudaLaunchConfig_t config{
      grid, block, shared, context.stream(), attributes, cluster ? 2u : 1u};
  check(cudaLaunchKernelEx(&config, kernel, arguments...), "launching a kernel");
}

// launch(), with PDL where the card and the context allow it.
template <class... Parameters, class... Arguments>
void launch_pdl(void (*kernel)(Parameters...), dim3 grid, dim3 block, size_t shared,
                const Context& context, const Arguments&... arguments) {
  if (!context.overlaps || !context.device().hopper) {
    return launch(kernel, grid, block, shared, context, arguments...);
  }
  launch_pdl_clusters(kernel, grid, 0, block, shared, context, arguments...);
}

// The same on a row of `blocks`, which may be empty.
template <class... Parameters, class... Arguments>
void launch_pdl(void (*kernel)(Parameters...), int64_t blocks, dim3 block, size_t shared,
                const Context& context, const Arguments&... arguments) {
  if (blocks > 0) launch_pdl(kernel, row_of(blocks), block, shared, context, arguments...);
}

}  // namespace ssmrt::cuda
