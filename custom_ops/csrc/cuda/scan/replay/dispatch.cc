// The candidates of the scans on a ring.
#include "cuda/scan/replay/kernels.h"

namespace ssmrt::cuda {
namespace {

template <class Op>
constexpr Candidate<Replay<Op>, Context> kCandidates[] = {
    {"replay_step", replay::run_step, replay::step_declines},
    {"replay", replay::run_tokens},
};

constexpr Candidate<Replay<SelectiveScan>, Context> kSelectiveCandidates[] = {
    {"replay", replay::run_tokens},
};

}  // namespace

void run(const Replay<GatedDeltaRule>& problem, const Context& context) {
  run_best(kCandidates<GatedDeltaRule>, problem, context);
}

void run(const Replay<Mamba3Scan>& problem, const Context& context) {
  run_best(kCandidates<Mamba3Scan>, problem, context);
}

void run(const Replay<SelectiveScan>& problem, const Context& context) {
  run_best(kSelectiveCandidates, problem, context);
}

void run(const Replay<SsdScan>& problem, const Context& context) {
  run_best(kCandidates<SsdScan>, problem, context);
}

}  // namespace ssmrt::cuda
