// For a few tokens this is a GEMV, which memory bandwidth bounds. For more, the inputs are
// transposed, so that the weights are the broadcast operand of the microkernel and need no packing.
#include "cpu/gemm/gemm.h"

#include "cpu/gemm/gemv.h"
#include "cpu/gemm/matmul.h"
#include "cpu/simd/transpose.h"

HWY_BEFORE_NAMESPACE();
namespace ssmrt::cpu::HWY_NAMESPACE {
namespace {

constexpr int64_t kBlockDepth = 1024;

}  // namespace

DenseGemm::DenseGemm(DType weight_type, int64_t depth, int64_t most_tokens, int64_t most_outputs)
    : weight_type_(weight_type),
      depth_(depth),
      converted_(weight_type == DType::kFloat32 || most_tokens <= kMostGemvTokens
                     ? 0
                     : 8 * pitch_for(depth)),
      panels_(most_tokens > kMostGemvTokens ? round_up(most_tokens, kPanel) * depth : 0),
      sums_(most_tokens > kMostGemvTokens ? most_outputs : 0, most_tokens) {}

void DenseGemm::take(Matrix in, int64_t tokens) {
  in_ = in;
  tokens_ = tokens;
  for (int64_t t = 0; tokens > kMostGemvTokens && t < tokens; t += kPanel) {
    transpose_padded(in.data + t * in.pitch, in.pitch, std::min(kPanel, tokens - t), depth_,
                     &panels_[t * depth_], kPanel);
  }
}

void DenseGemm::project(const void* weights, Range outputs, const Tile& out) const {
  if (tokens_ <= kMostGemvTokens)
    return gemv(in_, tokens_, depth_, weight_type_, weights, outputs, out);
  along_tokens(Input(weight_type_, weights, depth_), outputs, out);
}

Matrix DenseGemm::block(const Input& weights, int64_t row, int64_t rows, int64_t column,
                        int64_t count) const {
  if (weights.is_fp32()) return {weights.view(row, column, count, nullptr), weights.stride()};
  const int64_t pitch = pitch_for(count);
  weights.read(row, rows, column, count, converted_.data(), pitch);
  return {converted_.data(), pitch};
}

void DenseGemm::along_tokens(const Input& weights, Range outputs, const Tile& out) const {
  const int64_t height = padded(tokens_) < kPanel ? 8 : 6;  // rows in multiply()'s register block
  const Split depths{ceil_div(depth_, kLineFloats), ceil_div(depth_, kBlockDepth)};
  for (int64_t part = 0; part < depths.parts; ++part) {
    const Range depth = depths[part].scaled(kLineFloats, depth_);
    for (int64_t o = 0; o < outputs.size(); o += height) {
      const int64_t first = outputs.begin + o, count = std::min(height, outputs.end - first);
      const Matrix rows = block(weights, first, count, depth.begin, depth.size());
      for (int64_t t = 0; t < tokens_; t += kPanel) {
        multiply(count, std::min(kPanel, tokens_ - t), depth.size(), as_is(rows.data, rows.pitch),
                 &panels_[t * depth_ + depth.begin * kPanel], kPanel, sums_[o] + t, sums_.pitch(),
                 {part == 0 ? Onto::kNothing : Onto::kOld});
      }
    }
  }
  transpose_padded(sums_[0], sums_.pitch(), outputs.size(), tokens_, out[0], out.pitch());
}

}  // namespace ssmrt::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
