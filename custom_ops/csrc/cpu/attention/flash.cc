// FlashAttention. A task owns some queries of one KV head, and takes the keys a block at a time.
//
// With many queries, SIMD lanes run along the queries. Scores and outputs are kept transposed, so K
// and V are used as they are stored and the softmax needs no sums across lanes. FMA throughput
// bounds this. With few queries, as in decoding, lanes run along the head, and memory bandwidth
// bounds it.
#include "cpu/attention/flash.h"

#include <cmath>
#include <limits>

#include "cpu/attention/task.h"
#include "cpu/gemm/matmul.h"
#include "cpu/simd/math.h"
#include "cpu/simd/transpose.h"

HWY_BEFORE_NAMESPACE();
namespace ssmrt::cpu::HWY_NAMESPACE {
namespace {

// The running maximum before any key is seen. It is finite so that masked keys weigh 0, not NaN.
constexpr float kNoScore = std::numeric_limits<float>::lowest();

// A wider block would be no faster, and would waste more work above the causal diagonal.
constexpr int64_t kQueryBlock = kPanel;

Range key_block(Range keys, int64_t begin) {
  return {begin, std::min(keys.end, (begin / kKeyBlock + 1) * kKeyBlock)};
}

// Adds a bias or mask to a score. A masked key stays masked even if its score is NaN.
HWY_INLINE Vec with_addend(Vec score, Vec addend) {
  return hn::IfThenElse(hn::Eq(addend, splat(-INFINITY)), addend, hn::Add(score, addend));
}

// -inf where `key` is outside [begin, end).
HWY_INLINE Vec if_within(Vec key, Vec begin, Vec end, Vec score) {
  return hn::IfThenElse(hn::And(hn::Ge(key, begin), hn::Lt(key, end)), score, splat(-INFINITY));
}

// A key's position within a block, as a float. It is exact for the keys in or near the block.
float within_block(int64_t key, Range block) { return static_cast<float>(key - block.begin); }

class ManyQueries {
 public:
  explicit ManyQueries(const AttentionTask& task)
      : task_(task),
        head_dim_(task.problem->heads.head_dim),
        value_dim_(task.problem->heads.value_dim),
        blocks_(ceil_div(task.queries.size(), kQueryBlock)),
        q_(blocks_ * head_dim_, kQueryBlock),
        y_(blocks_ * value_dim_, kQueryBlock),
        greatest_(blocks_, kQueryBlock),
        sums_(blocks_, kQueryBlock),
        k_(kKeyBlock, head_dim_),
        v_(kKeyBlock, value_dim_),
        scores_(kKeyBlock, kQueryBlock),
        addends_(task.has_addends() ? kKeyBlock : 0, kQueryBlock),
        by_query_(kQueryBlock, std::max({head_dim_, value_dim_, kKeyBlock})) {}

  void attend() const {
    for (int64_t b = 0; b < blocks_; ++b) start(b);
    const Range all = task_.visible_to_any(task_.queries);
    for (Range keys = key_block(all, all.begin); keys.size() > 0; keys = key_block(all, keys.end)) {
      // This copies even fp32, because the stride between one head's rows maps them to few cache
      // sets.
      task_.read_keys(task_.problem->k, head_dim_, keys, true, k_);
      task_.read_keys(task_.problem->v, value_dim_, keys, true, v_);
      const Range next = key_block(all, keys.end);
      const int64_t share = ceil_div(next.size(), blocks_);
      for (int64_t b = 0, key = next.begin; b < blocks_; ++b, key += share) {
        task_.prefetch_keys({key, std::min(next.end, key + share)});
        absorb(b, keys);
      }
    }
    for (int64_t b = 0; b < blocks_; ++b) finish(b);
  }

 private:
  Range queries_of(int64_t block) const {
    const int64_t begin = task_.queries.begin + block * kQueryBlock;
    return {begin, std::min(task_.queries.end, begin + kQueryBlock)};
  }

  void start(int64_t b) const {
    const Range queries = queries_of(b);
    task_.read_queries(queries, by_query_);
    transpose_padded(by_query_[0], by_query_.pitch(), queries.size(), head_dim_, q_[b * head_dim_],
                     q_.pitch());
    fill(y_[b * value_dim_], value_dim_ * y_.pitch(), 0.0f);
    fill(greatest_[b], kQueryBlock, kNoScore);
    fill(sums_[b], kQueryBlock, 0.0f);
  }

