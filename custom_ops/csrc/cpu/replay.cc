// An op's short sequences on its ring, as up to three runs of its token-by-token kernel: on the
// ring's entries, on the new tokens up to the checkpoint, and on the rest, whose state is thrown
// away. An entry is a token's inputs as they were given.
//
// So the results are those of plain steps, bit for bit. That matters with quantised weights, where
// the rounding of activations magnifies any difference. The exception is a Mamba-2 step that defers
// the writing of its state, which has a kernel of its own.
#include <array>
#include <memory>

#include "core/call.h"
#include "cpu/tasks.h"

namespace ssmrt::cpu {
namespace {

// Calls visit(rows, width) for each input that the state depends on. Those that only the output
// depends on are then dropped, or given a stand-in.
template <class Visit>
void keep_state_inputs(CausalConv1d& op, const Visit& visit) {
  visit(op.x, op.channels);
}
template <class Visit>
void keep_state_inputs(SelectiveScan& op, const Visit& visit) {
  visit(op.x, op.channels), visit(op.dt, op.channels), visit(op.B, op.groups * op.d_state);
  op.C = op.B, op.z = {};
}
template <class Visit>
void keep_state_inputs(SsdScan& op, const Visit& visit) {
  visit(op.x, op.heads * op.head_dim), visit(op.dt, op.heads), visit(op.B, op.groups * op.d_state);
  op.C = op.B, op.z = {};
}
template <class Visit>
void keep_state_inputs(Mamba3Scan& op, const Visit& visit) {
  visit(op.x, op.heads * op.head_dim), visit(op.B, op.rank * op.groups * op.d_state);
  visit(op.dt, op.heads), visit(op.A, op.heads), visit(op.trap, op.heads);
  visit(op.angles, (op.angles_per_head ? op.heads : 1) * op.pairs);
  op.C = op.B, op.z = {};
}
template <class Visit>
void keep_state_inputs(GatedDeltaRule& op, const Visit& visit) {
  visit(op.k, op.key_heads * op.key_dim), visit(op.v, op.heads * op.value_dim);
  visit(op.g, op.heads * (op.g_per_channel ? op.key_dim : 1)), visit(op.beta, op.heads);
  op.q = op.k;
}

template <class Op>
std::array<State*, 1> states_of(Op& op) {
  return {&op.state};
}
std::array<State*, 4> states_of(Mamba3Scan& op) {
  return {&op.angle_state, &op.state, &op.k_state, &op.x_state};
}

// Every op's last candidate goes token by token.
struct TokenByToken final : Chooser {
  size_t choose(const Offer*, size_t count) override { return count - 1; }
};

template <class Op>
class SequenceReplay {
 public:
  SequenceReplay(const Replay<Op>& problem, const RingCursor& cursor, const Context& context)
      : op_(problem.op),
        cursor_(cursor),
        context_{context.parallel_for, context.pool, context.threads, &chooser_},
        entries_(
            reinterpret_cast<char*>(problem.ring.memory + cursor.slot * problem.ring.slot_floats)),
        entry_bytes_(problem.ring.slot_floats / kRingEntries * sizeof(float)) {
    for (State* state : states_of(op_)) {
      *state = {cursor.before(*state), cursor.after(*state), state->row_size, state->type};
    }
  }

  void run() {
    if constexpr (std::is_same_v<Op, SsdScan>) {
      const bool is_deferring =
          cursor_.checkpoint == RingCursor::kDeferred || cursor_.held == kRingTokens;
      if (is_deferring && cursor_.length == 1 && op_.state.in) return run_deferred();
    }
    const int held = cursor_.held, sure = std::max<int>(cursor_.checkpoint, 0);
    const int before_wrap = std::min(held, kRingEntries - cursor_.first);
    if (cursor_.checkpoint == RingCursor::kDeferred) leave_pool();
    replay_entries(0, before_wrap);
    replay_entries(before_wrap, held);
    advance(op_, cursor_.token, sure);
    if (sure == cursor_.length) return;
    leave_pool();
    advance(op_, cursor_.token + sure, cursor_.length - sure);
    for (int t = sure; t < cursor_.length; ++t) remember(t);
  }

