// ssmrt in C++17: the handles of ssmrt.h as objects, and its statuses as exceptions.
//
// Copies of a Model, a Context or a Module share it. A copy of a Sequence or a Stream is a fork.
// Where onnxruntime's headers are found, both can also run on an Ort::Session of your own, which
// must outlive them.
#pragma once

#include <cstring>
#include <exception>
#include <functional>
#include <memory>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "ssmrt.h"

#if __has_include(<onnxruntime_cxx_api.h>)
#include <onnxruntime_cxx_api.h>
#define SSMRT_HAS_ONNXRUNTIME
extern "C" OrtStatus* ORT_API_CALL RegisterCustomOps(OrtSessionOptions*, const OrtApiBase*);
#endif

namespace ssmrt {

// The call was refused, and has changed nothing.
struct Refused : std::invalid_argument {
  Refused(SsmrtStatus why, const char* message) : invalid_argument(message), status(why) {}
  SsmrtStatus status;
};

// A file, the memory or the device failed.
struct Failure : std::runtime_error {
  Failure(SsmrtStatus why, const char* message) : runtime_error(message), status(why) {}
  SsmrtStatus status;
};

namespace detail {

inline void check(SsmrtStatus status) {
  if (status == SSMRT_OK) return;
  if (status == SSMRT_INVALID_ARGUMENT || status == SSMRT_UNSUPPORTED ||
      status == SSMRT_OUT_OF_RANGE) {
    throw Refused(status, ssmrt_last_error());
  }
  throw Failure(status, ssmrt_last_error());
}

// The result of a function of the C API, which is its last parameter.
template <class Result, class Function, class... Arguments>
Result* get(Function function, Arguments... arguments) {
  Result* result = nullptr;
  check(function(arguments..., &result));
  return result;
}

// A handle whose copies are forks.
template <class Handle, SsmrtStatus (*kFork)(const Handle*, Handle**), void (*kRelease)(Handle*)>
class Forking {
 public:
  explicit Forking(Handle* handle = nullptr) : handle_(handle) {}
  Forking(const Forking& other) : handle_(other ? get<Handle>(kFork, other.handle_) : nullptr) {}
  Forking(Forking&& other) noexcept : handle_(std::exchange(other.handle_, nullptr)) {}
  Forking& operator=(const Forking& other) { return *this = Forking(other); }
  Forking& operator=(Forking&& other) noexcept {
    std::swap(handle_, other.handle_);
    return *this;
  }
  ~Forking() { kRelease(handle_); }

  operator Handle*() const { return handle_; }

 private:
  Handle* handle_;
};

template <class Items>
int32_t count_of(const Items& items) {
  if (items.size() > INT32_MAX) throw Refused(SSMRT_OUT_OF_RANGE, "there are over 2^31 items");
  return static_cast<int32_t>(items.size());
}

}  // namespace detail

// ---- Modules

// A view of the caller's memory.
class Tensor {
 public:
  template <class T>
  Tensor(const std::vector<T>& values, std::vector<int64_t> shape)
      : Tensor(values.data(), values.size() * sizeof(T), type_of(values.data()), std::move(shape)) {
  }
  Tensor(const void* data, size_t bytes, int32_t element_type, std::vector<int64_t> shape)
      : data_(data),
        bytes_(static_cast<int64_t>(bytes)),
        type_(element_type),
        shape_(std::move(shape)) {}

  // Without a name, it is the model's input at the same position.
  Tensor named(std::string name) const {
    Tensor copy = *this;
    copy.name_ = std::move(name);
    return copy;
  }

  // It points into this object.
  operator SsmrtTensor() const {
    return {name_.empty() ? nullptr : name_.c_str(),
            data_,
            bytes_,
            shape_.data(),
            detail::count_of(shape_),
            type_,
            nullptr};
  }

 private:
  static int32_t type_of(const float*) { return SSMRT_FLOAT32; }
  static int32_t type_of(const double*) { return SSMRT_FLOAT64; }
  static int32_t type_of(const uint8_t*) { return SSMRT_UINT8; }
  static int32_t type_of(const int16_t*) { return SSMRT_INT16; }
  static int32_t type_of(const int32_t*) { return SSMRT_INT32; }
  static int32_t type_of(const int64_t*) { return SSMRT_INT64; }

