#include "compiler/module/rules.h"

#include "compiler/module/fusions.h"
#include "compiler/module/rewrites.h"

namespace ssmrt::module {
namespace {

struct Rewrite {
  const char* name;
  bool (*apply)(Graph& graph, Node& node);
};

struct Fusion {
  const char* name;
  bool (*apply)(Sweep& sweep, int at);
};

constexpr Rewrite kRewrites[] = {
    {"int8_layers", lower_int8_layer}, {"spelled_norms", join_norm},
    {"functions", join_function},      {"affine", fold_affine},
    {"siblings", join_siblings},       {"input_norms", fold_input_norm},
};

// Lowerings apply these themselves.
constexpr const char* kLoweringRules[] = {"pads", "group_norms", "attention"};

// They rely on this order. Until `chains`, an elementwise step is one node. Until `stores`, each
// kernel writes a whole buffer of its own.
constexpr Fusion kFusions[] = {
    {"epilogues", fuse_epilogue}, {"input_scales", fuse_input_scale}, {"norms", fuse_around_norm},
    {"chains", fuse_chain},       {"stores", forward_copy},           {"conv_norms", attach_norm},
    {"bands", chain_layers},
};

}  // namespace

std::vector<std::string> rule_names() {
  std::vector<std::string> names(std::begin(kLoweringRules), std::end(kLoweringRules));
  for (const Rewrite& rule : kRewrites) names.push_back(rule.name);
  for (const Fusion& rule : kFusions) names.push_back(rule.name);
  return names;
}

void rewrite(Graph& graph, const Rules& rules) {
  graph.remove_unread_nodes();
  fold_constants(graph, rules);
  find_layers(graph);
  for (const Rewrite& rule : kRewrites) {
    if (!rules.allow(rule.name)) continue;
    for (Node& node : graph.nodes) {
      while (node.op && rule.apply(graph, node)) rules.count(rule.name);
    }
    graph.remove_unread_nodes();
  }
}

void fuse(Program& program, const Rules& rules) {
  Sweep sweep(program);
  sweep.remove_unread_steps();
  for (const Fusion& rule : kFusions) {
    if (!rules.allow(rule.name)) continue;
    for (int at = 0; at < static_cast<int>(program.steps.size()); ++at) {
      while (rule.apply(sweep, at)) rules.count(rule.name);
    }
  }
  const auto is_empty = [](const Step& step) { return step.index() == 0; };
  program.steps.erase(std::remove_if(program.steps.begin(), program.steps.end(), is_empty),
                      program.steps.end());
}

}  // namespace ssmrt::module
