// The backward passes of the Mamba-1 and Mamba-2 scans. They are not ONNX ops.
//
// The inputs are the scan's, then y_gradient and new_state_gradient. The outputs are the gradients
// of x, state, dt, A, B, C, D, z and dt_bias. Those of the last three are left alone when the input
// is absent.
#pragma once

#include "ops/selective_scan.h"
#include "ops/ssd_scan.h"

namespace ssmrt {

// Each has the shape of the tensor that it is named for.
struct ScanGradients {
  Rows y;
  const float* new_state;
  void *x, *dt, *z;  // in the activations' type
  float *state, *A, *B, *C, *D, *dt_bias;
};

template <class Scan>
struct Backward {
  static const Schema& schema();
  static Backward bind(Binder& in);

  Scan scan;  // without its outputs
  ScanGradients gradients;
  int64_t pool_size;  // the rows of the state
};

// The caller of a backward pass on a GPU provides the scratch memory, which is several times the
// size of x. The memory is uninitialised, aligned to 256 bytes, and lasts for the call's kernels.
class ScratchAllocator {
 public:
  virtual void* allocate_scratch(int64_t bytes) = 0;

 protected:
  ~ScratchAllocator() = default;
};

extern template struct Backward<SelectiveScan>;
extern template struct Backward<SsdScan>;

}  // namespace ssmrt
