#include <algorithm>
#include <cmath>

#include "call.h"
#include "cases.h"

namespace ssmrt::testing {

// Both scans are one recurrence for each channel and n. In the SSD scan a head's P channels share
// a step, and all its elements share A.
void scan_backward() {
  const Type type = any_type();
  const Batch batch = Batch::draw();
  const bool ssd = coin(), reverse = !ssd && coin();
  const int64_t T = batch.tokens, G = pick({1, 2}), N = pick({1, 5, 18}),
                H = G * (ssd ? pick({1, 4}) : pick({3, 70})), P = ssd ? pick({1, 7, 19}) : 1;
  const Array x = drawn(type, ssd ? Sizes{T, H, P} : Sizes{T, H}), dt = drawn(type, {T, H}, -6, 1),
              A = drawn(kFp32, ssd ? Sizes{H} : Sizes{H, N}, -2, 0), B = drawn(type, {T, G, N}),
              C = drawn(type, B.shape), D = drawn(kFp32, ssd && coin() ? Sizes{H, P} : Sizes{H}),
              z = drawn(type, x.shape), bias = drawn(kFp32, {H}),
              pool = batch.pool(ssd ? Sizes{H, P, N} : Sizes{H, N});
  const Array y_gradient = drawn(type, x.shape), pool_gradient = drawn(kFp32, pool.shape);

  const Values start = batch.start(pool);
  Values dx(x.size()), ddt(dt.size()), dA(A.size()), dB(B.size()), dC(C.size()), dD(D.size()),
      dz(z.size()), dbias(H), dpool = pool_gradient.values(), y(x.size());
  for (int64_t b = 0; b < batch.count; ++b) {
    const int64_t first = batch.offsets[b], length = batch.offsets[b + 1] - first;
    const auto token = [&](int64_t k) { return first + (reverse ? length - 1 - k : k); };
    for (int64_t element = 0; element < H * P * N; ++element) {
      const int64_t i = element / N, n = element % N, h = i / P, a = ssd ? h : element,
                    column = h / (H / G) * N + n, slot = batch.slots[b] * H * P * N + element;
      Values states{start[slot]}, steps;
      for (int64_t k = 0; k < length; ++k) {
        const int64_t t = token(k);
        const double step = steps.emplace_back(softplus(dt[t * H + h] + bias[h]));
        states.push_back(std::exp(step * A[a]) * states[k] +
                         step * x[t * H * P + i] * B[t * G * N + column]);
      }
      double carried = dpool[slot];
      for (int64_t k = length - 1; k >= 0; --k) {
        const int64_t t = token(k), at = t * H * P + i, bc = t * G * N + column;
        const double dy = y_gradient[at] * silu(z[at]), leaving = carried + dy * C[bc];
        carried = leaving * std::exp(steps[k] * A[a]);
        const double raw =
            (leaving * x[at] * B[bc] + carried * states[k] * A[a]) * -std::expm1(-steps[k]);
        y[at] += states[k + 1] * C[bc];
        dC[bc] += dy * states[k + 1];
        dB[bc] += leaving * steps[k] * x[at];
        dx[at] += leaving * steps[k] * B[bc];
        dA[a] += carried * states[k] * steps[k];
        ddt[t * H + h] += raw;
        dbias[h] += raw;
      }
      dpool[slot] = batch.past_lengths[b] ? carried : 0;
    }
  }
  for (int64_t at = 0; at < x.size(); ++at) {
    const int64_t d = at % (H * P) / (D.shape.size() == 2 ? 1 : P);
    const double open = 1 / (1 + std::exp(-z[at])), dy = y_gradient[at] * z[at] * open;
    dx[at] += dy * D[d];
    dD[d] += dy * x[at];
    dz[at] = y_gradient[at] * (y[at] + D[d] * x[at]) * open * (1 + z[at] * (1 - open));
  }

  Call call{ssd ? "SSDScanBackward" : "SelectiveScanBackward",
            {x, dt, A, B, C, D, z, bias, pool, indices(batch.offsets), indices(batch.slots),
             indices(batch.past_lengths), y_gradient, pool_gradient},
            {}};
  if (!ssd) call.settings.emplace_back("reverse", reverse);
  call.check({{type, x.shape, dx},
              {kFp32, pool.shape, dpool},
              {type, dt.shape, ddt},
              {kFp32, A.shape, dA},
              {kFp32, B.shape, dB},
              {kFp32, C.shape, dC},
              {kFp32, D.shape, dD},
              {type, z.shape, dz},
              {kFp32, bias.shape, dbias}});
}

}  // namespace ssmrt::testing
