#include "cpu/level.h"

#include "cpu/simd/simd.h"

HWY_BEFORE_NAMESPACE();
namespace ssmrt::cpu::HWY_NAMESPACE {

// Each is defined in the file of its name.
#define SSMRT_DECLARE(Op, kernel) void kernel(const Op& op, const Context& context);
SSMRT_CPU_KERNELS(SSMRT_DECLARE)
SSMRT_CPU_MODULE_KERNELS(SSMRT_DECLARE)
#undef SSMRT_DECLARE
std::vector<char> pack_filter(const Filter& filter);

}  // namespace ssmrt::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

namespace ssmrt::cpu {

#define SSMRT_ADDRESS(Op, kernel) HWY_NAMESPACE::kernel,
const Level SSMRT_LEVEL = {SSMRT_CPU_KERNELS(SSMRT_ADDRESS) SSMRT_CPU_MODULE_KERNELS(SSMRT_ADDRESS)
                               HWY_NAMESPACE::pack_filter};
#undef SSMRT_ADDRESS

}  // namespace ssmrt::cpu
