// The compiler's IR: a list of steps (instructions) on views of buffers. It is independent of the
// device, and of the sizes that change from run to run.
//
// Every buffer but a weight is a matrix with a fixed width. Its number of rows is the first axis of
// one of the graph's inputs: the tokens, the wanted logits, the slots or the pages.
#pragma once

#include <optional>
#include <variant>
#include <vector>

#include "compiler/source.h"
#include "ops/gemm.h"
#include "registry.h"

namespace ssmrt::graph {

enum class Place {
  kArena,
  kWeight,
  kInput,
  kIndices,  // an input of integers, which is checked on the host
  kOutput,
};

// Part of a weight. It points into the source graph, so it is valid only until the weights are
// packed.
struct WeightPart {
  const SourceTensor* constant;
  int64_t elements;
  bool transposed = false;
};

struct Buffer {
  Place place;
  DType type;
  int64_t width;                  // elements in a row, or in all of a weight
  int counted_by = -1;            // the input that counts its rows
  int port = -1;                  // which input or output it is
  std::vector<WeightPart> parts;  // of a weight
};

// A range of columns in every row of a buffer, or a range of a weight's elements.
struct View {
  int buffer = -1;
  int64_t offset = 0;
  Shape shape;  // without the axis of rows

  explicit operator bool() const { return buffer >= 0; }
  int64_t width() const { return shape.elements(); }
  // Whether both name the same elements, whatever their axes.
  bool operator==(const View& other) const {
    return buffer == other.buffer && offset == other.offset && width() == other.width();
  }
};

// One of our ops, with a view for each port of its schema.
struct OpStep {
  const RegisteredOp* op;
  std::vector<Attribute> attributes;
  std::vector<View> inputs, outputs;

  bool is(std::string_view type) const { return op->schema.type == type; }
  // Absent if the node or the schema lacks it.
  View input(std::string_view name) const;
  // The input whose new value is the output `port`; absent if that holds activations.
  View pool_of(size_t port) const;
  const AttributeValue& attribute(std::string_view name) const;
  // Whether the input `port` accepts `view` with a row stride larger than its width.
  bool takes_strided(size_t port, const View& view) const;
};

// The members of these two mirror their kernels' arguments, in ops/pointwise.h and ops/gemm.h.
struct PointwiseStep {
  View x, x_rows, other, y;
  Epilogue epilogue;
};

struct LinearStep {
  View x, weight, bias, y;  // a uint8 weight is quantised
  View second_weight, second_bias, other;
  Epilogue epilogue;
  bool normalises = false;
  float eps = 0;
  View norm_weight, residual, sum, gate;
  View tail_weight, tail_bias, tail_y;  // an unquantised layer on the same input
  std::optional<OpStep> convolution;    // of some columns of y
  std::optional<PointwiseStep> gating;  // of one half of y by the other
};

// A step that has been fused into another is empty until the pass ends and removes it.
using Step = std::variant<std::monostate, OpStep, PointwiseStep, LinearStep>;

struct Program {
  std::vector<Buffer> buffers;
  std::vector<Step> steps;
  std::vector<View> outputs;

  const Buffer& operator[](const View& view) const { return buffers[view.buffer]; }
  bool is_whole(const View& view) const { return view.width() == (*this)[view].width; }
  // A view of the whole of a new buffer.
  View add(Place place, DType type, const Shape& shape, int counted_by);
};

// The op's type, "Pointwise" or "Linear".
const char* name_of(const Step& step);

// Calls visit(view, is_written) for each view of a step that is present.
template <class AnyStep, class Visit>
void for_each_view(AnyStep& step, const Visit& visit) {
  const auto each = [&](bool is_written, auto&... views) {
    ((views ? visit(views, is_written) : void()), ...);
  };
  const auto each_port = [&](auto& call) {
    for (auto& view : call.inputs) each(false, view);
    for (auto& view : call.outputs) each(true, view);
  };
  const auto each_operand = [&](auto& map) {
    each(false, map.x, map.x_rows, map.other);
    each(true, map.y);
  };
  if (auto* call = std::get_if<OpStep>(&step)) {
    each_port(*call);
  } else if (auto* map = std::get_if<PointwiseStep>(&step)) {
    each_operand(*map);
  } else if (auto* layer = std::get_if<LinearStep>(&step)) {
    each(false, layer->x, layer->weight, layer->bias, layer->second_weight, layer->second_bias,
         layer->other, layer->norm_weight, layer->residual, layer->gate, layer->tail_weight,
         layer->tail_bias);
    each(true, layer->y, layer->sum, layer->tail_y);
    if (layer->convolution) each_port(*layer->convolution);
    if (layer->gating) each_operand(*layer->gating);
  }
}

// The steps that touch one buffer, in order, once for each view.
struct Uses {
  std::vector<int> readers, writers;
};

std::vector<Uses> find_uses(const Program& program);

}  // namespace ssmrt::graph
