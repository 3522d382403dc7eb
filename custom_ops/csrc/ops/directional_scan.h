// Mamba-1 scans of the same tokens in several orders, summed. The definition is the reference in
// directional_scan.py.
#pragma once

#include "ops/directions.h"
#include "ops/selective_scan.h"

namespace ssmrt {

// Each direction is a group of the selective scan, and there is no state. The kernels of both ops
// take this form.
struct DirectionalScan : SelectiveScan {
  static const Schema& schema();
  static DirectionalScan bind(Binder& in);
  Bucket bucket() const;

  static DirectionalScan of(const SelectiveScan& scan) {
    return {scan, Directions::all(scan.reverse), scan.channels / scan.groups};
  }

  // Where a group's channels begin in a row of x, and in a row of y or z.
  SSMRT_INLINE int64_t x_column(int64_t group) const { return shares_x ? 0 : group * width; }
  SSMRT_INLINE int64_t y_column(int64_t group) const { return is_summed ? 0 : group * width; }
  SSMRT_INLINE int64_t y_stride() const { return is_summed ? width : channels; }

  Directions directions;
  int64_t width;  // the channels of one group
  bool shares_x = false, is_summed = false;
  // Optional: (channels, dt_rank). A row of dt is then (groups, dt_rank), and is projected by it.
  const float* dt_weight = nullptr;
  int64_t dt_rank = 0;
};

}  // namespace ssmrt
