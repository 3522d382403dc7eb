// The functions of the C API that need onnxruntime: opening a model, and modules and their streams.
#include <mutex>

#include "capi/status.h"
#include "embed/onnxruntime_library.h"
#include "embed/sessions.h"
#include "embed/stream.h"

using namespace ssmrt;
using embed::Feeds;
using embed::Module;
using embed::Outputs;

struct SsmrtModule {
  std::shared_ptr<const Module> module;
};

struct SsmrtStream {
  std::shared_ptr<const Module> module;
  std::unique_ptr<embed::Stream> stream;
  mutable std::mutex mutex{};
};

namespace {

std::unique_ptr<embed::Stream> make_stream(const Module& module, int64_t batch) {
  if (batch < 1) throw InvalidArgument("batch must be at least 1");
  if (!module.token_count) return make_signal_stream(module, batch);
  if (batch > 1) throw InvalidArgument("a language model's stream has a batch of 1");
  return make_token_stream(module);
}

// Where the graph does not name the batch, it is the first axis of the first input.
int64_t batch_of(const Module& module, const Feeds& feeds) {
  if (module.token_count) return 1;
  const int64_t stated = std::max(module.check_sizes(feeds), module.states[0].past.shape[0]);
  if (stated >= 0) return stated;
  if (feeds.values.empty()) return 1;
  const auto shape = Ort::ConstValue(feeds.values[0]).GetTensorTypeAndShapeInfo().GetShape();
  return shape.empty() ? 1 : shape[0];
}

void run_whole(const Module& module, Feeds feeds, Outputs& outputs) {
  if (!module.states.empty()) {
    return make_stream(module, batch_of(module, feeds))->flush(&feeds, outputs);
  }
  module.check_sizes(feeds);
  std::vector<const char*> names;
  for (const embed::Port& port : module.outputs) names.push_back(port.name.c_str());
  std::vector<Ort::Value> values = module.run(feeds, names, {});
  for (size_t at = 0; at < values.size(); ++at) outputs.add(names[at], std::move(values[at]));
}

template <class Fill>
SsmrtStatus produce_outputs(const SsmrtOutputs** result, const Fill& fill) {
  return produce(result, [&] {
    auto outputs = std::make_unique<Outputs>();
    fill(*outputs);
    return outputs.release();
  });
}

}  // namespace

SsmrtStatus ssmrt_use_onnxruntime(const OrtApiBase* onnxruntime) {
  return status_of([&] { embed::use_onnxruntime(required(onnxruntime, "onnxruntime")); });
}

SsmrtStatus ssmrt_model_open(uint32_t api_version, const char* path, const char* device,
                             SsmrtModel** model) {
  return produce(model, [&] {
    require_api_version(api_version);
    return new SsmrtModel{embed::open_language_model(path_from(path), &required(device, "device"))};
  });
}

SsmrtStatus ssmrt_module_open(uint32_t api_version, const char* path, const char* device,
                              int32_t threads, SsmrtModule** module) {
  return produce(module, [&] {
    require_api_version(api_version);
    return new SsmrtModule{
        embed::open_module(path_from(path), &required(device, "device"), threads)};
  });
}

SsmrtStatus ssmrt_module_from_session(uint32_t api_version, const OrtApiBase* onnxruntime,
                                      OrtSession* session, SsmrtModule** module) {
  return produce(module, [&] {
    require_api_version(api_version);
    if (!session) throw InvalidArgument("session must not be NULL");
    embed::use_onnxruntime(required(onnxruntime, "onnxruntime"));
    return new SsmrtModule{std::make_shared<Module>(session, nullptr, false)};
  });
}

void ssmrt_module_release(SsmrtModule* module) { delete module; }

SsmrtStatus ssmrt_module_info(const SsmrtModule* module, const SsmrtModuleInfo** info) {
  return produce(info, [&] { return &required(module, "module").module->info; });
}

SsmrtStatus ssmrt_module_metadata(const SsmrtModule* module, const char* key, const char** value) {
  return produce(value,
                 [&] { return find_entry(required(module, "module").module->metadata, key); });
}

SsmrtStatus ssmrt_module_run(const SsmrtModule* module, const SsmrtTensor* inputs, int32_t count,
                             const SsmrtOutputs** outputs) {
  return produce_outputs(outputs, [&](Outputs& results) {
    const Module& own = *required(module, "module").module;
    run_whole(own, Feeds(own.inputs, inputs, count), results);
  });
}

void ssmrt_outputs_release(const SsmrtOutputs* outputs) {
  delete static_cast<const Outputs*>(outputs);
}

SsmrtStatus ssmrt_stream_create(const SsmrtModule* module, int64_t batch, SsmrtStream** stream) {
  return produce(stream, [&] {
    const auto& own = required(module, "module").module;
    return new SsmrtStream{own, make_stream(*own, batch)};
  });
}

SsmrtStatus ssmrt_stream_fork(const SsmrtStream* stream, SsmrtStream** fork) {
  return produce(fork, [&] {
    const std::lock_guard<std::mutex> lock(required(stream, "stream").mutex);
    return new SsmrtStream{stream->module, stream->stream->fork()};
  });
}

void ssmrt_stream_release(SsmrtStream* stream) { delete stream; }

SsmrtStatus ssmrt_stream_feed(SsmrtStream* stream, const SsmrtTensor* inputs, int32_t count,
                              const SsmrtOutputs** outputs) {
  return produce_outputs(outputs, [&](Outputs& results) {
    const std::lock_guard<std::mutex> lock(required(stream, "stream").mutex);
    stream->stream->feed(Feeds(stream->module->inputs, inputs, count), results);
  });
}

SsmrtStatus ssmrt_stream_flush(SsmrtStream* stream, const SsmrtTensor* inputs, int32_t count,
                               const SsmrtOutputs** outputs) {
  return produce_outputs(outputs, [&](Outputs& results) {
    const std::lock_guard<std::mutex> lock(required(stream, "stream").mutex);
    if (count == 0) return stream->stream->flush(nullptr, results);
    Feeds piece(stream->module->inputs, inputs, count);
    stream->stream->flush(&piece, results);
  });
}

SsmrtStatus ssmrt_stream_reset(SsmrtStream* stream) {
  return status_of([&] {
    const std::lock_guard<std::mutex> lock(required(stream, "stream").mutex);
    stream->stream->reset();
  });
}
