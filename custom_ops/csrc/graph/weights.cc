#include "graph/weights.h"

#include <cstring>

#include "graph/arena.h"

namespace ssmrt::graph {
namespace {

std::vector<char> transposed(const Piece& piece, int64_t size) {
  const int64_t rows = piece.transposed_rows, columns = piece.elements / rows;
  const auto* from = static_cast<const char*>(piece.data);
  std::vector<char> result(piece.elements * size);
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t column = 0; column < columns; ++column, from += size) {
      std::memcpy(&result[(column * rows + row) * size], from, size);
    }
  }
  return result;
}

void send(Device& device, const Buffer& weight, char* to) {
  const int64_t size = size_of(weight.type);
  for (const Piece& piece : weight.pieces) {
    if (piece.transposed_rows) {
      device.copy(to, transposed(piece, size).data(), piece.elements * size);
    } else if (piece.elements) {
      device.copy(to, piece.data, piece.elements * size);
    }
    to += piece.elements * size;
  }
}

}  // namespace

Weights::Weights(Device& device, std::initializer_list<const Program*> programs)
    : block_(device, Block::kDevice, "the weights") {
  const std::vector<Buffer>& buffers = (*programs.begin())->buffers;
  offsets_.assign(buffers.size(), -1);
  for (const Program* program : programs) {
    for (const Step& step : program->steps) {
      for_each_view(step, [&](const View& view, bool) {
        const Buffer& buffer = buffers[view.buffer];
        if (buffer.place != Place::kWeight || offsets_[view.buffer] >= 0) return;
        offsets_[view.buffer] = bytes_;
        bytes_ += aligned_size(buffer.width * size_of(buffer.type));
      });
    }
  }
  char* const first = block_.reserve(bytes_);
  for (size_t index = 0; index < buffers.size(); ++index) {
    if (offsets_[index] >= 0) send(device, buffers[index], first + offsets_[index]);
  }
}

}  // namespace ssmrt::graph
