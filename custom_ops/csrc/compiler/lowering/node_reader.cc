#include "compiler/lowering/node_reader.h"

namespace ssmrt::graph {
namespace {

View add_weight(Program& program, DType type, const Shape& shape, const WeightPart& part) {
  const View view = program.add(Place::kWeight, type, shape, -1);
  program.buffers.back().parts = {part};
  return view;
}

}  // namespace

bool is_activation_type(DType type) {
  return type == DType::kFloat32 || type == DType::kFloat16 || type == DType::kBFloat16;
}

Shape checked_shape(const int64_t* sizes, size_t rank, const std::string& owner) {
  if (rank >= Shape::kMaxRank) throw Refusal(owner + " has too many axes");
  double elements = 1;
  for (size_t axis = 0; axis < rank; ++axis) {
    if (sizes[axis] < 0) throw Refusal(owner + " has a free axis other than its first");
    elements *= static_cast<double>(std::max<int64_t>(sizes[axis], 1));
  }
  if (elements > 0x1p40) throw Refusal(owner + " is too large");
  return Shape(sizes, rank);
}

const SourceTensor* NodeReader::constant(size_t input) const {
  if (!has(input)) return nullptr;
  const auto found = scope_.constants.find(node.inputs[input]);
  return found == scope_.constants.end() ? nullptr : found->second;
}

View NodeReader::any(size_t input) const {
  require(has(input), "lacks an input");
  return named(node.inputs[input]);
}

View NodeReader::as_stored(size_t input) const {
  return is_upcast(input) ? named(constant(input)->name) : any(input);
}

View NodeReader::named(const std::string& name) const {
  if (const auto found = scope_.views.find(name); found != scope_.views.end()) return found->second;
  const auto found = scope_.constants.find(name);
  const SourceTensor* given = found == scope_.constants.end() ? nullptr : found->second;
  if (!given || !(is_activation_type(given->type) || given->type == DType::kUInt8)) {
    refuse("reads '" + name + "', which is neither computed nor a weight");
  }
  const Shape shape = checked_shape(given->shape.data(), given->shape.size(), "'" + name + "'");
  const DType type = scope_.upcasts.count(name) ? DType::kFloat32 : given->type;
  return scope_.views[name] = add_weight(program, type, shape, {given, shape.elements()});
}

View NodeReader::activations(size_t input) const {
  const View view = any(input);
  if (program[view].place == Place::kWeight || program[view].place == Place::kIndices) {
    refuse("computes on '" + node.inputs[input] + "', which does not hold activations");
  }
  return view;
}

View NodeReader::token_indices(size_t input) const {
  const View view = any(input);
  require(program[view].place == Place::kIndices && view.shape.rank() == 0,
          "needs indices that are an input of the graph, with one axis");
  return view;
}

View NodeReader::matrix(size_t input, bool transposed) const {
  const SourceTensor* given = constant(input);
  require(given && given->shape.size() == 2 && is_activation_type(given->type),
          "needs a constant matrix of fp32, fp16 or bf16");
  const int64_t rows = given->shape[0], columns = given->shape[1];
  require(rows > 0 && columns > 0, "has an empty matrix");
  if (!transposed) return as_stored(input);
  View& view = scope_.transposes[given->name];
  if (!view) {
    view = add_weight(program, given->type, {columns, rows}, {given, rows * columns, true});
  }
  return view;
}

std::vector<int64_t> NodeReader::integers(size_t input) const {
  const SourceTensor* given = constant(input);
  require(given && given->shape.size() == 1, "has sizes that are not constant");
  if (given->type == DType::kInt32) {
    const auto* first = static_cast<const int32_t*>(given->data);
    return {first, first + given->shape[0]};
  }
  require(given->type == DType::kInt64, "has sizes that are not integers");
  const auto* first = static_cast<const int64_t*>(given->data);
  return {first, first + given->shape[0]};
}

void NodeReader::require_second_axis(int64_t axis, const View& view) const {
  const auto rank = static_cast<int64_t>(view.shape.rank());
  require(rank > 0 && (axis == 1 || axis == -rank), "works on an axis other than the second");
}

void NodeReader::require_same_rows(const View& a, const View& b) const {
  require(program[a].counted_by == program[b].counted_by,
          "has operands whose rows are counted by different inputs");
}

void NodeReader::refuse(std::string_view complaint) const {
  const std::string& label =
      node.name.empty() && !node.outputs.empty() ? node.outputs[0] : node.name;
  throw Refusal("the " + node.type + " node '" + label + "' " + std::string(complaint));
}

View NodeReader::temporary(const View& like, DType type, const Shape& shape) const {
  checked_shape(shape.begin(), shape.rank(), "the output of a " + node.type + " node");
  return program.add(Place::kArena, type, shape, program[like].counted_by);
}

void NodeReader::define(size_t output, const View& view) const {
  if (output < node.outputs.size() && !node.outputs[output].empty()) {
    scope_.views[node.outputs[output]] = view;
  }
}

void NodeReader::define_upcast(const SourceTensor& constant) const {
  scope_.constants[node.outputs[0]] = &constant;
  scope_.upcasts.insert(node.outputs[0]);
}

}  // namespace ssmrt::graph
