#include "capi/status.h"
#include "executor/report.h"
#include "generation/stepper.h"

using ssmrt::status_of;

struct SsmrtProgram : std::weak_ptr<ssmrt::graph::Executor> {
  std::shared_ptr<ssmrt::graph::Executor> executor() const {
    if (auto alive = lock()) return alive;
    throw ssmrt::InvalidArgument("the model has been closed");
  }
};

struct SsmrtStepper : ssmrt::graph::Stepper {
  using Stepper::Stepper;
};

SsmrtProgram* ssmrt_last_program(void) { return new SsmrtProgram{ssmrt::graph::last_executor()}; }

void ssmrt_release_program(SsmrtProgram* program) { delete program; }

SsmrtStatus ssmrt_is_ssd_pool(const SsmrtProgram* program, const char* name, int32_t* answer) {
  return status_of([&] {
    const auto executor = program->executor();
    const auto owners = ssmrt::graph::pool_owners(executor->compiled());
    *answer = false;
    for (size_t port = 0; port < owners.size(); ++port) {
      if (!owners[port] || executor->compiled().inputs[port].name != name) continue;
      *answer = owners[port]->is("SSDScan");
    }
  });
}

SsmrtStatus ssmrt_make_stepper(const SsmrtProgram* program, int64_t max_samples,
                               int64_t token_count, int32_t bf16_scans, SsmrtStepper** made) {
  return status_of(
      [&] { *made = new SsmrtStepper(program->executor(), max_samples, token_count, bf16_scans); });
}

void ssmrt_release_stepper(SsmrtStepper* stepper) { delete stepper; }

SsmrtStatus ssmrt_bind_pool(SsmrtStepper* stepper, const char* name, void* data, int64_t rows) {
  return status_of([&] { stepper->bind(name, data, rows); });
}

SsmrtStatus ssmrt_start_step(SsmrtStepper* stepper, int32_t turn, const int32_t* step,
                             const void* requests, int64_t request_bytes) {
  return status_of([&] {
    ssmrt::graph::note_run(stepper->start(turn, {step + 6, step[0], step[1], step[2], step[3],
                                                 step[4] != 0, requests, step[5], request_bytes}));
  });
}

SsmrtStatus ssmrt_finish_step(SsmrtStepper* stepper, int32_t turn) {
  return status_of([&] { stepper->finish(turn); });
}

const int32_t* ssmrt_step_tokens(const SsmrtStepper* stepper, int32_t turn) {
  return stepper->tokens(turn);
}

const void* ssmrt_step_logprobs(const SsmrtStepper* stepper, int32_t turn) {
  return stepper->logprobs(turn);
}

SsmrtStatus ssmrt_read_logits(SsmrtStepper* stepper, float* to, int64_t first_row, int64_t rows) {
  return status_of([&] { stepper->read_logits(to, first_row, rows); });
}

SsmrtStatus ssmrt_copy_on_device(SsmrtStepper* stepper, int64_t count, void* const* to,
                                 const void* const* from, const int64_t* bytes) {
  return status_of([&] { stepper->copy(count, to, from, bytes); });
}
