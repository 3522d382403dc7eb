// A session, with its inputs and outputs told apart from its state.
#pragma once

#include <filesystem>

#include "cpu/simd/float_mode.h"
#include "embed/tensors.h"
#include "files/metadata.h"

namespace ssmrt::embed {

// The calling thread does a share of every run. It gets its own mode back afterwards.
class FlushedDenormals {
 public:
  explicit FlushedDenormals(bool is_wanted)
      : is_wanted_(is_wanted), before_(is_wanted ? cpu::flush_denormals() : 0) {}
  ~FlushedDenormals() {
    if (is_wanted_) cpu::restore_float_mode(before_);
  }

 private:
  const bool is_wanted_;
  const uint64_t before_;
};

// It does not change, so any number of threads may run it.
class Module {
 public:
  // `owner` keeps the session alive, or is null.
  Module(OrtSession* session, std::shared_ptr<void> owner, bool flushes_denormals);
  Module(const Module&) = delete;

  // Returns the values of `names`. Where `places` has a tensor, that output is written into it.
  std::vector<Ort::Value> run(const Feeds& feeds, const std::vector<const char*>& names,
                              std::vector<Ort::Value> places) const;

  // Throws unless the sizes that share a name agree. Returns the batch that the inputs state, or
  // -1.
  int64_t check_sizes(const Feeds& feeds) const;

  // A `past.*` input and its `present.*` output. The first axis counts the batch, slots or pages.
  struct State {
    Port past;
    std::string present;
  };

  const files::Metadata metadata;
  std::vector<Port> inputs, outputs;  // a language model's are its tokens and its logits
  std::vector<State> states;
  int32_t token_count = 0;  // of a language model
  SsmrtModuleInfo info{};

 private:
  const std::shared_ptr<void> owner_;
  OrtSession* const session_;
  const bool flushes_denormals_;
  std::vector<SsmrtTensor> described_;
};

}  // namespace ssmrt::embed
