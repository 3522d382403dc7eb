// A session has one stream. A recording is a CUDA graph captured from it.
#include "cuda/runtime/stream.h"

#include <optional>

#include "core/binder.h"
#include "cuda/gemm/cublaslt.h"
#include "cuda/gemm/kernels.h"
#include "cuda/kernels.h"
#include "executor/in_parts.h"
#include "tune/tuner.h"

namespace ssmrt::cuda {
namespace {

template <class Handle, cudaError_t (*kDestroy)(Handle)>
struct Destroy {
  void operator()(Handle handle) const { kDestroy(handle); }
};
template <class Handle, cudaError_t (*kDestroy)(Handle)>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, Destroy<Handle, kDestroy>>;

struct CapturedGraph final : graph::CapturedGraph {
  Owned<cudaGraphExec_t, cudaGraphExecDestroy> graph;
  int64_t scratch_version;
};

// Needs its GPU to be current while it is made.
class Stream final : public graph::Queue {
 public:
  Stream(int ordinal, const graph::QueueOptions& options)
      : ordinal_(ordinal), options_(options), workspaces_(make_workspaces()) {
    cudaStream_t stream = nullptr;
    check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "making a stream");
    stream_.reset(stream);
    const Context refuses_an_old_gpu(*workspaces_, stream);
    for (auto& mark : marks_) {
      cudaEvent_t event = nullptr;
      check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "making an event");
      mark.reset(event);
    }
  }

