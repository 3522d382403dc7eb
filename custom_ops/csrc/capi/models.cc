// The C API's models, contexts and sampling. embed/ has ssmrt_model_open, which needs onnxruntime.
#include "capi/context_handle.h"
#include "capi/status.h"

using namespace ssmrt;

const char* ssmrt_version(void) { return SSMRT_VERSION; }

SsmrtStatus ssmrt_model_create(uint32_t api_version, SsmrtModel** model) {
  return produce(model, [&] {
    require_api_version(api_version);
    return new SsmrtModel{generation::Model::create()};
  });
}

void ssmrt_model_release(SsmrtModel* model) { delete model; }

SsmrtStatus ssmrt_model_id(const SsmrtModel* model, const char** id) {
  return produce(id, [&] { return required(model, "model").model->id().c_str(); });
}

SsmrtStatus ssmrt_model_info(const SsmrtModel* model, const SsmrtModelInfo** info) {
  return produce(info, [&] { return &required(model, "model").model->signature().info; });
}

SsmrtStatus ssmrt_model_metadata(const SsmrtModel* model, const char* key, const char** value) {
  return produce(
      value, [&] { return find_entry(required(model, "model").model->signature().metadata, key); });
}

SsmrtStatus ssmrt_context_create(SsmrtModel* model, const SsmrtContextOptions* options,
                                 SsmrtContext** context) {
  return produce(context, [&] {
    return new SsmrtContext(std::make_shared<generation::Context>(
        required(model, "model").model, options ? *options : SsmrtContextOptions{}));
  });
}

void ssmrt_context_release(SsmrtContext* context) { delete context; }

SsmrtStatus ssmrt_sample(const float* logits, int32_t token_count, int32_t position,
                         const SsmrtSampling* sampling, SsmrtSample* sample) {
  return status_of([&] {
    if (token_count < 1 || token_count > 1 << 30) {
      throw InvalidArgument("token_count must be from 1 to 2^30");
    }
    required(sample, "sample") = generation::sample_on_host(
        &required(logits, "logits"), token_count, position, required(sampling, "sampling"));
  });
}
