#include "ort/provider.h"

#include <atomic>
#include <chrono>
#include <cstdlib>

#include "compiler/lowering/lowering.h"
#include "cpu/kernels.h"
#include "executor/executor.h"
#include "generation/thread_pool.h"
#include "ort/host.h"
#include "ort/provider_copies.h"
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

// A node that stands for those that the provider has taken.
class FusedNode : public OrtNodeComputeInfo {
 public:
  FusedNode() : OrtNodeComputeInfo{} {
    ort_version_supported = ORT_API_VERSION;
    CreateState = [](OrtNodeComputeInfo*, OrtNodeComputeContext*, void** state) -> OrtStatus* {
      *state = nullptr;
      return nullptr;
    };
    Compute = [](OrtNodeComputeInfo* self, void*, OrtKernelContext* context) {
      return to_status([&] { static_cast<FusedNode*>(self)->run(context); });
    };
    ReleaseState = [](OrtNodeComputeInfo*, void*) {};
  }
  virtual ~FusedNode() = default;

 private:
  virtual void run(OrtKernelContext* context) = 0;
};

std::vector<Tensor> inputs_at(const Ort::KernelContext& node, const std::vector<size_t>& ports) {
  std::vector<Tensor> inputs;
  inputs.reserve(ports.size());
  for (size_t port : ports) inputs.push_back(allocated(node.GetInput(port)));
  return inputs;
}

void* output_at(const Ort::KernelContext& node, size_t port, const Shape& shape) {
  return const_cast<void*>(allocated(node.GetOutput(port, shape.begin(), shape.rank())).data);
}

class RegionNode final : public FusedNode {
 public:
  RegionNode(std::shared_ptr<module::Executor> executor, const graph::Source& source, Ports ports,
             int threads)
      : executor_(std::move(executor)),
        region_(executor_->add_region(source)),
        ports_(std::move(ports.inputs)),
        threads_(threads) {}

 private:
  void run(OrtKernelContext* context) override {
    const Ort::KernelContext node(context);
    const auto make_output = [&](size_t port, const Shape& shape) {
      return output_at(node, port, shape);
    };
    const auto run_on = [&](const cpu::Context& threads) {
      executor_->run(region_,
                     {inputs_at(node, ports_), make_output, threads, node.GetGPUComputeStream()});
    };
    const cpu::Context threads{run_on_session_pool, context, threads_};
    if (threads_ == 1 || !executor_->runs_on_host()) return run_on(threads);
    const auto start = std::chrono::steady_clock::now();
    was_long_ ? generation::ThreadPool::run_on_threads_of(threads, run_on) : run_on(threads);
    was_long_ = std::chrono::steady_clock::now() - start > kLongRun;
  }

  // A run this long borrows onnxruntime's threads once, and not for each of its kernels.
  static constexpr std::chrono::microseconds kLongRun{300};

  std::shared_ptr<module::Executor> executor_;
  size_t region_;
  std::vector<size_t> ports_;
  int threads_;
  std::atomic<bool> was_long_{false};
};

class LanguageModelNode final : public FusedNode {
 public:
  LanguageModelNode(const graph::Source& source, Ports ports, const graph::Options& options,
                    graph::Device& device, int threads, size_t node_outputs,
                    std::unique_ptr<GenaiAdapter> genai)
      : executor_(std::make_shared<graph::Executor>(source, options, device)),
        ports_(std::move(ports)),
        threads_(threads),
        node_outputs_(node_outputs),
        genai_(std::move(genai)) {
    if (genai_) genai_->attach(*executor_);
  }
  ~LanguageModelNode() override {
    if (const auto model = model_.lock()) model->detach();
  }

  void attach_to(const std::shared_ptr<generation::Model>& model, const files::Metadata& metadata) {
    model->attach(executor_, metadata);
    model_ = model;
  }