  std::string name_;
  const void* data_;
  int64_t bytes_;
  int32_t type_;
  std::vector<int64_t> shape_;
};

using Inputs = std::vector<Tensor>;

class Outputs {
 public:
  explicit Outputs(const SsmrtOutputs* outputs) : outputs_(outputs, ssmrt_outputs_release) {}

  size_t size() const { return static_cast<size_t>(outputs_->count); }
  const SsmrtTensor* begin() const { return outputs_->tensors; }
  const SsmrtTensor* end() const { return begin() + size(); }
  const SsmrtTensor& operator[](size_t index) const {
    if (index >= size()) throw Refused(SSMRT_INVALID_ARGUMENT, "there is no such output");
    return begin()[index];
  }

  // A copy of the values of an fp32 output.
  std::vector<float> floats(size_t index = 0) const {
    const SsmrtTensor& tensor = (*this)[index];
    if (tensor.element_type != SSMRT_FLOAT32) {
      throw Refused(SSMRT_INVALID_ARGUMENT, "this output is not float32");
    }
    const auto* first = static_cast<const float*>(tensor.data);
    return {first, first + tensor.bytes / 4};
  }

 private:
  std::shared_ptr<const SsmrtOutputs> outputs_;
};

namespace detail {

template <class Function, class Handle>
Outputs run(Function function, Handle* handle, const Inputs& inputs) {
  const std::vector<SsmrtTensor> tensors(inputs.begin(), inputs.end());
  return Outputs(get<const SsmrtOutputs>(function, handle, tensors.data(), count_of(tensors)));
}

}  // namespace detail

class Module {
 public:
  explicit Module(const std::string& path, const std::string& device = "cpu", int32_t threads = 0)
      : handle_(detail::get<SsmrtModule>(ssmrt_module_open, SSMRT_API_VERSION, path.c_str(),
                                         device.c_str(), threads),
                ssmrt_module_release) {}
#ifdef SSMRT_HAS_ONNXRUNTIME
  explicit Module(Ort::Session& session)
      : handle_(detail::get<SsmrtModule>(ssmrt_module_from_session, SSMRT_API_VERSION,
                                         OrtGetApiBase(), static_cast<OrtSession*>(session)),
                ssmrt_module_release) {}
#endif

  const SsmrtModuleInfo& info() const {
    return *detail::get<const SsmrtModuleInfo>(ssmrt_module_info, handle());
  }
  // Null if there is no such entry.
  const char* metadata(const char* key) const {
    return detail::get<const char>(ssmrt_module_metadata, handle(), key);
  }
  bool is_language_model() const { return metadata("ssmrt.language_model") != nullptr; }

  Outputs run(const Inputs& inputs) const {
    return detail::run(ssmrt_module_run, handle(), inputs);
  }

  SsmrtModule* handle() const { return handle_.get(); }

 private:
  std::shared_ptr<SsmrtModule> handle_;
};

// A signal, in pieces, through a module that was exported with `stream=True`.
class Stream {
 public:
  explicit Stream(const Module& module, int64_t batch = 1)
      : handle_(detail::get<SsmrtStream>(ssmrt_stream_create, module.handle(), batch)),
        input_count_(static_cast<size_t>(module.info().input_count)) {
    if (module.is_language_model()) {
      throw Refused(SSMRT_INVALID_ARGUMENT, "this is a language model; use ssmrt::Sequence");
    }
  }

  // The output steps that this piece makes final. A piece that fails leaves the stream as it was.
  Outputs feed(const Inputs& piece) { return detail::run(ssmrt_stream_feed, handle(), piece); }
  // Ends the signal, after a last piece if there is one, and gives the steps that were held back.
  Outputs flush(const Inputs& piece = {}) {
    return detail::run(ssmrt_stream_flush, handle(), piece);
  }
  void reset() { detail::check(ssmrt_stream_reset(handle_)); }

  SsmrtStream* handle() const { return handle_; }

#ifdef SSMRT_HAS_ONNXRUNTIME
  explicit Stream(Ort::Session& session, int64_t batch = 1) : Stream(Module(session), batch) {}

