// The host's cores and memory.
#pragma once

#include <cstdint>
#include <memory>

namespace ssmrt {

// The physical cores, or fewer if this process is allowed fewer, as in runtime/host.py.
int usable_cores();

// A caller's number of threads, in which 0 stands for `usable_cores`. Throws InvalidArgument.
int resolve_threads(int asked);

// Zeros that are aligned to a page, and cost nothing until they are written; or null.
std::shared_ptr<char> allocate_pages(int64_t bytes);

}  // namespace ssmrt
