#include "executor/weights.h"

#include <cstring>

#include "compiler/memory_plan.h"
#include "core/floats.h"

namespace ssmrt::graph {
namespace {

std::vector<char> transposed(const WeightPart& part, int64_t size) {
  const int64_t rows = part.constant->shape[0], columns = part.constant->shape[1];
  const auto* from = static_cast<const char*>(part.constant->data);
  std::vector<char> result(part.elements * size);
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t column = 0; column < columns; ++column, from += size) {
      std::memcpy(&result[(column * rows + row) * size], from, size);
    }
  }
  return result;
}

std::vector<float> upcast(const WeightPart& part) {
  const auto* from = static_cast<const uint16_t*>(part.constant->data);
  std::vector<float> result(part.elements);
  for (float& value : result) value = upcast_bits(*from++, part.constant->type);
  return result;
}

// Whether kernels can read a weight where the graph keeps it.
bool is_as_stored(const Buffer& weight) {
  const WeightPart& part = weight.parts[0];
  return weight.parts.size() == 1 && !part.transposed && part.constant->type == weight.type;
}

std::vector<uint16_t> as_bf16(const WeightPart& part) {
  const auto* from = static_cast<const float*>(part.constant->data);
  std::vector<uint16_t> result(part.elements);
  std::transform(from, from + part.elements, result.begin(), round_to_bf16);
  return result;
}

void send(Device& device, const Buffer& weight, char* to) {
  const int64_t size = size_of(weight.type);
  for (const WeightPart& part : weight.parts) {
    if (part.elements == 0) continue;
    if (part.transposed) {
      device.copy(to, transposed(part, size).data(), part.elements * size);
    } else if (part.constant->type == weight.type) {
      device.copy(to, part.constant->data, part.elements * size);
    } else if (weight.type == DType::kFloat32) {
      device.copy(to, upcast(part).data(), part.elements * size);
    } else {
      device.copy(to, as_bf16(part).data(), part.elements * size);
    }
    to += part.elements * size;
  }
}

}  // namespace

Weights::Weights(Device& device, std::initializer_list<const Program*> programs, bool may_borrow)
    : block_(device, Block::kDevice, "the weights") {
  const std::vector<Buffer>& buffers = (*programs.begin())->buffers;
  std::map<int, int64_t> offsets;  // by buffer
  for (const Program* program : programs) {
    for (const Step& step : program->steps) {
      for_each_view(step, [&](const View& view, bool) {
        const Buffer& buffer = buffers[view.buffer];
        if (buffer.place != Place::kWeight) return;
        if (may_borrow && device.is_in_host_memory() && is_as_stored(buffer)) {
          borrowed_[view.buffer] = buffer.parts[0].constant->name;
        } else if (offsets.emplace(view.buffer, bytes_).second) {
          bytes_ += aligned_size(buffer.width * size_of(buffer.type));
        }
      });
    }
  }
  char* const first = block_.reserve(bytes_);
  addresses_.resize(buffers.size());
  for (const auto& [buffer, offset] : offsets) {
    send(device, buffers[buffer], first + offset);
    addresses_[buffer] = first + offset;
  }
}

void Weights::borrow(const FindConstant& find) {
  for (const auto& [buffer, name] : borrowed_) addresses_[buffer] = find(name);
}

}  // namespace ssmrt::graph
