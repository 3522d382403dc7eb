#include "executor/execution_context.h"

#include "tune/tuner.h"

namespace ssmrt::graph {
namespace {

// Everything that the kernels' arguments depend on. Offsets in the arena follow from the sizes.
std::vector<int64_t> key_of(const Frame& frame) {
  std::vector<int64_t> key;
  key.reserve(7 + 6 * frame.inputs.size() + frame.outputs.size());
  const auto add = [&](const void* address) { key.push_back(reinterpret_cast<intptr_t>(address)); };
  add(frame.arena);
  add(frame.indices.device);
  for (const Tensor& input : frame.inputs) {
    key.insert(key.end(), input.shape.begin(), input.shape.end());
    add(input.data);
  }
  for (const void* output : frame.outputs) add(output);
  if (const Packing* packing = frame.packing) {
    key.insert(key.end(), {packing->prefills, packing->max_length, packing->short_length,
                           packing->is_padded, packing->flushes_prefills});
  }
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
                               const std::function<void(const Mirror&)>& send,
                               const Packing* packing) {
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
  indices_.stage(inputs, packing, *queue_);

  // A kernel log must see the kernels being chosen, and may change the choice.
  const bool logs_kernels = tune::Tuner::logs_kernels();
  for (GraphCache* each : {&decode_graphs_, &prefill_graphs_, &mixed_graphs_}) {
    if (logs_kernels) each->graphs.clear();
  }
  GraphCache* const cache =
      options.replay && !trace && !logs_kernels ? cache_for(inputs, packing) : nullptr;
  const auto frame_of = [&](const Program& program, size_t step_count) {
    return Frame{program,           compiled_.weights, layout,           arena,      inputs,
                 outputs,           indices_.mirror(), cache != nullptr, step_count, packing,
                 indices_.cursors()};
  };
  const Frame frame = frame_of(variant.program, steps);
  // Checking reads only indices and sizes, so the least fused program can do it for every variant.
  common.check(frame_of(common.program, 0), compiled_.inputs);
  send(frame.indices);
  compiled_.arena_bytes = layout.bytes;
  if (cache) {
    compiled_.replays += replay_or_launch(frame, *cache);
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

// Null for a run whose kernels' launches depend on more than its key.
ExecutionContext::GraphCache* ExecutionContext::cache_for(const std::vector<Tensor>& staged_inputs,
                                                          const Packing* packing) {
  const Variant& common = compiled_.common;
  if (packing ? packing->prefills == 0 : common.decodes(staged_inputs)) return &decode_graphs_;
  if (!compiled_.options.replay_prompts) return nullptr;
  if (packing) return packing->is_padded ? &mixed_graphs_ : nullptr;
  return common.has_one_sequence(staged_inputs) ? &prefill_graphs_ : nullptr;
}

// Returns whether it replayed. A run is not captured the first time that it is seen, so a caller
// whose addresses are new every time never pays for a capture. It is launched before it is
// captured, because kernels cannot allocate their scratch memory during a capture.
bool ExecutionContext::replay_or_launch(const Frame& frame, GraphCache& cache) {
  std::list<CachedGraph>& known = cache.graphs;
  std::vector<int64_t> key = key_of(frame);
  const auto found = std::find_if(known.begin(), known.end(),
                                  [&](const CachedGraph& seen) { return seen.key == key; });
  if (found == known.end()) {
    if (known.size() == cache.capacity) known.pop_back();
    known.push_front({std::move(key), nullptr, 1});
    launch(frame);
    return false;
  }
  known.splice(known.begin(), known, found);
  if (found->graph && queue_->replay(*found->graph)) return true;
  launch(frame);
  if (++found->sightings < cache.sightings) return false;
  found->graph = queue_->capture([&] { launch(frame); });
  return false;
}

void ExecutionContext::launch(const Frame& frame, Trace* trace) {
  if (compiled_.options.persistent && !trace && !frame.packing &&
      compiled_.common.most_rows(frame.inputs) == 1) {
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
