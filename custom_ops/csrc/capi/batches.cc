// The C API for a caller that schedules steps itself.
#include "capi/context_handle.h"
#include "capi/status.h"

using namespace ssmrt;
using generation::StatePools;

struct SsmrtBatch {
  explicit SsmrtBatch(SsmrtContext& owner)
      : context(owner.for_batches()), batch(context->device()) {}
  ~SsmrtBatch() { context->drain(); }

  std::shared_ptr<generation::Context> context;
  generation::Batch batch;
};

struct SsmrtSnapshot {
  explicit SsmrtSnapshot(SsmrtContext& owner)
      : context(owner.for_batches()),
        memory(context->device(), graph::Block::kDevice, "a snapshot") {
    memory.reserve(context->slots().row_bytes());
  }
  ~SsmrtSnapshot() { context->drain(); }

  std::shared_ptr<generation::Context> context;
  graph::Block memory;
  std::atomic<bool> is_saved{false};
};

namespace {

SsmrtStatus copy_on_host(SsmrtContext* context, StatePools::Direction direction, int32_t kind,
                         const int32_t* indices, int64_t count, const void* const* copies,
                         int64_t bytes_each) {
  return status_of([&] {
    if (count < 0 || (count > 0 && !(indices && copies))) {
      throw InvalidArgument("indices and copies must hold count entries");
    }
    required(context, "context")
        .for_batches()
        ->copy_on_host(direction, kind, indices, count, const_cast<void* const*>(copies),
                       bytes_each);
  });
}

}  // namespace

SsmrtStatus ssmrt_batch_create(SsmrtContext* context, SsmrtBatch** batch) {
  return produce(batch, [&] { return new SsmrtBatch(required(context, "context")); });
}

void ssmrt_batch_release(SsmrtBatch* batch) { delete batch; }

SsmrtStatus ssmrt_batch_submit(SsmrtBatch* batch, const SsmrtChunk* chunks, int32_t count,
                               const char* const* outputs) {
  return status_of([&] {
    SsmrtBatch& own = required(batch, "batch");
    own.context->submit(own.batch, &required(chunks, "chunks"), count, outputs);
  });
}

SsmrtStatus ssmrt_batch_set_token_states(SsmrtBatch* batch, const float* states, int64_t count) {
  return status_of([&] {
    SsmrtBatch& own = required(batch, "batch");
    own.context->set_token_states(own.batch, &required(states, "states"), count);
  });
}

SsmrtStatus ssmrt_batch_sample(SsmrtBatch* batch, const SsmrtSampling* const* samplings,
                               int64_t count) {
  return status_of([&] {
    SsmrtBatch& own = required(batch, "batch");
    own.context->sample(own.batch, &required(samplings, "samplings"), count);
  });
}

SsmrtStatus ssmrt_batch_keep(SsmrtBatch* batch) {
  return status_of([&] {
    SsmrtBatch& own = required(batch, "batch");
    own.context->keep(own.batch);
  });
}

SsmrtStatus ssmrt_batch_wait(SsmrtBatch* batch, const SsmrtSample** samples) {
  return produce(samples, [&] {
    SsmrtBatch& own = required(batch, "batch");
    return own.context->wait(own.batch);
  });
}

SsmrtStatus ssmrt_batch_read(SsmrtBatch* batch, const char* output, int64_t first_row, int64_t rows,
                             void* to, int64_t bytes) {
  return status_of([&] {
    SsmrtBatch& own = required(batch, "batch");
    own.context->read(own.batch, &required(output, "output"), first_row, rows,
                      &required(static_cast<char*>(to), "to"), bytes);
  });
}

SsmrtStatus ssmrt_context_truncate(SsmrtContext* context, int32_t slot, int32_t length) {
  return status_of([&] { required(context, "context").for_batches()->truncate(slot, length); });
}

SsmrtStatus ssmrt_context_read(SsmrtContext* context, int32_t kind, const int32_t* indices,
                               int64_t count, void* const* copies, int64_t bytes_each) {
  return copy_on_host(context, StatePools::kOutOfPools, kind, indices, count, copies, bytes_each);
}

SsmrtStatus ssmrt_context_write(SsmrtContext* context, int32_t kind, const int32_t* indices,
                                int64_t count, const void* const* copies, int64_t bytes_each) {
  return copy_on_host(context, StatePools::kIntoPools, kind, indices, count, copies, bytes_each);
}

SsmrtStatus ssmrt_context_copy_pages(SsmrtContext* context, const int32_t* from, const int32_t* to,
                                     int64_t count) {
  return status_of([&] {
    if (count < 0 || (count > 0 && !(from && to))) {
      throw InvalidArgument("from and to must hold count entries");
    }
    required(context, "context").for_batches()->copy_pages(from, to, count);
  });
}

SsmrtStatus ssmrt_snapshot_create(SsmrtContext* context, SsmrtSnapshot** snapshot) {
  return produce(snapshot, [&] { return new SsmrtSnapshot(required(context, "context")); });
}

void ssmrt_snapshot_release(SsmrtSnapshot* snapshot) { delete snapshot; }

SsmrtStatus ssmrt_snapshot_save(SsmrtSnapshot* snapshot, int32_t slot) {
  return status_of([&] {
    SsmrtSnapshot& own = required(snapshot, "snapshot");
    own.context->copy_on_device(StatePools::kOutOfPools, slot, own.memory.data());
    own.is_saved = true;
  });
}

SsmrtStatus ssmrt_snapshot_restore(const SsmrtSnapshot* snapshot, int32_t slot) {
  return status_of([&] {
    const SsmrtSnapshot& own = required(snapshot, "snapshot");
    if (!own.is_saved) throw InvalidArgument("the snapshot is empty; save a slot into it first");
    own.context->copy_on_device(StatePools::kIntoPools, slot, own.memory.data());
  });
}