 private:
  void run(OrtKernelContext* context) override {
    const Ort::KernelContext node(context);
    // The pointers that compiling saw are no longer valid. These last as long as the session.
    std::call_once(borrowed_, [&] {
      executor_->borrow_constants([&](const std::string& name) {
        return node.GetInput(ports_.constants.at(name)).GetTensorRawData();
      });
    });
    std::vector<Tensor> inputs = inputs_at(node, ports_.inputs);
    const auto make_output = [&](size_t port, const Shape& shape) -> void* {
      if (port >= node_outputs_) return nullptr;  // hidden_states, which only the C API reads
      return output_at(node, port, shape);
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

// Empty for the main graph.
std::string path_of(const OrtGraph* given) {
  const Ort::ConstGraph graph(given);
  const Ort::ConstNode parent = graph.GetParentNode();
  return parent ? parent.GetOutputs()[0].GetName() + "/" + graph.GetName() : "";
}

void fuse(const std::vector<const OrtNode*>& nodes, bool drops_constants,
          OrtEpGraphSupportInfo* support) {
  OrtNodeFusionOptions fusion{};
  fusion.ort_version_supported = ORT_API_VERSION;
  fusion.drop_constant_initializers = drops_constants;
  Ort::ThrowOnError(Ort::GetEpApi().EpGraphSupportInfo_AddNodesToFuse(support, nodes.data(),
                                                                      nodes.size(), &fusion));
}

}  // namespace

ExecutionProvider::ExecutionProvider(graph::Device& device, const OrtSessionOptions* session,
                                     const OrtLogger* logger)
    : OrtEp{}, device_(device), logger_(logger) {
  const Ort::KeyValuePairs entries = entries_of(session);
  threads_ = stated_threads(entries);
  // Another program's CUDA provider may work on a stream that our copies do not wait for.
  options_.whole = !device.is_in_host_memory() && !entries.GetValue("ssmrt.provider.device");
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
  if (!device.is_in_host_memory()) copies_ = copy_kernels(device);
  GetKernelRegistry = [](OrtEp* self, const OrtKernelRegistry** registry) noexcept -> OrtStatus* {
    *registry = static_cast<ExecutionProvider*>(self)->copies_;
    return nullptr;
  };
  GetCapability = [](OrtEp* self, const OrtGraph* graph, OrtEpGraphSupportInfo* support) noexcept {
    return to_status([&] { static_cast<ExecutionProvider*>(self)->claim(graph, support); });
  };
  Compile = [](OrtEp* self, const OrtGraph** graphs, const OrtNode** fused, size_t count,
               OrtNodeComputeInfo** nodes, OrtNode**) noexcept {
    return to_status([&] {
      const auto& own = *static_cast<ExecutionProvider*>(self);
      if (!own.regions_ && count != 1) {
        throw std::logic_error("onnxruntime divided a graph that was claimed whole");
      }
      for (size_t i = 0; i < count; ++i) {
        nodes[i] = own.regions_ ? own.compile_region(graphs[i], fused[i])
                                : own.compile_language_model(graphs[i], fused[i]);
      }
    });
  };
  ReleaseNodeComputeInfos = [](OrtEp*, OrtNodeComputeInfo** nodes, size_t count) noexcept {
    for (size_t i = 0; i < count; ++i) delete static_cast<FusedNode*>(nodes[i]);
  };
}

void ExecutionProvider::claim(const OrtGraph* given, OrtEpGraphSupportInfo* support) {
  const Ort::ConstGraph whole(given);
  metadata_ = entries_of(whole.GetModelMetadata());
  outer_constants_.clear();
  if (whole.GetParentNode()) return claim_subgraph(given, support);
  const graph::Source source = read_graph(given);
  if (!claim_language_model(given, source, support)) claim_regions(given, source, support);
}

// Export puts a whole model in each branch of an If when its code branches on sizes. The body of a
// loop is left alone: it is usually a few small nodes. Older releases of onnxruntime give the
// regions of different graphs one name, and then fail.
void ExecutionProvider::claim_subgraph(const OrtGraph* given, OrtEpGraphSupportInfo* support) {
  if (Ort::ConstGraph(given).GetParentNode().GetOperatorType() != "If" || !is_at_least(30) ||
      options_.whole || !refusal_.empty() || is_declared_language_model()) {
    return;
  }
  graph::Source source = read_graph(given);
  outer_constants_ = read_outer_values(given, source);
  claim_regions(given, source, support);
}

bool ExecutionProvider::is_declared_language_model() const {
  if (options_.front_end == graph::FrontEnd::kAny) return metadata_.count(files::kLanguageKey);
  return options_.front_end == graph::FrontEnd::kLanguage;
}

// Export's metadata tells its two kinds of file apart. A graph without any is a language model's if
// it can be lowered as one.
bool ExecutionProvider::claim_language_model(const OrtGraph* given, graph::Source source,
                                             OrtEpGraphSupportInfo* support) {
  bool is_declared = is_declared_language_model();
  if (options_.front_end == graph::FrontEnd::kModule || regions_) return false;
  try {
    if (GenaiAdapter::remove_from(source)) {
      is_declared = true;
      if (!device_.is_in_host_memory() || model_.lock()) {
        throw graph::Refusal("it is for onnxruntime-genai, on the device host");
      }
      options_.borrow_weights = false;  // genai maps the file, which may be overwritten
    }
    if (!is_declared && metadata_.count("ssmrt.format_version")) return false;
    generation::tie_token_states(source);
    graph::lower(source);
  } catch (const graph::Refusal& refusal) {
    if (is_declared) refuse(refusal.what());
    return is_declared;
  }
  std::vector<const OrtNode*> nodes;
  for (const Ort::ConstNode& node : Ort::ConstGraph(given).GetNodes()) nodes.push_back(node);
  fuse(nodes, !(device_.is_in_host_memory() && options_.borrow_weights), support);
  return true;
}

void ExecutionProvider::claim_regions(const OrtGraph* given, const graph::Source& source,
                                      OrtEpGraphSupportInfo* support) {
  const auto is_ours = [](const graph::SourceNode& node) { return node.domain == kProviderName; };
  if (std::any_of(source.nodes.begin(), source.nodes.end(), is_ours)) return;
  module::Partition partition = module::partition(
      source, {path_of(given).empty(), device_.is_in_host_memory(), options_.least_nodes});
  if (options_.whole && !partition.left.empty()) {
    const auto is_cause = [](const module::LeftNode& node) { return node.is_cause; };
    const module::LeftNode& cause =
        *std::find_if(partition.left.begin(), partition.left.end(), is_cause);
    return refuse("of the " + cause.type + " node '" + cause.name + "': " + cause.reason);
  }
  if (!regions_) regions_ = std::make_shared<module::Executor>(options_, device_);
  regions_->set_left_nodes(path_of(given), std::move(partition.left));
  if (const auto model = model_.lock()) model->attach(regions_);
  const std::vector<Ort::ConstNode> all = Ort::ConstGraph(given).GetNodes();
  for (const std::vector<size_t>& region : partition.regions) {
    std::vector<const OrtNode*> nodes;
    for (size_t at : region) nodes.push_back(all[at]);
    fuse(nodes, true, support);
  }
}

// onnxruntime asks several times, and after a refusal inlines our functions. The first reason is
// the one that speaks of the file's own nodes.
void ExecutionProvider::refuse(const std::string& reason) {
  if (!refusal_.empty()) return;
  refusal_ = reason;
  if (const auto model = model_.lock()) model->refuse(refusal_);
  const std::string message = std::string(kProviderName) + " leaves the graph, as " + refusal_;
  const Ort::Status ignored(Ort::GetApi().Logger_LogMessage(
      logger_, ORT_LOGGING_LEVEL_WARNING, message.c_str(), ORT_FILE, __LINE__, __func__));
}

OrtNodeComputeInfo* ExecutionProvider::compile_region(const OrtGraph* given,
                                                      const OrtNode* fused) const {
  graph::Source source = read_graph(given);
  for (const OuterConstant& outer : outer_constants_) source.constants.push_back(outer.tensor);
  Ports ports = order_like(fused, source);
  return new RegionNode(regions_, source, std::move(ports), threads_);
}

OrtNodeComputeInfo* ExecutionProvider::compile_language_model(const OrtGraph* given,
                                                              const OrtNode* fused) const {
  graph::Source source = read_graph(given);
  Ports ports = order_like(fused, source);
  const size_t node_outputs = source.outputs.size();
  std::unique_ptr<GenaiAdapter> genai = GenaiAdapter::remove_from(source);
  if (genai) verify_genai_weights(source, metadata_);
  const auto model = model_.lock();
  generation::tie_token_states(source);
  if (model) generation::expose_hidden_states(source, metadata_);
  auto node = std::make_unique<LanguageModelNode>(source, std::move(ports), options_, device_,
                                                  threads_, node_outputs, std::move(genai));
  if (model) node->attach_to(model, metadata_);
  return node.release();
}

}  // namespace ssmrt::ort
