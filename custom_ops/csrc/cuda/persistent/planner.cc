#include "cuda/persistent/planner.h"

#include <algorithm>
#include <tuple>

#include "core/binder.h"

namespace ssmrt::cuda::persistent {
namespace {

constexpr int64_t kMostWidth = 1 << 24;
// Each query head reads the KV cache for itself, from L2. That may cost about as many bytes as L2
// serves in the time that the kernel saves on a GEMV; beyond that, separate kernels are faster.
constexpr int64_t kRereadBytesPerGemv = 8 << 20;

int64_t divided(int64_t a, int64_t b) { return (a + b - 1) / b; }

void require(bool holds, Declined reason) {
  if (!holds) throw Refusal{reason};
}

bool is_aligned(const void* data) { return reinterpret_cast<uintptr_t>(data) % 16 == 0; }

void prefetch(Instruction& instruction, const void* data, int64_t bytes, bool is_pool = false) {
  if (!data || !is_aligned(data) || bytes % 16 || bytes > INT32_MAX) return;
  for (Prefetch& entry : instruction.prefetches) {
    if (entry.data) continue;
    entry = {data, static_cast<int>(bytes), is_pool};
    return;
  }
}

Function function_of(Activation activation) {
  if (activation == Activation::kSilu) return Function::kSilu;
  if (activation == Activation::kRelu) return Function::kRelu;
  if (activation == Activation::kRelu2) return Function::kRelu2;
  if (activation == Activation::kGelu) return Function::kGelu;
  require(activation == Activation::kNone, Declined::kOption);
  return Function::kNone;
}

// A pool that is not updated in place would have to be copied first.
struct PlannedMemory final : DeviceMemory {
  explicit PlannedMemory(const Mirror& sent) : indices(sent) {}
  void copy(void*, const void*, int64_t) override { throw Refusal{Declined::kOption}; }
  const int32_t* upload(const int32_t* given, int64_t) override { return indices.on_device(given); }

