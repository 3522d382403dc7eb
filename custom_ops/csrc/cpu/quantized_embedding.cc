// QuantizedEmbedding. A row is spread over its band, with four of its weights in each cache line,
// so cache misses bound the kernel.
#include "cpu/simd/convert.h"
#include "cpu/tasks.h"

HWY_BEFORE_NAMESPACE();
namespace ssmrt::cpu::HWY_NAMESPACE {
namespace {

void unpack_row(const QuantizedMatrix& weight, int64_t row, int64_t width, float* to) {
  constexpr int64_t kRun = QuantizedMatrix::kSide;
  const int64_t output = row % kRun;
  for (int64_t block = 0; block < weight.blocks; ++block) {
    const uint8_t* tile = weight.tile(row / kRun, block);
    const uint8_t* integers = tile + QuantizedMatrix::kScaleBytes + 4 * output;
    uint16_t bits = static_cast<uint16_t>(tile[2 * output] | tile[2 * output + 1] << 8);
    HWY_ALIGN float scale[kLanes];
    upcast(DType::kFloat16, &bits, 0, 1, 1, scale, 0);
    for (int64_t i = 0; i < std::min(kRun, width - block * kRun); ++i) {
      const int64_t group = i / 4;
      const int integer = weight.bits == 8
                              ? static_cast<int8_t>(integers[group * 4 * kRun + i % 4])
                              : (integers[group % 4 * 4 * kRun + i % 4] >> group / 4 * 4 & 15) - 8;
      to[block * kRun + i] = scale[0] * static_cast<float>(integer);
    }
  }
}

}  // namespace

void quantized_embedding(const QuantizedEmbedding& op, const Context& context) {
  const int64_t threads = useful_threads(context, 100.0 * op.tokens * op.width);
  const Split tokens = split_evenly(op.tokens, op.tokens, 1, threads);
  parallel_for(context, threads, tokens.parts, [&](int64_t task) {
    for (int64_t t = tokens[task].begin; t < tokens[task].end; ++t) {
      unpack_row(op.weight, op.ids[t], op.width, op.y + t * op.width);
    }
  });
}

}  // namespace ssmrt::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
