// Products of 32 x 32 blocks of bf16, in the layout of AMX and of AVX-512's bf16 dot product.
//
// A wider number is the sum of several bf16 parts. Three hold an fp32 exactly, so multiplying the
// parts keeps fp32's accuracy. Only the AVX-512 level has this code.
#pragma once

#include <optional>

#include "cpu/level.h"
#include "cpu/simd/amx.h"
#include "cpu/simd/convert.h"
#include "cpu/tasks.h"

namespace ssmrt::cpu {

enum class Bf16Product {
  kAmx,
  kDot,       // AVX-512's vdpbf16ps
  kEmulated,  // by fp32 FMAs. It is slow, but lets a machine with neither test all the rest
};

}  // namespace ssmrt::cpu

#if !SSMRT_AMX
#define SSMRT_BF16_CANDIDATES(make)
#else
// The start of an op's list of candidates: make<product>() for each way to multiply blocks.
#define SSMRT_BF16_CANDIDATES(make) \
  make<Bf16Product::kAmx>(), make<Bf16Product::kDot>(), make<Bf16Product::kEmulated>(),

HWY_BEFORE_NAMESPACE();
namespace ssmrt::cpu::HWY_NAMESPACE {

template <Bf16Product kProduct, class Op>
std::optional<Declined> needs_instructions(const Op&, const Context&) {
  const bool has_them = kProduct == Bf16Product::kAmx   ? has_amx()
                        : kProduct == Bf16Product::kDot ? has_bf16_dot_product()
                                                        : true;
  return has_them ? std::nullopt : std::optional(Declined::kArchitecture);
}

constexpr const char* name_of(Bf16Product product) {
  return product == Bf16Product::kAmx   ? "amx"
         : product == Bf16Product::kDot ? "bf16_dot_product"
                                        : "amx_emulated";
}

inline constexpr int64_t kBlockSide = 32;

// A word is a pair of elements that are neighbours along K. A left operand has 32 rows of 16 words,
// and a right operand has 16 rows of a word for each of its 32 columns.
struct Bf16Block {
  static constexpr int64_t kWords = kBlockSide * kBlockSide / 2;
  alignas(kLineBytes) float words[kWords];
};

// An operand along K, in steps of 32. It has a block for each part of each step, largest part
// first.
struct Bf16Blocks {
  Bf16Block* data;
  int parts = 1;

  Bf16Blocks from_step(int64_t step) const { return {data + step * parts, parts}; }
};

// How many parts hold a type exactly.
constexpr int parts_of(DType type) {
  return type == DType::kFloat32 ? 3 : type == DType::kFloat16 ? 2 : 1;
}

// These fill an operand over `depth` elements of K, and pad it with zeros. With too few parts for
// `type`, they round. The first two take up to 32 rows that run along K.
void pack_left(DType type, Rows from, int64_t rows, int64_t depth, Bf16Blocks to);
void pack_right_transposed(DType type, Rows from, int64_t rows, int64_t depth, Bf16Blocks to);
// From `depth` rows of 32 bf16.
void pack_left_transposed(Rows from, int64_t depth, Bf16Block* to);
// From `depth` rows of 32 floats, each times its element of the optional `factors`.
void pack_right(Matrix from, const float* factors, int64_t depth, Bf16Blocks to);
// From `steps` tiles of a quantised band.
void pack_right(const QuantizedMatrix& matrix, const uint8_t* tiles, int64_t steps, Bf16Blocks to);

// Memory to prefetch during a product: in step s, the lines at first + s * step + i * pitch.
struct Upcoming {
  uintptr_t first = 0;
  int64_t step = 0, pitch = 0, lines = 0;
};

// It holds this thread's AMX tiles while it lives.
class Bf16Multiplier {
 public:
  explicit Bf16Multiplier(Bf16Product product);

  // sums (32, 32) = left * right, added to what it holds if `adds`. Products of parts that are
  // below fp32's precision are left out.
  void operator()(Bf16Blocks left, Bf16Blocks right, int64_t steps, float* sums, int64_t pitch,
                  bool adds, const Upcoming& upcoming = {}) const;

 private:
  Bf16Product product_;
  std::optional<amx::Registers> registers_;
};

}  // namespace ssmrt::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
