#include "executor/frame.h"

#include <utility>

#include "core/binder.h"

namespace ssmrt::graph {
namespace {

class StepCall final : public Call {
 public:
  StepCall(const Frame& frame, const OpStep& step)
      : frame_(frame), step_(step), ring_(frame.ring(step)) {}

  const std::vector<Attribute>& attributes() const override { return step_.attributes; }
  Tensor input(size_t index) override { return frame_.tensor(step_.inputs[index]); }
  bool may_be_replayed() const override { return frame_.may_be_replayed; }
  const Packing* packing() const override { return frame_.packing; }
  const Ring* ring() const override { return ring_ ? &*ring_ : nullptr; }

  void* output(size_t index, DType type, const Shape& shape) override {
    Tensor planned = frame_.tensor(step_.outputs[index]);
    if (const View pool = step_.pool_of(index)) {
      const Tensor before = frame_.tensor(pool);
      planned.type = before.type;
      planned.shape = before.shape;
    }
    if (planned.type != type || !(planned.shape == shape)) {
      const Schema& schema = step_.op->schema;
      throw InvalidArgument(std::string(schema.type) + ": the output " +
                            std::string(schema.outputs[index].name) +
                            " is not of the planned shape");
    }
    return const_cast<void*>(planned.data);
  }

 private:
  const Frame& frame_;
  const OpStep& step_;
  const std::optional<Ring> ring_;
};

struct UntouchedMemory final : DeviceMemory {
  void copy(void*, const void*, int64_t) override {}
  const int32_t* upload(const int32_t* indices, int64_t) override { return indices; }
};

struct QueuedMemory final : DeviceMemory {
  QueuedMemory(Queue& own, const Mirror& sent) : queue(own), indices(sent) {}
  void copy(void* to, const void* from, int64_t bytes) override { queue.copy(to, from, bytes); }
  const int32_t* upload(const int32_t* given, int64_t) override { return indices.on_device(given); }

