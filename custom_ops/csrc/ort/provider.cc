#include "ort/provider.h"

#include <cstdlib>

#include "compiler/lowering/lowering.h"
#include "cpu/kernels.h"
#include "executor/executor.h"
#include "ort/host.h"
#include "ort/provider_genai.h"
#include "ort/provider_graph.h"

namespace ssmrt::ort {
namespace {

// onnxruntime keeps a plugin's options among the session's entries, under this prefix.
constexpr std::string_view kOptionPrefix = "ep.ssmrtexecutionprovider.";

Ort::KeyValuePairs entries_of(const OrtSessionOptions* session) {
  OrtKeyValuePairs* entries = nullptr;
  Ort::ThrowOnError(Ort::GetApi().GetSessionOptionsConfigEntries(session, &entries));
  return Ort::KeyValuePairs(entries);
}

// An allocator that has no room gives onnxruntime a null pointer, which it passes on.
Tensor allocated(const OrtValue* value) {
  const Tensor tensor = describe(value);
  if (tensor.data || tensor.shape.elements() == 0) return tensor;
  throw graph::OutOfMemory("an input or output",
                           1.0 * tensor.shape.elements() * size_of(tensor.type));
}

// The node that replaces the graph.
class CompiledNode : public OrtNodeComputeInfo {
 public:
  CompiledNode(const graph::Source& source, Ports ports, const graph::Options& options,
               graph::Device& device, int threads, size_t node_outputs,
               std::unique_ptr<GenaiAdapter> genai)
      : OrtNodeComputeInfo{},
        executor_(std::make_shared<graph::Executor>(source, options, device)),
        ports_(std::move(ports)),
        threads_(threads),
        node_outputs_(node_outputs),
        genai_(std::move(genai)) {
    if (genai_) genai_->attach(*executor_);
    ort_version_supported = ORT_API_VERSION;
    CreateState = [](OrtNodeComputeInfo*, OrtNodeComputeContext*, void** state) -> OrtStatus* {
      *state = nullptr;
      return nullptr;
    };
    Compute = [](OrtNodeComputeInfo* self, void*, OrtKernelContext* context) {
      return to_status([&] { static_cast<CompiledNode*>(self)->run(context); });
    };
    ReleaseState = [](OrtNodeComputeInfo*, void*) {};
  }
  ~CompiledNode() {
    if (const auto model = model_.lock()) model->detach();
  }

  void attach_to(const std::shared_ptr<generation::Model>& model, const files::Metadata& metadata) {
    model->attach(executor_, metadata);
    model_ = model;
  }

 private:
  void run(OrtKernelContext* context) {
    const Ort::KernelContext node(context);
    // The pointers that compiling saw are no longer valid. These last as long as the session.
    std::call_once(borrowed_, [&] {
      executor_->borrow_constants([&](const std::string& name) {
        return node.GetInput(ports_.constants.at(name)).GetTensorRawData();
      });
    });
    std::vector<Tensor> inputs;
    inputs.reserve(ports_.inputs.size());
    for (size_t port : ports_.inputs) inputs.push_back(allocated(node.GetInput(port)));
    const auto make_output = [&](size_t port, const Shape& shape) -> void* {
      if (port >= node_outputs_) return nullptr;  // hidden_states, which only the C API reads
      return const_cast<void*>(allocated(node.GetOutput(port, shape.begin(), shape.rank())).data);
    };
    const cpu::Context threads{run_on_session_pool, context, threads_};
    if (genai_) return genai_->run(std::move(inputs), make_output, threads);
    executor_->run(std::move(inputs), make_output, threads);
  }

