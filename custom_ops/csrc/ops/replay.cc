#include "ops/replay.h"

namespace ssmrt {
namespace {

struct FieldSize {
  int64_t parts, width;
};

std::optional<RingLayout> lay_out(FieldSize keys, FieldSize values, FieldSize gates,
                                  int64_t spare = 0) {
  int64_t floats = 0;
  const auto place = [&](FieldSize size) {
    const RingField field{static_cast<int32_t>(floats), static_cast<int32_t>(size.width)};
    floats += size.parts * kRingEntries * size.width;
    return field;
  };
  const RingLayout layout{place(keys), place(values), place(gates), floats + kRingEntries * spare};
  return layout.slot_floats <= INT32_MAX ? std::optional(layout) : std::nullopt;
}

}  // namespace

// A node of the wrong ranks gets no ring here, and is refused when it runs.
std::optional<RingLayout> ring_layout(std::string_view op_type,
                                      const std::function<Shape(const char*)>& row_shape,
                                      bool is_on_gpu) {
  const auto fits = [&](int64_t state, int64_t most) {
    return !is_on_gpu || (state % 4 == 0 && state <= most);
  };
  if (op_type == GatedDeltaRule::schema().type) {
    const Shape k = row_shape("k"), v = row_shape("v");
    if (k.rank() != 2 || v.rank() != 2 || !fits(k[1], kMostReplayState)) return std::nullopt;
    const int64_t decays = row_shape("g").rank() == 2 ? k[1] : 1;
    return lay_out({k[0], k[1]}, {v[0], v[1]}, {v[0], decays}, /*a CPU's betas*/ v[0]);
  }
  const Shape x = row_shape("x"), B = row_shape("B");
  if (op_type == CausalConv1d::schema().type && x.rank() == 1) return lay_out({}, {1, x[0]}, {});
  if (op_type == SelectiveScan::schema().type && x.rank() == 1 && B.rank() == 2) {
    if (is_on_gpu && B[1] > kMostReplayState) return std::nullopt;
    return lay_out({B[0], B[1]}, {1, x[0]}, {1, x[0]});
  }
  if (op_type == SsdScan::schema().type && x.rank() == 2 && B.rank() == 2) {
    if (!fits(B[1], kMostReplayState)) return std::nullopt;
    return lay_out({B[0], B[1]}, {x[0], x[1]}, {x[0], 1});
  }
  if (op_type == Mamba3Scan::schema().type && x.rank() == 2 && B.rank() == 3) {
    const Shape angles = row_shape("angles");
    if (angles.rank() != 2 || !fits(B[2], kMostMamba3State)) return std::nullopt;
    if (is_on_gpu && (x[1] > kMostMamba3HeadDim || B[0] > kMostMamba3Rank)) return std::nullopt;
    return lay_out({x[0], B[0] * B[2]}, {x[0], x[1]}, {x[0], kMamba3Angles + angles[1]});
  }
  return std::nullopt;
}

}  // namespace ssmrt
