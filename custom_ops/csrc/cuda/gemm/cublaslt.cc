// cuBLAS is column-major, so it computes y^T = W x^T, with W stored transposed.
#include "cuda/gemm/cublaslt.h"

#include <cublasLt.h>

#include <array>
#include <map>

#ifdef _WIN32
#include <windows.h>
#else
#include <dlfcn.h>
#endif

namespace ssmrt::cuda {
namespace {

constexpr size_t kWorkspaceBytes = 32 << 20;  // what NVIDIA recommends for Hopper
constexpr size_t kMaxPlans = 4096;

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

template <class Function>
Function* load(const char* name) {
  void* const symbol = find_symbol(name);
  if (!symbol) throw std::runtime_error("cuBLASLt was not found; pip install 'ssmrt[cuda]'");
  return reinterpret_cast<Function*>(symbol);
}

// The function cublasLt<name> of the opened library, with the type that the header gives it.
#define SSMRT_LT(name)                                                               \
  ([] {                                                                              \
    static auto* const kFunction = load<decltype(cublasLt##name)>("cublasLt" #name); \
    return kFunction;                                                                \
  }())

void check_status(cublasStatus_t status) {
  if (status == CUBLAS_STATUS_SUCCESS) return;
  throw std::runtime_error(std::string("CUDA, cuBLASLt: ") + SSMRT_LT(GetStatusString)(status));
}

template <class Object, class Create, class... Arguments>
std::shared_ptr<Object> make(Create create, cublasStatus_t (*destroy)(Object*),
                             Arguments... arguments) {
  Object* object = nullptr;
  check_status(create(&object, arguments...));
  return {object, destroy};
}

template <class Value>
void set(cublasLtMatmulDesc_t matmul, cublasLtMatmulDescAttributes_t attribute, Value value) {
  check_status(SSMRT_LT(MatmulDescSetAttribute)(matmul, attribute, &value, sizeof value));
}

template <class Value>
void set(cublasLtMatmulPreference_t preference, cublasLtMatmulPreferenceAttributes_t attribute,
         Value value) {
  check_status(SSMRT_LT(MatmulPreferenceSetAttribute)(preference, attribute, &value, sizeof value));
}

auto make_layout(DType type, int64_t rows, int64_t columns, int64_t leading_dimension) {
  const cudaDataType element = type == DType::kFloat32   ? CUDA_R_32F
                               : type == DType::kFloat16 ? CUDA_R_16F
                                                         : CUDA_R_16BF;
  return make(SSMRT_LT(MatrixLayoutCreate), SSMRT_LT(MatrixLayoutDestroy), element, rows, columns,
              leading_dimension);
}

uint32_t alignment_of(const void* data) {
  const uintptr_t address = reinterpret_cast<uintptr_t>(data) | 256;
  return address & -address;
}

struct Plan {
  std::shared_ptr<cublasLtMatmulDescOpaque_t> matmul;
  std::shared_ptr<cublasLtMatrixLayoutOpaque_t> weight, x, other, y;
  cublasLtMatmulHeuristicResult_t heuristic;
};

// cuBLAS's C. It is not read unless the GEMM has a sum.
const Operand& addend(const Gemm& gemm) { return gemm.other.data ? gemm.other : gemm.y; }

// Everything that a plan depends on.
using Key = std::array<int64_t, 14>;

Key key_of(const Gemm& gemm) {
  return {gemm.m,
          gemm.n,
          gemm.k,
          static_cast<int64_t>(gemm.x.type),
          static_cast<int64_t>(gemm.y.type),
          gemm.x.stride,
          gemm.y.stride,
          alignment_of(gemm.projection.weight),
          alignment_of(gemm.x.data),
          alignment_of(gemm.y.data),
          gemm.projection.bias != nullptr,
          gemm.other.data != nullptr,
          addend(gemm).stride,
          alignment_of(addend(gemm).data)};
}

std::optional<Plan> make_plan(cublasLtHandle_t handle, const Gemm& gemm) {
  // CUBLAS_COMPUTE_32F never uses TF32.
  Plan plan{
      make(SSMRT_LT(MatmulDescCreate), SSMRT_LT(MatmulDescDestroy), CUBLAS_COMPUTE_32F, CUDA_R_32F),
      make_layout(gemm.x.type, gemm.k, gemm.n, gemm.k),
      make_layout(gemm.x.type, gemm.k, gemm.m, gemm.x.stride),
      make_layout(gemm.y.type, gemm.n, gemm.m, addend(gemm).stride),
      make_layout(gemm.y.type, gemm.n, gemm.m, gemm.y.stride),
      {}};
  set<int32_t>(plan.matmul.get(), CUBLASLT_MATMUL_DESC_TRANSA, CUBLAS_OP_T);
  if (gemm.projection.bias) {
    set<uint32_t>(plan.matmul.get(), CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_BIAS);
    set(plan.matmul.get(), CUBLASLT_MATMUL_DESC_BIAS_POINTER, gemm.projection.bias);
  }

  const auto owner = make(SSMRT_LT(MatmulPreferenceCreate), SSMRT_LT(MatmulPreferenceDestroy));
  const cublasLtMatmulPreference_t limits = owner.get();
  set<uint64_t>(limits, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, kWorkspaceBytes);
  set<uint32_t>(limits, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
                CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE);
  set(limits, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, alignment_of(gemm.projection.weight));
  set(limits, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, alignment_of(gemm.x.data));
  set(limits, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, alignment_of(addend(gemm).data));
  set(limits, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, alignment_of(gemm.y.data));
  int found = 0;
  const cublasStatus_t status = SSMRT_LT(MatmulAlgoGetHeuristic)(
      handle, plan.matmul.get(), plan.weight.get(), plan.x.get(), plan.other.get(), plan.y.get(),
      limits, 1, &plan.heuristic, &found);
  if (status != CUBLAS_STATUS_NOT_SUPPORTED) check_status(status);
  return found ? std::optional(plan) : std::nullopt;
}

}  // namespace

struct CublasLt::State {
  std::shared_ptr<cublasLtContext> handle = make(SSMRT_LT(Create), SSMRT_LT(Destroy));
  std::shared_ptr<void> workspace;
  std::map<Key, std::optional<Plan>> plans;
};

CublasLt::CublasLt() : state_(std::make_unique<State>()) {
  void* workspace = nullptr;
  check(cudaMalloc(&workspace, kWorkspaceBytes), "allocating memory for cuBLAS");
  state_->workspace.reset(workspace, cudaFree);
}

CublasLt::~CublasLt() = default;

bool CublasLt::matmul(const Gemm& gemm, cudaStream_t stream) {
  auto& [handle, workspace, plans] = *state_;
  const Key key = key_of(gemm);
  auto found = plans.find(key);
  if (found == plans.end()) {
    if (plans.size() == kMaxPlans) plans.clear();
    found = plans.emplace(key, make_plan(handle.get(), gemm)).first;
  }
  const std::optional<Plan>& plan = found->second;
  if (!plan) return false;
  if (const void* bias = gemm.projection.bias) {
    set(plan->matmul.get(), CUBLASLT_MATMUL_DESC_BIAS_POINTER, bias);
  }
  const float alpha = 1, beta = gemm.other.data ? 1 : 0;
  check_status(SSMRT_LT(Matmul)(handle.get(), plan->matmul.get(), &alpha, gemm.projection.weight,
                                plan->weight.get(), gemm.x.data, plan->x.get(), &beta,
                                addend(gemm).data, plan->other.get(), gemm.y.data, plan->y.get(),
                                &plan->heuristic.algo, workspace.get(), kWorkspaceBytes, stream));
  return true;
}

}  // namespace ssmrt::cuda