  // The same on onnxruntime's tensors. What onnxruntime refuses throws Ort::Exception.
  std::vector<Ort::Value> feed(const Ort::Value& input) { return feed(&input, 1); }
  std::vector<Ort::Value> feed(const Ort::Value* inputs, size_t count) {
    std::vector<SsmrtTensor> piece(count);
    for (size_t at = 0; at < count; ++at) piece[at].value = inputs[at];
    const SsmrtOutputs* results = nullptr;
    const auto status = ssmrt_stream_feed(handle_, piece.data(), detail::count_of(piece), &results);
    if (status != SSMRT_OK && status != SSMRT_OUT_OF_RANGE && count == input_count_) {
      throw Ort::Exception(ssmrt_last_error(),
                           status == SSMRT_INVALID_ARGUMENT ? ORT_INVALID_ARGUMENT : ORT_FAIL);
    }
    detail::check(status);
    std::vector<Ort::Value> values;
    for (const SsmrtTensor& output : Outputs(results)) {
      Ort::Value& copy = values.emplace_back(Ort::Value::CreateTensor(
          Ort::AllocatorWithDefaultOptions(), output.shape, static_cast<size_t>(output.rank),
          static_cast<ONNXTensorElementDataType>(output.element_type)));
      if (output.bytes == 0) continue;
      std::memcpy(copy.GetTensorMutableRawData(), output.data, static_cast<size_t>(output.bytes));
    }
    return values;
  }
#endif

 private:
  detail::Forking<SsmrtStream, ssmrt_stream_fork, ssmrt_stream_release> handle_;
  [[maybe_unused]] size_t input_count_;
};

// ---- Language models

class Model {
 public:
  explicit Model(const std::string& path, const std::string& device = "cpu")
      : handle_(detail::get<SsmrtModel>(ssmrt_model_open, SSMRT_API_VERSION, path.c_str(),
                                        device.c_str()),
                ssmrt_model_release) {}

  const SsmrtModelInfo& info() const {
    return *detail::get<const SsmrtModelInfo>(ssmrt_model_info, handle());
  }
  // Null if there is no such entry.
  const char* metadata(const char* key) const {
    return detail::get<const char>(ssmrt_model_metadata, handle(), key);
  }

  SsmrtModel* handle() const { return handle_.get(); }

 private:
  std::shared_ptr<SsmrtModel> handle_;
};

class Context {
 public:
  explicit Context(const Model& model, const SsmrtContextOptions& options = {})
      : model_(model),
        handle_(detail::get<SsmrtContext>(ssmrt_context_create, model.handle(), &options),
                ssmrt_context_release) {}

  const Model& model() const { return model_; }
  SsmrtContext* handle() const { return handle_.get(); }

 private:
  Model model_;
  std::shared_ptr<SsmrtContext> handle_;
};

// One sequence of tokens through a language model.
class Sequence {
 public:
  explicit Sequence(const Context& context)
      : Sequence(context, detail::get<SsmrtSequence>(ssmrt_sequence_create, context.handle())) {}
  static Sequence load(const Context& context, const std::string& path) {
    return {context,
            detail::get<SsmrtSequence>(ssmrt_sequence_load, context.handle(), path.c_str())};
  }

#ifdef SSMRT_HAS_ONNXRUNTIME
  // It runs node by node with its state on the host, and has only feed, reset and length. After an
  // Ort::Exception it is empty.
  explicit Sequence(Ort::Session& session)
      : fail_([] { throw Ort::Exception(ssmrt_last_error(), ORT_FAIL); }) {
    const Module module(session);
    if (!module.is_language_model()) {
      throw Refused(SSMRT_INVALID_ARGUMENT, "this is not a language model; use ssmrt::Stream");
    }
    stream_ = decltype(stream_)(detail::get<SsmrtStream>(ssmrt_stream_create, module.handle(), 1));
  }
#endif

  void append(const std::vector<int32_t>& tokens) {
    detail::check(ssmrt_sequence_append(handle(), tokens.data(), detail::count_of(tokens)));
  }

