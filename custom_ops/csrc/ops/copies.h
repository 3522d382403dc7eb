// Many copies in one launch. A slot or a page has a row in every layer's pool, and a call of
// cudaMemcpyAsync for each would cost more than moving their bytes.
#pragma once

#include <cstdint>
#include <vector>

namespace ssmrt {

// Between device memory and pinned host memory, in any direction. No two of a list may overlap.
struct Copy {
  void* to;
  const void* from;
  int64_t bytes;
};

namespace cuda {
class Context;
void run(const std::vector<Copy>& copies, const Context& context);
}  // namespace cuda

}  // namespace ssmrt
