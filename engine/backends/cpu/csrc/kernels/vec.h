// The vector layer: the compiler's generic vectors, with an intrinsic only where it is much faster.
//
// CMakeLists.txt sets, for each build: KVRELAY_BUILD (its namespace), KVRELAY_LANES, and whether it
// has bfloat16 dot products (KVRELAY_BF16) and matrix tiles (KVRELAY_TILES). Where the compiler is
// not given those instructions, a software model stands in for them.
#pragma once

#include <bit>
#include <cstring>
#include <type_traits>
#include <utility>

#include "../types.h"

#if defined(__x86_64__)
// GCC 12 warns about the deliberately undefined operands inside its own AVX-512 intrinsics.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#if !defined(__clang__)
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop
#endif

// Arrays of vectors stay in registers only if their loops unroll and their functions inline.
#define INLINE [[gnu::always_inline]] inline
#if defined(KVRELAY_TESTING)
#define UNROLL  // the sanitizer would instrument every copy, and check the same accesses
#else
#define UNROLL _Pragma("GCC unroll 16")
#endif

namespace kvrelay::KVRELAY_BUILD {

constexpr int kLanes = KVRELAY_LANES;
#if defined(__aarch64__)
constexpr int kRegisters = 32;
#else
constexpr int kRegisters = kLanes == 16 ? 32 : 16;
#endif

using F32 = float __attribute__((vector_size(4 * kLanes)));
using I32 = int32_t __attribute__((vector_size(4 * kLanes)));
using U32 = uint32_t __attribute__((vector_size(4 * kLanes)));
using I16 = int16_t __attribute__((vector_size(4 * kLanes)));
using U16 = uint16_t __attribute__((vector_size(4 * kLanes)));
using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));  // 16 bits for each lane
using Quad = float __attribute__((vector_size(16)));

enum class Bf16 : uint16_t {};
enum class F16 : uint16_t {};

constexpr float kInfinity = __builtin_inff();
constexpr float kLog2e = 1.44269504f;
constexpr float kRounder = 0x1.8p23f;  // adding it leaves the nearest integer in the low bits

template <class T>
INLINE T read(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}
template <class T>
INLINE void write(void* to, T value) {
  std::memcpy(to, &value, sizeof value);
}

// sum + a * b, in sum's register. Left to choose, GCC moves the sums about and spills some of them,
// which costs a full register tile a third of its speed.
INLINE F32 multiply_add(F32 sum, F32 a, F32 b) {
#if defined(__FMA__)
  asm("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
#else
  return sum + a * b;
#endif
}

INLINE F32 splat(float x) { return x - F32{}; }
INLINE F32 abs(F32 x) { return (F32)((U32)x & 0x7fffffff); }
INLINE F32 to_float(I32 x) { return __builtin_convertvector(x, F32); }

// Lane i of the result is lane pick(i) of a followed by b.
template <auto pick>
INLINE F32 shuffle(F32 a, F32 b) {
  return [&]<int... i>(std::integer_sequence<int, i...>) __attribute__((always_inline)) {
#if defined(__clang__)
    return __builtin_shufflevector(a, b, pick(i)...);
#else
    return __builtin_shuffle(a, b, I32{pick(i)...});
#endif
  }(std::make_integer_sequence<int, kLanes>{});
}

INLINE I32 lane_numbers() {
  constexpr int32_t numbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return read<I32>(numbers);
}

// b if either is NaN, as the instruction has it.
INLINE F32 max(F32 a, F32 b) {
#if defined(__AVX512F__)
  return _mm512_max_ps(a, b);
#elif defined(__AVX2__)
  return _mm256_max_ps(a, b);
#else
  return a > b ? a : b;
#endif
}

template <int distance = kLanes / 2, class Combine>
INLINE float reduce(F32 x, Combine combine) {
  x = combine(x, shuffle<[](int i) { return i ^ distance; }>(x, x));
  if constexpr (distance > 1) return reduce<distance / 2>(x, combine);
  return x[0];
}
INLINE float sum_of(F32 x) {
  return reduce(x, [](F32 a, F32 b) { return a + b; });
}
INLINE float max_of(F32 x) {
  return reduce(x, [](F32 a, F32 b) { return max(a, b); });
}

// The sums of four vectors, for about the price of one.
INLINE Quad sums_of(const F32 (&x)[4]) {
  constexpr auto evens = [](int i) { return (i & ~3) + i % 2 * 2 + i / 2 % 2 * kLanes; };
  constexpr auto odds = [](int i) { return (i & ~3) + i % 2 * 2 + i / 2 % 2 * kLanes + 1; };
  const F32 ab = shuffle<evens>(x[0], x[1]) + shuffle<odds>(x[0], x[1]);
  const F32 cd = shuffle<evens>(x[2], x[3]) + shuffle<odds>(x[2], x[3]);
  F32 all = shuffle<evens>(ab, cd) + shuffle<odds>(ab, cd);
  if constexpr (kLanes >= 16) all += shuffle<[](int i) { return i ^ 8; }>(all, all);
  if constexpr (kLanes >= 8) all += shuffle<[](int i) { return i ^ 4; }>(all, all);
  return read<Quad>(&all);
}

// Swaps the off-diagonal blocks of each size in turn.
template <int size = 1>
INLINE void transpose(F32 (&rows)[kLanes]) {
  UNROLL for (int r = 0; r < kLanes; r++) {
    if (r & size) continue;
    const F32 a = rows[r], b = rows[r + size];
    rows[r] = shuffle<[](int i) { return i & size ? kLanes + i - size : i; }>(a, b);
    rows[r + size] = shuffle<[](int i) { return i & size ? kLanes + i : i + size; }>(a, b);
  }
  if constexpr (size * 2 < kLanes) transpose<size * 2>(rows);
}

// 2^x for x up to 127, within 2e-7. The floor of 2^-100 keeps products clear of slow subnormals.
INLINE F32 exp2(F32 x) {
  x = max(splat(-100), x);
  const F32 whole = x + kRounder, f = x - (whole - kRounder);
  const F32 power =
      1 + f * (0.69314698f +
               f * (0.24022242f + f * (0.05550734f + f * (0.00967151f + f * 0.00132647f))));
  return (F32)((U32)power + ((U32)whole << 23));
}

// The same within 1e-4, for a result that is about to be rounded to bfloat16.
INLINE F32 rough_exp2(F32 x) {
  x = max(splat(-100), x);
  auto power = [](F32 f) {
    return 0.99992523f + f * (0.69583347f + f * (0.2260672f + f * 0.07802457f));
  };
#if defined(__AVX512F__)
  return _mm512_scalef_ps(power(_mm512_reduce_ps(x, _MM_FROUND_FLOOR | _MM_FROUND_NO_EXC)), x);
#else
  const F32 whole = (x - 0.5f) + kRounder;
  return (F32)((U32)power(x - (whole - kRounder)) + ((U32)whole << 23));
#endif
}

// Calls body with n, from 1 to `most`, as a compile-time constant.
template <int most, class Body>
INLINE void with_constant(long n, const Body& body) {
  if (n == most) return body(std::integral_constant<int, most>{});
  if constexpr (most > 1) with_constant<most - 1>(n, body);
}

}  // namespace kvrelay::KVRELAY_BUILD
