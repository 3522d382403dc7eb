// All that running a program needs of a device.
#pragma once

#include <functional>
#include <memory>
#include <stdexcept>
#include <string>

#include "ops/batch_upload.h"
#include "ops/gemm.h"
#include "ops/sampling.h"
#include "registry.h"

namespace ssmrt::graph {

struct OutOfMemory : std::runtime_error {
  OutOfMemory(const std::string& purpose, double bytes);
};

// The kernels of a step, with every argument fixed. What the arguments point to may change.
class CapturedGraph {
 public:
  virtual ~CapturedGraph() = default;
};

// One session's work on a device, in order. Work may be enqueued and not yet done on return.
class Queue {
 public:
  virtual ~Queue() = default;

  // Starts a run on this thread, and borrows the host's thread pool for it.
  virtual void begin(const cpu::Context& threads) = 0;
  // Gives the thread back. Work may go on.
  virtual void end() = 0;
  // Waits for all work, or for that before the last mark of this number (0 or 1). Both throw if any
  // work failed.
  virtual void wait() = 0;
  virtual void wait_for(int mark) = 0;
  virtual void mark(int number) = 0;
  // Ends a run in which something threw, once the device has stopped.
  virtual void abandon() noexcept = 0;

  // In any direction. Host memory must be from `allocate_staging`.
  virtual void copy(void* to, const void* from, int64_t bytes) = 0;
  virtual void run(const RegisteredOp& op, Call& call, const Mirror& indices) = 0;
  virtual void run(const Gemm& gemm) = 0;
  // All in one launch. False, with nothing run, if it cannot.
  virtual bool run(const Gemm&, const Companions&) { return false; }
  virtual void run(const Pointwise& map) = 0;
  virtual void run(const BatchUpload& feed) = 0;
  virtual void run(const Sampling& draws) = 0;

  // Keeps what `enqueue` gives to this queue, without running it. The same has just run.
  // Null if that failed for a passing reason.
  virtual std::unique_ptr<CapturedGraph> record(const std::function<void()>& enqueue) = 0;
  // False, with nothing run, if memory of the queue's own has moved since the recording.
  virtual bool replay(const CapturedGraph& graph) = 0;
};

struct QueueOptions {
  int64_t few_tokens;  // products of up to this many rows go to our own kernels
  bool overlap;        // kernels may start before the last has ended
};

// Its methods may be called from any thread, and are complete on return.
class Device {
 public:
  virtual ~Device() = default;

  // Whether its kernels work on the host's own tensors and constants, where they lie.
  virtual bool is_in_host_memory() const { return false; }

  // Both are aligned to kAlignment, and null if there is no room. Staging memory is the host's.
  virtual void* allocate(int64_t bytes) = 0;
  virtual void* allocate_staging(int64_t bytes) = 0;
  virtual void free(void* memory) noexcept = 0;
  virtual void free_staging(void* memory) noexcept = 0;
  // From any memory to any other.
  virtual void copy(void* to, const void* from, int64_t bytes) = 0;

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
// The same kernels on memory of their own, as a GPU has, so that its paths can be tested without
// one.
std::unique_ptr<Device> make_mock_gpu();

}  // namespace ssmrt::graph
