#include "ort/provider_graph.h"

#include <set>

#include "ort/provider.h"

namespace ssmrt::ort {
namespace {

std::vector<std::string> names_of(const std::vector<Ort::ConstValueInfo>& values) {
  std::vector<std::string> names;
  for (const Ort::ConstValueInfo& value : values) names.push_back(value ? value.GetName() : "");
  return names;
}

graph::SourceType read_type(const Ort::ConstValueInfo& value) {
  const OrtTypeInfo* given = nullptr;
  const Ort::Status status(Ort::GetApi().GetValueInfoTypeInfo(value, &given));
  const Ort::ConstTypeInfo type(given);
  if (!status.IsOK() || !given || type.GetONNXType() != ONNX_TYPE_TENSOR) return {};
  const Ort::ConstTensorTypeAndShapeInfo tensor = type.GetTensorTypeAndShapeInfo();
  return {static_cast<DType>(tensor.GetElementType()),
          tensor.HasShape() ? std::optional(tensor.GetShape()) : std::nullopt};
}

graph::SourceTensor read_input(const Ort::ConstValueInfo& value) {
  const graph::SourceType declared = read_type(value);
  if (!declared.shape) return {value.GetName(), DType::kAbsent, {}, nullptr};
  return {value.GetName(), declared.type, *declared.shape, nullptr};
}

std::string bytes_of(const Ort::ConstValue& tensor) {
  const size_t bytes = tensor.GetTensorSizeInBytes();
  return bytes ? std::string(static_cast<const char*>(tensor.GetTensorRawData()), bytes) : "";
}

std::string read_bytes(const Ort::ConstOpAttr& attribute) {
  Ort::Value tensor;
  Ort::ThrowOnError(attribute.GetTensorAttributeAsOrtValue(tensor));
  return bytes_of(tensor.GetConst());
}

Ort::ConstValue initializer_of(const Ort::ConstValueInfo& value) {
  const OrtValue* tensor = nullptr;
  Ort::ThrowOnError(Ort::GetApi().ValueInfo_GetInitializerValue(value, &tensor));
  return Ort::ConstValue(tensor);
}

graph::SourceTensor read_constant(const Ort::ConstValueInfo& value) {
  const Ort::ConstValue constant = initializer_of(value);
  const Ort::TensorTypeAndShapeInfo info = constant.GetTensorTypeAndShapeInfo();
  return {value.GetName(), static_cast<DType>(info.GetElementType()), info.GetShape(),
          constant.GetTensorRawData()};
}

template <typename T>
AttributeValue read_value(const Ort::ConstOpAttr& attribute) {
  T value{};
  if constexpr (std::is_same_v<T, std::vector<int64_t>>) {
    Ort::ThrowOnError(attribute.GetValueArray(value));
  } else {
    Ort::ThrowOnError(attribute.GetValue(value));
  }
  return value;
}

// No node that the compiler takes has attributes of other types than these.
graph::SourceNode read_node(const Ort::ConstNode& given) {
  graph::SourceNode node{given.GetName(),
                         given.GetDomain(),
                         given.GetOperatorType(),
                         names_of(given.GetInputs()),
                         names_of(given.GetOutputs()),
                         {},
                         given.GetSinceVersion(),
                         names_of(given.GetImplicitInputs())};
  // Another provider, ahead of ours, has taken it.
  const char* owner = nullptr;
  Ort::ThrowOnError(Ort::GetApi().Node_GetEpName(given, &owner));
  if (owner && *owner && owner != std::string_view(kProviderName)) node.domain = owner;
  for (const Ort::ConstOpAttr& attribute : given.GetAttributes()) {
    const auto keep = [&](const AttributeValue& value) {
      node.attributes[attribute.GetName()] = value;
    };
    OrtOpAttrType type = ORT_OP_ATTR_UNDEFINED;
    if (!Ort::Status(Ort::GetApi().OpAttr_GetType(attribute, &type)).IsOK()) continue;
    if (type == ORT_OP_ATTR_INT) keep(read_value<int64_t>(attribute));
    if (type == ORT_OP_ATTR_FLOAT) keep(read_value<float>(attribute));
    if (type == ORT_OP_ATTR_STRING) keep(read_value<std::string>(attribute));
    if (type == ORT_OP_ATTR_INTS) keep(read_value<std::vector<int64_t>>(attribute));
    if (type == ORT_OP_ATTR_TENSOR && node.type == "ConstantOfShape") keep(read_bytes(attribute));
  }
  return node;
}

}  // namespace

graph::Source read_graph(const OrtGraph* given) {
  const Ort::ConstGraph whole(given);
  graph::Source source;
  const auto declare = [&](const std::vector<Ort::ConstValueInfo>& values) {
    for (const Ort::ConstValueInfo& value : values) {
      if (value) source.values[value.GetName()] = read_type(value);
    }
  };
  declare(whole.GetInputs());
  for (const Ort::ConstNode& node : whole.GetNodes()) {
    source.nodes.push_back(read_node(node));
    declare(node.GetOutputs());
  }
  for (const Ort::ConstValueInfo& value : whole.GetInitializers()) {
    if (value.IsConstantInitializer()) source.constants.push_back(read_constant(value));
  }
  for (const Ort::ConstValueInfo& value : whole.GetInputs()) {
    if (!value.IsConstantInitializer()) source.inputs.push_back(read_input(value));
  }
  source.outputs = names_of(whole.GetOutputs());
  return source;
}

std::vector<OuterConstant> read_outer_values(const OrtGraph* subgraph, graph::Source& source) {
  std::vector<OuterConstant> outer;
  std::set<std::string> seen;
  for (const graph::SourceTensor& constant : source.constants) seen.insert(constant.name);
  for (const Ort::ConstNode& node : Ort::ConstGraph(subgraph).GetNodes()) {
    for (const Ort::ConstValueInfo& value : node.GetInputs()) {
      if (!value || !seen.insert(value.GetName()).second) continue;
      source.values.emplace(value.GetName(), read_type(value));
      if (!value.IsConstantInitializer() || !module::kernels_take(read_type(value).type)) continue;
      graph::SourceTensor tensor = read_constant(value);
      const auto bytes = std::make_shared<const std::string>(bytes_of(initializer_of(value)));
      tensor.data = bytes->data();
      source.constants.push_back(tensor);
      outer.push_back({std::move(tensor), bytes});
    }
  }
  return outer;
}

Ports order_like(const OrtNode* fused, graph::Source& source) {
  const Ort::ConstNode node(fused);
  const std::vector<Ort::ConstValueInfo> values = node.GetInputs();
  std::set<std::string> constants;
  for (const graph::SourceTensor& constant : source.constants) constants.insert(constant.name);
  Ports ports;
  source.inputs.clear();
  for (size_t port = 0; port < values.size(); ++port) {
    if (const std::string name = values[port].GetName(); constants.count(name)) {
      ports.constants[name] = port;
    } else {
      ports.inputs.push_back(port);
      source.inputs.push_back(read_input(values[port]));
      source.values[name] = read_type(values[port]);
    }
  }
  source.outputs = names_of(node.GetOutputs());
  return ports;
}

}  // namespace ssmrt::ort
