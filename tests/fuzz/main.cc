// fuzz ops|cache FIRST_SEED CASES
#include <sys/time.h>
#include <unistd.h>

#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <map>

#include "cpu/kernels.h"
#include "fuzz.h"

// No case has 10 MB of tensors, so a far larger allocation is a fault.
extern "C" __attribute__((visibility("default"))) const char* __asan_default_options() {
  return "abort_on_error=1:max_allocation_size_mb=128:quarantine_size_mb=16";
}
extern "C" __attribute__((visibility("default"))) const char* __ubsan_default_options() {
  return "abort_on_error=1:print_stacktrace=1";
}

namespace ssmrt::fuzz {
namespace {

constexpr int kHangSeconds = 20;  // of processor time, so that a busy machine does not matter

std::string notes;

void report(int signal) {
  const std::string_view cause = signal == SIGPROF ? "\nHUNG: " : "\nFAILED: ";
  for (std::string_view text : {cause, std::string_view(notes)}) {
    if (write(STDERR_FILENO, text.data(), text.size()) < 0) break;
  }
  _exit(1);
}

}  // namespace

void note(const std::string& text) { notes += text + '\n'; }

void require(bool holds, const std::string& what) {
  if (holds) return;
  note(what);
  std::abort();
}

}  // namespace ssmrt::fuzz

int main(int count, char** arguments) {
  using namespace ssmrt::fuzz;
  const std::string target = count == 4 ? arguments[1] : "";
  if (target != "ops" && target != "cache") {
    std::fputs("usage: fuzz ops|cache FIRST_SEED CASES\n", stderr);
    return 2;
  }
  setenv("SSMRT_TUNING", "off", 1);
  std::signal(SIGABRT, report);
  std::signal(SIGPROF, report);

  const std::string level = ssmrt::cpu::simd_level();
  const uint64_t first = std::stoull(arguments[2]), cases = std::stoull(arguments[3]);
  std::map<std::string, uint64_t> endings;
  for (uint64_t seed = first; seed < first + cases; ++seed) {
    notes = "SSMRT_SIMD=" + level + " " + arguments[0] + " " + target + " " + std::to_string(seed) +
            " 1\n";
    const itimerval limit{{0, 0}, {kHangSeconds, 0}};
    setitimer(ITIMER_PROF, &limit, nullptr);
    Random random(seed);
    ++endings[target == "ops" ? fuzz_op(random) : fuzz_cache(random)];
  }
  std::printf("%s on %s from seed %s:", target.c_str(), level.c_str(), arguments[2]);
  for (const auto& [ending, times] : endings) {
    std::printf(" %s %s;", std::to_string(times).c_str(), ending.c_str());
  }
  std::puts(" no faults");
}
