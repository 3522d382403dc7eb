// The rule "affine": a bias, a batch norm or a layer scale after a layer is folded into its
// weights.
#include <cmath>

#include "compiler/module/evaluate.h"
#include "compiler/module/layer.h"
#include "compiler/module/rewrites.h"

namespace ssmrt::module {
namespace {

using Reals = std::vector<double>;

// y * scale + shift, for each channel.
struct Affine {
  Reals scale, shift;
  int64_t rank = 0;  // the least that the result has
};

// Where a layer's result has got to, through transposes and nodes that are already folded.
struct Channels {
  int value;
  int64_t count, axis, rank;  // the axis counts from the end, and the rank is 0 if it is not known
};

std::optional<Affine> batch_norm_as_affine(const Graph& graph, const Node& node, Channels y) {
  if (node.inputs[0] != y.value || y.rank + y.axis != 1) return std::nullopt;
  Reals parameters[4];
  for (size_t at = 0; at < 4; ++at) {
    const View given = graph.constant(node, at + 1);
    if (!given || given.shape != Ints{y.count}) return std::nullopt;
    parameters[at] = read_reals(graph.constants, given);
  }
  auto& [scale, shift, mean, variance] = parameters;
  for (int64_t at = 0; at < y.count; ++at) {
    scale[at] /= std::sqrt(variance[at] + node.real("epsilon", 1e-5f));
    shift[at] -= mean[at] * scale[at];
  }
  return Affine{scale, shift};
}

std::optional<Affine> as_affine(const Graph& graph, const Node& node, Channels y) {
  if (node.type == "BatchNormalization") return batch_norm_as_affine(graph, node, y);
  const bool commutes = node.type == "Add" || node.type == "Mul";
  if (!commutes && node.type != "Sub" && node.type != "Div") return std::nullopt;
  const View other = graph.constant(node, !commutes || node.inputs[0] == y.value);
  if (!other) return std::nullopt;
  const int64_t length = other.rank() >= -y.axis ? other.shape.end()[y.axis] : 1;
  if (other.elements() != length || (length != 1 && length != y.count)) return std::nullopt;
  Reals values = read_reals(graph.constants, other);
  values.resize(y.count, double{values[0]});
  for (double& value : values) {
    value = node.type == "Sub" ? -value : node.type == "Div" ? 1 / value : value;
  }
  if (node.type == "Add" || node.type == "Sub") return Affine{{}, values, other.rank()};
  return Affine{values, {}, other.rank()};
}

// Scaled weights must stay within their type's range, which is narrow in fp16.
bool can_fold(const Affine& affine, DType type) {
  const double most = type == DType::kFloat16 ? 1e3 : 1e12;
  return std::all_of(affine.scale.begin(), affine.scale.end(),
                     [&](double scale) { return std::abs(scale) < most; });
}

void fold_into(Layer::Part& part, const Affine& affine) {
  const size_t count = part.weight.shape[0];
  if (!affine.scale.empty()) part.scale.resize(count, 1);
  if (!affine.shift.empty()) part.bias.resize(count, 0);
  for (size_t at = 0; at < affine.scale.size(); ++at) {
    part.scale[at] *= affine.scale[at];
    if (!part.bias.empty()) part.bias[at] *= affine.scale[at];
  }
  for (size_t at = 0; at < affine.shift.size(); ++at) part.bias[at] += affine.shift[at];
}

}  // namespace

bool fold_affine(Graph& graph, Node& node) {
  Layer* const layer = node.layer.get();
  if (!layer || !layer->is_affine || layer->parts.size() != 1) return false;
  Channels y{node.outputs[0], layer->widths[0], layer->channel_axis, layer->rank};
  for (Node* next; (next = graph.only_reader(y.value)); y.value = next->outputs[0]) {
    if (next->type == "Folded") {
      if (y.rank) y.rank = std::max(y.rank, next->integer("rank", 0));
    } else if (next->type == "Transpose") {
      const Ints axes = next->integers("perm");
      y.rank = axes.size();
      const auto moved = std::find(axes.begin(), axes.end(), y.rank + y.axis);
      if (moved == axes.end()) return false;
      y.axis = moved - axes.end();
    } else {
      const std::optional<Affine> affine = as_affine(graph, *next, y);
      if (!affine || !can_fold(*affine, layer->filter.type)) return false;
      fold_into(layer->parts[0], *affine);
      graph.replace(*next, kOwnDomain, "Folded", {y.value});
      next->attributes["rank"] = affine->rank;
      return true;
    }
  }
  return false;
}

}  // namespace ssmrt::module
