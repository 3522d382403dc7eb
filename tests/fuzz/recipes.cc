// Each op's valid calls, written from docs/ops.md.
#include <numeric>

#include "problem.h"

namespace ssmrt::fuzz {
namespace {

void draw_flags(Problem& p, std::initializer_list<const char*> names) {
  for (const char* name : names) p.set(name, p.random.below(2));
}

void draw_word(Problem& p, const char* name, std::initializer_list<const char*> words) {
  p.set(name, std::string(p.random.pick(words)));
}

void draw_activation(Problem& p) {
  draw_word(p, "activation", {"none", "relu", "relu2", "relu6", "silu", "gelu", "hardswish"});
}

// Sizes that an index input must spell out cannot be vast.
int64_t listable(int64_t size) { return size <= 1 << 14 ? size : throw Oversized{}; }

Sizes shuffled(Problem& p, int64_t count) {
  Sizes order(listable(count));
  std::iota(order.begin(), order.end(), 0);
  for (int64_t i = 1; i < count; ++i) std::swap(order[i], order[p.random.below(i + 1)]);
  return order;
}

// Returns the lengths.
Sizes put_offsets(Problem& p) {
  Sizes lengths(listable(p.count(9))), offsets{0};
  for (int64_t& length : lengths) {
    length = p.random.one_in(4) ? 1 : listable(p.count(300));
    offsets.push_back(offsets.back() + length);
  }
  p.put_indices("offsets", {static_cast<int64_t>(offsets.size())}, offsets);
  return lengths;
}

int64_t packed_tokens(Problem& p) { return p.input("offsets").indices.back(); }

Sizes any_token_axes(Problem& p) {
  Sizes axes(p.random.below(4));
  for (int64_t& size : axes) size = p.count(axes.size() == 1 ? 600 : 20);
  return axes;
}

// The sequences of a recurrent op, dense or packed.
struct Batch {
  explicit Batch(Problem& p) {
    if (p.random.one_in(3)) {
      tokens = {p.count(5), p.count(300)};
      pool = {tokens[0]};
      has_state = p.random.one_in(2);
      return;
    }
    const int64_t count = put_offsets(p).size();
    const bool has_slots = !p.random.one_in(3);
    tokens = {packed_tokens(p)};
    pool = {has_slots ? count + p.random.below(3) : count};
    has_state = has_slots || p.random.one_in(2);
    if (has_slots) p.put_indices("slots", {count}, shuffled(p, pool[0]));
    Sizes past(count);
    for (int64_t& length : past) length = p.random.pick<int64_t>({0, 1, 70, INT32_MAX});
    if (p.random.one_in(2)) p.put_indices("past_lengths", {count}, past);
  }

  void put_state(Problem& p, const char* name, const Sizes& row) const {
    p.costs(tokens + row);
    if (has_state) p.put(name, pool + row);
  }

  // The rest of a Mamba-1 or Mamba-2 scan, or of its backward pass.
  void put_scan(Problem& p, const Sizes& channels, int64_t groups, int64_t d_state) const {
    for (const char* name : {"x", "z"}) p.offer_rows(name, tokens, channels);
    for (const char* name : {"B", "C"}) p.offer_rows(name, tokens, {groups, d_state});
    p.offer_rows("dt", tokens, {channels[0]});
    p.offer("D", p.random.one_in(2) ? channels : Sizes{channels[0]});
    p.offer("dt_bias", {channels[0]});
    put_state(p, "state", channels + Sizes{d_state});
    draw_flags(p, {"dt_softplus"});
    if (p.op.schema.inputs.back().name != "new_state_gradient") return;
    p.offer_rows("y_gradient", tokens, channels);
    p.put("new_state_gradient", pool + channels + Sizes{d_state});
  }

