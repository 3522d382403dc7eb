#include "generation/step_inputs.h"

namespace ssmrt::generation {
namespace {

void check_sizes(const SsmrtChunk& chunk, int32_t number) {
  const auto require = [&](bool holds, const char* complaint) {
    if (!holds) throw InvalidArgument("chunk " + std::to_string(number) + ": " + complaint);
  };
  require(chunk.length >= 1, "length must be at least 1");
  require(chunk.tokens || chunk.length == 1, "without tokens, length must be 1");
  require(chunk.output_rows >= 0 && chunk.output_rows <= chunk.length,
          "output_rows must be from 0 to length");
  require(!chunk.sampling || chunk.output_rows > 0, "sampling needs an output row");
  require(chunk.page_count == 0 || (chunk.page_count > 0 && chunk.pages),
          "pages must hold page_count entries");
}

}  // namespace

StepInputs::StepInputs(const Signature& signature)
    : requests(static_cast<int32_t>(signature.info.token_count)), signature_(signature) {}

void StepInputs::pack(const SsmrtChunk* chunks, int32_t count,
                      const std::vector<bool>& sampled_before) {
  int64_t tokens = 0;
  int32_t sampling = 0;
  table_width_ = 1;
  for (int32_t number = 0; number < count; ++number) {
    check_sizes(chunks[number], number);
    tokens += chunks[number].length;
    sampling += chunks[number].sampling != nullptr;
    table_width_ = std::max<int64_t>(table_width_, chunks[number].page_count);
  }
  if (tokens > INT32_MAX) throw InvalidArgument("a batch may have at most 2^31 - 1 tokens");

  for (std::vector<int32_t>& list : indices_) list.clear();
  sources.clear();
  requests.reset(sampling);
  indices_[kOffsets].push_back(0);
  std::vector<int32_t>&rows = indices_[kLogitRows], &table = indices_[kBlockTable];
  for (int32_t number = 0; number < count; ++number) {
    const SsmrtChunk& chunk = chunks[number];
    add_tokens(chunk, sampled_before);
    const auto end = static_cast<int32_t>(indices_[kInputIds].size());
    indices_[kOffsets].push_back(end);
    indices_[kSlots].push_back(chunk.slot);
    indices_[kPastLengths].push_back(chunk.past_length);
    for (int32_t row = end - chunk.output_rows; row < end; ++row) rows.push_back(row);
    table.insert(table.end(), chunk.pages, chunk.pages + chunk.page_count);
    table.resize((number + 1) * table_width_, -1);  // which the op refuses, if it is needed
    if (chunk.sampling) {
      requests.add(*chunk.sampling, number, static_cast<int32_t>(rows.size()) - 1,
                   int64_t{chunk.past_length} + chunk.length);
    }
  }
  if (!sources.empty()) sources.resize(tokens, -1);
}

void StepInputs::add_tokens(const SsmrtChunk& chunk, const std::vector<bool>& sampled_before) {
  std::vector<int32_t>& ids = indices_[kInputIds];
  if (chunk.tokens) {
    ids.insert(ids.end(), chunk.tokens, chunk.tokens + chunk.length);
    return;
  }
  const size_t previous = static_cast<uint32_t>(chunk.previous);
  if (previous >= sampled_before.size() || !sampled_before[previous]) {
    throw InvalidArgument("chunk " + std::to_string(chunk.previous) +
                          " of the last step sampled no token to continue from");
  }
  sources.resize(ids.size(), -1);
  sources.push_back(chunk.previous);
  // The device fills in the token. The host checks the largest id that sampling can give.
  ids.push_back(static_cast<int32_t>(signature_.info.token_count) - 1);
}

void StepInputs::bind(std::vector<Tensor>& inputs) const {
  for (int input = 0; input < kIndexInputs; ++input) {
    const int port = signature_.index_ports[input];
    const auto size = static_cast<int64_t>(indices_[input].size());
    const Shape shape =
        input == kBlockTable ? Shape{size / table_width_, table_width_} : Shape{size};
    if (port >= 0) inputs[port] = {indices_[input].data(), DType::kInt32, shape};
  }
}

}  // namespace ssmrt::generation
