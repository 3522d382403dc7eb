// Running an exported model from C++, on an Ort::Session of your own.
//
// A Sequence or a Stream owns one sequence's state, in host memory. Copying it forks the sequence.
// The session must outlive it, and may be shared between threads; the object itself may not.

#pragma once

#include <onnxruntime_cxx_api.h>

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <limits>
#include <numeric>
#include <stdexcept>
#include <string>
#include <vector>

extern "C" OrtStatus* ORT_API_CALL RegisterCustomOps(OrtSessionOptions*, const OrtApiBase*);

namespace ssmrt {

// Selects our kernels. Without this, a session runs the portable bodies that are in the file.
inline void register_kernels(Ort::SessionOptions& options) {
  Ort::ThrowOnError(RegisterCustomOps(options, OrtGetApiBase()));
}

namespace detail {

inline std::string metadata(const Ort::Session& session, const char* key) {
  Ort::AllocatorWithDefaultOptions allocator;
  const auto value = session.GetModelMetadata().LookupCustomMetadataMapAllocated(key, allocator);
  return value ? value.get() : "";
}

inline const Ort::MemoryInfo& host() {
  static const auto info = Ort::MemoryInfo::CreateCpu(OrtDeviceAllocator, OrtMemTypeDefault);
  return info;
}

// A `past.*` input and its `present.*` output. The first axis counts slots, pages or the batch.
struct State {
  std::string past, present;
  ONNXTensorElementDataType type;
  std::vector<int64_t> shape;
  size_t row_bytes;
  std::vector<std::byte> bytes;

  void resize(int64_t rows) {
    bytes.resize(static_cast<size_t>(rows) * row_bytes);
    shape[0] = rows;
  }

  Ort::Value view() {
    return Ort::Value::CreateTensor(host(), bytes.data(), bytes.size(), shape.data(), shape.size(),
                                    type);
  }
};

inline size_t element_bytes(ONNXTensorElementDataType type, const std::string& name) {
  switch (type) {
    case ONNX_TENSOR_ELEMENT_DATA_TYPE_DOUBLE:
    case ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64:
      return 8;
    case ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT:
    case ONNX_TENSOR_ELEMENT_DATA_TYPE_INT32:
      return 4;
    case ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT16:
    case ONNX_TENSOR_ELEMENT_DATA_TYPE_BFLOAT16:
    case ONNX_TENSOR_ELEMENT_DATA_TYPE_INT16:
      return 2;
    case ONNX_TENSOR_ELEMENT_DATA_TYPE_INT8:
    case ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT8:
    case ONNX_TENSOR_ELEMENT_DATA_TYPE_BOOL:
      return 1;
    default:
      throw std::invalid_argument("'" + name + "' has a type that a stream cannot keep");
  }
}

// Every state of the model, with `rows` rows of zeros.
inline std::vector<State> find_states(const Ort::Session& session, int64_t rows) {
  const std::string version = metadata(session, "ssmrt.format_version");
  if (!version.empty() && version != "1") {
    throw std::invalid_argument("the model has format version '" + version +
                                "' and this ssmrt reads up to 1; upgrade ssmrt");
  }
  std::vector<State> states;
  const std::vector<std::string> names = session.GetInputNames();
  for (size_t index = 0; index < names.size(); ++index) {
    const std::string& name = names[index];
    if (name.rfind("past.", 0) != 0) continue;
    const Ort::TypeInfo info = session.GetInputTypeInfo(index);
    const auto tensor = info.GetTensorTypeAndShapeInfo();
    State state{name, "present." + name.substr(5), tensor.GetElementType(), tensor.GetShape(), 0,
                {}};
    if (state.shape.empty()) throw std::invalid_argument("the state '" + name + "' has no axes");
    state.row_bytes = element_bytes(state.type, name);
    for (size_t axis = 1; axis < state.shape.size(); ++axis) {
      if (state.shape[axis] < 0) {
        throw std::invalid_argument("the model does not fix the size of the state '" + name + "'");
      }
      state.row_bytes *= static_cast<size_t>(state.shape[axis]);
    }
    state.resize(rows);
    states.push_back(std::move(state));
  }
  return states;
}

// A copy of a tensor in host memory.
inline State copy_of(const Ort::Value& tensor, const std::string& name) {
  const auto info = tensor.GetTensorTypeAndShapeInfo();
  const auto* first = static_cast<const std::byte*>(tensor.GetTensorRawData());
  const size_t size = info.GetElementCount() * element_bytes(info.GetElementType(), name);
  return {name, "", info.GetElementType(), info.GetShape(), 0, {first, first + size}};
}

inline void check_input_count(size_t wanted, size_t given) {
  if (given != wanted) {
    throw std::invalid_argument("the model takes " + std::to_string(wanted) + " input(s), not " +
                                std::to_string(given));
  }
}

// An exported graph checks each condition on its sizes in a node that is named after it. If such a
// node fails, its name is the message.
inline void run(Ort::Session& session, const Ort::IoBinding& binding) {
  try {
    session.Run(Ort::RunOptions{}, binding);
  } catch (const Ort::Exception& error) {
    const std::string text = error.what();
    const size_t start = text.find("The model needs "), end = text.find("' Status", start);
    if (end == std::string::npos) throw;
    throw std::invalid_argument(text.substr(start, end - start));
  }
}

}  // namespace detail

// Runs an exported module on all of its inputs, in the model's order, and returns all its outputs.
// Sizes for which the model would be wrong throw std::invalid_argument, which names the axis.
inline std::vector<Ort::Value> run(Ort::Session& session, const Ort::Value* inputs, size_t count) {
  const std::vector<std::string> names = session.GetInputNames();
  detail::check_input_count(names.size(), count);
  Ort::IoBinding binding(session);
  for (size_t i = 0; i < count; ++i) binding.BindInput(names[i].c_str(), inputs[i]);
  for (const std::string& name : session.GetOutputNames()) {
    binding.BindOutput(name.c_str(), detail::host());
  }
  detail::run(session, binding);
  return binding.GetOutputValues();
}

// One sequence of tokens through an exported language model.
class Sequence {
 public:
  explicit Sequence(Ort::Session& session)
      : session_(&session), states_(detail::find_states(session, 1)) {
    const std::string key = "\"token_count\":";
    const std::string language = detail::metadata(session, "ssmrt.language_model");
    const size_t at = language.find(key);
    if (at == std::string::npos) {
      throw std::invalid_argument("this is not an exported language model; use ssmrt::Stream");
    }
    token_count_ = std::stoll(language.substr(at + key.size()));
  }

