#include "compiler/module/region.h"

#include <cstring>

#include "compiler/module/arguments.h"
#include "compiler/module/rules.h"

namespace ssmrt::module {
namespace {

// A GPU's constants up to this size stay on the host too, where planning can compute with them.
constexpr int64_t kMostMirroredBytes = 64 << 10;

// Kernels only copy an output of a type that they lack, so its bits pass as integers.
View with_kernel_type(Builder& build, const View& view) {
  if (kernels_take(view.type)) return view;
  View bits = view;
  Buffer buffer = build.program[view];
  buffer.place = Place::kKnown;
  bits.type = buffer.type = view.type == kFloat64 ? DType::kInt64 : DType::kUInt8;
  bits.buffer = static_cast<int>(build.program.buffers.size());
  build.program.buffers.push_back(std::move(buffer));
  return bits;
}

void add_output(Builder& build, const View& given, Plan& plan) {
  const View value = with_kernel_type(build, given);
  const View output = build.temporary(value.type, value.shape);
  Buffer& buffer = build.program.buffers[output.buffer];
  buffer.place = Place::kOutput;
  buffer.port = static_cast<int>(plan.output_shapes.size());
  build.copy(value, output);
  plan.output_shapes.push_back(value.shape);
}

void place_buffers(Plan& plan) {
  Program& program = plan.program;
  std::vector<graph::Lifetime> lifetimes(program.buffers.size(), {0, -1, -1, 0});
  for (int at = 0; at < static_cast<int>(program.steps.size()); ++at) {
    for_each_view(program.steps[at], [&](const View& view, bool) {
      graph::Lifetime& lifetime = lifetimes[view.buffer];
      if (lifetime.first < 0) lifetime.first = at;
      lifetime.last = at;
    });
  }
  std::vector<graph::Lifetime> temporaries;
  std::vector<std::pair<size_t, int64_t>> known_offsets;
  for (size_t index = 0; index < lifetimes.size(); ++index) {
    Buffer& buffer = program.buffers[index];
    const std::shared_ptr<char> host = std::move(buffer.host);
    const int first = lifetimes[index].first, last = lifetimes[index].last;
    if (first < 0) continue;
    const int64_t bytes = buffer.elements * bytes_of(buffer.type);
    if (buffer.place == Place::kArena) temporaries.push_back({index, first, last, 1.0 * bytes});
    if (buffer.place != Place::kKnown) continue;
    known_offsets.emplace_back(index, plan.known.size());
    plan.known.insert(plan.known.end(), host.get(), host.get() + bytes);
    plan.known.resize(graph::aligned_size(plan.known.size()));
  }
  graph::Layout layout = graph::plan_arena(std::move(temporaries), program.buffers.size());
  plan.offsets = std::move(layout.offsets);
  plan.arena_bytes = layout.bytes;
  for (const auto& [index, offset] : known_offsets) plan.offsets[index] = offset;
}

}  // namespace

Region::Region(const graph::Source& source, const graph::Options& options, const Target& target)
    : options_(options), graph_(source), node_count_(source.nodes.size()) {
  options_.without.insert(target.is_host ? "input_norms" : "bands");
  rewrite(graph_, {options_.without, matches_});
  pack_layers(graph_, target);
  mark_host_nodes();
  upload_constants(target);
}

// Going backwards from each input that a lowering reads, and from each type that only the host has.
void Region::mark_host_nodes() {
  needs_values_.assign(graph_.values.size(), false);
  const auto is_needed = [&](int value) { return value >= 0 && needs_values_[value]; };
  const auto is_host_type = [&](int value) {
    return value >= 0 && !kernels_take(graph_.values[value].type);
  };
  for (int output : graph_.outputs) needs_values_[output] = is_host_type(output);
  for (auto node = graph_.nodes.rbegin(); node != graph_.nodes.rend(); ++node) {
    if (!node->op || node->op->traits & kReadsShape) continue;
    node->is_on_host = std::any_of(node->outputs.begin(), node->outputs.end(), is_needed) ||
                       std::any_of(node->outputs.begin(), node->outputs.end(), is_host_type) ||
                       std::any_of(node->inputs.begin(), node->inputs.end(), is_host_type);
    for (size_t port = 0; port < node->inputs.size(); ++port) {
      if (node->has(port) && (node->is_on_host || node->op->needs_known(port))) {
        needs_values_[node->inputs[port]] = true;
      }
    }
  }
}

// Only the constants that nodes still read are kept, and none points into the source afterwards.
void Region::upload_constants(const Target& target) {
  std::vector<Buffer> kept;
  std::map<int, int> numbers;
  std::set<int> needed_on_host;
  for (size_t at = 0; at < graph_.values.size(); ++at) {
    Value& value = graph_.values[at];
    if (value.readers.empty() && !value.is_output) value.constant = {};
    if (!value.constant) continue;
    const auto [entry, is_new] = numbers.try_emplace(value.constant.buffer, kept.size());
    if (is_new) kept.push_back(graph_.constants[value.constant]);
    value.constant.buffer = entry->second;
    if (needs_values_[at]) needed_on_host.insert(entry->second);
  }
  for (size_t index = 0; index < kept.size(); ++index) {
    Buffer& buffer = kept[index];
    const int64_t bytes = buffer.elements * bytes_of(buffer.type);
    const std::shared_ptr<char> given = std::move(buffer.host);
    buffer.place = Place::kWeight;
    buffer.device = target.upload(given.get(), bytes);
    if (target.is_host) {
      buffer.host = {buffer.device, static_cast<char*>(const_cast<void*>(buffer.device.get()))};
    } else if (bytes <= kMostMirroredBytes || needed_on_host.count(static_cast<int>(index))) {
      buffer.host.reset(new char[bytes], std::default_delete<char[]>());
      std::copy_n(given.get(), bytes, buffer.host.get());
    }
  }
  graph_.constants.buffers = std::move(kept);
}

std::vector<View> Region::bind_inputs(const std::vector<Tensor>& inputs, Builder& build) const {
  std::vector<View> views(graph_.values.size());
  for (size_t port = 0; port < inputs.size(); ++port) {
    const Tensor& input = inputs[port];
    const Value& declared = graph_.values[graph_.inputs[port]];
    if (input.type != declared.type) {
      throw InvalidArgument("'" + declared.name + "' is not of the type that the file declares");
    }
    const Ints shape(input.shape.begin(), input.shape.end());
    View& view = views[graph_.inputs[port]];
    view = needs_values(port) ? build.known(input.type, shape) : build.temporary(input.type, shape);
    Buffer& buffer = build.program.buffers[view.buffer];
    if (needs_values(port)) {
      std::copy_n(static_cast<const char*>(input.data), buffer.elements * bytes_of(input.type),
                  buffer.host.get());
    } else {
      buffer.place = Place::kInput;
      buffer.port = static_cast<int>(port);
    }
  }
  return views;
}

Plan Region::plan(const std::vector<Tensor>& inputs) const {
  Plan plan;
  plan.program.buffers = graph_.constants.buffers;
  plan.program.steps.reserve(graph_.nodes.size());
  plan.matches = matches_;
  const Rules rules{options_.without, plan.matches};
  Builder build(plan.program, options_.max_run_bytes);
  std::vector<View> views = bind_inputs(inputs, build);
  for (const Node& node : graph_.nodes) {
    if (!node.op) continue;
    build.must_know = node.is_on_host;
    lower_node(Site(graph_, node, views, build, rules));
  }
  for (int output : graph_.outputs) {
    const View& constant = graph_.values[output].constant;
    add_output(build, constant ? constant : views[output], plan);
  }
  fuse(plan.program, rules);
  plan.program.steps.shrink_to_fit();
  for (Step& step : plan.program.steps) {
    if (auto* map = std::get_if<ElementwiseStep>(&step)) merge_axes(*map);
  }
  place_buffers(plan);
  return plan;
}

}  // namespace ssmrt::module
