#include "tune/tuner.h"

#include <cmath>
#include <cstdio>
#include <set>
#include <utility>

#include "core/os.h"
#include "tune/cache.h"

namespace ssmrt::tune {
namespace {

// To replace the heuristic's choice, a candidate must be faster by more than the usual timing
// noise.
constexpr double kMargin = 0.97;

enum class Mode { kOn, kPinned, kOff };

Mode read_mode() {
  const std::string name = os::environment_variable("SSMRT_TUNING");
  if (name == "pinned") return Mode::kPinned;
  if (name == "off") return Mode::kOff;
  if (!name.empty() && name != "on") {
    std::fputs("ssmrt: ignoring SSMRT_TUNING, which must be on, pinned or off\n", stderr);
  }
  return Mode::kOn;
}

Mode mode() {
  static const Mode kMode = read_mode();
  return kMode;
}

Cache& cache() {
  // Never freed: threads may run kernels while the process exits.
  static Cache& cache = *new Cache(mode() == Mode::kOff ? "" : Cache::default_path());
  return cache;
}

struct ThreadState {
  std::optional<KernelLog> log;
  std::set<std::string> tried;  // an op with one kernel leaves nothing in the cache
  std::string preferred;
};
thread_local ThreadState this_thread;

const Timing* timing_of(const Offer& offer, const std::vector<Timing>& timings) {
  for (const Timing& timing : timings) {
    if (timing.kernel == offer.name) return &timing;
  }
  return nullptr;
}

size_t best_offer(const Offer* offers, size_t count, const std::vector<Timing>& timings) {
  const auto known_wrong = [&](size_t i) {
    const Timing* timing = timing_of(offers[i], timings);
    return timing && !timing->microseconds;
  };
  size_t best = 0;
  while (best + 1 < count && (!offers[best].suits || known_wrong(best))) ++best;

  // The bucket was timed on another of its problems, which the heuristic's choice may have
  // declined.
  const Timing* expected = timing_of(offers[best], timings);
  if (!expected) return best;
  double to_beat = kMargin * expected->microseconds.value_or(INFINITY);
  for (size_t i = 0; i < count; ++i) {
    const Timing* timing = offers[i].declined ? nullptr : timing_of(offers[i], timings);
    if (timing && timing->microseconds && *timing->microseconds < to_beat) {
      best = i;
      to_beat = *timing->microseconds;
    }
  }
  return best;
}

void note(KernelLog& log, Choice choice) {
  for (const Choice& known : log.choices) {
    if (known.op == choice.op && known.bucket == choice.bucket) return;
  }
  log.choices.push_back(std::move(choice));
}

}  // namespace

void begin_kernel_log(bool tunes) {
  this_thread.log = KernelLog{tunes && mode() == Mode::kOn, {}, {}};
  this_thread.tried.clear();
}

KernelLog end_kernel_log() {
  return std::exchange(this_thread.log, std::nullopt).value_or(KernelLog{});
}

void prefer_kernel(std::string name) { this_thread.preferred = std::move(name); }

bool Tuner::tunes() { return this_thread.log && this_thread.log->tunes; }

bool Tuner::logs_kernels() { return this_thread.log.has_value(); }

void Tuner::tune(const std::function<std::vector<Timing>()>& measure) {
  const std::string name = key();
  if (!this_thread.tried.insert(name).second || !cache().find(name).empty()) return;
  const std::vector<Timing> timings = measure();
  if (timings.empty()) return;
  if (std::string error = cache().store(name, timings); !error.empty()) {
    this_thread.log->cache_error = std::move(error);
  }
}

size_t Tuner::choose(const Offer* offers, size_t count) {
  std::vector<Timing> timings;
  if (!cache().empty()) timings = cache().find(key());
  size_t chosen = best_offer(offers, count, timings);
  for (size_t i = 0; i < count; ++i) {
    if (!offers[i].declined && this_thread.preferred == offers[i].name) chosen = i;
  }
  if (this_thread.log) {
    note(*this_thread.log, {op_,
                            bucket_(),
                            offers[chosen].name,
                            offers[best_offer(offers, count, {})].name,
                            {offers, offers + count},
                            timings});
  }
  return chosen;
}

}  // namespace ssmrt::tune