  void absorb(int64_t b, Range loaded) const {
    const Range queries = queries_of(b), seen = task_.visible_to_any(queries);
    const Range keys{std::max(loaded.begin, seen.begin), std::min(loaded.end, seen.end)};
    if (keys.size() <= 0) return;
    const int64_t skipped = keys.begin - loaded.begin;
    multiply(keys.size(), queries.size(), head_dim_, as_is(k_[skipped], k_.pitch()),
             q_[b * head_dim_], q_.pitch(), scores_[0], scores_.pitch());
    if (task_.has_addends()) apply_addends(queries, keys);
    if (task_.visible(queries.begin).end < keys.end ||
        task_.visible(queries.end - 1).begin > keys.begin) {
      hide_invisible(queries, keys);
    }
    HWY_ALIGN float rescale[kQueryBlock];
    for (int64_t i = 0; i < queries.size(); i += kLanes) {
      store(weigh(scores_[0] + i, keys.size(), greatest_[b] + i, sums_[b] + i), rescale + i);
    }
    multiply(value_dim_, queries.size(), keys.size(), transposed(v_[skipped], v_.pitch()),
             scores_[0], scores_.pitch(), y_[b * value_dim_], y_.pitch(),
             {Onto::kScaledColumns, rescale});
  }

  void apply_addends(Range queries, Range keys) const {
    if (task_.have_same_addends(queries, keys)) {
      float* addends = by_query_[0];
      task_.read_addends(queries.begin, keys, addends);
      for (int64_t j = 0; j < keys.size(); ++j) {
        for (int64_t i = 0; addends[j] != 0 && i < queries.size(); i += kLanes) {
          store(with_addend(load(scores_[j] + i), splat(addends[j])), scores_[j] + i);
        }
      }
      return;
    }
    for (int64_t i = 0; i < queries.size(); ++i)
      task_.read_addends(queries.begin + i, keys, by_query_[i]);
    transpose_padded(by_query_[0], by_query_.pitch(), queries.size(), keys.size(), addends_[0],
                     addends_.pitch());
    for (int64_t j = 0; j < keys.size(); ++j) {
      float* scores = scores_[j];
      const float* addends = addends_[j];
      for (int64_t i = 0; i < queries.size(); i += kLanes) {
        store(with_addend(load(scores + i), load(addends + i)), scores + i);
      }
    }
  }

  void hide_invisible(Range queries, Range keys) const {
    HWY_ALIGN float begins[kQueryBlock] = {}, ends[kQueryBlock] = {};
    for (int64_t i = 0; i < queries.size(); ++i) {
      const Range visible = task_.visible(queries.begin + i);
      begins[i] = within_block(visible.begin, keys);
      ends[i] = within_block(visible.end, keys);
    }
    for (int64_t j = 0; j < keys.size(); ++j) {
      float* scores = scores_[j];
      const Vec key = splat(static_cast<float>(j));
      for (int64_t i = 0; i < queries.size(); i += kLanes) {
        store(if_within(key, load(begins + i), load(ends + i), load(scores + i)), scores + i);
      }
    }
  }

  // One step of the online softmax for a vector of queries. Returns the factor that rescales their
  // earlier weights.
  static Vec weigh(float* scores, int64_t keys, float* greatest, float* sums) {
    constexpr int64_t kPitch = pitch_for(kQueryBlock);
    const Vec before = load(greatest);
    Vec tops[4] = {before, before, before, before};
    int64_t j = 0;
    for (; j + 4 <= keys; j += 4) {
      SSMRT_UNROLL
      for (int i = 0; i < 4; ++i) tops[i] = hn::Max(load(scores + (j + i) * kPitch), tops[i]);
    }
    for (; j < keys; ++j) tops[0] = hn::Max(load(scores + j * kPitch), tops[0]);
    const Vec top = hn::Max(hn::Max(tops[0], tops[1]), hn::Max(tops[2], tops[3]));

    Vec sum = zeros();
    const auto weigh_keys = [&](auto count) SSMRT_INLINE_LAMBDA {
      constexpr int kCount = count;
      for (; j + kCount <= keys; j += kCount) {
        const auto weights = exp(SSMRT_EACH(hn::Sub(load(scores + (j + i) * kPitch), top)));
        SSMRT_UNROLL
        for (int i = 0; i < kCount; ++i) {
          store(weights[i], scores + (j + i) * kPitch);
          sum = hn::Add(sum, weights[i]);
        }
      }
    };
    j = 0;
    weigh_keys(std::integral_constant<int, kBundle>());
    weigh_keys(std::integral_constant<int, 1>());
    const Vec rescale = exp(hn::Sub(before, top));
    store(top, greatest);
    store(hn::MulAdd(load(sums), rescale, sum), sums);
    return rescale;
  }

