#include "executor/variant.h"

namespace ssmrt::graph {
namespace {

// What a step's check of its indices depends on, apart from the sizes of a run. Empty without any.
std::vector<int64_t> kind_of_check(const Program& program, const Step& step, size_t at) {
  bool has_indices = false;
  for_each_view(
      step, [&](const View& view, bool) { has_indices |= program[view].place == Place::kIndices; });
  if (!has_indices) return {};
  const auto* call = std::get_if<OpStep>(&step);
  if (!call || !call->input("offsets")) return {-1, static_cast<int64_t>(at)};  // a lookup
  std::vector<int64_t> kind{call->op - registered_ops().data(),
                            program[call->inputs[0]].counted_by};
  for (size_t port = 0; port < call->inputs.size(); ++port) {
    if (call->op->schema.inputs[port].holds == Holds::kIndices)
      kind.push_back(call->inputs[port].buffer);
  }
  for (size_t port = 0; port < call->outputs.size(); ++port) {
    const Shape row = call->pool_of(port).shape;
    kind.insert(kind.end(), row.begin(), row.end());
  }
  return kind;
}

bool have_equal_pools(const Frame& frame, const Step& a, const Step& b) {
  const std::vector<View>&first = std::get<OpStep>(a).outputs,
        &second = std::get<OpStep>(b).outputs;
  return std::equal(first.begin(), first.end(), second.begin(),
                    [&](const View& x, const View& y) { return frame.rows(x) == frame.rows(y); });
}

}  // namespace

Variant::Variant(Program given, RuleCounts given_matches)
    : program(std::move(given)), matches(std::move(given_matches)) {
  const std::vector<Uses> uses = find_uses(program);
  for (const View& view : program.outputs) output_writers.push_back(uses[view.buffer].writers);
  for (size_t at = 0; at < program.steps.size(); ++at) {
    const Step& step = program.steps[at];
    const auto* call = std::get_if<OpStep>(&step);
    if (const auto* layer = std::get_if<LinearStep>(&step); layer && layer->convolution) {
      counters_.insert(program[layer->y].counted_by);
      continue;  // the program that it was fused from does the checking
    }
    for_each_view(step, [&](const View& view, bool is_written) {
      const bool is_pool = call && is_written && call->pool_of(&view - call->outputs.data());
      if (is_written && !is_pool) counters_.insert(program[view].counted_by);
    });
    if (call && call->input("offsets")) offsets_.insert(program[call->input("offsets")].port);
    const std::vector<int64_t> kind = kind_of_check(program, step, at);
    if (!kind.empty()) checks_[kind].push_back(&step);
  }
}

std::vector<int64_t> Variant::bucket(const std::vector<Tensor>& inputs) const {
  std::vector<int64_t> rows(inputs.size());
  for (int port : counters_) rows[port] = bucket_of(inputs[port].shape[0]);
  return rows;
}

int64_t Variant::most_rows(const std::vector<Tensor>& inputs) const {
  int64_t most = 0;
  for (int port : counters_) most = std::max(most, inputs[port].shape[0]);
  return most;
}

bool Variant::decodes(const std::vector<Tensor>& staged_inputs) const {
  for (int port : offsets_) {
    const Tensor& offsets = staged_inputs[port];
    for (int64_t b = 0; b < offsets.shape.elements(); ++b) {
      if (static_cast<const int32_t*>(offsets.data)[b] != b) return false;
    }
  }
  return true;
}

bool Variant::has_one_sequence(const std::vector<Tensor>& inputs) const {
  return std::all_of(offsets_.begin(), offsets_.end(),
                     [&](int port) { return inputs[port].shape.elements() == 2; });
}

void Variant::check(const Frame& frame, const std::vector<SourceTensor>& declared) const {
  for (size_t port = 0; port < declared.size(); ++port) {
    const int counter = program.buffers[port].counted_by;  // the inputs are the first buffers
    if (frame.inputs[port].shape[0] != frame.inputs[counter].shape[0]) {
      throw InvalidArgument(declared[port].name + " must have as many rows as " +
                            declared[counter].name);
    }
  }
  for (const auto& [kind, steps] : checks_) {
    for (const Step* step : steps) {
      if (step == steps[0] || !have_equal_pools(frame, *step, *steps[0])) {
        frame.check(*step, declared);
      }
    }
  }
}

}  // namespace ssmrt::graph
