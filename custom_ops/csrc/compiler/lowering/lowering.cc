#include "compiler/lowering/lowering.h"

#include "compiler/lowering/node_reader.h"

namespace ssmrt::graph {
namespace {

View add_input(Program& program, const SourceTensor& input, int port) {
  const std::string owner = "the input '" + input.name + "'";
  const bool indices = input.type == DType::kInt32 || input.type == DType::kInt64;
  if (!indices && !is_activation_type(input.type)) {
    throw Refusal(owner + " is not a tensor of fp32, fp16, bf16, int32 or int64 with a known rank");
  }
  if (input.shape.empty()) throw Refusal(owner + " is a scalar");
  std::vector<int64_t> row(input.shape.begin() + 1, input.shape.end());
  // An index table's width is known only at run time.
  if (indices) std::fill(row.begin(), row.end(), 0);
  const View view = program.add(indices ? Place::kIndices : Place::kInput, input.type,
                                checked_shape(row.data(), row.size(), owner), port);
  program.buffers.back().port = port;
  return view;
}

// An output that is a whole buffer is written straight into the caller's memory. Others are copied.
void add_output(Scope& scope, const std::string& name) {
  Program& program = scope.program;
  const auto found = scope.views.find(name);
  if (found == scope.views.end() || program[found->second].place == Place::kWeight ||
      program[found->second].place == Place::kIndices) {
    throw Refusal("the output '" + name + "' does not hold activations or state");
  }
  View view = found->second;
  if (program[view].place != Place::kArena || !program.is_whole(view)) {
    const View copy =
        program.add(Place::kArena, program[view].type, view.shape, program[view].counted_by);
    program.steps.push_back(PointwiseStep{view, {}, {}, copy, {}});
    view = copy;
  }
  program.buffers[view.buffer].place = Place::kOutput;
  program.buffers[view.buffer].port = static_cast<int>(program.outputs.size());
  program.outputs.push_back(view);
}

// A caller may bind a pool as both input and output, so no other step may read it.
void check_pools(const Program& program, const Source& source) {
  const std::vector<Uses> uses = find_uses(program);
  for (const Step& step : program.steps) {
    const auto* call = std::get_if<OpStep>(&step);
    for (size_t port = 0; call && port < call->outputs.size(); ++port) {
      const View pool = call->pool_of(port);
      if (!pool) continue;
      const std::string owner = "the pool '" + source.inputs[program[pool].port].name + "'";
      if (uses[pool.buffer].readers.size() > 1) {
        throw Refusal(owner + " is read twice, so it cannot be updated in place");
      }
      if (program[call->outputs[port]].place != Place::kOutput) {
        throw Refusal(owner + " is updated, but the result is not an output of the graph");
      }
    }
  }
}

}  // namespace

Program lower(const Source& source) {
  if (source.nodes.empty()) throw Refusal("the graph has no nodes");
  Scope scope;
  for (const SourceTensor& constant : source.constants) scope.constants[constant.name] = &constant;
  for (size_t port = 0; port < source.inputs.size(); ++port) {
    const SourceTensor& input = source.inputs[port];
    scope.views[input.name] = add_input(scope.program, input, static_cast<int>(port));
  }
  for (const SourceTensor& input : source.inputs) {
    if (const auto other = scope.views.find(input.rows_of); other != scope.views.end()) {
      const int counter = scope.program[other->second].counted_by;
      scope.program.buffers[scope.views[input.name].buffer].counted_by = counter;
    }
  }
  for (const SourceNode& node : source.nodes) {
    const NodeReader in(node, scope);
    if (node.domain == "ai.ssmrt") {
      lower_our_node(in);
    } else if (node.domain.empty() || node.domain == "ai.onnx") {
      lower_standard_node(in);
    } else {
      in.refuse("is of the domain " + node.domain);
    }
  }
  for (const std::string& name : source.outputs) add_output(scope, name);
  check_pools(scope.program, source);
  return std::move(scope.program);
}

}  // namespace ssmrt::graph
