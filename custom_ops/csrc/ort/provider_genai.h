// Running a language model for onnxruntime-genai, which feeds padded batches and owns the state.
//
// export/genai/graph.py puts a PackBatch node before the packed graph and an UnpackBatch node after
// it. Their bodies copy the whole recurrent state out of one tensor and back. Here the pools are
// views of that tensor, so nothing is copied.
#pragma once

#include <memory>
#include <optional>

#include "executor/executor.h"
#include "generation/signature.h"

namespace ssmrt::ort {

class GenaiAdapter {
 public:
  // Null, and `source` is unchanged, if it has no PackBatch node. Otherwise `source` becomes the
  // packed graph between the two nodes. Throws a Refusal.
  static std::unique_ptr<GenaiAdapter> remove_from(graph::Source& source);

  // `executor` has compiled that packed graph, for the host. This must come before `run`.
  void attach(graph::Executor& executor);

  // Like Executor::run, with the inputs and outputs that the graph had with the two nodes.
  void run(std::vector<Tensor> inputs, const graph::MakeOutput& make_output,
           const cpu::Context& threads) const;

 private:
  struct Sequence {
    std::vector<int32_t> tokens;
    int32_t past_length;
  };

  GenaiAdapter(graph::Source& source, const graph::SourceNode& pack,
               const graph::SourceNode& unpack);

  std::vector<Sequence> read_batch(const Tensor& ids, const Tensor& mask) const;
  void check_state(const std::vector<Sequence>& batch, const std::vector<Tensor>& inputs) const;
  std::vector<Tensor> bind_pools(const std::vector<Tensor>& inputs, int64_t batch_size) const;
  void prefill(const std::vector<Tensor>& pools, const std::vector<Sequence>& batch, float* logits,
               const cpu::Context& threads) const;
  void decode(const std::vector<Tensor>& pools, const std::vector<Sequence>& batch, float* logits,
              const cpu::Context& threads) const;
  void step(std::vector<Tensor> pools, const std::vector<Sequence>& sequences, int32_t first_slot,
            float* logits, const cpu::Context& threads) const;

  // The ports of the graph as genai sees it.
  size_t ids_, mask_, lengths_, logits_;
  std::optional<size_t> recurrent_state_;
  std::map<size_t, size_t> presents_;   // each output that replaces an input, and that input
  std::map<size_t, size_t> kv_caches_;  // each such input of the packed graph, and its port

  std::vector<Shape> pool_rows_;  // in the order in which the recurrent state holds them
  int64_t token_count_, logit_width_;
  std::vector<int64_t> banned_tokens_;

  graph::Executor* executor_ = nullptr;
  std::unique_ptr<const generation::Signature> signature_;
};

// onnxruntime hides a tensor's own metadata, so genai.onnx repeats the checksums in the model's.
void verify_genai_weights(const graph::Source& source, const files::Metadata& metadata);

}  // namespace ssmrt::ort
