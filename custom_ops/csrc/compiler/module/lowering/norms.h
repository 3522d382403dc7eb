// The rule "group_norms".
#pragma once

#include "compiler/module/operators.h"

namespace ssmrt::module {

// PyTorch exports a group norm as a Reshape to (batch, groups, rest), an InstanceNormalization and
// a Reshape back, which would take an image's channels from last to first. For that second Reshape,
// whose result has this shape, it gives the norm in the image's own layout. Otherwise it is absent.
std::optional<View> lower_reshaped_group_norm(const Site& in, const Ints& shape);

}  // namespace ssmrt::module
