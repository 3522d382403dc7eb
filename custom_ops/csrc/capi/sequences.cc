// The C API's sequences, and generation on them.
#include <set>

#include "capi/context_handle.h"
#include "capi/status.h"
#include "generation/saved_state.h"
#include "generation/step_loop.h"

using namespace ssmrt;
using generation::Job;
using generation::Sequence;
using generation::SequencePool;

struct SsmrtSequence {
  std::shared_ptr<Sequence> sequence;
};

namespace {

// A sequence under its pool's lock. It stays alive even if a callback releases its handle.
class Locked {
 public:
  explicit Locked(const SsmrtSequence* handle)
      : sequence_(required(handle, "sequence").sequence), lock_(sequence_->pool()) {}

  Sequence& operator*() const { return *sequence_; }
  Sequence* operator->() const { return sequence_.get(); }

 private:
  const std::shared_ptr<Sequence> sequence_;
  const SequencePool::Lock lock_;
};

// The sequences of one call, in the same way.
class LockedGroup {
 public:
  template <class HandleAt>
  LockedGroup(int32_t count, const HandleAt& handle_at)
      : first_(count < 1 ? refuse_count() : handle_at(0)) {
    std::set<const Sequence*> seen;
    for (int32_t at = 0; at < count; ++at) {
      const auto& sequence = all_.emplace_back(required(handle_at(at), "sequence").sequence);
      const auto require = [&](bool holds, const char* complaint) {
        if (!holds) throw InvalidArgument("sequence " + std::to_string(at) + complaint);
      };
      require(&sequence->pool() == &first_->pool(), " belongs to another context than the first");
      require(seen.insert(sequence.get()).second, " is given twice; fork it");
      require(sequence->length() > 0, " is empty; append at least one token");
      jobs.push_back({sequence.get()});
    }
  }

  std::vector<Job> jobs;

 private:
  static SsmrtSequence* refuse_count() { throw InvalidArgument("count must be at least 1"); }

  const Locked first_;
  std::vector<std::shared_ptr<Sequence>> all_;
};

template <class Fill>
SsmrtSequence* new_sequence(SsmrtContext* context, const Fill& fill) {
  const auto pool = required(context, "context").for_sequences();
  const SequencePool::Lock lock(*pool);
  const auto sequence = std::make_shared<Sequence>(pool);
  fill(*sequence);
  return new SsmrtSequence{sequence};
}

}  // namespace

SsmrtStatus ssmrt_sequence_create(SsmrtContext* context, SsmrtSequence** sequence) {
  return produce(sequence, [&] { return new_sequence(context, [](Sequence&) {}); });
}

SsmrtStatus ssmrt_sequence_fork(const SsmrtSequence* sequence, SsmrtSequence** fork) {
  return produce(fork, [&] { return new SsmrtSequence{Locked(sequence)->fork()}; });
}

void ssmrt_sequence_release(SsmrtSequence* sequence) { delete sequence; }

SsmrtStatus ssmrt_sequence_append(SsmrtSequence* sequence, const int32_t* tokens, int32_t count) {
  return status_of([&] { Locked(sequence)->append(tokens, count); });
}

SsmrtStatus ssmrt_sequence_truncate(SsmrtSequence* sequence, int32_t length) {
  return status_of([&] { Locked(sequence)->truncate(length); });
}

SsmrtStatus ssmrt_sequence_tokens(const SsmrtSequence* sequence, const int32_t** tokens,
                                  int32_t* count) {
  return produce(tokens, [&] {
    const Sequence& own = *required(sequence, "sequence").sequence;
    const auto lock = own.pool().lock_to_read();
    required(count, "count") = own.length();
    return own.tokens().data();
  });
}

SsmrtStatus ssmrt_sequence_save(SsmrtSequence* sequence, const char* path) {
  return status_of([&] {
    const auto file = path_from(path);
    save_state(*Locked(sequence), [&](const auto& parts) { files::replace(file, parts); });
  });
}

SsmrtStatus ssmrt_sequence_load(SsmrtContext* context, const char* path, SsmrtSequence** sequence) {
  return produce(sequence, [&] {
    const files::Contents file = files::read_state_file(path_from(path));
    return new_sequence(context, [&](Sequence& own) { load_state(own, file.view(), path); });
  });
}

SsmrtStatus ssmrt_sequence_write(SsmrtSequence* sequence,
                                 int32_t (*write)(void*, const void*, int64_t), void* user) {
  return status_of([&] {
    required(write, "write");
    save_state(*Locked(sequence), [&](const std::vector<std::string_view>& parts) {
      for (const std::string_view part : parts) {
        if (write(user, part.data(), part.size())) throw FileError("the caller's `write` failed");
      }
    });
  });
}

SsmrtStatus ssmrt_sequence_read(SsmrtContext* context, const void* data, int64_t bytes,
                                SsmrtSequence** sequence) {
  return produce(sequence, [&] {
    if (bytes < 0) throw InvalidArgument("bytes must not be negative");
    const std::string_view file(&required(static_cast<const char*>(data), "data"), bytes);
    return new_sequence(context, [&](Sequence& own) { load_state(own, file, "the data"); });
  });
}

SsmrtStatus ssmrt_request_init(SsmrtRequest* request, SsmrtSequence* sequence) {
  return status_of([&] {
    required(request, "request") = default_request(*Locked(sequence));
    request->sequence = sequence;
  });
}

SsmrtStatus ssmrt_generate(SsmrtRequest* requests, int32_t count) {
  return status_of([&] {
    required(requests, "requests");
    for (int32_t at = 0; at < count; ++at) requests[at].generated = requests[at].finish_reason = 0;
    LockedGroup group(count, [&](int32_t at) { return requests[at].sequence; });
    for (Job& job : group.jobs) job.reply.emplace(*requests++, *job.sequence);
    run_jobs(group.jobs);
  });
}

SsmrtStatus ssmrt_logits(SsmrtSequence* const* sequences, int32_t count, float* logits,
                         int64_t logit_count) {
  return status_of([&] {
    required(sequences, "sequences");
    required(logits, "logits");
    LockedGroup group(count, [&](int32_t at) { return sequences[at]; });
    const int64_t needed = count * group.jobs[0].sequence->context().signature().info.token_count;
    if (logit_count != needed) {
      throw InvalidArgument("these sequences have " + std::to_string(needed) + " logits, not " +
                            std::to_string(logit_count));
    }
    for (Job& job : group.jobs) job.wants_logits = true;
    run_jobs(group.jobs);
    for (const Job& job : group.jobs) {
      logits = std::copy(job.sequence->logits.begin(), job.sequence->logits.end(), logits);
    }
  });
}
