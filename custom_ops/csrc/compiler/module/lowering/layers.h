// Convolutions and matrix products.
#pragma once

#include "compiler/module/operators.h"

namespace ssmrt::module {

// scale * a b, as MatMul broadcasts. Both have at least two axes.
View multiply(Builder& build, const View& a, const View& b, float scale);

// For a node that has a layer of the kind kConv.
void lower_convolution(const Site& in, Function function);

// The result of a MatMul that ends a decomposed attention, from our Attention op; or else absent.
std::optional<View> lower_attention(const Site& in);

// Adds a call of one of our ops, and fills in its outputs. It copies the inputs that the op cannot
// take as they lie, and throws what the op would.
std::vector<View> call_our_op(Builder& build, OpStep step);

}  // namespace ssmrt::module
