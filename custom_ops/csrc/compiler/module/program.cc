#include "compiler/module/program.h"

namespace ssmrt::module {
namespace {

using VisitView = std::function<void(View&, bool)>;

// What each kind of step reads and writes.
struct ViewVisitor {
  const VisitView& visit;

  void each(bool is_written, std::initializer_list<View*> views) const {
    for (View* view : views) {
      if (*view) visit(*view, is_written);
    }
  }
  void both(std::initializer_list<View*> read, std::initializer_list<View*> written) const {
    each(false, read);
    each(true, written);
  }

  void operator()(std::monostate) const {}
  void operator()(ElementwiseStep& step) const {
    for (View& input : step.inputs) visit(input, false);
    visit(step.y, true);
  }
  void operator()(NormStep& step) const {
    both({&step.x, &step.residual, &step.gate, &step.weight, &step.bias}, {&step.y, &step.sum});
  }
  void operator()(ConvStep& step) const {
    for (ConvStep& producer : step.producers) (*this)(producer);
    both({&step.x, &step.residual, &step.input_scale}, {&step.y});
    if (step.norm) (*this)(*step.norm);
  }
  void operator()(ReduceStep& step) const { both({&step.x}, {&step.y}); }
  void operator()(SoftmaxStep& step) const { both({&step.x}, {&step.y}); }
  void operator()(BatchedGemmStep& step) const { both({&step.a, &step.b}, {&step.y}); }
  void operator()(PoolStep& step) const { both({&step.x}, {&step.y}); }
  void operator()(GatherStep& step) const { both({&step.x, &step.indices}, {&step.y}); }
  void operator()(InterpolateStep& step) const {
    both({&step.x, &step.indices, &step.weights}, {&step.y});
  }
  void operator()(OpStep& step) const {
    for (View& view : step.inputs) each(false, {&view});
    for (View& view : step.outputs) each(true, {&view});
  }
};

bool have_rows(std::initializer_list<const View*> views) {
  return std::all_of(views.begin(), views.end(), [](const View* view) {
    return !*view || (view->has_contiguous_rows() && view->runs_forwards());
  });
}

struct LayoutCheck {
  bool operator()(std::monostate) const { return true; }
  bool operator()(const ElementwiseStep&) const { return true; }
  bool operator()(const NormStep& step) const {
    return have_rows({&step.x, &step.y, &step.residual, &step.sum, &step.gate});
  }
  bool operator()(const ConvStep& step) const {
    return (have_rows({&step.x}) || (is_stem(step.layer->filter) && step.x.runs_forwards())) &&
           have_rows({&step.y, &step.residual, &step.input_scale}) &&
           (!step.norm || (step.y.reshaped(step.norm->x.shape) && (*this)(*step.norm)));
  }
  bool operator()(const ReduceStep& step) const {
    return step.x.runs_forwards() && step.y.runs_forwards();
  }
  bool operator()(const SoftmaxStep& step) const {
    return step.x.runs_forwards() && step.y.runs_forwards();
  }
  bool operator()(const BatchedGemmStep& step) const {
    return step.a.runs_forwards() && step.b.runs_forwards() && have_rows({&step.y});
  }
  bool operator()(const PoolStep& step) const { return have_rows({&step.x, &step.y}); }
  bool operator()(const GatherStep& step) const {
    return step.x.runs_forwards() && step.indices.runs_forwards() && step.y.runs_forwards();
  }
  bool operator()(const InterpolateStep& step) const {
    return step.x.runs_forwards() && step.y.runs_forwards();
  }
  bool operator()(const OpStep& step) const {
    for (size_t port = 0; port < step.inputs.size(); ++port) {
      if (step.inputs[port] && !step.row_stride(port, step.inputs[port])) return false;
    }
    return std::all_of(step.outputs.begin(), step.outputs.end(),
                       [](const View& view) { return view.is_contiguous(); });
  }
};

}  // namespace

std::optional<int64_t> OpStep::row_stride(size_t port, const View& view) const {
  if (view.is_contiguous()) return 0;
  const Schema& schema = op->schema;
  const size_t offsets = schema.input_index("offsets");
  const bool takes_sequences = offsets < schema.inputs.size();
  // Attention's bias is of the activations' type, but has no rows of tokens.
  if (schema.inputs[port].holds != Holds::kActivations || schema.inputs[port].name == "bias" ||
      !(takes_sequences || schema.takes_strided_tokens)) {
    return std::nullopt;
  }
  const int64_t token_axes = !takes_sequences ? view.rank() - 1 : inputs[offsets] ? 1 : 2;
  if (token_axes >= view.rank()) return std::nullopt;
  const int64_t tokens = count_of(Ints(view.shape.begin(), view.shape.begin() + token_axes));
  const int64_t width = view.elements() / tokens;
  const std::optional<View> rows = view.reshaped({tokens, width});
  if (!rows || !rows->has_contiguous_rows() || rows->strides[0] < width) return std::nullopt;
  return rows->strides[0];
}

const char* name_of(const Step& step) {
  constexpr const char* kNames[] = {"",        "Elementwise", "LayerNorm", "Conv",   "Reduce",
                                    "Softmax", "BatchedGemm", "Pool",      "Gather", "Interpolate"};
  static_assert(std::size(kNames) + 1 == std::variant_size_v<Step>);
  const auto* call = std::get_if<OpStep>(&step);
  return call ? call->op->schema.type : kNames[step.index()];
}

void for_each_view(Step& step, const VisitView& visit) { std::visit(ViewVisitor{visit}, step); }

void for_each_view(const Step& step, const std::function<void(const View&, bool)>& visit) {
  const VisitView read_only = [&](View& view, bool is_written) { visit(view, is_written); };
  std::visit(ViewVisitor{read_only}, const_cast<Step&>(step));
}

bool has_valid_layouts(const Step& step) { return std::visit(LayoutCheck{}, step); }

}  // namespace ssmrt::module
