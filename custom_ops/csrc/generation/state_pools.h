// The pools that share an index: all recurrent state, by slot, or the whole KV cache, by page.
#pragma once

#include "generation/signature.h"

namespace ssmrt::generation {

// A row is one slot or page of every pool, end to end. No step may run during a copy on the host.
class StatePools {
 public:
  // `kind` is SSMRT_SLOTS or SSMRT_PAGES. Pools whose op allows it are kept in `state_type`.
  StatePools(const Signature& signature, int kind, int64_t rows, DType state_type,
             graph::Device& device);

  struct Pool {
    std::string name;
    Signature::Ports ports;
    Tensor tensor;
    std::shared_ptr<char> memory;
    int64_t row_bytes, offset;  // the offset of its part in a row
  };

  const std::vector<Pool>& pools() const { return pools_; }
  int64_t rows() const { return rows_; }
  int64_t row_bytes() const { return row_bytes_; }
  // Puts each pool among the graph's inputs, and among its outputs, as it is updated in place.
  void bind(std::vector<Tensor>& inputs, std::vector<void*>& outputs) const;

  enum Direction { kOutOfPools, kIntoPools };
  void copy_on_host(Direction direction, const int32_t* rows, int64_t count, void* const* copies,
                    int64_t bytes_each) const;
  void copy_on_device(Direction direction, int32_t row, char* copy, graph::Queue& queue) const;
  // What copies each row of `from` to that of `to`. No row may be both, or be written twice.
  std::vector<Copy> copies_between(const int32_t* from, const int32_t* to, int64_t count) const;
  // Throws InvalidArgument unless the pools have this row.
  void check(int32_t row) const;

 private:
  graph::Device& device_;
  std::vector<Pool> pools_;
  const char* unit_;
  int64_t rows_, row_bytes_ = 0;
};

}  // namespace ssmrt::generation
