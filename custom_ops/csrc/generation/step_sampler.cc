#include "generation/step_sampler.h"

#include "executor/indices.h"

namespace ssmrt::generation {

StepSampler::StepSampler(const Signature& signature, int64_t slots, graph::Device& device)
    : info_(signature.info),
      slots_(slots),
      is_on_host_(device.is_in_host_memory()),
      requests_(static_cast<int32_t>(info_.token_count), is_on_host_ ? 0 : slots),
      uploaded_(device, graph::Block::kDevice, "sampling"),
      scratch_(device, graph::Block::kDevice, "sampling"),
      next_ids_(device, graph::Block::kDevice, "sampling"),
      counts_(device, graph::Block::kDevice, "the penalties' token counts") {}

void StepSampler::enqueue(const float* logits, graph::Block& staging, SsmrtSample* samples,
                          graph::Queue& queue) {
  if (!has_requests()) return;
  Sampling sampling{};
  sampling.count = requests_.count();
  sampling.token_count = static_cast<int32_t>(info_.token_count);
  sampling.logits = logits;
  sampling.stride = info_.vocabulary;
  const int64_t rows = sampling.count <= slots_ ? slots_ : graph::bucket_of(sampling.count);
  const int64_t floats = rows * sampling.blocks() * kSampleBlock;
  sampling.scratch = reinterpret_cast<float*>(scratch_.reserve(floats * sizeof(float), queue));
  const int64_t most_samples = slots_ * (1 + info_.max_drafts);
  sampling.next_ids = reinterpret_cast<int32_t*>(next_ids_.reserve(most_samples * sizeof(int32_t)));
  sampling.samples = samples;
  sampling.updates_counts = requests_.updates_counts();
  if (sampling.updates_counts) counts_.reserve(slots_ * info_.token_count * sizeof(TokenCount));
  sampling.counts = reinterpret_cast<TokenCount*>(counts_.data());

  // A GPU reads bare requests straight from pinned memory, which saves a launch.
  const auto bytes = static_cast<int64_t>(requests_.bytes().size());
  char* const staged = staging.reserve(graph::room_for(bytes));
  std::memcpy(staged, requests_.bytes().data(), bytes);
  sampling.requests = staged;
  if (requests_.has_payload() && !is_on_host_) {
    sampling.requests = uploaded_.reserve(graph::room_for(bytes), queue);
    queue.copy({Copy{uploaded_.data(), staged, bytes}});
  }
  queue.run(sampling);
  requests_.confirm_counts();
}

}  // namespace ssmrt::generation
