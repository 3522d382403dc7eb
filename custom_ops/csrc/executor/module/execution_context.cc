#include "executor/module/execution_context.h"

#include <cstring>

#include "tune/tuner.h"

namespace ssmrt::module {
namespace {

// About a hundred shapes of a model with 150 steps. The least recently used plan goes first.
constexpr int64_t kMostPlanBytes = 128 << 20;
// A step with its views, and its nodes in CUDA graphs.
constexpr int64_t kBytesPerStep = 8 << 10;

int64_t bytes_in(const Tensor& tensor) { return tensor.shape.elements() * bytes_of(tensor.type); }

std::vector<int64_t> key_of(const Region& region, const std::vector<Tensor>& inputs) {
  std::vector<int64_t> key;
  key.reserve(5 * inputs.size());
  for (size_t port = 0; port < inputs.size(); ++port) {
    const Tensor& input = inputs[port];
    key.push_back(input.shape.rank());
    key.insert(key.end(), input.shape.begin(), input.shape.end());
    const int64_t bytes = region.needs_values(port) ? bytes_in(input) : 0;
    if (bytes == 0) continue;
    const size_t first = key.size();
    key.resize(first + (bytes + 7) / 8);
    std::memcpy(&key[first], input.data, bytes);
  }
  return key;
}

}  // namespace

ExecutionContext::ExecutionContext(const graph::Options& options, graph::Device& device,
                                   Counters& counters)
    : options_(options),
      device_(device),
      counters_(counters),
      arena_(device, graph::Block::kDevice, "a run's activations"),
      fetched_(device, graph::Block::kStaging, "a run's sizes"),
      out_of_range_(device, graph::Block::kStaging, "a run's status"),
      queue_(device.make_queue({options.few_tokens, options.overlap})) {
  out_of_range_.reserve(sizeof(int32_t));
}

void ExecutionContext::run(CompiledRegion& region, const Run& run) {
  std::optional<graph::Trace> trace;
  if (!options_.trace.empty()) trace.emplace();
  auto* const out_of_range = reinterpret_cast<volatile int32_t*>(out_of_range_.data());
  *out_of_range = 0;
  queue_->begin(run.threads);
  try {
    queue_->follow(run.stream);
    enqueue(region, run, trace ? &*trace : nullptr);
    queue_->wait();
    queue_->end();
  } catch (...) {
    queue_->abandon();  // the caller is about to free what the queue may still be using
    throw;
  }
  if (*out_of_range) throw InvalidArgument("Gather: an index is out of range");
  if (trace) trace->append_to(options_.trace);
}

void ExecutionContext::enqueue(CompiledRegion& region, const Run& run, graph::Trace* trace) {
  Launcher& launcher = launcher_for(region, fetch_needed_values(region, run.inputs));
  const Plan& plan = launcher.plan();
  if (device_.is_in_host_memory() && plan.arena_bytes > options_.max_run_bytes) throw RunTooLarge();
  counters_.arena_bytes = plan.arena_bytes;
  Launcher::Memory memory{arena_.reserve(plan.arena_bytes),
                          run.inputs,
                          {},
                          reinterpret_cast<int32_t*>(out_of_range_.data())};
  for (const Ints& shape : plan.output_shapes) {
    memory.outputs.push_back(run.make_output(memory.outputs.size(), {shape.data(), shape.size()}));
  }
  // A kernel log must see the kernels being chosen, and may change the choice.
  const bool logs_kernels = tune::Tuner::logs_kernels();
  if (logs_kernels) launcher.forget_graphs();
  if (options_.replay && !trace && !logs_kernels) {
    counters_.replays += launcher.replay_or_launch(memory, *queue_);
  } else {
    launcher.launch(memory, *queue_, trace);
  }
}

std::vector<Tensor> ExecutionContext::fetch_needed_values(const Region& region,
                                                          std::vector<Tensor> inputs) {
  int64_t bytes = 0;
  for (size_t port = 0; port < inputs.size() && !device_.is_in_host_memory(); ++port) {
    if (region.needs_values(port)) bytes += graph::aligned_size(bytes_in(inputs[port]));
  }
  if (bytes == 0) return inputs;
  char* next = fetched_.reserve(bytes);
  for (size_t port = 0; port < inputs.size(); ++port) {
    Tensor& input = inputs[port];
    if (!region.needs_values(port) || bytes_in(input) == 0) continue;
    queue_->copy(next, input.data, bytes_in(input));
    input.data = std::exchange(next, next + graph::aligned_size(bytes_in(input)));
  }
  queue_->wait();
  return inputs;
}

Launcher& ExecutionContext::launcher_for(CompiledRegion& region,
                                         const std::vector<Tensor>& inputs) {
  std::vector<int64_t> key = key_of(region, inputs);
  const auto found = std::find_if(plans_.begin(), plans_.end(), [&](const KeptPlan& kept) {
    return kept.region == &region && kept.key == key;
  });
  if (found != plans_.end()) {
    plans_.splice(plans_.begin(), plans_, found);
    return *found->launcher;
  }
  const int64_t start = graph::Trace::now();
  const auto plan = std::make_shared<const Plan>(region.plan(inputs));
  ++counters_.plans;
  std::atomic_store(&region.latest_plan, plan);
  const int64_t bytes = kBytesPerStep * (plan->program.steps.size() + 1) +
                        sizeof(Buffer) * plan->program.buffers.size() + 2 * plan->known.size() +
                        sizeof(int64_t) * key.size();
  for (; !plans_.empty() && plan_bytes_ + bytes > kMostPlanBytes; plans_.pop_back()) {
    plan_bytes_ -= plans_.back().bytes;
  }
  plans_.push_front({&region, std::move(key), std::make_unique<Launcher>(plan, device_), bytes});
  plan_bytes_ += bytes;
  counters_.planning_nanoseconds += graph::Trace::now() - start;
  return *plans_.front().launcher;
}

}  // namespace ssmrt::module
