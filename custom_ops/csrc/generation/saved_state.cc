#include "generation/saved_state.h"

#include "core/api_errors.h"
#include "core/floats.h"
#include "generation/step_loop.h"

namespace ssmrt::generation {
namespace {

// One pool's part of a slot or a page.
struct Part {
  const StatePools::Pool* pool;
  bool is_paged;
  files::SavedTensor saved;  // without bytes

  int64_t saved_bytes() const { return saved.shape.elements() * size_of(saved.type); }
};

std::vector<Part> parts_of(const Context& context, int64_t length) {
  std::vector<Part> parts;
  for (const StatePools* pools : {&context.slots(), &context.pages()}) {
    for (const StatePools::Pool& pool : pools->pools()) {
      const Shape& shape = pool.tensor.shape;
      const std::string name = pool.name.substr(pool.name.find('.') + 1);  // after "past."
      const bool is_paged = pools == &context.pages();
      if (!is_paged && pool.tensor.type == DType::kFloat16) {
        throw Unsupported("the state " + name + " is fp16, which no export has");
      }
      parts.push_back({&pool,
                       is_paged,
                       {name,
                        is_paged ? pool.tensor.type : DType::kFloat32,
                        is_paged ? Shape{shape[1], length, shape[3]}
                                 : Shape(shape.begin() + 1, shape.rank() - 1),
                        {}}});
    }
  }
  return parts;
}

// A sequence's slot and pages in host memory.
class Rows {
 public:
  Rows(Sequence& sequence, int64_t length)
      : sequence_(sequence),
        length_(length),
        page_size_(sequence.context().signature().info.page_size),
        slot_(sequence.context().slots().row_bytes()),
        pages_(page_size_ ? (length + page_size_ - 1) / page_size_ : 0,
               std::vector<char>(sequence.context().pages().row_bytes())) {}

  void copy(StatePools::Direction direction) {
    const auto copy_rows = [&](int kind, const int32_t* rows, std::vector<void*> copies,
                               int64_t bytes) {
      if (bytes == 0) return;
      sequence_.context().copy_on_host(direction, kind, rows, copies.size(), copies.data(), bytes);
    };
    const int32_t slot = sequence_.slot();
    copy_rows(SSMRT_SLOTS, &slot, {slot_.data()}, slot_.size());
    std::vector<void*> pages;
    for (std::vector<char>& page : pages_) pages.push_back(page.data());
    copy_rows(SSMRT_PAGES, sequence_.pages().data(), pages,
              sequence_.context().pages().row_bytes());
  }

  // Calls `visit(here, offset, count)` for each run of elements that is contiguous both here and in
  // the saved tensor, where it starts `offset` elements in.
  template <class Visit>
  void for_each_run(const Part& part, const Visit& visit) {
    const Shape& shape = part.saved.shape;
    if (!part.is_paged) return visit(&slot_[part.pool->offset], 0, shape.elements());
    const int64_t head_bytes = page_size_ * shape[2] * size_of(part.saved.type);
    for (int64_t head = 0; head < shape[0]; ++head) {
      for (int64_t first = 0; first < length_; first += page_size_) {
        visit(&pages_[first / page_size_][part.pool->offset + head * head_bytes],
              (head * length_ + first) * shape[2],
              std::min(page_size_, length_ - first) * shape[2]);
      }
    }
  }

 private:
  Sequence& sequence_;
  const int64_t length_, page_size_;
  std::vector<char> slot_;
  std::vector<std::vector<char>> pages_;
};

float element_at(const char* data, DType type, int64_t index) {
  float value;
  uint16_t bits;
  if (type == DType::kFloat32) return std::memcpy(&value, data + 4 * index, 4), value;
  std::memcpy(&bits, data + 2 * index, 2);
  return upcast_bits(bits, type);
}

// The types are equal, or they are fp32 and bf16.
void convert(char* to, DType to_type, const char* from, DType from_type, int64_t count) {
  if (to_type == from_type) return void(std::memcpy(to, from, count * size_of(to_type)));
  for (int64_t i = 0; i < count; ++i) {
    const float value = element_at(from, from_type, i);
    if (to_type == DType::kFloat32) {
      std::memcpy(to + 4 * i, &value, 4);
    } else {
      const uint16_t bits = round_to_bf16(value);
      std::memcpy(to + 2 * i, &bits, 2);
    }
  }
}

std::string gather(Rows& rows, const Part& part) {
  const DType type = part.saved.type;
  std::string bytes(part.saved_bytes(), 0);
  rows.for_each_run(part, [&](const char* run, int64_t offset, int64_t count) {
    convert(&bytes[offset * size_of(type)], type, run, part.pool->tensor.type, count);
  });
  for (int64_t i = 0, count = part.saved.shape.elements(); i < count; ++i) {
    if (std::isfinite(element_at(bytes.data(), type, i))) continue;
    throw std::runtime_error(
        "the model's state is not finite; if it is an fp16 export, try bf16 or fp32");
  }
  return bytes;
}

}  // namespace

void save_state(Sequence& sequence, const WriteParts& write) {
  files::SavedState state{sequence.context().signature().language.fingerprint, sequence.tokens()};
  std::map<std::string, std::string> bytes;  // by the tensor's name
  if (const int32_t length = sequence.length() - 1; length > 0) {
    sequence.rewind(length);
    std::vector<Job> jobs{{&sequence}};
    run_jobs(jobs);
    Rows rows(sequence, length);
    rows.copy(StatePools::kOutOfPools);
    for (const Part& part : parts_of(sequence.context(), length)) {
      state.tensors.push_back(part.saved);
      bytes[part.saved.name] = gather(rows, part);
    }
  }
  if (sequence.origin) state = *sequence.origin;
  for (files::SavedTensor& tensor : state.tensors) tensor.bytes = bytes.at(tensor.name);
  std::string preamble;
  write(files::serialize_state(state, preamble));
}

void load_state(Sequence& sequence, std::string_view bytes, const std::string& name) {
  files::SavedState state = files::parse_state(bytes, name);
  if (state.fingerprint != sequence.context().signature().language.fingerprint) {
    throw FileError(name + " was saved by a different model; load it with that model");
  }
  const FileError does_not_fit(name + " does not fit the model; save it again from this model");
  try {
    sequence.append(state.tokens.data(), static_cast<int32_t>(state.tokens.size()));
  } catch (const InvalidArgument&) {
    throw does_not_fit;
  }
  const int32_t length = sequence.length() - 1;
  if (length < 1) return;

  const std::vector<Part> parts = parts_of(sequence.context(), length);
  std::vector<std::string_view> found;  // for each part
  for (const Part& part : parts) {
    for (const files::SavedTensor& tensor : state.tensors) {
      const bool fits = tensor.type == part.saved.type && tensor.shape == part.saved.shape;
      if (fits && tensor.name == part.saved.name) found.push_back(tensor.bytes);
    }
  }
  if (found.size() != parts.size() || state.tensors.size() != parts.size()) throw does_not_fit;
  sequence.reserve(length);
  Rows rows(sequence, length);
  for (size_t at = 0; at < parts.size(); ++at) {
    const DType type = parts[at].saved.type;
    rows.for_each_run(parts[at], [&](char* run, int64_t offset, int64_t count) {
      convert(run, parts[at].pool->tensor.type, &found[at][offset * size_of(type)], type, count);
    });
  }
  rows.copy(StatePools::kIntoPools);
  sequence.computed = length;
  for (files::SavedTensor& tensor : state.tensors) tensor.bytes = {};
  sequence.origin = std::move(state);
}

}  // namespace ssmrt::generation
