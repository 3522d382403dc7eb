// cuBLAS is column-major, so it sees y^T = weight x^T with the weight stored transposed.
#include "cuda/gemm/cublaslt.h"

#include <library_types.h>

#ifdef _WIN32
#include <windows.h>
#else
#include <dlfcn.h>
#endif

namespace ssmrt::cuda {
namespace {

constexpr size_t kWorkspaceBytes = 32 << 20;  // what NVIDIA recommends for Hopper
constexpr size_t kMostPlans = 4096;

// The part of cuBLASLt's interface that is used here. Its handles are pointers, and its enums ints.
enum : int {
  kComputeFp32 = 68,  // without TF32
  kTransposed = 1,
  kBiasEpilogue = 4,
  kTransposeOfA = 3,
  kEpilogue = 7,
  kBiasPointer = 8,
  kMostWorkspace = 1,
  kReductionSchemes = 3,
  kReduceInComputeType = 2,
  kAlignmentOfA = 5,  // those of B, C and D follow
  kNotSupported = 15,
};

struct Heuristic {
  uint64_t algorithm[8];
  size_t workspace_bytes;
  int status;
  float waves;
  int reserved[4];
};

// Either version serves: cuBLAS brings its own CUDA runtime, and streams belong to the driver.
void* find_symbol(const char* name) {
#ifdef _WIN32
  static const HMODULE kLibrary = [] {
    const HMODULE newer = LoadLibraryA("cublasLt64_13.dll");
    return newer ? newer : LoadLibraryA("cublasLt64_12.dll");
  }();
  return kLibrary ? reinterpret_cast<void*>(GetProcAddress(kLibrary, name)) : nullptr;
#else
  static void* const kLibrary = [] {
    void* const newer = dlopen("libcublasLt.so.13", RTLD_LAZY);
    return newer ? newer : dlopen("libcublasLt.so.12", RTLD_LAZY);
  }();
  return kLibrary ? dlsym(kLibrary, name) : nullptr;
#endif
}

template <class... Parameters>
class Entry {
 public:
  Entry(const char* name)
      : name_(name), function_(reinterpret_cast<int (*)(Parameters...)>(find_symbol(name))) {
    if (!function_) throw std::runtime_error("cuBLASLt was not found; pip install 'ssmrt[cuda]'");
  }

  int unchecked(Parameters... arguments) const { return function_(arguments...); }
  void operator()(Parameters... arguments) const { require(function_(arguments...)); }
  void require(int status) const {
    if (status == 0) return;
    throw std::runtime_error(std::string("CUDA, ") + name_ + " gave status " +
                             std::to_string(status));
  }

 private:
  const char* name_;
  int (*function_)(Parameters...);
};

struct Library {
  using Setter = Entry<void*, int, const void*, size_t>;

