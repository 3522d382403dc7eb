#include "embed/tensors.h"

#include <cstring>

#include "core/json.h"

namespace ssmrt::embed {
namespace {

struct ElementType {
  int32_t number;
  const char* name;
  int bytes;
};

constexpr ElementType kElementTypes[] = {
    {SSMRT_FLOAT32, "float32", 4}, {SSMRT_FLOAT16, "float16", 2}, {SSMRT_BFLOAT16, "bfloat16", 2},
    {SSMRT_FLOAT64, "float64", 8}, {SSMRT_BOOL, "bool", 1},       {SSMRT_INT8, "int8", 1},
    {SSMRT_UINT8, "uint8", 1},     {SSMRT_INT16, "int16", 2},     {SSMRT_UINT16, "uint16", 2},
    {SSMRT_INT32, "int32", 4},     {SSMRT_UINT32, "uint32", 4},   {SSMRT_INT64, "int64", 8},
    {SSMRT_UINT64, "uint64", 8}};

const ElementType& element_type(int32_t number) {
  for (const ElementType& type : kElementTypes) {
    if (type.number == number) return type;
  }
  throw Unsupported("the C API has no tensors of ONNX's element type " + std::to_string(number));
}

// As a double, which cannot overflow.
double byte_count(int32_t type, const int64_t* shape, size_t rank) {
  double bytes = element_type(type).bytes;
  for (size_t axis = 0; axis < rank; ++axis) bytes *= shape[axis];
  return bytes;
}

std::string describe_shape(const std::vector<int64_t>& shape, const Port* named = nullptr) {
  std::string text;
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    const std::string name = named && shape[axis] < 0 ? named->size_names[axis] : "";
    text += (axis ? ", " : "") + (name.empty() ? std::to_string(shape[axis]) : name);
  }
  return "(" + text + ")";
}

Ort::Value checked_view(const Port& port, const SsmrtTensor& given) {
  const auto refuse = [&](const std::string& complaint) {
    throw InvalidArgument("input '" + port.name + "' " + complaint);
  };
  if (given.element_type != port.type) {
    refuse(std::string("must be ") + element_type(port.type).name);
  }
  constexpr int32_t kMaxRank = 64;
  if (given.rank < 0 || given.rank > kMaxRank || (given.rank > 0 && !given.shape)) {
    refuse("needs a shape that holds `rank` sizes");
  }
  bool fits = !port.has_shape || port.shape.size() == static_cast<size_t>(given.rank);
  for (int32_t axis = 0; fits && axis < given.rank; ++axis) {
    const int64_t size = given.shape[axis], fixed = port.has_shape ? port.shape[axis] : -1;
    fits = size >= 0 && (fixed < 0 || fixed == size);
  }
  if (!fits) {
    refuse("has the shape " + describe_shape({given.shape, given.shape + given.rank}) +
           ", and the model takes " + describe_shape(port.shape, &port));
  }
  if (const double bytes = byte_count(port.type, given.shape, given.rank); bytes != given.bytes) {
    refuse("has " + std::to_string(given.bytes) + " bytes, which is not what its shape " +
           describe_shape({given.shape, given.shape + given.rank}) + " holds");
  }
  if (given.bytes > 0 && !given.data) refuse("has no data");
  if (reinterpret_cast<uintptr_t>(given.data) % element_type(port.type).bytes) {
    refuse("is not aligned to its elements");
  }
  return Ort::Value::CreateTensor(host_memory(), const_cast<void*>(given.data), given.bytes,
                                  given.shape, given.rank, port.type);
}

}  // namespace

const Ort::MemoryInfo& host_memory() {
  // Never freed, as onnxruntime may be gone first at exit.
  static const auto* const kMemory =
      new Ort::MemoryInfo(Ort::MemoryInfo::CreateCpu(OrtDeviceAllocator, OrtMemTypeDefault));
  return *kMemory;
}

