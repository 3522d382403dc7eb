// What the scans' backward kernels share: the division of work, and sums in a fixed order.
#pragma once

#include <vector>

#include "cpu/simd/convert.h"
#include "cpu/simd/math.h"
#include "cpu/tasks.h"

namespace ssmrt::cpu {

// A sum to which several tasks add at once, each in a copy of its own. The first copy is the total.
class PartialSums {
 public:
  // A null `total` is an absent gradient, whose copies are null too.
  PartialSums(float* total, int64_t size, int64_t copies)
      : total_(total), size_(total ? size : 0), others_(std::max<int64_t>(copies - 1, 0) * size_) {
    std::fill_n(total_, size_, 0.0f);
  }

  float* operator[](int64_t copy) {
    return copy == 0 || size_ == 0 ? total_ : others_.data() + (copy - 1) * size_;
  }

  void add_up() {
    for (size_t first = 0; first < others_.size(); first += size_) {
      for (int64_t i = 0; i < size_; ++i) total_[i] += others_[first + i];
    }
  }

 private:
  float* total_;
  int64_t size_;
  std::vector<float> others_;
};

// A task: some heads, or blocks of channels, of one group in one sequence.
struct BackwardTask {
  int64_t sequence, group;
  Range units;                     // within the group
  float *A, *B, *C, *D, *dt_bias;  // whole gradients, which the task may add its share to
};

// The elements of the parameters. dt_bias has one for each head or channel.
struct ParameterSizes {
  int64_t A, D, dt_bias;
};

// Splits each group's `units` into no more tasks than the threads need, since each further task
// needs its own copy of the gradients of B and C.
template <class Scan, class Differentiate>
void for_each_backward_task(const Backward<Scan>& op, const Context& context, int64_t units,
                            ParameterSizes sizes, const Differentiate& differentiate) {
  const Sequences& sequences = op.scan.sequences;
  const int64_t groups = op.scan.groups, projected = sequences.tokens * groups * op.scan.d_state;
  const int64_t threads = useful_threads(context, 2.0 * sequences.tokens * op.scan.state.row_size);
  const Split split = split_evenly(units, units, full_sequences(sequences) * groups, threads);
  PartialSums B(op.gradients.B, projected, split.parts), C(op.gradients.C, projected, split.parts);
  PartialSums A(op.gradients.A, sizes.A, sequences.count);
  PartialSums D(op.gradients.D, sizes.D, sequences.count);
  PartialSums dt_bias(op.gradients.dt_bias, sizes.dt_bias, sequences.count);
  parallel_for(context, threads, sequences.count * groups * split.parts, [&](int64_t task) {
    const int64_t part = task % split.parts, sequence = task / split.parts / groups;
    differentiate(BackwardTask{sequence, task / split.parts % groups, split[part], A[sequence],
                               B[part], C[part], D[sequence], dt_bias[sequence]});
  });
  for (PartialSums* sums : {&A, &B, &C, &D, &dt_bias}) sums->add_up();
}

}  // namespace ssmrt::cpu

HWY_BEFORE_NAMESPACE();
namespace ssmrt::cpu::HWY_NAMESPACE {

// to += from, over exactly `count` floats.
HWY_INLINE void add_onto(const float* from, int64_t count, float* to) {
  for_each_vector(count, [&](int64_t i, int64_t lanes) SSMRT_INLINE_LAMBDA {
    store(hn::Add(load(to + i, lanes), load(from + i, lanes)), to + i, lanes);
  });
}

// The backward pass of y * silu(z) for one vector, in place. `gradient` becomes the gradient of y,
// and `z` the gradient of z.
HWY_INLINE void ungate(Vec y, float* gradient, float* z) {
  const Vec gate = load(z), open = sigmoid(gate), opened = hn::Mul(load(gradient), open);
  const Vec slope = hn::MulAdd(gate, hn::Sub(splat(1.0f), open), splat(1.0f));
  store(hn::Mul(opened, gate), gradient);
  store(hn::Mul(hn::Mul(opened, y), slope), z);
}

}  // namespace ssmrt::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
