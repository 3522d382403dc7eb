// A GPU. Each execution context has one stream, and replays its steps as CUDA graphs.
#include <optional>

#include "core/binder.h"
#include "cuda/gemm/cublaslt.h"
#include "cuda/kernels.h"
#include "cuda/module/kernels.h"
#include "cuda/runtime/cuda_graph.h"
#include "cuda/runtime/nvtx.h"
#include "executor/device.h"
#include "executor/persistent_steps.h"
#include "ops/module/kernel.h"
#include "tune/tuner.h"

namespace ssmrt::cuda {
namespace {

struct StepGraph final : graph::CapturedGraph {
  StepGraph(const Stream& stream, const std::function<void()>& enqueue)
      : scratch_version(stream.context().scratch_version()), graph(stream.get(), enqueue) {}

  int64_t scratch_version;
  CudaGraph graph;
  std::shared_ptr<const persistent::Step> persistent_step;  // if that is what it launches
};

// Needs its GPU to be current while it is made.
class CudaQueue final : public graph::Queue {
 public:
  CudaQueue(int ordinal, const graph::QueueOptions& options)
      : ordinal_(ordinal), options_(options) {}

  void begin(const cpu::Context&) override { guard_.emplace(ordinal_); }
  void wait() override { check(cudaStreamSynchronize(stream_.get()), "running a step"); }
  void wait_for_event(int event) override {
    check(cudaEventSynchronize(events_[event].get()), "running a step");
  }
  void record_event(int event) override {
    check(cudaEventRecord(events_[event].get(), stream_.get()), "marking a step's end");
  }
  void end() override { guard_.reset(); }
  void abandon() noexcept override {
    cudaStreamSynchronize(stream_.get());
    cudaGetLastError();
    guard_.reset();
  }

  void copy(void* to, const void* from, int64_t bytes) override {
    follows_a_step_ = false;
    check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream_.get()), "copying");
  }
  void copy(const std::vector<Copy>& copies) override {
    follows_a_step_ = false;
    cuda::run(copies, stream_.context());
  }

  void run(const RegisteredOp& op, Call& call, const Mirror& indices) override {
    if (persistent_.planner) return persistent_.planner->add(op.schema, call, indices);
    step(indices, [&](Context& context) { op.run_on_cuda(call, context); });
  }

  Fused run(const Gemm& gemm) override {
    if (persistent_.planner) return persistent_.planner->add(gemm);
    Fused fused;
    step({}, [&](Context& context) { fused = cuda::run(gemm, context); });
    return fused;
  }
  void run(const Pointwise& map) override {
    if (persistent_.planner) return persistent_.planner->add(map);
    const NvtxRange range("Pointwise");
    step({}, [&](Context& context) { cuda::run(map, context); });
  }
  void run(const BatchUpload& upload) override {
    follows_a_step_ = false;
    cuda::run(upload, stream_.context());
  }
  void run(const Sampling& sampling) override { cuda::run(sampling, stream_.context()); }
  bool run_as_one(const graph::TokenRun& run) override {
    return persistent_.run(run, stream_.context());
  }

  void run(const ModuleKernel& kernel) override {
    step({}, [&](Context& context) {
      std::visit([&](const auto& arguments) { cuda::run(arguments, context); }, kernel.arguments);
    });
  }

  void fence() override { follows_a_step_ = false; }
  void follow(void* stream) override {
    fence();
    for (const cudaStream_t other : {cudaStreamLegacy, static_cast<cudaStream_t>(stream)}) {
      if (!other || cudaStreamQuery(other) == cudaSuccess) continue;
      cudaGetLastError();
      check(cudaEventRecord(followed_.get(), other), "waiting for the inputs");
      check(cudaStreamWaitEvent(stream_.get(), followed_.get()), "waiting for the inputs");
    }
  }

