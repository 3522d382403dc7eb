// Tokens are sorted by expert into batches. The first pass computes each batch's hidden units; in
// the second a task owns some columns of the output and adds up every batch in order, so results do
// not depend on timing. Weights are read as they are stored, once for each batch: that bounds
// decoding, and the multipliers bound long prompts.
#include "cpu/activation.h"
#include "cpu/level.h"
#include "cpu/matmul.h"
#include "cpu/routing.h"
#include "cpu/rows.h"
#include "cpu/tile_product.h"
#include "cpu/transpose.h"

HWY_BEFORE_NAMESPACE();
namespace ssmrt::cpu::HWY_NAMESPACE {
namespace {

constexpr int64_t kSlab = 1024;          // tokens routed together, which bounds the scratch memory
constexpr int64_t kBatch = 128;          // tokens that share one reading of an expert's weights
constexpr int64_t kMostOutputs = 384;    // of a task
constexpr int64_t kUnit = Tiles::kSide;  // tasks take whole bands of outputs

// out (tokens, outputs) = in (tokens, depth) * weights[outputs]^T. Absent `weights` are the
// `tiles`.
class Projection {
 public:
  Projection(const Input& weights, const Tiles& tiles, int64_t most_tokens, int64_t most_outputs)
      : weights_(weights),
        tiles_(tiles),
        depth_(weights.stride()),
        converted_(!weights || weights.is_fp32()
                       ? 0
                       : std::max(4 * pitch_for(depth_), kRows * pitch_for(kDepth))),
        in_(weights && most_tokens > kFewTokens ? std::min(depth_, kDepth) : 0, most_tokens),
        out_(weights && most_tokens > kFewTokens ? most_outputs : 0, most_tokens) {}

  void operator()(Matrix in, int64_t tokens, Range outputs, const Tile& out) const {
    if (!weights_) return on_tiles(in, tokens, outputs, out);
    tokens <= kFewTokens ? along_depth(in, tokens, outputs, out)
                         : along_tokens(in, tokens, outputs, out);
  }

 private:
  static constexpr int64_t kFewTokens = std::max<int64_t>(4, kLanes / 2);
  static constexpr int64_t kDepth = 512, kRows = 24;  // a block of weights

  Matrix block(int64_t row, int64_t rows, int64_t column, int64_t count) const {
    if (weights_.is_fp32()) return {weights_.view(row, column, count, nullptr), depth_};
    const int64_t pitch = pitch_for(count);
    weights_.read(row, rows, column, count, converted_.data(), pitch);
    return {converted_.data(), pitch};
  }

  void along_depth(Matrix in, int64_t tokens, Range outputs, const Tile& out) const {
    for (int64_t o = 0; o < outputs.size(); o += 4) {
      const int64_t rows = std::min<int64_t>(4, outputs.size() - o);
      const Matrix weights = block(outputs.begin + o, rows, 0, depth_);
      dot_rows(tokens, rows, depth_, in.data, in.pitch, weights.data, weights.pitch, out[0] + o,
               out.pitch());
    }
  }

  // Transposes the tokens, which are few, rather than the weights.
  void along_tokens(Matrix in, int64_t tokens, Range outputs, const Tile& out) const {
    for (int64_t k = 0; k < depth_; k += kDepth) {
      const int64_t depth = std::min(kDepth, depth_ - k);
      transpose_padded(in.data + k, in.pitch, tokens, depth, in_[0], in_.pitch());
      for (int64_t o = 0; o < outputs.size(); o += kRows) {
        const int64_t rows = std::min(kRows, outputs.size() - o);
        const Matrix weights = block(outputs.begin + o, rows, k, depth);
        multiply(rows, tokens, depth, as_is(weights.data, weights.pitch), in_[0], in_.pitch(),
                 out_[o], out_.pitch(), {k == 0 ? Onto::kNothing : Onto::kOld});
      }
    }
    transpose_padded(out_[0], out_.pitch(), outputs.size(), tokens, out[0], out.pitch());
  }

  void on_tiles(Matrix in, int64_t tokens, Range outputs, const Tile& out) const {
    const TileProduct product(tiles_, tokens,
                              has_byte_dot_product() ? ByteProduct::kDot : ByteProduct::kPairs);
    for (int64_t t = 0; t < tokens; ++t) product.round(t, in.data + t * in.pitch, depth_);
    product.multiply(
        {outputs.begin / kUnit, outputs.end / kUnit}, [](int64_t, int64_t) {},
        [&](int64_t band, const float* sums) HWY_ATTR {
          widen(DType::kFloat32, sums, kUnit, tokens, kUnit, out[0] + band * kUnit - outputs.begin,
                out.pitch());
        });
  }

