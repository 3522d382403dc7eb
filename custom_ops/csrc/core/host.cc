#include "core/host.h"

#include <algorithm>
#include <cstdlib>
#include <fstream>
#include <set>
#include <string>
#include <thread>

#include "core/call.h"

#ifdef __linux__
#include <sched.h>
#include <sys/mman.h>
#endif

namespace ssmrt {

int usable_cores() {
  int64_t cores = std::thread::hardware_concurrency();
#ifdef __linux__
  // Threads that share a core gain little in GEMMs, so they count as one.
  if (cpu_set_t allowed; sched_getaffinity(0, sizeof allowed, &allowed) == 0) {
    std::set<std::string> distinct;
    for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
      if (!CPU_ISSET(cpu, &allowed)) continue;
      std::string siblings = std::to_string(cpu);
      std::ifstream("/sys/devices/system/cpu/cpu" + siblings + "/topology/thread_siblings_list") >>
          siblings;
      distinct.insert(siblings);
    }
    cores = static_cast<int64_t>(distinct.size());
  }
  int64_t quota = 0, period = 0;  // a container's
  if (std::ifstream("/sys/fs/cgroup/cpu.max") >> quota >> period && period > 0) {
    cores = std::min(cores, (quota + period - 1) / period);
  }
#endif
  return static_cast<int>(std::max<int64_t>(cores, 1));
}

int resolve_threads(int asked) {
  constexpr int kMaxThreads = 1024;
  if (asked < 0 || asked > kMaxThreads) {
    throw InvalidArgument("threads must be from 0 to " + std::to_string(kMaxThreads));
  }
  return asked ? asked : usable_cores();
}

std::shared_ptr<char> allocate_pages(int64_t bytes) {
  constexpr int64_t kPage = 4096;
  const std::shared_ptr<void> block(std::calloc(bytes + kPage, 1), std::free);
  if (!block) return nullptr;
  char* const first =
      static_cast<char*>(block.get()) + -reinterpret_cast<uintptr_t>(block.get()) % kPage;
#ifdef __linux__
  // A step reads all the weights and every sequence's state. Huge pages spare it the TLB misses.
  if (bytes >= 4 << 20) madvise(first, bytes, MADV_HUGEPAGE);
#endif
  return {block, first};
}

}  // namespace ssmrt
