// Named ranges on the timeline of a profiler such as Nsight Systems, in the NVTX domain "ssmrt".
// Without a profiler attached, a range costs two calls that do nothing.
#pragma once

namespace ssmrt::cuda {

class NvtxRange {
 public:
  explicit NvtxRange(const char* name);
  NvtxRange(const NvtxRange&) = delete;
  NvtxRange& operator=(const NvtxRange&) = delete;
  ~NvtxRange();
};

}  // namespace ssmrt::cuda
