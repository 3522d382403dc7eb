#include "registry.h"

#include <cstring>

#include "cpu/kernels.h"
#include "ops/binder.h"
#if SSMRT_CUDA
#include "cuda/kernels.h"
#endif

namespace ssmrt {
namespace {

struct HostMemory final : DeviceMemory {
  void copy(void* to, const void* from, int64_t bytes) override { std::memcpy(to, from, bytes); }
  const int32_t* upload(const int32_t* indices, int64_t) override { return indices; }
};

template <typename Op>
RegisteredOp entry() {
  RegisteredOp registered{Op::schema(), nullptr, nullptr};
  registered.run_on_cpu = [](Call& call, const cpu::Context& context) {
    HostMemory memory;
    Binder binder(Op::schema(), call, memory);
    const Op op = Op::bind(binder);
    if (binder.has_work()) cpu::run(op, context);
  };
#if SSMRT_CUDA
  registered.run_on_cuda = [](Call& call, cuda::Context& context) {
    Binder binder(Op::schema(), call, context);
    const Op op = Op::bind(binder);
    if (binder.has_work()) cuda::run(op, context);
  };
#endif
  return registered;
}

}  // namespace

const std::vector<RegisteredOp>& registered_ops() {
  static const std::vector<RegisteredOp> kOps = {
      entry<Attention>(),     entry<CachedAttention>(), entry<CausalConv1d>(),
      entry<DepthwiseConv>(), entry<Mamba3Scan>(),      entry<Moe>(),
      entry<RmsNorm>(),       entry<SelectiveScan>(),   entry<SsdScan>(),
  };
  return kOps;
}

}  // namespace ssmrt
