// Times the GEMM candidates under the conditions of a model's step: in a CUDA graph, with PDL, and
// on weights that are not in L2. A plain loop would measure the host's launches and L2's bandwidth,
// and those rank the kernels differently.
#include "cuda/gemm/kernels.h"
#include "cuda/kernels.h"
#include "cuda/runtime/stream.h"
#include "cuda/runtime/timer.h"

namespace ssmrt::cuda {
namespace {

// Enough copies of a matrix that each has left L2 before its next use.
class ColdWeights {
 public:
  ColdWeights(const void* weights, int64_t bytes, Timer& timer, const Context& context)
      : first_(static_cast<const uint8_t*>(weights)), pitch_((bytes + 255) / 256 * 256) {
    constexpr int64_t kMaxCopies = 64;  // more than the launches in one timing
    const int64_t enough = 2 * int64_t{context.device().l2_bytes};
    if (!weights || bytes == 0 || bytes >= enough) return;
    count_ = std::min(kMaxCopies, enough / bytes + 1);
    memory_ = timer.allocate(count_ * pitch_);
    auto* const copies = static_cast<uint8_t*>(memory_.get());
    for (int64_t i = 0; i < count_; ++i) {
      check(cudaMemcpyAsync(copies + i * pitch_, weights, bytes, cudaMemcpyDeviceToDevice,
                            context.stream()),
            "copying weights");
    }
    check(cudaStreamSynchronize(context.stream()), "copying weights");
    first_ = copies;
  }

  const uint8_t* next() { return first_ + uses_++ % count_ * pitch_; }

 private:
  const uint8_t* first_;
  int64_t pitch_, count_ = 1, uses_ = 0;
  std::shared_ptr<void> memory_;
};

// A problem with its own copies of the optional parts, all writing to scratch outputs.
class Problem {
 public:
  Problem(const Gemm& original, tune::ScratchOutputs& outputs) : gemm_(original) {
    // The columns of y that a kernel need not store.
    int64_t first_channel = 0, channels = original.gating ? original.n : 0;
    if (original.convolution) {
      convolution_ = *original.convolution;
      first_channel = original.first_channel();
      channels = convolution_.channels;
    }
    const auto is_optional = [=, stride = gemm_.y.stride](int64_t index) {
      return index % stride >= first_channel && index % stride < first_channel + channels;
    };
    gemm_.y.data = outputs.allocate({gemm_.y.type, gemm_.m * gemm_.y.stride, false, is_optional});
    const auto floats = [&](int64_t count) {
      return static_cast<float*>(outputs.allocate({DType::kFloat32, count}));
    };
    if (gemm_.norm.sum) gemm_.norm.sum = floats(gemm_.m * gemm_.k);
    if (original.tail) {
      tail_ = *original.tail;
      tail_.norm = gemm_.norm;
      tail_.y.data = outputs.allocate({tail_.y.type, tail_.m * tail_.y.stride});
    }
    if (original.gating) {
      gating_ = *original.gating;
      for (Operand* half : {&gating_.x, &gating_.other}) {
        const auto offset = static_cast<char*>(half->data) - static_cast<char*>(original.y.data);
        half->data = static_cast<char*>(gemm_.y.data) + offset;
      }
      gating_.y.stride = gating_.width;
      gating_.y.data = outputs.allocate({gating_.y.type, gating_.rows * gating_.width});
    }
    if (original.convolution) {
      CausalConv1d& op = convolution_;
      op.x.data = static_cast<char*>(gemm_.y.data) + first_channel * size_of(op.type);
      op.y = outputs.allocate({op.type, gemm_.m * channels});
      op.sequences.slots = nullptr;  // it reads the pool's first rows, whatever they hold
      op.state.out = floats(op.sequences.count * op.state.row_size);
    }
  }

  // Runs all of it, so that a candidate's time includes whatever it leaves to other kernels.
  void run(const uint8_t* weights, const uint8_t* second, Chooser& chooser, Context& context) {
    if (gemm_.quantized.data) {
      gemm_.quantized.data = weights;
    } else {
      gemm_.projection.weight = weights;
    }
    gemm_.second.weight = second;
    if (gemm_.tail) gemm_.tail = &tail_;
    if (gemm_.convolution) gemm_.convolution = &convolution_;
    if (gemm_.gating) gemm_.gating = &gating_;
    context.start(heuristic_);
    const Fused fused = run_candidate(gemm_, chooser, context);
    if (gemm_.tail && !fused.tail) run_candidate(tail_, heuristic_, context);
    if (gemm_.convolution && !fused.convolution) cuda::run(convolution_, context);
    if (gemm_.gating && !fused.gating) cuda::run(gating_, context);
  }

 private:
  Gemm gemm_, tail_{};
  CausalConv1d convolution_{};
  Pointwise gating_{};
  Untuned heuristic_;
};

// The stream is a new one, since the caller's may be one that cannot be captured. Its scratch
// memory goes with it.
std::vector<tune::Timing> measure_on_new_stream(const Gemm& gemm, const Context& caller) {
  const Stream stream;
  Context context = stream.context();
  context.cublaslt = caller.cublaslt;
  context.few_tokens = caller.few_tokens;
  context.overlaps = true;
  GraphTimer timer(context);

  const QuantizedMatrix& matrix = gemm.quantized;
  const int64_t bytes = matrix.data ? matrix.bands * matrix.blocks * matrix.tile_bytes()
                                    : gemm.n * gemm.k * size_of(gemm.weight_type());
  ColdWeights weights(matrix.data ? matrix.data : gemm.projection.weight, bytes, timer, context);
  ColdWeights second(gemm.second.weight, bytes, timer, context);
  const auto bind = [&](tune::ScratchOutputs& outputs) -> tune::BoundProblem {
    return [&, problem = Problem(gemm, outputs)](Chooser& chooser) mutable {
      problem.run(weights.next(), second.next(), chooser, context);
    };
  };
  return tune::measure_candidates(bind, gemm.x.type, matrix.data, timer);
}

}  // namespace

std::vector<tune::Timing> measure_candidates(const Gemm& gemm, const Context& context) {
  check(cudaStreamSynchronize(context.stream()), "computing the inputs to tune on");
  try {
    return measure_on_new_stream(gemm, context);
  } catch (const std::runtime_error&) {
    // The memory ran out, or another thread invalidated a capture. The heuristic still serves.
    return {};
  }
}

}  // namespace ssmrt::cuda
