// A module's state between runs, in host memory. include/ssmrt/ssmrt.h documents the methods.
#pragma once

#include "embed/module.h"

namespace ssmrt::embed {

class Stream {
 public:
  virtual ~Stream() = default;

  virtual std::unique_ptr<Stream> fork() const = 0;
  virtual void feed(Feeds piece, Outputs& outputs) = 0;
  // `piece` is null if there is no last piece.
  virtual void flush(Feeds* piece, Outputs& outputs) = 0;
  virtual void reset() = 0;
};

// For a module that was exported with its state, and for a language model.
std::unique_ptr<Stream> make_signal_stream(const Module& module, int64_t batch);
std::unique_ptr<Stream> make_token_stream(const Module& module);

// Every state of the module, with `rows` rows of zeros.
std::vector<HostTensor> zero_states(const Module& module, int64_t rows);

}  // namespace ssmrt::embed
