// The Mamba-1 scan on a ring. Its state is small, so a task gathers the ring's inputs and the new
// ones for a block of channels, and runs the usual kernel on them: in place up to the checkpoint,
// and from there on into scratch memory.
#include "cpu/scan/deferred_state.h"
#include "cpu/simd/convert.h"
#include "cpu/tasks.h"

HWY_BEFORE_NAMESPACE();
namespace ssmrt::cpu::HWY_NAMESPACE {
namespace {

// An entry has the inputs as they were given: B as its key, x as its value and dt as its gate.
void replay_channels(const SelectiveScan& op, const Ring& ring, const RingCursor& cursor,
                     int64_t group, Range channels) {
  const int64_t first = channels.begin, count = channels.size(), size = op.d_state;
  const int64_t held = cursor.held, length = cursor.length, tokens = held + length;
  const Tile x(tokens, count), dt(tokens, count), z(tokens, count), B(tokens, size), C(tokens, size);
  const Buffer y(tokens * count), rest(count * size);

  const auto gather = [&](const Rows& rows, int64_t column, int64_t width, const Tile& to,
                          const RingField* field, int64_t part, bool is_writer) HWY_ATTR {
    Input(op.type, rows).read(cursor.token, length, column, width, to[held], to.pitch());
    for (int i = 0; i < tokens; ++i) {
      float* entry = field ? ring.entry(cursor, *field, part, i) + column % field->width : nullptr;
      if (i < held) entry ? copy_padded(entry, width, to[i]) : fill(to[i], width, 0.0f);
      if (i >= held && is_writer && cursor.keeps(i - held)) std::copy_n(to[i], width, entry);
    }
  };
  gather(op.x, first, count, x, &ring.values, 0, true);
  gather(op.dt, first, count, dt, &ring.gates, 0, true);
  gather(op.B, group * size, size, B, &ring.keys, group, first % (op.channels / op.groups) == 0);
  gather(op.C, group * size, size, C, nullptr, 0, false);
  if (op.z.data) gather(op.z, first, count, z, nullptr, 0, false);

  const float* state = advanced(cursor.before(op.state), first * size);
  const auto scan = [&](Range run, float* to) HWY_ATTR {
    const auto rows = [&](const Tile& tile) { return Rows{tile[run.begin], tile.pitch()}; };
    SelectiveScan part = op;
    part.type = DType::kFloat32;
    part.sequences = {1, run.size(), run.size()};
    part.channels = count, part.groups = 1;
    part.x = rows(x), part.dt = rows(dt), part.B = rows(B), part.C = rows(C);
    if (op.z.data) part.z = rows(z);
    part.A = op.A + first * size;
    part.D = advanced(op.D, first), part.dt_bias = advanced(op.dt_bias, first);
    part.state = {state, to, count * size};
    part.y = y.data() + run.begin * count;
    Untuned chooser;
    cpu::run(part, {nullptr, nullptr, 1, &chooser});
    state = to;
  };
  const bool writes = cursor.checkpoint != RingCursor::kDeferred;
  const int64_t written = writes ? held + cursor.checkpoint : 0;
  if (writes) scan({0, written}, cursor.after(op.state) + first * size);
  if (written < tokens) scan({written, tokens}, rest.data());
  Output(op.type, op.y, op.channels)
      .write(cursor.token, length, first, count, y.data() + held * count, count);
}

void run_selective_replay(const Replay<SelectiveScan>& problem, const Context& context) {
  constexpr int64_t kUnit = kBundle * kLanes, kMostStates = 3 << 10;
  const SelectiveScan& op = problem.op;
  const Sequences sequences = problem.sequences();
  const int64_t per_group = op.channels / op.groups;
  const int64_t threads = useful_threads(
      context, 12.0 * (sequences.tokens + sequences.count) * op.channels * (op.d_state + 3));
  const Split units = split_evenly(ceil_div(per_group, kUnit), kMostStates / (op.d_state * kUnit),
                                   sequences.count * op.groups, threads);
  parallel_for(context, threads, sequences.count * op.groups * units.parts, [&](int64_t task) {
    const RingCursor& cursor = problem.ring.cursors[task / units.parts / op.groups];
    const int64_t group = task / units.parts % op.groups, first = group * per_group;
    const Range part = units[task % units.parts].scaled(kUnit, per_group);
    if (cursor.is_idle()) return;
    replay_channels(op, problem.ring, cursor, group, {first + part.begin, first + part.end});
  });
}

}  // namespace

void selective_replay(const Replay<SelectiveScan>& problem, const Context& context) {
  static constexpr Candidate<Replay<SelectiveScan>, Context> kCandidates[] = {
      {"replay", run_selective_replay}};
  run_best(kCandidates, problem, context);
}

}  // namespace ssmrt::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
