// The functions of include/ssmrt.h, except ssmrt_model_load, which needs onnxruntime.
#include "capi/status.h"
#include "generation/context.h"

using ssmrt::InvalidArgument;
using ssmrt::required;
using ssmrt::status_of;
using ssmrt::generation::StatePools;

struct SsmrtContext {
  std::shared_ptr<ssmrt::generation::Context> context;
};

struct SsmrtBatch {
  explicit SsmrtBatch(const SsmrtContext& owner)
      : context(owner.context), batch(context->device()) {}
  ~SsmrtBatch() { context->drain(); }

  std::shared_ptr<ssmrt::generation::Context> context;
  ssmrt::generation::Batch batch;
};

struct SsmrtState {
  explicit SsmrtState(const SsmrtContext& owner)
      : context(owner.context), memory(context->device(), ssmrt::graph::Block::kDevice, "a state") {
    memory.reserve(context->slot_bytes());
  }

  std::shared_ptr<ssmrt::generation::Context> context;
  ssmrt::graph::Block memory;
  std::atomic<bool> is_saved{false};
};

namespace {

// Sets `*handle` to what `make` returns, or to NULL if that throws.
template <class Handle, class Make>
SsmrtStatus create(Handle** handle, const Make& make) {
  return status_of([&] {
    required(handle, "the result") = nullptr;
    *handle = make();
  });
}

SsmrtStatus copy_on_host(SsmrtContext* context, StatePools::Direction direction, int32_t kind,
                         const int32_t* indices, int64_t count, const void* const* copies,
                         int64_t bytes_each) {
  return status_of([&] {
    if (count < 0 || (count > 0 && !(indices && copies))) {
      throw InvalidArgument("indices and copies must hold count entries");
    }
    required(context, "context")
        .context->copy_on_host(direction, kind, indices, count, const_cast<void* const*>(copies),
                               bytes_each);
  });
}

}  // namespace

SsmrtStatus ssmrt_model_create(uint32_t api_version, SsmrtModel** model) {
  return create(model, [&] {
    if (api_version != SSMRT_API_VERSION) {
      throw ssmrt::Unsupported("the caller uses version " + std::to_string(api_version) +
                               " of the C API and this library has version " +
                               std::to_string(SSMRT_API_VERSION) + "; rebuild against its header");
    }
    return new SsmrtModel{ssmrt::generation::Model::create()};
  });
}

void ssmrt_model_release(SsmrtModel* model) { delete model; }

SsmrtStatus ssmrt_model_id(const SsmrtModel* model, const char** id) {
  return create(id, [&] { return required(model, "model").model->id().c_str(); });
}

SsmrtStatus ssmrt_model_info(const SsmrtModel* model, const SsmrtModelInfo** info) {
  return create(info, [&] { return &required(model, "model").model->signature().info; });
}

SsmrtStatus ssmrt_context_create(SsmrtModel* model, const SsmrtContextOptions* options,
                                 SsmrtContext** context) {
  return create(context, [&] {
    return new SsmrtContext{std::make_shared<ssmrt::generation::Context>(
        required(model, "model").model, required(options, "options"))};
  });
}

void ssmrt_context_release(SsmrtContext* context) { delete context; }

SsmrtStatus ssmrt_context_read(SsmrtContext* context, int32_t kind, const int32_t* indices,
                               int64_t count, void* const* copies, int64_t bytes_each) {
  return copy_on_host(context, StatePools::kOutOfPools, kind, indices, count, copies, bytes_each);
}

SsmrtStatus ssmrt_context_write(SsmrtContext* context, int32_t kind, const int32_t* indices,
                                int64_t count, const void* const* copies, int64_t bytes_each) {
  return copy_on_host(context, StatePools::kIntoPools, kind, indices, count, copies, bytes_each);
}

SsmrtStatus ssmrt_state_create(SsmrtContext* context, SsmrtState** state) {
  return create(state, [&] { return new SsmrtState(required(context, "context")); });
}

void ssmrt_state_release(SsmrtState* state) { delete state; }

SsmrtStatus ssmrt_state_save(SsmrtState* state, int32_t slot) {
  return status_of([&] {
    SsmrtState& own = required(state, "state");
    own.context->copy_on_device(StatePools::kOutOfPools, slot, own.memory.data());
    own.is_saved = true;
  });
}

SsmrtStatus ssmrt_state_restore(const SsmrtState* state, int32_t slot) {
  return status_of([&] {
    const SsmrtState& own = required(state, "state");
    if (!own.is_saved) throw InvalidArgument("the state is empty; save a slot into it first");
    own.context->copy_on_device(StatePools::kIntoPools, slot, own.memory.data());
  });
}

SsmrtStatus ssmrt_sample(const float* logits, int32_t token_count, int32_t position,
                         const SsmrtSampling* options, SsmrtSample* sample) {
  return status_of([&] {
    if (token_count < 1 || token_count > 1 << 30) {
      throw InvalidArgument("token_count must be from 1 to 2^30");
    }
    ssmrt::generation::SampleRequests requests(token_count);
    requests.reset(1);
    requests.add(required(options, "sampling"), 0, 0, position);
    int32_t next_id = 0;
    ssmrt::Sampling sampling{};
    sampling.count = 1;
    sampling.token_count = token_count;
    sampling.requests = requests.bytes().data();
    sampling.logits = &required(logits, "logits");
    std::vector<float> scratch(sampling.blocks() * ssmrt::kSampleBlock);
    sampling.scratch = scratch.data();
    sampling.next_ids = &next_id;
    sampling.samples = &required(sample, "sample");
    ssmrt::cpu::run(sampling, {nullptr, nullptr, 1});
  });
}

SsmrtStatus ssmrt_batch_create(SsmrtContext* context, SsmrtBatch** batch) {
  return create(batch, [&] { return new SsmrtBatch(required(context, "context")); });
}

void ssmrt_batch_release(SsmrtBatch* batch) { delete batch; }

SsmrtStatus ssmrt_batch_submit(SsmrtBatch* batch, const SsmrtSequence* sequences, int32_t count,
                               const char* const* outputs) {
  return status_of([&] {
    SsmrtBatch& own = required(batch, "batch");
    own.context->submit(own.batch, &required(sequences, "sequences"), count, outputs);
  });
}

SsmrtStatus ssmrt_batch_wait(SsmrtBatch* batch, const SsmrtSample** samples) {
  return create(samples, [&] {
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
