#include "cpu/module/plane.h"

#include "core/floats.h"
#include "cpu/simd/convert.h"
#include "cpu/simd/transpose.h"

HWY_BEFORE_NAMESPACE();
namespace ssmrt::cpu::HWY_NAMESPACE {
namespace {

constexpr bool is_floating(DType type) {
  return type == DType::kFloat32 || type == DType::kFloat16 || type == DType::kBFloat16;
}

// Below this, a transposition in squares of vectors is mostly padding.
constexpr int64_t kLeastTransposed = 4;

// One element at a time, for the layouts and types that have no vector loop.
template <class Stored, class Value, class Convert>
HWY_INLINE void read_elements(const Plane& from, int64_t rows, int64_t columns, Value* to,
                              int64_t pitch, const Convert& convert) {
  const int64_t step = from.column_step;
  for (int64_t r = 0; r < rows; ++r, to += pitch) {
    const Stored* row = static_cast<const Stored*>(from.data) + r * from.row_step;
    for (int64_t c = 0; c < columns; ++c) to[c] = convert(row[c * step]);
  }
}

template <class Stored, class Value, class Convert>
HWY_INLINE void write_elements(const Value* from, int64_t pitch, int64_t rows, int64_t columns,
                               const Plane& to, const Convert& convert) {
  const int64_t step = to.column_step;
  for (int64_t r = 0; r < rows; ++r, from += pitch) {
    Stored* row = static_cast<Stored*>(to.data) + r * to.row_step;
    for (int64_t c = 0; c < columns; ++c) row[c * step] = convert(from[c]);
  }
}

// A function that converts a number as ONNX's Cast does.
template <class To>
struct CastTo {
  template <class From>
  HWY_INLINE To operator()(From value) const {
    if constexpr (std::is_floating_point_v<From> && std::is_integral_v<To>) {
      return static_cast<To>(truncated<int64_t>(value));
    } else {
      return static_cast<To>(value);
    }
  }
};

template <class Value>
void read_any(const Plane& from, int64_t rows, int64_t columns, Value* to, int64_t pitch) {
  const CastTo<Value> cast;
  switch (from.type) {
    case DType::kFloat32:
      return read_elements<float>(from, rows, columns, to, pitch, cast);
    case DType::kInt32:
      return read_elements<int32_t>(from, rows, columns, to, pitch, cast);
    case DType::kInt64:
      return read_elements<int64_t>(from, rows, columns, to, pitch, cast);
    case DType::kFloat16:
    case DType::kBFloat16:
      return read_elements<uint16_t>(from, rows, columns, to, pitch, [&](uint16_t bits) HWY_ATTR {
        return cast(upcast_bits(bits, from.type));
      });
    default:
      return read_elements<uint8_t>(from, rows, columns, to, pitch, cast);
  }
}

template <class Value>
void write_any(const Value* from, int64_t pitch, int64_t rows, int64_t columns, const Plane& to) {
  switch (to.type) {
    case DType::kFloat32:
      return write_elements<float>(from, pitch, rows, columns, to, CastTo<float>());
    case DType::kInt32:
      return write_elements<int32_t>(from, pitch, rows, columns, to, CastTo<int32_t>());
    case DType::kInt64:
      return write_elements<int64_t>(from, pitch, rows, columns, to, CastTo<int64_t>());
    case DType::kUInt8:
      return write_elements<uint8_t>(from, pitch, rows, columns, to, CastTo<uint8_t>());
    case DType::kBool:
      return write_elements<uint8_t>(from, pitch, rows, columns, to,
                                     [](Value value) HWY_ATTR { return value != 0; });
    default:
      return write_elements<uint16_t>(from, pitch, rows, columns, to, [&](Value value) HWY_ATTR {
        const float wide = static_cast<float>(value);
        uint16_t bits;
        downcast(&wide, 0, 1, 1, to.type, &bits, 0);
        return bits;
      });
  }
}

// The transposition that puts an RGB image's channels last.
void interleave_three(const float* from, int64_t step, int64_t rows, float* to) {
  int64_t r = 0;
  for (; r + kLanes <= rows; r += kLanes) {
    hn::StoreInterleaved3(load(from + r), load(from + step + r), load(from + 2 * step + r), kTag,
                          to + 3 * r);
  }
  for (int64_t i = 3 * r; i < 3 * rows; ++i) to[i] = from[i / 3 + i % 3 * step];
}

// Converts 16-bit floats along the rows' axis, where they are contiguous, and then transposes.
void upcast_transposed(const Plane& from, int64_t rows, int64_t columns, float* to, int64_t pitch) {
  constexpr int64_t kSide = 32;
  HWY_ALIGN float square[kSide * kSide];
  for (int64_t r = 0; r < rows; r += kSide) {
    for (int64_t c = 0; c < columns; c += kSide) {
      const int64_t height = std::min(kSide, rows - r), width = std::min(kSide, columns - c);
      upcast(from.type, from.from(r, c).data, from.column_step, width, height, square, kSide);
      transpose(square, kSide, width, height, to + r * pitch + c, pitch);
    }
  }
}

}  // namespace

void read_plane(const Plane& from, int64_t rows, int64_t columns, float* to, int64_t pitch) {
  if (from.column_step == 1 && is_floating(from.type)) {
    return upcast(from.type, from.data, from.row_step, rows, columns, to, pitch);
  }
  if (from.column_step == 0) {
    read_any(from, rows, 1, to, pitch);
    for (int64_t r = 0; r < rows; ++r) {
      const Vec value = splat(to[r * pitch]);
      for (int64_t c = 0; c < columns; c += kLanes) store(value, to + r * pitch + c, columns - c);
    }
    return;
  }
  if (from.row_step == 1 && is_floating(from.type) && rows >= kLeastTransposed) {
    if (from.type != DType::kFloat32) return upcast_transposed(from, rows, columns, to, pitch);
    if (columns == 3 && pitch == 3)
      return interleave_three(from.floats(), from.column_step, rows, to);
    if (columns >= kLeastTransposed) {
      return transpose(from.floats(), from.column_step, columns, rows, to, pitch);
    }
  }
  read_any(from, rows, columns, to, pitch);
}

void read_plane(const Plane& from, int64_t rows, int64_t columns, int64_t* to, int64_t pitch) {
  read_any(from, rows, columns, to, pitch);
}

void write_plane(const float* from, int64_t pitch, int64_t rows, int64_t columns, const Plane& to) {
  if (to.column_step == 1 && is_floating(to.type)) {
    return downcast(from, pitch, rows, columns, to.type, to.data, to.row_step);
  }
  if (to.row_step == 1 && to.type == DType::kFloat32 &&
      std::min(rows, columns) >= kLeastTransposed) {
    return transpose(from, pitch, rows, columns, to.floats(), to.column_step);
  }
  write_any(from, pitch, rows, columns, to);
}

void write_plane(const int64_t* from, int64_t pitch, int64_t rows, int64_t columns,
                 const Plane& to) {
  write_any(from, pitch, rows, columns, to);
}

}  // namespace ssmrt::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
