// The CUDA kernels of compiled modules. As in cuda/kernels.h, arguments arrive validated, with at
// least one output element. Every kernel may be launched with PDL, and then reads only weights and
// biases before the previous kernel has finished.
#pragma once

#include <vector>

#include "cuda/runtime/context.h"

namespace ssmrt {
struct BatchedGemm;
struct Conv;
struct Elementwise;
struct Filter;
struct Gather;
struct Interpolate;
struct LayerNorm;
struct Pool;
struct Reduce;
struct Softmax;
}  // namespace ssmrt

namespace ssmrt::cuda {

// The bytes that Conv::packed points to. Their copy on the device must be aligned to 16 bytes.
std::vector<char> pack(const Filter& filter);

// It also runs the norm, and brings its own tuner. y and the residual have the filter's type.
void run(const Conv& conv, const Context& context);

void run(const BatchedGemm& gemm, const Context& context);
void run(const Elementwise& map, const Context& context);
void run(const Gather& gather, const Context& context);
void run(const Interpolate& interpolate, const Context& context);
void run(const LayerNorm& norm, const Context& context);
void run(const Pool& pool, const Context& context);
void run(const Reduce& reduce, const Context& context);
void run(const Softmax& softmax, const Context& context);

}  // namespace ssmrt::cuda
