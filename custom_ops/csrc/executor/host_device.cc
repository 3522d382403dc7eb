// The CPU. A captured graph keeps each kernel's arguments as they were bound, as a CUDA graph
// does, so a replayed step neither validates nor chooses kernels again.
#include <cstdlib>
#include <cstring>
#include <list>
#include <new>
#include <utility>

#include "compiler/memory_plan.h"
#include "core/host.h"
#include "cpu/gemm/tuned_gemm.h"
#include "cpu/kernels.h"
#include "cpu/module/kernels.h"
#include "executor/device.h"
#include "ops/gemm_unfused.h"
#include "ops/module/conv_chain.h"
#include "ops/module/kernel.h"

namespace ssmrt::graph {
namespace {

struct HostGraph final : CapturedGraph {
  std::vector<BoundKernel> kernels;
};

// Lets the mock GPU run the GPU's sampling algorithm.
struct LoneThread {
  int rank() const { return 0; }
  int size() const { return 1; }
  void sync() const {}
  void add(uint32_t* to, uint32_t value) const { *to += value; }
  void set_bits(uint32_t* to, uint32_t bits) const { *to |= bits; }
  void sum(float*) const {}
  Ranked best(Ranked own) const { return own; }
};

void run_quantized(const Gemm& gemm, cpu::Context threads) {
  Untuned chooser;
  threads.chooser = &chooser;
  std::list<std::vector<char>> memory;
  const auto run = [&](const auto& op) { cpu::run(op, threads); };
  run_unfused(gemm, [&](int64_t bytes) { return memory.emplace_back(bytes).data(); }, run, run);
}

// The mock's stand-in for a GPU's Conv::input_norm, a row of pixels at a time.
void run_with_input_norm(Conv conv, const cpu::Context& threads) {
  const int64_t rows = conv.filter.rows.input, columns = conv.filter.columns.input;
  const int64_t width = conv.filter.inputs, size = size_of(conv.x.type);
  std::vector<char> normalised(conv.batch * rows * columns * width * size);
  for (int64_t row = 0; row < conv.batch * rows; ++row) {
    const int64_t offset = row / rows * conv.x.strides[0] + row % rows * conv.x.strides[1];
    const Operand x{static_cast<char*>(conv.x.data) + offset * size, conv.x.type,
                    conv.x.strides[2]};
    const Operand y{&normalised[row * columns * width * size], conv.x.type, width};
    cpu::run(conv.input_norm.of(columns, width, x, y), threads);
  }
  conv.x = {normalised.data(), conv.x.type, {rows * columns * width, columns * width, width, 1}};
  cpu::run(conv, threads);
}

void run_module_kernel(const ModuleKernel& kernel, const cpu::Context& threads) {
  if (!kernel.producers.empty()) {
    return cpu::run(ConvChain{kernel.producers, std::get<Conv>(kernel.arguments)}, threads);
  }
  const Conv* conv = std::get_if<Conv>(&kernel.arguments);
  if (conv && conv->input_norm.is_present) return run_with_input_norm(*conv, threads);
  std::visit([&](const auto& arguments) { cpu::run(arguments, threads); }, kernel.arguments);
}

class HostQueue final : public Queue, DeviceMemory {
 public:
  explicit HostQueue(bool is_mock) : is_mock_(is_mock) {}

  void begin(const cpu::Context& threads) override { threads_ = &threads; }
  void wait() override {}
  void wait_for_event(int) override {}
  void record_event(int) override {}
  void end() override {}
  void abandon() noexcept override { capturing_ = nullptr; }

  void copy(void* to, const void* from, int64_t bytes) override {
    enqueue([=](const cpu::Context&) { std::memcpy(to, from, bytes); });
  }
  void copy(const std::vector<Copy>& copies) override {
    for (const Copy& each : copies) copy(each.to, each.from, each.bytes);
  }

