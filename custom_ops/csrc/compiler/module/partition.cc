#include "compiler/module/partition.h"

#include "compiler/module/operators.h"

namespace ssmrt::module {
namespace {

constexpr int kNewestOpset = 25;  // whose definitions the lowerings follow

class Partitioner {
 public:
  // A constant that nodes compute is folded in one region. Unless there is only one, it counts as a
  // constant only if it has one reader, into whose region it can follow.
  Partitioner(const Graph& graph, bool is_one_region)
      : graph_(graph),
        constants_(graph.values.size()),
        known_(graph.values.size()),
        reasons_(graph.nodes.size()) {
    for (size_t value = 0; value < graph.values.size(); ++value) {
      known_[value] = constants_[value] = bool(graph.values[value].constant);
    }
    for (const Node& node : graph.nodes) mark_sources_of_offsets(node);
    for (size_t at = 0; at < graph.nodes.size(); ++at) {
      const Node& node = graph.nodes[at];
      reasons_[at] = reason_to_leave(node);
      const bool evaluates = !reasons_[at] && node.op->traits & kEvaluates;
      const bool is_size = !reasons_[at] && node.op->traits & kReadsShape;
      for (int output : node.outputs) {
        if (output < 0) continue;
        known_[output] = is_size || (evaluates && all_inputs(node, known_));
        constants_[output] =
            evaluates && all_inputs(node, constants_) && (is_one_region || has_one_reader(node));
      }
    }
  }

  bool takes_all() const {
    return std::count(reasons_.begin(), reasons_.end(), nullptr) ==
           static_cast<ptrdiff_t>(reasons_.size());
  }

  // A region without a layer, or with few nodes, would cost its boundaries and save little.
  Partition result(const PartitionOptions& options) const {
    const std::vector<int> levels = levels_of_nodes();
    std::map<int, std::vector<size_t>> regions;
    std::set<int> worth_claiming;
    for (size_t at = 0; at < levels.size(); ++at) {
      if (levels[at] < 0) continue;
      regions[levels[at]].push_back(at);
      if (graph_.nodes[at].op->traits & kIsHeavy) worth_claiming.insert(levels[at]);
    }
    for (const auto& [level, nodes] : regions) {
      if (nodes.size() < options.least_nodes) worth_claiming.erase(level);
    }
    if (options.is_main_graph && takes_all() && !levels.empty()) worth_claiming.insert(0);
    Partition partition;
    for (int level : worth_claiming) partition.regions.push_back(std::move(regions[level]));
    for (size_t at = 0; at < levels.size(); ++at) {
      if (worth_claiming.count(levels[at])) continue;
      const char* reason = reasons_[at] ? reasons_[at] : "its region would be too small";
      const Node& node = graph_.nodes[at];
      partition.left.push_back({node.name, node.type, reason, reasons_[at] != nullptr});
    }
    return partition;
  }

  void leave_all(const char* reason) {
    for (const char*& own : reasons_) own = own ? own : reason;
  }

 private:
  static bool all_inputs(const Node& node, const std::vector<bool>& flags) {
    return std::all_of(node.inputs.begin(), node.inputs.end(),
                       [&](int input) { return input < 0 || flags[input]; });
  }

  bool has_one_reader(const Node& node) const {
    if (node.outputs.size() != 1) return false;
    const Value& value = graph_.values[node.outputs[0]];
    return value.readers.size() == 1 && !value.is_output;
  }

  // An encoder packs its tokens by its attention mask, so that input is read on the host and a plan
  // is made for its values. No other input is, because most change in every run.
  void mark_sources_of_offsets(const Node& node) {
    const RegisteredOp* op = node.op ? find_registered_op(node.type) : nullptr;
    const size_t port = op ? op->schema.input_index("offsets") : node.inputs.size();
    if (!node.has(port)) return;
    std::set<int> seen;
    std::vector<int> waiting{node.inputs[port]}, sources;
    while (!waiting.empty()) {
      const int number = waiting.back();
      waiting.pop_back();
      if (number < 0 || known_[number] || !seen.insert(number).second) continue;
      const Value& value = graph_.values[number];
      if (value.producer < 0) {
        if (!is_integer(value.type)) return;
        sources.push_back(number);
        continue;
      }
      const Node& producer = graph_.nodes[value.producer];
      if (!producer.op || !(producer.op->traits & kEvaluates)) return;
      if (producer.op->traits & kReadsShape) continue;
      waiting.insert(waiting.end(), producer.inputs.begin(), producer.inputs.end());
    }
    for (int source : sources) known_[source] = true;
  }

