#include "generation/step_loop.h"

#include <cmath>

namespace ssmrt::generation {
namespace {

// The most prompt tokens in a step, as in Python's engine.
constexpr int32_t kStepTokensOnCpu = 256, kStepTokensOnGpu = 4096;

// The jobs in a step, each with its chunk.
struct Step {
  std::vector<Job*> jobs;
  std::vector<SsmrtChunk> chunks;
  Batch* batch = nullptr;

  bool empty() const { return jobs.empty(); }
};

bool needs_token(const Job& job) { return job.reply && job.reply->tokens_left() > 0; }

bool needs_logits(const Job& job) {
  return needs_token(job) || (job.wants_logits && job.sequence->logits.empty());
}

// The tokens that must be computed now.
int32_t goal_of(const Job& job) { return job.sequence->length() - !needs_logits(job); }

class StepLoop {
 public:
  explicit StepLoop(std::vector<Job>& jobs)
      : jobs_(jobs), pool_(jobs[0].sequence->pool()), context_(*pool_.context) {}

  void run() {
    try {
      for (Job& job : jobs_) start(job);
      while (schedule()) {
        do {
          run_ahead();
          finish(current_);
          current_ = std::exchange(ahead_, {});
        } while (!current_.empty());
      }
    } catch (...) {
      // The state of a sequence in an unfinished step is unknown. Others give back spare pages.
      context_.drain();
      for (const Step* step : {&current_, &ahead_}) {
        for (Job* job : step->jobs) job->sequence->rewind(0);
      }
      for (Job& job : jobs_) job.sequence->rewind(job.sequence->computed);
      throw;
    }
  }

 private:
  void start(Job& job) {
    Sequence& sequence = *job.sequence;
    if (!needs_logits(job)) return;
    if (sequence.logits.empty()) return sequence.rewind(sequence.length() - 1);
    job.reply->take(sample_on_host(sequence.logits.data(), static_cast<int32_t>(token_count()),
                                   sequence.length(), *job.reply->sampling()));
  }

  // Submits the next step, and returns false if none is needed. Decoding does not wait for prompts.
  bool schedule() {
    int32_t budget = is_on_gpu() ? kStepTokensOnGpu : kStepTokensOnCpu;
    Step step;
    for (Job& job : jobs_) {
      Sequence& sequence = *job.sequence;
      const int32_t pending = goal_of(job) - sequence.computed;
      const int32_t length = pending == 1 ? 1 : std::min(pending, budget);
      if (length < 1) continue;
      if (pending > 1) budget -= length;
      sequence.reserve(goal_of(job));  // for all of a prompt, so that one too long fails at once
      add(step, job, &sequence.tokens()[sequence.computed], length, sequence.computed,
          length == pending && needs_logits(job));
    }
    if (step.empty()) return false;
    submit(current_ = std::move(step));
    return true;
  }

  // While every job decodes, a GPU gets the next step before the host has this one's tokens. If one
  // of those ends a reply, that sequence has read its last token too, and keeps the logits instead.
  void run_ahead() {
    if (!is_on_gpu()) return;
    const auto has_more = [](const Job& job) { return goal_of(job) > job.sequence->computed; };
    if (std::any_of(jobs_.begin(), jobs_.end(), has_more)) return;
    Step step;
    for (int32_t at = 0; at < count_of(current_); ++at) {
      Job& job = *current_.jobs[at];
      if (!current_.chunks[at].sampling || !needs_token(job) || !job.reply->may_run_ahead()) return;
      if (job.reply->tokens_left() == 1) continue;
      if (!job.sequence->try_reserve(job.sequence->length() + 1)) return;
      add(step, job, nullptr, 1, job.sequence->length(), true).previous = at;
    }
    if (!step.empty()) submit(ahead_ = std::move(step));
  }

  SsmrtChunk& add(Step& step, Job& job, const int32_t* tokens, int32_t length, int32_t past_length,
                  bool has_logits) {
    const std::vector<int32_t>& pages = job.sequence->pages();
    step.jobs.push_back(&job);
    return step.chunks.emplace_back(
        SsmrtChunk{tokens, length, 0, past_length, job.sequence->slot(), pages.data(),
                   static_cast<int32_t>(pages.size()), has_logits,
                   has_logits && job.reply ? job.reply->sampling() : nullptr, 0});
  }

  void submit(Step& step) {
    constexpr const char* kLogits[] = {"logits", nullptr};
    step.batch = &pool_.batches[steps_++ % pool_.batches.size()];
    context_.submit(*step.batch, step.chunks.data(), count_of(step), kLogits);
    for (size_t at = 0; at < step.jobs.size(); ++at) {
      step.jobs[at]->sequence->computed = step.chunks[at].past_length + step.chunks[at].length;
    }
  }

  void finish(const Step& step) {
    const SsmrtSample* const samples = context_.wait(*step.batch);
    for (int32_t at = 0, row = 0; at < count_of(step); ++at) {
      if (step.chunks[at].output_rows == 0) continue;
      Job& job = *step.jobs[at];
      needs_token(job) ? job.reply->take(samples[at]) : keep_logits(step, row, job);
      ++row;
    }
  }

  void keep_logits(const Step& step, int32_t row, Job& job) {
    std::vector<float> logits(context_.signature().info.vocabulary);
    context_.read(*step.batch, "logits", row, 1, logits.data(), logits.size() * sizeof(float));
    logits.resize(token_count());
    if (std::all_of(logits.begin(), logits.end(), [](float each) { return std::isfinite(each); })) {
      job.sequence->logits = std::move(logits);
    } else if (job.wants_logits) {
      throw logits_not_finite();
    }
  }

  static int32_t count_of(const Step& step) { return static_cast<int32_t>(step.jobs.size()); }
  bool is_on_gpu() const { return !context_.device().is_in_host_memory(); }
  int64_t token_count() const { return context_.signature().info.token_count; }

  std::vector<Job>& jobs_;
  SequencePool& pool_;
  Context& context_;
  Step current_, ahead_;
  size_t steps_ = 0;
};

}  // namespace

void run_jobs(std::vector<Job>& jobs) { StepLoop(jobs).run(); }

}  // namespace ssmrt::generation
