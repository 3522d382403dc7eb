#include "graph/indices.h"

#include "graph/arena.h"

namespace ssmrt::graph {
namespace {

// Room for any likely decoding step from the start, as moving a block outdates all recordings.
constexpr int64_t kLeastBytes = 1 << 18;

int64_t room_for(int64_t bytes) { return std::max(kLeastBytes, bucket_of(bytes)); }

int64_t bytes_of(const Tensor& tensor) {
  return tensor.shape.elements() * (tensor.type == kInt64 ? 8 : 4);
}

Shape padded(const Shape& shape) {
  return shape.rank() == 2 ? Shape{shape[0], bucket_of(shape[1])} : shape;
}

void narrow(const Tensor& given, const void* from, int32_t* to, const std::string& name) {
  const int64_t count = given.shape.elements();
  const int64_t width = given.shape.rank() == 2 ? given.shape[1] : count;
  const int64_t pitch = given.shape.rank() == 2 ? padded(given.shape)[1] : count;
  std::fill_n(to, padded(given.shape).elements(), -1);
  for (int64_t first = 0; first < count; first += width, to += pitch) {
    for (int64_t i = 0; i < width; ++i) {
      const int64_t value = given.type == kInt64 ? static_cast<const int64_t*>(from)[first + i]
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

Indices::Indices(Device& device, const std::vector<SourceTensor>& inputs)
    : fetched_(device, Block::kStaging, "a step's indices"),
      staged_(device, Block::kStaging, "a step's indices"),
      sent_(device, Block::kDevice, "a step's indices") {
  for (size_t port = 0; port < inputs.size(); ++port) {
    const SourceTensor& input = inputs[port];
    if (input.type == DType::kInt32 || input.type == kInt64) inputs_.push_back({port, input.name});
  }
}

void Indices::stage(std::vector<Tensor>& inputs, Queue& queue) {
  int64_t given_bytes = 0, bytes = 0;
  for (const Input& input : inputs_) {
    given_bytes += aligned_size(bytes_of(inputs[input.port]));
    bytes += aligned_size(4 * padded(inputs[input.port].shape).elements());
  }
  char* const fetched = fetched_.reserve(room_for(given_bytes));
  char* const staged = staged_.reserve(room_for(bytes));
  char* const sent = sent_.reserve(room_for(bytes));
  mirror_ = {reinterpret_cast<int32_t*>(staged), reinterpret_cast<int32_t*>(sent), bytes / 4};

  char* from = fetched;
  for (const Input& input : inputs_) {
    const Tensor& given = inputs[input.port];
    if (bytes_of(given)) queue.copy(from, given.data, bytes_of(given));
    from += aligned_size(bytes_of(given));
  }
  queue.wait();

  from = fetched;
  char* to = staged;
  for (const Input& input : inputs_) {
    Tensor& tensor = inputs[input.port];
    narrow(tensor, from, reinterpret_cast<int32_t*>(to), input.name);
    from += aligned_size(bytes_of(tensor));
    tensor = {to, DType::kInt32, padded(tensor.shape)};
    to += aligned_size(bytes_of(tensor));
  }
  if (bytes) queue.copy(sent, staged, bytes);
}

}  // namespace ssmrt::graph
