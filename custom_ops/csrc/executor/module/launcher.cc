#include "executor/module/launcher.h"

namespace ssmrt::module {
namespace {

// Launching a graph costs about as much as launching two kernels.
constexpr size_t kFewestCapturedSteps = 3;

// A whole graph is never replaced by another, so callers with ever new addresses cannot make a plan
// capture more than this many.
constexpr size_t kMostPlacements = 4;
constexpr int kRunsBeforeWholeGraph = 3;

bool is_callers(const Buffer& buffer) {
  return buffer.place == Place::kInput || buffer.place == Place::kOutput;
}

// With PDL, our ops read their weights and state before the kernel ahead of them has ended. In a
// module, those may be that kernel's result.
bool has_computed_parameters(const Program& program, const OpStep& step) {
  for (size_t port = 0; port < step.inputs.size(); ++port) {
    const Port& described = step.op->schema.inputs[port];
    if (!step.inputs[port] || described.holds == Holds::kActivations ||
        described.name == "residual") {
      continue;
    }
    const Place place = program[step.inputs[port]].place;
    if (place == Place::kArena || place == Place::kOutput) return true;
  }
  return false;
}

}  // namespace

Launcher::Launcher(std::shared_ptr<const Plan> plan, graph::Device& device)
    : plan_(std::move(plan)), known_(device, graph::Block::kDevice, "a run's constants") {
  const Program& program = plan_->program;
  if (const int64_t bytes = plan_->known.size()) {
    device.copy(known_.reserve(bytes), plan_->known.data(), bytes);
  }
  for (size_t index = 0; index < program.buffers.size(); ++index) {
    if (is_callers(program.buffers[index])) caller_buffers_.push_back(static_cast<int>(index));
  }
  for (size_t at = 0; at < program.steps.size(); ++at) {
    bool is_fixed = true;
    for_each_view(program.steps[at],
                  [&](const View& view, bool) { is_fixed &= !is_callers(program[view]); });
    if (stretches_.empty() || stretches_.back().can_be_captured != is_fixed) {
      stretches_.push_back({at, at, is_fixed});
    }
    ++stretches_.back().end;
  }
  for (Stretch& stretch : stretches_) {
    stretch.can_be_captured &= stretch.end - stretch.first >= kFewestCapturedSteps;
  }
}

void Launcher::forget_graphs() {
  for (Stretch& stretch : stretches_) stretch.graph.reset();
  placements_.clear();
}

void Launcher::locate_buffers(const Memory& memory) {
  const std::vector<Buffer>& buffers = plan_->program.buffers;
  if (std::exchange(arena_, memory.arena) != memory.arena) {
    forget_graphs();
    addresses_.resize(buffers.size());
    for (size_t index = 0; index < buffers.size(); ++index) {
      const Buffer& buffer = buffers[index];
      char* const first = buffer.place == Place::kArena ? memory.arena
                          : buffer.place == Place::kKnown
                              ? known_.data()
                              : static_cast<char*>(const_cast<void*>(buffer.device.get()));
      addresses_[index] = first + plan_->offsets[index];
    }
  }
  for (int index : caller_buffers_) {
    const Buffer& buffer = buffers[index];
    const bool is_input = buffer.place == Place::kInput;
    addresses_[index] =
        static_cast<char*>(is_input ? const_cast<void*>(memory.inputs[buffer.port].data)
                                    : memory.outputs[buffer.port]);
  }
}

void Launcher::launch(const Memory& memory, graph::Queue& queue, graph::Trace* trace) {
  locate_buffers(memory);
  const std::vector<Step>& steps = plan_->program.steps;
  if (!trace) return enqueue(0, steps.size(), memory, queue);
  for (size_t at = 0; at < steps.size(); ++at) {
    const int64_t begin = trace->now();
    enqueue(at, at + 1, memory, queue);
    queue.wait();
    trace->add(name_of(steps[at]), begin);
  }
}

// Null if there is no room for another.
Launcher::Placement* Launcher::current_placement() {
  std::vector<char*> addresses;
  addresses.reserve(caller_buffers_.size());
  for (int index : caller_buffers_) addresses.push_back(addresses_[index]);
  for (Placement& known : placements_) {
    if (known.addresses == addresses) return &known;
  }
  if (placements_.size() == kMostPlacements) {
    const auto lacks_graph = [](const Placement& known) { return !known.graph; };
    const auto oldest = std::find_if(placements_.begin(), placements_.end(), lacks_graph);
    if (oldest == placements_.end()) return nullptr;
    placements_.erase(oldest);
  }
  return &placements_.emplace_back(Placement{std::move(addresses)});
}

// Steps run before they are captured, because kernels cannot allocate their scratch memory during a
// capture.
bool Launcher::replay_or_launch(const Memory& memory, graph::Queue& queue) {
  locate_buffers(memory);
  const size_t steps = plan_->program.steps.size();
  Placement* const placement = steps >= kFewestCapturedSteps ? current_placement() : nullptr;
  if (placement && placement->graph && queue.replay(*placement->graph)) return true;
  const bool has_replayed = run_stretches(memory, queue);
  if (placement && ++placement->runs >= kRunsBeforeWholeGraph) {
    placement->graph = queue.capture([&] { enqueue(0, steps, memory, queue); });
  }
  return has_replayed;
}

bool Launcher::run_stretches(const Memory& memory, graph::Queue& queue) {
  bool has_replayed = false;
  for (Stretch& stretch : stretches_) {
    if (stretch.graph && queue.replay(*stretch.graph)) {
      has_replayed = true;
      queue.fence();
      continue;
    }
    const auto enqueue_all = [&] { enqueue(stretch.first, stretch.end, memory, queue); };
    enqueue_all();
    if (stretch.can_be_captured && has_run_) stretch.graph = queue.capture(enqueue_all);
  }
  has_run_ = true;
  return has_replayed;
}

void Launcher::enqueue(size_t first, size_t end, const Memory& memory, graph::Queue& queue) {
  Arguments arguments(addresses_, memory.out_of_range);
  for (size_t at = first; at < end; ++at) {
    const Step& step = plan_->program.steps[at];
    const auto* call = std::get_if<OpStep>(&step);
    call ? enqueue(*call, arguments, queue) : queue.run(arguments.of(step));
  }
}

// Indices are known values, so the host and the device each have them at the same offset.
void Launcher::enqueue(const OpStep& step, const Arguments& arguments, graph::Queue& queue) const {
  const char* const known = plan_->known.data();
  StepCall call(
      step,
      [&](const View& view, const Port& port) -> const void* {
        const char* const address = arguments.address(view);
        return port.holds == Holds::kIndices ? known + (address - known_.data()) : address;
      },
      [&](size_t port, DType, const Shape&) { return arguments.address(step.outputs[port]); });
  if (has_computed_parameters(plan_->program, step)) queue.fence();
  queue.run(*step.op, call,
            {reinterpret_cast<const int32_t*>(known), reinterpret_cast<int32_t*>(known_.data()),
             static_cast<int64_t>(plan_->known.size() / sizeof(int32_t))});
}

}  // namespace ssmrt::module