 private:
  char* entry(int number) const {
    return entries_ + (cursor_.first + number) % kRingEntries * entry_bytes_;
  }

  // From here on, the state goes to scratch memory.
  void leave_pool() {
    if (scratch_) return;
    int64_t floats = 0;
    for (const State* state : states_of(op_)) floats += state->row_size;
    scratch_.reset(new float[floats]);
    for (State* state : states_of(op_)) state->out = &scratch_[floats -= state->row_size];
  }

  void advance(Op op, int32_t first, int32_t count) {
    if (count == 0) return;
    const int32_t offsets[] = {first, first + count};
    op.sequences = {1, count, count, offsets};
    cpu::run(op, context_);
    for (State* state : states_of(op_)) state->in = state->out;
  }

  // The op on the ring's entries from `first` on.
  Op on_entries(int first) const {
    Op op = op_;
    const char* next = entry(first);
    keep_state_inputs(op, [&](Rows& rows, int64_t width) {
      rows = {next, entry_bytes_ / size_of(op.type)};
      next += width * size_of(op.type);
    });
    return op;
  }

  void replay_entries(int first, int end) {
    if (first == end) return;
    Op op = on_entries(first);
    const std::unique_ptr<char[]> unused(new char[(end - first) * entry_bytes_]);
    op.y = unused.get();
    advance(op, 0, end - first);
  }

  // The new token goes through the ring too, where it finds room even at a checkpoint.
  void run_deferred() const {
    const int32_t offsets[] = {cursor_.token, cursor_.token + 1};
    DeferredSsdStep step{op_, {}, cursor_.held + 1, cursor_.checkpoint != RingCursor::kDeferred};
    step.op.sequences = {1, 1, 1, offsets};
    remember(0);
    for (int i = 0; i < step.count; ++i) {
      const Op token = on_entries(i);
      step.tokens[i] = {token.x, token.dt, token.B};
    }
    cpu::run(step, context_);
  }

  void remember(int t) const {
    Op op = op_;
    char* next = entry(cursor_.held + t);
    keep_state_inputs(op, [&](const Rows& rows, int64_t width) {
      const int64_t size = size_of(op.type);
      const char* from =
          static_cast<const char*>(rows.data) + (cursor_.token + t) * rows.stride * size;
      next = std::copy_n(from, width * size, next);
    });
  }

  Op op_;  // its states are this sequence's rows
  const RingCursor cursor_;
  TokenByToken chooser_;
  const Context context_;
  char* const entries_;
  const int64_t entry_bytes_;
  std::unique_ptr<float[]> scratch_;
};

// With few sequences, the kernel divides each one among the threads instead.
template <class Op>
void replay(const Replay<Op>& problem, const Context& context) {
  if (problem.op.state.type != DType::kFloat32) {
    throw InvalidArgument("SSDScan: state must be fp32 on a CPU, but is bf16");
  }
  const bool is_by_sequence = problem.ring.count >= context.threads;
  const Context inner = is_by_sequence ? Context{nullptr, nullptr, 1} : context;
  parallel_for(context, is_by_sequence ? context.threads : 1, problem.ring.count, [&](int64_t b) {
    SequenceReplay<Op>(problem, problem.ring.cursors[b], inner).run();
  });
}

}  // namespace

#define SSMRT_DEFINE(Op)                                                                      \
  void run(const Replay<Op>& problem, const Context& context) {                               \
    static constexpr Candidate<Replay<Op>, Context> kCandidates[] = {{"replay", replay<Op>}}; \
    run_best(kCandidates, problem, context);                                                  \
  }
SSMRT_RING_OPS(SSMRT_DEFINE)
#undef SSMRT_DEFINE

}  // namespace ssmrt::cpu