  void finish(int64_t b) const {
    const Range queries = queries_of(b);
    const bool is_final = !task_.partial && task_.group() == 1;  // so y has a row for each query
    for (int64_t i = 0; is_final && i < queries.size(); i += kLanes) {
      const Vec sum = load(sums_[b] + i), factor = hn::Div(splat(1.0f), sum);
      float* values = y_[b * value_dim_] + i;
      for (int64_t d = 0; d < value_dim_; ++d, values += pitch_for(kQueryBlock)) {
        store(hn::IfThenZeroElse(hn::Eq(sum, zeros()), hn::Mul(load(values), factor)), values);
      }
    }
    transpose_padded(y_[b * value_dim_], y_.pitch(), value_dim_, queries.size(), by_query_[0],
                     by_query_.pitch());
    if (is_final) {
      return task_.problem->y.write(task_.span().first_query + queries.begin, queries.size(),
                                    task_.kv_head * value_dim_, value_dim_, by_query_[0],
                                    by_query_.pitch());
    }
    for (int64_t i = 0; i < queries.size(); ++i) {
      task_.finish(queries.begin + i, by_query_[i], greatest_[b][i], sums_[b][i]);
    }
  }

  const AttentionTask task_;
  const int64_t head_dim_, value_dim_, blocks_;
  const Tile q_, y_;  // for each block of queries, (head_dim or value_dim, queries)
  const Tile greatest_, sums_, k_, v_;
  const Tile scores_, addends_;  // (keys, queries)
  const Tile by_query_;
};

// One step of the online softmax for one query. Returns the factor that rescales its earlier
// weights.
float weigh_query(const AttentionTask& task, int64_t query, Range keys, float* scores,
                  float& greatest, float& sum) {
  HWY_ALIGN float addends[kKeyBlock];
  const bool has_addends = task.has_addends();
  if (has_addends) task.read_addends(query, keys, addends);
  const Range visible = task.visible(query);
  const Vec begin = splat(within_block(visible.begin, keys));
  const Vec end = splat(within_block(std::min(visible.end, keys.end), keys));

  Vec tops = splat(greatest);
  for (int64_t j = 0; j < keys.size(); j += kLanes) {
    Vec score = load(scores + j);
    if (has_addends) score = with_addend(score, load(addends + j));
    score = if_within(hn::Iota(kTag, static_cast<float>(j)), begin, end, score);
    store(score, scores + j);
    tops = hn::Max(score, tops);
  }
  const Vec top = hn::MaxOfLanes(kTag, tops);
  Vec sums = zeros();
  for (int64_t j = 0; j < keys.size(); j += kLanes) {
    const Vec weight = exp(hn::Sub(load(scores + j), top));
    store(weight, scores + j);
    sums = hn::Add(sums, weight);
  }
  const float rescale = hn::GetLane(exp(hn::Sub(splat(greatest), top)));
  greatest = hn::GetLane(top);
  sum = sum * rescale + sum_lanes(sums);
  return rescale;
}

constexpr int64_t kFewQueries = std::max<int64_t>(4, kLanes / 2);

void attend_few_queries(const AttentionTask& task) {
  const int64_t count = task.queries.size(), first = task.queries.begin;
  const int64_t head_dim = task.problem->heads.head_dim, value_dim = task.problem->heads.value_dim;
  const Tile q(count, head_dim), y(count, value_dim), scores(count, kKeyBlock);
  const Tile converted(kKeyBlock, std::max(head_dim, value_dim));
  float greatest[kFewQueries], sums[kFewQueries] = {}, rescale[kFewQueries];
  std::fill_n(greatest, count, kNoScore);
  fill(y[0], count * y.pitch(), 0.0f);
  task.read_queries(task.queries, q);

  const Range all = task.visible_to_any(task.queries);
  for (Range keys = key_block(all, all.begin); keys.size() > 0; keys = key_block(all, keys.end)) {
    const Matrix k = task.read_keys(task.problem->k, head_dim, keys, false, converted);
    dot_rows(count, keys.size(), head_dim, q[0], q.pitch(), k.data, k.pitch, scores[0],
             scores.pitch());
    for (int64_t i = 0; i < count; ++i) {
      rescale[i] = weigh_query(task, first + i, keys, scores[i], greatest[i], sums[i]);
    }
    const Matrix v = task.read_keys(task.problem->v, value_dim, keys, false, converted);
    multiply(count, value_dim, keys.size(), as_is(scores[0], scores.pitch()), v.data, v.pitch, y[0],
             y.pitch(), {Onto::kScaledRows, rescale});
  }
  for (int64_t i = 0; i < count; ++i) task.finish(first + i, y[i], greatest[i], sums[i]);
}

// Later queries of a causal sequence see more keys, so their tasks go first.
std::vector<AttentionTask> divide_queries(const AttentionProblem& problem, int64_t most) {
  const int64_t group = problem.heads.count / problem.heads.kv_count;
  std::vector<AttentionTask> tasks;
  for (size_t s = 0; s < problem.sequences.size(); ++s) {
    const AttendedSequence& span = problem.sequences[s];
    const int64_t queries = span.queries * group;
    for (int64_t begin = round_up(queries, most) - most; begin >= 0; begin -= most) {
      for (int64_t head = 0; head < problem.heads.kv_count; ++head) {
        tasks.push_back({&problem,
                         static_cast<int64_t>(s),
                         head,
                         {begin, std::min(queries, begin + most)},
                         {0, span.keys},
                         nullptr});
      }
    }
  }
  return tasks;
}

// Merges the `parts` split-KV results of each of a task's queries, which are `pitch` floats apart.
void merge(const AttentionTask& task, const float* partial, int64_t pitch, int64_t parts) {
  const int64_t size = task.problem->heads.value_dim;
  const Buffer values(size);
  for (int64_t query = task.queries.begin; query < task.queries.end; ++query, partial += size + 2) {
    float greatest = kNoScore, sum = 0;
    for (int64_t p = 0; p < parts; ++p) greatest = std::max(greatest, partial[p * pitch + size]);
    fill(values.data(), size, 0.0f);
    for (int64_t p = 0; p < parts; ++p) {
      const float* part = partial + p * pitch;
      const float weight = std::exp(part[size] - greatest);
      sum += weight * part[size + 1];
      for (int64_t i = 0; i < size; i += kLanes) {
        store(hn::MulAdd(splat(weight), load(part + i, size - i), load(&values[i])), &values[i]);
      }
    }
    task.finish(query, values.data(), greatest, sum);
  }
}

}  // namespace

void attend(const AttentionProblem& problem, const Context& context) {
  const AttentionHeads& heads = problem.heads;
  double pairs = 0;  // reading a key costs about as much as eight queries' use of it
  int64_t most_keys = 0;
  for (const AttendedSequence& span : problem.sequences) {
    pairs += (1.0 * span.queries * heads.count + 8.0 * heads.kv_count) * (span.keys + 1);
    most_keys = std::max(most_keys, span.keys);
  }
  const int64_t threads = useful_threads(context, pairs * (heads.head_dim + heads.value_dim));

  // The more queries a task has, the fewer times each key is copied.
  constexpr int64_t kLargestTask = 512, kSmallestTask = 64;
  std::vector<AttentionTask> tasks;
  int64_t count = 0, most_queries = 2 * kLargestTask;
  do {
    most_queries /= 2;
    tasks = divide_queries(problem, most_queries);
    count = static_cast<int64_t>(tasks.size());
  } while (threads > 1 && count < 6 * threads && most_queries > kSmallestTask);

  // Decoding with few KV heads would leave threads idle, so they split the keys (split-KV).
  const int64_t splittable = std::max<int64_t>(1, most_keys / (2 * kKeyBlock));
  const int64_t parts =
      count < 4 * threads ? split_evenly(splittable, splittable, count, threads).parts : 1;
  const int64_t pitch = parts > 1 ? most_queries * (heads.value_dim + 2) : 0;
  const Buffer partials(count * parts * pitch);

  parallel_for(context, threads, count * parts, [&](int64_t index) {
    AttentionTask task = tasks[index / parts];
    if (parts > 1) {
      const Range seen = task.visible_to_any(task.queries);
      const int64_t size = std::max<int64_t>(seen.size(), 0);
      const Range part =
          Split{ceil_div(size, kKeyBlock), parts}[index % parts].scaled(kKeyBlock, size);
      task.keys = {seen.begin + part.begin, seen.begin + part.end};
      task.partial = &partials[index * pitch];
    }
    task.queries.size() <= kFewQueries ? attend_few_queries(task) : ManyQueries(task).attend();
  });
  if (parts == 1) return;
  parallel_for(context, 1, count, [&](int64_t index) {
    merge(tasks[index], &partials[index * parts * pitch], pitch, parts);
  });
}

}  // namespace ssmrt::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