  const char* reason_to_leave(const Node& node) const {
    const Operator* op = node.op;
    if (!op) return "the compiler does not have this op";
    if (node.version > kNewestOpset || node.has("broadcast")) {
      return "the compiler does not have this version of the op";
    }
    const auto is_present = [](int value) { return value >= 0; };
    if (!node.has(size_t{0}) || node.outputs.empty() ||
        (!(op->traits & kManyOutputs) &&
         (node.outputs[0] < 0 ||
          std::any_of(node.outputs.begin() + 1, node.outputs.end(), is_present)))) {
      return "the compiler computes only its first output";
    }
    const bool is_on_host = op->traits & kEvaluates && all_inputs(node, known_);
    for (const std::vector<int>* ports : {&node.inputs, &node.outputs}) {
      for (int number : *ports) {
        if (number < 0) continue;
        const Value& value = graph_.values[number];
        const bool host_takes = is_on_host && (value.type == kFloat64 || value.type == kInt8);
        if (!kernels_take(value.type) && !host_takes) return "the kernels do not have its type";
        if (value.shape && value.shape->size() > kMaxAxes) return "it has more than 8 axes";
      }
    }
    if (op->traits & kRealsOnly && !is_real(graph_.input(node, 0).type)) {
      return "the kernels do not have its type";
    }
    for (size_t port = 0; port < node.inputs.size(); ++port) {
      if (node.has(port) && op->needs_known(port) && !known_[node.inputs[port]]) {
        return "its sizes or indices depend on the values of an activation";
      }
    }
    try {
      return op->declines ? op->declines({graph_, node, constants_}) : nullptr;
    } catch (const InvalidArgument&) {
      return "an attribute has the wrong type";
    }
  }

  // The nodes of one level form a region, and those that are left have the level -1. Each node goes
  // as early as it can, except that a constant goes with its reader.
  std::vector<int> levels_of_nodes() const {
    const auto is_folded = [&](size_t at) {
      const Node& node = graph_.nodes[at];
      return !reasons_[at] && has_one_reader(node) && constants_[node.outputs[0]];
    };
    std::vector<int> levels(graph_.nodes.size());
    for (size_t at = 0; at < levels.size(); ++at) {
      for (int input : graph_.nodes[at].inputs) {
        const int producer = input < 0 ? -1 : graph_.values[input].producer;
        if (producer < 0 || is_folded(producer)) continue;
        levels[at] = std::max(levels[at], levels[producer] + (reasons_[at] && !reasons_[producer]));
      }
    }
    for (size_t at = levels.size(); at-- > 0;) {
      if (reasons_[at]) levels[at] = -1;
      if (is_folded(at)) levels[at] = levels[graph_.values[graph_.nodes[at].outputs[0]].readers[0]];
    }
    return levels;
  }

  const Graph& graph_;
  std::vector<bool> constants_, known_;  // by value; a known one follows from sizes and constants
  std::vector<const char*> reasons_;     // by node; null if it is taken
};

}  // namespace

Partition partition(const graph::Source& source, const PartitionOptions& options) {
  const Graph graph(source);
  if (const Partitioner whole(graph, true); whole.takes_all()) return whole.result(options);
  Partitioner parts(graph, false);
  // onnxruntime fuses these with the nodes between them, which it cannot do across a region.
  const auto quantises = [](const Node& node) {
    return node.type == "QuantizeLinear" || node.type == "DequantizeLinear" ||
           node.type == "DynamicQuantizeLinear";
  };
  if (std::any_of(graph.nodes.begin(), graph.nodes.end(), quantises)) {
    parts.leave_all("the graph has onnxruntime's own quantisation");
  }
  const auto is_no_tensor = [](const Value& value) {
    return value.producer >= 0 && value.type == DType::kAbsent;
  };
  if (!options.is_on_host && std::any_of(graph.values.begin(), graph.values.end(), is_no_tensor)) {
    parts.leave_all("the graph has sequences, which only the CUDA provider can copy");
  }
  return parts.result(options);
}

}  // namespace ssmrt::module
