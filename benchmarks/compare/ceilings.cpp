// Prints what all cores together can do: FLOP/s, then bytes read from memory per second.
#include <omp.h>

#include <algorithm>
#include <cstdio>
#include <vector>

#if defined(__AVX512F__)
#include <immintrin.h>
using Vec = float __attribute__((vector_size(64)));
#elif defined(__AVX2__)
using Vec = float __attribute__((vector_size(32)));
#else
using Vec = float __attribute__((vector_size(16)));
#endif

static volatile float opaque = 0.5f;  // keeps the compiler from working anything out in advance

// The best of several tries, in units of `each` per thread and second.
template <class Work>
double best_rate(double each, const Work& work) {
  double best = 0;
  for (int attempt = 0; attempt < 7; attempt++) {
    const double start = omp_get_wtime();
#pragma omp parallel
    {
      const Vec result = work(omp_get_thread_num());
      if (result[0] == -1) opaque = result[1];
    }
    best = std::max(best, each * omp_get_max_threads() / (omp_get_wtime() - start));
  }
  return best;
}

int main() {
  constexpr long kChains = 12, kRounds = 1 << 25;  // enough chains to hide a multiply-add's latency
  double flops = best_rate(2.0 * kChains * kRounds * sizeof(Vec) / 4, [](int) {
    Vec chains[kChains], total{};
    for (Vec& chain : chains) chain = opaque - Vec{};
    for (long round = 0; round < kRounds; round++) {
#pragma GCC unroll 12
      for (Vec& chain : chains) chain = chain * 0.75f + 0.5f;
    }
    for (const Vec& chain : chains) total += chain;
    return total;
  });

#if defined(__AVX512BF16__)
  const auto pair_dots = [](int) {
    const auto pairs = (__m512bh)(opaque - Vec{});
    Vec chains[kChains], total{};
    for (Vec& chain : chains) chain = opaque - Vec{};
    for (long round = 0; round < kRounds; round++) {
#pragma GCC unroll 12
      for (Vec& chain : chains) chain = _mm512_dpbf16_ps(chain, pairs, pairs);
    }
    for (const Vec& chain : chains) total += chain;
    return total;
  };
  flops = std::max(flops, best_rate(4.0 * kChains * kRounds * sizeof(Vec) / 4, pair_dots));
#endif

  // Far more than any cache, read as four streams a thread.
  const long quarter = (1L << 30) / sizeof(Vec) / omp_get_max_threads() - 65;
  std::vector<std::vector<Vec>> memory(omp_get_max_threads());
#pragma omp parallel
  memory[omp_get_thread_num()].assign(4 * quarter + 64, opaque - Vec{});
  const double bytes = best_rate(4.0 * quarter * sizeof(Vec), [&](int thread) {
    Vec total{};
    for (const Vec *at = memory[thread].data(), *end = at + quarter; at < end; at++) {
      for (int s = 0; s < 4; s++) __builtin_prefetch(at + s * quarter + 1024 / sizeof(Vec));
      total += (at[0] + at[quarter]) + (at[2 * quarter] + at[3 * quarter]);
    }
    return total;
  });
  std::printf("%.4g %.4g\n", flops, bytes);
}
