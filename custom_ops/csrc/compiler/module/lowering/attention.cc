// The rule "attention": softmax(q k * scale + bias) v, written as standard nodes, runs on our
// Attention op, which never stores the scores.
#include "compiler/module/lowering/layers.h"
#include "ops/attention_heads.h"

namespace ssmrt::module {
namespace {

constexpr int64_t kFewQueries = 16;

// One input of one node.
struct Edge {
  std::shared_ptr<const Site> site;
  size_t port;

  const View& view() const { return (*site)[port]; }
  // Null unless a node of this type computes it, for no other reader.
  std::shared_ptr<const Site> from(std::string_view type, size_t readers = 1) const {
    const Value& value = site->graph.input(site->node, port);
    const std::optional<Site> producer = site->producer(port, type);
    if (!producer || value.is_output || value.readers.size() != readers) return nullptr;
    return std::make_shared<const Site>(*producer);
  }
};

// Goes back through products with scalars, and gathers them in `scale`.
Edge unscaled(Edge edge, double& scale) {
  for (const char* type : {"Mul", "Div"}) {
    const auto node = edge.from(type);
    for (size_t port = 0; node && port < (type[0] == 'M' ? 2 : 1); ++port) {
      const std::optional<double> factor = node->build.scalar((*node)[1 - port]);
      if (!factor || (*node)[port].shape != edge.view().shape) continue;
      scale = type[0] == 'M' ? scale * *factor : scale / *factor;
      return unscaled({node, port}, scale);
    }
  }
  return edge;
}

// PyTorch gives zeros for a query that sees no key, by Where(IsNaN(p), 0, p). So does our op.
std::shared_ptr<const Site> softmax_before(const Edge& weights) {
  const auto where = weights.from("Where");
  if (!where) return weights.from("Softmax");
  const auto test = Edge{where, 0}.from("IsNaN");
  if (!test || test->node.inputs[0] != where->node.inputs[2] ||
      where->build.scalar((*where)[1]) != 0.0 || (*where)[2].shape != weights.view().shape) {
    return nullptr;
  }
  return Edge{where, 2}.from("Softmax", 2);
}

// A mask is often the lowest finite number, which the kernels' change of base would turn into
// minus infinity. A query whose keys are all so masked must still weigh them equally.
// This shrinks only such numbers, and once for all the layers that share the mask.
View bounded_bias(Builder& build, const View& bias) {
  if (bias.type == DType::kFloat16) return bias;
  constexpr double kBound = 1e37;
  for (const Step& step : build.program.steps) {
    const auto* map = std::get_if<ElementwiseStep>(&step);
    if (map && map->instructions.size() == 3 && map->instructions[1].constant == kBound &&
        map->inputs[0] == bias) {
      return map->y;
    }
  }
  return build.apply(bias, {with_constant(Opcode::kDivide, 32),
                            with_constant(Opcode::kSubtract, kBound), with_input(Opcode::kMax, 0)});
}

// Without the repeats of a broadcast, which the op makes itself.
View compact(View view) {
  for (int64_t axis = 0; axis < view.rank(); ++axis) {
    if (view.strides[axis] == 0) view.shape[axis] = 1;
  }
  return view;
}

}  // namespace

std::optional<View> lower_attention(const Site& in) {
  const int64_t rank = in[0].rank();
  if (!in.rules.allow("attention") || (rank != 3 && rank != 4)) return std::nullopt;
  const auto softmax = softmax_before({std::make_shared<const Site>(in), 0});
  if (!softmax) return std::nullopt;
  const int64_t axis = softmax->node.integer("axis", softmax->node.version < 13 ? 1 : -1);
  if (axis != -1 && axis != rank - 1) return std::nullopt;

  const auto sum = Edge{softmax, 0}.from("Add");
  for (size_t side = 0; side < (sum ? 2 : 1); ++side) {
    double scale = 1;
    const Edge scores = unscaled(sum ? Edge{sum, side} : Edge{softmax, 0}, scale);
    const auto product = scores.from("MatMul");
    if (!product || product->node.layer || scores.view().shape != in[0].shape) continue;
    View q = unscaled({product, 0}, scale).view(), k = unscaled({product, 1}, scale).view();
    View v = in[1], bias = sum ? (*sum)[1 - side].with_rank(rank) : View{};
    const auto fits = [&](const View& x) {
      return x.rank() == rank && x.elements() > 0 &&
             std::equal(x.shape.begin(), x.shape.end() - 2, in[0].shape.begin());
    };
    if (!fits(q) || !fits(k) || !fits(v) || v.shape[rank - 2] != k.shape.back() ||
        std::max(q.shape.back(), v.shape.back()) > AttentionHeads::kMaxHeadDim ||
        !(scale > 0 && scale < 1e30)) {
      continue;
    }
    for (View* x : {&q, &k, &v, &bias}) {
      if (rank == 3 && *x) *x = x->with_axis(1);
    }
    OpStep step{find_registered_op("Attention"), {}, {}, {}};
    step.attributes = step.op->schema.defaults;
    for (Attribute& attribute : step.attributes) {
      if (attribute.name == std::string_view("scale")) attribute.value = static_cast<float>(scale);
    }
    const Ints by_token{0, 2, 1, 3};
    step.inputs = {q.permuted(by_token), k.permuted({0, 3, 1, 2}), v.permuted(by_token)};
    step.inputs.resize(step.op->schema.inputs.size());
    // With few queries, copying the keys or the values would take longer than the two GEMMs.
    if (q.shape[2] < kFewQueries &&
        !(step.row_stride(1, step.inputs[1]) && step.row_stride(2, step.inputs[2]))) {
      continue;
    }
    if (bias) {
      step.inputs[step.op->schema.input_index("bias")] = bounded_bias(in.build, compact(bias));
    }
    in.rules.count("attention");
    const View y = call_our_op(in.build, std::move(step))[0].permuted(by_token);
    return rank == 3 ? y.without_axis(1) : y;
  }
  return std::nullopt;
}

}  // namespace ssmrt::module
