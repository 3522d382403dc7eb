#include "generation/context.h"

#include <cstring>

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

// Deferring saves most writes of the state, which pays once memory bandwidth bounds the scan.
// A few cores are bound by their loads' latency instead, and their stores cost nothing.
PackingRules packing_rules(const Signature& signature, const graph::Options& options,
                           const graph::Device& device, int threads) {
  const bool is_on_gpu = !device.is_in_host_memory(), pads = is_on_gpu && options.replay;
  constexpr int64_t kLeastElements = 1 << 22;  // of one layer's states in a step
  const int64_t each = is_on_gpu || threads >= 8 ? signature.deferrable_elements : 0;
  const int64_t by_size = each ? (kLeastElements + each - 1) / each : 0;
  return {options.defer_state < 0 ? by_size : options.defer_state, pads,
          pads && options.replay_prompts};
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
      requests_(device(), Block::kDevice, "sampling"),
      scratch_(device(), Block::kDevice, "sampling"),
      next_ids_(device(), Block::kDevice, "sampling"),
      inputs_(signature_, rings_,
              packing_rules(signature_, executor_->compiled().options, device(), threads_of(options, device()))),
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
  next_ids_.reserve(max_sequences_ * (1 + signature_.info.max_drafts) * sizeof(int32_t));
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
  choose_outputs(outputs);
  wait_for_step(std::exchange(batch.step, 0));
  sampled_.clear();
  for (Output& output : outputs_) output.rows = 0;
  auto* const samples = reinterpret_cast<SsmrtSample*>(
      batch.samples.reserve(room_for_rows(inputs_.sample_count) * sizeof(SsmrtSample)));
  for (int32_t at = 0; at < inputs_.sample_count; ++at) samples[at].token = SSMRT_NOT_SAMPLED;

  std::vector<Tensor> inputs = pool_inputs_;
  inputs_.bind(inputs);
  const uint64_t step = ++submitted_;
  with_queue([&](Queue& queue) {
    execution_.enqueue(
        inputs, [&](size_t port, const Shape& shape) { return place_output(port, shape); },
        [&](const Mirror& indices) {
          upload(batch, indices, inputs[signature_.index_ports[kInputIds]]);
        },
        inputs_.packing());
    sample(samples);
    queue.record_event(step % 2);
  });
  batch.step = step;
  record_step(chunks, count);
}

void Context::record_step(const SsmrtChunk* chunks, int32_t count) {
  for (int32_t number = 0, sample = 0; number < count; ++number) {
    const SsmrtChunk& chunk = chunks[number];
    sampled_.push_back(chunk.sampling && chunk.drafts == 0 ? sample : -1);
    sample += 1 + chunk.drafts;
    const auto length = std::min<int64_t>(int64_t{chunk.past_length} + chunk.length, INT32_MAX);
    rings_.advance(inputs_.cursors[number], static_cast<int32_t>(length), chunk.drafts);
  }
  token_ranges_ = inputs_.token_ranges;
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
  outputs_[signature_.logits].is_wanted |= inputs_.requests.count() > 0;
}

// Null for an output that is not wanted.
void* Context::place_output(size_t port, const Shape& shape) {
  for (size_t at = 0; at < outputs_.size(); ++at) {
    Output& output = outputs_[at];
    if (signature_.output_ports[at].output != static_cast<int>(port)) continue;
    if (!output.is_wanted || shape[0] == 0) return nullptr;
    const SsmrtTensorInfo& info = signature_.outputs[at];
    output.rows = info.first_axis == SSMRT_TOKENS ? inputs_.token_count : inputs_.output_rows;
    const int64_t row_bytes = row_elements(info) * size_of(static_cast<DType>(info.element_type));
    return output.memory.reserve(room_for_rows(shape[0]) * row_bytes, execution_.queue());
  }
  return pool_outputs_[port];
}

void Context::upload(Batch& batch, const Mirror& indices, const Tensor& ids) {
  Queue& queue = execution_.queue();
  const std::vector<char>& requests = inputs_.requests.bytes();
  const std::vector<int32_t>& sources = inputs_.sources;
  BatchUpload upload{};
  upload.index_count = indices.count;
  upload.request_count = static_cast<int64_t>(requests.size() / sizeof(int32_t));
  upload.first_id = static_cast<const int32_t*>(ids.data) - indices.host;
  upload.source_count = static_cast<int64_t>(sources.size());
  upload.indices = const_cast<int32_t*>(indices.device);
  upload.requests =
      reinterpret_cast<int32_t*>(requests_.reserve(graph::room_for(requests.size()), queue));
  upload.next_ids = reinterpret_cast<int32_t*>(next_ids_.data());
  const int64_t bytes = (upload.words() + upload.source_count) * sizeof(int32_t);
  auto* const from = reinterpret_cast<int32_t*>(batch.upload.reserve(graph::room_for(bytes)));
  std::copy_n(indices.host, indices.count, from);
  std::copy(requests.begin(), requests.end(), reinterpret_cast<char*>(from + indices.count));
  std::copy(sources.begin(), sources.end(), from + upload.words());
  upload.from = from;
  queue.run(upload);
}

void Context::sample(SsmrtSample* samples) {
  Sampling sampling{};
  sampling.count = inputs_.requests.count();
  if (sampling.count == 0) return;
  Queue& queue = execution_.queue();
  sampling.token_count = static_cast<int32_t>(signature_.info.token_count);
  sampling.requests = requests_.data();
  sampling.logits = reinterpret_cast<const float*>(outputs_[signature_.logits].memory.data());
  sampling.stride = signature_.info.vocabulary;
  const int64_t floats = room_for_rows(sampling.count) * sampling.blocks() * kSampleBlock;
  sampling.scratch = reinterpret_cast<float*>(scratch_.reserve(floats * sizeof(float), queue));
  sampling.next_ids = reinterpret_cast<int32_t*>(next_ids_.data());
  sampling.samples = samples;
  queue.run(sampling);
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
  if (batch.step == 0 || batch.step != submitted_) {
    throw InvalidArgument("only the outputs of the context's last step can be read");
  }
  const size_t at = signature_.find_output(name);
  const SsmrtTensorInfo& info = signature_.outputs[at];
  const int64_t row_bytes = row_elements(info) * size_of(static_cast<DType>(info.element_type));
  if (first_row < 0 || rows < 1 || rows > outputs_[at].rows - first_row) {
    throw InvalidArgument("the step computed " + std::to_string(outputs_[at].rows) + " rows of " +
                          info.name + "; name the output, and set output_rows, when submitting");
  }
  if (bytes != rows * row_bytes) {
    throw InvalidArgument("these rows have " + std::to_string(rows * row_bytes) + " bytes, not " +
                          std::to_string(bytes));
  }
  wait_for_step(batch.step);
  const char* const from = outputs_[at].memory.data();
  if (info.first_axis != SSMRT_TOKENS) return device().copy(to, from + first_row * row_bytes, bytes);
  int64_t row = 0;  // the step may have put the chunks in another order
  for (const auto& [begin, end] : token_ranges_) {
    const int64_t low = std::max(row, first_row), high = std::min(row + end - begin, first_row + rows);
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
  execution_.enqueue(inputs, [&](size_t port, const Shape&) { return pool_outputs_[port]; }, send,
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
    queue.wait();
  });
}

}  // namespace ssmrt::generation
