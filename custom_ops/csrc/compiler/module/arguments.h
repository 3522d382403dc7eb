// Turns a step into its kernel's arguments, once the buffers have addresses.
#pragma once

#include "compiler/module/program.h"

namespace ssmrt::module {

// Puts the axes of an elementwise step in the form that its kernel takes.
void merge_axes(ElementwiseStep& step);

class Arguments {
 public:
  // `addresses` has one for each buffer.
  Arguments(const std::vector<char*>& addresses, int32_t* out_of_range)
      : addresses_(addresses), out_of_range_(out_of_range) {}

  // For any step but an OpStep. The result is valid until the next call.
  ModuleKernel of(const Step& step);
  char* address(const View& view) const;

 private:
  Strided strided(const View& view) const;
  Operand rows(const View& view) const;

  Elementwise bind(const ElementwiseStep& step) const;
  LayerNorm bind(const NormStep& step) const;
  Conv bind(const ConvStep& step);
  Reduce bind(const ReduceStep& step) const;
  Softmax bind(const SoftmaxStep& step) const;
  BatchedGemm bind(const BatchedGemmStep& step) const;
  Pool bind(const PoolStep& step) const;
  Gather bind(const GatherStep& step) const;
  Interpolate bind(const InterpolateStep& step) const;

  const std::vector<char*>& addresses_;
  int32_t* out_of_range_;
  LayerNorm norm_;  // which a Conv points to
};

// A call of one of our ops on the views of a step.
class StepCall : public Call {
 public:
  // `locate` gives the address of an input. Those that hold indices must be in host memory.
  using Locate = std::function<const void*(const View& view, const Port& port)>;
  using MakeOutput = std::function<void*(size_t port, DType type, const Shape& shape)>;

  StepCall(const OpStep& step, Locate locate, MakeOutput make_output)
      : step_(step), locate_(std::move(locate)), make_output_(std::move(make_output)) {}

  const std::vector<Attribute>& attributes() const override { return step_.attributes; }
  Tensor input(size_t index) override;
  void* output(size_t index, DType type, const Shape& shape) override {
    return make_output_(index, type, shape);
  }

 private:
  const OpStep& step_;
  Locate locate_;
  MakeOutput make_output_;
};

}  // namespace ssmrt::module
