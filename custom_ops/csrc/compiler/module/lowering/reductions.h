// Reductions over any axes, which norms and pooling are made of too.
#pragma once

#include "compiler/module/builder.h"

namespace ssmrt::module {

// scale * reduce(x), for a real x. The reduced axes remain, with a size of 1.
View reduce(Builder& build, const View& x, const Ints& axes, Reduction reduction, double scale,
            DType type);

// The number of elements that a reduction over `axes` combines.
inline double reduced_count(const View& x, const Ints& axes) {
  return static_cast<double>(count_of(sizes_at(x.shape, axes)));
}

}  // namespace ssmrt::module
