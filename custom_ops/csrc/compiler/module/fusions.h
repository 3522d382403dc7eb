// Rules that fuse the steps of a program, once its sizes are known. Each is in its own file of
// fusions/. A fused step gives the same result, except that it rounds less often.
#pragma once

#include "compiler/ir.h"
#include "compiler/module/builder.h"

namespace ssmrt::module {

// A program, with the steps that touch each buffer.
class Sweep {
 public:
  explicit Sweep(Program& swept);

  Program& program;

  const graph::Uses& uses(const View& view) const { return uses_[view.buffer]; }
  // Null if the step is of another kind, or if `at` is -1.
  template <class Kind>
  const Kind* step(int at) const {
    return at < 0 ? nullptr : std::get_if<Kind>(&program.steps[at]);
  }
  // The one step that writes a temporary, if only `reader` reads it; or else -1.
  int private_writer(const View& view, int reader) const;
  // The one step that writes a temporary, whoever reads it; or else -1.
  int only_writer(const View& view) const;
  // Whether a view, if it is present, has all its values before the step `at`.
  bool is_ready(const View& view, int at) const;

  void replace(int at, Step step);
  void remove(int at) { replace(at, {}); }
  void remove_unread_steps();

 private:
  std::vector<graph::Uses> uses_;
};

// An elementwise step that adds or multiplies two tensors, seen from one of them.
struct Operands {
  const View &own, &other;
};
// Both ways of seeing the step so, or none if it is not a plain `opcode` of two reals.
std::vector<Operands> operands_of(const ElementwiseStep* step, Opcode opcode);

// Each looks at one step, and returns whether it changed the program.
bool fuse_epilogue(Sweep& sweep, int at);
bool fuse_input_scale(Sweep& sweep, int at);
bool fuse_around_norm(Sweep& sweep, int at);
bool fuse_chain(Sweep& sweep, int at);
bool forward_copy(Sweep& sweep, int at);
bool attach_norm(Sweep& sweep, int at);
bool chain_layers(Sweep& sweep, int at);

}  // namespace ssmrt::module