Port Port::of(const std::string& name, const Ort::TypeInfo& info) {
  if (info.GetONNXType() != ONNX_TYPE_TENSOR) return {name};
  const auto tensor = info.GetTensorTypeAndShapeInfo();
  Port port{name, tensor.GetElementType(), tensor.HasShape(), tensor.GetShape()};
  for (const char* size : tensor.GetSymbolicDimensions()) port.size_names.emplace_back(size);
  return port;
}

HostTensor::HostTensor(ONNXTensorElementDataType element, std::vector<int64_t> sizes)
    : type(element), shape(std::move(sizes)) {
  resize_rows(shape.empty() ? 0 : shape[0]);
}

HostTensor HostTensor::copy_of(Ort::ConstValue value) {
  const auto info = value.GetTensorTypeAndShapeInfo();
  HostTensor copy(info.GetElementType(), info.GetShape());
  std::copy_n(static_cast<const char*>(value.GetTensorRawData()), copy.bytes.size(),
              copy.bytes.begin());
  return copy;
}

void HostTensor::resize_rows(int64_t rows) {
  std::vector<int64_t> resized = shape;
  if (!resized.empty()) resized[0] = rows;
  const double size = byte_count(type, resized.data(), resized.size());
  if (size > 0x1p38) throw std::bad_alloc();
  bytes.resize(static_cast<size_t>(size));
  shape = std::move(resized);
}

Ort::Value HostTensor::view() {
  return Ort::Value::CreateTensor(host_memory(), bytes.data(), bytes.size(), shape.data(),
                                  shape.size(), type);
}

Ort::Value HostTensor::to_value() const {
  auto value = Ort::Value::CreateTensor(Ort::AllocatorWithDefaultOptions(), shape.data(),
                                        shape.size(), type);
  std::copy(bytes.begin(), bytes.end(), static_cast<char*>(value.GetTensorMutableRawData()));
  return value;
}

Feeds::Feeds(const std::vector<Port>& ports, const SsmrtTensor* tensors, int32_t count)
    : values(ports.size()) {
  const auto listed = [&] {
    return json::joined(ports, [](const Port& port) { return "'" + port.name + "'"; });
  };
  if (count < 0 || static_cast<size_t>(count) != ports.size()) {
    throw InvalidArgument("the model takes " + std::to_string(ports.size()) + " input(s), not " +
                          std::to_string(count) + ": " + listed());
  }
  if (count > 0 && !tensors) throw InvalidArgument("inputs must not be NULL");
  for (const Port& port : ports) names.push_back(port.name.c_str());
  for (int32_t at = 0; at < count; ++at) {
    const SsmrtTensor& given = tensors[at];
    const auto has_name = [&](const Port& port) { return port.name == given.name; };
    const size_t port =
        given.name ? std::find_if(ports.begin(), ports.end(), has_name) - ports.begin() : at;
    if (port == ports.size()) {
      throw InvalidArgument("the model has no input '" + std::string(given.name) + "'; it has " +
                            listed());
    }
    if (values[port]) throw InvalidArgument("input '" + ports[port].name + "' is given twice");
    values[port] =
        given.value ? given.value : owned_.emplace_back(checked_view(ports[port], given));
  }
}

void Feeds::add(const char* name, Ort::Value value) {
  names.push_back(name);
  values.push_back(owned_.emplace_back(std::move(value)));
}

void Outputs::add(const std::string& name, Ort::Value value) {
  if (!value.IsTensor()) throw Unsupported("the output '" + name + "' is not a tensor");
  const auto info = value.GetTensorTypeAndShapeInfo();
  const int32_t type = info.GetElementType();
  const Kept& kept = *kept_.emplace_back(new Kept{name, std::move(value), info.GetShape()});
  const auto bytes = static_cast<int64_t>(byte_count(type, kept.shape.data(), kept.shape.size()));
  list_.push_back({kept.name.c_str(), kept.value.GetTensorRawData(), bytes, kept.shape.data(),
                   static_cast<int32_t>(kept.shape.size()), type, nullptr});
  tensors = list_.data();
  ++count;
}

}  // namespace ssmrt::embed
