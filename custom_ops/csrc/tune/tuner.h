// Decides which candidate runs: the fastest that the cache knows, or else the op's own heuristic.
//
// SSMRT_TUNING=pinned uses the cache but never adds to it; SSMRT_TUNING=off uses only heuristics.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "tune/measure.h"

namespace ssmrt::tune {

struct Choice {
  std::string op, bucket, kernel;
  std::string heuristic;  // what would run without timings
  std::vector<Offer> offers;
  std::vector<Timing> timings;  // empty where the bucket has not been tuned
};

// A record of the kernels that one thread's calls ran, with one choice for each op and bucket.
struct KernelLog {
  bool tunes = false;
  std::vector<Choice> choices;
  std::string cache_error;
};

void begin_kernel_log(bool tunes);
KernelLog end_kernel_log();
// Makes this thread run the named candidate wherever it takes the problem; "" undoes that.
void prefer_kernel(std::string name);

// The chooser of one call.
class Tuner final : public Chooser {
 public:
  // `bucket` is asked only if there is a choice to look up.
  Tuner(const char* op, std::function<std::string()> bucket, Timer& timer)
      : op_(op), bucket_(std::move(bucket)), timer_(timer) {}

  // Whether this thread keeps a kernel log that also tunes. Nothing is ever timed otherwise.
  static bool tunes();
  static bool logs_kernels();
  // Stores the timings that `measure` takes, unless the cache already has the bucket.
  void tune(const std::function<std::vector<Timing>()>& measure);
  size_t choose(const Offer* offers, size_t count) override;

 private:
  std::string key() const { return timer_.name() + ": " + op_ + " " + bucket_(); }

  const char* op_;
  std::function<std::string()> bucket_;
  Timer& timer_;
};

}  // namespace ssmrt::tune
