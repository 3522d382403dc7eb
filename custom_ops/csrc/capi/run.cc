#include <atomic>
#include <string_view>
#include <system_error>
#include <thread>

#include "capi/internal.h"
#include "capi/status.h"
#include "core/packing.h"
#include "core/tasks.h"
#include "cpu/kernels.h"
#include "registry.h"
#if SSMRT_CUDA
#include "cuda/runtime/context.h"
#endif

namespace ssmrt {
namespace {

void assign(const SsmrtAttribute& given, AttributeValue& value) {
  const bool one_integer = given.integers && given.count == 1;
  if (std::holds_alternative<std::string>(value) && given.text) {
    value = std::string(given.text);
  } else if (std::holds_alternative<std::vector<int64_t>>(value) && given.integers) {
    value = std::vector<int64_t>(given.integers, given.integers + given.count);
  } else if (std::holds_alternative<int64_t>(value) && one_integer) {
    value = given.integers[0];
  } else if (std::holds_alternative<float>(value) && !given.text && !given.integers) {
    value = given.real;
  } else {
    throw InvalidArgument(std::string("the attribute ") + given.name + " has the wrong type");
  }
}

class PlainCall final : public Call, public ScratchAllocator {
 public:
  PlainCall(const Schema& schema, const SsmrtCall& call)
      : call_(call), attributes_(schema.defaults) {
    for (int32_t i = 0; i < call.attribute_count; ++i) {
      const std::string name = call.attributes[i].name;
      const auto found = std::find_if(attributes_.begin(), attributes_.end(),
                                      [&](const Attribute& known) { return known.name == name; });
      if (found == attributes_.end()) throw InvalidArgument("there is no attribute " + name);
      assign(call.attributes[i], found->value);
    }
  }

  void use_ring(const Schema& schema, const SsmrtRing& given) {
    const auto shape_of = [&](const char* name) { return input(schema.input_index(name)).shape; };
    const auto row_shape = [&](const char* name) {
      const Shape shape = shape_of(name);
      return shape.rank() ? Shape(shape.begin() + 1, shape.rank() - 1) : shape;
    };
    const auto layout = ring_layout(schema.type, row_shape, call_.cuda_device >= 0);
    if (!layout) throw InvalidArgument("the op has no ring at these sizes");
    if (given.bytes < shape_of("state")[0] * layout->slot_floats * 4) {
      throw InvalidArgument("the ring is too small");
    }
    packing_.sequences = shape_of("slots")[0];
    ring_ = Ring{*layout,
                 static_cast<float*>(given.memory),
                 static_cast<const RingCursor*>(given.cursors),
                 static_cast<int32_t>(packing_.sequences),
                 given.max_length,
                 false};
  }

  const std::vector<Attribute>& attributes() const override { return attributes_; }
  const Packing* packing() const override { return ring_ ? &packing_ : nullptr; }
  const Ring* ring() const override { return ring_ ? &*ring_ : nullptr; }

  Tensor input(size_t index) override {
    if (static_cast<int32_t>(index) >= call_.input_count) return {};
    const SsmrtOperand& given = call_.inputs[index];
    return {given.data, static_cast<DType>(given.element_type), Shape(given.shape, given.rank),
            given.row_stride};
  }

  void* output(size_t index, DType type, const Shape& shape) override {
    if (static_cast<int32_t>(index) < call_.output_count) {
      const SsmrtOperand& given = call_.outputs[index];
      const bool fits = static_cast<DType>(given.element_type) == type &&
                        Shape(given.shape, given.rank) == shape && given.row_stride == 0;
      if (fits) return given.data;
    }
    throw InvalidArgument(std::string(call_.op_type) + ": output " + std::to_string(index) +
                          " is missing or has the wrong type or shape");
  }

  void* allocate_scratch(int64_t bytes) override {
    void* memory = call_.allocate_scratch ? call_.allocate_scratch(bytes) : nullptr;
    if (!memory) throw std::runtime_error("the caller gave no scratch memory");
    return memory;
  }

 private:
  const SsmrtCall& call_;
  std::vector<Attribute> attributes_;
  Packing packing_;
  std::optional<Ring> ring_;
};

// For a caller without a pool to lend. A standing one would fight with the caller's own
// threads, so helpers live for one loop.
void run_new_team(void (*work)(void*), void* data, size_t threads) {
  std::vector<std::thread> helpers;
  helpers.reserve(threads);
  try {
    while (helpers.size() + 1 < threads) helpers.emplace_back(work, data);
  } catch (const std::system_error&) {
    // The threads that did start do all of the work.
  }
  work(data);
  for (std::thread& helper : helpers) helper.join();
}

void parallel_for(const void* call, size_t count, void (*task)(void*, size_t), void* data) {
  const SsmrtCall& given = *static_cast<const SsmrtCall*>(call);
  struct Loop {
    Tasks tasks;
    size_t count;
    std::atomic<size_t> next{0};
  } loop{{task, data}, count};
  const auto work = [](void* shared) {
    Loop& own = *static_cast<Loop*>(shared);
    for (size_t i = own.next++; i < own.count; i = own.next++) Tasks::run(&own.tasks, i);
  };
  const unsigned threads = std::max(given.threads, 1);
  if (given.run_team) {
    given.run_team(work, &loop, threads, 0);  // for a smaller team, libgomp would end the others
  } else {
    run_new_team(work, &loop, std::min<size_t>(count, threads));
  }
  loop.tasks.rethrow();
}

const RegisteredOp& find_op(std::string_view type) {
  for (const auto* table : {&registered_ops(), &backward_ops()}) {
    for (const RegisteredOp& op : *table) {
      if (op.schema.type == type) return op;
    }
  }
  throw InvalidArgument("there is no op " + std::string(type));
}

void run(const SsmrtCall& given, const SsmrtRing* ring) {
  const RegisteredOp& op = find_op(given.op_type);
  PlainCall call(op.schema, given);
  if (ring) call.use_ring(op.schema, *ring);
  if (given.cuda_device < 0) {
    return op.run_on_cpu(call, {parallel_for, &given, std::max(given.threads, 1)});
  }
#if SSMRT_CUDA
  // Never freed: at exit the CUDA runtime may be gone first.
  static const auto* workspaces = new std::shared_ptr(cuda::shared_workspaces());
  const cuda::DeviceGuard guard(given.cuda_device);
  cuda::Context context(**workspaces, given.cuda_stream);
  op.run_on_cuda(call, context);
#else
  throw std::runtime_error("this build of ssmrt has no CUDA kernels");
#endif
}

}  // namespace
}  // namespace ssmrt

SsmrtStatus ssmrt_run(const SsmrtCall* call) { return ssmrt_run_on_ring(call, nullptr); }

SsmrtStatus ssmrt_run_on_ring(const SsmrtCall* call, const SsmrtRing* ring) {
  return ssmrt::status_of([&] { ssmrt::run(*call, ring); });
}

const char* ssmrt_last_error(void) { return ssmrt::last_error; }
