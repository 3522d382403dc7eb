// The sampling of a context's steps: its requests, and its memory on the device.
#pragma once

#include "executor/device.h"
#include "generation/sample_requests.h"
#include "generation/signature.h"

namespace ssmrt::generation {

class StepSampler {
 public:
  StepSampler(const Signature& signature, int64_t slots, graph::Device& device);

  // Throws InvalidArgument for bad options. There is an entry of `samplings` for each place.
  void prepare(const std::vector<SamplePlace>& places, const SsmrtSampling* const* samplings) {
    requests_.pack(places, samplings);
  }
  bool has_requests() const { return requests_.count() > 0; }
  // Enqueues what was prepared. `staging` and `samples` are pinned, and must outlast the work.
  void enqueue(const float* logits, graph::Block& staging, SsmrtSample* samples,
               graph::Queue& queue);

  // On the device: the token of each of the last step's samples.
  const int32_t* next_ids() const { return reinterpret_cast<const int32_t*>(next_ids_.data()); }

 private:
  const SsmrtModelInfo& info_;
  const int64_t slots_;
  const bool is_on_host_;
  SampleRequests requests_;
  graph::Block uploaded_, scratch_, next_ids_, counts_;
};

}  // namespace ssmrt::generation