  const Input weights_;
  const Tiles tiles_;
  const int64_t depth_;
  const Buffer converted_;
  const Tile in_, out_;
};

class Slab {
 public:
  Slab(const Moe& op, Range tokens, const Context& context)
      : op_(op),
        tokens_(tokens),
        assignments_(route(op, tokens, context)),
        hidden_(tokens.size() * op.top_k, op.hidden) {
    const auto count = static_cast<int64_t>(assignments_.size());
    for (int64_t begin = 0, end = 0; begin < count; begin = end) {
      while (end < count && assignments_[end].expert == assignments_[begin].expert) ++end;
      const int64_t size = end - begin;
      const Split vectors{ceil_div(size, kLanes), ceil_div(size, kBatch)};
      for (int64_t part = 0; part < vectors.parts; ++part) {
        const Range batch = vectors[part].scaled(kLanes, size);
        batches_.push_back({begin + batch.begin, begin + batch.end});
        largest_batch_ = std::max(largest_batch_, batch.size());
      }
    }
  }

  void run(const Context& context) const {
    const auto batches = static_cast<int64_t>(batches_.size());
    const int64_t threads = useful_threads(
        context, (1.0 * assignments_.size() + 8.0 * batches) * op_.width * op_.hidden);
    const Split units =
        split_evenly(ceil_div(op_.hidden, kUnit), kMostOutputs / kUnit, batches, threads);
    parallel_for(context, threads, batches * units.parts, [&](int64_t task) {
      expand(batches_[task / units.parts], units[task % units.parts].scaled(kUnit, op_.hidden));
    });
    const Split columns =
        split_evenly(ceil_div(op_.width, kUnit), kMostOutputs / kUnit, 1, threads);
    parallel_for(context, threads, columns.parts,
                 [&](int64_t task) { contract(columns[task].scaled(kUnit, op_.width)); });
  }

 private:
  // Computes some hidden units of one batch.
  void expand(Range batch, Range units) const {
    const int64_t count = batch.size(), size = units.size();
    const Input x(op_.type, op_.x, op_.width);
    const Tile in(count, op_.width), gate(count, size), up(op_.gated ? count : 0, size);
    for (int64_t i = 0; i < count; ++i)
      x.read(assignments_[batch.begin + i].token, 0, op_.width, in[i]);

    const Projection project(Input(op_.type, op_.w_in, op_.width), op_.in_tiles, count, size);
    const int64_t first =
        assignments_[batch.begin].expert * op_.hidden * (op_.gated ? 2 : 1) + units.begin;
    project({in[0], in.pitch()}, count, {first, first + size}, gate);
    if (op_.gated)
      project({in[0], in.pitch()}, count, {first + op_.hidden, first + op_.hidden + size}, up);
    activate(op_.activation, gate[0], gate.pitch(), count, size);
    for (int64_t i = 0; i < count; ++i) {
      for (int64_t u = 0; u < size; u += kLanes) {
        const Vec active = load(gate[i] + u);
        store(op_.gated ? hn::Mul(active, load(up[i] + u)) : active,
              hidden_[batch.begin + i] + units.begin + u);
      }
    }
  }

  // Computes some columns of every token's output.
  void contract(Range columns) const {
    const int64_t size = columns.size();
    const Tile sums(tokens_.size(), size), result(largest_batch_, size);
    const Projection project(Input(op_.type, op_.w_out, op_.hidden), op_.out_tiles, largest_batch_,
                             size);
    fill(sums[0], tokens_.size() * sums.pitch(), 0.0f);
    for (const Range batch : batches_) {
      const int64_t first = assignments_[batch.begin].expert * op_.width + columns.begin;
      project({hidden_[batch.begin], hidden_.pitch()}, batch.size(), {first, first + size}, result);
      for (int64_t i = 0; i < batch.size(); ++i) {
        const Assignment assignment = assignments_[batch.begin + i];
        float* sum = sums[assignment.token - tokens_.begin];
        for (int64_t c = 0; c < size; c += kLanes) {
          store(hn::MulAdd(splat(assignment.weight), load(result[i] + c), load(sum + c)), sum + c);
        }
      }
    }
    const Output y(op_.type, op_.y, op_.width);
    y.write(tokens_.begin, tokens_.size(), columns.begin, size, sums[0], sums.pitch());
  }

  const Moe& op_;
  const Range tokens_;
  const std::vector<Assignment> assignments_;
  const Tile hidden_;           // a row for each assignment
  std::vector<Range> batches_;  // runs of assignments to one expert
  int64_t largest_batch_ = 0;
};

}  // namespace

void moe(const Moe& op, const Context& context) {
  const Split slabs{op.tokens, ceil_div(op.tokens, kSlab)};
  for (int64_t slab = 0; slab < slabs.parts; ++slab) Slab(op, slabs[slab], context).run(context);
}

}  // namespace ssmrt::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
