// SsmrtExecutionProvider in one session. It takes a graph whole or not at all.
#pragma once

#include <string>

#include "compiler/options.h"
#include "executor/device.h"
#include "generation/model.h"
#include "ort/api.h"

namespace ssmrt::ort {

inline constexpr const char* kProviderName = "SsmrtExecutionProvider";

class ExecutionProvider : public OrtEp {
 public:
  ExecutionProvider(graph::Device& device, const OrtSessionOptions* session,
                    const OrtLogger* logger);

 private:
  void claim(const OrtGraph* graph, OrtEpGraphSupportInfo* support);
  OrtNodeComputeInfo* compile(const OrtGraph* graph, const OrtNode* fused) const;

  graph::Device& device_;
  const OrtLogger* logger_;
  graph::Options options_;
  int threads_;
  std::weak_ptr<generation::Model> model_;  // the handle that the option "model" names
  files::Metadata metadata_;
  std::string refusal_;
};

}  // namespace ssmrt::ort
