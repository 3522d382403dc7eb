// BatchedGemm. A task owns a block of one output matrix, and adds to it a block of K at a time. The
// right operand is copied into a tile; the left is read in place if it is fp32.
#include "ops/module/batched_gemm.h"

#include "cpu/gemm/matmul.h"
#include "cpu/module/plane.h"
#include "cpu/tasks.h"

HWY_BEFORE_NAMESPACE();
namespace ssmrt::cpu::HWY_NAMESPACE {
namespace {

constexpr int64_t kBlockRows = 192, kBlockColumns = 256, kBlockDepth = 256;

void multiply_block(const BatchedGemm& op, int64_t matrix, Range rows, Range columns) {
  const auto of = [&](const Strided& tensor) HWY_ATTR {
    const int64_t* strides = tensor.strides;
    return plane_of(tensor, matrix / op.inner * strides[0] + matrix % op.inner * strides[1],
                    strides[2], strides[3]);
  };
  const Plane a = of(op.a).from(rows.begin, 0), b = of(op.b).from(0, columns.begin);
  const int64_t m = rows.size(), n = columns.size(), most = std::min(op.k, kBlockDepth);
  const Tile sums(m, n), right(most, n), converted(a.type == DType::kFloat32 ? 0 : m, most);
  if (op.k == 0) fill(sums[0], m * sums.pitch(), 0.0f);
  for (int64_t k = 0; k < op.k; k += most) {
    const int64_t depth = std::min(most, op.k - k);
    LeftMatrix left{a.from(0, k).floats(), a.row_step, a.column_step};
    if (a.type != DType::kFloat32) {
      read_plane(a.from(0, k), m, depth, converted[0], converted.pitch());
      left = as_is(converted[0], converted.pitch());
    }
    read_plane(b.from(k, 0), depth, n, right[0], right.pitch());
    multiply(m, n, depth, left, right[0], right.pitch(), sums[0], sums.pitch(),
             {k == 0 ? Onto::kNothing : Onto::kOld});
  }
  for (int64_t r = 0; op.scale != 1 && r < m; ++r) scale(sums[r], n, op.scale, sums[r]);
  write_plane(sums[0], sums.pitch(), m, n, of(op.y).from(rows.begin, columns.begin));
}

}  // namespace

void batched_gemm(const BatchedGemm& op, const Context& context) {
  const int64_t matrices = op.outer * op.inner;
  const int64_t threads =
      useful_threads(context, (op.m + 8.0) * (op.k + 8) * padded(op.n) * matrices);
  const Split rows = split_evenly(op.m, kBlockRows, 1, 1);
  const Split panels =
      split_evenly(ceil_div(op.n, kPanel), kBlockColumns / kPanel, matrices * rows.parts, threads);
  const int64_t blocks = rows.parts * panels.parts;
  parallel_for(context, threads, matrices * blocks, [&](int64_t task) {
    multiply_block(op, task / blocks, rows[task % blocks / panels.parts],
                   panels[task % panels.parts].scaled(kPanel, op.n));
  });
}

}  // namespace ssmrt::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
