// The provider's own kernels, on the terms of cuda/kernels.h.
#pragma once

#include "cuda/runtime/context.h"
#include "ops/causal_conv1d.h"
#include "ops/gemm.h"

namespace ssmrt::cuda {

// Reads the weights once for every eight rows. False, with nothing run, for fp32 weights, odd
// sizes, or a convolution in which a sequence has other than one token.
bool run_streamed(const Gemm& gemm, const Companions& with, const Context& context);
// For a plain layer. False, with nothing run, unless it is 16-bit, on Hopper, of up to 64 rows, and
// fits the card at once.
bool run_batched(const Gemm& gemm, const Context& context);
// The same for a layer that has tiles and nothing but a bias beside them, with any number of rows.
bool run_batched_tiles(const Gemm& gemm, const Context& context);
// A layer and the convolution of some of its features, which are not stored. False, with nothing
// run, unless it is a small plain layer in 16 bits, on Hopper, and the tokens are of one sequence.
bool run_on_prompt(const Gemm& gemm, const CausalConv1d& op, const Context& context);
// Takes any layer without tiles, but reads the weights again for every four rows.
void run(const Gemm& gemm, const Context& context);

// With enough tokens, widening the weights into scratch memory for a library's product is quicker
// than multiplying the tiles. This does the first, and returns the product that remains.
std::optional<Gemm> widen_for_many_tokens(Gemm gemm, const Context& context);

}  // namespace ssmrt::cuda
