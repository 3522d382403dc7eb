#include "generation/signature.h"

#include "ops/replay.h"

namespace ssmrt::generation {
namespace {

constexpr const char* kIndexNames[kIndexInputs] = {"input_ids",    "offsets",    "slots",
                                                   "past_lengths", "logit_rows", "block_table"};
constexpr const char* kHiddenStates = "hidden_states";
// runtime/format/prediction_head.py defines these two.
constexpr const char *kTokenStates = "token_states", *kHeadKey = "ssmrt.prediction_head";

// -1 if it is not there.
int position_of(const std::vector<std::string>& names, std::string_view name) {
  const auto found = std::find(names.begin(), names.end(), name);
  return found == names.end() ? -1 : static_cast<int>(found - names.begin());
}

[[noreturn]] void refuse(const std::string& reason) {
  throw Unsupported("the graph is not an exported language model, as " + reason);
}

SsmrtTensorInfo describe(const std::string& name, const Shape& row, int first_axis, DType type) {
  return {name.c_str(),
          row.begin(),
          static_cast<int32_t>(row.rank()),
          first_axis,
          static_cast<int32_t>(type),
          false};
}

}  // namespace

int64_t row_elements(const SsmrtTensorInfo& tensor) {
  return Shape(tensor.row_shape, tensor.row_rank).elements();
}

void expose_hidden_states(graph::Source& source, const files::Metadata& metadata) {
  std::vector<graph::SourceNode>& nodes = source.nodes;
  const auto selects_rows = [](const graph::SourceNode& node) {
    return node.type == "Gather" && node.inputs.size() == 2 && node.inputs[1] == "logit_rows";
  };
  if (position_of(source.outputs, kHiddenStates) >= 0) return;
  if (std::count_if(nodes.begin(), nodes.end(), selects_rows) != 1) return;
  const auto gather = std::find_if(nodes.begin(), nodes.end(), selects_rows);
  if (position_of(source.outputs, gather->outputs[0]) >= 0) return;
  const std::string every_row = gather->inputs[0], chosen_rows = gather->outputs[0];
  const auto expose = [&](const std::string& value, const char* name) {
    nodes.push_back({name, "", "Identity", {value}, {name}, {}});
    source.outputs.push_back(name);
  };
  expose(chosen_rows, kHiddenStates);
  if (metadata.count(kHeadKey)) expose(every_row, kTokenStates);
}

void tie_token_states(graph::Source& source) {
  for (graph::SourceTensor& input : source.inputs) {
    if (input.name == kTokenStates) input.rows_of = kIndexNames[kInputIds];
  }
}

Signature::Signature(const graph::Compiled& compiled, const graph::Device& device,
                     const files::Metadata& entries)
    : metadata(entries), language(files::read_language(entries)), output_names_(compiled.outputs) {
  const graph::Program& program = compiled.common.program;
  for (const graph::SourceTensor& input : compiled.inputs) input_names_.push_back(input.name);
  for (const graph::View& view : program.outputs) output_rows_.push_back(view.shape);
  size_t known_inputs = 0;
  for (int input = 0; input < kIndexInputs; ++input) {
    const int port = index_ports[input] = position_of(input_names_, kIndexNames[input]);
    if (port < 0) continue;
    const graph::SourceTensor& declared = compiled.inputs[port];
    const bool is_integer = declared.type == DType::kInt32 || declared.type == DType::kInt64;
    known_inputs += is_integer && declared.shape.size() == (input == kBlockTable ? 2 : 1);
  }
  if (const int port = position_of(input_names_, kTokenStates); port >= 0) {
    const graph::SourceTensor& declared = compiled.inputs[port];
    if (declared.type == DType::kFloat32 && declared.shape.size() == 2 && declared.shape[1] > 0) {
      token_states_port = port;
      token_state_width = declared.shape[1];
      ++known_inputs;
    }
  }
  add_pools(program);
  add_outputs(program);
  if (index_ports[kInputIds] < 0 || known_inputs + pools.size() != input_names_.size()) {
    refuse("its inputs are not packed tokens and state pools");
  }
  const auto is_logits = [](const SsmrtTensorInfo& output) {
    return output.name == std::string_view("logits") && output.first_axis == SSMRT_OUTPUT_ROWS &&
           output.element_type == SSMRT_FLOAT32 && output.row_rank == 1;
  };
  logits = std::find_if(outputs.begin(), outputs.end(), is_logits) - outputs.begin();
  if (logits == outputs.size()) refuse("it has no fp32 logits for the rows in logit_rows");
  info.vocabulary = row_elements(outputs[logits]);
  info.token_count = language.token_count ? language.token_count : info.vocabulary;
  if (info.token_count < 1 || info.token_count > std::min<int64_t>(info.vocabulary, 1 << 30)) {
    refuse("its token count does not fit its logits");
  }
  add_rings(program, !device.is_in_host_memory());
  const auto or_null = [](const std::string& text) {
    return text.empty() ? nullptr : text.c_str();
  };
  info.family = language.family.c_str();
  info.tokenizer = or_null(language.tokenizer);
  info.chat_template = or_null(language.chat_template);
  info.end_tokens = language.end_tokens.data();
  info.end_token_count = static_cast<int64_t>(language.end_tokens.size());
  info.context_limit = language.context_limit;
  info.pools = pools.data();
  info.outputs = outputs.data();
  info.pool_count = static_cast<int32_t>(pools.size());
  info.output_count = static_cast<int32_t>(outputs.size());
}

void Signature::add_pools(const graph::Program& program) {
  for (const graph::Step& step : program.steps) {
    const auto* call = std::get_if<graph::OpStep>(&step);
    for (size_t port = 0; call && port < call->outputs.size(); ++port) {
      const graph::View pool = call->pool_of(port);
      if (!pool) continue;
      const Ports ports{program[pool].port, program[call->outputs[port]].port};
      const Shape& row = output_rows_[ports.output];
      const bool is_paged = bool(call->input("block_table"));
      if (is_paged && row.rank() != 3) refuse("its KV cache is not (pages, heads, tokens, size)");
      if (is_paged) info.page_size = row[1];
      pool_ports.push_back(ports);
      pools.push_back(describe(input_names_[ports.input], row, is_paged ? SSMRT_PAGES : SSMRT_SLOTS,
                               program[pool].type));
      pools.back().follows_state_type = call->op->schema.outputs[port].holds == Holds::kState;
    }
  }
}

// A model takes drafts only if every op that knows of sequences has a ring or a KV cache.
void Signature::add_rings(const graph::Program& program, bool is_on_gpu) {
  constexpr int32_t kMostDraftsWithoutRings = 15;
  std::map<int, RingLayout> found;
  int64_t deferrable = 0;
  bool may_defer = true;
  for (const graph::Step& step : program.steps) {
    const auto* call = std::get_if<graph::OpStep>(&step);
    if (!call || !call->input("offsets")) continue;
    const auto reads = [&](IndexInput input) {
      const graph::View view = call->input(kIndexNames[input]);
      return view && program[view].port == index_ports[input];
    };
    if (!reads(kOffsets) || !reads(kPastLengths)) return;
    if (call->is("CachedAttention")) continue;
    const auto reverses = [](const Attribute& attribute) {
      return attribute.name == std::string_view("reverse") && std::get<int64_t>(attribute.value);
    };
    const auto row_shape = [&](const char* name) { return call->input(name).shape; };
    const auto layout = ring_layout(call->op->schema.type, row_shape, is_on_gpu);
    const graph::View state = call->input("state");
    if (!layout || !state || !reads(kSlots) ||
        std::any_of(call->attributes.begin(), call->attributes.end(), reverses)) {
      return;
    }
    found[program[state].port] = *layout;
    if (call->is("CausalConv1d")) continue;
    // Mamba-1 would pay an exponential for each element of every entry, and MIMO two terms a rank.
    const bool is_siso = call->is("Mamba3Scan") && row_shape("B")[0] == 1;
    may_defer &= call->is("SSDScan") || is_siso || call->is("GatedDeltaRule");
    deferrable = std::max(deferrable, state.width());
  }
  rings = std::move(found);
  deferrable_elements = may_defer ? deferrable : 0;
  for (const auto& [port, layout] : rings) info.ring_bytes += layout.slot_floats * sizeof(float);
  info.max_drafts = rings.empty() ? kMostDraftsWithoutRings : kRingTokens - 1;
}

void Signature::add_outputs(const graph::Program& program) {
  for (const graph::View& view : program.outputs) {
    const graph::Buffer& buffer = program[view];
    const bool is_by_token = buffer.counted_by == index_ports[kInputIds];
    if (!is_by_token && buffer.counted_by != index_ports[kLogitRows]) continue;
    output_ports.push_back({-1, buffer.port});
    outputs.push_back(describe(output_names_[buffer.port], output_rows_[buffer.port],
                               is_by_token ? SSMRT_TOKENS : SSMRT_OUTPUT_ROWS, buffer.type));
  }
}

size_t Signature::find_output(std::string_view name) const {
  std::string known;
  for (size_t at = 0; at < outputs.size(); ++at) {
    if (name == outputs[at].name) return at;
    known += (at ? ", " : "") + std::string(outputs[at].name);
  }
  throw InvalidArgument("the model has no output '" + std::string(name) + "'; it has " + known);
}

}  // namespace ssmrt::generation
