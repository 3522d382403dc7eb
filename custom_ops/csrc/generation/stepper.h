// A language model's steps, from token ids to drawn tokens, without a wait in between.
//
// A run of onnxruntime returns only when its outputs are complete, and moves each small input
// separately. Here a step is enqueued while the one before it runs, and may read that one's draws.
#pragma once

#include <array>

#include "executor/executor.h"

namespace ssmrt::graph {

struct StepOrder {
  // The graph's index inputs end to end: input_ids, offsets, slots, past_lengths, logit_rows and
  // block_table. With `follows`, each id is the number of a draw of the last step.
  const int32_t* indices;
  int64_t tokens, sequences, logit_rows, table_width;
  bool follows;
  // Sampling::Entry for each draw, and then their requests.
  const void* requests;
  int64_t draws, request_bytes;
};

class Stepper {
 public:
  // With `bf16_scans`, the pools of SSDScan hold bf16 in place of fp32.
  Stepper(std::shared_ptr<Executor> executor, int64_t max_samples, int64_t token_count,
          bool bf16_scans);
  ~Stepper();

  // A pool on the device, which is updated in place.
  void bind(const std::string& name, void* data, int64_t rows);

  // Step `turn` (0 or 1) must have been finished or abandoned. Bad indices change no state.
  RunReport start(int turn, const StepOrder& order);
  // Waits for that step, whose results are then in these two arrays.
  void finish(int turn);
  const int32_t* tokens(int turn) const;
  const Logprob* logprobs(int turn) const;

  // These wait for every step. The logits are the last one's.
  void read_logits(float* to, int64_t first_row, int64_t rows);
  void copy(int64_t count, void* const* to, const void* const* from, const int64_t* bytes);

 private:
  struct Turn {
    explicit Turn(Device& device);
    Block given, results;
  };

  template <class Work>
  void with_queue(const Work& work);
  size_t port_of(const std::string& name) const;
  std::vector<Tensor> inputs_for(const StepOrder& order, const int32_t* ids) const;
  void feed(Turn& turn, const StepOrder& order, const Mirror& mirror, const Tensor& ids);
  void draw(Turn& turn, const StepOrder& order);

  std::shared_ptr<Executor> executor_;
  int64_t max_samples_, token_count_, vocabulary_ = 0, last_samples_ = 0, last_rows_ = 0;
  std::vector<Tensor> pools_;  // by input
  std::vector<int> replaced_;  // for each output, the input that it replaces; -1 for the logits
  Block logits_, scratch_, requests_, next_ids_;
  std::array<Turn, 2> turns_;
  ExecutionContext context_;
  bool bf16_scans_;
};

// For each input, the op that updates it if it is a pool, or else null.
std::vector<const OpStep*> pool_owners(const Compiled& compiled);

}  // namespace ssmrt::graph
