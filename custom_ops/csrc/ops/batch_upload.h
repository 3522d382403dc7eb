// What a step is given, on its way from staging memory to the device.
#pragma once

#include "core/arguments.h"

namespace ssmrt {

// `from` holds the indices, then the requests for draws, then `follows` numbers of the last step's
// draws. The tokens of those draws take the place of the indices from `first_id` on, so a step can
// be enqueued before the host knows its input.
struct BatchUpload {
  const int32_t* from;
  int32_t *indices, *requests;
  int64_t index_count, request_count;
  int64_t first_id, follows;
  const int32_t* next_ids;

  SSMRT_INLINE int64_t words() const { return index_count + request_count; }
  SSMRT_INLINE void move(int64_t word) const {
    if (word >= index_count) {
      requests[word - index_count] = from[word];
    } else {
      const int64_t id = word - first_id;
      indices[word] = id >= 0 && id < follows ? next_ids[from[words() + id]] : from[word];
    }
  }
};

}  // namespace ssmrt
