// The gradients of one chunk of the Mamba-2 recurrence, as GEMMs.
//
//     S_t = e^{step_t A} S_{t-1} + step_t x_t b_t^T        y_t = S_t c_t
//
// States and their gradients are (d_state, head_dim), with the pitch of `x`.
#pragma once

#include "cpu/simd/simd.h"

HWY_BEFORE_NAMESPACE();
namespace ssmrt::cpu::HWY_NAMESPACE {

// To move a state on, fill `b` and `x`, and call `weigh` and `advance`.
//
// To differentiate, fill `b` and `c` and call `begin`. For each head that shares them, fill `x`,
// call `weigh` and `mix`, fill `y_gradient` and call `backward`. Then call `end`.
class SsdChunkBackward {
 public:
  static constexpr int64_t kTokens = 32;

  SsdChunkBackward(int64_t head_dim, int64_t d_state) : head_dim_(head_dim), d_state_(d_state) {}

  // `steps` is padded to whole vectors with finite values, and must stay valid until the next head.
  void weigh(int64_t tokens, const float* steps, float A);
  void advance(float* state) const;

  void begin(int64_t tokens);
  void mix() const;
  // Fills `y`, which only a gate's gradient needs.
  void recompute(const float* state) const;
  // Takes `state_gradient` from the state that leaves the chunk back to `state`, which enters it.
  // Fills `x_gradient`, `weight_gradient` and `exponent_gradient`.
  void backward(const float* state, float* state_gradient) const;
  // Fills `b_gradient` and `c_gradient` with their sums over the heads.
  void end() const;

 private:
  void add_state_terms(const float* state, const Tile& rows, const Tile& partner,
                       const float* factors, const Tile& gradient, float* dots) const;
  void add_pair_terms(float through_state) const;

  const int64_t head_dim_, d_state_;
  int64_t tokens_ = 0;
  const float* steps_ = nullptr;
  float decay_ = 0;  // over the whole chunk

  // For each token: the decay from the chunk's start through it, the decay from after it to the
  // end, and the latter times its time step.
  const Buffer since_start_{kTokens}, until_end_{kTokens}, carried_{kTokens};
  const Buffer token_decays_{kTokens}, written_{kTokens}, read_{kTokens};
  // Row i, column j: from token j to token i.
  const Tile scores_{kTokens, kTokens}, decays_{kTokens, kTokens}, mixing_{kTokens, kTokens};
  const Tile mixing_gradient_{kTokens, kTokens}, scores_gradient_{kTokens, kTokens};
  const Tile scaled_{kTokens, head_dim_};
  // Transposed, so that vectors run along the tokens.
  const Tile x_columns_{head_dim_, kTokens}, y_gradient_columns_{head_dim_, kTokens};
  const Tile b_columns_{d_state_, kTokens}, c_columns_{d_state_, kTokens};
  const Tile b_gradient_columns_{d_state_, kTokens}, c_gradient_columns_{d_state_, kTokens};
  const Tile product_{d_state_, kTokens};

 public:
  const Tile b{kTokens, d_state_}, b_gradient{kTokens, d_state_};
  const Tile c{kTokens, d_state_}, c_gradient{kTokens, d_state_};
  const Tile x{kTokens, head_dim_}, x_gradient{kTokens, head_dim_};
  const Tile y{kTokens, head_dim_}, y_gradient{kTokens, head_dim_};
  // The gradients of each time step in its role as the weight of x, and of the time step times A.
  const Buffer weight_gradient{kTokens}, exponent_gradient{kTokens};
};

}  // namespace ssmrt::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
