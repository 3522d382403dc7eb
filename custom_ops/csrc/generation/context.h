// A language model's steps, from token ids to sampled tokens, on pools that the context owns.
//
// A run of onnxruntime returns only when its outputs are complete, and moves each small input
// separately. Here a step is enqueued while the one before it runs, and may read that one's
// samples.
#pragma once

#include <deque>

#include "generation/model.h"
#include "generation/state_pools.h"
#include "generation/step_inputs.h"
#include "generation/step_sampler.h"
#include "generation/thread_pool.h"

namespace ssmrt::generation {

// One step in flight: the pinned host memory that the device reads and writes directly, and what
// is needed of the step after it has been submitted.
struct Batch {
  explicit Batch(graph::Device& device)
      : upload(device, graph::Block::kStaging, "a step's indices"),
        token_states(device, graph::Block::kStaging, "a step's token states"),
        requests(device, graph::Block::kStaging, "a step's sampling options"),
        samples(device, graph::Block::kStaging, "a step's samples"),
        kept(device, graph::Block::kDevice, "a step's output") {}

  struct Output {
    const char* data = nullptr;
    int64_t rows = 0;
  };

  graph::Block upload, token_states, requests, samples, kept;
  uint64_t step = 0;  // the number of its last step, from 1; 0 if that failed or there was none
  int64_t token_state_count = 0;  // of floats, for its next step
  bool is_sampled = false, is_kept = false;
  std::vector<Output> outputs;  // as in the signature
  std::vector<SamplePlace> places;
  // For each chunk: its sample, or -1 if it has drafts; and where its tokens lie.
  std::vector<int32_t> only_samples;
  std::vector<std::pair<int32_t, int32_t>> token_ranges;
};

// include/ssmrt/ssmrt.h documents these methods. Each takes the lock.
class Context {
 public:
  Context(std::shared_ptr<Model> model, const SsmrtContextOptions& options);
  ~Context();

  void submit(Batch& batch, const SsmrtChunk* chunks, int32_t count, const char* const* outputs);
  void set_token_states(Batch& batch, const float* states, int64_t count);
  void sample(Batch& batch, const SsmrtSampling* const* samplings, int64_t count);
  void keep(Batch& batch);
  const SsmrtSample* wait(const Batch& batch);
  void read(const Batch& batch, std::string_view output, int64_t first_row, int64_t rows, void* to,
            int64_t bytes);
  // Waits, whatever has failed, so that memory which a step uses may be freed.
  void drain() noexcept;

  void truncate(int32_t slot, int32_t length);
  void copy_on_host(StatePools::Direction direction, int kind, const int32_t* rows, int64_t count,
                    void* const* copies, int64_t bytes_each);
  void copy_on_device(StatePools::Direction direction, int32_t slot, char* copy);
  void copy_pages(const int32_t* from, const int32_t* to, int64_t count);

  graph::Device& device() const { return executor_->device(); }
  const Signature& signature() const { return signature_; }
  const StatePools& slots() const { return slots_; }
  const StatePools& pages() const { return pages_; }

 private:
  struct Output {
    explicit Output(graph::Device& device)
        : memory(device, graph::Block::kDevice, "a step's output") {}
    graph::Block memory;
    bool is_wanted = false;
  };

  template <class Work>
  void with_queue(const Work& work);
  void wait_for_step(uint64_t step);
  void choose_outputs(const char* const* names);
  void* place_output(Batch& batch, size_t port, const Shape& shape);
  void upload(Batch& batch, const Mirror& indices, const Tensor& ids);
  Tensor send_token_states(const Batch& batch, int64_t rows);
  void enqueue_sampling(Batch& batch, const SsmrtSampling* const* samplings);
  void require_last_step(const Batch& batch, const char* action) const;
  template <class Work>
  void extend_step(const Batch& batch, const Work& work);
  void record_inputs(Batch& batch, const SsmrtChunk* chunks, int32_t count);
  void record_step(const SsmrtChunk* chunks, int32_t count);
  int64_t room_for_rows(int64_t rows) const;
  void flush(const int32_t* slots, int64_t count, graph::Queue& queue);

  std::mutex mutex_;
  const std::shared_ptr<Model> model_;
  const std::shared_ptr<graph::Executor> executor_;
  const Signature& signature_;
  const int64_t max_sequences_;
  const StatePools slots_, pages_;
  Rings rings_;
  std::vector<Tensor> pool_inputs_;  // by the graph's ports, as is the next
  std::vector<void*> pool_outputs_;
  std::deque<Output> outputs_;  // as in the signature
  graph::Block token_states_;
  StepSampler sampler_;
  StepInputs inputs_, flush_inputs_;
  // For each chunk of the last step: the sample that continues it, or -1.
  std::vector<int32_t> sampled_;
  // The indices of the flushes that may not have run yet, and the last step before them.
  graph::Block flush_uploads_;
  int64_t flush_bytes_ = 0;
  uint64_t flushed_after_ = 0;
  uint64_t submitted_ = 0, completed_ = 0;
  ThreadPool threads_;
  graph::ExecutionContext execution_;
};

}  // namespace ssmrt::generation
