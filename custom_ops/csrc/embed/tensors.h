// The tensors that pass between a caller and a session.
#pragma once

#include <map>
#include <memory>

#include "include/ssmrt/ssmrt.h"
#include "ort/api.h"

namespace ssmrt::embed {

const Ort::MemoryInfo& host_memory();

// An input or output as the graph declares it.
struct Port {
  static Port of(const std::string& name, const Ort::TypeInfo& info);

  std::string name;
  ONNXTensorElementDataType type = ONNX_TENSOR_ELEMENT_DATA_TYPE_UNDEFINED;  // if it is no tensor
  bool has_shape = false;
  std::vector<int64_t> shape{};           // -1 for a free size
  std::vector<std::string> size_names{};  // empty for a size without one
};

// A tensor in memory that we own.
struct HostTensor {
  HostTensor(ONNXTensorElementDataType type, std::vector<int64_t> shape);
  static HostTensor copy_of(Ort::ConstValue value);

  // Keeps the rows that it has. New ones are zero.
  void resize_rows(int64_t rows);
  Ort::Value view();
  Ort::Value to_value() const;  // a copy

  ONNXTensorElementDataType type;
  std::vector<int64_t> shape;
  std::vector<char> bytes;
};

// The inputs of one run, by name.
class Feeds {
 public:
  Feeds() = default;
  // Checks a caller's tensors against the ports, of which it must give each once.
  Feeds(const std::vector<Port>& ports, const SsmrtTensor* tensors, int32_t count);

  void add(const char* name, Ort::Value value);

  std::vector<const char*> names;
  std::vector<const OrtValue*> values;  // a caller's are in the order of the ports

 private:
  std::vector<Ort::Value> owned_;
};

// What a caller gets from a run.
class Outputs : public SsmrtOutputs {
 public:
  Outputs() : SsmrtOutputs{} {}

  void add(const std::string& name, Ort::Value value);

 private:
  struct Kept {
    std::string name;
    Ort::Value value;
    std::vector<int64_t> shape;
  };

  std::vector<std::unique_ptr<Kept>> kept_;
  std::vector<SsmrtTensor> list_;
};

}  // namespace ssmrt::embed
