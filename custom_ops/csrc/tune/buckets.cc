#include "tune/buckets.h"

namespace ssmrt::tune {
namespace {

std::string type(DType activations) {
  return activations == DType::kFloat32 ? "fp32" : activations == DType::kFloat16 ? "fp16" : "bf16";
}

std::string exact(const char* name, int64_t size) {
  return std::string(" ") + name + "=" + std::to_string(size);
}

std::string rough(const char* name, int64_t size) {
  int64_t limit = 1;
  while (limit < size) limit *= 2;
  return std::string(" ") + name + "<=" + std::to_string(limit);
}

std::string flag(const char* name, bool set) { return set ? std::string(" ") + name : ""; }

std::string part(const Sequences& sequences) {
  return rough("sequences", sequences.count) + rough("length", sequences.max_length) +
         rough("tokens", sequences.tokens);
}

std::string part(const AttentionHeads& heads) {
  return exact("heads", heads.count) + exact("kv_heads", heads.kv_count) +
         exact("head_dim", heads.head_dim) + exact("value_dim", heads.value_dim) +
         exact("window", heads.window);
}

std::string part(const char* name, const DepthwiseConv::Axis& axis) {
  return rough(name, axis.output) + exact("taps", axis.taps) + exact("stride", axis.stride) +
         exact("dilation", axis.dilation);
}

template <typename Scan>
std::string scan_heads(const Scan& op) {
  return exact("heads", op.heads) + exact("head_dim", op.head_dim) + exact("groups", op.groups) +
         exact("d_state", op.d_state);
}

}  // namespace

std::string bucket(const Attention& op) {
  return type(op.type) + part(op.heads) + flag("causal", op.causal) +
         flag("masked", op.mask.data || op.bias.data) + part(op.queries) +
         rough("keys", op.keys.max_length);
}

std::string bucket(const CachedAttention& op) {
  return type(op.type) + part(op.heads) + exact("page", op.page_size) + part(op.sequences) +
         rough("context", op.max_context);
}

std::string bucket(const CausalConv1d& op) {
  return type(op.type) + exact("channels", op.channels) + exact("width", op.width) +
         part(op.sequences);
}

std::string bucket(const DepthwiseConv& op) {
  return type(op.type) + exact("channels", op.channels) + exact("multiplier", op.multiplier) +
         flag("channels_last", op.channels_last) + rough("batch", op.batch) +
         part("rows", op.rows) + part("columns", op.columns);
}

std::string bucket(const Mamba3Scan& op) {
  return type(op.type) + scan_heads(op) + exact("rank", op.rank) + part(op.sequences);
}

std::string bucket(const Moe& op) {
  return type(op.type) + exact("width", op.width) + exact("hidden", op.hidden) +
         exact("experts", op.experts) + exact("top_k", op.top_k) + flag("gated", op.gated) +
         (op.quantized ? exact("bits", op.in_tiles.bits) : "") + rough("tokens", op.tokens);
}

std::string bucket(const QuantizedEmbedding& op) {
  return "fp32" + exact("bits", op.weight.bits) + exact("width", op.width) +
         rough("tokens", op.tokens);
}

std::string bucket(const QuantizedLinear& op) {
  return type(op.type) + exact("bits", op.weight.bits) + exact("inputs", op.inputs) +
         exact("features", op.features) + rough("tokens", op.tokens);
}

std::string bucket(const RmsNorm& op) {
  return type(op.type) + exact("width", op.width) + exact("group_size", op.group_size) +
         flag("residual", op.residual) + flag("gate", op.gate.data) + rough("tokens", op.tokens);
}

std::string bucket(const SelectiveScan& op) {
  return type(op.type) + exact("channels", op.channels) + exact("groups", op.groups) +
         exact("d_state", op.d_state) + part(op.sequences);
}

std::string bucket(const SsdScan& op) {
  return type(op.type) + scan_heads(op) + part(op.sequences);
}

}  // namespace ssmrt::tune