  // Another thread can invalidate a capture. The step itself has already run, so that is an error
  // only if it keeps happening.
  std::unique_ptr<graph::CapturedGraph> capture(const std::function<void()>& enqueue) override {
    constexpr int kMostFailures = 3;
    try {
      follows_a_step_ = false;
      persistent_.last = nullptr;
      auto captured = std::make_unique<StepGraph>(stream_, enqueue);
      captured->persistent_step = persistent_.last;
      failures_ = 0;
      return captured;
    } catch (const std::runtime_error& error) {
      if (++failures_ < kMostFailures) return nullptr;
      throw std::runtime_error(error.what() + std::string("; the option replay=0 avoids graphs"));
    }
  }

  bool replay(const graph::CapturedGraph& graph) override {
    const auto& captured = static_cast<const StepGraph&>(graph);
    if (captured.scratch_version != stream_.context().scratch_version()) return false;
    captured.graph.launch(stream_.get());
    return true;
  }

 private:
  // The tuner repeats one op on the same state, which an early start would read too soon.
  template <class Launch>
  void step(const Mirror& indices, const Launch& launch) {
    Context context = stream_.context(indices);
    Untuned chooser;
    context.start(chooser);
    context.few_tokens = options_.few_tokens;
    context.cublaslt = &cublaslt_;
    context.overlaps = options_.overlap && follows_a_step_ && !tune::Tuner::tunes();
    follows_a_step_ = true;
    launch(context);
  }

  int ordinal_;
  graph::QueueOptions options_;
  Stream stream_;
  Event events_[2] = {make_event(cudaEventDisableTiming), make_event(cudaEventDisableTiming)};
  Event followed_ = make_event(cudaEventDisableTiming);
  CublasLt cublaslt_;
  PersistentSteps persistent_;
  bool follows_a_step_ = false;  // and not a copy or an upload
  std::optional<DeviceGuard> guard_;
  int failures_ = 0;
};

class Gpu final : public graph::Device {
 public:
  explicit Gpu(int ordinal) : ordinal_(ordinal) {}

  void* allocate(int64_t bytes) override { return obtain(cudaMalloc, bytes); }
  void* allocate_staging(int64_t bytes) override { return obtain(cudaMallocHost, bytes); }
  void free(void* memory) noexcept override { cudaFree(memory); }
  void free_staging(void* memory) noexcept override { cudaFreeHost(memory); }

  std::shared_ptr<char> allocate_zeroed(int64_t bytes) override {
    const DeviceGuard guard(ordinal_);
    const std::shared_ptr<char> memory(static_cast<char*>(allocate(std::max<int64_t>(bytes, 1))),
                                       cudaFree);
    if (!memory) return nullptr;
    check(cudaMemsetAsync(memory.get(), 0, bytes, cudaStreamPerThread), "clearing memory");
    check(cudaStreamSynchronize(cudaStreamPerThread), "clearing memory");
    return memory;
  }

  // A plain cudaMemcpy from pageable memory may return before the bytes have arrived.
  void copy(void* to, const void* from, int64_t bytes) override {
    const DeviceGuard guard(ordinal_);
    check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, cudaStreamPerThread), "copying");
    check(cudaStreamSynchronize(cudaStreamPerThread), "copying");
  }

  std::vector<char> pack(const Filter& filter) const override {
    const DeviceGuard guard(ordinal_);
    return cuda::pack(filter);
  }

  std::unique_ptr<graph::Queue> make_queue(const graph::QueueOptions& options) override {
    const DeviceGuard guard(ordinal_);
    return std::make_unique<CudaQueue>(ordinal_, options);
  }

 private:
  void* obtain(cudaError_t (*allocator)(void**, size_t), int64_t bytes) const {
    const DeviceGuard guard(ordinal_);
    void* memory = nullptr;
    const cudaError_t status = allocator(&memory, bytes);
    if (status != cudaErrorMemoryAllocation) check(status, "allocating memory");
    cudaGetLastError();
    return status == cudaSuccess ? memory : nullptr;
  }

  int ordinal_;
};

}  // namespace

}  // namespace ssmrt::cuda

std::unique_ptr<ssmrt::graph::Device> ssmrt::graph::make_cuda_device(int ordinal) {
  return std::make_unique<cuda::Gpu>(ordinal);
}