  // Consumes the tokens, and returns the logits of the next one, without the vocabulary's padding.
  // Bad tokens leave the sequence as it was. After an Ort::Exception it is empty.
  std::vector<float> feed(const std::vector<int64_t>& tokens) {
    check(tokens);
    const auto count = static_cast<int32_t>(tokens.size());
    Ort::IoBinding binding(*session_);
    const auto bind = [&](const char* name, auto& values, std::vector<int64_t> shape) {
      binding.BindInput(name, Ort::Value::CreateTensor(detail::host(), values.data(), values.size(),
                                                       shape.data(), shape.size()));
    };
    std::vector<int64_t> ids = tokens;
    std::vector<int32_t> offsets{0, count}, slots{0}, past{length_}, rows{count - 1};
    std::vector<int32_t> pages(reserve_pages(length_ + count));
    std::iota(pages.begin(), pages.end(), 0);
    bind("input_ids", ids, {count});
    bind("offsets", offsets, {2});
    bind("slots", slots, {1});
    bind("past_lengths", past, {1});
    bind("logit_rows", rows, {1});
    if (!pages.empty()) bind("block_table", pages, {1, static_cast<int64_t>(pages.size())});
    binding.BindOutput("logits", detail::host());
    for (detail::State& state : states_) {  // one buffer for both, so it is updated in place
      binding.BindInput(state.past.c_str(), state.view());
      binding.BindOutput(state.present.c_str(), state.view());
    }
    reset();  // a run that fails may have advanced some layers and not others
    session_->Run(Ort::RunOptions{}, binding);
    length_ = past[0] + count;

    const Ort::Value logits = std::move(binding.GetOutputValues().front());
    if (logits.GetTensorTypeAndShapeInfo().GetElementCount() < static_cast<size_t>(token_count_)) {
      throw std::invalid_argument("the model's metadata is damaged; export it again");
    }
    const float* first = logits.GetTensorData<float>();
    return {first, first + token_count_};
  }

  // The model starts a sequence of length 0 from zero state, whatever the buffers hold.
  void reset() { length_ = 0; }

  int64_t length() const { return length_; }

 private:
  void check(const std::vector<int64_t>& tokens) const {
    const auto room = static_cast<size_t>(std::numeric_limits<int32_t>::max() - length_);
    if (tokens.empty() || tokens.size() > room) {
      throw std::invalid_argument("feed takes from 1 to " + std::to_string(room) + " tokens");
    }
    for (const int64_t token : tokens) {
      if (token < 0 || token >= token_count_) {
        throw std::invalid_argument("token " + std::to_string(token) +
                                    " is not among the model's " + std::to_string(token_count_));
      }
    }
  }

  // Sizes the key and value pools, (pages, heads, page_size, head_dim), for `length` tokens.
  size_t reserve_pages(int64_t length) {
    int64_t pages = 0;
    for (detail::State& state : states_) {
      const std::string kind = state.past.substr(state.past.rfind('.') + 1);
      if (kind != "key" && kind != "value") continue;
      pages = (length - 1) / state.shape.at(2) + 1;
      state.resize(pages);
    }
    return static_cast<size_t>(pages);
  }

