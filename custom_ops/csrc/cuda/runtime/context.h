// What a CUDA kernel gets beside its arguments: a stream, the device's limits and memory.
#pragma once

#include <cuda_runtime_api.h>

#include <memory>
#include <mutex>

#include "core/call.h"
#include "tune/candidate.h"

namespace ssmrt::cuda {

// Throws if `status` is an error. After a launch, pass cudaGetLastError().
void check(cudaError_t status, const char* doing);

// The number of GPUs; 0 where there is no driver.
int device_count();

struct Device {
  int ordinal;
  int architecture;  // 80 for sm_80
  int sm_count;
  int shared_memory;  // the most bytes that a block can opt in to
  int l2_bytes;
  std::string name;
  bool hopper;  // kernels may use the instructions of sm_90a
};

// Describes the current GPU, which is number `ordinal`. If it cannot run this build's kernels,
// throws the cause and the fix. It launches nothing, so it is safe while a graph is captured.
Device query_device(int ordinal);

// Runs a kernel on a GPU, or throws why none can run there.
void probe(int ordinal);

// Makes a GPU current for a scope.
class DeviceGuard {
 public:
  explicit DeviceGuard(int ordinal);
  DeviceGuard(const DeviceGuard&) = delete;
  DeviceGuard& operator=(const DeviceGuard&) = delete;
  ~DeviceGuard();

 private:
  int before_ = 0;
};

// The device memory that the calls on each stream reuse. It is freed with its last owner.
class Workspaces;
struct Workspace;
std::shared_ptr<Workspaces> shared_workspaces();
std::shared_ptr<Workspaces> make_workspaces();

class CublasLt;

// One call's use of a stream on the current device. Memory is allocated only when a call needs more
// than any before it, and unchanged indices are not sent again, so a call that has run once on a
// stream can be captured in a CUDA graph there.
class Context final : public DeviceMemory {
 public:
  // Indices that lie in `sent` are not sent again.
  Context(Workspaces& workspaces, void* stream, const Mirror& sent = {});

  cudaStream_t stream() const { return stream_; }
  const Device& device() const;

  // Uninitialised memory, aligned to 256 bytes, for this call's kernels. Each request is separate.
  template <typename T>
  T* scratch(int64_t count) const {
    return static_cast<T*>(scratch_bytes(count * sizeof(T)));
  }
  // Changes whenever scratch memory moves, which outdates the graphs captured on this stream.
  int64_t scratch_version() const;
  void copy(void* to, const void* from, int64_t bytes) override;
  const int32_t* upload(const int32_t* indices, int64_t count) override;

  // Caches a fact about a kernel on this GPU, which ask() gets from the driver. Question 0 is
  // allow_shared_memory's, and any other number is a cluster size.
  template <class Kernel, class Ask>
  int cached_query(Kernel* kernel, int question, const Ask& ask) const {
    std::optional<int>& answer = answer_to(reinterpret_cast<const void*>(kernel), question);
    if (!answer) answer = ask();
    return *answer;
  }

  // Starts a run of an op: earlier scratch memory is free again.
  void start(Chooser& next) {
    chooser = &next;
    requests_ = 0;
  }

  Chooser* chooser = nullptr;  // for run_best
  // Whether a kernel may be launched with PDL (see arch/pdl.cuh). That is safe if the previous
  // kernel does not write this call's weights, indices or state, which it reads before it waits.
  bool overlaps = false;
  // GEMMs of up to this many rows go to the GEMV kernel, unless tuning says otherwise.
  int64_t few_tokens = 4;
  // Only compiled graphs have it, so that a lone op needs neither the library nor its workspace.
  CublasLt* cublaslt = nullptr;

 private:
  void* scratch_bytes(size_t bytes) const;
  std::optional<int>& answer_to(const void* kernel, int question) const;

  cudaStream_t stream_;
  Workspace& workspace_;
  std::lock_guard<std::mutex> lock_;
  Mirror sent_;
  mutable size_t requests_ = 0;
};

}  // namespace ssmrt::cuda
