// Prints what all cores together can do: FLOP, int8 operations and bytes read, each per second.
#include <omp.h>

#include <algorithm>
#include <cstdio>
#include <vector>

#if defined(__AVX2__)
#include <immintrin.h>
#endif

#if defined(__AVX512BW__)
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

#if defined(__AVX2__)
// Adds four products of bytes to each 32-bit lane, in the fewest instructions that the CPU allows.
Vec add_byte_dots(Vec sums, Vec bytes) {
#if defined(__AVX512BW__)
  const auto total = (__m512i)sums, x = (__m512i)bytes;
#else
  const auto total = (__m256i)sums, x = (__m256i)bytes;
#endif
#if defined(__AVX512VNNI__)
  return (Vec)_mm512_dpbusd_epi32(total, x, x);
#elif defined(__AVX512BW__)
  return (Vec)_mm512_add_epi32(total, _mm512_madd_epi16(_mm512_maddubs_epi16(x, x), x));
#elif defined(__AVXVNNI__)
  return (Vec)_mm256_dpbusd_avx_epi32(total, x, x);
#else
  return (Vec)_mm256_add_epi32(total, _mm256_madd_epi16(_mm256_maddubs_epi16(x, x), x));
#endif
}
#endif

int main() {
  constexpr long kChains = 12, kRounds = 1 << 24;  // enough chains to hide a multiply-add's latency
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

  double int8_ops = 0;
#if defined(__AVX2__)
  int8_ops = best_rate(2.0 * kChains * kRounds * sizeof(Vec), [](int) {
    Vec bytes = opaque - Vec{}, chains[kChains]{}, total{};
    for (long round = 0; round < kRounds; round++) {
#pragma GCC unroll 12
      for (Vec& chain : chains) {
        Vec sums = add_byte_dots(chain, bytes);
        asm volatile("" : "+v"(bytes), "+v"(sums));  // so that no product is shared or put off
        chain = sums;
      }
    }
    for (const Vec& chain : chains) total += chain;
    return total;
  });
#endif

  // Far more than any cache, read as four streams a thread.
  const long quarter = (1L << 28) / sizeof(Vec) / omp_get_max_threads() - 65;
  std::vector<std::vector<Vec>> memory(omp_get_max_threads());
#pragma omp parallel
  memory[omp_get_thread_num()].assign(4 * quarter + 64, opaque - Vec{});
  double bytes = 0;
  for (const bool prefetching : {false, true}) {  // which is faster depends on the CPU
    const auto read = [&](int thread) {
      Vec total{};
      for (const Vec *at = memory[thread].data(), *end = at + quarter; at < end; at++) {
        for (int s = 0; prefetching && s < 4; s++) {
          __builtin_prefetch(at + s * quarter + 1024 / sizeof(Vec), 0, 2);
        }
        total += (at[0] + at[quarter]) + (at[2 * quarter] + at[3 * quarter]);
      }
      return total;
    };
    bytes = std::max(bytes, best_rate(4.0 * quarter * sizeof(Vec), read));
  }
  std::printf("%.4g %.4g %.4g\n", flops, int8_ops, bytes);
}
