#include <cmath>
#include <cstring>

#include "call.h"
#include "cases.h"

namespace ssmrt::testing {
namespace {

Call times_one(const Array& x) {
  return {"CausalConv1d", {x, drawn(kFp32, {x.shape[2], 1}, 1, 1)}, {}};
}

std::vector<Array> outputs_of_times_one(const Array& x) {
  return {Array(x.type, x.shape), Array(kFp32, {1, 0, x.shape[2]})};
}

void require_refusal(const Call& call, std::vector<Array> outputs, const std::string& words) {
  const std::vector<Array> before = outputs;
  require(call.run(outputs, 2) == SSMRT_INVALID_ARGUMENT, words + " were taken");
  require(std::strstr(ssmrt_last_error(), words.c_str()),
          words + " are missing from " + ssmrt_last_error());
  for (size_t i = 0; i < outputs.size(); ++i)
    require(outputs[i].bytes == before[i].bytes, "bad " + words + " led to a write");
}

}  // namespace

void bad_indices_are_refused_before_any_write() {
  const Array x = drawn(kFp32, {4, 3}), weight = drawn(kFp32, {3, 2}),
              pool = drawn(kFp32, {3, 1, 3});
  const auto convolve = [&](Sizes offsets, Sizes slots, Sizes past, const char* words) {
    require_refusal({"CausalConv1d",
                     {x, weight, {}, pool, indices(offsets), indices(slots), indices(past)},
                     {}},
                    {Array(kFp32, x.shape), Array(kFp32, pool.shape)}, words);
  };
  for (int64_t slot : {INT32_MIN, -1, 0, 3, INT32_MAX})
    convolve({0, 1, 4}, {0, slot}, {1, 1}, "slot");
  for (int64_t offset : {INT32_MIN, -1, 5, INT32_MAX})
    convolve({0, offset, 4}, {0, 1}, {1, 1}, "offsets");
  convolve({1, 2, 4}, {0, 1}, {1, 1}, "offsets");
  convolve({0, 2, 5}, {0, 1}, {1, 1}, "offsets");
  convolve({0, 2, 4}, {0, 1}, {1, -1}, "past_lengths");

  const Array q = drawn(kFp32, {1, 1, 4}), pages = drawn(kFp32, {2, 1, 2, 4});
  const auto attend = [&](int64_t past, int64_t page, const char* words) {
    Array table = indices({0, page});
    table.shape = {1, 2};
    require_refusal(
        {"CachedAttention", {q, q, q, pages, pages, indices({0, 1}), indices({past}), table}, {}},
        {Array(kFp32, q.shape), Array(kFp32, pages.shape), Array(kFp32, pages.shape)}, words);
  };
  for (int64_t page : {-1, 2, INT32_MAX}) attend(2, page, "page");
  attend(4, 1, "block_table");
  attend(INT32_MAX, 1, "context");

  for (int64_t id : {-1, 20, INT32_MAX}) {
    require_refusal({"QuantizedEmbedding",
                     {Array(kBytes, {1, 1, 576}), indices({id})},
                     {{"rows", 20}, {"width", 8}}},
                    {Array(kFp32, {1, 8})}, "id");
  }
}

void an_empty_tensor_cannot_claim_sizes_that_overflow() {
  const Array row = drawn(kFp32, {1, 1, 4});
  for (int64_t size : {int64_t{-1}, int64_t{1} << 61, INT64_MAX}) {
    const Array x(kFp32, {0, size, 4});
    require_refusal({"RMSNorm", {x}, {}}, {x}, "x cannot have shape");
    require_refusal({"RMSNorm", {row, {}, {}, {}, x}, {}}, {row}, "gate cannot have shape");
  }
}

void a_state_and_its_gradient_must_agree() {
  const Array x = drawn(kFp32, {1, 1}), B = drawn(kFp32, {1, 1, 1}), pool = drawn(kFp32, {2, 1, 1});
  require_refusal({"SelectiveScanBackward",
                   {x,
                    x,
                    x,
                    B,
                    B,
                    {},
                    {},
                    {},
                    pool,
                    indices({0, 1}),
                    indices({0}),
                    {},
                    x,
                    drawn(kFp32, {3, 1, 1})},
                   {}},
                  {x, Array(kFp32, pool.shape), x, x, B, B}, "the state's shape");
}

void a_huge_stride_is_not_staged() {
  const Array x = drawn(kFp32, {1, 1, 5});
  ssmrt_begin_kernel_log(0);
  Call{"DepthwiseConv", {x, drawn(kFp32, {1, 1}, 1, 1)}, {{"strides", Sizes{100'000}}}}.check(
      {{kFp32, {1, 1, 1}, {x[0]}}});
  require(std::strstr(ssmrt_end_kernel_log(), R"("kernel": "direct")"),
          "a tiling took a huge stride");
}

void every_16_bit_value_survives_a_round_trip() {
  for (Type type : {kFp16, kBf16}) {
    Array x(type, {1, 256, 256});
    for (int bits = 0; bits < 1 << 16; ++bits) std::memcpy(&x.bytes[2 * bits], &bits, 2);
    std::vector<Array> outputs = outputs_of_times_one(x);
    require(times_one(x).run(outputs, 1) == SSMRT_OK, ssmrt_last_error());
    int changed = 0;
    for (int i = 0; i < 1 << 16; ++i) {
      const double expected = std::abs(x[i]) < 0x1p-126 ? 0 : x[i];
      changed += std::isnan(expected) ? !std::isnan(outputs[0][i]) : outputs[0][i] != expected;
    }
    require(changed == 0,
            std::to_string(changed) + " values of type " + std::to_string(type) + " changed");
  }
}

void denormals_are_flushed_only_inside_a_call() {
  const Array x = drawn(kFp32, {1, 600, 64}, 1e-40, 1e-39);
  std::vector<Array> outputs = outputs_of_times_one(x);
  require(times_one(x).run(outputs, 3) == SSMRT_OK, ssmrt_last_error());
  require(outputs[0].values() == Values(x.size(), 0), "a task kept denormals");
  const volatile float tiny = 1e-40f;
  require(tiny * 2 > 0, "the calling thread still flushes denormals");
}

void routing_on_nan_stays_among_the_experts() {
  Array logits = drawn(kFp32, {3, 8});
  for (int i : {0, 1, 2, 3, 4, 5, 6, 7, 9, 14}) logits.set(i, NAN);
  const Array x = drawn(kFp32, {3, 4}), weights = drawn(kFp32, {8, 4, 4});
  std::vector<Array> y{Array(kFp32, x.shape)};
  const Call call{"MoE",
                  {x, logits, weights, weights},
                  {{"top_k", 3}, {"groups", 4}, {"top_groups", 2}, {"scoring", "sigmoid"}}};
  require(call.run(y, 1) == SSMRT_OK, ssmrt_last_error());
  require(std::isnan(y[0][0]) && std::isnan(y[0][4]) && std::isfinite(y[0][8]),
          "NaN was hidden, or reached another token");
}

}  // namespace ssmrt::testing
