#include "ort/provider_genai.h"

#include <cstring>
#include <limits>
#include <utility>

#include "compiler/lowering/node_reader.h"
#include "files/checksums.h"
#include "generation/thread_pool.h"

namespace ssmrt::ort {
namespace {

constexpr std::string_view kGenaiDomain = "ai.ssmrt.genai";
constexpr int64_t kGenaiVersion = 1;
// genai feeds a prompt whole. It is cut as Generator cuts it on a CPU, which bounds the arena.
constexpr size_t kPrefillTokens = 256;
// The packed graph is compiled for some page size, and then runs on the one that genai allocates.
constexpr int64_t kNominalPageSize = 64;

void require_of_graph(bool holds, const char* complaint) {
  if (!holds) throw graph::Refusal(std::string("its nodes for onnxruntime-genai ") + complaint);
}

std::optional<graph::SourceNode> extract_node(graph::Source& source, std::string_view type) {
  const auto found = std::find_if(source.nodes.begin(), source.nodes.end(), [&](const auto& node) {
    return node.domain == kGenaiDomain && node.type == type;
  });
  if (found == source.nodes.end()) return std::nullopt;
  graph::SourceNode node = std::move(*found);
  source.nodes.erase(found);
  return node;
}

template <class T>
T attribute_of(const graph::SourceNode& node, const char* name) {
  const auto found = node.attributes.find(name);
  const T* value = found == node.attributes.end() ? nullptr : std::get_if<T>(&found->second);
  return value ? *value : T{};
}

size_t port_of(const std::vector<std::string>& names, const std::string& name) {
  const auto found = std::find(names.begin(), names.end(), name);
  require_of_graph(found != names.end(), "are not joined to the graph's inputs and outputs");
  return found - names.begin();
}

// Each shape is its rank followed by its sizes.
std::vector<Shape> read_shapes(const std::vector<int64_t>& list) {
  std::vector<Shape> shapes;
  for (size_t at = 0; at < list.size(); at += 1 + list[at]) {
    require_of_graph(static_cast<size_t>(list[at]) < list.size() - at, "have damaged shapes");
    shapes.push_back(graph::checked_shape(list.data() + at + 1, list[at], "a state pool"));
  }
  return shapes;
}

int64_t byte_count(const Tensor& tensor) { return tensor.shape.elements() * size_of(tensor.type); }

template <class T>
T* writable(const Tensor& tensor) {
  return static_cast<T*>(const_cast<void*>(tensor.data));
}

}  // namespace

std::unique_ptr<GenaiAdapter> GenaiAdapter::remove_from(graph::Source& source) {
  const std::optional<graph::SourceNode> pack = extract_node(source, "PackBatch");
  if (!pack) return nullptr;
  const std::optional<graph::SourceNode> unpack = extract_node(source, "UnpackBatch");
  require_of_graph(attribute_of<int64_t>(*pack, "version") == kGenaiVersion,
                   "are of another release of ssmrt; use the library that was exported with them");
  require_of_graph(
      unpack && pack->inputs.size() >= 3 && !unpack->inputs.empty() && !unpack->outputs.empty(),
      "are incomplete");
  return std::unique_ptr<GenaiAdapter>(new GenaiAdapter(source, *pack, *unpack));
}

// PackBatch:   ids, mask, lengths, [state] -> the index inputs, the recurrent pools
// UnpackBatch: logits, the recurrent pools -> logits, [state]
GenaiAdapter::GenaiAdapter(graph::Source& source, const graph::SourceNode& pack,
                           const graph::SourceNode& unpack)
    : pool_rows_(read_shapes(attribute_of<std::vector<int64_t>>(pack, "pool_shapes"))),
      token_count_(attribute_of<int64_t>(pack, "token_count")),
      logit_width_(attribute_of<int64_t>(unpack, "width")),
      banned_tokens_(attribute_of<std::vector<int64_t>>(unpack, "banned_tokens")) {
  const std::vector<graph::SourceTensor> inputs = std::exchange(source.inputs, {});
  const std::vector<std::string> outputs = std::exchange(source.outputs, unpack.inputs);
  std::vector<std::string> input_names;
  for (const graph::SourceTensor& input : inputs) input_names.push_back(input.name);
  ids_ = port_of(input_names, pack.inputs[0]);
  mask_ = port_of(input_names, pack.inputs[1]);
  lengths_ = port_of(input_names, pack.inputs[2]);
  if (pack.inputs.size() > 3) recurrent_state_ = port_of(input_names, pack.inputs[3]);
  logits_ = port_of(outputs, unpack.outputs[0]);
  for (size_t port : {ids_, mask_}) {
    require_of_graph(inputs[port].type == DType::kInt32 && inputs[port].shape.size() == 2,
                     "need int32 matrices of ids and of their mask");
  }
  require_of_graph(pack.outputs.size() == generation::kIndexInputs + pool_rows_.size() &&
                       pool_rows_.empty() != recurrent_state_.has_value(),
                   "do not list the pools that they have");

  for (size_t port = 0; port < pack.outputs.size(); ++port) {
    graph::SourceTensor input{pack.outputs[port], DType::kInt32, {-1}};
    if (port == generation::kBlockTable) input.shape.push_back(-1);
    if (port >= generation::kIndexInputs) {
      const Shape& row = pool_rows_[port - generation::kIndexInputs];
      input.type = DType::kFloat32;
      input.shape.insert(input.shape.end(), row.begin(), row.end());
    }
    source.inputs.push_back(std::move(input));
  }
  source.nodes.push_back({"", "", "Identity", {source.outputs[0]}, {"logits"}, {}});
  source.outputs[0] = "logits";

  // Every other output replaces an input. One that is not computed from it only carries it over.
  for (size_t output = 0; output < outputs.size(); ++output) {
    if (output == logits_) continue;
    const std::string& name = outputs[output];
    const size_t input =
        port_of(input_names, "past" + name.substr(std::min(name.find('.'), name.size())));
    presents_[output] = input;
    const auto carrier = std::find_if(source.nodes.begin(), source.nodes.end(), [&](auto& node) {
      return node.type == "Identity" && node.inputs == std::vector{input_names[input]};
    });
    if (carrier != source.nodes.end()) {
      source.nodes.erase(carrier);
    } else if (input != recurrent_state_) {
      require_of_graph(inputs[input].shape.size() == 4, "have a KV cache without four axes");
      kv_caches_[source.inputs.size()] = input;
      source.inputs.emplace_back(inputs[input]).shape[2] = kNominalPageSize;
      source.outputs.push_back(name);
    }
  }
  require_of_graph(presents_.size() + 2 == inputs.size(), "leave a state without its output");
}

void GenaiAdapter::attach(graph::Executor& executor) {
  executor_ = &executor;
  signature_.reset(new generation::Signature(executor.compiled(), executor.device(), {}));
  const generation::Signature& signature = *signature_;
  for (size_t pool = 0; pool < signature.pools.size(); ++pool) {
    const bool is_paged = signature.pools[pool].first_axis == SSMRT_PAGES;
    require_of_graph(is_paged == bool(kv_caches_.count(signature.pool_ports[pool].input)),
                     "take a KV cache for a recurrent state");
  }
  const auto is_token = [&](int64_t token) { return token >= 0 && token < token_count_; };
  const int64_t vocabulary = signature.info.vocabulary;
  require_of_graph(token_count_ > 0 && token_count_ <= vocabulary && vocabulary <= logit_width_ &&
                       std::all_of(banned_tokens_.begin(), banned_tokens_.end(), is_token),
                   "do not fit the vocabulary");
}

void GenaiAdapter::run(std::vector<Tensor> inputs, const graph::MakeOutput& make_output,
                       const cpu::Context& threads) const {
  const std::vector<Sequence> batch = read_batch(inputs[ids_], inputs[mask_]);
  const auto count = static_cast<int64_t>(batch.size());
  check_state(batch, inputs);
  for (const auto& [output, input] : presents_) {
    Tensor& state = inputs[input];
    void* const present = make_output(output, state.shape);
    if (present != state.data) std::memcpy(present, state.data, byte_count(state));
    state.data = present;
  }
  const std::vector<Tensor> pools = bind_pools(inputs, count);
  auto* const logits = static_cast<float*>(make_output(logits_, {count, 1, logit_width_}));

  // If a step fails, the state is partly updated, and only a new prompt may follow.
  int32_t* const lengths = writable<int32_t>(inputs[lengths_]);
  std::fill_n(lengths, count, -1);
  generation::ThreadPool::run_on_threads_of(threads, [&](const cpu::Context& pool) {
    inputs[ids_].shape[1] == 1 ? decode(pools, batch, logits, pool)
                               : prefill(pools, batch, logits, pool);
  });

  constexpr float kNever = -std::numeric_limits<float>::infinity();
  for (int64_t row = 0; row < count; ++row) {
    lengths[row] = batch[row].past_length + static_cast<int32_t>(batch[row].tokens.size());
    float* const scores = logits + row * logit_width_;
    std::fill(scores + token_count_, scores + logit_width_, kNever);
    for (int64_t token : banned_tokens_) scores[token] = kNever;
  }
}

// The mask covers each whole sequence, and its last columns belong to the ids.
std::vector<GenaiAdapter::Sequence> GenaiAdapter::read_batch(const Tensor& ids,
                                                             const Tensor& mask) const {
  const int64_t count = ids.shape[0], width = ids.shape[1], total = mask.shape[1];
  if (count < 1 || mask.shape[0] != count || total < width || total > INT32_MAX) {
    throw InvalidArgument("attention_mask must cover every sequence, with its new tokens");
  }
  std::vector<Sequence> batch(count);
  for (int64_t row = 0; row < count; ++row) {
    const int32_t* const given = static_cast<const int32_t*>(ids.data) + row * width;
    const int32_t* const earlier = static_cast<const int32_t*>(mask.data) + row * total;
    const int32_t* const is_token = earlier + total - width;
    Sequence& sequence = batch[row];
    sequence.past_length = static_cast<int32_t>(total - width - std::count(earlier, is_token, 0));
    for (int64_t at = 0; at < width; ++at) {
      if (!is_token[at]) continue;
      // genai goes on feeding the pad token to a sequence that has ended, and ignores the result.
      const bool has_ended = count > 1 && total > width && given[at] == token_count_;
      const int32_t token = given[at] - has_ended;
      if (token < 0 || token >= token_count_) {
        throw InvalidArgument("token id " + std::to_string(token) +
                              " is outside the vocabulary (0 to " +
                              std::to_string(token_count_ - 1) + ")" +
                              (token == token_count_ ? "; pad prompts on the right only" : ""));
      }
      sequence.tokens.push_back(token);
    }
    if (sequence.tokens.empty()) throw InvalidArgument("a prompt of the batch is empty");
  }
  return batch;
}

// genai does not notice when its sequence and the state part ways, so the state counts its tokens.
void GenaiAdapter::check_state(const std::vector<Sequence>& batch,
                               const std::vector<Tensor>& inputs) const {
  const auto count = static_cast<int64_t>(batch.size());
  for (const auto& [packed_port, port] : kv_caches_) {
    const Shape& cache = inputs[port].shape;
    if (cache[0] != count || cache[2] < inputs[mask_].shape[1]) {
      throw InvalidArgument(
          "ssmrt updates the KV cache in place, so num_beams must be 1 and "
          "past_present_share_buffer must be true");
    }
  }
  int64_t elements = 0;
  for (const Shape& row : pool_rows_) elements += count * row.elements();
  if (byte_count(inputs[lengths_]) < 4 * count ||
      (recurrent_state_ && byte_count(inputs[*recurrent_state_]) < 4 * elements)) {
    throw InvalidArgument("the state is too small for the batch");
  }
  for (int64_t row = 0; row < count; ++row) {
    const int32_t past = batch[row].past_length, read = writable<int32_t>(inputs[lengths_])[row];
    if (past == 0 || past == read || (past < read && !recurrent_state_)) continue;
    if (past == read + 1) {
      throw InvalidArgument(
          "onnxruntime-genai has not fed the last generated token to the model; after a reply that "
          "did not reach an end token, call get_logits() before append_tokens(). To go on now, "
          "rewind to 0 and append the whole sequence");
    }
    throw InvalidArgument("the model's state does not hold the first " + std::to_string(past) +
                          " tokens of the sequence; rewind to 0 and append the whole sequence");
  }
}

// The inputs of the packed graph, without its indices. A sequence's slot is its row in the batch,
// and so is its one page of the KV cache. The recurrent state holds the pools end to end.
std::vector<Tensor> GenaiAdapter::bind_pools(const std::vector<Tensor>& inputs,
                                             int64_t batch_size) const {
  std::vector<Tensor> pools(executor_->compiled().inputs.size());
  size_t port = generation::kIndexInputs;
  int64_t offset = 0;
  for (const Shape& row : pool_rows_) {
    pools[port++] = {writable<float>(inputs[*recurrent_state_]) + offset, DType::kFloat32,
                     Shape{batch_size} + row};
    offset += batch_size * row.elements();
  }
  for (const auto& [packed_port, cache] : kv_caches_) pools[packed_port] = inputs[cache];
  return pools;
}

void GenaiAdapter::prefill(const std::vector<Tensor>& pools, const std::vector<Sequence>& batch,
                           float* logits, const cpu::Context& threads) const {
  int32_t slot = 0;
  for (const auto& [tokens, past_length] : batch) {
    for (size_t first = 0, end; first < tokens.size(); first = end) {
      end = std::min(first + kPrefillTokens, tokens.size());
      const Sequence chunk{{tokens.begin() + first, tokens.begin() + end},
                           past_length + static_cast<int32_t>(first)};
      step(pools, {chunk}, slot, end == tokens.size() ? logits : nullptr, threads);
    }
    ++slot;
    logits += logit_width_;
  }
}

void GenaiAdapter::decode(const std::vector<Tensor>& pools, const std::vector<Sequence>& batch,
                          float* logits, const cpu::Context& threads) const {
  step(pools, batch, 0, logits, threads);
  for (size_t row = batch.size() - 1; row > 0; --row) {  // genai's rows may be wider
    std::memmove(logits + row * logit_width_, logits + row * signature_->info.vocabulary,
                 token_count_ * sizeof(float));
  }
}

// Writes each sequence's last logits, end to end, unless `logits` is null.
void GenaiAdapter::step(std::vector<Tensor> pools, const std::vector<Sequence>& sequences,
                        int32_t first_slot, float* logits, const cpu::Context& threads) const {
  using namespace generation;
  std::array<std::vector<int32_t>, kIndexInputs> indices;
  indices[kOffsets] = {0};
  for (const auto& [tokens, past_length] : sequences) {
    indices[kInputIds].insert(indices[kInputIds].end(), tokens.begin(), tokens.end());
    indices[kOffsets].push_back(static_cast<int32_t>(indices[kInputIds].size()));
    indices[kSlots].push_back(first_slot++);
    indices[kPastLengths].push_back(past_length);
    if (logits) indices[kLogitRows].push_back(indices[kOffsets].back() - 1);
  }
  indices[kBlockTable] = indices[kSlots];
  for (int input = 0; input < kIndexInputs; ++input) {
    const Shape size{static_cast<int64_t>(indices[input].size())};
    pools[input] = {indices[input].data(), DType::kInt32,
                    input == kBlockTable ? size + Shape{1} : size};
  }
  std::vector<void*> outputs(executor_->compiled().outputs.size());
  outputs[0] = logits;
  for (const auto& [input, output] : signature_->pool_ports) {
    outputs[output] = writable<void>(pools[input]);
  }
  executor_->run(
      std::move(pools), [&](size_t port, const Shape&) { return outputs[port]; }, threads);
}

void verify_genai_weights(const graph::Source& source, const files::Metadata& metadata) {
  std::vector<files::CheckedWeight> weights;
  for (const graph::SourceTensor& constant : source.constants) {
    const auto checksum = metadata.find("ssmrt.crc32." + constant.name);
    const bool is_weight =
        graph::is_activation_type(constant.type) || constant.type == DType::kUInt8;
    if (checksum == metadata.end() || !is_weight) continue;
    size_t bytes = size_of(constant.type);
    for (const int64_t size : constant.shape) bytes *= size;
    weights.push_back(
        {constant.name, {static_cast<const char*>(constant.data), bytes}, checksum->second});
  }
  files::verify(weights, "this folder");
}

}  // namespace ssmrt::ort
