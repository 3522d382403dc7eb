#include "graph/executor.h"

#include "graph/lowering.h"
#include "tune/tuner.h"

namespace ssmrt::graph {
namespace {

// Enough for every batch size of a server, at a few widths of the block table.
constexpr size_t kMostSeen = 512;

Variant fused(Program program, RuleCounts matches, Tokens tokens, const Options& options) {
  fuse(program, tokens, options.without, matches);
  return Variant(std::move(program), std::move(matches));
}

// Everything that a kernel's arguments are made from, given that the frame decodes.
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

Executor::Executor(const Source& source, const Options& options, Device& device)
    : options_(options),
      many_(fused(lower(source), {}, Tokens::kAny, options)),
      few_(fused(many_.program, many_.matches, Tokens::kFew, options)),
      weights_(device, {&many_.program, &few_.program}),
      arena_(device, Block::kDevice, "a step's activations"),
      indices_(device, source.inputs),
      queue_(device.make_queue(options.few_tokens)) {
  for (const SourceTensor& input : source.inputs) input_names_.push_back(input.name);
}

RunReport Executor::run(std::vector<Tensor> inputs, const MakeOutput& make_output,
                        const cpu::Context& threads) {
  const std::lock_guard<std::mutex> lock(mutex_);
  queue_->begin(threads);
  try {
    const RunReport report = enqueue(inputs, make_output);
    queue_->end();
    return report;
  } catch (...) {
    queue_->abandon();  // the caller is about to free what the queue may still be using
    throw;
  }
}

RunReport Executor::enqueue(std::vector<Tensor>& inputs, const MakeOutput& make_output) {
  const bool is_few = many_.most_rows(inputs) <= options_.few_tokens;
  Variant& variant = is_few ? few_ : many_;
  const Layout& layout = variant.layout(inputs);
  char* const arena = arena_.reserve(layout.bytes);
  std::vector<void*> outputs;
  for (const View& view : variant.program.outputs) {
    const int64_t rows = inputs[variant.program[view].counted_by].shape[0];
    outputs.push_back(make_output(outputs.size(), Shape{rows} + view.shape));
  }
  indices_.stage(inputs, *queue_);

  // A survey must see the kernels being chosen, and may change the choice.
  if (tune::Tuner::surveys()) seen_.clear();
  const bool may_replay = options_.replay && !tune::Tuner::surveys() && variant.decodes(inputs);
  const Frame frame{variant.program, weights_,          layout,    arena, inputs,
                    outputs,         indices_.mirror(), may_replay};
  variant.check(frame, input_names_);
  if (may_replay) return {is_few, replay_or_launch(frame), layout.bytes};
  launch(frame);
  return {is_few, false, layout.bytes};
}

// A step is recorded the second time that it is seen, as addresses that are new on every run would
// pay for recordings that are never played. Launching first sizes the kernels' scratch memory.
bool Executor::replay_or_launch(const Frame& frame) {
  std::vector<int64_t> key = key_of(frame);
  const auto found =
      std::find_if(seen_.begin(), seen_.end(), [&](const Seen& seen) { return seen.key == key; });
  if (found == seen_.end()) {
    if (seen_.size() == kMostSeen) seen_.pop_back();
    seen_.push_front({std::move(key), nullptr});
    launch(frame);
    return false;
  }
  seen_.splice(seen_.begin(), seen_, found);
  if (found->recording && queue_->replay(*found->recording)) return true;
  launch(frame);
  found->recording = queue_->record([&] { launch(frame); });
  return false;
}

void Executor::launch(const Frame& frame) {
  for (const Step& step : frame.program.steps) frame.enqueue(step, *queue_);
}

}  // namespace ssmrt::graph
