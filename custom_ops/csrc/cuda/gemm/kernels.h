// The provider's own kernels, on the terms of cuda/kernels.h.
#pragma once

#include "cuda/runtime/context.h"
#include "ops/batch_upload.h"
#include "ops/causal_conv1d.h"
#include "ops/fused.h"
#include "ops/sampling.h"
#include "ops/ssd_scan.h"

namespace ssmrt::cuda {

// Reads the weights once for every eight rows. False, with nothing run, for fp32 weights, odd
// sizes, or a convolution in which a sequence has other than one token.
bool run_streamed(const Linear& layer, const Companions& with, const Context& context);
// For a plain layer. False, with nothing run, unless it is 16-bit, on Hopper, of up to 64 rows, and
// fits the card at once.
bool run_batched(const Linear& layer, const Context& context);
// The same for a layer that has tiles and nothing but a bias beside them, with any number of rows.
bool run_batched_tiles(const Linear& layer, const Context& context);
// A layer and the convolution of some of its features, which are not stored. False, with nothing
// run, unless it is a small plain layer in 16 bits, on Hopper, and the tokens are of one sequence.
bool run_on_prompt(const Linear& layer, const CausalConv1d& op, const Context& context);
// Takes any layer without tiles, but reads the weights again for every four rows.
void run(const Linear& layer, const Context& context);
void run(const Pointwise& map, const Context& context);
void run(const BatchUpload& feed, const Context& context);
void run(const Sampling& draws, const Context& context);

// With enough tokens, widening the weights into scratch memory for a library's product is quicker
// than multiplying the tiles. This does the first, and returns the product that remains.
std::optional<Linear> widen_for_many_tokens(Linear layer, const Context& context);

// For a packed call with slots, in place on a pool of bf16. `offsets` is the host's copy.
void run_on_bf16_state(const SsdScan& op, const int32_t* offsets, Context& context);

}  // namespace ssmrt::cuda