  const Mirror& indices;
};

}  // namespace

void Planner::add(const Schema& schema, Call& call, const Mirror& indices) {
  require(!call.packing(), Declined::kOption);
  PlannedMemory memory(indices);
  Binder binder(schema, call, memory);
  if (&schema == &RmsNorm::schema()) return add(RmsNorm::bind(binder));
  if (&schema == &SsdScan::schema()) return add(SsdScan::bind(binder));
  if (&schema == &CachedAttention::schema()) return add(CachedAttention::bind(binder));
  if (&schema == &Moe::schema()) return add(Moe::bind(binder));
  throw Refusal{Declined::kOption};
}

Program Planner::finish(int shared_memory) {
  require(sequence_ && gemvs_, Declined::kOption);
  require(reread_bytes_ <= gemvs_ * kRereadBytesPerGemv, Declined::kTooLarge);
  std::optional<Program> program = schedule_.finish(shared_memory);
  require(program.has_value(), Declined::kTooLarge);
  program->slot = sequence_->slots;
  program->past_length = sequence_->past_lengths;
  return std::move(*program);
}

// A copy or a cast costs nothing, since its result is the same vector.
void Planner::add(const Pointwise& map) {
  require(map.rows == 1, Declined::kShape);
  const bool looks_up = map.x_rows && !written_.count(static_cast<const char*>(map.x.data));
  const Slice x =
      looks_up ? load(map.x, map.x_rows, map.width) : find(map.x.data, map.x.type, map.width);
  std::optional<Slice> other;
  if (map.other.data) other = find(map.other.data, map.other.type, map.width);
  define(map.y.data, map.y.type, add_map(x, other, map.epilogue));
}

Slice Planner::add_map(Slice x, std::optional<Slice> other, const Epilogue& epilogue) {
  const Epilogue alone{epilogue.function, epilogue.scale};
  if (!alone.is_identity()) x = add_copy(x, std::nullopt, alone);
  if (epilogue.combine == Combine::kNone) return x;
  require(other.has_value(), Declined::kOption);
  // The kernel reads `other` first, so that should be the one that is ready first.
  if (schedule_.level(*other) > schedule_.level(x)) std::swap(x, *other);
  const Slice y = add_copy(x, other, {Function::kNone, 1, epilogue.combine});
  if (epilogue.combine == Combine::kAdd) sums_.emplace(y.value, std::pair(x, *other));
  return y;
}

Slice Planner::add_copy(Slice x, std::optional<Slice> other, const Epilogue& epilogue) {
  Map& map = schedule_.add(Kind::kMap).map;
  schedule_.reads(map.x, in_fours(x));
  if (other) schedule_.reads(map.other, in_fours(*other));
  map.width = x.width;
  map.epilogue = epilogue;
  return schedule_.writes_new(map.y, Space::kShared, x.width);
}

void Planner::add(const RmsNorm& op) {
  if (op.tokens) define(op.y, op.type, add_norm(op));
}

Slice Planner::add_norm(const RmsNorm& op) {
  require(op.tokens == 1 && op.group_size % 4 == 0, Declined::kShape);
  require(!op.bias && !op.subtract_mean, Declined::kOption);
  require(is_aligned(op.weight), Declined::kAlignment);
  Slice x = find(op.x.data, op.type, op.width);
  std::optional<Slice> addend, residual, gate;
  // The norm repeats a sum of two branches, whose Map then drops out if nothing else reads it.
  if (const auto sum = sums_.find(x.value);
      sum != sums_.end() && sum->second.first.width == x.width) {
    std::tie(x, addend) = sum->second;
  }
  if (op.residual) residual = in_shared(find(op.residual, DType::kFloat32, op.width));
  if (op.gate.data) gate = find(op.gate.data, op.type, op.width);

  Instruction& instruction = schedule_.add(Kind::kNorm);
  Norm& norm = instruction.norm;
  schedule_.reads(norm.x, in_fours(x));
  if (addend) schedule_.reads(norm.addend, *addend);
  if (residual) schedule_.reads(norm.residual, *residual);
  if (gate) schedule_.reads(norm.gate, in_fours(*gate));
  prefetch(instruction, norm.weight = op.weight, sizeof(float) * op.width);
  norm.groups = op.width / op.group_size;
  norm.group_size = op.group_size;
  norm.part_size = 128 * divided(op.group_size, 128 * std::max(kConsumerWarps / norm.groups, 1));
  norm.parts = Divisor::of(divided(op.group_size, norm.part_size));
  norm.eps = op.eps;
  norm.inverse_size = 1.0f / op.group_size;
  norm.norm_before_gate = op.norm_before_gate;
  norm.divides = true;
  schedule_.writes_new(norm.scratch, Space::kShared,
                       kConsumerWarps * std::min(norm.groups, kConsumerWarps));
  const Slice y = schedule_.writes_new(norm.y, Space::kShared, op.width);
  if (residual) {
    define(op.sum, DType::kFloat32, schedule_.writes_new(norm.sum, Space::kShared, op.width));
  }
  return y;
}

// An epilogue's other operand is left to a Map, so that the GEMV need not wait for it.
Fused Planner::add(const Gemm& gemm) {
  require(gemm.m == 1, Declined::kShape);
  require(!gemm.quantized.data, Declined::kType);
  require(std::max(gemm.n, gemm.k) <= kMostWidth, Declined::kTooLarge);
  const Slice x = gemm.norm.present ? add_norm(gemm.norm_into(nullptr))
                                    : find(gemm.x.data, gemm.x.type, gemm.k);
  const bool combines = gemm.other.data && !gemm.second.weight;
  Gemv gemv{};
  gemv.weights[0] = static_cast<const char*>(gemm.projection.weight);
  gemv.weights[1] = static_cast<const char*>(gemm.second.weight);
  gemv.biases[0] = gemm.projection.bias;
  gemv.biases[1] = gemm.second.bias;
  gemv.weight_type = gemm.weight_type();
  gemv.bias_type = gemm.x.type;
  gemv.n = gemm.n;
  gemv.k = gemm.k;
  gemv.choices = 1;
  gemv.epilogue = gemm.epilogue;
  if (combines) gemv.epilogue.combine = Combine::kNone;
  if (!combines && !is_in_arena(gemm.y.data)) gemv.output = gemm.y.data;
  gemv.output_type = gemm.y.type;
  if (gemm.convolution) {
    require(!combines, Declined::kOption);
    add_convolution(gemv, gemm);
  }

  Slice y = add_gemv(gemv, x, std::nullopt);
  if (combines) {
    const Slice other = find(gemm.other.data, gemm.other.type, gemm.n);
    y = add_map(y, other, {Function::kNone, 1, gemm.epilogue.combine});
  }
  define(gemm.y.data, gemm.y.type, y, gemv.output);
  if (const CausalConv1d* op = gemm.convolution) {
    define(op->y, op->type, {y.value, gemv.convolution.first, op->channels});
  }
  return {gemm.convolution != nullptr};
}

void Planner::add_convolution(Gemv& gemv, const Gemm& gemm) {
  const CausalConv1d& op = *gemm.convolution;
  note_sequence(op.sequences);
  require(op.width > 1 && op.width <= kMostTaps, Declined::kShape);
  require(op.state.in == op.state.out, Declined::kOption);
  gemv.convolution = {op.weight,
                      op.bias,
                      static_cast<float*>(op.state.out),
                      static_cast<int>(gemm.first_channel()),
                      static_cast<int>(op.channels),
                      static_cast<int>(op.width),
                      op.silu};
}

// A thread finishes one output, so a layer with more outputs than that takes several instructions.
Slice Planner::add_gemv(const Gemv& whole, const Slice& x, const std::optional<Slice>& routes) {
  require(whole.n > 0 && whole.k > 0 && whole.k * size_of(whole.weight_type) % 16 == 0,
          Declined::kShape);
  require(is_aligned(whole.weights[0]) && is_aligned(whole.weights[1]), Declined::kAlignment);
  const int outputs = whole.sums_choices ? 1 : whole.choices;  // for each feature
  const int most_quads = kConsumers / kTileRows / outputs;
  require(most_quads > 0, Declined::kTooLarge);
  const int64_t all_quads = divided(whole.n, kTileRows * blocks_);
  const int quads = divided(all_quads, divided(all_quads, most_quads));
  const Slice staged = in_shared(x), y = schedule_.new_value(Space::kMailbox, outputs * whole.n);
  ++gemvs_;
  for (int first = 0; first < whole.n; first += kTileRows * quads * blocks_) {
    Instruction& instruction = schedule_.add(Kind::kGemv);
    Gemv& gemv = instruction.gemv = whole;
    gemv.first = first;
    gemv.end = std::min(first + kTileRows * quads * blocks_, whole.n);
    gemv.halves = whole.weights[1] ? 2 : 1;
    gemv.quads = Divisor::of(quads);
    gemv.finishers = divided(kTileRows * quads * outputs, 32);
    schedule_.reads(gemv.x, staged);
    if (routes) schedule_.reads(gemv.routes, *routes);
    schedule_.writes(gemv.y, y);
    schedule_.writes_new(gemv.partials, Space::kShared, 0);  // sized with the tiles
    const Convolution& convolution = gemv.convolution;
    const int64_t bytes = sizeof(float) * convolution.channels;
    prefetch(instruction, convolution.pool, bytes * (convolution.taps - 1), true);
    prefetch(instruction, convolution.weight, bytes * convolution.taps);
    prefetch(instruction, convolution.bias, bytes);
    for (const void* bias : gemv.biases)
      prefetch(instruction, bias, gemv.n * size_of(gemv.bias_type));
  }
  return y;
}

void Planner::add(const Moe& op) {
  require(op.tokens == 1, Declined::kShape);
  require(std::max(op.width, op.hidden * op.top_k) <= kMostWidth, Declined::kTooLarge);
  const Slice x = find(op.x, op.type, op.width);
  const Slice logits = in_mailbox(find(op.router_logits, DType::kFloat32, op.experts));
  Instruction& instruction = schedule_.add(Kind::kRoute);
  Route& route = instruction.route;
  route.router = moe::Router::of(op);
  prefetch(instruction, op.score_bias, sizeof(float) * op.experts);
  schedule_.reads(route.logits, logits);
  schedule_.writes_new(route.scratch, Space::kShared, route.router.scratch_words());
  const Slice routes = schedule_.writes_new(route.routes, Space::kShared, 2 * op.top_k);
  schedule_.hurry();  // DRAM runs out of work until the experts are known

  const int64_t matrix_bytes = op.width * op.hidden * size_of(op.weight_type);
  Gemv in{};
  in.weight_type = op.weight_type;
  in.choices = op.top_k;
  Gemv out = in;
  in.n = out.k = op.hidden;
  in.k = out.n = op.width;
  in.weights[0] = static_cast<const char*>(op.w_in);
  in.epilogue.function = function_of(op.activation);
  if (op.gated) {
    in.weights[1] = in.weights[0] + matrix_bytes;
    in.epilogue.combine = Combine::kMultiply;
  }
  out.weights[0] = static_cast<const char*>(op.w_out);
  out.sums_choices = true;
  define(op.y, op.type, add_gemv(out, add_gemv(in, x, routes), routes));
}

void Planner::add(const SsdScan& op) {
  note_sequence(op.sequences);
  require(!op.reverse, Declined::kOption);
  const int64_t channels = op.heads * op.head_dim, states = op.groups * op.d_state;
  require(op.head_dim % 4 == 0 && op.d_state % 4 == 0 && channels && states, Declined::kShape);
  require(op.d_state <= kMostState && op.groups <= blocks_ && channels * op.head_dim < INT32_MAX,
          Declined::kTooLarge);
  require(op.state.in == op.state.out, Declined::kOption);
  require(is_aligned(op.state.out), Declined::kAlignment);
  const auto posted = [&](const Rows& rows, int64_t width) {
    return in_mailbox(find(rows.data, op.type, width));
  };
  Instruction& instruction = schedule_.add(Kind::kSsd);
  Ssd& ssd = instruction.ssd;
  schedule_.reads(ssd.x, posted(op.x, channels));
  if (op.z.data) schedule_.reads(ssd.z, posted(op.z, channels));
  schedule_.reads(ssd.dt, posted(op.dt, op.heads));
  schedule_.reads(ssd.B, in_fours(posted(op.B, states)));
  schedule_.reads(ssd.C, in_fours(posted(op.C, states)));
  ssd.state_type = op.state.type;
  prefetch(instruction, ssd.pool = op.state.out, op.state.row_size * size_of(op.state.type), true);
  prefetch(instruction, ssd.A = op.A, sizeof(float) * op.heads);
  prefetch(instruction, ssd.dt_bias = op.dt_bias, sizeof(float) * op.heads);
  ssd.D = op.D;
  ssd.channels = channels;
  ssd.d_state = op.d_state;
  ssd.group_quads = channels / op.groups / 4;
  ssd.group_blocks = Divisor::of(blocks_ / op.groups);
  ssd.block_quads = divided(ssd.group_quads, ssd.group_blocks.value);
  ssd.head_dim = Divisor::of(op.head_dim);
  ssd.dt_min = op.dt_min;
  ssd.dt_max = op.dt_max;
  ssd.D_per_channel = op.D_per_channel;
  ssd.dt_softplus = op.dt_softplus;
  schedule_.writes_new(ssd.scratch, Space::kShared, 2 * op.d_state);
  define(op.y, op.type, schedule_.writes_new(ssd.y, Space::kMailbox, channels));
}

void Planner::add(const CachedAttention& op) {
  note_sequence(op.sequences);
  const AttentionHeads& heads = op.heads;
  const int64_t row_bytes = heads.head_dim * size_of(op.type);
  require(!heads.window, Declined::kOption);
  require(heads.count && row_bytes && row_bytes % 16 == 0, Declined::kShape);
  require(heads.count <= blocks_ && op.table_width * op.page_size <= kMostWidth,
          Declined::kTooLarge);
  require(is_aligned(op.key_pool) && is_aligned(op.value_pool), Declined::kAlignment);
  reread_bytes_ += 2 * (heads.count - heads.kv_count) * op.table_width * op.page_size * row_bytes;
  const Slice q = find(op.q.data, op.type, heads.count * heads.head_dim);
  const Slice k = find(op.k.data, op.type, heads.kv_count * heads.head_dim);
  const Slice v = in_mailbox(find(op.v.data, op.type, k.width));

  Instruction& instruction = schedule_.add(Kind::kAttend);
  Attention& attend = instruction.attention;
  attend.key_pool = static_cast<char*>(op.key_pool);
  attend.value_pool = static_cast<char*>(op.value_pool);
  attend.pages = op.block_table;
  prefetch(instruction, attend.frequencies = op.frequencies, sizeof(float) * op.pairs);
  attend.type = op.type;
  attend.heads = heads.count;
  attend.kv_heads = heads.kv_count;
  attend.head_dim = heads.head_dim;
  attend.page_size = op.page_size;
  attend.pairs = op.pairs;
  attend.splits = Divisor::of(std::min<int64_t>(blocks_ / heads.count, kMostSplits));
  attend.heads_per_kv = Divisor::of(heads.count / heads.kv_count);
  attend.scale = heads.scale;
  attend.rotary_scale = op.rotary_scale;
  attend.interleaved = op.interleaved;
  schedule_.reads(attend.q, q);
  schedule_.reads(attend.k, k);
  schedule_.reads(attend.v, v);
  schedule_.writes_new(attend.scratch, Space::kShared,
                       3 * heads.head_dim + kConsumerWarps * attend.partial_size());
  const Slice partials = schedule_.writes_new(
      attend.partials, Space::kMailbox, heads.count * attend.splits.value * attend.partial_size());

  Attention& merge = schedule_.add(Kind::kMerge).attention = attend;
  schedule_.reads(merge.partials, partials);
  define(op.y, op.type, schedule_.writes_new(merge.y, Space::kMailbox, q.width));
}

// Attention has no slots, but all ops that have them must have the same.
void Planner::note_sequence(const Sequences& given) {
  require(given.count == 1 && given.tokens == 1 && !given.is_padded, Declined::kShape);
  require(given.past_lengths, Declined::kOption);
  if (!sequence_) sequence_ = given;
  if (!sequence_->slots) sequence_->slots = given.slots;
  require(given.past_lengths == sequence_->past_lengths &&
              (!given.slots || given.slots == sequence_->slots),
          Declined::kOption);
}

Slice Planner::find(const void* data, DType type, int64_t width) {
  const char* first = static_cast<const char*>(data);
  if (auto found = written_.upper_bound(first); found != written_.begin()) {
    const auto& [start, written] = *--found;
    const int64_t offset = (first - start) / size_of(written.type);
    if (offset < written.slice.width) {
      require(written.type == type && offset + width <= written.slice.width, Declined::kShape);
      return {written.slice.value, written.slice.offset + offset, width};
    }
  }
  return load({const_cast<void*>(data), type}, nullptr, width);
}

Slice Planner::load(const Operand& tensor, const int32_t* row, int64_t width) {
  require(!is_in_arena(tensor.data), Declined::kOption);
  require(is_aligned(tensor.data) && tensor.stride % 4 == 0, Declined::kAlignment);
  Instruction& instruction = schedule_.add(Kind::kLoad);
  Transfer& transfer = instruction.transfer;
  transfer = {tensor, row, {}, static_cast<int>(width)};
  if (!row) prefetch(instruction, tensor.data, width * size_of(tensor.type));
  return in_fours(schedule_.writes_new(transfer.vector, Space::kShared, width));
}

Slice Planner::in_fours(const Slice& slice) const {
  require(slice.offset % 4 == 0 && slice.width % 4 == 0, Declined::kShape);
  return slice;
}

Slice Planner::in_mailbox(const Slice& slice) const {
  require(schedule_.space(slice) == Space::kMailbox, Declined::kOption);
  return slice;
}

Slice Planner::in_shared(const Slice& slice) {
  if (schedule_.space(slice) == Space::kShared) return in_fours(slice);
  return add_copy(slice, std::nullopt, {});
}

void Planner::define(void* data, DType type, const Slice& slice, bool is_stored) {
  const char *first = static_cast<const char*>(data), *end = first + slice.width * size_of(type);
  for (auto old = written_.begin(); old != written_.end();) {
    const char* old_end = old->first + old->second.slice.width * size_of(old->second.type);
    old = old->first < end && first < old_end ? written_.erase(old) : std::next(old);
  }
  written_[first] = {slice, type};
  if (is_stored || is_in_arena(data)) return;
  const Slice staged = in_shared(slice);
  Transfer& transfer = schedule_.add(Kind::kStore).transfer;
  transfer = {{data, type}, nullptr, {}, static_cast<int>(slice.width)};
  schedule_.reads(transfer.vector, staged);
}

bool Planner::is_in_arena(const void* data) const {
  return !std::less<>()(data, arena_) && std::less<>()(data, arena_ + arena_bytes_);
}

}  // namespace ssmrt::cuda::persistent
