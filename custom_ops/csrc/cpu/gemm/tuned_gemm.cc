#include "cpu/gemm/tuned_gemm.h"

#include "core/bucket.h"
#include "cpu/timer.h"
#include "tune/tuner.h"

namespace ssmrt::cpu {
namespace {

std::string bucket_of(const Gemm& gemm) {
  Bucket bucket(gemm.x.type);
  bucket.weights(gemm.weight_type(), gemm.x.type);
  return bucket.exact("n", gemm.n).exact("k", gemm.k).rounded("m", gemm.m).text();
}

std::vector<tune::Timing> measure(const Gemm& gemm, const Context& context, Timer& timer) {
  const auto bind = [&](tune::ScratchOutputs& outputs) -> tune::BoundProblem {
    Gemm own = gemm;
    own.y = {outputs.allocate({gemm.y.type, gemm.m * gemm.n}), gemm.y.type, gemm.n};
    if (gemm.norm.sum) {
      own.norm.sum = static_cast<float*>(outputs.allocate({DType::kFloat32, gemm.m * gemm.k}));
    }
    return [own, forced = context](Chooser& chooser) mutable {
      forced.chooser = &chooser;
      run(own, forced);
    };
  };
  return tune::measure_candidates(bind, gemm.x.type, false, timer);
}

}  // namespace

void TunedGemm::operator()(Context context) {
  context_ = context;
  context.chooser = this;
  run(gemm_, context);
}

size_t TunedGemm::choose(const Offer* offers, size_t count) {
  if (chosen_) return *chosen_;
  Timer timer(context_.threads);
  tune::Tuner tuner("Gemm", [this] { return bucket_of(gemm_); }, timer);
  if (tune::Tuner::tunes()) tuner.tune([&] { return measure(gemm_, context_, timer); });
  return *(chosen_ = tuner.choose(offers, count));
}

}  // namespace ssmrt::cpu
