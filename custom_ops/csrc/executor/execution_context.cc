#include "executor/execution_context.h"

#include "tune/tuner.h"

namespace ssmrt::graph {
namespace {

// Every batch size of a default server, at two widths of the block table.
constexpr size_t kMaxDecodeGraphs = 128;
// Kept small, so that a prompt length that recurs by chance seldom pays for a capture.
constexpr size_t kMaxPrefillGraphs = 4;

// Everything that the kernels' arguments depend on. Offsets in the arena follow from the sizes.
std::vector<int64_t> key_of(const Frame& frame) {
  std::vector<int64_t> key;
  key.reserve(2 + 6 * frame.inputs.size() + frame.outputs.size());
  const auto add = [&](const void* address) { key.push_back(reinterpret_cast<intptr_t>(address)); };
  add(frame.arena);
  add(frame.indices.device);
  for (const Tensor& input : frame.inputs) {
    key.insert(key.end(), input.shape.begin(), input.shape.end());
    add(input.data);
  }
  for (const void* output : frame.outputs) add(output);
  return key;
}

}  // namespace

ExecutionContext::ExecutionContext(const Compiled& compiled, Device& device)
    : compiled_(compiled),
      device_(device),
      arena_(device, Block::kDevice, "a step's activations"),
      indices_(device, compiled.inputs),
      queue_(device.make_queue({compiled.options.few_tokens, compiled.options.overlap})) {}

void ExecutionContext::run(std::vector<Tensor>& inputs, const MakeOutput& make_output,
                           const cpu::Context& threads) {
  queue_->begin(threads);
  try {
    indices_.fetch(inputs, *queue_);
    const auto send = [&](const Mirror& mirror) {
      if (mirror.count)
        queue_->copy(const_cast<int32_t*>(mirror.device), mirror.host, 4 * mirror.count);
    };
    enqueue(inputs, make_output, send);
    queue_->wait();
    queue_->end();
  } catch (...) {
    queue_->abandon();  // the caller is about to free what the queue may still be using
    throw;
  }
}

void ExecutionContext::enqueue(std::vector<Tensor>& inputs, const MakeOutput& make_output,
                               const std::function<void(const Mirror&)>& send) {
  const Options& options = compiled_.options;
  std::optional<Trace> trace;
  if (!options.trace.empty()) trace.emplace();
  const Variant& common = compiled_.common;
  const bool is_few = common.most_rows(inputs) <= options.few_tokens;
  const Variant& variant = is_few ? compiled_.few : compiled_.many;
  const Layout& layout = layout_for(variant, inputs);
  char* const arena = arena_.reserve(layout.bytes, *queue_);
  std::vector<void*> outputs;
  const size_t steps = place_outputs(variant, inputs, make_output, outputs);
  indices_.stage(inputs, *queue_);

  // A kernel log must see the kernels being chosen, and may change the choice.
  const bool logs_kernels = tune::Tuner::logs_kernels();
  if (logs_kernels) decode_graphs_.clear(), prefill_graphs_.clear();
  const bool decodes = common.decodes(inputs);
  const bool repeats = decodes || (options.replay_prompts && common.has_one_sequence(inputs));
  const bool may_replay = options.replay && !trace && !logs_kernels && repeats;
  const Frame frame{variant.program, compiled_.weights, layout,     arena, inputs,
                    outputs,         indices_.mirror(), may_replay, steps};
  // Checking reads only indices and sizes, so the least fused program can do it for every variant.
  common.check({common.program, compiled_.weights, layout, arena, inputs, outputs, frame.indices,
                may_replay, 0},
               compiled_.inputs);
  send(frame.indices);
  compiled_.arena_bytes = layout.bytes;
  if (may_replay) {
    compiled_.replays += decodes ? replay_or_launch(frame, decode_graphs_, kMaxDecodeGraphs)
                                 : replay_or_launch(frame, prefill_graphs_, kMaxPrefillGraphs);
    return;
  }
  launch(frame, trace ? &*trace : nullptr);
  if (trace) trace->append_to(options.trace);
}

// Returns the number of steps that the wanted outputs need.
size_t ExecutionContext::place_outputs(const Variant& variant, const std::vector<Tensor>& inputs,
                                       const MakeOutput& make_output, std::vector<void*>& outputs) {
  const Program& program = variant.program;
  const auto shape_of = [&](const View& view) {
    return Shape{inputs[program[view].counted_by].shape[0]} + view.shape;
  };
  int steps = 0;
  for (const View& view : program.outputs) {
    const size_t port = outputs.size();
    if (outputs.emplace_back(make_output(port, shape_of(view)))) {
      steps = std::max(steps, variant.output_writers[port].back() + 1);
    }
  }
  for (size_t port = 0; port < outputs.size(); ++port) {
    if (outputs[port] || variant.output_writers[port].front() >= steps) continue;
    const View& view = program.outputs[port];
    Block& block =
        unwanted_.try_emplace(port, device_, Block::kDevice, "a step's activations").first->second;
    outputs[port] =
        block.reserve(room_for(shape_of(view).elements() * size_of(program[view].type)), *queue_);
  }
  return steps;
}

const Layout& ExecutionContext::layout_for(const Variant& variant,
                                           const std::vector<Tensor>& inputs) {
  const std::pair key(&variant, variant.bucket(inputs));
  const auto found = layouts_.find(key);
  if (found != layouts_.end()) return found->second;
  return layouts_.emplace(key, plan_arena(variant.program, key.second)).first->second;
}

// Returns whether it replayed. A run is captured the second time that it is seen, so a caller whose
// addresses are new every time never pays for a capture. It is launched before it is captured,
// because kernels cannot allocate their scratch memory during a capture.
bool ExecutionContext::replay_or_launch(const Frame& frame, std::list<CachedGraph>& known,
                                        size_t most) {
  std::vector<int64_t> key = key_of(frame);
  const auto found = std::find_if(known.begin(), known.end(),
                                  [&](const CachedGraph& seen) { return seen.key == key; });
  if (found == known.end()) {
    if (known.size() == most) known.pop_back();
    known.push_front({std::move(key), nullptr});
    launch(frame);
    return false;
  }
  known.splice(known.begin(), known, found);
  if (found->graph && queue_->replay(*found->graph)) return true;
  launch(frame);
  found->graph = queue_->capture([&] { launch(frame); });
  return false;
}

void ExecutionContext::launch(const Frame& frame, Trace* trace) {
  if (compiled_.options.persistent && !trace && compiled_.common.most_rows(frame.inputs) == 1) {
    TokenRun run{key_of(frame), frame.arena, frame.layout.bytes, [&] {
                   for (size_t at = 0; at < frame.step_count; ++at) {
                     frame.enqueue(frame.program.steps[at], *queue_);
                   }
                 }};
    if (queue_->run_as_one(run)) return;
  }
  for (size_t at = 0; at < frame.step_count; ++at) {
    const Step& step = frame.program.steps[at];
    const int64_t begin = trace ? trace->now() : 0;
    frame.enqueue(step, *queue_);
    if (!trace) continue;
    queue_->wait();
    trace->add(name_of(step), begin);
  }
}

}  // namespace ssmrt::graph
