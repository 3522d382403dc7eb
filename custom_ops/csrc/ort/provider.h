// SsmrtExecutionProvider in one session. It takes a language model whole or not at all, and of any
// other graph the regions that it can.
#pragma once

#include <string>

#include "compiler/options.h"
#include "executor/device.h"
#include "executor/module/executor.h"
#include "generation/model.h"
#include "ort/api.h"
#include "ort/provider_graph.h"

namespace ssmrt::ort {

inline constexpr const char* kProviderName = "SsmrtExecutionProvider";

class ExecutionProvider : public OrtEp {
 public:
  ExecutionProvider(graph::Device& device, const OrtSessionOptions* session,
                    const OrtLogger* logger);

 private:
  void claim(const OrtGraph* graph, OrtEpGraphSupportInfo* support);
  bool is_declared_language_model() const;
  // Returns whether the graph is a language model's. Its nodes are then taken, or it is refused.
  bool claim_language_model(const OrtGraph* graph, graph::Source source,
                            OrtEpGraphSupportInfo* support);
  void claim_subgraph(const OrtGraph* graph, OrtEpGraphSupportInfo* support);
  void claim_regions(const OrtGraph* graph, const graph::Source& source,
                     OrtEpGraphSupportInfo* support);
  void refuse(const std::string& reason);
  OrtNodeComputeInfo* compile_language_model(const OrtGraph* graph, const OrtNode* fused) const;
  OrtNodeComputeInfo* compile_region(const OrtGraph* graph, const OrtNode* fused) const;

  graph::Device& device_;
  const OrtLogger* logger_;
  graph::Options options_;
  int threads_;
  Ort::KernelRegistry copies_{nullptr};     // null on the host
  std::weak_ptr<generation::Model> model_;  // the handle that the option "model" names
  files::Metadata metadata_;
  std::string refusal_;
  std::vector<OuterConstant> outer_constants_;  // of the subgraph that was claimed last
  std::shared_ptr<module::Executor> regions_;   // null unless the graph is taken as a module
};

}  // namespace ssmrt::ort
