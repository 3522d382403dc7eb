#include "executor/indices.h"

#include <cstring>

#include "compiler/memory_plan.h"

namespace ssmrt::graph {
namespace {

int64_t bytes_of(const Tensor& tensor) { return tensor.shape.elements() * size_of(tensor.type); }

Shape padded(const Shape& shape) {
  return shape.rank() == 2 ? Shape{shape[0], bucket_of(shape[1])} : shape;
}

void narrow(const Tensor& given, int32_t* to, const std::string& name) {
  const void* const from = given.data;
  const int64_t count = given.shape.elements();
  const int64_t width = given.shape.rank() == 2 ? given.shape[1] : count;
  const int64_t pitch = given.shape.rank() == 2 ? padded(given.shape)[1] : count;
  std::fill_n(to, padded(given.shape).elements(), -1);
  for (int64_t first = 0; first < count; first += width, to += pitch) {
    for (int64_t i = 0; i < width; ++i) {
      const int64_t value = given.type == DType::kInt64
                                ? static_cast<const int64_t*>(from)[first + i]
                                : static_cast<const int32_t*>(from)[first + i];
      to[i] = static_cast<int32_t>(value);
      if (to[i] != value) {
        throw InvalidArgument(name + " holds " + std::to_string(value) +
                              ", too large for an index");
      }
    }
  }
}

}  // namespace

int64_t room_for(int64_t bytes) { return std::max<int64_t>(1 << 18, bucket_of(bytes)); }

Indices::Indices(Device& device, const std::vector<SourceTensor>& inputs)
    : fetched_(device, Block::kStaging, "a step's indices"),
      staged_(device, Block::kStaging, "a step's indices"),
      sent_(device, Block::kDevice, "a step's indices") {
  for (size_t port = 0; port < inputs.size(); ++port) {
    const SourceTensor& input = inputs[port];
    if (input.type == DType::kInt32 || input.type == DType::kInt64)
      inputs_.push_back({port, input.name});
  }
}

void Indices::fetch(std::vector<Tensor>& inputs, Queue& queue) {
  int64_t bytes = 0;
  for (const Input& input : inputs_) bytes += aligned_size(bytes_of(inputs[input.port]));
  char* to = fetched_.reserve(room_for(bytes));
  for (const Input& input : inputs_) {
    Tensor& tensor = inputs[input.port];
    if (bytes_of(tensor)) queue.copy(to, tensor.data, bytes_of(tensor));
    tensor.data = to;
    to += aligned_size(bytes_of(tensor));
  }
  queue.wait();
}

void Indices::stage(std::vector<Tensor>& inputs, const Packing* packing, Queue& queue) {
  const int64_t cursor_bytes = packing ? packing->cursors.size() * sizeof(RingCursor) : 0;
  int64_t bytes = cursor_bytes;
  for (const Input& input : inputs_) {
    bytes += aligned_size(4 * padded(inputs[input.port].shape).elements());
  }
  char* to = staged_.reserve(room_for(bytes));
  char* const sent = sent_.reserve(room_for(bytes), queue);
  mirror_ = {reinterpret_cast<int32_t*>(to), reinterpret_cast<int32_t*>(sent), bytes / 4};
  for (const Input& input : inputs_) {
    Tensor& tensor = inputs[input.port];
    narrow(tensor, reinterpret_cast<int32_t*>(to), input.name);
    tensor = {to, DType::kInt32, padded(tensor.shape)};
    to += aligned_size(bytes_of(tensor));
  }
  if (cursor_bytes) std::memcpy(to, packing->cursors.data(), cursor_bytes);
  cursors_ = reinterpret_cast<RingCursor*>(sent + bytes - cursor_bytes);
}

}  // namespace ssmrt::graph