  Sizes tokens, pool;
  bool has_state;
};

void ssd_scan(Problem& p) {
  const int64_t G = p.size(4), H = product({G, p.size(9)}), P = p.size(200), N = p.size(300);
  Batch(p).put_scan(p, {H, P}, G, N);
  p.put("A", {H});
  if (p.op.schema.type == std::string("SSDScan")) draw_flags(p, {"reverse"});
}

void selective_scan(Problem& p) {
  const int64_t G = p.size(4), channels = product({G, p.size(600)}), N = p.size(300);
  Batch(p).put_scan(p, {channels}, G, N);
  p.put("A", {channels, N});
  draw_flags(p, {"reverse"});
}

void mamba3_scan(Problem& p) {
  const Batch batch(p);
  const int64_t G = p.size(3), H = product({G, p.size(4)}), P = p.size(130), N = p.size(270),
                R = p.size(20), J = p.random.one_in(3) ? N / 2 : p.random.below(N / 2 + 1);
  p.costs(batch.tokens + Sizes{H, P, N, R});
  for (const char* name : {"x", "z"}) p.offer_rows(name, batch.tokens, {H, P});
  for (const char* name : {"dt", "A", "trap"}) p.offer_rows(name, batch.tokens, {H});
  for (const char* name : {"B", "C"}) p.offer_rows(name, batch.tokens, {R, G, N});
  p.offer_rows("angles", batch.tokens, {p.random.one_in(2) ? H : 1, J});
  for (const char* name : {"B_bias", "C_bias"}) p.put(name, {H, R, N});
  for (const char* name : {"D", "dt_bias"}) p.offer(name, {H});
  for (const char* name : {"mimo_x", "mimo_z", "mimo_o"}) p.offer(name, {H, R, P});
  p.offer("norm_weight", {H, P});
  batch.put_state(p, "angle_state", {H, J});
  batch.put_state(p, "state", {H, P, N});
  batch.put_state(p, "k_state", {R, H, N});
  batch.put_state(p, "x_state", {H, P});
  draw_word(p, "decay", {"heavy_tail", "softplus", "none"});
  draw_flags(p, {"interleaved"});
}

void gated_delta_rule(Problem& p) {
  const Batch batch(p);
  const int64_t G = p.size(4), H = product({G, p.size(5)}), K = p.size(300), V = p.size(200);
  const Sizes gate = p.random.one_in(2) ? Sizes{H} : Sizes{H, K};
  for (const char* name : {"q", "k"}) p.offer_rows(name, batch.tokens, {G, K});
  p.offer_rows("v", batch.tokens, {H, V});
  p.offer_rows("g", batch.tokens, gate);
  p.offer_rows("beta", batch.tokens, {H});
  if (p.random.one_in(2)) {
    p.put("A", {H});
    p.offer("dt_bias", gate);
  }
  batch.put_state(p, "state", {H, V, K});
  draw_flags(p, {"normalize", "beta_sigmoid"});
}

void causal_conv1d(Problem& p) {
  const Batch batch(p);
  const int64_t channels = p.size(2000), width = p.size(140);
  p.offer_rows("x", batch.tokens, {channels});
  p.put("weight", {channels, width});
  p.offer("bias", {channels});
  batch.put_state(p, "state", {width - 1, channels});
  draw_word(p, "activation", {"none", "silu"});
}

// Draws the attribute `orders` of a directional op, and returns how many there are.
int64_t draw_orders(Problem& p) {
  Sizes orders(1 + p.random.below(8));
  for (int64_t& order : orders) order = p.random.below(8);
  p.set("orders", orders);
  return orders.size();
}

Sizes grid_of_tokens(Problem& p) {
  if (p.random.one_in(2)) return {p.count(5), p.count(300)};
  return {p.count(3), p.count(20), p.count(20)};
}

void directional_scan(Problem& p) {
  const int64_t K = draw_orders(p), width = p.size(200), channels = product({K, width}),
                N = p.size(70), rank = p.random.one_in(3) ? 0 : p.size(70);
  const Sizes tokens = grid_of_tokens(p);
  p.costs(tokens + Sizes{channels, std::max(N, rank)});
  p.offer_rows("x", tokens, {p.random.one_in(2) ? width : channels});
  p.offer_rows("dt", tokens, {rank ? product({K, rank}) : channels});
  for (const char* name : {"B", "C"}) p.offer_rows(name, tokens, {product({K, N})});
  p.offer_rows("z", tokens, {width});
  p.put("A", {channels, N});
  for (const char* name : {"D", "dt_bias"}) p.offer(name, {channels});
  if (rank) p.put("dt_weight", {channels, rank});
  draw_flags(p, {"dt_softplus"});
}

void directional_conv1d(Problem& p) {
  const int64_t channels = p.size(500), filters = product({draw_orders(p), channels}),
                width = p.size(140);
  const Sizes tokens = grid_of_tokens(p);
  p.costs(tokens + Sizes{filters, std::max<int64_t>(width, 16)});
  p.offer_rows("x", tokens, {channels});
  p.put("weight", {filters, width});
  p.offer("bias", {filters});
  draw_word(p, "activation", {"none", "silu"});
}

void depthwise_conv(Problem& p) {
  const int64_t axes = 1 + p.random.below(2), channels = p.size(200),
                filters = product({channels, p.size(5)}), batch = p.count(3);
  const auto step = [&](int64_t usual) {
    return std::min<int64_t>(p.size(p.random.one_in(8) ? 1 << 24 : usual), 1 << 24);
  };
  Sizes space, taps, strides, dilations, pads(2 * axes), outputs;
  for (int64_t axis = 0; axis < axes; ++axis) {
    space.push_back(p.size(axes == 1 ? 9000 : 260));
    taps.push_back(listable(p.size(40)));
    strides.push_back(step(5));
    dilations.push_back(step(4));
    const int64_t reach = (taps[axis] - 1) * dilations[axis] + 1;
    pads[axis] = p.random.pick({int64_t{0}, reach / 2, reach - 1, step(20)});
    pads[axes + axis] = std::max(step(20) - 1, reach - pads[axis] - std::min(space[axis], reach));
    if (std::max(pads[axis], pads[axes + axis]) > 1 << 24) throw Oversized{};
    const int64_t padded = std::min<int64_t>(space[axis], 1 << 30) + pads[axis] + pads[axes + axis];
    outputs.push_back((padded - reach) / strides[axis] + 1);
  }
  p.costs(Sizes{batch, filters} + outputs + taps);
  const bool last = p.random.one_in(2);
  p.put("x", Sizes{batch} + (last ? space + Sizes{channels} : Sizes{channels} + space));
  p.put("weight", Sizes{filters} + taps);
  p.offer("bias", {filters});
  p.set("strides", strides);
  p.set("dilations", dilations);
  p.set("pads", pads);
  p.set("channels_last", int64_t{last});
  draw_activation(p);
}

void draw_window(Problem& p) {
  p.set("window", p.random.pick<int64_t>({0, 0, p.size(400), INT32_MAX}));
}

void attention(Problem& p) {
  const int64_t G = p.size(4), H = product({G, p.size(9)}), D = p.size(256), V = p.size(256);
  Sizes queries, keys;
  if (p.random.one_in(3)) {
    put_offsets(p);
    queries = keys = {packed_tokens(p)};
  } else {
    queries = {p.count(4), p.count(600)};
    keys = {queries[0], p.count(2000)};
    for (const char* name : {"mask", "bias"}) {
      Sizes scores{queries[0], H, queries[1], keys[1]};
      for (int64_t& size : scores) size = p.random.one_in(2) ? 1 : size;
      p.offer(name, scores);
    }
  }
  p.costs(queries + Sizes{keys.back(), H, std::max(D, V)});
  p.offer_rows("q", queries, {H, D});
  p.offer_rows("k", keys, {G, D});
  p.offer_rows("v", keys, {G, V});
  draw_flags(p, {"causal", "align_end"});
  draw_window(p);
}

void cached_attention(Problem& p) {
  const int64_t G = p.size(3), H = product({G, p.size(9)}), D = p.size(256), page = p.size(260);
  const Sizes lengths = put_offsets(p);
  const int64_t count = lengths.size(), tokens = packed_tokens(p);
  Sizes past, used;
  int64_t width = p.random.below(2), pages = p.random.below(2), longest = 0;
  for (int64_t length : lengths) {
    const int64_t context = past.emplace_back(listable(p.count(2000))) + length;
    pages += used.emplace_back(context ? (context - 1) / page + 1 : 0);
    width = std::max(width, used.back());
    longest = std::max(longest, context);
  }
  p.costs({tokens, longest, H, D});
  Sizes table(listable(count * width), -1), unused = shuffled(p, pages);
  for (int64_t b = 0; b < count; ++b) {
    for (int64_t i = 0; i < used[b]; ++i, unused.pop_back()) table[b * width + i] = unused.back();
  }
  p.offer_rows("q", {tokens}, {H, D});
  for (const char* name : {"k", "v"}) p.offer_rows(name, {tokens}, {G, D});
  for (const char* name : {"key_pool", "value_pool"}) p.put(name, {pages, G, page, D});
  p.put_indices("past_lengths", {count}, past);
  p.put_indices("block_table", {count, width}, table);
  p.offer("frequencies", {p.random.below(D / 2 + 1)});
  draw_flags(p, {"interleaved"});
  draw_window(p);
}

void rms_norm(Problem& p) {
  const Sizes tokens = any_token_axes(p);
  const int64_t group = p.size(3000), width = product({group, p.size(9)});
  p.costs(tokens + Sizes{width});
  for (const char* name : {"x", "gate"}) p.offer_rows(name, tokens, {width});
  for (const char* name : {"weight", "bias"}) p.offer(name, {width});
  p.offer("residual", tokens + Sizes{width});
  p.set("group_size", p.random.one_in(2) ? group : 0);
  draw_flags(p, {"norm_before_gate", "subtract_mean"});
}

Sizes tiled(int64_t bits, int64_t outputs, int64_t inputs) {
  return {(outputs - 1) / 32 + 1, (inputs - 1) / 32 + 1, 64 + 128 * bits};
}

void moe(Problem& p) {
  const Sizes tokens = any_token_axes(p);
  const bool quantized = p.op.schema.inputs[2].holds == Holds::kBytes;
  const auto side = [&] { return quantized ? product({32, p.size(9)}) : p.size(600); };
  const int64_t width = side(), hidden = side(), inner = product({hidden, 1 + p.random.below(2)});
  const int64_t groups = listable(p.size(8)), each = listable(p.size(128)), E = groups * each;
  const int64_t top_groups = 1 + p.random.below(groups), bits = p.random.pick({4, 8});
  const int64_t top_k = std::min(p.size(each * top_groups), each * top_groups);
  p.costs(tokens + Sizes{top_k, width, hidden / (quantized ? 8 : 1)});
  p.put("x", tokens + Sizes{width});
  p.put("router_logits", tokens + Sizes{E});
  p.put("w_in", Sizes{E} + (quantized ? tiled(bits, inner, width) : Sizes{inner, width}));
  p.put("w_out", Sizes{E} + (quantized ? tiled(bits, width, hidden) : Sizes{width, hidden}));
  p.offer("score_bias", {E});
  p.set("groups", groups);
  p.set("top_groups", top_groups);
  p.set("top_k", top_k);
  draw_word(p, "scoring", {"softmax", "sigmoid"});
  draw_flags(p, {"normalize"});
  draw_activation(p);
}

void quantized_linear(Problem& p) {
  const Sizes tokens = any_token_axes(p);
  const int64_t inputs = p.size(3000), features = p.size(1100);
  p.costs(tokens + Sizes{inputs, features});
  p.offer_rows("x", tokens, {inputs});
  p.put("weight", tiled(p.random.pick({4, 8}), features, inputs));
  p.offer("bias", {features});
  p.set("features", features);
}

void quantized_embedding(Problem& p) {
  const Sizes tokens = any_token_axes(p);
  const int64_t rows = p.size(1000), width = p.size(1000);
  p.costs(tokens + Sizes{width});
  Sizes ids(listable(product(tokens)));
  for (int64_t& id : ids) id = p.random.below(rows);
  p.put("weight", tiled(p.random.pick({4, 8}), rows, width));
  p.put_indices("ids", tokens, ids);
  p.set("rows", rows);
  p.set("width", width);
}

}  // namespace

void follow_recipe(Problem& problem) {
  static const std::map<std::string, void (*)(Problem&)> kRecipes = {
      {"Attention", attention},
      {"CachedAttention", cached_attention},
      {"CausalConv1d", causal_conv1d},
      {"DepthwiseConv", depthwise_conv},
      {"DirectionalConv1d", directional_conv1d},
      {"DirectionalScan", directional_scan},
      {"GatedDeltaRule", gated_delta_rule},
      {"Mamba3Scan", mamba3_scan},
      {"MoE", moe},
      {"QuantizedEmbedding", quantized_embedding},
      {"QuantizedLinear", quantized_linear},
      {"QuantizedMoE", moe},
      {"RMSNorm", rms_norm},
      {"SSDScan", ssd_scan},
      {"SSDScanBackward", ssd_scan},
      {"SelectiveScan", selective_scan},
      {"SelectiveScanBackward", selective_scan},
  };
  const std::string type = problem.op.schema.type;
  require(kRecipes.count(type), type + " needs a recipe in " __FILE__);
  kRecipes.at(type)(problem);
}

}  // namespace ssmrt::fuzz
