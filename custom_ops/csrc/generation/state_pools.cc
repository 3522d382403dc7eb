#include "generation/state_pools.h"

#include <cstring>
#include <set>

namespace ssmrt::generation {

StatePools::StatePools(const Signature& signature, int kind, int64_t rows, DType state_type,
                       graph::Device& device)
    : device_(device), unit_(kind == SSMRT_SLOTS ? "slot" : "page"), rows_(rows) {
  for (size_t at = 0; at < signature.pools.size(); ++at) {
    const SsmrtTensorInfo& info = signature.pools[at];
    if (info.first_axis != kind) continue;
    if (rows < 1) throw InvalidArgument(std::string("the model needs at least one ") + unit_);
    const DType type = info.follows_state_type ? state_type : static_cast<DType>(info.element_type);
    const int64_t bytes = row_elements(info) * size_of(type);
    const double total = 1.0 * rows * bytes;
    auto memory = total < 0x1p48 ? device.allocate_zeroed(rows * bytes) : nullptr;
    if (!memory) throw graph::OutOfMemory(info.name, total);
    const Tensor tensor{memory.get(), type, Shape{rows} + Shape(info.row_shape, info.row_rank)};
    pools_.push_back(
        {info.name, signature.pool_ports[at], tensor, std::move(memory), bytes, row_bytes_});
    row_bytes_ += bytes;
  }
}

void StatePools::bind(std::vector<Tensor>& inputs, std::vector<void*>& outputs) const {
  for (const Pool& pool : pools_) {
    inputs[pool.ports.input] = pool.tensor;
    outputs[pool.ports.output] = pool.memory.get();
  }
}

void StatePools::check(int32_t row) const {
  if (row >= 0 && row < rows_) return;
  throw InvalidArgument(unit_ + (" " + std::to_string(row)) + " is outside the pool of " +
                        std::to_string(rows_));
}

// A copy to or from a GPU has a high fixed cost, so consecutive rows of a pool cross as one.
void StatePools::copy_on_host(Direction direction, const int32_t* rows, int64_t count,
                              void* const* copies, int64_t bytes_each) const {
  if (bytes_each != row_bytes_) {
    throw InvalidArgument(std::string("a ") + unit_ + " has " + std::to_string(row_bytes_) +
                          " bytes, not " + std::to_string(bytes_each));
  }
  for (int64_t i = 0; i < count; ++i) {
    check(rows[i]);
    if (!copies[i]) throw InvalidArgument("a copy must not be NULL");
  }
  const bool joins = !device_.is_in_host_memory();
  std::vector<char> joined;
  for (int64_t first = 0, run = 1; first < count; first += run) {
    for (run = 1; joins && first + run < count && rows[first + run] == rows[first] + run;) ++run;
    for (const Pool& pool : pools_) {
      const int64_t bytes = pool.row_bytes;
      const auto part = [&](int64_t i) {
        return static_cast<char*>(copies[first + i]) + pool.offset;
      };
      if (bytes == 0) continue;
      if (run > 1) joined.resize(run * bytes);
      char* const on_host = run > 1 ? joined.data() : part(0);
      char* const in_pool = pool.memory.get() + rows[first] * bytes;
      if (direction == kIntoPools) {
        for (int64_t i = 0; run > 1 && i < run; ++i)
          std::memcpy(on_host + i * bytes, part(i), bytes);
        device_.copy(in_pool, on_host, run * bytes);
      } else {
        device_.copy(on_host, in_pool, run * bytes);
        for (int64_t i = 0; run > 1 && i < run; ++i)
          std::memcpy(part(i), on_host + i * bytes, bytes);
      }
    }
  }
}

void StatePools::copy_on_device(Direction direction, int32_t row, char* copy,
                                graph::Queue& queue) const {
  check(row);
  std::vector<Copy> copies;
  for (const Pool& pool : pools_) {
    char *from = pool.memory.get() + row * pool.row_bytes, *to = copy + pool.offset;
    if (direction == kIntoPools) std::swap(from, to);
    copies.push_back({to, from, pool.row_bytes});
  }
  queue.copy(copies);
}

std::vector<Copy> StatePools::copies_between(const int32_t* from, const int32_t* to,
                                             int64_t count) const {
  std::set<int32_t> used(from, from + count);
  std::vector<Copy> copies;
  for (int64_t i = 0; i < count; ++i) {
    check(from[i]);
    check(to[i]);
    if (!used.insert(to[i]).second) {
      throw InvalidArgument(unit_ + (" " + std::to_string(to[i])) + " is written and used again");
    }
    for (const Pool& pool : pools_) {
      char* const first = pool.memory.get();
      copies.push_back(
          {first + to[i] * pool.row_bytes, first + from[i] * pool.row_bytes, pool.row_bytes});
    }
  }
  return copies;
}

}  // namespace ssmrt::generation
