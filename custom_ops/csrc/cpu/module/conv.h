// The kernels of Conv, and what they share.
#pragma once

#include <vector>

#include "cpu/module/plane.h"
#include "cpu/tasks.h"
#include "ops/module/conv.h"

HWY_BEFORE_NAMESPACE();
namespace ssmrt::cpu::HWY_NAMESPACE {

// A (batch, rows, columns, channels) tensor with contiguous channels, whose pixels are counted
// through all three of the other axes.
class Pixels {
 public:
  // `tensor` has the sizes of the op's output.
  Pixels(const Strided& tensor, const Conv& op);

  explicit operator bool() const { return tensor_.data != nullptr; }
  // Whether it is fp32, with the same distance between all neighbouring pixels.
  bool is_matrix() const { return is_uniform_ && tensor_.type == DType::kFloat32; }
  int64_t pitch() const { return pitch_; }
  // How many pixels, at most, are `pitch` apart from `pixel` on.
  int64_t run_from(int64_t pixel) const {
    return is_uniform_ ? count_ : columns_ - pixel % columns_;
  }

  Plane at(int64_t pixel, int64_t channel) const {
    if (is_uniform_) return plane_of(tensor_, pixel * pitch_ + channel, pitch_, 1);
    const int64_t* strides = tensor_.strides;
    const int64_t line = pixel / columns_;
    return plane_of(
        tensor_,
        line / rows_ * strides[0] + line % rows_ * strides[1] + pixel % columns_ * pitch_ + channel,
        pitch_, 1);
  }

 private:
  const Strided& tensor_;
  int64_t rows_, columns_, count_, pitch_;
  bool is_uniform_;
};

// A Conv as its kernels take it: x is fp32 with contiguous channels. Only those that read it as
// Patches get an input scale, which is then fp32 with contiguous channels too.
struct ConvProblem {
  explicit ConvProblem(const Conv& conv);

  // Applies the function and the residual to sums that include the bias, and stores them in y, or
  // without `stores` in their own place. `sums` is scratch.
  void finish(float* sums, int64_t pitch, Range pixels, Range channels, bool stores = true) const;
  // Asks for the parts of y and the residual that `finish` will soon touch.
  void prefetch(Range pixels, Range channels) const;

  const Conv& op;
  const Filter& filter;
  const int64_t pixels;  // of the output, over the batch
  const Pixels y, residual;
  const LayerNorm*
      norm;  // set if it has a row for each pixel, so that a task may run it on its own
};

// This thread's scratch, aligned to a cache line, which lasts until it asks again for that purpose.
// The allocator would return blocks this large to the system after each task, and fault them in
// again.
enum class Scratch { kTask, kBands };
float* scratch_of_thread(Scratch purpose, int64_t floats);

// The layout of a filter's packed weights, which decides its kernels.
enum class Packing { kDepthwise, kPanels, kPanelsAndWinograd, kBytes };
Packing packing_of(const Filter& filter);

// Where the vector for `channel` starts. The last overlaps the one before it, so that no load
// reaches past a pixel's channels.
HWY_INLINE int64_t vector_start(int64_t channel, int64_t channels) {
  return std::max<int64_t>(std::min(channel, channels - kLanes), 0);
}

// Runs the candidate that the context's chooser names, and then the norm.
void convolve(Conv op, const Context& context);

// Each kernel returns whether it ran the problem's norm.
std::vector<char> pack_depthwise(const Filter& filter);
std::optional<Declined> sweep_declines(const ConvProblem& problem, const Context& context);
bool convolve_by_sweeps(const ConvProblem& problem, const Context& context);
bool convolve_by_strips(const ConvProblem& problem, const Context& context);

std::vector<char> pack_panels(const Filter& filter);
bool convolve_panels(const ConvProblem& problem, const Context& context);

// The transformed filter follows the panels, which serve images too small for it.
void append_winograd(const Filter& filter, std::vector<char>& panels);
bool suits_winograd(const ConvProblem& problem, const Context& context);
bool convolve_winograd(const ConvProblem& problem, const Context& context);

std::vector<char> pack_bytes(const Filter& filter);
bool convolve_bytes(const ConvProblem& problem, const Context& context);

}  // namespace ssmrt::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
