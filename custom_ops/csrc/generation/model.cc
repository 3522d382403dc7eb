#include "generation/model.h"

#include <map>

namespace ssmrt::generation {
namespace {

struct Directory {
  std::mutex mutex;
  std::map<std::string, std::weak_ptr<Model>> models;
  uint64_t created = 0;
};

// Never freed, as a model may be released while the process exits.
Directory& directory() {
  static Directory* const kDirectory = new Directory;
  return *kDirectory;
}

}  // namespace

std::shared_ptr<Model> Model::create() {
  Directory& all = directory();
  std::shared_ptr<Model> model;  // before the lock, which its destructor takes
  const std::lock_guard<std::mutex> lock(all.mutex);
  model.reset(new Model(std::to_string(++all.created)));
  all.models[model->id()] = model;
  return model;
}

std::shared_ptr<Model> Model::find(const std::string& id) {
  Directory& all = directory();
  const std::lock_guard<std::mutex> lock(all.mutex);
  const auto found = all.models.find(id);
  if (auto model = found == all.models.end() ? nullptr : found->second.lock()) return model;
  throw InvalidArgument("the option model must be an id from ssmrt_model_id, not '" + id + "'");
}

Model::~Model() {
  const std::lock_guard<std::mutex> lock(directory().mutex);
  directory().models.erase(id_);
}

void Model::refuse(const std::string& reason) {
  const std::lock_guard<std::mutex> lock(mutex_);
  if (!was_attached_) refusal_ = reason;
}

void Model::attach(std::shared_ptr<graph::Executor> executor, files::Metadata metadata) {
  const std::lock_guard<std::mutex> lock(mutex_);
  if (was_attached_) throw InvalidArgument("a model can serve only one session; create another");
  executor_ = std::move(executor);
  metadata_ = std::move(metadata);
  was_attached_ = true;
  refusal_.clear();
}

void Model::attach(const std::shared_ptr<module::Executor>& regions) {
  const std::lock_guard<std::mutex> lock(mutex_);
  regions_ = regions;
  refusal_.clear();
}

std::shared_ptr<module::Executor> Model::regions() const {
  const std::lock_guard<std::mutex> lock(mutex_);
  return regions_.lock();
}

void Model::detach() {
  const std::lock_guard<std::mutex> lock(mutex_);
  executor_.reset();
}

void Model::throw_if_refused() const {
  const std::lock_guard<std::mutex> lock(mutex_);
  if (!refusal_.empty()) throw Unsupported(refusal_);
}

std::shared_ptr<graph::Executor> Model::executor() const {
  throw_if_refused();
  const std::lock_guard<std::mutex> lock(mutex_);
  if (executor_) return executor_;
  if (was_attached_) throw InvalidArgument("the model's session has been closed");
  throw InvalidArgument("the model is empty; give its id to a session first");
}

const Signature& Model::signature() {
  const auto loaded = executor();
  const std::lock_guard<std::mutex> lock(mutex_);
  if (!signature_)
    signature_ = std::make_unique<Signature>(loaded->compiled(), loaded->device(), metadata_);
  return *signature_;
}

}  // namespace ssmrt::generation
