// Max and average pooling, with channels last.
#pragma once

#include "ops/module/strided.h"

namespace ssmrt {

struct Pool {
  int64_t batch, channels;
  Window rows, columns;
  Strided x, y;  // (batch, rows, columns, channels), with contiguous channels
  bool is_max;
  // An average divides by the number of its taps within [-before, input + after) on both axes.
  struct {
    int64_t before, after;
  } counted_rows, counted_columns;
};

}  // namespace ssmrt
