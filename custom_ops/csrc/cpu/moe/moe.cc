// MoE as a grouped GEMM. Tokens are sorted by expert into batches, and the first pass computes each
// batch's hidden layer. In the second, a task owns some columns of the output and adds up the
// batches in order, so the result is deterministic. Weights are read in place, once for each batch.
// Memory bandwidth bounds decode, and FMA throughput prefill.
#include "cpu/gemm/bf16_gemm.h"
#include "cpu/gemm/gemm.h"
#include "cpu/gemm/gemv.h"
#include "cpu/gemm/qgemm.h"
#include "cpu/level.h"
#include "cpu/moe/routing.h"
#include "cpu/simd/activation.h"
#include "cpu/simd/convert.h"

HWY_BEFORE_NAMESPACE();
namespace ssmrt::cpu::HWY_NAMESPACE {
namespace {

constexpr int64_t kSlab = 1024;  // tokens routed together, which bounds the scratch memory
// Tokens that share a read of the weights.
constexpr int64_t kBatch = DenseGemm::kMostTokens;
constexpr int64_t kMostOutputs = DenseGemm::kMostOutputs;  // of a task
constexpr int64_t kUnit = QuantizedMatrix::kSide;          // tasks take whole bands of outputs

// out (tokens, outputs) = in (tokens, depth) * weights[outputs]^T. If `weights` is null, it uses
// the quantised matrix. With `blocks`, all but small batches are multiplied as bf16 blocks.
class Projection {
 public:
  Projection(const Moe& op, std::optional<Bf16Product> blocks, const void* weights,
             const QuantizedMatrix& matrix, int64_t depth, int64_t most_tokens,
             int64_t most_outputs)
      : op_(op), blocks_(blocks), weights_(weights), matrix_(matrix), depth_(depth) {
    if (blocks) most_tokens = std::min(most_tokens, kMostGemvTokens);
    if (weights) dense_.emplace(op.weight_type, depth, most_tokens, most_outputs);
  }

  void take(Matrix in, int64_t tokens) {
    in_ = in;
    tokens_ = tokens;
    if (uses_blocks()) return;
    if (dense_) return dense_->take(in, tokens);
    tiled_.emplace(matrix_, tokens, best_byte_product());
    for (int64_t t = 0; t < tokens; ++t) tiled_->round(t, in.data + t * in.pitch, depth_);
  }

  void operator()(Range outputs, const Tile& out) const {
#if SSMRT_AMX
    if (uses_blocks()) {
      const Bf16Gemm product{*blocks_, depth_,          DType::kFloat32, {in_.data, in_.pitch},
                             op_.type, op_.weight_type, weights_,        matrix_};
      return product.run({0, tokens_}, outputs, [&](Range tokens, Range own, float* sums) HWY_ATTR {
        upcast(DType::kFloat32, sums, kBlockSide, tokens.size(), own.size(),
               out[tokens.begin] + own.begin - outputs.begin, out.pitch());
      });
    }
#endif
    if (dense_) return dense_->project(weights_, outputs, out);
    tiled_->multiply(
        {outputs.begin / kUnit, outputs.end / kUnit}, [](int64_t, int64_t) {},
        [&](int64_t band, const float* sums) HWY_ATTR {
          upcast(DType::kFloat32, sums, kUnit, tokens_, kUnit,
                 out[0] + band * kUnit - outputs.begin, out.pitch());
        });
  }

 private:
  bool uses_blocks() const { return blocks_ && tokens_ > kMostGemvTokens; }

  [[maybe_unused]] const Moe& op_;  // only the bf16 products read it
  const std::optional<Bf16Product> blocks_;
  const void* const weights_;
  const QuantizedMatrix matrix_;
  const int64_t depth_;
  Matrix in_{};
  int64_t tokens_ = 0;
  std::optional<DenseGemm> dense_;
  std::optional<QuantizedGemm> tiled_;
};

class Slab {
 public:
  Slab(const Moe& op, Range tokens, std::optional<Bf16Product> blocks, const Context& context)
      : op_(op),
        blocks_(blocks),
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

    Projection project(op_, blocks_, op_.w_in, op_.quantized_in, op_.width, count, size);
    project.take({in[0], in.pitch()}, count);
    const int64_t first =
        assignments_[batch.begin].expert * op_.hidden * (op_.gated ? 2 : 1) + units.begin;
    project({first, first + size}, gate);
    if (op_.gated) project({first + op_.hidden, first + op_.hidden + size}, up);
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
    Projection project(op_, blocks_, op_.w_out, op_.quantized_out, op_.hidden, largest_batch_,
                       size);
    fill(sums[0], tokens_.size() * sums.pitch(), 0.0f);
    for (const Range batch : batches_) {
      const int64_t first = assignments_[batch.begin].expert * op_.width + columns.begin;
      project.take({hidden_[batch.begin], hidden_.pitch()}, batch.size());
      project({first, first + size}, result);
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
  const std::optional<Bf16Product> blocks_;
  const Range tokens_;
  const std::vector<Assignment> assignments_;
  const Tile hidden_;           // a row for each assignment
  std::vector<Range> batches_;  // runs of assignments to one expert
  int64_t largest_batch_ = 0;
};

void run_slabs(const Moe& op, std::optional<Bf16Product> blocks, const Context& context) {
  const Split slabs{op.tokens, ceil_div(op.tokens, kSlab)};
  for (int64_t slab = 0; slab < slabs.parts; ++slab)
    Slab(op, slabs[slab], blocks, context).run(context);
}

void run_experts(const Moe& op, const Context& context) { run_slabs(op, std::nullopt, context); }

#if SSMRT_AMX
template <Bf16Product kProduct>
constexpr Candidate<Moe, Context> experts_by_blocks() {
  const auto run = [](const Moe& op, const Context& context) { run_slabs(op, kProduct, context); };
  const auto declines = [](const Moe& op, const Context& context) -> std::optional<Declined> {
    if (op.tokens <= kMostGemvTokens) return Declined::kTooSmall;
    return needs_instructions<kProduct>(op, context);
  };
  const auto suits = [](const Moe& op, const Context&) {
    return blocks_suit(kProduct, op.tokens * op.top_k / op.experts, op.type,
                       op.quantized ? DType::kUInt8 : op.weight_type);
  };
  return {name_of(kProduct), run, declines, suits};
}
#endif

}  // namespace

void moe(const Moe& op, const Context& context) {
  static constexpr Candidate<Moe, Context> kCandidates[] = {
      SSMRT_BF16_CANDIDATES(experts_by_blocks){"general", run_experts},
  };
  run_best(kCandidates, op, context);
}

}  // namespace ssmrt::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
