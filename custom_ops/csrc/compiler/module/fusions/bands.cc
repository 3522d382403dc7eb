// The rule "bands", for the CPU: layers with a large tensor between them become one step, so that
// it can take a band of rows through all of them while that is in the cache.
#include "compiler/module/fusions.h"

namespace ssmrt::module {
namespace {

// Less stays in an L2 cache anyway. Each band reads all the weights, so they must stay there too.
constexpr int64_t kFewestElements = 128 << 10, kMostCachedWeights = 80 << 10;

bool has_one_tap(const ConvStep& conv) { return conv.rows.taps * conv.columns.taps == 1; }

// Neighbouring bands both compute the rows that they share, so only one layer may have more taps.
bool form_chain(const std::vector<ConvStep>& layers) {
  int64_t weights = 0, filters = 0;
  for (const ConvStep& conv : layers) {
    const Filter& filter = conv.layer->filter;
    const bool is_depthwise = filter.groups == filter.inputs;
    if (conv.input_scale || !(has_one_tap(conv) || is_depthwise) || conv.rows.dilation > 1 ||
        std::max(conv.rows.taps, conv.columns.taps) > 7) {
      return false;
    }
    weights += filter.inputs / filter.groups * filter.outputs * conv.rows.taps * conv.columns.taps;
    filters += !has_one_tap(conv);
  }
  return weights <= kMostCachedWeights && filters <= 1;
}

}  // namespace

bool chain_layers(Sweep& sweep, int at) {
  const ConvStep* conv = sweep.step<ConvStep>(at);
  if (!conv || !conv->producers.empty() || conv->x.elements() < kFewestElements) return false;
  if (conv->y.elements() > conv->x.elements()) return false;  // it gains more by starting a chain
  const int writer = sweep.private_writer(conv->x, at);
  const ConvStep* before = sweep.step<ConvStep>(writer);
  if (!before || before->norm || !(before->y == conv->x)) return false;

  std::vector<ConvStep> layers = before->producers;
  layers.push_back(*before);
  layers.back().producers.clear();
  layers.push_back(*conv);
  if (layers.size() > 3 || !form_chain(layers)) return false;
  ConvStep chain = *conv;
  chain.producers.assign(layers.begin(), layers.end() - 1);
  sweep.remove(writer);
  sweep.replace(at, std::move(chain));
  return true;
}

}  // namespace ssmrt::module
