// The arguments of any kernel that compiled modules run. Each device has a `run` for every one.
#pragma once

#include <variant>
#include <vector>

#include "ops/module/batched_gemm.h"
#include "ops/module/conv.h"
#include "ops/module/elementwise.h"
#include "ops/module/gather.h"
#include "ops/module/interpolate.h"
#include "ops/module/layer_norm.h"
#include "ops/module/pool.h"
#include "ops/module/reduce.h"

namespace ssmrt {

// A struct of its own, so that it can be declared without these headers.
struct ModuleKernel {
  std::variant<BatchedGemm, Conv, Elementwise, Gather, Interpolate, LayerNorm, Pool, Reduce,
               Softmax>
      arguments;
  std::vector<Conv> producers = {};  // only on the CPU, where they and a Conv form a ConvChain
};

}  // namespace ssmrt
