// A step's indices and sampling requests, copied from pinned host memory to the device by one
// kernel.
#pragma once

#include "core/arguments.h"

namespace ssmrt {

// `from` holds the indices, then the sampling requests, then a source for each of `source_count`
// token ids, which start at the index `first_id`. A source that is not negative names the sequence
// of the last step whose sample is that token. So a step can be enqueued before the host knows its
// input.
struct BatchUpload {
  const int32_t* from;
  int32_t *indices, *requests;
  int64_t index_count, request_count;
  int64_t first_id, source_count;
  const int32_t* next_ids;

  SSMRT_INLINE int64_t words() const { return index_count + request_count; }
  SSMRT_INLINE void move(int64_t word) const {
    if (word >= index_count) {
      requests[word - index_count] = from[word];
    } else {
      const int64_t id = word - first_id;
      const int32_t source = id >= 0 && id < source_count ? from[words() + id] : -1;
      indices[word] = source >= 0 ? next_ids[source] : from[word];
    }
  }
};

}  // namespace ssmrt
