// A node with constant weights that runs on the Conv kernel: a convolution, plain or transposed, or
// a linear layer. Rewrites fold constants into it, and it is then packed once for all shapes.
#pragma once

#include "compiler/module/graph.h"

namespace ssmrt::module {

struct Layer {
  // The weights of one of the node's outputs. Siblings that have been joined have several.
  struct Part {
    View weight;                // (outputs, rows.taps, columns.taps, inputs / groups)
    std::vector<double> scale;  // for each output; empty if there is none
    std::vector<double> bias;   // the same
  };

  enum class Kind { kLinear, kConv, kTransposedConv };

  Kind kind;
  Filter filter;  // without its weight, sizes and padding
  std::vector<Part> parts;
  Ints widths;            // the outputs of each part
  int64_t channel_axis;   // of x and of y, counted from the end
  int64_t rank = 0;       // of x and of y; 0 if it may be any
  bool is_affine = true;  // nothing follows the bias within the node
  Standardization input_norm = {};
  std::vector<double> input_weight = {}, input_bias = {};  // of that norm; either may be empty
  std::shared_ptr<const PackedLayer> packed = {};
};

// What the compiler needs of the device that will run a region.
struct Target {
  bool is_host;  // its kernels work in host memory
  std::function<std::shared_ptr<const void>(const void* data, int64_t bytes)> upload;
  std::function<std::vector<char>(const Filter& filter)> pack;
};

// `weight` is (outputs, inputs), and `type` is that of the activations.
std::shared_ptr<Layer> linear_layer(const View& weight, DType type, bool is_quantized);
// Null if the node's weights are not constant, or not a layer's.
std::shared_ptr<Layer> read_layer(Graph& graph, const Node& node);

// Packs every layer, and lets go of its weights. Layers with equal weights share them.
void pack_layers(Graph& graph, const Target& target);

// A transposed convolution runs as a plain one with a stride of 1 and an output channel for each
// phase of its stride. This is that convolution's window, without sizes.
Window phase_window(const Window& transposed);

}  // namespace ssmrt::module
