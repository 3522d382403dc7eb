// Runs steps on the host while compiling: the arithmetic on sizes, and the folding of constants.
#pragma once

#include "compiler/module/program.h"

namespace ssmrt::module {

// The buffers of all these views must have their values on the host.
void evaluate(const Program& program, ElementwiseStep step);
void evaluate(const Program& program, const GatherStep& step);

// The elements of a view, in the order of its axes.
Ints read_integers(const Program& program, const View& view);
std::vector<double> read_reals(const Program& program, const View& view);
// Fills a contiguous view.
void write(const Program& program, const View& view, const Ints& values);
void write(const Program& program, const View& view, const std::vector<double>& values);

}  // namespace ssmrt::module
