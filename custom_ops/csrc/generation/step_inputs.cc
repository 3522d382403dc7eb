#include "generation/step_inputs.h"

namespace ssmrt::generation {
namespace {

// A larger step keeps a GPU busy for longer than its launches take, and one with more prompts
// seldom comes again.
constexpr int64_t kMostPaddedTokens = 2048, kMostPaddedPrefills = 4;

// A GEMV takes up to 8 rows. Beyond that, a GEMM's time rises only with whole tiles of rows.
int64_t padded_count(int64_t count) {
  const int64_t step = count <= 8      ? 1
                       : count <= 64   ? 8
                       : count <= 256  ? 32
                       : count <= 1024 ? 64
                                       : 128;
  return (count + step - 1) / step * step;
}

void check_sizes(const SsmrtChunk& chunk, int32_t number, int32_t max_drafts) {
  const auto require = [&](bool holds, const char* complaint) {
    if (!holds) throw InvalidArgument("chunk " + std::to_string(number) + ": " + complaint);
  };
  require(chunk.length >= 1, "length must be at least 1");
  require(chunk.tokens || chunk.length == 1, "without tokens, length must be 1");
  require(chunk.output_rows >= 0 && chunk.output_rows <= chunk.length,
          "output_rows must be from 0 to length");
  require(chunk.drafts >= 0 && chunk.drafts < chunk.length, "drafts must be from 0 to length - 1");
  require(chunk.drafts == 0 || chunk.length - 1 <= max_drafts,
          "with drafts, length must be at most 1 + the model's max_drafts");
  require(!chunk.sampling || chunk.output_rows > 0, "sampling needs an output row");
  require(!chunk.sampling || chunk.output_rows > chunk.drafts,
          "sampling needs a further output row for each draft");
  require(chunk.page_count == 0 || (chunk.page_count > 0 && chunk.pages),
          "pages must hold page_count entries");
}

}  // namespace

StepInputs::StepInputs(const Signature& signature, const Rings& rings, const PackingRules& rules)
    : signature_(signature), rings_(rings), rules_(rules) {}

void StepInputs::start() {
  for (std::vector<int32_t>& list : indices_) list.clear();
  indices_[kOffsets].push_back(0);
  sources.clear();
  cursors.clear();
  places.clear();
  samplings.clear();
  table_width_ = 1;
  packing_ = {};
  packing_.rings = &rings_.by_port();
}

void StepInputs::pack(const SsmrtChunk* chunks, int32_t count,
                      const std::vector<int32_t>& samples_before) {
  start();
  int64_t tokens = 0;
  for (int32_t number = 0; number < count; ++number) {
    const SsmrtChunk& chunk = chunks[number];
    check_sizes(chunk, number, signature_.info.max_drafts);
    tokens += chunk.length;
    table_width_ = std::max<int64_t>(table_width_, chunk.page_count);
    cursors.push_back(rings_.resume(chunk));
  }
  if (tokens > INT32_MAX) throw InvalidArgument("a batch may have at most 2^31 - 1 tokens");
  const bool defers = choose_packing(chunks, count, tokens);

  token_ranges.resize(count);
  for (const bool takes_short : {false, true}) {
    for (int32_t number = 0; number < count; ++number) {
      const SsmrtChunk& chunk = chunks[number];
      if ((is_packed_ && is_short(chunk)) != takes_short) continue;
      const int32_t first = indices_[kOffsets].back();
      token_ranges[number] = {first, first + chunk.length};
      add_tokens(chunk, samples_before);
      add_sequence(chunk.slot, chunk.past_length, chunk.pages, chunk.page_count);
      if (takes_short) Rings::take_tokens(cursors[number], chunk, first, defers);
      packing_.cursors.push_back(cursors[number]);
    }
  }
  for (int32_t at = 0; at < count; ++at) add_outputs(chunks[at], token_ranges[at].second);
  token_count = static_cast<int32_t>(tokens);
  output_rows = static_cast<int32_t>(indices_[kLogitRows].size());
  if (packing_.is_padded) pad();
  if (!sources.empty()) sources.resize(indices_[kInputIds].size(), -1);
}

void StepInputs::pack_flush(const std::vector<RingCursor>& flushes) {
  start();
  is_packed_ = true;
  packing_.sequences = static_cast<int64_t>(flushes.size());
  packing_.cursors = flushes;
  const int32_t any_page = 0;  // attention has nothing to do, but checks its table
  for (const RingCursor& cursor : flushes) add_sequence(cursor.slot, 1, &any_page, 1);
}

bool StepInputs::is_short(const SsmrtChunk& chunk) const {
  return chunk.length - 1 <= signature_.info.max_drafts;
}

// Returns whether the short sequences defer the writing of their states.
bool StepInputs::choose_packing(const SsmrtChunk* chunks, int32_t count, int64_t tokens) {
  is_packed_ = false;
  if (signature_.info.max_drafts == 0) return false;
  Packing& packing = packing_;
  packing.sequences = count;
  for (int32_t number = 0; number < count; ++number) {
    const SsmrtChunk& chunk = chunks[number];
    is_packed_ |= chunk.drafts > 0 || cursors[number].held > 0;
    packing.prefills += !is_short(chunk);
    packing.flushes_prefills |= !is_short(chunk) && cursors[number].held > 0;
    packing.max_length = std::max<int64_t>(packing.max_length, chunk.length);
    if (is_short(chunk))
      packing.short_length = std::max<int64_t>(packing.short_length, chunk.length);
  }
  // One sequence, or one token of each, has few enough sizes as it is.
  packing.is_padded = count > 1 && tokens > count && tokens <= kMostPaddedTokens &&
                      packing.prefills <= kMostPaddedPrefills &&
                      (packing.prefills ? rules_.pads_mixed : rules_.pads_short);
  const bool defers = rules_.defer_from > 0 && count - packing.prefills >= rules_.defer_from;
  is_packed_ |= defers || packing.is_padded;
  return defers;
}

void StepInputs::add_tokens(const SsmrtChunk& chunk, const std::vector<int32_t>& samples_before) {
  std::vector<int32_t>& ids = indices_[kInputIds];
  if (chunk.tokens) {
    ids.insert(ids.end(), chunk.tokens, chunk.tokens + chunk.length);
    return;
  }
  const size_t previous = static_cast<uint32_t>(chunk.previous);
  if (previous >= samples_before.size() || samples_before[previous] < 0) {
    throw InvalidArgument("chunk " + std::to_string(chunk.previous) +
                          " of the last step sampled no token to continue from, or had drafts");
  }
  sources.resize(ids.size(), -1);
  sources.push_back(samples_before[previous]);
  // The device fills in the token. The host checks the largest id that sampling can give.
  ids.push_back(static_cast<int32_t>(signature_.info.token_count) - 1);
}

// The sequence has the tokens that were added since the last one.
void StepInputs::add_sequence(int32_t slot, int32_t past_length, const int32_t* pages,
                              int32_t page_count) {
  indices_[kOffsets].push_back(static_cast<int32_t>(indices_[kInputIds].size()));
  indices_[kSlots].push_back(slot);
  indices_[kPastLengths].push_back(past_length);
  std::vector<int32_t>& table = indices_[kBlockTable];
  table.insert(table.end(), pages, pages + page_count);
  table.resize(indices_[kSlots].size() * table_width_,
               -1);  // which the op refuses, if it is needed
}

// `end` is one past the chunk's last token.
void StepInputs::add_outputs(const SsmrtChunk& chunk, int32_t end) {
  std::vector<int32_t>& rows = indices_[kLogitRows];
  for (int32_t row = end - chunk.output_rows; row < end; ++row) rows.push_back(row);
  for (int32_t later = chunk.drafts; later >= 0; --later) {
    const auto row = later < chunk.output_rows ? static_cast<int32_t>(rows.size()) - 1 - later : -1;
    places.push_back({row, chunk.slot, int64_t{chunk.past_length} + chunk.length - later});
    samplings.push_back(chunk.sampling ? chunk.sampling + (chunk.drafts - later) : nullptr);
  }
}

// The added sequences are empty, the added tokens belong to none, and the added outputs repeat the
// first token's.
void StepInputs::pad() {
  std::vector<int32_t>&ids = indices_[kInputIds], &rows = indices_[kLogitRows];
  const int64_t short_ones = packing_.sequences - packing_.prefills;
  const int64_t sequences = packing_.prefills + padded_count(short_ones);
  for (int64_t b = packing_.sequences; b < sequences; ++b) add_sequence(0, 0, nullptr, 0);
  packing_.cursors.resize(sequences);
  ids.resize(padded_count(ids.size()));
  rows.resize(padded_count(rows.size()));
  if (packing_.short_length > 1) packing_.short_length = 1 + signature_.info.max_drafts;
  const int64_t longest =
      packing_.prefills ? graph::bucket_of(packing_.max_length) : packing_.short_length;
  packing_.max_length = std::min<int64_t>(longest, ids.size());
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
