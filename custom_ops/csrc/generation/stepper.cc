#include "generation/stepper.h"

#include <cstring>

#include "cpu/kernels.h"

namespace ssmrt::graph {
namespace {

constexpr int64_t kLogprobBytes = (1 + kMostTopLogprobs) * sizeof(Logprob);

void run_serially(const void*, size_t count, void (*task)(void*, size_t), void* data) {
  for (size_t index = 0; index < count; ++index) task(data, index);
}

// Calls visit(step, pool, new pool) for each pool.
template <class Visit>
void each_pool(const Program& program, const Visit& visit) {
  for (const Step& step : program.steps) {
    const auto* call = std::get_if<OpStep>(&step);
    for (size_t port = 0; call && port < call->outputs.size(); ++port) {
      const View pool = call->pool_of(port);
      if (pool) visit(*call, program[pool], program[call->outputs[port]]);
    }
  }
}

}  // namespace

std::vector<const OpStep*> pool_owners(const Compiled& compiled) {
  std::vector<const OpStep*> owners(compiled.inputs.size());
  each_pool(compiled.common.program, [&](const OpStep& step, const Buffer& pool, const Buffer&) {
    owners[pool.port] = &step;
  });
  return owners;
}

Stepper::Turn::Turn(Device& device)
    : given(device, Block::kStaging, "a step's indices"),
      results(device, Block::kStaging, "a step's tokens") {}

Stepper::Stepper(std::shared_ptr<Executor> executor, int64_t max_samples, int64_t token_count,
                 bool bf16_scans)
    : executor_(std::move(executor)),
      max_samples_(max_samples),
      token_count_(token_count),
      pools_(executor_->compiled().inputs.size()),
      logits_(executor_->device(), Block::kDevice, "a step's logits"),
      scratch_(executor_->device(), Block::kDevice, "sampling"),
      requests_(executor_->device(), Block::kDevice, "sampling"),
      next_ids_(executor_->device(), Block::kDevice, "sampling"),
      turns_{Turn(executor_->device()), Turn(executor_->device())},
      context_(executor_->compiled(), executor_->device()),
      bf16_scans_(bf16_scans) {
  const Program& program = executor_->compiled().common.program;
  replaced_.assign(program.outputs.size(), -1);
  each_pool(program, [&](const OpStep&, const Buffer& pool, const Buffer& updated) {
    replaced_[updated.port] = pool.port;
  });
  const auto logits = std::find(replaced_.begin(), replaced_.end(), -1);
  if (std::count(replaced_.begin(), replaced_.end(), -1) == 1) {
    const Buffer& buffer = program[program.outputs[logits - replaced_.begin()]];
    const bool is_by_row = buffer.counted_by == static_cast<int>(port_of("logit_rows"));
    if (buffer.type == DType::kFloat32 && is_by_row) vocabulary_ = buffer.width;
  }
  if (token_count < 1 || token_count > vocabulary_ || max_samples < 1) {
    throw InvalidArgument("the graph's outputs are not a language model's logits and pools");
  }
  next_ids_.reserve(max_samples * sizeof(int32_t));
  for (Turn& turn : turns_) turn.results.reserve(max_samples * (kLogprobBytes + sizeof(int32_t)));
}

Stepper::~Stepper() { context_.queue().abandon(); }

size_t Stepper::port_of(const std::string& name) const {
  const std::vector<SourceTensor>& inputs = executor_->compiled().inputs;
  const auto has_name = [&](const SourceTensor& input) { return input.name == name; };
  return std::find_if(inputs.begin(), inputs.end(), has_name) - inputs.begin();
}

void Stepper::bind(const std::string& name, void* data, int64_t rows) {
  const size_t port = port_of(name);
  if (port == pools_.size()) throw InvalidArgument("the graph does not use " + name);
  const SourceTensor& input = executor_->compiled().inputs[port];
  const Shape row(input.shape.data() + 1, input.shape.size() - 1);
  const bool is_bf16 = bf16_scans_ && pool_owners(executor_->compiled())[port]->is("SSDScan") &&
                       input.shape.size() == 4;
  pools_[port] = {data, is_bf16 ? DType::kBFloat16 : input.type, Shape{rows} + row};
}

template <class Work>
void Stepper::with_queue(const Work& work) {
  const cpu::Context one_thread{run_serially, nullptr, 1};
  Queue& queue = context_.queue();
  queue.begin(one_thread);
  try {
    work(queue);
    queue.end();
  } catch (...) {
    queue.abandon();
    throw;
  }
}

std::vector<Tensor> Stepper::inputs_for(const StepOrder& order, const int32_t* ids) const {
  const int64_t count = order.sequences;
  const std::pair<const char*, Shape> given[] = {{"input_ids", {order.tokens}},
                                                 {"offsets", {count + 1}},
                                                 {"slots", {count}},
                                                 {"past_lengths", {count}},
                                                 {"logit_rows", {order.logit_rows}},
                                                 {"block_table", {count, order.table_width}}};
  std::vector<Tensor> inputs = pools_;
  const int32_t* next = order.indices;
  for (const auto& [name, shape] : given) {
    const size_t port = port_of(name);  // a graph without attention, or without slots, lacks one
    if (port < inputs.size()) {
      inputs[port] = {&name == &given[0].first ? ids : next, DType::kInt32, shape};
    }
    next += shape.elements();
  }
  for (const Tensor& input : inputs) {
    if (input.type == DType::kAbsent) throw InvalidArgument("a pool has not been bound");
  }
  return inputs;
}

RunReport Stepper::start(int number, const StepOrder& order) {
  const auto is_no_draw = [&](int32_t draw) { return draw < 0 || draw >= last_samples_; };
  if (order.draws > max_samples_ || port_of("input_ids") == pools_.size() ||
      (order.follows && std::any_of(order.indices, order.indices + order.tokens, is_no_draw))) {
    throw InvalidArgument("the step does not fit the draws of this stepper");
  }
  // The checks see the largest id that a draw can give.
  const std::vector<int32_t> unknown(order.follows ? order.tokens : 0, token_count_ - 1);
  std::vector<Tensor> inputs = inputs_for(order, order.follows ? unknown.data() : order.indices);
  Turn& turn = turns_[number];
  last_samples_ = last_rows_ = 0;
  RunReport report;
  with_queue([&](Queue& queue) {
    const auto make_output = [&](size_t port, const Shape& shape) -> void* {
      if (replaced_[port] >= 0) return const_cast<void*>(pools_[replaced_[port]].data);
      // Room for every sequence from the start, as moving it outdates all recordings.
      return logits_.reserve(std::max(shape[0], max_samples_) * vocabulary_ * sizeof(float), queue);
    };
    const auto send = [&](const Mirror& mirror) {
      feed(turn, order, mirror, inputs[port_of("input_ids")]);
    };
    report = context_.enqueue(inputs, make_output, send);
    draw(turn, order);
    queue.mark(number);
  });
  last_samples_ = order.draws;
  last_rows_ = order.logit_rows;
  return report;
}

void Stepper::feed(Turn& turn, const StepOrder& order, const Mirror& mirror, const Tensor& ids) {
  Queue& queue = context_.queue();
  const int64_t follows = order.follows ? order.tokens : 0;
  const int64_t bytes = 4 * (mirror.count + follows) + order.request_bytes;
  auto* given = reinterpret_cast<int32_t*>(turn.given.reserve(room_for(bytes), queue));
  auto* requests =
      reinterpret_cast<int32_t*>(requests_.reserve(room_for(order.request_bytes), queue));
  const BatchUpload feed{given,
                         const_cast<int32_t*>(mirror.device),
                         requests,
                         mirror.count,
                         order.request_bytes / 4,
                         static_cast<const int32_t*>(ids.data) - mirror.host,
                         follows,
                         reinterpret_cast<int32_t*>(next_ids_.data())};
  std::copy_n(mirror.host, mirror.count, given);
  if (order.request_bytes) std::memcpy(given + mirror.count, order.requests, order.request_bytes);
  std::copy_n(order.indices, follows, given + feed.words());
  queue.run(feed);
}

void Stepper::draw(Turn& turn, const StepOrder& order) {
  if (order.draws == 0) return;
  Queue& queue = context_.queue();
  const int number = &turn - turns_.data();
  Sampling draws{static_cast<int32_t>(order.draws),
                 static_cast<int32_t>(token_count_),
                 reinterpret_cast<const Sampling::Entry*>(requests_.data()),
                 reinterpret_cast<const float*>(logits_.data()),
                 vocabulary_,
                 nullptr,
                 reinterpret_cast<int32_t*>(next_ids_.data()),
                 const_cast<int32_t*>(tokens(number)),
                 const_cast<Logprob*>(logprobs(number))};
  const int64_t floats = max_samples_ * draws.blocks() * kSampleBlock;
  draws.scratch = reinterpret_cast<float*>(scratch_.reserve(floats * sizeof(float), queue));
  queue.run(draws);
}

void Stepper::finish(int turn) {
  with_queue([&](Queue& queue) { queue.wait_for(turn); });
}

const Logprob* Stepper::logprobs(int turn) const {
  return reinterpret_cast<const Logprob*>(turns_[turn].results.data());
}

const int32_t* Stepper::tokens(int turn) const {
  return reinterpret_cast<const int32_t*>(turns_[turn].results.data() +
                                          max_samples_ * kLogprobBytes);
}

void Stepper::read_logits(float* to, int64_t first_row, int64_t rows) {
  if (first_row < 0 || rows < 1 || first_row + rows > last_rows_) {
    throw InvalidArgument("the last step has no such logits");
  }
  with_queue([](Queue& queue) { queue.wait(); });
  const int64_t row_bytes = vocabulary_ * sizeof(float);
  executor_->device().copy(to, logits_.data() + first_row * row_bytes, rows * row_bytes);
}

void Stepper::copy(int64_t count, void* const* to, const void* const* from, const int64_t* bytes) {
  with_queue([&](Queue& queue) {
    for (int64_t i = 0; i < count; ++i) queue.copy(to[i], from[i], bytes[i]);
    queue.wait();
  });
}

}  // namespace ssmrt::graph
