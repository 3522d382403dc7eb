#include "generation/context.h"

#include <cstring>
#include <utility>

#include "core/host.h"

namespace ssmrt::generation {
namespace {

using graph::Block;
using graph::Queue;

DType state_type_of(const SsmrtContextOptions& options, const graph::Device& device) {
  if (options.state_type == 0 || options.state_type == SSMRT_FLOAT32) return DType::kFloat32;
  if (options.state_type != SSMRT_BFLOAT16)
    throw InvalidArgument("state_type must be fp32 or bf16");
  if (device.is_in_host_memory()) throw Unsupported("only a GPU keeps state in bf16");
  return DType::kBFloat16;
}

int threads_of(const SsmrtContextOptions& options, const graph::Device& device) {
  const int threads = resolve_threads(options.threads);
  return device.is_in_host_memory() ? threads : 1;
}

int64_t slots_of(const SsmrtContextOptions& options) {
  if (options.slots < 0 || options.pages < 0) {
    throw InvalidArgument("slots and pages must not be negative");
  }
  return options.slots ? options.slots : 8;
}

int64_t pages_of(const SsmrtContextOptions& options, const Signature& signature) {
  constexpr int64_t kDefaultTokens = 32768;
  const int64_t size = signature.info.page_size;
  if (size == 0 || options.pages) return size ? options.pages : 0;
  const int64_t most_each = signature.longest_sequence() / size + 1;
  return std::min((kDefaultTokens + size - 1) / size,
                  most_each * std::min(slots_of(options), kDefaultTokens));
}

// Deferring saves most writes of the state, which pays once memory bandwidth bounds a GPU's scan.
// On the CPUs that were measured, whole models gained nothing that repeated.
PackingRules packing_rules(const Signature& signature, const graph::Options& options,
                           const graph::Device& device) {
  const bool is_on_gpu = !device.is_in_host_memory(), pads = is_on_gpu && options.replay;
  constexpr int64_t kLeastElements = 1 << 22;  // of one layer's states in a step
  const int64_t each = is_on_gpu ? signature.deferrable_elements : 0;
  const int64_t by_size = each ? (kLeastElements + each - 1) / each : 0;
  return {options.defer_state < 0 ? by_size : options.defer_state, pads,
          pads && options.replay_prompts};
}

int64_t bytes_in_row(const SsmrtTensorInfo& info) {
  return row_elements(info) * size_of(static_cast<DType>(info.element_type));
}

}  // namespace

Context::Context(std::shared_ptr<Model> model, const SsmrtContextOptions& options)
    : model_(std::move(model)),
      executor_(model_->executor()),
      signature_(model_->signature()),
      max_sequences_(slots_of(options)),
      slots_(signature_, SSMRT_SLOTS, max_sequences_, state_type_of(options, device()), device()),
      pages_(signature_, SSMRT_PAGES, pages_of(options, signature_),
             state_type_of(options, device()), device()),
      rings_(signature_, max_sequences_, device()),
      pool_inputs_(executor_->compiled().inputs.size()),
      pool_outputs_(executor_->compiled().outputs.size()),
      token_states_(device(), Block::kDevice, "a step's token states"),
      sampler_(signature_, max_sequences_, device()),
      inputs_(signature_, rings_,
              packing_rules(signature_, executor_->compiled().options, device())),
      flush_inputs_(signature_, rings_, {}),
      flush_uploads_(device(), Block::kStaging, "a step's indices"),
      threads_(threads_of(options, device())),
      execution_(executor_->compiled(), device()) {
  if (slots_.rows() > INT32_MAX || pages_.rows() > INT32_MAX) {
    throw InvalidArgument("slots and pages must be below 2^31");
  }
  if (!executor_->has_weights()) throw InvalidArgument("run the model's session once first");
  slots_.bind(pool_inputs_, pool_outputs_);
  pages_.bind(pool_inputs_, pool_outputs_);
  for (size_t at = 0; at < signature_.outputs.size(); ++at) outputs_.emplace_back(device());
}

Context::~Context() { drain(); }

void Context::drain() noexcept {
  const std::lock_guard<std::mutex> lock(mutex_);
  execution_.queue().abandon();
}

template <class Work>
void Context::with_queue(const Work& work) {
  const cpu::Context threads = threads_.context();
  Queue& queue = execution_.queue();
  queue.begin(threads);
  try {
    work(queue);
    queue.end();
  } catch (...) {
    queue.abandon();
    throw;
  }
}

// Steps alternate between the queue's two events. If a later step has reused this one's event, the
// wait is only longer.
void Context::wait_for_step(uint64_t step) {
  if (step <= completed_) return;
  with_queue([&](Queue& queue) { queue.wait_for_event(step % 2); });
  completed_ = step;
}

void Context::submit(Batch& batch, const SsmrtChunk* chunks, int32_t count,
                     const char* const* outputs) {
  const std::lock_guard<std::mutex> lock(mutex_);
  model_->executor();  // throws once the session, which may own the weights, is gone
  if (count < 1 || count > max_sequences_) {
    throw InvalidArgument("a batch must have from 1 to " + std::to_string(max_sequences_) +
                          " chunks, not " + std::to_string(count));
  }
  inputs_.pack(chunks, count, sampled_);
  sampler_.prepare(inputs_.places, inputs_.samplings.data());
  choose_outputs(outputs);
  if (const int64_t needed = inputs_.token_count * signature_.token_state_width;
      batch.token_state_count != needed) {
    throw InvalidArgument("the model is a prediction head, and this step needs " +
                          std::to_string(needed) + " floats from ssmrt_batch_set_token_states");
  }
  wait_for_step(std::exchange(batch.step, 0));
  sampled_.clear();
  record_inputs(batch, chunks, count);

  std::vector<Tensor> inputs = pool_inputs_;
  inputs_.bind(inputs);
  const Tensor& ids = inputs[signature_.index_ports[kInputIds]];
  const uint64_t step = ++submitted_;
  with_queue([&](Queue& queue) {
    if (signature_.token_states_port >= 0) {
      inputs[signature_.token_states_port] = send_token_states(batch, ids.shape[0]);
    }
    execution_.enqueue(
        inputs, [&](size_t port, const Shape& shape) { return place_output(batch, port, shape); },
        [&](const Mirror& indices) { upload(batch, indices, ids); }, inputs_.packing());
    enqueue_sampling(batch, inputs_.samplings.data());
    queue.record_event(step % 2);
  });
  batch.step = step;
  record_step(chunks, count);
}

void Context::record_inputs(Batch& batch, const SsmrtChunk* chunks, int32_t count) {
  batch.is_sampled = batch.is_kept = false;
  batch.token_state_count = 0;
  batch.outputs.assign(outputs_.size(), {});
  batch.places = inputs_.places;
  batch.token_ranges = inputs_.token_ranges;
  batch.only_samples.clear();
  for (int32_t number = 0, sample = 0; number < count; sample += 1 + chunks[number++].drafts) {
    batch.only_samples.push_back(chunks[number].drafts ? -1 : sample);
  }
  const auto sample_count = static_cast<int64_t>(batch.places.size());
  auto* const samples = reinterpret_cast<SsmrtSample*>(
      batch.samples.reserve(room_for_rows(sample_count) * sizeof(SsmrtSample)));
  for (int64_t at = 0; at < sample_count; ++at) samples[at].token = SSMRT_NOT_SAMPLED;
}

void Context::record_step(const SsmrtChunk* chunks, int32_t count) {
  for (int32_t number = 0; number < count; ++number) {
    const SsmrtChunk& chunk = chunks[number];
    const auto length = std::min<int64_t>(int64_t{chunk.past_length} + chunk.length, INT32_MAX);
    rings_.advance(inputs_.cursors[number], static_cast<int32_t>(length), chunk.drafts);
  }
}

// There is room for every sequence from the start, as moving an output invalidates captured graphs.
int64_t Context::room_for_rows(int64_t rows) const {
  const int64_t most_samples = max_sequences_ * (1 + signature_.info.max_drafts);
  return rows <= max_sequences_ ? max_sequences_
                                : std::max(rows, std::min(graph::bucket_of(rows), most_samples));
}

void Context::choose_outputs(const char* const* names) {
  for (Output& output : outputs_) output.is_wanted = false;
  for (; names && *names; ++names) outputs_[signature_.find_output(*names)].is_wanted = true;
  outputs_[signature_.logits].is_wanted |= sampler_.has_requests();
}

// Null for an output that is not wanted.
void* Context::place_output(Batch& batch, size_t port, const Shape& shape) {
  for (size_t at = 0; at < outputs_.size(); ++at) {
    Output& output = outputs_[at];
    if (signature_.output_ports[at].output != static_cast<int>(port)) continue;
    if (!output.is_wanted || shape[0] == 0) return nullptr;
    const SsmrtTensorInfo& info = signature_.outputs[at];
    char* const data =
        output.memory.reserve(room_for_rows(shape[0]) * bytes_in_row(info), execution_.queue());
    const bool is_by_token = info.first_axis == SSMRT_TOKENS;
    batch.outputs[at] = {data, is_by_token ? inputs_.token_count : inputs_.output_rows};
    return data;
  }
  return pool_outputs_[port];
}

void Context::upload(Batch& batch, const Mirror& indices, const Tensor& ids) {
  Queue& queue = execution_.queue();
  const std::vector<int32_t>& sources = inputs_.sources;
  BatchUpload upload{};
  upload.index_count = indices.count;
  upload.first_id = static_cast<const int32_t*>(ids.data) - indices.host;
  upload.source_count = static_cast<int64_t>(sources.size());
  upload.indices = const_cast<int32_t*>(indices.device);
  upload.next_ids = sampler_.next_ids();
  const int64_t bytes = (upload.words() + upload.source_count) * sizeof(int32_t);
  auto* const from = reinterpret_cast<int32_t*>(batch.upload.reserve(graph::room_for(bytes)));
  std::copy_n(indices.host, indices.count, from);
  std::copy(sources.begin(), sources.end(), from + upload.words());
  upload.from = from;
  queue.run(upload);
}

void Context::set_token_states(Batch& batch, const float* states, int64_t count) {
  const std::lock_guard<std::mutex> lock(mutex_);
  if (signature_.token_states_port < 0) throw InvalidArgument("the model is no prediction head");
  if (count < 1 || count / signature_.token_state_width > INT32_MAX) {
    throw InvalidArgument("count must be the number of floats in the step's token states");
  }
  wait_for_step(batch.step);
  batch.token_state_count = 0;
  const int64_t bytes = count * sizeof(float);
  std::memcpy(batch.token_states.reserve(graph::room_for(bytes)), states, bytes);
  batch.token_state_count = count;
}

// The step may have put the chunks in another order, and padded them to `rows`.
Tensor Context::send_token_states(const Batch& batch, int64_t rows) {
  Queue& queue = execution_.queue();
  const int64_t width = signature_.token_state_width, row_bytes = width * sizeof(float);
  char* const to = token_states_.reserve(graph::room_for(rows * row_bytes), queue);
  std::vector<Copy> copies;
  const char* from = batch.token_states.data();
  for (const auto& [begin, end] : batch.token_ranges) {
    copies.push_back({to + begin * row_bytes, from, (end - begin) * row_bytes});
    from += copies.back().bytes;
  }
  queue.copy(copies);
  return {to, DType::kFloat32, Shape{rows, width}};
}

void Context::enqueue_sampling(Batch& batch, const SsmrtSampling* const* samplings) {
  sampler_.enqueue(reinterpret_cast<const float*>(batch.outputs[signature_.logits].data),
                   batch.requests, reinterpret_cast<SsmrtSample*>(batch.samples.data()),
                   execution_.queue());
  batch.is_sampled = sampler_.has_requests();
  sampled_ = batch.only_samples;
  for (int32_t& sample : sampled_) sample = sample >= 0 && samplings[sample] ? sample : -1;
}

void Context::require_last_step(const Batch& batch, const char* action) const {
  if (batch.step != 0 && batch.step == submitted_) return;
  throw InvalidArgument(std::string("only the outputs of the context's last step can be ") +
                        action);
}

// Adds work to the last step, which a wait for it then includes.
template <class Work>
void Context::extend_step(const Batch& batch, const Work& work) {
  completed_ = std::min(completed_, batch.step - 1);
  with_queue([&](Queue& queue) {
    work(queue);
    queue.record_event(batch.step % 2);
  });
}

void Context::sample(Batch& batch, const SsmrtSampling* const* samplings, int64_t count) {
  const std::lock_guard<std::mutex> lock(mutex_);
  require_last_step(batch, "sampled");
  if (batch.is_sampled) throw InvalidArgument("the step has been sampled already");
  if (count != static_cast<int64_t>(batch.places.size())) {
    throw InvalidArgument("the step has " + std::to_string(batch.places.size()) + " samples, not " +
                          std::to_string(count));
  }
  sampler_.prepare(batch.places, samplings);
  if (!sampler_.has_requests()) return;
  if (!batch.outputs[signature_.logits].data) {
    throw InvalidArgument("the step computed no logits; name that output when submitting");
  }
  extend_step(batch, [&](Queue&) { enqueue_sampling(batch, samplings); });
}

void Context::keep(Batch& batch) {
  const std::lock_guard<std::mutex> lock(mutex_);
  if (batch.is_kept && batch.step != 0) return;
  require_last_step(batch, "kept");
  const auto bytes_of = [&](size_t at) {
    return batch.outputs[at].rows * bytes_in_row(signature_.outputs[at]);
  };
  int64_t total = 0;
  for (size_t at = 0; at < outputs_.size(); ++at) total += graph::aligned_size(bytes_of(at));
  extend_step(batch, [&](Queue& queue) {
    char* to = batch.kept.reserve(graph::room_for(total));
    std::vector<Copy> copies;
    for (size_t at = 0; at < outputs_.size(); to += graph::aligned_size(bytes_of(at++))) {
      const char*& data = batch.outputs[at].data;
      if (data) copies.push_back({to, std::exchange(data, to), bytes_of(at)});
    }
    queue.copy(copies);
  });
  batch.is_kept = true;
}

const SsmrtSample* Context::wait(const Batch& batch) {
  const std::lock_guard<std::mutex> lock(mutex_);
  if (batch.step == 0) throw InvalidArgument("the batch has no step to wait for; submit it first");
  wait_for_step(batch.step);
  return reinterpret_cast<const SsmrtSample*>(batch.samples.data());
}

void Context::read(const Batch& batch, std::string_view name, int64_t first_row, int64_t rows,
                   void* to, int64_t bytes) {
  const std::lock_guard<std::mutex> lock(mutex_);
  if (!batch.is_kept || batch.step == 0) require_last_step(batch, "read");
  const size_t at = signature_.find_output(name);
  const SsmrtTensorInfo& info = signature_.outputs[at];
  const int64_t row_bytes = bytes_in_row(info), computed = batch.outputs[at].rows;
  if (first_row < 0 || rows < 1 || rows > computed - first_row) {
    throw InvalidArgument("the step computed " + std::to_string(computed) + " rows of " +
                          info.name + "; name the output, and set output_rows, when submitting");
  }
  if (bytes != rows * row_bytes) {
    throw InvalidArgument("these rows have " + std::to_string(rows * row_bytes) + " bytes, not " +
                          std::to_string(bytes));
  }
  wait_for_step(batch.step);
  const char* const from = batch.outputs[at].data;
  if (info.first_axis != SSMRT_TOKENS)
    return device().copy(to, from + first_row * row_bytes, bytes);
  int64_t row = 0;  // the step may have put the chunks in another order
  for (const auto& [begin, end] : batch.token_ranges) {
    const int64_t low = std::max(row, first_row),
                  high = std::min(row + end - begin, first_row + rows);
    if (low < high) {
      device().copy(static_cast<char*>(to) + (low - first_row) * row_bytes,
                    from + (begin + low - row) * row_bytes, (high - low) * row_bytes);
    }
    row += end - begin;
  }
}

void Context::truncate(int32_t slot, int32_t length) {
  const std::lock_guard<std::mutex> lock(mutex_);
  slots_.check(slot);
  rings_.truncate(slot, length);
}

// Enqueues a step without tokens that moves these slots' rings into their states. It does not wait.
void Context::flush(const int32_t* slots, int64_t count, Queue& queue) {
  std::vector<RingCursor> cursors;
  for (const int32_t slot : std::set<int32_t>(slots, slots + count)) {
    if (const RingCursor cursor = rings_.flush(slot); !cursor.is_idle()) cursors.push_back(cursor);
  }
  if (cursors.empty()) return;
  model_->executor();  // throws once the session, which may own the weights, is gone
  flush_inputs_.pack_flush(cursors);
  std::vector<Tensor> inputs = pool_inputs_;
  flush_inputs_.bind(inputs);
  const auto send = [&](const Mirror& indices) {
    const int64_t bytes = indices.count * sizeof(int32_t), room = graph::room_for(bytes);
    const bool is_full = flush_bytes_ + bytes > room;
    if (is_full) queue.wait();
    if (is_full || completed_ > flushed_after_) flush_bytes_ = 0;
    char* const from = flush_uploads_.reserve(room, queue) + flush_bytes_;
    std::memcpy(from, indices.host, bytes);
    flush_bytes_ += bytes;
    flushed_after_ = submitted_;
    queue.copy(const_cast<int32_t*>(indices.device), from, bytes);
  };
  execution_.enqueue(
      inputs, [&](size_t port, const Shape&) { return pool_outputs_[port]; }, send,
      flush_inputs_.packing());
  for (const RingCursor& cursor : cursors) rings_.clear(cursor.slot);
}

void Context::copy_on_host(StatePools::Direction direction, int kind, const int32_t* rows,
                           int64_t count, void* const* copies, int64_t bytes_each) {
  const std::lock_guard<std::mutex> lock(mutex_);
  if (kind != SSMRT_SLOTS && kind != SSMRT_PAGES) {
    throw InvalidArgument("kind must be SSMRT_SLOTS or SSMRT_PAGES");
  }
  with_queue([&](Queue& queue) {
    if (kind == SSMRT_SLOTS && direction == StatePools::kOutOfPools) flush(rows, count, queue);
    queue.wait();
  });
  (kind == SSMRT_SLOTS ? slots_ : pages_).copy_on_host(direction, rows, count, copies, bytes_each);
  for (int64_t i = 0; kind == SSMRT_SLOTS && i < count; ++i) rings_.clear(rows[i]);
}

void Context::copy_on_device(StatePools::Direction direction, int32_t slot, char* copy) {
  const std::lock_guard<std::mutex> lock(mutex_);
  with_queue([&](Queue& queue) {
    if (direction == StatePools::kOutOfPools) flush(&slot, 1, queue);
    slots_.copy_on_device(direction, slot, copy, queue);
    rings_.clear(slot);
  });
}

void Context::copy_pages(const int32_t* from, const int32_t* to, int64_t count) {
  const std::lock_guard<std::mutex> lock(mutex_);
  const std::vector<Copy> copies = pages_.copies_between(from, to, count);
  with_queue([&](Queue& queue) { queue.copy(copies); });
}

}  // namespace ssmrt::generation
