// Where a GPU's GEMV kernel stops paying, for those who choose between it and separate kernels.
#pragma once

#include <cstdint>

namespace ssmrt {

// Rows times K. Every block repeats the prologue on all of them, and keeps them in shared memory.
inline constexpr int64_t kMostGemvInputs = 16384;

}  // namespace ssmrt