  // Appends the tokens, and returns the logits of the next one. A failure appends none.
  std::vector<float> feed(const std::vector<int64_t>& tokens) {
    if (stream_) return feed_stream(tokens);
    std::vector<int32_t> narrow;
    for (const int64_t token : tokens) {
      if (narrow.emplace_back(static_cast<int32_t>(token)) == token) continue;
      throw Refused(SSMRT_INVALID_ARGUMENT, "a token is outside the vocabulary");
    }
    std::vector<float> logits(token_count_);
    SsmrtSequence* const own = handle();
    const int32_t before = token_span().second;
    append(narrow);
    const SsmrtStatus status = ssmrt_logits(&own, 1, logits.data(), detail::count_of(logits));
    if (status != SSMRT_OK) ssmrt_sequence_truncate(own, before);
    detail::check(status);
    return logits;
  }

  // The model's own settings, to change and give to `generate`.
  SsmrtRequest request() const {
    SsmrtRequest request;
    detail::check(ssmrt_request_init(&request, handle()));
    return request;
  }

  // Appends a reply and returns it. `on_token` sees each token, and returns whether to go on.
  std::vector<int32_t> generate(SsmrtRequest request,
                                const std::function<bool(const SsmrtSample&)>& on_token = {}) {
    struct Listener {
      const std::function<bool(const SsmrtSample&)>& on_token;
      std::vector<int32_t> reply;
      std::exception_ptr thrown;
    } listener{on_token, {}, nullptr};
    request.sequence = handle();
    request.user = &listener;
    request.on_token = [](void* user, const SsmrtSample* sample) -> int32_t {
      Listener& own = *static_cast<Listener*>(user);
      try {
        own.reply.push_back(sample->token);
        return own.on_token && !own.on_token(*sample);
      } catch (...) {
        own.thrown = std::current_exception();
        return 1;
      }
    };
    const SsmrtStatus status = ssmrt_generate(&request, 1);
    if (listener.thrown) std::rethrow_exception(listener.thrown);
    detail::check(status);
    return std::move(listener.reply);
  }

  void save(const std::string& path) { detail::check(ssmrt_sequence_save(handle(), path.c_str())); }

  void truncate(int32_t length) { detail::check(ssmrt_sequence_truncate(handle(), length)); }
  void reset() {
    stream_ ? detail::check(ssmrt_stream_reset(stream_)) : truncate(0);
    streamed_ = 0;
  }

  std::vector<int32_t> tokens() const {
    const auto [first, count] = token_span();
    return {first, first + count};
  }
  int64_t length() const { return stream_ ? streamed_ : token_span().second; }

  SsmrtSequence* handle() const {
    if (stream_) throw Refused(SSMRT_UNSUPPORTED, "this needs a Sequence of an ssmrt::Context");
    return handle_;
  }

 private:
  Sequence(const Context& context, SsmrtSequence* handle)
      : handle_(handle), token_count_(static_cast<size_t>(context.model().info().token_count)) {}

  std::pair<const int32_t*, int32_t> token_span() const {
    std::pair<const int32_t*, int32_t> span;
    detail::check(ssmrt_sequence_tokens(handle(), &span.first, &span.second));
    return span;
  }

  std::vector<float> feed_stream(const std::vector<int64_t>& tokens) {
    const Tensor ids(tokens, {detail::count_of(tokens)});
    const SsmrtTensor input = ids;
    const SsmrtOutputs* logits = nullptr;
    const SsmrtStatus status = ssmrt_stream_feed(stream_, &input, 1, &logits);
    if (status != SSMRT_OK && status != SSMRT_INVALID_ARGUMENT) {
      reset();
      fail_();
    }
    detail::check(status);
    streamed_ += detail::count_of(tokens);
    return Outputs(logits).floats();
  }

  detail::Forking<SsmrtSequence, ssmrt_sequence_fork, ssmrt_sequence_release> handle_;
  size_t token_count_ = 0;
  // Instead, on an Ort::Session:
  detail::Forking<SsmrtStream, ssmrt_stream_fork, ssmrt_stream_release> stream_;
  int64_t streamed_ = 0;
  void (*fail_)() = nullptr;
};

#ifdef SSMRT_HAS_ONNXRUNTIME
// Selects our kernels. Without this, a session runs the portable bodies that are in the file.
inline void register_kernels(Ort::SessionOptions& options) {
  Ort::ThrowOnError(RegisterCustomOps(options, OrtGetApiBase()));
}
#endif

}  // namespace ssmrt
