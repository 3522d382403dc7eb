#include <algorithm>
#include <cmath>

#include "call.h"
#include "cases.h"

namespace ssmrt::testing {

void ssd_scan() {
  const Type type = any_type();
  const Batch batch = Batch::draw();
  const int64_t T = batch.tokens, G = pick({1, 2}), H = G * pick({1, 3}), P = pick({1, 7, 16, 67}),
                N = pick({1, 5, 16, 35});
  const Array x = drawn(type, {T, H, P}), dt = drawn(type, {T, H}, -8, 6),
              A = drawn(kFp32, {H}, -20, 0);
  const Array B = drawn(type, {T, G, N}), C = drawn(type, {T, G, N}),
              D = maybe(drawn(kFp32, {H, P}));
  const Array z = maybe(drawn(type, x.shape)), bias = maybe(drawn(kFp32, {H})),
              pool = batch.pool({H, P, N});

  Values y(x.size()), state = batch.start(pool);
  for (int64_t b = 0; b < batch.count; ++b) {
    for (int64_t i = batch.offsets[b] * H * P; i < batch.offsets[b + 1] * H * P; ++i) {
      const int64_t t = i / (H * P), h = i / P % H, group = (t * G + h / (H / G)) * N;
      const double step = std::min(softplus(dt[i / P] + bias.value_or(h, 0)), 5.0),
                   decay = std::exp(step * A[h]);
      double* s = &state[(batch.slots[b] * H * P + i % (H * P)) * N];
      y[i] = D.value_or(i % (H * P), 0) * x[i];
      for (int64_t n = 0; n < N; ++n)
        y[i] += C[group + n] * (s[n] = decay * s[n] + step * x[i] * B[group + n]);
      if (z) y[i] *= silu(z[i]);
    }
  }
  Call{"SSDScan",
       {x, dt, A, B, C, D, z, bias, pool, indices(batch.offsets), indices(batch.slots),
        indices(batch.past_lengths)},
       {{"dt_max", 5.0f}}}
      .check({{type, x.shape, y}, {kFp32, pool.shape, state, 8}},
             {"chunks_of_16", "chunks_of_32", "chunks_of_64", "steps"});
}

void selective_scan() {
  const Type type = any_type();
  const Batch batch = Batch::draw();
  const int64_t T = batch.tokens, G = pick({1, 2}), I = G * pick({1, 19, 70, 130}),
                N = pick({1, 5, 16, 19});
  const Array x = drawn(type, {T, I}), dt = drawn(type, {T, I}, -8, 6),
              A = drawn(kFp32, {I, N}, -20, 0);
  const Array B = drawn(type, {T, G, N}), C = drawn(type, {T, G, N}), D = maybe(drawn(kFp32, {I}));
  const Array z = maybe(drawn(type, x.shape)), bias = maybe(drawn(kFp32, {I})),
              pool = batch.pool({I, N});
  const bool reverse = coin();

  Values y(x.size()), state = batch.start(pool);
  for (int64_t b = 0; b < batch.count; ++b) {
    const int64_t begin = batch.offsets[b] * I, end = batch.offsets[b + 1] * I;
    for (int64_t j = begin; j < end; ++j) {
      const int64_t i = reverse ? begin + end - 1 - j : j, c = i % I,
                    group = (i / I * G + c / (I / G)) * N;
      const double step = softplus(dt[i] + bias.value_or(c, 0));
      double* s = &state[(batch.slots[b] * I + c) * N];
      y[i] = D.value_or(c, 0) * x[i];
      for (int64_t n = 0; n < N; ++n) {
        s[n] = std::exp(step * A[c * N + n]) * s[n] + step * x[i] * B[group + n];
        y[i] += s[n] * C[group + n];
      }
      if (z) y[i] *= silu(z[i]);
    }
  }
  Call{"SelectiveScan",
       {x, dt, A, B, C, D, z, bias, pool, indices(batch.offsets), indices(batch.slots),
        indices(batch.past_lengths)},
       {{"reverse", reverse}}}
      .check({{type, x.shape, y}, {kFp32, pool.shape, state, 8}});
}

void gated_delta_rule() {
  const Type type = any_type();
  const Batch batch = Batch::draw();
  const int64_t T = batch.tokens, G = pick({1, 2}), H = G * pick({1, 3}), K = pick({1, 5, 16, 35}),
                V = pick({1, 7, 16, 67}), gates = coin() ? K : 1;
  const Sizes gate = gates > 1 ? Sizes{H, K} : Sizes{H};
  const Array q = drawn(type, {T, G, K}), k = drawn(type, q.shape), v = drawn(type, {T, H, V});
  const Array g = drawn(type, gates > 1 ? Sizes{T, H, K} : Sizes{T, H}, -8, 6),
              beta = drawn(type, {T, H}, 0, 1), A = drawn(kFp32, {H}, -20, 0),
              bias = maybe(drawn(kFp32, gate)), pool = batch.pool({H, V, K});
  const auto unit = [&](const Array& rows, int64_t first) {
    Values row(K);
    double squares = 1e-6;
    for (int64_t c = 0; c < K; ++c) squares += rows[first + c] * rows[first + c];
    for (int64_t c = 0; c < K; ++c) row[c] = rows[first + c] / std::sqrt(squares);
    return row;
  };

  Values y(v.size()), state = batch.start(pool);
  for (int64_t b = 0; b < batch.count; ++b) {
    for (int64_t i = batch.offsets[b] * H; i < batch.offsets[b + 1] * H; ++i) {
      const int64_t h = i % H;
      const Values query = unit(q, i / (H / G) * K), key = unit(k, i / (H / G) * K);
      Values decay(K);
      for (int64_t c = 0; c < K; ++c) {
        const double raw = g[i * gates + c % gates] + bias.value_or(h * gates + c % gates, 0);
        decay[c] = std::exp(A[h] * softplus(raw));
      }
      for (int64_t p = 0; p < V; ++p) {
        double *s = &state[((batch.slots[b] * H + h) * V + p) * K], error = v[i * V + p];
        for (int64_t c = 0; c < K; ++c) error -= (s[c] *= decay[c]) * key[c];
        for (int64_t c = 0; c < K; ++c)
          y[i * V + p] += (s[c] += beta[i] * error * key[c]) * query[c];
      }
    }
  }
  Call{"GatedDeltaRule",
       {q, k, v, g, beta, A, bias, pool, indices(batch.offsets), indices(batch.slots),
        indices(batch.past_lengths)},
       {{"scale", 1.0f}}}
      .check({{type, v.shape, y}, {kFp32, pool.shape, state, 7}},
             {"chunks_of_16", "chunks_of_32", "steps"});
}

void mamba3_scan() {
  const Type type = any_type();
  const Batch batch = Batch::draw();
  const int64_t T = batch.tokens, G = pick({1, 2}), H = G * pick({1, 2}), P = pick({3, 17}),
                N = pick({2, 7, 39});
  const int64_t R = pick({1, 1, 3}), J = pick({0, N / 4, N / 2, N / 2}), angle_heads = pick({1, H});
  const Array x = drawn(type, {T, H, P}), z = maybe(drawn(type, x.shape)),
              dt = drawn(type, {T, H}, -4, 2);
  const Array A = drawn(type, {T, H}, -3, 3), trap = drawn(type, {T, H}),
              angles = drawn(type, {T, angle_heads, J});
  const Array B = drawn(type, {T, R, G, N}), C = drawn(type, B.shape), D = maybe(drawn(kFp32, {H}));
  const Array B_bias = drawn(kFp32, {H, R, N}), C_bias = drawn(kFp32, {H, R, N}),
              norm = maybe(drawn(kFp32, {H, P}));
  const Array mimo_x = maybe(drawn(kFp32, {H, R, P})), mimo_z = maybe(drawn(kFp32, {H, R, P})),
              mimo_o = maybe(drawn(kFp32, {H, R, P}));
  const Array pools[] = {batch.pool({H, J}), batch.pool({H, P, N}), batch.pool({R, H, N}),
                         batch.pool({H, P})};
  const bool interleaved = coin();

  Values y(x.size()), theta = batch.start(pools[0]), state = batch.start(pools[1]);
  Values last_k = batch.start(pools[2]), last_x = batch.start(pools[3]);
  for (int64_t b = 0; b < batch.count; ++b) {
    for (int64_t i = batch.offsets[b] * H; i < batch.offsets[b + 1] * H; ++i) {
      const int64_t t = i / H, h = i % H, row = batch.slots[b] * H + h;
      const double step = softplus(dt[i]), own = step / (1 + std::exp(-trap[i]));
      const double decay = std::exp(-step * (A[i] >= 0 ? 1 + A[i] : 1 / (1 - A[i])));
      double* const s = &state[row * P * N];
      const auto k = [&](int64_t r) { return &last_k[((batch.slots[b] * R + r) * H + h) * N]; };
      const auto v = [&](int64_t r, int64_t p) {
        return last_x[row * P + p] * mimo_x.value_or((h * R + r) * P + p, 1);
      };
      const auto add_last_token = [&](double weight) {
        for (int64_t j = 0; j < R * P; ++j) {
          const double *key = k(j / P), factor = weight * v(j / P, j % P);
          for (int64_t n = 0; n < N; ++n) s[j % P * N + n] += factor * key[n];
        }
      };
      const auto rotate = [&](const Array& from, const Array& bias, int64_t r, double* to) {
        for (int64_t n = 0; n < N; ++n)
          to[n] = from[((t * R + r) * G + h / (H / G)) * N + n] + bias[(h * R + r) * N + n];
        for (int64_t j = 0; j < J; ++j)
          turn(to[interleaved ? 2 * j : j], to[interleaved ? 2 * j + 1 : j + N / 2],
               theta[row * J + j]);
      };

      add_last_token(step - own);
      for (int64_t j = 0; j < P * N; ++j) s[j] *= decay;
      for (int64_t j = 0; j < J; ++j)
        theta[row * J + j] +=
            M_PI * std::tanh(angles[(t * angle_heads + h % angle_heads) * J + j]) * step;
      for (int64_t r = 0; r < R; ++r) rotate(B, B_bias, r, k(r));
      for (int64_t p = 0; p < P; ++p) last_x[row * P + p] = x[i * P + p];
      add_last_token(own);

      for (int64_t r = 0; r < R; ++r) {
        Values q(N), o(P);
        rotate(C, C_bias, r, q.data());
        double squares = 0;
        for (int64_t p = 0; p < P; ++p) {
          o[p] = D.value_or(h, 0) * v(r, p);
          for (int64_t n = 0; n < N; ++n) o[p] += s[p * N + n] * q[n];
          squares += o[p] * o[p];
        }
        for (int64_t p = 0, at = (h * R + r) * P; p < P; ++p, ++at) {
          if (norm) o[p] *= norm[h * P + p] / std::sqrt(squares / P + 0.125);
          if (z) o[p] *= silu(z[i * P + p] * mimo_z.value_or(at, 1));
          y[i * P + p] += o[p] * mimo_o.value_or(at, 1);
        }
      }
    }
  }
  Call{"Mamba3Scan",
       {x,
        dt,
        A,
        trap,
        angles,
        B,
        C,
        B_bias,
        C_bias,
        D,
        z,
        {},
        mimo_x,
        mimo_z,
        mimo_o,
        norm,
        pools[0],
        pools[1],
        pools[2],
        pools[3],
        indices(batch.offsets),
        indices(batch.slots),
        indices(batch.past_lengths)},
       {{"interleaved", interleaved}, {"eps", 0.125f}}}
      .check({{type, x.shape, y},
              {kFp32, pools[0].shape, theta, 16, true},
              {kFp32, pools[1].shape, state, 17},
              {kFp32, pools[2].shape, last_k, 18},
              {kFp32, pools[3].shape, last_x, 19}},
             {"chunks_of_16", "chunks_of_32", "steps"});
}

void rms_norm() {
  const Type type = any_type();
  const int64_t T = pick({1, 5, 130}), size = pick({1, 7, 16, 83}), width = size * pick({1, 3});
  const Array x = drawn(type, {T, width}), gate = maybe(drawn(type, x.shape)),
              residual = maybe(drawn(kFp32, x.shape));
  const Array weight = maybe(drawn(kFp32, {width})), bias = maybe(drawn(kFp32, {width}));
  const bool norm_first = coin(), centred = coin();

  Values y(x.size()), sum(x.size());
  for (int64_t first = 0; first < x.size(); first += size) {
    double mean = 0, squares = 0;
    for (int64_t i = first; i < first + size; ++i) {
      sum[i] = x[i] + residual.value_or(i, 0);
      y[i] = gate && !norm_first ? sum[i] * silu(gate[i]) : sum[i];
      if (centred) mean += y[i] / size;
    }
    for (int64_t i = first; i < first + size; ++i) squares += (y[i] - mean) * (y[i] - mean);
    for (int64_t i = first; i < first + size; ++i) {
      y[i] = (y[i] - mean) / std::sqrt(squares / size + 1e-5) * weight.value_or(i % width, 1) +
             bias.value_or(i % width, 0);
      if (gate && norm_first) y[i] *= silu(gate[i]);
    }
  }
  std::vector<Expected> expected{{type, x.shape, y}};
  if (residual) expected.push_back({kFp32, x.shape, sum});
  Call{"RMSNorm",
       {x, weight, bias, residual, gate},
       {{"group_size", size}, {"norm_before_gate", norm_first}, {"subtract_mean", centred}}}
      .check(expected);
}

}  // namespace ssmrt::testing
