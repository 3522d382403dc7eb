#include "cpu/level.h"

#include "cpu/simd/simd.h"

HWY_BEFORE_NAMESPACE();
namespace ssmrt::cpu::HWY_NAMESPACE {

// Each is defined in the file of its name.
void attention(const Attention& op, const Context& context);
void cached_attention(const CachedAttention& op, const Context& context);
void causal_conv1d(const CausalConv1d& op, const Context& context);
void depthwise_conv(const DepthwiseConv& op, const Context& context);
void linear(const Gemm& gemm, const Context& context);
void mamba3_scan(const Mamba3Scan& op, const Context& context);
void moe(const Moe& op, const Context& context);
void pointwise(const Pointwise& map, const Context& context);
void quantized_embedding(const QuantizedEmbedding& op, const Context& context);
void quantized_linear(const QuantizedLinear& op, const Context& context);
void rms_norm(const RmsNorm& op, const Context& context);
void selective_scan(const SelectiveScan& op, const Context& context);
void ssd_scan(const SsdScan& op, const Context& context);
void selective_scan_backward(const Backward<SelectiveScan>& op, const Context& context);
void ssd_scan_backward(const Backward<SsdScan>& op, const Context& context);

}  // namespace ssmrt::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

namespace ssmrt::cpu {

const Level SSMRT_LEVEL = {
    HWY_NAMESPACE::attention,
    HWY_NAMESPACE::cached_attention,
    HWY_NAMESPACE::causal_conv1d,
    HWY_NAMESPACE::depthwise_conv,
    HWY_NAMESPACE::linear,
    HWY_NAMESPACE::mamba3_scan,
    HWY_NAMESPACE::moe,
    HWY_NAMESPACE::pointwise,
    HWY_NAMESPACE::quantized_embedding,
    HWY_NAMESPACE::quantized_linear,
    HWY_NAMESPACE::rms_norm,
    HWY_NAMESPACE::selective_scan,
    HWY_NAMESPACE::ssd_scan,
    HWY_NAMESPACE::selective_scan_backward,
    HWY_NAMESPACE::ssd_scan_backward,
};

}  // namespace ssmrt::cpu
