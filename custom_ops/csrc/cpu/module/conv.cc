// Brings a Conv's input into the one form that its kernels take, and chooses among them.
#include "cpu/module/conv.h"

#include <utility>

#include "core/bucket.h"
#include "cpu/level.h"
#include "cpu/module/microkernel.h"
#include "cpu/simd/activation.h"
#include "cpu/simd/convert.h"
#include "cpu/timer.h"
#include "ops/module/elementwise.h"
#include "tune/tuner.h"

HWY_BEFORE_NAMESPACE();
namespace ssmrt::cpu::HWY_NAMESPACE {
namespace {

// Drops axes of size 1, and merges neighbours that are one axis in every tensor.
void merge_axes(Elementwise& op) {
  int kept = 0;
  for (int axis = 1; axis < op.rank; ++axis) {
    const int64_t size = op.sizes[axis];
    if (size == 1) continue;
    const auto follows = [&](const Strided& x) {
      return x.strides[kept] == size * x.strides[axis];
    };
    if (op.sizes[kept] == 1 ||
        (follows(op.y) && std::all_of(op.inputs, op.inputs + op.input_count, follows))) {
      op.sizes[kept] *= size;
    } else {
      op.sizes[++kept] = size;
    }
    op.y.strides[kept] = op.y.strides[axis];
    for (Strided& input : op.inputs) input.strides[kept] = input.strides[axis];
  }
  op.rank = kept + 1;
}

// x times its scale as a dense fp32 image, with each channel `repeats` times in a row.
Strided copy_input(const Conv& op, int64_t repeats, int64_t pitch, float* to,
                   const Context& context) {
  const Filter& filter = op.filter;
  const int64_t line = filter.columns.input * pitch;
  const Strided image{to, DType::kFloat32, {filter.rows.input * line, line, pitch, 1}};
  Elementwise copy{};
  copy.rank = 5;
  const int64_t sizes[] = {op.batch, filter.rows.input, filter.columns.input, filter.inputs,
                           repeats};
  std::copy_n(sizes, copy.rank, copy.sizes);
  copy.y = {to, DType::kFloat32, {image.strides[0], line, pitch, repeats, 1}};
  copy.inputs[copy.input_count++] = op.x;
  copy.inputs[0].strides[4] = 0;
  if (const Strided& gate = op.input_scale; gate.data) {
    copy.inputs[copy.input_count++] = {
        gate.data, gate.type, {gate.strides[0], 0, 0, gate.strides[1]}};
    copy.instructions[copy.instruction_count++] = {Opcode::kMultiply, 1};
  }
  merge_axes(copy);
  run(copy, context);
  return image;
}

template <Packing... kPackings>
std::optional<Declined> needs(const ConvProblem& problem, const Context&) {
  if (((packing_of(problem.filter) != kPackings) && ...)) return Declined::kShape;
  return std::nullopt;
}

std::optional<Declined> bytes_decline(const ConvProblem& problem, const Context& context) {
  if (!problem.filter.is_quantized) return Declined::kType;
  if (!has_byte_dot_product()) return Declined::kArchitecture;
  return needs<Packing::kBytes>(problem, context);
}

constexpr Candidate<ConvProblem, Context, bool> kCandidates[] = {
    {"depthwise_sweep", convolve_by_sweeps, sweep_declines},
    {"depthwise_strips", convolve_by_strips, needs<Packing::kDepthwise>},
    {"int8_gemm", convolve_bytes, bytes_decline},
    {"winograd", convolve_winograd, needs<Packing::kPanelsAndWinograd>, suits_winograd},
    {"implicit_gemm", convolve_panels, needs<Packing::kPanels, Packing::kPanelsAndWinograd>},
};

std::string bucket_of(const Conv& op) {
  const Filter& filter = op.filter;
  return Bucket(filter.type)
      .exact("inputs", filter.inputs)
      .exact("outputs", filter.outputs)
      .exact("groups", filter.groups)
      .exact("taps", filter.rows.taps * filter.columns.taps)
      .exact("stride", filter.columns.stride)
      .rounded("pixels", ConvProblem(op).pixels)
      .text();
}

// Times the candidates on an output of their own, without the norm.
std::vector<tune::Timing> measure(Conv op, Timer& timer, Context context) {
  const Filter& filter = op.filter;
  const int64_t line = filter.columns.output * filter.outputs, image = filter.rows.output * line;
  op.norm = nullptr;
  const auto bind = [&](tune::ScratchOutputs& outputs) -> tune::BoundProblem {
    op.y = {outputs.allocate({op.y.type, op.batch * image}),
            op.y.type,
            {image, line, filter.outputs, 1}};
    return [op, &context](Chooser& chooser) {
      context.chooser = &chooser;
      convolve(op, context);
    };
  };
  return tune::measure_candidates(bind, filter.type, false, timer);
}

}  // namespace

Pixels::Pixels(const Strided& tensor, const Conv& op)
    : tensor_(tensor),
      rows_(op.filter.rows.output),
      columns_(op.filter.columns.output),
      count_(op.batch * rows_ * columns_),
      pitch_(tensor.strides[columns_ > 1 ? 2
                            : rows_ > 1  ? 1
                                         : 0]),
      is_uniform_((rows_ == 1 || tensor.strides[1] == columns_ * pitch_) &&
                  (op.batch == 1 || tensor.strides[0] == rows_ * columns_ * pitch_)) {}

ConvProblem::ConvProblem(const Conv& conv)
    : op(conv),
      filter(conv.filter),
      pixels(conv.batch * filter.rows.output * filter.columns.output),
      y(conv.y, conv),
      residual(conv.residual, conv),
      norm(conv.norm) {
  if (norm &&
      !(norm->rows == pixels && norm->width == filter.outputs && norm->x.data == op.y.data &&
        y.run_from(0) == pixels && (pixels == 1 || norm->x.stride == y.pitch()))) {
    norm = nullptr;
  }
}

void ConvProblem::finish(float* sums, int64_t pitch, Range some, Range channels,
                         bool stores) const {
  const int64_t width = channels.size();
  Function function = op.function;
  if (pitch < kBundle * kLanes && !is_applied_in_registers(function)) {
    // Latency would bound a long function on each narrow row, so it takes them all as one.
    activate(std::exchange(function, Function::kNone), {sums, 0}, {}, 1, some.size() * pitch, sums,
             0);
  }
  const bool converts_residual = residual && op.residual.type != DType::kFloat32;
  const Buffer converted(converts_residual ? some.size() * padded(width) : 0);
  for (int64_t pixel = some.begin, count; pixel < some.end; pixel += count, sums += count * pitch) {
    count = std::min(some.end - pixel, y.run_from(pixel));
    Matrix addend{};
    if (residual) {
      count = std::min(count, residual.run_from(pixel));
      addend = view_plane(residual.at(pixel, channels.begin), count, width, converted.data(),
                          padded(width));
    }
    const Plane to = y.at(pixel, channels.begin);
    if (stores && to.has_fp32_rows()) {
      activate(function, {sums, pitch}, addend, count, width, to.floats(), to.row_step);
    } else {
      activate(function, {sums, pitch}, addend, count, width, sums, pitch);
      if (stores) write_plane(sums, pitch, count, width, to);
    }
  }
}

void ConvProblem::prefetch(Range some, Range channels) const {
  for (const Pixels* tensor : {&y, &residual}) {
    if (!tensor->is_matrix()) continue;
    const Input rows(DType::kFloat32, tensor->at(0, 0).data, tensor->pitch());
    for (int64_t pixel = some.begin; pixel < some.end; ++pixel) {
      rows.prefetch(pixel, channels.begin, channels.size());
    }
  }
}

float* scratch_of_thread(Scratch purpose, int64_t floats) {
  struct Block {
    std::optional<Buffer> buffer;
    int64_t size = -1;
  };
  thread_local Block blocks[2];
  Block& block = blocks[static_cast<int>(purpose)];
  if (floats > block.size) {
    block.size = -1;  // in case the allocation fails
    block.buffer.emplace(floats);
    block.size = floats;
  }
  return block.buffer->data();
}

Packing packing_of(const Filter& filter) {
  if (filter.groups > 1) {
    return filter.groups == filter.inputs ? Packing::kDepthwise : Packing::kPanels;
  }
  // Winograd's transforms pay from 16 channels on. Its filter is four times as large, and beyond
  // this size would take longer to fetch than the small images of such layers take to multiply.
  const auto is_three = [](const Window& window) {
    return window.taps == 3 && window.stride == 1 && window.dilation == 1;
  };
  if (is_three(filter.rows) && is_three(filter.columns) &&
      std::min(filter.inputs, filter.outputs) >= 16 &&
      filter.inputs * filter.outputs <= 192 * 192) {
    return Packing::kPanelsAndWinograd;
  }
  // Smaller layers would spend as long rounding their inputs as they would save.
  const int64_t depth = filter.rows.taps * filter.columns.taps * filter.inputs;
  const bool rounds =
      filter.is_quantized && has_byte_dot_product() && depth >= 64 && filter.outputs >= 64;
  return rounds ? Packing::kBytes : Packing::kPanels;
}

std::vector<char> pack_filter(const Filter& filter) {
  const Packing packing = packing_of(filter);
  if (packing == Packing::kDepthwise) return pack_depthwise(filter);
  if (packing == Packing::kBytes) return pack_bytes(filter);
  std::vector<char> bytes = pack_panels(filter);
  if (packing == Packing::kPanelsAndWinograd) append_winograd(filter, bytes);
  return bytes;
}

void convolve(Conv op, const Context& context) {
  const Filter& filter = op.filter;
  const Packing packing = packing_of(filter);
  // The depthwise kernels take an input channel for each output, and at least a vector of them.
  const bool is_depthwise = packing == Packing::kDepthwise;
  const int64_t repeats = is_depthwise ? filter.outputs / filter.inputs : 1;
  const int64_t pitch = is_depthwise ? std::max(filter.outputs, kLanes) : filter.inputs;
  const Strided& gate = op.input_scale;
  const bool scales_patches = !is_depthwise && filter.rows.taps * filter.columns.taps == 1 &&
                              gate.type == DType::kFloat32 && gate.strides[1] == 1;
  const bool copies = op.x.type != DType::kFloat32 || (gate.data && !scales_patches) ||
                      pitch != filter.inputs || (op.x.strides[3] != 1 && filter.inputs > 1);
  const Buffer copy(copies ? op.batch * filter.rows.input * filter.columns.input * pitch : 0);
  if (copy.data()) {
    op.x = copy_input(op, repeats, pitch, copy.data(), context);
    op.input_scale = {};
  }
  const bool is_normalised = run_best(kCandidates, ConvProblem(op), context, *context.chooser);
  if (op.norm && !is_normalised) run(*op.norm, context);
}

void conv(const Conv& op, const Context& context) {
  Timer timer(context.threads);
  tune::Tuner tuner("Conv", [&] { return bucket_of(op); }, timer);
  if (tune::Tuner::tunes()) tuner.tune([&] { return measure(op, timer, context); });
  convolve(op, {context.parallel_for, context.pool, context.threads, &tuner});
}

}  // namespace ssmrt::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