  Queue& queue;
  const Mirror& indices;
};

Pointwise bind(const Frame& frame, const PointwiseStep& step) {
  Pointwise map{
      frame.rows(step.y),    step.y.width(), frame.operand(step.x), frame.operand(step.other),
      frame.operand(step.y), nullptr,        step.epilogue};
  if (step.x_rows) {
    map.x_rows = frame.indices.on_device(static_cast<const int32_t*>(frame.address(step.x_rows)));
    if (frame.program[step.x].place == Place::kWeight) map.x.stride = map.width;
  }
  return map;
}

// The type of a 16-bit weight under fp32 activations.
DType narrow_type(const Program& program, const View& weight, const View& x) {
  const DType type = program[weight].type;
  return size_of(type) == 2 && type != program[x].type ? type : DType::kAbsent;
}

Gemm bind(const Frame& frame, const LinearStep& step) {
  const auto floats = [&](const View& view) { return static_cast<float*>(frame.address(view)); };
  Gemm gemm{};
  gemm.m = frame.rows(step.y);
  gemm.k = step.x.width();
  gemm.n = step.y.width();
  gemm.x = frame.operand(step.x);
  gemm.other = frame.operand(step.other);
  gemm.y = frame.operand(step.y);
  gemm.norm = {step.normalises,       step.eps,         floats(step.norm_weight),
               floats(step.residual), floats(step.sum), frame.operand(step.gate)};
  gemm.projection = {frame.address(step.weight), frame.address(step.bias)};
  gemm.second = {frame.address(step.second_weight), frame.address(step.second_bias)};
  gemm.epilogue = step.epilogue;
  gemm.narrow_weights = narrow_type(frame.program, step.weight, step.x);
  if (frame.program[step.weight].type == DType::kUInt8) {
    gemm.quantized = QuantizedMatrix::of(gemm.n, gemm.k, 4);
    if (step.weight.shape[2] != gemm.quantized.tile_bytes()) gemm.quantized.bits = 8;
    gemm.quantized.data =
        static_cast<const uint8_t*>(std::exchange(gemm.projection.weight, nullptr));
  }
  return gemm;
}

void enqueue_gemm(const Frame& frame, const LinearStep& step, Queue& queue) {
  Fused fused;
  if (Gemm gemm = bind(frame, step); gemm.m > 0) {
    Gemm tail = gemm;
    if (step.tail_y) {
      tail.quantized = {};
      tail.n = step.tail_y.width();
      tail.y = frame.operand(step.tail_y);
      tail.projection = {frame.address(step.tail_weight), frame.address(step.tail_bias)};
      tail.narrow_weights = narrow_type(frame.program, step.tail_weight, step.x);
      gemm.tail = &tail;
    }
    CausalConv1d convolution;
    std::optional<Ring> ring;
    // No GEMM kernel convolves both long sequences and those of a ring.
    if (step.convolution && !(frame.packing && frame.packing->prefills > 0)) {
      StepCall call(frame, *step.convolution);
      QueuedMemory memory(queue, frame.indices);
      Binder binder(CausalConv1d::schema(), call, memory);
      convolution = CausalConv1d::bind(binder);
      gemm.convolution = &convolution;
      if ((ring = frame.ring(*step.convolution))) gemm.ring = &*ring;
    }
    Pointwise gating;
    if (step.gating) gemm.gating = &(gating = bind(frame, *step.gating));
    fused = queue.run(gemm);
    if (gemm.gating && !fused.gating) queue.run(gating);
    if (gemm.tail && !fused.tail) queue.run(tail);
  }
  if (step.convolution && !fused.convolution) {
    StepCall call(frame, *step.convolution);
    queue.run(*step.convolution->op, call, frame.indices);
  }
}

}  // namespace

void* Frame::address(const View& view) const {
  if (!view) return nullptr;
  const Buffer& buffer = program[view];
  const void* first = buffer.place == Place::kArena    ? arena + layout.offsets[view.buffer]
                      : buffer.place == Place::kWeight ? weights.address(view.buffer)
                      : buffer.place == Place::kOutput ? outputs[buffer.port]
                                                       : inputs[buffer.port].data;
  return static_cast<char*>(const_cast<void*>(first)) + view.offset * size_of(buffer.type);
}

Tensor Frame::tensor(const View& view) const {
  if (!view) return {};
  const Buffer& buffer = program[view];
  if (buffer.place == Place::kIndices) return inputs[buffer.port];
  if (buffer.place == Place::kWeight) return {address(view), buffer.type, view.shape};
  // The caller may keep a pool in another type than the file declares, and in other pages.
  if (buffer.place == Place::kInput) {
    const Tensor& given = inputs[buffer.port];
    if (given.shape.elements() != rows(view) * buffer.width) return given;
  }
  const DType type = buffer.place == Place::kInput ? inputs[buffer.port].type : buffer.type;
  return {address(view), type, Shape{rows(view)} + view.shape,
          program.is_whole(view) ? 0 : buffer.width};
}

Operand Frame::operand(const View& view) const {
  if (!view) return {};
  const Buffer& buffer = program[view];
  return {address(view), buffer.type, buffer.place == Place::kWeight ? 0 : buffer.width};
}

std::optional<Ring> Frame::ring(const OpStep& step) const {
  if (!packing || !step.input("slots")) return std::nullopt;
  Ring ring = packing->rings->at(program[step.input("state")].port);
  const int64_t skipped = packing->flushes_prefills ? 0 : packing->prefills;
  ring.cursors = cursors + skipped;
  ring.count = static_cast<int32_t>(packing->cursors.size() - skipped);
  ring.max_length = static_cast<int32_t>(packing->short_length);
  ring.precedes_prefill = packing->flushes_prefills;
  return ring;
}

void Frame::check(const Step& step, const std::vector<SourceTensor>& declared) const {
  if (const auto* op_step = std::get_if<OpStep>(&step)) {
    StepCall call(*this, *op_step);
    UntouchedMemory memory;
    op_step->op->bind(call, memory);
    return;
  }
  const auto& gather = std::get<PointwiseStep>(step);
  const auto* chosen = static_cast<const int32_t*>(address(gather.x_rows));
  const int64_t size = tensor(gather.x).shape[0];
  for (int64_t i = 0; i < rows(gather.y); ++i) {
    if (chosen[i] >= 0 && chosen[i] < size) continue;
    throw InvalidArgument(declared[program[gather.x_rows].port].name + " holds " +
                          std::to_string(chosen[i]) + ", which is outside the " +
                          std::to_string(size) + " rows that it selects from");
  }
}

void Frame::enqueue(const Step& step, Queue& queue) const {
  if (const auto* op_step = std::get_if<OpStep>(&step)) {
    StepCall call(*this, *op_step);
    queue.run(*op_step->op, call, indices);
  } else if (const auto* gemm = std::get_if<LinearStep>(&step)) {
    enqueue_gemm(*this, *gemm, queue);
  } else if (const auto& map = std::get<PointwiseStep>(step); rows(map.y) * map.y.width() > 0) {
    queue.run(bind(*this, map));
  }
}

}  // namespace ssmrt::graph
