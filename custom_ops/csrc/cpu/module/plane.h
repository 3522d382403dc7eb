// Two axes of a strided tensor of any type, and copies between them and scratch.
#pragma once

#include <limits>

#include "cpu/simd/simd.h"
#include "ops/module/strided.h"

HWY_BEFORE_NAMESPACE();
namespace ssmrt::cpu::HWY_NAMESPACE {

struct Plane {
  void* data;
  DType type;
  int64_t row_step, column_step;  // in elements

  Plane from(int64_t row, int64_t column) const {
    const int64_t offset = (row * row_step + column * column_step) * size_of(type);
    return {static_cast<char*>(data) + offset, type, row_step, column_step};
  }
  bool has_fp32_rows() const { return type == DType::kFloat32 && column_step == 1; }
  float* floats() const { return static_cast<float*>(data); }
};

HWY_INLINE Plane plane_of(const Strided& tensor, int64_t offset, int64_t row_step,
                          int64_t column_step) {
  return {static_cast<char*>(tensor.data) + offset * size_of(tensor.type), tensor.type, row_step,
          column_step};
}

// Truncates, and saturates where a plain cast would be undefined. NaN gives the lowest integer.
template <class Integer>
HWY_INLINE Integer truncated(double value) {
  using Limits = std::numeric_limits<Integer>;
  if (value >= static_cast<double>(Limits::max())) return Limits::max();
  return value > static_cast<double>(Limits::min()) ? static_cast<Integer>(value) : Limits::min();
}

// Fills the rows of `to` in order. Each may be followed by zeros or copies up to a whole vector, so
// there must be room for that after the last.
void read_plane(const Plane& from, int64_t rows, int64_t columns, float* to, int64_t pitch);
void read_plane(const Plane& from, int64_t rows, int64_t columns, int64_t* to, int64_t pitch);

// The plane itself if it has fp32 rows, or else a copy in `scratch`.
HWY_INLINE Matrix view_plane(const Plane& from, int64_t rows, int64_t columns, float* scratch,
                             int64_t pitch) {
  if (from.has_fp32_rows()) return {from.floats(), from.row_step};
  read_plane(from, rows, columns, scratch, pitch);
  return {scratch, pitch};
}

// Writes exactly `rows` x `columns` elements.
void write_plane(const float* from, int64_t pitch, int64_t rows, int64_t columns, const Plane& to);
void write_plane(const int64_t* from, int64_t pitch, int64_t rows, int64_t columns,
                 const Plane& to);

}  // namespace ssmrt::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
