#include "embed/module.h"

#include "core/api_errors.h"
#include "ort/host.h"

namespace ssmrt::embed {
namespace {

// An exported graph checks each condition on its sizes in a node that is named after it
// (export/passes/size_guard.py). If such a node fails, its name is the message.
[[noreturn]] void throw_cause(const Ort::Status& status) {
  const std::string text = status.GetErrorMessage();
  const size_t start = text.find("The model needs "), end = text.find("' Status", start);
  if (end != std::string::npos) throw OutOfRange(text.substr(start, end - start));
  for (const char* sign : {"allocate memory", "bad_alloc"}) {
    if (text.find(sign) != std::string::npos) throw std::bad_alloc();
  }
  if (status.GetErrorCode() == ORT_INVALID_ARGUMENT) {
    throw InvalidArgument("the model cannot run on these inputs: " + text);
  }
  throw std::runtime_error("the model failed to run: " + text);
}

}  // namespace

Module::Module(OrtSession* given, std::shared_ptr<void> owner, bool flushes_denormals)
    : metadata(ort::entries_of(Ort::ConstSession(given).GetModelMetadata())),
      owner_(std::move(owner)),
      session_(given),
      flushes_denormals_(flushes_denormals) {
  files::check_versions(metadata);
  const Ort::ConstSession session(given);
  for (const std::string& name : session.GetOutputNames()) {
    outputs.push_back(Port::of(name, session.GetOutputTypeInfo(outputs.size())));
  }
  size_t index = 0;
  for (const std::string& name : session.GetInputNames()) {
    const Port port = Port::of(name, session.GetInputTypeInfo(index++));
    const bool is_past = name.rfind("past.", 0) == 0 && !port.shape.empty();
    const auto present = std::find_if(outputs.begin(), outputs.end(), [&](const Port& output) {
      return is_past && output.name == "present." + name.substr(5);
    });
    if (present == outputs.end()) {
      inputs.push_back(port);
    } else {
      states.push_back({port, present->name});
      outputs.erase(present);
    }
  }
  token_count = files::read_language(metadata).token_count;
  if (token_count) {
    inputs = {{"input_ids", ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64, true, {-1}, {"tokens"}}};
    outputs = {{"logits", ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT, true, {token_count}, {""}}};
  }
  for (const std::vector<Port>* ports : {&inputs, &outputs}) {
    for (const Port& port : *ports) {
      described_.push_back({port.name.c_str(), nullptr, 0, port.shape.data(),
                            static_cast<int32_t>(port.shape.size()), port.type, nullptr});
    }
  }
  info = {described_.data(), described_.data() + inputs.size(), static_cast<int32_t>(inputs.size()),
          static_cast<int32_t>(outputs.size()), !states.empty()};
}

std::vector<Ort::Value> Module::run(const Feeds& feeds, const std::vector<const char*>& names,
                                    std::vector<Ort::Value> places) const {
  places.resize(names.size());
  const FlushedDenormals flushed(flushes_denormals_);
  const Ort::Status status(Ort::GetApi().Run(
      session_, nullptr, feeds.names.data(), feeds.values.data(), feeds.names.size(), names.data(),
      names.size(), reinterpret_cast<OrtValue**>(places.data())));
  if (!status.IsOK()) throw_cause(status);
  return places;
}

// Other exporters reuse a name for unrelated sizes, so in their files only the batch is checked.
int64_t Module::check_sizes(const Feeds& feeds) const {
  const bool is_ours = metadata.count("ssmrt.format_version");
  const std::string batch = states.empty() ? "" : states[0].past.size_names[0];
  std::map<std::string_view, std::pair<int64_t, const Port*>> first_uses;
  for (size_t at = 0; at < inputs.size(); ++at) {
    const Port& port = inputs[at];
    const Ort::ConstValue value(feeds.values[at]);
    if (!value.IsTensor()) continue;
    const std::vector<int64_t> shape = value.GetTensorTypeAndShapeInfo().GetShape();
    for (size_t axis = 0; shape.size() == port.shape.size() && axis < shape.size(); ++axis) {
      const std::string& name = port.size_names[axis];
      if (name.empty() || !(is_ours || name == batch)) continue;
      const auto [size, first] = first_uses.try_emplace(name, shape[axis], &port).first->second;
      if (size == shape[axis]) continue;
      throw InvalidArgument("dimension '" + name + "' is " + std::to_string(size) + " in '" +
                            first->name + "' and " + std::to_string(shape[axis]) + " in '" +
                            port.name + "'; they must agree");
    }
  }
  return first_uses.count(batch) ? first_uses[batch].first : -1;
}

}  // namespace ssmrt::embed
