// The layouts of a convolution's weights on a GPU.
#include <cuda_fp16.h>

#include "core/floats.h"
#include "cuda/module/conv/candidates.h"
#include "cuda/module/kernels.h"

namespace ssmrt::cuda {
namespace conv {

Packing packing_of(const Filter& filter) {
  // The second limit keeps the unfolded input within eight times the size of the output.
  const int64_t taps = taps_of(filter);
  if (filter.groups == 1 && taps > 1 && filter.inputs < 8 &&
      filter.inputs * taps <= 8 * filter.outputs) {
    return Packing::kUnfolded;
  }
  return filter.groups == filter.inputs ? Packing::kDepthwise : Packing::kDense;
}

int64_t packed_inputs(const Filter& filter) {
  const int64_t vector = 16 / size_of(filter.type);
  const int64_t taps = packing_of(filter) == Packing::kUnfolded ? taps_of(filter) : 1;
  return (filter.inputs / filter.groups * taps + vector - 1) / vector * vector;
}

namespace {

std::vector<char> pack_depthwise(const Filter& filter) {
  const int64_t taps = taps_of(filter), count = filter.outputs * taps;
  std::vector<float> both(2 * count);
  for (int64_t at = 0; at < count; ++at) {
    both[at % taps * filter.outputs + at / taps] = both[count + at] = filter.weight[at];
  }
  const auto* first = reinterpret_cast<const char*>(both.data());
  return {first, first + both.size() * sizeof(float)};
}

template <class Element, class Round>
std::vector<char> pack_dense(const Filter& filter, Round round) {
  const bool unfolds = packing_of(filter) == Packing::kUnfolded;
  const int64_t taps = taps_of(filter), inputs = filter.inputs / filter.groups;
  const int64_t padded = packed_inputs(filter), k = unfolds ? padded : taps * padded;
  const int64_t rows = (filter.outputs + kPackedRows - 1) / kPackedRows * kPackedRows;
  std::vector<char> bytes(rows * k * sizeof(Element));
  const float* from = filter.weight;
  for (int64_t output = 0; output < filter.outputs; ++output) {
    for (int64_t tap = 0; tap < taps; ++tap) {
      for (int64_t input = 0; input < inputs; ++input) {
        const Element element = round(*from++);
        const int64_t at = output * k + (unfolds ? input * taps + tap : tap * padded + input);
        std::memcpy(&bytes[at * sizeof element], &element, sizeof element);
      }
    }
  }
  return bytes;
}

}  // namespace
}  // namespace conv

std::vector<char> pack(const Filter& filter) {
  if (conv::packing_of(filter) == conv::Packing::kDepthwise) return conv::pack_depthwise(filter);
  if (filter.type == DType::kBFloat16) return conv::pack_dense<uint16_t>(filter, round_to_bf16);
  if (filter.type == DType::kFloat16) {
    return conv::pack_dense<__half_raw>(filter, [](float u) { return __float2half_rn(u); });
  }
  return conv::pack_dense<float>(filter, [](float u) { return u; });
}

}  // namespace ssmrt::cuda