  Entry<void**> create{"cublasLtCreate"};
  Entry<void**, int, int> create_product{"cublasLtMatmulDescCreate"};
  Entry<void**, int, uint64_t, uint64_t, int64_t> create_layout{"cublasLtMatrixLayoutCreate"};
  Entry<void**> create_preference{"cublasLtMatmulPreferenceCreate"};
  Entry<void*> destroy{"cublasLtDestroy"};
  Entry<void*> destroy_product{"cublasLtMatmulDescDestroy"};
  Entry<void*> destroy_layout{"cublasLtMatrixLayoutDestroy"};
  Entry<void*> destroy_preference{"cublasLtMatmulPreferenceDestroy"};
  Setter set_product{"cublasLtMatmulDescSetAttribute"};
  Setter set_preference{"cublasLtMatmulPreferenceSetAttribute"};
  Entry<void*, void*, void*, void*, void*, void*, void*, int, Heuristic*, int*> choose{
      "cublasLtMatmulAlgoGetHeuristic"};
  Entry<void*, void*, const void*, const void*, void*, const void*, void*, const void*, const void*,
        void*, void*, void*, const void*, void*, size_t, cudaStream_t>
      multiply{"cublasLtMatmul"};
};

const Library& library() {
  static const Library kLibrary;
  return kLibrary;
}

template <class Create, class... Arguments>
std::shared_ptr<void> make(const Create& create, const Entry<void*>& destroy,
                           Arguments... arguments) {
  void* object = nullptr;
  create(&object, arguments...);
  return {object, [&destroy](void* made) { destroy.unchecked(made); }};
}

template <class Value>
void set(const Library::Setter& setter, const std::shared_ptr<void>& object, int attribute,
         Value value) {
  setter(object.get(), attribute, &value, sizeof value);
}

// (length, count), with each run of `length` contiguous.
std::shared_ptr<void> make_layout(DType type, int64_t length, int64_t count, int64_t stride) {
  const cudaDataType element = type == DType::kFloat32   ? CUDA_R_32F
                               : type == DType::kFloat16 ? CUDA_R_16F
                                                         : CUDA_R_16BF;
  return make(library().create_layout, library().destroy_layout, element, length, count, stride);
}

uint32_t alignment_of(const void* data) {
  const uintptr_t address = reinterpret_cast<uintptr_t>(data) | 256;
  return address & -address;
}

}  // namespace

struct Cublas::Plan {
  std::shared_ptr<void> product, weight, x, y;
  Heuristic chosen;
};

Cublas::Cublas() : handle_(make(library().create, library().destroy)) {
  void* workspace = nullptr;
  check(cudaMalloc(&workspace, kWorkspaceBytes), "allocating memory for cuBLAS");
  workspace_.reset(workspace, cudaFree);
}

std::shared_ptr<Cublas::Plan> Cublas::make_plan(const Gemm& gemm) const {
  const Library& api = library();
  auto plan = std::make_shared<Plan>();
  plan->product = make(api.create_product, api.destroy_product, kComputeFp32, CUDA_R_32F);
  set<int32_t>(api.set_product, plan->product, kTransposeOfA, kTransposed);
  if (gemm.projection.bias) {
    set<uint32_t>(api.set_product, plan->product, kEpilogue, kBiasEpilogue);
    set(api.set_product, plan->product, kBiasPointer, gemm.projection.bias);
  }
  plan->weight = make_layout(gemm.x.type, gemm.k, gemm.n, gemm.k);
  plan->x = make_layout(gemm.x.type, gemm.k, gemm.m, gemm.x.stride);
  plan->y = make_layout(gemm.y.type, gemm.n, gemm.m, gemm.y.stride);

  const auto preference = make(api.create_preference, api.destroy_preference);
  set<uint64_t>(api.set_preference, preference, kMostWorkspace, kWorkspaceBytes);
  set<uint32_t>(api.set_preference, preference, kReductionSchemes, kReduceInComputeType);
  const void* const operands[] = {gemm.projection.weight, gemm.x.data, gemm.y.data, gemm.y.data};
  for (int i = 0; i < 4; ++i) {
    set(api.set_preference, preference, kAlignmentOfA + i, alignment_of(operands[i]));
  }
  int found = 0;
  const int status = api.choose.unchecked(handle_.get(), plan->product.get(), plan->weight.get(),
                                          plan->x.get(), plan->y.get(), plan->y.get(),
                                          preference.get(), 1, &plan->chosen, &found);
  if (status != kNotSupported) api.choose.require(status);
  return found ? plan : nullptr;
}

bool Cublas::multiply(const Gemm& gemm, cudaStream_t stream) {
  const void* const bias = gemm.projection.bias;
  const Key key{gemm.m,
                gemm.k,
                gemm.n,
                static_cast<int64_t>(gemm.x.type),
                static_cast<int64_t>(gemm.y.type),
                gemm.x.stride,
                gemm.y.stride,
                alignment_of(gemm.projection.weight),
                alignment_of(gemm.x.data),
                alignment_of(gemm.y.data),
                bias != nullptr};
  auto found = plans_.find(key);
  if (found == plans_.end()) {
    if (plans_.size() == kMostPlans) plans_.clear();
    found = plans_.emplace(key, make_plan(gemm)).first;
  }
  const Plan* const plan = found->second.get();
  if (!plan) return false;
  if (bias) set(library().set_product, plan->product, kBiasPointer, bias);
  const float one = 1, zero = 0;
  library().multiply(handle_.get(), plan->product.get(), &one, gemm.projection.weight,
                     plan->weight.get(), gemm.x.data, plan->x.get(), &zero, gemm.y.data,
                     plan->y.get(), gemm.y.data, plan->y.get(), plan->chosen.algorithm,
                     workspace_.get(), kWorkspaceBytes, stream);
  return true;
}

}  // namespace ssmrt::cuda
