#include "cpu/level.h"

#include <stdexcept>

#include "cpu/simd.h"

HWY_BEFORE_NAMESPACE();
namespace ssmrt::cpu::HWY_NAMESPACE {

// Each is defined in the file of its name.
void attention(const Attention&, const Context&) {
  throw std::runtime_error("attention has no CPU kernel");
}
void cached_attention(const CachedAttention&, const Context&) {
  throw std::runtime_error("cached_attention has no CPU kernel");
}
void causal_conv1d(const CausalConv1d& op, const Context& context);
void depthwise_conv(const DepthwiseConv&, const Context&) {
  throw std::runtime_error("depthwise_conv has no CPU kernel");
}
void mamba3_scan(const Mamba3Scan& op, const Context& context);
void moe(const Moe&, const Context&) { throw std::runtime_error("moe has no CPU kernel"); }
void rms_norm(const RmsNorm& op, const Context& context);
void selective_scan(const SelectiveScan& op, const Context& context);
void ssd_scan(const SsdScan& op, const Context& context);

}  // namespace ssmrt::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

namespace ssmrt::cpu {

const Level SSMRT_LEVEL = {
    HWY_NAMESPACE::attention,      HWY_NAMESPACE::cached_attention, HWY_NAMESPACE::causal_conv1d,
    HWY_NAMESPACE::depthwise_conv, HWY_NAMESPACE::mamba3_scan,      HWY_NAMESPACE::moe,
    HWY_NAMESPACE::rms_norm,       HWY_NAMESPACE::selective_scan,   HWY_NAMESPACE::ssd_scan,
};

}  // namespace ssmrt::cpu
