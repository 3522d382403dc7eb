// A step's indices, copied from pinned host memory to the device by one kernel.
#pragma once

#include "core/arguments.h"

namespace ssmrt {

// `from` holds the indices, and then a source for each of `source_count` token ids, which start at
// the index `first_id`. A source that is not negative names the sample of the last step that is
// that token. So a step can be enqueued before the host knows its input.
struct BatchUpload {
  const int32_t* from;
  int32_t* indices;
  int64_t index_count;
  int64_t first_id, source_count;
  const int32_t* next_ids;

  SSMRT_INLINE int64_t words() const { return index_count; }
  SSMRT_INLINE void move(int64_t word) const {
    const int64_t id = word - first_id;
    const int32_t source = id >= 0 && id < source_count ? from[index_count + id] : -1;
    indices[word] = source >= 0 ? next_ids[source] : from[word];
  }
};

}  // namespace ssmrt