  Ort::Session* session_;
  std::vector<detail::State> states_;
  int64_t token_count_ = 0;
  int32_t length_ = 0;
};

// A signal, in pieces, through a model that was exported with `stream=True`.
class Stream {
 public:
  explicit Stream(Ort::Session& session, int64_t batch = 1) : session_(&session) {
    if (batch < 1) throw std::invalid_argument("batch must be at least 1");
    if (!detail::metadata(session, "ssmrt.language_model").empty()) {
      throw std::invalid_argument("this is a language model; use ssmrt::Sequence");
    }
    states_ = detail::find_states(session, batch);
    if (states_.empty()) {
      throw std::invalid_argument("the model carries no state; export it with stream=True");
    }
    for (const std::string& name : session.GetInputNames()) {
      if (name.rfind("past.", 0) != 0) inputs_.push_back(name);
      holds_back_ = holds_back_ || name == kEnd;
    }
    for (const std::string& name : session.GetOutputNames()) {
      if (name.rfind("present.", 0) != 0) outputs_.push_back(name);
    }
  }

  // Takes and returns tensors in the model's order, without the states. The outputs hold the steps
  // that the piece makes final, which may be none. A piece that fails leaves the stream as it was.
  std::vector<Ort::Value> feed(const Ort::Value* inputs, size_t count) {
    std::vector<detail::State> piece;
    for (size_t i = 0; holds_back_ && i < count && i < inputs_.size(); ++i) {
      if (inputs[i].GetTensorMemoryInfo().GetDeviceType() == OrtMemoryInfoDeviceType_CPU) {
        piece.push_back(detail::copy_of(inputs[i], inputs_[i]));
      }
    }
    std::vector<Ort::Value> outputs = advance(inputs, count, kNotYet);
    last_piece_.swap(piece);
    has_started_ = true;
    return outputs;
  }

  std::vector<Ort::Value> feed(const Ort::Value& input) { return feed(&input, 1); }

  // Ends the signal with this piece, returns the rest of the outputs, and resets the stream.
  std::vector<Ort::Value> flush(const Ort::Value* inputs, size_t count) {
    std::vector<Ort::Value> outputs = advance(inputs, count, kAfterPiece);
    reset();
    return outputs;
  }

  // The same without another piece. It returns no tensors if the model holds nothing back.
  std::vector<Ort::Value> flush() {
    std::vector<Ort::Value> inputs, outputs;
    if (holds_back_ && has_started_) {
      if (last_piece_.size() != inputs_.size()) {
        throw std::invalid_argument("the inputs are not in host memory; give flush the last piece");
      }
      for (detail::State& input : last_piece_) inputs.push_back(input.view());
      outputs = advance(inputs.data(), inputs.size(), kBeforePiece);
    }
    reset();
    return outputs;
  }

  void reset() {
    for (detail::State& state : states_) std::memset(state.bytes.data(), 0, state.bytes.size());
    last_piece_.clear();
    has_started_ = false;
  }

 private:
  // The input that says where the signal ends, and its values.
  static constexpr const char* kEnd = "past.stream.end";
  enum End : int64_t { kNotYet, kAfterPiece, kBeforePiece };

  std::vector<Ort::Value> advance(const Ort::Value* inputs, size_t count, End end) {
    detail::check_input_count(inputs_.size(), count);
    Ort::IoBinding binding(*session_);
    for (size_t i = 0; i < count; ++i) binding.BindInput(inputs_[i].c_str(), inputs[i]);
    for (const std::string& name : outputs_) binding.BindOutput(name.c_str(), detail::host());
    std::vector<detail::State> next = states_;
    for (size_t i = 0; i < states_.size(); ++i) {
      if (states_[i].past == kEnd) {
        const std::vector<int64_t> rows(states_[i].bytes.size() / sizeof(int64_t), end);
        std::memcpy(states_[i].bytes.data(), rows.data(), rows.size() * sizeof(int64_t));
      }
      binding.BindInput(states_[i].past.c_str(), states_[i].view());
      binding.BindOutput(next[i].present.c_str(), next[i].view());
    }
    detail::run(*session_, binding);
    std::vector<Ort::Value> outputs = binding.GetOutputValues();
    outputs.erase(outputs.begin() + static_cast<std::ptrdiff_t>(outputs_.size()), outputs.end());
    states_.swap(next);
    return outputs;
  }

  Ort::Session* session_;
  std::vector<detail::State> states_;
  std::vector<std::string> inputs_, outputs_;
  std::vector<detail::State> last_piece_;  // a flush reads those inputs that have no axis of time
  bool holds_back_ = false, has_started_ = false;
};

}  // namespace ssmrt
