#include "registry.h"

#include <cstring>

#include "core/binder.h"
#include "cpu/kernels.h"
#include "cpu/timer.h"
#include "tune/tuner.h"
#if SSMRT_CUDA
#include "cuda/kernels.h"
#include "cuda/runtime/nvtx.h"
#include "cuda/runtime/timer.h"
#include "cuda/scan/backward/kernels.h"
#include "cuda/scan/replay/kernels.h"
#endif

namespace ssmrt {
namespace {

struct HostMemory final : DeviceMemory {
  void copy(void* to, const void* from, int64_t bytes) override { std::memcpy(to, from, bytes); }
  const int32_t* upload(const int32_t* indices, int64_t) override { return indices; }
};

// Tunes and runs the problem `part(op)`.
template <typename Op, typename Part, typename Launch>
void run_part(const Op& op, const Part& part, Call& call, DeviceMemory& memory, tune::Timer& timer,
              const Launch& launch) {
  const auto& problem = part(op);
  tune::Tuner tuner(Op::schema().type, [&] { return problem.bucket().text(); }, timer);
  if (tune::Tuner::tunes()) {
    const auto bind = [&](Call& scratch) -> tune::BoundProblem {
      Binder again(Op::schema(), scratch, memory);
      return [&launch, copy = part(Op::bind(again))](Chooser& chooser) { launch(copy, chooser); };
    };
    tuner.tune([&] { return tune::measure_candidates(Op::schema(), call, bind, timer); });
  }
  launch(problem, tuner);
}

// `launch(problem, chooser)` runs a validated op, or its replay, on the device.
template <typename Op, typename Launch>
void run(Call& call, DeviceMemory& memory, tune::Timer& timer, const Launch& launch) {
  Binder binder(Op::schema(), call, memory);
  const Op op = Op::bind(binder);
  if (!binder.has_work()) return;
  if constexpr (kHasRing<Op>) {
    if (const Ring* ring = call.ring()) {
      const auto on_ring = [ring](const Op& whole) { return Replay<Op>{whole, *ring}; };
      if (ring->count > 0) run_part(op, on_ring, call, memory, timer, launch);
      if (op.sequences.count == 0) return;
    }
  }
  run_part(op, [](const Op& whole) { return whole; }, call, memory, timer, launch);
}

// Asks the tuner the first time only.
template <typename Op>
class BoundOp final : Chooser {
 public:
  BoundOp(const char* type, const Op& op) : type_(type), op_(op) {}

  void operator()(const cpu::Context& context) {
    threads_ = context.threads;
    cpu::run(op_, {context.parallel_for, context.pool, context.threads, this});
  }

 private:
  size_t choose(const Offer* offers, size_t count) override {
    if (!chosen_) {
      cpu::Timer timer(threads_);
      chosen_ =
          tune::Tuner(type_, [this] { return op_.bucket().text(); }, timer).choose(offers, count);
    }
    return *chosen_;
  }

  const char* type_;
  Op op_;
  int threads_ = 1;
  std::optional<size_t> chosen_;
};

template <typename Op>
BoundKernel bind_call(Call& call, DeviceMemory& memory) {
  Binder binder(Op::schema(), call, memory);
  const Op op = Op::bind(binder);
  if (!binder.has_work()) return [](const cpu::Context&) {};
  BoundOp<Op> usual(Op::schema().type, op);
  if constexpr (kHasRing<Op>) {
    if (const Ring* ring = call.ring()) {
      return [usual, replay = BoundOp<Replay<Op>>(Op::schema().type, {op, *ring}),
              replays = ring->count > 0,
              prefills = op.sequences.count > 0](const cpu::Context& context) mutable {
        if (replays) replay(context);
        if (prefills) usual(context);
      };
    }
  }
  return usual;
}

template <typename Op>
RegisteredOp entry() {
  RegisteredOp registered{Op::schema(), nullptr, nullptr, bind_call<Op>};
  registered.run_on_cpu = [](Call& call, const cpu::Context& context) {
    HostMemory memory;
    cpu::Timer timer(context.threads);
    run<Op>(call, memory, timer, [&](const auto& problem, Chooser& chooser) {
      cpu::run(problem, {context.parallel_for, context.pool, context.threads, &chooser});
    });
  };
#if SSMRT_CUDA
  registered.run_on_cuda = [](Call& call, cuda::Context& context) {
    const cuda::NvtxRange range(Op::schema().type);
    cuda::Timer timer(context);
    run<Op>(call, context, timer, [&](const auto& problem, Chooser& chooser) {
      context.start(chooser);
      cuda::run(problem, context);
      // The next kernel would read that state before the replay has written it.
      if (call.ring() && call.ring()->precedes_prefill) context.overlaps = false;
    });
  };
#endif
  return registered;
}

template <typename Scan>
RegisteredOp backward_entry() {
  const auto run_on_cpu = [](Call& call, const cpu::Context& context) {
    HostMemory memory;
    Binder binder(Backward<Scan>::schema(), call, memory);
    cpu::run(Backward<Scan>::bind(binder), context);
  };
  RegisteredOp registered{Backward<Scan>::schema(), run_on_cpu, nullptr};
#if SSMRT_CUDA
  registered.run_on_cuda = [](Call& call, cuda::Context& context) {
    const cuda::NvtxRange range(Backward<Scan>::schema().type);
    Binder binder(Backward<Scan>::schema(), call, context);
    const auto op = Backward<Scan>::bind(binder);
    cuda::Timer timer(context);
    tune::Tuner tuner(
        Backward<Scan>::schema().type, [&op] { return op.scan.bucket().text(); }, timer);
    context.start(tuner);
    cuda::backward::run(op, {context, &tuner, dynamic_cast<ScratchAllocator&>(call)});
  };
#endif
  return registered;
}

}  // namespace

const std::vector<RegisteredOp>& registered_ops() {
#define SSMRT_ENTRY(Op, kernel) entry<Op>(),
  static const std::vector<RegisteredOp> kOps = {SSMRT_OPS(SSMRT_ENTRY)
                                                     SSMRT_DERIVED_OPS(SSMRT_ENTRY)};
#undef SSMRT_ENTRY
  return kOps;
}

const std::vector<RegisteredOp>& backward_ops() {
  static const std::vector<RegisteredOp> kOps = {backward_entry<SelectiveScan>(),
                                                 backward_entry<SsdScan>()};
  return kOps;
}

}  // namespace ssmrt
