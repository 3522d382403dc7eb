// A region of a module, specialised for one set of input shapes: a list of steps on views of
// buffers. Every size is fixed. Each element of a buffer is written once, so a step may move
// anywhere after the steps that write its inputs and before those that read its outputs.
#pragma once

#include <functional>
#include <memory>
#include <variant>

#include "compiler/module/view.h"
#include "ops/module/kernel.h"
#include "registry.h"

namespace ssmrt::module {

enum class Place {
  kArena,
  kInput,
  kOutput,
  kWeight,  // a constant of the region
  kKnown,   // computed on the host for these shapes, and kept with the plan
};

struct Buffer {
  Place place;
  DType type;
  int64_t elements;
  int port = -1;                            // which input or output it is
  std::shared_ptr<char> host = {};          // its values, if the compiler can read them
  std::shared_ptr<const void> device = {};  // of a weight
};

// A convolution or a linear layer, with its weights packed on the device.
struct PackedLayer {
  Filter filter;
  std::shared_ptr<const void> weights, bias;
  Standardization input_norm = {};
};

// Such a layer reads a graph's input as it lies. With more channels, transposing first is faster.
inline bool is_stem(const Filter& filter) { return filter.groups == 1 && filter.inputs <= 4; }

// The members of these mirror their kernels' arguments, in ops/module/.
struct ElementwiseStep {
  std::vector<View> inputs;  // all broadcast to the shape of y
  View y;
  std::vector<Instruction> instructions;
  bool is_integer = false;

  bool is_copy() const { return instructions.empty() && inputs[0].type == y.type; }
  // Whether it is one instruction of this opcode.
  bool is(Opcode opcode) const {
    return instructions.size() == 1 && instructions[0].opcode == opcode;
  }
};

struct NormStep {
  View x, y, residual, sum, gate;  // (rows, width)
  View weight, bias;               // known, and of fp32
  float eps = 0;
  bool subtracts_mean = true;
  Function function = Function::kNone, gate_function = Function::kNone;
};

struct ConvStep {
  std::shared_ptr<const PackedLayer> layer;
  Window rows, columns;
  View x, y, residual;  // (batch, rows, columns, channels)
  View input_scale;     // (batch, channels)
  Function function = Function::kNone;
  std::optional<NormStep> norm;
  bool only_norm_reads_y = false;
  std::vector<ConvStep> producers;  // on the CPU: layers that compute x within this step
};

struct ReduceStep {
  View x, y;
  Reduction reduction;
  float scale;
};

struct SoftmaxStep {
  View x, y;
  bool is_log;
};

struct BatchedGemmStep {
  View a, b, y;
  float scale;
};

struct PoolStep {
  View x, y;
  Pool pool;  // without its tensors
};

struct GatherStep {
  View x, indices, y;
};

struct InterpolateStep {
  View x, y;
  View indices, weights;  // known
};

// One of our ops, with a view for each port of its schema. Its outputs are contiguous.
struct OpStep {
  const RegisteredOp* op;
  std::vector<Attribute> attributes;
  std::vector<View> inputs, outputs;

  template <class T>
  T attribute(std::string_view name) const {
    const auto has_name = [&](const Attribute& own) { return own.name == name; };
    return std::get<T>(std::find_if(attributes.begin(), attributes.end(), has_name)->value);
  }
  // What the op takes as that input's `row_stride`; absent if it cannot take the view as it lies.
  std::optional<int64_t> row_stride(size_t port, const View& view) const;
};

// A step that has been fused into another is empty until fusion ends.
using Step =
    std::variant<std::monostate, ElementwiseStep, NormStep, ConvStep, ReduceStep, SoftmaxStep,
                 BatchedGemmStep, PoolStep, GatherStep, InterpolateStep, OpStep>;

const char* name_of(const Step& step);

// Calls visit(view, is_written) for each view of a step that is present.
void for_each_view(Step& step, const std::function<void(View&, bool)>& visit);
void for_each_view(const Step& step, const std::function<void(const View&, bool)>& visit);

// Whether the step's kernel takes its views as they lie in memory.
bool has_valid_layouts(const Step& step);

struct Program {
  std::vector<Buffer> buffers;
  std::vector<Step> steps;

  const Buffer& operator[](const View& view) const { return buffers[view.buffer]; }
  // Whether the view has each element of its buffer once.
  bool is_whole(const View& view) const {
    return view.elements() == (*this)[view].elements && view.is_dense();
  }
};

}  // namespace ssmrt::module