  void run(const RegisteredOp& op, Call& call, const Mirror& indices) override {
    // A GPU reads its own copy of the indices, in which it may have filled in a sampled token.
    if (!capturing_ && !is_mock_) return op.run_on_cpu(call, *threads_);
    indices_ = indices;
    enqueue(op.bind(call, *this));
  }
  Fused run(const Gemm& gemm) override {
    if (gemm.quantized.data) {
      enqueue([gemm](const cpu::Context& threads) { run_quantized(gemm, threads); });
    } else {
      enqueue(cpu::TunedGemm(gemm));
    }
    return {};
  }
  void run(const Pointwise& map) override {
    enqueue([map](const cpu::Context& threads) { cpu::run(map, threads); });
  }
  void run(const BatchUpload& upload) override {
    for (int64_t word = 0; word < upload.words(); ++word) upload.move(word);
  }
  void run(const Sampling& sampling) override {
    if (!is_mock_) return cpu::run(sampling, *threads_);
    const LoneThread team;
    for (int number = 0; number < sampling.count; ++number) update_counts(sampling, number, team);
    for (int number = 0; number < sampling.count; ++number) {
      Sampler(sampling, number, sampling.request(number), team).run();
    }
  }

  void run(const ModuleKernel& kernel) override {
    if (!capturing_) return run_module_kernel(kernel, *threads_);
    ModuleKernel kept = kernel;
    std::shared_ptr<const LayerNorm> norm;
    if (Conv* conv = std::get_if<Conv>(&kept.arguments); conv && conv->norm) {
      conv->norm = (norm = std::make_shared<LayerNorm>(*conv->norm)).get();
    }
    enqueue([kept, norm](const cpu::Context& threads) { run_module_kernel(kept, threads); });
  }

  std::unique_ptr<CapturedGraph> capture(const std::function<void()>& enqueue_all) override {
    capturing_ = std::make_unique<HostGraph>();
    enqueue_all();
    return std::move(capturing_);
  }

  bool replay(const CapturedGraph& graph) override {
    for (const BoundKernel& kernel : static_cast<const HostGraph&>(graph).kernels) {
      kernel(*threads_);
    }
    return true;
  }

 private:
  const int32_t* upload(const int32_t* indices, int64_t) override {
    return indices_.on_device(indices);
  }

  void enqueue(BoundKernel kernel) {
    capturing_ ? capturing_->kernels.push_back(std::move(kernel)) : kernel(*threads_);
  }

  bool is_mock_;
  const cpu::Context* threads_ = nullptr;
  Mirror indices_;
  std::unique_ptr<HostGraph> capturing_;
};

class HostDevice final : public Device {
 public:
  explicit HostDevice(bool is_mock) : is_mock_(is_mock) {}

  bool is_in_host_memory() const override { return !is_mock_; }
  void* allocate(int64_t bytes) override { return operator new(bytes, kAligned, std::nothrow); }
  void* allocate_staging(int64_t bytes) override { return allocate(bytes); }
  void free(void* memory) noexcept override { operator delete(memory, kAligned); }
  void free_staging(void* memory) noexcept override { free(memory); }
  std::shared_ptr<char> allocate_zeroed(int64_t bytes) override { return allocate_pages(bytes); }
  void copy(void* to, const void* from, int64_t bytes) override { std::memcpy(to, from, bytes); }
  std::vector<char> pack(const Filter& filter) const override { return cpu::pack(filter); }
  std::unique_ptr<Queue> make_queue(const QueueOptions&) override {
    return std::make_unique<HostQueue>(is_mock_);
  }

 private:
  static constexpr std::align_val_t kAligned{kAlignment};
  bool is_mock_;
};

}  // namespace

std::unique_ptr<Device> make_host_device() { return std::make_unique<HostDevice>(false); }
std::unique_ptr<Device> make_mock_gpu() { return std::make_unique<HostDevice>(true); }

}  // namespace ssmrt::graph