  std::shared_ptr<graph::Executor> executor_;
  Ports ports_;
  int threads_;
  size_t node_outputs_;
  std::unique_ptr<GenaiAdapter> genai_;  // null unless the graph is for onnxruntime-genai
  std::weak_ptr<generation::Model> model_;
  std::once_flag borrowed_;
};

}  // namespace

ExecutionProvider::ExecutionProvider(graph::Device& device, const OrtSessionOptions* session,
                                     const OrtLogger* logger)
    : OrtEp{}, device_(device), logger_(logger) {
  const Ort::KeyValuePairs entries = entries_of(session);
  threads_ = stated_threads(entries);
  for (const auto& [key, value] : entries.GetKeyValuePairs()) {
    if (key.rfind(kOptionPrefix, 0) != 0) continue;
    const std::string name = key.substr(kOptionPrefix.size());
    if (name == "model") {
      model_ = generation::Model::find(value);
    } else {
      options_.set(name, value);
    }
  }

  ort_version_supported = ORT_API_VERSION;
  GetName = [](const OrtEp*) noexcept { return kProviderName; };
  GetCapability = [](OrtEp* self, const OrtGraph* graph, OrtEpGraphSupportInfo* support) noexcept {
    return to_status([&] { static_cast<ExecutionProvider*>(self)->claim(graph, support); });
  };
  Compile = [](OrtEp* self, const OrtGraph** graphs, const OrtNode** fused, size_t count,
               OrtNodeComputeInfo** nodes, OrtNode**) noexcept {
    return to_status([&] {
      if (count != 1) throw std::logic_error("onnxruntime divided a graph that was claimed whole");
      nodes[0] = static_cast<ExecutionProvider*>(self)->compile(graphs[0], fused[0]);
    });
  };
  ReleaseNodeComputeInfos = [](OrtEp*, OrtNodeComputeInfo** nodes, size_t count) noexcept {
    for (size_t i = 0; i < count; ++i) delete static_cast<CompiledNode*>(nodes[i]);
  };
}

// onnxruntime asks several times, and after a refusal inlines our functions. The first reason is
// the one that speaks of the file's own nodes.
void ExecutionProvider::claim(const OrtGraph* given, OrtEpGraphSupportInfo* support) {
  const Ort::ConstGraph whole(given);
  if (whole.GetParentNode()) return;
  try {
    graph::Source source = read_graph(given);
    if (GenaiAdapter::remove_from(source)) {
      if (!device_.is_in_host_memory() || model_.lock()) {
        throw graph::Refusal("it is for onnxruntime-genai, on the device host");
      }
      options_.borrow_weights = false;  // genai maps the file, which may be overwritten
    }
    generation::tie_token_states(source);
    graph::lower(source);
  } catch (const graph::Refusal& refusal) {
    if (!refusal_.empty()) return;
    refusal_ = refusal.what();
    if (const auto model = model_.lock()) model->refuse(refusal_);
    const std::string message = std::string(kProviderName) + " leaves the graph, as " + refusal_;
    const Ort::Status ignored(Ort::GetApi().Logger_LogMessage(
        logger_, ORT_LOGGING_LEVEL_WARNING, message.c_str(), ORT_FILE, __LINE__, __func__));
    return;
  }
  metadata_ = entries_of(whole.GetModelMetadata());
  std::vector<const OrtNode*> nodes;
  for (const Ort::ConstNode& node : whole.GetNodes()) nodes.push_back(node);
  OrtNodeFusionOptions fusion{};
  fusion.ort_version_supported = ORT_API_VERSION;
  fusion.drop_constant_initializers = !(device_.is_in_host_memory() && options_.borrow_weights);
  Ort::ThrowOnError(Ort::GetEpApi().EpGraphSupportInfo_AddNodesToFuse(support, nodes.data(),
                                                                      nodes.size(), &fusion));
}

OrtNodeComputeInfo* ExecutionProvider::compile(const OrtGraph* given, const OrtNode* fused) const {
  graph::Source source = read_graph(given);
  Ports ports = order_like(fused, source);
  const size_t node_outputs = source.outputs.size();
  std::unique_ptr<GenaiAdapter> genai = GenaiAdapter::remove_from(source);
  if (genai) verify_genai_weights(source, metadata_);
  const auto model = model_.lock();
  generation::tie_token_states(source);
  if (model) generation::expose_hidden_states(source, metadata_);
  auto node = std::make_unique<CompiledNode>(source, std::move(ports), options_, device_, threads_,
                                             node_outputs, std::move(genai));
  if (model) node->attach_to(model, metadata_);
  return node.release();
}

}  // namespace ssmrt::ort
