#include "cpu/tasks.h"

#include <stdexcept>

#include "cpu/cancellation.h"
#include "cpu/simd/float_mode.h"

namespace ssmrt::cpu {
namespace {

// A decaying state is full of denormals, and x86 takes about a hundred cycles for each. The threads
// belong to onnxruntime, so their mode is restored afterwards.
class FlushDenormals {
 public:
  FlushDenormals() : saved_(flush_denormals()) {}
  FlushDenormals(const FlushDenormals&) = delete;
  FlushDenormals& operator=(const FlushDenormals&) = delete;
  ~FlushDenormals() { restore_float_mode(saved_); }

 private:
  uint64_t saved_;
};

thread_local const volatile int32_t* watched_flag = nullptr;

}  // namespace

void watch_cancellation(const volatile int32_t* flag) { watched_flag = flag; }

int64_t useful_threads(const Context& context, double operations) {
  // About 5 us of vector arithmetic, which is what handing a task to a spinning thread costs.
  constexpr double kLeastPerThread = 1 << 17;
  return static_cast<int64_t>(
      std::clamp<double>(operations / kLeastPerThread, 1, std::max(context.threads, 1)));
}

Split split_evenly(int64_t units, int64_t most, int64_t repeats, int64_t threads) {
  most = std::max<int64_t>(most, 1);
  int64_t parts = std::max<int64_t>((units + most - 1) / most, 1);
  // From eight tasks a thread on, an uneven last round costs less than smaller tasks would.
  while (parts < units && parts * repeats % threads != 0 && parts * repeats < 8 * threads) ++parts;
  return {units, parts};
}

int64_t full_sequences(const Sequences& sequences) {
  return sequences.max_length > 0 ? sequences.tokens / sequences.max_length : 1;
}

void run_tasks(const Context& context, int64_t threads, int64_t count,
               void (*task)(const void* data, int64_t index), const void* data) {
  struct Job {
    decltype(task) function;
    const void* data;
    const volatile int32_t* cancelled;

    void run(int64_t index) const {
      if (cancelled && *cancelled) throw std::runtime_error("the run was cancelled");
      function(data, index);
    }
  } job{task, data, watched_flag};
  if (threads == 1 || count <= 1) {
    const FlushDenormals flush;
    for (int64_t index = 0; index < count; ++index) job.run(index);
    return;
  }
  const auto run_one = [](void* opaque, size_t index) {
    const FlushDenormals flush;
    static_cast<const Job*>(opaque)->run(static_cast<int64_t>(index));
  };
  context.parallel_for(context.pool, static_cast<size_t>(count), run_one, &job);
}

}  // namespace ssmrt::cpu
