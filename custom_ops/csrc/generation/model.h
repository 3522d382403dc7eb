// A model handle: the place where the provider leaves the graph that it compiles for a session.
#pragma once

#include <memory>
#include <mutex>
#include <string>

#include "executor/executor.h"
#include "generation/signature.h"

namespace ssmrt::module {
class Executor;
}

namespace ssmrt::generation {

// Any thread may call its methods.
class Model {
 public:
  // onnxruntime passes only text to a provider, so each model has an id by which it is found.
  static std::shared_ptr<Model> create();
  static std::shared_ptr<Model> find(const std::string& id);
  ~Model();

  const std::string& id() const { return id_; }

  // The provider calls these: for a graph that it leaves, one that it compiles, and at the end of
  // the session.
  void refuse(const std::string& reason);
  void attach(std::shared_ptr<graph::Executor> executor, files::Metadata metadata);
  void detach();
  // For a module, which only onnxruntime runs. The handle serves for its reports.
  void attach(const std::shared_ptr<module::Executor>& regions);
  // Null unless the model is a module whose session is open.
  std::shared_ptr<module::Executor> regions() const;

  // Makes the session live as long as the model.
  void own(std::shared_ptr<void> session) { session_ = std::move(session); }

  // Throws Unsupported, with the provider's reason, if it has left the graph.
  void throw_if_refused() const;
  // Both throw unless the model holds a compiled graph.
  std::shared_ptr<graph::Executor> executor() const;
  const Signature& signature();

 private:
  explicit Model(std::string id) : id_(std::move(id)) {}

  const std::string id_;
  mutable std::mutex mutex_;
  std::shared_ptr<void> session_;
  std::shared_ptr<graph::Executor> executor_;
  std::weak_ptr<module::Executor> regions_;
  std::unique_ptr<Signature> signature_;
  std::string refusal_;
  files::Metadata metadata_;
  bool was_attached_ = false;
};

}  // namespace ssmrt::generation

struct SsmrtModel {
  std::shared_ptr<ssmrt::generation::Model> model;
};
