#include "executor/execution_context.h"

#include "tune/tuner.h"

namespace ssmrt::graph {
namespace {

// Every batch size of a default server, at two widths of the block table.
constexpr size_t kMostDecodes = 128;
// Few, so that prompts of chance lengths seldom pay for a recording.
constexpr size_t kMostPrompts = 4;

// Everything that a kernel's arguments are made from, given that its sizes fix its offsets.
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
      arena_(device, Block::kDevice, "a step's activations"),
      indices_(device, compiled.inputs),
      queue_(device.make_queue({compiled.options.few_tokens, compiled.options.overlap})) {}

RunReport ExecutionContext::run(std::vector<Tensor>& inputs, const MakeOutput& make_output,
                                const cpu::Context& threads, Trace* trace) {
  queue_->begin(threads);
  try {
    indices_.fetch(inputs, *queue_);
    const auto send = [&](const Mirror& mirror) {
      if (mirror.count)
        queue_->copy(const_cast<int32_t*>(mirror.device), mirror.host, 4 * mirror.count);
    };
    const RunReport report = enqueue(inputs, make_output, send, trace);
    queue_->wait();
    queue_->end();
    return report;
  } catch (...) {
    queue_->abandon();  // the caller is about to free what the queue may still be using
    throw;
  }
}

RunReport ExecutionContext::enqueue(std::vector<Tensor>& inputs, const MakeOutput& make_output,
                                    const std::function<void(const Mirror&)>& send, Trace* trace) {
  const Options& options = compiled_.options;
  const Variant& common = compiled_.common;
  const bool is_few = common.most_rows(inputs) <= options.few_tokens;
  const Variant& variant = is_few ? compiled_.few : compiled_.many;
  const Layout& layout = layout_for(variant, inputs);
  char* const arena = arena_.reserve(layout.bytes, *queue_);
  std::vector<void*> outputs;
  for (const View& view : variant.program.outputs) {
    const int64_t rows = inputs[variant.program[view].counted_by].shape[0];
    outputs.push_back(make_output(outputs.size(), Shape{rows} + view.shape));
  }
  indices_.stage(inputs, *queue_);

  // A survey must see the kernels being chosen, and may change the choice.
  const bool surveys = tune::Tuner::surveys();
  if (surveys) decodes_.clear(), prompts_.clear();
  const bool decodes = common.decodes(inputs);
  const bool repeats = decodes || (options.replay_prompts && common.has_one_sequence(inputs));
  const bool may_replay = options.replay && !trace && !surveys && repeats;
  const Frame frame{variant.program, compiled_.weights, layout,    arena, inputs,
                    outputs,         indices_.mirror(), may_replay};
  // A check reads only indices and sizes, so that of the less fused program serves for both.
  common.check({common.program, compiled_.weights, layout, arena, inputs, outputs, frame.indices,
                may_replay},
               compiled_.inputs);
  send(frame.indices);
  if (may_replay && decodes)
    return {is_few, replay_or_launch(frame, decodes_, kMostDecodes), layout.bytes};
  if (may_replay) return {is_few, replay_or_launch(frame, prompts_, kMostPrompts), layout.bytes};
  launch(frame, trace);
  return {is_few, false, layout.bytes};
}

const Layout& ExecutionContext::layout_for(const Variant& variant,
                                           const std::vector<Tensor>& inputs) {
  const std::pair key(&variant, variant.bucket(inputs));
  const auto found = layouts_.find(key);
  if (found != layouts_.end()) return found->second;
  return layouts_.emplace(key, plan_arena(variant.program, key.second)).first->second;
}

// A step is recorded the second time that it is seen, as addresses that are new on every run would
// pay for recordings that are never played. Launching first sizes the kernels' scratch memory.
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
  found->graph = queue_->record([&] { launch(frame); });
  return false;
}

void ExecutionContext::launch(const Frame& frame, Trace* trace) {
  for (const Step& step : frame.program.steps) {
    const int64_t begin = trace ? trace->now() : 0;
    frame.enqueue(step, *queue_);
    if (!trace) continue;
    queue_->wait();
    trace->add(name_of(step), begin);
  }
}

}  // namespace ssmrt::graph
