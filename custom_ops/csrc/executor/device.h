// The interface to a device: its memory, and a queue of work. The CPU and CUDA implement it.
#pragma once

#include <functional>
#include <memory>
#include <stdexcept>
#include <string>

#include "compiler/memory_plan.h"
#include "ops/batch_upload.h"
#include "ops/copies.h"
#include "ops/gemm.h"
#include "ops/sampling.h"
#include "registry.h"

namespace ssmrt {
struct Filter;
struct ModuleKernel;
}  // namespace ssmrt

namespace ssmrt::graph {

// A CUDA graph, or the CPU's equivalent: the kernels of a run with every argument fixed. What the
// arguments point to may change between replays.
class CapturedGraph {
 public:
  virtual ~CapturedGraph() = default;
};

// A whole run on one token. `enqueue` gives its steps to the queue.
struct TokenRun {
  std::vector<int64_t> key;  // equal for runs whose kernels have equal arguments
  const char* arena;
  int64_t arena_bytes;
  std::function<void()> enqueue;
};

// A CUDA stream, or the CPU's equivalent. Work runs in order, and may be unfinished on return.
class Queue {
 public:
  virtual ~Queue() = default;

  // Starts a run on this thread, and borrows the host's thread pool for it.
  virtual void begin(const cpu::Context& threads) = 0;
  // Ends this thread's part of the run. The device may still be working.
  virtual void end() = 0;
  // A queue has two events, 0 and 1. Waiting for all work, or for an event, throws if any failed.
  virtual void wait() = 0;
  virtual void wait_for_event(int event) = 0;
  virtual void record_event(int event) = 0;
  // Ends a run in which something threw, once the device has stopped.
  virtual void abandon() noexcept = 0;

  // In any direction. Host memory must be from `allocate_staging`.
  virtual void copy(void* to, const void* from, int64_t bytes) = 0;
  virtual void copy(const std::vector<Copy>& copies) = 0;
  virtual void run(const RegisteredOp& op, Call& call, const Mirror& indices) = 0;
  virtual Fused run(const Gemm& gemm) = 0;
  virtual void run(const Pointwise& map) = 0;
  virtual void run(const BatchUpload& upload) = 0;
  virtual void run(const Sampling& sampling) = 0;
  // Runs all the steps as one kernel, or else returns false with nothing run.
  virtual bool run_as_one(const TokenRun&) { return false; }
  virtual void run(const ModuleKernel& kernel) = 0;
  // The next kernel starts only when all earlier ones have ended, even with PDL.
  virtual void fence() {}
  // Later work waits for what CUDA's default stream holds now, and for `stream` if it is not null.
  virtual void follow(void* /*stream*/) {}

  // Captures the work that `enqueue` gives to this queue, without running it. The caller must have
  // just run the same work. Returns null if the capture failed and may succeed next time.
  virtual std::unique_ptr<CapturedGraph> capture(const std::function<void()>& enqueue) = 0;
  // Returns false, with nothing run, if the queue's scratch memory has moved since the capture.
  virtual bool replay(const CapturedGraph& graph) = 0;
};

struct QueueOptions {
  int64_t few_tokens;  // GEMMs of up to this many rows prefer a GEMV kernel
  bool overlap;        // PDL: a kernel may start before the one ahead of it has ended
};

// Its methods may be called from any thread, and are complete on return.
class Device {
 public:
  virtual ~Device() = default;

  // Whether its kernels work on the host's own tensors and constants, where they lie.
  virtual bool is_in_host_memory() const { return false; }

  // Both are aligned to kAlignment, and null if there is no room. Staging memory is pinned host
  // memory.
  virtual void* allocate(int64_t bytes) = 0;
  virtual void* allocate_staging(int64_t bytes) = 0;
  virtual void free(void* memory) noexcept = 0;
  virtual void free_staging(void* memory) noexcept = 0;
  // Device memory that reads as zeros, or null. On the host, it costs nothing until it is written.
  virtual std::shared_ptr<char> allocate_zeroed(int64_t bytes) = 0;
  // From any memory to any other.
  virtual void copy(void* to, const void* from, int64_t bytes) = 0;

  // A module's weights, laid out as this device's Conv kernels read them.
  virtual std::vector<char> pack(const Filter& filter) const = 0;

  virtual std::unique_ptr<Queue> make_queue(const QueueOptions& options) = 0;
};

// Memory that only grows, and loses its contents when it does.
class Block {
 public:
  enum Side { kDevice, kStaging };

  Block(Device& device, Side side, const char* purpose)
      : device_(device), side_(side), purpose_(purpose) {}
  Block(const Block&) = delete;
  Block& operator=(const Block&) = delete;
  ~Block() { release(); }

  // After an OutOfMemory the block is empty, and can be used again.
  char* reserve(int64_t bytes);
  // The same, for a block that work on `queue` may still be using.
  char* reserve(int64_t bytes, Queue& queue) {
    if (bytes > bytes_ && data_) queue.wait();
    return reserve(bytes);
  }
  char* data() const { return data_; }

 private:
  void release();

  Device& device_;
  Side side_;
  const char* purpose_;
  char* data_ = nullptr;
  int64_t bytes_ = 0;
};

std::unique_ptr<Device> make_cuda_device(int ordinal);  // only in a build with CUDA
std::unique_ptr<Device> make_host_device();
// For tests: the CPU's kernels behind a GPU's behaviour, such as separate memory and its fusions.
std::unique_ptr<Device> make_mock_gpu();

}  // namespace ssmrt::graph
