// Elementwise interprets its instructions on tiles that stay in the L1 cache. A tile's columns run
// along y's last axis. Its rows run along the axis on which a transposed input is contiguous, so
// that every tensor is read in whole cache lines. Memory bandwidth bounds it.
#include "ops/module/elementwise.h"

#include "cpu/module/instructions.h"
#include "cpu/module/plane.h"
#include "cpu/tasks.h"

HWY_BEFORE_NAMESPACE();
namespace ssmrt::cpu::HWY_NAMESPACE {
namespace {

constexpr int64_t kTileElements = 1024;

class ElementTiles {
 public:
  explicit ElementTiles(const Elementwise& op) : op_(op), last_(op.rank - 1), across_(last_ - 1) {
    bool transposes = false;
    for (int i = 0; i < op.input_count && !transposes; ++i) {
      const int64_t* strides = op.inputs[i].strides;
      const int64_t* contiguous = std::find(strides, strides + last_, 1);
      transposes = std::abs(strides[last_]) > 1 && contiguous != strides + last_;
      if (transposes) across_ = static_cast<int>(contiguous - strides);
    }
    std::fill_n(extents_, op.rank, 1);
    const int64_t rows = across_ < 0 ? 1 : op.sizes[across_];
    const int64_t widest = kTileElements / (transposes ? std::min<int64_t>(rows, 32) : 1);
    extents_[last_] = std::min(op.sizes[last_], widest / kLanes * kLanes);
    if (across_ >= 0) extents_[across_] = std::min(rows, kTileElements / extents_[last_]);
    for (int axis = 0; axis < op.rank; ++axis) count_ *= ceil_div(op.sizes[axis], extents_[axis]);
  }

  int64_t count() const { return count_; }

  template <class Value>
  void compute(Range tiles) const {
    int64_t at[kMaxAxes];
    for (int64_t axis = last_, rest = tiles.begin; axis >= 0; --axis) {
      const int64_t steps = ceil_div(op_.sizes[axis], extents_[axis]);
      at[axis] = rest % steps * extents_[axis];
      rest /= steps;
    }
    for (int64_t tile = 0; tile < tiles.size(); ++tile) {
      compute_tile<Value>(at);
      for (int axis = last_; axis >= 0 && (at[axis] += extents_[axis]) >= op_.sizes[axis]; --axis) {
        at[axis] = 0;
      }
    }
  }

 private:
  Plane plane_at(const Strided& tensor, const int64_t* at) const {
    int64_t offset = 0;
    for (int axis = 0; axis <= last_; ++axis) offset += at[axis] * tensor.strides[axis];
    return plane_of(tensor, offset, across_ < 0 ? 0 : tensor.strides[across_],
                    tensor.strides[last_]);
  }

  template <class Value>
  void compute_tile(const int64_t* at) const {
    const auto extent = [&](int axis) HWY_ATTR {
      return axis < 0 ? 1 : std::min(extents_[axis], op_.sizes[axis] - at[axis]);
    };
    const int64_t rows = extent(across_), columns = extent(last_), count = rows * columns;
    alignas(kLineBytes) Value scratch[4][kTileElements + kLineFloats];
    Value *values = scratch[0], *others = scratch[1], *conditions = scratch[2], *saved = scratch[3];
    const auto input = [&](int index, Value* to) HWY_ATTR -> const Value* {
      const Plane plane = plane_at(op_.inputs[index], at);
      if constexpr (std::is_same_v<Value, float>) {
        const bool is_dense = plane.has_fp32_rows() && (rows == 1 || plane.row_step == columns);
        if (is_dense) return plane.floats();
      }
      read_plane(plane, rows, columns, to, columns);
      return to;
    };
    const auto operand = [&](const Instruction& instruction) HWY_ATTR -> const Value* {
      if (instruction.operand == Instruction::kSaved) return saved;
      if (instruction.operand != Instruction::kConstant) return input(instruction.operand, others);
      if constexpr (std::is_same_v<Value, float>) {
        fill(others, count, static_cast<float>(instruction.constant));
      } else {
        std::fill_n(others, count, truncated<int64_t>(instruction.constant));
      }
      return others;
    };

    const Value* v = input(0, values);
    for (int i = 0; i < op_.instruction_count; ++i) {
      const Instruction& instruction = op_.instructions[i];
      const Opcode opcode = instruction.opcode;
      InstructionOperands<Value> operands{v, nullptr, nullptr, values, count};
      if (opcode >= Opcode::kLoad) operands.w = operand(instruction);
      if (opcode == Opcode::kSelect) operands.condition = input(instruction.condition, conditions);
      if (operands.w && instruction.swapped != (opcode == Opcode::kLoad)) {
        std::swap(operands.v, operands.w);
      }
      if (opcode == Opcode::kSave) {
        operands.out = saved;
      } else {
        v = values;
      }
      execute(instruction, operands);
    }
    const Plane y = plane_at(op_.y, at);
    y.row_step == columns* y.column_step ? write_plane(v, 0, 1, count, y)
                                         : write_plane(v, columns, rows, columns, y);
  }

  const Elementwise& op_;
  const int last_;
  int across_;  // the axis of a tile's rows, or -1
  int64_t extents_[kMaxAxes], count_ = 1;
};

}  // namespace

void elementwise(const Elementwise& op, const Context& context) {
  double elements = 1;
  for (int axis = 0; axis < op.rank; ++axis) elements *= op.sizes[axis];
  if (elements == 0) return;
  const ElementTiles tiles(op);
  const int64_t threads = useful_threads(context, elements * (8 + 4 * op.instruction_count));
  const Split split = split_evenly(tiles.count(), 64, 1, threads);
  parallel_for(context, threads, split.parts, [&](int64_t task) {
    op.is_integer ? tiles.compute<int64_t>(split[task]) : tiles.compute<float>(split[task]);
  });
}

}  // namespace ssmrt::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