  void begin(const cpu::Context&) override { guard_.emplace(ordinal_); }
  void wait() override { check(cudaStreamSynchronize(stream_.get()), "running a step"); }
  void wait_for(int mark) override {
    check(cudaEventSynchronize(marks_[mark].get()), "running a step");
  }
  void mark(int number) override {
    check(cudaEventRecord(marks_[number].get(), stream_.get()), "marking a step's end");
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

  void run(const RegisteredOp& op, Call& call, const Mirror& indices) override {
    step(indices, [&](Context& context) {
      if (options_.bf16_scans && &op.schema == &SsdScan::schema()) {
        return run_narrow_scan(call, context);
      }
      if (&op.schema == &QuantizedLinear::schema() && run_quantized(call, context)) return;
      op.run_on_cuda(call, context);
    });
  }

  void run(const Linear& layer) override {
    step({}, [&](Context& context) {
      if (layer.rows > options_.few_tokens && layer.is_plain()) {
        if (run_batched(layer, context) || cublas_.multiply(layer, stream_.get())) return;
      }
      if (run_streamed(layer, {}, context)) return;
      if (!layer.tiles.data) return cuda::run(layer, context);
      graph::run_in_parts(
          layer, [&](int64_t bytes) { return context.scratch<char>(bytes); },
          [&](const auto& op) { cuda::run(op, context); });
    });
  }

  bool run(const Linear& layer, const Companions& with) override {
    const bool followed = follows_a_step_;
    bool ran = false;
    step({}, [&](Context& context) {
      ran =
          layer.rows <= options_.few_tokens
              ? run_streamed(layer, with, context)
              : with.convolution && !with.tail && run_on_prompt(layer, *with.convolution, context);
    });
    follows_a_step_ = ran || followed;
    return ran;
  }

  void run(const Pointwise& map) override {
    step({}, [&](Context& context) { cuda::run(map, context); });
  }
  void run(const BatchUpload& feed) override {
    follows_a_step_ = false;
    cuda::run(feed, Context(*workspaces_, stream_.get()));
  }
  void run(const Sampling& draws) override {
    cuda::run(draws, Context(*workspaces_, stream_.get()));
  }

  // Another thread can spoil a capture, by waiting for the whole GPU. The step itself has run, so
  // that is no error unless it keeps happening.
  std::unique_ptr<graph::CapturedGraph> record(const std::function<void()>& enqueue) override {
    constexpr int kMostFailures = 3;
    try {
      auto captured = capture(enqueue);
      failures_ = 0;
      return captured;
    } catch (const std::runtime_error& error) {
      if (++failures_ < kMostFailures) return nullptr;
      throw std::runtime_error(error.what() + std::string("; the option replay=0 avoids graphs"));
    }
  }

  bool replay(const graph::CapturedGraph& recording) override {
    const auto& captured = static_cast<const CapturedGraph&>(recording);
    if (captured.scratch_version != scratch_version()) return false;
    check(cudaGraphLaunch(captured.graph.get(), stream_.get()), "replaying a step");
    return true;
  }

 private:
  // The tuner repeats one op on the same state, which an early start would read too soon.
  template <class Launch>
  void step(const Mirror& indices, const Launch& launch) {
    Context context(*workspaces_, stream_.get(), indices);
    Untuned chooser;
    context.start(chooser);
    context.overlaps = options_.overlap && follows_a_step_ && !tune::Tuner::tunes();
    follows_a_step_ = true;
    launch(context);
  }

  static void run_narrow_scan(Call& call, Context& context) {
    Binder binder(SsdScan::schema(), call, context);
    const SsdScan scan = SsdScan::bind(binder);
    binder.require(scan.sequences.slots, "state in bf16 needs slots");
    run_on_bf16_state(scan, binder.data<int32_t>("offsets", {scan.sequences.count + 1}), context);
  }

  // False if it is left to the op's own kernels.
  bool run_quantized(Call& call, Context& context) {
    constexpr int64_t kMostBatched = 1024;  // at 2048, widening is 10% faster on an H100
    Binder binder(QuantizedLinear::schema(), call, context);
    const QuantizedLinear op = QuantizedLinear::bind(binder);
    if (op.tokens <= options_.few_tokens) return false;
    Linear layer{};
    layer.rows = op.tokens;
    layer.inputs = op.inputs;
    layer.features = op.features;
    layer.x = {const_cast<void*>(op.x.data), op.type, op.x.stride};
    layer.y = {op.y, op.type, op.features};
    layer.projection.bias = op.bias;
    layer.tiles = op.weight;
    if (op.tokens <= kMostBatched && run_batched_tiles(layer, context)) return true;
    const auto widened = widen_for_many_tokens(layer, context);
    return widened && cublas_.multiply(*widened, stream_.get());
  }

  int64_t scratch_version() { return Context(*workspaces_, stream_.get()).scratch_version(); }

  Owned<cudaGraph_t, cudaGraphDestroy> end_capture(cudaError_t& status) {
    cudaGraph_t graph = nullptr;
    status = cudaStreamEndCapture(stream_.get(), &graph);
    cudaGetLastError();
    return Owned<cudaGraph_t, cudaGraphDestroy>(graph);
  }

  std::unique_ptr<CapturedGraph> capture(const std::function<void()>& enqueue) {
    auto captured = std::make_unique<CapturedGraph>();
    captured->scratch_version = scratch_version();
    cudaError_t status = cudaStreamBeginCapture(stream_.get(), cudaStreamCaptureModeThreadLocal);
    check(status, "starting to record a step");
    try {
      follows_a_step_ = false;
      enqueue();
    } catch (...) {
      end_capture(status);
      throw;
    }
    const auto graph = end_capture(status);
    check(status, "recording a step");
    cudaGraphExec_t ready = nullptr;
    check(cudaGraphInstantiate(&ready, graph.get(), 0), "preparing a recorded step");
    captured->graph.reset(ready);
    return captured;
  }

  int ordinal_;
  graph::QueueOptions options_;
  std::shared_ptr<Workspaces> workspaces_;
  Owned<cudaStream_t, cudaStreamDestroy> stream_;
  Owned<cudaEvent_t, cudaEventDestroy> marks_[2];
  Cublas cublas_;
  bool follows_a_step_ = false;  // and not a copy or a feed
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

  // A plain cudaMemcpy from pageable memory may return before the bytes have arrived.
  void copy(void* to, const void* from, int64_t bytes) override {
    const DeviceGuard guard(ordinal_);
    check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, cudaStreamPerThread), "copying");
    check(cudaStreamSynchronize(cudaStreamPerThread), "copying");
  }

  std::unique_ptr<graph::Queue> make_queue(const graph::QueueOptions& options) override {
    const DeviceGuard guard(ordinal_);
    return std::make_unique<Stream>(ordinal_, options);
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

std::unique_ptr<graph::Device> make_device(int ordinal) { return std::make_unique<Gpu>(ordinal); }

}  // namespace ssmrt::cuda
